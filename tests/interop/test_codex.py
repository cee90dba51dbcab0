"""Tests that the real Codex CLI compacts through the gateway with the documented configuration."""

import re
from pathlib import Path

import pytest

from tests.support.agents import (
    AGENTS_BIN,
    COMPACTD_COMMAND,
    ensure_agent_home,
    needs_agents,
    run_isolated_command,
)
from tests.support.fake_responses import reject_output_limit
from tests.support.fake_upstream import FakeUpstream, ScriptedError, ScriptedReply
from tests.support.gateway import start_gateway
from tests.support.messages import make_filler_text

pytestmark = needs_agents

CLIENTS_GUIDE = (Path(__file__).parents[2] / "docs/guides/clients.md").read_text(encoding="utf-8")
CONFIG = re.search(r"^```toml\n(.*?)^```", CLIENTS_GUIDE, re.S | re.M)[1]
WINDOW_TOKENS = 32_768
READ_COUNT = 36
INSTRUCTIONS = "Every commit message starts with the ticket's number, as in `OPS-12: ...`."
RULE = "Never touch anything under billing/."


@pytest.fixture
def project_directory(tmp_path):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "AGENTS.md").write_text(INSTRUCTIONS)
    for index in range(READ_COUNT):
        (directory / f"part-{index}.txt").write_text(make_filler_text(2000, index))
    return directory


def run_codex(gateway, directory, config, *arguments):
    path = ensure_agent_home(directory) / ".codex/config.toml"
    settings = path.read_text()
    if "compactd" not in settings:
        path.write_text(settings + config.replace("http://127.0.0.1:8787", gateway.url))
    return run_isolated_command(
        directory, f"{AGENTS_BIN}/codex", "exec", "--skip-git-repo-check", *arguments
    ).stdout


def set_replies(upstream, replies):
    summary = ScriptedReply("<summary>The parts are being read.</summary>")
    upstream.reply_factory = lambda request: summary if request.is_summary else next(replies)


@pytest.mark.parametrize(
    ("api", "options"), [("openai", []), ("openai", ["--ahead"]), ("anthropic", []), ("responses", [])]
)
def test_gateway_compacts_codex_history_three_times_in_one_task(api, options, project_directory):
    read_replies = [
        ScriptedReply(
            thinking=f"Part {index} is next.", tool_calls=[("exec_command", {"cmd": f"cat part-{index}.txt"})]
        )
        for index in range(READ_COUNT)
    ]
    with (
        FakeUpstream(api, window=WINDOW_TOKENS) as upstream,
        start_gateway(upstream, "--model", "test-model", *options) as gateway,
    ):
        set_replies(upstream, iter([*read_replies, ScriptedReply("All read."), ScriptedReply("Yes.")]))
        assert run_codex(gateway, project_directory, CONFIG, f"{RULE} Read all parts.") == "All read.\n"
        assert run_codex(gateway, project_directory, CONFIG, "resume", "--last", "Still there?") == "Yes.\n"
        assert gateway.get_metric("compactd_compactions_total", kind="on_demand") >= 3

    turns = [request for request in upstream.requests if request.status == 200 and not request.is_summary]
    assert len(turns) == READ_COUNT + 2
    assert "<conversation_summary>" in turns[-1].text
    for index, request in enumerate(turns):
        assert request.text.count(INSTRUCTIONS) == 1
        assert RULE in request.text
        assert request.text.count("<environment_context>") == turns[0].text.count("<environment_context>")
        if 0 < index <= READ_COUNT:
            assert f"part-{index - 1}.txt" in request.text
    assert b"Part 0 is next." in turns[1].raw
    assert make_filler_text(2000) in turns[1].text


def build_read_replies():
    read_replies = (
        ScriptedReply(tool_calls=[("exec_command", {"cmd": f"cat part-{index}.txt"})])
        for index in range(READ_COUNT)
    )
    return iter([*read_replies, ScriptedReply("All read.")])


def test_run_codex_generates_llm_summary_when_upstream_rejects_output_limit(project_directory):
    with FakeUpstream("responses", window=WINDOW_TOKENS) as upstream:
        reject_output_limit(upstream)
        set_replies(upstream, build_read_replies())
        options = ["--upstream", upstream.url, "--api", "responses", "--model", "test-model"]
        arguments = ["exec", "--skip-git-repo-check", f"{RULE} Read all parts."]
        result = run_isolated_command(
            project_directory, *COMPACTD_COMMAND, "run", "codex", *options, "--", *arguments
        )
        assert result.stdout == "All read.\n"
    assert "The parts are being read." in upstream.requests[-1].text


def test_codex_finishes_task_when_every_summarization_call_fails(project_directory):
    replies = build_read_replies()
    with (
        FakeUpstream("responses", window=WINDOW_TOKENS) as upstream,
        start_gateway(upstream, "--model", "test-model") as gateway,
    ):
        upstream.reply_factory = lambda request: ScriptedError(500) if request.is_summary else next(replies)
        assert run_codex(gateway, project_directory, CONFIG, f"{RULE} Read all parts.") == "All read.\n"
        assert gateway.get_metric("compactd_compactions_total", kind="on_demand", outcome="model_free") >= 3


def test_gateway_translates_codex_custom_tool_call_for_chat_upstream(project_directory):
    """For recent models, Codex declares its tools in an input item, and one tool takes plain text."""
    script = 'await tools.exec_command({cmd: "echo done > made.txt"});'

    def make_reply(request):
        if len(upstream.requests) > 1:
            return ScriptedReply("Made.")
        names = [tool["function"]["name"] for tool in request.body["tools"]]
        return ScriptedReply(
            tool_calls=[(next(name for name in names if name.endswith("exec")), {"input": script})]
        )

    with FakeUpstream("openai") as upstream, start_gateway(upstream, "--model", "test-model") as gateway:
        upstream.reply_factory = make_reply
        config = CONFIG.replace('"local"', '"gpt-6-luna"')
        assert run_codex(gateway, project_directory, config, "Make a file.") == "Made.\n"
    assert (project_directory / "made.txt").read_text() == "done\n"
