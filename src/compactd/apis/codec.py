"""The I/O-free interface between `HttpUpstream` and the wire formats."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from compactd.apis.chat.outbound.dialect import TRUNCATING_OLLAMA, Dialect
from compactd.apis.messages.events import StreamEvent
from compactd.apis.protocol import Caller, ModelRequest
from compactd.errors import UpstreamError
from compactd.history.messages import Json, omit_keys


@dataclass(frozen=True, slots=True)
class ModelProfile:
    """The dialect and context window of one model on one upstream."""

    dialect: Dialect
    window: int | None = None
    ollama_fields: Json | None = None
    """If set, translated requests go to Ollama's native chat endpoint, with these fields."""
    is_certain: bool = True
    """False if identifying the upstream failed. Such a profile is not cached."""

    @property
    def is_ollama(self) -> bool:
        """Whether translated requests go to Ollama's native chat endpoint."""
        return self.ollama_fields is not None

    @property
    def is_any_ollama(self) -> bool:
        """Whether the upstream is Ollama, with or without its native chat endpoint."""
        return self.is_ollama or self.dialect is TRUNCATING_OLLAMA


@dataclass(frozen=True, slots=True)
class OutgoingRequest:
    """A request body for workarounds to rewrite. Its `api` is `messages`, `chat` or `responses`."""

    api: str
    body: Json
    caller: Caller
    is_rewritten: bool = False
    """Whether compactd changed the history."""
    is_translated: bool = True
    """Whether compactd generated the body. If False, the client set every parameter."""
    is_summary_request: bool = False
    """Whether this is a summarization request, whose output limit compactd chose."""
    convert_body: Callable[[Json], "OutgoingRequest"] | None = None
    """If `body` is an intermediate format, the function that converts it to the upstream's API."""

    def merge_fields(self, **fields: Any) -> "OutgoingRequest":
        """Return a copy with `fields` set in its body."""
        return replace(self, body={**self.body, **fields})

    def omit_fields(self, *fields: str) -> "OutgoingRequest":
        """Return a copy with `fields` removed from its body."""
        return replace(self, body=omit_keys(self.body, *fields))


class HttpRequest(NamedTuple):
    """A POST request to an upstream."""

    url: str
    headers: Mapping[str, str]
    body: Json
    stream: bool


class ResponseDecoder(Protocol):
    """Decodes one response with status 200 to Messages format.

    Every method raises `UpstreamError` if the body is malformed, incomplete or an error.
    """

    is_sse: bool
    """Whether a stream is server-sent events, so that a leading `{` or `[` marks a non-streaming body."""

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """Return the events that `chunk` completes."""

    def finish(self) -> list[StreamEvent]:
        """Return the remaining events at the end of the stream."""

    def decode_message(self, data: bytes) -> Json:
        """Return the assistant message in the non-streaming body `data`."""

    def decode_events(self, data: bytes) -> list[StreamEvent]:
        """Return all events for `data`, a non-streaming body sent in response to a streaming request."""


class Codec(Protocol):
    """Encodes one request in an upstream's wire format, and decodes the responses to it."""

    api: str
    """The name of the API that the upstream receives."""
    retries_body_errors: bool
    """Whether workarounds also apply to an error in the body of a response with status 200."""

    def __init__(self, request: ModelRequest, profile: ModelProfile, *, stream: bool) -> None:
        """Raise `ApiError` with status 400 if the wire format cannot express `request`."""

    def build_request(self) -> OutgoingRequest:
        """Return the `OutgoingRequest`, with no workarounds applied."""

    def build_http_request(self, outgoing: OutgoingRequest, base_url: str) -> HttpRequest:
        """Return the `HttpRequest` that posts `outgoing`, with workarounds applied, to `base_url`."""

    def parse_error(self, status: int, headers: Mapping[str, str], data: bytes) -> UpstreamError:
        """Convert a response with a non-200 `status`, `headers` and body `data` to an `UpstreamError`."""

    def create_decoder(self, outgoing: OutgoingRequest, headers: Mapping[str, str]) -> ResponseDecoder:
        """Return a decoder for the response to `outgoing`, given that response's `headers`."""


def build_bearer_headers(caller: Caller) -> dict[str, str]:
    """Return the headers that authenticate `caller` to an OpenAI-compatible upstream."""
    return {"authorization": f"Bearer {caller.key}"} if caller.key else {}
