"""Translation of LangChain messages serialized by `model_dump`, `messages_to_dict` or `dumpd`."""

from typing import Any

from compactd.apis.block_builders import build_reminder_block, normalize_parts
from compactd.formats.translation import (
    ListFormat,
    Translation,
    build_chat_tool_call,
    translate_framework_messages,
)
from compactd.formats.unknown_text import contains_text
from compactd.history.messages import Json
from compactd.history.text import extract_readable_text

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "function"}
# Tool calls are parsed from `tool_calls`, whose format is the same for every provider.
_IGNORED_BLOCK_TYPES = (
    *("tool_use", "tool_call", "tool_call_chunk", "invalid_tool_call", "function_call", "custom_tool_call"),
    *("thinking", "redacted_thinking", "reasoning", "reasoning_content"),
)


def is_langchain_message(entry: Json) -> bool:
    """Return whether `entry` is a serialized LangChain message."""
    match entry:
        case {"lc": 1, "id": [*_, str(name)], "kwargs": dict()}:
            return name.endswith(("Message", "MessageChunk"))
        case {"type": "human" | "ai"}:
            return "role" not in entry and "content" in _get_message_fields(entry)
    return False


def parse_langchain_messages(original: Json) -> tuple[Json, Translation]:
    """Translate `original` to a Messages body, and return it with the reverse mapping."""
    return translate_framework_messages(original, _LIST_FORMAT, _convert_entry_to_chat)


def _get_message_fields(entry: Json) -> Json:
    fields = entry.get("kwargs") or entry.get("data")
    return fields if isinstance(fields, dict) else entry


def _get_role(entry: Json) -> str:
    name = entry["id"][-1] if "lc" in entry else entry["type"]
    message_type = name.removesuffix("Chunk").removesuffix("Message").lower()
    if message_type == "chat":
        message_type = _get_message_fields(entry)["role"]
        return _ROLES.get(message_type) or {"assistant": "assistant", "developer": "system"}.get(
            message_type, "user"
        )
    return _ROLES[message_type]


def _convert_entry_to_chat(entry: Json) -> list[Json]:
    fields, role = _get_message_fields(entry), _get_role(entry)
    calls = [*(fields.get("tool_calls") or []), *(fields.get("invalid_tool_calls") or [])]
    message = {
        "role": role,
        "content": [
            part for block in normalize_parts(fields["content"]) if (part := _convert_block(block, role))
        ],
        "tool_calls": [build_chat_tool_call(call.get("id"), call["name"], call["args"]) for call in calls],
        "tool_call_id": fields.get("tool_call_id"),
        "name": fields.get("name"),
        "is_error": role == "tool" and fields.get("status") == "error",
    }
    return [message]


def _convert_block(block: Any, role: str) -> Any:
    """Convert `block` to a Chat Completions content part. A block of unknown type is converted to text."""
    match block:
        case {"type": block_type} if role == "assistant" and block_type in _IGNORED_BLOCK_TYPES:
            return None
        case str() | {"type": "text", "text": str()} | {"type": "image_url", "image_url": _}:
            return block
        case {"type": "image", "url": str(url)}:
            return {"image_url": url}
        case {"type": "image", "base64": str(data), "mime_type": str(media_type)}:
            return {"image_url": f"data:{media_type};base64,{data}"}
        case {"type": "image" | "audio" | "video" | "file" | "input_audio" | "media" as block_type}:
            return {"type": block_type}
        case {"type": "text-plain", "text": str(text)}:
            return build_reminder_block(text)
    return extract_readable_text(block) if contains_text(block) or role == "tool" else None


def _convert_chat_to_entry(message: Json, template: Json) -> Json:
    if message["role"] == "tool":
        message_type = "tool"
        fields = {"tool_call_id": message["tool_call_id"], "status": "error"}
    else:
        message_type = "human"
        fields = {}
    fields = {"type": message_type, "content": message["content"], **fields}
    if "lc" in template:
        return {**template, "id": [*template["id"][:-1], f"{message_type.title()}Message"], "kwargs": fields}
    return {"type": message_type, "data": fields} if "data" in template else fields


_LIST_FORMAT = ListFormat(
    _convert_chat_to_entry, get_pinned_entries=lambda entry: [entry] if _get_role(entry) == "system" else []
)
