"""The engine's entry points, which select the compaction mode for a request."""

from compactd.apis.protocol import ClientRequest, OnDemand
from compactd.engine.context import RequestContext, Services
from compactd.engine.conversation_cache import ConversationCache
from compactd.engine.effects import Flow
from compactd.engine.model.calls import EngineResponse, generate_client_response
from compactd.engine.modes.agent_summary import is_agent_summary_request, respond_with_record
from compactd.engine.modes.auto import respond_with_auto_compaction
from compactd.engine.modes.on_demand import compact_on_demand
from compactd.engine.modes.threshold import ThresholdTurn
from compactd.errors import ContextOverflowError
from compactd.history.messages import Json
from compactd.history.token_estimates import estimate_request_size


def handle_request(
    services: Services, request: ClientRequest, conversation: ConversationCache | None = None
) -> Flow[EngineResponse]:
    """Return the response to `request`, after a compaction if the client or the policy requires one.

    `conversation` is updated in place, for the caller to pass with the conversation's next request.
    """
    context = RequestContext(services, request, conversation)
    yield from context.refresh_limits()
    try:
        if isinstance(request.compaction, OnDemand):
            return (yield from compact_on_demand(context, request.compaction))
        if request.compaction:
            return (yield from ThresholdTurn(context, request.compaction).generate_response())
        if services.policy.auto and not request.is_self_compacting:
            return (yield from respond_with_auto_compaction(context))
        generate_response = (
            respond_with_record if is_agent_summary_request(context) else generate_client_response
        )
        return (yield from generate_response(context, context.build_model_request()))
    except ContextOverflowError as error:
        # Clients match the error text of a Messages upstream, so it is passed through unchanged.
        if error.upstream_message or context.limits.compute_available_tokens(request.overhead_size) >= 0:
            raise
        cause = "`system` and `tools` alone fill the model's window, so no compaction can help."
        raise ContextOverflowError(error.window, error.prompt_tokens, cause) from None


def count_tokens(services: Services, request: ClientRequest) -> Json:
    """Return the token estimate of `request`, and its estimate before context edits if it has any."""
    context = RequestContext(services, request)
    response: Json = {"input_tokens": context.limits.estimate_tokens(context.build_model_request().size)}
    if request.view.get("context_management") is not None:
        response["context_management"] = {
            "original_input_tokens": context.limits.estimate_tokens(estimate_request_size(request.view))
        }
    return response
