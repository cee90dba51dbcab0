"""Applies the command-line redaction rules to argument lists, such as `["mysql", "-px"]`."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from compactd.history.secrets.classification import ITEM_WHITESPACE, QUOTE, Span, SpanFinder, compile_regex

_FIRST_ITEM = rf"""(?=[\s"'\\]){ITEM_WHITESPACE}(?={QUOTE}[\w./-]{{1,100}}+{QUOTE},)"""
# The optional bracket joins the executable to its argument list in `spawn("mysql", ["-px"])`.
_ITEM = (
    rf"(?:(?P<quote>{QUOTE})(?P<literal>(?:(?!(?P=quote)).)*+)(?P=quote)|[\w.]++)"
    rf"(?P<comma>,{ITEM_WHITESPACE}\[?{ITEM_WHITESPACE})?"
)
_LIST_STARTS = (rf"\[{_FIRST_ITEM}", rf"\({_FIRST_ITEM}")
_SUBCOMMANDS = frozenset({"set", "config", "login", "add", "put"})
_SAFE_SHELL_WORD = r"[\w./:@=+-]+"


def find_argv_secret_spans(arguments: Sequence[str], find_spans: SpanFinder) -> Iterator[tuple[int, Span]]:
    """Yield `(index, span)` for each secret that `find_spans` detects in the command-line `arguments`."""
    if not any(argument.startswith("-") or argument in _SUBCOMMANDS for argument in arguments):
        return
    words = [_quote_argument(argument) for argument in arguments]
    offsets = list(accumulate((len(word) + 1 for word in words), initial=0))
    for start, end in find_spans(" ".join(words)):
        index = bisect_right(offsets, start) - 1
        is_quoted = words[index] != arguments[index] and words[index].startswith("'")
        base_offset = offsets[index] + is_quoted
        yield index, (max(0, start - base_offset), min(end - base_offset, len(arguments[index])))


def find_list_literal_secret_spans(text: str, find_spans: SpanFinder) -> Iterator[Span]:
    """Yield the spans of secrets in the argument lists that `text` contains as source code."""
    if "," not in text:
        return
    starts = [match.end() for pattern in _LIST_STARTS for match in compile_regex(pattern).finditer(text)]
    offset = 0
    for start in sorted(starts):
        if start <= offset:
            continue
        items = []
        offset = start
        while item := compile_regex(_ITEM).match(text, offset):
            items.append(item)
            offset = item.end()
            if not item["comma"]:
                break
        arguments = [item["literal"] or "$VARIABLE" for item in items]
        for index, (secret_start, secret_end) in find_argv_secret_spans(arguments, find_spans):
            if items[index]["literal"]:
                base_offset = items[index].start("literal")
                yield base_offset + secret_start, base_offset + secret_end


def _quote_argument(argument: str) -> str:
    """Return `argument` as one shell word. Offsets shift only by the opening quote, if there is one."""
    if argument.startswith("-"):
        return re.sub(r"""[\s"']""", "_", argument)
    if compile_regex(_SAFE_SHELL_WORD).fullmatch(argument):
        return argument
    return "'" + re.sub(r"['\n]", "_", argument) + "'"
