"""Classifies actions, formats them as record lines and parses those lines."""

import re

from compactd.record.extract import command_results, shell_commands
from compactd.record.extract.code_edits import EDIT_DETAIL_PREFIXES
from compactd.record.layout import OUTDATED_MARK
from compactd.record.models.facts import Action, CallOutcome, CallPurpose, FileState
from compactd.record.text.sentences import parse_word_set

READ_VERBS = parse_word_set(
    """get read view list find search grep glob fetch query show lookup look open cat ls check describe
    think skill agent output logs"""
)
_ACTION_LINE = re.compile(rf"({'|'.join(CallOutcome)}): (.+?[`)])(?: → (.*))?")

_OUTDATED_CALL_NUMBER = -2  # Less than any value of `FileState.last_edit_call`.


def split_tool_name(tool_name: str) -> set[str]:
    """Return the lowercase words of `tool_name`."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+", tool_name)}


def is_stale_action(action: Action, files: FileState) -> bool:
    """Return whether `action` is a check or a conflict that precedes the last file change."""
    return (
        action.purpose is CallPurpose.CHECK or is_merge_conflict(action)
    ) and action.call_number < files.last_edit_call


def is_merge_conflict(action: Action) -> bool:
    """Return whether `action` is a merge, rebase or similar command that failed with a conflict."""
    return action.outcome is CallOutcome.FAILED and action.detail.startswith("CONFLICT ")


def is_commit(action: Action) -> bool:
    """Return whether `action` created a commit, even if its output does not report one."""
    is_quiet_commit = (
        action.outcome is CallOutcome.DONE and "git commit" in action.text and "git init" not in action.text
    )
    return is_quiet_commit or command_results.COMMIT_LINE.match(action.detail) is not None


def format_action(action: Action, files: FileState) -> str:
    """Format `action` as a line of the record."""
    line = f"{action.outcome}: {action.text}" + (f" → {action.detail}" if action.detail else "")
    return line + OUTDATED_MARK if is_stale_action(action, files) else line


def parse_action(line: str, is_open_error: bool) -> Action | None:
    """Parse a `line` produced by `format_action`. Return `None` if it has another format."""
    match = _ACTION_LINE.fullmatch(line.removesuffix(OUTDATED_MARK))
    if not match:
        return None
    outcome_name, text, detail = match.groups("")
    outcome = CallOutcome(outcome_name)
    if text[0] != "`":
        is_read_only = split_tool_name(text.partition("(")[0]) & READ_VERBS or detail.startswith(
            EDIT_DETAIL_PREFIXES
        )
        purpose = CallPurpose.READ_ONLY if is_read_only else CallPurpose.CHANGE
    elif outcome is CallOutcome.PASSED:
        purpose = CallPurpose.CHECK
    else:
        purpose = shell_commands.classify_command(text[1:-1])
    call_number = _OUTDATED_CALL_NUMBER if line.endswith(OUTDATED_MARK) else 0
    return Action(text, outcome, purpose, detail, call_number, is_open_error)
