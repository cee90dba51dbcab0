"""Redacts secrets in all text except the sentences that the user typed."""

import re
from itertools import groupby, islice

from compactd.history.injected_text import is_injected_text, strip_tagged_regions
from compactd.history.secrets import may_continue_table, redact_secrets
from compactd.record.layout import GAP
from compactd.record.text.sentences import strip_base64_data, truncate_line, truncate_text_middle

_PLAIN_WORD = re.compile(r"(?<!\S)[^\W\d_]++(?:['’][a-z]+)?[.,:!?]?(?!\S)")
_SENTENCE_KEYWORD = re.compile(r"\b(?:[Tt]he|[Mm]y|[Oo]ur|[Uu]se|[Tt]his|is|[Pp]lease)\b|[^\x00-\u036f\W]{2}")
# Indented text, a setting, or a command with an option.
_PASTED_LINE = re.compile(r"\s|(?:- |export )?\S{1,80} ?=|[a-z_.-]+: \S+$|(?:\$ )?[a-z]\S* (?:\S+ )?--?\w")
_MARGIN_CHARS = 2000  # Redaction scans this far past a truncation point.

_EXCERPT_TOLERANCE_CHARS = 20
_MIN_PROSE_WORDS = 5


def redact_head_and_tail(text: str, end_chars: int) -> str:
    """Return the first and last `end_chars` characters of `text`, redacted before truncation."""
    margin_start = len(text) - end_chars - _MARGIN_CHARS
    # The header that identifies a secret column may be anywhere above the last rows.
    ends_in_table = margin_start > 0 and may_continue_table(text[margin_start : margin_start + _MARGIN_CHARS])
    if not ends_in_table:
        text = truncate_text_middle(text, end_chars + _MARGIN_CHARS)
    return strip_base64_data(truncate_text_middle(redact_secrets(text), end_chars))


def redact_line(text: str, max_chars: int) -> str:
    """Return the first `max_chars` of `text` on one line, with secrets redacted."""
    return truncate_line(strip_base64_data(redact_secrets(text[: max_chars * 4 + _MARGIN_CHARS])), max_chars)


def redact_excerpt(text: str, max_chars: int) -> str:
    """Return `text` as one redacted line, truncated in the middle if it exceeds `max_chars`."""
    if len(text) <= max_chars + _EXCERPT_TOLERANCE_CHARS:
        return redact_line(text, max_chars + _EXCERPT_TOLERANCE_CHARS)
    line = truncate_line(redact_head_and_tail(text, max_chars * 2), max_chars * 5)
    if not line.replace(GAP, "").strip():
        return f"{len(text)} characters of encoded data"
    if len(line) <= max_chars + _EXCERPT_TOLERANCE_CHARS:
        return line
    end = line[-max_chars // 3 :]
    return f"{truncate_line(line, max_chars * 2 // 3)} {end.partition(' ')[2] or end}"


def _is_typed_line(line: str) -> bool:
    if line.endswith((";", "{")) or _PASTED_LINE.match(line):
        return False
    word_count = len(list(islice(_PLAIN_WORD.finditer(line), _MIN_PROSE_WORDS)))
    return word_count == _MIN_PROSE_WORDS or bool(word_count and _SENTENCE_KEYWORD.search(line))


def redact_pasted_secrets(text: str) -> str:
    """Return the user message `text` with secrets redacted in its pasted and injected parts."""
    is_plain_line = "\n" not in text and "<" not in text and "```" not in text
    if is_plain_line and _is_typed_line(text.rstrip()) and not is_injected_text(text):
        return text
    redacted_text = redact_secrets(text)
    if redacted_text == text or is_injected_text(text):
        return redacted_text
    user_lines = set(strip_tagged_regions(text).split("\n"))
    is_fenced = False
    labeled_lines = []
    for line in text.split("\n"):
        is_fenced ^= line.count("```") % 2 == 1
        is_typed = not is_fenced and line in user_lines and _is_typed_line(line.rstrip())
        labeled_lines.append((is_typed, line))
    # Adjacent lines are redacted together, since a value may be on the line after its name.
    blocks = []
    for is_typed, group in groupby(labeled_lines, lambda pair: pair[0]):
        block = "\n".join(line for _, line in group)
        blocks.append(block if is_typed else redact_secrets(block))
    return "\n".join(blocks)
