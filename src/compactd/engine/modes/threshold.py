"""Threshold compaction: above the trigger, the response contains a summary and an assistant message."""

from dataclasses import replace

from compactd import record
from compactd.apis.protocol import NoSummary, ReplyExtras, Splice, Threshold
from compactd.engine.context import RequestContext
from compactd.engine.conversation_cache import ThresholdFailures
from compactd.engine.effects import Flow
from compactd.engine.model.calls import EngineResponse, generate_client_response
from compactd.engine.planner import compute_retry_delay_turns
from compactd.engine.summary.background import (
    find_background_summary,
    is_background_summary_enabled,
    start_history_summary,
)
from compactd.engine.summary.generation import SummaryOptions
from compactd.engine.summary.summarizer import Summarizer, compute_summary_max_tokens
from compactd.errors import ContextOverflowError
from compactd.history.compaction_blocks import count_failed_compactions, ends_with_compaction_block
from compactd.history.cuts import compute_resolved_flags, find_latest_turn_start
from compactd.history.messages import Json, count_assistant_messages, find_attachments

# After each context overflow, the budget for quoted turns is divided by the next of these.
_QUOTE_BUDGET_DIVISORS = (1, 2, 8)


class ThresholdTurn:
    """The handler of one request that enables threshold compaction."""

    def __init__(self, context: RequestContext, threshold: Threshold) -> None:
        self._context = context
        self._threshold = threshold
        history = context.history
        self._full_request = context.build_model_request()
        self._planned = context.plan_request(self._full_request, history, threshold.trigger)
        # A prefill or a trailing system message applies to the next reply, so it follows the summary.
        self._cut = len(history)
        while self._cut and history[self._cut - 1]["role"] != "user":
            self._cut -= 1
        self._latest_turn = history[find_latest_turn_start(history[: self._cut]) : self._cut]
        self._unsummarized_messages: list[Json] = []

    def generate_response(self) -> Flow[EngineResponse]:
        """Return the response, which starts with a summary if compaction is due and saves enough tokens."""
        context, instructions = self._context, self._threshold.instructions
        if instructions:
            context.services.require_upstream("to follow `instructions`")
        if not (self._planned.plan.is_due and self._should_attempt_compaction()):
            try:
                response = yield from generate_client_response(
                    context, self._full_request, min_output_tokens=self._planned.reply_tokens
                )
            except ContextOverflowError:
                self._mark_context_overflow()
                if not self._should_attempt_compaction():
                    return (yield from generate_client_response(context, self._full_request))
            else:
                if (
                    is_background_summary_enabled(context, instructions)
                    and self._planned.plan.is_near_trigger
                    and self._should_attempt_compaction()
                ):
                    yield from start_history_summary(context, self._planned.budget)
                return response
        return (yield from self._respond_after_compaction())

    def _mark_context_overflow(self) -> None:
        context = self._context
        self._planned = context.plan_request(
            self._full_request, context.history, self._threshold.trigger, has_overflowed=True
        )

    def _should_attempt_compaction(self) -> bool:
        history = self._context.history
        client_messages = self._context.request.view["messages"]
        plan = self._planned.plan
        # Compacting directly after a compaction block would loop a client that resends on every pause.
        if (
            not self._cut
            or ends_with_compaction_block(client_messages)
            or not compute_resolved_flags(history)[-1]
        ):
            return False
        failure_count, replies_since_failure = self._count_compaction_failures()
        if plan.is_within_capacity and replies_since_failure + 1 < compute_retry_delay_turns(
            failure_count, initial_turns=1
        ):
            return False
        retained_tokens = min(
            plan.estimate_added_tokens(self._latest_turn), plan.compute_quote_budget()
        ) + plan.estimate_added_tokens(history[self._cut :])
        return plan.saves_enough_tokens(retained_tokens)

    def _count_compaction_failures(self) -> tuple[int, int]:
        """Return the number of consecutive failed compactions, and of assistant messages since the last.

        Null compaction blocks record failures. For APIs without them, such as Responses, the conversation
        cache does.
        """
        request = self._context.request
        null_block_counts = count_failed_compactions(request.view["messages"])
        failure_count, reply_count = self._context.conversation.threshold_failures
        replies_since_failure = count_assistant_messages(request.history) - reply_count
        return (
            null_block_counts
            if null_block_counts[0] or replies_since_failure < 0
            else (failure_count, replies_since_failure)
        )

    def _respond_after_compaction(self) -> Flow[EngineResponse]:
        context = self._context
        budget = self._planned.budget
        instructions = self._threshold.instructions
        if context.services.upstream or not self._threshold.pause:
            context.services.require_upstream().validate_request(self._full_request)
        extras = ReplyExtras(
            context.model, self._full_request.applied_edits, tool_changes=context.compute_tool_changes()
        )
        options = SummaryOptions(budget, compute_summary_max_tokens(context, budget), instructions)
        summarizer = Summarizer(context, "threshold", options)
        with summarizer.cache_summary_on_error():
            if summary_hit := (yield from find_background_summary(context, instructions)):
                self._unsummarized_messages = context.history[
                    summary_hit.prefix_length : self._cut - len(self._latest_turn)
                ]
                summary: str | NoSummary = summarizer.extend_summary(summary_hit, budget)
            else:
                summary = yield from summarizer.write_summary_with_fallback(
                    self._full_request, is_within_capacity=self._planned.plan.is_within_capacity
                )
            extras = replace(extras, compaction_usage=summarizer.usage)
            if isinstance(summary, NoSummary):
                try:
                    response = yield from self._respond_without_summary(
                        replace(extras, tool_changes=[]), summary
                    )
                except ContextOverflowError:
                    if instructions:
                        yield summarizer.build_finished_event(None)
                        raise
                    self._mark_context_overflow()
                    summary = summarizer.write_extractive_summary()
                else:
                    failure_count, _ = self._count_compaction_failures()
                    context.conversation.threshold_failures = ThresholdFailures(
                        failure_count + 1, count_assistant_messages(context.history) + 1
                    )
                    yield summarizer.build_finished_event(None)
                    return response
            context.conversation.threshold_failures = ThresholdFailures()
            yield summarizer.build_finished_event(summary)
            response = yield from self._respond_with_summary(extras, summary)
        yield from summarizer.mark_summary_delivered()
        return response

    def _respond_without_summary(self, extras: ReplyExtras, no_summary: NoSummary) -> Flow[EngineResponse]:
        context, client_request = self._context, self._context.request
        if not self._threshold.pause:
            return (yield from generate_client_response(context, self._full_request, extras))
        if (
            context.limits.compute_available_tokens(self._full_request.size) < 0
            and not self._threshold.instructions
        ):
            raise ContextOverflowError
        return EngineResponse(
            self._threshold.api.write_summary(
                client_request, extras, no_summary if no_summary.stop_reason == "refusal" else None
            )
        )

    def _respond_with_summary(self, extras: ReplyExtras, summary: str) -> Flow[EngineResponse]:
        """Return the response with `summary`. On a context overflow, retry with less of the latest turn.

        The model receives the same text that a later replay of the compaction block produces.
        """
        context, client_request = self._context, self._context.request
        for budget_divisor in _QUOTE_BUDGET_DIVISORS:
            extended_summary = self._append_recent_turns(summary, budget_divisor)
            # `instructions` may exclude content, so the client then receives only the LLM summary.
            extras = replace(extras, summary=summary if self._threshold.instructions else extended_summary)
            if self._threshold.pause:
                return EngineResponse(self._threshold.api.write_summary(client_request, extras))
            attachment_blocks = (
                find_attachments(self._latest_turn) if budget_divisor != _QUOTE_BUDGET_DIVISORS[-1] else []
            )
            splice = Splice(
                self._cut,
                None,
                extended_summary,
                context.compute_tool_changes(self._cut),
                attachments=attachment_blocks,
            )
            try:
                return (
                    yield from generate_client_response(context, context.build_model_request(splice), extras)
                )
            except ContextOverflowError:
                continue
        raise ContextOverflowError(context.limits.window)

    def _append_recent_turns(self, summary: str, budget_divisor: int) -> str:
        """Append to `summary` a digest of the turns after a background summary, then the latest turn."""
        plan = self._planned.plan
        digest_tokens = 0.0
        if self._unsummarized_messages:
            summary = record.append_redacted_turns(
                summary, self._unsummarized_messages, self._planned.budget // budget_divisor
            )
            digest_tokens = min(plan.estimate_added_tokens(self._unsummarized_messages), plan.summary_tokens)
        quote_budget = plan.compute_quote_budget(digest_tokens) / self._planned.token_ratio / budget_divisor
        return record.append_turns(summary, self._latest_turn, int(quote_budget))
