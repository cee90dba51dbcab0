"""Validates message order: tool call and result pairs, system messages and their tool changes.

Consecutive messages with the same role count as one turn.
"""

from collections.abc import Callable, Iterator
from itertools import starmap

from compactd.history import betas as beta
from compactd.history.compaction_blocks import is_null_block
from compactd.history.cuts import ends_with_thinking_block, find_pending_calls, update_pending_calls
from compactd.history.messages import (
    TOOL_CHANGE_TYPES,
    Json,
    get_blocks,
    is_server_result,
)
from compactd.history.schema_validation import (
    Problem,
    build_coded_problem,
    build_missing_beta_problem,
    format_block_path,
)
from compactd.history.tool_set import ToolSet, get_changed_tool_name

_MAX_QUOTED_CHARS = 64


def validate_system_messages(body: Json, start: int, lacks_betas: Callable[..., bool]) -> Iterator[Problem]:
    """Yield the problems of the system messages in `body` from index `start`.

    `lacks_betas(*names)` returns whether the request has none of those betas.
    """
    messages = body["messages"]
    tools = None
    indexes = [
        index
        for index, message in enumerate(messages[start:], start)
        if message["role"] == "system" or "clear_at" in message
    ]
    for index in indexes:
        message = messages[index]
        path = f"messages.{index}"
        if message["role"] != "system":
            if message.get("clear_at"):
                rule = f"`clear_at` requires role 'system', not {message['role']!r}"
                yield Problem("system", f"{path}.clear_at", rule, "Remove `clear_at`.")
            continue
        if not is_valid_system_position(messages, index):
            rule = "a system message must follow a user message, and be last or precede an assistant message"
            yield Problem("system", path, rule, "Reorder `messages`, or use the top-level `system` field.")
        if message.get("clear_at") and lacks_betas(beta.SYSTEM_CLEAR_AT):
            yield build_missing_beta_problem(f"{path}.clear_at", beta.SYSTEM_CLEAR_AT)
        tools = tools or ToolSet(body.get("tools"), messages[start:index])
        for block_index, block in enumerate(get_blocks(message)):
            if block["type"] in TOOL_CHANGE_TYPES:
                yield from _validate_tool_change(
                    block, format_block_path(index, block_index), tools, lacks_betas
                )
                tools.apply_tool_change(block)


def is_valid_system_position(messages: list[Json], index: int) -> bool:
    """Return whether a system message is valid at `index` of `messages`."""
    if index == 0 or (index + 1 < len(messages) and messages[index + 1]["role"] != "assistant"):
        return False
    previous_message = messages[index - 1]
    if index > 1 and all(map(is_null_block, get_blocks(previous_message))):  # It is dropped before sending.
        previous_message = messages[index - 2]
    if previous_message["role"] != "assistant":
        return bool(previous_message["role"] == "user")
    last_blocks = get_blocks(previous_message)[-1:]
    return any(
        is_server_result(block) or (block["type"] == "compaction" and not is_null_block(block))
        for block in last_blocks
    )


def _validate_tool_change(
    change: Json, path: str, tools: ToolSet, lacks_betas: Callable[..., bool]
) -> Iterator[Problem]:
    tool_name = get_changed_tool_name(change)
    if change["tool"]["type"] == "tool_definition":
        if lacks_betas(beta.INLINE_TOOLS):
            yield build_missing_beta_problem(path, beta.INLINE_TOOLS)
    elif lacks_betas(beta.TOOL_CHANGES, beta.INLINE_TOOLS):
        yield build_missing_beta_problem(path, beta.TOOL_CHANGES)
    elif tool_name is not None and not tools.has_tool(tool_name):
        fix = "Declare the tool in `tools`, with `defer_loading` to keep it inactive until it is added."
        message = f"undefined tool name {tool_name[:_MAX_QUOTED_CHARS]!r}"
        yield build_coded_problem("tool_reference_unresolved", f"{path}.tool.name", message, fix)


def validate_tool_pairs(messages: list[Json], start: int = 0) -> Iterator[Problem]:
    """Yield a problem for each unpaired tool block or misplaced `tool_result` in `messages[start:]`."""
    pending_paths: dict[str, str] = {}
    running_ids: set[str] = set()
    previous_role = ""
    has_other_block = False
    for index in range(start, len(messages)):
        role = messages[index]["role"]
        if role != previous_role:
            has_other_block = False
            if role != "user" and pending_paths:
                yield from starmap(_build_missing_result_problem, pending_paths.items())
                pending_paths = {}
        previous_role = role
        for block_index, block in enumerate(get_blocks(messages[index])):
            if block["type"] == "tool_use":
                pending_paths[block["id"]] = format_block_path(index, block_index)
            elif block["type"] != "tool_result":
                has_other_block = True
            else:
                call_id = block["tool_use_id"]
                if pending_paths.pop(call_id, None) is None and call_id not in running_ids:
                    quoted_id = repr(call_id[:_MAX_QUOTED_CHARS])
                    message = f"`tool_use_id` {quoted_id} matches no `tool_use` block in the previous turn"
                    fix = "Remove the `tool_result` block."
                    yield Problem("orphan_result", format_block_path(index, block_index), message, fix)
                elif has_other_block and call_id not in running_ids:
                    message = "`tool_result` blocks must precede all other blocks in their turn"
                    fix = "Move the block to the start of the turn."
                    yield Problem("late_result", format_block_path(index, block_index), message, fix)
                update_pending_calls(running_ids, call_id, block)
    yield from starmap(_build_missing_result_problem, pending_paths.items())


def _build_missing_result_problem(call_id: str, path: str) -> Problem:
    message = f"`tool_use` {call_id[:_MAX_QUOTED_CHARS]!r} has no `tool_result` immediately after"
    return Problem("unanswered_call", path, message, "Add a `tool_result` block to the next user message.")


def validate_last_turn(messages: list[Json]) -> Problem | None:
    """Return a problem if `messages` end with an incomplete turn, which cannot be summarized."""
    if pending_calls := find_pending_calls(messages):
        message = f"tool call {pending_calls[-1]['id'][:_MAX_QUOTED_CHARS]!r} has no result"
        fix = "Send its result, then compact."
    elif messages and ends_with_thinking_block(messages[-1]):
        message, fix = "the last turn ends with a `thinking` block", "Complete the turn, then compact."
    else:
        return None
    return build_coded_problem("compaction_incomplete_turn", f"messages.{len(messages) - 1}", message, fix)


def validate_unique_call_ids(messages: list[Json], start: int = 0) -> Iterator[Problem]:
    """Yield a problem for each `tool_use` block from index `start` that has a duplicate `id`."""
    seen_ids = set()
    for index in range(start, len(messages)):
        for block_index, block in enumerate(get_blocks(messages[index])):
            if block["type"] == "tool_use":
                if block["id"] in seen_ids:
                    fix = f"Replace id {block['id'][:_MAX_QUOTED_CHARS]!r} in this call and its result."
                    yield Problem(
                        "repeated_id",
                        format_block_path(index, block_index),
                        "`tool_use` ids must be unique",
                        fix,
                    )
                seen_ids.add(block["id"])
