"""The `compactd diff` command."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated

import typer

from compactd.cli.arguments import AsJson, load_conversation
from compactd.cli.console import StyledLine, format_single_line, print_lines, write_output
from compactd.errors import CompactdError
from compactd.history.messages import format_json
from compactd.inspector import format_count
from compactd.inspector.comparison import ComparedFile, Comparison, compare_files
from compactd.inspector.fidelity import SummaryItems

_JSON_KEYS = (
    "summarized",
    "kept",
    "added",
    "tokens",
    "lost",
    "invented",
    "reversed",
    "reworded",
    "stale_thinking",
    "notes",
)
_MAX_LISTED_ITEMS = 25
_MAX_LISTED_RANGES = 8


def diff_files(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="Conversation file before compaction.")],
    after: Annotated[
        str,
        typer.Argument(
            metavar="AFTER", help="Compacted conversation, or the response with the compaction block."
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Compare a conversation before and after compaction.

    Reports summarized and retained messages, token savings, and details that the summary lost, invented or
    reversed.
    """
    if before == after == "-":
        raise CompactdError("BEFORE and AFTER cannot both be - (stdin).")
    result = compare_files(ComparedFile(load_conversation(before)), ComparedFile(load_conversation(after)))
    if as_json:
        write_output(format_json({key: getattr(result, key) for key in _JSON_KEYS}))
    else:
        print_lines(_render_comparison(result))


def _render_comparison(result: Comparison) -> Iterator[StyledLine]:
    removed_label = "Summarized" if result.summary is not None else "Dropped"
    for name, indexes in ((removed_label, result.summarized), ("Kept", result.kept), ("Added", result.added)):
        yield [
            (f"{name:<12}", "bold"),
            format_count(len(indexes), "message"),
            (_format_index_ranges(indexes), "dim"),
        ]
    before, after, saved = (result.tokens[key] for key in ("before", "after", "saved"))
    change = f"{abs(saved):,} {'more' if saved < 0 else 'saved'} ({abs(saved) / max(before, 1):.0%})"
    yield [("Tokens      ", "bold"), f"{before:,} before, {after:,} after, {change}"]
    yield from _render_fidelity_details("Lost", "red", result.lost)
    yield from _render_fidelity_details("Invented", "yellow", result.invented)
    if result.reversed:
        yield []
        yield [("Reversed", "bold red"), f": {format_count(len(result.reversed), 'statement')}"]
    for reversal in result.reversed:
        yield [("  user      ", "dim"), format_single_line(reversal.statement)]
        yield [("  summary   ", "dim"), format_single_line(reversal.summary)]
    if result.reworded:
        yield []
        yield [("Reworded", "bold"), ": in the summary, but not verbatim"]
        yield from _render_labeled_list("statement", result.reworded)
    if result.stale_thinking:
        advice = ": remove it before sending these messages directly to Claude"
        yield []
        yield [("Stale thinking", "bold yellow"), advice, _format_index_ranges(result.stale_thinking)]
    for note in result.notes:
        yield from ([], [note])


def _format_index_ranges(indexes: list[int]) -> str:
    runs = [
        [index for _, index in run] for _, run in groupby(enumerate(indexes), lambda pair: pair[1] - pair[0])
    ]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    ellipsis = ", …" if len(ranges) > _MAX_LISTED_RANGES else ""
    return f" ({', '.join(ranges[:_MAX_LISTED_RANGES])}{ellipsis})" if ranges else ""


def _render_fidelity_details(title: str, color: str, details: SummaryItems) -> Iterator[StyledLine]:
    groups = {"statement": details.statements, "file": details.files, "id": details.ids}
    counts = ", ".join(format_count(len(values), noun) for noun, values in groups.items() if values)
    yield []
    yield [(title, f"bold {color}" if counts else "bold green"), f": {counts or 'nothing'}"]
    for noun, values in groups.items():
        yield from _render_labeled_list(noun, values)


def _render_labeled_list(noun: str, values: list[str]) -> Iterator[StyledLine]:
    for item in values[:_MAX_LISTED_ITEMS]:
        yield [(f"  {noun:<10}", "dim"), format_single_line(item)]
    if len(values) > _MAX_LISTED_ITEMS:
        yield [(f"  {'':<10}and {len(values) - _MAX_LISTED_ITEMS:,} more, which --json lists", "dim")]
