"""Converts between the SDK's requests and responses and the engine's effects and results."""

import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import anthropic
import httpx2
import msgspec
from anthropic import APIRequest

from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import Caller
from compactd.engine.effects import Fetch, FetchResponse, Flow
from compactd.engine.model.calls import EngineResponse, StreamRelay
from compactd.errors import ApiError, ContextOverflowError, UpstreamError
from compactd.history.betas import parse_betas
from compactd.history.messages import generate_id

_BETA_HEADER = "anthropic-beta"
_BODY_HEADERS = ("content-length", "content-encoding", "content-type", "transfer-encoding")


class RequestAttempt:
    """The state of one SDK attempt at a request. Each retry is a new attempt."""

    def __init__(self, client: Any, request: APIRequest) -> None:
        self.client = client
        self.request = request
        self._start_time = time.monotonic()
        self._response: httpx2.Response | None = None
        self._connection_error: Exception | None = None

    @property
    def has_models_api(self) -> bool:
        """Whether the platform has the Models API. Bedrock, Vertex and Foundry do not."""
        return getattr(self.client, "models", None) is not None

    @property
    def may_summarize(self) -> bool:
        """Whether the request can trigger a summary."""
        body = self.request.json
        return isinstance(body, dict) and bool(body.get("compaction") or body.get("context_management"))

    @property
    def caller(self) -> Caller:
        """The `Caller`, without an upstream key, because the SDK adds credentials after middleware runs."""
        headers = {
            name.lower(): value for name, value in self.request.headers.items() if isinstance(value, str)
        }
        identity = headers.get("authorization") or headers.get("x-api-key") or ""
        return Caller(identity, betas=parse_betas([headers.get(_BETA_HEADER, "")]))

    def build_sdk_request(self, effect: Fetch) -> APIRequest:
        """Convert `effect` to a request that the SDK can send."""
        request = self.request
        if effect.body is None and not self.has_models_api:
            raise UpstreamError(404, "The client's platform does not implement the Models API (/v1/models).")
        headers = {name: value for name, value in request.headers.items() if name.lower() != _BETA_HEADER}
        overrides: dict[str, Any] = {
            "method": "get" if effect.body is None else "post",
            "url": effect.url,
            "headers": {**headers, _BETA_HEADER: effect.headers.get(_BETA_HEADER) or anthropic.omit},
            "json_data": effect.body,
            "content": None,
        }
        if effect.body is None:
            overrides |= {"params": {}, "post_parser": anthropic.not_given}
            overrides |= {"timeout": effect.timeout_seconds} if effect.timeout_seconds else {}
        # `request.copy` would copy the whole history only to replace it.
        options = type(request.options).construct(**{**dict(request.options), **overrides})
        return APIRequest(
            options=options,
            cast_to=object if effect.body is None else request.cast_to,
            stream=effect.stream,
            stream_cls=request.stream_cls,
            retries_taken=request.retries_taken,
        )

    def build_fetch_result(self, response: httpx2.Response, source: object = None) -> FetchResponse:
        """Convert `response` to an effect result. `source` is the chunk iterator of a streaming response."""
        self._response = response
        self._connection_error = None
        return FetchResponse(
            response.status_code, dict(response.headers), b"" if source else response.content, source
        )

    @contextmanager
    def translate_connection_errors(self) -> Iterator[None]:
        """Convert an SDK connection error to `UpstreamError`, and save it to re-raise if the flow fails."""
        try:
            yield
        except anthropic.APIConnectionError as error:
            self._connection_error = error
            status = 504 if isinstance(error, anthropic.APITimeoutError) else 502
            raise UpstreamError(
                status, f"The upstream connection failed with {type(error).__name__}."
            ) from error

    def build_flow_response(self, flow: Flow[EngineResponse]) -> Flow[httpx2.Response]:
        """Run `flow`, and return its result or its `ApiError` as an HTTP response."""
        try:
            body = (yield from flow).body
        except ApiError as error:
            api_error = error
        else:
            return self._build_response(200, body, self._build_response_headers())
        is_upstream_error = isinstance(api_error, UpstreamError) and not isinstance(
            api_error, ContextOverflowError
        )
        if self._connection_error and (is_upstream_error or isinstance(api_error.__cause__, UpstreamError)):
            raise self._connection_error
        if is_upstream_error and self._response is not None and self._response.is_error:
            # The user is the upstream's direct client, so its error response is returned unchanged.
            return self._response
        request_id = generate_id("req")
        headers = {**api_error.headers, "request-id": request_id}
        return self._build_response(api_error.status, api_error.build_envelope(request_id), headers)

    def get_parser_arguments(self) -> dict[str, Any]:
        """Return the arguments with which the SDK parses a response into the requested type."""
        request = self.request
        names = ("cast_to", "stream", "stream_cls", "options", "retries_taken")
        return {"client": self.client, **{name: getattr(request, name) for name in names}}

    def _build_response_headers(self) -> dict[str, str]:
        response = self._response
        upstream_headers = response.headers.items() if response is not None and response.is_success else ()
        forwarded_headers = {name: value for name, value in upstream_headers if name not in _BODY_HEADERS}
        return {"request-id": generate_id("req"), **forwarded_headers}

    def _build_response(self, status: int, body: object, headers: Mapping[str, str]) -> httpx2.Response:
        content: dict[str, Any]
        if isinstance(body, StreamRelay):
            assert self._response is not None
            content = {"stream": _RelayStream(body, self._response, headers["request-id"])}
        else:
            content = {"content": body if isinstance(body, bytes) else msgspec.json.encode(body)}
        content_type = "application/json" if isinstance(body, dict) else "text/event-stream"
        http_request = (
            self._response.request if self._response is not None else self._build_placeholder_request()
        )
        response = httpx2.Response(
            status, headers={**headers, "content-type": content_type}, request=http_request, **content
        )
        response.elapsed = timedelta(seconds=time.monotonic() - self._start_time)
        return response

    def _build_placeholder_request(self) -> httpx2.Request:
        return httpx2.Request(self.request.method, self.client.base_url.join(self.request.url.lstrip("/")))


class _RelayStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """The upstream stream as rewritten by the engine. Closing it closes the upstream response."""

    def __init__(self, relay: StreamRelay, response: httpx2.Response, request_id: str) -> None:
        self._relay = relay
        self._response = response
        self._request_id = request_id

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield self._relay.relay_buffered_events()
            # Consume the entire stream, so that the connection can be reused.
            while (chunk := next(self._relay.source, b"")) or not self._relay.is_complete:
                yield self._relay.feed(chunk)
        except ApiError as error:
            yield MessagesApi().write_error(error, self._request_id, in_stream=True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            yield self._relay.relay_buffered_events()
            while (chunk := await anext(self._relay.source, b"")) or not self._relay.is_complete:
                yield self._relay.feed(chunk)
        except ApiError as error:
            yield MessagesApi().write_error(error, self._request_id, in_stream=True)

    def close(self) -> None:
        self._response.close()

    async def aclose(self) -> None:
        await self._response.aclose()
