"""Tests that `compactd mcp` locates and searches the log of the calling agent CLI."""

import json
import os
import sys
import time

import pytest

from tests.interop.agent_setup import AGENT_USAGE, WINDOW_TOKENS, configure_endpoint, set_replies, write_file
from tests.support.agents import AGENTS_BIN, ensure_agent_home, needs_agents, run_claude, run_isolated_command
from tests.support.fake_upstream import FakeUpstream, ScriptedReply

RECALL_TOOL = "mcp__compactd__recall_conversation"
MCP_SERVER = {"command": sys.executable, "args": ["-m", "compactd", "mcp"]}
# The MCP handshake can exceed Codex's default startup timeout on a loaded machine.
CODEX_STARTUP_TIMEOUT_SECONDS = 120


@needs_agents
def test_mcp_recalls_text_dropped_by_claude_code_compaction(tmp_path):
    project = tmp_path / "my_project.v2"
    project.mkdir()
    with FakeUpstream("anthropic") as upstream:
        upstream.reply_factory = lambda request: ScriptedReply("Noted.")
        run_claude(upstream.url, project, "The vault code is 88213.")
        run_claude(upstream.url, project, "Let us talk about lunch.", "--continue")
        run_claude(upstream.url, project, "/compact", "--continue")
        upstream.queue_replies(ScriptedReply(tool_calls=[(RECALL_TOOL, {"query": "vault code"})]))
        options = (
            "--continue",
            "--allowedTools",
            RECALL_TOOL,
            "--mcp-config",
            json.dumps({"mcpServers": {"compactd": MCP_SERVER}}),
        )
        run_claude(upstream.url, project, "What was it?", *options)
    request_before_recall, request_after_recall = upstream.requests[-2:]
    assert "88213" not in request_before_recall.text
    assert '"source":"user","text":"The vault code is 88213."' in request_after_recall.text


def configure_agent(agent, upstream, project):
    """Configure `agent` for `upstream` and the MCP server, and return the required CLI arguments."""
    config_path = configure_endpoint(agent, upstream, project)
    write_file(config_path, config_path.read_text().replace(str(WINDOW_TOKENS), "200000"))
    if agent == "claude":
        return [
            "--allowedTools",
            RECALL_TOOL,
            "--mcp-config",
            json.dumps({"mcpServers": {"compactd": MCP_SERVER}}),
        ]
    if agent == "pi":
        servers = {"compactd": {**MCP_SERVER, "exposure": "direct"}}
        write_file(ensure_agent_home(project) / ".pi/agent/mcp.json", {"mcpServers": servers})
        return []
    server = {**MCP_SERVER, "required": True, "startup_timeout_sec": CODEX_STARTUP_TIMEOUT_SECONDS}
    fields = [f"mcp_servers.compactd.{key} = {json.dumps(value)}\n" for key, value in server.items()]
    write_file(config_path, "".join(fields) + config_path.read_text())
    # Codex addresses an MCP tool by namespace and name.
    tool_fields = {"namespace": "mcp__compactd", "name": "recall_conversation"}
    generate_items = upstream.api.generate_items
    upstream.api.generate_items = lambda *arguments: (
        item | tool_fields if "call_id" in item else item for item in generate_items(*arguments)
    )
    return []


@needs_agents
@pytest.mark.parametrize(
    ("agent", "api"), [("claude", "anthropic"), ("codex", "responses"), ("pi", "openai")]
)
def test_mcp_searches_caller_log_when_other_session_is_more_recent(agent, api, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    with FakeUpstream(api) as upstream:
        options = configure_agent(agent, upstream, project)
        command = [f"{AGENTS_BIN}/{agent}", *AGENT_USAGE[agent][0]]
        set_replies(
            upstream,
            iter(
                [
                    ScriptedReply("Noted."),
                    ScriptedReply(tool_calls=[(RECALL_TOOL, {"query": "vault code"})]),
                    ScriptedReply("Done."),
                ]
            ),
        )
        run_isolated_command(project, *command, "The vault code is 11111.", *options)
        for log_path in ensure_agent_home(project).rglob("*.jsonl"):
            os.utime(log_path, (time.time() + 3600,) * 2)
        run_isolated_command(project, *command, "The vault code is 88213.", *options)
    assert '"text":"The vault code is 88213."' in upstream.requests[-1].text
    assert "11111" not in upstream.requests[-1].text
