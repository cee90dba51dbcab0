"""The blocking HTTP client, against a scripted loopback server that also acts as the proxy."""

import gzip
import os
import socket
import sys
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from compactd.engine.effects import Fetch
from compactd.errors import UpstreamError
from compactd.runtime import http_client
from compactd.runtime.http_client import send_blocking_request

TIMEOUT_SECONDS = 30
CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class ScriptedHandler(BaseHTTPRequestHandler):
    """Record each request, send the server's `response` bytes, and close once `may_close` is set."""

    def send_scripted_response(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append(self)
        self.wfile.write(self.server.response)
        self.server.may_close.wait(TIMEOUT_SECONDS)

    do_GET = do_POST = do_CONNECT = send_scripted_response


@pytest.fixture
def scripted_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.address}/v1"
        server.requests = []
        server.response = build_response(200)
        server.may_close = threading.Event()
        server.may_close.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_close.set()
        server.shutdown()


@pytest.fixture
def proxy_env(monkeypatch):
    """Unset the proxy environment variables, and treat the loopback server as a remote host."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(http_client, "is_loopback_host", lambda _host: False)
    return monkeypatch


def build_response(status, body=b"", header="X-Name: value"):
    return f"HTTP/1.1 {status} Reason\r\n{header}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def fetch_url(url, **fields):
    return send_blocking_request(Fetch(url, {"Authorization": "Bearer key"}, **fields), TIMEOUT_SECONDS)


def test_fetch_posts_json_and_reads_complete_stream(scripted_server):
    scripted_server.response = CHUNKED_HEAD + b"3\r\none\r\n3\r\ntwo\r\n0\r\n\r\n"
    response = fetch_url(scripted_server.url, body={"model": "m"}, stream=True)
    [request] = scripted_server.requests
    assert (request.command, request.body) == ("POST", b'{"model":"m"}')
    assert request.headers["content-type"] == "application/json"
    assert request.headers["authorization"] == "Bearer key"
    assert response.body == b"onetwo"
    assert response.headers == {"transfer-encoding": "chunked"}


@pytest.mark.parametrize(("status", "header"), [(307, "Location: /other"), (503, "Retry-After: 0")])
def test_fetch_neither_redirects_nor_retries(scripted_server, status, header):
    scripted_server.response = build_response(status, header=header)
    assert fetch_url(scripted_server.url).status == status
    assert len(scripted_server.requests) == 1


@pytest.mark.parametrize("response", [b"", b"not HTTP\r\n", CHUNKED_HEAD + b"9\r\none"])
def test_fetch_raises_502_without_retry_on_broken_response(scripted_server, response):
    scripted_server.response = response
    with pytest.raises(UpstreamError) as raised:
        fetch_url(scripted_server.url)
    assert raised.value.status == 502
    assert len(scripted_server.requests) == 1


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS drops packets to a port that is only bound")
def test_fetch_raises_502_on_rejected_connection():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(UpstreamError, match="ConnectionRefusedError") as raised:
            fetch_url(f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
    assert raised.value.status == 502


@pytest.mark.parametrize("response", [b"", CHUNKED_HEAD])
def test_fetch_raises_504_on_timeout(scripted_server, response):
    scripted_server.response = response
    scripted_server.may_close.clear()
    with pytest.raises(UpstreamError) as raised:
        fetch_url(scripted_server.url, timeout_seconds=0.1)
    assert raised.value.status == 504


def test_fetch_rejects_body_over_size_limit(scripted_server, monkeypatch):
    monkeypatch.setattr(http_client, "MAX_RESPONSE_BYTES", 100)
    scripted_server.response = build_response(200, b"x" * 100)
    assert len(fetch_url(scripted_server.url).body) == 100
    scripted_server.response = build_response(200, b"x" * 101)
    with pytest.raises(UpstreamError, match="64 MB"):
        fetch_url(scripted_server.url)


def test_fetch_does_not_decompress(scripted_server):
    body = gzip.compress(b"x" * 1000)
    scripted_server.response = build_response(200, body, "Content-Encoding: gzip")
    assert fetch_url(scripted_server.url).body == body
    assert scripted_server.requests[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_fetch_uses_proxy_with_credentials(scripted_server, proxy_env, scheme):
    proxy_env.setenv("HTTP_PROXY", f"{scheme}user:p%40ss@{scripted_server.address}")
    fetch_url(scripted_server.url)
    [request] = scripted_server.requests
    assert request.path == scripted_server.url
    assert request.headers["proxy-authorization"] == f"Basic {b64encode(b'user:p@ss').decode()}"


def test_fetch_tunnels_https_through_proxy(scripted_server, proxy_env):
    proxy_env.setenv("HTTPS_PROXY", f"http://user:password@{scripted_server.address}")
    scripted_server.response = build_response(403)
    with pytest.raises(UpstreamError):
        fetch_url(f"https://{scripted_server.address}/v1")
    [request] = scripted_server.requests
    assert (request.command, request.path) == ("CONNECT", scripted_server.address)
    assert "proxy-authorization" in request.headers
    assert "authorization" not in request.headers


def test_fetch_bypasses_proxy_for_no_proxy_host(scripted_server, proxy_env):
    proxy_env.setenv("HTTP_PROXY", f"http://{scripted_server.address}")
    proxy_env.setenv("NO_PROXY", "127.0.0.1")
    fetch_url(scripted_server.url)
    assert scripted_server.requests[0].path == "/v1"


def test_fetch_bypasses_proxy_for_loopback_host(scripted_server, monkeypatch):
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("http_proxy", f"http://{scripted_server.address}")
    fetch_url(scripted_server.url)
    assert scripted_server.requests[0].path == "/v1"
