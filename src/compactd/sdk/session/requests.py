"""Builds the messages and arguments of a session's calls to `client.beta.messages`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from compactd.history import betas as beta
from compactd.history.compaction_blocks import build_block_message, find_compaction_blocks, get_leading_block
from compactd.history.context_edits import COMPACT
from compactd.history.cuts import find_pending_calls
from compactd.history.decoding import convert_to_json_value
from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    build_text_block,
    get_blocks,
    is_blank_text,
    normalize_content,
    omit_keys,
    omit_nulls,
)
from compactd.history.pinned_context import merge_system_messages
from compactd.history.schema_validation import find_first_schema_problem
from compactd.history.tool_set import iter_tool_changes
from compactd.sdk.session.errors import InvalidInputError
from compactd.sdk.session.state import State

_RESERVED_OPTIONS = ("messages", "stream", "compaction", "thread")
_TURN_ONLY_OPTIONS = ("context_management", "stop_sequences", "output_format", "output_config", "resumption")
_MAX_CACHE_BREAKPOINTS = 4

_INTERRUPTED_CALL_TEXT = (
    "This call was interrupted, and no result was recorded. It may or may not have taken effect."
)
_PLACEHOLDER_REPLY: Json = {"role": "assistant", "content": [build_text_block("(no reply)")]}
_TRUNCATION_STOP_REASONS = ("max_tokens", "model_context_window_exceeded")


def normalize_options(options: Mapping[str, Any]) -> Json:
    """Drop unset `options`, validate the remaining values, and convert SDK objects in them to JSON."""
    # `compactd sessions` imports this module, and must work without the SDK.
    import anthropic

    unset_types = (anthropic.Omit, anthropic.NotGiven, type(None))
    set_options = {name: value for name, value in options.items() if not isinstance(value, unset_types)}
    for name in _RESERVED_OPTIONS:
        if name in set_options:
            raise InvalidInputError(
                f"`{name}` is not a valid option: the session sets it or provides a method for it."
            )
    for name in ("tools", "betas"):
        if not isinstance(set_options.get(name, ()), Iterable):
            raise InvalidInputError(f"`{name}` must be a list, got {type(set_options[name]).__name__}.")
    if "tools" in set_options:  # The SDK's function tools provide `to_dict`.
        set_options["tools"] = [
            tool.to_dict() if hasattr(tool, "to_dict") else tool for tool in set_options["tools"]
        ]
    if "betas" in set_options:
        betas = set_options["betas"]
        set_options["betas"] = list(beta.parse_betas([betas] if isinstance(betas, str) else betas))
    names = ("model", "max_tokens", "system", "tools", "thinking", "context_management")
    json_options = {name: convert_to_json_value(set_options[name]) for name in names if name in set_options}
    if json_options:
        validate_body({**json_options, "messages": []}, "An option")
    if any(edit["type"] == COMPACT for edit in json_options.get("context_management", {}).get("edits") or ()):
        raise InvalidInputError(
            f"`context_management` must not contain a `{COMPACT}` edit. Use `compact_at`."
        )
    return set_options | json_options


def merge_options(defaults: Json, options: Json) -> Json:
    """Return `defaults` overridden by `options`, with the `betas` of both."""
    return {**defaults, **options, "betas": [*defaults.get("betas", ()), *options.get("betas", ())]}


def build_turn_request(options: Json, messages: list[Json], *extra_betas: str) -> Json:
    """Return the SDK arguments for one request, including its betas and cache breakpoints."""
    request = _add_cache_breakpoints({**omit_keys(options, "betas"), "messages": messages})
    betas = [*options.get("betas", ()), *get_required_betas(messages), *extra_betas]
    # An `anthropic-beta` entry in `extra_headers` would override the header that the SDK builds.
    if headers := options.get("extra_headers"):
        beta_header_names = [name for name in headers if name.lower() == "anthropic-beta"]
        betas += [headers[name] for name in beta_header_names if isinstance(headers[name], str)]
        request["extra_headers"] = omit_keys(dict(headers), *beta_header_names)
    return {**request, "betas": list(beta.parse_betas(betas))} if betas else request


def build_summary_request(options: Json, messages: list[Json], budget: int, instructions: str | None) -> Json:
    """Return the SDK arguments for a summary request, which match a turn's for a prompt cache hit."""
    summary_options = omit_keys(options, *_TURN_ONLY_OPTIONS)
    if (summary_options.get("tool_choice") or {}).get("type") in ("any", "tool"):
        del summary_options["tool_choice"]
    if config := omit_keys(dict(options.get("output_config") or {}), "format", "task_budget"):
        summary_options["output_config"] = config
    summary_options["max_tokens"] = budget + (options.get("thinking", {}).get("budget_tokens") or 0)
    summary_options["compaction"] = omit_nulls({"type": "summarize", "instructions": instructions})
    return build_turn_request(summary_options, messages, beta.ON_DEMAND)


def _add_cache_breakpoints(request: Json) -> Json:
    """Add cache breakpoints after `system` and the compaction block, up to `_MAX_CACHE_BREAKPOINTS`."""
    messages = request["messages"]
    system = normalize_content(request.get("system"))
    later_breakpoints = [*_iter_cache_breakpoints(messages), *_iter_cache_breakpoints([request])]
    prompt_breakpoints = [
        *_iter_cache_breakpoints(system),
        *_iter_cache_breakpoints(request.get("tools", [])),
    ]
    available_count = _MAX_CACHE_BREAKPOINTS - len(later_breakpoints) - len(prompt_breakpoints)
    # A breakpoint must not expire sooner than a later one.
    cache_field = {"cache_control": later_breakpoints[0] if later_breakpoints else {"type": "ephemeral"}}
    if system and not system[-1].get("cache_control") and available_count > 0:
        request["system"] = [*system[:-1], system[-1] | cache_field]
        available_count -= 1
    if (block := get_leading_block(messages)) and not block.get("cache_control") and available_count > 0:
        request["messages"] = [build_block_message(block | cache_field), *messages[1:]]
    return request


def _iter_cache_breakpoints(nodes: list[Any]) -> Iterator[Json]:
    for node in nodes:
        if type(content := node.get("content")) is list:
            yield from _iter_cache_breakpoints(content)
        if cache_control := node.get("cache_control"):
            yield cache_control


def find_pending_client_calls(messages: list[Json]) -> list[Json]:
    """Return the `tool_use` blocks of the last assistant message in `messages` that have no result."""
    return [call for call in find_pending_calls(messages) if call["type"] == "tool_use"]


def validate_body(body: Json, subject: str) -> None:
    """Raise `InvalidInputError`, naming `subject`, if `body` violates the request schema."""
    if problem := find_first_schema_problem(body):
        raise InvalidInputError(f"{subject} is not valid: {problem.to_api_error().message}")


def build_input_messages(content: Any, system_message: Any) -> list[Json]:
    """Validate `content` and `system_message`, and return one message for each that is set."""
    messages = [] if content is None else [{"role": "user", "content": _normalize_content(content)}]
    if isinstance(system_message, Mapping) and "type" not in system_message:
        messages.append({"content": [], **convert_to_json_value(system_message), "role": "system"})
    elif system_message is not None:
        messages.append({"role": "system", "content": _normalize_content(system_message)})
    if content is None and messages:
        raise InvalidInputError("`system_message` requires `content`, because it must follow a user message.")
    validate_body({"messages": messages}, "`content` or `system_message`")
    for message in messages:
        has_content = not all(map(is_blank_text, get_blocks(message)))
        if not (has_content or message.get("output_config")):
            raise InvalidInputError(f"The {message['role']} message is empty. Pass non-blank content.")
    if any(find_compaction_blocks(messages)):
        raise InvalidInputError(
            "`content` must not contain a compaction block. Use `restore` to start from one."
        )
    return messages


def _normalize_content(content: Any) -> Any:
    if isinstance(content, Mapping) or hasattr(content, "model_dump"):
        return [convert_to_json_value(content)]
    return convert_to_json_value(
        list(content) if isinstance(content, Iterable) and not isinstance(content, str) else content
    )


def build_turn_messages(state: State, input_messages: list[Json]) -> list[Json]:
    """Return `input_messages` plus results for pending calls and any summarized system messages."""
    calls = find_pending_client_calls(state.tail)
    if not (input_messages or calls):
        if not state.messages:
            raise InvalidInputError("`content` is required, because the session is empty.")
        return []
    user_message, *system = input_messages or [{"role": "user", "content": []}]
    if calls:
        user_message = {**user_message, "content": _complete_tool_results(calls, get_blocks(user_message))}
    if restated_message := _repeat_system_messages(state, system):
        system = [restated_message]
    # Only a restored history can end with a system message, and an assistant message must follow it.
    if state.tail and state.tail[-1]["role"] == "system":
        return [_PLACEHOLDER_REPLY, user_message, *system]
    return [user_message, *system]


def _complete_tool_results(calls: list[Json], blocks: list[Json]) -> list[Json]:
    """Return `blocks` with tool results first, adding an error result for each of `calls` that has none."""
    results = [block for block in blocks if block["type"] == "tool_result"]
    resolved_call_ids = {result["tool_use_id"] for result in results}
    interrupted_results = [
        {
            "type": "tool_result",
            "tool_use_id": call["id"],
            "content": _INTERRUPTED_CALL_TEXT,
            "is_error": True,
        }
        for call in calls
        if call["id"] not in resolved_call_ids
    ]
    return [*results, *interrupted_results, *(block for block in blocks if block["type"] != "tool_result")]


def _repeat_system_messages(state: State, system: list[Json]) -> Json | None:
    """Return a system message that repeats the summarized system messages of `state`, or None.

    Later system messages and `system` are appended, so that they still override the repeated ones.
    """
    if not state.view.system_message:
        return None
    later_messages = [*state.tail, *system]
    merged_message = merge_system_messages([state.view.system_message, *later_messages])
    new_message = system[0] if system else {}
    # Persistent text cannot be merged into a message with `clear_at`, so it is deferred by one turn.
    if (
        merged_message is None
        or merged_message == merge_system_messages(later_messages)
        or new_message.get("clear_at") == "next_user_message"
    ):
        return None
    tool_change_blocks = [block for block in get_blocks(new_message) if block["type"] != "text"]
    return {**new_message, **merged_message, "content": [*merged_message["content"], *tool_change_blocks]}


def build_stored_turn(sent_messages: list[Json], content: list[Json], stop_reason: str | None) -> list[Json]:
    """Return `sent_messages` plus assistant `content`, without invalid blocks or a truncated tool call."""
    blocks = [omit_nulls(block) for block in content if not is_blank_text(block)]
    if stop_reason in _TRUNCATION_STOP_REASONS and blocks and blocks[-1]["type"] == "tool_use":
        blocks.pop()
    while blocks and blocks[-1]["type"] in THINKING_TYPES:
        blocks.pop()
    return [
        *map(_strip_cache_breakpoints, sent_messages),
        {"role": "assistant", "content": blocks} if blocks else _PLACEHOLDER_REPLY,
    ]


def _strip_cache_breakpoints(node: Json) -> Json:
    """Remove `cache_control` from `node`, so that stored breakpoints do not exceed the API's limit."""
    if isinstance(content := node.get("content"), list):
        node = {
            **node,
            "content": [
                _strip_cache_breakpoints(block) if isinstance(block, dict) else block for block in content
            ],
        }
    return omit_keys(node, "cache_control")


def get_required_betas(messages: list[Json]) -> list[str]:
    """Return the betas that the API requires to accept `messages` and apply their tool changes."""
    system = [message for message in messages if message["role"] == "system"]
    block = get_leading_block(messages)
    requirements = {
        beta.ON_DEMAND: block and block.get("signature"),
        beta.THRESHOLD: block and not block.get("signature"),
        beta.INLINE_TOOLS: any(iter_tool_changes([*messages[:1], *system])),
        beta.SYSTEM_CLEAR_AT: any(message.get("clear_at") for message in system),
    }
    return [name for name, is_required in requirements.items() if is_required]
