"""Reads one HTTP request within limits, and writes its response with pings and back-pressure."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from compactd.apis.protocol import ClientApi
from compactd.errors import ApiError
from compactd.history.messages import Json, generate_id
from compactd.history.request_limits import MEGABYTE

T = TypeVar("T")

_CLIENT_CLOSED_STATUS = 499

_PING_INTERVAL_SECONDS = 10
_CLIENT_TIMEOUT_SECONDS = 60
_MAX_CONTENT_LENGTH_DIGITS = 19
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class ClientDisconnected(Exception):
    """The client has disconnected or has stopped reading."""


def _expire_timeout(cancel_scope: asyncio.Timeout) -> None:
    """Expire `cancel_scope` immediately, which cancels the operation inside it."""
    if not cancel_scope.expired():
        cancel_scope.reschedule(0)


class Connection:
    """One request and its response. Errors and pings use the format of `api`."""

    def __init__(self, api: ClientApi, scope: Scope, receive: Receive, send: Send) -> None:
        self.api = api
        self.scope = scope
        self._receive = receive
        self._send = send
        self.request_id = generate_id("req")
        self.status = _CLIENT_CLOSED_STATUS
        self.is_streaming = False
        self._has_started = False
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]},{value}" if name in self.headers else value

    async def read_body(self, max_bytes: int) -> bytes:
        """Read the request body. Raise `ApiError` if it exceeds `max_bytes`, is compressed or times out."""
        size_error_message = f"The request body exceeds this gateway's limit of {max_bytes // MEGABYTE} MB."
        content_length = self.headers.get("content-length", "")
        if content_length.isdecimal() and int(content_length[:_MAX_CONTENT_LENGTH_DIGITS]) > max_bytes:
            raise ApiError(413, size_error_message)
        if (encoding := self.headers.get("content-encoding", "identity")) != "identity":
            raise ApiError(
                415, f"content-encoding: expected 'identity' (no compression), got {encoding!r:.40}"
            )
        chunks = []
        size = 0
        while True:
            try:
                async with asyncio.timeout(_CLIENT_TIMEOUT_SECONDS):
                    message = await self._receive()
            except TimeoutError:
                raise ApiError(
                    408, f"Timed out reading the request body: no data for {_CLIENT_TIMEOUT_SECONDS} s."
                ) from None
            if message["type"] == "http.disconnect":
                raise ClientDisconnected
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if size > max_bytes:
                raise ApiError(413, size_error_message)
            if not message.get("more_body"):
                return b"".join(chunks)

    async def await_or_cancel_on_disconnect(self, operation: Awaitable[T]) -> T:
        """Await `operation`. Cancel it and raise `ClientDisconnected` if the client disconnects.

        A streaming response gets periodic pings. The first ping commits the response to status 200.
        """
        try:
            async with asyncio.timeout(None) as cancel_scope:
                watchers = [asyncio.create_task(self._watch_for_disconnect(cancel_scope))]
                if self.is_streaming:
                    watchers.append(asyncio.create_task(self._send_pings(cancel_scope)))
                try:
                    return await operation
                finally:
                    for watcher in watchers:
                        watcher.cancel()
        except TimeoutError:
            if not cancel_scope.expired():
                raise
        self.status = _CLIENT_CLOSED_STATUS
        raise ClientDisconnected

    async def _watch_for_disconnect(self, cancel_scope: asyncio.Timeout) -> None:
        await self._receive()
        _expire_timeout(cancel_scope)

    async def _send_pings(self, cancel_scope: asyncio.Timeout) -> None:
        """Send pings until one times out, which means that the client has stopped reading."""
        with suppress(TimeoutError):
            while True:
                await asyncio.sleep(_PING_INTERVAL_SECONDS)
                async with asyncio.timeout(_CLIENT_TIMEOUT_SECONDS):
                    await self.send_chunk(self.api.ping)
        _expire_timeout(cancel_scope)

    async def send_chunk(self, data: bytes, headers: Mapping[str, str] | None = None) -> None:
        """Send `data` as a chunk of a streaming response, preceded by `headers` if it is the first."""
        if not self._has_started:
            await self._send_headers(200, {**(headers or {}), **_STREAM_HEADERS})
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end_stream(self, data: bytes = b"") -> None:
        """Send `data` as the last chunk of a streaming response."""
        await self.send_chunk(b"")
        await self._send({"type": "http.response.body", "body": data})

    async def send_response(
        self, body: Json | bytes, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        """Send a complete, non-streaming response."""
        data = body if isinstance(body, bytes) else msgspec.json.encode(body)
        await self._send_headers(
            status, {"content-type": "application/json", **(headers or {}), "content-length": str(len(data))}
        )
        await self._send({"type": "http.response.body", "body": data})

    async def send_error(self, error: ApiError) -> None:
        """Send `error` as a response, or as a stream event if the response has started."""
        if self._has_started:
            await self.end_stream(self.api.write_error(error, self.request_id, in_stream=True))
            self.status = error.status
        else:
            await self.send_response(
                self.api.write_error(error, self.request_id), error.status, error.headers
            )

    async def _send_headers(self, status: int, headers: Mapping[str, str]) -> None:
        self._has_started = True
        self.status = status
        raw_headers = [
            (name.encode(), value.strip().encode(errors="replace"))
            for name, value in headers.items()
            if value.isprintable()
        ]
        await self._send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": [*raw_headers, (b"request-id", self.request_id.encode())],
            }
        )
