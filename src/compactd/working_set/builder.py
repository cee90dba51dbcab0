"""Builds the working set of the summarized part of a history."""

from collections.abc import Callable

from compactd.history.messages import Json
from compactd.working_set import layout
from compactd.working_set.message_parser import parse_operations
from compactd.working_set.selection import select_excerpts
from compactd.working_set.tracker import Tracker

# Only the latest messages are parsed, so that the time depends on the budget and not on the history.
_BUDGET_TOKENS_PER_MESSAGE = 40
_MIN_MESSAGES = 150


def build_working_set(
    history: list[Json],
    cut: int,
    token_budget: float,
    count_tokens: Callable[[str], int],
    pinned_text: str = "",
) -> str:
    """Return the working set as of `history[:cut]`, in at most `token_budget` tokens, or "" if it is empty.

    The messages from `cut` on affect only the selection. `count_tokens` returns the token count of a text,
    and `pinned_text` is other text in the request, which need not be repeated.
    """
    token_budget -= count_tokens(layout.PREFACE)
    if token_budget <= 0:
        return ""
    message_count = max(_MIN_MESSAGES, int(token_budget / _BUDGET_TOKENS_PER_MESSAGE))
    tracker = Tracker()
    for operations in parse_operations(history[max(0, cut - message_count) : cut]):
        tracker.apply_call(operations)
    latest = tracker.copy()
    for operations in parse_operations(history[cut:]):
        latest.apply_call(operations)
    return layout.format_working_set(
        select_excerpts(tracker, latest, pinned_text, token_budget, count_tokens)
    )
