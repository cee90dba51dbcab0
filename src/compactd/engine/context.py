"""The context of one validated request, and the services that all requests share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from compactd.apis.messages.inbound.api import MessagesApi, strip_gateway_betas
from compactd.apis.protocol import ClientRequest, ModelRequest, Splice
from compactd.engine.clock import SYSTEM_CLOCK, Clock
from compactd.engine.conversation_cache import ConversationCache
from compactd.engine.effects import Flow
from compactd.engine.model.limits import ModelLimits, ModelStats, WindowCache
from compactd.engine.model.upstream import Upstream
from compactd.engine.planner import (
    AUTO_CONFIG,
    THRESHOLD_CONFIG,
    Plan,
    PlannerLimits,
    compute_summary_budget,
    plan_compaction,
)
from compactd.engine.policy import Policy
from compactd.engine.summary.passes import UndeliveredSummaries
from compactd.errors import ApiError
from compactd.history.messages import Json
from compactd.history.signing import Signer
from compactd.history.token_estimates import Size, estimate_messages_size
from compactd.history.tool_set import ToolSet

_MAX_CACHED_MODELS = 256
_ADD_UPSTREAM_HINT = "start compactd with --upstream URL (and --api anthropic for a Messages server)"


@dataclass(slots=True)
class Services:
    """The settings, upstream and process-wide caches that all requests share."""

    policy: Policy
    upstream: Upstream | None
    clock: Clock = SYSTEM_CLOCK
    undelivered_summaries: UndeliveredSummaries = field(default_factory=UndeliveredSummaries)
    get_model_stats: Callable[[str], ModelStats] = field(init=False)

    def __post_init__(self) -> None:
        clock = self.clock
        self.get_model_stats = lru_cache(_MAX_CACHED_MODELS)(lambda _model: ModelStats(WindowCache(clock)))

    def create_messages_api(self, signer: Signer) -> MessagesApi:
        """Return the Messages API adapter, configured for the upstream and the policy."""
        is_native = self.upstream is not None and self.upstream.is_native
        return MessagesApi(signer, is_native, self.policy.min_trigger, self.policy.get_thinking_turns)

    def require_upstream(self, purpose: str = "to generate a response") -> Upstream:
        """Return the upstream. Raise a 400 `ApiError` that names `purpose` if none is configured."""
        if self.upstream is None:
            raise ApiError(400, f"An upstream is required {purpose}. To configure one, {_ADD_UPSTREAM_HINT}.")
        return self.upstream

    def uses_llm_summary(self, instructions: str | None = None) -> bool:
        """Return whether compaction generates an LLM summary, which custom `instructions` always require."""
        return bool(instructions) or (self.upstream is not None and self.policy.summarizer == "model")


class PlannedRequest(NamedTuple):
    """An upstream request, with the compaction plan for its history and the derived sizes."""

    request: ModelRequest
    plan: Plan
    budget: int
    """The summary's budget, in the record's tokens."""
    token_ratio: float
    reply_tokens: int
    """The tokens that are reserved for the reply."""


class RequestContext:
    """A client's request together with the limits of its model."""

    def __init__(
        self, services: Services, request: ClientRequest, conversation: ConversationCache | None = None
    ) -> None:
        """Pass `conversation`, which enables incremental sizing, only if the next request reuses it."""
        self.services = services
        self.policy = services.policy
        self.request = request
        self.history = request.history
        self.conversation = conversation or ConversationCache()
        if conversation:
            request.estimate_size = partial(conversation.estimate_size, request.history)
        self.caller = strip_gateway_betas(request.caller)
        self.model: str = self.policy.model or request.view["model"]
        self.max_tokens: int = request.view.get("max_tokens") or 0
        self.limits = ModelLimits(services.get_model_stats(self.model), self.policy.window)

    def refresh_limits(self) -> Flow[None]:
        """Update `limits`, and query the upstream if the cached window has expired."""
        self.limits = yield from self.fetch_model_limits(self.model)

    def fetch_model_limits(self, model: str) -> Flow[ModelLimits]:
        """Return the limits of `model`, and query the upstream if its cached window has expired."""
        model_stats = self.services.get_model_stats(model)
        if upstream := self.services.upstream:
            yield from model_stats.window.refresh_expired_window(
                lambda: upstream.fetch_window(model, self.caller)
            )
        return ModelLimits(model_stats, self.policy.window)

    def build_model_request(self, splice: Splice | None = None) -> ModelRequest:
        """Return the upstream request for the complete history, or with `splice` applied."""
        return self.request.api.splice_request(
            self.request, splice or Splice(), self.model, self.limits.estimate_tokens
        )

    def estimate_added_tokens(self, messages: list[Json]) -> int:
        """Return the model tokens that `messages` add to a request."""
        return self.limits.estimate_added_tokens(estimate_messages_size(messages))

    def compute_budget(self, token_ratio: float) -> int:
        """Return the summary budget for a compaction without a trigger, given `token_ratio`."""
        prompt_tokens = self.limits.estimate_tokens(self.request.overhead_size)
        return compute_summary_budget(self.policy.base_budget, self.limits.window, prompt_tokens, token_ratio)

    def plan_request(
        self,
        request: ModelRequest,
        history: list[Json],
        trigger: int | None = None,
        *,
        pinned_size: Size = Size(),  # noqa: B008
        estimate_added_tokens: Callable[[list[Json]], int] | None = None,
        max_budget: int | None = None,
        keep_turns: int | None = None,
        has_overflowed: bool = False,
        is_transparent: bool = False,
    ) -> PlannedRequest:
        """Measure `request` in the model's tokens and plan the compaction of its `history`.

        `pinned_size` is the size of the pinned context. `is_transparent` selects `AUTO_CONFIG`, for a
        compaction that is transparent to the client.
        """
        limits = self.limits
        prompt_tokens = limits.estimate_tokens(self.request.overhead_size)
        reply_tokens = limits.compute_reserved_output_tokens(self.max_tokens, self.request.overhead_size)
        planner_limits = PlannerLimits(
            estimate_added_tokens=estimate_added_tokens or self.estimate_added_tokens,
            request_tokens=limits.estimate_tokens(request.size),
            prompt_tokens=prompt_tokens,
            pinned_tokens=limits.estimate_tokens(self.request.overhead_size + pinned_size) - prompt_tokens,
            max_budget=max_budget or self.policy.base_budget,
            token_ratio=limits.compute_token_ratio(request.size),
            window=limits.window,
            capacity=limits.compute_capacity(reply_tokens),
            trigger=trigger,
            keep_turns=keep_turns,
            has_overflowed=has_overflowed,
        )
        plan = plan_compaction(history, planner_limits, AUTO_CONFIG if is_transparent else THRESHOLD_CONFIG)
        return PlannedRequest(request, plan, plan.budget, planner_limits.token_ratio, reply_tokens)

    def compute_tool_changes(self, cut: int | None = None) -> list[Json]:
        """Return the net tool changes of `history[:cut]`, which a summary must preserve."""
        changes = ToolSet(self.request.view.get("tools"), self.history[:cut]).compute_net_changes()
        if len(changes) > self.policy.max_tool_changes:
            raise ApiError(
                400,
                f"The messages contain {len(changes)} tool changes, but a compaction block is limited to "
                f"{self.policy.max_tool_changes}. Declare the tools in `tools` instead.",
                "compaction_too_many_tool_references",
            )
        return changes
