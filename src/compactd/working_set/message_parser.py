"""Converts the tool calls, text and attached files of messages to operations."""

import re
from collections.abc import Iterator

from compactd.history.attached_files import find_attached_files
from compactd.history.messages import Json, is_tool_call, is_tool_result
from compactd.history.provenance import Source, Span, SpanKind, parse_spans, parse_text_result
from compactd.history.text import extract_readable_text, format_arguments
from compactd.record.extract.parsed_calls import infer_text_calls, parse_tool_calls
from compactd.record.text.sentences import truncate_text_middle
from compactd.working_set import layout, listings
from compactd.working_set.operations import Mention, Operation, PossibleChange, split_lines
from compactd.working_set.tool_calls import CallParser

# Claude Code reports a change by the user or a formatter, and lists the changed lines.
_CHANGE_NOTICE = re.compile(r"<system-reminder>\nNote: ([^\n]{1,400}?) (?:was modified|changed on disk)")
_MENTION_END_CHARS = 1500


def parse_operations(messages: list[Json]) -> Iterator[list[Operation]]:
    """Yield the operations of each tool call in `messages`, with those of the text that precedes it."""
    call_parser = CallParser()
    pending_calls: dict[str, Json] = {}
    operations: list[Operation] = []
    assistant_text = ""
    for index, (_, spans) in enumerate(parse_spans(messages)):
        for path, text in find_attached_files(spans):
            operations += _parse_attachment(path, split_lines(text)) if path else ()
        for span in spans:
            block = span.block
            results: list[tuple[Json, str]] = []
            if is_tool_call(block):
                pending_calls[str(block.get("id"))] = block
            elif is_tool_result(block):
                call = pending_calls.pop(str(block.get("tool_use_id")), {})
                results = [(call, extract_readable_text(block.get("content")))]
            elif span.kind is SpanKind.TEXT_RESULT and (result := parse_text_result(span.text)):
                results = infer_text_calls(result, assistant_text, pending_calls)
            else:
                assistant_text = span.text if span.source is Source.MODEL else assistant_text
                operations += _parse_text(span, is_first_message=index == 0)
            for call, output in results:
                operations += _parse_result(call_parser, call, output, is_error=bool(block.get("is_error")))
                yield operations
                operations = []
    yield operations


def _parse_result(
    call_parser: CallParser, block: Json, output: str, *, is_error: bool
) -> Iterator[Operation]:
    for call in parse_tool_calls(str(block.get("name") or ""), block.get("input"), output, is_error):
        operations = call_parser.parse_call(call)
        yield from operations
        yield _build_mention(call.path or format_arguments(call.arguments))
        if call.command and all(isinstance(operation, PossibleChange) for operation in operations):
            yield _build_mention(output)  # Such as the location of an error.
    # A file's own content can imitate the notice, so here it is only evidence of a possible change.
    yield from (PossibleChange(path) for path in _CHANGE_NOTICE.findall(output))


def _parse_text(span: Span, *, is_first_message: bool) -> Iterator[Operation]:
    if span.kind is SpanKind.TEXT:
        yield _build_mention(span.text)
    elif is_first_message and span.source is Source.TOOL:
        # Only the caller can write the first message, in which `Compactor` returned the working set.
        yield from layout.parse_working_set(span.text)
    if span.source is Source.AGENT and (notice := _CHANGE_NOTICE.match(span.text)):
        yield PossibleChange(notice[1])
        yield from listings.parse_numbered_lines(notice[1], split_lines(span.text))


def _parse_attachment(path: str, lines: list[str]) -> Iterator[Operation]:
    if listings.has_line_numbers(lines):
        return listings.parse_numbered_lines(path, lines)
    return listings.parse_plain_lines(path, lines, 1, requests_all=True)


def _build_mention(text: str) -> Mention:
    return Mention(truncate_text_middle(text, _MENTION_END_CHARS))
