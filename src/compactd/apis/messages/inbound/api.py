"""The client-facing Messages API, including compaction blocks, context edits and usage iterations."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from compactd.apis.messages.events import (
    PING,
    StreamEvent,
    StreamWriter,
    iter_compaction_events,
    iter_message_events,
)
from compactd.apis.protocol import (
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
from compactd.apis.sse import encode_events
from compactd.errors import ApiError
from compactd.history import betas as beta
from compactd.history.compaction_blocks import (
    build_summary_block,
    get_leading_block,
    has_third_party_signature,
    render_leading_block,
)
from compactd.history.context_edits import apply_context_edits, find_compact_edit, get_context_edits
from compactd.history.messages import (
    Json,
    build_assistant_message,
    build_text_block,
    normalize_content,
    omit_keys,
)
from compactd.history.request_validation import MIN_TRIGGER_TOKENS, ValidationRules, validate_request
from compactd.history.schema_validation import find_first_schema_problem
from compactd.history.signing import Signer
from compactd.history.token_estimates import Size, estimate_messages_size, estimate_overhead_size
from compactd.history.tool_set import has_server_tools, resolve_system_messages
from compactd.history.usage import Usage

MIN_THINKING_TOKENS = 1024

_GATEWAY_FIELDS = frozenset({"compaction", "context_management", "thread", "stream"})
_GATEWAY_BETAS = frozenset({beta.ON_DEMAND, beta.THRESHOLD, beta.CONTEXT_EDITING, beta.THREADS})
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")


@dataclass(frozen=True, slots=True)
class MessagesApi:
    """The `ClientApi` of `POST /v1/messages`."""

    signer: Signer | None = None
    is_native_upstream: bool = True
    """Whether the upstream also uses Messages, and therefore supports Messages-only features."""
    min_trigger: int = MIN_TRIGGER_TOKENS
    thinking_turns: Callable[[str], int | None] = lambda _model: 1
    name: str = "messages"
    ping: bytes = encode_events([PING])

    def parse_request(
        self, body: Any, caller: Caller, previous: ClientRequest | None = None
    ) -> ClientRequest:
        """Validate `body` against the Messages contract, and parse its compaction parameters."""
        # Without compaction, a Messages upstream validates tool pairs itself, possibly by newer rules.
        is_on_demand = isinstance(body, dict) and body.get("compaction") is not None
        messages = body.get("messages") if previous and not is_on_demand else None
        validated_count = (
            previous.count_reusable_messages(messages) if previous and isinstance(messages, list) else 0
        )
        self._validate_body(
            body,
            caller,
            ("model", "max_tokens"),
            check_tool_pairs=is_on_demand or not self.is_native_upstream,
            validated_count=validated_count,
        )
        compaction: OnDemand | Threshold | None = None
        if options := body.get("compaction"):
            compaction = OnDemand(
                self, get_instructions(options), with_tool_changes=beta.INLINE_TOOLS in caller.betas
            )
        elif edit := find_compact_edit(body):
            trigger = (edit.get("trigger") or {}).get("value")
            compaction = Threshold(
                self, trigger, bool(edit.get("pause_after_compaction")), get_instructions(edit)
            )
        return ClientRequest(self, body, body, caller, compaction, previous=previous)

    def parse_count_request(self, body: Any, caller: Caller) -> ClientRequest:
        """Validate and parse a `count_tokens` `body`, which needs no `max_tokens` and is never compacted."""
        if isinstance(body, dict):
            body = omit_keys(body, "compaction")
        self._validate_body(body, caller, ("model",), check_tool_pairs=False)
        return ClientRequest(self, body, body, caller)

    def validate_translation(self, view: Json) -> None:
        """Raise `ApiError` if `view`, translated from another API, violates the Messages schema."""
        if problem := find_first_schema_problem(view):
            raise problem.to_api_error()

    def _validate_body(
        self,
        body: Any,
        caller: Caller,
        required_fields: tuple[str, ...],
        *,
        check_tool_pairs: bool,
        validated_count: int = 0,
    ) -> None:
        rules = ValidationRules(
            caller.betas,
            self.signer,
            self.is_native_upstream,
            self.min_trigger,
            required_fields,
            check_tool_pairs,
            validated_count,
        )
        for problem in validate_request(body, rules):
            raise problem.to_api_error()

    def splice_request(
        self, request: ClientRequest, splice: Splice, model: str, count_tokens: Callable[[Size], int]
    ) -> ModelRequest:
        """Apply `splice` and the context edits to `request`, and remove gateway-only fields."""
        spliced = splice.build_messages(request.history)
        edits = get_context_edits(request.view)
        messages, applied_edits = apply_context_edits(
            spliced, edits, request.overhead_size, count_tokens, self.thinking_turns(model)
        )
        block = get_leading_block(spliced)
        caller = strip_gateway_betas(request.caller)
        is_compactd_block = block is not None and not has_third_party_signature(block)
        if block and not is_compactd_block:
            caller = caller.add_beta(beta.ON_DEMAND)
        elif block:
            messages = render_leading_block(messages, prefix_blocks=splice.context.texts)
            if block.get("tool_changes") and beta.TOOL_CHANGES not in caller.betas:
                caller = caller.add_beta(beta.INLINE_TOOLS)
        body = {
            key: value
            for key, value in request.view.items()
            if value is not None and key not in _GATEWAY_FIELDS
        }
        body |= {"model": model, "messages": messages}
        if (loaded_names := splice.context.tools) and "tools" in body:
            # The references that loaded these tools were summarized, so the upstream no longer receives them.
            body["tools"] = [
                omit_keys(tool, "defer_loading") if tool.get("name") in loaded_names else tool
                for tool in body["tools"]
            ]
        if not self.is_native_upstream:
            body = resolve_system_messages(strip_billing_line(body))
        has_same_tools = body.get("tools") is request.view.get("tools")
        size = (
            request.overhead_size if has_same_tools else estimate_overhead_size(body)
        ) + request.estimate_size(body["messages"])
        if splice.tool:
            body["tools"] = [*body.get("tools", ()), splice.tool]
            size = size + splice.tool_size
        return ModelRequest(
            self,
            body,
            body,
            size,
            caller,
            applied_edits,
            is_rewritten=is_compactd_block or bool(applied_edits),
        )

    def append_prompt(self, request: ModelRequest, prompt: str) -> ModelRequest:
        """Return `request` with `prompt` appended as a user message."""
        prompt_message = {"role": "user", "content": [build_text_block(prompt)]}
        body, messages = strip_output_constraints(request.view), request.view["messages"]
        # Changing `tool_choice` invalidates the prompt cache, so do it only to disable server tools.
        if has_server_tools(body):
            body["tool_choice"] = {"type": "none"}
        # A system message may not precede a user message.
        insert_index = len(messages) - 1 if messages[-1]["role"] == "system" else len(messages)
        body["messages"] = [*messages[:insert_index], prompt_message, *messages[insert_index:]]
        return replace(
            request,
            body=body,
            view=body,
            size=request.size + estimate_messages_size([prompt_message]),
            is_summary_request=True,
        )

    def set_max_tokens(self, request: ModelRequest, max_tokens: int) -> ModelRequest:
        """Return `request` with `max_tokens` set, and `thinking.budget_tokens` reduced accordingly."""
        body = {**request.view, "max_tokens": max_tokens}
        # `budget_tokens` must be less than `max_tokens` and at least `MIN_THINKING_TOKENS`.
        if (body.get("thinking", {}).get("budget_tokens") or 0) >= max_tokens:
            body["thinking"] = {
                **body["thinking"],
                "budget_tokens": max(MIN_THINKING_TOKENS, max_tokens // 2),
            }
            if max_tokens <= MIN_THINKING_TOKENS:
                del body["thinking"]
        return replace(request, body=body, view=body)

    def write_reply(self, request: ClientRequest, reply: Json, extras: ReplyExtras) -> Json:
        """Return `reply` with the compaction block, if any, prepended to its content."""
        blocks = self._build_compaction_blocks(request, extras)
        final_fields = _build_message_delta_fields(request, extras, reply["usage"])
        return {
            **reply,
            **self._build_message_start_fields(request),
            **final_fields,
            "content": [*blocks, *reply["content"]],
        }

    def create_stream_writer(self, request: ClientRequest, extras: ReplyExtras) -> StreamWriter:
        """Return a writer that prepends the compaction block, if any, and shifts the block indexes."""
        blocks = self._build_compaction_blocks(request, extras)

        def write_events(events: list[StreamEvent]) -> bytes:
            client_events: list[Mapping[str, Any]] = []
            for event in events:
                client_events.append(event)
                if "index" in event:
                    event["index"] += len(blocks)
                elif event["type"] == "message_start":
                    event["message"].update(self._build_message_start_fields(request))
                    client_events += [
                        block_event for block in blocks for block_event in iter_compaction_events(block)
                    ]
                elif event["type"] == "message_delta":
                    client_events[-1] = {
                        **event,
                        **_build_message_delta_fields(request, extras, event["usage"]),
                    }
            return encode_events(client_events)

        return write_events

    def create_joiner(self) -> RoundJoiner:
        """Return a `RoundJoiner` for responses in Messages format."""
        return RoundJoiner()

    def write_summary(
        self, request: ClientRequest, extras: ReplyExtras, no_summary: NoSummary | None = None
    ) -> Json | bytes:
        """Return a message with only the compaction block, or with the stop reason of `no_summary`."""
        message = build_assistant_message(
            extras.model, self._build_compaction_blocks(request, extras), "compaction", {}
        )
        message |= {
            **self._build_message_start_fields(request),
            **_build_message_delta_fields(request, extras, None),
        }
        if no_summary:
            message.update(stop_reason=no_summary.stop_reason, stop_details=no_summary.stop_details)
        return encode_events(iter_message_events(message)) if request.body.get("stream") else message

    def write_error(self, error: ApiError, request_id: str, *, in_stream: bool = False) -> bytes:
        """Encode `error` in the Messages error envelope, as an event if `in_stream` is set."""
        envelope = error.build_envelope(request_id)
        return encode_events([envelope]) if in_stream else msgspec.json.encode(envelope)

    def _build_compaction_blocks(self, request: ClientRequest, extras: ReplyExtras) -> list[Json]:
        """Build the compaction block. On failure, `Threshold` yields a null block and `OnDemand` none."""
        block = build_summary_block(extras.summary, extras.tool_changes)
        if isinstance(request.compaction, OnDemand):
            return [self.signer.sign_block(block)] if extras.summary and self.signer else []
        return [block] if extras.compaction_usage else []

    def _build_message_start_fields(self, request: ClientRequest) -> Json:
        """Build `input_transformations` for upstreams that do not validate thinking binding themselves."""
        is_unvalidated = beta.THINKING_BINDING in request.caller.betas and not self.is_native_upstream
        return {"input_transformations": []} if is_unvalidated else {}


def _build_message_delta_fields(
    request: ClientRequest, extras: ReplyExtras, reply_usage: Json | None
) -> Json:
    """Build `usage` and `context_management`. Summarization usage appears only in `iterations`."""
    usage, betas = dict(reply_usage or Usage().to_json()), request.caller.betas
    if extras.compaction_usage or beta.ON_DEMAND in betas or beta.THRESHOLD in betas:
        iterations = (
            [{"type": "compaction", **extras.compaction_usage.to_json()}] if extras.compaction_usage else []
        )
        if reply_usage:
            iterations += usage.get("iterations") or [{"type": "message", **Usage.from_json(usage).to_json()}]
        usage["iterations"] = iterations
    if get_context_edits(request.body):
        return {"usage": usage, "context_management": {"applied_edits": extras.applied_edits}}
    return {"usage": usage}


def get_instructions(options: Json) -> str | None:
    """Return `options["instructions"]`, or None if it is missing or blank."""
    instructions: str = options.get("instructions") or ""
    return instructions if instructions.strip() else None


def strip_gateway_betas(caller: Caller) -> Caller:
    """Return `caller` without the betas that compactd implements, which are not sent upstream."""
    betas = tuple(name for name in caller.betas if name not in _GATEWAY_BETAS)
    return Caller(caller.identity, caller.key, betas, caller.headers, caller.request_id)


def strip_output_constraints(body: Json) -> Json:
    """Return `body` without the options that would truncate a summary or constrain its format."""
    stripped_body = omit_keys(body, "stop_sequences", "output_config", "output_format")
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        del stripped_body["tool_choice"]
    if output_config := omit_keys(body.get("output_config") or {}, "format", "task_budget"):
        stripped_body["output_config"] = output_config
    return stripped_body


def strip_billing_line(body: Json) -> Json:
    """Return `body` without the billing header line that Claude Code prepends to `system`.

    Only Anthropic's API uses the line. It may change with every request, which invalidates the prompt cache.
    """
    first_block, *other_blocks = normalize_content(body.get("system")) or [build_text_block("")]
    if not (line := _BILLING_LINE.match(first_block["text"])):
        return body
    return {**body, "system": [*normalize_content(first_block["text"][line.end() :]), *other_blocks]}
