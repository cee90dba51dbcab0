"""Translates a Messages request for a Responses upstream.

Chat is the intermediate format. It has the same limitations, so its validation and workarounds apply too.
"""

from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import msgspec

from compactd.apis.chat.outbound.dialect import LLAMA_CPP, UNSIGNED_THINKING_PREFIX, Dialect
from compactd.apis.chat.outbound.request_builder import ChatRequest, build_chat_request
from compactd.history.messages import Json, iter_blocks

_SIGNATURE_PREFIX = UNSIGNED_THINKING_PREFIX + "responses:"
_REASONING_KEY = "reasoning_items"
_SHARED_FIELDS = (
    *("model", "stream", "temperature", "top_p", "top_k", "tool_choice", "parallel_tool_calls"),
    "chat_template_kwargs",
)


def encode_reasoning_signature(item: Json) -> str:
    """Encode the reasoning `item` as a thinking block signature, which the client resends."""
    # With storage disabled, an upstream cannot resolve an item from its ID alone.
    if not (item.get("encrypted_content") or item.get("content")):
        return _SIGNATURE_PREFIX
    item_fields = {
        key: item[key] for key in ("id", "summary", "content", "encrypted_content") if item.get(key)
    }
    return _SIGNATURE_PREFIX + b64encode(msgspec.json.encode(item_fields)).decode()


def _decode_reasoning_item(block: Json) -> Json | None:
    signature = block.get("signature") if block["type"] == "thinking" else None
    if isinstance(signature, str) and signature.startswith(_SIGNATURE_PREFIX):
        with suppress(ValueError, RecursionError):
            item_fields = msgspec.json.decode(b64decode(signature.removeprefix(_SIGNATURE_PREFIX)), type=dict)
            return {"summary": [], **item_fields, "type": "reasoning"}
    return None


def build_intermediate_request(view: Json, dialect: Dialect) -> ChatRequest:
    """Translate `view` to chat `dialect`, attaching each reasoning item to the next message or call."""
    name = dialect.name if dialect.name == LLAMA_CPP.name else "a Responses upstream"
    dialect = replace(
        dialect, name=name, reasoning_fields=(), reports_stop_sequence=False, supports_prefill=False
    )
    request = build_chat_request(view, dialect)
    non_empty_messages = (message for message in view["messages"] if message.get("content"))
    turns = (
        run
        for is_reply, run in groupby(non_empty_messages, lambda message: message["role"] == "assistant")
        if is_reply
    )
    replies = (message for message in request.body["messages"] if message["role"] == "assistant")
    for turn, reply in zip(turns, replies, strict=False):
        calls, pending_items = iter(reply.get("tool_calls", ())), []
        for block in iter_blocks(turn):
            if item := _decode_reasoning_item(block):
                pending_items.append(item)
            elif block["type"] in ("text", "tool_use"):
                target = next(calls, reply) if block["type"] == "tool_use" else reply
                if pending_items:
                    target.setdefault(_REASONING_KEY, []).extend(pending_items)
                pending_items = []
    return request


def build_responses_body(chat_body: Json, dialect: Dialect, *, with_summary: bool) -> Json:
    """Convert `chat_body` to a `/responses` body. `with_summary` requests reasoning summaries."""
    body = {key: chat_body[key] for key in _SHARED_FIELDS if key in chat_body}
    body |= {"store": False, "include": ["reasoning.encrypted_content"]}
    body["max_output_tokens"] = chat_body.get("max_tokens") or chat_body["max_completion_tokens"]
    messages = chat_body["messages"]
    if messages and messages[0]["role"] == "system":
        body["instructions"], messages = messages[0]["content"], messages[1:]
    body["input"] = [item for message in messages for item in _build_input_items(message)]
    if "tools" in chat_body:
        # Without `strict: false`, an upstream may treat every optional argument as required.
        body["tools"] = [
            {"type": "function", "strict": False, **tool["function"]} for tool in chat_body["tools"]
        ]
    if isinstance(choice := chat_body.get("tool_choice"), dict):
        body["tool_choice"] = {"type": "function", **choice["function"]}
    if response_format := chat_body.get("response_format"):
        body["text"] = {"format": {"type": response_format["type"], **response_format.get("json_schema", {})}}
        if dialect.name == LLAMA_CPP.name:  # llama.cpp ignores `text` but accepts the chat field.
            body["response_format"] = response_format
    if "reasoning_effort" in chat_body:
        body["reasoning"] = {"effort": chat_body["reasoning_effort"]}
    if with_summary:
        body["reasoning"] = {**body.get("reasoning", {}), "summary": "auto"}
    return body


def _build_input_items(message: Json) -> list[Json]:
    role, content = message["role"], message["content"]
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}]
    calls = message.get("tool_calls", ())
    items: list[Json] = [*message.get(_REASONING_KEY, ())]
    if content or not calls:
        parts = content if isinstance(content, str) else list(map(_translate_part, content))
        message_item = {"type": "message", "role": role, "content": parts}
        # OpenAI's reasoning models use `phase` to identify the message that ended a turn.
        if any("encrypted_content" in item for item in items):
            message_item["phase"] = "commentary" if calls else "final_answer"
        items.append(message_item)
    for call in calls:
        items += call.get(_REASONING_KEY, ())
        items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return items


def _translate_part(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"]}
    return {"type": "input_text", "text": part["text"]}
