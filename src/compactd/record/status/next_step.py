"""Derives the next step from the current state, without inferring causes or fixes."""

from compactd.record.extract.actions import is_merge_conflict, is_stale_action
from compactd.record.models.facts import (
    Action,
    CallOutcome,
    ConversationFacts,
    DialogueMessage,
    IntermediateText,
    ReadOnlyCall,
)
from compactd.record.status.progress import find_last_check_action
from compactd.record.status.recent_actions import find_last_announced_action

_CONFLICT_TASKS = {"rebase": "continue the rebase", " merge": "conclude the merge with a commit"}


def format_next_step(
    facts: ConversationFacts, actions: list[Action], request: DialogueMessage, max_chars: int
) -> str:
    """Return the next step for the open `request`, or "" if the conversation implies none."""
    if request is facts.dialogue[-1] and request.call_count == facts.tools.call_count:
        return "" if request.is_carried_over else "reply to the open request, on which no work has begun."
    last_event = facts.tools.recent_events[-1] if facts.tools.recent_events else None
    tasks = _list_pending_tasks(facts, actions, request, last_event)
    if intent := find_last_announced_action(facts, max_chars):
        tasks.insert(0, f'carry out the assistant\'s last intent ("{intent}")')
    elif not tasks and isinstance(last_event, ReadOnlyCall) and last_event.outcome is CallOutcome.DONE:
        tasks.append("act on what the last step found")
    return f"{', then '.join(tasks)}, then finish the open request." if tasks else ""


def _list_pending_tasks(
    facts: ConversationFacts,
    actions: list[Action],
    request: DialogueMessage,
    last_event: Action | ReadOnlyCall | IntermediateText | None,
) -> list[str]:
    tasks = []
    if isinstance(last_event, Action) and last_event.outcome is CallOutcome.UNANSWERED:
        tasks.append(f"get the result of {last_event.text}")
    elif isinstance(last_event, Action) and last_event.applied_edit:
        tasks.append("check the last edit, which is made but neither tested nor reported to the user")
    check = find_last_check_action(actions)
    if check and check.is_open_error and check.call_number >= request.call_count:
        is_fixed = is_stale_action(check, facts.files)
        tasks.append("run the failed check again" if is_fixed else "get the failed check to pass")
    for conflict in [action for action in actions if action.is_open_error and is_merge_conflict(action)]:
        matching_tasks = (task for keyword, task in _CONFLICT_TASKS.items() if keyword in conflict.text)
        tasks.append(next(matching_tasks, "resolve the conflict"))
    return tasks
