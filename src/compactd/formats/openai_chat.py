"""Detection of Chat Completions files, and their conversion to and from the Messages format."""

from collections import deque
from dataclasses import dataclass
from itertools import chain

from compactd.apis.block_builders import FILE_REQUEST_MAX_TOKENS
from compactd.apis.chat.inbound.request_parser import (
    RESULT_ROLES,
    InvalidChatMessageError,
    ParsedChat,
    build_chat_part,
    parse_tools,
)
from compactd.history.decoding import UnreadableFile
from compactd.history.messages import Json, extract_text, iter_blocks, omit_nulls

_CHAT_FIELDS = ("max_completion_tokens", "response_format", "functions", "stream_options", "reasoning_effort")
CHAT_PART_TYPES = ("image_url", "input_audio", "file", "refusal")
_MESSAGES_BLOCK_TYPES = ("tool_use", "tool_result", "compaction", "thinking", "image", "document")


@dataclass(frozen=True, slots=True)
class ChatMapping:
    """A Chat Completions body, with the mapping between its messages and their Messages translation."""

    original: Json
    origins: list[list[int]]
    """The index of the original message, per block of each translated message."""
    call_ids: dict[str, str]
    """Maps translated tool call IDs to original IDs."""

    def apply_changes(self, translated_messages: list[Json], changed_messages: list[Json]) -> list[Json]:
        """Return the original messages with the reordering and insertions of `changed_messages` applied."""
        original_messages = self.original["messages"]
        origins_by_block_id = dict(
            zip(map(id, iter_blocks(translated_messages)), chain(*self.origins), strict=True)
        )
        untranslated_indexes = deque(
            sorted(set(range(len(original_messages))) - set(origins_by_block_id.values()))
        )
        messages: list[Json] = []
        for block in iter_blocks(changed_messages):
            if (index := origins_by_block_id.get(id(block))) is None:
                messages.append(self._build_message(block))
            elif not messages or messages[-1] is not original_messages[index]:
                while (
                    untranslated_indexes
                    and untranslated_indexes[0] < index
                    and block["type"] != "tool_result"
                ):
                    messages.append(original_messages[untranslated_indexes.popleft()])
                messages.append(original_messages[index])
        return [*messages, *(original_messages[index] for index in untranslated_indexes)]

    def _build_message(self, block: Json) -> Json:
        if block["type"] in ("image", "document"):
            return {"role": "user", "content": [build_chat_part(block)]}
        if block["type"] != "tool_result":
            return {"role": "user", "content": extract_text([block])}
        return {
            "role": "tool",
            "tool_call_id": self.call_ids[block["tool_use_id"]],
            "content": block["content"],
        }


def is_openai_chat_body(body: Json) -> bool:
    """Return whether `body` is in Chat Completions format. An ambiguous `body` is classified as Messages."""
    messages = [message for message in body["messages"] if isinstance(message, dict)]
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    part_types = [part.get("type") for content in contents for part in content if isinstance(part, dict)]
    if "system" in body or any(part_type in _MESSAGES_BLOCK_TYPES for part_type in part_types):
        return False
    match body:
        case {"messages": [{"role": "system"}, *_]} | {"tools": [{"function": _}, *_]}:
            return True
    return (
        any(field in body for field in _CHAT_FIELDS)
        or any(part_type in CHAT_PART_TYPES for part_type in part_types)
        or any(message.get("role") in ("developer", *RESULT_ROLES) for message in messages)
        or any(key in message for message in messages for key in ("tool_calls", "function_call", "refusal"))
    )


def parse_chat_body(original: Json) -> tuple[Json, ChatMapping]:
    """Translate `original` to a Messages body, and return it with the reverse mapping."""
    try:
        parsed_chat = ParsedChat().parse_messages(original["messages"])
    except InvalidChatMessageError as error:
        raise UnreadableFile(str(error)) from None
    body = {
        "model": original.get("model"),
        "max_tokens": original.get("max_completion_tokens")
        or original.get("max_tokens")
        or FILE_REQUEST_MAX_TOKENS,
        "system": "\n\n".join(parsed_chat.system) or None,
        "tools": parse_tools(original) or None,
        "messages": parsed_chat.messages,
    }
    return omit_nulls(body), ChatMapping(original, parsed_chat.origins, parsed_chat.call_ids)
