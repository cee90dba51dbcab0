"""Rejection of text in unrecognized fields and blocks, which a summary would otherwise omit silently."""

import re
from typing import Any

from compactd.apis.block_builders import normalize_parts
from compactd.formats.conversation import build_unknown_format_error
from compactd.formats.openai_chat import CHAT_PART_TYPES
from compactd.history.decoding import UnreadableFile
from compactd.history.messages import Json, omit_keys

# The field names that other formats use for message text, tool calls and tool results.
_TEXT_FIELD_NAME = re.compile(
    r"text|content|messages?|parts|prompt|summary|body|value|input|arguments|args|output|result"
    r"|tool_?(?:calls|invocations|plan|results)|function_?call",
    re.IGNORECASE,
)
_MESSAGES_BLOCK_TYPE = re.compile(
    r"text|image|document|search_result|container_upload|(?:redacted_)?thinking|compaction|fallback"
    r"|(?:\w+_)?tool_(?:use|result)|tool_(?:addition|removal|reference)|mcp_tool_listing"
)
_CHAT_FIELDS = ("tool_calls", "function_call", "refusal")
_EXEMPT_FIELDS = ("role", "content", "output_config", "reasoning", "reasoning_content", "thinking")
_MAX_NAME_CHARS = 60


def contains_text(value: Any, *, by_field_name_only: bool = False) -> bool:
    """Return whether `value` has a non-empty text field or, unless `by_field_name_only`, natural language."""
    if isinstance(value, str):
        return not by_field_name_only and (len(value.split(maxsplit=1)) > 1 or not value.isascii())
    if isinstance(value, dict):
        if any(item and _TEXT_FIELD_NAME.fullmatch(key) for key, item in value.items()):
            return True
        value = list(value.values())
    return isinstance(value, list) and any(
        contains_text(item, by_field_name_only=by_field_name_only) for item in value
    )


def quote_name(name: object) -> str:
    """Sanitize, truncate and quote an untrusted type, role or field `name` for display."""
    return "`" + re.sub(r"[^\w.:/-]", "?", str(name)[:_MAX_NAME_CHARS]) + "`"


def build_unknown_text_error(location: str) -> UnreadableFile:
    """Build the error for unparsable text at `location`."""
    return build_unknown_format_error(
        f"Cannot parse the text in {location}, and skipping it would lose data."
    )


def reject_unknown_text_fields(message: Json, location: str, known_fields: tuple[str, ...] = ()) -> None:
    """Raise `UnreadableFile` if `message` has text outside `content` and `known_fields`."""
    if len(message) == 2 and "role" in message and "content" in message:
        return
    # If the message has content, prose in other fields is treated as client metadata.
    is_empty = message.get("content") is None and not any(map(message.get, known_fields))
    for key, item in omit_keys(message, *_EXEMPT_FIELDS, *known_fields).items():
        if (item and _TEXT_FIELD_NAME.fullmatch(key)) or (is_empty and contains_text(item)):
            raise build_unknown_text_error(f"the field {quote_name(key)} of {location}")


def reject_unknown_message_text(messages: list[Any], path: str, *, is_chat: bool = False) -> None:
    """Raise `UnreadableFile` if `messages` have text in unknown fields or blocks. Ignore other errors."""
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            continue
        reject_unknown_text_fields(message, f"{path}.{index}", _CHAT_FIELDS if is_chat else ())
        for part in normalize_parts(message.get("content")):
            if isinstance(part, dict) and isinstance(block_type := part.get("type"), str):
                if is_chat:
                    is_known = block_type in CHAT_PART_TYPES or isinstance(part.get("text"), str)
                else:
                    is_known = bool(_MESSAGES_BLOCK_TYPE.fullmatch(block_type))
                if not is_known and contains_text(part):
                    raise build_unknown_text_error(f"the {quote_name(block_type)} block of {path}.{index}")
