"""Tracks plans and to-do lists, which are detected by the structure of a tool's input."""

import re

from compactd.history.messages import Json
from compactd.record.models.facts import PlanState
from compactd.record.text.redaction import redact_head_and_tail, redact_line
from compactd.record.text.sentences import strip_bold_markers, truncate_line

_TEXT_KEYS = ("content", "step", "subject", "title", "task", "text", "description", "name")
_PLANNING_TOOL = re.compile(r"todo|to_do|plan|task|checklist", re.IGNORECASE)
_STATUS = re.compile(r"pending|in.progress|completed?|done|todo|not.started|cancell?ed|blocked|deleted", re.I)
_PLAN_LINE = re.compile(r"^(?:#{1,4} +(.+)|(\d{1,2}\. .+|- \[[ x]\] .+))", re.MULTILINE)
_TASK_NUMBER = re.compile(r"#(\d{1,9})")
_LISTED_STEP = re.compile(r"^#(\d{1,9}) \[(\w{1,20})\] ", re.MULTILINE)
_MAX_STEPS = 40

_MAX_STEP_CHARS = 200
_MAX_STATUS_CHARS = 20
_MAX_SCAN_CHARS = 20_000
_TASK_NUMBER_SCAN_CHARS = 100


def _format_step_text(text: str) -> str:
    return strip_bold_markers(redact_line(text, _MAX_STEP_CHARS))


def _get_step_text(item: Json) -> str:
    return next((item[key] for key in _TEXT_KEYS if isinstance(item.get(key), str)), "")


def _get_step_status(item: Json) -> str:
    status = item.get("status") or item.get("state") or ("done" if item.get("done") else "pending")
    return truncate_line(str(status), _MAX_STATUS_CHARS).lower().replace("_", " ").replace("]", "")


def _parse_plan_steps(tool_name: str, arguments: Json) -> list[str] | None:
    """Return the plan steps in `arguments`, or `None` if they contain no plan."""
    is_planning_tool = _PLANNING_TOOL.search(tool_name)
    for key, value in arguments.items():
        if isinstance(value, list) and all(
            isinstance(item, dict) and _get_step_text(item) for item in value[:_MAX_STEPS]
        ):
            has_statuses = value and all(
                _STATUS.fullmatch(str(item.get("status"))) for item in value[:_MAX_STEPS]
            )
            if has_statuses or (is_planning_tool and key in ("todos", "plan", "steps", "tasks", "items")):
                return [
                    f"[{_get_step_status(item)}] {_format_step_text(_get_step_text(item))}"
                    for item in value[:_MAX_STEPS]
                ]
    plan = arguments.get("plan") or arguments.get("todos")
    if is_planning_tool and isinstance(plan, str):
        outline = _PLAN_LINE.findall(redact_head_and_tail(plan, _MAX_SCAN_CHARS))
        # Short headings such as "Context" are meaningless without their text.
        lines = [
            (step or heading).removeprefix("- ")
            for heading, step in outline
            if step or heading.count(" ") > 1
        ]
        return [_format_step_text(line) for line in lines[:_MAX_STEPS] or [plan]]
    return None


def update_plan(plan: PlanState, tool_name: str, arguments: Json, output: str) -> bool:
    """Update `plan` from a tool call. Return whether the call was a planning call."""
    if (steps := _parse_plan_steps(tool_name, arguments)) is not None:
        plan.steps = steps
        plan.omitted_step_count = 0
        return True
    if not _PLANNING_TOOL.search(tool_name):
        return False
    task_number = _TASK_NUMBER.search(output[:_TASK_NUMBER_SCAN_CHARS])
    if "create" in tool_name.lower() and task_number and _get_step_text(arguments):
        numbered_steps = [
            step for step in plan.steps[-_MAX_STEPS:] if "] #" in step and f"] {task_number[0]} " not in step
        ]
        plan.steps = [
            *numbered_steps,
            f"[pending] {task_number[0]} {_format_step_text(_get_step_text(arguments))}",
        ]
        return True
    # Subagents also complete steps, which is only visible in a task listing.
    listed_tasks = _LISTED_STEP.findall(output[:_MAX_SCAN_CHARS]) if "list" in tool_name.lower() else []
    update_results = [
        _update_step_status(plan, task_id, {"status": status}) for task_id, status in listed_tasks
    ]
    task_id = arguments.get("taskId") or arguments.get("task_id") or arguments.get("id")
    return any(update_results) or _update_step_status(plan, task_id, arguments)


def _update_step_status(plan: PlanState, task_id: object, fields: Json) -> bool:
    """Set the status of step `task_id` from `fields`. Return whether the step exists."""
    marker = f"] #{task_id} "
    for index, step in enumerate(plan.steps):
        if marker in step:
            if "status" in fields:
                plan.steps[index] = f"[{_get_step_status(fields)}{step[step.index(marker) :]}"
            return True
    return False
