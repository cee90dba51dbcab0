"""Binds a listening socket and serves an ASGI app on it with uvicorn."""

import asyncio
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from typing import Any

import httptools
import uvicorn

from compactd.runtime.settings import ConfigError, format_setting_name

_BACKLOG = 2048
_MAX_HEAD_BYTES = 64 * 1024
_UPGRADE_SEARCH_BYTES = 4096
_H2C_UPGRADE_HEADER = re.compile(rb"\r\n(?i:upgrade): ?h2c(?=\r\n)")
_HEAD_TOO_LARGE_RESPONSE = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"The request line and headers exceed 64 KB."
)
# Longer than the idle timeout of clients and load balancers, so that they close the connection first.
_KEEP_ALIVE_SECONDS = 75


@cache
def _load_httptools_protocol() -> Callable[..., asyncio.Protocol]:
    config = uvicorn.Config(lambda: None, factory=True, http="httptools", ws="none", log_config=None)
    config.load()
    return config.http_protocol_class


class _GuardedHttpProtocol:
    """Wraps uvicorn's httptools protocol to work around two of its defects.

    It buffers the request line and headers without a limit, before any API key is checked. It also discards
    the body of a request with an `Upgrade: h2c` header, which Java's HTTP client sends.
    """

    def __init__(self, **kwargs: Any) -> None:
        self._uvicorn_protocol = _load_httptools_protocol()(**kwargs)
        callbacks = SimpleNamespace(
            on_headers_complete=self._reset_byte_limit, on_body=self._reset_byte_limit
        )
        self._parser = httptools.HttpRequestParser(callbacks)
        self._reset_byte_limit()

    def _reset_byte_limit(self, _body: bytes = b"") -> None:
        self._remaining_head_bytes = _MAX_HEAD_BYTES

    def __getattr__(self, name: str) -> Any:
        return getattr(self._uvicorn_protocol, name)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._uvicorn_protocol.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        # A JSON body cannot contain a raw CRLF before this text, so only a header can match.
        if upgrade_match := _H2C_UPGRADE_HEADER.search(data, 0, _UPGRADE_SEARCH_BYTES):
            data = data[: upgrade_match.start()] + data[upgrade_match.end() :]
        remaining_data = memoryview(data)
        while remaining_data:
            chunk = remaining_data[: self._remaining_head_bytes]
            remaining_data = remaining_data[self._remaining_head_bytes :]
            self._remaining_head_bytes -= len(chunk)
            # uvicorn's parser detects the same errors, and sends the error response.
            with suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._parser.feed_data(chunk)
            if not self._remaining_head_bytes:
                self._transport.write(_HEAD_TOO_LARGE_RESPONSE)
                self._transport.close()
                return
        self._uvicorn_protocol.data_received(data)


def create_listener(host: str, port: int) -> tuple[socket.socket, str]:
    """Return a listening socket on `host` and `port`, and its URL. Port 0 selects a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", None) or "invalid address"
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {reason}. "
            f"See {format_setting_name('host')}, {format_setting_name('port')}."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if ":" in url_host:
        url_host = f"[{url_host}]"
    return listener, f"http://{url_host}:{listener.getsockname()[1]}"


def serve_app(factory: Callable[[], Any] | str, listener: socket.socket, workers: int = 1) -> None:
    """Serve the app from `factory` on `listener` until SIGINT or SIGTERM, then wait for active requests.

    If `workers` is greater than 1, `factory` must be an import path.
    """
    options: dict[str, Any] = {
        "factory": True,
        "workers": workers,
        "http": _GuardedHttpProtocol,
        "ws": "none",
        "log_level": "warning",
        "access_log": False,
        "proxy_headers": False,
        "server_header": False,
        "backlog": _BACKLOG,
        "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
    }
    if workers == 1:
        with suppress(KeyboardInterrupt):
            uvicorn.Server(uvicorn.Config(factory, **options)).run([listener])
    elif sys.platform != "win32":
        uvicorn.run(factory, fd=listener.fileno(), **options)
    else:
        # On Windows, uvicorn cannot inherit a socket by file descriptor, so it binds the address again.
        host, port = listener.getsockname()[:2]
        listener.close()
        uvicorn.run(factory, host=host, port=port, **options)
