"""Size-limited parser for JSON documents, JSON Lines and event streams."""

import codecs
import json
import re
import sys
from dataclasses import dataclass, field
from typing import Any

from compactd.formats.invalid_lines import InvalidLine, parse_invalid_line
from compactd.history.decoding import (
    MAX_DEPTH_MESSAGE,
    JsonSyntaxError,
    UnreadableFile,
    convert_to_json_value,
)

# Agent logs average at least 35 bytes per value, so they reach the byte limit first.
MAX_FILE_VALUES = 8_000_000
MAX_FILE_ENTRIES = 1_000_000
MAX_SKIPPED_LINES = 1000

_MAX_LISTED_LINES = 10
_NEIGHBOR_COUNT = 500
_WHITESPACE = re.compile(r"[\s\ufeff]*")
_LINE_REMAINDER = re.compile(r"[^\r\n]*")
_FIRST_JSONL_LINE = re.compile(r"(?!\[)[^\r\n]*+\s++\{")
_STREAM_START = re.compile(r"\s*(?:event:|data:|id:|retry:|:)")
# Matches an SSE line: `data` with its JSON, another field, a comment, or a truncated final field name.
_STREAM_FIELD = re.compile(
    r"(?<![^\r\n])[ \t]*+(?:data:(?! ?\[DONE])([^\r\n]*)|(?:data|event|id|retry|):[^\r\n]*|[a-z]{1,5}\Z)"
)
_TEXT_BEFORE_CONSTANT = re.compile(r'(?:"(?:[^"\\]++|\\.)*+"|[^"NI]++)*+')
_TRUNCATED_UTF8_SEQUENCE = re.compile(
    rb"[\xc2-\xf4](?:(?<=[\xe0-\xf4])[\x80-\xbf]|(?<=[\xf0-\xf4])[\x80-\xbf]{2})?(?=[\r\n{\0])"
)
_VALUE_BATCH_SIZE = 1000
# A string ends at a newline, so that a truncated line does not exclude later values from the count.
_TEXT_BEFORE_VALUE = r'(?:[^",\[{]++|"(?:[^"\\\r\n]++|\\.)*+"?)*+[,\[{]'
_VALUE_BATCH = re.compile(rf"(?:{_TEXT_BEFORE_VALUE}){{{_VALUE_BATCH_SIZE}}}+")
# Tool call arguments may be JSON encoded in a string, which the format parsers also decode.
_ENCODED_ARGUMENTS = re.compile(r'"(?:arguments|args|input)"\s*+:\s*+"\s*+[\[{](?:[^"\\]++|\\.)*+')


class LimitExceededError(UnreadableFile):
    """The input exceeds the limit on bytes, lines, values or nesting depth."""


@dataclass(slots=True)
class ParsedFile:
    """The JSON values of a file, excluding its unparsable lines."""

    values: list[Any] = field(default_factory=list)
    skipped_lines: list[int] = field(default_factory=list)
    """The 1-based numbers of the unparsable lines."""
    syntax_error: JsonSyntaxError | None = None
    """The first error, if any skipped line is malformed rather than truncated. Only agent logs allow this."""


def describe_skipped_lines(line_numbers: tuple[int, ...]) -> tuple[str, ...]:
    """Return a tuple with one warning that lists `line_numbers`, or an empty tuple if there are none."""
    formatted_numbers = ", ".join(map(str, line_numbers[:_MAX_LISTED_LINES]))
    if len(line_numbers) > _MAX_LISTED_LINES:
        formatted_numbers += f" and {len(line_numbers) - _MAX_LISTED_LINES} more"
    return (f"Truncated or malformed lines were skipped: {formatted_numbers}.",) if formatted_numbers else ()


def count_json_values(text: str) -> int:
    """Count commas and opening brackets in `text`, excluding strings other than tool arguments.

    Counting stops as soon as the total exceeds `MAX_FILE_VALUES`.
    """
    value_count = offset = 0
    while value_count <= MAX_FILE_VALUES and (batch := _VALUE_BATCH.match(text, offset)):
        value_count += _VALUE_BATCH_SIZE
        offset = batch.end()
    for arguments in _ENCODED_ARGUMENTS.finditer(text):
        if value_count > MAX_FILE_VALUES:
            break
        value_count += sum(text.count(delimiter, *arguments.span()) for delimiter in ",[{")
    return value_count


def check_value_count(value_count: int) -> None:
    """Raise `LimitExceededError` if `value_count` exceeds `MAX_FILE_VALUES`."""
    if value_count > MAX_FILE_VALUES:
        raise LimitExceededError(f"The input exceeds the limit of {MAX_FILE_VALUES:,} JSON values.")


def parse_json_values(data: bytes, max_bytes: int) -> ParsedFile:
    """Parse `data`, of at most `max_bytes` bytes, as a JSON document, JSON Lines or an event stream."""
    if len(data) > max_bytes:
        raise LimitExceededError(f"The file exceeds the size limit of {max_bytes >> 20} MB.")
    text = _decode_text(data)
    _check_text_value_count(text)
    if _STREAM_START.match(text):
        check_entry_count(max(text.count("\n"), text.count("\r")))
        # Replacing everything but the data with spaces yields JSON Lines with the same error positions.
        text = _STREAM_FIELD.sub(lambda line: (line[1] or "").rjust(len(line[0])), text)
    try:
        return _JsonParser(text).parse_file()
    except UnreadableFile:
        raise
    except RecursionError:
        raise LimitExceededError(MAX_DEPTH_MESSAGE) from None
    except ValueError:
        raise UnreadableFile(f"A JSON integer exceeds {sys.get_int_max_str_digits()} digits.") from None


def _check_text_value_count(text: str) -> None:
    # `str.count` gives an upper bound, since it includes string contents, and is much faster.
    if sum(map(text.count, ",[{")) > MAX_FILE_VALUES:
        check_value_count(count_json_values(text))


def check_entry_count(entry_count: int) -> None:
    """Raise `LimitExceededError` if `entry_count` (lines, entries or messages) exceeds `MAX_FILE_ENTRIES`."""
    if entry_count > MAX_FILE_ENTRIES:
        raise LimitExceededError(f"The input exceeds the limit of {MAX_FILE_ENTRIES:,} entries or messages.")


def _decode_text(data: bytes, *, replace_truncated: bool = True) -> str:
    encoding = json.detect_encoding(data)
    try:
        # The incremental decoder buffers an incomplete final character, which a truncated log may have.
        return codecs.getincrementaldecoder(encoding)("surrogatepass").decode(data)
    except UnicodeDecodeError as error:
        if (
            replace_truncated
            and encoding.startswith("utf-8")
            and _TRUNCATED_UTF8_SEQUENCE.match(error.object, error.start)
        ):
            repaired_data = _TRUNCATED_UTF8_SEQUENCE.sub("\ufffd".encode(), data, count=MAX_SKIPPED_LINES)
            return _decode_text(repaired_data, replace_truncated=False)
        prefix = error.object[: error.start].decode(error.encoding, "replace")
        line = prefix.count("\n") + 1
        column = len(prefix) - prefix.rfind("\n")
        raise UnreadableFile(
            f"The text is not valid {error.encoding.upper()} at line {line}, column {column}. "
            "Save the file as UTF-8."
        ) from None


class _NonFiniteNumberError(Exception):
    pass


def _reject_constant(_name: str) -> None:
    raise _NonFiniteNumberError


_DECODER = json.JSONDecoder(parse_constant=_reject_constant)


class _JsonParser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._file = ParsedFile()
        # Pairs of (number of preceding values, unparsable line).
        self._invalid_lines: list[tuple[int, InvalidLine]] = []
        self._first_error: JsonSyntaxError | None = None
        self._line_number = 1
        self._line_offset = 0

    def parse_file(self) -> ParsedFile:
        text = self._text
        values = self._file.values
        previous_start = end = 0
        while (start := _find_match_end(_WHITESPACE, text, end)) < len(text):
            # After the first error the file must be JSON Lines. Parsing one line bounds the cost of an error.
            use_slice = self._first_error and text[end:start].strip(" \t")
            line = text[start : _find_match_end(_LINE_REMAINDER, text, start)] if use_slice else ""
            try:
                value, value_end = _decode_json_value(line, 0) if line else _decode_json_value(text, start)
            except json.JSONDecodeError as error:
                is_json_lines = (
                    text.find("\n", previous_start, end) < 0
                    if values
                    else _FIRST_JSONL_LINE.match(text, start)
                )
                if not (is_json_lines or self._first_error):
                    raise _build_syntax_error(error) from None
                end = self._skip_line(start, error)
            else:
                previous_start = start
                end = value_end + (start if line else 0)
                values.append(convert_to_json_value(value))
                check_entry_count(len(values))
        if self._first_error:
            self._recover_appended_entries()
            if not any(isinstance(value, dict) for value in values):
                raise self._first_error
            if not all(invalid_line.is_truncated for _, invalid_line in self._invalid_lines):
                self._file.syntax_error = self._first_error
        return self._file

    def _skip_line(self, start: int, error: json.JSONDecodeError) -> int:
        """Record the unparsable line at offset `start`, and return its end offset."""
        end = _find_match_end(_LINE_REMAINDER, self._text, start)
        if self._first_error is None:
            self._first_error = _build_syntax_error(error)
        if len(self._invalid_lines) == MAX_SKIPPED_LINES:
            raise LimitExceededError(
                f"The input exceeds the limit of {MAX_SKIPPED_LINES:,} invalid lines. {self._first_error}"
            ) from None
        self._line_number += self._text.count("\n", self._line_offset, start)
        self._line_offset = start
        self._file.skipped_lines.append(self._line_number)
        self._invalid_lines.append(
            (len(self._file.values), parse_invalid_line(self._text[start:end].rstrip()))
        )
        return end

    def _recover_appended_entries(self) -> None:
        values = self._file.values
        # An unterminated string inverts the quoting of its line, so these values may not have been counted.
        _check_text_value_count(
            "\n".join(invalid_line.trailing_object for _, invalid_line in self._invalid_lines)
        )
        for index, invalid_line in reversed(self._invalid_lines):
            try:
                entry, _ = _decode_json_value(invalid_line.trailing_object, 0)
            except json.JSONDecodeError:
                continue
            neighbors = values[max(0, index - _NEIGHBOR_COUNT) : index + _NEIGHBOR_COUNT]
            if not invalid_line.may_be_nested or any(
                _has_all_keys(entry, neighbor) for neighbor in neighbors
            ):
                values.insert(index, convert_to_json_value(entry))


def _has_all_keys(candidate: dict[str, Any], entry: Any) -> bool:
    """Return whether `candidate` has every key of `entry`, which indicates a top-level log entry."""
    return isinstance(entry, dict) and len(entry) > 1 and candidate.keys() >= entry.keys()


def _decode_json_value(text: str, start: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except _NonFiniteNumberError:
        offset = _find_match_end(_TEXT_BEFORE_CONSTANT, text, start)
        raise json.JSONDecodeError("JSON does not allow NaN or Infinity", text, offset) from None


def _build_syntax_error(error: json.JSONDecodeError) -> JsonSyntaxError:
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    if cause.startswith(("Expecting value", "Expecting property")):
        cause += ". JSON allows no comments, code fences or trailing commas"
    return JsonSyntaxError(cause, error.lineno, error.colno)


def _find_match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
