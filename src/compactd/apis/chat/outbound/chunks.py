"""Chat chunk types, and accumulators for tool calls and stop sequences that span multiple chunks."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from compactd.apis.surrogates import ArgumentRepairer
from compactd.errors import UpstreamError
from compactd.history.messages import Json, encode_json, generate_id

_VALID_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_STANDARD_CALL_FIELDS = ("index", "id", "type", "function")


class FunctionDelta(msgspec.Struct):
    """A fragment of a function call's name and arguments."""

    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallDelta(msgspec.Struct):
    """A fragment of a tool call, or a complete call."""

    index: int | None = None
    id: str | None = None
    function: FunctionDelta | None = None


class ChatDelta(msgspec.Struct):
    """The content that a chunk adds to the assistant message, or a complete message."""

    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """The calls remain dicts, because an upstream may add arbitrary fields that must be resent."""
    reasoning_details: Any = None
    extra_content: Any = None


class ChatChoice(msgspec.Struct):
    """An element of `choices`. Only the first is parsed."""

    delta: ChatDelta | None = None
    message: ChatDelta | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    """The stop sequence or token ID that ended the reply, as reported by vLLM."""


class PromptTokenDetails(msgspec.Struct):
    """The number of prompt tokens that were read from the cache."""

    cached_tokens: int | None = None


class ChatUsage(msgspec.Struct):
    """The token counts that the upstream reports."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptTokenDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    """DeepSeek reports the cached tokens under this name."""


class ChatChunk(msgspec.Struct):
    """A stream chunk or a non-streaming response. Both have this schema."""

    choices: list[ChatChoice] | None = None
    usage: ChatUsage | None = None
    error: Any = None
    object: str | None = None
    system_fingerprint: str | None = None


decode_chunk = msgspec.json.Decoder(ChatChunk).decode


def extract_part_text(content: object) -> str:
    """Return the text of `content`, which is a string, a part or a list of parts."""
    if isinstance(content, list):
        return "".join(extract_part_text(part) for part in content if not isinstance(part, list))
    text = content.get("text") if isinstance(content, dict) else content
    return text if isinstance(text, str) else ""


@dataclass(slots=True, eq=False)
class PartialCall:
    """The accumulated state of one streamed tool call."""

    upstream_id: str | None
    name: str = ""
    argument_chunks: list[str] = field(default_factory=list)
    repairer: ArgumentRepairer = field(default_factory=ArgumentRepairer)
    extras: Json = field(default_factory=dict)
    """The non-standard fields that have not been emitted yet."""
    client_id: str = ""

    @property
    def is_complete(self) -> bool:
        """Whether `argument_chunks` form a complete JSON object."""
        try:
            return isinstance(msgspec.json.decode("".join(self.argument_chunks)), dict)
        except (ValueError, RecursionError):
            return False

    def assign_id(self, used_ids: set[str]) -> None:
        """Set `client_id` to an ID that is not in `used_ids`, and add it to that set."""
        # Some models require their original IDs, but some upstreams reuse one ID for every call.
        call_id = self.upstream_id
        if not call_id or call_id in used_ids or not _VALID_ID.fullmatch(call_id):
            call_id = generate_id("toolu")
        used_ids.add(call_id)
        self.client_id = call_id


class CallAccumulator:
    """Assigns deltas to tool calls. Deltas may lack an index or an ID, or be interleaved."""

    def __init__(self) -> None:
        self.calls: list[PartialCall] = []
        self._by_index: dict[int | None, PartialCall] = {}
        self._by_id: dict[tuple[int | None, str | None], PartialCall] = {}

    def add_delta(self, fields: Json, is_complete: bool) -> tuple[PartialCall, str]:
        """Add the delta `fields`, and return its call and the argument chunk that it appends."""
        try:
            delta = msgspec.convert(fields, CallDelta)
        except msgspec.ValidationError as error:
            raise UpstreamError(502, f"The upstream sent an invalid `tool_calls` element: {error}.") from None
        name, arguments = (delta.function.name, delta.function.arguments) if delta.function else (None, None)
        call = None if is_complete else self._find_continued_call(delta, name)
        if call is None:
            call = self._by_id[delta.index, delta.id] = PartialCall(delta.id)
            self.calls.append(call)
        self._by_index[delta.index] = self._by_index[None] = call
        call.extras |= {
            key: value for key, value in fields.items() if value and key not in _STANDARD_CALL_FIELDS
        }
        if name and name != call.name:
            call.name += name
        chunk = encode_json(arguments) if isinstance(arguments, dict) else call.repairer.feed(arguments or "")
        if not call.argument_chunks:
            chunk = chunk.lstrip()
        if chunk:
            call.argument_chunks.append(chunk)
        return call, chunk

    def _find_continued_call(self, delta: CallDelta, name: str | None) -> PartialCall | None:
        latest = self._by_index.get(delta.index)
        call = self._by_id.get((delta.index, delta.id)) if delta.id else latest
        if not name:
            return call or latest
        if call is None or not call.name:
            return call
        if delta.index is None and not delta.id:
            return None
        # A name after complete arguments starts a new call: some upstreams reuse one index for all calls.
        may_be_complete = bool(call.argument_chunks) and call.argument_chunks[-1].rstrip().endswith("}")
        has_arguments = delta.function is not None and delta.function.arguments not in (None, "")
        return None if may_be_complete and (has_arguments or name != call.name) and call.is_complete else call


class StopSequenceMatcher:
    """Finds stop sequences in streamed text, for upstreams that do not report which one matched."""

    def __init__(self, sequences: list[str]) -> None:
        self.matched_sequence: str | None = None
        self._sequences = sequences
        self._buffer = ""

    def feed(self, chunk: str) -> str:
        """Add `chunk`, and return the text that is guaranteed to precede any stop sequence."""
        text, self._buffer = self._buffer + chunk, ""
        matches = [
            (offset + len(stop), offset, stop) for stop in self._sequences if (offset := text.find(stop)) >= 0
        ]
        if matches:
            _, start, self.matched_sequence = min(matches)
            return text[:start]
        safe_end = min(self._find_stop_prefix_offset(text, stop) for stop in self._sequences)
        self._buffer = text[safe_end:]
        return text[:safe_end]

    def flush(self) -> str:
        """Return the text that was buffered as a possible prefix of a stop sequence."""
        buffered_text, self._buffer = self._buffer, ""
        return buffered_text

    @staticmethod
    def _find_stop_prefix_offset(text: str, stop: str) -> int:
        offset = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while offset >= 0 and not stop.startswith(text[offset:]):
            offset = text.find(stop[0], offset + 1)
        return offset if offset >= 0 else len(text)
