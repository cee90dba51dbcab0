"""Drops the actions that later calls superseded."""

import re
from collections.abc import Iterator
from dataclasses import replace

from compactd.record.extract import command_results, shell_commands
from compactd.record.extract.actions import is_commit, is_merge_conflict
from compactd.record.models.facts import Action, CallOutcome, CallPurpose, ToolActivity

_MAX_ERROR_AGE_CALLS = 8  # An older failure was worked around or abandoned.
_MAX_ACTIONS = 150
_NOT_STARTED = re.compile(
    r"(?:\S{1,40}: ?(?:line )?\d*:? ?)?cd:|go: go\.mod file|error: could not find `Cargo"
    r"|(?:no tests ran|\d+ deselected) in "
)
_COMMAND_NOT_FOUND = re.compile(r"command not found: (\S+)|([^\s:]+): command not found")
_MERGE_END = re.compile(r"--(?:continue|abort|skip)\b|git reset --hard|Successfully rebased")


def _includes_targets(later_targets: frozenset[str], earlier_targets: frozenset[str]) -> bool:
    """Return whether each of `later_targets` is in `earlier_targets` or is a parent path of one of them."""
    return all(
        word in earlier_targets
        or any(other.startswith((f"{word}/", f"{word}::")) for other in earlier_targets)
        for word in later_targets
    )


def _is_retried_action(action: Action, later_actions: list[Action]) -> bool:
    """Return whether `action` is a failed command launch or lookup that one of `later_actions` retried."""
    if is_commit(action):
        return False
    if action.text[0] != "`":
        call_prefix = action.text.partition("(")[0] + "("
        is_lookup = action.purpose is CallPurpose.READ_ONLY and not action.edit
        return is_lookup and any(
            other.outcome is CallOutcome.DONE and other.text.startswith(call_prefix)
            for other in later_actions
        )
    later_commands = [other for other in later_actions if other.text[0] == "`"]
    if not_found := _COMMAND_NOT_FOUND.search(action.detail):
        executable_pattern = re.compile(rf"(?<![\w.-]){re.escape(not_found[1] or not_found[2])}(?![\w./-])")
        return any(executable_pattern.search(other.text) for other in later_commands)
    return bool(_NOT_STARTED.match(action.detail)) and any(
        other.purpose is action.purpose for other in later_commands
    )


def _find_action_targets(action: Action) -> list[frozenset[str]]:
    if action.text[0] == "`":
        return shell_commands.find_command_targets(action.text[1:-1])
    return [frozenset([action.text.partition(",")[0].rstrip(")")])]


def _is_superseded_action(action: Action, later_runs: set[frozenset[str]]) -> bool:
    """Return whether `action` is a check, failed call or declined call that `later_runs` repeat."""
    is_check = action.purpose is CallPurpose.CHECK
    targets = _find_action_targets(action)
    if not (targets and (is_check or action.outcome in (CallOutcome.FAILED, CallOutcome.DECLINED))):
        return False
    # Additional arguments narrow a check, but make any other command a retry.
    return all(
        any(_includes_targets(run, target) or (not is_check and target <= run) for run in later_runs)
        for target in targets
    )


def _drop_repeated_failures(actions: list[Action]) -> Iterator[Action]:
    """Yield `actions` (ordered latest first) without duplicate test failures and resolved merge conflicts."""
    failing_tests: set[str] = set()
    is_merge_finished = False
    for action in actions:
        first_test = command_results.find_failed_tests(action.detail)[:1] if action.is_open_error else []
        if first_test and failing_tests.issuperset(first_test):
            if not (other_tests := action.detail.partition(command_results.OTHER_FAILURES_PREFIX)[2]):
                continue
            action = replace(action, detail=f"tests that failed: {other_tests}")
        failing_tests.update(first_test)
        if not (is_merge_finished and is_merge_conflict(action)):
            yield action
        ends_merge = _MERGE_END.search(f"{action.text} {action.detail}")
        is_merge_finished = (
            is_merge_finished or is_commit(action) or is_merge_conflict(action) or ends_merge is not None
        )


def drop_superseded_actions(tools: ToolActivity) -> list[Action]:
    """Return the latest of `tools.actions`, without the checks and failures that a later run superseded."""
    retained: list[Action] = []
    later_runs: set[frozenset[str]] = set()
    later_keys: set[tuple[str, str]] = set()
    executed_actions: list[Action] = []
    for age, action in enumerate(reversed(tools.actions)):
        is_check = action.purpose is CallPurpose.CHECK
        if age >= _MAX_ACTIONS and not (
            action.is_open_error and is_check and len(retained) < 2 * _MAX_ACTIONS
        ):
            continue
        # Commits and changes with different output are distinct. Any other rerun supersedes the first.
        key = (
            action.text,
            action.detail if action.purpose is CallPurpose.CHANGE or is_commit(action) else "",
        )
        is_superseded = key in later_keys or _is_superseded_action(action, later_runs)
        if is_superseded and not is_commit(action):
            continue
        if action.is_open_error:
            is_recent = tools.call_count - action.call_number < _MAX_ERROR_AGE_CALLS
            if is_superseded or not (is_check or is_merge_conflict(action) or is_recent):
                action = replace(action, is_open_error=False)
        if action.is_open_error and _is_retried_action(action, executed_actions):
            continue
        if action.outcome not in (CallOutcome.UNANSWERED, CallOutcome.DECLINED):
            later_keys.add(key)
            executed_actions.append(action)
            # A check with an unknown outcome does not supersede a failure.
            later_runs.update(
                [] if is_check and action.outcome is CallOutcome.RAN else _find_action_targets(action)
            )
        retained.append(action)
    return list(_drop_repeated_failures(retained))[::-1]
