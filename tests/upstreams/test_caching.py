"""Tests automatic prompt caching for OpenAI API clients of a Messages upstream."""

import pytest

from tests.support.dialogues import API_ERRORS, DIALOGUES
from tests.support.fake_upstream import ScriptedError, ScriptedReply, make_default_reply

CACHE_CONTROL = {"type": "ephemeral"}
TRANSLATED_APIS = ["chat", "responses"]


@pytest.fixture
def anthropic_servers(flavor_servers_factory):
    servers = flavor_servers_factory("anthropic")
    servers.upstream.requests.clear()
    yield servers
    servers.upstream.reply_factory = make_default_reply


def send_minimal_request(anthropic_servers, api, model, **options):
    with DIALOGUES[api].make_client(anthropic_servers.gateway.url, "key") as client:
        dialogue = DIALOGUES[api](client, model)
        dialogue.options = options
        dialogue.add_message("Hello")
        dialogue.request_reply()


def get_cache_controls(anthropic_servers):
    return [request.body.get("cache_control") for request in anthropic_servers.upstream.requests]


@pytest.mark.parametrize("api", ["messages", *TRANSLATED_APIS])
def test_gateway_adds_cache_control_only_to_translated_requests(anthropic_servers, api):
    send_minimal_request(anthropic_servers, api, "caching")
    assert get_cache_controls(anthropic_servers) == [None if api == "messages" else CACHE_CONTROL]


@pytest.mark.parametrize("api", TRANSLATED_APIS)
def test_gateway_removes_rejected_cache_control_unless_set_by_client(anthropic_servers, api):
    rejection = ScriptedError(400, "cache_control: Extra inputs are not permitted")
    anthropic_servers.upstream.reply_factory = lambda request: (
        rejection if "cache_control" in request.body else ScriptedReply("ok")
    )
    for _ in range(2):
        send_minimal_request(anthropic_servers, api, f"no-caching-{api}")
    assert get_cache_controls(anthropic_servers) == [CACHE_CONTROL, None, None]
    with pytest.raises(API_ERRORS, match="cache_control"):
        send_minimal_request(anthropic_servers, "messages", f"no-caching-{api}", cache_control=CACHE_CONTROL)
