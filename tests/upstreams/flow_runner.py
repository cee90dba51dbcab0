"""Runs upstream flows against fixed responses that the fake upstreams never send."""

import json
from urllib.parse import urlsplit

from compactd.apis.messages.events import assemble_message
from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import Caller, ModelRequest
from compactd.engine.effects import FetchResponse, ReadChunk
from compactd.engine.events import FlowEvent
from compactd.errors import UpstreamError
from compactd.history.token_estimates import Size
from compactd.upstreams.factory import create_upstream

CALLER = Caller(key="upstream-key-0123")
HELLO_BODY = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
CHAT_PATH = "/v1/chat/completions"


def run_flow(flow, routes, sent=None):
    """Run `flow` and return its result. Append each HTTP request effect to `sent`, if given.

    `routes` maps a URL path to a JSON object, bytes, a list of stream chunks, `(status, body)`, an
    `UpstreamError`, or a function that returns one of these for the request effect.
    """
    try:
        effect = next(flow)
        while True:
            if isinstance(effect, ReadChunk):
                effect = flow.send(next(effect.source, b""))
                continue
            if isinstance(effect, FlowEvent):
                effect = flow.send(None)
                continue
            if sent is not None:
                sent.append(effect)
            response = routes.get(urlsplit(effect.url).path, (404, b""))
            response = response(effect) if callable(response) else response
            effect = (
                flow.throw(response)
                if isinstance(response, UpstreamError)
                else flow.send(make_http_result(response))
            )
    except StopIteration as stop:
        return stop.value


def make_http_result(response):
    status, body = response if isinstance(response, tuple) else (200, response)
    if isinstance(body, list):
        return FetchResponse(status, {}, source=iter(body))
    return FetchResponse(status, {}, body if isinstance(body, bytes) else json.dumps(body).encode())


def make_chat_upstream():
    return create_upstream("http://server.invalid/v1", "openai")


def stream_events(upstream, routes, body=HELLO_BODY):
    stream = run_flow(upstream.open_stream(make_model_request(body)), routes)
    events = stream.buffered_events
    for chunk in stream.source:
        events += stream.decoder.feed(chunk)
    events += stream.decoder.finish()
    assert_valid_event_sequence(events)
    return events


def assert_valid_event_sequence(events):
    event_types = [event["type"] for event in events]
    assert event_types[0] == "message_start"
    assert event_types[-2:] == ["message_delta", "message_stop"]
    block_count, is_open = 0, False
    for event in events[1:-2]:
        assert event["index"] == block_count
        assert is_open == (event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        block_count += not is_open
    assert not is_open


def encode_frame(value):
    return b"data: %b\n\n" % json.dumps(value, ensure_ascii=False).encode()


def make_chat_frames(*deltas, finish="stop"):
    chunks = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": finish}]
    return [encode_frame({"choices": [choice]}) for choice in chunks] + [b"data: [DONE]\n\n"]


def stream_message(*deltas, finish="stop", **fields):
    return assemble_message(
        stream_events(
            make_chat_upstream(), {CHAT_PATH: make_chat_frames(*deltas, finish=finish)}, HELLO_BODY | fields
        )
    )


def make_completion(finish="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish}]}


def create_message(response, **fields):
    return run_flow(
        make_chat_upstream().create_message(make_model_request(HELLO_BODY | fields)), {CHAT_PATH: response}
    ).message


def make_model_request(body):
    return ModelRequest(MessagesApi(), body, body, Size(), CALLER)
