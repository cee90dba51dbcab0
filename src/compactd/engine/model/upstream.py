"""The engine's interface to an upstream. It uses Messages API types, regardless of the upstream's API."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from compactd.apis.messages.events import StreamEvent
from compactd.apis.protocol import Caller, ModelRequest
from compactd.engine.effects import Flow, ReadChunk
from compactd.errors import UpstreamError
from compactd.history.messages import Json
from compactd.history.usage import Usage


class EventDecoder(Protocol):
    """A decoder from an upstream's byte stream to well-formed, correctly ordered Messages events.

    Both methods raise `UpstreamError` on an error event, invalid JSON or a premature end of the stream.
    """

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """Return the events that `chunk` completes."""

    def finish(self) -> list[StreamEvent]:
        """Return the remaining events after the upstream stream has ended."""


@dataclass(slots=True)
class Reply:
    """A complete assistant message, in the Messages API format."""

    message: Json
    headers: Mapping[str, str] = field(default_factory=dict)
    """Response headers to forward to the client, such as rate limits."""

    @property
    def usage(self) -> Usage:
        """The token counts that the upstream reported."""
        return Usage.from_json(self.message["usage"])


@dataclass(slots=True)
class OpenStream:
    """A streaming response. `buffered_events` contains the received events, starting at `message_start`."""

    source: Any
    decoder: EventDecoder
    buffered_events: list[StreamEvent]
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def usage(self) -> Usage:
        """The token counts that the upstream has reported so far. A later count replaces an earlier one."""
        counts: Json = {}
        for event in self.buffered_events:
            if event["type"] == "message_start":
                counts = event["message"].get("usage") or {}
            elif event["type"] == "message_delta":
                counts = counts | {name: count for name, count in event["usage"].items() if count}
        return Usage.from_json(counts)

    def read_remaining_events(self) -> Flow[None]:
        """Append all remaining events to `buffered_events`."""
        events = self.buffered_events
        while not any(event["type"] == "message_stop" for event in events):
            chunk = b"" if self.source is None else (yield ReadChunk(self.source))
            events = self.decoder.feed(chunk) if chunk else self.decoder.finish()
            if not (chunk or events):
                raise UpstreamError(502, "The upstream stream ended early, before `message_stop`.")
            self.buffered_events += events


@dataclass(frozen=True, slots=True)
class WindowInfo:
    """The context window that an upstream reports for a model, and its behavior on context overflow."""

    tokens: int | None = None
    overflow_behavior: Literal["rejects", "unknown", "truncates"] = "rejects"
    is_known_server: bool = False
    """Whether this server type is known to reject a prompt instead of truncating it."""

    @property
    def never_truncates(self) -> bool:
        """Whether the upstream's token counts need no truncation check."""
        return self.is_known_server or (self.overflow_behavior == "rejects" and self.tokens is not None)


class Upstream(Protocol):
    """A server that runs models. It is sent a request's `body` if the APIs match, else its converted `view`.

    Every flow raises `ContextOverflowError` for a request that exceeds the window, and `UpstreamError` for
    other failures. An unreported token count is 0.
    """

    is_native: bool
    """Whether it implements the Messages API, and so can verify third-party blocks and may bind thinking."""

    def validate_request(self, request: ModelRequest) -> None:
        """Raise a 400 `ApiError` that names any part of `request` that the upstream's API cannot express."""

    def create_message(self, request: ModelRequest) -> Flow[Reply]:
        """Send `request`, and return the complete assistant message."""

    def open_stream(self, request: ModelRequest) -> Flow[OpenStream]:
        """Send `request`, and return the open response stream."""

    def fetch_window(self, model: str, caller: Caller) -> Flow[WindowInfo]:
        """Return the window of `model`, with `tokens` None if the query fails. Never raise."""

    def list_models(self, caller: Caller) -> Flow[list[Json]]:
        """Return the upstream's models as Models API objects, with the capabilities that it reports."""
