"""Assembles the gateway's ASGI app, and handles authentication, errors and logging for each request."""

import gc
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from compactd.apis.chat.inbound.api import ChatApi
from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import ClientApi
from compactd.engine.context import Services
from compactd.errors import ApiError, CompactdError
from compactd.gateway import responses_routes
from compactd.gateway.access import Authenticator
from compactd.gateway.connection import ClientDisconnected, Connection
from compactd.gateway.endpoints import Endpoint, Endpoints, Handler
from compactd.gateway.monitoring import (
    Metrics,
    configure_stderr_logging,
    format_log_fields,
    log,
    log_unexpected_error,
)
from compactd.gateway.request_cache import RequestCache
from compactd.gateway.request_driver import RequestDriver, Transport
from compactd.runtime import keys
from compactd.runtime.settings import ConfigError, Settings, format_setting_name
from compactd.upstreams.factory import create_chat_passthrough, is_passthrough

_GC_THRESHOLDS = (50_000, 10, 10)
_THREAD_SWITCH_INTERVAL_SECONDS = 0.001


def create_app(**options: Any) -> Router:
    """Create the gateway as an ASGI app.

    Args:
        **options: The options of `compactd serve`, as keywords. An omitted option is read from its
            `COMPACTD_*` environment variable.

    Returns:
        A Starlette `Router`. If you mount it, pass its `lifespan_context` to the parent app.

    Raises:
        CompactdError: An option is invalid, or the store cannot be opened.
    """
    return Gateway(Settings.from_options_and_env(options)).build_router()


def create_worker_app() -> Router:
    """Create the app for a dedicated worker process, and tune its logging, GC and thread switching."""
    configure_stderr_logging()
    app = create_app()
    # A decoded request has thousands of acyclic objects, so frequent garbage collections waste CPU.
    gc.freeze()
    gc.set_threshold(*_GC_THRESHOLDS)
    # A short interval reduces stream latency while a worker thread processes a large history.
    sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_SECONDS)
    return app


class Gateway:
    """The state of one gateway process: its routes, connection pool, caches and metrics."""

    def __init__(self, settings: Settings) -> None:
        self._authenticator = Authenticator(settings)
        self._metrics = Metrics()
        services = Services(settings, settings.build_upstream())
        signer = keys.load_or_create_signer()
        messages_api = services.create_messages_api(signer)
        request_cache = RequestCache() if settings.auto else None
        endpoints = Endpoints(services, messages_api, self._metrics, request_cache)
        chat_endpoint = _build_chat_endpoint(settings, services, messages_api, self._metrics, request_cache)
        self._routes = [
            *endpoints.build_routes(),
            chat_endpoint,
            *responses_routes.build_routes(endpoints, services, signer),
        ]
        self._not_found_endpoint = Endpoint("", "other", None, endpoints.handle_not_found)
        self._messages_api = messages_api
        self._chat_api = chat_endpoint.api or messages_api
        self._transport = Transport(settings.upstream or "", settings.timeout)
        self._free_slots = settings.max_requests
        self._store = None
        if settings.ahead or settings.auto:
            from compactd.gateway.summary_store import SummaryStore
            from compactd.runtime.store_location import resolve_store_location

            try:
                self._store = SummaryStore(
                    resolve_store_location(settings.store or None),
                    self._metrics.store_errors.inc,
                    services.clock,
                )
            except CompactdError as error:
                raise ConfigError(f"{format_setting_name('store')}: {error}") from error

    def build_router(self) -> Router:
        """Return the ASGI app with all routes."""
        routes = [
            Route(endpoint.path, _EndpointApp(self, endpoint), methods=[endpoint.method])
            for endpoint in self._routes
        ]
        health_route = Route("/healthz", JSONResponse({"status": "ok"}), methods=["GET"])
        catch_all_route = Route("/{rest:path}", _EndpointApp(self, self._not_found_endpoint))
        return Router([*routes, health_route, catch_all_route], lifespan=self._manage_lifespan)

    def detect_client_api(self, scope: Scope) -> ClientApi:
        """Return the API whose error format the client expects, for a route that all APIs share."""
        is_anthropic = "messages" in scope["path"] or any(
            name in (b"anthropic-version", b"x-api-key") for name, _ in scope["headers"]
        )
        return self._messages_api if is_anthropic else self._chat_api

    @asynccontextmanager
    async def _manage_lifespan(self, _app: object) -> AsyncIterator[None]:
        yield
        if self._store:
            await self._store.close()
        await self._transport.close()

    async def handle_request(self, connection: Connection, route: str, handler: Handler) -> None:
        """Authenticate a request, run `handler`, convert any exception to an error response, and log it."""
        start_time = time.monotonic()
        method = connection.scope["method"]
        driver = RequestDriver(self._transport, self._store, self._metrics)
        self._free_slots -= 1
        error_code = None
        try:
            with driver:
                caller = self._authenticator.authenticate_request(method, connection.headers)
                caller.request_id = connection.request_id
                if self._free_slots < 0 and route != "/metrics":
                    message = "The gateway has reached its limit of concurrent requests (--max-requests)."
                    raise ApiError(529, message, headers={"retry-after": "1"})
                await handler(connection, caller, driver)
        except ApiError as error:
            error_code = error.code
            await connection.send_error(error)
        except ClientDisconnected:
            pass
        except Exception as error:
            log_unexpected_error(connection.request_id, error)
            message = "Internal error in compactd. Search the gateway log for this request's ID."
            await connection.send_error(ApiError(500, message, headers={"x-should-retry": "false"}))
        finally:
            self._free_slots += 1
            self._metrics.requests.labels(route, connection.status).inc()
            log_fields = format_log_fields(driver.events)
            if error_code and error_code.isidentifier():
                log_fields += f" error={error_code}"
            elapsed_ms = (time.monotonic() - start_time) * 1000
            log.info(
                "%s %s %s %d %.0fms%s",
                connection.request_id,
                method,
                route,
                connection.status,
                elapsed_ms,
                log_fields,
            )


def _build_chat_endpoint(
    settings: Settings,
    services: Services,
    messages_api: MessagesApi,
    metrics: Metrics,
    request_cache: RequestCache | None,
) -> Endpoint:
    if upstream := create_chat_passthrough(settings.upstream, settings.api):
        services = Services(settings, upstream)
        messages_api = MessagesApi()
    is_chat_passthrough = is_passthrough(services.upstream, "chat")
    handler = Endpoints(services, messages_api, metrics, request_cache).handle_turn
    return Endpoint("POST", "/v1/chat/completions", ChatApi(messages_api, is_chat_passthrough), handler)


@dataclass(slots=True)
class _EndpointApp:
    """The ASGI app for one `endpoint` of `gateway`."""

    gateway: Gateway
    endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, path, api, handler = self.endpoint
        await self.gateway.handle_request(
            Connection(api or self.gateway.detect_client_api(scope), scope, receive, send), path, handler
        )
