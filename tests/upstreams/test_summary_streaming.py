"""Tests that summary requests are streamed over connections with TCP keep-alive."""

import asyncio
import json
import socket

import pytest
import urllib3

import compactd
from compactd.engine.effects import Fetch
from compactd.gateway.request_driver import Transport
from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA
from tests.support.messages import make_dialogue, make_user_message
from tests.upstreams.flow_runner import make_completion

SUMMARY = "<summary>Boxes were counted.</summary>"
SUMMARIZE_FIELDS = {"betas": [ON_DEMAND_BETA], "compaction": {"type": "summarize"}}
TOOL_CALL = {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {"shelf": 4}}
parametrize_flavor = pytest.mark.parametrize("flavor", ["openai", "anthropic"])


def make_json_response(flavor, text):
    message = {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
    return RawResponse(
        200, "\n " + json.dumps(message if flavor == "anthropic" else make_completion(content=text))
    )


@parametrize_flavor
def test_summary_request_streams_and_accepts_plain_json_response(flavor_servers_factory, flavor):
    servers = flavor_servers_factory(flavor)
    for reply in (ScriptedReply(SUMMARY), make_json_response(flavor, SUMMARY)):
        servers.upstream.queue_replies(reply)
        message = servers.request_reply([*make_dialogue(3), make_user_message("Go")], **SUMMARIZE_FIELDS)
        assert "Boxes were counted." in message.content[0].content
        assert servers.upstream.requests[-1].body["stream"]


@parametrize_flavor
def test_stream_falls_back_to_non_streaming_when_rejected(flavor_servers_factory, flavor):
    servers = flavor_servers_factory(flavor)
    servers.upstream.queue_replies(
        ScriptedError(400, "Your organization must be verified to stream this model."), ScriptedReply("Hi")
    )
    assert servers.request_reply(stream=True).content[0].text == "Hi"
    assert "stream" not in servers.upstream.requests[-1].body


def test_stream_delivers_tool_call_from_plain_json_response(flavor_servers_factory):
    servers = flavor_servers_factory("anthropic")
    servers.upstream.queue_replies(
        RawResponse(200, json.dumps({"content": [TOOL_CALL], "stop_reason": "tool_use"}))
    )
    reply = servers.request_reply(stream=True)
    assert reply.stop_reason == "tool_use"
    assert reply.content[0].input == TOOL_CALL["input"]


@pytest.mark.parametrize("kind", ["openai", "anthropic", "responses"])
def test_compact_streams_with_tcp_keepalive(kind, monkeypatch):
    keepalive_flags = []
    create_connection = urllib3.util.connection.create_connection

    def record_keepalive(*args, **kwargs):
        connection = create_connection(*args, **kwargs)
        keepalive_flags.append(has_tcp_keepalive(connection))
        return connection

    monkeypatch.setattr(urllib3.util.connection, "create_connection", record_keepalive)
    with FakeUpstream(kind) as upstream:
        result = compactd.compact(make_dialogue(40, 200), upstream=upstream.url, api=kind, model="test-model")
    assert "Summary so far." in result.summary
    assert upstream.requests[-1].body["stream"]
    assert set(keepalive_flags) == {True}


def has_tcp_keepalive(connection):
    return bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))


def test_gateway_transport_enables_tcp_keepalive(flavor_servers_factory):
    upstream = flavor_servers_factory("openai").upstream
    upstream.queue_replies(ScriptedReply("one two", chunk_delay=1))

    async def check_tcp_keepalive():
        transport = Transport(upstream.url, 5)
        body = {"model": "m", "messages": [make_user_message("Hi")], "stream": True}
        response = await transport.send_request(
            Fetch(f"{upstream.url}/chat/completions", {}, body, True), in_thread=False
        )
        try:
            return has_tcp_keepalive(response.source.connection.transport.get_extra_info("socket"))
        finally:
            await transport.close()

    assert asyncio.run(check_tcp_keepalive())
