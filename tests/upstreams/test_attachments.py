"""Tests that an attachment the upstream does not support never makes a conversation unusable."""

import json

import anthropic
import pytest

from compactd.upstreams.factory import create_upstream
from tests.support.fake_upstream import FakeUpstream, ScriptedError, make_default_reply
from tests.support.gateway import ON_DEMAND_BETA, THRESHOLD_BETA, start_gateway
from tests.support.messages import (
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_filler_text,
    make_image_block,
    make_tool_result,
    make_tool_use,
    make_user_message,
)
from tests.upstreams import flow_runner

OMISSION_TEXT = "could not be shown"
TEXT_DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Blue"}}
REMINDER = "<system-reminder>Be brief.</system-reminder>"


def make_pdf(data="JVBERi0="):
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}


def make_tool_history(*blocks):
    return [
        make_user_message("Read it."),
        make_assistant_message(make_tool_use("t")),
        make_user_message(make_tool_result("t", *blocks)),
    ]


def make_histories_with_earlier_attachment(block):
    return [
        make_tool_history(block),
        [
            make_user_message("Read it."),
            make_assistant_message(make_tool_use("t")),
            make_user_message(make_tool_result("t", "Read."), block),
        ],
        [make_user_message(block, "Read it."), make_assistant_message("No."), make_user_message("Go on.")],
        [make_user_message(block, "Read it."), make_user_message("Go on.")],
        [make_user_message(block, "Read it.", "Go on.")],
        [make_user_message("Read it.", block, "Go on.")],
    ]


def make_rejecting_reply_factory(marker, message, status=400):
    return lambda request: (
        ScriptedError(status, message) if marker in json.dumps(request.body) else make_default_reply(request)
    )


@pytest.mark.parametrize(
    "block",
    [
        make_pdf(),
        {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}},
        {"type": "image", "source": {"type": "file", "file_id": "f"}},
    ],
)
def test_gateway_rejects_unsupported_attachment_only_in_latest_user_input(flavor_servers_factory, block):
    servers = flavor_servers_factory("vllm")
    for latest_message in (
        make_user_message(block),
        make_user_message(REMINDER, block, "Read it."),
        make_user_message("Hi.", "Read it.", block),
    ):
        with pytest.raises(anthropic.BadRequestError, match="cannot be sent"):
            servers.request_reply([latest_message])
    for messages in make_histories_with_earlier_attachment(block):
        servers.request_reply(messages)
        assert servers.upstream.requests[-1].text.count(OMISSION_TEXT) == 1


def test_history_translation_drops_citations_and_omits_fetched_file(flavor_servers_factory):
    servers = flavor_servers_factory("vllm")
    page = {"type": "web_fetch_result", "url": "https://example.com", "content": make_pdf()}
    fetch_call = {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {}}
    fetch_result = {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": page}
    servers.request_reply(
        [
            make_user_message(TEXT_DOCUMENT | {"citations": {"enabled": True}}),
            make_assistant_message(fetch_call, fetch_result),
            make_user_message("So?"),
        ]
    )
    assert "Blue" in servers.upstream.requests[-1].text
    assert OMISSION_TEXT in servers.upstream.requests[-1].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("flavor", "status", "message"),
    [
        ("openai", 400, "Unsupported chat content part type: 'file'"),
        ("openai", 400, "invalid message format"),
        ("anthropic", 500, "Unsupported content type: document"),
    ],
)
def test_attachment_fallback_caches_rejected_media_type(
    flavor_servers_factory, monkeypatch, flavor, status, message, stream
):
    servers = flavor_servers_factory(flavor)
    monkeypatch.setattr(
        servers.upstream, "reply_factory", make_rejecting_reply_factory("application/pdf", message, status)
    )
    with pytest.raises(anthropic.APIStatusError, match=message):
        servers.request_reply([make_user_message(make_pdf(), "Read it.")], stream)
    servers.request_reply(make_tool_history(make_pdf(), make_image_block()), stream)
    assert b"image/png" in servers.upstream.requests[-1].raw
    request_count = len(servers.upstream.requests)
    for messages in make_histories_with_earlier_attachment(make_pdf("QUJD")):
        servers.request_reply(messages, stream)
    assert [OMISSION_TEXT in request.text for request in servers.upstream.requests[request_count:]] == [
        True
    ] * 6


def test_attachment_fallback_keeps_valid_files_when_one_is_invalid(flavor_servers_factory, monkeypatch):
    servers = flavor_servers_factory("anthropic")
    monkeypatch.setattr(
        servers.upstream,
        "reply_factory",
        make_rejecting_reply_factory("QkFE", "The PDF specified was not valid."),
    )
    servers.request_reply(make_tool_history(make_pdf(), make_pdf("QkFE")))
    request_count = len(servers.upstream.requests)
    servers.request_reply(make_tool_history(make_pdf(), make_pdf("QkFE"), make_pdf("QUJD")))
    (request,) = servers.upstream.requests[request_count:]
    assert request.raw.count(b"application/pdf") == 2


def test_attachment_fallback_keeps_text_of_rejected_text_document(flavor_servers_factory, monkeypatch):
    servers = flavor_servers_factory("anthropic")
    monkeypatch.setattr(
        servers.upstream,
        "reply_factory",
        make_rejecting_reply_factory("text/plain", "Unknown block type: document"),
    )
    servers.request_reply(make_tool_history(TEXT_DOCUMENT))
    assert "Blue" in servers.upstream.requests[-1].text


@pytest.mark.parametrize("flavor", ["openai", "anthropic"])
def test_attachment_fallback_propagates_unrelated_error_without_caching(flavor_servers_factory, flavor):
    servers = flavor_servers_factory(flavor)
    for scripted_errors in (
        [ScriptedError(400, "temperature is out of range")],
        [ScriptedError(500, "The vision encoder ran out of memory")],
        [ScriptedError(400, "tools.0: read_file has no schema, file a bug")] * 2,
    ):
        servers.upstream.queue_replies(*scripted_errors)
        with pytest.raises(anthropic.APIStatusError, match=scripted_errors[0].message):
            servers.request_reply(make_tool_history(make_pdf()))
    servers.request_reply(make_tool_history(make_pdf()))
    assert b"application/pdf" in servers.upstream.requests[-1].raw


@pytest.mark.parametrize(("kind", "flavor"), [("openai", "vllm"), ("anthropic", None)])
def test_compaction_succeeds_with_unsupported_attachment(kind, flavor):
    base_body = {"model": "m", "max_tokens": 500}
    with (
        FakeUpstream(kind, 12_000, flavor) as upstream,
        start_gateway(upstream, "--auto", "--min-trigger", 1000) as gateway,
    ):
        upstream.reply_factory = make_rejecting_reply_factory(
            "application/pdf", "Unsupported content type: document"
        )
        for turn_count in (1, 100):  # 100 turns require multiple summary passes.
            messages = [*make_dialogue(turn_count, 200), make_user_message(make_pdf())]
            response = gateway.post(
                {**base_body, "messages": messages, "compaction": {"type": "summarize"}}, ON_DEMAND_BETA
            )
            assert response.json()["stop_reason"] == "compaction"
        messages = [*make_dialogue(100, 200), *make_tool_history(make_filler_text(50), make_pdf())]
        assert gateway.post({**base_body, "messages": messages}).json()["content"][-1]["text"] == "ok"
        response = gateway.post(
            {**base_body, "messages": messages, "context_management": make_compact_config(4000)},
            THRESHOLD_BETA,
        )
        assert response.json()["content"][-1]["text"] == "ok"


@pytest.mark.parametrize(
    ("routes", "expected_types"),
    [
        ({"/props": {"default_generation_settings": {"n_ctx": 4096}}}, ["image"]),
        ({"/api/ps": {"models": []}, "/api/show": {"capabilities": ["completion"]}}, []),
        ({"/api/ps": {"models": []}, "/api/show": {"capabilities": ["vision"]}}, ["image"]),
        ({}, ["document", "image"]),
    ],
)
def test_messages_upstream_replaces_unsupported_attachment_with_placeholder(routes, expected_types):
    document = {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"},
    }
    upstream = create_upstream("http://server.invalid", "anthropic")
    sent_requests = []
    flow_runner.run_flow(upstream.fetch_window("m", flow_runner.CALLER), routes)
    request = flow_runner.make_model_request(
        flow_runner.HELLO_BODY | {"messages": [make_user_message(document, make_image_block())]}
    )
    flow_runner.run_flow(upstream.create_message(request), {"/v1/messages": {"content": []}}, sent_requests)
    blocks = sent_requests[0].body["messages"][0]["content"]
    assert [
        block["type"] for block in blocks if "could not be shown" not in block.get("text", "")
    ] == expected_types
    assert len(blocks) == 2
