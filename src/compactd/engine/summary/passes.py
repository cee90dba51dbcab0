"""Splits a history into transcript chunks, for a model whose window is smaller than the history."""

import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from compactd.history.framing import parse_summary_frame
from compactd.history.messages import (
    Json,
    build_text_block,
    get_blocks,
    is_media_block,
    is_tool_call,
    normalize_content,
    omit_keys,
)
from compactd.history.provenance import is_working_set
from compactd.history.text import extract_block_text
from compactd.history.token_estimates import Size, estimate_messages_size, estimate_text_size
from compactd.history.usage import Usage

_TAGS = "transcript|notes|user|assistant|system|thinking|tool_call|tool_result|document|earlier_summary|other"
_TAG_START = re.compile(rf"<(?=\s*(?:/\s*)?(?:{_TAGS})\b)", re.IGNORECASE)
_MAX_UNDELIVERED_SUMMARIES = 256
_TAG_TOKENS = 10
_MIN_CHUNK_CHARS = 40
_MAX_CHARS_PER_TOKEN = 12
# A text is split only if at least one part in this many of the chunk's budget remains.
_SPLIT_BUDGET_DIVISOR = 4
# Each shortening of a text undershoots by this factor, so that the loop converges quickly.
_SHRINK_FACTOR = 0.97


class _Segment(NamedTuple):
    tag: str
    content: str | Json
    """Text, or an image or document block."""


class Position(NamedTuple):
    """A position in a transcript: a segment index and a character offset in that segment."""

    segment_index: int = 0
    offset: int = 0


@dataclass(slots=True)
class SummaryProgress:
    """A partial or complete LLM summary. A multi-pass summarization resumes at `position`."""

    text: str = ""
    position: Position = field(default_factory=Position)
    is_complete: bool = False
    usages: list[Usage] = field(default_factory=list)


class UndeliveredSummaries:
    """A cache of LLM summaries that no client received, so that a retry does not generate them again."""

    def __init__(self) -> None:
        self._summaries: LRUCache[str, SummaryProgress] = LRUCache(_MAX_UNDELIVERED_SUMMARIES)
        self._lock = threading.Lock()

    def pop_summary(self, key: str) -> SummaryProgress:
        """Remove and return the `SummaryProgress` for `key`, or an empty one if `key` is not cached."""
        with self._lock:
            return self._summaries.pop(key, None) or SummaryProgress()

    def store_summary(self, key: str, progress: SummaryProgress) -> None:
        """Store `progress` for the next request with `key`."""
        with self._lock:
            self._summaries[key] = progress


class Transcript:
    """A history as tagged text that can be read in chunks of any size."""

    def __init__(self, messages: list[Json]) -> None:
        self._segments = [
            segment
            for message in messages
            for segment in _iter_segments(get_blocks(message), message["role"])
            if segment.content
        ]
        self.end = Position(len(self._segments))
        self.skipped_media_indexes: set[int] = set()

    def compute_progress(self, position: Position) -> float:
        """Return the fraction of the transcript that precedes `position`."""
        lengths = [len(segment.content) for segment in self._segments]
        return (sum(lengths[: position.segment_index]) + position.offset) / (sum(lengths) or 1)

    def read_chunk(
        self, start: Position, token_budget: int, estimate_tokens: Callable[[Size], int]
    ) -> tuple[list[Json], Position]:
        """Return blocks of about `token_budget` tokens from position `start`, and the next position."""
        blocks: list[Json] = []
        lines = ["<transcript>"]
        index, offset = start
        remaining_tokens = token_budget
        while index < len(self._segments) and (remaining_tokens > _TAG_TOKENS or (index, offset) == start):
            tag, content = self._segments[index]
            remaining_tokens -= _TAG_TOKENS
            if isinstance(content, str):
                end = _find_split_offset(content, offset, remaining_tokens, estimate_tokens)
                if (
                    end < len(content)
                    and remaining_tokens < token_budget // _SPLIT_BUDGET_DIVISOR
                    and (index, offset) != start
                ):
                    break
                lines.append(f"<{tag}>\n{escape_tags(content[offset:end])}\n</{tag}>")
                remaining_tokens -= estimate_tokens(estimate_text_size(content[offset:end]))
                if end < len(content):
                    offset = end
                    break
            elif (
                media_tokens := estimate_tokens(estimate_messages_size([{"content": [content]}]))
            ) > token_budget:
                self.skipped_media_indexes.add(index)
                lines.append(f"<{tag}>\n[{content['type']}, too large for this model's window]\n</{tag}>")
            elif media_tokens > remaining_tokens and (index, offset) != start:
                break
            else:
                blocks += [build_text_block("\n".join([*lines, f"<{tag}>"])), content]
                lines = [f"</{tag}>"]
                remaining_tokens -= media_tokens
            index, offset = index + 1, 0
        return [*blocks, build_text_block("\n".join([*lines, "</transcript>"]))], Position(index, offset)


def build_notes_block(notes: str) -> Json:
    """Return `notes`, the summary from earlier passes, as a tagged text block."""
    return build_text_block(f"<notes>\n{escape_tags(notes)}\n</notes>")


def escape_tags(text: str) -> str:
    """Escape transcript tags in `text`, so that it cannot close its section or open another role's."""
    return _TAG_START.sub("&lt;", text)


def _find_split_offset(
    text: str, start: int, token_budget: int, estimate_tokens: Callable[[Size], int]
) -> int:
    end = min(len(text), start + max(_MIN_CHUNK_CHARS, token_budget * _MAX_CHARS_PER_TOKEN))
    while end - start > _MIN_CHUNK_CHARS and (
        tokens := estimate_tokens(estimate_text_size(text[start:end]))
    ) > max(token_budget, 0):
        end = start + max(_MIN_CHUNK_CHARS, int((end - start) * _SHRINK_FACTOR * token_budget / tokens))
    if end == len(text):
        return end
    # Split at a line or word boundary if possible, so that identifiers stay intact.
    middle = (start + end) // 2
    return text.rfind("\n", middle, end) + 1 or text.rfind(" ", middle, end) + 1 or end


def _iter_segments(blocks: list[Json], tag: str) -> Iterator[_Segment]:
    for block in blocks:
        block_type = block["type"]
        if block_type == "text" and tag == "user" and is_working_set(block["text"]):
            continue  # It is rebuilt after the compaction, and is not part of the conversation.
        if block_type == "text" and tag == "user" and (framed := parse_summary_frame(block["text"])):
            yield _Segment("earlier_summary", framed[0])
            yield _Segment(tag, framed[1].strip())
        elif block_type == "tool_result":
            yield _Segment(block_type, "The call failed." if block.get("is_error") else "")
            yield from _iter_segments(normalize_content(block.get("content")), block_type)
        elif is_media_block(block):
            yield _Segment(tag, omit_keys(block, "cache_control", "citations"))
        elif block_type == "document":
            yield _Segment(block_type, "\n".join(filter(None, map(block.get, ("title", "context")))))
            yield from _iter_segments(
                normalize_content(block["source"].get("data") or block["source"].get("content")), block_type
            )
        else:
            tags = {"text": tag, "compaction": "earlier_summary", "thinking": "thinking"}
            yield _Segment(
                "tool_call" if is_tool_call(block) else tags.get(block_type, "other"),
                extract_block_text(block),
            )
