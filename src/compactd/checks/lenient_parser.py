"""Error-tolerant parsing of a request body, and lookup of its active summary.

The gateway rejects a body at the first malformed part. This module replaces each malformed part with a valid
placeholder at the same index, so that the other parts can still be displayed and checked.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from compactd.checks.compaction_item import find_compaction_item
from compactd.formats import Conversation
from compactd.history.compaction_blocks import find_summary_blocks
from compactd.history.framing import parse_summary_frame
from compactd.history.messages import (
    Json,
    build_text_block,
    encode_json,
    extract_text,
    get_blocks,
    normalize_content,
    omit_keys,
)
from compactd.history.request_schema import CompactionBlock
from compactd.history.schema_validation import Problem, validate_schema

MALFORMED_BLOCK_SIGNATURE = "[the block is malformed]"
BLOCK_KEYS = CompactionBlock.__struct_fields__
MAX_DISPLAYED_KEY_CHARS = 64


def replace_malformed_parts(body: Json) -> tuple[Json, list[Problem]]:
    """Return `body` with placeholders for its malformed parts, and the schema problems of those parts."""
    problems: list[Problem] = []
    while new_problems := list(validate_schema(body)):
        original_body = body
        messages = list(body["messages"])
        body = {**body, "messages": messages}
        for problem in new_problems:
            field, *path_segments = problem.path.split(".", 4)
            problems += _expand_unknown_key_problem(problem, original_body["messages"])
            if field != "messages":
                body = omit_keys(body, field)
            elif len(path_segments) < 3:
                messages[int(path_segments[0])] = _build_placeholder_message(
                    original_body["messages"][int(path_segments[0])]
                )
            else:
                index, block_index = int(path_segments[0]), int(path_segments[2])
                message = original_body["messages"][index]
                if messages[index] is message:
                    messages[index] = {**message, "content": list(message["content"])}
                messages[index]["content"][block_index] = _build_placeholder_block(
                    message["content"][block_index], message["role"]
                )
    return body, list(dict.fromkeys(problems))


def build_display_body(conversation: Conversation) -> Json:
    """Return `conversation.body` with placeholders, and with a compaction item's content as signature."""
    body, _ = replace_malformed_parts(conversation.body)
    if not (item := find_compaction_item(conversation)):
        return body
    messages = list(body["messages"])
    for index, _, block in find_summary_blocks(messages):
        blocks = get_blocks(messages[index])
        signed_blocks = [
            {**part, "signature": item.encrypted_content} if part is block else part for part in blocks
        ]
        messages[index] = {**messages[index], "content": signed_blocks}
    return {**body, "messages": messages}


def _expand_unknown_key_problem(problem: Problem, messages: list[Any]) -> list[Problem]:
    """Expand `problem` to one problem per unknown block key, since the gateway reports only the first."""
    match problem.rule, problem.path.split(".", 5):
        case "extra", ["messages", index, "content", block_index, "compaction", _] as path_segments:
            keys = omit_keys(messages[int(index)]["content"][int(block_index)], *BLOCK_KEYS)
            return [
                replace(problem, path=".".join([*path_segments[:5], key[:MAX_DISPLAYED_KEY_CHARS]]))
                for key in keys
            ]
    return [problem]


def _build_placeholder_message(message: Any) -> Json:
    role = "assistant" if isinstance(message, dict) and message.get("role") == "assistant" else "user"
    return {"role": role, "content": encode_json(message)}


def _build_placeholder_block(block: Any, role: str) -> Json:
    """Return a valid placeholder for `block`, preserving the compaction, tool call and tool result types."""
    match role, block:
        case _, {"type": "compaction"} if omit_keys(block, *BLOCK_KEYS):
            return {key: value for key, value in block.items() if key in BLOCK_KEYS}
        case _, {"type": "compaction"}:
            content = block.get("content")
            summary_text = content if content and isinstance(content, str) else encode_json(content)
            signature = None if block.get("signature") is None else MALFORMED_BLOCK_SIGNATURE
            return {"type": "compaction", "content": summary_text, "signature": signature}
        case "assistant", {"type": "tool_use", "id": str(call_id)} if call_id:
            return {"type": "tool_use", "id": call_id, "name": "malformed", "input": block}
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)} if call_id:
            return {
                "type": "tool_result",
                "tool_use_id": call_id,
                "content": encode_json(block.get("content")),
            }
    return build_text_block(encode_json(block))


class ActiveSummary(NamedTuple):
    """The summary in the model's input, from either a compaction block or framed text."""

    text: str
    block: Json | None
    message_index: int
    """The index of the message that contains the summary."""
    replaced_count: int
    """The number of preceding messages excluded from the model's input. Zero unless the block is unsigned."""
    sibling_blocks: list[Json]
    """The other blocks of that message that are included in the model's input."""


def find_active_summary(messages: list[Json]) -> ActiveSummary | None:
    """Return the effective summary in `messages`, or None."""
    if blocks := find_summary_blocks(messages):
        message_index, block_index, block = blocks[-1]
        replaced_count, offset = (message_index, block_index) if block.get("signature") is None else (0, 0)
        sibling_blocks = [part for part in messages[message_index]["content"][offset:] if part is not block]
        return ActiveSummary(block.get("content") or "", block, message_index, replaced_count, sibling_blocks)
    first_blocks = get_blocks(messages[0]) if messages and messages[0]["role"] == "user" else []
    if framed_summary := parse_summary_frame(extract_text(first_blocks[:1])):
        return ActiveSummary(
            framed_summary[0], None, 0, 0, [*normalize_content(framed_summary[1].strip()), *first_blocks[1:]]
        )
    return None
