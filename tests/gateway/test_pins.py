"""Tests that each compaction mode of the gateway retains `<pin>` text."""

import pytest

from tests.support import responses
from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import ON_DEMAND_BETA, THRESHOLD_BETA, start_gateway
from tests.support.messages import (
    convert_to_assistant_message,
    make_compact_config,
    make_dialogue,
    make_user_message,
)

TEXT = "# Rounding\n\nInvoices are rounded half to even."
PIN = f"<pin>{TEXT}</pin>"
UNPIN = "<unpin># rounding</unpin>"
ENTRY = f"Pinned by the user:\n{TEXT}\n"


@pytest.fixture(scope="module", params=["model", "extractive"])
def upstream_and_gateway(request):
    with (
        FakeUpstream("openai", window=16_000) as upstream,
        start_gateway(upstream, "--auto", "--min-trigger", 100, "--summarizer", request.param) as gateway,
    ):
        yield upstream, gateway


def post_messages(gateway, messages, *betas, **fields):
    response = gateway.post(
        {"model": "test-model", "max_tokens": 2000, "messages": messages, **fields}, *betas
    )
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize(
    ("beta", "fields"),
    [
        (ON_DEMAND_BETA, {"compaction": {"type": "summarize"}}),
        (THRESHOLD_BETA, {"context_management": make_compact_config(3000)}),
    ],
)
def test_compaction_block_retains_pin_until_unpin(upstream_and_gateway, beta, fields):
    history = []
    for text, expected_count in [(PIN, 1), ("Go on.", 1), (UNPIN, 0), ("Go on.", 0)]:
        history += [*make_dialogue(20, 300), make_user_message(text)]
        reply = post_messages(upstream_and_gateway[1], history, beta, **fields)
        assert reply["content"][0]["content"].count(ENTRY) == expected_count
        history = [convert_to_assistant_message(reply)]


def test_auto_retains_pin_until_unpin(upstream_and_gateway):
    upstream, gateway = upstream_and_gateway
    history = []
    for text, expected_count in [(PIN, 1), ("Go on.", 1), (UNPIN, 0)]:
        history += [make_user_message(text), *make_dialogue(60, 300)[1:]]
        post_messages(gateway, [*history, make_user_message("Next.")])
        assert upstream.requests[-1].text.count(ENTRY) == expected_count


def test_responses_compact_retains_pin_until_unpin(upstream_and_gateway):
    upstream, gateway = upstream_and_gateway
    items = []
    for text, expected_count in [(PIN, 1), ("Go on.", 1), (UNPIN, 0)]:
        items += [responses.make_message("user", text), *responses.make_dialogue(3)[1:]]
        body = {"model": "test-model", "input": items}
        items = gateway.post(body, path="/v1/responses/compact").json()["output"]
        responses.create_response(gateway, [*items, responses.make_message("user", "Next.")])
        assert upstream.requests[-1].text.count(ENTRY) == expected_count
