"""A blocking HTTP client, and the socket options, proxy rules and errors shared with the gateway."""

import socket
import urllib.request
from base64 import b64encode
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

import msgspec

from compactd.engine.effects import Fetch, FetchResponse
from compactd.errors import UpstreamError
from compactd.history.request_limits import MEGABYTE
from compactd.runtime.browser_guard import is_loopback_host

if TYPE_CHECKING:
    import urllib3

MAX_RESPONSE_BYTES = 64 * MEGABYTE
_KEEP_ALIVE_SECONDS = 30
_KEEP_ALIVE_OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE_SECONDS)
        # TCP_KEEPALIVE is the macOS name of TCP_KEEPIDLE.
        for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
        if hasattr(socket, name)
    ),
]
_DEFAULT_HEADERS = {"content-type": "application/json", "user-agent": "compactd", "connection": "close"}


def enable_keep_alive(connection: socket.socket) -> socket.socket:
    """Enable TCP keep-alive on `connection`, so that routers and firewalls do not drop it while idle."""
    with suppress(OSError):
        for option in _KEEP_ALIVE_OPTIONS:
            connection.setsockopt(*option)
    return connection


def get_proxy_url(url: str) -> str | None:
    """Return the proxy for `url` from the environment or system settings. Loopback hosts use none."""
    target = urlsplit(url)
    if is_loopback_host(target.hostname or "") or urllib.request.proxy_bypass(target.hostname or ""):
        return None
    return urllib.request.getproxies().get(target.scheme)


def build_connection_error(error: BaseException, timeout: float) -> UpstreamError:
    """Convert a connection `error` to an `UpstreamError`: 504 if `timeout` seconds elapsed, else 502."""
    if isinstance(error, TimeoutError):
        return UpstreamError(504, f"The upstream request timed out after {timeout:g} s (see --timeout).")
    error_type = type(error).__name__
    return UpstreamError(
        502, f"The upstream connection failed ({error_type}). Check that a server is running at --upstream."
    )


def build_response_too_large_error() -> UpstreamError:
    """Return the error for a response that exceeds `MAX_RESPONSE_BYTES`."""
    return UpstreamError(
        502,
        "The upstream response body exceeds the limit of 64 MB.",
        headers={"x-should-retry": "false"},
    )


def send_blocking_request(effect: Fetch, timeout: float) -> FetchResponse:
    """Send one request, without retries or redirects, and read the complete response even if it streams.

    `timeout` applies to connecting and to each read, unless `effect.timeout_seconds` overrides it.
    """
    # Imported here because the gateway uses this module but not urllib3.
    import urllib3

    headers = urllib3.HTTPHeaderDict(_DEFAULT_HEADERS)
    headers.update(effect.headers)
    try:
        with (
            _create_pool_manager(get_proxy_url(effect.url)) as pool_manager,
            pool_manager.urlopen(
                "GET" if effect.body is None else "POST",
                effect.url,
                body=None if effect.body is None else msgspec.json.encode(effect.body),
                headers=headers,
                timeout=effect.timeout_seconds or timeout,
                retries=False,
                redirect=False,
                preload_content=False,
            ) as response,
        ):
            body = response.read(MAX_RESPONSE_BYTES + 1, decode_content=False)
    except urllib3.exceptions.HTTPError as error:
        raise build_connection_error(_unwrap_error(error), effect.timeout_seconds or timeout) from error
    if len(body) > MAX_RESPONSE_BYTES:
        raise build_response_too_large_error()
    return FetchResponse(
        response.status, {name.lower(): value for name, value in response.headers.items()}, body
    )


def _create_pool_manager(proxy_url: str | None) -> "urllib3.PoolManager":
    """Return a pool manager that uses TCP keep-alive, and connects through `proxy_url` if it is set."""
    import urllib3

    socket_options = [*urllib3.connection.HTTPConnection.default_socket_options, *_KEEP_ALIVE_OPTIONS]
    if not proxy_url:
        return urllib3.PoolManager(socket_options=socket_options)
    # urllib3 requires a scheme in the proxy URL, and ignores credentials in it.
    scheme, _, authority = proxy_url.rpartition("://")
    credentials, _, address = authority.rpartition("@")
    proxy_headers = {}
    if credentials:
        proxy_headers["proxy-authorization"] = f"Basic {b64encode(unquote(credentials).encode()).decode()}"
    return urllib3.ProxyManager(
        f"{scheme or 'http'}://{address}", proxy_headers=proxy_headers, socket_options=socket_options
    )


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the socket, TLS or protocol error that a urllib3 exception wraps.

    The wrapper's type is misleading: a rejected connection is a subclass of `ConnectTimeoutError`.
    """
    from urllib3.exceptions import HTTPError

    while isinstance(error, HTTPError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error
