"""Flows that replace the prefix of a resent history with a cached summary, for `--auto` and `Compactor`.

`load_compaction_state` creates the state, and the other flows accept any state. The cut advances only when
the retained messages reach the trigger again, so the model's prompt cache hits between compactions.
"""

from dataclasses import replace
from functools import partial

from compactd import record
from compactd.apis.protocol import NoSummary, Splice
from compactd.engine.context import PlannedRequest
from compactd.engine.conversation_cache import CachedCompaction
from compactd.engine.effects import AcquireLease, Flow, PutCacheEntry
from compactd.engine.events import CompactionFinishedEvent, OffloadToThread
from compactd.engine.modes.compaction_state import (
    CompactionInputs,
    CompactionState,
    build_compaction_state,
    build_summary_state,
    mark_context_overflow,
    plan_next_compaction,
)
from compactd.engine.modes.retention import choose_retention_cut, fit_working_set
from compactd.engine.summary import cache
from compactd.engine.summary.background import is_background_summary_enabled, start_summary_job
from compactd.engine.summary.entries import (
    CacheHit,
    FailedEntry,
    InUseEntry,
    ReadyEntry,
    SummaryEntry,
    SummaryHit,
)
from compactd.engine.summary.generation import SummaryOptions
from compactd.engine.summary.scope import SummaryScope, SummaryTarget
from compactd.engine.summary.summarizer import Summarizer, compute_summary_max_tokens
from compactd.history.cuts import find_latest_turn_start
from compactd.history.messages import Json

# A summary expires from the summary cache unless it is looked up periodically.
_LOOKUP_INTERVAL_SECONDS = 600


def load_compaction_state(inputs: CompactionInputs) -> Flow[CompactionState]:
    """Return the `CompactionState` for `inputs`, restored from the conversation or summary cache."""
    cached = inputs.context.conversation.compaction
    if cached and _can_reuse_compaction(inputs, cached):
        yield from _load_recall_additions(inputs, cached.summary_hit)
        state = build_compaction_state(inputs, cached.summary_hit, cached.splice, cached.pinned_size)
        # The cut advances only at the trigger, so before that no other worker has a later summary.
        needs_lookup = (
            state.plan.is_near_trigger if is_background_summary_enabled(inputs.context) else state.plan.is_due
        )
        if not needs_lookup:
            return state
    return (yield from _load_state_from_cache(inputs))


def compact_prefix(state: CompactionState) -> Flow[CompactionState]:
    """Return the state after advancing the cut to a pending summary or, if still due, to a new one.

    The cut is unchanged if no compaction is useful, or if summarization fails and the request still fits.
    """
    if summary_hit := (yield from cache.wait_for_longest_summary(state.pending_hits)):
        summary_hit = yield from _extend_background_summary(state, summary_hit)
        state = yield from _activate_cached_summary(state, summary_hit)
    if not state.plan.is_due:
        return state
    if state.plan.is_within_capacity and cache.is_retry_delayed(state.pending_hits, state.context.history):
        return state
    cut, planned = plan_next_compaction(state)
    if cut == state.splice.start:
        return state
    yield OffloadToThread()
    cut = choose_retention_cut(state, cut, planned.plan)
    return (yield from _summarize_prefix_once(state, cut, planned))


def replan_after_overflow(state: CompactionState) -> Flow[CompactionState]:
    """Return the state to retry with after the upstream rejected the request of `state` as too long."""
    reloaded = yield from _load_state_from_cache(state.inputs)
    has_advanced = reloaded.splice.start > state.splice.start
    return reloaded if has_advanced else mark_context_overflow(reloaded)


def start_background_summary(state: CompactionState) -> Flow[None]:
    """Start the next summary in the background if `--ahead` is on and the trigger is near."""
    context = state.context
    if not (is_background_summary_enabled(context) and state.plan.is_near_trigger):
        return
    cut, planned = plan_next_compaction(state)
    if state.splice.start < cut < len(context.history):
        splice = replace(state.splice, end=cut)
        yield from start_summary_job(
            context, splice, planned.budget, state.pending_hits, state.summary_origin
        )


def _can_reuse_compaction(inputs: CompactionInputs, cached: CachedCompaction) -> bool:
    context = inputs.context
    age_seconds = context.services.clock.get_monotonic_time() - cached.created_at
    if age_seconds >= _LOOKUP_INTERVAL_SECONDS or cached.model != context.model:
        return False
    if cached.summary_hit is None:
        return True
    # Tool changes depend on `tools`, attachments on the latest turn, and a summary of no reply on `system`.
    has_reply = any(message["role"] == "assistant" for message in cached.summarized_messages)
    if cached.splice.tool_changes or cached.splice.attachments or not has_reply:
        return False
    history = context.history
    return cached.is_valid_for(history) and _is_usable_cache_hit(
        inputs.create_scope(), history, cached.summary_hit
    )


def _is_usable_cache_hit(scope: SummaryScope, history: list[Json], hit: CacheHit) -> bool:
    """Return whether `hit` is in `scope` and leaves the latest turn of `history` verbatim.

    A summary that was written for a longer history can include the latest turn of a resent request.
    """
    retains_messages = hit.prefix_length < len(history)
    origin = hit.entry.origin if isinstance(hit.entry, SummaryEntry) else None
    if origin is None:
        return retains_messages or isinstance(hit.entry, FailedEntry)
    retains_latest_turn = retains_messages and hit.prefix_length <= find_latest_turn_start(history)
    return (retains_latest_turn or origin.request_length <= len(history)) and scope.can_reuse_summary(origin)


def _load_state_from_cache(inputs: CompactionInputs) -> Flow[CompactionState]:
    """Return the state for the `InUseEntry` with the longest prefix that matches `inputs`."""
    scope = inputs.create_scope()
    hits = yield from scope.find_entries(partial(_is_usable_cache_hit, scope, inputs.context.history))
    summary_hit = None
    if hits and isinstance(entry := hits[-1].entry, InUseEntry):
        summary_hit = SummaryHit(entry, hits.pop().prefix_length)
    state = yield from _apply_summary(inputs, summary_hit)
    return replace(state, pending_hits=tuple(hits))


def _apply_summary(inputs: CompactionInputs, summary_hit: SummaryHit | None) -> Flow[CompactionState]:
    """Return the state for `summary_hit`, and cache its splice for the conversation's next request."""
    yield from _load_recall_additions(inputs, summary_hit)
    state, context = build_summary_state(inputs, summary_hit), inputs.context
    context.conversation.compaction = CachedCompaction(
        model=context.model,
        summarized_messages=context.history[: state.splice.start],
        splice=replace(state.splice, recalled=None),
        pinned_size=state.pinned_size,
        summary_hit=summary_hit,
        created_at=context.services.clock.get_monotonic_time(),
    )
    return state


def _load_recall_additions(inputs: CompactionInputs, summary_hit: SummaryHit | None) -> Flow[None]:
    if inputs.recall and summary_hit:
        yield from inputs.recall.cache.load_additions(summary_hit.prefix_length)


def _activate_cached_summary(state: CompactionState, summary_hit: SummaryHit) -> Flow[CompactionState]:
    """Apply `summary_hit`, from a background job or another request, to `state` and mark it as in use."""
    entry, cut = summary_hit.entry, summary_hit.prefix_length
    if not isinstance(entry, ReadyEntry):
        return (yield from _apply_summary(state.inputs, summary_hit))
    yield OffloadToThread()
    working_set = fit_working_set(state, cut, plan_next_compaction(state)[1].plan)
    entry = InUseEntry(entry.key, entry.summary, entry.origin, working_set=working_set)
    compacted = yield from _apply_summary(state.inputs, SummaryHit(entry, cut))
    yield PutCacheEntry(entry)
    yield CompactionFinishedEvent(
        "auto", "stored", max(0, state.plan.request_tokens - compacted.plan.request_tokens), 0
    )
    return compacted


def _extend_background_summary(state: CompactionState, summary_hit: SummaryHit) -> Flow[SummaryHit]:
    """Extend the record of the background summary in `summary_hit` to the cut planned for `state`.

    With an earlier cut, the next compaction would be due sooner and cost more model calls.
    """
    context, entry = state.context, summary_hit.entry
    cut, planned = plan_next_compaction(state)
    can_extend = isinstance(entry, ReadyEntry) and context.policy.should_append_record(None)
    if not (can_extend and summary_hit.prefix_length < cut < len(context.history)):
        return summary_hit
    yield OffloadToThread()
    cut = choose_retention_cut(state, cut, planned.plan)
    if cut <= summary_hit.prefix_length:
        return summary_hit
    messages = Splice(summary_hit.prefix_length, cut, entry.summary).build_messages(context.history)
    target = state.inputs.create_scope().extend_target(cut, entry.origin)
    return SummaryHit(
        ReadyEntry(target.key, record.build_summary(messages, planned.budget), target.origin), cut
    )


def _summarize_prefix_once(
    state: CompactionState, cut: int, planned: PlannedRequest
) -> Flow[CompactionState]:
    """Summarize up to `cut` under a lease, so that concurrent requests on all workers share a model call."""
    target = yield from state.inputs.create_scope().choose_target(cut, state.summary_origin)
    needs_lease = state.context.services.uses_llm_summary(state.inputs.instructions)
    entry = None
    while needs_lease and not (yield AcquireLease(target.key, replacing=entry)):
        entry = yield from cache.wait_for_entry(target.key)
        if isinstance(entry, SummaryEntry):
            if entry.origin and entry.origin.request_length > cut:
                entry = replace(entry, summary=_append_latest_turn(state, entry.summary, cut, planned))
            return (yield from _activate_cached_summary(state, SummaryHit(entry, cut)))
        is_new_failure = entry is not None and CacheHit(entry, cut) not in state.pending_hits
        if is_new_failure and planned.plan.is_within_capacity:
            return state
    return (yield from _write_summary(state, target, planned))


def _write_summary(
    state: CompactionState, target: SummaryTarget, planned: PlannedRequest
) -> Flow[CompactionState]:
    """Write, store and apply the summary for `target`, or store the failure."""
    context, inputs, cut = state.context, state.inputs, target.origin.messages
    yield OffloadToThread()
    working_set = fit_working_set(state, cut, planned.plan)
    options = SummaryOptions(
        planned.budget,
        compute_summary_max_tokens(context, planned.budget),
        inputs.instructions,
        as_transcript=inputs.is_direct,
        includes_system=target.includes_system,
    )
    summarizer = Summarizer(context, "auto", options, replace(state.splice, end=cut, attachments=[]))
    with summarizer.cache_summary_on_error():
        summary = yield from summarizer.write_summary_with_fallback(
            is_within_capacity=planned.plan.is_within_capacity and not inputs.is_direct
        )
    if isinstance(summary, NoSummary):
        yield summarizer.build_finished_event(None)
        failure = cache.build_failed_entry(target.key, state.pending_hits, context.history)
        yield PutCacheEntry(failure)
        return replace(state, pending_hits=(CacheHit(failure, cut),))
    entry = InUseEntry(
        target.key, _append_latest_turn(state, summary, cut, planned), target.origin, working_set=working_set
    )
    yield summarizer.build_finished_event(entry.summary + working_set)
    yield PutCacheEntry(entry)
    return (yield from _apply_summary(inputs, SummaryHit(entry, cut)))


def _append_latest_turn(state: CompactionState, summary: str, cut: int, planned: PlannedRequest) -> str:
    """Return `summary`, followed by the latest turn if `cut` leaves no message verbatim."""
    history = state.context.history
    if cut < len(history):
        return summary
    token_budget = int(planned.plan.compute_quote_budget() / planned.token_ratio)
    latest_turn = history[max(state.splice.start, find_latest_turn_start(history)) :]
    return record.append_turns(summary, latest_turn, token_budget)
