"""Sends upstream requests within the context window, and converts their results to client responses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from compactd.apis.messages.events import (
    StreamEvent,
    StreamWriter,
    assemble_message,
)
from compactd.apis.protocol import ModelRequest, ReplyExtras
from compactd.engine.context import RequestContext
from compactd.engine.effects import Flow
from compactd.engine.events import CallPurpose, UpstreamErrorEvent, UsageEvent, build_usage_event
from compactd.engine.model.limits import ModelLimits
from compactd.engine.model.truncation import TruncationCheck
from compactd.engine.model.upstream import OpenStream, Reply, Upstream
from compactd.errors import ApiError, ContextOverflowError, UpstreamError
from compactd.history.messages import Json, build_text_block, omit_nulls
from compactd.history.token_estimates import estimate_messages_size
from compactd.history.tool_set import has_built_in_tools
from compactd.history.usage import Usage

T = TypeVar("T", Reply, OpenStream)

_MIN_REPLY_TOKENS = 16
_MAX_OVERFLOWS = 6


def call_model(
    send: Callable[[ModelRequest], Flow[T]],
    request: ModelRequest,
    limits: ModelLimits,
    min_output_tokens: int,
) -> Flow[T]:
    """Send `request`. On overflow, retry with a lower `max_tokens` while `min_output_tokens` still fit."""
    requested_max_tokens = request.view["max_tokens"]
    overflow_count = 0
    while True:
        max_tokens = limits.clamp_max_tokens(request.size, requested_max_tokens)
        try:
            result = yield from send(
                request.api.set_max_tokens(request, max_tokens)
                if max_tokens < requested_max_tokens
                else request
            )
            yield from _check_truncation(send, request, result, limits)
            return result
        except ContextOverflowError as error:
            limits.record_overflow(error, request.size, max_tokens)
            overflow_count += 1
            if (
                limits.compute_available_tokens(request.size) < min(min_output_tokens, max_tokens)
                or overflow_count == _MAX_OVERFLOWS
            ):
                raise
        except UpstreamError as error:
            yield UpstreamErrorEvent(error.status)
            raise


def _check_truncation(
    send: Callable[[ModelRequest], Flow[T]], request: ModelRequest, result: T, limits: ModelLimits
) -> Flow[None]:
    """Raise `ContextOverflowError` and report the call as discarded if the prompt was truncated."""
    check = TruncationCheck(request, limits)
    try:
        if (
            isinstance(result, OpenStream)
            and check.requires_stream_buffering
            and not result.usage.prompt_tokens
        ):
            yield from result.read_remaining_events()
        if (prompt_tokens := result.usage.prompt_tokens) or isinstance(result, Reply):
            yield from check.check_tokens_before_response(prompt_tokens, partial(_send_probe_request, send))
    except ApiError:
        yield build_usage_event(request, "discarded", result.usage)
        raise


def _send_probe_request(send: Callable[[ModelRequest], Flow[T]], request: ModelRequest) -> Flow[int]:
    """Send `request`, and return the upstream's count of its prompt tokens."""
    result = yield from send(request)
    if isinstance(result, OpenStream):
        yield from result.read_remaining_events()
    yield build_usage_event(request, "truncation_probe", result.usage)
    return result.usage.prompt_tokens


def create_message_via_stream(upstream: Upstream, request: ModelRequest) -> Flow[Reply]:
    """Stream `request` to avoid proxy idle timeouts, and return the message without tool arguments."""
    try:
        stream = yield from upstream.open_stream(request)
    except NotImplementedError:
        return (yield from upstream.create_message(request))
    yield from stream.read_remaining_events()
    # Arguments that `max_tokens` truncated are not valid JSON.
    events = [
        event
        for event in stream.buffered_events
        if event["type"] != "content_block_delta" or "partial_json" not in event["delta"]
    ]
    return Reply(assemble_message(events), stream.headers)


def reconcile_usage(
    reported_usage: Json, request: ModelRequest, content: list[Json], limits: ModelLimits
) -> Usage:
    """Calibrate `limits` on `reported_usage`, and return it with missing token counts estimated."""
    usage = Usage.from_json(reported_usage)
    if not usage.prompt_tokens:
        usage = replace(usage, input_tokens=limits.estimate_tokens(request.size))
    elif not has_built_in_tools(request.view) and len(reported_usage.get("iterations") or ()) < 2:
        # Built-in tools add prompts and sampling rounds that are counted but are not in the request.
        limits.model_stats.calibration.observe_usage(request.size, usage.prompt_tokens)
    if content and not usage.output_tokens:
        usage = replace(
            usage, output_tokens=limits.estimate_added_tokens(estimate_messages_size([{"content": content}]))
        )
    return usage


class StreamRelay:
    """A converter from an open upstream stream to the client's stream.

    Send the result of `relay_buffered_events()`, then `feed` it the chunks of `source` until `is_complete`.
    """

    def __init__(
        self,
        stream: OpenStream,
        request: ModelRequest,
        limits: ModelLimits,
        write_events: StreamWriter,
        purpose: CallPurpose,
    ) -> None:
        self.source = stream.source
        self.is_complete = False
        self._stream = stream
        self._request = request
        self._limits = limits
        self._write_events = write_events
        self._purpose = purpose
        self._usage = stream.usage
        self._checked_prompt_tokens = self._usage.prompt_tokens
        self._start_usage: Json = {}
        self._output_chunks: list[str] = []

    def relay_buffered_events(self) -> bytes:
        """Return the client's bytes for the events that were received before relaying began."""
        return self._relay_events(self._stream.buffered_events)

    def feed(self, chunk: bytes) -> bytes:
        """Return the client's bytes for `chunk`. An empty `chunk` marks the end of `source`."""
        decoder = self._stream.decoder
        output = self._relay_events(decoder.feed(chunk) if chunk else decoder.finish())
        if not chunk and not self.is_complete:
            raise UpstreamError(502, "The upstream stream ended early, before `message_stop`.")
        return output

    def report_usage(self, emit: Callable[[UsageEvent], None]) -> None:
        """Pass the `UsageEvent` to `emit`. Call this once, after the stream completes or is aborted."""
        emit(
            build_usage_event(self._request, self._purpose if self.is_complete else "discarded", self._usage)
        )

    def _relay_events(self, events: list[StreamEvent]) -> bytes:
        for event in events:
            match event["type"]:
                case "content_block_delta":
                    delta = event["delta"]
                    self._output_chunks.append(
                        delta.get("text") or delta.get("partial_json") or delta.get("thinking") or ""
                    )
                case "message_start":
                    self._start_usage = event["message"].get("usage") or {}
                    event["message"]["usage"] = self._complete_start_usage(self._start_usage)
                case "message_delta":
                    reported_usage = self._start_usage | omit_nulls(event.get("usage") or {})
                    event["usage"] = self._complete_final_usage(reported_usage)
                case "message_stop":
                    self.is_complete = True
        return self._write_events(events)

    def _complete_start_usage(self, reported_usage: Json) -> Json:
        usage = Usage.from_json(reported_usage)
        if not usage.prompt_tokens:
            usage = replace(usage, input_tokens=self._limits.estimate_tokens(self._request.size))
        return reported_usage | usage.to_json()

    def _complete_final_usage(self, reported_usage: Json) -> Json:
        self._usage = Usage.from_json(reported_usage)
        prompt_tokens = self._usage.prompt_tokens
        try:
            if not self._checked_prompt_tokens or prompt_tokens != self._checked_prompt_tokens:
                TruncationCheck(self._request, self._limits).check_tokens_after_stream(prompt_tokens)
        except ContextOverflowError as error:
            # The response has started, so only the client's retry can use the corrected limits.
            self._limits.record_overflow(error, self._request.size, 1)
            raise
        self._usage = reconcile_usage(
            reported_usage, self._request, [build_text_block("".join(self._output_chunks))], self._limits
        )
        return reported_usage | self._usage.to_json()


@dataclass(slots=True)
class EngineResponse:
    """The response to a client: a message, a complete stream as bytes, or a `StreamRelay`."""

    body: Json | bytes | StreamRelay
    headers: Mapping[str, str] = field(default_factory=dict)
    continuation: Callable[[], "Flow[EngineResponse]"] | None = None
    """Return the next part of the stream after the relay completes. None if there is no further part."""


def generate_client_response(
    context: RequestContext,
    request: ModelRequest,
    extras: ReplyExtras | None = None,
    min_output_tokens: int | None = None,
) -> Flow[EngineResponse]:
    """Send `request` upstream, and return the response in the format of the client's API."""
    client_request = context.request
    extras = extras or ReplyExtras(context.model, request.applied_edits)
    if client_request.view.get("stream"):
        return (
            yield from open_stream_relay(
                context,
                request,
                client_request.api.create_stream_writer(client_request, extras),
                min_output_tokens,
            )
        )
    model_reply = yield from fetch_complete_message(context, request, min_output_tokens)
    return EngineResponse(
        client_request.api.write_reply(client_request, model_reply.message, extras), model_reply.headers
    )


def open_stream_relay(
    context: RequestContext,
    request: ModelRequest,
    write_events: StreamWriter,
    min_output_tokens: int | None = None,
    *,
    purpose: CallPurpose = "turn",
) -> Flow[EngineResponse]:
    """Open the response stream for `request`. `write_events` encodes its events for the client."""
    send = context.services.require_upstream().open_stream
    limits = context.limits
    stream = yield from call_model(send, request, limits, min_output_tokens or _MIN_REPLY_TOKENS)
    return EngineResponse(StreamRelay(stream, request, limits, write_events, purpose), stream.headers)


def fetch_complete_message(
    context: RequestContext,
    request: ModelRequest,
    min_output_tokens: int | None = None,
    *,
    use_stream: bool = False,
    purpose: CallPurpose = "turn",
) -> Flow[Reply]:
    """Return the complete assistant message for `request`, with estimates for unreported token counts."""
    upstream, limits = context.services.require_upstream(), context.limits
    send = partial(create_message_via_stream, upstream) if use_stream else upstream.create_message
    model_reply = yield from call_model(send, request, limits, min_output_tokens or _MIN_REPLY_TOKENS)
    usage = reconcile_usage(model_reply.message["usage"], request, model_reply.message["content"], limits)
    yield build_usage_event(request, purpose, usage)
    # Unrecognized usage fields are passed through to the client.
    return Reply(
        {**model_reply.message, "usage": model_reply.message["usage"] | usage.to_json()}, model_reply.headers
    )
