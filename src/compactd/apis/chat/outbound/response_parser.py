"""Translates a Chat Completions response into Messages events, with one block open at a time."""

from compactd.apis.chat.outbound.chunks import (
    CallAccumulator,
    ChatChunk,
    ChatDelta,
    ChatUsage,
    PartialCall,
    StopSequenceMatcher,
    extract_part_text,
)
from compactd.apis.chat.outbound.request_builder import ChatRequest
from compactd.apis.chat.thinking_signatures import UpstreamState, encode_signature, merge_reasoning_details
from compactd.apis.http_errors import create_incomplete_response_error
from compactd.apis.messages.events import (
    StreamEvent,
    build_block_delta,
    build_block_start,
    build_block_stop,
)
from compactd.errors import UpstreamError
from compactd.history.messages import Json, build_assistant_message, build_text_block
from compactd.history.usage import Usage

_TRUNCATION_REASONS = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_FAILURE_REASONS = ("error", "abort", "insufficient_system_resource")


def _translate_usage(usage: ChatUsage) -> Json:
    prompt_tokens = max(usage.prompt_tokens or 0, 0)
    details = usage.prompt_tokens_details
    reported_cached_tokens = (
        (details.cached_tokens if details else None) or usage.prompt_cache_hit_tokens or 0
    )
    cached_tokens = min(max(reported_cached_tokens, 0), prompt_tokens)
    output_tokens = max(usage.completion_tokens or 0, 0)
    return Usage(
        input_tokens=prompt_tokens - cached_tokens,
        output_tokens=output_tokens,
        cache_read_input_tokens=cached_tokens,
    ).to_json()


class ReplyTranslator:
    """Translates the chunks of one response to Messages events, regardless of delta order.

    If `eager` is set, tool call arguments are emitted as they arrive. Otherwise a call that the token limit
    truncated is omitted.
    """

    def __init__(self, request: ChatRequest, window: int | None, *, eager: bool) -> None:
        self.is_finished = False
        self._request = request
        self._window = window
        self._eager = eager
        self._events: list[StreamEvent] = []
        self._has_started = False
        self._index = -1
        self._open_block: str | PartialCall | None = None
        self._buffered_text: list[str] = []
        self._reasoning_field = ""
        self._state = UpstreamState()
        self._omitted_thinking: list[str] = []
        self._detail_fragments: list[Json] = []
        self._accumulator = CallAccumulator()
        self._emitted_call_count = 0
        self._checked_call_count = 0
        self._stop_matcher = (
            StopSequenceMatcher(request.stop_sequences) if request.emulates_stop_sequences else None
        )
        self._stop_sequence: str | None = None
        self._finish_reason: str | None = None
        self._is_refusal = False
        self._usage = ChatUsage()

    def drain_events(self) -> list[StreamEvent]:
        """Return and clear the events generated since the last call."""
        events, self._events = self._events, []
        return events

    def add_chunk(self, chunk: ChatChunk) -> None:
        """Translate `chunk` and buffer the resulting events."""
        if self.is_finished:
            return
        self._usage = chunk.usage or self._usage
        if not chunk.choices:
            return
        if not self._has_started:
            self._has_started = True
            message = build_assistant_message(self._request.model, [], None, Usage().to_json())
            self._events.append({"type": "message_start", "message": message})
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            self._add_delta(delta, is_complete=choice.delta is None)
        if self._stop_matcher and self._stop_matcher.matched_sequence:
            self._stop_sequence, self._finish_reason = self._stop_matcher.matched_sequence, "stop"
            self.finish_reply()
        elif choice.finish_reason:
            self._finish_reason = choice.finish_reason
            if isinstance(choice.stop_reason, str) and choice.stop_reason in self._request.stop_sequences:
                self._stop_sequence = choice.stop_reason

    def finish_reply(self) -> None:
        """Generate the final events. Raise `UpstreamError` if `finish_reason` is missing or a failure."""
        if self.is_finished:
            return
        if self._finish_reason is None or self._finish_reason in _FAILURE_REASONS:
            raise create_incomplete_response_error("a successful `finish_reason`")
        if self._stop_matcher:
            self._add_text(self._stop_matcher.flush())
        self._emit_pending_calls()
        if self._emitted_call_count:
            self._emit_upstream_state(*self._accumulator.calls[: self._emitted_call_count])
        self._close_block()
        self._add_text(self._drain_buffered_text())
        self._close_block()
        reason = self._get_stop_reason()
        stop_fields = {
            "stop_reason": reason,
            "stop_sequence": self._stop_sequence if reason == "stop_sequence" else None,
            "stop_details": {"type": "refusal", "category": None} if reason == "refusal" else None,
        }
        self._events.append(
            {"type": "message_delta", "delta": stop_fields, "usage": _translate_usage(self._usage)}
        )
        self._events.append({"type": "message_stop"})
        self.is_finished = True

    def _add_delta(self, delta: ChatDelta, is_complete: bool) -> None:
        if isinstance(delta.reasoning_details, list):
            details = self._state.reasoning_details if is_complete else self._detail_fragments
            details += [detail for detail in delta.reasoning_details if isinstance(detail, dict)]
        if delta.extra_content:
            self._state.extra_content = delta.extra_content
        if thinking := delta.reasoning or delta.reasoning_content:
            self._add_thinking(thinking, "reasoning" if delta.reasoning else "reasoning_content")
        for part in delta.content if isinstance(delta.content, list) else (delta.content,):
            if part:
                self._add_content_part(part)
            if self._stop_matcher and self._stop_matcher.matched_sequence:
                return
        if delta.refusal:
            self._is_refusal = True
            self._add_text(delta.refusal)
        for call_delta in delta.tool_calls or ():
            if self._stop_matcher:
                self._add_text(self._stop_matcher.flush())
            call, argument_chunk = self._accumulator.add_delta(call_delta, is_complete)
            if call is self._open_block:
                self._add_arguments(argument_chunk)
            elif self._eager and argument_chunk and self._can_emit_call(call):
                self._emit_call(call)

    def _add_content_part(self, part: str | Json) -> None:
        part_type = part.get("type") if isinstance(part, dict) else "text"
        if isinstance(part, dict) and part_type in ("thinking", "reasoning"):
            self._add_thinking(extract_part_text(part.get(part_type) or part), "content")
        elif isinstance(part, dict) and part_type == "refusal":
            self._is_refusal = True
            self._add_text(extract_part_text(part.get(part_type)))
        else:
            text = extract_part_text(part)
            self._add_text(self._stop_matcher.feed(text) if self._stop_matcher else text)

    def _add_thinking(self, thinking: str, field: str) -> None:
        if not thinking or isinstance(self._open_block, PartialCall):
            return
        self._reasoning_field = field
        if not self._request.suppresses_thinking_text:
            self._open_thinking_block()
            self._events.append(
                build_block_delta(self._index, {"type": "thinking_delta", "thinking": thinking})
            )
        elif "tools" in self._request.body:  # Upstreams require resent reasoning only with tool calls.
            self._omitted_thinking.append(thinking)
            if self._request.omits_thinking:
                self._open_thinking_block()

    def _open_thinking_block(self) -> None:
        if self._open_block != "thinking":
            self._start_block("thinking", {"type": "thinking", "thinking": "", "signature": ""})

    def _emit_upstream_state(self, *calls: PartialCall) -> None:
        """Emit the upstream state for `calls` in a thinking block, which may have no text."""
        for call in calls:
            if call.extras:
                self._state.calls[call.client_id], call.extras = call.extras, {}
        if self._omitted_thinking or self._detail_fragments or self._state != UpstreamState():
            self._open_thinking_block()

    def _drain_signature(self) -> str:
        state = self._state
        state.omitted_thinking = "".join(self._omitted_thinking)
        state.reasoning_details += merge_reasoning_details(self._detail_fragments)
        self._state, self._omitted_thinking, self._detail_fragments = UpstreamState(), [], []
        return encode_signature(self._reasoning_field, state)

    def _add_text(self, text: str) -> None:
        if not text:
            return
        if self._open_block != "text":
            # Buffer text until the open call ends. Buffer whitespace too: a blank block cannot be resent.
            self._buffered_text.append(text)
            if text.isspace() or isinstance(self._open_block, PartialCall):
                return
            text = self._drain_buffered_text()
            self._start_block("text", build_text_block(""))
        self._events.append(build_block_delta(self._index, {"type": "text_delta", "text": text}))

    def _drain_buffered_text(self) -> str:
        chunks, self._buffered_text = self._buffered_text, []
        return "".join(chunks)

    def _can_emit_call(self, call: PartialCall) -> bool:
        """Return whether `call` is next in order. A call after an incomplete one is deferred to the end."""
        calls, emitted_count = self._accumulator.calls, self._emitted_call_count
        if (
            not call.name
            or emitted_count >= len(calls)
            or calls[emitted_count] is not call
            or self._checked_call_count > emitted_count
        ):
            return False
        self._checked_call_count = emitted_count + 1
        return emitted_count == 0 or (
            not self._request.one_call_only and calls[emitted_count - 1].is_complete
        )

    def _emit_call(self, call: PartialCall) -> None:
        call.assign_id(self._request.used_call_ids)
        self._emit_upstream_state(call)
        name = self._request.tool_names_by_alias.get(call.name, call.name)
        self._start_block(call, {"type": "tool_use", "id": call.client_id, "name": name, "input": {}})
        self._emitted_call_count += 1
        self._add_arguments("".join(call.argument_chunks))

    def _add_arguments(self, argument_chunk: str) -> None:
        if argument_chunk:
            self._events.append(
                build_block_delta(self._index, {"type": "input_json_delta", "partial_json": argument_chunk})
            )

    def _emit_pending_calls(self) -> None:
        is_truncated = self._finish_reason in (*_TRUNCATION_REASONS, "content_filter")
        emitted_count = self._emitted_call_count
        for index, call in enumerate(self._accumulator.calls[: 1 if self._request.one_call_only else None]):
            if call.name and (call.is_complete or not (call.argument_chunks or is_truncated)):
                if index >= emitted_count:
                    self._emit_call(call)
            elif not is_truncated:
                cause = "invalid JSON in `function.arguments`" if call.name else "no `function.name`"
                raise UpstreamError(502, f"The upstream's tool call at index {index} has {cause}.")

    def _start_block(self, open_block: str | PartialCall, block: Json) -> None:
        self._close_block()
        self._open_block = open_block
        self._index += 1
        self._events.append(build_block_start(self._index, block))

    def _close_block(self) -> None:
        if self._open_block == "thinking":
            signature = {"type": "signature_delta", "signature": self._drain_signature()}
            self._events.append(build_block_delta(self._index, signature))
        if self._open_block is not None:
            self._events.append(build_block_stop(self._index))
        self._open_block = None

    def _get_stop_reason(self) -> str:
        if self._is_refusal or self._finish_reason == "content_filter":
            return "refusal"
        if self._finish_reason == "model_context_window_exceeded":
            return self._finish_reason
        if self._finish_reason in _TRUNCATION_REASONS:
            output_tokens = self._usage.completion_tokens or 0
            is_window_full = (
                self._window and (self._usage.prompt_tokens or 0) + output_tokens >= self._window - 1
            )
            is_below_limit = output_tokens < self._request.max_tokens
            return "model_context_window_exceeded" if is_window_full and is_below_limit else "max_tokens"
        # Several upstreams report the finish reason "stop" after a tool call.
        if self._emitted_call_count:
            return "tool_use"
        return "stop_sequence" if self._stop_sequence else "end_turn"
