"""Tests that `find_caller_log` selects the caller's log among the session logs of one working directory."""

import threading

import pytest

from compactd.errors import CompactdError
from compactd.formats import caller_log
from compactd.formats.caller_log import Caller, find_caller_log
from tests.formats import logs
from tests.search.samples import AGENT_DIRECTORY_ENV_VARS, write_records

TOOL_NAME = "mcp__compactd__recall_conversation"
LOG_PATHS = {
    "claude-code": ".claude/projects/p/{}.jsonl",
    "codex-mcp-client": ".codex/sessions/rollout-{}.jsonl",
    "pi": ".pi/agent/sessions/p/{}.jsonl",
}


@pytest.fixture
def log_writer(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(caller_log, "FLUSH_TIMEOUT_SECONDS", 0)
    for variable in (*AGENT_DIRECTORY_ENV_VARS, "CLAUDE_CODE_SESSION_ID"):
        monkeypatch.delenv(variable, raising=False)
    return lambda client, name, *entries: write_records(
        tmp_path / LOG_PATHS[client].format(name), [{"cwd": str(tmp_path)}, *entries]
    )


def make_recall_entries(client, query, call_id="a"):
    """Return a recall call and its result in the log format of `client`."""
    if client == "claude-code":
        call = {**logs.make_tool_use(call_id), "name": TOOL_NAME, "input": {"query": query}}
        return logs.make_claude_assistant_entry("1", None, call), logs.make_claude_user_entry(
            "2", "1", [logs.make_tool_result(call_id)]
        )
    if client == "pi":
        call = {"type": "toolCall", "id": call_id, "name": TOOL_NAME, "arguments": {"query": query}}
        return logs.make_pi_entry("1", None, "assistant", [call]), logs.make_pi_entry(
            "2", "1", "toolResult", "", toolCallId=call_id
        )
    call = logs.make_codex_item(
        type="function_call", call_id=call_id, name=TOOL_NAME, arguments=f'{{"query": "{query}"}}'
    )
    return call, logs.make_codex_item(type="function_call_output", call_id=call_id, output="")


@pytest.mark.parametrize("client", LOG_PATHS)
@pytest.mark.parametrize("is_known_client", [True, False])
def test_find_caller_log_selects_pending_call(client, is_known_client, log_writer, tmp_path):
    expected = log_writer(client, "caller", make_recall_entries(client, "vault")[0])
    for other_client in LOG_PATHS:
        log_writer(other_client, "answered", *make_recall_entries(other_client, "vault"))
        log_writer(other_client, "other-query", make_recall_entries(other_client, "lunch")[0])
    assert find_caller_log(Caller(client if is_known_client else "", "vault", {}), tmp_path) == expected


def test_find_caller_log_selects_pending_script(log_writer, tmp_path):
    script = {
        "type": "toolCall",
        "id": "a",
        "name": "codemode",
        "arguments": {"code": f"tools.{TOOL_NAME}(q)"},
    }
    expected = log_writer("pi", "caller", logs.make_pi_entry("1", None, "assistant", [script]))
    log_writer("pi", "other")
    assert find_caller_log(Caller("pi", "vault", {}), tmp_path) == expected


def test_find_caller_log_reports_ambiguity_when_calls_are_identical(log_writer, tmp_path):
    for name in ("first", "second"):
        log_writer("pi", name, make_recall_entries("pi", "vault")[0])
    with pytest.raises(CompactdError, match="ambiguous"):
        find_caller_log(Caller("pi", "vault", {}), tmp_path)


@pytest.mark.parametrize(
    "caller",
    [
        Caller("opencode", "vault", {}),
        Caller("pi", "vault", {}),
        Caller("claude-code", "vault", {"claudecode/toolUseId": "unlogged"}),
        Caller("codex-mcp-client", "vault", {"threadId": "unlogged"}),
    ],
)
def test_find_caller_log_ignores_other_sessions_when_caller_has_no_log(caller, log_writer, tmp_path):
    for client in ("claude-code", "codex-mcp-client"):
        log_writer(client, "other", make_recall_entries(client, "vault")[0])
    with pytest.raises(CompactdError, match="No log"):
        find_caller_log(caller, tmp_path)


def test_find_caller_log_prefers_late_call_to_stale_session_id(log_writer, tmp_path, monkeypatch):
    monkeypatch.setattr(caller_log, "FLUSH_TIMEOUT_SECONDS", 30)
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "cleared")
    log_writer("claude-code", "cleared")
    threading.Timer(
        0.2, log_writer, ["claude-code", "caller", make_recall_entries("claude-code", "vault")[0]]
    ).start()
    caller = Caller("claude-code", "vault", {"claudecode/toolUseId": "a"})
    assert find_caller_log(caller, tmp_path).stem == "caller"
