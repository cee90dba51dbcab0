"""Recognizes the plans that a model proposes, and their approval by the user."""

import re

from compactd.history.messages import Json, extract_text

_PLAN_TOOLS = ("ExitPlanMode", "exit_plan_mode", "plan_exit")
_APPROVAL_RESULT = re.compile(r"\s*(?:User (?:has )?approved|Plan approved)")
_APPROVED_PLAN_HEADING = re.compile(r"^## Approved Plan.*:\n", re.MULTILINE)
# Agent CLIs start a message with one of these if it includes the approved plan.
_PLAN_MESSAGE = re.compile(
    r"\s*(?:(?:please )?implement (?:the following|this) plan:|A previous agent produced the plan below.*)",
    re.IGNORECASE,
)
_APPROVAL_MESSAGE = re.compile(
    r"(?:(?:yes|yep|ok(?:ay)?|sure|please|and|approved?|lgtm|(?:looks|sounds) good|go(?: ahead)?|proceed"
    r"|(?:implement|execute|do)(?: it| (?:the|this|that) plan)?)\b[\s,.!]*)++",
    re.IGNORECASE,
)


def parse_plan_result(call: Json, result: Json) -> str | None:
    """Return the plan that `result` approves, or `None` if it is not an approval of the plan tool `call`.

    The plan is empty if it exists only in a file.
    """
    if call.get("name") not in _PLAN_TOOLS:
        return None
    text = extract_text(result.get("content"))
    if result.get("is_error") or not _APPROVAL_RESULT.match(text):
        return None
    # The result includes the user's edits, which the call lacks.
    if heading := _APPROVED_PLAN_HEADING.search(text):
        return text[heading.end() :].partition("\n<system-reminder>\n")[0].strip()
    return str(call["input"].get("plan") or "")


def parse_proposed_plan(reply: str) -> str:
    """Return the last plan that the assistant text `reply` proposes, or the empty string."""
    _, opening_tag, suffix = reply.rpartition("<proposed_plan>")
    plan, closing_tag, _ = suffix.partition("</proposed_plan>")
    return plan.strip() if opening_tag and closing_tag else ""


def parse_plan_message(user_text: str, proposed_plan: str) -> str:
    """Return the plan that `user_text` includes or approves, or the empty string."""
    if prefix := _PLAN_MESSAGE.match(user_text):
        return user_text[prefix.end() :].strip()
    return proposed_plan if proposed_plan and _APPROVAL_MESSAGE.fullmatch(user_text.strip()) else ""
