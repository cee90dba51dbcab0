"""Process management for `compactd run`: a foreground agent CLI and its private gateway."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO

import msgspec

from compactd.agents.launch import GatewayAddress, Launch, build_python_command
from compactd.errors import CompactdError
from compactd.history.messages import omit_keys
from compactd.runtime import keys
from compactd.runtime.agent_lifetime import PortLease, terminate_process
from compactd.runtime.settings import Settings, parse_comma_list

_MAX_LOG_BYTES = 1_000_000
_FORWARDED_SIGNALS = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# The agent executes model-generated commands and needs none of these secrets.
_SECRET_ENV_VARS = ("COMPACTD_UPSTREAM_KEY", "COMPACTD_SIGNING_KEYS", "COMPACTD_API_KEYS")


@dataclass(frozen=True, slots=True)
class RunResult:
    """The exit code of an agent CLI and the counters of its gateway."""

    exit_code: int
    """The agent's exit code, or the negated number of the signal that terminated it."""
    totals: dict[str, int] | None
    """The gateway's counters, or None if it crashed."""


def get_log_path() -> Path:
    """Return the path of the gateway's log file. The agent CLI has exclusive use of the terminal."""
    return keys.get_home_directory() / "run.log"


def run_agent(name: str, arguments: list[str], settings: Settings) -> RunResult:
    """Run the agent CLI `name` from PATH with `arguments`, through a gateway configured by `settings`."""
    if not (executable := shutil.which(name)):
        raise CompactdError(f"Executable `{name}` was not found on PATH. Install it first.")
    token = secrets.token_hex(32)
    with (
        tempfile.TemporaryDirectory(prefix="compactd-run-") as directory,
        PortLease() as lease,
        _start_gateway(lease) as gateway,
    ):
        assert gateway.stdin and gateway.stdout
        startup_request = {
            "token": token,
            "settings": msgspec.to_builtins(settings),
            "lease_fds": lease.gateway_fds,
        }
        print(json.dumps(startup_request), file=gateway.stdin, flush=True)
        startup_response = json.loads(gateway.stdout.readline() or "{}")
        if "url" not in startup_response:
            raise CompactdError(
                startup_response.get("error", f"The gateway failed to start. See {get_log_path()}.")
            )
        address = GatewayAddress(startup_response["url"], token, settings, Path(directory))
        launch: Launch = import_module(f"compactd.agents.{name}").build_launch_config(address, arguments)
        lease.include_process_group()
        try:
            agent = _start_agent([executable, *launch.arguments], _build_agent_env(launch), lease)
        except OSError as error:
            lease.exclude_parent_process_group()
            raise CompactdError(f"Cannot run {executable}: {error.strerror}.") from error
        _send_line(gateway.stdin, str(agent.pid))
        threading.Thread(target=_terminate_on_gateway_exit, args=(gateway, agent), daemon=True).start()
        exit_code = _wait_for_exit(agent)
        # A wrapper that exits normally has waited for its child. One that was terminated may not have.
        if exit_code >= 0 and gateway.returncode is None:
            lease.exclude_parent_process_group()
        _send_line(gateway.stdin, "")
        gateway.stdin.close()
        return RunResult(exit_code, json.loads(gateway.stdout.readline() or "null"))


def _send_line(gateway_stdin: IO[str], line: str) -> None:
    """Write `line` unbuffered, so that closing `gateway_stdin` cannot fail if the gateway has exited."""
    with suppress(OSError):
        os.write(gateway_stdin.fileno(), f"{line}\n".encode())


def _start_gateway(lease: PortLease) -> "subprocess.Popen[str]":
    path = get_log_path()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        with path.open("w" if path.stat().st_size > _MAX_LOG_BYTES else "a") as log:
            return subprocess.Popen(
                build_python_command("compactd.gateway.private"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                pass_fds=lease.gateway_fds,
                env=omit_keys(dict(os.environ), "COMPACTD_API_KEYS"),
                # Ctrl-C and Ctrl-Z must reach only the agent.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
    except OSError as error:
        raise CompactdError(f"Cannot write {path}: {error.strerror}. Set COMPACTD_HOME.") from error


def _build_agent_env(launch: Launch) -> dict[str, str]:
    env = omit_keys(dict(os.environ), *_SECRET_ENV_VARS) | launch.env
    # A proxy could not reach the gateway, and must not receive its token.
    no_proxy_hosts = parse_comma_list(env.get("no_proxy") or env.get("NO_PROXY", ""))
    if no_proxy_hosts != ["*"]:
        env["no_proxy"] = env["NO_PROXY"] = ",".join([*no_proxy_hosts, "127.0.0.1"])
    return env


def _terminate_on_gateway_exit(gateway: "subprocess.Popen[str]", agent: "subprocess.Popen[bytes]") -> None:
    """Terminate `agent` if `gateway` exits first, since its requests would get no response."""
    gateway.wait()
    if agent.returncode is None:
        terminate_process(agent.pid)


def _is_in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _start_agent(command: list[str], env: dict[str, str], lease: PortLease) -> "subprocess.Popen[bytes]":
    """Start `command`, and forward signals to it, including those that arrive while it starts."""

    def forward_signal(signal_number: int, _frame: object) -> None:
        # The terminal already sent these to the agent, and a duplicate SIGINT would make it exit.
        if not (signal.Signals(signal_number).name in ("SIGINT", "SIGQUIT") and _is_in_foreground()):
            with suppress(ProcessLookupError):
                os.kill(agent.pid, signal_number)

    signal_numbers = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    pending_signals: list[int] = []
    for signal_number in signal_numbers:
        # The agent must inherit an ignored signal, as under `nohup`.
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, lambda number, _frame: pending_signals.append(number))
    agent = subprocess.Popen(command, env=env, pass_fds=lease.agent_fds)
    for signal_number in signal_numbers:
        signal.signal(signal_number, forward_signal)
    for signal_number in pending_signals:
        agent.send_signal(signal_number)
    return agent


def _wait_for_exit(agent: "subprocess.Popen[bytes]") -> int:
    if sys.platform != "win32":
        with suppress(ChildProcessError):
            while os.WIFSTOPPED(wait_status := os.waitpid(agent.pid, os.WUNTRACED)[1]):
                # An agent in raw mode may suspend only itself on Ctrl-Z, but the shell waits on this process.
                if _is_in_foreground():
                    signal.raise_signal(signal.SIGTSTP)
            agent.returncode = os.waitstatus_to_exitcode(wait_status)
    return agent.wait()
