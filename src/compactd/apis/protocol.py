"""The interface between the engine and a client API, and the values that they exchange.

The engine plans on a read-only view of the request in Messages format. Only the API's package parses the
client's body or serializes responses to the client.
"""

from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final, Protocol

from compactd.apis.messages.events import StreamWriter
from compactd.apis.recall.additions import RECALL_TOOL_NAME, RecallAdditions
from compactd.errors import ApiError
from compactd.history.compaction_blocks import build_summary_block, get_active_messages, insert_system_message
from compactd.history.messages import Json, build_text_block, count_identical_prefix
from compactd.history.pinned_context import PinnedContext
from compactd.history.token_estimates import Size, estimate_messages_size, estimate_overhead_size
from compactd.history.usage import Usage

if TYPE_CHECKING:
    from compactd.apis.recall.joiner import RoundJoiner

PASSTHROUGH_KEY: Final = "compactd_original"

_TOOL_NOTE = f"The original text of all this can be searched with the tool `{RECALL_TOOL_NAME}`."


@dataclass(slots=True)
class Caller:
    """The identity of a request's sender, and the credentials and headers to forward upstream."""

    identity: str = field(default="", repr=False)
    """The client's credential, which isolates its summaries from those of other callers."""
    key: str | None = field(default=None, repr=False)
    """The key to send upstream."""
    betas: tuple[str, ...] = ()
    headers: Mapping[str, str] = field(default_factory=dict)
    """The client's other `anthropic-*` headers, in lower case."""
    request_id: str = ""
    """The gateway's ID of the client request. Background jobs inherit it. It is never sent upstream."""

    def add_beta(self, name: str) -> "Caller":
        """Return a caller whose `betas` include `name`."""
        return self if name in self.betas else replace(self, betas=(*self.betas, name))


@dataclass(frozen=True, slots=True)
class OnDemand:
    """A compaction request that summarizes all messages and generates no assistant message."""

    api: "CompactingApi"
    instructions: str | None = None
    with_tool_changes: bool = False
    required: bool = False
    """Whether the API cannot report a missing summary, and sets no output limit for summarization."""
    blocks_turn: bool = False
    """Whether the client's turn fails without a summary, so that the record replaces a failed LLM summary."""


@dataclass(frozen=True, slots=True)
class Threshold:
    """A request to compact at `trigger` tokens, then generate an assistant message unless `pause` is set."""

    api: "CompactingApi"
    trigger: int | None = None
    pause: bool = False
    instructions: str | None = None


@dataclass(slots=True)
class ClientRequest:
    """A validated request: the client's `body` and its Messages-format `view` for compaction planning."""

    api: "ClientApi"
    body: Json
    view: Json
    """The same request in Messages format."""
    caller: Caller
    compaction: OnDemand | Threshold | None = None
    is_self_compacting: bool = field(default=False, kw_only=True)
    """Whether the client compacts its history itself, in which case `--auto` skips the request."""
    previous: InitVar["ClientRequest | None"] = field(default=None, kw_only=True)
    history: list[Json] = field(init=False)
    """The view's messages, starting at the latest summary. Cuts are indexes into this list."""
    overhead_size: Size = field(init=False)
    """The size of the system prompt and the tools, which compaction does not reduce."""
    estimate_size: Callable[[list[Json]], Size] = field(init=False)
    """Estimates the messages of an upstream request. The engine may substitute an incremental estimator."""

    def __post_init__(self, previous: "ClientRequest | None") -> None:
        messages, overhead = self.view["messages"], (self.view.get("system"), self.view.get("tools"))
        self.history = get_active_messages(
            messages, previous.count_reusable_messages(messages) if previous else 0
        )
        is_same_overhead = previous and overhead == (previous.view.get("system"), previous.view.get("tools"))
        self.overhead_size = (
            previous.overhead_size if previous and is_same_overhead else estimate_overhead_size(self.view)
        )
        self.estimate_size = estimate_messages_size

    def count_reusable_messages(self, messages: list[Json]) -> int:
        """Return the length of the prefix shared with `messages`, or 0 if this request has a summary."""
        has_blocks = self.history is not self.view["messages"]
        return 0 if has_blocks else count_identical_prefix(messages, self.history)


@dataclass(frozen=True, slots=True)
class Splice:
    """The retained range `history[start:end]`, and the content that replaces the preceding messages."""

    start: int = 0
    end: int | None = None
    summary: str | None = None
    tool_changes: list[Json] = field(default_factory=list)
    context: PinnedContext = field(default_factory=PinnedContext)
    attachments: list[Json] = field(default_factory=list)
    """The images and files of the latest turn, if that turn is summarized."""
    recalled: RecallAdditions | None = None
    working_set: str = ""

    @property
    def tool(self) -> Json | None:
        """The recall tool to add to the client's tools, if any."""
        return self.recalled.tool if self.recalled else None

    @property
    def tool_size(self) -> Size:
        """The size that `tool` adds to the request."""
        return self.recalled.tool_size if self.recalled and self.tool else Size()

    @property
    def upstream_summary(self) -> str | None:
        """The summary text to send upstream, including the note about the recall tool."""
        return f"{self.summary}\n\n{_TOOL_NOTE}" if self.tool else self.summary

    @property
    def blocks_after_summary(self) -> list[Json]:
        """The working set and the attachments, which follow the summary in its message."""
        return (
            [build_text_block(self.working_set), *self.attachments] if self.working_set else self.attachments
        )

    def build_messages(self, history: list[Json]) -> list[Json]:
        """Return the spliced `history` with a leading summary block, without the pinned context's texts."""
        if self.summary is None:
            return history if self.end is None else history[: self.end]
        summary_content = [
            build_summary_block(self.upstream_summary, self.tool_changes),
            *self.blocks_after_summary,
        ]
        retained = (self.recalled or RecallAdditions()).build_messages(history, self.start, self.end)
        return insert_system_message(
            [{"role": "user", "content": summary_content}, *retained], self.context.system
        )


@dataclass(slots=True)
class ModelRequest:
    """A request to send upstream, with its `body` in the format of `api`."""

    api: "ClientApi"
    body: Json
    view: Json
    """The same request in Messages format."""
    size: Size
    caller: Caller
    applied_edits: list[Json] = field(default_factory=list)
    is_rewritten: bool = False
    """Whether compactd changed the history, which may invalidate thinking blocks that are bound to it."""
    is_summary_request: bool = False


@dataclass(frozen=True, slots=True)
class NoSummary:
    """The reason that no summary was generated, as a Messages stop reason."""

    stop_reason: str
    stop_details: Json | None = None


@dataclass(frozen=True, slots=True)
class ReplyExtras:
    """The data that a response includes in addition to the assistant message."""

    model: str
    applied_edits: list[Json] = field(default_factory=list)
    compaction_usage: Usage | None = None
    """The usage of a compaction that the client requested, or None if none was attempted."""
    summary: str | None = None
    tool_changes: list[Json] = field(default_factory=list)
    is_rewritten: bool = False
    """Whether compactd changed the reply, so that the upstream's original must not be forwarded."""


class ClientApi(Protocol):
    """A client-facing API. It receives responses in Messages format, regardless of the upstream's API.

    If the upstream has the same API, its original response is included for lossless passthrough: under
    `PASSTHROUGH_KEY` in a non-streaming message, and as one `PassthroughFrame` per frame in a stream.
    """

    @property
    def name(self) -> str:
        """The API's name. An upstream with the same API receives the client's body untranslated."""

    @property
    def ping(self) -> bytes:
        """The keep-alive bytes for an idle stream."""

    def parse_request(
        self, body: Any, caller: Caller, previous: ClientRequest | None = None
    ) -> ClientRequest:
        """Validate and parse the decoded `body`. Raise `ApiError` if it is invalid or unsupported.

        `previous` is the conversation's previous request. Message objects shared with it need not be parsed
        again, and should keep their identity in the view, so that the engine can detect the common prefix.
        """

    def splice_request(
        self, request: ClientRequest, splice: Splice, model: str, count_tokens: Callable[[Size], int]
    ) -> ModelRequest:
        """Return `request` with `splice` applied, for `model`. `count_tokens` converts a size to tokens."""

    def append_prompt(self, request: ModelRequest, prompt: str) -> ModelRequest:
        """Return `request` with a free-text `prompt` appended, preserving the prefix for prompt caching."""

    def set_max_tokens(self, request: ModelRequest, max_tokens: int) -> ModelRequest:
        """Return a copy of `request` whose output limit is `max_tokens`."""

    def write_reply(self, request: ClientRequest, reply: Json, extras: ReplyExtras) -> Json:
        """Serialize `reply` and `extras` as the non-streaming response to `request`."""

    def create_stream_writer(self, request: ClientRequest, extras: ReplyExtras) -> StreamWriter:
        """Return a function that encodes each batch of stream events in the response to `request`."""

    def create_joiner(self) -> "RoundJoiner":
        """Return a `RoundJoiner` that merges the recall rounds of one turn into a single response."""

    def write_error(self, error: ApiError, request_id: str, *, in_stream: bool = False) -> bytes:
        """Encode `error` as a response body, or as a stream event if `in_stream` is set."""


class CompactingApi(Protocol):
    """The additional interface of a `ClientApi` whose clients can request compaction."""

    def write_summary(
        self, request: ClientRequest, extras: ReplyExtras, no_summary: NoSummary | None = None
    ) -> Json | bytes:
        """Return the response to `request` with only the summary in `extras`, as bytes if streaming."""
