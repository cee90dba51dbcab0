"""Request rewrites that avoid known upstream validation errors.

A rewrite that does not apply returns an equal request. `workarounds.py` maps error messages to rewrites.
"""

import hashlib
import re
from dataclasses import replace
from itertools import groupby

from compactd.apis.chat.outbound.message_builder import format_system_text
from compactd.apis.chat.outbound.tool_schemas import inline_references, requires_all_properties
from compactd.apis.codec import OutgoingRequest
from compactd.apis.json_values import filter_json_objects, get_nested_value
from compactd.history import betas as beta
from compactd.history.compaction_blocks import strip_thinking
from compactd.history.messages import (
    Json,
    build_text_block,
    extract_text,
    iter_blocks,
    normalize_content,
    omit_keys,
)
from compactd.history.tool_set import resolve_system_messages

OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_STANDARD_EFFORTS = ("low", "medium", "high")
_TOKEN_COUNT_PATTERN = re.compile(r"(?<![\w.-])(?:\d{1,3}(?:,\d{3}){1,2}|\d{3,9})(?![\w-])")
_EXCLUSIVE_LIMIT_PATTERN = re.compile(r"exclusive|(?:less than|below|<) \W?\d", re.IGNORECASE)
_LIMIT_TOO_HIGH_PATTERN = re.compile("too (?:large|high|big)|exceed|range", re.IGNORECASE)
_MIN_PARSED_LIMIT_TOKENS = 512
_MIN_HALVED_LIMIT_TOKENS = 4096
_MIN_RESPONSES_OUTPUT_TOKENS = 16
_TOOL_RESULT_ACKNOWLEDGMENT = "(I have the results.)"
_SHORT_ID_CHARS = 9
_SHORT_ID_PATTERN = re.compile(f"[A-Za-z0-9]{{{_SHORT_ID_CHARS}}}")
_STANDARD_CALL_FIELDS = ("id", "type", "function")
_STANDARD_MESSAGE_FIELDS = ("role", "content", "tool_calls")
# Google documents this value for a tool call without a thought signature.
_UNSIGNED_CALL_FIELDS = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}


def drop_stale_thinking(request: OutgoingRequest) -> OutgoingRequest:
    """Configure `request` so that the upstream drops thinking blocks that predate a history rewrite."""
    messages = strip_thinking(request.body["messages"]) if request.is_rewritten else request.body["messages"]
    if messages == request.body["messages"]:
        return request
    thinking = request.body.get("thinking") or {"type": "disabled"}
    if thinking["type"] == "disabled":
        return request.merge_fields(messages=messages)
    binding = {**(thinking.get("block_binding") or {}), "prefix_mismatch_behavior": "drop_block"}
    request = replace(request, caller=request.caller.add_beta(beta.THINKING_BINDING))
    return request.merge_fields(thinking={**thinking, "block_binding": binding})


def convert_system_messages(request: OutgoingRequest) -> OutgoingRequest:
    """Convert each system message of the Messages `request` to tagged user text."""
    body = resolve_system_messages(request.body)
    messages = []
    for message in body["messages"]:
        if message["role"] != "system":
            messages.append(message)
        elif text := extract_text(message["content"]):
            messages.append({"role": "user", "content": [build_text_block(format_system_text(text))]})
    return replace(request, body={**body, "messages": messages})


def merge_consecutive_messages(request: OutgoingRequest) -> OutgoingRequest:
    """Merge consecutive same-role messages in `request`. In chat format, only user messages are merged."""
    messages = []
    for role, group in groupby(request.body["messages"], lambda message: message["role"]):
        same_role_messages = list(group)
        if len(same_role_messages) > 1 and (request.api == "messages" or role == "user"):
            same_role_messages = [{"role": role, "content": list(iter_blocks(same_role_messages))}]
        messages += same_role_messages
    return request.merge_fields(messages=messages)


def move_system_to_user_message(request: OutgoingRequest) -> OutgoingRequest:
    """Move the system prompt of the chat `request` to the start of the first user message."""
    messages = request.body["messages"]
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return request
    system = format_system_text(extract_text(messages[0]["content"]))
    user_content = messages[1]["content"]
    content = (
        f"{system}\n\n{user_content}"
        if isinstance(user_content, str)
        else [build_text_block(system), *normalize_content(user_content)]
    )
    return request.merge_fields(messages=[{**messages[1], "content": content}, *messages[2:]])


def insert_assistant_separators(request: OutgoingRequest) -> OutgoingRequest:
    """Insert an assistant message in `request` between each tool result and a following user message."""
    messages: list[Json] = []
    for message in request.body["messages"]:
        if message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": _TOOL_RESULT_ACKNOWLEDGMENT})
        messages.append(message)
    return request.merge_fields(messages=messages)


def shorten_call_ids(request: OutgoingRequest) -> OutgoingRequest:
    """Replace each tool call ID in `request` with `_SHORT_ID_CHARS` alphanumeric characters."""

    def shorten_id(container: Json, field: str) -> Json:
        call_id = container.get(field)
        if not isinstance(call_id, str) or _SHORT_ID_PATTERN.fullmatch(call_id):
            return container
        return {**container, field: hashlib.sha256(call_id.encode()).hexdigest()[:_SHORT_ID_CHARS]}

    messages = [
        _set_tool_calls(
            shorten_id(message, "tool_call_id"), [shorten_id(call, "id") for call in _get_tool_calls(message)]
        )
        for message in request.body["messages"]
    ]
    return request.merge_fields(messages=messages)


def mark_unsigned_calls(request: OutgoingRequest) -> OutgoingRequest:
    """Mark each assistant message's first tool call in `request` as unsigned, unless it has a signature."""
    messages = []
    for message in request.body["messages"]:
        calls = _get_tool_calls(message)
        messages.append(
            _set_tool_calls(message, [_UNSIGNED_CALL_FIELDS | calls[0], *calls[1:]]) if calls else message
        )
    return request.merge_fields(messages=messages)


def fill_missing_reasoning(request: OutgoingRequest) -> OutgoingRequest:
    """Set missing `reasoning_content` on the assistant messages of `request`.

    The default is a space, because some upstreams treat an empty string as missing.
    """
    messages = [
        {**message, "reasoning_content": message.get("reasoning") or " "}
        if message["role"] == "assistant" and not message.get("reasoning_content")
        else message
        for message in request.body["messages"]
    ]
    return request.merge_fields(messages=messages)


def find_rejected_message_field(request: OutgoingRequest, error_message: str) -> str | None:
    """Return the non-standard field of an assistant message or tool call that `error_message` names."""
    replies = [message for message in request.body["messages"] if message["role"] == "assistant"]
    fields = {
        field for reply in replies for container in (reply, *_get_tool_calls(reply)) for field in container
    }
    extra_fields = sorted(fields.difference(_STANDARD_MESSAGE_FIELDS, _STANDARD_CALL_FIELDS))
    return next(
        (field for field in extra_fields if re.search(rf"\b{re.escape(field)}\b", error_message)), None
    )


def strip_message_field(request: OutgoingRequest, field: str) -> OutgoingRequest:
    """Remove `field` from all messages of `request` and their tool calls."""
    messages = [
        _set_tool_calls(
            omit_keys(message, field), [omit_keys(call, field) for call in _get_tool_calls(message)]
        )
        for message in request.body["messages"]
    ]
    return request.merge_fields(messages=messages)


def _get_tool_calls(message: Json) -> list[Json]:
    return filter_json_objects(message.get("tool_calls"))


def _set_tool_calls(message: Json, calls: list[Json]) -> Json:
    return {**message, "tool_calls": calls} if calls else message


def rename_field(request: OutgoingRequest, old_name: str, new_name: str) -> OutgoingRequest:
    """Rename the field `old_name` of `request.body` to `new_name`."""
    return (
        request.omit_fields(old_name).merge_fields(**{new_name: request.body[old_name]})
        if old_name in request.body
        else request
    )


def parse_output_limit(request: OutgoingRequest, error_message: str) -> int | None:
    """Return the highest output limit that `error_message` allows.

    If it rejects the limit without stating a maximum, return half the limit of `request`. Otherwise None.
    """
    requested_limit = next(filter(None, map(request.body.get, OUTPUT_LIMIT_FIELDS)), 0)
    numbers = [int(number.replace(",", "")) for number in _TOKEN_COUNT_PATTERN.findall(error_message)]
    if lower_limits := [number for number in numbers if _MIN_PARSED_LIMIT_TOKENS <= number < requested_limit]:
        return max(lower_limits) - 1 if _EXCLUSIVE_LIMIT_PATTERN.search(error_message) else max(lower_limits)
    is_too_high = _LIMIT_TOO_HIGH_PATTERN.search(error_message)
    return max(requested_limit // 2, _MIN_HALVED_LIMIT_TOKENS) if is_too_high else None


def cap_output_limit(request: OutgoingRequest, max_tokens: int) -> OutgoingRequest:
    """Cap each output limit field of `request` at `max_tokens`."""
    return request.merge_fields(
        **{name: max_tokens for name in OUTPUT_LIMIT_FIELDS if (request.body.get(name) or 0) > max_tokens}
    )


def find_nearest_effort(request: OutgoingRequest, error_message: str) -> tuple[str, str] | None:
    """Return the rejected effort and the nearest one that `error_message` lists, the higher on a tie."""
    rejected_effort = request.body.get("reasoning_effort")
    if rejected_effort not in _EFFORTS:
        return None
    mentioned_efforts = set(re.findall("[a-z]+", error_message)).intersection(_EFFORTS)
    supported_efforts = mentioned_efforts - {rejected_effort, "none"}
    if (
        not supported_efforts
        and rejected_effort in mentioned_efforts
        and rejected_effort not in (*_STANDARD_EFFORTS, "none")
    ):
        supported_efforts = set(_STANDARD_EFFORTS)
    descending_efforts = [effort for effort in reversed(_EFFORTS) if effort in supported_efforts]
    if not descending_efforts:
        return None
    return rejected_effort, min(
        descending_efforts, key=lambda effort: abs(_EFFORTS.index(effort) - _EFFORTS.index(rejected_effort))
    )


def strip_effort(request: OutgoingRequest) -> OutgoingRequest:
    """Remove `reasoning_effort` from `request`, so that the model uses its default."""
    return replace_effort(request, (request.body.get("reasoning_effort", ""), None))


def replace_effort(request: OutgoingRequest, efforts: tuple[str, str | None]) -> OutgoingRequest:
    """Replace `efforts[0]` with `efforts[1]`, also in `chat_template_kwargs`. None removes the field."""
    rejected_effort, replacement = efforts
    if request.body.get("reasoning_effort") != rejected_effort:
        return request
    effort_field = {"reasoning_effort": replacement} if replacement else {}
    request = request.omit_fields("reasoning_effort").merge_fields(**effort_field)
    if template_kwargs := request.body.get("chat_template_kwargs"):
        return request.merge_fields(
            chat_template_kwargs=omit_keys(template_kwargs, "reasoning_effort") | effort_field
        )
    return request


def filter_tools_by_tool_choice(request: OutgoingRequest) -> OutgoingRequest:
    """Replace a named `tool_choice` in `request` with `required`, and remove all other tools."""
    name = get_nested_value(request.body, "tool_choice", "function", "name")
    if name is None:
        return request
    matching_tools = [tool for tool in request.body["tools"] if tool["function"]["name"] == name]
    return request.merge_fields(tools=matching_tools, tool_choice="required")


def disable_strict_schemas(request: OutgoingRequest, *, keep_fully_required: bool = False) -> OutgoingRequest:
    """Remove `strict` from schemas. `keep_fully_required` exempts those without optional properties."""

    def strip_strict_flag(container: Json, definition_key: str, schema_key: str) -> Json:
        if keep_fully_required and requires_all_properties(container[definition_key][schema_key]):
            return container
        return {**container, definition_key: omit_keys(container[definition_key], "strict")}

    if tools := request.body.get("tools"):
        request = request.merge_fields(
            tools=[strip_strict_flag(tool, "function", "parameters") for tool in tools]
        )
    if response_format := request.body.get("response_format"):
        request = request.merge_fields(
            response_format=strip_strict_flag(response_format, "json_schema", "schema")
        )
    return request


def inline_schema_references(request: OutgoingRequest) -> OutgoingRequest:
    """Inline each `$ref` in the tool schemas of `request`."""
    tools = []
    for tool in request.body.get("tools") or ():
        schema = inline_references(tool["function"]["parameters"])
        tools.append({**tool, "function": {**tool["function"], "parameters": schema}})
    return request.merge_fields(tools=tools) if tools else request


def apply_min_output_limit(request: OutgoingRequest) -> OutgoingRequest:
    """Increase `max_output_tokens` in the Responses `request` to OpenAI's minimum."""
    return request.merge_fields(
        max_output_tokens=max(request.body["max_output_tokens"], _MIN_RESPONSES_OUTPUT_TOKENS)
    )


def strip_summary_output_limit(request: OutgoingRequest) -> OutgoingRequest:
    """Remove `max_output_tokens` if `request` is a summarization request."""
    return request.omit_fields("max_output_tokens") if request.is_summary_request else request


def strip_reasoning_summary(request: OutgoingRequest) -> OutgoingRequest:
    """Remove `reasoning.summary` from the Responses `request`."""
    reasoning = omit_keys(request.body.get("reasoning", {}), "summary")
    return request.merge_fields(reasoning=reasoning) if reasoning else request.omit_fields("reasoning")


def strip_phase_fields(request: OutgoingRequest) -> OutgoingRequest:
    """Remove `phase` from each input item of `request`."""
    return request.merge_fields(input=[omit_keys(item, "phase") for item in request.body["input"]])


def strip_reasoning_items(request: OutgoingRequest, *, keep_current_turn: bool = False) -> OutgoingRequest:
    """Remove reasoning items from `request`, except after the last user message if `keep_current_turn`."""
    items = request.body["input"]
    turn_start = max((index for index, item in enumerate(items) if item.get("role") == "user"), default=0)
    end = turn_start if keep_current_turn else len(items)
    retained_items = [item for item in items[:end] if item["type"] != "reasoning"]
    return request.merge_fields(input=[*retained_items, *items[end:]])
