"""Tests for the help output and the lazy import of commands."""

import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from compactd.cli import build_app


def iter_commands(command, path=()):
    yield pytest.param(command, path, id=" ".join(path) or "root")
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_commands(subcommand, (*path, name))


@pytest.mark.parametrize(("command", "path"), list(iter_commands(get_command(build_app()))))
def test_help_shows_metavars_and_plain_flags(command, path):
    result = CliRunner().invoke(build_app(), [*path, "--help"])
    assert result.exit_code == 0
    assert "bool" not in result.output.lower()
    for parameter in command.params:
        assert parameter.metavar or getattr(parameter, "is_flag", False), parameter.name


def test_main_imports_only_requested_command():
    code = (
        "import atexit, sys; from compactd.cli import main; "
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    result = subprocess.run([sys.executable, "-c", code, "schema", "block"], capture_output=True, text=True)
    modules = result.stderr.split()
    command_modules = {f"compactd.cli.{name}" for name in get_command(build_app()).commands}
    assert command_modules.intersection(modules) == {"compactd.cli.schema"}
