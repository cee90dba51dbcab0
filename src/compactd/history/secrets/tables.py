"""Finds the cells of secret columns in CSV, TSV, Markdown and the output of database clients."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from compactd.history.secrets.classification import (
    MIN_PASSWORD_CHARS,
    MIN_TOKEN_CHARS,
    Span,
    classify_secret_name,
    compile_regex,
    is_likely_secret,
    is_prose,
    is_secret_field,
    is_secret_label,
    is_secret_name,
)

_MAX_HEADER_CHARS = 2000
_MAX_COLUMN_NAME_WORDS = 5
# Truncation markers and the partial rows around them do not end a table.
_MAX_SKIPPED_LINES = 4
_SPACE_DELIMITER = "  "
_DELIMITERS = ("|", "│", "┃", "\t", ",", ";", _SPACE_DELIMITER)
_HEADER_CELL_END = (
    r"""[\w-]{0,40}+(?: \(?\w{1,12}\)?)?[*`']{0,2}(?:\\*+")?(?: *+(?:[|│┃\t,;\r\n]|\\++[nrtu])|  )"""
)
# A byte order mark, a diff marker, or a label, file name or tag before the first column name.
_HEADER_PREFIX = r"(?:[^,;|\t\n]{0,200}[:>][ ]?|\+(?!-))?(?:\ufeff|\\++ufeff)?"
_HEADER_CELL = r"[\w #%/.()?*`-]{0,60}"
_HORIZONTAL_RULE = r"(?=.*(?:[-=─━═]|u25))(?:[-=+|: \u2500-\u257f]|\\++u25\w\w)++"
_ACCOUNT_HEADER = r"(?i)(?:user|login|account)[_ ]?(?:name|id)?|e-?mail"
# These are also headers of lists of names and results, such as design tokens or passed tests.
_AMBIGUOUS_HEADER = r"(?i)tokens?|secrets?|credentials?|pass|pwd|cookie|authorization"
_LINE_END_OR_CODE = r"[\n=:{}\[\]<]|(?<!\\)(\\{1,4})n"
_CODE_OR_PROSE = r"[=:{}\[\]<>]|\w(?: \w++){5}"
_TRUNCATION_MARKER = r"…|\.\.\.|truncated|omitted"
_FOOTER = r"\(?\d+ rows?\b|```"
_INLINE_MARKUP = r"([`']|\*\*).+\1"


class _Syntax(NamedTuple):
    """The patterns for line breaks, quotes and delimiters at one depth of JSON escaping."""

    line_end: str
    string_boundary: str
    line_prefix: str
    quote: str
    delimiters: tuple[str, ...]


class _Row(NamedTuple):
    start: int
    end: int
    cells: list[Span]


@cache
def _build_table_syntax(backslash_count: int) -> _Syntax:
    """Return the syntax in which `backslash_count` backslashes and `n` are a line break; 0 is raw text."""
    if not backslash_count:
        return _Syntax(r"\r?\n", r"\Z", _build_line_prefix(r"\t|→"), '"', _DELIMITERS)
    escape = "\\" * backslash_count
    backslashes = re.escape(escape)
    delimiters = (*_DELIMITERS[:3], f"{escape}u2502", f"{escape}u2503", f"{escape}t", *_DELIMITERS[4:])
    return _Syntax(
        rf"(?:{backslashes}r)?{backslashes}n",
        rf'(?<!\\){re.escape(escape[1:])}"|\n|\Z',
        _build_line_prefix(rf"{backslashes}(?:t|u2192)|→"),
        f'{escape}{escape[1:]}"',
        delimiters,
    )


def _build_line_prefix(separator: str) -> str:
    """Return a pattern for the line prefix of `cat -n`, `grep -n` or `diff`."""
    return rf"(?:[\w./-]{{1,200}}[:-])?[ ]*+\d{{1,7}}(?:{separator}|[:|-])|\+(?!-)"


def may_continue_table(text: str) -> bool:
    """Return whether nearly all lines of `text` share a delimiter, so that a header may precede it."""
    lines = text.split("\n")
    return any(
        sum(delimiter not in line.lstrip() for line in lines) <= _MAX_SKIPPED_LINES
        for delimiter in _DELIMITERS
    )


def find_column_secret_spans(text: str, name_offsets: list[int]) -> Iterator[Span]:
    """Yield the spans of secret cells. `name_offsets` are the sorted offsets of possible secret names."""
    scanned_end = 0
    for offset in name_offsets:
        if offset < scanned_end or not compile_regex(_HEADER_CELL_END).match(text, offset):
            continue
        line_end = compile_regex(_LINE_END_OR_CODE).search(text, offset, offset + _MAX_HEADER_CHARS)
        scanned_end = line_end.start() if line_end else offset + _MAX_HEADER_CHARS // 2
        if not line_end or not line_end[0].endswith(("\n", "n")):
            continue
        if table := _parse_header(text, offset, line_end):
            yield from table.find_secret_cells()
            scanned_end = max(scanned_end, table.end)


def _parse_header(text: str, offset: int, line_end: re.Match[str]) -> "_Table | None":
    """Return the table whose header is the line around `offset`, if it has a secret column."""
    syntax = _build_table_syntax(len(line_end[1] or ""))
    start = _find_line_start(text, offset, line_end[0])
    prefix = compile_regex(syntax.line_prefix).match(text, start)
    label = compile_regex(_HEADER_PREFIX).match(text, prefix.end() if prefix else start, offset)
    header_start = label.end() if label else start
    line = text[header_start : line_end.start()].strip()
    if compile_regex(_CODE_OR_PROSE).search(line):
        return None
    delimiter = next((delimiter for delimiter in syntax.delimiters if delimiter in line), _SPACE_DELIMITER)
    first_name, _, other_names = line.partition(delimiter)
    if not other_names and (first_name != line or not is_secret_name(line)):  # An item of a list in code
        return None
    table = _Table(text, syntax, delimiter, header_start, has_prefix=bool(prefix))
    if not table.columns:
        return None
    # A row such as `| password | text |` in the middle of a table looks like a header too.
    previous_end = start - len(line_end[0])
    if previous_end > 0 and not table.has_account_column:
        previous = text[_find_line_start(text, previous_end, line_end[0]) : previous_end]
        table.is_certain &= table.has_horizontal_rule or previous.count(delimiter) != line.count(delimiter)
    return table


def _find_line_start(text: str, offset: int, line_break: str) -> int:
    window_start = max(0, offset - _MAX_HEADER_CHARS)
    index = text.rfind(line_break, window_start, offset)
    start = index + len(line_break) if index >= 0 else window_start
    if line_break != "\n":
        syntax = _build_table_syntax(len(line_break) - 1)
        for boundary in compile_regex(syntax.string_boundary).finditer(text, start, offset):
            start = boundary.end() if boundary[0] else start
    return start


class _Table:
    """A candidate table. Unless `is_certain`, only cells that pass `is_likely_secret` are reported."""

    def __init__(self, text: str, syntax: _Syntax, delimiter: str, start: int, *, has_prefix: bool) -> None:
        self._text = text
        self._syntax = syntax
        self._delimiter = delimiter
        self._has_prefix = has_prefix
        separator = "[ ]{2,}+" if delimiter == _SPACE_DELIMITER else re.escape(delimiter)
        terminator = f"{separator}|{syntax.line_end}|{syntax.string_boundary}"
        quote = re.escape(syntax.quote)
        self._cell = compile_regex(
            rf"(?s)[ ]*+(?:{quote}(?P<quoted>(?:{quote}{quote}|(?!{quote}).){{0,4000}}+)"
            rf"{quote}[ ]*?(?={terminator})"
            rf"|(?P<bare>(?:\\{{1,4}}\||(?!{terminator}).)*+))(?P<separator>{separator})?"
        )
        self._header = self._parse_row(start)
        self.end = self._header.end
        self._set_columns(self._header)
        first_row = self._parse_next_row(self._header) if self.columns else None
        self.has_horizontal_rule = bool(first_row and self._is_horizontal_rule(first_row))
        line = text[self._header.start : self._header.end]
        self._is_unpadded = f"{delimiter} " not in line and delimiter != _SPACE_DELIMITER
        # Source code also has lists of names, but with a space or nothing after a comma.
        is_code = delimiter in ",;" and (not self._is_unpadded or line.endswith(delimiter) or line[:1] == " ")
        is_delimited = len(self._header.cells) > 1 and not is_code and delimiter != _SPACE_DELIMITER
        is_indented = line.startswith((_SPACE_DELIMITER, "\t")) or line.endswith((",", ";", ")"))
        self.is_certain = (
            self.has_horizontal_rule or is_delimited or (self.has_account_column and not is_indented)
        )

    def find_secret_cells(self) -> Iterator[Span]:
        """Yield the spans of the secret cells, and set `end` to the end offset of the last row."""
        row = self._header
        skipped_count = 0
        is_after_blank = False
        while skipped_count <= _MAX_SKIPPED_LINES and (next_row := self._parse_next_row(row)):
            row = next_row
            line = self._text[row.start : row.end]
            if self._is_horizontal_rule(row):
                if skipped_count:
                    return
                self.end = row.end
            elif self._is_table_end(line):
                return
            elif not is_after_blank and (cells := self._select_secret_column_cells(row)):
                skipped_count = 0
                self.end = row.end
                if self._is_new_header(row):
                    self._set_columns(row)
                else:
                    yield from (
                        span for name, span in cells if self._is_secret_cell(name, self._text[slice(*span)])
                    )
            elif not self.is_certain:
                return
            else:
                is_truncation = compile_regex(_TRUNCATION_MARKER).search(line)
                # CRLF that was translated twice leaves a blank line after every row.
                is_double_spaced = not skipped_count and not line.strip() and self._is_unpadded
                is_after_blank = (
                    not is_truncation and not is_double_spaced and (is_after_blank or not line.strip())
                )
                skipped_count += 1

    def _is_table_end(self, line: str) -> bool:
        """Return whether `line` is a footer, or a non-secret value in an uncertain single-column table."""
        is_list = not self.is_certain and len(self._header.cells) == 1
        return bool(compile_regex(_FOOTER).match(line)) or (is_list and not is_likely_secret(line.strip()))

    def _set_columns(self, header: _Row) -> None:
        names = self._get_cell_values(header)
        is_header = all(
            compile_regex(_HEADER_CELL).fullmatch(name) and name.count(" ") < _MAX_COLUMN_NAME_WORDS
            for name in names
        )
        self.columns = {
            index: compile_regex(r" ?\(.*").sub("", name)
            for index, name in enumerate(names if is_header else ())
            if classify_secret_name(name.partition("(")[0]) and not is_prose(name)
        }
        self.has_account_column = any(map(compile_regex(_ACCOUNT_HEADER).fullmatch, names))

    def _is_new_header(self, row: _Row) -> bool:
        values = self._get_cell_values(row)
        return any(map(compile_regex(_ACCOUNT_HEADER).fullmatch, values)) and any(
            is_secret_name(value) and not compile_regex(r"\d").search(value) and index not in self.columns
            for index, value in enumerate(values)
        )

    def _get_cell_values(self, row: _Row) -> list[str]:
        return [self._text[start:end] for start, end in row.cells]

    def _is_horizontal_rule(self, row: _Row) -> bool:
        return bool(compile_regex(_HORIZONTAL_RULE).fullmatch(self._text, row.start, row.end))

    def _parse_next_row(self, row: _Row) -> _Row | None:
        line_end = compile_regex(self._syntax.line_end).match(self._text, row.end)
        if not line_end:
            return None
        prefix = (
            compile_regex(self._syntax.line_prefix).match(self._text, line_end.end())
            if self._has_prefix
            else None
        )
        return self._parse_row((prefix or line_end).end())

    def _parse_row(self, start: int) -> _Row:
        cells = []
        offset = start
        while cell := self._cell.match(self._text, offset):
            offset = cell.end()
            if cell["bare"] is None:
                cells.append(cell.span("quoted"))
            else:
                value = cell["bare"].rstrip()
                markup = compile_regex(_INLINE_MARKUP).fullmatch(value)
                width = len(markup[1]) if markup else 0
                cells.append((cell.start("bare") + width, cell.start("bare") + len(value) - width))
            if not cell["separator"]:
                break
        return _Row(start, offset, cells)

    def _select_secret_column_cells(self, row: _Row) -> list[tuple[str, Span]]:
        """Return the column name and span of each secret-column cell, or `[]` if `row` is not a data row."""
        header = self._header
        if self._is_unpadded and len(row.cells) > 1:
            # Rows of a CSV file may be ragged, but a space after the first delimiter indicates a sentence.
            is_sentence = self._text.startswith(f"{self._delimiter} ", row.cells[0][1])
            is_row = not is_sentence and (self.is_certain or len(row.cells) == len(header.cells))
        else:
            is_row = len(row.cells) == len(header.cells) and row.start < row.end
        if is_row:
            return [
                (name, row.cells[index]) for index, name in self.columns.items() if index < len(row.cells)
            ]
        if self._delimiter != _SPACE_DELIMITER or len(row.cells) < 2:
            return []
        # An empty cell of a space-aligned table has no delimiter, so match cells by column offset.
        names = {header.cells[index][0] - header.start: name for index, name in self.columns.items()}
        return [
            (names[start - row.start], (start, end)) for start, end in row.cells if start - row.start in names
        ]

    def _is_secret_cell(self, name: str, value: str) -> bool:
        is_password = classify_secret_name(name) == "password"
        if len(value) < (MIN_PASSWORD_CHARS if is_password else MIN_TOKEN_CHARS) or not is_secret_field(
            name, value
        ):
            return False
        if " " in value and (not is_password or is_prose(value)):
            return False
        is_ambiguous = compile_regex(_AMBIGUOUS_HEADER).fullmatch(name) and not self.has_account_column
        if self.is_certain and not is_ambiguous:
            return not is_secret_label(value) and value.lower() not in ("n/a", "(null)", "nan")
        return is_likely_secret(value)
