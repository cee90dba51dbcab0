"""The gateway process of `compactd run`, which serves only requests that contain its token.

It reads its token and settings as a line on standard input, and prints its URL. The launcher then writes the
agent's PID as a line, and an empty line after the agent has exited. Standard input closes whenever the
launcher exits. The gateway then terminates the agent if it is still running, prints its metric totals and
exits.
"""

import hmac
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from compactd.apis.protocol import Caller
from compactd.engine.effects import Fetch, FetchResponse
from compactd.errors import ApiError, CompactdError
from compactd.gateway.access import Authenticator
from compactd.gateway.app import Gateway
from compactd.gateway.monitoring import configure_stderr_logging
from compactd.gateway.request_driver import Transport
from compactd.history.messages import omit_keys
from compactd.history.request_limits import decode_request
from compactd.runtime import asgi_server, keys
from compactd.runtime.agent_lifetime import start_port_holder, terminate_process
from compactd.runtime.settings import Settings

# Summaries are stored under this identity, so that they remain valid when the token or login changes.
# A client of another gateway on the same store cannot use it, because a header cannot contain a newline.
_STORE_IDENTITY = "compactd\nrun"
_CREDENTIAL_HEADERS = ("authorization", "x-api-key")
# These headers describe the agent's connection and body, or are already forwarded by the gateway.
_EXCLUDED_HEADER_PREFIXES = (
    *("host", "connection", "keep-alive", "transfer-encoding", "upgrade", "expect", "proxy-"),
    *("accept", "content-", "idempotency-key", "anthropic-", "compactd-"),
)
_TURN_PATHS = ("/v1/messages", "/v1/chat/completions", "/v1/responses")
_OUTCOMES_WITHOUT_SUMMARY = ("missing", "failed")
_SHUTDOWN_TIMEOUT_SECONDS = 5

# A background job inherits this from the request that started it.
_agent_headers: ContextVar[dict[str, str]] = ContextVar("agent_headers")


def _filter_forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not name.startswith(_EXCLUDED_HEADER_PREFIXES)}


class _TokenAuthenticator(Authenticator):
    """Selects the upstream key for a request whose token `PrivateGateway` has already verified."""

    def __init__(self, settings: Settings, *, uses_login: bool) -> None:
        super().__init__(settings)
        self._uses_login = uses_login

    def authenticate_request(self, method: str, headers: Mapping[str, str]) -> Caller:
        caller = super().authenticate_request(method, headers)
        if not self._uses_login:
            # The agent's credentials are for its provider, and must not be sent to another upstream.
            return replace(caller, identity=_STORE_IDENTITY, key=keys.get_upstream_key())
        _agent_headers.set(_filter_forwarded_headers(headers))
        return replace(caller, identity=_STORE_IDENTITY, key=caller.identity or None)


class _LoginTransport(Transport):
    """Adds the agent's headers to each upstream request, because its login may require any of them."""

    async def send_request(self, effect: Fetch, *, in_thread: bool) -> FetchResponse:
        headers = _agent_headers.get() | omit_keys(dict(effect.headers), *_CREDENTIAL_HEADERS)
        return await super().send_request(replace(effect, headers=headers), in_thread=in_thread)


class _UpstreamGateway(Gateway):
    """The gateway for one upstream."""

    def __init__(self, settings: Settings, *, uses_login: bool) -> None:
        super().__init__(settings)
        self._authenticator = _TokenAuthenticator(settings, uses_login=uses_login)
        if uses_login:
            self._transport = _LoginTransport(settings.upstream or "", settings.timeout)
        self._base_url = settings.upstream
        self.app = self.build_router()

    async def forward_request(self, request: Request) -> Response:
        """Forward a `request` that is not a turn, such as a model listing, and return the response."""
        headers = _filter_forwarded_headers(request.headers) | {
            name: value for name, value in request.headers.items() if name.startswith("anthropic-")
        }
        _agent_headers.set(headers)
        # An OpenAI base URL already ends in `/v1`, but an Anthropic base URL does not.
        path = request.url.path if "anthropic-version" in headers else request.url.path.removeprefix("/v1")
        url = f"{self._base_url}{path}?{request.url.query}".removesuffix("?")
        body = decode_request(await request.body()) if request.method == "POST" else None
        response = await self._transport.send_request(Fetch(url, {}, body), in_thread=False)
        response_headers = {
            name: value for name, value in response.headers.items() if name in ("content-type", "etag")
        }
        return Response(response.body, response.status, response_headers)

    def collect_metric_totals(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for family in text_string_to_metric_families(self._metrics.render_prometheus_text().decode()):
            for sample in family.samples:
                if (
                    sample.name.endswith("_total")
                    and sample.labels.get("outcome") not in _OUTCOMES_WITHOUT_SUMMARY
                ):
                    totals[family.name.removeprefix("compactd_")] += int(sample.value)
        return totals


class PrivateGateway:
    """Verifies a request's token, and dispatches the request to the gateway for its upstream.

    Without `--upstream`, the agent sends the upstream URL in the `compactd-upstream` header, so that it can
    switch providers at run time.
    """

    def __init__(self, settings: Settings, token: str) -> None:
        self._settings = settings
        self._token = token.encode()
        # Created even without an upstream, so that an invalid setting fails at startup.
        self._default_gateway = _UpstreamGateway(settings, uses_login=False)
        self._gateways_by_upstream: dict[tuple[str, str], _UpstreamGateway] = {}

    def build_router(self) -> Router:
        """Return the ASGI app."""
        return Router(default=self._dispatch_request, lifespan=self._manage_lifespan)

    async def _dispatch_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = _unpack_headers(dict(Headers(scope=scope)))
        scope["headers"] = Headers(headers).raw
        app: ASGIApp
        try:
            if not hmac.compare_digest(headers.get("compactd-token", "").encode(), self._token):
                raise ApiError(
                    403, "Missing or invalid compactd-token header; expected the token of `compactd run`."
                )
            if "upgrade" in headers:
                # Status 426 makes Codex fall back to HTTP immediately.
                raise ApiError(426, "The Upgrade header (WebSocket) is not supported. Use HTTP POST.")
            if self._settings.upstream or "compactd-upstream" not in headers:
                app = self._default_gateway.app
            else:
                gateway = self._get_or_create_gateway(scope["path"], headers)
                is_turn = scope["path"].startswith(_TURN_PATHS)
                app = gateway.app if is_turn else await gateway.forward_request(Request(scope, receive))
        except CompactdError as error:
            # Clients of all three APIs can parse this error format.
            body = {"type": "error", "error": {"type": "gateway_error", "message": str(error)}}
            app = JSONResponse(body, error.status if isinstance(error, ApiError) else 400)
        await app(scope, receive, send)

    def _get_or_create_gateway(self, path: str, headers: Mapping[str, str]) -> _UpstreamGateway:
        url = headers["compactd-upstream"].rstrip("/")
        api = "openai" if path == "/v1/chat/completions" else "responses"
        if "anthropic-version" in headers:
            api = "anthropic"
        if (url, api) not in self._gateways_by_upstream:
            settings = Settings.from_options(
                msgspec.structs.asdict(self._settings) | {"upstream": url, "api": api}
            )
            self._gateways_by_upstream[url, api] = _UpstreamGateway(settings, uses_login=True)
        return self._gateways_by_upstream[url, api]

    @asynccontextmanager
    async def _manage_lifespan(self, app: object) -> AsyncIterator[None]:
        # Start the thread only now, when the server's signal handlers allow a graceful shutdown.
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        yield
        gateways = [self._default_gateway, *self._gateways_by_upstream.values()]
        async with AsyncExitStack() as exit_stack:
            for gateway in gateways:
                await exit_stack.enter_async_context(gateway.app.lifespan_context(app))
        print(
            json.dumps(sum((gateway.collect_metric_totals() for gateway in gateways), Counter())), flush=True
        )


def _unpack_headers(headers: dict[str, str]) -> dict[str, str]:
    """Return `headers` merged with the JSON object in `openai-project`.

    Codex's built-in provider can send compactd's headers only inside that header.
    """
    with suppress(msgspec.DecodeError):
        embedded_headers = msgspec.json.decode(headers.get("openai-project", ""), type=dict[str, str])
        if "".join([*embedded_headers, *embedded_headers.values()]).isascii():
            return {name: value for name, value in (headers | embedded_headers).items() if value}
    return headers


def _exit_with_parent() -> None:
    match sys.stdin.readlines():
        case [agent_pid]:
            terminate_process(int(agent_pid))
    signal.raise_signal(signal.SIGTERM)
    # A request that is still open must not keep the process alive.
    time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)


def _main() -> None:
    launch_config = json.loads(sys.stdin.readline())
    configure_stderr_logging()
    try:
        gateway = PrivateGateway(Settings.from_options(launch_config["settings"]), launch_config["token"])
        listener, url = asgi_server.create_listener("127.0.0.1", 0)
    except CompactdError as error:
        print(json.dumps({"error": str(error)}))
        return
    for lease_fd in launch_config["lease_fds"]:
        start_port_holder(listener, lease_fd)
    print(json.dumps({"url": url}), flush=True)
    asgi_server.serve_app(gateway.build_router, listener)


if __name__ == "__main__":
    _main()
