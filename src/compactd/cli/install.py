"""The `compactd install` command."""

from importlib import import_module
from typing import Annotated, Literal

from typer import Argument

from compactd.agents.installation import install_hook
from compactd.cli.console import print_stderr

HookAgent = Annotated[Literal["claude", "pi"], Argument(metavar="AGENT", help="Agent CLI: claude or pi.")]


def install_agent_hook(agent: HookAgent) -> None:
    """Install a hook that compacts an agent CLI's history with the record.

    The hook requires no gateway.
    """
    module = import_module(f"compactd.agents.{agent}")
    directory = module.get_hook_directory()
    change = install_hook(directory, module.build_hook_files())
    if change.has_changed:
        print_stderr(f"Installed in {directory}. It takes effect when {agent} next starts.")
    else:
        print_stderr(f"Already installed in {directory}.")
    report_user_paths(change.user_paths)


def report_user_paths(user_paths: list[str]) -> None:
    """Print `user_paths`, the files preserved in the hook's directory, if there are any."""
    if user_paths:
        print_stderr(f"Preserved files that compactd did not install: {', '.join(map(repr, user_paths))}.")
