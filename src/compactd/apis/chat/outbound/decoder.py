"""Splits a chat upstream's response into chunks, and detects errors and truncation in them."""

from compactd.apis.chat.outbound.chunks import ChatChunk, decode_chunk
from compactd.apis.chat.outbound.dialect import TRUNCATING_OLLAMA
from compactd.apis.chat.outbound.ollama import LineParser, decode_ollama_chunk
from compactd.apis.chat.outbound.request_builder import ChatRequest
from compactd.apis.chat.outbound.response_parser import ReplyTranslator
from compactd.apis.codec import ModelProfile
from compactd.apis.http_errors import NO_RETRY_HEADERS, create_malformed_response_error, parse_upstream_error
from compactd.apis.messages.events import StreamEvent, assemble_message
from compactd.apis.sse import FrameParser
from compactd.apis.surrogates import FrameRepairer, repair_surrogates
from compactd.errors import UpstreamError
from compactd.history.messages import Json


class ChatDecoder:
    """Implements `ResponseDecoder` by passing each chunk to a `ReplyTranslator`."""

    def __init__(self, request: ChatRequest, profile: ModelProfile, key: str | None, *, eager: bool) -> None:
        self.is_sse = not profile.is_ollama
        self._request = request
        self._profile = profile
        self._key = key
        self._frame_parser = LineParser() if profile.is_ollama else FrameParser()
        self._repairer = FrameRepairer()
        self._decode_chunk = decode_ollama_chunk if profile.is_ollama else decode_chunk
        self._translator = ReplyTranslator(request, profile.window, eager=eager)

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """Return the events that `chunk` completes."""
        self._add_frames(self._repairer.feed(self._frame_parser.feed(chunk)))
        return self._translator.drain_events()

    def finish(self) -> list[StreamEvent]:
        """Return the remaining events at the end of the stream."""
        self._add_frames(
            self._repairer.feed(self._frame_parser.feed(b"\n\n"))
        )  # The last frame may be unterminated.
        self._add_frames(self._repairer.flush())
        self._translator.finish_reply()
        return self._translator.drain_events()

    def decode_message(self, data: bytes) -> Json:
        """Return the completion in `data` as an assistant message."""
        return assemble_message(self.decode_events(data))

    def decode_events(self, data: bytes) -> list[StreamEvent]:
        """Return the completion in `data` as a stream's events."""
        chunk = self._parse_chunk(repair_surrogates(data))
        if not chunk.choices or not (message := chunk.choices[0].message):
            raise create_malformed_response_error(data, self._key)
        if not self._profile.is_ollama:
            chunk.choices[0].finish_reason = chunk.choices[0].finish_reason or "stop"
        if isinstance(message.content, str) and self._profile.dialect.echoes_prefill:
            message.content = message.content.removeprefix(self._request.prefill)
        self._translator.add_chunk(chunk)
        self._translator.finish_reply()
        return self._translator.drain_events()

    def _add_frames(self, frames: list[bytes]) -> None:
        for frame in frames:
            if self._translator.is_finished:
                break
            if frame.startswith(b"[DONE]"):
                self._translator.finish_reply()
            elif frame:
                self._translator.add_chunk(self._parse_chunk(frame))

    def _parse_chunk(self, data: bytes) -> ChatChunk:
        try:
            chunk = self._decode_chunk(data)
        except (ValueError, RecursionError):
            raise create_malformed_response_error(data, self._key) from None
        if chunk.error or chunk.object == "error":
            raise parse_upstream_error(None, {}, data, self._key)
        if self._profile.is_ollama and chunk.usage and chunk.choices:
            used_tokens = (chunk.usage.prompt_tokens or 0) + (chunk.usage.completion_tokens or 0)
            if used_tokens > (
                self._profile.window or used_tokens
            ):  # Ollama discarded the start of the prompt.
                chunk.choices[0].finish_reason = "model_context_window_exceeded"
        if chunk.system_fingerprint == "fp_ollama" and self._profile.dialect is not TRUNCATING_OLLAMA:
            raise UpstreamError(
                502,
                "The response came from Ollama's OpenAI endpoint, which silently truncates long prompts. "
                "Set --upstream to Ollama's URL, or configure the proxy to forward its /api paths.",
                headers=NO_RETRY_HEADERS,
            )
        return chunk
