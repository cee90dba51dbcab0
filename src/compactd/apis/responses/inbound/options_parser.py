"""Validates the options of a Responses body, and translates them into the Messages view."""

from typing import Annotated, Any, Literal

import msgspec

from compactd.apis.openai_translation import DEFAULT_MAX_TOKENS, apply_chat_options
from compactd.apis.responses.inbound.request_parser import (
    MALFORMED_INPUT_ERRORS,
    ParsedItems,
    create_param_error,
)
from compactd.apis.responses.inbound.tool_translation import ToolTable
from compactd.errors import ApiError
from compactd.history.messages import Json, omit_nulls
from compactd.history.schema_validation import find_schema_mismatch

_MIN_THRESHOLD_TOKENS = 1000
_STATEFUL_FIELDS = ("conversation", "prompt", "background")
_PREVIOUS_RESPONSE_MESSAGE = (
    "this gateway stores no responses. Send the full history in `input`. In the Agents SDK, set "
    '`compaction_mode="input"` or `ModelSettings(store=False)`'
)


class _ThresholdEntry(msgspec.Struct):
    type: Literal["compaction"]
    compact_threshold: Annotated[int, msgspec.Meta(ge=_MIN_THRESHOLD_TOKENS, le=2**53)] | None = None


class _ReasoningOptions(msgspec.Struct):
    effort: str | None = None


class _ResponsesBody(msgspec.Struct):
    """The body fields that compactd parses. The others are hints, or are validated by the upstream."""

    model: Annotated[str, msgspec.Meta(min_length=1)]
    input: Annotated[str, msgspec.Meta(min_length=1)] | Annotated[list[Any], msgspec.Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**53)] | None = None
    stream: bool | None = None
    tools: list[Any] | None = None
    context_management: list[_ThresholdEntry] | None = None
    reasoning: _ReasoningOptions | None = None
    text: dict[str, Any] | None = None
    temperature: float | None = None
    top_p: float | None = None


def validate_input_items(body: Any) -> list[Any]:
    """Return the input items of `body`. Raise `ApiError` (400) for a malformed or stateful request."""
    if isinstance(body, dict):
        if body.get("previous_response_id") is not None:
            raise create_param_error(
                "previous_response_id", _PREVIOUS_RESPONSE_MESSAGE, "previous_response_not_found"
            )
        for name in filter(body.get, _STATEFUL_FIELDS):
            cause = f"this gateway is stateless. Omit `{name}` and send the full history in `input`"
            raise create_param_error(name, cause, "unsupported_parameter")
    if problem := find_schema_mismatch(body, _ResponsesBody, ""):
        raise ApiError(400, problem.to_api_error().message, details={"param": problem.path or None})
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]


def build_minimal_view(body: Json, parsed: ParsedItems) -> Json:
    """Return `body` in Messages format, with only the fields that determine its token count."""
    view = {
        "model": body.get("model"),
        "max_tokens": body.get("max_output_tokens") or DEFAULT_MAX_TOKENS,
        "stream": body.get("stream"),
        "system": parsed.build_system_prompt(body.get("instructions")) or None,
        "tools": parsed.tools.build_messages_tools() or None,
        "messages": parsed.messages,
    }
    return omit_nulls(view)


def build_translated_view(body: Json, parsed: ParsedItems) -> Json:
    """Translate all of `body` to Messages format. Raise `ApiError` (400) for Responses-only features."""
    hosted_tools = [(path, f"A tool of type `{tool['type']:.60}`") for path, tool in parsed.tools.hosted]
    logprobs_fields = [("top_logprobs", "The `top_logprobs` parameter")] if body.get("top_logprobs") else []
    for path, description in [*parsed.untranslatable, *hosted_tools, *logprobs_fields]:
        cause = f"{description} requires a Responses upstream (see --api)"
        raise create_param_error(path, cause, "unsupported_parameter")
    view = {"system": None, "tools": None, **build_minimal_view(body, parsed)}
    reasoning, text = (
        {**(body.get(name) or {}), **parsed.settings.get(name, {})} for name in ("reasoning", "text")
    )
    # Chat Completions has the same options under other names.
    options = {name: body.get(name) for name in ("temperature", "top_p", "parallel_tool_calls")}
    options["reasoning_effort"] = reasoning.get("effort")
    if isinstance(text_format := text.get("format"), dict):
        options["response_format"] = {"type": text_format.get("type"), "json_schema": text_format}
    try:
        options["tool_choice"], view["tools"] = _translate_tool_choice(
            body.get("tool_choice"), view["tools"], parsed.tools
        )
    except MALFORMED_INPUT_ERRORS:
        raise create_param_error(
            "tool_choice", "expected 'auto', 'none', 'required' or a reference to client-defined `tools`"
        ) from None
    return omit_nulls(apply_chat_options(view, {**options, "messages": []}))


def _translate_tool_choice(
    choice: Any, tools: list[Json] | None, table: ToolTable
) -> tuple[Any, list[Json] | None]:
    """Return `choice` in chat format, and the subset of `tools` that it allows."""
    if not isinstance(choice, dict):
        return choice, tools
    if choice["type"] != "allowed_tools":
        return {"function": {"name": table.get_upstream_name(choice.get("namespace"), choice["name"])}}, tools
    names = {name for reference in choice["tools"] for name in table.resolve_reference(reference)}
    return choice.get("mode"), [tool for tool in tools or () if tool["name"] in names] or None
