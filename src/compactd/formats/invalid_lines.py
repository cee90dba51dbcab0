"""Analysis of an unparsable JSON Lines line, typically the result of an interrupted write."""

import json
import re
from dataclasses import dataclass

from compactd.history.request_limits import MAX_DEPTH

_PARTIAL_TOKEN = re.compile(r"[\w.\\+-]{0,6}")
# Matches reversed text, in which the backslash of an escaped quote follows the quote.
_PREVIOUS_BRACE = re.compile(r'(?:[^"{}]++|"(?:[^"]++|"\\)*+")*+([{}])')


@dataclass(frozen=True, slots=True)
class InvalidLine:
    """The components of an unparsable line."""

    is_truncated: bool
    """Whether the line starts with a truncated object, as opposed to text that was never valid JSON."""
    trailing_object: str
    """The text of the object that ends the line, if any."""
    may_be_nested: bool
    """Whether `trailing_object` may be nested in the invalid entry instead of being the next entry."""


def parse_invalid_line(line: str) -> InvalidLine:
    """Split `line` into its invalid prefix and a trailing JSON object appended by a later write, if any."""
    offset = _find_trailing_object(line)
    if _is_truncated(line):
        return InvalidLine(is_truncated=True, trailing_object=line[offset:], may_be_nested=True)
    is_truncated = _is_truncated(line[:offset])
    return InvalidLine(is_truncated, trailing_object=line[offset:], may_be_nested=not is_truncated)


def _is_truncated(text: str) -> bool:
    if not text.startswith("{"):
        return False
    try:
        # After a crash, unflushed data may be read as NUL bytes.
        json.loads(text := text.rstrip("\0"))
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated") or bool(_PARTIAL_TOKEN.fullmatch(text, error.pos))
    return False


def _find_trailing_object(line: str) -> int:
    """Return the offset in `line` of the `{` matching the final `}`, or `len(line)` if it is 0 or absent."""
    reversed_line = line[:0:-1] if line.endswith("}") else ""
    depth = offset = 0
    while depth <= MAX_DEPTH and (brace := _PREVIOUS_BRACE.match(reversed_line, offset)):
        depth += 1 if brace[1] == "}" else -1
        offset = brace.end()
        if depth == 0:
            return len(line) - offset
    return len(line)
