"""Messages stream events: their types, and conversion between a complete message and its events.

Upstream decoders produce these events for every wire format, and every client API's stream writer consumes
them. A Messages upstream may add fields and event types that are not listed here, which are passed through.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NotRequired, TypeAlias, TypedDict, final

import msgspec

from compactd.history.messages import Json, build_text_block, omit_nulls
from compactd.history.usage import Usage

_STOP_FIELDS = ("stop_reason", "stop_sequence", "stop_details")
_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


# `final` lets a type checker narrow a `StreamEvent` on `"index" in event`.
@final
class MessageStart(TypedDict):
    """The `message_start` event, whose `message` has empty content."""

    type: Literal["message_start"]
    message: Json


@final
class BlockStart(TypedDict):
    """The start of the content block at `index`."""

    type: Literal["content_block_start"]
    index: int
    content_block: Json


@final
class BlockDelta(TypedDict):
    """An incremental update to the content block at `index`."""

    type: Literal["content_block_delta"]
    index: int
    delta: Json


@final
class BlockStop(TypedDict):
    """The end of the content block at `index`."""

    type: Literal["content_block_stop"]
    index: int


@final
class MessageDelta(TypedDict):
    """The `message_delta` event, with the stop reason and the cumulative usage."""

    type: Literal["message_delta"]
    delta: Json
    usage: Json
    context_management: NotRequired[Json]


@final
class MessageStop(TypedDict):
    """The `message_stop` event, which terminates the stream."""

    type: Literal["message_stop"]


@final
class Ping(TypedDict):
    """A keep-alive event."""

    type: Literal["ping"]


@final
class PassthroughFrame(TypedDict):
    """The `data` of an untranslated upstream SSE frame, emitted after the events decoded from it."""

    type: Literal["compactd_original"]
    data: bytes


BlockEvent: TypeAlias = BlockStart | BlockDelta | BlockStop
StreamEvent: TypeAlias = MessageStart | BlockEvent | MessageDelta | MessageStop | Ping | PassthroughFrame
StreamWriter: TypeAlias = Callable[[list[StreamEvent]], bytes]
"""A function that encodes each batch of one reply's events for the client."""

PING: Ping = {"type": "ping"}


def build_block_start(index: int, block: Json) -> BlockStart:
    """Build the event that starts `block` at `index`."""
    return {"type": "content_block_start", "index": index, "content_block": block}


def build_block_delta(index: int, delta: Json) -> BlockDelta:
    """Build the event that appends `delta` to the block at `index`."""
    return {"type": "content_block_delta", "index": index, "delta": delta}


def build_block_stop(index: int) -> BlockStop:
    """Build the event that ends the block at `index`."""
    return {"type": "content_block_stop", "index": index}


def build_passthrough_frame(data: bytes) -> PassthroughFrame:
    """Wrap the `data` of an upstream SSE frame in a `PassthroughFrame` event."""
    return {"type": "compactd_original", "data": data}


def iter_compaction_events(block: Json) -> Iterator[StreamEvent]:
    """Yield the events of a compaction `block` at index 0. Only an unsigned block has a delta."""
    if block.get("signature"):
        yield build_block_start(0, block)
    else:
        yield build_block_start(0, {**block, "content": None})
        yield build_block_delta(0, {"type": "compaction_delta", "content": block["content"]})
    yield build_block_stop(0)


def iter_message_events(message: Json) -> Iterator[StreamEvent]:
    """Yield the events of a `message` whose content is empty, one compaction block or one text block."""
    empty_message = {**message, **dict.fromkeys(_STOP_FIELDS), "content": [], "usage": Usage().to_json()}
    yield {"type": "message_start", "message": empty_message}
    for block in message["content"]:
        if block["type"] == "text":
            yield build_block_start(0, build_text_block(""))
            yield build_block_delta(0, {"type": "text_delta", "text": block["text"]})
            yield build_block_stop(0)
        else:
            yield from iter_compaction_events(block)
    stop_fields = {field: message.get(field) for field in _STOP_FIELDS}
    message_delta: MessageDelta = {"type": "message_delta", "delta": stop_fields, "usage": message["usage"]}
    if message.get("context_management") is not None:
        message_delta["context_management"] = message["context_management"]
    yield message_delta
    yield {"type": "message_stop"}


def assemble_message(
    events: Iterable[StreamEvent], parse_input: Callable[[str], Json] = msgspec.json.decode
) -> Json:
    """Return the message that a client accumulates from `events`. `parse_input` decodes tool arguments."""
    message: Json = {"content": [], "usage": {}}
    chunks_by_field: dict[tuple[int, str], list[str]] = {}
    for event in events:
        match event["type"]:
            case "message_start":
                message = {**event["message"], "content": []}
            case "content_block_start":
                message["content"].append(dict(event["content_block"]))
            case "content_block_delta":
                index, delta = event["index"], event["delta"]
                block = message["content"][index]
                if field := _DELTA_FIELDS.get(delta["type"]):
                    chunks_by_field.setdefault((index, field), [block.get(field, "")]).append(delta[field])
                elif delta["type"] == "citations_delta":
                    block["citations"] = [*(block.get("citations") or []), delta["citation"]]
                else:
                    block.update({key: value for key, value in delta.items() if key != "type"})
            case "message_delta":
                message.update(event["delta"])
                message["usage"] = {**message["usage"], **omit_nulls(event["usage"])}
                if "context_management" in event:
                    message["context_management"] = event["context_management"]
    for (index, field), chunks in chunks_by_field.items():
        if field != "partial_json":
            message["content"][index][field] = "".join(chunks)
        elif arguments := "".join(chunks):
            message["content"][index]["input"] = parse_input(arguments)
    return message
