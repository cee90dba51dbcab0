"""An index of a conversation's paths and IDs that matches complete identifiers, not substrings."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from compactd.inspector.identifiers import is_path, iter_path_suffixes, split_words
from compactd.record import iter_chunks

_PLAIN_SUFFIX = re.compile(r"(?<=[a-z])-[a-z]+$")  # as in "GitHub-hosted"
# In raw output, an escape such as \n or a color code is not separated from the next word.
_AFTER_ESCAPE = re.compile(r"[\\\x1b](?:[nrt]|(?:u001b|x1b|033)?\[[\d;]{0,20}m)([\w./-]+)")
_HASH = re.compile(rb"[0-9a-f]{7,}")

# Boundary assertions, matched at the start or end offset of a name.
_ID_START = re.compile(rb"(?<![a-z0-9])")
_PATH_START = re.compile(rb"(?<!\w)(?<!\w[.-])")
_FULL_PATH_START = re.compile(rb"(?<![\w.])(?<!\w[./-])")
_ID_END = re.compile(rb"(?![a-z0-9])")
_PATH_END = re.compile(rb"(?![a-z0-9]|[._][a-z])")
_DIRECTORY_END = re.compile(rb"/?(?![\w/-]|\.\w)")
_ANY_END = re.compile(rb"")


class _WordSet:
    """The set of distinct words in a text, used as a fast prefilter for substring search."""

    def __init__(self, text: str) -> None:
        texts = [*iter_chunks(text), " ".join(set(_AFTER_ESCAPE.findall(text)))]
        self._words = b" ".join({word for chunk in texts for word in split_words(chunk)})

    def has_name(self, name: str, start: re.Pattern[bytes], end: re.Pattern[bytes]) -> bool:
        needle = name.encode(errors="replace")
        return any(
            start.match(self._words, offset) and end.match(self._words, offset + len(needle))
            for offset in self._iter_offsets(needle)
        )

    def _iter_offsets(self, needle: bytes) -> Iterator[int]:
        offset = -1
        while (offset := self._words.find(needle, offset + 1)) >= 0:
            yield offset


class IdentifierIndex:
    """The identifiers in `text`. `calls` contains the input text and result text of each tool call."""

    def __init__(self, text: str, calls: Iterable[tuple[str, str]]) -> None:
        self._words = _WordSet(text)
        self._raw_calls = calls

    @cached_property
    def _calls(self) -> list[tuple[str, str]]:
        return [(input_text.lower(), result_text.lower()) for input_text, result_text in self._raw_calls]

    def __contains__(self, name: str) -> bool:
        is_file = is_path(name)
        name = _PLAIN_SUFFIX.sub("", name).lower()
        if not is_file:
            # A commit hash may be abbreviated to a prefix.
            end = _ANY_END if _HASH.fullmatch(name.encode(errors="replace")) else _ID_END
            return self._words.has_name(name, _ID_START, end)
        return self._words.has_name(name, _PATH_START, _PATH_END) or any(
            self._is_in_directory(name.removesuffix("/" + suffix), suffix)
            for suffix in iter_path_suffixes(name)
        )

    def _is_in_directory(self, directory: str, path: str) -> bool:
        """Return whether `path` occurs relative to `directory`, the session's or a tool call's cwd."""
        if not self._words.has_name(path, _FULL_PATH_START, _PATH_END):
            return False
        if directory.startswith(("/", "~")) and self._words.has_name(
            directory, _FULL_PATH_START, _PATH_END if "/" in path else _DIRECTORY_END
        ):
            return True
        return any(
            _WordSet(input_text).has_name(directory, _PATH_START, _DIRECTORY_END)
            and _WordSet(f"{input_text}\n{result_text}").has_name(path, _FULL_PATH_START, _PATH_END)
            for input_text, result_text in self._calls
            if directory in input_text and (path in input_text or path in result_text)
        )
