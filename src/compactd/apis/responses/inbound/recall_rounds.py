"""Recall for passthrough Responses requests, whose items and events are modified in Responses format."""

from itertools import filterfalse, islice

import msgspec

from compactd.apis.json_values import filter_json_objects, get_nested_value
from compactd.apis.protocol import PASSTHROUGH_KEY
from compactd.apis.recall.additions import RecallAdditions, Round, is_recall_call, resolve_rounds
from compactd.apis.recall.joiner import RoundJoiner
from compactd.apis.responses.inbound.request_parser import SETUP_ITEM_TYPES, parse_items
from compactd.apis.responses.inbound.stream_writer import (
    FINAL_EVENT_TYPES,
    INITIAL_EVENT_TYPES,
    parse_json_object,
)
from compactd.history.messages import Json, is_blank_text, omit_keys


def build_responses_tool(tool: Json) -> Json:
    """Convert the recall `tool` from Messages format to a Responses function."""
    function = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
    return {"type": "function", **function, "strict": False}


def build_recall_replacements(
    items: list[Json], item_indexes: list[list[int]], recalled: RecallAdditions, start: int, end: int | None
) -> dict[int, list[Json]]:
    """Return the replacements for `items`, by index. A turn in progress has the index `len(items)`."""
    replacements: dict[int, list[Json]] = {}
    for history_index, quotation in recalled.passages.items():
        for index in (index for index in item_indexes[history_index] if items[index].get("role") == "user"):
            content = items[index]["content"]
            parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
            replacements[index] = [
                {**items[index], "content": [{"type": "input_text", "text": quotation}, *parts]}
            ]
    for history_index, rounds in recalled.get_rounds_in_range(start, end):
        message_indexes = item_indexes[history_index] if history_index < len(item_indexes) else []
        reply_indexes = [
            index for index in message_indexes if items[index].get("type") not in SETUP_ITEM_TYPES
        ]
        replacements |= {index: [] for index in reply_indexes}
        replacements[reply_indexes[0] if reply_indexes else len(items)] = _replay_rounds(
            rounds, [items[index] for index in reply_indexes]
        )
    return replacements


def _replay_rounds(rounds: list[Round], reply: list[Json]) -> list[Json]:
    """Return `rounds` as input items, keeping the client's copy of its tool calls in `reply`."""
    if not (rounds := resolve_rounds(rounds, reply, field_name="items")):
        return reply
    client_calls = (item for item in reply if item.get("call_id"))
    replayed: list[Json] = []
    for recall_round in rounds:
        for item in recall_round.items:
            if item.get("call_id") and not is_recall_call(item):
                replayed += islice(client_calls, 1)
            elif item.get("type") != "reasoning":
                replayed.append(omit_keys(item, "id") if item.get("type") == "function_call" else item)
            elif item.get("encrypted_content") or item.get("content"):
                # A reasoning item with only an ID refers to a stored response, and storage is disabled.
                replayed.append(omit_keys(item, "status"))
        call_results = zip(filter(is_recall_call, recall_round.items), recall_round.results, strict=True)
        replayed += [
            {"type": "function_call_output", "call_id": call["call_id"], "output": result}
            for call, result in call_results
        ]
    return replayed


class ResponsesJoiner(RoundJoiner):
    """Joins a Responses upstream's original events or responses."""

    def __init__(self) -> None:
        super().__init__()
        self._previous_items: list[Json] = []
        self._completed_items: list[Json] = []
        self._recall_indexes: set[int] = set()
        self._recall_ids: set[str] = set()
        self._final_event: Json = {}

    def build_round(self) -> Round:
        """Build the latest `Round` from its output items, which include every type of tool call."""
        super().build_round()
        items = (
            filter_json_objects(self.last_message[PASSTHROUGH_KEY].get("output"))
            if PASSTHROUGH_KEY in self.last_message
            else self._get_streamed_items()
        )
        replies = (message for message in parse_items(items).messages if message["role"] == "assistant")
        return Round(
            [block for reply in replies for block in reply["content"] if not is_blank_text(block)],
            items=items,
        )

    def _get_streamed_items(self) -> list[Json]:
        # Some upstreams omit `output` from the final event.
        return (
            filter_json_objects(get_nested_value(self._final_event, "response", "output"))
            or self._completed_items
        )

    def _filter_frame(self, data: bytes) -> list[bytes]:
        event = parse_json_object(data)
        event_type, index, item = event.get("type"), event.get("output_index"), event.get("item") or {}
        if event_type in FINAL_EVENT_TYPES:
            self._final_event = event
            return []
        if event_type == "response.output_item.done":
            self._completed_items.append(item)
        if is_recall_call(item):
            self._recall_ids.update(filter(None, (item.get("id"), item.get("call_id"))))
            if index is not None:
                self._recall_indexes.add(index)
            return []
        is_recall_event = (
            event.get("item_id") in self._recall_ids if index is None else index in self._recall_indexes
        )
        if is_recall_event or (self._is_continuation and event_type in INITIAL_EVENT_TYPES):
            return []
        if index is None or not self.has_searched:
            return [data]
        index_offset = len(self._previous_items) - sum(
            recall_index < index for recall_index in self._recall_indexes
        )
        return [msgspec.json.encode({**event, "output_index": index + index_offset})]

    def _flush_frames(self, *, has_next_round: bool) -> list[bytes]:
        final_event = self._final_event
        self._previous_items += filterfalse(is_recall_call, self._get_streamed_items())
        self._final_event, self._completed_items, self._recall_indexes, self._recall_ids = (
            {},
            [],
            set(),
            set(),
        )
        if self.has_searched:
            final_event["response"] = {**(final_event.get("response") or {}), "output": self._previous_items}
        return [] if has_next_round else [msgspec.json.encode(final_event)]

    def _join_bodies(self, bodies: list[Json]) -> Json:
        items = [item for body in bodies for item in filter_json_objects(body.get("output"))]
        return {**bodies[-1], "output": list(filterfalse(is_recall_call, items))}
