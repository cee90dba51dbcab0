"""Compaction planning: the trigger, the summary budget, the cut and the retry delay.

`plan_compaction` is a pure function. Each caller measures its request as `PlannerLimits` and passes its
preset: `THRESHOLD_CONFIG`, `AUTO_CONFIG`, `SESSION_CONFIG` or `ONE_SHOT_CONFIG`.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

from compactd.engine.policy import DEFAULT_BUDGET, DEFAULT_TRIGGER, MIN_BUDGET
from compactd.history.cuts import DEFAULT_KEEP_TURNS, find_cut_points, find_latest_turn_start
from compactd.history.messages import Json, count_assistant_messages

# Turns before the first retry when the client cannot see the failure, and so cannot stop the retries.
SILENT_FAILURE_RETRY_TURNS = 4
_MAX_RETRY_TURNS = 64
_MAX_RETRY_DOUBLINGS = 6

# A background summary starts when the history fills this fraction of the tokens from overhead to trigger.
_AHEAD_FRACTION = 0.75
# The minimum saving as a fraction of the trigger. A request that stays above the trigger is due on every
# turn, so its compaction must save more.
_MIN_SAVING_FRACTION = 1 / 8
_MIN_SAVING_FRACTION_ABOVE_TRIGGER = 1 / 2
# Limits on the latest turn when it is quoted after a summary.
_QUOTE_TRIGGER_FRACTION = 1 / 2
_QUOTE_AVAILABLE_FRACTION = 0.9
# Limits on a summary: a fraction of the window, and one of three equal parts of the window less the prompt.
_SUMMARY_WINDOW_FRACTION = 1 / 4
_SUMMARY_AVAILABLE_DIVISOR = 3
# The default budget of a prefix compaction, as a fraction of the trigger, and its maximum.
_BUDGET_TRIGGER_FRACTION = 0.075
_MAX_DEFAULT_BUDGET = 8192
# The default and the largest `keep_tokens`, as fractions of the tokens from overhead and summary to trigger.
_DEFAULT_KEEP_FRACTION = 3 / 8
_MAX_KEEP_FRACTION = 0.7
_MAX_DEFAULT_KEEP_TOKENS = 40_000


class PlannerLimits(NamedTuple):
    """The measured size of one request, and the model's and the user's limits, in the model's tokens."""

    estimate_added_tokens: Callable[[list[Json]], int]
    """Return the tokens that the given messages add to a request."""
    request_tokens: int
    prompt_tokens: int
    """The system prompt and the tools."""
    max_budget: int
    """The upper limit on the summary budget, in the record's tokens."""
    pinned_tokens: int = 0
    """Other content that no cut removes: pinned context, or a session's unsent messages."""
    previous_summary_tokens: int = 0
    token_ratio: float = 1
    """Model tokens per token of the summary budget."""
    window: int | None = None
    capacity: float = inf
    """The largest request that leaves enough of `window` for the reply."""
    trigger: int | None = None
    """The requested trigger, or None for the preset's default."""
    keep_turns: int | None = None
    has_overflowed: bool = False
    """Whether the upstream has rejected the request as too long."""

    @property
    def overhead_tokens(self) -> int:
        """The token count of the request content that compaction cannot remove."""
        return self.prompt_tokens + self.pinned_tokens


class PlanSizes(NamedTuple):
    """The sizes that a `PlannerConfig` derives from `PlannerLimits`. `Plan` describes each."""

    trigger: float
    budget: int
    summary_tokens: float
    max_retained_tokens: float
    capacity: float


class PlannerConfig(Protocol):
    """The sizing rules of one compaction mode."""

    def compute_sizes(self, limits: PlannerLimits) -> PlanSizes:
        """Return the trigger, the summary budget and the retention limit for `limits`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """The compaction plan for one history. Sizes are in the model's tokens unless stated otherwise."""

    history: list[Json]
    estimate_added_tokens: Callable[[list[Json]], int]
    """Return the tokens that the given messages add to a request."""
    request_tokens: int
    """The size of the complete request."""
    overhead_tokens: int
    """The part of the request that no cut removes, such as the system prompt and the tools."""
    trigger: float
    budget: int
    """The summary budget, in the record's tokens."""
    summary_tokens: float
    """The expected size of the next summary."""
    max_retained_tokens: float
    """The limit for retaining older turns verbatim. The latest turn may exceed it."""
    capacity: float = inf
    """The largest request that leaves enough of the window for the reply."""
    keep_turns: int | None = None
    """The requested number of retained replies. Only a request above `capacity` retains fewer."""
    has_overflowed: bool = False
    """Whether the upstream has rejected the request as too long, regardless of the estimate."""

    @property
    def is_within_capacity(self) -> bool:
        """Whether the request can be sent without compaction."""
        return not self.has_overflowed and self.request_tokens <= self.capacity

    @property
    def is_due(self) -> bool:
        """Whether the request has reached `trigger` or exceeds `capacity`."""
        return self.request_tokens >= self.trigger or not self.is_within_capacity

    @property
    def is_near_trigger(self) -> bool:
        """Whether the request size has reached the threshold for starting a background summary."""
        return (
            self.is_due
            or self.request_tokens - self.overhead_tokens
            >= (self.trigger - self.overhead_tokens) * _AHEAD_FRACTION
        )

    def choose_cut(self) -> int | None:
        """Return the number of messages to summarize on explicit request, or None if no cut is valid."""
        return next(iter(self._find_acceptable_cuts()), None)

    def choose_automatic_cut(self) -> int | None:
        """Return the first cut that satisfies `saves_enough_tokens`, for an automatic compaction, or None."""
        for cut in self._find_acceptable_cuts():
            retained = self.history[cut:]
            violates_keep_turns = self.is_within_capacity and count_assistant_messages(retained) < (
                self.keep_turns or 0
            )
            if not violates_keep_turns and self.saves_enough_tokens(self.estimate_added_tokens(retained)):
                return cut
        return None

    def saves_enough_tokens(self, retained_tokens: int) -> bool:
        """Return whether compacting with `retained_tokens` left verbatim avoids an immediate recompaction."""
        tokens_after = self.overhead_tokens + self.summary_tokens + retained_tokens
        if not self.is_within_capacity:
            return tokens_after < self.request_tokens and tokens_after <= self.capacity
        fraction = _MIN_SAVING_FRACTION if tokens_after < self.trigger else _MIN_SAVING_FRACTION_ABOVE_TRIGGER
        return self.request_tokens - tokens_after >= self.trigger * fraction

    def compute_keep_tokens(self, requested_tokens: int | None) -> float:
        """Return the size of the working set plus the recent turns, well below the next compaction."""
        # A request that overflowed an unknown window is the only evidence of that window's size.
        max_request_tokens = min(self.trigger, self.capacity, self.request_tokens)
        available_tokens = max(0, max_request_tokens - self.overhead_tokens - self.summary_tokens)
        if requested_tokens is None:
            return min(_MAX_DEFAULT_KEEP_TOKENS, available_tokens * _DEFAULT_KEEP_FRACTION)
        return min(requested_tokens, available_tokens * _MAX_KEEP_FRACTION)

    def find_cut_within(self, max_tokens: float, acceptable_cut: int) -> int:
        """Return the first cut that retains at most `max_tokens`, but no less than the latest turn.

        The result may retain less than that turn only if `acceptable_cut` does.
        """
        last_cut = max(acceptable_cut, find_latest_turn_start(self.history))
        cuts = [cut for cut in find_cut_points(self.history, len(self.history)) if cut <= last_cut]
        index = bisect_left(
            cuts, True, key=lambda cut: self.estimate_added_tokens(self.history[cut:]) <= max_tokens
        )
        return cuts[min(index, len(cuts) - 1)]

    def compute_quote_budget(self, reserved_tokens: float = 0) -> int:
        """Return the tokens available for quoting the latest turn after a summary and `reserved_tokens`."""
        available_tokens = self.capacity - self.overhead_tokens - self.summary_tokens - reserved_tokens
        return int(
            max(0, min(self.trigger * _QUOTE_TRIGGER_FRACTION, available_tokens * _QUOTE_AVAILABLE_FRACTION))
        )

    def _find_acceptable_cuts(self) -> list[int]:
        """Return the acceptable cuts in ascending order, so that the first retains the most messages."""
        cuts = find_cut_points(
            self.history, DEFAULT_KEEP_TURNS if self.keep_turns is None else self.keep_turns
        )
        if self.keep_turns is not None and self.is_within_capacity:
            return cuts[:1]
        latest_turn_start = find_latest_turn_start(self.history)
        latest_turn_cut = max((cut for cut in cuts if cut <= latest_turn_start), default=0)

        def is_acceptable_cut(cut: int) -> bool:
            # The latest turn is summarized only if the request cannot fit otherwise.
            if cut > latest_turn_cut:
                return not self.is_within_capacity
            retained_tokens = self.estimate_added_tokens(self.history[cut:])
            if cut < latest_turn_cut:
                return retained_tokens <= self.max_retained_tokens
            return (
                self.is_within_capacity
                or cut == cuts[-1]
                or self.overhead_tokens + self.summary_tokens + retained_tokens <= self.capacity
            )

        return list(filter(is_acceptable_cut, cuts))


def plan_compaction(history: list[Json], limits: PlannerLimits, config: PlannerConfig) -> Plan:
    """Return the plan for a request that contains `history`, sized by the rules of `config`."""
    sizes = config.compute_sizes(limits)
    return Plan(
        history=history,
        estimate_added_tokens=limits.estimate_added_tokens,
        request_tokens=limits.request_tokens,
        overhead_tokens=limits.overhead_tokens,
        trigger=sizes.trigger,
        budget=sizes.budget,
        summary_tokens=sizes.summary_tokens,
        max_retained_tokens=sizes.max_retained_tokens,
        capacity=sizes.capacity,
        keep_turns=limits.keep_turns,
        has_overflowed=limits.has_overflowed,
    )


def compute_default_budget(trigger: int, window: int | None) -> int:
    """Return the budget of a prefix compaction at `trigger` tokens, if the user set none."""
    budget = int(min(trigger, window or trigger) * _BUDGET_TRIGGER_FRACTION)
    return min(max(budget, DEFAULT_BUDGET), _MAX_DEFAULT_BUDGET)


def compute_summary_budget(
    max_budget: float, window: int | None, prompt_tokens: int, token_ratio: float
) -> int:
    """Return the largest budget, up to `max_budget`, that fits `window` together with `prompt_tokens`."""
    if window:
        max_summary_tokens = min(
            window * _SUMMARY_WINDOW_FRACTION, (window - prompt_tokens) / _SUMMARY_AVAILABLE_DIVISOR
        )
        max_budget = min(max_budget, max_summary_tokens / token_ratio)
    return max(MIN_BUDGET, int(max_budget))


def _clamp_budget(budget: int, max_summary_tokens: float, token_ratio: float) -> int:
    """Return `budget`, lowered to `max_summary_tokens` model tokens but not below `MIN_BUDGET`."""
    return max(MIN_BUDGET, int(min(budget, max_summary_tokens / token_ratio)))


def cap_budget_to_window(budget: int, window: int | None) -> int:
    """Return `budget`, lowered to the fraction of `window` that a summary may use."""
    return min(budget, int(window * _SUMMARY_WINDOW_FRACTION)) if window else budget


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestConfig:
    """Sizing rules for a compaction in the middle of a request.

    "Available" tokens are the capacity less the overhead. "Headroom" is the trigger less the overhead.
    """

    # Limits on the summary.
    summary_trigger_fraction: float = 1 / 4
    summary_available_fraction: float = 0.7
    summary_headroom_fraction: float
    min_summary_headroom_tokens: int = 256
    # The summarization call must fit this fraction of the window, with its prompt and its reserved output.
    call_window_fraction: float
    call_prompt_tokens: int = 300
    call_output_fraction: float
    # Limits on the trigger, as fractions of the window. The margin is its distance below the capacity.
    min_trigger_fraction: float = 1 / 2
    trigger_margin_fraction: float | None = None
    # Limits on the older turns that stay verbatim.
    retained_trigger_fraction: float = 1 / 4
    retained_available_fraction: float = 0.45
    retained_headroom_fraction: float | None = None

    def compute_sizes(self, limits: PlannerLimits) -> PlanSizes:
        """Return sizes with which the summarization call and the compacted request both fit the window."""
        trigger = limits.trigger or DEFAULT_TRIGGER
        token_ratio = limits.token_ratio
        available_tokens = limits.capacity - limits.overhead_tokens
        max_summary_tokens = min(
            trigger * self.summary_trigger_fraction, available_tokens * self.summary_available_fraction
        )
        budget = compute_summary_budget(limits.max_budget, limits.window, limits.prompt_tokens, token_ratio)
        budget = _clamp_budget(budget, max_summary_tokens, token_ratio)
        if limits.window:
            summary_tokens = budget * token_ratio
            trigger = min(trigger, self._compute_max_trigger(limits.window, limits.capacity, summary_tokens))

        # With a large overhead, a compaction must leave most of the headroom free, or the next is soon due.
        headroom = trigger - limits.overhead_tokens
        max_retained_tokens = trigger * self.retained_trigger_fraction
        if headroom > 0:
            headroom_limit = max(self.min_summary_headroom_tokens, headroom * self.summary_headroom_fraction)
            budget = _clamp_budget(budget, headroom_limit, token_ratio)
            if self.retained_headroom_fraction is not None:
                max_retained_tokens = min(max_retained_tokens, headroom * self.retained_headroom_fraction)

        summary_tokens = budget * token_ratio
        available_limit = (available_tokens - summary_tokens) * self.retained_available_fraction
        max_retained_tokens = min(max_retained_tokens, available_limit)
        return PlanSizes(trigger, budget, summary_tokens, max_retained_tokens, limits.capacity)

    def _compute_max_trigger(self, window: int, capacity: float, summary_tokens: float) -> int:
        """Return the highest trigger at which the summarization call still fits `window`."""
        output_tokens = summary_tokens * self.call_output_fraction
        max_trigger = window * self.call_window_fraction - output_tokens - self.call_prompt_tokens
        if self.trigger_margin_fraction is not None:
            max_trigger = min(max_trigger, capacity - window * self.trigger_margin_fraction)
        return int(max(max_trigger, window * self.min_trigger_fraction))


@dataclass(frozen=True, slots=True, kw_only=True)
class SessionConfig:
    """Sizing rules for a session, whose server writes the summary, usually in the background."""

    default_trigger: int = 100_000
    trigger_window_fraction: float = 0.6
    max_budget: int = 8192
    min_background_budget: int = 512
    background_budget_trigger_divisor: int = 3
    reply_window_fraction: float = 1 / 4
    retained_trigger_fraction: float = 1 / 2
    # A request that does not fit is compacted to this fraction of the window or, without one, of its size.
    overflow_window_fraction: float = 0.9
    overflow_request_fraction: float = 1 / 2

    def compute_sizes(self, limits: PlannerLimits) -> PlanSizes:
        """Return the sizes for `limits`, assuming that the next summary has the size of the previous one."""
        trigger = self.compute_trigger(limits.trigger, limits.window)
        budget = cap_budget_to_window(limits.max_budget, limits.window)
        if not limits.has_overflowed and limits.request_tokens <= limits.capacity:
            retained_tokens = trigger * self.retained_trigger_fraction
        elif limits.window:
            retained_tokens = limits.window * self.overflow_window_fraction - budget - limits.overhead_tokens
        else:
            retained_tokens = (limits.request_tokens - limits.pinned_tokens) * self.overflow_request_fraction
        return PlanSizes(trigger, budget, limits.previous_summary_tokens, retained_tokens, limits.capacity)

    def compute_trigger(self, compact_at: int | None, window: int | None) -> float:
        """Return `compact_at` if it is set, else the default trigger for `window`."""
        if compact_at:
            return compact_at
        return window * self.trigger_window_fraction if window else self.default_trigger

    def compute_capacity(self, window: int, max_tokens: int) -> int:
        """Return the maximum prompt tokens in `window`, after reserving output tokens up to `max_tokens`."""
        return window - min(max_tokens, int(window * self.reply_window_fraction))

    def compute_background_budget(self, budget: int, trigger: float) -> int:
        """Return `budget`, lowered to leave a margin between the compacted history and `trigger`."""
        trigger_limit = int(trigger / self.background_budget_trigger_divisor)
        return min(budget, max(self.min_background_budget, trigger_limit))


@dataclass(frozen=True, slots=True, kw_only=True)
class OneShotConfig:
    """Sizing rules for a compaction that the user requests directly, and that is therefore always due."""

    retained_window_fraction: float = 1 / 2

    def compute_sizes(self, limits: PlannerLimits) -> PlanSizes:
        """Return sizes that limit the retained turns by the window, unless `limits.keep_turns` is set."""
        capacity = inf
        if limits.window and limits.keep_turns is None:
            capacity = limits.window * self.retained_window_fraction
        return PlanSizes(
            trigger=0,
            budget=cap_budget_to_window(limits.max_budget, limits.window),
            summary_tokens=0,
            max_retained_tokens=capacity - limits.overhead_tokens,
            capacity=capacity,
        )


# Threshold compaction summarizes the latest turn too, so its call needs a margin for one more turn.
# `Compactor` uses the same margin, because no reported usage calibrates its estimates.
THRESHOLD_CONFIG = RequestConfig(
    summary_headroom_fraction=1 / 2, call_window_fraction=0.9, call_output_fraction=1
)
# `--auto` summarizes only older turns, which have all fitted the window before.
AUTO_CONFIG = RequestConfig(
    summary_headroom_fraction=1 / 4,
    call_window_fraction=0.97,
    call_output_fraction=0.75,
    trigger_margin_fraction=1 / 32,
    retained_headroom_fraction=1 / 4,
)
SESSION_CONFIG = SessionConfig()
ONE_SHOT_CONFIG = OneShotConfig()


def compute_retry_delay_turns(failure_count: int, initial_turns: int = SILENT_FAILURE_RETRY_TURNS) -> int:
    """Return the retry delay in turns: `initial_turns`, with exponential backoff by `failure_count`."""
    return (
        min(initial_turns << min(failure_count - 1, _MAX_RETRY_DOUBLINGS), _MAX_RETRY_TURNS)
        if failure_count
        else 0
    )
