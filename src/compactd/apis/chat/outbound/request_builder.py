"""Translates a Messages request to Chat Completions. Only listed hint fields are silently ignored."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TypeVar

from compactd.apis.chat.outbound.dialect import Dialect
from compactd.apis.chat.outbound.message_builder import ChatMessageBuilder, shorten_tool_name
from compactd.errors import ApiError
from compactd.history.messages import Json, encode_json, omit_nulls

FieldType = TypeVar("FieldType")

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
_HINT_FIELDS = ("metadata", "cache_control", "service_tier", "speed", "diagnostics")
_SUPPORTED_FIELDS = frozenset(
    {
        *("model", "max_tokens", "stream", "system", "messages", "tools", "tool_choice", "stop_sequences"),
        *("thinking", "output_config", "output_format", *_SAMPLING_FIELDS, *_HINT_FIELDS),
    }
)
_TOOL_HINT_FIELDS = ("cache_control", "eager_input_streaming", "defer_loading", "allowed_callers")
_TOOL_FIELDS = frozenset(
    {"type", "name", "description", "input_schema", "input_examples", "strict", *_TOOL_HINT_FIELDS}
)
_MAX_STOP_SEQUENCES = 256
_MAX_STOP_SEQUENCE_CHARS = 256
_EFFORT_BELOW_BUDGET = ((4096, "low"), (16384, "medium"))


@dataclass(slots=True)
class ChatRequest:
    """A chat request body, and the context that is needed to translate its response."""

    body: Json
    model: str
    max_tokens: int
    used_call_ids: set[str]
    stop_sequences: list[str]
    """The stop sequences, which compactd detects in the reply unless `body` has a `stop` field."""
    prefill: str = ""
    one_call_only: bool = False
    suppresses_thinking_text: bool = False
    omits_thinking: bool = False
    """Whether the client expects thinking blocks without text."""
    tool_names_by_alias: dict[str, str] = field(default_factory=dict)
    """The original tool names, by the aliases that are sent upstream."""

    @property
    def emulates_stop_sequences(self) -> bool:
        """Whether compactd, rather than the upstream, truncates the output at `stop_sequences`."""
        return bool(self.stop_sequences) and "stop" not in self.body


def build_chat_request(body: Json, dialect: Dialect) -> ChatRequest:
    """Translate the Messages `body` to `dialect`. Raise `ApiError` (400) for an unsupported field."""
    _reject_unknown_fields(body, _SUPPORTED_FIELDS, "", dialect)
    if body["max_tokens"] < 1:
        raise dialect.create_unsupported_error(
            "max_tokens", f"The value {body['max_tokens']!s:.20} (minimum 1)"
        )
    history = ChatMessageBuilder(body, dialect)
    chat_body: Json = {"model": body["model"], "messages": history.messages}
    stop_sequences = _parse_stop_sequences(body)
    request = ChatRequest(chat_body, body["model"], body["max_tokens"], history.call_ids, stop_sequences)
    _add_tools(request, body, dialect)
    _add_thinking(request, body, dialect)
    _add_output_format(chat_body, body, dialect)
    _add_prefill(request, body, dialect)
    chat_body[dialect.max_tokens_field] = body["max_tokens"]
    if "top_k" in body and not dialect.supports_top_k:
        raise dialect.create_unsupported_error("top_k", "The `top_k` parameter")
    chat_body.update({name: body[name] for name in _SAMPLING_FIELDS if name in body})
    if stop_sequences and dialect.reports_stop_sequence:
        chat_body["stop"] = stop_sequences
    return request


def _get_typed_field(parent: Json, path: str, field_type: type[FieldType]) -> FieldType:
    value = parent.get(path.rpartition(".")[2])
    if value is None:
        return field_type()
    if not isinstance(value, field_type):
        raise ApiError(
            400, f"{path}: Input should be a valid {field_type.__name__}, not {type(value).__name__}"
        )
    return value


def _reject_unknown_fields(
    value: Json, supported_fields: Collection[str], prefix: str, dialect: Dialect
) -> None:
    for key, item in value.items():
        if key not in supported_fields and item not in (None, [], {}):
            raise dialect.create_unsupported_error(f"{prefix}{key:.60}", f"The field {key!r:.60}")


def _parse_stop_sequences(body: Json) -> list[str]:
    stop_sequences = _get_typed_field(body, "stop_sequences", list)
    if len(stop_sequences) > _MAX_STOP_SEQUENCES or not all(
        isinstance(stop, str) and len(stop) <= _MAX_STOP_SEQUENCE_CHARS for stop in stop_sequences
    ):
        limits = f"at most {_MAX_STOP_SEQUENCES} strings of at most {_MAX_STOP_SEQUENCE_CHARS} characters"
        raise ApiError(400, f"stop_sequences: Input should be {limits}")
    return [stop for stop in stop_sequences if stop]


def _translate_tool(tool: object, path: str, dialect: Dialect) -> Json:
    if not isinstance(tool, dict):
        raise ApiError(400, f"{path}: Input should be a valid dict, not {type(tool).__name__}")
    if tool.get("type") not in (None, "custom"):
        raise dialect.create_unsupported_error(f"{path}.type", f"The built-in tool `{tool['type']!s:.60}`")
    _reject_unknown_fields(tool, _TOOL_FIELDS, f"{path}.", dialect)
    if "direct" not in (_get_typed_field(tool, f"{path}.allowed_callers", list) or ["direct"]):
        raise dialect.create_unsupported_error(
            f"{path}.allowed_callers", "A tool whose `allowed_callers` omits 'direct'"
        )
    description = _get_typed_field(tool, f"{path}.description", str)
    if examples := tool.get("input_examples"):
        description += f"\n\nExample inputs: {encode_json(examples)}"
    # The SDK's `model_dump()` emits `required: null`, which is invalid JSON Schema.
    schema = omit_nulls(_get_typed_field(tool, f"{path}.input_schema", dict))
    function: Json = {
        "name": shorten_tool_name(_get_typed_field(tool, f"{path}.name", str)),
        "description": description,
        "parameters": {"type": "object", "properties": {}, **schema},
    }
    if tool.get("strict"):
        function["strict"] = True
    return {"type": "function", "function": function}


def _add_tools(request: ChatRequest, body: Json, dialect: Dialect) -> None:
    tools = [
        _translate_tool(tool, f"tools.{index}", dialect)
        for index, tool in enumerate(_get_typed_field(body, "tools", list))
    ]
    choice = _get_typed_field(body, "tool_choice", dict)
    mode = choice.get("type", "auto")
    if mode not in ("auto", "none", "any", "tool"):
        raise dialect.create_unsupported_error("tool_choice.type", f"The tool choice type {mode!r:.60}")
    matching_tools = [
        tool for tool in tools if tool["function"]["name"] == shorten_tool_name(str(choice.get("name")))
    ]
    if mode == "any" and not tools:
        raise ApiError(400, "tool_choice: Type 'any' requires at least one entry in `tools`.")
    if mode == "tool" and not matching_tools:
        raise ApiError(400, f"tool_choice: Tool {choice.get('name')!r:.80} is not defined in `tools`.")
    if not tools or (mode == "none" and not (dialect.supports_tools and dialect.forced_tools)):
        return
    if not dialect.supports_tools:
        raise ApiError(
            400, f"tools: Tools cannot be sent to {dialect.name}: its chat template lacks tool support."
        )
    if mode != "auto" and not dialect.forced_tools:
        raise dialect.create_unsupported_error("tool_choice", f"The tool choice type {mode!r}")
    chat_body = request.body
    chat_body["tools"] = tools
    names = (tool.get("name") or "" for tool in body["tools"])
    request.tool_names_by_alias = {
        alias: name for name in names if (alias := shorten_tool_name(name)) != name
    }
    if mode == "tool" and dialect.forced_tools == "by_name":
        chat_body["tool_choice"] = {
            "type": "function",
            "function": {"name": shorten_tool_name(choice["name"])},
        }
    elif mode == "tool":
        chat_body.update(tools=matching_tools, tool_choice="required")
    elif mode != "auto":
        chat_body["tool_choice"] = "required" if mode == "any" else "none"
    request.one_call_only = bool(choice.get("disable_parallel_tool_use"))
    if request.one_call_only or dialect.parallel_calls_are_opt_in:
        chat_body["parallel_tool_calls"] = not request.one_call_only


def _get_reasoning_effort(body: Json) -> str:
    """Return the effective `effort` of `body`. The last system message that sets it takes precedence."""
    effort = _get_typed_field(_get_typed_field(body, "output_config", dict), "output_config.effort", str)
    for index, message in enumerate(body["messages"]):
        if "output_config" in message:
            path = f"messages.{index}.output_config"
            effort = _get_typed_field(_get_typed_field(message, path, dict), f"{path}.effort", str) or effort
    return effort


def _add_thinking(request: ChatRequest, body: Json, dialect: Dialect) -> None:
    thinking = _get_typed_field(body, "thinking", dict)
    effort = _get_reasoning_effort(body)
    chat_body = request.body
    mode = thinking.get("type")
    if mode not in (None, "disabled", "enabled", "adaptive"):
        raise dialect.create_unsupported_error("thinking.type", f"The thinking type {mode!r:.60}")
    request.omits_thinking = thinking.get("display") == "omitted"
    request.suppresses_thinking_text = mode == "disabled" or request.omits_thinking
    is_enabled = mode in ("enabled", "adaptive")
    # Open-weight models support only three effort levels.
    level = "high" if effort in ("xhigh", "max") else effort
    if not dialect.supports_thinking:
        if mode == "enabled":
            raise dialect.create_unsupported_error("thinking", f"The thinking type {mode!r}")
    elif dialect.thinking_switch == "think":
        if mode or level:
            chat_body["think"] = False if mode == "disabled" else level or True
    elif dialect.thinking_switch == "template":
        # Each family of templates reads its own variable and ignores the others.
        variables: Json = {"enable_thinking": is_enabled, "thinking": is_enabled} if mode else {}
        if level:
            chat_body["reasoning_effort"] = variables["reasoning_effort"] = level
        if variables:
            chat_body["chat_template_kwargs"] = variables
    elif mode == "disabled":
        chat_body.update(dialect.no_thinking)
    elif effort:
        chat_body["reasoning_effort"] = effort
    elif mode == "enabled":
        budget = _get_typed_field(thinking, "thinking.budget_tokens", int)
        chat_body["reasoning_effort"] = next(
            (tier for max_budget, tier in _EFFORT_BELOW_BUDGET if budget < max_budget), "high"
        )


def _add_output_format(chat_body: Json, body: Json, dialect: Dialect) -> None:
    config = _get_typed_field(body, "output_config", dict)
    _reject_unknown_fields(config, ("effort", "format"), "output_config.", dialect)
    path, parent = ("output_config.format", config) if config.get("format") else ("output_format", body)
    if output_format := _get_typed_field(parent, path, dict):
        if output_format.get("type") != "json_schema":
            raise dialect.create_unsupported_error(
                f"{path}.type", f"The format type {output_format.get('type')!r:.60} (expected 'json_schema')"
            )
        schema = {
            "name": "output",
            "strict": True,
            "schema": _get_typed_field(output_format, f"{path}.schema", dict),
        }
        chat_body["response_format"] = {"type": "json_schema", "json_schema": schema}


def _add_prefill(request: ChatRequest, body: Json, dialect: Dialect) -> None:
    messages = request.body["messages"]
    if not messages or messages[-1]["role"] != "assistant":
        return
    if not dialect.supports_prefill or "tool_calls" in messages[-1] or not messages[-1]["content"]:
        raise dialect.create_unsupported_error(
            f"messages.{len(body['messages']) - 1}", "A final assistant message (a prefill)"
        )
    request.prefill = messages[-1]["content"]
    request.body.update(continue_final_message=True, add_generation_prompt=False)
