"""Executes the effects of the engine's flows asynchronously: HTTP requests, cache access and jobs."""

import asyncio
import socket
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar

import aiohttp
import msgspec

from compactd.engine.effects import (
    AcquireLease,
    Fetch,
    FetchResponse,
    Flow,
    GetCacheEntries,
    PutCacheEntry,
    ReadChunk,
    Sleep,
    StartBackgroundJob,
)
from compactd.engine.events import FlowEvent
from compactd.gateway.monitoring import Metrics, format_log_fields, log
from compactd.runtime.drivers import run_flow_async
from compactd.runtime.http_client import (
    MAX_RESPONSE_BYTES,
    build_connection_error,
    build_response_too_large_error,
    enable_keep_alive,
    get_proxy_url,
)

_CONNECT_TIMEOUT_SECONDS = 10
# Shorter than the five-second idle timeout of common upstreams.
_KEEP_ALIVE_TIMEOUT_SECONDS = 4
_CONNECTION_ERRORS = (aiohttp.ClientError, OSError, TimeoutError)

if TYPE_CHECKING:
    from compactd.gateway.summary_store import SummaryStore

T = TypeVar("T")


class Transport:
    """The HTTP connection pool for the upstream."""

    def __init__(self, base_url: str, timeout: float) -> None:
        self._proxy = get_proxy_url(base_url)
        self._timeout = timeout

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                keepalive_timeout=_KEEP_ALIVE_TIMEOUT_SECONDS,
                socket_factory=lambda address: enable_keep_alive(socket.socket(*address[:3])),
            ),
            # A cookie set for one caller must not be sent with another caller's request.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"content-type": "application/json", "user-agent": "compactd"},
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=self._timeout),
            proxy=self._proxy,
        )

    async def send_request(self, effect: Fetch, *, in_thread: bool) -> FetchResponse:
        """Send the HTTP request in `effect`. If the result has a `source`, the caller must close it."""
        data = None
        if effect.body is not None:
            encode = msgspec.json.encode
            data = aiohttp.BytesPayload(
                await asyncio.to_thread(encode, effect.body) if in_thread else encode(effect.body),
                content_type="application/json",
            )
        timeout = effect.timeout_seconds or self._timeout
        try:
            # Limit the wait for the headers: `sock_read` does not expire if the upstream stops reading.
            async with asyncio.timeout(timeout):
                response = await self._session.request(
                    "POST" if data else "GET",
                    effect.url,
                    data=data,
                    headers=effect.headers,
                    allow_redirects=False,
                )
        except _CONNECTION_ERRORS as error:
            is_connect_timeout = isinstance(error, aiohttp.ConnectionTimeoutError)
            raise build_connection_error(
                error, _CONNECT_TIMEOUT_SECONDS if is_connect_timeout else timeout
            ) from error
        headers = {name.lower(): value for name, value in response.headers.items()}
        if effect.stream and response.status == 200:
            return FetchResponse(200, headers, source=response)
        try:
            body = bytearray()
            while chunk := await self.read_chunk(response):
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise build_response_too_large_error()
            return FetchResponse(response.status, headers, bytes(body))
        finally:
            response.close()

    async def read_chunk(self, source: aiohttp.ClientResponse) -> bytes:
        """Return the next chunk of `source`, or empty bytes at its end."""
        try:
            return await source.content.readany()
        except _CONNECTION_ERRORS as error:
            # `source` stores the error, so its traceback would keep the request in a reference cycle.
            raise build_connection_error(error, self._timeout) from error.with_traceback(None)

    async def close(self) -> None:
        """Close all connections."""
        if "_session" in vars(self):
            await self._session.close()


class RequestDriver:
    """Runs the flows of one request or background job.

    Exiting the context closes the upstream responses, which cancels generation, and releases all leases.
    """

    def __init__(self, transport: Transport, store: "SummaryStore | None", metrics: Metrics) -> None:
        self._transport = transport
        self._store = store
        self._metrics = metrics
        self._open_responses: list[Any] = []
        self._leased_keys: set[str] = set()
        self.in_thread = False
        self.events: list[FlowEvent] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for source in self._open_responses:
            source.close()
        for key in self._leased_keys:
            self._summary_store.release_lease(key)

    async def read_chunk(self, source: aiohttp.ClientResponse) -> bytes:
        """Return the next chunk of the upstream response `source`, or empty bytes at its end."""
        return await self._transport.read_chunk(source)

    async def run_flow_to_completion(self, flow: Flow[T]) -> T:
        """Run `flow` to completion, and return its result."""
        handlers = {
            Fetch: self._send_request,
            ReadChunk: lambda effect: self.read_chunk(effect.source),
            FlowEvent: self.emit_event,
            Sleep: lambda effect: asyncio.sleep(effect.seconds),
            GetCacheEntries: lambda effect: self._summary_store.get_entries(effect.keys),
            AcquireLease: self._acquire_lease,
            PutCacheEntry: self._put_entry,
            StartBackgroundJob: self._start_background_job,
        }
        return await run_flow_async(flow, handlers, in_thread=self.in_thread, allow_offload=True)

    @property
    def _summary_store(self) -> "SummaryStore":
        assert self._store is not None, "The summary store is open only with --auto or --ahead."
        return self._store

    async def _send_request(self, effect: Fetch) -> FetchResponse:
        response = await self._transport.send_request(effect, in_thread=self.in_thread)
        if response.source:
            self._open_responses.append(response.source)
        return response

    def emit_event(self, event: FlowEvent) -> None:
        """Record `event` in the metrics, and store it for the request's log line."""
        self._metrics.record_event(event, self.events)
        self.events.append(event)

    async def _acquire_lease(self, effect: AcquireLease) -> bool:
        if is_acquired := await self._summary_store.acquire_lease(effect.key, effect.replacing):
            self._leased_keys.add(effect.key)
        return is_acquired

    async def _put_entry(self, effect: PutCacheEntry) -> None:
        await self._summary_store.put_entry(effect.entry)
        self._leased_keys.discard(effect.entry.key)

    def _start_background_job(self, effect: StartBackgroundJob) -> None:
        driver = RequestDriver(self._transport, self._store, self._metrics)
        driver.in_thread = True
        if effect.key and self._summary_store.start_job(driver._run_job(effect.job, effect.key)):
            self._leased_keys.discard(effect.key)

    async def _run_job(self, job: Flow[None], key: str) -> None:
        self._leased_keys.add(key)
        with self:
            await self.run_flow_to_completion(job)
        log.info("background%s", format_log_fields(self.events))
