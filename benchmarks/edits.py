"""Finds the lines that an edit quotes, and the earlier tool result that an agent must reread for them."""

import re
from collections import Counter
from typing import NamedTuple

from compactd.history.messages import get_blocks
from compactd.history.text import extract_readable_text

OLD_TEXT_KEYS = {"old_string", "oldText", "old_str"}
PATCH_PATTERN = re.compile(r"^.*\*\*\* Begin Patch$((?s:.*?))^\*\*\* End Patch", re.MULTILINE)
MIN_LINE_LENGTH = 12


class Source(NamedTuple):
    """A block of the history, with the tool call that produced it if it is a tool result."""

    text: str
    call: dict | None
    content: object


def iter_quoted_lines(value, key=None):
    """Yield the existing lines of a file that the tool input `value` quotes, at any nesting depth."""
    if isinstance(value, dict):
        for child_key, child in value.items():
            yield from iter_quoted_lines(child, child_key)
    elif isinstance(value, list):
        for child in value:
            yield from iter_quoted_lines(child, key)
    elif isinstance(value, str) and key in OLD_TEXT_KEYS:
        yield from value.splitlines()
    elif isinstance(value, str):
        for patch in PATCH_PATTERN.findall(value):
            yield from (line[1:] for line in patch.splitlines() if line.startswith((" ", "-")))


class Edit:
    """A tool call that quotes `lines`, of which `known_lines` are in the history's `sources`."""

    def __init__(self, lines, sources):
        self.sources = list(sources)
        history_text = "\n".join(source.text for source in sources)
        self.known_lines = [line for line in lines if line in history_text]

    def find_reread_index(self, request_text):
        """Return the index of the source to reread, or None if `request_text` has every known line.

        The source is the latest tool result with most of the missing lines. It is another block, such as the
        call that wrote the file, only if no tool result has any.
        """
        missing_lines = [line for line in self.known_lines if line not in request_text]
        counts = Counter(
            index
            for line in missing_lines
            for index, source in enumerate(self.sources)
            if line in source.text
        )
        return max(
            counts, key=lambda index: (bool(self.sources[index].call), counts[index], index), default=None
        )


def iter_message_edits(messages):
    """Yield the list of edits in each of `messages`."""
    sources = []
    calls_by_id = {}
    for message in messages:
        blocks = get_blocks(message)
        calls = [block for block in blocks if block["type"] == "tool_use"]
        calls_by_id.update((call["id"], call) for call in calls)
        edits = []
        for call in calls:
            stripped_lines = map(str.strip, iter_quoted_lines(call["input"]))
            if lines := {line for line in stripped_lines if len(line) >= MIN_LINE_LENGTH}:
                edits.append(Edit(lines, sources))
        yield edits
        for block in blocks:
            text = extract_readable_text(block)
            call = calls_by_id.get(block.get("tool_use_id"))
            sources.append(Source(text, call, block.get("content", "") if call else text))


def build_reread_turn(edits, request_text, id_prefix):
    """Return how many of `edits` need a reread, and the tool calls and tool results of those rereads."""
    reread_count = 0
    calls, results = {}, {}
    for edit in edits:
        if (index := edit.find_reread_index(request_text)) is None:
            continue
        reread_count += 1
        source = edit.sources[index]
        call_id = f"{id_prefix}_{index}"
        calls[index] = {"type": "tool_use", "name": "read", "input": {}, **(source.call or {}), "id": call_id}
        results[index] = {"type": "tool_result", "tool_use_id": call_id, "content": source.content}
    return reread_count, list(calls.values()), list(results.values())
