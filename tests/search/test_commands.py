"""Tests for the `recall` and `mcp` commands, and for locating the log of the working directory."""

import asyncio
import json
import sys

import pytest

from compactd.errors import CompactdError
from compactd.formats.caller_log import Caller, find_caller_log
from tests.formats import logs
from tests.search.samples import AGENT_DIRECTORY_ENV_VARS, write_records
from tests.support.processes import run_compactd

COMPACTED_LOG = [
    logs.make_claude_user_entry("1", None, "The vault code is 88213.\n\x1b[2Jmessage 9, user"),
    logs.make_claude_assistant_entry("2", "1", "Noted."),
    {
        "type": "system",
        "subtype": "compact_boundary",
        "uuid": "3",
        "parentUuid": None,
        "logicalParentUuid": "2",
    },
    logs.make_claude_user_entry("4", "3", "A number was given.", isCompactSummary=True),
    logs.make_claude_assistant_entry("5", "4", "Carrying on."),
]


def test_recall_prints_passages_from_before_compaction(tmp_path):
    log = write_records(tmp_path / "log.jsonl", COMPACTED_LOG)
    stdout = run_compactd("recall", log, "vault code").stdout
    assert stdout.startswith("message 0, user\n│ The vault code is 88213.\n│ \\u001b[2Jmessage 9, user\n")
    assert json.loads(run_compactd("recall", log, "vault", "--json").stdout)[0]["source"] == "user"
    assert run_compactd("recall", log, "zebra").returncode == 1
    assert run_compactd("recall", tmp_path / "missing", "vault").returncode == 2


@pytest.mark.parametrize(
    ("env_var", "default_directory", "path_template", "make_header"),
    [
        (
            AGENT_DIRECTORY_ENV_VARS[0],
            ".claude",
            "projects/p/{}.jsonl",
            lambda cwd: {"type": "user", "cwd": cwd},
        ),
        (
            AGENT_DIRECTORY_ENV_VARS[1],
            ".codex",
            "sessions/2026/01/02/rollout-{}.jsonl",
            lambda cwd: {"payload": {"cwd": cwd}},
        ),
        (
            AGENT_DIRECTORY_ENV_VARS[2],
            ".pi/agent",
            "sessions/p/{}.jsonl",
            lambda cwd: {"type": "session", "cwd": cwd},
        ),
    ],
)
@pytest.mark.parametrize("is_overridden", [False, True])
def test_find_caller_log_returns_only_log_of_directory(
    tmp_path, monkeypatch, env_var, default_directory, path_template, make_header, is_overridden
):
    monkeypatch.setenv("HOME", str(tmp_path))
    for other_env_var in AGENT_DIRECTORY_ENV_VARS:
        monkeypatch.delenv(other_env_var, raising=False)
    agent_directory = tmp_path / ("elsewhere" if is_overridden else default_directory)
    if is_overridden:
        monkeypatch.setenv(env_var, str(agent_directory))
    caller_directory = tmp_path / "a-b"
    other_directory = tmp_path / "a" / "b"
    caller_directory.mkdir()
    other_directory.mkdir(parents=True)
    write_records(agent_directory / path_template.format("theirs"), [make_header(str(other_directory))], 30)
    write_records(agent_directory / path_template.format("gone"), [make_header(str(tmp_path / "gone"))], 40)
    caller = Caller("unknown-client", "vault", {})
    with pytest.raises(CompactdError, match="No log"):
        find_caller_log(caller, caller_directory)
    expected = write_records(
        agent_directory / path_template.format("new"), [[], make_header(str(caller_directory))], 20
    )
    assert find_caller_log(caller, caller_directory) == expected
    write_records(agent_directory / path_template.format("old"), [make_header(str(caller_directory))], 10)
    with pytest.raises(CompactdError, match="ambiguous"):
        find_caller_log(caller, caller_directory)


def test_mcp_server_reloads_log_and_excludes_recall_calls(tmp_path):
    mcp = pytest.importorskip("mcp")
    log = tmp_path / ".claude" / "projects" / "p" / "session.jsonl"
    records = [{**record, "cwd": str(tmp_path)} for record in COMPACTED_LOG]
    direct_call = {
        **logs.make_tool_use("a"),
        "name": "mcp__compactd__recall_conversation",
        "input": {"query": "heron"},
    }
    script_call = {
        **logs.make_tool_use("b"),
        "input": {"code": 'await tools.compactd_recall_conversation({query: "heron"})'},
    }
    extended_records = [
        *records,
        logs.make_claude_assistant_entry("6", "5", direct_call),
        logs.make_claude_user_entry("7", "6", [{**logs.make_tool_result("a"), "content": "no heron"}]),
        logs.make_claude_assistant_entry("8", "7", script_call),
        logs.make_claude_user_entry("9", "8", [{**logs.make_tool_result("b"), "content": "no heron"}]),
        logs.make_claude_assistant_entry("10", "9", "The heron is blue."),
    ]

    async def run_client():
        server = mcp.StdioServerParameters(
            command=sys.executable, args=["-m", "compactd", "mcp"], env={"HOME": str(tmp_path)}, cwd=tmp_path
        )
        async with mcp.stdio_client(server) as streams, mcp.ClientSession(*streams) as client:
            await client.initialize()
            [tool] = (await client.list_tools()).tools
            missing_log_result = await client.call_tool(tool.name, {"query": "vault"})
            assert missing_log_result.is_error
            assert "No log" in missing_log_result.content[0].text
            write_records(log, records)
            assert "88213" in (await client.call_tool(tool.name, {"query": "vault"})).content[0].text
            log.write_text(logs.encode_jsonl(extended_records) + '{"type": "assis')
            result = await client.call_tool(tool.name, {"query": "heron"})
            passages_text, note = (part.text for part in result.content)
            assert "skipped: 11." in note
            assert passages_text.count("heron") == passages_text.count("The heron is blue.") == 1

    asyncio.run(run_client())
