"""Translates a Messages history into chat messages that the strictest chat templates accept.

Roles alternate and only the first message is a system message. Appending to a history does not change the
translation of its prefix, so the upstream's prompt cache remains valid.
"""

import hashlib
import re
from functools import cached_property

from compactd.apis.attachment_policy import ATTACHMENT_TYPES, find_new_block_ids, format_omission_note
from compactd.apis.chat.outbound.dialect import Dialect
from compactd.apis.chat.thinking_signatures import decode_signature
from compactd.errors import ApiError
from compactd.history.messages import (
    SERVER_CALL_TYPES,
    Json,
    encode_json,
    is_server_result,
    normalize_content,
)

_SYSTEM_TAG = "mid_conversation_system_message"
_SYSTEM_TAG_START = re.compile(rf"<(?=/?(?i:{_SYSTEM_TAG}))")
# OpenAI's limits.
_MAX_CALL_ID_CHARS = 40
_MAX_TOOL_NAME_CHARS = 64
_CALL_ID_DIGEST_CHARS = 32
_ALIAS_PREFIX_CHARS = 16
_ALIAS_DIGEST_CHARS = 8
_PLACEHOLDER_USER_TEXT = "(The conversation begins.)"
_MOVED_ATTACHMENT_NOTE = "[An attachment of this result follows in the next user message.]"

Part = str | Json
"""Text, or a chat content part that contains an image or a file."""


class _UnsupportedContentError(Exception):
    """Content that the upstream does not support. Each caller prepends its segment to `path`."""

    def __init__(self, description: str, path: str = "") -> None:
        self.description = description
        self.path = path


def _escape_system_tags(text: str) -> str:
    """Escape system message tags in `text`, so that it cannot spoof a system message."""
    return _SYSTEM_TAG_START.sub(r"<\\", text) if "<" in text else text


def format_system_text(text: str) -> str:
    """Wrap a mid-conversation system message's `text` in tags, for upstreams without that role."""
    return f"<{_SYSTEM_TAG}>\n{_escape_system_tags(text)}\n</{_SYSTEM_TAG}>"


def _shorten_call_id(original_id: str) -> str:
    if len(original_id) <= _MAX_CALL_ID_CHARS:
        return original_id
    return "call_" + hashlib.sha256(original_id.encode()).hexdigest()[:_CALL_ID_DIGEST_CHARS]


def shorten_tool_name(name: str) -> str:
    """Return `name`, or an alias with the same suffix if it exceeds `_MAX_TOOL_NAME_CHARS`."""
    if len(name) <= _MAX_TOOL_NAME_CHARS:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_ALIAS_DIGEST_CHARS]
    prefix = f"{name[:_ALIAS_PREFIX_CHARS]}_{digest}_"
    return prefix + name[len(prefix) - _MAX_TOOL_NAME_CHARS :]


def _join_parts(parts: list[Part]) -> str | list[Json]:
    """Join `parts` into one string if all are text, because some chat templates reject a list."""
    if len(parts) < 2 and isinstance(single_part := parts[0] if parts else "", str):
        return single_part
    content: list[Json] = []
    texts: list[str] = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
            continue
        content += [{"type": "text", "text": "\n\n".join(texts)}, part] if texts else [part]
        texts = []
    text = "\n\n".join(texts)
    if content and text:
        content.append({"type": "text", "text": text})
    return content or text


def _strip_opaque_fields(value: object) -> object:
    """Return the server tool block `value` without files, encrypted fields and `cache_control`."""
    if isinstance(value, list):
        return [_strip_opaque_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return format_omission_note("A file")
    return {
        key: _strip_opaque_fields(item)
        for key, item in value.items()
        if item is not None and key != "cache_control" and not key.startswith("encrypted_")
    }


class ChatMessageBuilder:
    """Builds the chat `messages` for a request's system prompt and history."""

    def __init__(self, body: Json, dialect: Dialect) -> None:
        self.messages: list[Json] = []
        self.call_ids: set[str] = set()
        self._dialect = dialect
        self._source_messages = body["messages"]
        self._current_role = "system"
        self._parts: list[Part] = []
        self._calls: list[Json] = []
        self._reasoning: dict[str, list[str]] = {}
        self._message_extras: Json = {}
        self._call_extras: dict[str, Json] = {}
        self._add_content(body.get("system"), "system", None)
        for index, message in enumerate(body["messages"]):
            if message.get("content"):
                chat_role = "assistant" if message["role"] == "assistant" else "user"
                if chat_role != self._current_role:
                    self._switch_role(chat_role)
                self._add_content(message["content"], message["role"], index)
        self._switch_role("")

    @cached_property
    def _new_block_ids(self) -> set[int]:
        return find_new_block_ids(self._source_messages)

    def _add_content(self, content: str | list[Json] | None, role: str, index: int | None) -> None:
        for block_index, block in enumerate(normalize_content(content)):
            try:
                if role == "assistant":
                    self._add_assistant_block(block)
                elif role == "user":
                    self._add_user_block(block)
                elif block["type"] != "text":
                    raise _UnsupportedContentError(f"A system block of type {block['type']!r:.60}")
                elif index is None:
                    self._parts.append(block["text"])
                else:
                    self._parts.append(format_system_text(block["text"]))
            except (_UnsupportedContentError, LookupError, TypeError, AttributeError) as error:
                path = f"system.{block_index}" if index is None else f"messages.{index}.content.{block_index}"
                if isinstance(error, _UnsupportedContentError):
                    raise self._dialect.create_unsupported_error(
                        path + error.path, error.description
                    ) from None
                raise ApiError(
                    400,
                    f"{path}: A required field of the {role} content block is missing or has the wrong type.",
                ) from None

    def _switch_role(self, chat_role: str) -> None:
        """Emit the buffered content as one chat message, and start a message with `chat_role`."""
        if self._current_role == "assistant":
            message: Json = {"role": "assistant", "content": _join_parts(self._parts), **self._message_extras}
            for field, thinking_texts in self._reasoning.items():
                message[field] = "\n\n".join(thinking_texts)
            if self._call_extras:
                self._calls = [self._call_extras.get(call["id"], {}) | call for call in self._calls]
            if self._calls:
                message.update(content=message["content"] or None, tool_calls=self._calls)
            self.messages.append(message)
            self._calls, self._reasoning, self._message_extras, self._call_extras = [], {}, {}, {}
        elif self._parts:
            self.messages.append({"role": self._current_role, "content": _join_parts(self._parts)})
        if self._current_role == "system" and chat_role == "assistant":
            self.messages.append({"role": "user", "content": _PLACEHOLDER_USER_TEXT})
        self._current_role, self._parts = chat_role, []

    def _add_assistant_block(self, block: Json) -> None:
        block_type = block["type"]
        if block_type == "text":
            self._parts.append(_escape_system_tags(block["text"]))
        elif block_type == "tool_use":
            self._add_tool_call(block)
        elif block_type == "thinking":
            self._add_thinking(block)
        elif block_type in SERVER_CALL_TYPES or is_server_result(block):
            self._parts.append(_escape_system_tags(encode_json(_strip_opaque_fields(block))))
        elif block_type != "redacted_thinking":
            raise _UnsupportedContentError(_format_block_type(block))

    def _add_tool_call(self, block: Json) -> None:
        call_id, arguments = _shorten_call_id(block["id"]), encode_json(block["input"])
        self.call_ids.add(block["id"])
        if self._dialect.supports_tools:
            function = {"name": shorten_tool_name(block["name"]), "arguments": arguments}
            self._calls.append({"id": call_id, "type": "function", "function": function})
        else:
            self._parts.append(_escape_system_tags(f"[Tool call {call_id}: {block['name']} {arguments}]"))

    def _add_thinking(self, block: Json) -> None:
        source_field, state = decode_signature(block.get("signature"))
        fields = self._dialect.reasoning_fields
        if fields is None:
            fields = (source_field,) if source_field in ("reasoning", "reasoning_content") else ()
        if thinking := block["thinking"] or state.omitted_thinking:
            for field in fields:
                self._reasoning.setdefault(field, []).append(_escape_system_tags(thinking))
        if state.reasoning_details:
            self._message_extras.setdefault("reasoning_details", []).extend(state.reasoning_details)
        if state.extra_content:
            self._message_extras["extra_content"] = state.extra_content
        for call_id, extra_fields in state.calls.items():
            self._call_extras.setdefault(_shorten_call_id(call_id), {}).update(extra_fields)

    def _add_user_block(self, block: Json) -> None:
        if block["type"] != "tool_result":
            self._parts += self._translate_or_omit_block(block)
            return
        if block.get("status") == "running":
            raise _UnsupportedContentError("A `tool_result` block with status 'running'", ".status")
        call_id = _shorten_call_id(block["tool_use_id"])
        content = block.get("content")
        is_error = block.get("is_error") or block.get("status") == "failed"
        if isinstance(content, str) and self._dialect.supports_tools and not is_error:  # Fast path.
            self.messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": _escape_system_tags(content)}
            )
            return
        parts = self._translate_content(content, ".content")
        if is_error:
            parts.insert(0, "[The tool failed.]")
        if not self._dialect.supports_tools:
            self._parts += [_escape_system_tags(f"[Result of tool call {call_id}:]"), *parts]
            return
        # A tool message can contain only text.
        text = "\n\n".join([part if isinstance(part, str) else _MOVED_ATTACHMENT_NOTE for part in parts])
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": text})
        if attachments := [part for part in parts if not isinstance(part, str)]:
            self._parts += [
                _escape_system_tags(f"[Attached to the result of tool call {call_id}:]"),
                *attachments,
            ]

    def _translate_content(self, content: str | list[Json] | None, path: str) -> list[Part]:
        if isinstance(content, str):
            return [_escape_system_tags(content)]
        parts: list[Part] = []
        for block_index, block in enumerate(content or ()):
            try:
                parts += self._translate_or_omit_block(block)
            except _UnsupportedContentError as error:
                error.path = f"{path}.{block_index}{error.path}"
                raise
        return parts

    def _translate_or_omit_block(self, block: Json) -> list[Part]:
        try:
            return self._translate_block(block)
        except _UnsupportedContentError as error:
            # Rejecting an older attachment would fail every subsequent turn too.
            if block["type"] not in ATTACHMENT_TYPES or id(block) in self._new_block_ids:
                raise
            return [_escape_system_tags(format_omission_note(error.description))]

    def _translate_block(self, block: Json) -> list[Part]:
        match block["type"]:
            case "text":
                return [_escape_system_tags(block["text"])]
            case "image":
                return [self._translate_image(block)]
            case "document":
                return self._wrap_parts_in_tags(
                    block, ("title", "context"), self._translate_document(block["source"])
                )
            case "search_result":
                return self._wrap_parts_in_tags(
                    block, ("title", "source"), self._translate_content(block["content"], ".content")
                )
            case "tool_reference":
                return [
                    _escape_system_tags(f"[The tool {shorten_tool_name(block['tool_name'])} is available.]")
                ]
        raise _UnsupportedContentError(_format_block_type(block))

    def _wrap_parts_in_tags(self, block: Json, labels: tuple[str, ...], parts: list[Part]) -> list[Part]:
        if (block.get("citations") or {}).get("enabled") and id(block) in self._new_block_ids:
            raise _UnsupportedContentError(
                f"A `{block['type']}` block with `citations.enabled` set", ".citations"
            )
        block_type = block["type"]
        attributes = "".join(f" {label}={encode_json(block[label])}" for label in labels if block.get(label))
        escaped_parts = [
            part.replace(f"</{block_type}", f"<\\/{block_type}") if isinstance(part, str) else part
            for part in parts
        ]
        return [_escape_system_tags(f"<{block_type}{attributes}>"), *escaped_parts, f"</{block_type}>"]

    def _translate_image(self, block: Json) -> Json:
        source = block["source"]
        if not self._dialect.supports_images:
            raise _UnsupportedContentError("An image")
        if block.get("transformations"):
            raise _UnsupportedContentError("An image with transformations", ".transformations")
        if source["type"] == "base64":
            url = _build_data_url(source)
        elif source["type"] == "url" and self._dialect.supports_image_urls:
            url = source["url"]
        else:
            raise _UnsupportedContentError(f"An image with source type {source['type']!r:.60}", ".source")
        return {"type": "image_url", "image_url": {"url": url}}

    def _translate_document(self, source: Json) -> list[Part]:
        match source["type"]:
            case "text":
                return [_escape_system_tags(source["data"])]
            case "content":
                return self._translate_content(source["content"], ".source.content")
            case "base64" if self._dialect.supports_pdfs:
                return [
                    {
                        "type": "file",
                        "file": {"filename": "document.pdf", "file_data": _build_data_url(source)},
                    }
                ]
            case "base64":
                raise _UnsupportedContentError("A PDF", ".source")
        raise _UnsupportedContentError(f"A document with source type {source['type']!r:.60}", ".source")


def _build_data_url(source: Json) -> str:
    return f"data:{source['media_type']};base64,{source['data']}"


def _format_block_type(block: Json) -> str:
    return f"A block of type `{block['type']:.60}`"
