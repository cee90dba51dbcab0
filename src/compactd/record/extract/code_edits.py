"""Extracts the definitions, comments and changed lines from an edit of source code."""

import re
from itertools import groupby, takewhile

from compactd.record.text.redaction import redact_head_and_tail
from compactd.record.text.sentences import split_sentences, truncate_line

EDIT_DETAIL_PREFIXES = ("wrote `", "removed `", "replaced `")
# Configuration and data files are never quoted, since they may contain unlabeled secrets.
_SOURCE_PATH = re.compile(
    r"\.(?:py|go|rs|[cm]?[jt]sx?|java|kt|swift|rb|php|cs|c|cc|cpp|h|scala|ex|css|html|vue)$"
)
_TEST_PATH = re.compile(r"(?:^|/)test_[^/]*$|[._](?:test|spec)\.\w+$")
_DEFINITION = re.compile(
    r"\n\+?[ \t]{0,8}(?:export |async |pub )*(def|class|func|function|fn|type|interface|struct|enum) "
    r"(?:\([^)\n]{1,60}\) )?(\w{4,60})(?=[(<:\[]| [{=a-z(])"
)
_COMMENT_OR_IMPORT = re.compile(r'//|/?\*|# |import |from \S+ import |"[\w./-]+"$')
_COMMENT = re.compile(r"\s{0,40}(?://+|# |/?\*+/?)(.{0,300}?)(?:\*/)?$")
_COMMENT_START = re.compile(r"(?://|#|\*) \w")
_MIN_COMMENT_CHARS = 40
_DOCSTRING = re.compile(r'\s*"""\s*([^"]+)')
_TYPE_KEYWORDS = ("type", "interface", "struct", "enum")
_FIELD = re.compile(r"\s+(?:pub |readonly )?(\w{1,60})")
_MAX_TYPE_LINES = 30
_MAX_QUOTE_CHARS = 240
_MAX_REPLACED_CHARS = 80

_MAX_DEFINITION_SCAN_CHARS = 50_000
_COMMENT_SCAN_CHARS = 5000
_EDIT_END_CHARS = 1500
_MAX_COMMENT_LINES = 12
_MAX_DOCSTRING_LINES = 3
_MAX_SIGNATURE_CHARS = 160


def is_source_file(path: str) -> bool:
    """Return whether `path` has the extension of a source file."""
    return _SOURCE_PATH.search(path) is not None


def is_test_file(path: str) -> bool:
    """Return whether `path` follows a naming convention for test files."""
    return _TEST_PATH.search(path) is not None


def find_definitions(text: str) -> dict[str, None]:
    """Return the functions and types that `text` defines, as an ordered set."""
    return dict.fromkeys(map(" ".join, _DEFINITION.findall("\n" + text[:_MAX_DEFINITION_SCAN_CHARS])))


def format_new_definitions(new_text: str, old_text: str) -> dict[str, str]:
    """Map each documented definition that `new_text` adds to `old_text` to its signature and summary."""
    descriptions = {}
    lines = redact_head_and_tail(new_text, _COMMENT_SCAN_CHARS).split("\n")
    for index, line in enumerate(lines):
        definition = _DEFINITION.match(f"\n{line}")
        if not definition or line.strip() in old_text:
            continue
        if sentences := split_sentences(truncate_line(_find_doc_comment(lines, index), 2 * _MAX_QUOTE_CHARS)):
            summary = "".join(sentences[:2])
            if len(summary) >= _MAX_QUOTE_CHARS:
                summary = sentences[0]
            keyword, name = definition.groups()
            signature = _format_signature(
                lines[index : index + _MAX_TYPE_LINES], has_fields=keyword in _TYPE_KEYWORDS
            )
            descriptions[name] = f"`{signature}`: {truncate_line(summary, _MAX_QUOTE_CHARS)}"
    return descriptions


def _find_doc_comment(lines: list[str], index: int) -> str:
    """Return the comment above `lines[index]`, otherwise the docstring below it, otherwise ""."""
    preceding_lines = lines[max(index - _MAX_COMMENT_LINES, 0) : index]
    matches = list(takewhile(bool, map(_COMMENT.match, reversed(preceding_lines))))
    if comment := " ".join(match[1] for match in reversed(matches) if match):
        return comment
    docstring = _DOCSTRING.match("\n".join(lines[index + 1 : index + 1 + _MAX_DOCSTRING_LINES]))
    return docstring[1] if docstring else ""


def _format_signature(lines: list[str], has_fields: bool) -> str:
    """Return the first of a definition's `lines`, followed by its field names if `has_fields`."""
    signature = truncate_line(lines[0].rstrip(" {:("), _MAX_SIGNATURE_CHARS)
    body = takewhile(lambda line: line[:1].isspace() or not line, lines[1:] if has_fields else [])
    fields = [field[1] for field in map(_FIELD.match, body) if field]
    return f"{signature} {{{', '.join(fields)}}}" if fields else signature


def find_new_comments(new_text: str, old_text: str) -> list[str]:
    """Return the comments that `new_text` adds to `old_text` and that exceed `_MIN_COMMENT_CHARS`."""
    if not (old_text and _COMMENT_START.search(new_text[:_COMMENT_SCAN_CHARS])):
        return []
    lines = (
        _COMMENT.match(line)
        for line in redact_head_and_tail(new_text, _EDIT_END_CHARS).split("\n")
        if line not in old_text
    )
    comments = (" ".join(line[1] for line in group if line) for _, group in groupby(lines, bool))
    return [comment.strip() for comment in comments if len(comment) > _MIN_COMMENT_CHARS]


def _count_common_prefix(first: list[str], second: list[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def format_edit_diff(path: str, new_text: str, old_text: str) -> str:
    """Return a one-line diff from `old_text` to `new_text`, or "" unless `path` is an edited source file."""
    if not (old_text and is_source_file(path)):
        return ""
    # The names of new tests are more informative than their first lines.
    if is_test_file(path) and find_definitions(new_text).keys() - find_definitions(old_text):
        return ""
    new_lines, old_lines = (
        [line.strip() for line in redact_head_and_tail(text, _EDIT_END_CHARS).split("\n")]
        for text in (new_text, old_text)
    )
    # Only the common prefix and suffix are omitted, so that the remaining lines are contiguous.
    prefix_count = _count_common_prefix(new_lines, old_lines)
    suffix_count = _count_common_prefix(new_lines[prefix_count:][::-1], old_lines[prefix_count:][::-1])
    added, removed = (
        " ".join(
            line
            for line in lines[prefix_count : len(lines) - suffix_count]
            if not _COMMENT_OR_IMPORT.match(line)
        ).strip()
        for lines in (new_lines, old_lines)
    )
    if added == removed:
        return ""
    if added and removed:
        removed = truncate_line(removed, _MAX_REPLACED_CHARS)
        return f"replaced `{removed}` with `{truncate_line(added, _MAX_QUOTE_CHARS)}`"
    if added or removed:
        return f"{'wrote' if added else 'removed'} `{truncate_line(added or removed, _MAX_QUOTE_CHARS)}`"
    return ""
