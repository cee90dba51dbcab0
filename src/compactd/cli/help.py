"""Typer command classes whose help lists a flag as `--json` instead of `--json <bool>`."""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class PlainFlagCommand(TyperCommand):
    """A Typer command whose boolean flags have no metavar."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _clear_flag_metavars(super().get_params(ctx))


class PlainFlagGroup(TyperGroup):
    """A Typer group whose boolean flags have no metavar."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _clear_flag_metavars(super().get_params(ctx))


def _clear_flag_metavars(parameters: list[Any]) -> list[Any]:
    # This runs on the built parameters, since Typer adds `--help` without a way to set its metavar.
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters
