"""Derives the progress lines of the current state: commits, edits, checks and the plan."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile

from compactd.record.extract.actions import is_commit, is_stale_action
from compactd.record.extract.code_edits import is_source_file
from compactd.record.layout import BRANCH_PREFIX, OUTDATED_MARK, UNCOMMITTED_PREFIX
from compactd.record.models.facts import (
    Action,
    CallOutcome,
    CallPurpose,
    ConversationFacts,
    DialogueMessage,
    FileState,
    RequestStatus,
)
from compactd.record.text.sentences import truncate_line

_PUSH = re.compile(r"\bgit (?:-[Cc] \S+ )*push\b")

_MAX_COMMIT_CHARS = 150
_MAX_CALL_CHARS = 60
_MAX_LISTED_CALLS = 4
_MAX_FILE_LIST_CHARS = 120


def find_last_check_action(actions: list[Action]) -> Action | None:
    """Return the last of `actions` whose purpose is `CallPurpose.CHECK`, or `None`."""
    return next((action for action in reversed(actions) if action.purpose is CallPurpose.CHECK), None)


def format_repository_state(files: FileState, actions: list[Action]) -> Iterator[str]:
    """Yield lines for the last commit, the uncommitted files, the branch and the last check."""
    is_branch_in_commit_line = False
    if commit_indexes := [index for index, action in enumerate(actions) if is_commit(action)]:
        actions_since_commit = actions[commit_indexes[-1] :]
        commit = actions_since_commit[0]
        is_pushed = any(
            _PUSH.search(action.text) and action.outcome is CallOutcome.DONE
            for action in actions_since_commit
        )
        description = truncate_line(commit.detail.partition("; ")[0] or commit.text, _MAX_COMMIT_CHARS)
        yield f"Last commit: {description} ({'then pushed' if is_pushed else 'no push seen since'})"
        if edited_paths := [path for path in files.changes if path in files.uncommitted_paths]:
            file_names = _format_file_names(edited_paths, files.changes)
            yield f"{UNCOMMITTED_PREFIX}{len(edited_paths)} ({file_names})"
        is_branch_in_commit_line = commit.detail.startswith(f"[{files.branch} ")
    elif files.changes:
        yield "No commit of the changed files was seen."
    if files.branch and not is_branch_in_commit_line:
        yield BRANCH_PREFIX + files.branch
    if check := find_last_check_action(actions):
        outcome: str = check.outcome
        if check.outcome is CallOutcome.RAN:
            outcome = "printed nothing" if check.detail == "no output" else "outcome not known"
        yield f"Last check: {check.text}, {outcome}{OUTDATED_MARK if is_stale_action(check, files) else ''}"


def format_request_progress(
    request: DialogueMessage, facts: ConversationFacts, actions: list[Action]
) -> Iterator[str]:
    """Yield lines for the changes made for an open `request`, and for source edits since the last run."""
    start_call = (
        request.call_count if request.request_status is RequestStatus.OPEN else facts.tools.call_count
    )
    # A previous record does not associate its changes with requests.
    period = "since the last summary" if request.is_carried_over else "so far"
    changes = [
        change
        for change in actions
        if change.call_number > start_call and change.purpose is CallPurpose.CHANGE
    ]
    if completed_calls := [action.text for action in changes if action.outcome is CallOutcome.DONE]:
        call_list = "; ".join(
            truncate_line(text, _MAX_CALL_CHARS) for text in completed_calls[-_MAX_LISTED_CALLS:]
        )
        if len(completed_calls) > _MAX_LISTED_CALLS:
            call_list += f", after {len(completed_calls) - _MAX_LISTED_CALLS} more"
        yield f"Done for it {period}: {call_list}"
    # Any script may be a test, regardless of its name.
    run_calls = (
        action.call_number for action in actions if action.purpose in (CallPurpose.CHECK, CallPurpose.OTHER)
    )
    last_run_call = max(run_calls, default=0)
    edits = [
        (path, call_number)
        for path, call_number in facts.files.change_calls.items()
        if not facts.files.changes[path]
    ]
    recent_paths = [path for path, call_number in edits if call_number > start_call]
    unchecked_paths = [
        path for path, call_number in edits if call_number > last_run_call and is_source_file(path)
    ]
    are_all_unchecked = bool(unchecked_paths) and unchecked_paths == list(
        filter(is_source_file, recent_paths)
    )
    if recent_paths:
        suffix = " (no test or build has run since)" if are_all_unchecked else ""
        yield f"Edited for it {period}: {_format_file_names(recent_paths, facts.files.changes)}{suffix}"
    if unchecked_paths and not are_all_unchecked:
        file_names = _format_file_names(unchecked_paths, facts.files.changes)
        yield f"No test or build has run since the edits to: {file_names}"


def _format_file_names(paths: list[str], all_paths: Iterable[str]) -> str:
    """Join the file names of `paths`, latest first. Add the directory to names repeated in `all_paths`."""
    name_counts = Counter(path.rpartition("/")[2] for path in all_paths)
    labels = []
    for path in reversed(paths):
        components = path.split("/")
        is_ambiguous = name_counts[components[-1]] > 1
        labels.append("/".join(components[-2:]) if is_ambiguous else components[-1])
    return truncate_line(", ".join(labels), _MAX_FILE_LIST_CHARS)


def format_next_plan_step(facts: ConversationFacts, max_chars: int) -> Iterator[str]:
    """Yield a line for the plan step that is in progress, otherwise for the next pending one."""
    plan, files = facts.plan, facts.files
    active_steps = [step for step in plan.steps if step.startswith("[in progress]")]
    # Agents do not always update a step's status, so a pending step before a completed one is ignored.
    pending_steps = list(takewhile(lambda step: step.startswith("[pending]"), reversed(plan.steps)))[::-1]
    steps = active_steps or pending_steps
    if not steps:
        return
    edited_paths = [
        path for path, call_number in files.change_calls.items() if call_number > plan.update_call
    ]
    suffix = ""
    if plan.user_messages_since_update:
        suffix = " (the plan is older than the last request)"
    elif edited_paths:
        suffix = f" (edited since it was last updated: {_format_file_names(edited_paths, files.changes)})"
    yield f"Next step in the plan: {truncate_line(steps[0], max_chars)}{suffix}"
