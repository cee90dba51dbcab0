"""The codec that proxies Chat Completions requests and responses without translation."""

from collections.abc import Mapping

from compactd.apis.chat.inbound.api import is_usage_requested
from compactd.apis.chat.outbound.chunks import ChatChunk, decode_chunk
from compactd.apis.chat.outbound.request_builder import ChatRequest
from compactd.apis.chat.outbound.response_parser import ReplyTranslator
from compactd.apis.codec import HttpRequest, ModelProfile, OutgoingRequest, build_bearer_headers
from compactd.apis.http_errors import (
    create_incomplete_response_error,
    create_malformed_response_error,
    parse_passthrough_error,
)
from compactd.apis.json_values import filter_json_objects, get_nested_value, parse_json
from compactd.apis.messages.events import (
    MessageDelta,
    StreamEvent,
    assemble_message,
    build_passthrough_frame,
)
from compactd.apis.protocol import PASSTHROUGH_KEY, ModelRequest
from compactd.apis.sse import FrameParser
from compactd.apis.surrogates import repair_surrogates
from compactd.errors import UpstreamError
from compactd.history.messages import Json, build_assistant_message, encode_json, omit_keys
from compactd.history.usage import Usage


class ChatPassthroughCodec:
    """Implements `Codec` for a request whose `body` is already in Chat Completions format."""

    api = "chat"
    retries_body_errors = False

    def __init__(self, request: ModelRequest, profile: ModelProfile, *, stream: bool) -> None:
        self._request = request
        self._dialect = profile.dialect
        self._stream = stream

    def build_request(self) -> OutgoingRequest:
        """Return the client's body with the streaming options and, for summarization, the output limit."""
        request, body = self._request, self._request.body
        if self._stream:
            # The usage calibrates token estimates, so request it even if the client did not.
            stream_options = {**(body.get("stream_options") or {}), "include_usage": True}
            body = {**body, "stream": True, "stream_options": stream_options}
        elif body.get("stream"):
            body = omit_keys(body, "stream", "stream_options")
        if request.is_summary_request:
            body = {**body, self._dialect.max_tokens_field: request.view["max_tokens"]}
        return OutgoingRequest(self.api, body, request.caller, is_translated=False)

    def build_http_request(self, outgoing: OutgoingRequest, base_url: str) -> HttpRequest:
        """Return the POST of `outgoing` to `/chat/completions` under `base_url`."""
        headers, body = build_bearer_headers(outgoing.caller), outgoing.body
        return HttpRequest(f"{base_url}/chat/completions", headers, body, bool(body.get("stream")))

    def parse_error(self, status: int, headers: Mapping[str, str], data: bytes) -> UpstreamError:
        """Convert the error body `data` to an `UpstreamError` that preserves its OpenAI error fields."""
        return parse_passthrough_error(status, headers, data, self._request.caller.key)

    def create_decoder(self, outgoing: OutgoingRequest, headers: Mapping[str, str]) -> "_PassthroughDecoder":
        """Return a decoder for the response to `outgoing` that also includes the untranslated response."""
        return _PassthroughDecoder(self._request, headers)


class _LenientTranslator:
    """Translates chunks to Messages events for the engine, skipping those that only the client can parse."""

    def __init__(self, request: ModelRequest) -> None:
        self._model = request.view["model"]
        sent_request = ChatRequest(request.body, self._model, request.view["max_tokens"], set(), [])
        self._translator = ReplyTranslator(sent_request, None, eager=False)
        self._has_started = False
        self.has_finished = False

    def parse_chunk(self, data: bytes) -> ChatChunk:
        try:
            chunk = decode_chunk(repair_surrogates(data))
        except (ValueError, RecursionError):
            return ChatChunk(error=get_nested_value(parse_json(data), "error"))
        self.has_finished |= any(choice.finish_reason for choice in chunk.choices or ())
        self._translator.add_chunk(chunk)
        return chunk

    def drain_events(self) -> list[StreamEvent]:
        events = self._translator.drain_events()
        self._has_started |= bool(events)
        return events

    def finish_reply(self) -> list[StreamEvent]:
        try:
            self._translator.finish_reply()
            return self.drain_events()
        except UpstreamError:
            events = self.drain_events()
        if not self._has_started:
            message = build_assistant_message(self._model, [], None, Usage().to_json())
            events = [{"type": "message_start", "message": message}]
        message_delta: MessageDelta = {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": Usage().to_json(),
        }
        return [*events, message_delta, {"type": "message_stop"}]


class _PassthroughDecoder:
    """Implements `ResponseDecoder`. The upstream's frames or body are included under `PASSTHROUGH_KEY`."""

    is_sse = True

    def __init__(self, request: ModelRequest, headers: Mapping[str, str]) -> None:
        self._key = request.caller.key
        self._headers = headers
        self._frame_parser = FrameParser()
        self._translator = _LenientTranslator(request)
        self._client_body = request.body
        self._is_finished = False

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        events: list[StreamEvent] = []
        for frame in self._frame_parser.feed(chunk):
            if self._is_finished:
                break
            if frame.startswith(b"[DONE]"):
                return events + self._end_stream()
            chat_chunk = self._translator.parse_chunk(frame)
            if chat_chunk.error or chat_chunk.object == "error":
                raise parse_passthrough_error(None, self._headers, frame, self._key)
            events += self._translator.drain_events()
            if chat_chunk.choices or not chat_chunk.usage or is_usage_requested(self._client_body):
                events.append(build_passthrough_frame(frame))
        return events

    def finish(self) -> list[StreamEvent]:
        events = self.feed(b"\n\n")  # The last frame may be unterminated.
        if not (self._is_finished or self._translator.has_finished):
            raise create_incomplete_response_error("a `finish_reason` or `[DONE]`")
        return events if self._is_finished else events + self._end_stream()

    def decode_message(self, data: bytes) -> Json:
        completion = parse_json(data)
        if not isinstance(get_nested_value(completion, "choices"), list):
            if get_nested_value(completion, "error"):
                raise parse_passthrough_error(None, self._headers, data, self._key)
            raise create_malformed_response_error()
        self._translator.parse_chunk(data)
        return {**assemble_message(self._translator.finish_reply()), PASSTHROUGH_KEY: completion}

    def decode_events(self, data: bytes) -> list[StreamEvent]:
        """Convert the completion in `data` to a stream of one chunk."""
        completion = parse_json(data)
        choices = filter_json_objects(get_nested_value(completion, "choices"))
        if not choices:
            raise create_malformed_response_error(data, self._key)
        for choice in choices:
            choice["delta"] = choice.pop("message", None)
            for index, call in enumerate(
                filter_json_objects(get_nested_value(choice, "delta", "tool_calls"))
            ):
                call["index"] = index
        chunk = encode_json({**completion, "object": "chat.completion.chunk"})
        return self.feed(f"data: {chunk}\n\ndata: [DONE]\n\n".encode())

    def _end_stream(self) -> list[StreamEvent]:
        self._is_finished = True
        return [*self._translator.finish_reply(), build_passthrough_frame(b"[DONE]")]
