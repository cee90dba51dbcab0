"""The gateway's HTTP server: request limits and graceful shutdown."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import start_gateway, wait_until
from tests.support.messages import make_filler_text, make_user_message

MESSAGE_REQUEST = {"model": "test-model", "max_tokens": 500, "messages": [make_user_message("Hi")]}


@pytest.mark.parametrize("worker_count", [1, 2])
def test_server_finishes_streams_after_sigterm(worker_count):
    reply_text = make_filler_text(150)
    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, "--workers", worker_count) as gateway,
        ThreadPoolExecutor(20) as pool,
    ):
        upstream.reply_factory = lambda request: ScriptedReply(reply_text, chunk_delay=0.015)

        def read_stream(_):
            with gateway.client.messages.stream(**MESSAGE_REQUEST) as stream:
                return stream.get_final_text()

        replies = pool.map(read_stream, range(20))
        wait_until(lambda: len(upstream.requests) == 20)
        gateway.process.send_signal(signal.SIGTERM)
        assert list(replies) == [reply_text] * 20
        assert gateway.process.wait(20) in (0, -signal.SIGTERM)


@pytest.mark.parametrize(
    "request_prefix",
    [
        b"GET /",
        b"GET /healthz HTTP/1.1\r\nx: ",
        b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\nGET /",
        b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        b"transfer-encoding: chunked\r\n\r\n0\r\ntrailer: ",
    ],
    ids=["path", "header", "second request", "trailer"],
)
def test_server_limits_request_head_size(request_prefix):
    with (
        start_gateway() as gateway,
        socket.create_connection(("127.0.0.1", int(gateway.url.rpartition(":")[2]))) as client,
    ):
        with pytest.raises(ConnectionError):
            client.sendall(request_prefix + b"a" * 50_000_000)
        assert gateway.http.get("/healthz", headers={"x": "a" * 60_000}).status_code == 200


def test_server_ignores_http2_upgrade():
    with FakeUpstream("openai") as upstream, start_gateway(upstream) as gateway:
        response = gateway.post(
            MESSAGE_REQUEST, connection="Upgrade, HTTP2-Settings", upgrade="h2c", http2_settings="AAMAAABk"
        )
        assert response.json()["content"][0]["text"] == "ok"
