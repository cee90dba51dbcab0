"""Serializes the SSE event stream of one Responses API response."""

import msgspec

from compactd.apis.messages.events import StreamEvent
from compactd.apis.protocol import PASSTHROUGH_KEY
from compactd.apis.responses.inbound.response_writer import (
    build_final_response,
    build_output_item,
    build_passthrough_response,
    is_incomplete_stop_reason,
)
from compactd.apis.responses.inbound.tool_translation import ToolTable
from compactd.apis.sse import DONE_FRAME, encode_events
from compactd.history.messages import Json
from compactd.history.usage import Usage

INITIAL_EVENT_TYPES = ("response.created", "response.queued", "response.in_progress")
FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed")


class ResponseStream:
    """Assigns sequence numbers to the events of one response. The first event or ping starts the stream.

    Clients require `response.created` as the first event, and a constant response ID.
    """

    def __init__(self, response: Json) -> None:
        self.response = response
        self.output: list[Json] = []
        self._events: list[Json] = []
        self._event_count = 0
        self._is_finished = False

    def add_event(self, event_type: str, /, **fields: object) -> None:
        """Buffer an event of `event_type` with `fields` and the next sequence number."""
        if not self._event_count and event_type != "response.created":
            self.add_event("response.created", response=self.response)
        self._events.append({**fields, "type": event_type, "sequence_number": self._event_count})
        self._event_count += 1
        self._is_finished = self._is_finished or event_type in FINAL_EVENT_TYPES

    def add_item(self, item: Json) -> None:
        """Add the `added` and `done` events for the complete `item`."""
        for stage in ("added", "done"):
            self.add_event(f"response.output_item.{stage}", output_index=len(self.output), item=item)
        self.output.append(item)

    def finish_response(self, usage: Usage, stop_reason: str | None = None) -> None:
        """Add the final event, which contains the complete response with `usage`."""
        response = build_final_response(self.response, self.output, usage, stop_reason)
        self.add_event(f"response.{response['status']}", response=response)

    def start_response(self, response: Json) -> None:
        """Start the stream with `response`, unless a ping has already started it."""
        if not self._event_count:
            self.response = response
            self.add_event("response.created", response=response)

    def drain_frames(self) -> bytes:
        """Encode and clear the events added since the last call."""
        events, self._events = self._events, []
        return encode_events(events) + (DONE_FRAME if self._is_finished and events else b"")

    def write_ping(self) -> bytes:
        """Return a keep-alive event. An SSE comment would not reset Codex's idle timeout."""
        if self._is_finished or self._events:
            return b""
        self.add_event("response.in_progress", response=self.response)
        return self.drain_frames()

    def write_failure(self, error: Json) -> bytes:
        """Return the final frames of a stream that failed with `error`."""
        failed_response = {**self.response, "status": "failed", "output": self.output, "error": error}
        self.add_event("response.failed", response=failed_response)
        return self.drain_frames()


class EventTranslator:
    """Translates Messages events to Responses events, with one item per block."""

    def __init__(self, stream: ResponseStream, tools: ToolTable, leading_items: list[Json]) -> None:
        self._stream = stream
        self._tools = tools
        self._leading_items = leading_items
        self._block: Json = {}
        self._item: Json | None = None
        self._chunks: list[str] = []
        self._item_fields: Json = {}
        self._usage_and_stop_reason: tuple[Usage, str | None] = (Usage(), None)

    def __call__(self, events: list[StreamEvent]) -> bytes:
        """Return the encoded client frames for `events`."""
        for event in events:
            match event["type"]:
                case "content_block_delta":
                    self._add_delta(event["delta"])
                case "message_start":
                    self._stream.start_response(self._stream.response)
                    for item in self._leading_items:
                        self._stream.add_item(item)
                case "content_block_start":
                    self._close_item()
                    self._open_item(event["content_block"])
                case "message_delta":
                    # The stop reason determines whether the last item is complete.
                    self._usage_and_stop_reason = (
                        Usage.from_json(event["usage"]),
                        event["delta"].get("stop_reason"),
                    )
                    self._close_item(
                        is_complete=not is_incomplete_stop_reason(self._usage_and_stop_reason[1])
                    )
                case "message_stop":
                    self._stream.finish_response(*self._usage_and_stop_reason)
        return self._stream.drain_frames()

    def _open_item(self, block: Json) -> None:
        self._block, self._chunks = dict(block), []
        self._item = item = build_output_item(block, self._tools)
        if item is None:
            return
        initial_fields: Json = {"status": "in_progress"}
        match item["type"]:
            case "message":
                initial_fields["content"] = []
            case "reasoning":
                initial_fields = {"summary": [], "encrypted_content": None}
            case "function_call":
                initial_fields["arguments"] = ""
        self._item_fields = {"item_id": item["id"], "output_index": len(self._stream.output)}
        self._stream.add_event(
            "response.output_item.added", output_index=len(self._stream.output), item=item | initial_fields
        )
        if item["type"] == "message":
            self._add_item_event(
                "content_part.added", content_index=0, part={**item["content"][0], "text": ""}
            )
        self._add_delta(block)

    def _add_delta(self, delta: Json) -> None:
        if delta["type"] == "signature_delta":
            self._block["signature"] = delta.get("signature")
        chunk = delta.get("text") or delta.get("partial_json") or delta.get("thinking")
        if not chunk or self._item is None:
            return
        match self._item["type"]:
            case "message":
                self._add_item_event("output_text.delta", content_index=0, delta=chunk, logprobs=[])
            case "function_call":
                self._add_item_event("function_call_arguments.delta", delta=chunk)
            case "reasoning":
                if not self._chunks:
                    part = {"type": "summary_text", "text": ""}
                    self._add_item_event("reasoning_summary_part.added", summary_index=0, part=part)
                self._add_item_event("reasoning_summary_text.delta", summary_index=0, delta=chunk)
        self._chunks.append(chunk)

    def _close_item(self, *, is_complete: bool = True) -> None:
        if self._item is None:
            return
        block, text = self._block, "".join(self._chunks)
        if block["type"] in ("text", "thinking"):
            block[block["type"]] = text
        elif text:
            block["input"] = parse_json_object(text)
        item = {**(build_output_item(block, self._tools) or {}), "id": self._item["id"]}
        match item["type"]:
            case "message":
                self._add_item_event("output_text.done", content_index=0, text=text, logprobs=[])
                self._add_item_event("content_part.done", content_index=0, part=item["content"][0])
            case "reasoning" if text:
                self._add_item_event("reasoning_summary_text.done", summary_index=0, text=text)
                self._add_item_event("reasoning_summary_part.done", summary_index=0, part=item["summary"][0])
            case "function_call":
                if text:
                    item["arguments"] = text
                else:
                    self._add_item_event("function_call_arguments.delta", delta=item["arguments"])
                self._add_item_event("function_call_arguments.done", arguments=item["arguments"])
            case "custom_tool_call":
                self._add_item_event("custom_tool_call_input.delta", delta=item["input"])
                self._add_item_event("custom_tool_call_input.done", input=item["input"])
        if not is_complete and "status" in item:
            item["status"] = "incomplete"
        self._stream.add_event("response.output_item.done", output_index=len(self._stream.output), item=item)
        self._stream.output.append(item)
        self._item = None

    def _add_item_event(self, event_type: str, **fields: object) -> None:
        self._stream.add_event(f"response.{event_type}", **self._item_fields, **fields)


class EventForwarder:
    """Forwards a Responses upstream's events, renumbered to account for the compaction item and pings."""

    def __init__(self, stream: ResponseStream, leading_items: list[Json]) -> None:
        self._stream, self._leading_items = stream, leading_items
        self._usage = Usage()

    def __call__(self, events: list[StreamEvent]) -> bytes:
        """Return the encoded client frames for `events`."""
        for event in events:
            if event["type"] == "message_delta":
                self._usage = Usage.from_json(event["usage"])
            elif event["type"] == PASSTHROUGH_KEY:
                upstream_event = parse_json_object(event["data"])
                if isinstance(upstream_event.get("type"), str):
                    self._forward_event(upstream_event.pop("type"), upstream_event)
        return self._stream.drain_frames()

    def _forward_event(self, event_type: str, event: Json) -> None:
        stream, response = self._stream, event.get("response")
        if event_type == "response.created" and isinstance(response, dict):
            stream.start_response({**response, "store": False})
            return
        if event_type not in INITIAL_EVENT_TYPES:
            for item in self._leading_items[len(stream.output) :]:
                stream.add_item(item)
        if isinstance(response, dict):
            response = {**response, "id": stream.response.get("id"), "store": False}
            event["response"] = (
                build_passthrough_response(response, self._leading_items, self._usage)
                if event_type in FINAL_EVENT_TYPES
                else response
            )
        if isinstance(event.get("output_index"), int):
            event["output_index"] += len(self._leading_items)
        stream.add_event(event_type, **event)


def parse_json_object(text: str | bytes) -> Json:
    """Parse `text` as a JSON object. Return `{}` if invalid, so truncated tool input is never executed."""
    try:
        return msgspec.json.decode(text, type=Json)
    except (ValueError, RecursionError):
        return {}
