"""Summarizes the results of read-only tool calls.

Only the content of source files is quoted, since other files may contain unlabeled secrets.
"""

import re
from itertools import groupby

from compactd.history.injected_text import strip_tagged_regions
from compactd.record.extract import command_results, shell_commands
from compactd.record.extract.code_edits import is_source_file, is_test_file
from compactd.record.extract.json_fields import format_tool_call
from compactd.record.layout import GAP
from compactd.record.models.facts import CallOutcome, ReadOnlyCall
from compactd.record.text.redaction import redact_excerpt, redact_head_and_tail
from compactd.record.text.sentences import truncate_line

_EMPTY_RESULT_TEXT = "nothing found"
_EMPTY_RESULT = re.compile(r"\s*(?:No (?:matches|files) found|$)")
# Without a directory or a line number, a dotted name may be content of the searched file.
_SEARCH_HIT = re.compile(
    r"^(?=[\w.@-]{0,100}/|[^\s:]{1,300}:\d)([\w./@-]{1,300}\.\w{1,6})(?::(\d{1,7}):|:|$)", re.MULTILINE
)
# These commands print no file content, unless an option requests a diff.
_LISTING_COMMAND = re.compile(
    r"(?:git (?:-C \S+ )?(?:status|branch|rev-parse|log --oneline)|ls|wc)\b(?!.* -(?:[pvuL]|-patch|-verbose))"
)
_GREP_LINE = re.compile(r"([\w./@-]{1,300}?\.\w{1,6})[:-](\d{1,7}[:-].*)")
_MAX_CODE_LINES = 25

_CODE_END_CHARS = 5000
_OUTPUT_END_CHARS = 4000
_COMMAND_END_CHARS = 500
_MAX_LINE_CHARS = 160
_MAX_ARGUMENTS = 2
_MAX_LOCATIONS = 3


def extract_code_lines(call: ReadOnlyCall) -> list[str]:
    """Return up to `_MAX_CODE_LINES` source lines from the output of a search or partial read `call`."""
    lines = strip_tagged_regions(
        redact_head_and_tail(call.output, _CODE_END_CHARS).partition(GAP)[0]
    ).splitlines()[:_MAX_CODE_LINES]
    if call.is_search:
        hits = filter(None, map(_GREP_LINE.fullmatch, lines))
        files = groupby(hits, lambda hit: hit[1].rpartition("/")[2])
        source_hits = [[hit[2] for hit in file_hits] for path, file_hits in files if is_source_file(path)]
        # Lines from several files would be mistaken for contiguous code.
        lines = source_hits[0] if len(source_hits) == 1 else []
    elif not (is_source_file(call.path) and any(isinstance(value, int) for value in call.arguments.values())):
        return []
    return [truncate_line(line, _MAX_LINE_CHARS) for line in lines]


def format_read_only_call(call: ReadOnlyCall) -> str:
    """Format `call` as one line, with the locations of its search hits or the output of a listing."""
    command = shell_commands.format_command(redact_head_and_tail(call.command, _COMMAND_END_CHARS))
    text = (
        f"`{command}`"
        if command
        else format_tool_call(call.tool_name, call.arguments, _MAX_ARGUMENTS).replace("(file_path=", "(")
    )
    result_summary = _summarize_result(call)
    # A search without hits may have a nonzero exit code.
    if call.outcome is CallOutcome.DONE or (
        call.outcome is CallOutcome.FAILED and result_summary == _EMPTY_RESULT_TEXT
    ):
        return f"looked: {text} → {result_summary}" if result_summary else f"looked: {text}"
    return f"{call.outcome}: {text}"


def _summarize_result(call: ReadOnlyCall) -> str:
    output = command_results.strip_output_wrappers(redact_head_and_tail(call.output, _OUTPUT_END_CHARS))
    subcommands = [
        subcommand
        for subcommand, _, _ in shell_commands.split_command(call.command)
        if not subcommand.startswith("cd ")
    ]
    if call.is_search or any(
        subcommand.startswith(("grep ", "rg ", "find ")) for subcommand in subcommands[:1]
    ):
        if _EMPTY_RESULT.match(output):
            return _EMPTY_RESULT_TEXT
        first_lines: dict[str, str] = {}
        hits = _SEARCH_HIT.findall(output)
        for path, line in hits:
            first_lines.setdefault(path, line)
        paths = sorted(first_lines, key=is_test_file)[:_MAX_LOCATIONS]
        locations = [f"{path}:{first_lines[path]}".rstrip(":") for path in paths]
        return ", ".join(locations) + (", and more" if len(hits) > len(locations) else "")
    return (
        redact_excerpt(output, _MAX_LINE_CHARS)
        if output and subcommands and all(map(_LISTING_COMMAND.match, subcommands))
        else ""
    )
