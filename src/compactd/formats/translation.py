"""The bidirectional mapping between a source format's entries and their Messages translation."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from compactd.apis.chat.inbound.request_parser import SYSTEM_ROLES
from compactd.formats.openai_chat import ChatMapping, parse_chat_body
from compactd.history.messages import Json, get_blocks, iter_blocks


@dataclass(frozen=True, slots=True)
class ListFormat:
    """The callbacks and the list key required to write a format that is a list of entries."""

    convert_from_chat: Callable[[Json, Json], Json]
    """Convert a user or tool chat message to an entry, using an adjacent entry or the call as a template."""
    get_pinned_entries: Callable[[Json], list[Json]]
    """Return the parts of a summarized entry that must be retained, such as a system prompt."""
    key: str = "messages"
    """The body field that contains the list."""
    is_compaction_trigger: Callable[[Json], bool] = lambda _entry: False
    """Return whether an entry only triggers compaction, and so must be removed from a compacted list."""


CHAT_FORMAT = ListFormat(
    convert_from_chat=lambda message, _template: {
        key: value for key, value in message.items() if key != "name"
    },
    get_pinned_entries=lambda entry: [entry] if entry["role"] in SYSTEM_ROLES else [],
)


@dataclass(frozen=True, slots=True)
class Translation:
    """A body in another format, with the mapping between its entries and the translated messages."""

    list_format: ListFormat = field(compare=False)
    original: Json
    origins: list[list[int]]
    """The index of the source entry, per block of each translated message."""
    call_ids: dict[str, str]
    """Maps translated tool call IDs to original IDs."""

    @property
    def entries(self) -> list[Json]:
        """The original list of entries."""
        entries: list[Json] = self.original[self.list_format.key]
        return entries

    def get_entry_index(self, cut: int) -> int:
        """Return the number of entries that correspond to the first `cut` translated messages."""
        start_index = self.origins[cut][0] if cut < len(self.origins) else len(self.entries)
        summarized_count = max(self.origins[cut - 1]) + 1 if cut else 0
        # An untranslated entry, such as reasoning, is grouped with the next message.
        while start_index > summarized_count and not self.list_format.get_pinned_entries(
            self.entries[start_index - 1]
        ):
            start_index -= 1
        return start_index

    def splice_summary(self, summary_message: Json, cut: int) -> list[Json]:
        """Return the entries with the first `cut` messages replaced by the user message `summary_message`."""
        blocks = get_blocks(summary_message)
        message = {"role": "user", "content": blocks if len(blocks) > 1 else blocks[0]["text"]}
        template = self.entries[self.get_entry_index(cut) - 1] if self.entries else {}
        return self.splice_entry(self.list_format.convert_from_chat(message, template), cut)

    def splice_entry(self, summary: Json, cut: int) -> list[Json]:
        """Return the entries with the first `cut` messages replaced by the entry `summary`."""
        start_index = self.get_entry_index(cut)
        list_format = self.list_format
        # A delayed tool result may follow the cut, but is removed together with its call.
        summarized_indexes = set(chain(*self.origins[:cut]))
        tail = [
            entry
            for index, entry in enumerate(self.entries[start_index:], start_index)
            if index not in summarized_indexes
        ]
        pinned_entries = chain.from_iterable(map(list_format.get_pinned_entries, self.entries[:start_index]))
        return [
            *pinned_entries,
            summary,
            *(entry for entry in tail if not list_format.is_compaction_trigger(entry)),
        ]

    def apply_changes(self, translated_messages: list[Json], changed_messages: list[Json]) -> list[Json]:
        """Return the entries with the reordering and insertions of `changed_messages` applied."""
        changed_entries = ChatMapping({"messages": self.entries}, self.origins, self.call_ids).apply_changes(
            translated_messages, changed_messages
        )
        calls = {
            self.call_ids[block["id"]]: (block["name"], index)
            for block, index in zip(iter_blocks(translated_messages), chain(*self.origins), strict=True)
            if block["type"] == "tool_use"
        }
        entries = {}
        original_entry_ids = set(map(id, self.entries))
        for entry in changed_entries:
            if id(entry) in original_entry_ids:
                entries[id(entry)] = entry
            else:
                name, index = calls.get(entry.get("tool_call_id", ""), (None, -1))
                entries[id(entry)] = self.list_format.convert_from_chat(
                    {**entry, "name": name}, self.entries[index]
                )
        return list(entries.values())


def translate_chat_body(original: Json) -> tuple[Json, Translation]:
    """Translate the Chat Completions body `original` to Messages, and return it with the reverse mapping."""
    body, mapping = parse_chat_body(original)
    return body, Translation(CHAT_FORMAT, original, mapping.origins, mapping.call_ids)


def translate_framework_messages(
    original: Json, list_format: ListFormat, convert_to_chat: Callable[[Any], list[Json]], **fields: Any
) -> tuple[Json, Translation]:
    """Translate `original` to a Messages body, with Chat Completions as the intermediate format.

    `convert_to_chat` converts one entry to chat messages, which may include `is_error`. `fields` are added to
    the chat body.
    """
    indexed_messages = [
        (index, message)
        for index, entry in enumerate(original[list_format.key])
        for message in convert_to_chat(entry)
    ]
    body, chat_translation = translate_chat_body(
        {**fields, "messages": [message for _, message in indexed_messages]}
    )
    messages: list[Json] = []
    origins: list[list[int]] = []
    for message, chat_indexes in zip(body["messages"], chat_translation.origins, strict=True):
        for block, chat_index in zip(message["content"], chat_indexes, strict=True):
            if indexed_messages[chat_index][1].get("is_error"):
                block["is_error"] = True
        entry_indexes = [indexed_messages[chat_index][0] for chat_index in chat_indexes]
        # Merge the messages of one entry, so that a cut cannot split the entry.
        if origins and origins[-1][-1] == entry_indexes[0] and messages[-1]["role"] == message["role"]:
            messages[-1]["content"] += message["content"]
            origins[-1] += entry_indexes
        else:
            messages.append(message)
            origins.append(entry_indexes)
    return {**body, "messages": messages}, replace(
        chat_translation, list_format=list_format, original=original, origins=origins
    )


def build_chat_tool_call(call_id: str | None, name: str | None, arguments: Any) -> Json:
    """Build a Chat Completions `tool_calls` element from `call_id`, `name` and `arguments`."""
    return {"id": call_id, "function": {"name": name or "unnamed", "arguments": arguments}}
