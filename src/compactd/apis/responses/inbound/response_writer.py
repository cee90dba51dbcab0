"""Serializes a Messages response as a Responses API object."""

import time

from compactd.apis.responses.encrypted_content import encode_thinking
from compactd.apis.responses.inbound.tool_translation import TOOL_SEARCH, ToolTable
from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    encode_json,
    generate_id,
    omit_nulls,
)
from compactd.history.token_estimates import estimate_text_size
from compactd.history.usage import Usage

_INCOMPLETE_REASONS = {
    "max_tokens": "max_output_tokens",
    "model_context_window_exceeded": "max_output_tokens",
    "refusal": "content_filter",
}
# The request fields that a response echoes, with their defaults.
_ECHOED_DEFAULTS: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}


def build_initial_response(body: Json, model: str) -> Json:
    """Build the `in_progress` response to the request `body`, with no output."""
    return {
        "id": generate_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "model": model,
        "output": [],
        **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        **{
            name: default if body.get(name) is None else body[name]
            for name, default in _ECHOED_DEFAULTS.items()
        },
        "background": False,
        "store": False,
        "truncation": "disabled",
    }


def is_incomplete_stop_reason(stop_reason: str | None) -> bool:
    """Return whether `stop_reason` maps to the response status `incomplete`."""
    return stop_reason in _INCOMPLETE_REASONS


def build_final_response(
    response: Json, output: list[Json], usage: Usage, stop_reason: str | None = None
) -> Json:
    """Return `response` with `output`, `usage` and the status that corresponds to `stop_reason`."""
    reason = _INCOMPLETE_REASONS.get(stop_reason or "")
    reasoning_text = "".join(part["text"] for item in output for part in item.get("summary", ()))
    return {
        **response,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
        "usage": build_usage_object(usage, reasoning_text),
    }


def build_passthrough_response(response: Json, leading_items: list[Json], usage: Usage) -> Json:
    """Return `response` with `leading_items` prepended and its usage completed from `usage`."""
    reported_usage = response.get("usage")
    if not isinstance(reported_usage, dict):
        reported_usage = {}
    merged_usage = build_usage_object(usage)
    for name, value in reported_usage.items():
        if isinstance(merged_usage.get(name), dict):
            merged_usage[name] |= value if isinstance(value, dict) else {}
        elif value or name not in merged_usage:
            merged_usage[name] = value
    return {
        **response,
        "output": [*leading_items, *(response.get("output") or ())],
        "usage": merged_usage,
        "store": False,
    }


def build_usage_object(usage: Usage, reasoning_text: str = "") -> Json:
    """Convert `usage` to Responses format, in which `input_tokens` includes cached tokens."""
    reasoning_tokens = (
        min(estimate_text_size(reasoning_text).total, usage.output_tokens) if reasoning_text else 0
    )
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read_input_tokens,
            "cache_write_tokens": usage.cache_creation_input_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


def build_compaction_response(output: list[Json], usage: Json) -> Json:
    """Build the response body of `/v1/responses/compact` from `output` and `usage`."""
    metadata = {"id": generate_id("resp"), "object": "response.compaction", "created_at": int(time.time())}
    return {**metadata, "output": output, "usage": usage}


def build_retained_item(item: Json) -> Json:
    """Convert the user message `item` to an output item, which has more required fields."""
    content = item["content"]
    parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
    required_fields = {"type": "message", "id": item.get("id") or generate_id("msg"), "status": "completed"}
    return {**omit_nulls(item), **required_fields, "content": parts}


def build_output_items(reply: Json, tools: ToolTable) -> list[Json]:
    """Build the output items of the non-streaming `reply`."""
    items = list(filter(None, (build_output_item(block, tools) for block in reply["content"])))
    if items and "status" in items[-1] and is_incomplete_stop_reason(reply["stop_reason"]):
        items[-1]["status"] = "incomplete"
    return items


def build_output_item(block: Json, tools: ToolTable) -> Json | None:
    """Build the output item for `block`, or return None if Responses has no equivalent."""
    if block["type"] == "text":
        part = {"type": "output_text", "text": block["text"], "annotations": [], "logprobs": []}
        return _build_completed_item("message", "msg", role="assistant", content=[part])
    if block["type"] in THINKING_TYPES:
        summary = [{"type": "summary_text", "text": block["thinking"]}] if block.get("thinking") else []
        # Omit `status`, because OpenAI rejects a resent reasoning item that has one.
        encoded = encode_thinking(block)
        return {
            "type": "reasoning",
            "id": generate_id("rs"),
            "summary": summary,
            "encrypted_content": encoded,
        }
    return _build_call_item(block, tools) if block["type"] == "tool_use" else None


def _build_call_item(block: Json, tools: ToolTable) -> Json:
    tool, arguments = tools.by_name.get(block["name"]), block["input"]
    type_name = tool.definition["type"] if tool else "function"
    if type_name == TOOL_SEARCH:
        return _build_completed_item(
            "tool_search_call", "tsc", call_id=block["id"], execution="client", arguments=arguments
        )
    namespace, name = tool.key if tool else (None, block["name"])
    call = {"call_id": block["id"], "name": name} | ({"namespace": namespace} if namespace else {})
    if type_name == "function":
        return _build_completed_item("function_call", "fc", **call, arguments=encode_json(arguments))
    # A model may use another key for the single string argument.
    text = arguments.get("input", next(iter(arguments.values()), ""))
    return _build_completed_item(
        "custom_tool_call", "ctc", **call, input=text if isinstance(text, str) else encode_json(text)
    )


def _build_completed_item(type_name: str, id_prefix: str, **fields: object) -> Json:
    return {"type": type_name, "id": generate_id(id_prefix), "status": "completed", **fields}
