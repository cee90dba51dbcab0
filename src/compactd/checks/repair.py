"""Repair of the problems that have an unambiguous fix. Signed fields are never modified."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import is_
from typing import Any, cast

from compactd.apis.block_builders import build_missing_tool_result, build_reminder_block
from compactd.checks.findings import (
    MISPLACED_BLOCK_RULE,
    STALE_THINKING_RULE,
    check_conversation,
    check_request_body,
)
from compactd.checks.lenient_parser import BLOCK_KEYS, MAX_DISPLAYED_KEY_CHARS, replace_malformed_parts
from compactd.checks.source_mapping import convert_to_source_format, get_source_path
from compactd.errors import CompactdError
from compactd.formats import Conversation, FileFormat, conversation_from
from compactd.history import betas as beta
from compactd.history.compaction_blocks import (
    build_block_message,
    find_compaction_blocks,
    find_summary_blocks,
    has_third_party_signature,
    strip_thinking,
)
from compactd.history.context_edits import CLEAR_THINKING, COMPACT, get_context_edits
from compactd.history.cuts import compute_resolved_flags, find_pending_calls
from compactd.history.framing import frame_summary
from compactd.history.messages import (
    Json,
    build_text_block,
    encode_json,
    generate_id,
    get_blocks,
    is_blank_text,
    iter_blocks,
    normalize_content,
    omit_keys,
)
from compactd.history.request_validation import ValidationRules, validate_request
from compactd.history.schema_validation import Problem
from compactd.history.signing import Signer

# If either of two betas is sufficient, the less restrictive one is listed first.
_BETAS = (
    beta.THRESHOLD,
    beta.ON_DEMAND,
    beta.CONTEXT_EDITING,
    beta.SYSTEM_CLEAR_AT,
    beta.TOOL_CHANGES,
    beta.INLINE_TOOLS,
)
_PLACEMENT_RULES = (MISPLACED_BLOCK_RULE, "compaction_block_ambiguous")
_ATTACHMENT_TYPES = ("image", "document", "search_result")
_PENDING_CALL_WARNING = (
    "The last assistant message has a pending tool call. Add its result before sending the request."
)


@dataclass(frozen=True)
class RepairResult:
    """The repaired JSON, descriptions of the changes, and the remaining problems."""

    value: Any
    changes: list[str]
    remaining_problems: list[Problem]
    """The unfixed problems, with paths in `value`."""

    def is_fixed(self, problem: Problem) -> bool:
        """Return whether `problem` was fixed, comparing by rule and message because repairs change paths."""
        return (problem.rule, problem.message) not in self._remaining_keys

    @cached_property
    def _remaining_keys(self) -> set[tuple[str, str]]:
        return {(problem.rule, problem.message) for problem in self.remaining_problems}

    def format_report(self) -> list[str]:
        """Return one line per change and per remaining problem."""
        remaining_lines = [
            f"Not fixed: {problem.to_api_error().message}" for problem in self.remaining_problems
        ]
        return [*self.changes, *remaining_lines] or ["Nothing to fix."]


def repair_conversation(
    conversation: Conversation,
    signer: Signer | None,
    betas: Sequence[str] = (),
    summarized_count: int = 0,
    *,
    allow_pending_calls: bool = False,
) -> RepairResult:
    """Repair `conversation`, and return the result in its source format.

    Args:
        conversation: The conversation to repair. It is not modified.
        signer: Verifies compactd signatures, if given.
        betas: If not empty, overrides the betas that the file declares.
        summarized_count: The number of leading messages to drop because the compaction block replaces them.
        allow_pending_calls: Add no error results for the last assistant message's calls, unless user input
            follows them.
    """
    repairer = _Repairer(conversation, signer, betas or conversation.betas)
    repairer.remove_unknown_keys()
    # The other repairs require a valid schema, and the intended value of a malformed part is unknown.
    if not replace_malformed_parts(repairer.body)[1]:
        if not betas:
            repairer.add_betas()
        repairer.move_block_to_start(summarized_count)
        repairer.repair_parameters()
        repairer.remove_stale_thinking()
        repairer.remove_blank_content()
        repairer.rename_duplicate_calls()
        repairer.repair_tool_pairs(allow_pending_calls)
    elif summarized_count:
        repairer.changes.append("No message was dropped: repair the malformed parts, then retry.")
    value = convert_to_source_format(conversation, repairer.body)
    if tuple(repairer.betas) != tuple(betas or conversation.betas):
        value = _set_betas(value, conversation.kind, repairer.betas)
    return RepairResult(
        value, repairer.changes, check_conversation(conversation_from(value), signer, betas).problems
    )


def repair_compacted_request(request: Json, signer: Signer | None) -> tuple[Json, list[str]]:
    """Repair the compacted `request`, and return it with report lines for the user.

    A final pending tool call gets no result, since only the caller can supply it.
    """
    repair = repair_conversation(conversation_from(request), signer, allow_pending_calls=True)
    unfixed_problems = [problem for problem in repair.remaining_problems if problem.rule != "unanswered_call"]
    report_lines = []
    if repair.changes or unfixed_problems:
        report_lines = [
            "The compacted request had problems:",
            *replace(repair, remaining_problems=unfixed_problems).format_report(),
        ]
    return repair.value, report_lines if unfixed_problems == repair.remaining_problems else [
        *report_lines,
        _PENDING_CALL_WARNING,
    ]


def _set_betas(value: Json, file_format: FileFormat, betas: Sequence[str]) -> Json:
    if file_format is FileFormat.SNAPSHOT:
        return {**value, "beta": list(betas) if isinstance(value["beta"], list) else ",".join(betas)}
    return {**value, "betas" if value.get("betas") else "anthropic_beta": list(betas)}


class _Repairer:
    def __init__(self, conversation: Conversation, signer: Signer | None, betas: Sequence[str]) -> None:
        self.body = conversation.body
        self.betas = betas
        self.changes: list[str] = []
        self._conversation = conversation
        self._signer = signer
        self._checked_body: Json | None = None
        self._cached_problems: list[Problem] = []
        self._paths_by_block_id = {
            id(block): f"messages.{index}.content.{block_index}"
            for index, message in enumerate(self._messages)
            if isinstance(message, dict) and isinstance(message.get("content"), list)
            for block_index, block in enumerate(message["content"])
        }

    @property
    def _messages(self) -> list[Any]:
        return cast(list[Any], self.body["messages"])

    def _set_messages(self, messages: list[Json]) -> None:
        if len(messages) != len(self._messages) or not all(map(is_, messages, self._messages)):
            self.body = {**self.body, "messages": messages}

    def _get_problems(self, *rules: str) -> list[Problem]:
        # Most repairs change nothing, so the problems are cached until `body` is replaced.
        if self._checked_body is not self.body:
            self._cached_problems = check_request_body(
                self._conversation, self.body, self._signer, self.betas
            ).problems
            self._checked_body = self.body
        return [problem for problem in self._cached_problems if problem.rule in rules]

    def _resolve_problem_path(self, problem: Problem) -> tuple[int, Json]:
        _, index, _, block_index, *_ = problem.path.split(".")
        return int(index), self._messages[int(index)]["content"][int(block_index)]

    def _record_change(self, block: Json, description: str) -> None:
        """Append `description` to `changes`, prefixed with the path of `block` in the input."""
        path = get_source_path(self._conversation, self._paths_by_block_id[id(block)])
        self.changes.append(f"{path or 'block'}: {description}.")

    def _replace_blocks(self, replacements: dict[int, list[Json]]) -> None:
        """Apply `replacements`, which is keyed by block `id()`, and drop messages that become empty."""
        messages = []
        for message in self._messages:
            blocks = message.get("content") if isinstance(message, dict) else None
            if not isinstance(blocks, list) or replacements.keys().isdisjoint(map(id, blocks)):
                messages.append(message)
            elif content := [
                new_block for block in blocks for new_block in replacements.get(id(block), [block])
            ]:
                messages.append({**message, "content": content})
        self._set_messages(messages)

    def remove_unknown_keys(self) -> None:
        replacements: dict[int, list[Json]] = {}
        for problem in self._get_problems("extra"):
            if (
                problem.path.split(".")[4:5] == ["compaction"]
                and id(block := self._resolve_problem_path(problem)[1]) not in replacements
            ):
                unknown_keys = omit_keys(block, *BLOCK_KEYS)
                cleaned_block = omit_keys(block, *unknown_keys)
                replacements[id(block)] = [cleaned_block]
                self._paths_by_block_id[id(cleaned_block)] = self._paths_by_block_id[id(block)]
                self._record_change(
                    block,
                    "removed " + ", ".join(f"`{key[:MAX_DISPLAYED_KEY_CHARS]}`" for key in unknown_keys),
                )
        self._replace_blocks(replacements)

    def add_betas(self) -> None:
        """Add each beta name that resolves a `beta` problem, unless the file declares no betas."""
        problem_count = self._count_beta_problems(self.betas) if self.betas else 0
        for name in _BETAS:
            if (
                problem_count
                and (new_problem_count := self._count_beta_problems([*self.betas, name])) < problem_count
            ):
                # A snapshot declares the beta of its block, and a signed block does not require the threshold
                # beta.
                if name == beta.ON_DEMAND and self._conversation.kind is FileFormat.SNAPSHOT:
                    self.betas = [other_name for other_name in self.betas if other_name != beta.THRESHOLD]
                self.betas = [*self.betas, name]
                problem_count = new_problem_count
                self._checked_body = None
                self.changes.append(f"Set the beta {name}.")

    def _count_beta_problems(self, betas: Sequence[str]) -> int:
        """Return the number of request parts that require a beta not in `betas`."""
        return sum(
            problem.rule == "beta"
            for problem in validate_request(self.body, ValidationRules(betas, check_tool_pairs=False))
        )

    def move_block_to_start(self, summarized_count: int) -> None:
        blocks = find_summary_blocks(self._messages)
        if summarized_count and (not blocks or self._conversation.translation):
            raise CompactdError(
                f"Cannot drop {summarized_count} messages (--summarized): no compaction block replaces them."
            )
        if not summarized_count and not self._get_problems(*_PLACEMENT_RULES):
            return
        index, block_index, latest_block = blocks[-1]
        replacements = self._build_older_block_replacements(blocks)
        if summarized_count:
            # A leading message that contains only the block is not counted in `summarized_count`.
            start = (
                summarized_count + 1
                if index == 0 and len(self._messages[0]["content"]) == 1
                else summarized_count
            )
            if start > len(self._messages):
                message_count = len(self._messages) - (start - summarized_count)
                raise CompactdError(
                    f"Cannot drop {summarized_count} messages: the conversation has only {message_count}."
                )
            self._set_messages(self._messages[start:])
        self._replace_blocks({**replacements, id(latest_block): []})
        self._set_messages([build_block_message(latest_block), *self._messages])
        if summarized_count:
            self._record_change(
                latest_block, f"replaced the first {summarized_count} of the messages with this block"
            )
        elif index or block_index:
            self._record_change(latest_block, "moved this block first and kept every message")
            if has_third_party_signature(latest_block):
                self._strip_thinking(1)

    def _build_older_block_replacements(self, blocks: list[tuple[int, int, Json]]) -> dict[int, list[Json]]:
        """Return replacements for `blocks[:-1]`. A block adjacent to `blocks[-1]` is converted to text."""
        replacements: dict[int, list[Json]] = {}
        last_index, _, last_block = blocks[-1]
        for index, _, block in blocks[:-1]:
            if last_index - index <= 1 and block.get("content") not in (None, last_block.get("content")):
                replacements[id(block)] = [build_text_block(frame_summary(block["content"]))]
                self._record_change(
                    block, "converted this block to text, since it may be newer than the adjacent block"
                )
            else:
                replacements[id(block)] = []
                self._record_change(block, "removed this block, which the latest block supersedes")
        return replacements

    def repair_parameters(self) -> None:
        for problem in self._get_problems("conflict"):
            if problem.path == "context_management.edits":
                self._update_edits(
                    lambda edits: [edit for edit in edits if edit["type"] != COMPACT], f"removed `{COMPACT}`"
                )
            else:
                self.body = _remove_json_path(self.body, problem.path.split("."))
                self.changes.append(f"{problem.path}: removed, since it {problem.message}.")
        self._update_edits(_normalize_edits, f"listed each edit once, `{CLEAR_THINKING}` first")
        # A request that continues a thread omits its history, so only a new `thread` can be removed.
        if self.body.get("thread") == {"type": "create"}:
            self.body = omit_keys(self.body, "thread")
            self.changes.append("thread: removed.")

    def _update_edits(self, transform: Callable[[list[Json]], list[Json]], description: str) -> None:
        if (edits := transform(get_context_edits(self.body))) != get_context_edits(self.body):
            self.body = {**self.body, "context_management": {"edits": edits}}
            self.changes.append(f"context_management.edits: {description}.")

    def remove_stale_thinking(self) -> None:
        for problem in self._get_problems(STALE_THINKING_RULE):
            index = self._resolve_problem_path(problem)[0]
            self._strip_thinking(
                max(message_index for message_index, _, _ in find_compaction_blocks(self._messages[:index]))
                + 1
            )

    def _strip_thinking(self, start: int) -> None:
        tail = strip_thinking(self._messages[start:])
        if tail != self._messages[start:]:
            self._set_messages([*self._messages[:start], *tail])
            self.changes.append("Removed the thinking after the block, which the compaction made stale.")

    def remove_blank_content(self) -> None:
        if blank_problems := self._get_problems("blank"):
            indexes = {int(problem.path.split(".")[1]) for problem in blank_problems}
            messages = []
            for index, message in enumerate(self._messages):
                if index not in indexes:
                    messages.append(message)
                elif content := [block for block in get_blocks(message) if not is_blank_text(block)]:
                    messages.append({**message, "content": content})
            self._set_messages(messages)
            self.changes.append(f"Removed blank text and empty messages, at {len(blank_problems)} locations.")

    def rename_duplicate_calls(self) -> None:
        """Assign a new ID to each duplicate tool call and to the results that follow it."""
        duplicate_block_ids = {
            id(self._resolve_problem_path(problem)[1]) for problem in self._get_problems("repeated_id")
        }
        new_ids: dict[str, str] = {}
        replacements: dict[int, list[Json]] = {}
        for block in iter_blocks(self._messages):
            if id(block) in duplicate_block_ids:
                new_ids[block["id"]] = generate_id("toolu")
                replacements[id(block)] = [{**block, "id": new_ids[block["id"]]}]
                self._record_change(
                    block,
                    "assigned a new ID to this call and its result, since an earlier call has the same ID",
                )
            elif block["type"] == "tool_result" and block["tool_use_id"] in new_ids:
                replacements[id(block)] = [{**block, "tool_use_id": new_ids[block["tool_use_id"]]}]
        self._paths_by_block_id |= {
            id(new_block): self._paths_by_block_id[old_block_id]
            for old_block_id, (new_block,) in replacements.items()
        }
        self._replace_blocks(replacements)

    def repair_tool_pairs(self, allow_pending_calls: bool) -> None:
        unanswered_ids = {
            self._resolve_problem_path(problem)[1]["id"] for problem in self._get_problems("unanswered_call")
        }
        misplaced_results: dict[str, Json] = {}
        replacements: dict[int, list[Json]] = {}
        for problem in self._get_problems("orphan_result", "late_result"):
            result = self._resolve_problem_path(problem)[1]
            call_id = result["tool_use_id"]
            if call_id not in misplaced_results and (
                problem.rule == "late_result" or call_id in unanswered_ids
            ):
                misplaced_results[call_id] = result
                replacements[id(result)] = []
                self._record_change(result, "moved this result to directly after its call")
            else:
                replacements[id(result)] = _convert_result_to_text(result)
                self._record_change(result, "converted this result to text, since it has no matching call")
        self._replace_blocks(replacements)
        # A result converted to text may now precede the other results of its turn.
        late_results = [
            self._resolve_problem_path(problem)[1] for problem in self._get_problems("late_result")
        ]
        misplaced_results |= {result["tool_use_id"]: result for result in late_results}
        self._replace_blocks({id(result): [] for result in late_results})
        has_pending_calls = allow_pending_calls and not compute_resolved_flags(self._messages)[-1]
        self._insert_results(
            misplaced_results, find_pending_calls(self._messages) if has_pending_calls else []
        )

    def _insert_results(self, misplaced_results: dict[str, Json], pending_calls: list[Json]) -> None:
        results: dict[int, list[Json]] = {}
        pending_ids = {call["id"] for call in pending_calls} - misplaced_results.keys()
        for problem in self._get_problems("unanswered_call"):
            index, call = self._resolve_problem_path(problem)
            if call["id"] in pending_ids:
                continue
            if call["id"] not in misplaced_results:
                self._record_change(call, "added an error result for this call")
            results.setdefault(index, []).append(
                misplaced_results.pop(call["id"], build_missing_tool_result(call["id"]))
            )
        messages: list[Json] = []
        results_to_insert: list[Json] = []
        for index, message in enumerate(self._messages):
            if results_to_insert and message["role"] == "user":
                message = {**message, "content": [*results_to_insert, *get_blocks(message)]}
                results_to_insert = []
            elif results_to_insert and (message["role"] == "system" or self._conversation.translation):
                # Only the Messages API merges consecutive assistant messages into one turn.
                messages.append({"role": "user", "content": results_to_insert})
                results_to_insert = []
            messages.append(message)
            results_to_insert = [*results_to_insert, *results.get(index, ())]
        self._set_messages(
            [*messages, {"role": "user", "content": results_to_insert}] if results_to_insert else messages
        )


def _convert_result_to_text(result: Json) -> list[Json]:
    content = normalize_content(result.get("content"))
    attachments = [block for block in content if block["type"] in _ATTACHMENT_TYPES]
    lines = [
        block["text"] if block["type"] == "text" else encode_json(block)
        for block in content
        if block["type"] not in _ATTACHMENT_TYPES
    ]
    heading = f"The result of an earlier tool call{', which failed' if result.get('is_error') else ''}:"
    return [build_reminder_block("\n".join([heading, *lines])), *attachments]


def _normalize_edits(edits: list[Json]) -> list[Json]:
    first_edits_by_type: dict[str, Json] = {}
    for edit in edits:
        first_edits_by_type.setdefault(edit["type"], edit)
    return sorted(first_edits_by_type.values(), key=lambda edit: edit["type"] != CLEAR_THINKING)


def _remove_json_path(value: Json, path_segments: list[str]) -> Json:
    key, *remaining_segments = path_segments
    return (
        {**value, key: _remove_json_path(value[key], remaining_segments)}
        if remaining_segments
        else omit_keys(value, key)
    )
