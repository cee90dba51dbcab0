"""Converts between Chat Completions and the wire format of Ollama's native `/api/chat`."""

from typing import Any

import msgspec

from compactd.apis.chat.outbound.chunks import ChatChoice, ChatChunk, ChatDelta, ChatUsage
from compactd.apis.chat.outbound.tool_schemas import describe_unsupported_keywords, inline_references
from compactd.apis.http_errors import create_malformed_response_error
from compactd.apis.sse import MAX_FRAME_BYTES
from compactd.history.messages import Json

# Ollama decodes a property into a struct, of which many chat templates render only these keywords.
_SUPPORTED_KEYWORDS = ("type", "description", "enum", "items", "anyOf")
_OPTION_NAMES = {
    "max_tokens": "num_predict",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
}


def build_ollama_request(chat_body: Json) -> Json:
    """Convert `chat_body` from Chat Completions to a request for `/api/chat`."""
    tool_names: dict[str, str] = {}
    request: Json = {
        "model": chat_body["model"],
        "messages": [_translate_message(message, tool_names) for message in chat_body["messages"]],
        "options": {option: chat_body[key] for key, option in _OPTION_NAMES.items() if key in chat_body},
        "stream": chat_body.get("stream", False),
    }
    if "think" in chat_body:
        request["think"] = chat_body["think"]
    if "tools" in chat_body:
        request["tools"] = [_translate_tool(tool["function"]) for tool in chat_body["tools"]]
    if "response_format" in chat_body:
        request["format"] = chat_body["response_format"]["json_schema"]["schema"]
    return request


def _translate_tool(function: Json) -> Json:
    schema = describe_unsupported_keywords(inline_references(function["parameters"]), _SUPPORTED_KEYWORDS)
    return {"type": "function", "function": {**function, "parameters": schema}}


def _translate_message(chat_message: Json, tool_names: dict[str, str]) -> Json:
    content = chat_message["content"] or ""
    message = {**chat_message, "content": content}
    if isinstance(content, list):
        message["content"] = "\n\n".join(part["text"] for part in content if part["type"] == "text")
        urls = [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
        message["images"] = [url.partition(",")[2] for url in urls]
    if calls := chat_message.get("tool_calls"):
        tool_names.update({call["id"]: call["function"]["name"] for call in calls})
        message["tool_calls"] = [
            {"id": call["id"], "function": {**call["function"], "arguments": _get_raw_arguments(call)}}
            for call in calls
        ]
    if chat_message["role"] == "tool":
        message["tool_name"] = tool_names.get(chat_message["tool_call_id"], "")
    return message


def _get_raw_arguments(call: Json) -> msgspec.Raw:
    return msgspec.Raw(call["function"]["arguments"])


class _OllamaMessage(msgspec.Struct):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _OllamaLine(msgspec.Struct):
    message: _OllamaMessage | None = None
    done: bool = False
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    error: Any = None


_decode_line = msgspec.json.Decoder(_OllamaLine).decode


def decode_ollama_chunk(data: bytes) -> ChatChunk:
    """Decode `data`, a non-streaming response or one stream line. Its tool calls are always complete."""
    line = _decode_line(data)
    if line.message is None:
        return ChatChunk(error=line.error)
    delta = ChatDelta(line.message.content, line.message.thinking, tool_calls=line.message.tool_calls)
    if not line.done:
        return ChatChunk([ChatChoice(message=delta)])
    choice = ChatChoice(message=delta, finish_reason=line.done_reason or "stop")
    return ChatChunk([choice], ChatUsage(line.prompt_eval_count, line.eval_count))


class LineParser:
    """Incremental parser of Ollama's newline-delimited JSON stream."""

    def __init__(self) -> None:
        self._partial_line = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the lines that `chunk` completes."""
        complete_lines, newline, remainder = chunk.rpartition(b"\n")
        if not newline:
            self._partial_line += chunk
            if len(self._partial_line) > MAX_FRAME_BYTES:
                raise create_malformed_response_error()
            return []
        lines = (bytes(self._partial_line) + complete_lines).splitlines()
        self._partial_line = bytearray(remainder)
        return lines
