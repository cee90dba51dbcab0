"""The `compactd inspect` command."""

from pathlib import Path
from threading import Thread
from typing import Annotated

import typer

from compactd.cli.arguments import Betas, load_conversation
from compactd.history.betas import parse_betas
from compactd.runtime.keys import load_signer


def serve_inspector(
    file: Annotated[str | None, typer.Argument(metavar="FILE", help="Conversation file to open.")] = None,
    after: Annotated[
        str | None, typer.Argument(metavar="AFTER", help="Compacted conversation to compare with FILE.")
    ] = None,
    beta: Betas = None,
    port: Annotated[
        int,
        typer.Option(min=0, max=65535, metavar="PORT", help="Port to listen on. 0 selects an unused port."),
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open the inspector in the default browser.")] = True,
) -> None:
    """View, validate and compare conversations in a browser.

    The inspector listens on 127.0.0.1 and sends no data to other hosts.
    """
    import webbrowser

    from compactd.inspector.app import create_inspector_app
    from compactd.inspector.documents import OpenDocuments
    from compactd.runtime import asgi_server

    documents = OpenDocuments(load_signer(), parse_betas(beta or ()))
    file_names = [name for name in (file, after) if name is not None]
    document_ids = [
        documents.add_document(
            "stdin" if name == "-" else _get_display_name(name), load_conversation(name)
        ).id
        for name in file_names
    ]
    listener, url = asgi_server.create_listener("127.0.0.1", port)
    page_url = f"{url}/#{','.join(document_ids)}".rstrip("#")
    typer.echo(f"The inspector is at {page_url}\nPress Ctrl+C to stop it.")
    if browser:
        # A text-mode browser blocks until it is closed, which would prevent the server from starting.
        Thread(target=webbrowser.open, args=[page_url], daemon=True).start()
    asgi_server.serve_app(lambda: create_inspector_app(documents), listener)


def _get_display_name(name: str) -> str:
    """Return the base name of the path `name`, with invalid Unicode replaced."""
    return Path(name).name.encode(errors="replace").decode()
