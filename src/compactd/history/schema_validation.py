"""Validates the JSON schema of a request and formats each mismatch like the Claude API."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from msgspec import Struct

from compactd.errors import ApiError
from compactd.history.request_schema import (
    CommonMessages,
    CompactionBlock,
    Media,
    Message,
    RequestBody,
    SearchResult,
    ServerResult,
    Text,
    Thinking,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
    TypedObject,
)

_MESSAGES_PER_BATCH = 64
_MAX_FIELD_NAME_CHARS = 64
_SCHEMA_BY_BLOCK_TYPE: dict[str, type[Struct]] = {
    "text": Text,
    "image": Media,
    "document": Media,
    "search_result": SearchResult,
    "thinking": Thinking,
    "tool_use": ToolUse,
    "server_tool_use": ToolUse,
    "mcp_tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_reference": ToolReference,
    "tool_addition": ToolChange,
    "tool_removal": ToolChange,
    "compaction": CompactionBlock,
}
_ROLE_BY_BLOCK_TYPE = {
    "tool_use": "assistant",
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_result": "user",
    "tool_addition": "system",
    "tool_removal": "system",
}
_REQUIRED_FIELD_BY_TARGET_TYPE = {"tool_reference": "name", "tool_definition": "definition"}
_NESTED_ROLE = "nested"
_FIELD_ERROR = re.compile(r"Object (missing required|contains unknown) field `(.*)`", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Problem:
    """A validation error in a request."""

    rule: str
    """The violated rule, such as `shape`, `beta` or `orphan_result`, or the error code if there is one."""
    path: str
    """The dotted path in the Claude API's format, such as `messages.0.content.1`."""
    message: str
    fix: str = ""
    code: str | None = None

    def to_api_error(self) -> ApiError:
        """Return this problem as a 400 `ApiError`."""
        text = f"{self.path}: {self.message}" if self.path else self.message
        return ApiError(400, f"{text}. {self.fix}" if self.fix else text, self.code)


def build_coded_problem(code: str, path: str, message: str, fix: str) -> Problem:
    """Return a problem with the API error `code`, which is also its `rule`."""
    return Problem(code, path, message, fix, code)


def build_missing_beta_problem(path: str, name: str) -> Problem:
    """Return the problem that the field at `path` requires the beta `name`."""
    return Problem("beta", path, f"requires anthropic-beta: {name}", "Add it to the `anthropic-beta` header.")


def format_block_path(message_index: int, block_index: int) -> str:
    """Return the dotted path of a content block, in the Claude API's format."""
    return f"messages.{message_index}.content.{block_index}"


def validate_schema(
    body: Any, required_fields: tuple[str, ...] = (), validated_count: int = 0
) -> Iterator[Problem]:
    """Yield each schema mismatch in `body`, skipping the first `validated_count` messages.

    `required_fields` are top-level keys that must be non-null. Other validators require a valid schema.
    """
    if problem := find_schema_mismatch(body, RequestBody, ""):
        yield problem
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
        return
    yield from (_build_missing_field_problem(field) for field in required_fields if body.get(field) is None)
    if not problem:
        for index, tool in enumerate(body.get("tools") or ()):
            if tool.get("type") in (None, "custom") and not tool.get("name"):
                yield _build_missing_field_problem(f"tools.{index}.name")
        choice = body.get("tool_choice")
        if choice and choice["type"] == "tool" and not choice.get("name"):
            yield _build_missing_field_problem("tool_choice.name")
    for start in range(validated_count, len(body["messages"]), _MESSAGES_PER_BATCH):
        batch = body["messages"][start : start + _MESSAGES_PER_BATCH]
        if find_schema_mismatch({"messages": batch}, CommonMessages, ""):
            for index, message in enumerate(batch, start):
                yield from (
                    _prefix_path(f"messages.{index}", problem) for problem in _validate_message(message)
                )


def find_first_schema_problem(body: Any) -> Problem | None:
    """Return the first schema mismatch in `body`, ignoring unknown fields, or `None`."""
    return next((problem for problem in validate_schema(body) if problem.rule != "extra"), None)


def _validate_message(message: Any) -> list[Problem]:
    if problem := find_schema_mismatch(message, Message, ""):
        return [problem]
    if isinstance(content := message.get("content"), list):
        return _validate_content(content, message["role"])
    may_be_empty = message["role"] == "system" and message.get("output_config")
    return [_build_missing_field_problem("content")] if content is None and not may_be_empty else []


def _validate_content(content: list[Any], role: str) -> list[Problem]:
    problems = []
    for index, block in enumerate(content):
        block_type = block.get("type") if isinstance(block, dict) else None
        if not isinstance(block_type, str):
            problems.append(
                find_schema_mismatch(block, TypedObject, f"content.{index}")
                or _build_missing_field_problem(f"content.{index}.type")
            )
            continue
        schema = _SCHEMA_BY_BLOCK_TYPE.get(block_type) or (
            ServerResult if block_type.endswith("_tool_result") else TypedObject
        )
        if problem := find_schema_mismatch(block, schema, ""):
            problems.append(_prefix_path(f"content.{index}.{block_type}", problem))
        elif _ROLE_BY_BLOCK_TYPE.get(block_type, role) != role:
            rule = f"`{block_type}` blocks belong directly in {_ROLE_BY_BLOCK_TYPE[block_type]} messages"
            problems.append(Problem("shape", f"content.{index}", rule))
        elif schema is CompactionBlock and role == _NESTED_ROLE:
            rule = "a compaction block cannot be nested in another block"
            fix = "Make it the first block of the first message."
            problems.append(build_coded_problem("compaction_block_misplaced", f"content.{index}", rule, fix))
        else:
            problems += [
                _prefix_path(f"content.{index}.{block_type}", nested_problem)
                for nested_problem in _validate_nested_fields(block, schema)
            ]
    return problems


def _validate_nested_fields(block: dict[str, Any], schema: type[Struct]) -> list[Problem]:
    if schema is ToolResult and isinstance(block.get("content"), list):
        return _validate_content(block["content"], _NESTED_ROLE)
    if schema is Media and isinstance(block["source"].get("content"), list):
        return [
            _prefix_path("source", nested_problem)
            for nested_problem in _validate_content(block["source"]["content"], _NESTED_ROLE)
        ]
    if schema is ToolChange:
        field = _REQUIRED_FIELD_BY_TARGET_TYPE.get(block["tool"]["type"])
        return (
            [_build_missing_field_problem(f"tool.{field}")]
            if field and block["tool"].get(field) is None
            else []
        )
    if schema is not CompactionBlock:
        return []
    changes = enumerate(block.get("tool_changes") or ())
    return [
        _prefix_path(f"tool_changes.{index}", nested_problem)
        for index, change in changes
        for nested_problem in _validate_nested_fields(change, ToolChange)
    ]


def _prefix_path(parent: str, problem: Problem) -> Problem:
    """Return `problem` with its path nested under `parent`."""
    return replace(problem, path=f"{parent}.{problem.path}".rstrip("."))


def _build_missing_field_problem(path: str) -> Problem:
    return Problem("shape", path, "Field required")


def find_schema_mismatch(value: object, schema: type[Struct], path: str) -> Problem | None:
    """Return a problem at `path` if `value` does not match `schema`, otherwise `None`."""
    try:
        msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        return _translate_msgspec_error(str(error), path)
    return None


def _translate_msgspec_error(error_message: str, path: str) -> Problem:
    """Convert the msgspec `error_message` at `path` to a problem in the Claude API's wording."""
    if " - at `$" in error_message:
        error_message, _, location = error_message.rpartition(" - at `$")
        path += location.translate(str.maketrans("[", ".", "]`"))
    rule = "shape"
    if field := _FIELD_ERROR.fullmatch(error_message):
        path += f".{field[2][:_MAX_FIELD_NAME_CHARS]}"
        if field[1] == "missing required":
            error_message = "Field required"
        else:
            rule = "extra"
            error_message = "Extra inputs are not permitted"
    elif error_message.startswith("Invalid"):
        # msgspec quotes the value, which may contain conversation text.
        error_message = "Not one of the permitted values"
    return Problem(rule, path.lstrip("."), error_message)
