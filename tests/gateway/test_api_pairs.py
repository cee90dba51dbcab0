"""Tests for every pair of client API and upstream API, streaming and non-streaming."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from tests.support.dialogues import API_ERRORS, Turn
from tests.support.fake_upstream import (
    FakeUpstream,
    RawResponse,
    ScriptedError,
    ScriptedReply,
    make_default_reply,
)
from tests.support.gateway import start_gateway, wait_until
from tests.support.messages import make_filler_text, make_image_block
from tests.support.timeouts import shorten_ping_interval

WINDOW_TOKENS = 8000
GATEWAY_KEY, UPSTREAM_KEY = "key-of-the-gateway", "key-of-the-server"
KEY_ENV = {"COMPACTD_API_KEYS": GATEWAY_KEY, "COMPACTD_UPSTREAM_KEY": UPSTREAM_KEY}
AUTH_HEADERS = {"authorization": f"Bearer {GATEWAY_KEY}"}
USER_RULE = "Never ship on a Friday."


@pytest.fixture(scope="module", params=["anthropic", "openai", "responses"])
def upstream_and_gateways(request):
    """Yield a fake upstream and two gateways: `auto` with `--auto`, and `plain` with `--max-requests 1`."""
    with ExitStack() as stack:
        upstream = stack.enter_context(FakeUpstream(request.param, WINDOW_TOKENS))
        auto_gateway = stack.enter_context(start_gateway(upstream, "--auto", "--ahead", env=KEY_ENV))
        plain_gateway = stack.enter_context(
            start_gateway(upstream, "--max-requests", 1, env=KEY_ENV, prepare=shorten_ping_interval)
        )
        auto_gateway.http.headers.update(AUTH_HEADERS)
        plain_gateway.http.headers.update(AUTH_HEADERS)
        yield SimpleNamespace(upstream=upstream, auto=auto_gateway, plain=plain_gateway)
        assert not re.search(f"{GATEWAY_KEY}|{UPSTREAM_KEY}|Friday", auto_gateway.log + plain_gateway.log)


@pytest.fixture
def upstream(upstream_and_gateways, request):
    upstream_and_gateways.upstream.requests.clear()
    upstream_and_gateways.upstream.reply_factory = make_default_reply
    upstream_and_gateways.upstream.models = [request.node.name]
    return upstream_and_gateways.upstream


@pytest.fixture
def dialogue_factory(upstream_and_gateways, dialogue_class, request):
    """Yield a dialogue factory. Each test uses a unique model name to isolate learned model limits."""
    with ExitStack() as stack:

        def start_dialogue(gateway=upstream_and_gateways.auto, streamed=False, key=GATEWAY_KEY):
            return dialogue_class(
                stack.enter_context(dialogue_class.make_client(gateway.url, key)), request.node.name, streamed
            )

        yield start_dialogue


def capture_api_error(dialogue):
    with pytest.raises(API_ERRORS) as exc_info:
        dialogue.request_reply()
    return exc_info.value


def get_dialogue_requests(dialogue, upstream):
    """Return the requests for `dialogue.model`, excluding background summaries of earlier tests."""
    return [request for request in upstream.requests if request.body["model"] == dialogue.model]


def parse_error(response, dialogue_class):
    """Return the error object of `response`, asserting that it matches the client API's error schema."""
    body = response.json()
    if dialogue_class.path == "/v1/messages":
        assert body["type"] == "error"
        assert {"type", "message"} <= body["error"].keys()
    else:
        assert body.keys() == {"error"}
        assert body["error"].keys() == {"message", "type", "param", "code"}
    return body["error"]


def test_gateway_translates_text_images_usage_and_truncated_response(dialogue_factory, upstream, streamed):
    dialogue = dialogue_factory(streamed=streamed)
    image = make_image_block()
    upstream.queue_replies(
        ScriptedReply("Grüße, 世界 🙂", usage=(900, 7, 60)),
        ScriptedReply("And then", stop_reason="max_tokens"),
    )
    dialogue.set_system_prompt("Be brief.")
    dialogue.add_image("What is this?", image)
    assert dialogue.request_reply() == Turn("Grüße, 世界 🙂", [], False, (960, 7, 60))
    dialogue.add_message("Go on.")
    assert dialogue.request_reply().is_truncated
    assert upstream.requests[-1].text == "Be brief.\nWhat is this?\nGrüße, 世界 🙂\nGo on."
    assert image["source"]["data"].encode() in upstream.requests[-1].raw


def test_gateway_round_trips_parallel_tool_calls_and_reasoning(dialogue_factory, upstream, streamed):
    dialogue = dialogue_factory(streamed=streamed)
    tool_calls = [("lookup", {"q": 'a "b"'}), ("lookup", {})]
    upstream.queue_replies(
        ScriptedReply("I will look.", "A private thought.", tool_calls), ScriptedReply("Done.")
    )
    dialogue.set_tool("lookup")
    dialogue.enable_thinking()
    dialogue.add_message("Find both.")
    turn = dialogue.request_reply()
    assert (turn.text, turn.tool_calls) == ("I will look.", tool_calls)
    dialogue.add_tool_results("First result.", "Second result.")
    assert dialogue.request_reply().text == "Done."
    assert [request.status for request in upstream.requests] == [200, 200]
    order_pattern = "Find both.*A private thought.*I will look.*First result.*Second result"
    assert re.search(order_pattern, upstream.requests[-1].text, re.DOTALL)


def test_gateway_estimates_usage_when_upstream_omits_usage(
    dialogue_factory, upstream, streamed, dialogue_class
):
    if (upstream.kind, dialogue_class.path) in (
        ("openai", "/v1/chat/completions"),
        ("responses", "/v1/responses"),
    ):
        pytest.skip("a relayed response is not modified")
    dialogue = dialogue_factory(streamed=streamed)
    upstream.queue_replies(ScriptedReply(make_filler_text(40), usage=False))
    dialogue.add_message(make_filler_text(400))
    input_tokens, output_tokens, _ = dialogue.request_reply().usage
    assert 250 < input_tokens < 600
    assert 25 < output_tokens < 60


def test_gateway_translates_upstream_errors_and_redacts_keys(
    dialogue_factory, upstream_and_gateways, upstream, streamed, dialogue_class
):
    dialogue = dialogue_factory(streamed=streamed)
    dialogue.add_message(USER_RULE)
    initial_error_count = upstream_and_gateways.auto.get_metric(
        "compactd_requests_total", route=dialogue_class.path, status="502"
    )
    for reply, expected_status in (
        (ScriptedError(429, "Slow down.", {"retry-after": "7"}), 429),
        (ScriptedError(401, f"Incorrect key {UPSTREAM_KEY}."), 401),
        (ScriptedError(400, f"No such luck for {UPSTREAM_KEY}."), 400),
        (ScriptedError(500), 502),
        (RawResponse(200, "<html>", "text/html"), 502),
    ):
        upstream.reply_factory = lambda _request, reply=reply: reply
        response = capture_api_error(dialogue).response
        assert (response.status_code, UPSTREAM_KEY in response.text) == (expected_status, False)
        assert parse_error(response, dialogue_class)["message"]
        assert response.headers.get("retry-after") == reply.headers.get("retry-after")
    upstream.reply_factory = lambda _request: ScriptedReply("Half of a long reply", disconnects=True)
    assert "upstream connection" in capture_api_error(dialogue).message
    wait_until(
        lambda: (
            upstream_and_gateways.auto.get_metric(
                "compactd_requests_total", route=dialogue_class.path, status="502"
            )
            == initial_error_count + 3
        )
    )
    assert all(UPSTREAM_KEY in str(request.headers) for request in upstream.requests)
    assert all(GATEWAY_KEY not in str(request.headers) for request in upstream.requests)


def test_gateway_reports_context_overflow_in_client_format(
    dialogue_factory, upstream_and_gateways, upstream, streamed, dialogue_class
):
    dialogue = dialogue_factory(upstream_and_gateways.plain, streamed)
    dialogue.add_message(make_filler_text(WINDOW_TOKENS * 2))
    error = capture_api_error(dialogue)
    assert "prompt is too long" in error.message
    assert dialogue_class.path == "/v1/messages" or error.code == "context_length_exceeded"


def test_auto_keeps_tool_loop_within_window_with_background_summaries(
    dialogue_factory, upstream_and_gateways, upstream, streamed
):
    def make_reply(request):
        return (
            make_default_reply(request)
            if request.is_summary
            else ScriptedReply("", "Next.", [("lookup", {"q": "a"})])
        )

    def count_background_summaries():
        return upstream_and_gateways.auto.get_metric(
            "compactd_compactions_total", kind="ahead", outcome="model"
        )

    dialogue = dialogue_factory(streamed=streamed)
    initial_count = count_background_summaries()
    upstream.reply_factory = make_reply
    dialogue.set_system_prompt("Be brief.")
    dialogue.set_tool("lookup")
    dialogue.add_message(USER_RULE)
    for index in range(12):
        assert dialogue.request_reply().usage[0] < WINDOW_TOKENS
        dialogue.add_tool_results(f"result-{index} {make_filler_text(900, index)}")
    prompts = [request.text for request in upstream.requests if not request.is_summary]
    assert len(prompts) == 12
    assert all(USER_RULE in text for text in prompts)
    assert all("Be brief." in text for text in prompts)
    assert "Summary so far." in prompts[-1]
    assert "result-10 " in prompts[-1]
    assert [request.rejection_message for request in upstream.requests if request.rejection_message] == []
    wait_until(lambda: count_background_summaries() > initial_count)


def test_auto_recovers_from_overflow_when_window_is_unpublished(
    dialogue_factory, upstream, streamed, monkeypatch
):
    monkeypatch.setattr(upstream, "publish_window", False)
    dialogue = dialogue_factory(streamed=streamed)
    dialogue.add_message(USER_RULE)
    for index in range(10):
        dialogue.add_message("Noted.", "assistant")
        dialogue.add_message(f"note-{index} {make_filler_text(900, index)}")
    assert dialogue.request_reply().text == "ok"
    turn_requests = [
        request for request in get_dialogue_requests(dialogue, upstream) if not request.is_summary
    ]
    assert turn_requests[0].rejection_message
    assert USER_RULE in turn_requests[-1].text
    assert "note-9 " in turn_requests[-1].text


def test_gateway_pings_slow_stream_and_counts_stream_toward_max_requests(
    dialogue_factory, upstream_and_gateways, upstream, dialogue_class
):
    release_event = threading.Event()
    ping_event = threading.Event()
    dialogue = dialogue_factory(upstream_and_gateways.plain, streamed=True)
    # The response headers arrive with the first ping.
    dialogue.client._client.event_hooks["response"].append(lambda _response: ping_event.set())
    upstream.reply_factory = lambda _request: ScriptedReply("At last.", release_event=release_event)
    dialogue.add_message("Hi")
    with ThreadPoolExecutor() as pool:
        reply_future = pool.submit(dialogue.request_reply)
        try:
            assert ping_event.wait(30)
            overloaded_response = upstream_and_gateways.plain.http.post(
                dialogue_class.path, json=dialogue.build_body()
            )
        finally:
            release_event.set()
        assert reply_future.result().text == "At last."
    assert overloaded_response.status_code == 529
    assert "--max-requests" in parse_error(overloaded_response, dialogue_class)["message"]


def test_gateway_rejects_invalid_requests_before_upstream_call(
    dialogue_factory, upstream_and_gateways, upstream, dialogue_class
):
    dialogue = dialogue_factory(key="another-key")
    dialogue.add_message("Hi")
    assert capture_api_error(dialogue).status_code == 401
    body = json.dumps(dialogue.build_body())
    for content, headers, expected_status in (
        (body, {"authorization": ""}, 401),
        (body, {"origin": "https://other.example"}, 403),
        (body, {"content-type": "text/plain"}, 415),
        (body, {"content-encoding": "zstd"}, 415),
        (body[:-1], {}, 400),
        ("[]", {}, 400),
        (body[:-1] + ', "metadata": ' + "[" * 5000 + "]" * 5000 + "}", {}, 400),
    ):
        headers = {"content-type": "application/json", **headers}
        response = upstream_and_gateways.auto.http.post(dialogue_class.path, content=content, headers=headers)
        assert response.status_code == expected_status
        assert parse_error(response, dialogue_class)["message"]
    with closing(HTTPConnection(upstream_and_gateways.plain.url.removeprefix("http://"))) as connection:
        oversized_headers = {"content-type": "application/json", "content-length": str(2**30), **AUTH_HEADERS}
        connection.request("POST", dialogue_class.path, body, oversized_headers)
        assert connection.getresponse().status == 413
    assert get_dialogue_requests(dialogue, upstream) == []


def test_models_endpoint_lists_upstream_models(dialogue_factory, upstream):
    assert [model.id for model in dialogue_factory().client.models.list()] == upstream.models
