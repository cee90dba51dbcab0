"""Format JSON as numbered lines with paths, so that each finding can be displayed at its line."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from compactd.history.messages import Json, encode_json, format_json

_MAX_DISPLAY_CHARS = 240
Path = tuple[str | int, ...]


class JsonLine(NamedTuple):
    """One line of formatted JSON: a scalar, or the bracket that opens or closes a container."""

    path: Path
    value: Any
    is_closing: bool
    has_comma: bool

    @property
    def key(self) -> str | None:
        """The object key of this line's value, if its parent is an object."""
        last = self.path[-1] if self.path and not self.is_closing else None
        return last if isinstance(last, str) else None

    def format_value(self) -> str:
        """Return a string value unchanged, and any other value as formatted JSON."""
        return self.value if isinstance(self.value, str) else format_json(self.value)

    def to_json(self) -> Json:
        """Return the fields that the page needs to render this line."""
        if isinstance(self.value, (dict, list)):
            brackets = "{}" if isinstance(self.value, dict) else "[]"
            kind, text = "bracket", brackets[self.is_closing] if self.value else brackets
        elif isinstance(self.value, str):
            ellipsis = "…" if len(self.value) > _MAX_DISPLAY_CHARS else ""
            kind, text = "string", encode_json(self.value[:_MAX_DISPLAY_CHARS] + ellipsis)
        else:
            kind, text = "literal", json.dumps(self.value)
        name = None if self.key is None else encode_json(self.key[:_MAX_DISPLAY_CHARS])
        return {"depth": len(self.path), "key": name, "kind": kind, "text": text, "comma": self.has_comma}


class JsonListing:
    """The lines of a JSON value, generated lazily from the line count of each container."""

    def __init__(self, value: Any) -> None:
        self._root = value
        self._line_counts: dict[int, int] = {}
        self._offsets: dict[int, dict[str, tuple[int, Any]]] = {}

    def __len__(self) -> int:
        return self._count_lines(self._root)

    def get_lines(self, start: int, count: int) -> list[JsonLine]:
        """Return up to `count` lines, starting at index `start`."""
        return list(islice(self._iter_lines(self._root, (), start, has_comma=False), count))

    def iter_search_texts(self) -> Iterator[list[str]]:
        """Yield the key and the untruncated scalar value of each line."""
        for line in self._iter_lines(self._root, (), 0, has_comma=False):
            yield [line.key or "", "" if isinstance(line.value, (dict, list)) else line.format_value()]

    def find_line_index(self, path: str) -> int:
        """Return the line index of the dotted `path`, or of its nearest existing ancestor."""
        line_index = 0
        value = self._root
        for segment in path.split("."):
            if child := self._index_children(value).get(segment):
                line_index, value = line_index + child[0], child[1]
            # The API's paths also name a block's type, as if it were a key.
            elif not (isinstance(value, dict) and value.get("type") == segment):
                break
        return line_index

    def _index_children(self, value: Any) -> dict[str, tuple[int, Any]]:
        if id(value) not in self._offsets:
            offset = 1
            children = {}
            for key, item in _iter_children(value):
                children[str(key)] = offset, item
                offset += self._count_lines(item)
            self._offsets[id(value)] = children
        return self._offsets[id(value)]

    def _count_lines(self, value: Any) -> int:
        if not value or not isinstance(value, (dict, list)):
            return 1
        if id(value) not in self._line_counts:
            self._line_counts[id(value)] = 2 + sum(
                self._count_lines(item) for _, item in _iter_children(value)
            )
        return self._line_counts[id(value)]

    def _iter_lines(self, value: Any, path: Path, skip_count: int, *, has_comma: bool) -> Iterator[JsonLine]:
        line_count = self._count_lines(value)
        if skip_count <= 0:
            yield JsonLine(path, value, is_closing=False, has_comma=has_comma and line_count == 1)
        if line_count == 1 or skip_count >= line_count:
            return
        skip_count -= 1
        for position, (key, item) in enumerate(_iter_children(value), 1):
            if skip_count < self._count_lines(item):
                yield from self._iter_lines(item, (*path, key), skip_count, has_comma=position < len(value))
            skip_count -= self._count_lines(item)
        yield JsonLine(path, value, is_closing=True, has_comma=has_comma)


def _iter_children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    return enumerate(value if isinstance(value, list) else ())
