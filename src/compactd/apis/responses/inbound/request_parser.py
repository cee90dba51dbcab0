"""Parses the items of a Responses request into Messages format, with a mapping back to the items."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from itertools import takewhile
from typing import Any

from compactd.apis.block_builders import (
    CallIdAllocator,
    build_missing_tool_result,
    build_reminder_block,
    build_tool_use_block,
)
from compactd.apis.responses.content_parts import parse_content_parts
from compactd.apis.responses.encrypted_content import (
    ItemContent,
    decode_compaction_item,
    decode_thinking,
    is_compactd_item,
)
from compactd.apis.responses.inbound.tool_translation import (
    TOOL_SEARCH,
    ToolTable,
    mark_tool_loaded,
    merge_tools,
)
from compactd.errors import ApiError
from compactd.history.compaction_blocks import build_summary_block
from compactd.history.decoding import parse_tool_arguments
from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    build_text_block,
    count_identical_prefix,
    encode_json,
    extract_text,
    omit_keys,
)
from compactd.history.signing import Signer
from compactd.history.tags import find_tagged_regions

INSTRUCTION_ROLES = ("system", "developer")
MALFORMED_INPUT_ERRORS = (TypeError, KeyError, AttributeError, ValueError)
"""The exceptions that parsing raises on malformed input. Validating first would need a second pass."""

CALL_ITEM_TYPES = ("function_call", "custom_tool_call", "tool_search_call")
OUTPUT_ITEM_TYPES = ("function_call_output", "custom_tool_call_output", "tool_search_output")
SETUP_ITEM_TYPES = ("additional_tools", "configuration_update")
_THIRD_PARTY_SUMMARY = "(The earlier conversation is in a compaction item that only its issuer can read.)"
MAX_UNKNOWN_ITEM_CHARS = 2000
_RESTORED_INDEX = -1


@dataclass(slots=True)
class ParsedItems:
    """A list of items in Messages format, starting at the last compaction item."""

    items: list[Json]
    declared_tools: Sequence[Json] = ()
    messages: list[Json] = field(default_factory=list)
    """With a compaction item: the retained user messages, its summary block, then the later messages."""
    item_indexes: list[list[int]] = field(default_factory=list)
    """For each message, the indexes of the `items` that are retained or summarized with it."""
    start: int = 0
    """The index of the message that contains the compaction item's block, or 0."""
    item: ItemContent | None = None
    has_third_party_item: bool = False
    """Whether another service issued the compaction item, so that its summary is unknown."""
    setup_indexes: list[int] = field(default_factory=list)
    """The indexes of the instruction messages and setup items that precede the conversation."""
    initial_messages: list[tuple[str, str]] = field(default_factory=list)
    """The role and text of those messages, or of the compaction item's if there are none."""
    restored: ItemContent = field(default_factory=lambda: ItemContent(""))
    """The content of the compaction item that the client has not resent."""
    tools: ToolTable = field(default_factory=ToolTable)
    added_tools: dict[int, list[Json]] = field(default_factory=dict)
    """The tools that each item added, by item index. Restored initial tools are at `_RESTORED_INDEX`."""
    settings: Json = field(default_factory=dict)
    """The request fields that `configuration_update` items override."""
    untranslatable: list[tuple[str, str]] = field(default_factory=list)
    """The path and description of each element that only a Responses upstream supports."""
    update_indexes: list[int] = field(default_factory=list)
    """The indexes of the `configuration_update` items."""
    call_ids: CallIdAllocator = field(default_factory=CallIdAllocator)
    is_resumable: bool = False
    """Whether appending items, other than a compaction item, cannot change the parsed messages."""

    def is_prefix_of(self, items: list[Any], tools: Sequence[Any]) -> bool:
        """Return whether parsing `items` with `tools` can resume from this result."""
        parsed_count = len(self.items)
        is_extension = (
            self.is_resumable
            and tools == self.declared_tools
            and count_identical_prefix(items, self.items) == parsed_count
        )
        return is_extension and all(
            isinstance(item, dict) and item.get("type") != "compaction" for item in items[parsed_count:]
        )

    def get_active_added_tools(self, *, initial: bool) -> list[Json]:
        """Return the enabled tools that items added: before the first turn if `initial`, else after it."""
        initial_indexes = {
            _RESTORED_INDEX,
            *(
                item_index
                for item_index in self.setup_indexes
                if self.items[item_index].get("type") == "additional_tools"
            ),
        }
        added_tools = (
            tool
            for item_index, tools in self.added_tools.items()
            if (item_index in initial_indexes) == initial
            for tool in tools
        )
        return merge_tools(list(filter(self.tools.is_tool_available, added_tools)))

    def build_system_prompt(self, instructions: str | None, directives: Iterable[str] | None = None) -> str:
        """Build the combined system prompt. `directives`, if given, replace the compaction item's."""
        active_directives = self.restored.directives if directives is None else directives
        texts = [instructions, *(text for _, text in self.initial_messages), *active_directives]
        return "\n\n".join(dict.fromkeys(filter(None, texts)))


def parse_items(
    items: list[Any],
    tools: Sequence[Any] = (),
    signer: Signer | None = None,
    *,
    allow_third_party: bool = False,
    previous: ParsedItems | None = None,
) -> ParsedItems:
    """Parse `items` and `tools`, resuming from `previous` if possible.

    A compactd compaction item is verified only if `signer` is given. Raise `ApiError` (400) for a malformed
    item or, unless `allow_third_party` is set, for another service's compaction item.
    """
    if previous and previous.is_prefix_of(items, tools):
        copies = {
            data_field.name: copy(getattr(previous, data_field.name)) for data_field in fields(previous)
        }
        parsed, start = replace(ParsedItems(**copies), items=items), len(previous.items)
    else:
        parsed, start = ParsedItems(items, tools), 0
        try:
            parsed.tools.add_tools(tools, "tools")
        except MALFORMED_INPUT_ERRORS:
            raise create_param_error(
                "tools", "each tool requires a `type`, and each function a `name` and a `parameters` object"
            ) from None
    parser = _ItemParser(parsed)
    try:
        parser.parse_input(start, signer, allow_third_party)
    except MALFORMED_INPUT_ERRORS:
        cause = "invalid input item: a required field is missing or has the wrong type"
        raise create_param_error(f"input.{parser.item_index}", cause) from None
    return parsed


def create_param_error(param: str, cause: str, code: str | None = None) -> ApiError:
    """Return a 400 error that reports `cause` for the request field `param`."""
    return ApiError(400, f"{param}: {cause}.", code, details={"param": param})


class _ItemParser:
    """Single-pass parser that groups items into alternating assistant and tool result messages."""

    def __init__(self, parsed: ParsedItems) -> None:
        self.parsed = parsed
        self.item_index = 0
        self._messages, self._item_indexes = self.parsed.messages, self.parsed.item_indexes
        self._allocate_call_id = parsed.call_ids.allocate_id
        self._reply: list[Json] = []
        self._results: list[Json] = []
        self._result_indexes: list[int] = []
        self._pending_results: defaultdict[str, deque[Json]] = defaultdict(deque)
        self._unassigned_indexes: list[int] = []
        self._initial_messages: list[Json] = []

    def parse_input(self, start: int, signer: Signer | None, allow_third_party: bool) -> None:
        items, compaction_index = self.parsed.items, None
        for self.item_index, item in enumerate(items[start:], start):
            item_type = item.get("type")
            if item_type == "compaction":
                compaction_index = self.item_index
            elif item_type == "item_reference" or (item_type is None and "role" not in item and "id" in item):
                cause = "`item_reference` is unsupported: this gateway stores no items. Send the full item"
                raise create_param_error(f"input.{self.item_index}", cause, "unsupported_parameter")
            elif item_type == "compaction_trigger":
                raise create_param_error(
                    f"input.{self.item_index}",
                    "`compaction_trigger` must be the last `input` item of POST /v1/responses",
                )
        if compaction_index is not None:
            self._parse_compacted_prefix(compaction_index, signer, allow_third_party)
        for self.item_index in range(start if compaction_index is None else compaction_index + 1, len(items)):
            self._add_item(items[self.item_index])
        has_pending_state = self._reply or self._unassigned_indexes or any(self._pending_results.values())
        self.parsed.is_resumable = not has_pending_state and compaction_index is None
        self._flush_assistant_message()
        if self._item_indexes:
            self._item_indexes[-1] = [*self._item_indexes[-1], *self._unassigned_indexes]
        else:
            self.parsed.setup_indexes += self._unassigned_indexes
        if self.parsed.item:
            self._restore_item_content(self.parsed.item)

    def _parse_compacted_prefix(
        self, compaction_index: int, signer: Signer | None, allow_third_party: bool
    ) -> None:
        parsed, preceding_items = self.parsed, self.parsed.items[:compaction_index]
        parsed.has_third_party_item = allow_third_party and not is_compactd_item(
            parsed.items[compaction_index]
        )
        content = parsed.item = (
            ItemContent(_THIRD_PARTY_SUMMARY)
            if parsed.has_third_party_item
            else decode_compaction_item(parsed.items[compaction_index], signer, f"input.{compaction_index}")
        )
        self.item_index = compaction_index
        if all(item.get("type") != "additional_tools" for item in preceding_items):
            self._add_tools(content.initial_tools, _RESTORED_INDEX)
        self._add_tools(content.tools)
        # If the client pruned its history, it retained the remaining user messages deliberately.
        is_pruned = not any(map(_is_model_or_tool_item, preceding_items))
        for self.item_index, item in enumerate(preceding_items):
            if item.get("type") in SETUP_ITEM_TYPES:
                self._add_configuration_item(item)
                parsed.setup_indexes.append(self.item_index)
            elif item.get("role") in INSTRUCTION_ROLES:
                self._add_initial_message(item)
            elif item.get("role") == "user" and is_pruned:
                self._add_item(item)
        parsed.start = len(self._messages)
        self._unassigned_indexes.append(compaction_index)
        self._append_message("user", [build_summary_block(content.summary)])

    def _restore_item_content(self, content: ItemContent) -> None:
        parsed = self.parsed
        next_input = [
            *takewhile(lambda message: message["role"] != "assistant", self._messages[parsed.start :])
        ]
        resent_texts = _collect_texts(
            [*self._initial_messages, *(message for message in next_input if message["role"] == "system")]
        )
        initial_messages = (
            []
            if parsed.initial_messages
            else [pair for pair in content.initial_messages if pair[1].strip() not in resent_texts]
        )
        parsed.initial_messages += initial_messages
        directives = [text for text in content.directives if text.strip() not in resent_texts]
        context = filter_missing_texts(content.context, next_input)
        tools = [*parsed.added_tools.get(_RESTORED_INDEX, ()), *content.tools]
        parsed.restored = ItemContent(content.summary, initial_messages, directives, context, tools)

    def _add_item(self, item: Json) -> None:
        item_type = item.get("type") or "message"
        if item_type == "message":
            self._add_message(item)
        elif item_type in OUTPUT_ITEM_TYPES:
            self._add_tool_output(item)
        elif item_type in CALL_ITEM_TYPES:
            self._add_tool_call(item)
        elif item_type == "reasoning":
            self._unassigned_indexes.append(self.item_index)
            if block := decode_thinking(item):
                self._add_assistant_block(block)
        elif item_type in SETUP_ITEM_TYPES:
            self._add_configuration_item(item)
            (self._unassigned_indexes if self._messages or self._reply else self.parsed.setup_indexes).append(
                self.item_index
            )
        else:
            self._add_unknown_item(item, item_type)

    def _add_message(self, item: Json) -> None:
        role = item["role"]
        if role in INSTRUCTION_ROLES and not (self._messages or self._reply):
            return self._add_initial_message(item)
        blocks = self._parse_content(item, "content")
        if role == "assistant":
            self._unassigned_indexes.append(self.item_index)
            for block in blocks:
                self._add_assistant_block(block)
        elif role == "user" or role in INSTRUCTION_ROLES:
            self._add_input_message("user" if role == "user" else "system", blocks)
        else:
            raise ValueError
        return None

    def _add_initial_message(self, item: Json) -> None:
        self.parsed.setup_indexes.append(self.item_index)
        blocks = self._parse_content(item, "content")
        if any(block["type"] != "text" for block in blocks):
            self._mark_item_untranslatable("An attachment in a system or developer message")
        self._initial_messages.append({"content": blocks})
        self.parsed.initial_messages.append((item["role"], extract_text(blocks)))

    def _add_configuration_item(self, item: Json) -> None:
        if item["type"] == "additional_tools":
            self._add_tools(item["tools"])
            return
        self.parsed.update_indexes.append(self.item_index)
        for name in ("reasoning", "text"):
            self.parsed.settings[name] = {**self.parsed.settings.get(name, {}), **(item.get(name) or {})}
        if item.get("tools"):
            self._add_tools(self.parsed.tools.apply_configuration_update(item["tools"]))

    def _add_tools(self, tools: list[Json], item_index: int | None = None) -> None:
        self.parsed.tools.add_tools(tools, f"input.{self.item_index}.tools")
        self.parsed.added_tools[item_index or self.item_index] = list(tools)

    def _add_tool_call(self, item: Json) -> None:
        item_type = item["type"]
        if item_type == "function_call":
            name, arguments = item["name"], parse_tool_arguments(item.get("arguments"))
        elif item_type == "custom_tool_call":
            name, arguments = item["name"], {"input": item["input"]}
        else:
            name = TOOL_SEARCH if item_type == "tool_search_call" else item_type.removesuffix("_call")
            arguments = parse_tool_arguments(
                item.get("arguments") or item.get("action") or item.get("operation")
            )
        if not (name and isinstance(name, str)):
            raise TypeError
        original_id = item.get("call_id") or ""
        call_id = self._allocate_call_id(original_id)
        self._unassigned_indexes.append(self.item_index)
        self._add_assistant_block(
            build_tool_use_block(
                call_id, self.parsed.tools.get_upstream_name(item.get("namespace"), name), arguments
            )
        )
        # A placeholder until the output item, which may follow other messages or be missing.
        self._results.append(result := build_missing_tool_result(call_id))
        self._pending_results[original_id].append(result)

    def _add_tool_output(self, item: Json) -> None:
        if item["type"] == "tool_search_output":
            self._add_tools([mark_tool_loaded(tool) for tool in item["tools"]])
            blocks = [build_text_block(self.parsed.tools.format_search_result(item["tools"]))]
        elif item["type"] in OUTPUT_ITEM_TYPES:
            blocks = self._parse_content(item, "output")
        else:
            blocks = [build_text_block(_format_unknown_item(item))]
        self._flush_assistant_message()
        if pending_results := self._pending_results.get(item.get("call_id") or ""):
            result = pending_results.popleft()
            del result["is_error"]
            is_text = len(blocks) == 1 and blocks[0]["type"] == "text"
            result["content"] = blocks[0]["text"] if is_text else blocks or ""
            self._result_indexes.append(self.item_index)
        else:
            text = extract_text(blocks).replace("</tool_output", "<\\/tool_output")
            tagged_block = build_text_block(f"<tool_output>\n{text}\n</tool_output>")
            self._add_input_message(
                "user", [tagged_block, *(block for block in blocks if block["type"] != "text")]
            )

    def _add_unknown_item(self, item: Json, item_type: str) -> None:
        """Add an `item` of any other type, so that summaries and token estimates include its text."""
        if item_type not in ("web_search_call", "agent_message"):
            self._mark_item_untranslatable(f"An item of type `{item_type:.60}`")
        if item_type == "agent_message":
            self._add_input_message(
                "user", [build_reminder_block(extract_text(self._parse_content(item, "content")))]
            )
        elif item_type.endswith("_call") and item.get("call_id"):
            self._add_tool_call(item)
        elif item_type.endswith("_output"):
            self._add_tool_output(item)
        elif item_type.endswith("_call"):
            self._unassigned_indexes.append(self.item_index)
            self._add_assistant_block(build_text_block(_format_unknown_item(item)))
        else:
            self._add_input_message("user", [build_reminder_block(_format_unknown_item(item))])

    def _parse_content(self, item: Json, key: str) -> list[Json]:
        unsupported_parts: list[tuple[int, str]] = []
        blocks = parse_content_parts(item.get(key), unsupported_parts)
        for index, description in unsupported_parts:
            self._mark_item_untranslatable(description, f".{key}.{index}")
        return blocks

    def _mark_item_untranslatable(self, description: str, subpath: str = "") -> None:
        self.parsed.untranslatable.append((f"input.{self.item_index}{subpath}", description))

    def _add_assistant_block(self, block: Json) -> None:
        if not self._reply:
            self._pending_results.clear()
        self._reply.append(block)

    def _add_input_message(self, role: str, blocks: list[Json]) -> None:
        self._flush_assistant_message()
        self._unassigned_indexes.append(self.item_index)
        if blocks:
            self._append_message(role, blocks)

    def _flush_assistant_message(self) -> None:
        if not self._reply:
            return
        # Upstreams reject a thinking-only reply, which an interrupted turn can produce.
        if self._results or any(block["type"] not in THINKING_TYPES for block in self._reply):
            self._append_message("assistant", self._reply)
        if self._results:
            self._append_message("user", self._results)
            self._result_indexes = self._item_indexes[-1]
        self._reply, self._results = [], []

    def _append_message(self, role: str, blocks: list[Json]) -> None:
        self._messages.append({"role": role, "content": blocks})
        self._item_indexes.append(self._unassigned_indexes)
        self._unassigned_indexes = []


def filter_missing_texts(texts: list[str], messages: Iterable[Json]) -> list[str]:
    """Return the `texts` that `messages` do not already contain."""
    message_texts = _collect_texts(messages) if texts else set()
    return [text for text in texts if text.strip() not in message_texts]


def _collect_texts(messages: Iterable[Json]) -> set[str]:
    """Return each text in `messages`, and its tagged regions, which are the units of pinned context."""
    message_texts: set[str] = set()
    for message in messages:
        texts = [block["text"] for block in message["content"] if block["type"] == "text"]
        parts = (text[region.start : region.end] for text in texts for region in find_tagged_regions(text))
        message_texts.update(texts, parts, ["\n".join(texts)])
    return set(map(str.strip, message_texts))


def _is_model_or_tool_item(item: Json) -> bool:
    item_type = item.get("type") or "message"
    return (
        item.get("role") == "assistant"
        or item_type == "reasoning"
        or item_type.endswith(("_call", "_output"))
    )


def _format_unknown_item(item: Json) -> str:
    return encode_json(omit_keys(item, "id", "status"))[:MAX_UNKNOWN_ITEM_CHARS]
