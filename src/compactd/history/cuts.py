"""Finds the indexes at which a conversation can be cut without separating a tool call from its result."""

from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    get_blocks,
    is_tool_call,
    is_tool_result,
)

DEFAULT_KEEP_TURNS = 2


def find_cut_points(messages: list[Json], keep_turns: int) -> list[int]:
    """Return the valid cut indexes of `messages`, starting with the one that retains `keep_turns` turns.

    A turn is an assistant response with the preceding user text. A cut never separates a call from its
    result and is never 0, so a short conversation retains fewer turns or has no cut.
    """
    resolved_flags = compute_resolved_flags(messages)

    def is_valid_cut(index: int) -> bool:
        starts_tail = index == len(messages) or messages[index]["role"] != "system"
        return resolved_flags[index] and starts_tail and not ends_with_thinking_block(messages[index - 1])

    def find_last_valid_cut(index: int) -> int:
        return next((cut for cut in range(index, 0, -1) if is_valid_cut(cut)), 0)

    candidate_indexes = [len(messages)]
    if keep_turns and messages and messages[-1]["role"] != "assistant":
        candidate_indexes.append(_find_prompt_start(messages, len(messages)))
    reply_indexes = (
        index for index in range(len(messages) - 1, -1, -1) if is_assistant_turn_start(messages, index)
    )
    for _, reply_index in zip(range(keep_turns), reply_indexes, strict=False):
        candidate_indexes.append(_find_prompt_start(messages, reply_index))
    return sorted({find_last_valid_cut(index) for index in candidate_indexes} - {0})


def find_latest_turn_start(messages: list[Json]) -> int:
    """Return the start index of the trailing input in `messages`, including its tool results' calls."""
    start = len(messages)
    while start and messages[start - 1]["role"] != "assistant":
        start -= 1
    if any(block["type"] == "tool_result" for message in messages[start:] for block in get_blocks(message)):
        while start and messages[start - 1]["role"] == "assistant":
            start -= 1
    return start


def is_assistant_turn_start(messages: list[Json], index: int) -> bool:
    """Return whether `messages[index]` is the first message of an assistant turn."""
    return messages[index]["role"] == "assistant" and (
        index == 0 or messages[index - 1]["role"] != "assistant"
    )


def _find_prompt_start(messages: list[Json], reply_index: int) -> int:
    """Return the index of the first user input between the previous assistant turn and `reply_index`.

    Tool results do not count as user input. The default is `reply_index`.
    """
    start = reply_index
    for index in range(reply_index - 1, -1, -1):
        message = messages[index]
        if message["role"] == "assistant":
            break
        if message["role"] == "user" and any(block["type"] != "tool_result" for block in get_blocks(message)):
            start = index
    return start


def update_pending_calls(pending_call_ids: set[str], call_id: str, result: Json) -> None:
    """Remove `call_id` from `pending_call_ids`, or add it if the `status` of `result` is `running`."""
    if result.get("status") == "running":
        pending_call_ids.add(call_id)
    else:
        pending_call_ids.discard(call_id)


def compute_resolved_flags(messages: list[Json]) -> list[bool]:
    """Return, for each index from 0 to `len(messages)`, whether no tool call before it is pending."""
    pending_call_ids: set[str] = set()
    abandonable_ids: set[str] = set()
    resolved_flags = [True]
    for message in messages:
        blocks = get_blocks(message)
        if message["role"] == "user" and blocks and blocks[0]["type"] != "tool_result":
            # A user message without leading results abandons the calls that have no result yet.
            pending_call_ids -= abandonable_ids
            abandonable_ids.clear()
        for block in blocks:
            if is_tool_call(block):
                pending_call_ids.add(block["id"])
                abandonable_ids.add(block["id"])
            elif is_tool_result(block):
                update_pending_calls(pending_call_ids, block["tool_use_id"], block)
                abandonable_ids.discard(block["tool_use_id"])
        resolved_flags.append(not pending_call_ids)
    return resolved_flags


def find_pending_calls(messages: list[Json]) -> list[Json]:
    """Return the client and server tool calls without a result in the last assistant turn of `messages`."""
    resolved_ids: set[str] = set()
    calls: list[Json] = []
    is_in_turn = False
    for message in reversed(messages):
        if is_in_turn and message["role"] != "assistant":
            break
        is_in_turn = message["role"] == "assistant"
        for block in reversed(get_blocks(message)):
            if is_tool_result(block):
                resolved_ids.add(block["tool_use_id"])
            elif is_tool_call(block) and block["id"] not in resolved_ids:
                calls.append(block)
    return calls[::-1]


def ends_with_thinking_block(message: Json) -> bool:
    """Return whether the last block of `message` is a thinking block."""
    blocks = get_blocks(message)
    return bool(blocks) and blocks[-1]["type"] in THINKING_TYPES
