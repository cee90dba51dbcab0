"""Defines the gateway's routes and their request handlers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qs

from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import Caller, ClientApi
from compactd.engine import dispatch
from compactd.engine.context import Services
from compactd.engine.effects import Flow
from compactd.engine.events import UpstreamErrorEvent
from compactd.engine.model.calls import EngineResponse, StreamRelay
from compactd.engine.model.listing import get_model, list_models
from compactd.errors import ApiError, UpstreamError
from compactd.gateway.connection import Connection
from compactd.gateway.monitoring import Metrics
from compactd.gateway.request_cache import RequestCache
from compactd.gateway.request_driver import RequestDriver
from compactd.history.messages import Json
from compactd.history.request_limits import (
    MAX_AUTO_REQUEST_BYTES,
    MAX_REQUEST_BYTES,
    MEGABYTE,
    decode_request,
)

Handler = Callable[[Connection, Caller, RequestDriver], Awaitable[None]]

A = TypeVar("A")
T = TypeVar("T")

# Processing a larger request on the event loop would block other clients' streams.
_MAX_EVENT_LOOP_REQUEST_BYTES = 4 * MEGABYTE
_ANTHROPIC_NOT_FOUND_MESSAGE = (
    "This gateway serves POST /v1/messages, POST /v1/messages/count_tokens and GET /v1/models. "
    "An Anthropic client's base URL must not end in /v1."
)
_OPENAI_NOT_FOUND_MESSAGE = (
    "This gateway serves POST /v1/chat/completions, POST /v1/responses and GET /v1/models, and stores no "
    "responses. An OpenAI client's base URL ends in /v1. Send other requests directly to the upstream."
)


class Endpoint(NamedTuple):
    """A route, the API that formats its errors, and its handler."""

    method: str
    path: str
    api: ClientApi | None
    """None for a route that all APIs share."""
    handler: Handler


class Endpoints:
    """The request handlers. Each handler sends its response on the `Connection`."""

    def __init__(
        self,
        services: Services,
        messages_api: MessagesApi,
        metrics: Metrics,
        request_cache: RequestCache | None,
    ) -> None:
        self._services = services
        self._messages_api = messages_api
        self._metrics = metrics
        self._request_cache = request_cache
        self._max_request_bytes = MAX_AUTO_REQUEST_BYTES if services.policy.auto else MAX_REQUEST_BYTES

    def build_routes(self) -> list[Endpoint]:
        """Return the routes for the Messages API, the Models API and the metrics."""
        api = self._messages_api
        return [
            Endpoint("POST", "/v1/messages", api, self.handle_turn),
            Endpoint("POST", "/v1/messages/count_tokens", api, self.handle_count_tokens),
            Endpoint("GET", "/v1/models", None, self.handle_list_models),
            Endpoint("GET", "/v1/models/{name:path}", None, self.handle_get_model),
            Endpoint("GET", "/metrics", api, self.handle_metrics),
        ]

    async def handle_turn(self, connection: Connection, caller: Caller, driver: RequestDriver) -> None:
        """Handle a turn or a compaction request in the API of `connection`."""
        api = connection.api
        request_cache = self._request_cache
        parsed = None
        if request_cache:
            parsed = await self._parse_body(
                connection, driver, lambda data: request_cache.parse_request(api, data, caller)
            )
            request = parsed.request
        else:
            request = await self.read_request(
                connection, driver, lambda body: api.parse_request(body, caller)
            )
        connection.is_streaming = bool(request.view.get("stream"))
        try:
            flow = dispatch.handle_request(self._services, request, parsed.conversation if parsed else None)
            response = await connection.await_or_cancel_on_disconnect(
                self._run_and_relay_streams(flow, connection, driver)
            )
        finally:
            if request_cache and parsed:
                await _call_blocking_function(driver, request_cache.store_request, parsed)
                request_cache.schedule_expiry()
        if isinstance(response.body, dict):
            await connection.send_response(response.body, headers=response.headers)
        else:
            await connection.end_stream(response.body if isinstance(response.body, bytes) else b"")

    async def _run_and_relay_streams(
        self, flow: Flow[EngineResponse], connection: Connection, driver: RequestDriver
    ) -> EngineResponse:
        """Run `flow` and relay each stream that it returns. Return the final response."""
        response = await driver.run_flow_to_completion(flow)
        while isinstance(relay := response.body, StreamRelay):
            try:
                await connection.send_chunk(relay.relay_buffered_events(), response.headers)
                while not relay.is_complete:
                    await connection.send_chunk(relay.feed(await driver.read_chunk(relay.source)))
            except UpstreamError as error:
                driver.emit_event(UpstreamErrorEvent(error.status))
                raise
            finally:
                relay.report_usage(driver.emit_event)
            response = (
                await driver.run_flow_to_completion(response.continuation())
                if response.continuation
                else EngineResponse(b"")
            )
        return response

    async def handle_count_tokens(
        self, connection: Connection, caller: Caller, driver: RequestDriver
    ) -> None:
        """Respond with the estimated input token count of the request."""

        def count_request_tokens(body: Any) -> Json:
            return dispatch.count_tokens(self._services, self._messages_api.parse_count_request(body, caller))

        await connection.send_response(await self.read_request(connection, driver, count_request_tokens))

    async def handle_list_models(self, connection: Connection, caller: Caller, driver: RequestDriver) -> None:
        """Respond with the list of models."""
        query = parse_qs(connection.scope["query_string"].decode("latin-1"))
        # OpenAI clients do not paginate the model list.
        is_paginated = "anthropic-version" in connection.headers
        await connection.send_response(
            await driver.run_flow_to_completion(
                list_models(self._services, query, caller, is_paginated=is_paginated)
            )
        )

    async def handle_get_model(self, connection: Connection, caller: Caller, driver: RequestDriver) -> None:
        """Respond with the model that the path parameter `name` identifies."""
        name = connection.scope["path_params"]["name"]
        await connection.send_response(
            await driver.run_flow_to_completion(get_model(self._services, name, caller))
        )

    async def handle_metrics(self, connection: Connection, caller: Caller, driver: RequestDriver) -> None:
        """Respond with the metrics in the Prometheus text format."""
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        await connection.send_response(
            await asyncio.to_thread(self._metrics.render_prometheus_text),
            headers={"content-type": content_type},
        )

    async def handle_not_found(self, connection: Connection, caller: Caller, driver: RequestDriver) -> None:
        """Raise a 404 error that lists the routes of the client's API."""
        raise ApiError(
            404,
            _ANTHROPIC_NOT_FOUND_MESSAGE if connection.api.name == "messages" else _OPENAI_NOT_FOUND_MESSAGE,
        )

    async def read_request(
        self, connection: Connection, driver: RequestDriver, parse: Callable[[Any], T]
    ) -> T:
        """Return the result of `parse` for the decoded request body. A large body is parsed in a thread."""
        return await self._parse_body(connection, driver, lambda data: parse(decode_request(data)))

    async def _parse_body(
        self, connection: Connection, driver: RequestDriver, parse: Callable[[bytes], T]
    ) -> T:
        data = await connection.read_body(self._max_request_bytes)
        driver.in_thread = len(data) > _MAX_EVENT_LOOP_REQUEST_BYTES
        return await _call_blocking_function(driver, parse, data)


async def _call_blocking_function(driver: RequestDriver, function: Callable[[A], T], argument: A) -> T:
    return await asyncio.to_thread(function, argument) if driver.in_thread else function(argument)
