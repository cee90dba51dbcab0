"""Detects silent prompt truncation by an upstream.

A low token count is not proof: some upstreams report a constant, or only uncached tokens. Two probe requests
of known size confirm or rule out truncation.
"""

import logging
import secrets
from collections.abc import Callable
from math import inf

from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import ModelRequest
from compactd.engine.effects import Flow
from compactd.engine.model.limits import ModelLimits
from compactd.errors import ContextOverflowError, UpstreamError
from compactd.history.messages import Json, build_text_block
from compactd.history.token_estimates import Size, estimate_request_size, estimate_text_size

_MIN_WINDOW_TOKENS = 2048
_MIN_TRUNCATED_PROMPT_TOKENS = 1024  # Ollama truncates a prompt to half its window.
# A count below this fraction of the estimate, or above this multiple of it, is implausible.
_MIN_COUNT_FRACTION = 0.6
_MAX_COUNT_FACTOR = 2
# A count that stops growing is weaker evidence, so it is probed only while a probe is cheap.
_MAX_STALL_PROBE_TOKENS = 48_000
# A prompt is compared with the baseline, or replaces it, once it is larger by this factor.
_MIN_GROWTH_FACTOR = 1.05
# The limits of `_has_token_count_stalled` that cause a probe, and those that fail a sent stream.
_PROBE_GROWTH_FRACTION = 2 / 3
_PROBE_SHORTFALL_FRACTION = 0.04
_ERROR_GROWTH_FRACTION = 1 / 3
_ERROR_SHORTFALL_FRACTION = 0.1
_MIN_LONG_PROMPT_COUNT = 2
_SHORT_PROBE_TOKENS = 300
_LONG_PROBE_FACTOR = 1.5
# A prompt is untruncated if its count is at least this fraction of its estimate.
_UNTRUNCATED_FRACTION = 0.85
# The upstream's counts are usable if the short probe's count is within these ratios of its estimate.
_MIN_PROBE_RATIO = 0.5
_MAX_PROBE_RATIO = 3
_MESSAGE_FRAMING_TOKENS = 4
_PROBE_OUTPUT_TOKENS = 16
_PROBE_TEXT = "This text only measures how much of a long prompt is read, and it needs no answer at all. " * 4

log = logging.getLogger("compactd")


class TruncationCheck:
    """A check of the prompt token count that the upstream reports for one request."""

    def __init__(self, request: ModelRequest, limits: ModelLimits) -> None:
        self._request = request
        self._limits = limits
        self._stats = limits.model_stats.count_stats
        self._window = limits.model_stats.window
        # Upstreams differ too much in how they count media and earlier thinking.
        self._text_size = request.size._replace(media=0, thinking=0)
        self._estimated_tokens = (
            0 if self._window.reported.never_truncates else limits.estimate_tokens(self._text_size)
        )
        self._is_truncating_upstream = self._window.overflow_behavior == "truncates" and bool(limits.window)
        min_risky_tokens = (
            (limits.window or 0) * _MIN_COUNT_FRACTION if self._is_truncating_upstream else _MIN_WINDOW_TOKENS
        )
        self._is_at_risk = self._estimated_tokens > max(min_risky_tokens, self._stats.verified_tokens)

    @property
    def requires_stream_buffering(self) -> bool:
        """Whether a stream must be buffered until its token count arrives, which is at its end."""
        stats = self._stats
        if not self._is_at_risk:
            return False
        if stats.long_prompt_count < _MIN_LONG_PROMPT_COUNT or stats.is_truncation_suspected:
            return True
        return not self._limits.window and self._is_above_next_power_of_two

    def check_tokens_before_response(
        self, reported_tokens: int, send_probe: Callable[[ModelRequest], Flow[int]]
    ) -> Flow[None]:
        """Raise `ContextOverflowError` if the prompt was truncated. `send_probe` returns a probe's count."""
        self._limits.check_window_boundary(reported_tokens)
        if self._indicates_prompt_truncation(reported_tokens):
            if window := (yield from self._probe_window(reported_tokens, send_probe)):
                self._stats.is_truncation_suspected = False
                self._limits.record_truncation(window)
                log.info("The upstream truncates prompts for %.80r to about %d tokens.", self._model, window)
                if self._max_estimated_tokens > window * _UNTRUNCATED_FRACTION:
                    raise ContextOverflowError(self._limits.window)
            # An upstream that undercounts will do so again, so its streams remain buffered.
            self._stats.is_truncation_suspected = self._is_token_count_below_minimum(reported_tokens)
        self._record_token_count(reported_tokens)

    def check_tokens_after_stream(self, reported_tokens: int) -> None:
        """Raise an `ApiError` if `reported_tokens` indicates prompt truncation in a streamed call."""
        self._limits.check_window_boundary(reported_tokens)
        if not self._indicates_prompt_truncation(reported_tokens):
            self._record_token_count(reported_tokens)
            return
        self._stats.is_truncation_suspected = True
        if self._is_token_count_below_minimum(reported_tokens) or self._has_token_count_stalled(
            reported_tokens + self._stats.non_text_tokens, _ERROR_GROWTH_FRACTION, _ERROR_SHORTFALL_FRACTION
        ):
            message = "The upstream's token count indicates a truncated prompt. Retry the request."
            raise UpstreamError(502, message)

    @property
    def _model(self) -> str:
        return str(self._request.view["model"])

    @property
    def _extrapolated_tokens(self) -> float:
        """The count extrapolated from the baseline, since truncated prompts bias the calibration low."""
        return self._stats.baseline_count * self._text_size.total / (self._stats.baseline_estimate or 1)

    @property
    def _max_estimated_tokens(self) -> float:
        return max(self._estimated_tokens, self._extrapolated_tokens)

    @property
    def _is_above_next_power_of_two(self) -> bool:
        """Whether the token estimate exceeds `_next_power_of_two`, a likely context window size."""
        return bool(self._stats.baseline_count) and self._next_power_of_two < min(
            self._max_estimated_tokens, _MAX_STALL_PROBE_TOKENS
        )

    @property
    def _next_power_of_two(self) -> int:
        return 1 << (self._stats.max_count - 1).bit_length()

    def _is_token_count_below_minimum(self, reported_tokens: int) -> bool:
        return reported_tokens < self._estimated_tokens * _MIN_COUNT_FRACTION

    def _has_token_count_stalled(self, reported_tokens: int, growth: float, shortfall: float) -> bool:
        """Return whether `reported_tokens` grew less than `_extrapolated_tokens` predicts.

        Its increase must be below the fraction `growth` of the expected increase, and its relative error must
        exceed `shortfall`.
        """
        stats, extrapolated_tokens = self._stats, self._extrapolated_tokens
        return reported_tokens - stats.baseline_count < (
            extrapolated_tokens - stats.baseline_count
        ) * growth and reported_tokens < extrapolated_tokens * (1 - shortfall)

    def _indicates_prompt_truncation(self, reported_tokens: int) -> bool:
        stats = self._stats
        if not self._is_at_risk or not reported_tokens:
            return False
        if self._is_token_count_below_minimum(reported_tokens):
            has_varying_counts = stats.baseline_count not in (0, reported_tokens)
            return (
                reported_tokens >= _MIN_TRUNCATED_PROMPT_TOKENS
                or has_varying_counts
                or self._is_truncating_upstream
            )
        if not stats.baseline_count or self._limits.window or reported_tokens > _MAX_STALL_PROBE_TOKENS:
            return False
        if self._is_above_next_power_of_two and reported_tokens <= self._next_power_of_two:
            return True
        return (
            self._text_size.total >= stats.baseline_estimate * _MIN_GROWTH_FACTOR
            and self._has_token_count_stalled(
                reported_tokens, _PROBE_GROWTH_FRACTION, _PROBE_SHORTFALL_FRACTION
            )
        )

    def _record_token_count(self, reported_tokens: int) -> None:
        stats, text_tokens = self._stats, self._text_size.total
        if self._estimated_tokens < _SHORT_PROBE_TOKENS:
            return
        non_text_tokens = round(self._request.size.media + self._request.size.thinking)
        if (
            self._estimated_tokens * _MIN_COUNT_FRACTION
            <= reported_tokens
            <= (self._estimated_tokens + non_text_tokens) * _MAX_COUNT_FACTOR
        ):
            stats.max_count = max(stats.max_count, reported_tokens)
            if (
                text_tokens >= stats.baseline_estimate * _MIN_GROWTH_FACTOR
                and reported_tokens > stats.baseline_count
            ):
                stats.baseline_estimate, stats.baseline_count, stats.non_text_tokens = (
                    text_tokens,
                    reported_tokens,
                    non_text_tokens,
                )
        if self._is_at_risk:
            stats.long_prompt_count += 1 if stats.baseline_count else _MIN_LONG_PROMPT_COUNT

    def _probe_window(
        self, reported_tokens: int, send_probe: Callable[[ModelRequest], Flow[int]]
    ) -> Flow[int | None]:
        """Return the tokens to which the upstream truncates a probe longer than the request, or None."""
        short_probe = self._build_probe_request(_SHORT_PROBE_TOKENS)
        long_probe = self._build_probe_request(self._max_estimated_tokens * _LONG_PROBE_FACTOR)
        try:
            short_count = yield from send_probe(short_probe)
            has_usable_counts = (
                short_count != reported_tokens
                and _MIN_PROBE_RATIO < short_count / short_probe.size.total < _MAX_PROBE_RATIO
            )
            long_count = (yield from send_probe(long_probe)) if has_usable_counts else 0
        except UpstreamError as error:
            if error.status != 400:
                raise
            long_count = 0  # An upstream that rejects a long prompt does not truncate it.
        min_untruncated_tokens = long_probe.size.total * _UNTRUNCATED_FRACTION
        if long_count and long_count < min_untruncated_tokens * min(1, short_count / short_probe.size.total):
            return long_count
        self._stats.verified_tokens = min_untruncated_tokens if long_count else inf
        return None

    def _build_probe_request(self, tokens: float) -> ModelRequest:
        """Return a probe of about `tokens` tokens.

        It has many short turns, so that any truncation strategy shortens it, and a random prefix, so that it
        misses the prompt cache.
        """
        message_tokens = (estimate_text_size(_PROBE_TEXT) + Size(framing=_MESSAGE_FRAMING_TOKENS)).total
        # An odd number of filler messages makes the last message a user message.
        filler_count = int(tokens / message_tokens / 2 + 1) * 2 - 1
        texts = [secrets.token_hex(4), *[_PROBE_TEXT] * filler_count, "Say OK."]
        messages = [
            {"role": "assistant" if index % 2 else "user", "content": [build_text_block(text)]}
            for index, text in enumerate(texts)
        ]
        body: Json = {"model": self._model, "max_tokens": _PROBE_OUTPUT_TOKENS, "messages": messages}
        return ModelRequest(MessagesApi(), body, body, estimate_request_size(body), self._request.caller)
