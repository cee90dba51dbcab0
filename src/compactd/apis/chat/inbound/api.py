"""The client-facing Chat Completions API. It has no compaction parameter, so only `--auto` compacts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec

from compactd.apis.chat.inbound.recall_rounds import ChatJoiner, build_chat_tool, insert_recall_additions
from compactd.apis.chat.inbound.request_parser import (
    InvalidChatMessageError,
    ParsedChat,
    build_chat_part,
    parse_tools,
)
from compactd.apis.chat.inbound.response_writer import (
    ChunkWriter,
    build_completion,
    encode_frame,
    encode_passthrough_frames,
)
from compactd.apis.messages.events import StreamWriter
from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.openai_errors import build_error_object
from compactd.apis.openai_translation import (
    DEFAULT_MAX_TOKENS,
    apply_chat_options,
    convert_misplaced_system_messages,
)
from compactd.apis.protocol import (
    PASSTHROUGH_KEY,
    Caller,
    ClientRequest,
    ModelRequest,
    ReplyExtras,
    Splice,
)
from compactd.apis.recall.joiner import RoundJoiner
from compactd.errors import ApiError
from compactd.history.framing import frame_summary
from compactd.history.messages import Json, extract_text, omit_keys, omit_nulls
from compactd.history.schema_validation import find_schema_mismatch
from compactd.history.token_estimates import Size

_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
_SUMMARY_EXCLUDED_FIELDS = (
    *_LIMIT_FIELDS,
    *("stop", "response_format", "n", "logprobs", "top_logprobs", "logit_bias", "prediction", "audio"),
    *("modalities", "function_call", "stream_options"),
)
# Strict chat templates require alternating roles, and retained messages must not be modified.
_FILLER_ASSISTANT_MESSAGE = {"role": "assistant", "content": "Understood."}


class _ChatBody(msgspec.Struct):
    """The body fields that compactd parses. The upstream validates the others."""

    model: Annotated[str, msgspec.Meta(min_length=1)]
    messages: Annotated[list[Any], msgspec.Meta(min_length=1)]
    max_tokens: Annotated[int, msgspec.Meta(le=2**53)] | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(le=2**53)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


@dataclass(slots=True)
class _ChatClientRequest(ClientRequest):
    parsed: ParsedChat = field(default_factory=ParsedChat)

    def get_client_index(self, cut: int | None) -> int:
        """Convert `cut`, an index in the view, to an index in the client's `messages`."""
        return (
            len(self.body["messages"])
            if cut is None or cut >= len(self.parsed.origins)
            else self.parsed.origins[cut][0]
        )


@dataclass(frozen=True, slots=True)
class ChatApi:
    """The `ClientApi` of `POST /v1/chat/completions`."""

    messages_api: MessagesApi
    is_passthrough: bool
    """Whether the upstream also uses Chat Completions, and therefore receives the client's body."""
    name: str = "chat"
    ping: bytes = b": ping\n\n"

    def parse_request(
        self, body: Any, caller: Caller, previous: ClientRequest | None = None
    ) -> ClientRequest:
        """Parse `body`, validating only the fields that compactd uses or that translation would drop."""
        if problem := find_schema_mismatch(body, _ChatBody, ""):
            raise ApiError(400, problem.to_api_error().message, details={"param": problem.path or None})
        previous_parsed = (
            previous.parsed if isinstance(previous, _ChatClientRequest) else ParsedChat(system_in_place=True)
        )
        try:
            parsed = previous_parsed.parse_messages(body["messages"])
        except InvalidChatMessageError as error:
            raise ApiError(400, str(error), details={"param": f"messages.{error.index}"}) from None
        max_tokens = next(
            (body[name] for name in _LIMIT_FIELDS if (body.get(name) or 0) > 0), DEFAULT_MAX_TOKENS
        )
        view = {"model": body["model"], "max_tokens": max_tokens, "stream": body.get("stream")}
        view |= {
            "system": "\n\n".join(parsed.system) or None,
            "tools": parse_tools(body) or None,
            "messages": parsed.messages,
        }
        view = omit_nulls(view if self.is_passthrough else apply_chat_options(view, body))
        if not self.is_passthrough:
            self.messages_api.validate_translation({**view, "messages": []})
        return _ChatClientRequest(self, body, view, caller, previous=previous, parsed=parsed)

    def splice_request(
        self, request: ClientRequest, splice: Splice, model: str, count_tokens: Callable[[Size], int]
    ) -> ModelRequest:
        """Apply `splice` to `request.body` in passthrough mode, or otherwise to `request.view`."""
        translated = self.messages_api.splice_request(request, splice, model, count_tokens)
        if not self.is_passthrough:
            view = {
                **translated.view,
                "messages": convert_misplaced_system_messages(translated.view["messages"]),
            }
            return replace(translated, body=view, view=view)
        assert isinstance(request, _ChatClientRequest)
        messages = request.body["messages"][: request.get_client_index(splice.end)]
        if splice.recalled:
            messages = insert_recall_additions(
                messages, splice.recalled, splice.start, splice.end, request.get_client_index
            )
        if splice.summary is not None:
            retained = messages[request.get_client_index(splice.start) :]
            messages = [
                *messages[: request.get_client_index(0)],
                *_build_summary_messages(splice, retained),
                *retained,
            ]
        body = {**request.body, "model": model, "messages": messages}
        if splice.tool:
            body["tools"] = [*body["tools"], build_chat_tool(splice.tool)]
        return replace(translated, api=self, body=body)

    def append_prompt(self, request: ModelRequest, prompt: str) -> ModelRequest:
        """Append `prompt` to `request` as a user message, inserting an assistant message if required."""
        body, messages = omit_keys(request.body, *_SUMMARY_EXCLUDED_FIELDS), request.body["messages"]
        if body.get("tool_choice") not in (None, "auto", "none"):
            del body["tool_choice"]
        filler_messages = [] if messages[-1]["role"] == "assistant" else [_FILLER_ASSISTANT_MESSAGE]
        body["messages"] = [*messages, *filler_messages, {"role": "user", "content": prompt}]
        return replace(self.messages_api.append_prompt(request, prompt), body=body)

    def set_max_tokens(self, request: ModelRequest, max_tokens: int) -> ModelRequest:
        """Cap the output limit of `request` at `max_tokens`. An unset limit remains unset."""
        limits = {name: max_tokens for name in _LIMIT_FIELDS if request.body.get(name)}
        return replace(request, body=request.body | limits, view={**request.view, "max_tokens": max_tokens})

    def write_reply(self, request: ClientRequest, reply: Json, extras: ReplyExtras) -> Json:
        """Return the passthrough completion in `reply`, or else translate `reply` to a completion."""
        return reply.get(PASSTHROUGH_KEY) or build_completion(reply, extras.model)

    def create_stream_writer(self, request: ClientRequest, extras: ReplyExtras) -> StreamWriter:
        """Return a writer that forwards a chat upstream's frames, or translates events to chunks."""
        if self.is_passthrough and not extras.is_rewritten:
            return encode_passthrough_frames
        return ChunkWriter(extras.model, with_usage=is_usage_requested(request.body))

    def create_joiner(self) -> RoundJoiner:
        """Return a `RoundJoiner`, which in passthrough mode also merges the original chat responses."""
        return ChatJoiner() if self.is_passthrough else RoundJoiner()

    def write_error(self, error: ApiError, request_id: str, *, in_stream: bool = False) -> bytes:
        """Encode `error` as an OpenAI error object, in a separate frame if `in_stream` is set."""
        body = {"error": build_error_object(error)}
        return encode_frame(body) if in_stream else msgspec.json.encode(body)


def is_usage_requested(body: Json) -> bool:
    """Return whether `body` requests a final stream chunk with the usage."""
    return bool((body.get("stream_options") or {}).get("include_usage"))


def _build_summary_messages(splice: Splice, retained: list[Json]) -> list[Json]:
    pinned_texts = (block["text"] for block in splice.context.texts)
    text = "\n\n".join(
        filter(None, [*pinned_texts, frame_summary(splice.upstream_summary or ""), splice.working_set])
    )
    parts = [{"type": "text", "text": text}, *map(build_chat_part, splice.attachments)]
    summary_messages: list[Json] = [{"role": "user", "content": parts if splice.attachments else text}]
    if splice.context.system:
        summary_messages.append({"role": "system", "content": extract_text(splice.context.system["content"])})
    return (
        [*summary_messages, _FILLER_ASSISTANT_MESSAGE]
        if retained and retained[0]["role"] == "user"
        else summary_messages
    )
