"""Tests for `compactd run`, with a shell script as a fake agent CLI."""

import json
import os
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import httpx2
import pytest

from compactd.agents import claude, codex
from compactd.agents.launch import GatewayAddress
from compactd.errors import CompactdError
from compactd.runtime.settings import Settings
from tests.support.agents import needs_agents
from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import wait_until
from tests.support.processes import ForkedProcess, run_compactd

# Writes its PID, environment variables and arguments to a file, then runs until it is terminated.
FAKE_AGENT_SCRIPT = """#!/bin/sh
trap 'exit 7' TERM
printf '%s\\n' "$$" "$ANTHROPIC_BASE_URL" "$ANTHROPIC_CUSTOM_HEADERS" "$*$COMPACTD_UPSTREAM_KEY" > launch.tmp
/bin/mv launch.tmp launch.txt
while :; do /bin/sleep 0.05; done
"""
REQUEST_BODY = {"model": "test-model", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def run_env(tmp_path):
    (tmp_path / "bin").mkdir()
    return {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path / "home")}


def write_executable(tmp_path, name, text):
    (tmp_path / "bin" / name).write_text(text)
    (tmp_path / "bin" / name).chmod(0o700)


def start_new_session():
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under `nohup`, the tests inherit an ignored signal.


class RunProcess:
    """A `compactd run claude` process, with the launch parameters that the fake agent received."""

    def __init__(self, tmp_path, env, *options):
        write_executable(tmp_path, "claude", FAKE_AGENT_SCRIPT)
        self.log_path = tmp_path / "log"
        command = ["-m", "compactd", "run", "claude", *options, "--", "--model", "x"]
        self.process = ForkedProcess(
            command, [os.devnull, self.log_path, self.log_path], env, tmp_path, start_new_session
        )
        wait_until((tmp_path / "launch.txt").exists)
        pid, self.url, *headers, self.arguments = (tmp_path / "launch.txt").read_text().splitlines()
        self.agent_pid = int(pid)
        self.headers = dict(line.split(": ") for line in headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait(30)

    def is_listening(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", urlsplit(self.url).port)) == 0


def test_run_requires_gateway_token_and_returns_agent_exit_code(tmp_path, run_env):
    run_env["COMPACTD_UPSTREAM_KEY"] = "server-key"
    with FakeUpstream("openai") as upstream, RunProcess(tmp_path, run_env, "--upstream", upstream.url) as run:
        with httpx2.Client(base_url=run.url, trust_env=False, verify=False) as client:
            for invalid_headers in ({}, {"compactd-token": "guess"}, {"x-api-key": "unused"}):
                assert (
                    client.post("/v1/messages", json=REQUEST_BODY, headers=invalid_headers).status_code == 403
                )
                assert client.get("/metrics", headers=invalid_headers).status_code == 403
            assert not upstream.requests
            valid_headers = run.headers | {"x-api-key": "login"}
            assert client.post("/v1/messages", json=REQUEST_BODY, headers=valid_headers).is_success
        assert upstream.requests[0].headers["authorization"] == "Bearer server-key"
        assert run.arguments.endswith("--model x")
        assert run.headers["compactd-token"] not in run.arguments
    assert run.process.poll() == 7
    wait_until(lambda: not run.is_listening())
    assert run.log_path.read_text() == "compactd: nothing was compacted.\n"
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "home").rglob("compactd*"))


# These tests each start an interpreter for the gateway, so they run only in the full suite.
@needs_agents
def test_run_exits_with_signal_that_terminated_agent(tmp_path, run_env):
    with FakeUpstream("openai") as upstream, RunProcess(tmp_path, run_env, "--upstream", upstream.url) as run:
        run.process.send_signal(signal.SIGHUP)
        assert run.process.wait(30) == -signal.SIGHUP
    assert run.log_path.read_text() == "compactd: no request passed through the gateway.\n"


@needs_agents
def test_run_terminates_agent_when_gateway_crashes(tmp_path, run_env):
    with FakeUpstream("openai") as upstream, RunProcess(tmp_path, run_env, "--upstream", upstream.url) as run:
        child_pids = subprocess.check_output(["pgrep", "-P", str(run.process.pid)]).split()
        (gateway_pid,) = {int(pid) for pid in child_pids} - {run.agent_pid}
        assert os.getsid(gateway_pid) != os.getsid(run.agent_pid)
        os.kill(gateway_pid, signal.SIGKILL)
        assert run.process.wait(30) == 7
    assert "the gateway crashed" in run.log_path.read_text()


@needs_agents
def test_run_proxies_other_requests_to_agent_endpoint_unchanged(tmp_path, run_env):
    with (
        FakeUpstream("anthropic") as upstream,
        RunProcess(tmp_path, run_env | {"ANTHROPIC_BASE_URL": upstream.url}) as run,
    ):
        headers = run.headers | {"anthropic-version": "2023-06-01"}
        with httpx2.Client(headers=headers, trust_env=False, verify=False) as client:
            assert client.get(f"{run.url}/v1/models").json() == client.get(f"{upstream.url}/v1/models").json()
            assert client.post(f"{run.url}/v1/search", json={"query": "x"}).text == "not found"
        assert upstream.probe_paths[-1] == "/v1/search"


def test_run_reports_missing_agent_executable(tmp_path, run_env):
    result = run_compactd("run", "pi", env=run_env, cwd=tmp_path)
    assert result.returncode == 2
    assert "`pi` was not found on PATH" in result.stderr


@pytest.fixture
def gateway_address(tmp_path, run_env, monkeypatch):
    """A gateway address for `build_launch_config`. No test connects to it."""
    monkeypatch.setattr(os, "environ", run_env)
    monkeypatch.chdir(tmp_path)
    return GatewayAddress("http://127.0.0.1:1", "secret-of-this-run", Settings(), tmp_path)


def test_claude_build_launch_merges_user_settings(gateway_address, tmp_path):
    user_settings = {"model": "opus", "env": {"ANTHROPIC_BASE_URL": "https://llm.example", "A": "b"}}
    (tmp_path / "user.json").write_text(f"\ufeff{json.dumps(user_settings)}\r\n")
    launch = claude.build_launch_config(gateway_address, ["--settings=user.json", "-p", "--", "--settings"])
    assert launch.arguments[2:] == ["-p", "--", "--settings"]
    merged_settings = json.loads((tmp_path / launch.arguments[1]).read_text())
    assert merged_settings["model"] == "opus"
    assert merged_settings["env"]["A"] == "b"
    assert merged_settings["env"]["ANTHROPIC_BASE_URL"] == gateway_address.url
    assert "compactd-upstream: https://llm.example" in merged_settings["env"]["ANTHROPIC_CUSTOM_HEADERS"]


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ('{"env": {"ANTHROPIC_BASE_URL": "https://other.example"}}', "would send your credentials"),
        ('{"env": {"CLAUDE_CODE_USE_BEDROCK": 1}}', "cannot authenticate"),
        ('{"env": ', "not valid JSON"),
    ],
)
def test_claude_build_launch_rejects_unsafe_or_invalid_settings(
    settings, expected_error, gateway_address, tmp_path
):
    (tmp_path / ".claude").mkdir()
    (tmp_path / ".claude/settings.json").write_text(settings)
    with pytest.raises(CompactdError, match=expected_error):
        claude.build_launch_config(gateway_address, [])


@pytest.mark.parametrize(
    ("login", "arguments", "expected_endpoint"),
    [
        ("ChatGPT", [], "https://chatgpt.com/backend-api/codex"),
        ("an API key", [], "https://api.openai.com/v1"),
        ("ChatGPT", ["-c", "openai_base_url=https://eu.example/v1"], "https://eu.example/v1"),
        ("ChatGPT", ["exec", "-p", "work"], "https://work.example/v1"),
    ],
)
def test_codex_build_launch_preserves_configured_endpoint(
    login, arguments, expected_endpoint, gateway_address, tmp_path
):
    write_executable(tmp_path, "codex", f"#!/bin/sh\necho Logged in using {login} >&2\n")
    home = tmp_path / "home/.codex"
    home.mkdir(parents=True)
    (home / "config.toml").write_text('[model_providers.work]\nbase_url = "https://work.example/v1"')
    (home / "work.config.toml").write_text('model_provider = "work"')
    launch = codex.build_launch_config(gateway_address, arguments)
    assert any(expected_endpoint in value for value in launch.env.values())
    assert not any(gateway_address.token in argument for argument in launch.arguments)
