"""The `compactd fix` command."""

from typing import Annotated

import typer

from compactd.checks import repair
from compactd.cli.arguments import Betas, File, Output, load_conversation
from compactd.cli.console import format_single_line, print_stderr, write_output
from compactd.history.betas import parse_betas
from compactd.history.messages import format_json
from compactd.runtime.keys import load_signer


def repair_file(
    file: File,
    summarized: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Remove the first N messages, which the compaction block summarizes."
        ),
    ] = 0,
    beta: Betas = None,
    output: Output = None,
) -> None:
    """Repair a conversation and print it as JSON.

    Lists each change on stderr, and never modifies signed fields. Exits with code 1 if a problem remains.
    """
    result = repair.repair_conversation(
        load_conversation(file, output), load_signer(), parse_betas(beta or ()), summarized
    )
    write_output(format_json(result.value), output)
    print_stderr("\n".join(map(format_single_line, result.format_report())))
    raise typer.Exit(1 if result.remaining_problems else 0)
