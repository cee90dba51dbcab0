"""Converts parsed data and SDK objects to plain JSON values, and defines the errors for unreadable input."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from compactd.errors import CompactdError
from compactd.history.request_limits import MAX_DEPTH

MAX_FILE_BYTES = 256 * 1024 * 1024

MAX_DEPTH_MESSAGE = f"The JSON is nested more than {MAX_DEPTH} levels deep, which is the limit."
# The nesting level of a tool input in a request: body, `messages`, message, `content`, block, `input`.
_TOOL_INPUT_DEPTH = 6
_SURROGATE = re.compile("[\ud800-\udfff]")


class UnreadableFile(CompactdError, ValueError):
    """Raised if the input is not a conversation in a supported format."""


class JsonSyntaxError(UnreadableFile):
    """Raised for a JSON syntax error at `line` and `column`, both 1-based."""

    def __init__(self, cause: str, line: int, column: int) -> None:
        super().__init__(cause, line, column)
        self.line, self.column = line, column

    def __str__(self) -> str:
        return f"Invalid JSON at line {self.line}, column {self.column}: {self.args[0]}."


def build_multiple_conversations_error(count: int, plural_noun: str) -> UnreadableFile:
    """Return the error for a file that contains `count` conversations, described by `plural_noun`."""
    return UnreadableFile(
        f"The file contains {count} {plural_noun}; expected 1. Save each to a separate file."
    )


def convert_to_json_value(value: object, depth: int = 1) -> Any:
    """Return a JSON-serializable copy of `value`, which is at nesting level `depth`.

    SDK objects become dicts, and lone surrogates become U+FFFD.

    Raises:
        UnreadableFile: `value` exceeds `MAX_DEPTH`, or contains a non-finite float or an unsupported type.
    """
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise UnreadableFile(
                f"The input contains the float {value}; JSON does not allow NaN or Infinity."
            )
        return value
    if depth > MAX_DEPTH:
        raise UnreadableFile(MAX_DEPTH_MESSAGE)
    if isinstance(value, (list, tuple)):
        return [convert_to_json_value(item, depth + 1) for item in value]
    if isinstance(value, (dict, Mapping)):
        # This runs on the full history before each model call, so ASCII keys skip the recursive call.
        return {
            key
            if type(key) is str and key.isascii()
            else convert_to_json_value(str(key)): convert_to_json_value(item, depth + 1)
            for key, item in value.items()
        }
    return convert_to_json_value(_serialize_sdk_object(value), depth)


def _serialize_sdk_object(sdk_object: Any) -> object:
    """Serialize `sdk_object` as its SDK does in a request. A response is reduced to its role and content."""
    if isinstance(sdk_object, type) or not hasattr(sdk_object, "model_dump"):
        raise UnreadableFile(f"Expected a JSON value or an SDK object, not {type(sdk_object).__name__}.")
    if getattr(sdk_object, "type", None) == "message" and hasattr(sdk_object, "usage"):
        return {"role": sdk_object.role, "content": sdk_object.content}
    excluded_fields = getattr(sdk_object, "__api_exclude__", None)
    return sdk_object.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=excluded_fields)


def parse_tool_arguments(arguments: object) -> dict[str, Any]:
    """Parse the `arguments` of a tool call. Wrap a value that is not a JSON object as `{"input": value}`."""
    if isinstance(arguments, dict):
        return arguments
    if isinstance(arguments, str) and arguments.strip():
        try:
            parsed = convert_to_json_value(json.loads(arguments), depth=_TOOL_INPUT_DEPTH)
        except (ValueError, RecursionError, UnreadableFile):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"input": arguments}
    return {"input": arguments} if arguments else {}
