"""Recall for passthrough chat requests, whose messages and responses are modified in chat format."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from compactd.apis.block_builders import normalize_parts
from compactd.apis.chat.outbound.chunks import CallAccumulator, PartialCall
from compactd.apis.chat.outbound.dialect import GENERIC
from compactd.apis.chat.outbound.message_builder import ChatMessageBuilder
from compactd.apis.chat.thinking_signatures import UpstreamState, decode_signature, encode_signature
from compactd.apis.protocol import PASSTHROUGH_KEY
from compactd.apis.recall.additions import (
    RECALL_TOOL_NAME,
    RecallAdditions,
    Round,
    is_recall_call,
    resolve_rounds,
)
from compactd.apis.recall.joiner import TEXT_SEPARATOR, RoundJoiner
from compactd.apis.recall.references import replace_text_with_references
from compactd.errors import UpstreamError
from compactd.history.decoding import parse_tool_arguments
from compactd.history.messages import Json, omit_keys

_CALL_OR_END = re.compile(rb'"tool_calls"\s*:\s*\[|"finish_reason"\s*:\s*"[^"]|^\[DONE\]')
_CONCATENATED_FIELDS = ("content", "reasoning", "reasoning_content")


def build_chat_tool(tool: Json) -> Json:
    """Convert the recall `tool` from Messages format to a chat function."""
    function = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def insert_recall_additions(
    messages: list[Json],
    recalled: RecallAdditions,
    start: int,
    end: int | None,
    get_client_index: Callable[[int], int],
) -> list[Json]:
    """Return `messages` with the `recalled` passages and rounds for the view's `history[start:end]`."""
    upstream_messages = list(messages)
    for history_index, quotation in recalled.passages.items():
        if history_index >= start and (index := get_client_index(history_index)) < len(upstream_messages):
            content = upstream_messages[index]["content"]
            if isinstance(content, str):
                content = f"{quotation}\n\n{content}"
            else:
                content = [{"type": "text", "text": quotation}, *normalize_parts(content)]
            upstream_messages[index] = {**upstream_messages[index], "content": content}
    for history_index, rounds in recalled.get_rounds_in_range(start, end):
        upstream_messages[get_client_index(history_index) :] = _replay_rounds(
            rounds, upstream_messages[get_client_index(history_index) :]
        )
    return upstream_messages


def _replay_rounds(rounds: list[Round], client_messages: list[Json]) -> list[Json]:
    """Replace the assistant message `client_messages[0]` with `rounds`, preserving its tool calls."""
    if not (rounds := resolve_rounds(rounds, client_messages[:1])):
        return client_messages
    messages, remaining = [], client_messages[1:]
    for recall_round in filter(lambda recall_round: recall_round.content, rounds):
        turn = [
            {"role": "assistant", "content": list(map(_encode_reasoning_details, recall_round.content))},
            {"role": "user", "content": recall_round.build_result_blocks()},
        ]
        _, reply, *results = ChatMessageBuilder({"messages": turn}, GENERIC).messages
        if not all(map(is_recall_call, recall_round.calls)):
            recall_calls = filter(_is_recall_function_call, reply["tool_calls"])
            reply["tool_calls"] = recall_round.merge_entries_in_call_order(
                recall_calls, client_messages[0].get("tool_calls") or ()
            )
            results, remaining = recall_round.merge_entries_in_call_order(results, remaining), []
        messages += [reply, *results]
    return [*messages, *remaining]


def _strip_thinking(block: Json) -> list[Json]:
    """Split a thinking `block` into its text, as a reference, and the upstream state in its signature.

    A chat client never receives the signature, and the state must remain if the client omits the text.
    """
    field, state = decode_signature(block.get("signature"))
    text = replace_text_with_references(block["thinking"] or state.omitted_thinking)
    details = [
        {
            key: replace_text_with_references(value) if key in ("text", "summary") else value
            for key, value in detail.items()
        }
        for detail in state.reasoning_details
    ]
    remaining_state = msgspec.structs.replace(state, omitted_thinking="", reasoning_details=[])
    return [
        {"type": "thinking", "thinking": text, "signature": encode_signature(field, UpstreamState())},
        {
            "type": "thinking",
            "thinking": "",
            "signature": encode_signature(field, remaining_state),
            "details": details,
        },
    ]


def _encode_reasoning_details(block: Json) -> Json:
    """Move the `details` that `_strip_thinking` extracted back into the signature of `block`."""
    if "details" not in block:
        return block
    field, state = decode_signature(block["signature"])
    state.reasoning_details = block["details"]
    return {**block, "signature": encode_signature(field, state)}


def _is_recall_function_call(call: Any) -> bool:
    return isinstance(call, dict) and (call.get("function") or {}).get("name") == RECALL_TOOL_NAME


def _get_first_choice(body: Json) -> Json:
    match body.get("choices"):
        case [dict(choice), *_]:
            return choice
    return {}


class ChatJoiner(RoundJoiner):
    """Joins a chat upstream's chunks or completions. They pass through unchanged until a recall call."""

    def __init__(self) -> None:
        super().__init__()
        self._accumulator = CallAccumulator()
        self._buffered_frames: list[tuple[bytes, Json, list[PartialCall]]] = []
        self._is_ending = False
        self._needs_chunk_separator = False
        self._has_raw_recall_call = False
        self._completion_fields: Json = {}

    @property
    def has_searched(self) -> bool:
        """Whether the model has called the recall tool in this turn, even with invalid arguments."""
        return super().has_searched or self._has_raw_recall_call

    def add_reply(self, reply: Json) -> None:
        """Append the non-streaming assistant message `reply` as a round."""
        super().add_reply(reply)
        message = _get_first_choice(reply[PASSTHROUGH_KEY]).get("message") or {}
        for call in filter(_is_recall_function_call, message.get("tool_calls") or ()):
            self._accumulate_call(call, is_complete=True)

    def build_round(self) -> Round:
        """Build the latest `Round`. Raise `UpstreamError` if its recall arguments are invalid JSON."""
        ended_round = super().build_round()
        is_call_dropped = (
            any(call.name == RECALL_TOOL_NAME for call in self._accumulator.calls) and not ended_round.calls
        )
        if is_call_dropped and self.last_message["stop_reason"] != "max_tokens":
            raise UpstreamError(
                502,
                f"The upstream returned a {RECALL_TOOL_NAME!r} tool call with invalid JSON `arguments`.",
            )
        return ended_round

    def strip_resent_content(self, ended_round: Round) -> Round:
        """Return `ended_round` for storage, with the upstream state that the client does not receive."""
        stripped_round, content = super().strip_resent_content(ended_round), []
        for block, stripped_block in zip(ended_round.content, stripped_round.content, strict=True):
            content += _strip_thinking(block) if block["type"] == "thinking" else [stripped_block]
        return replace(stripped_round, content=content)

    def _accumulate_call(self, fields: Json, *, is_complete: bool) -> PartialCall:
        call, _ = self._accumulator.add_delta(fields, is_complete)
        self._has_raw_recall_call |= call.name == RECALL_TOOL_NAME
        return call

    def _filter_frame(self, data: bytes) -> list[bytes]:
        if not (self._buffered_frames or self.has_searched or _CALL_OR_END.search(data)):
            return [data]
        chunk = parse_tool_arguments(data.decode(errors="replace"))
        choice = _get_first_choice(chunk)
        deltas = (choice.get("delta") or {}).get("tool_calls") or ()
        self._buffered_frames.append(
            (data, chunk, [self._accumulate_call(delta, is_complete=False) for delta in deltas])
        )
        self._is_ending |= bool(choice.get("finish_reason")) or data.startswith(b"[DONE]")
        # A name can span chunks, so buffer a call while its name is a prefix of the recall tool's.
        ambiguous_calls = (
            call
            for call in self._accumulator.calls
            if call.name != RECALL_TOOL_NAME and RECALL_TOOL_NAME.startswith(call.name)
        )
        if self._is_ending or any(not call.argument_chunks for call in ambiguous_calls):
            return []
        return self._drain_frames(has_next_round=False)

    def _flush_frames(self, *, has_next_round: bool) -> list[bytes]:
        frames = self._drain_frames(has_next_round=has_next_round)
        self._accumulator = CallAccumulator()
        self._is_ending = False
        self._needs_chunk_separator = self._has_text
        return frames

    def _drain_frames(self, *, has_next_round: bool) -> list[bytes]:
        buffered_frames, self._buffered_frames = self._buffered_frames, []
        if not self.has_searched:
            return [data for data, _, _ in buffered_frames]
        frames = []
        for data, chunk, calls in buffered_frames:
            if choice := _get_first_choice(chunk):
                self._completion_fields = self._completion_fields or {
                    key: chunk[key] for key in ("id", "created") if key in chunk
                }
                choice["delta"] = self._filter_delta(choice.get("delta") or {}, calls)
                choice["finish_reason"] = (
                    None if has_next_round else self._translate_finish_reason(choice.get("finish_reason"))
                )
            if has_next_round and not choice:
                continue
            chunk = {**(omit_keys(chunk, "usage") if has_next_round else chunk), **self._completion_fields}
            frames.append(data if data.startswith(b"[DONE]") else msgspec.json.encode(chunk))
        return frames

    def _filter_delta(self, delta: Json, calls: list[PartialCall]) -> Json:
        client_calls = [call for call in self._accumulator.calls if call.name != RECALL_TOOL_NAME]
        pairs = zip(delta.get("tool_calls") or (), calls, strict=True)
        client_call_deltas = [
            {**fields, "index": client_calls.index(call)} for fields, call in pairs if call in client_calls
        ]
        # The SDKs would concatenate a second `role` to the first.
        client_delta = (
            omit_keys(delta, "tool_calls", "role")
            if self._is_continuation
            else omit_keys(delta, "tool_calls")
        )
        if (
            self._needs_chunk_separator
            and client_delta.get("content")
            and isinstance(client_delta["content"], str)
        ):
            client_delta["content"] = TEXT_SEPARATOR + client_delta["content"]
            self._needs_chunk_separator = False
        return {**client_delta, "tool_calls": client_call_deltas} if client_call_deltas else client_delta

    def _translate_finish_reason(self, reason: str | None) -> str | None:
        has_client_call = any(call.name != RECALL_TOOL_NAME for call in self._accumulator.calls)
        return "stop" if reason == "tool_calls" and not has_client_call else reason

    def _join_bodies(self, bodies: list[Json]) -> Json:
        choice = _get_first_choice(bodies[-1])
        messages = [_get_first_choice(body).get("message") or {} for body in bodies]
        message = omit_keys(messages[-1], "tool_calls")
        for name in _CONCATENATED_FIELDS:
            if texts := [
                round_message[name]
                for round_message in messages
                if round_message.get(name) and isinstance(round_message[name], str)
            ]:
                message[name] = TEXT_SEPARATOR.join(texts)
        if calls := [
            call for call in messages[-1].get("tool_calls") or () if not _is_recall_function_call(call)
        ]:
            message["tool_calls"] = calls
        elif choice.get("finish_reason") == "tool_calls":
            choice = {**choice, "finish_reason": "stop"}
        return {**bodies[-1], "choices": [{**choice, "message": message}]}
