"""Validates a request and yields its problems in the order in which the API reports them."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from compactd.history import betas as beta
from compactd.history.compaction_blocks import (
    find_compaction_blocks,
    find_summary_blocks,
    get_active_messages,
    has_third_party_signature,
    is_null_block,
)
from compactd.history.context_edits import CLEAR_THINKING, COMPACT, find_compact_edit, get_context_edits
from compactd.history.cuts import is_assistant_turn_start
from compactd.history.message_order import (
    validate_last_turn,
    validate_system_messages,
    validate_tool_pairs,
    validate_unique_call_ids,
)
from compactd.history.messages import Json, get_blocks, is_blank_text, iter_blocks
from compactd.history.schema_validation import (
    Problem,
    build_coded_problem,
    build_missing_beta_problem,
    format_block_path,
    validate_schema,
)
from compactd.history.signing import Signer

MIN_TRIGGER_TOKENS = 50_000

_SIGNATURE_ERRORS = {
    "compaction_signature_invalid": (
        "the block's signature does not verify",
        "Send the block exactly as it was returned, to a server that has the key that signed it.",
    ),
    "compaction_content_mismatch": (
        "the block's `content` was changed after it was signed",
        "Send the block exactly as it was returned.",
    ),
    "compaction_tool_changes_mismatch": (
        "the block's `tool_changes` were changed after it was signed",
        "Send the block exactly as it was returned.",
    ),
}


class ValidationRules(NamedTuple):
    """The configuration for validating a request."""

    betas: Collection[str] | None = None
    """The request's betas. `None` means unknown, as for a saved body, and disables the beta checks."""
    signer: Signer | None = None
    """The verifier of compactd signatures. `None` disables verification."""
    is_native_upstream: bool = True
    """Whether the upstream implements the Messages API, and so verifies third-party signatures."""
    min_trigger: int = MIN_TRIGGER_TOKENS
    required_fields: tuple[str, ...] = ()
    check_tool_pairs: bool = True
    validated_count: int = 0
    """The number of leading messages that an earlier request validated. They contain no compaction block."""

    def lacks_betas(self, *names: str) -> bool:
        """Return whether `betas` is known and contains none of `names`."""
        return self.betas is not None and not any(name in self.betas for name in names)


def validate_request(body: Any, rules: ValidationRules) -> Iterator[Problem]:
    """Yield every problem of the request `body` under `rules`, or only schema problems if it is malformed."""
    is_malformed = False
    for problem in validate_schema(body, rules.required_fields, rules.validated_count):
        is_malformed |= problem.rule != "extra"
        yield problem
    if is_malformed:
        return
    if body.get("thread") is not None:
        fix = "Send the complete conversation in `messages`, without `thread`."
        yield build_coded_problem(
            "thread_unsupported_request", "thread", "the `thread` parameter is not supported", fix
        )
    messages = body["messages"]
    all_entries = find_compaction_blocks(messages, rules.validated_count)
    blocks = [entry for entry in all_entries if not is_null_block(entry[2])]
    signed_blocks = [
        entry
        for entry in blocks
        if entry[2].get("signature") is not None or rules.lacks_betas(beta.THRESHOLD)
    ]
    yield from _validate_betas(body, blocks, rules)
    yield from _validate_parameters(body, bool(signed_blocks), rules.min_trigger)
    if blocks:
        yield from _validate_block_positions(messages, blocks, signed_blocks)
        yield from _validate_signatures(signed_blocks, rules)
    active_messages = get_active_messages(messages) if all_entries else messages
    if body.get("compaction"):
        yield from _validate_summary_input(active_messages, messages)
    elif not active_messages:
        yield Problem("empty", "messages", "at least one message is required")
    start = blocks[-1][0] if blocks else 0
    yield from validate_system_messages(body, start, rules.lacks_betas)
    if rules.check_tool_pairs:
        yield from validate_tool_pairs(
            messages, max(start, _find_last_assistant_turn(messages[: rules.validated_count]))
        )


def _find_last_assistant_turn(messages: list[Json]) -> int:
    return next(
        (index for index in range(len(messages) - 1, 0, -1) if is_assistant_turn_start(messages, index)), 0
    )


def _validate_betas(
    body: Json, blocks: list[tuple[int, int, Json]], rules: ValidationRules
) -> Iterator[Problem]:
    if body.get("compaction") and rules.lacks_betas(beta.ON_DEMAND):
        yield build_missing_beta_problem("compaction", beta.ON_DEMAND)
    for index, edit in enumerate(get_context_edits(body)):
        required_beta = beta.THRESHOLD if edit["type"] == COMPACT else beta.CONTEXT_EDITING
        if rules.lacks_betas(required_beta):
            yield build_missing_beta_problem(f"context_management.edits.{index}", required_beta)
    for index, block_index, block in blocks:
        if block.get("signature") is not None and rules.lacks_betas(beta.ON_DEMAND):
            yield build_missing_beta_problem(format_block_path(index, block_index), beta.ON_DEMAND)
        elif rules.lacks_betas(beta.ON_DEMAND, beta.THRESHOLD):
            alternatives = f"{beta.THRESHOLD} (or {beta.ON_DEMAND}, with the block's signature)"
            yield build_missing_beta_problem(format_block_path(index, block_index), alternatives)


def _validate_parameters(body: Json, has_signed_block: bool, min_trigger: int) -> Iterator[Problem]:
    output_config = body.get("output_config") or {}
    has_remaining = (output_config.get("task_budget") or {}).get("remaining") is not None
    if body.get("compaction"):
        conflicts_by_path = {
            "context_management": body.get("context_management") is not None,
            "stop_sequences": bool(body.get("stop_sequences")),
            "output_config.format": output_config.get("format") is not None,
            "tool_choice": (body.get("tool_choice") or {}).get("type") in ("any", "tool"),
            "output_config.task_budget.remaining": has_remaining,
        }
        for path in filter(conflicts_by_path.get, conflicts_by_path):
            yield Problem("conflict", path, "cannot be used with `compaction`", f"Remove `{path}`.")
    elif has_signed_block:
        conflict_message = "cannot be used with a signed compaction block"
        if find_compact_edit(body):
            fix = "Remove the edit and continue to use on-demand compaction."
            yield Problem("conflict", "context_management.edits", f"`{COMPACT}` {conflict_message}", fix)
        if has_remaining:
            yield Problem(
                "conflict", "output_config.task_budget.remaining", conflict_message, "Remove `remaining`."
            )
    seen_types = set()
    for index, edit in enumerate(get_context_edits(body)):
        path = f"context_management.edits.{index}"
        if edit["type"] in seen_types:
            yield Problem("edit", path, f"duplicate edit type `{edit['type']}`", "Remove the duplicate.")
        elif edit["type"] == CLEAR_THINKING and index:
            fix = f"Move it from index {index} to index 0."
            yield Problem("edit", path, f"`{CLEAR_THINKING}` must be the first edit", fix)
        elif edit["type"] == COMPACT and edit.get("trigger") and edit["trigger"]["value"] < min_trigger:
            fix = "Increase the value, or lower the gateway's --min-trigger."
            message = f"must be at least {min_trigger} tokens, got {edit['trigger']['value']}"
            yield Problem("edit", f"{path}.trigger.value", message, fix)
        seen_types.add(edit["type"])


def _validate_block_positions(
    messages: list[Json], blocks: list[tuple[int, int, Json]], signed_blocks: list[tuple[int, int, Json]]
) -> Iterator[Problem]:
    if signed_blocks:
        for index, block_index, _ in blocks[1:]:
            message = "a request with a signed compaction block may contain only one block"
            fix = "Keep only the latest block, which replaces the earlier ones."
            yield build_coded_problem(
                "compaction_block_ambiguous", format_block_path(index, block_index), message, fix
            )
    first_block = next(block for block in iter_blocks(messages) if not is_null_block(block))
    signed_positions = {(index, block_index) for index, block_index, _ in signed_blocks}
    for index, block_index, block in blocks:
        if messages[index]["role"] == "system":
            message = "a compaction block is not valid in a system message"
        elif (index, block_index) in signed_positions and block is not first_block:
            message = "a signed compaction block must be the first block of the first message"
        else:
            continue
        fix = "Make it the first block, and remove the messages that it summarizes."
        yield build_coded_problem(
            "compaction_block_misplaced", format_block_path(index, block_index), message, fix
        )


def _validate_signatures(
    signed_blocks: list[tuple[int, int, Json]], rules: ValidationRules
) -> Iterator[Problem]:
    for index, block_index, block in signed_blocks:
        path = format_block_path(index, block_index)
        if block.get("signature") is None:
            fix = f"Send the block unchanged. An unsigned block requires anthropic-beta: {beta.THRESHOLD}."
            yield build_coded_problem(
                "compaction_signature_invalid", path, "the compaction block has no `signature`", fix
            )
            continue
        if has_third_party_signature(block):
            error_code = (
                None if rules.is_native_upstream and block["signature"] else "compaction_signature_invalid"
            )
        else:
            error_code = rules.signer.find_signature_error(block) if rules.signer else None
        if not error_code and block.get("content") is None:
            error_code = "compaction_content_mismatch"
        if error_code:
            yield build_coded_problem(error_code, path, *_SIGNATURE_ERRORS[error_code])


def validate_claude_constraints(messages: list[Json]) -> Iterator[Problem]:
    """Yield the problems in `messages` that only the Claude API rejects. The gateway skips these checks."""
    start = max((index for index, _, _ in find_summary_blocks(messages)), default=0)
    for index in range(start, len(messages)):
        message = messages[index]
        blocks = get_blocks(message)
        is_prefill = index == len(messages) - 1 and message["role"] == "assistant"
        if not (blocks or is_prefill or message.get("output_config")):
            yield Problem(
                "blank", f"messages.{index}", "the Claude API rejects empty `content`", "Remove the message."
            )
        for block_index in (block_index for block_index, block in enumerate(blocks) if is_blank_text(block)):
            yield Problem(
                "blank",
                format_block_path(index, block_index),
                "the Claude API rejects a whitespace-only `text` block",
                "Remove the block.",
            )
    yield from validate_unique_call_ids(messages, start)


def has_content(messages: list[Json]) -> bool:
    """Return whether a user or assistant message in `messages` has a non-blank block."""
    dialogue_blocks = iter_blocks(message for message in messages if message["role"] != "system")
    return not all(map(is_blank_text, dialogue_blocks))


def _validate_summary_input(active_messages: list[Json], messages: list[Json]) -> Iterator[Problem]:
    if not has_content(active_messages):
        fix = "Send at least one user or assistant message."
        yield build_coded_problem(
            "compaction_nothing_to_summarize",
            "messages",
            "nothing to summarize: no user or assistant message has content",
            fix,
        )
    elif problem := validate_last_turn(messages):
        yield problem
