"""Protects a local server against cross-site requests and DNS rebinding."""

from collections.abc import Iterable, Mapping
from ipaddress import ip_address

from compactd.errors import ApiError


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_ip_address(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def _parse_hostname(authority: str) -> str:
    """Return the host in `authority`, without its port or IPv6 brackets."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0]
    return authority.partition(":")[0].lower().removesuffix(".")


class BrowserGuard:
    """Rejects requests that a web page from another origin may have sent.

    Args:
        bind_host: The address that the server listens on.
        allowed_hosts: Additional host names to accept in the `Host` header.
        any_host: Whether to accept any `Host` if `bind_host` is not a loopback address. This is safe only
            for a server that requires an API key.
    """

    def __init__(
        self, bind_host: str = "127.0.0.1", allowed_hosts: Iterable[str] = (), *, any_host: bool = False
    ) -> None:
        self._is_public = not is_loopback_host(bind_host)
        self._allows_any_host = any_host and self._is_public
        self._allowed_hostnames = {
            "localhost",
            "127.0.0.1",
            bind_host.lower(),
            *map(_parse_hostname, allowed_hosts),
        }

    def validate_request(self, method: str, headers: Mapping[str, str]) -> None:
        """Raise `ApiError` if `method` and `headers` (lowercase keys) indicate a cross-site request."""
        host = headers.get("host", "")
        hostname = _parse_hostname(host)
        # An attacker's domain can be rebound to this machine, but an IP address cannot.
        if not (
            hostname in self._allowed_hostnames
            or self._allows_any_host
            or is_loopback_host(hostname)
            or (self._is_public and _is_ip_address(hostname))
        ):
            raise ApiError(403, f"Host header {hostname!r:.100} is not allowed. Add it with --allow-host.")
        origin = headers.get("origin")
        is_cross_origin = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if is_cross_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise ApiError(403, "Cross-origin requests are not allowed (Origin or Sec-Fetch-Site header).")
        # Forms and simple fetch requests, which skip the CORS preflight, cannot send this content type.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and media_type != "application/json":
            raise ApiError(415, f"content-type: must be application/json, got {media_type!r:.60}")
