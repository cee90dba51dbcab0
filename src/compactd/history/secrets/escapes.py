"""Removes terminal escapes and line continuations, which can occur anywhere in a name or a value."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from compactd.history.secrets.classification import LINE_NUMBER, Span, SpanFinder, compile_regex

_ESCAPED_ESC = r"\\{0,7}+(?:u001[bB]|[xX]1[bB]|u\{1[bB]\}|0?33|[eE](?=[\[\]]))"
_ESC = rf"(?:\x1b|\\{_ESCAPED_ESC})"
_CSI_BODY = r"[0-?]{0,64}+[ -/]?(?P<final>[@-~])"
_TERMINATOR = rf"(?:[\x07\x9c]|\\{{1,8}}+(?:u0007|x07|007|a)|\x1b\\|{_ESC}(?:\\\\){{1,2}}|{_ESC}\\)"
# ECMA-48: a control sequence, a control string such as OSC, a character set selection, or a single function.
_AFTER_ESC = (
    rf"(?:\[{_CSI_BODY}|[\]P^_](?P<payload>(?:(?!{_ESC}|{_TERMINATOR})[^\n])*+){_TERMINATOR}"
    r"|[()][0-B]|[78=>McDE])"
)
# After the first backslash: a raw line break, or one that is JSON-escaped once or twice.
_CONTINUATION = rf"(?:\r?\n|\\{{2}}(?:r\\)?n|\\{{5}}(?:r\\\\)?n){LINE_NUMBER}(?P<indent>[ \t]*+)"
# One pattern per leading literal, since the regex engine scans for a literal fastest.
_PATTERNS = {
    "\x1b": rf"\x1b{_AFTER_ESC}",
    "\x9b": rf"\x9b{_CSI_BODY}",
    "␛": rf"␛{_AFTER_ESC}",
    "^[": rf"\^\[\[{_CSI_BODY}",
    "\\": rf"\\(?=[\\uxXeE03\r\n])(?<!\\\\)(?:{_ESCAPED_ESC}{_AFTER_ESC}|{_CONTINUATION})",
    "[0m": r"\[\d[\d;]{0,20}+m",  # Some logs strip only the ESC byte.
}
_CURSOR_MOVEMENTS = frozenset("ABCEFGHdf")
_KEY_CANDIDATE = r"[\w.+/=:-]{16,}"


def find_spans_ignoring_escapes(text: str, find_spans: SpanFinder, find_keys: SpanFinder) -> Iterator[Span]:
    """Yield the spans that `find_spans` reports for `text` without its escapes, as offsets into `text`.

    An escape may be the only separator between a key and the previous word, so `find_keys` also runs on
    the word after each escape.
    """
    escapes = [
        match
        for literal, pattern in _PATTERNS.items()
        if literal in text
        for match in compile_regex(pattern).finditer(text)
    ]
    if not escapes:
        yield from find_spans(text)
        return
    segments = []
    # From `stripped_offsets[index]` onward, adding `shifts[index]` gives the offset in `text`.
    stripped_offsets, shifts = [0], [0]
    offset = 0
    for escape in sorted(escapes, key=re.Match.start):
        if escape.start() < offset:
            continue
        preceding = text[offset : escape.start()]
        replacement = _get_escape_replacement(escape)
        segments += [preceding, replacement]
        offset = escape.end()
        shifts.append(shifts[-1] + len(escape[0]) - len(replacement))
        stripped_offsets.append(offset - shifts[-1])
        if word := compile_regex(_KEY_CANDIDATE).match(text, offset):
            yield from ((word.start() + start, word.start() + end) for start, end in find_keys(word[0]))
        # The payload of a hyperlink or a window title can contain a URL or a command.
        if payload := escape.groupdict().get("payload"):
            base_offset = escape.start("payload")
            yield from ((base_offset + start, base_offset + end) for start, end in find_spans(payload))
    for start, end in find_spans("".join([*segments, text[offset:]])):
        yield (
            start + shifts[bisect_right(stripped_offsets, start) - 1],
            end + shifts[bisect_left(stripped_offsets, end) - 1],
        )


def _get_escape_replacement(escape: re.Match[str]) -> str:
    """Return a space if `escape` separates two words, and otherwise the empty string."""
    groups = escape.groupdict()
    text = escape.string
    precedes_option = groups.get("indent") and text.startswith("-", escape.end())
    is_separator = precedes_option or groups.get("final") in _CURSOR_MOVEMENTS
    return " " if is_separator and text[escape.start() - 1 : escape.start()].strip() else ""
