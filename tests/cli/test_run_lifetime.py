"""Tests that the port of `compactd run` stays bound while the agent or one of its descendants is running."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest

from tests.support.agents import AGENTS_BIN, needs_agents
from tests.support.gateway import wait_until

# Each test starts several interpreters, so these tests run only in the full suite.
pytestmark = needs_agents

AGENT_SCRIPT = """
import json, os, signal, stat, sys, time
if "ignore-sigterm" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
socket_fds = [fd for fd in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{fd}")
              and stat.S_ISSOCK(os.fstat(int(fd)).st_mode)]
port = int(os.environ["ANTHROPIC_BASE_URL"].rpartition(":")[2])
with open("agent.tmp", "w") as file:
    json.dump({"pid": os.getpid(), "parent_pid": os.getppid(), "port": port, "socket_fds": socket_fds}, file)
os.rename("agent.tmp", "agent.json")
time.sleep(120)
"""
AGENT_COMMAND = [sys.executable, "agent.py"]
DIRECT_AGENT = f"#!{sys.executable}\n{AGENT_SCRIPT}"
WRAPPERS = {
    "node": f"#!{AGENTS_BIN}/node\n"
    f"require('child_process').spawn({json.dumps(sys.executable)}, ['agent.py'], {{stdio: 'inherit'}});",
    "closes_descriptors": f"#!{sys.executable}\nimport subprocess\nsubprocess.run({AGENT_COMMAND})",
    "starts_session": f"#!{sys.executable}\nimport subprocess\n"
    f"subprocess.run({AGENT_COMMAND}, close_fds=False, start_new_session=True)",
}


def list_processes(*options):
    return set(map(int, subprocess.run(["pgrep", *map(str, options)], capture_output=True).stdout.split()))


def is_process_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout.strip()
    return state[:1] not in (b"", b"Z")


def is_port_bindable(port):
    """Return whether `port` can be bound with both address reuse options set."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            assert error.errno == errno.EADDRINUSE
            return False
        return True


def kill_process_if_running(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


@contextmanager
def start_run_command(directory, executable_text, *agent_arguments, is_group_leader=True):
    (directory / "agent.py").write_text(AGENT_SCRIPT)
    (directory / "claude").write_text(executable_text)
    (directory / "claude").chmod(0o700)
    with ExitStack() as cleanup:
        launcher = subprocess.Popen(
            [sys.executable, "-m", "compactd", "run", "claude", "--", *agent_arguments],
            cwd=directory,
            env={"PATH": str(directory), "HOME": str(directory), "TMPDIR": str(directory)},
            stdin=subprocess.DEVNULL,
            start_new_session=is_group_leader,
        )
        cleanup.enter_context(launcher)
        cleanup.callback(launcher.kill)
        wait_until((directory / "agent.json").exists)
        agent = SimpleNamespace(**json.loads((directory / "agent.json").read_text()))
        cleanup.callback(kill_process_if_running, agent.pid)
        (gateway_pid,) = list_processes("-P", launcher.pid) - {agent.pid, agent.parent_pid}
        yield SimpleNamespace(launcher=launcher, gateway_pid=gateway_pid, agent=agent)


def kill_compactd(run, targets):
    """Kill all `targets` simultaneously, and wait until the launcher and the gateway have exited."""
    pids = [{"launcher": run.launcher.pid, "gateway": run.gateway_pid}[target] for target in targets]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, signal_number)

    def has_compactd_exited():
        can_bind_port = is_port_bindable(run.agent.port)
        assert not (can_bind_port and is_process_running(run.agent.pid))
        return run.launcher.poll() is not None and not is_process_running(run.gateway_pid)

    wait_until(has_compactd_exited)


def assert_port_is_bound_until_agent_exits(run):
    assert is_process_running(run.agent.pid)
    assert not is_port_bindable(run.agent.port)
    os.kill(run.agent.pid, signal.SIGKILL)
    wait_until(lambda: is_port_bindable(run.agent.port))


@pytest.mark.parametrize("sigterm_handling", ["default", "ignore-sigterm"])
@pytest.mark.parametrize("target", ["launcher", "gateway"])
def test_run_terminates_agent_when_one_process_is_killed(tmp_path, target, sigterm_handling):
    with start_run_command(tmp_path, DIRECT_AGENT, sigterm_handling) as run:
        kill_compactd(run, [target])
        assert not is_process_running(run.agent.pid)
        wait_until(lambda: is_port_bindable(run.agent.port))


def test_run_keeps_port_bound_when_both_processes_are_killed(tmp_path):
    with start_run_command(tmp_path, DIRECT_AGENT) as run:
        assert run.agent.socket_fds == []
        kill_compactd(run, ["launcher", "gateway"])
        assert_port_is_bound_until_agent_exits(run)


@pytest.mark.parametrize("targets", [["launcher"], ["gateway"], ["launcher", "gateway"], []], ids=str)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_run_keeps_port_bound_for_child_that_outlives_wrapper(tmp_path, wrapper, targets):
    with start_run_command(tmp_path, WRAPPERS[wrapper]) as run:
        if not targets:
            os.kill(run.agent.parent_pid, signal.SIGKILL)
        kill_compactd(run, targets)
        kill_process_if_running(run.agent.parent_pid)
        wait_until(lambda: not is_process_running(run.agent.parent_pid))
        assert_port_is_bound_until_agent_exits(run)


def test_run_releases_port_after_normal_exit_in_parent_process_group(tmp_path):
    with start_run_command(tmp_path, WRAPPERS["closes_descriptors"], is_group_leader=False) as run:
        os.kill(run.agent.pid, signal.SIGKILL)
        assert run.launcher.wait(30) == 0
        wait_until(lambda: is_port_bindable(run.agent.port))
