"""The `compactd show` command."""

import shutil
import sys
from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size

from compactd.cli.arguments import File, load_conversation
from compactd.cli.console import StyledLine, format_single_line, print_lines, print_stderr
from compactd.history.schema_validation import validate_schema
from compactd.inspector import format_count
from compactd.inspector.timeline import Timeline, TimelineRow, build_timeline

_COLORS = {
    "summary": "magenta",
    "user text": "red",
    "assistant text": "blue",
    "thinking": "bright_magenta",
    "tool calls": "yellow",
    "tool results": "cyan",
    "media": "green",
}
_HEADINGS = {
    "dropped": "Replaced by the block below, and not sent to the model",
    "message": "Messages",
    "tail": "Tail",
}
_BAR_WIDTH_CELLS = 30
_MIN_PREVIEW_WIDTH_CELLS = 20
_MAX_TOOL_NAME_CHARS = 60
_NON_TTY_WIDTH_CELLS = 120


def show_timeline(file: File) -> None:
    """Print a conversation's timeline and context window usage."""
    conversation = load_conversation(file)
    conversation_timeline = build_timeline(conversation)
    if any(validate_schema(conversation.body)):
        print_stderr("Parts of this file are malformed, and are shown as JSON. `compactd check` lists them.")
    model = conversation.body.get("model")
    header_fields = [
        conversation.kind,
        *([model] if isinstance(model, str) else []),
        conversation_timeline.caption,
    ]
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _NON_TTY_WIDTH_CELLS
    print_lines(
        [
            [(" · ".join(header_fields), "bold")],
            *_render_timeline_rows(conversation_timeline.rows, width),
            [],
            *_render_window_usage(conversation_timeline),
        ]
    )


def _render_timeline_rows(rows: list[TimelineRow], width: int) -> Iterator[StyledLine]:
    index_width = len(str(len(rows)))
    section = None
    for row in rows:
        if row.section != section:
            section = row.section
            yield from ([], [(_HEADINGS.get(section) or row.heading, "bold")])
        prefix = [
            (f"  {row.index:>{index_width}}  ", "dim"),
            (f"{row.label:<9}", _COLORS.get(row.main_part, "")),
            (f"{row.tokens:>8,}  ", "dim"),
        ]
        preview = format_single_line(row.start)
        available_width = max(_MIN_PREVIEW_WIDTH_CELLS, width - sum(len(text) for text, _ in prefix))
        yield [
            *prefix,
            set_cell_size(preview, available_width - 1) + "…"
            if cell_len(preview) > available_width
            else preview,
        ]


def _render_window_usage(conversation_timeline: Timeline) -> Iterator[StyledLine]:
    yield [(f"Context window usage: about {format_count(conversation_timeline.tokens, 'token')}", "bold")]
    for category, tokens in conversation_timeline.parts.items():
        fraction = tokens / conversation_timeline.tokens
        yield [
            f"  {category:<17}{tokens:>10,}{fraction:>6.0%}  ",
            ("█" * round(fraction * _BAR_WIDTH_CELLS), _COLORS.get(category, "")),
        ]
    if conversation_timeline.tools:
        yield from ([], [("Tools by token count, including results", "bold")])
    for tool in conversation_timeline.tools:
        name = format_single_line(tool["name"])[:_MAX_TOOL_NAME_CHARS]
        yield [f"  {name:<17}{tool['tokens']:>10,}", (f"  in {format_count(tool['calls'], 'call')}", "dim")]
