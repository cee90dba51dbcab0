"""Finds the `<pin>` and `<unpin>` elements of a user message, in linear time."""

import re
from typing import NamedTuple

from compactd.record import layout

PIN_TAG = re.compile(r"<(?P<slash>/)?(?P<name>(?:un)?pin)>", re.IGNORECASE | re.ASCII)
_SUMMARY_LINES = "|".join(map(re.escape, [layout.TITLE, layout.TURNS_TITLE, layout.END]))
_TOKEN = re.compile(
    rf"(?ai:{PIN_TAG.pattern})|(?P<indent>^[ \t]*+)?(?P<run>`+|~{{3,}})|^(?P<line>{_SUMMARY_LINES})\r?$",
    re.MULTILINE,
)
_MIN_FENCE_CHARS = 3
_FENCE_LANGUAGE = re.compile(r"[\w+#-]*+[ \t\r]*+\n")
_AFTER_CLOSING_FENCE = re.compile(r"[ \t\r]*+(?:\n|\Z|</pin>)", re.IGNORECASE)


class PinElement(NamedTuple):
    """The offsets of an element, including its tags, and the text between the tags."""

    start: int
    end: int
    is_unpin: bool
    text: str
    precedes_summary: bool  # Text before a pasted record may be its LLM summary.


def find_pin_elements(text: str) -> list[PinElement]:
    """Return the outermost closed elements of `text` that are outside code and pasted summaries."""
    return _ElementScanner(text).find_elements() if PIN_TAG.search(text) else []


def _strip_padding(text: str) -> str:
    """Strip `text`, but retain the indentation of a first line that starts after a line break."""
    padding_chars = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, padding_chars) + 1 or padding_chars :].rstrip()


class _ElementScanner:
    """Pairs the tags of one text. A backward pass indexes the closing tokens, so no search fails."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = list(_TOKEN.finditer(text))
        self._inline_code_ends: dict[int, int] = {}
        self._closed_fences: set[int] = set()
        self._lines_before_closing_tag: set[int] = set()
        self._index_closing_tokens()

    def _index_closing_tokens(self) -> None:
        next_run_indexes: dict[str, int] = {}  # Within the current line.
        max_fence_chars = {"`": 0, "~": 0}
        next_start = len(self._text)
        is_next_tag_closing = False
        for index, token in reversed(list(enumerate(self._tokens))):
            if self._text.find("\n", token.end(), next_start) >= 0:
                next_run_indexes = {}
            next_start = token.start()
            if run := token["run"]:
                if run in next_run_indexes and run[0] == "`":
                    self._inline_code_ends[index] = next_run_indexes[run]
                next_run_indexes[run] = index
                if len(run) <= max_fence_chars[run[0]]:
                    self._closed_fences.add(index)
                elif self._can_close_fence(token, run):
                    max_fence_chars[run[0]] = len(run)
            elif token["name"]:
                is_next_tag_closing = bool(token["slash"])
            elif is_next_tag_closing:
                self._lines_before_closing_tag.add(index)

    def _can_close_fence(self, token: re.Match[str], fence: str) -> bool:
        has_fence = (token["run"] or "").startswith(fence)
        return has_fence and _AFTER_CLOSING_FENCE.match(self._text, token.end()) is not None

    def find_elements(self) -> list[PinElement]:
        tag_pairs: list[tuple[re.Match[str], re.Match[str]]] = []
        opening_tags: dict[str, re.Match[str]] = {}
        summary_start = 0
        index = 0
        while index < len(self._tokens):
            token = self._tokens[index]
            name = (token["name"] or "").lower()
            if token["run"]:
                index = self._find_code_end(index, is_in_element=bool(opening_tags))
            elif token["line"]:
                is_quoted = bool(opening_tags) and index in self._lines_before_closing_tag
                if token["line"] != layout.END and not is_quoted:
                    summary_start, opening_tags = token.start(), {}
                    index = self._find_summary_end(index)
            elif not token["slash"]:
                opening_tags[name] = token
            elif opening_tag := opening_tags.get(name):
                start = opening_tag.start()
                opening_tags = {key: tag for key, tag in opening_tags.items() if tag.start() < start}
                while tag_pairs and tag_pairs[-1][0].start() > start:
                    tag_pairs.pop()
                tag_pairs.append((opening_tag, token))
            index += 1
        return [
            PinElement(
                opening.start(),
                closing.end(),
                is_unpin=opening["name"].lower() == "unpin",
                text=_strip_padding(self._text[opening.end() : closing.start()]),
                precedes_summary=opening.start() < summary_start,
            )
            for opening, closing in tag_pairs
        ]

    def _find_code_end(self, index: int, is_in_element: bool) -> int:
        """Return the index of the last token of the code that token `index` opens, or else `index`."""
        if index in self._inline_code_ends:
            return self._inline_code_ends[index]
        token = self._tokens[index]
        starts_line = token["indent"] is not None
        if len(token["run"]) < _MIN_FENCE_CHARS or not (
            starts_line or _FENCE_LANGUAGE.match(self._text, token.end())
        ):
            return index
        if index not in self._closed_fences:
            return len(self._tokens) if starts_line and not is_in_element else index
        fence = token["run"]
        later_indexes = range(index + 1, len(self._tokens))
        return next(end for end in later_indexes if self._can_close_fence(self._tokens[end], fence))

    def _find_summary_end(self, index: int) -> int:
        """Return the index of the last token of the record or transcript whose title is token `index`."""
        token_count = len(self._tokens)
        if self._tokens[index]["line"] == layout.TURNS_TITLE:
            return token_count
        ends = (end for end in range(index, token_count) if self._tokens[end]["line"] == layout.END)
        return next(ends, token_count)
