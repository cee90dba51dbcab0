"""The `compactd uninstall` command."""

from importlib import import_module

from compactd.agents.installation import uninstall_hook
from compactd.cli.console import print_stderr
from compactd.cli.install import HookAgent, report_user_paths


def uninstall_agent_hook(agent: HookAgent) -> None:
    """Remove the hook that `compactd install` created."""
    module = import_module(f"compactd.agents.{agent}")
    directory = module.get_hook_directory()
    change = uninstall_hook(directory, module.build_hook_files())
    print_stderr(
        f"Removed the hook from {directory}."
        if change.has_changed
        else f"Nothing is installed in {directory}."
    )
    report_user_paths(change.user_paths)
