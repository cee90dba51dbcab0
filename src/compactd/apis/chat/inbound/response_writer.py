"""Serializes a Messages response as a chat completion or a stream of chat chunks."""

import time

import msgspec

from compactd.apis.chat.inbound.request_parser import THINKING_FORMAT
from compactd.apis.messages.events import MessageDelta, StreamEvent
from compactd.apis.protocol import PASSTHROUGH_KEY
from compactd.apis.sse import DONE_FRAME
from compactd.history.messages import THINKING_TYPES, Json, encode_json, generate_id, omit_nulls
from compactd.history.usage import Usage

_FINISH_REASONS = {
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


def encode_frame(value: Json) -> bytes:
    """Encode `value` as one frame of a chat stream."""
    return b"data: %b\n\n" % msgspec.json.encode(value)


def build_completion(reply: Json, model: str) -> Json:
    """Convert the non-streaming `reply` to a chat completion from `model`."""
    blocks = reply["content"]
    calls = [
        _build_tool_call(block, encode_json(block["input"]))
        for block in blocks
        if block["type"] == "tool_use"
    ]
    thinking_blocks = [block for block in blocks if block["type"] in THINKING_TYPES]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    optional_fields = {
        "tool_calls": calls or None,
        "reasoning_content": "\n\n".join(filter(None, (block.get("thinking") for block in thinking_blocks)))
        or None,
        "reasoning_details": _build_reasoning_details(thinking_blocks, calls) or None,
    }
    message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
    finish_reason = _FINISH_REASONS.get(reply["stop_reason"], "stop")
    choice = {
        "index": 0,
        "message": message | omit_nulls(optional_fields),
        "logprobs": None,
        "finish_reason": finish_reason,
    }
    return {
        **_build_completion_fields("chat.completion", model),
        "choices": [choice],
        "usage": _build_usage(Usage.from_json(reply["usage"])),
    }


class ChunkWriter:
    """Translates the Messages events of one response to chat chunks."""

    def __init__(self, model: str, *, with_usage: bool) -> None:
        self._completion_fields = _build_completion_fields("chat.completion.chunk", model)
        self._with_usage = with_usage
        self._calls: list[Json] = []
        self._thinking_blocks: list[Json] = []
        self._lacks_arguments = False

    def __call__(self, events: list[StreamEvent]) -> bytes:
        return b"".join(map(self._write_event, events))

    def _write_event(self, event: StreamEvent) -> bytes:
        match event["type"]:
            case "content_block_delta":
                return self._write_delta(event["delta"])
            case "content_block_start":
                return self._write_block_start(event["content_block"])
            case "content_block_stop" if self._lacks_arguments:
                return self._write_arguments("{}")
            case "message_start":
                return self._write_chunk({"role": "assistant", "content": ""})
            case "message_delta":
                return self._write_final_chunks(event)
            case "message_stop":
                return DONE_FRAME
        return b""

    def _write_block_start(self, block: Json) -> bytes:
        if block.get("text"):
            return self._write_chunk({"content": block["text"]})
        if block["type"] == "tool_use":
            self._calls.append({"index": len(self._calls), **_build_tool_call(block, "")})
            self._lacks_arguments = True
            return self._write_chunk({"tool_calls": self._calls[-1:]})
        if block["type"] in THINKING_TYPES:
            self._thinking_blocks.append(dict(block))
        return b""

    def _write_delta(self, delta: Json) -> bytes:
        match delta:
            case {"type": "text_delta", "text": text} if text:
                return self._write_chunk({"content": text})
            case {"type": "thinking_delta", "thinking": text} if self._thinking_blocks:
                self._thinking_blocks[-1]["thinking"] += text
                return self._write_chunk({"reasoning_content": text})
            case {"type": "signature_delta", "signature": signature} if self._thinking_blocks:
                self._thinking_blocks[-1]["signature"] = signature
            case {"type": "input_json_delta", "partial_json": arguments} if arguments and self._calls:
                return self._write_arguments(arguments)
        return b""

    def _write_arguments(self, arguments: str) -> bytes:
        self._lacks_arguments = False
        return self._write_chunk(
            {"tool_calls": [{"index": len(self._calls) - 1, "function": {"arguments": arguments}}]}
        )

    def _write_final_chunks(self, event: MessageDelta) -> bytes:
        details = _build_reasoning_details(self._thinking_blocks, self._calls)
        frames = [self._write_chunk({"reasoning_details": details})] if details else []
        frames.append(
            self._write_chunk({}, _FINISH_REASONS.get(event["delta"].get("stop_reason", ""), "stop"))
        )
        if self._with_usage:
            frames.append(
                encode_frame(
                    {
                        **self._completion_fields,
                        "choices": [],
                        "usage": _build_usage(Usage.from_json(event["usage"])),
                    }
                )
            )
        return b"".join(frames)

    def _write_chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return encode_frame(
            {
                **self._completion_fields,
                "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
            }
        )


def encode_passthrough_frames(events: list[StreamEvent]) -> bytes:
    """Encode the chat upstream's original frames in `events`, unchanged."""
    frames = (event["data"] for event in events if event["type"] == PASSTHROUGH_KEY)
    return b"".join(b"data: %b\n\n" % data.replace(b"\n", b"\ndata: ") for data in frames)


def _build_completion_fields(object_type: str, model: str) -> Json:
    return {"id": generate_id("chatcmpl"), "object": object_type, "created": int(time.time()), "model": model}


def _build_tool_call(block: Json, arguments: str) -> Json:
    return {
        "id": block["id"],
        "type": "function",
        "function": {"name": block["name"], "arguments": arguments},
    }


def _build_reasoning_details(thinking_blocks: list[Json], calls: list[Json]) -> list[Json]:
    """Encode `thinking_blocks` as OpenRouter's `reasoning_details`. Chat has no signed thinking field."""
    entry = {
        "type": "reasoning.encrypted",
        "format": THINKING_FORMAT,
        "id": calls[0]["id"] if calls else None,
    }
    return [
        {**entry, "index": index, "data": encode_json(block)} for index, block in enumerate(thinking_blocks)
    ]


def _build_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read_input_tokens},
    }
