"""Tracks each model's context window and tokenizer calibration, and sizes requests against them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from operator import mul

from compactd.engine.clock import SYSTEM_CLOCK, Clock
from compactd.engine.effects import Flow
from compactd.engine.model.upstream import WindowInfo
from compactd.errors import ContextOverflowError
from compactd.history.token_estimates import Size

# Columns: ascii, non_ascii, thinking, media, framing, and the chat template's constant.
_PRIOR_RATES = (1.0, 1.0, 1.0, 1.0, 1.0, 0.0)
_INDEPENDENT_STDDEVS = (0.1, 1.0, 0.4, 0.6, 0.7, 300.0)
_CORRELATED_STDDEVS = (0.5, 0.5, 0.5, 0.0, 0.0, 0.0)  # A tokenizer's error correlates across all text.
_MIN_RATES = (0.3, 0.2, 0.0, 0.05, 0.0, 0.0)
# After the warm-up, only a sample of the observations is used while the error is within the tolerance.
_WARM_UP_OBSERVATIONS = 50
_SAMPLING_INTERVAL = 8
_SAMPLING_ERROR_TOLERANCE = 0.15
_COVARIANCE_DECAY = 0.002
_RELATIVE_NOISE = 0.04
_TEMPLATE_NOISE_TOKENS = 10
# A reported count outside these bounds, relative to the estimate, is ignored.
_MIN_PLAUSIBLE_RATIO = 0.25
_MAX_PLAUSIBLE_RATIO = 12.0
_MAX_TEMPLATE_TOKENS = 1000
# A count is constant if it repeats although the estimate changed by more than one part in this many.
_CONSTANT_COUNT_DIVISOR = 10
_PRIOR_COVARIANCE = [
    [
        row_stddev * column_stddev + (independent_stddev**2 if row == column else 0)
        for column, column_stddev in enumerate(_CORRELATED_STDDEVS)
    ]
    for row, (row_stddev, independent_stddev) in enumerate(
        zip(_CORRELATED_STDDEVS, _INDEPENDENT_STDDEVS, strict=True)
    )
]

_REPORTED_WINDOW_TTL_SECONDS = 60
_LEARNED_WINDOW_TTL_SECONDS = 3600
# The safety margin on an estimate, before and after the upstream has reported the prompt's exact count.
_DEFAULT_MARGIN = 0.03
_EXACT_COUNT_MARGIN = _DEFAULT_MARGIN / 10
_RESERVED_TOKENS = 8
_SMALL_OUTPUT_TOKENS = 1024
# The reserve for a reply. The divisors apply to the window, or to the tokens that the overhead leaves.
_DEFAULT_REPLY_TOKENS = 4096
_MAX_REPLY_TOKENS = 16_384
_MIN_REPLY_WINDOW_DIVISOR = 8
_MAX_REPLY_WINDOW_DIVISOR = 4
_REPLY_AVAILABLE_DIVISOR = 2
# Corrections after an overflow error that omits the prompt's count or the window.
_OVERFLOW_ESTIMATE_FACTOR = 1.25
_LARGE_OUTPUT_PROMPT_DIVISOR = 2
_OUTPUT_BACKOFF_DIVISOR = 4
_WINDOW_BACKOFF_FRACTION = 2 / 3
_MIN_MEDIA_CORRECTION = 0.05
# The usable fraction of the window of an upstream that truncates silently, since the estimate may be low.
_USABLE_WINDOW_FRACTION = 0.88
# A count between this fraction of the window and the window indicates truncation.
_WINDOW_BOUNDARY_FRACTION = 0.99


class Calibration:
    """An estimator of one model's token counts, fitted to the usage that the upstream reports.

    It is a Kalman filter over one rate for each field of `Size`, plus a constant for the chat template. The
    first observation has almost full weight. Later ones are averaged, and update only the rates that they
    involve.
    """

    def __init__(self) -> None:
        # The rates and their covariance are replaced atomically, so that threads need no lock.
        self._state: tuple[tuple[float, ...], list[list[float]]] = (_PRIOR_RATES, _PRIOR_COVARIANCE)
        self._last_observation = (0, 0)
        self._observation_count = 0

    def estimate_tokens(self, size: Size) -> int:
        """Return the token count of a complete request of `size`."""
        return round(sum(map(mul, self._state[0], (*size, 1))))

    def estimate_added_tokens(self, size: Size) -> int:
        """Return the token count that content of `size` adds to a request."""
        return round(sum(map(mul, self._state[0], size)))

    def observe_usage(self, size: Size, reported_tokens: int) -> None:
        """Update the rates with the upstream's count, `reported_tokens`, for a request of `size`."""
        min_tokens = _MIN_PLAUSIBLE_RATIO * (size.ascii + size.non_ascii)
        max_tokens = _MAX_PLAUSIBLE_RATIO * size.total + _MAX_TEMPLATE_TOKENS
        if not reported_tokens or not min_tokens <= reported_tokens <= max_tokens:
            return
        last_total, last_reported = self._last_observation
        self._last_observation = (size.total, reported_tokens)
        if (
            reported_tokens == last_reported
            and abs(size.total - last_total) > size.total / _CONSTANT_COUNT_DIVISOR
        ):
            # The upstream reports a constant, so the earlier observations are invalid too.
            self._state = (_PRIOR_RATES, _PRIOR_COVARIANCE)
            return
        self._observation_count += 1
        can_skip = (
            self._observation_count > _WARM_UP_OBSERVATIONS and self._observation_count % _SAMPLING_INTERVAL
        )
        if can_skip and abs(self.estimate_tokens(size) / reported_tokens - 1) < _SAMPLING_ERROR_TOLERANCE:
            return
        rates, covariance = self._state
        features = (*size, 1)
        cross_covariance = [sum(map(mul, row, features)) for row in covariance]
        variance = (
            sum(map(mul, cross_covariance, features))
            + (_RELATIVE_NOISE * reported_tokens + _TEMPLATE_NOISE_TOKENS) ** 2
        )
        scaled_residual = (reported_tokens - sum(map(mul, rates, features))) / variance
        self._state = (
            tuple(
                max(min_rate, rate + row_gain * scaled_residual)
                for min_rate, rate, row_gain in zip(_MIN_RATES, rates, cross_covariance, strict=True)
            ),
            [
                [
                    (cell - row_gain * column_gain / variance) * (1 - _COVARIANCE_DECAY)
                    + prior * _COVARIANCE_DECAY
                    for cell, column_gain, prior in zip(row, cross_covariance, prior_row, strict=True)
                ]
                for row, row_gain, prior_row in zip(
                    covariance, cross_covariance, _PRIOR_COVARIANCE, strict=True
                )
            ],
        )


@dataclass(slots=True)
class WindowCache:
    """A model's context window from the model list and from overflow errors, each with an expiry time."""

    clock: Clock = SYSTEM_CLOCK
    reported: WindowInfo = field(default_factory=WindowInfo)
    reported_expires_at: float = 0
    _learned_tokens: int | None = None
    _learned_expires_at: float = 0
    has_truncated: bool = False

    @property
    def overflow_behavior(self) -> str:
        """The upstream's behavior on context overflow, as in `WindowInfo.overflow_behavior`."""
        return "truncates" if self.has_truncated else self.reported.overflow_behavior

    @property
    def learned_tokens(self) -> int | None:
        """The window from an overflow error, or None if it has expired."""
        return self._learned_tokens if self.clock.get_monotonic_time() < self._learned_expires_at else None

    def record_window(self, tokens: int) -> None:
        """Cache `tokens` as the window that an overflow error indicated."""
        self._learned_tokens = tokens
        self._learned_expires_at = self.clock.get_monotonic_time() + _LEARNED_WINDOW_TTL_SECONDS

    def refresh_expired_window(
        self, fetch_window: Callable[[], Flow[WindowInfo]], ttl_seconds: float = _REPORTED_WINDOW_TTL_SECONDS
    ) -> Flow[None]:
        """Run `fetch_window` if the reported window has expired, and cache the result for `ttl_seconds`."""
        if self.clock.get_monotonic_time() < self.reported_expires_at:
            return
        if self.reported_expires_at:  # Concurrent requests use the stale value instead of querying too.
            self.reported_expires_at = self.clock.get_monotonic_time() + ttl_seconds
        window_info = yield from fetch_window()
        if window_info.tokens and self.reported.tokens not in (None, window_info.tokens):
            self._learned_tokens = None  # The upstream was restarted with another window.
        if window_info.tokens or not self.reported.tokens:
            self.reported = window_info
        self.reported_expires_at = self.clock.get_monotonic_time() + (
            ttl_seconds if window_info.tokens else _REPORTED_WINDOW_TTL_SECONDS
        )

    def resolve_window(self, configured_window: int | None) -> int | None:
        """Return the window from an overflow error, else `configured_window`, else the reported one."""
        window = self.learned_tokens or configured_window or self.reported.tokens
        if self.reported.overflow_behavior == "truncates" and self.reported.tokens and window:
            return min(window, int(self.reported.tokens * _USABLE_WINDOW_FRACTION))
        return window


@dataclass(slots=True)
class TokenCountStats:
    """Statistics on an upstream's prompt token counts, which `truncation.py` reads and writes."""

    baseline_estimate: int = 0
    baseline_count: int = 0
    """The count of the longest prompt that appeared untruncated. Its estimate was `baseline_estimate`."""
    non_text_tokens: int = 0
    """The part of `baseline_count` that may be media and thinking, which `baseline_estimate` excludes."""
    max_count: int = 0
    long_prompt_count: int = 0
    verified_tokens: float = 0
    """The prompt size that a probe verified as untruncated, or infinity if no probe can verify it."""
    is_truncation_suspected: bool = False


@dataclass(slots=True)
class ModelStats:
    """The measurements that all requests for one model share."""

    window: WindowCache
    calibration: Calibration = field(default_factory=Calibration)
    count_stats: TokenCountStats = field(default_factory=TokenCountStats)


def _is_media_dominant(size: Size) -> bool:
    return size.media * 2 >= size.total


class ModelLimits:
    """The token estimates and limits for one request, corrected by the upstream's overflow errors."""

    def __init__(self, model_stats: ModelStats, configured_window: int | None) -> None:
        self.model_stats = model_stats
        self.window = model_stats.window.resolve_window(configured_window)
        # Strict mode rejects a prompt by its estimate. Otherwise the upstream's exact count decides.
        self._is_strict = model_stats.window.overflow_behavior != "rejects" or bool(
            configured_window and not model_stats.window.learned_tokens
        )
        self._correction = self._media_correction = 1.0
        self._margin = _DEFAULT_MARGIN

    def estimate_tokens(self, size: Size) -> int:
        """Return the token count of a complete request of `size`."""
        return round(
            self.model_stats.calibration.estimate_tokens(self._apply_media_correction(size))
            * self._correction
        )

    def estimate_added_tokens(self, size: Size) -> int:
        """Return the token count that content of `size` adds to a request."""
        return round(
            self.model_stats.calibration.estimate_added_tokens(self._apply_media_correction(size))
            * self._correction
        )

    def _apply_media_correction(self, size: Size) -> Size:
        return size._replace(media=size.media * self._media_correction) if size.media else size

    def compute_token_ratio(self, size: Size) -> float:
        """Return the model tokens per budget token for the text of `size`, at least 1."""
        text_size = Size(size.ascii, size.non_ascii)
        return max(1.0, self.estimate_added_tokens(text_size) / text_size.total) if text_size.total else 1.0

    def compute_available_tokens(self, size: Size) -> float:
        """Return the tokens available for output after a prompt of `size`."""
        return (
            self.window - self.estimate_tokens(size) * (1 + self._margin) - _RESERVED_TOKENS
            if self.window
            else inf
        )

    def compute_capacity(self, output_tokens: int) -> float:
        """Return the tokens of the largest prompt that leaves `output_tokens` of the window available."""
        return (self.window - output_tokens - _RESERVED_TOKENS) / (1 + self._margin) if self.window else inf

    def compute_reserved_output_tokens(self, max_tokens: int, overhead_size: Size) -> int:
        """Return the output tokens to reserve for thinking and text, at most `max_tokens`."""
        if not self.window:
            return min(max_tokens, _SMALL_OUTPUT_TOKENS)
        default_tokens = min(_DEFAULT_REPLY_TOKENS, self.window // _MAX_REPLY_WINDOW_DIVISOR)
        target_tokens = max(self.window // _MIN_REPLY_WINDOW_DIVISOR, default_tokens)
        available_limit = max(1, int(self.compute_available_tokens(overhead_size) / _REPLY_AVAILABLE_DIVISOR))
        return min(max_tokens, target_tokens, _MAX_REPLY_TOKENS, available_limit)

    def clamp_max_tokens(self, size: Size, max_tokens: int) -> int:
        """Return `max_tokens`, lowered to the tokens available after a prompt of `size`.

        In strict mode, raise `ContextOverflowError` if the prompt text alone exhausts the context window.
        """
        available_tokens = self.compute_available_tokens(size)
        if self.window is None or available_tokens >= max_tokens:
            return max_tokens
        if self._is_strict and self.estimate_tokens(size._replace(media=0, thinking=0)) >= self.window:
            raise ContextOverflowError(self.window, self.estimate_tokens(size))
        # An overestimate must not truncate the reply, so a minimum applies until the count is exact.
        min_output_tokens = 1 if self._margin < _DEFAULT_MARGIN else self.window // _MIN_REPLY_WINDOW_DIVISOR
        return min(max_tokens, max(int(available_tokens), min_output_tokens))

    def record_overflow(self, error: ContextOverflowError, size: Size, max_tokens: int) -> None:
        """Correct the window or the estimate after a request of `size` and `max_tokens` raised `error`."""
        self._is_strict = True
        if error.window:
            self._record_window(error.window)
        if error.prompt_tokens:
            self._margin = _EXACT_COUNT_MARGIN
            if not _is_media_dominant(size):
                self.model_stats.calibration.observe_usage(size, error.prompt_tokens)
            self._rescale_estimate(size, error.prompt_tokens)
        tokens = max(1, self.estimate_tokens(size))
        if self.window is not None and tokens + max_tokens > self.window:
            return
        if error.window and not error.prompt_tokens:
            self._rescale_estimate(size, max(tokens * _OVERFLOW_ESTIMATE_FACTOR, error.window - max_tokens))
        elif max_tokens > max(tokens // _LARGE_OUTPUT_PROMPT_DIVISOR, _SMALL_OUTPUT_TOKENS):
            # The error has no counts. `max_tokens` may be the cause, and lowering it loses no history.
            self.window = tokens + max_tokens // _OUTPUT_BACKOFF_DIVISOR
        else:
            self._record_window(
                max(_SMALL_OUTPUT_TOKENS, int((tokens + max_tokens) * _WINDOW_BACKOFF_FRACTION))
            )

    def _record_window(self, window: int) -> None:
        self.window = window
        self.model_stats.window.record_window(window)

    def _rescale_estimate(self, size: Size, tokens: float) -> None:
        """Scale the estimate of `size` to `tokens`. If media dominates, scale only that imprecise part."""
        if _is_media_dominant(size):
            media_tokens = max(1, self.estimate_added_tokens(Size(media=size.media)))
            self._media_correction *= max(
                _MIN_MEDIA_CORRECTION, 1 + (tokens - self.estimate_tokens(size)) / media_tokens
            )
        else:
            self._correction *= tokens / max(1, self.estimate_tokens(size))

    def record_truncation(self, retained_tokens: int) -> None:
        """Record that the upstream silently truncated a prompt to `retained_tokens`."""
        self.model_stats.window.has_truncated = True
        self._record_window(int(retained_tokens * _USABLE_WINDOW_FRACTION))

    def check_window_boundary(self, reported_tokens: int) -> None:
        """Raise `ContextOverflowError` if `reported_tokens` reaches a window that may truncate prompts."""
        overflow_behavior, window = self.model_stats.window.overflow_behavior, self.window
        if not window or overflow_behavior == "rejects":
            return
        if overflow_behavior == "truncates" and reported_tokens > window:
            raise ContextOverflowError(window, reported_tokens)
        if window * _WINDOW_BOUNDARY_FRACTION <= reported_tokens <= window:
            self._record_window(window)
            raise ContextOverflowError(window)
