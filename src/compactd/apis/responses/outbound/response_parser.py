"""Translates a Responses upstream's streaming or non-streaming response to Messages events."""

from typing import Annotated, Any, TypeVar

import msgspec

from compactd.apis.chat.outbound.chunks import (
    ChatChoice,
    ChatChunk,
    ChatDelta,
    ChatUsage,
    PromptTokenDetails,
)
from compactd.apis.chat.outbound.request_builder import ChatRequest
from compactd.apis.chat.outbound.response_parser import ReplyTranslator
from compactd.apis.http_errors import (
    create_incomplete_response_error,
    create_malformed_response_error,
    parse_upstream_error,
)
from compactd.apis.json_values import (
    convert_items,
    convert_struct,
    filter_json_objects,
    get_nested_value,
    parse_json,
)
from compactd.apis.messages.events import (
    StreamEvent,
    assemble_message,
    build_block_delta,
    build_passthrough_frame,
)
from compactd.apis.protocol import PASSTHROUGH_KEY
from compactd.apis.responses.inbound.stream_writer import FINAL_EVENT_TYPES
from compactd.apis.responses.outbound.request_builder import encode_reasoning_signature
from compactd.apis.sse import FrameParser
from compactd.apis.surrogates import FrameRepairer
from compactd.errors import UpstreamError
from compactd.history.messages import Json, encode_json

TargetT = TypeVar("TargetT")
_TokenCount = Annotated[int, msgspec.Meta(ge=0)]

_SUMMARY_DELTA = "response.reasoning_summary_text.delta"
_THINKING_DELTAS = (_SUMMARY_DELTA, "response.reasoning_text.delta", "response.reasoning.delta")
_STATUS_BY_ERROR_CODE = {"rate_limit_exceeded": 429, "insufficient_quota": 429, "server_is_overloaded": 529}


class _UpstreamEvent(msgspec.Struct):
    type: str = ""
    output_index: int | None = None
    summary_index: int | None = None
    item_id: str | None = None
    delta: Any = None
    item: dict[str, Any] | None = None
    response: dict[str, Any] | None = None


class _OutputItem(msgspec.Struct):
    type: str = ""
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    content: Any = None
    summary: Any = None


class _ContentPart(msgspec.Struct):
    text: str | None = None
    refusal: str = ""


class _InputTokenDetails(msgspec.Struct, frozen=True):
    cached_tokens: _TokenCount = 0


class _Usage(msgspec.Struct, frozen=True):
    input_tokens: _TokenCount = 0
    output_tokens: _TokenCount = 0
    input_tokens_details: _InputTokenDetails = _InputTokenDetails()


class _IncompleteDetails(msgspec.Struct, frozen=True):
    reason: str | None = None


class _Response(msgspec.Struct):
    status: Any = None
    error: Any = None
    output: Any = None
    """The items stay dicts, because a reasoning item is returned to the upstream unchanged."""
    usage: _Usage = _Usage()
    incomplete_details: _IncompleteDetails = _IncompleteDetails()


def _convert_response_value(value: object, target_type: type[TargetT]) -> TargetT:
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError:
        raise create_malformed_response_error() from None


def _join_part_texts(parts: object, separator: str = "") -> str:
    return separator.join(part.text for part in convert_items(parts, _ContentPart) if part.text is not None)


class _ReasoningTranslator(ReplyTranslator):
    """Adds a thinking block for each reasoning item, even for one that has no text."""

    def add_reasoning_text(self, text: str) -> None:
        if self._open_block != "reasoning":
            self._start_block("reasoning", {"type": "thinking", "thinking": "", "signature": ""})
        if text:
            self._events.append(build_block_delta(self._index, {"type": "thinking_delta", "thinking": text}))

    def close_reasoning_block(self, signature: str) -> None:
        self.add_reasoning_text("")
        self._events.append(
            build_block_delta(self._index, {"type": "signature_delta", "signature": signature})
        )
        self._close_block()


class ResponsesDecoder:
    """Implements `ResponseDecoder`. If `is_passthrough` is set, the original frames are included.

    Events are buffered until the first output, because OpenAI reports an overflow after `response.created`.
    """

    is_sse = True

    def __init__(
        self,
        request: ChatRequest,
        window: int | None,
        key: str | None,
        *,
        is_passthrough: bool = False,
        eager: bool = False,
    ) -> None:
        self._request = request
        self._window = window
        self._key = key
        self._is_passthrough = is_passthrough
        self._frame_parser = FrameParser()
        self._repairer = FrameRepairer()
        self._translator = _ReasoningTranslator(request, window, eager=eager)
        self._events: list[StreamEvent] = []
        self._has_output = self._has_reasoning_text = False
        self._streamed_keys: set[object] = set()
        self._call_indexes: dict[object, int] = {}
        self._reasoning: Json | None = None
        self._reasoning_chunks: list[str] = []
        self._summary_index = 0
        self._add_chat_delta(ChatDelta())
        self._events += self._translator.drain_events()

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """Return the events that `chunk` completes."""
        return self._translate_frames(self._repairer.feed(self._frame_parser.feed(chunk)))

    def finish(self) -> list[StreamEvent]:
        """Return the remaining events. Raise `UpstreamError` if the response is incomplete."""
        # The last frame may be unterminated.
        events = self.feed(b"\n\n") + self._translate_frames(self._repairer.flush())
        if not self._translator.is_finished:
            raise create_incomplete_response_error("a terminal event such as `response.completed`")
        return events

    def decode_message(self, data: bytes) -> Json:
        """Return the response object in `data` as an assistant message."""
        response = parse_json(data)
        message = assemble_message(self._translate_response(response))
        return {**message, PASSTHROUGH_KEY: response} if self._is_passthrough else message

    def decode_events(self, data: bytes) -> list[StreamEvent]:
        """Return the response object in `data` as a stream's events, with frames for a passthrough client."""
        response = parse_json(data)
        events = self._translate_response(response)
        if not self._is_passthrough:
            return events
        frames: list[Json] = [
            {"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}
        ]
        for index, item in enumerate(filter_json_objects(response["output"])):
            event_types = ("response.output_item.added", "response.output_item.done")
            frames += [
                {"type": event_type, "output_index": index, "item": item} for event_type in event_types
            ]
        frames.append({"type": f"response.{response.get('status') or 'completed'}", "response": response})
        return events + [build_passthrough_frame(msgspec.json.encode(frame)) for frame in frames]

    def _translate_response(self, response: object) -> list[StreamEvent]:
        if not isinstance(response, dict) or not (response.get("error") or "output" in response):
            raise create_malformed_response_error()
        self._finish_response(response)
        return self._events + self._translator.drain_events()

    def _translate_frames(self, frames: list[bytes]) -> list[StreamEvent]:
        for frame in frames:
            if self._translator.is_finished or not frame or frame.startswith(b"[DONE]"):
                continue
            value = parse_json(frame)
            if isinstance(value, dict) and (value.get("type") == "error" or value.get("error")):
                raise self._parse_error(value.get("error") or value)
            self._translate_event(_convert_response_value(value, _UpstreamEvent))
            self._events += self._translator.drain_events()
            if self._is_passthrough:
                self._events.append(build_passthrough_frame(frame))
        if not (self._has_output or self._translator.is_finished):
            return []
        events, self._events = self._events, []
        return events

    def _parse_error(self, error: object) -> UpstreamError:
        code = str(get_nested_value(error, "code"))
        status = 400 if code.startswith(("invalid_", "unsupported_")) else _STATUS_BY_ERROR_CODE.get(code)
        return parse_upstream_error(status, {}, msgspec.json.encode({"error": error}), self._key)

    def _translate_event(self, event: _UpstreamEvent) -> None:
        if event.type in FINAL_EVENT_TYPES:
            self._finish_response({"status": event.type.removeprefix("response."), **(event.response or {})})
            return
        item = _convert_response_value(event.item or {}, _OutputItem)
        # llama.cpp has no `output_index`, and some proxies change an item's id from event to event.
        item_key = (
            event.item_id or item.id or item.call_id if event.output_index is None else event.output_index
        )
        if event.type == "response.output_item.added":
            self._start_item(item_key, item)
        elif event.type == "response.output_item.done":
            self._complete_item(item_key, event.item or {})
        elif isinstance(event.delta, str) and event.delta:
            self._add_delta(item_key, event)

    def _add_chat_delta(
        self, delta: ChatDelta, finish_reason: str | None = None, usage: ChatUsage | None = None
    ) -> None:
        self._translator.add_chunk(ChatChunk([ChatChoice(delta, finish_reason=finish_reason)], usage))

    def _start_item(self, item_key: object, item: _OutputItem) -> None:
        self._has_output = True
        self._end_reasoning()
        if item.type == "reasoning":
            self._reasoning = {"id": item.id}
        elif item.type == "function_call":
            index = self._call_indexes[item_key] = len(self._call_indexes)
            self._add_chat_delta(
                ChatDelta(tool_calls=[{"index": index, "id": item.call_id, "function": {"name": item.name}}])
            )

    def _add_delta(self, item_key: object, event: _UpstreamEvent) -> None:
        if event.type in _THINKING_DELTAS:
            self._reasoning = self._reasoning or {"id": event.item_id}
            if event.type != _SUMMARY_DELTA:
                self._reasoning_chunks.append(event.delta)
            if (event.summary_index or 0) > self._summary_index:
                self._add_thinking("\n\n")
            self._summary_index = event.summary_index or 0
            self._add_thinking(event.delta)
        elif event.type in ("response.output_text.delta", "response.refusal.delta"):
            self._end_reasoning()
            self._add_chat_delta(
                ChatDelta(refusal=event.delta) if "refusal" in event.type else ChatDelta(event.delta)
            )
        elif event.type == "response.function_call_arguments.delta" and item_key in self._call_indexes:
            self._add_arguments(item_key, event.delta)
        else:
            return
        self._has_output = True
        self._streamed_keys.add(item_key)

    def _add_arguments(self, item_key: object, argument_chunk: str) -> None:
        self._add_chat_delta(
            ChatDelta(
                tool_calls=[
                    {"index": self._call_indexes[item_key], "function": {"arguments": argument_chunk}}
                ]
            )
        )

    def _complete_item(self, item_key: object, completed_item: Json) -> None:
        """Add the content of `completed_item` that was not already received as deltas."""
        item = _convert_response_value(completed_item, _OutputItem)
        self._has_output = True
        if item.type == "reasoning" and item_key not in self._streamed_keys:
            self._add_thinking(_join_part_texts(item.summary, "\n\n") or _join_part_texts(item.content))
            self._end_reasoning(completed_item)
        elif item.type == "reasoning" and self._reasoning:
            self._end_reasoning(completed_item)
        elif item.type == "message" and item_key not in self._streamed_keys:
            self._end_reasoning()
            refusal = "".join(part.refusal for part in convert_items(item.content, _ContentPart))
            self._add_chat_delta(ChatDelta(_join_part_texts(item.content), refusal=refusal))
        elif item.type == "function_call" and item_key not in self._streamed_keys:
            arguments = encode_json(item.arguments) if isinstance(item.arguments, dict) else item.arguments
            if item_key not in self._call_indexes:
                self._start_item(item_key, item)
            if isinstance(arguments, str):
                self._add_arguments(item_key, arguments)

    def _add_thinking(self, text: str) -> None:
        if text and not (self._request.suppresses_thinking_text or self._translator.is_finished):
            self._translator.add_reasoning_text(text)
            self._has_reasoning_text = True

    def _end_reasoning(self, completed_item: Json | None = None) -> None:
        item = completed_item or self._reasoning
        if item and not completed_item and self._reasoning_chunks:  # llama.cpp completes items last.
            item = {**item, "content": [{"type": "reasoning_text", "text": "".join(self._reasoning_chunks)}]}
        # A block without text is useful only to a client that resends reasoning in a tool loop.
        if (
            item
            and not self._translator.is_finished
            and (self._has_reasoning_text or "tools" in self._request.body)
        ):
            self._translator.close_reasoning_block(encode_reasoning_signature(item))
        self._reasoning, self._reasoning_chunks, self._has_reasoning_text = None, [], False

    def _finish_response(self, body: Json) -> None:
        response = convert_struct(body, _Response)
        if response.error or response.status not in (None, "completed", "incomplete"):
            cause = f"The response has status {response.status!r:.40}; expected 'completed' or 'incomplete'."
            raise self._parse_error(response.error or cause)
        usage = response.usage
        # llama.cpp and Ollama report `completed` even if the reply reached a limit.
        is_truncated = response.status == "incomplete" or usage.output_tokens >= self._request.max_tokens
        is_truncated |= bool(self._window and usage.input_tokens + usage.output_tokens >= self._window - 1)
        if not self._has_output:
            self._complete_items(filter_json_objects(response.output), is_truncated)
        self._end_reasoning()
        finish_reason = "length" if is_truncated else "stop"
        if response.incomplete_details.reason == "content_filter":
            finish_reason = "content_filter"
        token_details = PromptTokenDetails(usage.input_tokens_details.cached_tokens)
        self._add_chat_delta(
            ChatDelta(), finish_reason, ChatUsage(usage.input_tokens, usage.output_tokens, token_details)
        )
        try:
            self._translator.finish_reply()
        except UpstreamError:
            if not self._is_passthrough:
                raise
            # The client receives the original items, and may be able to handle invalid arguments.
            self._add_chat_delta(ChatDelta(), "length")
            self._translator.finish_reply()

    def _complete_items(self, items: list[Json], is_truncated: bool) -> None:
        for index, item in enumerate(items):
            arguments = item.get("arguments")
            # Omit a truncated call, because a non-streaming message cannot represent partial JSON input.
            if not (is_truncated and isinstance(arguments, str) and parse_json(arguments.encode()) is None):
                self._complete_item(index, item)
