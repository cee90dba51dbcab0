"""Construction of a valid Messages request from the events that a log parser supplies."""

from dataclasses import dataclass, field
from typing import Any

from compactd.apis.block_builders import (
    FILE_REQUEST_MAX_TOKENS,
    CallIdAllocator,
    build_media_block,
    build_missing_tool_result,
    build_reminder_block,
    build_tool_use_block,
    normalize_parts,
)
from compactd.apis.responses.content_parts import parse_content_parts
from compactd.formats.unknown_text import build_unknown_text_error, contains_text, quote_name
from compactd.history.decoding import parse_tool_arguments
from compactd.history.framing import find_summary_frame, frame_summary
from compactd.history.messages import (
    SERVER_CALL_TYPES,
    THINKING_TYPES,
    Json,
    build_text_block,
    is_server_result,
    normalize_content,
    omit_keys,
    omit_nulls,
)
from compactd.history.text import extract_readable_text

_MAX_LISTED_TYPES = 20


@dataclass(slots=True)
class _LoggedMessage:
    role: str
    blocks: list[Json]
    reply_id: object = None
    results: list[Json] = field(default_factory=list)


class LogBuilder:
    """An accumulator of log messages. Content is a string, or blocks in Messages, Responses or pi format."""

    def __init__(self, whole_log: bool = False) -> None:
        self._whole_log = whole_log
        self.model: object = None
        self.system: object = None
        self.tools: list[Json] = []
        self.notes: list[str] = []
        self._messages: list[_LoggedMessage] = []
        self._open_reply: _LoggedMessage | None = None
        self._last_reply: _LoggedMessage | None = None
        self._call_ids = CallIdAllocator()
        self._pending_results: dict[str, Json] = {}
        self._completed_results: dict[str, Json] = {}
        self._omitted_types: set[str] = set()

    def handle_unknown_type(self, value: Any, category: str, name: object) -> None:
        """Raise `UnreadableFile` if `value` contains text. Otherwise record its type `name` as omitted.

        `category` labels `value` in the error message, for example "block", "role" or "item".
        """
        if contains_text(value):
            raise build_unknown_text_error(f"the {category} {quote_name(name)} of this log")
        self._omitted_types.add(quote_name(name))

    def check_entries(self, records: list[Json], known_types: tuple[str, ...]) -> None:
        """Raise `UnreadableFile` for any of `records` that has a text field and a type not in `known_types`.

        Agents often add metadata entry types, such as titles, so natural language in other fields
        only produces a warning.
        """
        for record in records:
            if (entry_type := record.get("type")) not in known_types:
                if contains_text(record, by_field_name_only=True):
                    raise build_unknown_text_error(f"the entry {quote_name(entry_type)} of this log")
                if contains_text(omit_keys(record, "cwd")):
                    self._omitted_types.add(quote_name(entry_type))

    def add_summary(self, text: str) -> None:
        """Add the compaction summary `text`, unless the summarized messages were already added."""
        if text.strip() and not (self._whole_log and self._messages):
            self.add_user_message(text if find_summary_frame(text) else frame_summary(text.strip()))

    def add_user_message(self, content: Any, *, injected: bool = False) -> None:
        """Add a user message. Set `injected` if the agent CLI, not the user, generated `content`."""
        blocks = self._convert_content(content)
        if injected:
            blocks = [
                build_reminder_block(block["text"]) if block["type"] == "text" else block for block in blocks
            ]
        if blocks:
            self._messages.append(_LoggedMessage("user", blocks))
            self._open_reply = None

    def add_assistant_content(self, content: Any, reply_id: object = None) -> None:
        """Add assistant `content`. Parts with the same `reply_id` are merged, even across tool results."""
        message = self._open_reply
        if message and message.results and reply_id != message.reply_id:
            message = None  # The results between two replies are missing, e.g. on a truncated line.
        if reply_id and self._last_reply and self._last_reply.reply_id == reply_id:
            last_message = self._messages[-1]
            if last_message is self._last_reply or all(
                _is_reminder_block(block) for block in last_message.blocks
            ):
                message = self._last_reply
        if message is None:
            self._messages.append(message := _LoggedMessage("assistant", []))
        message.reply_id = reply_id
        self._open_reply = self._last_reply = message
        for part in normalize_parts(content):
            message.blocks += self._convert_assistant_part(part, message)

    def add_tool_result(self, call_id: str, content: Any, *, is_error: bool = False) -> None:
        """Add the result of `call_id` directly after the assistant message that contains the call."""
        self._open_reply = None
        blocks = self._convert_content(content, is_output=True)
        if result_block := self._pending_results.pop(call_id, None):
            result_block["content"] = content if isinstance(content, str) else blocks or ""
            if not is_error:
                del result_block["is_error"]
            self._completed_results[call_id] = result_block
        elif result_block := self._completed_results.get(call_id):
            # Some tools return several results per call, and some logs contain duplicate results.
            result_block["content"] = (
                normalize_content(result_block["content"]) if blocks else result_block["content"]
            )
            if blocks and result_block["content"][-len(blocks) :] != blocks:
                result_block["content"] += blocks
        else:
            self.add_user_message(
                ["A tool's result, whose call is no longer in the log:", *blocks], injected=True
            )

    def build_body(self) -> Json:
        """Return the request body, and append warnings about repaired or omitted content to `notes`."""
        messages = []
        for message in self._messages:
            blocks = (
                _strip_incomplete_blocks(message.blocks) if message.role == "assistant" else message.blocks
            )
            if blocks:
                messages.append({"role": message.role, "content": blocks})
            if message.results:
                messages.append({"role": "user", "content": message.results})
        if messages and messages[0]["role"] == "assistant":
            messages.insert(0, {"role": "user", "content": [build_reminder_block("The log starts here.")]})
        if self._pending_results:
            self.notes.append(
                f"Tool calls without a result, now marked as failed: {len(self._pending_results)}."
            )
        if self._omitted_types:
            type_names = ", ".join(sorted(self._omitted_types)[:_MAX_LISTED_TYPES])
            self.notes.append(f"Unknown types were skipped: {type_names}.")
        fields = {"model": self.model, "system": self.system}
        request_fields: Json = {
            key: value for key, value in fields.items() if isinstance(value, str) and value.strip()
        }
        if self.tools:
            request_fields["tools"] = self.tools
        return {**request_fields, "max_tokens": FILE_REQUEST_MAX_TOKENS, "messages": messages}

    def _convert_assistant_part(self, part: Any, message: _LoggedMessage) -> list[Json]:
        match part:
            case {"type": "tool_use", "id": str(original_id), "name": str(name)}:
                call_id = self._call_ids.allocate_id(original_id)
                self._pending_results[original_id] = build_missing_tool_result(call_id)
                message.results.append(self._pending_results[original_id])
                return [
                    build_tool_use_block(call_id, name or "unnamed", parse_tool_arguments(part.get("input")))
                ]
            case {"type": "thinking", "thinking": str(thinking), "signature": str(signature)} if signature:
                return [{"type": "thinking", "thinking": thinking, "signature": signature}]
            case {"type": "redacted_thinking", "data": str(data)} if data:
                return [{"type": "redacted_thinking", "data": data}]
            case {"type": "thinking" | "redacted_thinking"}:
                return []
            case {"type": str(block_type), "id": str(), "name": str(), "input": dict()} if (
                block_type in SERVER_CALL_TYPES
            ):
                return [omit_nulls(part)]
            case {"type": str(), "tool_use_id": str()} if is_server_result(part):
                return [omit_nulls(part)]
            case {"type": "document"}:
                self.handle_unknown_type(part, "assistant block", "document")
        return [block for block in self._convert_content([part]) if block["type"] == "text"]

    def _convert_content(self, content: Any, *, is_output: bool = False) -> list[Json]:
        blocks = []
        for part in normalize_parts(content):
            match part:
                case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                    if text.strip():
                        blocks.append(build_text_block(text))
                case {"type": "refusal", "refusal": str(text)}:
                    blocks += self._convert_content(text)
                case {"type": "image" | "document" as block_type, "source": {"type": str()} as source}:
                    blocks.append({"type": block_type, "source": source})
                case {"type": "image", "data": str(data), "mimeType": str(media_type)}:
                    blocks.append(build_media_block("image", f"data:{media_type};base64,{data}"))
                case {"type": "input_image" | "input_file"}:
                    blocks += parse_content_parts([part], [])
                case {"type": "tool_reference", "tool_name": str(name)}:
                    # A `tool_reference` requires the tool's definition, which logs do not contain.
                    blocks.append(build_text_block(f"Loaded the tool {name}."))
                case _ if is_output and contains_text(part):
                    blocks += self._convert_content(extract_readable_text(part))
                case _:
                    self.handle_unknown_type(
                        part, "block", part.get("type") if isinstance(part, dict) else None
                    )
        return blocks


def _is_reminder_block(block: Json) -> bool:
    return bool(block.get("text", "").startswith("<system-reminder>"))


def _strip_incomplete_blocks(blocks: list[Json]) -> list[Json]:
    """Remove unpaired server tool blocks and trailing thinking from an interrupted message's `blocks`."""
    call_ids = {block["id"] for block in blocks if block["type"] in SERVER_CALL_TYPES}
    result_ids = {block["tool_use_id"] for block in blocks if is_server_result(block)}
    unpaired_ids = call_ids ^ result_ids
    retained_blocks = [
        block
        for block in blocks
        if block["type"] == "tool_use" or block.get("tool_use_id", block.get("id")) not in unpaired_ids
    ]
    while retained_blocks and retained_blocks[-1]["type"] in THINKING_TYPES:
        retained_blocks.pop()
    return retained_blocks


def get_branch_ids(leaf: str | None, parents: dict[str, str | None]) -> list[str]:
    """Return the IDs from the root to `leaf`. A cycle in `parents` is traversed only once."""
    path: dict[str, None] = {}
    while leaf is not None and leaf in parents and leaf not in path:
        path[leaf] = None
        leaf = parents[leaf]
    return list(reversed(path))
