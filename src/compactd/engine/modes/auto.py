"""`--auto`: compaction for clients that do not request it and resend their complete history."""

from compactd.engine.context import RequestContext
from compactd.engine.effects import Flow
from compactd.engine.model.calls import EngineResponse, generate_client_response
from compactd.engine.modes.agent_summary import is_agent_summary_request, respond_with_record
from compactd.engine.modes.compaction_state import (
    CompactionInputs,
    CompactionState,
    disable_recall,
    rebuild_request,
    remove_additions,
)
from compactd.engine.modes.prefix_compaction import (
    compact_prefix,
    load_compaction_state,
    replan_after_overflow,
    start_background_summary,
)
from compactd.engine.recall.service import Recall
from compactd.errors import ContextOverflowError, UpstreamError

_MAX_OVERFLOWS = 3


def respond_with_auto_compaction(context: RequestContext) -> Flow[EngineResponse]:
    """Return the response to `context.request`, with a summary replacing its history prefix if due."""
    upstream, policy, recall = context.services.require_upstream(), context.policy, Recall(context)
    inputs = CompactionInputs(
        context, policy.trigger, policy.keep_turns, recall=recall if policy.recall else None
    )
    is_agent_summary = is_agent_summary_request(context)
    state = yield from load_compaction_state(inputs)
    for _ in range(_MAX_OVERFLOWS):
        if state.plan.is_due:
            upstream.validate_request(state.planned.request)
            state = yield from compact_prefix(state)
        if (state.splice.recalled or state.splice.working_set) and not state.plan.is_within_capacity:
            state = remove_additions(state)
        if not is_agent_summary and (yield from recall.add_passages(state.splice, state.planned)):
            state = rebuild_request(state)
        try:
            response = yield from _fetch_response(state, recall, is_agent_summary=is_agent_summary)
            if response is None:
                # The client cannot remove additions that it never sees, so its own retry would fail too.
                state = disable_recall(state)
                response = yield from recall.generate_client_response(state.splice, state.planned)
                recall.record_rejection(state.splice)
        except ContextOverflowError:
            state = yield from replan_after_overflow(state)
        else:
            yield from start_background_summary(state)
            return response
    return (yield from generate_client_response(context, remove_additions(state).planned.request))


def _fetch_response(
    state: CompactionState, recall: Recall, *, is_agent_summary: bool
) -> Flow[EngineResponse | None]:
    """Return the response for `state`, or None on an upstream error that `recall` may have caused."""
    if is_agent_summary:
        return (
            yield from respond_with_record(state.context, state.planned.request, state.planned.reply_tokens)
        )
    try:
        return (yield from recall.generate_client_response(state.splice, state.planned))
    except UpstreamError as error:
        if recall.is_possible_error_cause(error, state.splice):
            return None
        raise
