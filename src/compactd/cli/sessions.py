"""The `compactd sessions` commands, which manage the durable sessions in a store."""

from typing import TYPE_CHECKING, Annotated

import typer

from compactd.cli.arguments import Output
from compactd.cli.console import print_stderr, write_output
from compactd.cli.help import PlainFlagCommand
from compactd.history.messages import format_json

if TYPE_CHECKING:
    from compactd.sdk.session.session_store import SessionStore

sessions = typer.Typer(help="List, export and delete durable sessions.", no_args_is_help=True)

SessionId = Annotated[str, typer.Argument(metavar="ID", help="Session ID.")]
Store = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        help="PostgreSQL URL, or SQLite URL or file path. Overrides COMPACTD_STORE.",
        show_default="compactd.db in COMPACTD_HOME",
    ),
]


def _open_store(store: str | None) -> "SessionStore":
    from compactd.runtime.store_location import resolve_store_location
    from compactd.sdk.session.session_store import SessionStore

    return SessionStore(resolve_store_location(store, must_exist=True) if store else store)


@sessions.command("list", cls=PlainFlagCommand)
def list_sessions(
    store: Store = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """List sessions, most recently updated first."""
    session_infos = _open_store(store).list()
    if as_json:
        write_output(format_json(session_infos))
    elif session_infos:
        rows = [
            f"{info.updated:%Y-%m-%d %H:%M:%S}  {info.turns:>7}  {_escape_unprintable(info.id)}"
            for info in session_infos
        ]
        write_output("\n".join([f"{'UPDATED (UTC)':<19}  {'TURNS':>7}  ID", *rows]))
    else:
        print_stderr("The store has no sessions.")


def _escape_unprintable(text: str) -> str:
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


@sessions.command("export", cls=PlainFlagCommand)
def export_session(
    session_id: SessionId,
    store: Store = None,
    originals: Annotated[
        bool, typer.Option("--originals", help="Export all original messages instead of the summary.")
    ] = False,
    output: Output = None,
) -> None:
    """Export a session as a JSON snapshot."""
    write_output(format_json(_open_store(store).export(session_id, originals=originals)), output)


@sessions.command("delete", cls=PlainFlagCommand)
def delete_session(session_id: SessionId, store: Store = None) -> None:
    """Delete a session, including all its messages and summaries."""
    _open_store(store).delete(session_id)
    print_stderr("Deleted.")
