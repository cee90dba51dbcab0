"""The `compactd recall` command."""

from typing import Annotated

import typer

from compactd.cli.arguments import AsJson, File, load_conversation
from compactd.cli.console import print_lines, print_stderr, write_output
from compactd.history.messages import format_json
from compactd.runtime.recall_function import build_search_index
from compactd.search import DEFAULT_BUDGET, find_passages

Budget = Annotated[
    int, typer.Option(metavar="TOKENS", min=1, help="Maximum total size of a search's results.")
]


def search_file(
    file: File,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="Keywords or a question to search for.")],
    budget: Budget = DEFAULT_BUDGET,
    as_json: AsJson = False,
) -> None:
    """Search a conversation, including messages removed by compaction.

    Exits with code 1 if no passage matches.
    """
    passages = find_passages(build_search_index(load_conversation(file, whole_log=True)), query, budget)
    if as_json:
        write_output(format_json(passages))
    elif passages:
        # The line prefix prevents quoted text from being mistaken for a heading.
        lines = []
        for passage in passages:
            lines += [[], [(f"message {passage.message}, {passage.source}", "bold")]]
            lines += [[("│ ", "dim"), (line, "")] for line in passage.text.splitlines()]
        print_lines(lines[1:])
    if not passages:
        print_stderr("No passage matches the query. Try different keywords or a larger --budget.")
        raise typer.Exit(1)
