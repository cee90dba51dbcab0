"""Tests that pi and opencode connect to the gateway with the documented configuration files."""

import re
from pathlib import Path

import pytest

from tests.support.agents import AGENTS_BIN, ensure_agent_home, needs_agents, run_isolated_command
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import start_gateway

CLIENTS_GUIDE = (Path(__file__).parents[2] / "docs/guides/clients.md").read_text(encoding="utf-8")


@needs_agents
@pytest.mark.parametrize(("agent", "argument"), [("pi", "--print"), ("opencode", "run")])
def test_documented_config_routes_agent_through_gateway(agent, argument, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, "--auto", "--model", "test-model") as gateway,
    ):
        upstream.extra_fields = {"store"}
        upstream.reply_factory = lambda _request: ScriptedReply("Through the gateway.")
        for name, text in re.findall(r"^In `~/(\S+)`:\n\n```json\n(.*?)^```", CLIENTS_GUIDE, re.S | re.M):
            path = ensure_agent_home(project) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace("http://127.0.0.1:8787", gateway.url))
        result = run_isolated_command(project, f"{AGENTS_BIN}/{agent}", argument, "Hello.")
        assert "Through the gateway." in result.stdout
