"""Validation of a conversation against the gateway's rules, to predict request errors and state loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compactd.checks.compaction_item import find_compaction_item
from compactd.checks.lenient_parser import (
    MALFORMED_BLOCK_SIGNATURE,
    find_active_summary,
    replace_malformed_parts,
)
from compactd.checks.source_mapping import get_source_path, is_masked
from compactd.formats import Conversation, FileFormat
from compactd.formats.unknown_text import quote_name
from compactd.history import betas as beta
from compactd.history.compaction_blocks import (
    find_compaction_blocks,
    get_active_messages,
    has_third_party_signature,
    is_null_block,
)
from compactd.history.context_edits import find_compact_edit
from compactd.history.messages import THINKING_TYPES, Json, get_blocks
from compactd.history.request_validation import ValidationRules, validate_claude_constraints, validate_request
from compactd.history.schema_validation import Problem, format_block_path
from compactd.history.signing import Signer, is_compactd_signature, parse_key_id

STALE_THINKING_RULE = "stale_thinking"
UNDATED_THINKING_RULE = "undated_thinking"
MISPLACED_BLOCK_RULE = "compaction_block_misplaced"
_REMOVE_THINKING_FIX = "Remove the thinking blocks from the retained turns."
# These override the gateway's suggested fix where it has none, or where the `fix` command differs.
_FIXES_BY_RULE = {
    "extra": "Remove this key.",
    "empty": "Add a message.",
    "conflict": "Remove it from the request.",
    MISPLACED_BLOCK_RULE: (
        "Move it first, and drop only the messages that you know it summarizes. "
        "If another issuer signed it, remove the thinking that the move makes stale."
    ),
    "compaction_block_ambiguous": (
        "Keep only the last block. Convert an adjacent block to text, since it may be more recent."
    ),
    "orphan_result": "Move it directly after its call, if that has no result. Otherwise convert it to text.",
    "unanswered_call": "Insert its result directly after it, or an error result if there is none.",
    STALE_THINKING_RULE: "Remove all thinking after the block.",
}
_DEFAULT_FIX = "Change it to match the Messages API schema."


@dataclass(frozen=True, slots=True)
class CheckReport:
    """The problems found in a conversation, the skipped checks and the verified signatures."""

    problems: list[Problem]
    not_checked: list[Problem]
    verified: list[str]
    """The paths of the blocks and items with valid signatures."""


def check_conversation(
    conversation: Conversation, signer: Signer | None, betas: Sequence[str] = ()
) -> CheckReport:
    """Validate `conversation`, and report problems with paths in its source file.

    Args:
        conversation: The conversation to validate.
        signer: Verifies compactd signatures. If None, they are reported as not checked.
        betas: If not empty, overrides the betas that the file declares.
    """
    report = check_request_body(conversation, conversation.body, signer, betas or conversation.betas)

    def map_to_source_paths(found_problems: list[Problem]) -> list[Problem]:
        return [
            replace(problem, path=get_source_path(conversation, problem.path)) for problem in found_problems
        ]

    verified_paths = [get_source_path(conversation, path) for path in report.verified]
    source_report = CheckReport(
        map_to_source_paths(report.problems), map_to_source_paths(report.not_checked), verified_paths
    )
    if item := find_compaction_item(conversation):
        if reason := item.get_skip_reason(signer):
            source_report.not_checked.append(reason)
        elif signature_problem := item.verify_signature(signer):
            source_report.problems.insert(0, signature_problem)
        else:
            source_report.verified.append(item.path)
    return source_report


def check_request_body(
    conversation: Conversation, body: Json, signer: Signer | None, betas: Sequence[str]
) -> CheckReport:
    """Validate `body`, a version of `conversation.body`, and report problems with paths in `body`."""
    body, found_problems = replace_malformed_parts(body)
    is_malformed = any(problem.rule == "shape" for problem in found_problems)
    verifier = _LenientVerifier(signer)
    # Betas and thinking binding are specific to the Messages API, so other formats skip those checks.
    is_messages = conversation.translation is None
    found_problems += validate_request(
        body, ValidationRules((betas or None) if is_messages else None, verifier)
    )
    # Claude-specific rules do not apply to placeholders for malformed parts or to other APIs' formats.
    if not (is_malformed or conversation.translation or conversation.kind.is_response):
        found_problems += validate_claude_constraints(body["messages"])
    not_checked = []
    verified = []
    for index, block_index, block in find_compaction_blocks(body["messages"]):
        if not block.get("signature"):
            continue
        if reason := verifier.get_skip_reason(block):
            not_checked.append(Problem("signature", format_block_path(index, block_index), *reason))
        elif not verifier.find_signature_error(block):
            verified.append(format_block_path(index, block_index))
    if conversation.kind.is_response:
        # The tool calls in a response cannot have results yet.
        found_problems = [
            problem for problem in found_problems if problem.rule not in ("unanswered_call", "empty")
        ]
        found_problems += _find_response_problems(conversation, body["messages"])
    elif is_messages and not betas:
        not_checked += _find_required_betas(body)
    elif find_compaction_item(conversation):
        # An undecodable item translates to no messages, but is a valid request input.
        found_problems = [problem for problem in found_problems if problem.rule != "empty"]
    if conversation.kind is FileFormat.SNAPSHOT:
        found_problems += _find_snapshot_problems(conversation.source)
    if is_messages and not conversation.kind.is_log and (thinking := _find_stale_thinking(body["messages"])):
        (found_problems if thinking.rule == STALE_THINKING_RULE else not_checked).append(thinking)
    problems_with_fixes = [
        replace(problem, fix=_FIXES_BY_RULE.get(problem.rule) or problem.fix or _DEFAULT_FIX)
        for problem in found_problems
    ]
    return CheckReport(problems_with_fixes, not_checked, verified)


class _LenientVerifier(Signer):
    """A `Signer` that accepts unverifiable signatures, which the gateway would reject."""

    def __init__(self, signer: Signer | None) -> None:
        self._signer = signer

    def get_skip_reason(self, block: Json) -> tuple[str, str] | None:
        """Return `(reason, fix)` if the signature of `block` cannot be verified, otherwise None."""
        signature = block["signature"]
        if signature == MALFORMED_BLOCK_SIGNATURE:
            return "the signature of a malformed block", ""
        if is_masked(signature) or is_masked(block.get("encrypted_content")):
            return "the signature, because the block is masked", "Check and send the original file."
        if not is_compactd_signature(signature):
            return "the signature, which only its issuer can verify", ""
        if parse_key_id(signature) and not (self._signer and self._signer.has_signing_key(signature)):
            return (
                "the signature, whose signing key is not configured",
                "Add the key to COMPACTD_SIGNING_KEYS.",
            )
        return None

    def find_signature_error(self, block: Json) -> str | None:
        if self.get_skip_reason(block):
            return None
        return self._signer.find_signature_error(block) if self._signer else "compaction_signature_invalid"


def _find_required_betas(body: Json) -> Iterator[Problem]:
    """Yield a `Problem` for each beta header value that `body` requires, assuming it declares none."""
    fix = "Run the command again, and pass the request's betas with --beta."
    unsigned_paths = {
        format_block_path(index, block_index)
        for index, block_index, block in find_compaction_blocks(body["messages"])
        if not is_null_block(block) and block.get("signature") is None
    }
    seen_messages = set()
    for problem in validate_request(body, ValidationRules(betas=(), check_tool_pairs=False)):
        if problem.rule == "beta" and problem.message not in seen_messages:
            seen_messages.add(problem.message)
            if problem.path not in unsigned_paths:
                yield Problem("beta", problem.path, f"the beta: this {problem.message}", fix)
            elif not find_compact_edit(body):
                message = f"the beta: this block has no signature, which only {beta.THRESHOLD} allows"
                yield Problem("beta", problem.path, message, fix)


def _find_snapshot_problems(snapshot: Json) -> Iterator[Problem]:
    match snapshot.get("compaction_block"):
        case {"type": str(block_type)} if block_type != "compaction":
            fix = "Store the `compaction` block of the response here, or null."
            message = f"the block type is {quote_name(block_type)}, not `compaction`"
            yield Problem("shape", "compaction_block.type", message, fix)


def _find_response_problems(conversation: Conversation, messages: list[Json]) -> Iterator[Problem]:
    retry_fix = "Leave the history unchanged, and retry the request."
    if not (any(map(get_blocks, get_active_messages(messages))) or find_compaction_item(conversation)):
        message = "the response contains no summary, so using it as the history would lose the conversation"
        yield Problem("no_summary", "messages.0.content", message, retry_fix)
    elif conversation.kind is FileFormat.STREAM and not conversation.source.get("stop_reason"):
        yield Problem(
            "incomplete_stream", "stop_reason", "the stream was truncated before `stop_reason`", retry_fix
        )


def serialize_problem(problem: Problem) -> Json:
    """Serialize `problem` for `check --json`."""
    message = problem.message[:1].upper() + problem.message[1:]
    return {
        "path": problem.path,
        "rule": problem.rule,
        "code": problem.code,
        "message": message + ".",
        "fix": problem.fix,
    }


def _find_stale_thinking(messages: list[Json]) -> Problem | None:
    """Return a `Problem` if `messages` may retain thinking blocks generated before the summary.

    Claude binds thinking to the entire preceding context, and exempts only its on-demand summaries. Thinking
    blocks have no timestamp, so the rule is `STALE_THINKING_RULE` only if the file proves the order, and
    `UNDATED_THINKING_RULE` otherwise.
    """
    if (summary := find_active_summary(messages)) is None:
        return None
    summary_index = summary.message_index
    block = summary.block or {}
    thinking_blocks = list(_iter_thinking_blocks(messages, summary_index + 1, len(messages)))
    if not thinking_blocks:
        return None
    first_index, first_path, _ = thinking_blocks[0]
    if block.get("signature") is not None:
        if has_third_party_signature(block) and messages[summary_index + 1]["role"] == "system":
            message = "this thinking is stale if it was retained, since the tail starts with a system message"
            return Problem(UNDATED_THINKING_RULE, first_path, message, _REMOVE_THINKING_FIX)
        message = "thinking retained across a compactd summary is stale; it is dropped without an error"
        return (
            None if has_third_party_signature(block) else Problem(UNDATED_THINKING_RULE, first_path, message)
        )
    earlier_identities = {identity for _, _, identity in _iter_thinking_blocks(messages, 0, summary_index)}
    repeated_path = next(
        (path for _, path, identity in thinking_blocks if identity in earlier_identities), None
    )
    is_paused = get_blocks(messages[summary_index])[-1] is block
    # An assistant message should follow a paused summary. A user message means the client reinserted turns.
    intervening_roles = [message["role"] for message in messages[summary_index + 1 : first_index]]
    if repeated_path or (
        is_paused and intervening_roles[:1] == ["user"] and "assistant" not in intervening_roles
    ):
        message = "this turn was reinserted after a threshold summary, so its thinking is stale"
        return Problem(STALE_THINKING_RULE, repeated_path or first_path, message)
    if is_paused or not block:
        return Problem(
            UNDATED_THINKING_RULE,
            first_path,
            "this thinking is stale if it is older than the summary",
            _REMOVE_THINKING_FIX,
        )
    return None


def _iter_thinking_blocks(messages: list[Json], start: int, end: int) -> Iterator[tuple[int, str, object]]:
    """Yield `(message_index, path, identity)` for each thinking block in `messages[start:end]`."""
    for index in range(start, end):
        for block_index, block in enumerate(get_blocks(messages[index])):
            if block["type"] in THINKING_TYPES:
                thinking_text = block.get("thinking")
                signature = block.get("signature") or block.get("data")
                # Masked signatures are not unique, so such a block is identified only by its text.
                identity = (
                    object()
                    if is_masked(signature) and not thinking_text
                    else (thinking_text, str(signature))
                )
                yield index, format_block_path(index, block_index), identity
