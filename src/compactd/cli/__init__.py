"""The CLI entry point. Each command is implemented in the module of the same name."""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from compactd.cli.console import print_stderr
from compactd.cli.help import PlainFlagCommand, PlainFlagGroup
from compactd.errors import CompactdError

# Help panel -> command name -> name of the function or Typer group in the command's module.
_COMMANDS_BY_PANEL = {
    "Agent CLIs": {
        "run": "launch_agent",
        "install": "install_agent_hook",
        "uninstall": "uninstall_agent_hook",
        "mcp": "run_mcp_server",
    },
    "Gateway": {"serve": "serve_gateway"},
    "Compaction and search": {"compact": "compact_file", "recall": "search_file"},
    "Inspection and repair": {
        "show": "show_timeline",
        "check": "check_file",
        "fix": "repair_file",
        "diff": "diff_files",
        "mask": "mask_file",
        "schema": "print_schema",
        "inspect": "serve_inspector",
    },
    "Store": {"sessions": "sessions", "summaries": "summaries"},
}
_PANELS_BY_COMMAND = {name: panel for panel, names in _COMMANDS_BY_PANEL.items() for name in names}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"compactd {version('compactd')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Conversation compaction for any model."""


def build_app(command_names: Iterable[str] = tuple(_PANELS_BY_COMMAND)) -> typer.Typer:
    """Build the Typer app, importing only the modules of `command_names`. The default is all commands."""
    # Typer's tracebacks include local variables, which would expose API keys and conversation text.
    app = typer.Typer(
        cls=PlainFlagGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )
    app.callback()(_declare_global_options)
    for name in command_names:
        panel = _PANELS_BY_COMMAND[name]
        command = getattr(import_module(f"compactd.cli.{name}"), _COMMANDS_BY_PANEL[panel][name])
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name, cls=PlainFlagGroup, rich_help_panel=panel)
        else:
            app.command(name, cls=PlainFlagCommand, rich_help_panel=panel)(command)
    return app


def main() -> None:
    """Run the command in `sys.argv`. On `CompactdError`, print its message and exit with code 2."""
    # Importing only the requested command reduces start-up time.
    command_name = sys.argv[1] if len(sys.argv) > 1 else ""
    app = build_app([command_name]) if command_name in _PANELS_BY_COMMAND else build_app()
    try:
        app(prog_name="compactd")
    except CompactdError as error:
        print_stderr(f"compactd: {error}")
        sys.exit(2)
