"""The immutable state of a prefix compaction, and the transitions that need no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from compactd.apis.protocol import ModelRequest, Splice
from compactd.apis.recall.additions import RecallAdditions
from compactd.engine.context import PlannedRequest, RequestContext
from compactd.engine.planner import Plan, compute_default_budget
from compactd.engine.policy import DEFAULT_TRIGGER
from compactd.engine.recall.service import Recall
from compactd.engine.summary.entries import CacheHit, InUseEntry, SummaryHit, SummaryOrigin
from compactd.engine.summary.scope import SummaryScope
from compactd.history.compaction_blocks import render_leading_block
from compactd.history.cuts import find_latest_turn_start
from compactd.history.messages import Json, find_attachments
from compactd.history.pinned_context import PinnedContext, build_pinned_context
from compactd.history.token_estimates import (
    Size,
    estimate_messages_size,
    estimate_overhead_size,
    estimate_text_size,
)

# The fraction of the tokens left by `system`, `tools` and the reply that pinned context may use.
_PINNED_CONTEXT_FRACTION = 0.75
# Its budget is rounded down to a multiple of this, so a drifting estimate rarely changes the cached prompt.
_PINNED_BUDGET_STEP_TOKENS = 256


@dataclass(frozen=True, slots=True)
class CompactionInputs:
    """The request to compact, and the options that apply to it."""

    context: RequestContext
    trigger: int | None = None
    keep_turns: int | None = None
    instructions: str | None = None
    is_direct: bool = False
    """Whether the caller calls its model itself, so that the prompt cache and the window are unknown."""
    recall: Recall | None = None
    """The source of recall's additions, or None to omit them."""

    def create_scope(self) -> SummaryScope:
        """Return the part of the summary cache that this request may read and write."""
        return SummaryScope(self.context, self.instructions, omits_system=self.is_direct)


@dataclass(frozen=True, slots=True)
class CompactionState:
    """A history whose prefix may be replaced by a summary, with the upstream request that results."""

    inputs: CompactionInputs
    summary_hit: SummaryHit | None
    """The summary in `splice`, or None if nothing is summarized."""
    splice: Splice
    pinned_size: Size
    """The size of the pinned context in `splice`."""
    planned: PlannedRequest
    """The upstream request for `splice`, and the plan for its retained messages."""
    pending_hits: tuple[CacheHit, ...] = ()
    """The running, failed and ready cache entries for longer prefixes, longest first."""

    @property
    def context(self) -> RequestContext:
        """The client's request and the limits of its model."""
        return self.inputs.context

    @property
    def plan(self) -> Plan:
        """The plan for the retained messages."""
        return self.planned.plan

    @property
    def summary_origin(self) -> SummaryOrigin | None:
        """The origin of the summary in `splice`."""
        return self.summary_hit.entry.origin if self.summary_hit else None


Stage: TypeAlias = Callable[[CompactionState], CompactionState]
"""Adds content after a summary. It must return the same content on every turn, to keep the prefix stable."""


def build_compaction_state(
    inputs: CompactionInputs, summary_hit: SummaryHit | None, splice: Splice, pinned_size: Size
) -> CompactionState:
    """Return the state for `splice` with recall's current additions, and build and plan its request."""
    splice = replace(splice, recalled=inputs.recall.get_additions(splice.start) if inputs.recall else None)
    planned = _plan_request(inputs, inputs.context.build_model_request(splice), splice, pinned_size)
    return CompactionState(inputs, summary_hit, splice, pinned_size, planned)


def build_summary_state(inputs: CompactionInputs, summary_hit: SummaryHit | None) -> CompactionState:
    """Return the state in which `summary_hit` replaces its prefix, or the uncompacted state for None."""
    if summary_hit is None:
        return build_compaction_state(
            inputs, None, Splice(), _estimate_pinned_size(inputs.context, PinnedContext())
        )
    context, cut = inputs.context, summary_hit.prefix_length
    pinned_context = select_pinned_context(context, cut)
    splice = Splice(cut, None, summary_hit.entry.summary, context.compute_tool_changes(cut), pinned_context)
    if isinstance(summary_hit.entry, InUseEntry) and context.policy.keep_tokens != 0:
        splice = replace(splice, working_set=summary_hit.entry.working_set)
    state = build_compaction_state(
        inputs, summary_hit, splice, _estimate_pinned_size(context, pinned_context)
    )
    for stage in _STAGES:
        state = stage(state)
    return state


def rebuild_request(state: CompactionState) -> CompactionState:
    """Return `state` with a request and a plan that reflect its `splice` and recall's current additions."""
    rebuilt = build_compaction_state(state.inputs, state.summary_hit, state.splice, state.pinned_size)
    return replace(rebuilt, pending_hits=state.pending_hits)


def disable_recall(state: CompactionState) -> CompactionState:
    """Return `state` without recall's tool, passages and rounds. All states derived from it omit them too."""
    return rebuild_request(replace(state, inputs=replace(state.inputs, recall=None)))


def remove_additions(state: CompactionState) -> CompactionState:
    """Return `state` without the working set and recall, for a request that does not fit with them."""
    return disable_recall(replace(state, splice=replace(state.splice, working_set="")))


def mark_context_overflow(state: CompactionState) -> CompactionState:
    """Return `state`, replanned as exceeding the context window regardless of the token estimate."""
    request = state.planned.request
    planned = _plan_request(state.inputs, request, state.splice, state.pinned_size, has_overflowed=True)
    return replace(state, planned=planned)


def add_latest_attachments(state: CompactionState) -> CompactionState:
    """Return `state` with the latest turn's images and files, if that turn is summarized and they fit."""
    context, splice = state.context, state.splice
    if splice.summary is None or splice.start < len(context.history):
        return state
    blocks = find_attachments(context.history[find_latest_turn_start(context.history) :])
    size = (
        state.pinned_size + estimate_text_size(splice.summary) + estimate_messages_size([{"content": blocks}])
    )
    if not blocks or context.limits.compute_available_tokens(context.request.overhead_size + size) <= 0:
        return state
    return rebuild_request(replace(state, splice=replace(splice, attachments=blocks)))


_STAGES: tuple[Stage, ...] = (add_latest_attachments,)


def plan_next_compaction(state: CompactionState) -> tuple[int, PlannedRequest]:
    """Return the next cut as an index into the history, and its plan.

    The cut equals `state.splice.start` if no compaction is useful. The plan includes the pinned context of
    the messages to be summarized, because a compaction does not remove it.
    """
    context, start = state.context, state.splice.start
    pinned_context = select_pinned_context(context, max(start, find_latest_turn_start(context.history)))
    planned = _plan_request(
        state.inputs,
        state.planned.request,
        state.splice,
        _estimate_pinned_size(context, pinned_context),
        has_overflowed=state.plan.has_overflowed,
    )
    return start + (planned.plan.choose_automatic_cut() or 0), planned


def render_summary_messages(state: CompactionState) -> list[Json]:
    """Return the messages that replace the prefix: a user message, and possibly a system message."""
    messages = replace(state.splice, end=state.splice.start).build_messages(state.context.history)
    return render_leading_block(messages, prefix_blocks=state.splice.context.texts)


def _plan_request(
    inputs: CompactionInputs,
    request: ModelRequest,
    splice: Splice,
    pinned_size: Size,
    *,
    has_overflowed: bool = False,
) -> PlannedRequest:
    context = inputs.context
    return context.plan_request(
        request,
        context.history[splice.start :],
        inputs.trigger,
        pinned_size=pinned_size + splice.tool_size,
        estimate_added_tokens=partial(_estimate_retained_tokens, context, splice.recalled),
        is_transparent=not inputs.is_direct,
        max_budget=context.policy.budget
        or compute_default_budget(inputs.trigger or DEFAULT_TRIGGER, context.limits.window),
        keep_turns=inputs.keep_turns,
        has_overflowed=has_overflowed,
    )


def _estimate_retained_tokens(
    context: RequestContext, recalled: RecallAdditions | None, retained: list[Json]
) -> int:
    """Return the tokens of the `retained` messages, including recall's additions to them."""
    history = context.history
    return context.estimate_added_tokens(
        recalled.build_messages(history, len(history) - len(retained)) if recalled else retained
    )


def select_pinned_context(context: RequestContext, cut: int) -> PinnedContext:
    """Return the pinned context of the first `cut` messages, within its token budget."""
    limits, overhead = context.limits, context.request.overhead_size
    capacity = limits.compute_capacity(limits.compute_reserved_output_tokens(context.max_tokens, overhead))
    available_tokens = (
        min(capacity - limits.estimate_tokens(overhead), DEFAULT_TRIGGER) * _PINNED_CONTEXT_FRACTION
    )
    token_budget = available_tokens // _PINNED_BUDGET_STEP_TOKENS * _PINNED_BUDGET_STEP_TOKENS
    return build_pinned_context(
        context.history[:cut],
        token_budget,
        lambda text: limits.estimate_added_tokens(estimate_text_size(text)),
    )


def _estimate_pinned_size(context: RequestContext, pinned_context: PinnedContext) -> Size:
    tools = context.request.view.get("tools") or ()
    loaded_tools = [
        {**tool, "defer_loading": False} for tool in tools if tool.get("name") in pinned_context.tools
    ]
    texts = [*pinned_context.texts, *(pinned_context.system or {}).get("content", ())]
    return estimate_overhead_size({"system": texts, "tools": loaded_tools})
