"""Arguments shared by the commands that read conversation files, and file loading."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from compactd.cli.console import print_stderr, read_input_file
from compactd.formats import Conversation, UnreadableFile, read_conversation

_GC_THRESHOLD_ALLOCATIONS = 1_000_000

File = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="Request body, snapshot, response, event stream, chat or agent log. Use - for stdin.",
    ),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="PATH", help="Write to PATH instead of stdout.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Betas = Annotated[
    list[str] | None,
    typer.Option("--beta", metavar="NAME", help="Value of the request's anthropic-beta header. Repeatable."),
]


def load_conversation(file: str, output: Path | None = None, *, whole_log: bool = False) -> Conversation:
    """Parse the conversation in `file`, which must differ from `output`, and print its notes to stderr."""
    # At the default threshold, garbage collection takes longer than parsing a large file.
    gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)
    source_name = "standard input" if file == "-" else file
    path = None if file == "-" else Path(file)
    try:
        conversation = read_conversation(read_input_file(file, output), path, whole_log=whole_log)
    except UnreadableFile as error:
        raise UnreadableFile(f"{source_name}: {error}") from None
    for note in conversation.notes:
        print_stderr(f"{source_name}: {note}")
    return conversation
