"""Provides helpers for messages, which are plain JSON values so that unknown fields are preserved.

compactd never mutates a message: every change produces a copy.
"""

import secrets
from collections.abc import Iterable, Iterator
from itertools import compress, count
from operator import is_not
from typing import Any

import msgspec

Json = dict[str, Any]

THINKING_TYPES = frozenset({"thinking", "redacted_thinking"})
SERVER_CALL_TYPES = frozenset({"server_tool_use", "mcp_tool_use"})
TOOL_CHANGE_TYPES = frozenset({"tool_addition", "tool_removal"})


def build_text_block(text: str) -> Json:
    """Return a text block that contains `text`."""
    return {"type": "text", "text": text}


def normalize_content(content: str | list[Json] | None) -> list[Json]:
    """Return `content` as a list of blocks. Messages, `system` and tool results may use a string instead."""
    if isinstance(content, str):
        return [build_text_block(content)] if content else []
    return content or []


def get_blocks(message: Json) -> list[Json]:
    """Return the content of `message` as a list of blocks."""
    return normalize_content(message.get("content"))


def iter_blocks(messages: Iterable[Json]) -> Iterator[Json]:
    """Yield the content blocks of all `messages`, in order."""
    for message in messages:
        yield from get_blocks(message)


def count_identical_prefix(items: list[Any], previous_items: list[Any]) -> int:
    """Return the length of the common prefix of `items` and `previous_items`, compared by identity."""
    return next(compress(count(), map(is_not, items, previous_items)), min(len(items), len(previous_items)))


def count_assistant_messages(messages: Iterable[Json]) -> int:
    """Return the number of assistant messages in `messages`, which is the turn count."""
    return sum(message["role"] == "assistant" for message in messages)


def extract_text(content: str | list[Json] | None) -> str:
    """Return the text blocks of `content` joined by newlines, ignoring other blocks."""
    return "\n".join(block["text"] for block in normalize_content(content) if block["type"] == "text")


def is_server_result(block: Json) -> bool:
    """Return whether `block` is the result of a server tool, which the upstream executes."""
    block_type: str = block["type"]
    return block_type.endswith("_tool_result")


def is_tool_call(block: Json) -> bool:
    """Return whether `block` is a client or server tool call."""
    return block["type"] == "tool_use" or block["type"] in SERVER_CALL_TYPES


def is_tool_result(block: Json) -> bool:
    """Return whether `block` is a client or server tool result."""
    return block["type"] == "tool_result" or is_server_result(block)


def is_blank_text(block: Json) -> bool:
    """Return whether `block` is a text block that contains only whitespace."""
    return block["type"] == "text" and not block["text"].strip()


def is_media_block(block: Json) -> bool:
    """Return whether `block` is an image or a document with a non-text source."""
    return block["type"] in ("image", "document") and block["source"]["type"] not in ("text", "content")


def find_attachments(messages: list[Json]) -> list[Json]:
    """Return the image and file blocks in the user messages of `messages`, including in tool results."""
    blocks = iter_blocks(message for message in messages if message["role"] == "user")
    parts = (
        part
        for block in blocks
        for part in (normalize_content(block.get("content")) if block["type"] == "tool_result" else [block])
    )
    return [part for part in parts if is_media_block(part) or part["type"] == "container_upload"]


def omit_keys(value: Json, *keys: str) -> Json:
    """Return a shallow copy of `value` without `keys`."""
    return {key: item for key, item in value.items() if key not in keys}


def omit_nulls(value: Json) -> Json:
    """Return a shallow copy of `value` without its `None` entries."""
    return {key: item for key, item in value.items() if item is not None}


def encode_json(value: object) -> str:
    """Encode `value` as compact JSON."""
    return msgspec.json.encode(value).decode()


def format_json(value: object) -> str:
    """Encode `value` as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2).decode()


def generate_id(prefix: str) -> str:
    """Return a random ID that starts with `prefix` and an underscore."""
    return f"{prefix}_{secrets.token_hex(12)}"


def build_assistant_message(model: str, content: list[Json], stop_reason: str | None, usage: Json) -> Json:
    """Return a Messages API response body with a new ID."""
    return {
        "id": generate_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "stop_details": None,
        "usage": usage,
    }
