"""Redacts secrets, detected by format, by the command or call that receives them, or by name or column.

The input includes complete tool outputs. Each rule therefore starts from a literal, which the regex engine
finds much faster than an alternation, and examines only a bounded context around it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from compactd.history.secrets.argv import find_argv_secret_spans, find_list_literal_secret_spans
from compactd.history.secrets.assignments import find_name_offsets, find_named_secret_spans
from compactd.history.secrets.call_arguments import find_call_secret_spans
from compactd.history.secrets.classification import (
    PASSWORD_TRANSLATIONS,
    REDACTED,
    Span,
    is_secret_field,
    is_secret_name,
)
from compactd.history.secrets.escapes import find_spans_ignoring_escapes
from compactd.history.secrets.patterns import find_command_password_spans, find_known_key_spans
from compactd.history.secrets.sql import find_sql_secret_spans
from compactd.history.secrets.tables import find_column_secret_spans, may_continue_table

__all__ = [
    "REDACTED",
    "count_redactions",
    "is_secret_name",
    "may_continue_table",
    "redact_json",
    "redact_known_key_formats",
    "redact_secrets",
]

_MIN_KEY_CHARS = 16


def redact_secrets(text: str) -> str:
    """Return `text` with each secret replaced by `REDACTED`."""
    if _is_short_identifier(text):
        return text
    return _redact_spans(text, find_spans_ignoring_escapes(text, _find_secrets, find_known_key_spans))


def _is_short_identifier(text: str) -> bool:
    """Return whether `text` is an identifier shorter than `_MIN_KEY_CHARS`, like most JSON strings."""
    return len(text) < _MIN_KEY_CHARS and text.isidentifier()


def _find_secrets(text: str) -> Iterator[Span]:
    yield from _apply_detection_rules(text)
    yield from find_list_literal_secret_spans(text, _apply_detection_rules)


def _apply_detection_rules(text: str) -> Iterator[Span]:
    # The normalized copies preserve character offsets, which `str.lower` does not guarantee.
    translated_text = text
    for word, name in PASSWORD_TRANSLATIONS.items():
        translated_text = translated_text.replace(word, name)
    lowercase_text = translated_text.encode("ascii", "replace").lower().decode()
    name_offsets = find_name_offsets(lowercase_text)
    yield from find_known_key_spans(text)
    yield from find_command_password_spans(text, lowercase_text)
    yield from find_call_secret_spans(text, lowercase_text)
    yield from find_sql_secret_spans(text, lowercase_text)
    yield from find_named_secret_spans(translated_text, name_offsets)
    yield from find_column_secret_spans(translated_text, name_offsets)


def redact_known_key_formats(text: str) -> str:
    """Return `text` with only the keys that match a known key format replaced by `REDACTED`."""
    if _is_short_identifier(text):
        return text
    return _redact_spans(text, find_spans_ignoring_escapes(text, find_known_key_spans, find_known_key_spans))


def redact_json(value: Any, name: str = "") -> Any:
    """Return a copy of the JSON `value` with its secrets redacted. `name` is the field name of `value`."""
    if isinstance(value, dict):
        # A list of settings has entries of the form {"name": "PASSWORD", "value": "x"}.
        label = value.get("name", value.get("key"))
        names = {"value": label} if isinstance(label, str) else {}
        redacted: dict[str, Any] = {}
        for key, item in value.items():
            redacted_key = redact_known_key_formats(key)
            if redacted_key in redacted:  # Two redacted keys must not merge their entries.
                redacted_key += f" {len(redacted)}"
            redacted[redacted_key] = redact_json(item, names.get(key) or key)
        return redacted
    if isinstance(value, list):
        items = [redact_json(item, name) for item in value]
        arguments = [item if isinstance(item, str) else "$VARIABLE" for item in value]
        for index, span in find_argv_secret_spans(arguments, _apply_detection_rules):
            if isinstance(value[index], str) and items[index] == value[index]:
                items[index] = _redact_spans(value[index], [span])
        return items
    if isinstance(value, str):
        return REDACTED if is_secret_field(name, value) else redact_secrets(value)
    return REDACTED if type(value) is int and name.lower().endswith("password") else value


def count_redactions(text: str) -> int:
    """Return the number of `REDACTED` placeholders in `text`."""
    return text.count(REDACTED)


def _redact_spans(text: str, spans: Iterable[Span]) -> str:
    """Replace `spans` of `text` by `REDACTED`. Overlapping spans are merged, so no partial value remains."""
    segments: list[str] = []
    redacted_end = 0
    for start, end in sorted(spans):
        # A span that starts inside an existing placeholder is already redacted.
        if REDACTED in text[max(0, start - len(REDACTED) + 1) : start + len(REDACTED)]:
            continue
        if start > redacted_end or not segments:
            segments += [text[redacted_end:start], REDACTED]
        redacted_end = max(redacted_end, end)
    return "".join([*segments, text[redacted_end:]])
