"""Writes the summary for any compaction mode: the LLM summary, if enabled, followed by the record."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from compactd import record
from compactd.apis.protocol import ModelRequest, NoSummary, Splice
from compactd.engine.context import RequestContext
from compactd.engine.effects import Flow
from compactd.engine.events import CompactionFinishedEvent, CompactionKind, CompactionOutcome, OffloadToThread
from compactd.engine.summary.cache import compute_prefix_keys, mark_usage_reported
from compactd.engine.summary.entries import SummaryHit
from compactd.engine.summary.generation import SummaryGenerator, SummaryOptions, TooManyPassesError
from compactd.engine.summary.passes import SummaryProgress
from compactd.errors import ApiError
from compactd.history.compaction_blocks import (
    build_block_message,
    build_summary_block,
    get_leading_block,
    has_third_party_signature,
    render_leading_block,
)
from compactd.history.messages import Json
from compactd.history.token_estimates import estimate_text_size
from compactd.history.usage import Usage

# The output limit is a multiple of the budget: a minimum for small budgets, and a maximum for all.
_SMALL_BUDGET_TOKENS = 2048
_SMALL_BUDGET_OUTPUT_FACTOR = 2
_MAX_OUTPUT_FACTOR = 4

log = logging.getLogger("compactd")


def compute_summary_max_tokens(context: RequestContext, budget: int) -> int:
    """Return the output token limit for a summary of `budget` tokens, given `context.max_tokens`."""
    # Thinking tokens count toward the output limit.
    thinking_tokens: int = (context.request.view.get("thinking") or {}).get("budget_tokens") or 0
    min_tokens = budget * _SMALL_BUDGET_OUTPUT_FACTOR if budget < _SMALL_BUDGET_TOKENS else budget
    return max(min_tokens, min(context.max_tokens, _MAX_OUTPUT_FACTOR * budget + thinking_tokens))


def convert_to_retryable_error(error: ApiError) -> ApiError:
    """Convert a transient `error` to a 529 that clients retry. Return a permanent `error` unchanged."""
    if error.status < 500 or error.headers.get("x-should-retry") == "false":
        return error
    message = f"No summary could be written, and the history is unchanged. {error.message}"
    return ApiError(529, message, "compaction_unavailable", headers=error.headers)


def build_record(messages: list[Json], budget: int, llm_summary: str | None = None) -> str:
    """Return `llm_summary`, if any, followed by the record of `messages`."""
    # A third-party block may be unverified, so it is treated as an earlier summary and never as a record.
    block = get_leading_block(messages)
    return record.build_summary(
        render_leading_block(messages) if block and has_third_party_signature(block) else messages,
        budget,
        llm_summary,
    )


def log_failed_summary(error: ApiError) -> None:
    """Log an `error` that is not sent to the client. Its message may contain conversation text."""
    cause = type(error.__cause__ or error).__name__
    log.warning("The summarization call failed (status %d, %s).", error.status, cause)


class Summarizer:
    """The writer of one summary of the messages that `splice` selects. It tracks the token usage."""

    def __init__(
        self,
        context: RequestContext,
        kind: CompactionKind,
        options: SummaryOptions,
        splice: Splice | None = None,
    ) -> None:
        self._context = context
        self._kind = kind
        self._options = options
        self._splice = splice or Splice()
        # Recall's additions are in the request for the prompt cache, but are not part of the conversation.
        self._messages = replace(self._splice, recalled=None).build_messages(context.history)
        self._started_at = context.services.clock.get_monotonic_time()
        self._progress = SummaryProgress()
        self._progress_key = ""
        self._summary_hit: SummaryHit | None = None
        self.outcome: CompactionOutcome = "model_free"

    @property
    def usage(self) -> Usage:
        """The tokens that the summarization calls have used so far."""
        return sum(self._progress.usages, Usage())

    def write_summary(self, request: ModelRequest | None = None) -> Flow[str | NoSummary]:
        """Return the summary. `request` is the upstream request for the same messages, if already built."""
        context, options = self._context, self._options
        yield OffloadToThread()
        if not context.services.uses_llm_summary(options.instructions):
            return self.write_extractive_summary()
        # Recall's rounds contain text that a model wrote under the system prompt.
        splice = self._splice if options.includes_system else replace(self._splice, recalled=None)
        request = request or context.build_model_request(splice)
        key = compute_prefix_keys(
            context, request.view["messages"], options.instructions, include_setup=True
        )[-1]
        self._progress_key = f"{key} {context.max_tokens} {options.includes_system}"
        self._progress = context.services.undelivered_summaries.pop_summary(self._progress_key)
        self.outcome = "failed"
        llm_summary = yield from SummaryGenerator(
            context, request, options, self._progress
        ).generate_summary()
        if isinstance(llm_summary, NoSummary):
            self.outcome = "missing"
            return llm_summary
        self.outcome = "model"
        if context.policy.should_append_record(options.instructions):
            return self._build_record(llm_summary)
        return record.escape_llm_summary(llm_summary)

    def write_summary_with_fallback(
        self, request: ModelRequest | None = None, *, is_within_capacity: bool
    ) -> Flow[str | NoSummary]:
        """Return the summary of `request`. On failure, fall back to the record unless `is_within_capacity`.

        With `instructions` or `--record never`, raise a failed call's error instead, for the client to retry.
        """
        try:
            summary = yield from self.write_summary(request)
        except TooManyPassesError:
            summary = NoSummary("model_context_window_exceeded")
        except ApiError as error:
            if not is_within_capacity and (
                self._options.instructions or self._context.policy.record == "never"
            ):
                yield self.build_finished_event(None)
                raise convert_to_retryable_error(error) from error
            log_failed_summary(error)
            summary = NoSummary("end_turn")
        if isinstance(summary, NoSummary) and not is_within_capacity and not self._options.instructions:
            return self.write_extractive_summary()
        return summary

    def write_extractive_summary(self) -> str:
        """Return a summary that consists only of the record."""
        self.outcome = "model_free"
        return self._build_record(None)

    def _build_record(self, llm_summary: str | None) -> str:
        return build_record(self._messages, self._options.budget, llm_summary)

    def extend_summary(self, summary_hit: SummaryHit, budget: int) -> str:
        """Return the background summary in `summary_hit`, with its record extended to the later messages."""
        self.outcome, self._summary_hit = "stored", summary_hit
        if summary_hit.entry.usage:
            self._progress.usages.append(summary_hit.entry.usage)
        later_messages = self._messages[summary_hit.prefix_length :]
        if not later_messages or not self._context.policy.should_append_record(None):
            return summary_hit.entry.summary
        return record.build_summary(
            [build_block_message(build_summary_block(summary_hit.entry.summary)), *later_messages], budget
        )

    def mark_summary_delivered(self) -> Flow[None]:
        """Mark the cached summary's usage as reported, so that later responses do not report it again."""
        if self._summary_hit:
            yield from mark_usage_reported(self._summary_hit)

    def build_finished_event(self, summary: str | None) -> CompactionFinishedEvent:
        """Return the event with the outcome, duration and tokens saved by `summary`."""
        context = self._context
        tokens_saved = (
            context.estimate_added_tokens(self._messages)
            - context.limits.estimate_added_tokens(estimate_text_size(summary))
            if summary
            else 0
        )
        elapsed_seconds = context.services.clock.get_monotonic_time() - self._started_at
        return CompactionFinishedEvent(self._kind, self.outcome, max(0, tokens_saved), elapsed_seconds)

    @contextmanager
    def cache_summary_on_error(self) -> Iterator[None]:
        """Cache the LLM summary for the client's retry if the `with` block raises or is cancelled."""
        try:
            yield
        except BaseException:
            if self._progress.text:
                self._context.services.undelivered_summaries.store_summary(self._progress_key, self._progress)
            raise
