"""Replaces an assistant message's strings with references, and resolves them against the client's copy.

The store then contains the structure of the message, but none of its text.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from compactd.history.messages import Json

_REFERENCE_KEY = "$resent"
# These fields contain no content, and clients often omit them.
_STRUCTURAL_FIELDS = ("type", "id", "role", "status", "phase")
_TEXT_TYPES = ("text", "output_text")


class EditedReplyError(Exception):
    """The resent assistant message lacks text that a stored reference identifies."""


def hash_text(text: str) -> str:
    """Return the SHA-256 digest of `text` in hexadecimal."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def replace_text_with_references(value: Any) -> Any:
    """Return a copy of the JSON `value` with a reference in place of each content string."""
    if isinstance(value, dict):
        return {
            key: item if key in _STRUCTURAL_FIELDS else replace_text_with_references(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return list(map(replace_text_with_references, value))
    if isinstance(value, str) and (text := value.strip()):
        # Clients trim text, so the reference keeps the surrounding whitespace.
        prefix, _, suffix = value.partition(text)
        return {_REFERENCE_KEY: [prefix, len(text), hash_text(text), suffix]}
    return value


class ReferenceResolver:
    """Resolves references, in their original order, against the strings in a resent assistant message."""

    def __init__(self, resent_reply: list[Json]) -> None:
        self._remainders = [text.strip() for text in _iter_strings(resent_reply)]
        self._texts_by_length: defaultdict[int, list[str]] = defaultdict(list)
        for text in self._remainders:
            self._texts_by_length[len(text)].append(text)

    def resolve_references(self, value: Any) -> Any:
        """Return `value` with its strings restored, without the list elements that the client has omitted.

        Clients may omit thinking or citations. Missing assistant text raises `EditedReplyError`.
        """
        if isinstance(value, list):
            elements = []
            for element in value:
                with suppress(LookupError):
                    elements.append(self.resolve_references(element))
            return elements
        if not isinstance(value, dict):
            return value
        if _REFERENCE_KEY in value:
            prefix, length, digest, suffix = value[_REFERENCE_KEY]
            return prefix + self._find_text_by_digest(length, digest) + suffix
        try:
            return {key: self.resolve_references(item) for key, item in value.items()}
        except LookupError:
            if value.get("type") in _TEXT_TYPES:
                raise EditedReplyError from None
            raise

    def _find_text_by_digest(self, length: int, digest: str) -> str:
        for text in self._texts_by_length[length]:
            if hash_text(text) == digest:
                return text
        # The texts of several rounds can reach the client as one string.
        for index, remainder in enumerate(self._remainders):
            if len(remainder) >= length and hash_text(text := remainder[:length]) == digest:
                self._remainders[index] = remainder[length:].lstrip()
                self._texts_by_length[length].append(text)
                return text
        raise LookupError(digest)


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
