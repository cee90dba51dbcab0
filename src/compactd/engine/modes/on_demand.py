"""On-demand compaction: summarizes every message in the request without generating an assistant turn."""

from compactd import record
from compactd.apis.protocol import ModelRequest, NoSummary, OnDemand, ReplyExtras
from compactd.engine.context import RequestContext
from compactd.engine.effects import Flow
from compactd.engine.model.calls import EngineResponse
from compactd.engine.policy import MIN_BUDGET
from compactd.engine.summary.background import find_background_summary
from compactd.engine.summary.generation import SummaryOptions
from compactd.engine.summary.summarizer import (
    Summarizer,
    compute_summary_max_tokens,
    convert_to_retryable_error,
)
from compactd.errors import ApiError, UpstreamError
from compactd.history.token_estimates import estimate_messages_size

# The budget for a digest of messages is a multiple of their estimate, plus its headings.
_DIGEST_ESTIMATE_FACTOR = 2
_DIGEST_FRAMING_TOKENS = 50


def compact_on_demand(context: RequestContext, on_demand: OnDemand) -> Flow[EngineResponse]:
    """Return a response with the summary of the history, or with the stop reason if there is none."""
    tool_changes = context.compute_tool_changes() if on_demand.with_tool_changes else []
    full_request = context.build_model_request()
    client_request = context.request
    min_budget = MIN_BUDGET if context.services.uses_llm_summary(on_demand.instructions) else 1
    budget = context.compute_budget(context.limits.compute_token_ratio(full_request.size))
    max_tokens = compute_summary_max_tokens(context, budget) if on_demand.required else context.max_tokens
    options = SummaryOptions(min(budget, max(max_tokens, min_budget)), max_tokens, on_demand.instructions)
    summarizer = Summarizer(context, "on_demand", options)
    try:
        with summarizer.cache_summary_on_error():
            summary = yield from _extend_or_write_summary(
                context, full_request, summarizer, options, on_demand
            )
    except ApiError as error:
        yield summarizer.build_finished_event(None)
        if isinstance(error, UpstreamError):
            raise convert_to_retryable_error(error) from error
        raise
    if isinstance(summary, NoSummary) and on_demand.required:
        summary = summarizer.write_extractive_summary()
    if isinstance(summary, NoSummary):
        summarizer.outcome = "missing"
        yield summarizer.build_finished_event(None)
        return EngineResponse(
            on_demand.api.write_summary(
                client_request, ReplyExtras(context.model, [], summarizer.usage), summary
            )
        )
    yield summarizer.build_finished_event(summary)
    yield from summarizer.mark_summary_delivered()
    extras = ReplyExtras(context.model, [], summarizer.usage, summary, tool_changes)
    return EngineResponse(on_demand.api.write_summary(client_request, extras))


def _extend_or_write_summary(
    context: RequestContext,
    full_request: ModelRequest,
    summarizer: Summarizer,
    options: SummaryOptions,
    on_demand: OnDemand,
) -> Flow[str | NoSummary]:
    """Return an extended background summary if one fits the budget, else a new summary."""
    if not options.max_tokens:
        return NoSummary("max_tokens")
    if summary_hit := (yield from find_background_summary(context, options.instructions)):
        later_messages = context.history[summary_hit.prefix_length :]
        digest_budget = 0
        if later_messages:
            digest_estimate = (
                estimate_messages_size(later_messages).total * _DIGEST_ESTIMATE_FACTOR
                + _DIGEST_FRAMING_TOKENS
            )
            digest_budget = min(options.budget, digest_estimate)
        budget = min(options.budget, options.max_tokens - digest_budget)
        if record.count_tokens(summary_hit.entry.summary) <= budget:
            summary = summarizer.extend_summary(summary_hit, budget)
            return (
                record.append_redacted_turns(summary, later_messages, digest_budget)
                if later_messages
                else summary
            )
    if on_demand.blocks_turn and context.policy.record != "never":
        return (yield from summarizer.write_summary_with_fallback(full_request, is_within_capacity=False))
    new_summary = yield from summarizer.write_summary(full_request)
    if (
        options.budget < MIN_BUDGET
        and isinstance(new_summary, str)
        and record.count_tokens(new_summary) > options.budget
    ):
        return NoSummary("max_tokens")
    return new_summary
