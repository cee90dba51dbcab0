"""The `compactd compact` command."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from compactd.cli import options
from compactd.cli.arguments import load_conversation
from compactd.cli.console import format_single_line, print_stderr, write_output
from compactd.history.cuts import DEFAULT_KEEP_TURNS
from compactd.history.messages import format_json
from compactd.runtime.compact_function import compact_conversation
from compactd.runtime.compaction_options import CompactionOptions
from compactd.runtime.settings import Settings


def compact_file(
    context: Context,
    file: Annotated[
        str, Argument(metavar="FILE", help="Request body, snapshot, chat or agent log. Use - for stdin.")
    ],
    budget: options.Budget = None,
    keep_turns: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Number of latest assistant messages to retain verbatim.",
            show_default=f"{DEFAULT_KEEP_TURNS} with --json, otherwise 0",
        ),
    ] = None,
    instructions: Annotated[
        str | None, Option(metavar="TEXT", help="Custom prompt that replaces the default summary prompt.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the compacted conversation as JSON instead of the summary.")
    ] = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="PATH", help="Write to PATH instead of stdout. Implies --json."),
    ] = None,
    signed: Annotated[
        bool, Option("--signed", help="Use a signed compaction block for a compactd gateway. Implies --json.")
    ] = False,
    whole_log: Annotated[
        bool, Option("--whole-log", help="Include the agent log's messages from before its compactions.")
    ] = False,
    upstream: options.UpstreamUrl = None,
    api: options.Api = None,
    model: options.Model = None,
    summary_model: options.SummaryModel = None,
    summarizer: options.Summarizer = None,
    record: options.Record = None,
    window: options.Window = None,
    timeout: options.Timeout = None,
    max_passes: options.MaxPasses = None,
) -> None:
    """Summarize a conversation file.

    Without --upstream, the summary consists of the record, which requires no model or API key.
    """
    setting_values = {
        name: value for name, value in context.params.items() if name in Settings.__struct_fields__
    }
    settings = Settings.from_options_and_env(setting_values, names=tuple(setting_values))
    conversation = load_conversation(file, output, whole_log=whole_log)
    is_json_output = as_json or signed or output is not None
    retained_turns = keep_turns if is_json_output else keep_turns or 0
    compaction_options = CompactionOptions.from_arguments(settings, retained_turns, instructions)
    with _report_progress(settings.upstream is not None) as on_progress:
        result = compact_conversation(
            conversation, compaction_options, signed=signed, on_progress=on_progress
        )
    write_output(format_json(result.body) if is_json_output else result.summary, output)
    for repair_note in result.repairs if is_json_output else ():
        print_stderr(format_single_line(repair_note))
    print_stderr(f"{result.tokens_before:,} tokens before, {result.tokens_after:,} after (estimated)")


@contextmanager
def _report_progress(has_upstream: bool) -> Iterator[Callable[[float], None]]:
    """Yield a progress callback that renders a progress bar on a TTY, and text lines otherwise."""
    if not (has_upstream and sys.stderr.isatty()):
        yield lambda fraction: print_stderr(f"Generating the LLM summary: {fraction:.0%} done")
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    progress = Progress(*columns, console=Console(stderr=True), transient=True)
    task = progress.add_task("Generating the LLM summary", total=1)

    def update_progress(fraction: float) -> None:
        progress.start()
        progress.update(task, completed=fraction)

    try:
        yield update_progress
    finally:
        if progress.live.is_started:
            progress.stop()
