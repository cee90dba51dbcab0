"""Tests for the gateway's handling of upstream errors, client disconnects and resource limits."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA, THRESHOLD_BETA, start_gateway, wait_until
from tests.support.messages import make_compact_config, make_dialogue, make_filler_text, make_user_message
from tests.support.timeouts import shorten_ping_interval

MESSAGE_BODY = {"model": "test-model", "max_tokens": 500, "messages": [make_user_message("Hi")]}
COMPACTION_BODY = {**MESSAGE_BODY, "messages": make_dialogue(2), "compaction": {"type": "summarize"}}
JSON_HEADERS = {"content-type": "application/json"}


@pytest.fixture(params=["openai", "anthropic"])
def upstream(request):
    with FakeUpstream(request.param) as server:
        yield server


def open_request(gateway, body, *betas, content_length=None):
    data = json.dumps(body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(gateway.url.rpartition(":")[2])))
    request_head = (
        "POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        f"anthropic-beta: {','.join(betas)}\r\ncontent-length: {content_length or len(data)}\r\n\r\n"
    )
    connection.sendall(request_head.encode() + data)
    return connection


def test_gateway_returns_error_when_upstream_is_unreachable():
    with FakeUpstream("openai") as upstream:
        pass
    with start_gateway(upstream) as gateway:
        for stream in (False, True):
            assert gateway.post({**MESSAGE_BODY, "stream": stream}).status_code == 502
            response = gateway.post({**COMPACTION_BODY, "stream": stream}, ON_DEMAND_BETA)
            assert response.status_code == 529
            assert response.json()["error"]["details"]["error_code"] == "compaction_unavailable"
        assert gateway.get_metric("compactd_upstream_errors_total", status="502") == 4


def test_gateway_returns_error_for_malformed_or_failed_upstream_response(upstream):
    with start_gateway(upstream) as gateway:
        for stream in (False, True):
            for reply, expected_status in (
                (RawResponse(200, "<html>Sign in</html>", "text/html"), 502),
                (RawResponse(502, "<html>Bad gateway</html>", "text/html"), 502),
                (RawResponse(200, '{"choices": [', "application/json"), 502),
                (RawResponse(200, "data: {broken\n\n", "text/event-stream"), 502),
                (ScriptedError(429, headers={"retry-after": "7"}), 429),
            ):
                upstream.queue_replies(reply)
                response = gateway.post({**MESSAGE_BODY, "stream": stream})
                assert (response.status_code, response.json()["type"]) == (expected_status, "error")
            assert response.headers["retry-after"] == "7"


def test_gateway_returns_error_on_upstream_timeout(upstream):
    with start_gateway(upstream, "--timeout", 0.3) as gateway:
        for stream in (False, True):
            upstream.queue_replies(ScriptedReply("late", release_event=threading.Event()))
            response = gateway.post({**MESSAGE_BODY, "stream": stream})
            assert (response.status_code, response.json()["type"]) == (504, "error")
        upstream.queue_replies(ScriptedReply(make_filler_text(50), chunk_delay=10))
        with pytest.raises(anthropic.APIStatusError), gateway.client.messages.stream(**MESSAGE_BODY) as reply:
            reply.get_final_message()


def test_gateway_cancels_upstream_request_on_client_disconnect(upstream):
    with start_gateway(upstream) as gateway:
        cases = [
            (MESSAGE_BODY, ScriptedReply("never", release_event=threading.Event())),
            (COMPACTION_BODY, ScriptedReply("never", release_event=threading.Event())),
            (
                {**COMPACTION_BODY, "messages": make_dialogue(100, 1000)},
                ScriptedReply("never", release_event=threading.Event()),
            ),
            ({**MESSAGE_BODY, "stream": True}, ScriptedReply(make_filler_text(2000), chunk_delay=0.05)),
        ]
        for request_count, (body, reply) in enumerate(cases, 1):
            upstream.queue_replies(reply)
            with open_request(gateway, body, ON_DEMAND_BETA):
                wait_until(lambda: len(upstream.requests) == request_count)  # noqa: B023
            wait_until(lambda: upstream.cancelled_count == request_count)  # noqa: B023
        wait_until(lambda: gateway.log.count(" 499 ") == len(cases))


def test_stream_sends_pings_during_summary_and_error_event_on_failure():
    on_demand_release = threading.Event()
    threshold_release = threading.Event()
    threshold_body = {
        **MESSAGE_BODY,
        "messages": [*make_dialogue(20, 200), make_user_message("Hi")],
        "context_management": make_compact_config(2000),
    }

    def read_event_names(gateway, body, beta, release_event):
        with gateway.http.stream(
            "POST", "/v1/messages", json={**body, "stream": True}, headers={"anthropic-beta": beta}
        ) as response:
            event_names = []
            for line in response.iter_lines():
                release_event.set()
                if line.startswith("event: "):
                    event_names.append(line.removeprefix("event: "))
            # Under CPU load, additional pings may precede the upstream response.
            return [event_names[0], *(name for name in event_names[1:] if name != "ping")]

    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, "--min-trigger", 100, prepare=shorten_ping_interval) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        upstream.reply_factory = lambda request: (
            ScriptedReply(
                "Gist.",
                release_event=threshold_release if "question-9" in request.text else on_demand_release,
            )
            if request.is_summary
            else ScriptedError(500)
        )
        on_demand_future = pool.submit(
            read_event_names, gateway, COMPACTION_BODY, ON_DEMAND_BETA, on_demand_release
        )
        threshold_future = pool.submit(
            read_event_names, gateway, threshold_body, THRESHOLD_BETA, threshold_release
        )
        assert on_demand_future.result()[:2] == ["ping", "message_start"]
        assert on_demand_future.result()[-1] == "message_stop"
        assert threshold_future.result() == ["ping", "error"]


def test_gateway_rejects_oversized_deeply_nested_and_malformed_bodies():
    with start_gateway() as gateway:
        with open_request(gateway, MESSAGE_BODY, content_length=33 * 2**20) as connection:
            assert connection.recv(100).startswith(b"HTTP/1.1 413")
        response = gateway.http.post(
            "/v1/messages", content=(b" " * 2**20 for _ in range(33)), headers=JSON_HEADERS
        )
        assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")
        for depth, expected_status in ((120, 200), (129, 400), (100_000, 400)):
            data = json.dumps(MESSAGE_BODY)[:-1] + f', "extra": {"[" * depth}{"]" * depth}}}'
            response = gateway.http.post("/v1/messages/count_tokens", content=data, headers=JSON_HEADERS)
            assert response.status_code == expected_status
            assert ("nested" in response.text) == (expected_status == 400)
        for data in (
            b"",
            b"{",
            b"[]",
            b"null",
            b'{"model": "\xff"}',
            b'{"model": "\\ud83d"}',
            b'{"a": 1e999}',
        ):
            assert gateway.http.post("/v1/messages", content=data, headers=JSON_HEADERS).status_code == 400


def test_max_requests_limits_concurrent_requests():
    release_event = threading.Event()
    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, "--max-requests", 2) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        upstream.reply_factory = lambda request: ScriptedReply("ok", release_event=release_event)
        futures = [pool.submit(gateway.post, MESSAGE_BODY) for _ in range(2)]
        wait_until(lambda: len(upstream.requests) == 2)
        rejected_response = gateway.post(MESSAGE_BODY)
        assert (rejected_response.status_code, rejected_response.headers["retry-after"]) == (529, "1")
        assert gateway.http.get("/healthz").status_code == gateway.http.get("/metrics").status_code == 200
        release_event.set()
        assert [future.result().status_code for future in futures] == [200, 200]
        assert gateway.post(MESSAGE_BODY).status_code == 200


def test_gateway_applies_backpressure_when_client_stops_reading():
    """The upstream sends up to 400 MB, which the gateway would have to buffer without backpressure."""
    total_bytes = 400 * 2**20
    sent_byte_counts = []
    chunk = {"choices": [{"index": 0, "delta": {"content": "x" * 60_000}}]}
    frame = f"data: {json.dumps(chunk)}\n\n".encode()

    def serve_large_stream(listener):
        while not sent_byte_counts:
            with listener.accept()[0] as connection:
                if not connection.recv(65536).startswith(b"POST"):
                    connection.sendall(
                        b"HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
                    )
                    continue
                connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
                connection.settimeout(1)
                sent_bytes = 0
                try:
                    while sent_bytes < total_bytes:
                        connection.sendall(frame)
                        sent_bytes += len(frame)
                except TimeoutError:
                    pass
                sent_byte_counts.append(sent_bytes)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_large_stream, args=[listener], daemon=True).start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with (
            start_gateway(None, "--upstream", url) as gateway,
            open_request(gateway, {**MESSAGE_BODY, "stream": True}),
        ):
            assert wait_until(lambda: sent_byte_counts)[0] < total_bytes / 8


def test_metrics_endpoint_aggregates_across_workers():
    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, "--workers", 2) as gateway,
        ThreadPoolExecutor(6) as pool,
    ):
        upstream.reply_factory = lambda request: ScriptedReply("Gist.", usage=(1000, 100), delay=0.02)
        upstream.queue_replies(ScriptedError(500), ScriptedReply(" ", usage=(1000, 100)))
        body = {**COMPACTION_BODY, "messages": make_dialogue(30, 500), "max_tokens": 300}
        list(pool.map(lambda _: gateway.post(body, ON_DEMAND_BETA, connection="close"), range(24)))
        for outcome, expected_count in (("model", 22), ("missing", 1), ("failed", 1)):
            assert (
                gateway.get_metric("compactd_compactions_total", kind="on_demand", outcome=outcome)
                == expected_count
            )
        assert gateway.get_metric("compactd_tokens_spent_total", type="input") == 23_000
        assert gateway.get_metric("compactd_tokens_saved_total") > 22 * 300
        assert gateway.get_metric("compactd_wait_seconds_count") == 24
        assert gateway.get_metric("compactd_upstream_errors_total") == 1


def test_gateway_trims_whitespace_in_forwarded_header(upstream):
    with start_gateway(upstream) as gateway:
        upstream.queue_replies(ScriptedError(429, headers={"retry-after": " 7 "}))
        assert gateway.post(MESSAGE_BODY).headers["retry-after"] == "7"


def test_on_demand_compaction_discards_summary_after_timeout(upstream):
    release_event = threading.Event()
    with start_gateway(upstream, "--timeout", 1) as gateway:
        upstream.queue_replies(ScriptedReply("Stale.", release_event=release_event))
        assert "compaction_unavailable" in gateway.post(COMPACTION_BODY, ON_DEMAND_BETA).text
        release_event.set()
        response = gateway.post(COMPACTION_BODY, ON_DEMAND_BETA)
        assert response.json()["content"][0]["content"].startswith("Summary so far.")
