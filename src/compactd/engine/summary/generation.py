"""Generates the LLM summary: in one call if the history fits the model's window, else in multiple passes."""

from dataclasses import dataclass
from functools import partial

from compactd.apis.messages.inbound.api import MessagesApi, strip_output_constraints
from compactd.apis.protocol import ModelRequest, NoSummary
from compactd.engine.context import RequestContext
from compactd.engine.effects import Flow
from compactd.engine.events import ProgressEvent, build_usage_event
from compactd.engine.model.calls import call_model, create_message_via_stream, reconcile_usage
from compactd.engine.model.limits import ModelLimits
from compactd.engine.summary.passes import SummaryProgress, Transcript, build_notes_block
from compactd.engine.summary.prompt import build_pass_prompt, build_summary_prompt
from compactd.engine.summary.validation import extract_llm_summary
from compactd.errors import ApiError, ContextOverflowError
from compactd.history.messages import Json, build_text_block
from compactd.history.token_estimates import (
    Size,
    estimate_messages_size,
    estimate_overhead_size,
    estimate_request_size,
)

_MIN_CHUNK_TOKENS = 64
# A chunk fills only this fraction of the available tokens. The estimate may be low, especially before the
# upstream has reported any usage.
_FIRST_CHUNK_FRACTION = 0.75
_LATER_CHUNK_FRACTION = 0.9
# The LLM summary gets one part in this many of the budget if the record is appended.
_RECORD_BUDGET_DIVISOR = 2
# Limits on the output and the system prompt of a summarization call, as divisors of the window.
_OUTPUT_WINDOW_DIVISOR = 4
_SYSTEM_WINDOW_DIVISOR = 8
# A single call needs this multiple of the target length for its output.
_MIN_OUTPUT_FACTOR = 1.5
# A pass targets, and needs, this fraction of its `max_tokens`.
_PASS_OUTPUT_FRACTION = 0.75
# The notes of earlier passes are assumed to use at most this fraction of the available tokens.
_MAX_NOTES_FRACTION = 0.5
_MAX_OVERFLOWS = 12
_UNLIMITED_TOKENS = 2**40
_SKIPPED_MEDIA_NOTICE = (
    "\n\n(Images or files that were too large for the summarizing model, and were not read: {}.)"
)
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k")
_PASS_FIELDS = ("thinking", "output_config", "metadata", "inference_geo", "service_tier", *_SAMPLING_FIELDS)


class TooManyPassesError(ApiError):
    """Summarizing the history requires more than `max_passes` passes."""

    def __init__(self, max_passes: int) -> None:
        super().__init__(
            400,
            f"Summarizing this history would take more than {max_passes} passes of the model's window. "
            "Raise --max-passes, or use a model with a larger window or --summarizer extractive.",
        )


@dataclass(frozen=True, slots=True)
class SummaryOptions:
    """The size limits of a summary, and the form of the summarization request."""

    budget: int
    max_tokens: int
    instructions: str | None = None
    as_transcript: bool = False
    """Whether to send a transcript, because the model has no cache of the history and lacks its tools."""
    includes_system: bool = True
    """Whether the request may include the system prompt. If not, a transcript is sent."""


class SummaryGenerator:
    """The generator of one history's LLM summary. It resumes from `progress` and updates it."""

    def __init__(
        self,
        context: RequestContext,
        request: ModelRequest,
        options: SummaryOptions,
        progress: SummaryProgress,
    ) -> None:
        self._context = context
        self._request = request
        self._options = options
        self._progress = progress
        self._upstream = context.services.require_upstream("to follow `instructions`")
        self._model = context.policy.summary_model or context.model
        self._includes_record = context.policy.should_append_record(options.instructions)
        # The part of a default budget that exceeds the base budget goes to the record, which adds no latency.
        budget = min(options.budget, context.policy.base_budget)
        self._target_tokens = budget // _RECORD_BUDGET_DIVISOR if self._includes_record else budget

    def generate_summary(self) -> Flow[str | NoSummary]:
        """Return the LLM summary, or a `NoSummary` with the stop reason."""
        context, progress = self._context, self._progress
        if progress.is_complete:
            return progress.text
        is_request_model = self._model == context.model
        limits = context.limits if is_request_model else (yield from context.fetch_model_limits(self._model))
        result = None
        as_transcript = self._options.as_transcript or not self._options.includes_system
        if is_request_model and not as_transcript and not progress.text:
            result = yield from self._summarize_in_one_call(limits)
        if result is None:
            result = yield from self._summarize_in_passes(limits)
        if isinstance(result, str):
            progress.text, progress.is_complete = result, True
        return result

    def _build_prompt(self, target_tokens: int) -> str:
        return build_summary_prompt(
            target_tokens, self._options.instructions, includes_record=self._includes_record
        )

    def _summarize_in_one_call(self, limits: ModelLimits) -> Flow[str | NoSummary | None]:
        """Append the prompt to the request, to hit the prompt cache, and send it. Return None on overflow."""
        api, max_tokens = self._request.api, self._options.max_tokens
        if limits.window and not self._includes_record:  # No later step truncates the summary.
            max_tokens = min(max_tokens, limits.window // _OUTPUT_WINDOW_DIVISOR)
        request = api.set_max_tokens(
            api.append_prompt(self._request, self._build_prompt(self._target_tokens)), max_tokens
        )
        min_output_tokens = min(max_tokens, int(self._target_tokens * _MIN_OUTPUT_FACTOR))
        if limits.compute_available_tokens(request.size) < min_output_tokens:
            return None
        try:
            return (yield from self._request_summary(request, limits, min_output_tokens))
        except ContextOverflowError:
            return None

    def _summarize_in_passes(self, limits: ModelLimits) -> Flow[str | NoSummary]:
        """Summarize each chunk with the previous pass's summary. On overflow, retry with a smaller chunk."""
        transcript, progress = Transcript(self._request.view["messages"]), self._progress
        overflow_count = 0
        while not progress.text or progress.position != transcript.end:
            yield ProgressEvent(transcript.compute_progress(progress.position))
            body = self._build_pass_body(limits)
            pass_output_tokens = int(body["max_tokens"] * _PASS_OUTPUT_FRACTION)
            prompt = self._build_prompt(min(self._target_tokens, pass_output_tokens))
            notes_blocks = [build_notes_block(progress.text)] if progress.text else []
            framing_blocks = [
                *notes_blocks,
                build_text_block(build_pass_prompt(prompt, is_first=False, is_last=False)),
            ]
            available_tokens = (
                limits.compute_available_tokens(
                    estimate_request_size({**body, "messages": [{"content": framing_blocks}]})
                )
                - body["max_tokens"]
            )
            if available_tokens < _MIN_CHUNK_TOKENS or overflow_count == _MAX_OVERFLOWS:
                return NoSummary("model_context_window_exceeded")
            self._check_pass_limit(limits, available_tokens)
            chunk_fraction = _LATER_CHUNK_FRACTION if progress.usages else _FIRST_CHUNK_FRACTION
            chunk_blocks, end = transcript.read_chunk(
                progress.position,
                int(min(available_tokens * chunk_fraction, _UNLIMITED_TOKENS)),
                limits.estimate_added_tokens,
            )
            prompt_block = build_text_block(
                build_pass_prompt(prompt, is_first=not notes_blocks, is_last=end == transcript.end)
            )
            body["messages"] = [{"role": "user", "content": [*notes_blocks, *chunk_blocks, prompt_block]}]
            request = ModelRequest(
                MessagesApi(),
                body,
                body,
                estimate_request_size(body),
                self._context.caller,
                is_summary_request=True,
            )
            try:
                result = yield from self._request_summary(request, limits, pass_output_tokens)
            except ContextOverflowError:
                overflow_count += 1
                continue
            if isinstance(result, NoSummary):
                return result
            progress.text, progress.position = result, end
        return progress.text + (
            _SKIPPED_MEDIA_NOTICE.format(len(transcript.skipped_media_indexes))
            if transcript.skipped_media_indexes
            else ""
        )

    def _build_pass_body(self, limits: ModelLimits) -> Json:
        source = strip_output_constraints(self._request.view)
        window = limits.window or _UNLIMITED_TOKENS
        body: Json = {
            "model": self._model,
            "max_tokens": max(1, min(self._options.max_tokens, window // _OUTPUT_WINDOW_DIVISOR)),
        }
        if self._model == self._context.model:
            body |= {field: source[field] for field in _PASS_FIELDS if field in source}
            if (source.get("thinking", {}).get("budget_tokens") or 0) >= body["max_tokens"]:
                body.pop("thinking", None)
        # The system prompt is not summarized, but a short one is included as context.
        system = source.get("system") if self._options.includes_system else None
        if (
            system
            and limits.estimate_added_tokens(estimate_overhead_size({"system": system}))
            < window // _SYSTEM_WINDOW_DIVISOR
        ):
            body["system"] = system
        return body

    def _check_pass_limit(self, limits: ModelLimits, available_tokens: float) -> None:
        """Raise `TooManyPassesError` at `max_passes`, or before any call if the estimate exceeds it."""
        max_passes = self._context.policy.max_passes
        pass_count = len(self._progress.usages)
        remaining_size = Size() if pass_count else estimate_messages_size(self._request.view["messages"])
        notes_tokens = 0 if pass_count else min(available_tokens * _MAX_NOTES_FRACTION, self._target_tokens)
        if pass_count >= max_passes or limits.estimate_added_tokens(remaining_size) > available_tokens + (
            available_tokens - notes_tokens
        ) * (max_passes - 1):
            raise TooManyPassesError(max_passes)

    def _request_summary(
        self, request: ModelRequest, limits: ModelLimits, min_output_tokens: int
    ) -> Flow[str | NoSummary]:
        send = partial(create_message_via_stream, self._upstream)
        message = (yield from call_model(send, request, limits, min_output_tokens)).message
        usage = reconcile_usage(message["usage"], request, message["content"], limits)
        self._progress.usages.append(usage)
        yield build_usage_event(request, "summarization", usage)
        tools = self._request.view.get("tools") or ()
        return extract_llm_summary(
            message, request.view["messages"], tools, includes_record=self._includes_record
        )
