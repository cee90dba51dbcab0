"""The `compactd run` command."""

import inspect
import signal
import sys
from contextlib import suppress
from typing import Annotated, Literal

from typer import Argument

from compactd.agents.runner import get_log_path, run_agent
from compactd.cli.console import print_stderr
from compactd.cli.serve import serve_gateway
from compactd.runtime.settings import Settings

# These options of `serve` are not configurable for a private gateway.
_PRIVATE_GATEWAY_SETTINGS = {"host": "127.0.0.1", "port": 0, "workers": 1, "auto": True, "allow_host": ()}


def launch_agent(
    agent: Annotated[
        Literal["claude", "codex", "pi", "opencode"],
        Argument(metavar="AGENT", help="Agent CLI: claude, codex, pi or opencode."),
    ],
    arguments: Annotated[
        list[str] | None, Argument(metavar="ARGS", help="Arguments for the agent CLI, after --.")
    ] = None,
    **options: object,
) -> None:
    """Run an agent CLI through a private gateway that compacts its conversation.

    Without --upstream, the agent uses its configured endpoint and credentials.
    """
    setting_values = {name: None if value in ((), []) else value for name, value in options.items()}
    result = run_agent(
        agent, arguments or [], Settings.from_options_and_env(setting_values | _PRIVATE_GATEWAY_SETTINGS)
    )
    # The terminal may have closed.
    with suppress(OSError):
        print_stderr(f"compactd: {_format_run_report(agent, result.totals)}")
    if result.exit_code < 0:
        # A shell aborts a script only if this process is also terminated by the signal.
        with suppress(OSError):
            signal.signal(-result.exit_code, signal.SIG_DFL)
        signal.raise_signal(-result.exit_code)
    sys.exit(result.exit_code)


def _format_run_report(agent: str, totals: dict[str, int] | None) -> str:
    if totals is None:
        return f"the gateway crashed, so the agent was terminated. See {get_log_path()}."
    if not totals.get("requests"):
        return "no request passed through the gateway."
    if not (compaction_count := totals.get("compactions")):
        return "nothing was compacted."
    count_text = "once" if compaction_count == 1 else f"{compaction_count} times"
    saved_tokens = totals.get("tokens_saved", 0)
    return (
        f"compacted {count_text}, saving about {saved_tokens:,} tokens. "
        f"Resume through `compactd run {agent}`."
    )


def _inherit_serve_options() -> None:
    """Replace `**options` in the signature of `launch_agent` with the Typer options of `serve_gateway`."""
    run_parameters = list(inspect.signature(launch_agent).parameters.values())[:-1]
    serve_parameters = [
        parameter
        for parameter in inspect.signature(serve_gateway).parameters.values()
        if parameter.name not in ("context", *_PRIVATE_GATEWAY_SETTINGS)
    ]
    vars(launch_agent)["__signature__"] = inspect.Signature([*run_parameters, *serve_parameters])
    launch_agent.__annotations__ |= {parameter.name: parameter.annotation for parameter in serve_parameters}


_inherit_serve_options()
