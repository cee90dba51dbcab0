"""Parses a client's chat messages into Messages format, with a mapping back to the originals."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

from compactd.apis.block_builders import (
    CallIdAllocator,
    build_media_block,
    build_reminder_block,
    build_tool_use_block,
)
from compactd.history.decoding import parse_tool_arguments
from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    build_text_block,
    count_identical_prefix,
    extract_text,
    omit_nulls,
)

SYSTEM_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function")
THINKING_FORMAT = "compactd"
"""The `format` of the `reasoning_details` entries in which compactd encodes thinking blocks."""


class InvalidChatMessageError(ValueError):
    """The element of `messages` at `index` is not a valid chat message."""

    def __init__(self, index: int) -> None:
        super().__init__(
            f"messages.{index} is not an OpenAI chat message. Its `role` must be system, developer, user, "
            "assistant, tool or function; calls require `function.name` and results `tool_call_id`."
        )
        self.index = index


@dataclass(slots=True)
class ParsedChat:
    """Chat messages in Messages format. Unpaired tool calls and results are not repaired.

    System messages are appended to `system`, except mid-conversation ones if `system_in_place` is set.
    """

    system_in_place: bool = False
    originals: list[Any] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    messages: list[Json] = field(default_factory=list)
    origins: list[list[int]] = field(default_factory=list)
    """For each block of each message, the index of the chat message that it came from."""
    call_ids: dict[str, str] = field(default_factory=dict)
    """Each call's original ID, by its allocated ID. Chat allows duplicate and missing IDs."""
    _id_allocator: CallIdAllocator = field(default_factory=CallIdAllocator)
    _pending_call_ids: dict[str, list[str]] = field(default_factory=dict)

    def parse_messages(self, originals: list[Any]) -> "ParsedChat":
        """Parse `originals` into a new instance, incrementally if `self.originals` is a prefix of them."""
        start = len(self.originals)
        if count_identical_prefix(originals, self.originals) < start:
            return ParsedChat(self.system_in_place).parse_messages(originals)
        copies = map(
            copy,
            (
                self.system,
                self.messages,
                self.origins,
                self.call_ids,
                self._id_allocator,
                self._pending_call_ids,
            ),
        )
        parsed = ParsedChat(self.system_in_place, originals, *copies)  # type: ignore[arg-type]
        for index in range(start, len(originals)):
            try:
                parsed._add_message(index, originals[index]["role"], parsed._parse_message(originals[index]))
            except (TypeError, KeyError, AttributeError):
                raise InvalidChatMessageError(index) from None
        return parsed

    def _add_message(self, index: int, role: str, blocks: list[Json]) -> None:
        messages = self.messages
        if role in SYSTEM_ROLES and not (self.system_in_place and messages):
            self.system.append(extract_text(blocks))
        elif role in RESULT_ROLES and messages and messages[-1]["content"][0]["type"] == "tool_result":
            messages[-1] = {"role": "user", "content": messages[-1]["content"] + blocks}
            self.origins[-1] = [*self.origins[-1], index]
        elif blocks:
            if role in SYSTEM_ROLES:
                role = "system"
            elif role in RESULT_ROLES:
                role = "user"
            messages.append({"role": role, "content": blocks})
            self.origins.append([index] * len(blocks))

    def _allocate_call_id(self, original_id: str) -> str:
        call_id = self._id_allocator.allocate_id(original_id)
        self.call_ids[call_id] = original_id
        return call_id

    def _parse_message(self, message: Any) -> list[Json]:
        role, content = message["role"], _parse_content(message.get("content"))
        if role in RESULT_ROLES:
            key = message.get("tool_call_id") or message["name"]
            call_id, *self._pending_call_ids[key] = self._pending_call_ids.get(key) or [
                self._allocate_call_id(key)
            ]
            return [{"type": "tool_result", "tool_use_id": call_id, "content": content or ""}]
        if role == "assistant":
            self._pending_call_ids.clear()
            calls = message.get("tool_calls") or []
            if legacy_call := message.get("function_call"):
                calls = [*calls, {"function": legacy_call}]
            blocks = [*content, *_parse_content(message.get("refusal")), *map(self._parse_call, calls)]
            return [*_parse_thinking(message), *blocks] if blocks else []
        if role != "user" and role not in SYSTEM_ROLES:
            raise KeyError(role)
        return content

    def _parse_call(self, call: Json) -> Json:
        spec = call.get("function") or call["custom"]
        key, name = call.get("id") or spec["name"], spec["name"]
        if not isinstance(name, str):
            raise TypeError
        self._pending_call_ids.setdefault(key, []).append(call_id := self._allocate_call_id(key))
        return build_tool_use_block(
            call_id, name, parse_tool_arguments(spec.get("arguments", spec.get("input")))
        )


def _parse_thinking(message: Json) -> list[Json]:
    if not isinstance(details := message.get("reasoning_details"), list):
        return []
    blocks = (
        parse_tool_arguments(detail.get("data"))
        for detail in details
        if detail.get("format") == THINKING_FORMAT
    )
    return [
        block
        for block in blocks
        if block.get("type") in THINKING_TYPES and isinstance(block.get("thinking", block.get("data")), str)
    ]


def _parse_content(content: Any) -> list[Json]:
    if not content:
        return []
    if isinstance(content, str):
        return [] if content.isspace() else [build_text_block(content)]
    blocks = [_parse_content_part(part) for part in (content if isinstance(content, list) else [content])]
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def _parse_content_part(part: Any) -> Json:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return build_text_block(text)
        case {"image_url": str(url) | {"url": str(url)}}:
            return build_media_block("image", url)
        case {"file": {"file_data": str(url)}} if url.startswith("data:"):
            return build_media_block("document", url)
        case {"type": str(part_type)}:
            return build_reminder_block(f"An attachment stood here ({part_type}).")
    raise TypeError


def build_chat_part(block: Json) -> Json:
    """Convert an image or document `block` that was parsed from chat back to a chat content part."""
    source = block["source"]
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data', '')}"
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}


def parse_tools(body: Json) -> list[Json]:
    """Return the functions of the chat `body` as Messages tools."""
    tools = []
    entries = body.get("tools") or body.get("functions")
    for entry in entries if isinstance(entries, list) else []:
        match entry:
            case {"function": dict(spec)} | {"custom": dict(spec)} | ({"name": _} as spec):
                schema = spec.get("parameters") or spec.get("input_schema") or {"type": "object"}
                name = spec["name"] if isinstance(spec.get("name"), str) else None
                tool = {"name": name, "description": spec.get("description")}
                tools.append(
                    omit_nulls({**tool, "input_schema": schema, "strict": spec.get("strict") or None})
                )
    return tools
