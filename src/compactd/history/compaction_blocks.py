"""Finds the active compaction block in a history and renders it as model input."""

from collections.abc import Sequence
from itertools import takewhile

from compactd.history.framing import frame_summary
from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    build_text_block,
    count_assistant_messages,
    extract_text,
    get_blocks,
    omit_keys,
)
from compactd.history.signing import is_compactd_signature


def find_compaction_blocks(messages: list[Json], start: int = 0) -> list[tuple[int, int, Json]]:
    """Return `(message_index, block_index, block)` for each compaction block, including null blocks."""
    return [
        (index, block_index, block)
        for index, message in enumerate(messages[start:], start)
        if type(content := message.get("content")) is list
        for block_index, block in enumerate(content)
        if block["type"] == "compaction"
    ]


def is_null_block(block: Json) -> bool:
    """Return whether `block` is the empty block that a failed threshold compaction produces."""
    return block["type"] == "compaction" and block.get("content") is None and block.get("signature") is None


def find_summary_blocks(messages: list[Json]) -> list[tuple[int, int, Json]]:
    """Return `(message_index, block_index, block)` for each non-null compaction block."""
    return [entry for entry in find_compaction_blocks(messages) if not is_null_block(entry[2])]


def has_third_party_signature(block: Json) -> bool:
    """Return whether `block` has a signature that is not in compactd's format."""
    signature = block.get("signature")
    return signature is not None and not is_compactd_signature(signature)


def build_block_message(block: Json) -> Json:
    """Return an assistant message that contains only `block`."""
    return {"role": "assistant", "content": [block]}


def build_summary_block(summary: str | None, tool_changes: list[Json] | None = None) -> Json:
    """Return an unsigned compaction block with `summary` as its content."""
    return {
        "type": "compaction",
        "content": summary,
        **({"tool_changes": tool_changes} if tool_changes else {}),
    }


def get_active_messages(messages: list[Json], search_start: int = 0) -> list[Json]:
    """Return `messages` from the last non-null compaction block onward, without null blocks.

    The messages before index `search_start` must contain no compaction block.
    """
    entries = find_compaction_blocks(messages, search_start)
    if not entries:
        return messages
    summary_positions = (entry[:2] for entry in reversed(entries) if not is_null_block(entry[2]))
    start, first_block_index = next(summary_positions, (0, 0))
    indexes_with_blocks = {index for index, _, _ in entries}
    active_messages = []
    for index in range(start, len(messages)):
        message = messages[index]
        if index not in indexes_with_blocks:
            active_messages.append(message)
            continue
        blocks = message["content"][first_block_index:] if index == start else message["content"]
        if content := [block for block in blocks if not is_null_block(block)]:
            active_messages.append({**message, "content": content})
    return active_messages


def get_leading_block(active_messages: list[Json]) -> Json | None:
    """Return the first block of `active_messages` if it is a compaction block, otherwise `None`."""
    first_blocks = get_blocks(active_messages[0])[:1] if active_messages else []
    return first_blocks[0] if first_blocks and first_blocks[0]["type"] == "compaction" else None


def ends_with_compaction_block(messages: list[Json]) -> bool:
    """Return whether the last non-system message ends with a compaction block."""
    last_blocks = next(
        (get_blocks(message) for message in reversed(messages) if message["role"] != "system"), []
    )
    return bool(last_blocks) and last_blocks[-1]["type"] == "compaction"


def count_failed_compactions(messages: list[Json]) -> tuple[int, int]:
    """Return the number of trailing null blocks in `messages`, and of assistant messages after the last."""
    latest_first = reversed(find_compaction_blocks(messages))
    failure_indexes = [
        index for index, _, _ in takewhile(lambda entry: is_null_block(entry[2]), latest_first)
    ]
    reply_count = count_assistant_messages(messages[failure_indexes[0] + 1 :]) if failure_indexes else 0
    return len(failure_indexes), reply_count


def render_leading_block(active_messages: list[Json], prefix_blocks: Sequence[Json] = ()) -> list[Json]:
    """Return `active_messages` with the leading compaction block converted to user text.

    `prefix_blocks` are inserted before the summary. The block's tool changes become a system message.
    """
    block = get_leading_block(active_messages)
    if block is None:
        return active_messages
    summary = build_text_block(frame_summary(block["content"]))
    if block.get("cache_control"):
        summary["cache_control"] = block["cache_control"]
    first_message = active_messages[0]
    remaining_blocks = first_message["content"][1:]
    if first_message["role"] == "user" or not remaining_blocks:
        head = [{"role": "user", "content": [*prefix_blocks, summary, *remaining_blocks]}]
    else:
        head = [
            {"role": "user", "content": [*prefix_blocks, summary]},
            {**first_message, "content": remaining_blocks},
        ]
    changes = block.get("tool_changes")
    system_message = {"role": "system", "content": changes} if changes else None
    return insert_system_message([*head, *active_messages[1:]], system_message)


def insert_system_message(messages: list[Json], system_message: Json | None) -> list[Json]:
    """Insert `system_message` at the first valid index after the summary, merging with one at that index."""
    if system_message is None:
        return messages
    non_user_indexes = (
        index for index, message in enumerate(messages) if index and message["role"] != "user"
    )
    insert_index = next(non_user_indexes, len(messages))
    before, after = messages[:insert_index], messages[insert_index:]
    existing = after.pop(0) if after and after[0]["role"] == "system" else {}
    if existing.get("clear_at") == "next_user_message" and extract_text(system_message["content"]):
        # `clear_at` would also clear the inserted text. If it has already applied, keep only tool changes.
        is_cleared = any(message["role"] == "user" for message in after)
        content = [block for block in get_blocks(existing) if not is_cleared or block["type"] != "text"]
        existing = {**omit_keys(existing, "clear_at"), "content": content}
    return [
        *before,
        {**system_message, **existing, "content": [*system_message["content"], *get_blocks(existing)]},
        *after,
    ]


def has_thinking(message: Json) -> bool:
    """Return whether `message` is an assistant message with a thinking block."""
    return message["role"] == "assistant" and any(
        block["type"] in THINKING_TYPES for block in get_blocks(message)
    )


def strip_thinking(messages: list[Json]) -> list[Json]:
    """Return `messages` without thinking blocks, omitting messages that become empty."""
    stripped_messages = []
    for message in messages:
        if not has_thinking(message):
            stripped_messages.append(message)
        elif content := [block for block in message["content"] if block["type"] not in THINKING_TYPES]:
            stripped_messages.append({**message, "content": content})
    return stripped_messages
