"""The routes of OpenAI's Responses API."""

from dataclasses import replace

from compactd.apis.protocol import Caller
from compactd.apis.responses.inbound.api import ResponsesApi, Route
from compactd.engine import dispatch
from compactd.engine.context import RequestContext, Services
from compactd.engine.model.limits import ModelLimits
from compactd.errors import ApiError
from compactd.gateway.connection import Connection
from compactd.gateway.endpoints import Endpoint, Endpoints, Handler
from compactd.gateway.request_driver import RequestDriver
from compactd.history.signing import Signer
from compactd.upstreams.factory import is_passthrough


def build_routes(endpoints: Endpoints, services: Services, signer: Signer) -> list[Endpoint]:
    """Return the routes of the Responses API."""

    def get_model_limits(model: str) -> ModelLimits:
        return ModelLimits(services.get_model_stats(services.policy.model or model), services.policy.window)

    is_responses_passthrough = is_passthrough(services.upstream, "responses")
    api = ResponsesApi(
        services.create_messages_api(signer), signer, get_model_limits, is_responses_passthrough
    )

    def create_turn_handler(route: Route) -> Handler:
        async def handle_turn(connection: Connection, caller: Caller, driver: RequestDriver) -> None:
            connection.api = replace(api, route=route)
            await endpoints.handle_turn(connection, caller, driver)

        return handle_turn

    async def handle_input_tokens(connection: Connection, caller: Caller, driver: RequestDriver) -> None:
        counting_api = replace(api, route="input_tokens")
        request = await endpoints.read_request(
            connection, driver, lambda body: counting_api.parse_request(body, caller)
        )
        # The window determines how many user messages are retained before a compaction item.
        await driver.run_flow_to_completion(RequestContext(services, request).refresh_limits())
        await connection.send_response(
            {"object": "response.input_tokens", **dispatch.count_tokens(services, request)}
        )

    return [
        Endpoint("POST", "/v1/responses", api, create_turn_handler("responses")),
        Endpoint("POST", "/v1/responses/compact", api, create_turn_handler("compact")),
        Endpoint("POST", "/v1/responses/input_tokens", api, handle_input_tokens),
        Endpoint("GET", "/v1/responses", api, _reject_websocket),
    ]


async def _reject_websocket(connection: Connection, caller: Caller, driver: RequestDriver) -> None:
    """Raise a 426 error, on which Codex falls back to HTTP immediately. It retries any other status."""
    raise ApiError(426, "This gateway does not support WebSocket connections. Use POST /v1/responses.")
