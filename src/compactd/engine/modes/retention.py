"""Divides `keep_tokens` between the recent turns and the working set of a prefix compaction."""

from functools import partial

from compactd.engine.modes.compaction_state import CompactionState, select_pinned_context
from compactd.engine.planner import Plan
from compactd.history.messages import extract_text
from compactd.history.token_estimates import estimate_text_size
from compactd.working_set import build_working_set

# The fractions of `keep_tokens` that recent turns get before the working set: always, and at most for the
# default number of turns.
_MIN_RECENT_FRACTION = 1 / 8
_MAX_DEFAULT_TURNS_FRACTION = 1 / 2
# The estimates of the chunks of a working set add up to more than the estimate of its text.
_ESTIMATE_MARGIN = 1.1


def choose_retention_cut(state: CompactionState, cut: int, plan: Plan) -> int:
    """Return the final cut for `plan`, whose `cut` retains the requested or the default number of turns.

    With `keep_tokens` but not `keep_turns`, the recent turns also get what the working set does not use.
    """
    start, requested_tokens = state.splice.start, state.context.policy.keep_tokens
    keep_tokens = plan.compute_keep_tokens(requested_tokens)
    if not keep_tokens or plan.keep_turns is not None or cut == len(state.context.history):
        return cut
    default_tokens = min(
        _estimate_retained_tokens(state, cut, plan), keep_tokens * _MAX_DEFAULT_TURNS_FRACTION
    )
    recent_tokens = max(default_tokens, keep_tokens * _MIN_RECENT_FRACTION)
    recent_cut = start + plan.find_cut_within(recent_tokens, cut - start)
    if requested_tokens is None:
        return recent_cut
    working_set_tokens = _count_tokens(state, fit_working_set(state, recent_cut, plan)) * _ESTIMATE_MARGIN
    return min(recent_cut, start + plan.find_cut_within(keep_tokens - working_set_tokens, cut - start))


def fit_working_set(state: CompactionState, cut: int, plan: Plan) -> str:
    """Return the working set as of `cut`, in the tokens that the messages after `cut` do not use."""
    history, requested_tokens = state.context.history, state.context.policy.keep_tokens
    token_budget = plan.compute_keep_tokens(requested_tokens) - _estimate_retained_tokens(state, cut, plan)
    # Custom instructions may exclude content, and a summarized latest turn needs all available tokens.
    if token_budget <= 0 or (state.inputs.instructions and requested_tokens is None) or cut == len(history):
        return ""
    pinned_text = extract_text(select_pinned_context(state.context, cut).texts)
    return build_working_set(history, cut, token_budget, partial(_count_tokens, state), pinned_text)


def _estimate_retained_tokens(state: CompactionState, cut: int, plan: Plan) -> int:
    return plan.estimate_added_tokens(state.context.history[cut:])


def _count_tokens(state: CompactionState, text: str) -> int:
    return state.context.limits.estimate_added_tokens(estimate_text_size(text))
