"""Generate docs/reference/cli.md from the Typer app.

The page is rendered from parameter attributes, since Typer's help format differs between versions.
"""

import inspect
from collections.abc import Iterator
from typing import Any, get_type_hints

from typer.main import get_command

from compactd.cli import build_app
from compactd.runtime.settings import Settings
from scripts.reference_page import ReferencePage, format_table

_INTRODUCTION = """\
# CLI reference

Every command accepts `--help`. An option takes precedence over its environment variable. The variable of a
repeatable option is a comma-separated list, and that of a flag is `true` or `false`."""

# In these commands, an option named after a `Settings` field defaults to its environment variable.
_SETTINGS_COMMANDS = {"run", "serve", "compact", "sessions", "summaries"}
_OPTIONS_WITHOUT_ENV_VAR = {("compact", "keep_turns")}


def _render_blocks() -> Iterator[str]:
    yield _INTRODUCTION
    yield from _render_command(get_command(build_app()), ["compactd"])


def _render_command(command: Any, path: list[str]) -> Iterator[str]:
    """Yield the Markdown blocks for `command`, which is invoked as `path`, and for its subcommands."""
    subcommands = getattr(command, "commands", {})
    yield f"{'#' * max(2, len(path))} {' '.join(path)}"
    yield f"```text\n{_format_usage(command, path)}\n```"
    yield inspect.cleandoc(command.help)
    if command.params:
        rows = [_build_parameter_row(command, parameter, path) for parameter in command.params]
        yield format_table(["Argument or option", "Description", "Default", "Environment variable"], rows)
    if subcommands:
        rows = [_build_command_row(subcommand, [*path, name]) for name, subcommand in subcommands.items()]
        yield format_table(["Command", "Description"], rows)
    for name, subcommand in subcommands.items():
        yield from _render_command(subcommand, [*path, name])


def _format_usage(command: Any, path: list[str]) -> str:
    words = list(path)
    if not all(map(_is_argument, command.params)):
        words.append("[OPTIONS]")
    for argument in filter(_is_argument, command.params):
        metavar = argument.metavar if argument.nargs == 1 else f"{argument.metavar}..."
        words.append(metavar if argument.required else f"[{metavar}]")
    if hasattr(command, "commands"):
        words.append("COMMAND")
    return " ".join(words)


def _build_command_row(command: Any, path: list[str]) -> list[str]:
    return [f"[`{path[-1]}`](#{'-'.join(path)})", inspect.cleandoc(command.help).splitlines()[0]]


def _build_parameter_row(command: Any, parameter: Any, path: list[str]) -> list[str]:
    return [
        _format_names(parameter),
        _get_help_text(command, parameter),
        _format_default(parameter),
        _format_env_var(parameter, path),
    ]


def _get_help_text(command: Any, parameter: Any) -> str:
    # With Typer 0.19 and Click 8.5 an argument's `help` attribute is None, so read the annotation instead.
    annotation = get_type_hints(command.callback, include_extras=True)[parameter.name]
    help_text: str | None = annotation.__metadata__[0].help
    if not help_text:
        raise ValueError(f"Parameter {parameter.name!r} of command {command.name!r} has no help text.")
    return help_text


def _format_names(parameter: Any) -> str:
    if _is_argument(parameter):
        return f"`{parameter.metavar}`"
    suffix = "" if parameter.is_flag else f" {parameter.metavar}"
    return ", ".join(f"`{name}{suffix}`" for name in [*parameter.opts, *parameter.secondary_opts])


def _format_default(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    if isinstance(parameter.default, bool):
        return "on" if parameter.default else "off"
    return "" if parameter.default is None else str(parameter.default)


def _format_env_var(parameter: Any, path: list[str]) -> str:
    has_env_var = (
        parameter.name in Settings.__struct_fields__
        and path[1] in _SETTINGS_COMMANDS
        and (path[1], parameter.name) not in _OPTIONS_WITHOUT_ENV_VAR
    )
    return f"`COMPACTD_{parameter.name.upper()}`" if has_env_var else ""


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


PAGE = ReferencePage("cli", _render_blocks)

if __name__ == "__main__":
    PAGE.write()
