"""Builders for the Messages blocks that several input formats are translated into."""

import re
from collections import Counter
from typing import Any

from compactd.history.messages import Json, build_text_block

FILE_REQUEST_MAX_TOKENS = 8192
"""The `max_tokens` of a request built from a file that specifies none. The Messages API requires it."""

_DATA_URL = re.compile(r"data:([^;,]+)(?:;[^;,]+)*;base64,")
_INVALID_ID_CHAR = re.compile(r"[^a-zA-Z0-9_-]")
_SINGLE_REMINDER = re.compile(r"\s*<system-reminder>\n?(.*?)\n?</system-reminder>\s*", re.DOTALL)
_REMINDER_TAG = re.compile(r"<(?=\s*(?:/\s*)?system-reminder)", re.IGNORECASE)


def normalize_parts(content: Any) -> list[Any]:
    """Return `content` as a list of parts. It may be a list, a single part or None."""
    if content is None:
        return []
    return content if isinstance(content, list) else [content]


def build_reminder_block(text: str) -> Json:
    """Wrap `text` in a `<system-reminder>` text block, escaping any such tags within it."""
    if reminder_match := _SINGLE_REMINDER.fullmatch(text):
        text = reminder_match[1]
    return build_text_block("<system-reminder>\n" + _REMINDER_TAG.sub(r"<\\", text) + "\n</system-reminder>")


def build_media_block(block_type: str, url: str) -> Json:
    """Build an `image` or `document` block (`block_type`) for `url`, a data URL or a remote URL."""
    if prefix_match := _DATA_URL.match(url):
        return {
            "type": block_type,
            "source": {"type": "base64", "media_type": prefix_match[1], "data": url[prefix_match.end() :]},
        }
    return {"type": block_type, "source": {"type": "url", "url": url}}


def build_tool_use_block(call_id: str, name: str, arguments: Json) -> Json:
    """Build the `tool_use` block `call_id`, which calls the tool `name` with `arguments`."""
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def build_missing_tool_result(call_id: str) -> Json:
    """Build the error `tool_result` block for `call_id`, whose result was never recorded."""
    return {
        "type": "tool_result",
        "tool_use_id": call_id,
        "content": "No result was recorded.",
        "is_error": True,
    }


class CallIdAllocator:
    """Allocates valid Messages tool call IDs. Other APIs allow duplicates and arbitrary characters."""

    def __init__(self) -> None:
        self._use_counts: Counter[str] = Counter()

    def __copy__(self) -> "CallIdAllocator":
        allocator = CallIdAllocator()
        allocator._use_counts = self._use_counts.copy()
        return allocator

    def allocate_id(self, original_id: str) -> str:
        """Return a unique, valid ID derived from `original_id`."""
        base_id = candidate = _INVALID_ID_CHAR.sub("_", original_id) or "call"
        while self._use_counts[candidate]:
            self._use_counts[base_id] += 1
            candidate = f"{base_id}_{self._use_counts[base_id]}"
        self._use_counts[candidate] += 1
        return candidate
