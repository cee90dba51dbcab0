"""Parses the output of a read tool or command into `Read` operations, without line numbers or notices."""

import re
from collections.abc import Iterator
from itertools import groupby

from compactd.working_set.operations import Read

# `cat -n` and `nl` put a tab after the number. Read tools use an arrow, a bar or a colon.
_NUMBERED_LINE = re.compile(r" *(\d{1,8})(?:[\t→]| ?\|(?: |$)|:(?: |$))(.*)")
# A bracket or an ellipsis, then a statement that output was omitted.
_TRUNCATION_NOTICE = re.compile(
    r"(?:^\s*[\[(<]|\.\.\. ?\[?|…)"
    r"(?=[^\n]{0,80}(?:truncat|omitted|elided|more lines|[Ss]howing (?:first )?lines))"
    r"(?:[^\n]{0,120}\d|[^\n]{0,40}truncated\b|elided_chars>)"
)
_NOTICE_KEYWORDS = ("truncat", "omitted", "elided", "more lines", "howing ")
# Read tools return at most this many lines, some without a notice.
_MAX_UNTRUNCATED_LINES = 1999
_MAX_RUNS = 20


def find_truncation_notices(lines: list[str]) -> list[int]:
    """Return the indexes of the `lines` that state that output was omitted."""
    text = "\n".join(lines)
    keywords = [keyword for keyword in _NOTICE_KEYWORDS if keyword in text]
    indexes = {index for keyword in keywords for index, line in enumerate(lines) if keyword in line}
    return [index for index in sorted(indexes) if _TRUNCATION_NOTICE.search(lines[index])]


def has_line_numbers(lines: list[str]) -> bool:
    """Return whether most of `lines` start with a line number."""
    return sum(1 for _ in filter(_NUMBERED_LINE.match, lines)) * 2 > len(lines)


def parse_numbered_lines(path: str, lines: list[str], *, requests_all: bool = False) -> Iterator[Read]:
    """Yield each run of consecutively numbered `lines`. `requests_all` is set if the read had no range."""
    notice_indexes = set(find_truncation_notices(lines))
    matches = (_NUMBERED_LINE.match(line) for index, line in enumerate(lines) if index not in notice_indexes)
    runs = [
        [match for _, match in run]
        for _, run in groupby(enumerate(filter(None, matches)), lambda pair: int(pair[1][1]) - pair[0])
    ]
    for run in runs[:_MAX_RUNS]:
        start = int(run[0][1])
        is_untruncated = len(runs) == 1 and not notice_indexes and len(run) <= _MAX_UNTRUNCATED_LINES
        yield Read(
            path, [match[2] for match in run], start or None, requests_all and is_untruncated and start == 1
        )


def parse_plain_lines(
    path: str, lines: list[str], start: int | None, *, requests_all: bool
) -> Iterator[Read]:
    """Yield the ranges of `lines` around truncation notices. `start` is the number of the first line."""
    notice_indexes = find_truncation_notices(lines)
    if not notice_indexes:
        yield Read(path, lines, start, requests_all)
        return
    # A notice may split the lines around it, so those are omitted too.
    head_lines = lines[: max(notice_indexes[0] - 1, 0)]
    if head_lines:
        yield Read(path, head_lines, start)
    if len(notice_indexes) == 1 and (tail_lines := lines[notice_indexes[0] + 2 :]):
        yield Read(path, tail_lines)
