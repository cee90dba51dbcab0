"""Token estimates of a session's state, calibrated to the server's counts, as input for the planner."""

from dataclasses import dataclass, replace
from math import inf
from typing import Self

from compactd.engine.planner import SESSION_CONFIG, Plan, PlannerLimits, cap_budget_to_window, plan_compaction
from compactd.history.messages import Json
from compactd.history.token_estimates import estimate_messages_size
from compactd.sdk.session.server_info import ModelInfo
from compactd.sdk.session.state import State


@dataclass(frozen=True, slots=True)
class SessionSize:
    """A session's state, with the model metadata and options that determine its token limits.

    An "estimate" is in compactd's uncalibrated tokens. `input_estimate` is that of the unsent messages.
    """

    state: State
    prompt_estimate: int
    """The estimate for `system` and `tools`."""
    model: ModelInfo
    compact_at: int | None
    keep_turns: int | None

    @property
    def trigger(self) -> float:
        """The request size in tokens at which a background compaction starts."""
        return SESSION_CONFIG.compute_trigger(self.compact_at, self.model.window)

    @property
    def summary_budget(self) -> int:
        """The `max_tokens` of a summary request."""
        return cap_budget_to_window(SESSION_CONFIG.max_budget, self.model.window)

    @property
    def is_backing_off(self) -> bool:
        """Whether automatic compaction is paused after a failure or an undo."""
        return self.state.head.turns < self.state.view.paused_until_turn

    def replace_state(self, state: State) -> Self:
        """Return a copy of this `SessionSize` with `state` replaced."""
        return replace(self, state=state)

    def estimate_tokens(self, estimate_delta: int = 0) -> int:
        """Return the next request's token count, with `estimate_delta` added to its uncalibrated estimate."""
        return self.state.token_count.scale_estimate(
            max(0, self.prompt_estimate + self.state.estimated_tokens + estimate_delta)
        )

    def build_plan(self, input_estimate: int = 0, *, capacity: float = inf, overflowed: bool = False) -> Plan:
        """Return the plan for the stored history plus `input_estimate` tokens of unsent messages."""
        current_tokens = self.estimate_tokens()
        request_tokens = self.estimate_tokens(input_estimate)

        def estimate_added_tokens(messages: list[Json]) -> int:
            return current_tokens - self.estimate_tokens(-estimate_messages_size(messages).total)

        limits = PlannerLimits(
            estimate_added_tokens=estimate_added_tokens,
            request_tokens=request_tokens,
            prompt_tokens=self.state.token_count.scale_estimate(self.prompt_estimate),
            pinned_tokens=request_tokens - current_tokens,
            previous_summary_tokens=estimate_added_tokens(self.state.summary_messages),
            max_budget=SESSION_CONFIG.max_budget,
            window=self.model.window,
            capacity=capacity,
            trigger=self.compact_at,
            keep_turns=self.keep_turns,
            has_overflowed=overflowed,
        )
        return plan_compaction(self.state.messages, limits, SESSION_CONFIG)

    def find_background_cut(self) -> int | None:
        """Return the background compaction cut, or None if below `trigger` or savings are too low."""
        if self.is_backing_off or self.estimate_tokens() < self.trigger:
            return None
        return self.build_plan().choose_automatic_cut()

    def find_foreground_cut(self, input_estimate: int, max_tokens: int) -> int | None:
        """Return a cut that fits `input_estimate` and `max_tokens`, or None if unneeded or summaries fail."""
        window = self.model.window
        if not window or (self.is_backing_off and self.state.view.failure_count):
            return None
        capacity = SESSION_CONFIG.compute_capacity(window, max_tokens)
        if self.estimate_tokens(input_estimate) <= capacity:
            return None
        return self._find_cut_after_summary(self.build_plan(input_estimate, capacity=capacity))

    def find_cut_after_overflow(self, input_estimate: int) -> int | None:
        """Return the cut for retrying after a context overflow error, or None if no valid cut exists."""
        plan = self.build_plan(input_estimate, overflowed=True)
        min_overhead_tokens = min(plan.overhead_tokens, self.prompt_estimate + input_estimate)
        if self.model.window and min_overhead_tokens >= self.model.window:
            return None
        return self._find_cut_after_summary(plan)

    def _find_cut_after_summary(self, plan: Plan) -> int | None:
        """Return the cut of `plan`, or None if it saves too few tokens or spans only the previous summary."""
        cut = plan.choose_automatic_cut()
        return cut if cut and cut > len(self.state.summary_messages) else None
