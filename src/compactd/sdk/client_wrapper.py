"""Implements `compactd.wrap()`, which routes an Anthropic client's requests through the in-process engine."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import Any, Literal, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

import anthropic
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext

from compactd.apis.http_errors import parse_upstream_error
from compactd.apis.json_values import parse_json
from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import ClientRequest
from compactd.engine import dispatch
from compactd.engine.context import RequestContext, Services
from compactd.engine.effects import Fetch, FetchResponse, Flow, ReadChunk
from compactd.engine.events import FlowEvent
from compactd.engine.model.calls import EngineResponse
from compactd.engine.model.listing import add_compaction_capabilities, get_model, list_models
from compactd.engine.policy import Policy
from compactd.errors import ApiError
from compactd.history.request_limits import MAX_DEPTH, decode_request, exceeds_max_depth
from compactd.history.signing import Signer
from compactd.runtime import keys
from compactd.runtime.drivers import ignore_event, run_flow, run_flow_async
from compactd.runtime.settings import Settings
from compactd.sdk.request_attempt import RequestAttempt
from compactd.upstreams.factory import create_upstream

Client = TypeVar("Client")

_MESSAGES_PATH = "/v1/messages"
_COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
_MODELS_PATH = "/v1/models"
_BEDROCK_CLIENT_TYPES = (anthropic.AnthropicBedrock, anthropic.AsyncAnthropicBedrock)


def wrap(
    client: Client,
    *,
    window: int | None = None,
    budget: int | None = None,
    summarizer: Literal["model", "extractive"] | None = None,
    summary_model: str | None = None,
    record: Literal["auto", "always", "never"] | None = None,
    signing_keys: Sequence[str] | str | None = None,
    min_trigger: int | None = None,
    max_passes: int | None = None,
    max_tool_changes: int | None = None,
    keep_thinking: Sequence[str] | None = None,
) -> Client:
    """Return a copy of `client` that implements compaction and context editing in-process, for any model.

    An option that is None has the default of `compactd serve`. Its environment variable is not read.

    Args:
        client: A sync or async `anthropic` client. If it is already wrapped, the copy uses the new options.
        window: The model's context window in tokens. Defaults to the value that the server reports.
        budget: The maximum summary size in tokens. A request's `max_tokens` or trigger can lower it.
        summarizer: `"model"` for an LLM summary, or `"extractive"` for the record only.
        summary_model: The model that generates summaries. Defaults to each request's model.
        record: When to append the record to an LLM summary. `"auto"` omits it for custom instructions.
        signing_keys: The keys for compaction block signatures, as a list or a comma-separated string. The
            first key signs, and all verify. Defaults to `COMPACTD_SIGNING_KEYS`, then to the key file in
            compactd's home directory.
        min_trigger: The lowest `trigger`, in tokens, that a threshold compaction request may set.
        max_passes: The maximum number of passes for summarizing a history that exceeds the window.
        max_tool_changes: The maximum number of tool changes that one compaction block can record.
        keep_thinking: `MODEL=TURNS` or `MODEL=all` entries that set the default for `clear_thinking`.

    Returns:
        A client of the same type. It shares connections with `client`, so closing one closes both.

    Raises:
        TypeError: If `client` is not an `anthropic` client.
        ValueError: If an option is invalid, or no signing key can be read or created.
    """
    original_client: Any = client
    if not hasattr(original_client, "middleware"):
        raise TypeError(f"`client` must be a client of the anthropic package, got {type(client).__name__}.")
    settings = Settings.from_keywords(
        window=window,
        budget=budget,
        summarizer=summarizer,
        summary_model=summary_model,
        record=record,
        min_trigger=min_trigger,
        max_passes=max_passes,
        max_tool_changes=max_tool_changes,
        keep_thinking=keep_thinking,
    )
    compaction_middleware = CompactionMiddleware(
        Services(settings, create_upstream("", "anthropic")), keys.load_or_create_signer(signing_keys)
    )
    # Added innermost, so that the user's middleware receives responses with compaction applied.
    user_middleware = [
        entry for entry in original_client.middleware if not isinstance(entry, CompactionMiddleware)
    ]
    wrapped_client: Client = original_client.with_options(
        middleware=[*user_middleware, compaction_middleware]
    )
    compaction_middleware.client = wrapped_client
    return wrapped_client


def get_client_policy(client: Any) -> Policy | None:
    """Return the policy that `client` was wrapped with, or None if it is not wrapped."""
    return next(
        (entry.services.policy for entry in client.middleware if isinstance(entry, CompactionMiddleware)),
        None,
    )


class CompactionMiddleware(anthropic.Middleware):
    """The SDK middleware that runs the engine once per attempt. Copies of the client share it."""

    client: Any

    def __init__(self, services: Services, signer: Signer) -> None:
        self.services = services
        self._api = services.create_messages_api(signer)

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        """Handle a sync client's `request`, or pass it to `call_next` if the engine has no route for it."""
        attempt = RequestAttempt(self.client, request)
        if (flow := _route_request(self.services, self._api, attempt)) is None:
            return call_next(request)

        def read_chunk(effect: ReadChunk) -> Any:
            with attempt.translate_connection_errors():
                return next(effect.source, b"")

        def send_request(effect: Fetch) -> FetchResponse:
            with attempt.translate_connection_errors():
                response = call_next(attempt.build_sdk_request(effect)).http_response
                exit_stack.callback(response.close)
                if effect.stream and response.status_code == 200:
                    return attempt.build_fetch_result(response, response.iter_bytes())
                response.read()
                return attempt.build_fetch_result(response)

        with ExitStack() as exit_stack:
            http_response = run_flow(
                attempt.build_flow_response(flow),
                {Fetch: send_request, ReadChunk: read_chunk, FlowEvent: ignore_event},
            )
            if not http_response.is_closed:  # A streaming response closes the upstream response later.
                exit_stack.pop_all()
        return APIResponse(raw=http_response, **attempt.get_parser_arguments())

    async def handle_async(self, request: APIRequest, call_next: AsyncCallNext) -> AsyncAPIResponse[Any]:
        """Handle an async client's `request`, or pass it to `call_next` if the engine has no route for it."""
        attempt = RequestAttempt(self.client, request)
        if (flow := _route_request(self.services, self._api, attempt)) is None:
            return await call_next(request)

        async def read_chunk(effect: ReadChunk) -> Any:
            with attempt.translate_connection_errors():
                return await anext(effect.source, b"")

        async def send_request(effect: Fetch) -> FetchResponse:
            with attempt.translate_connection_errors():
                response = (await call_next(attempt.build_sdk_request(effect))).http_response
                exit_stack.push_async_callback(response.aclose)
                if effect.stream and response.status_code == 200:
                    return attempt.build_fetch_result(response, response.aiter_bytes())
                await response.aread()
                return attempt.build_fetch_result(response)

        async with AsyncExitStack() as exit_stack:
            in_thread = attempt.may_summarize and _is_asyncio_running()
            http_response = await run_flow_async(
                attempt.build_flow_response(flow),
                {Fetch: send_request, ReadChunk: read_chunk, FlowEvent: ignore_event},
                in_thread=in_thread,
            )
            if not http_response.is_closed:  # A streaming response closes the upstream response later.
                exit_stack.pop_all()
        return AsyncAPIResponse(raw=http_response, **attempt.get_parser_arguments())


def _is_asyncio_running() -> bool:
    """Return whether an asyncio event loop is running. The SDK also supports Trio."""
    try:
        return asyncio.get_running_loop() is not None
    except RuntimeError:
        return False


def _route_request(
    services: Services, api: MessagesApi, attempt: RequestAttempt
) -> Flow[EngineResponse] | None:
    """Return the flow that handles the request of `attempt`, or None if the engine has no route for it."""
    method = attempt.request.method.lower()
    path = urlsplit(attempt.request.url).path
    if method == "post" and path == _MESSAGES_PATH:
        return _handle_message_request(services, api, attempt)
    if method == "post" and path == _COUNT_TOKENS_PATH:
        return _handle_count_request(services, api, attempt)
    if method == "get" and attempt.has_models_api and _MODELS_PATH in (path, path.rpartition("/")[0]):
        return _handle_models_request(
            services, attempt, unquote(path.removeprefix(_MODELS_PATH).removeprefix("/"))
        )
    return None


def _get_request_body(attempt: RequestAttempt) -> Any:
    if isinstance(content := attempt.request.options.content, bytes | bytearray):
        return decode_request(bytes(content))
    if exceeds_max_depth(attempt.request.json):
        raise ApiError(400, f"The request body is nested more than {MAX_DEPTH} levels deep.")
    return attempt.request.json


def _handle_message_request(
    services: Services, api: MessagesApi, attempt: RequestAttempt
) -> Flow[EngineResponse]:
    return (
        yield from dispatch.handle_request(
            services, api.parse_request(_get_request_body(attempt), attempt.caller)
        )
    )


def _handle_count_request(
    services: Services, api: MessagesApi, attempt: RequestAttempt
) -> Flow[EngineResponse]:
    """Return the upstream's token count for `attempt`, or an estimate if unavailable or edits apply."""
    request = api.parse_count_request(_get_request_body(attempt), attempt.caller)
    count_body = dispatch.count_tokens(services, request)
    if "context_management" not in count_body:
        count_body["input_tokens"] = (
            yield from _fetch_upstream_token_count(services, request)
        ) or count_body["input_tokens"]
    if isinstance(attempt.client, _BEDROCK_CLIENT_TYPES):  # The Bedrock client reads the count from this key.
        count_body["inputTokens"] = count_body["input_tokens"]
    return EngineResponse(count_body)


def _fetch_upstream_token_count(services: Services, request: ClientRequest) -> Flow[int | None]:
    upstream_request = RequestContext(services, request).build_model_request()
    response: FetchResponse = yield Fetch(
        _COUNT_TOKENS_PATH, {"anthropic-beta": ",".join(upstream_request.caller.betas)}, upstream_request.body
    )
    if response.status in (404, 405, 501):
        return None
    if response.status != 200:
        raise parse_upstream_error(response.status, response.headers, response.body, verbatim=True)
    match parse_json(response.body):
        case {"input_tokens": int(count)} | {"inputTokens": int(count)}:
            return count
    return None


def _handle_models_request(services: Services, attempt: RequestAttempt, name: str) -> Flow[EngineResponse]:
    caller = replace(attempt.caller, betas=())
    if name:
        # Only this endpoint resolves aliases. An upstream without it may still have the list endpoint.
        response: FetchResponse = yield Fetch(attempt.request.url, {})
        if (
            response.status == 200
            and isinstance(model := parse_json(response.body), dict)
            and model.get("id")
        ):
            return EngineResponse(add_compaction_capabilities(services, model))
        return EngineResponse((yield from get_model(services, name, caller)))
    query = parse_qs(urlsplit(attempt.request.url).query)
    for key, value in attempt.request.query_params.items():
        if isinstance(value, str | int | list):
            query[key] = list(map(str, value if isinstance(value, list) else [value]))
    return EngineResponse((yield from list_models(services, query, caller)))
