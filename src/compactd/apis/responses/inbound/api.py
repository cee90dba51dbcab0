"""The client-facing Responses API, including `/compact`, `compaction_trigger` and `context_management`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from compactd.apis.messages.events import StreamWriter
from compactd.apis.messages.inbound.api import MessagesApi, strip_gateway_betas
from compactd.apis.openai_errors import build_error_object
from compactd.apis.openai_translation import convert_misplaced_system_messages
from compactd.apis.protocol import (
    PASSTHROUGH_KEY,
    Caller,
    ClientRequest,
    ModelRequest,
    NoSummary,
    OnDemand,
    ReplyExtras,
    Splice,
    Threshold,
)
from compactd.apis.recall.joiner import RoundJoiner
from compactd.apis.responses.encrypted_content import encode_compaction_item
from compactd.apis.responses.inbound import response_writer
from compactd.apis.responses.inbound.options_parser import (
    build_minimal_view,
    build_translated_view,
    validate_input_items,
)
from compactd.apis.responses.inbound.recall_rounds import ResponsesJoiner
from compactd.apis.responses.inbound.request_parser import create_param_error, parse_items
from compactd.apis.responses.inbound.splicing import (
    ResponsesRequest,
    SplicedRequest,
    TokenLimits,
    strip_compactd_items,
)
from compactd.apis.responses.inbound.stream_writer import EventForwarder, EventTranslator, ResponseStream
from compactd.apis.responses.inbound.tool_translation import is_client_tool
from compactd.errors import ApiError, ContextOverflowError
from compactd.history.messages import Json, omit_keys
from compactd.history.request_validation import has_content
from compactd.history.signing import Signer
from compactd.history.token_estimates import Size, estimate_overhead_size
from compactd.history.usage import Usage

Route = Literal["responses", "compact", "input_tokens"]

_TRIGGER = {"type": "compaction_trigger"}
_SUMMARY_EXCLUDED_FIELDS = ("text", "top_logprobs", "stream_options")
_TRANSIENT_STATUSES = (408, 409, 429)
_COMPACTION_HINT = (
    "Compact the conversation: call /v1/responses/compact, set `context_management`, "
    "or start the gateway with --auto."
)


@dataclass(slots=True)
class ResponsesApi:
    """The `ClientApi` of the Responses routes. Use one instance per request: pings are numbered events."""

    messages_api: MessagesApi
    signer: Signer
    limits: Callable[[str], TokenLimits]
    """A function that returns the token limits of the upstream model for a requested model name."""
    is_passthrough: bool = False
    """Whether the upstream also uses Responses, and therefore receives the client's items."""
    route: Route = "responses"
    name: str = "responses"
    _stream: ResponseStream = field(init=False, default_factory=lambda: ResponseStream({}))

    @property
    def ping(self) -> bytes:
        """The next keep-alive event."""
        return self._stream.write_ping()

    def parse_request(
        self, body: Any, caller: Caller, previous: ClientRequest | None = None
    ) -> ClientRequest:
        """Validate `body`, decode its compaction item, and parse its compaction parameters."""
        items = validate_input_items(body)
        last_item = items[-1] if isinstance(items[-1], dict) else {}
        is_triggered = self.route != "compact" and last_item.get("type") == _TRIGGER["type"]
        items = items[:-1] if is_triggered else items
        previous_parsed = previous.parsed if isinstance(previous, ResponsesRequest) else None
        parsed = parse_items(
            items,
            body.get("tools") or (),
            self.signer,
            allow_third_party=self.is_passthrough,
            previous=previous_parsed,
        )
        if self.route != "responses":
            body = omit_keys(body, "stream", "context_management")
        compaction: OnDemand | Threshold | None = None
        if self.route == "compact" or (is_triggered and self.route == "responses"):
            if not has_content(parsed.messages):
                raise create_param_error("input", "expected at least one non-empty message to summarize")
            compaction = OnDemand(self, required=True, blocks_turn=is_triggered)
            body = omit_keys(body, "max_output_tokens")
        elif entries := body.get("context_management"):
            compaction = Threshold(self, entries[-1].get("compact_threshold"))
        view = (
            build_minimal_view(body, parsed) if self.is_passthrough else build_translated_view(body, parsed)
        )
        self.messages_api.validate_translation({**view, "messages": []})
        self._stream.response = response_writer.build_initial_response(body, body["model"])
        compaction = None if parsed.has_third_party_item else compaction
        return ResponsesRequest(
            self,
            body,
            view,
            caller,
            compaction,
            parsed,
            is_self_compacting=bool(parsed.item),
            previous=previous,
        )

    def splice_request(
        self, request: ClientRequest, splice: Splice, model: str, count_tokens: Callable[[Size], int]
    ) -> ModelRequest:
        """Apply `splice` to the input items of `request` in passthrough mode, or otherwise to its view."""
        assert isinstance(request, ResponsesRequest)
        body, parsed = request.body, request.parsed
        limits = self.limits(request.body["model"])
        spliced = SplicedRequest(request, splice, limits)
        awaits_reply = splice.end is None and not isinstance(request.compaction, OnDemand)
        view = {**request.view, "messages": spliced.build_messages(awaits_reply=awaits_reply)}
        if self.messages_api.is_native_upstream:
            view["messages"] = convert_misplaced_system_messages(view["messages"])
        if spliced.directives != parsed.restored.directives:
            original_system = parsed.build_system_prompt(body.get("instructions"))
            spliced_system = parsed.build_system_prompt(body.get("instructions"), spliced.directives)
            view["system"] = "\n\n".join(
                filter(None, [spliced_system, view.get("system", "").removeprefix(original_system)])
            )
        if limits.window and not body.get("max_output_tokens"):
            view["max_tokens"] = limits.window  # The engine caps this at the available tokens.
        view = {**omit_keys(view, "stream"), "model": model}
        overhead_size = (
            request.overhead_size
            if view.get("system") is request.view.get("system")
            else estimate_overhead_size(view)
        )
        if splice.tool:
            view["tools"] = [*view["tools"], splice.tool]
            overhead_size += splice.tool_size
        size = overhead_size + request.estimate_size(view["messages"])
        caller = strip_gateway_betas(request.caller)
        is_rewritten = bool(splice.summary or parsed.item)
        if not self.is_passthrough:
            return ModelRequest(self.messages_api, view, view, size, caller, is_rewritten=is_rewritten)
        if parsed.has_third_party_item:
            trigger = [_TRIGGER] if self.route == "compact" else []
            body = {**body, "input": [*strip_compactd_items(body["input"]), *trigger]}
        else:
            body = omit_keys(spliced.build_body(), "context_management")
        return ModelRequest(self, {**body, "model": model, "store": False}, view, size, caller)

    def append_prompt(self, request: ModelRequest, prompt: str) -> ModelRequest:
        """Return the passthrough `request` with `prompt` appended as a user message."""
        body = omit_keys(request.body, *_SUMMARY_EXCLUDED_FIELDS)
        if body.get("tool_choice") not in (None, "auto", "none"):
            del body["tool_choice"]
        if not all(map(is_client_tool, body.get("tools") or ())):
            body["tool_choice"] = "none"  # Disable hosted tools during summarization.
        body["input"] = [*body["input"], {"role": "user", "content": prompt}]
        return replace(self.messages_api.append_prompt(request, prompt), body=body)

    def set_max_tokens(self, request: ModelRequest, max_tokens: int) -> ModelRequest:
        """Set `max_tokens` on a passthrough `request`, unless it is a turn without an output limit."""
        is_limited = request.is_summary_request or request.body.get("max_output_tokens")
        body = {**request.body, "max_output_tokens": max_tokens} if is_limited else request.body
        return replace(request, body=body, view={**request.view, "max_tokens": max_tokens})

    def write_reply(self, request: ClientRequest, reply: Json, extras: ReplyExtras) -> Json:
        """Return the response for `reply`, with the compaction item, if any, first in `output`."""
        assert isinstance(request, ResponsesRequest)
        leading_items = self._initialize_response(request, extras)
        usage = Usage.from_json(reply["usage"])
        if PASSTHROUGH_KEY not in reply:
            items = response_writer.build_output_items(reply, request.parsed.tools)
            return response_writer.build_final_response(
                self._stream.response, [*leading_items, *items], usage, reply["stop_reason"]
            )
        response = response_writer.build_passthrough_response(reply[PASSTHROUGH_KEY], leading_items, usage)
        if self.route == "compact":
            return response_writer.build_compaction_response(response["output"], response["usage"])
        return response

    def create_stream_writer(self, request: ClientRequest, extras: ReplyExtras) -> StreamWriter:
        """Return a stream writer that emits the compaction item for `extras.summary`, if any, first."""
        assert isinstance(request, ResponsesRequest)
        leading_items = self._initialize_response(request, extras)
        if self.is_passthrough and not extras.is_rewritten:
            return EventForwarder(self._stream, leading_items)
        return EventTranslator(self._stream, request.parsed.tools, leading_items)

    def create_joiner(self) -> RoundJoiner:
        """Return a `RoundJoiner`, which in passthrough mode also merges the original output items."""
        return ResponsesJoiner() if self.is_passthrough else RoundJoiner()

    def write_summary(
        self, request: ClientRequest, extras: ReplyExtras, no_summary: NoSummary | None = None
    ) -> Json | bytes:
        """Return a response with the compaction item, preceded on `/compact` by the latest user messages."""
        assert isinstance(request, ResponsesRequest)
        (item,) = self._initialize_response(request, extras)
        usage = extras.compaction_usage or Usage()
        if self.route == "compact":
            user_items = request.get_user_items()
            retained_indexes = request.select_retained_indexes(user_items, self.limits(request.body["model"]))
            messages = [response_writer.build_retained_item(user_items[index]) for index in retained_indexes]
            return response_writer.build_compaction_response(
                [*messages, item], response_writer.build_usage_object(usage)
            )
        if not request.view.get("stream"):
            return response_writer.build_final_response(self._stream.response, [item], usage)
        self._stream.add_item(item)
        self._stream.finish_response(usage)
        return self._stream.drain_frames()

    def write_error(self, error: ApiError, request_id: str, *, in_stream: bool = False) -> bytes:
        """Encode `error` as an OpenAI error object, or as `response.failed` if `in_stream` is set."""
        error_fields = build_error_object(error)
        if isinstance(error, ContextOverflowError):
            error_fields["param"] = "input"
            if error.message == ContextOverflowError(error.window, error.prompt_tokens).message:
                error_fields["message"] = ContextOverflowError(
                    error.window, error.prompt_tokens, _COMPACTION_HINT
                ).message
        if not in_stream:
            return msgspec.json.encode({"error": error_fields})
        return self._stream.write_failure(
            {"code": _get_stream_error_code(error), "message": error_fields["message"]}
        )

    def _initialize_response(self, request: ResponsesRequest, extras: ReplyExtras) -> list[Json]:
        """Set the response's `model` from `extras`, and return a list of the new compaction item, if any."""
        self._stream.response["model"] = extras.model
        if extras.summary is None:
            return []
        content = request.build_item_content(extras.summary, self.limits(request.body["model"]))
        return [encode_compaction_item(content, self.signer)]


def _get_stream_error_code(error: ApiError) -> str:
    """Return the stream code for `error`. Codex retries on any code but an overflow or an invalid prompt."""
    if isinstance(error, ContextOverflowError):
        return "context_length_exceeded"
    is_transient = error.status >= 500 or error.status in _TRANSIENT_STATUSES
    return (
        "server_error"
        if is_transient and error.headers.get("x-should-retry") != "false"
        else "invalid_prompt"
    )
