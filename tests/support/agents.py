"""Runs real agent CLIs with an empty environment, a new home directory and loopback access only."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.fake_upstream import FakeUpstream

AGENTS_BIN = os.environ.get("TEST_AGENTS_BIN")
COMPACTD_COMMAND = [sys.executable, "-m", "compactd"]

needs_agents = pytest.mark.skipif(not AGENTS_BIN, reason="needs .ci/setup/agents.sh")

_OPENCODE_DISABLED_FEATURES = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
_CODEX_CONFIG = """check_for_update_on_startup = false
sandbox_mode = "danger-full-access"
analytics.enabled = false
features.plugins = false
features.apps = false
"""


def ensure_agent_home(directory):
    """Return the home directory for agents that run in `directory`, creating it if necessary."""
    home = Path(directory).parent / "agent-home"
    if not home.exists():
        (home / ".codex").mkdir(parents=True)
        (home / ".codex/config.toml").write_text(_CODEX_CONFIG)
    return home


@contextmanager
def create_agent_env(directory, **extra_env):
    """Yield isolated environment variables, including `extra_env`, for an agent in `directory`."""
    # A fake upstream acts as the HTTPS proxy and rejects all non-loopback requests.
    with FakeUpstream("openai") as proxy:
        yield {
            "PATH": f"{AGENTS_BIN}:/usr/bin:/bin",
            "HOME": str(ensure_agent_home(directory)),
            "TMPDIR": str(Path(directory).parent),
            "HTTPS_PROXY": proxy.origin,
            "NO_PROXY": "127.0.0.1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "PI_OFFLINE": "1",
            "npm_config_offline": "true",
            **{f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_DISABLED_FEATURES},
            **extra_env,
        }


def run_isolated_command(directory, *command, **extra_env):
    """Run `command` in `directory`, assert exit code 0, and return the completed process."""
    with create_agent_env(directory, **extra_env) as env:
        process = subprocess.run(
            command,
            cwd=directory,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_claude(url, directory, *arguments, **extra_env):
    """Run Claude Code in `directory` against `url`, and return its stdout."""
    extra_env |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "ENABLE_TOOL_SEARCH": "true"}
    return run_isolated_command(directory, f"{AGENTS_BIN}/claude", "--print", *arguments, **extra_env).stdout
