"""The `compactd summaries` commands, which read the summaries cached by `--auto` and `--ahead`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from compactd.cli.console import format_single_line, print_stderr, write_output
from compactd.cli.help import PlainFlagCommand
from compactd.cli.sessions import Store
from compactd.errors import CompactdError
from compactd.history.messages import Json, format_json
from compactd.history.token_estimates import estimate_text_size

summaries = typer.Typer(help="List and print the summaries cached by the gateway.", no_args_is_help=True)

_ID_LENGTH_CHARS = 12
_EMPTY_STORE_MESSAGE = (
    "The store has no summaries. They are created by `run` and `serve --auto`, "
    "and expire 24 hours after their last use."
)


def _load_summaries(store: str | None) -> list[Json]:
    """Return the unexpired summaries in `store`, latest first."""
    from compactd.engine.summary.entries import InUseEntry
    from compactd.runtime.settings import Settings
    from compactd.runtime.store_location import is_store_file_missing, resolve_store_location
    from compactd.store.database import parse_store_url
    from compactd.store.summary_table import list_stored_summaries

    settings = Settings.from_options_and_env({"store": store}, ("store",))
    location = resolve_store_location(settings.store or None, must_exist=True)
    if is_store_file_missing(location):
        return []
    return [
        {
            "id": entry.key[:_ID_LENGTH_CHARS],
            "written": datetime.fromtimestamp(entry.origin.written, UTC).replace(microsecond=0),
            "state": "given" if isinstance(entry, InUseEntry) else "ahead",
            "model": entry.origin.model,
            "messages": entry.origin.messages,
            "tokens": estimate_text_size(entry.summary).total,
            "summary": entry.summary,
        }
        for entry in list_stored_summaries(parse_store_url(location))
        if entry.origin
    ]


@summaries.command("list", cls=PlainFlagCommand)
def list_summaries(
    store: Store = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, including the summary text.")] = False,
) -> None:
    """List cached summaries, latest first."""
    entries = _load_summaries(store)
    if as_json:
        write_output(format_json(entries))
    elif entries:
        row_format = "{id:<12}  {written:%Y-%m-%d %H:%M:%S}  {state:<5}  {messages:>8}  {tokens:>6}  "
        heading = f"{'ID':<12}  {'WRITTEN (UTC)':<19}  STATE  MESSAGES  TOKENS  MODEL"
        write_output(
            "\n".join(
                [
                    heading,
                    *(row_format.format(**entry) + format_single_line(entry["model"]) for entry in entries),
                ]
            )
        )
    else:
        print_stderr(_EMPTY_STORE_MESSAGE)


@summaries.command("show", cls=PlainFlagCommand)
def show_summary(
    id_prefix: Annotated[
        str | None,
        typer.Argument(
            metavar="ID", help="Summary ID or ID prefix.", show_default="the latest summary sent to a model"
        ),
    ] = None,
    store: Store = None,
) -> None:
    """Print the text of a cached summary."""
    entries = _load_summaries(store)
    if id_prefix is None:
        matches = sorted(entries, key=lambda entry: entry["state"] != "given")[:1]
    else:
        matches = [entry for entry in entries if entry["id"].startswith(id_prefix.lower())]
    if not entries:
        raise CompactdError(_EMPTY_STORE_MESSAGE)
    if not matches:
        raise CompactdError(f"No summary matches ID prefix {id_prefix!r}. See `compactd summaries list`.")
    if len(matches) > 1:
        raise CompactdError(f"ID prefix {id_prefix!r} matches {len(matches)} summaries. Use a longer prefix.")
    write_output(matches[0]["summary"])
