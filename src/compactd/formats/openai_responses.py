"""Translation of Responses API request bodies, item lists and responses, using the gateway's parser.

The gateway repairs unpaired tool calls and results while parsing. This module preserves them, so that `check`
can report them.
"""

from functools import partial
from itertools import chain
from typing import Any

from compactd.apis.block_builders import (
    FILE_REQUEST_MAX_TOKENS,
    CallIdAllocator,
    build_media_block,
    build_missing_tool_result,
    normalize_parts,
)
from compactd.apis.responses.content_parts import build_input_part
from compactd.apis.responses.encrypted_content import ItemContent, encode_compaction_item, is_compactd_item
from compactd.apis.responses.inbound.request_parser import (
    CALL_ITEM_TYPES,
    INSTRUCTION_ROLES,
    MAX_UNKNOWN_ITEM_CHARS,
    OUTPUT_ITEM_TYPES,
    SETUP_ITEM_TYPES,
    ParsedItems,
    parse_items,
)
from compactd.apis.responses.inbound.tool_translation import mark_tool_loaded
from compactd.errors import ApiError, CompactdError
from compactd.formats.translation import ListFormat, Translation
from compactd.formats.unknown_text import (
    build_unknown_text_error,
    contains_text,
    quote_name,
    reject_unknown_text_fields,
)
from compactd.history.decoding import UnreadableFile
from compactd.history.messages import Json, build_text_block, encode_json, extract_text, omit_keys, omit_nulls
from compactd.history.signing import Signer

_RESPONSES_PART_TYPES = ("input_text", "output_text", "input_image", "input_file")
# The gateway parses these item types completely. Other items are read as truncated JSON.
_FULLY_PARSED_TYPES = (
    None,
    "message",
    "agent_message",
    "reasoning",
    "compaction",
    *SETUP_ITEM_TYPES,
    *OUTPUT_ITEM_TYPES,
)
_THIRD_PARTY_ITEM_NOTE = "Only its issuer can read the compaction item, so it is retained and not summarized."
_SERVER_STATE_NOTE = "The request continues a server-side conversation, so it contains only the latest items."
_MAX_LISTED_ITEMS = 5


def is_responses_item(entry: Json) -> bool:
    """Return whether `entry` is unambiguously a Responses API item."""
    match entry:
        case {"type": "reasoning", "summary": list()} | {"type": str(), "call_id": str()}:
            return "role" not in entry
        case {"type": "compaction", "encrypted_content": str()}:
            return "content" not in entry
        case {"role": _, "content": list(parts)}:
            return any(isinstance(part, dict) and part.get("type") in _RESPONSES_PART_TYPES for part in parts)
    return False


def parse_responses_body(original: Json, key: str, notes: list[str]) -> tuple[Json, Translation]:
    """Translate the items in `original[key]` to a Messages body, and return it with the reverse mapping."""
    if isinstance(original[key], str):
        original = {**original, key: [{"role": "user", "content": original[key]}]}
    items = original[key]
    _check_unknown_text(items, key)
    try:
        input_items = items[:-1] if items and _is_compaction_trigger(items[-1]) else items
        parsed_items = parse_items(input_items, original.get("tools") or (), allow_third_party=True)
    except ApiError as error:
        raise UnreadableFile(error.message.replace("input", key, 1)) from None
    if parsed_items.has_third_party_item:
        notes.append(_THIRD_PARTY_ITEM_NOTE)
    if key == "input" and (original.get("previous_response_id") or original.get("conversation")):
        notes.append(_SERVER_STATE_NOTE)
    notes += _describe_truncated_items(items, parsed_items, key)
    system_texts = list(parsed_items.restored.directives)
    mapper = _OriginMapper(items)
    for index, (message, item_indexes) in enumerate(
        zip(parsed_items.messages, parsed_items.item_indexes, strict=True)
    ):
        if message["role"] == "system":
            system_texts.append(extract_text(message["content"]))
        elif not parsed_items.item or index != parsed_items.start:
            mapper.add_message(message, item_indexes)
        elif not parsed_items.has_third_party_item:
            content = [*message["content"], *map(build_text_block, parsed_items.restored.context)]
            mapper.add_message({**message, "content": content}, item_indexes)
    instructions = original.get("instructions")
    body = {
        "model": original.get("model"),
        "max_tokens": original.get("max_output_tokens") or FILE_REQUEST_MAX_TOKENS,
        "system": parsed_items.build_system_prompt(
            instructions if isinstance(instructions, str) else None, system_texts
        )
        or None,
        "tools": [tool.build_messages_tool(name) for name, tool in parsed_items.tools.by_name.items()]
        or None,
        "messages": mapper.messages,
    }
    last_compaction = next((item for item in reversed(items) if item.get("type") == "compaction"), None)
    list_format = ListFormat(
        _convert_chat_to_item,
        partial(_get_pinned_items, parsed_items, last_compaction),
        key,
        _is_compaction_trigger,
    )
    return omit_nulls(body), Translation(list_format, original, mapper.origins, mapper.call_ids)


def splice_signed_item(translation: Translation, summary: str, cut: int, signer: Signer) -> list[Json]:
    """Return the items with the first `cut` messages replaced by a signed compaction item for `summary`."""
    if any(item.get("type") == "compaction" and not is_compactd_item(item) for item in translation.entries):
        raise CompactdError(
            "A signed item would supersede the input's `compaction` item from another issuer. "
            "Compact without signing."
        )
    return translation.splice_entry(encode_compaction_item(ItemContent(summary), signer), cut)


def _is_compaction_trigger(item: Json) -> bool:
    return item.get("type") == "compaction_trigger"


def _check_unknown_text(items: list[Any], key: str) -> None:
    for index, item in enumerate(items):
        if "role" in item and item.get("type") not in (*SETUP_ITEM_TYPES, "agent_message"):
            if item.get("type") not in (None, "message"):
                raise build_unknown_text_error(f"the {quote_name(item['type'])} item at {key}.{index}")
            reject_unknown_text_fields(item, f"{key}.{index}")
            for part in normalize_parts(item.get("content")):
                is_unknown = isinstance(part, dict) and part.get("type") not in (
                    *_RESPONSES_PART_TYPES,
                    "text",
                    "refusal",
                )
                if is_unknown and contains_text(part):
                    raise build_unknown_text_error(
                        f"the {quote_name(part.get('type'))} block of {key}.{index}"
                    )


def _describe_truncated_items(items: list[Json], parsed_items: ParsedItems, key: str) -> list[str]:
    """Return a list with one warning that names the truncated `items` of unknown type, or an empty list."""
    item_paths = [
        f"{key}.{index} ({quote_name(items[index]['type'])})"
        for index in sorted(chain(*parsed_items.item_indexes))
        if items[index].get("type") not in _FULLY_PARSED_TYPES
        and not _is_tool_call_item(items[index])
        and len(encode_json(omit_keys(items[index], "id", "status"))) > MAX_UNKNOWN_ITEM_CHARS
    ]
    formatted_paths = ", ".join(item_paths[:_MAX_LISTED_ITEMS])
    if len(item_paths) > _MAX_LISTED_ITEMS:
        formatted_paths += f" and {len(item_paths) - _MAX_LISTED_ITEMS:,} more"
    note = f"These unknown items were truncated to {MAX_UNKNOWN_ITEM_CHARS:,} characters: {formatted_paths}."
    return [note] if item_paths else []


class _OriginMapper:
    """A mapper from content blocks to source item indexes, which the parser reports only per message."""

    def __init__(self, items: list[Json]) -> None:
        self.messages: list[Json] = []
        self.origins: list[list[int]] = []
        self.call_ids: dict[str, str] = {}
        self._items = items
        self._allocate_call_id = CallIdAllocator().allocate_id

    def add_message(self, message: Json, item_indexes: list[int]) -> None:
        tool_item_indexes = [
            index
            for index in item_indexes
            if _is_tool_call_item(self._items[index]) or _is_tool_output_item(self._items[index])
        ]
        dialogue_indexes = [index for index in item_indexes if _is_dialogue_item(self._items[index])]
        if message["role"] == "assistant":
            block_origins = self._map_assistant_blocks(
                message["content"], tool_item_indexes, dialogue_indexes or item_indexes, item_indexes[0]
            )
        elif message["content"][0]["type"] == "tool_result":
            block_origins = self._map_result_blocks(message["content"], tool_item_indexes)
        elif tool_item_indexes:
            original_id = self._items[tool_item_indexes[0]].get("call_id") or ""
            result = {"type": "tool_result", "tool_use_id": f"orphan_{self._allocate_call_id(original_id)}"}
            block_origins = [({**result, "content": message["content"]}, tool_item_indexes[0])]
        else:
            block_origins = [(block, (dialogue_indexes or item_indexes)[0]) for block in message["content"]]
        if block_origins:
            self.messages.append({"role": message["role"], "content": [block for block, _ in block_origins]})
            self.origins.append([index for _, index in block_origins])

    def _map_assistant_blocks(
        self, blocks: list[Json], call_indexes: list[int], dialogue_indexes: list[int], first_index: int
    ) -> list[tuple[Json, int]]:
        block_origins = []
        remaining_call_indexes = iter(call_indexes)
        for block in blocks:
            if block["type"] == "tool_use":
                index = next(remaining_call_indexes)
                block_origins.append((block, index))
                self.call_ids[block["id"]] = self._items[index].get("call_id") or ""
            else:
                block_origins.append(
                    (block, dialogue_indexes[-1] if block["type"] == "text" else first_index)
                )
        return sorted(block_origins, key=lambda pair: pair[1])

    def _map_result_blocks(self, blocks: list[Json], output_indexes: list[int]) -> list[tuple[Json, int]]:
        indexes_by_call_id: dict[str, list[int]] = {}
        for index in reversed(output_indexes):
            indexes_by_call_id.setdefault(self._items[index].get("call_id") or "", []).append(index)
        result_blocks = [
            block for block in blocks if block != build_missing_tool_result(block["tool_use_id"])
        ]
        block_origins = [
            (block, indexes_by_call_id[self.call_ids[block["tool_use_id"]]].pop()) for block in result_blocks
        ]
        return sorted(block_origins, key=lambda pair: pair[1])


def _is_tool_call_item(item: Json) -> bool:
    item_type = item.get("type") or ""
    return item_type in CALL_ITEM_TYPES or (item_type.endswith("_call") and bool(item.get("call_id")))


def _is_tool_output_item(item: Json) -> bool:
    return str(item.get("type")).endswith("_output")


def _is_dialogue_item(item: Json) -> bool:
    return (
        not _is_tool_call_item(item)
        and item.get("type") not in ("reasoning", *SETUP_ITEM_TYPES)
        and item.get("role") not in INSTRUCTION_ROLES
    )


def _get_pinned_items(parsed_items: ParsedItems, last_compaction: Json | None, item: Json) -> list[Json]:
    if item.get("role") in INSTRUCTION_ROLES or item.get("type") in SETUP_ITEM_TYPES:
        return [item]
    if item.get("type") == "tool_search_output" and item.get("tools"):
        return [_build_tools_item(item["tools"])]
    if item is not last_compaction or not parsed_items.item:
        return []
    if parsed_items.has_third_party_item:
        return [item]
    # A compactd item also contains pinned context and tools, which must be retained when it is replaced.
    texts = [
        *parsed_items.restored.initial_messages,
        *(("developer", text) for text in parsed_items.restored.directives),
    ]
    tools = [_build_tools_item(parsed_items.restored.tools)] if parsed_items.restored.tools else []
    return [*({"role": role, "content": text} for role, text in texts), *tools]


def _build_tools_item(tools: list[Json]) -> Json:
    return {
        "type": "additional_tools",
        "role": "developer",
        "tools": [mark_tool_loaded(tool) for tool in tools],
    }


def _convert_chat_to_item(message: Json, template: Json) -> Json:
    if message["role"] == "tool":
        item_type = "custom_tool_call" if template.get("type") == "custom_tool_call" else "function_call"
        return {
            "type": f"{item_type}_output",
            "call_id": message["tool_call_id"],
            "output": message["content"],
        }
    parts = normalize_parts(message["content"])
    return {"type": "message", "role": "user", "content": [_convert_content_part(part) for part in parts]}


def _convert_content_part(part: Any) -> Json:
    match part:
        case {"image_url": {"url": url}}:
            return build_input_part(build_media_block("image", url))
        case {"file": {"file_data": url}}:
            return build_input_part(build_media_block("document", url))
    return build_input_part(build_text_block(part) if isinstance(part, str) else part)
