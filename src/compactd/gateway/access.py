"""Authenticates requests to the gateway, and selects the API key that is sent upstream."""

import hmac
from collections.abc import Mapping

from compactd.apis.protocol import Caller
from compactd.errors import ApiError
from compactd.history.betas import parse_betas
from compactd.runtime import keys
from compactd.runtime.browser_guard import BrowserGuard, is_loopback_host
from compactd.runtime.settings import ConfigError, Settings, format_setting_name


class Authenticator:
    """Validates the origin and the API key of each request."""

    def __init__(self, settings: Settings) -> None:
        self._api_keys = [key.encode() for key in keys.get_api_keys()]
        self._upstream_key = keys.get_upstream_key()
        if self._upstream_key and not self._api_keys and not is_loopback_host(settings.host):
            raise ConfigError(
                f"{format_setting_name('host')}: {settings.host!r} is not a loopback address, "
                "so unauthenticated remote clients could use COMPACTD_UPSTREAM_KEY. "
                "Set COMPACTD_API_KEYS, or listen on 127.0.0.1."
            )
        self._guard = BrowserGuard(settings.host, settings.allow_host, any_host=bool(self._api_keys))

    def authenticate_request(self, method: str, headers: Mapping[str, str]) -> Caller:
        """Return the request's `Caller`. Raise `ApiError` if its origin, key or headers are invalid."""
        self._guard.validate_request(method, headers)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer_token = token.strip() if scheme.lower() == "bearer" else ""
        client_keys = [key for key in (bearer_token, headers.get("x-api-key")) if key]
        if self._api_keys:
            client_keys = [key for key in client_keys if self._is_valid_key(key)]
            if not client_keys:
                raise ApiError(
                    401,
                    "Missing or invalid API key. Send a gateway API key as a bearer token or in x-api-key.",
                )
        identity = client_keys[0] if client_keys else ""
        forwarded_headers = {name: value for name, value in headers.items() if name.startswith("anthropic-")}
        if not all(
            value.isascii() and value.isprintable() for value in (identity, *forwarded_headers.values())
        ):
            raise ApiError(
                400, "The authorization, x-api-key and anthropic-* headers must be printable ASCII."
            )
        betas = parse_betas([forwarded_headers.pop("anthropic-beta", "")])
        # A gateway API key must never be sent upstream.
        forwardable_key = None if self._api_keys else identity
        return Caller(identity, self._upstream_key or forwardable_key or None, betas, forwarded_headers)

    def _is_valid_key(self, key: str) -> bool:
        return any(hmac.compare_digest(key.encode("latin-1"), api_key) for api_key in self._api_keys)
