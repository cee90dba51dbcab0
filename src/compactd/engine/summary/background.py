"""`--ahead`: starts background summarization jobs, and looks up their results."""

from collections.abc import Sequence

from compactd.apis.protocol import Splice
from compactd.engine.context import RequestContext
from compactd.engine.effects import AcquireLease, Flow, PutCacheEntry, StartBackgroundJob
from compactd.engine.summary.cache import build_failed_entry, is_retry_delayed, wait_for_longest_summary
from compactd.engine.summary.entries import CacheHit, FailedEntry, ReadyEntry, SummaryHit, SummaryOrigin
from compactd.engine.summary.generation import SummaryOptions
from compactd.engine.summary.scope import SummaryScope
from compactd.engine.summary.summarizer import Summarizer, compute_summary_max_tokens
from compactd.errors import ApiError
from compactd.history.cuts import find_latest_turn_start
from compactd.history.token_estimates import estimate_messages_size


def is_background_summary_enabled(context: RequestContext, instructions: str | None = None) -> bool:
    """Return whether to summarize in the background, which requires an upstream and no `instructions`."""
    return context.policy.ahead and not instructions and context.services.uses_llm_summary()


def start_summary_job(
    context: RequestContext,
    splice: Splice,
    budget: int,
    hits: Sequence[CacheHit],
    previous: SummaryOrigin | None = None,
) -> Flow[None]:
    """Start a background summary, unless `hits` contains a summary, a running job or a recent failure.

    `previous` is the origin of the summary in `splice`.
    """
    has_summary_or_job = any(not isinstance(hit.entry, FailedEntry) for hit in hits)
    if has_summary_or_job or is_retry_delayed(hits, context.history):
        return
    target = yield from SummaryScope(context).choose_target(splice.end or len(context.history), previous)
    options = SummaryOptions(
        budget, compute_summary_max_tokens(context, budget), includes_system=target.includes_system
    )
    summarizer = Summarizer(context, "ahead", options, splice)
    key = target.key
    previous_failure = next((hit.entry for hit in hits if hit.entry.key == key), None)
    if (yield AcquireLease(key, replacing=previous_failure)):
        yield StartBackgroundJob(
            _run_summary_job(summarizer, target.origin, build_failed_entry(key, hits, context.history)), key
        )


def _run_summary_job(summarizer: Summarizer, origin: SummaryOrigin, failed_entry: FailedEntry) -> Flow[None]:
    try:
        summary = yield from summarizer.write_summary()
    except ApiError:
        summary = None
    yield summarizer.build_finished_event(None)
    if isinstance(summary, str):
        yield PutCacheEntry(ReadyEntry(failed_entry.key, summary, origin, summarizer.usage))
    else:
        yield PutCacheEntry(failed_entry)


def start_history_summary(context: RequestContext, budget: int) -> Flow[None]:
    """Start a background summary of the complete history, ahead of the client's compaction request."""
    yield from start_summary_job(context, Splice(), budget, (yield from _find_recent_hits(context)))


def find_background_summary(context: RequestContext, instructions: str | None) -> Flow[SummaryHit | None]:
    """Return a background summary of at least half of the history, or None. Wait for a running job."""
    if not is_background_summary_enabled(context, instructions):
        return None
    return (yield from wait_for_longest_summary((yield from _find_recent_hits(context))))


def _find_recent_hits(context: RequestContext) -> Flow[list[CacheHit]]:
    """Return the cache hits whose prefix contains at least half of the tokens of `context.request`."""
    history = context.history
    recent_hits = []
    for hit in (yield from SummaryScope(context).find_entries()):
        summarized_messages = history[: hit.prefix_length]
        later_messages = history[hit.prefix_length : find_latest_turn_start(history)]
        if (
            estimate_messages_size(later_messages).total
            <= (context.request.overhead_size + estimate_messages_size(summarized_messages)).total
        ):
            recent_hits.append(hit)
    return recent_hits
