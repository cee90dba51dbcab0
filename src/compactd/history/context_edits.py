"""Applies context edits, which clear old tool results and thinking from the model input."""

from collections.abc import Callable

from compactd.history.compaction_blocks import has_thinking, strip_thinking
from compactd.history.messages import Json, get_blocks
from compactd.history.token_estimates import Size, estimate_messages_size

COMPACT = "compact_20260112"
CLEAR_TOOL_USES = "clear_tool_uses_20250919"
CLEAR_THINKING = "clear_thinking_20251015"
CLEARED_RESULT = "[This tool result was cleared to save context.]"

_DEFAULT_TRIGGER: Json = {"type": "input_tokens", "value": 100_000}
_DEFAULT_RETAINED_CALL_COUNT = 3

TokenCounter = Callable[[Size], int]


def get_context_edits(body: Json) -> list[Json]:
    """Return the `context_management.edits` of the request `body`."""
    return (body.get("context_management") or {}).get("edits") or []


def find_compact_edit(body: Json) -> Json | None:
    """Return the threshold compaction edit of `body`, or `None`."""
    return next((edit for edit in get_context_edits(body) if edit["type"] == COMPACT), None)


def apply_context_edits(
    messages: list[Json],
    edits: list[Json],
    overhead_size: Size,
    count_tokens: TokenCounter,
    default_thinking_turns: int | None,
) -> tuple[list[Json], list[Json]]:
    """Apply the clearing `edits` to `messages`.

    Args:
        messages: The active messages of a request.
        edits: The request's context edits. A compaction edit is skipped.
        overhead_size: The size of `system` and `tools`, which counts toward a token trigger.
        count_tokens: Converts a `Size` to the model's tokens.
        default_thinking_turns: The turns that retain thinking if an edit has no `keep`; `None` for all.

    Returns:
        The edited messages, and a report for each edit that changed them.
    """
    reports = []
    for edit in edits:
        if edit["type"] == COMPACT:
            continue
        if edit["type"] == CLEAR_THINKING:
            edited_messages, cleared_count = _clear_thinking(
                messages, _get_retained_turn_count(edit, default_thinking_turns)
            )
            report = {"cleared_thinking_turns": cleared_count}
        else:
            edited_messages, cleared_count = _clear_tool_uses(messages, edit, overhead_size, count_tokens)
            report = {"cleared_tool_uses": cleared_count}
        if not cleared_count:
            continue
        cleared_tokens = max(
            0,
            count_tokens(_estimate_unshared_size(messages, edited_messages))
            - count_tokens(_estimate_unshared_size(edited_messages, messages)),
        )
        if cleared_tokens >= (edit.get("clear_at_least") or {}).get("value", 0):
            messages = edited_messages
            reports.append({"type": edit["type"], **report, "cleared_input_tokens": cleared_tokens})
    return messages, reports


def _estimate_unshared_size(messages: list[Json], other_messages: list[Json]) -> Size:
    """Estimate the `Size` of the blocks in `messages` that are not in `other_messages`.

    Subtracting two complete estimates would have too much sampling error.
    """
    shared_ids = set(map(id, _flatten_blocks(other_messages)))
    return estimate_messages_size(
        [{"content": [block for block in _flatten_blocks(messages) if id(block) not in shared_ids]}]
    )


def _flatten_blocks(messages: list[Json]) -> list[Json]:
    return [
        block
        for message in messages
        if isinstance(message.get("content"), list)
        for block in message["content"]
    ]


def _get_retained_turn_count(edit: Json, default: int | None) -> int | None:
    """Return the number of turns that retain their thinking under `edit`, or `None` for all turns."""
    keep = edit.get("keep")
    if keep is None:
        return default
    return None if keep == "all" else keep.get("value")


def _clear_thinking(messages: list[Json], retained_count: int | None) -> tuple[list[Json], int]:
    """Strip thinking from all but the last `retained_count` turns. Return `(messages, cleared_count)`.

    A tool loop is one turn: only a user message without tool results starts the next.
    """
    if retained_count is None:
        return messages, 0
    turn_starts: list[int] = []
    is_in_turn = False
    for index, message in enumerate(messages):
        if message["role"] == "user" and all(block["type"] != "tool_result" for block in get_blocks(message)):
            is_in_turn = False
        elif not is_in_turn and has_thinking(message):
            turn_starts.append(index)
            is_in_turn = True
    if len(turn_starts) <= retained_count:
        return messages, 0
    return strip_thinking(messages[: turn_starts[-retained_count]]) + messages[
        turn_starts[-retained_count] :
    ], len(turn_starts) - retained_count


def _clear_tool_uses(
    messages: list[Json], edit: Json, overhead_size: Size, count_tokens: TokenCounter
) -> tuple[list[Json], int]:
    pairs = _find_tool_pairs(messages)
    trigger = edit.get("trigger") or _DEFAULT_TRIGGER
    current_value = (
        len(pairs)
        if trigger["type"] == "tool_uses"
        else count_tokens(overhead_size + estimate_messages_size(messages))
    )
    if current_value <= trigger["value"]:
        return messages, 0
    excluded_names = set(edit.get("exclude_tools") or ())
    eligible = [(call, result) for call, result in pairs if call["name"] not in excluded_names]
    retained_count = (edit.get("keep") or {}).get("value", _DEFAULT_RETAINED_CALL_COUNT)
    pairs_to_clear = eligible[: max(0, len(eligible) - retained_count)]
    clear_inputs = edit.get("clear_tool_inputs") or ()
    # Blocks are matched by identity, because some upstreams reuse call IDs across turns.
    replacements = {id(result): {**result, "content": CLEARED_RESULT} for _, result in pairs_to_clear}
    replacements |= {
        id(call): {**call, "input": {}}
        for call, _ in pairs_to_clear
        if clear_inputs is True or call["name"] in clear_inputs
    }
    edited_messages = [
        {**message, "content": [replacements.get(id(block), block) for block in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]
    return edited_messages, len(pairs_to_clear)


def _find_tool_pairs(messages: list[Json]) -> list[tuple[Json, Json]]:
    """Return a `(tool_use, tool_result)` pair for each completed call in `messages`, in call order."""
    pairs_by_call_id: dict[str, list[Json]] = {}
    pairs: list[list[Json]] = []
    for message in messages:
        for block in get_blocks(message):
            if block["type"] == "tool_use":
                pairs.append([block])
                pairs_by_call_id[block["id"]] = pairs[-1]
            elif block["type"] == "tool_result" and block["tool_use_id"] in pairs_by_call_id:
                pairs_by_call_id[block["tool_use_id"]].append(block)
    return [(pair[0], pair[1]) for pair in pairs if len(pair) > 1]
