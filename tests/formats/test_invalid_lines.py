"""Tests that a truncated or malformed log line is skipped with a note, and that other lines are parsed."""

import json
import subprocess
import sys

import pytest

from compactd.formats import UnreadableFile, read_conversation
from tests.formats import logs
from tests.support.processes import run_compactd

LOGS = {"claude": logs.CLAUDE_CODE, "codex": logs.CODEX, "pi": logs.PI, "messages": logs.MESSAGES}
SAMPLE_LINE = (
    '{"type": "x", "text": "한😀 \\u00e9 \\" {}", "message": {"content": [{"n": -1.5e-3}, null]}}'.encode()
)


def truncate_line(records, index, separator=b"\n"):
    """Return `records` as JSON Lines, with the second half of the line at `index` missing."""
    line = logs.encode_jsonl([records[index]]).encode()
    prefix, suffix = (
        logs.encode_jsonl(records[:index]).encode(),
        logs.encode_jsonl(records[index + 1 :]).encode(),
    )
    return prefix + line[: len(line) // 2] + separator + suffix


def run_hook(log, task):
    request = json.dumps({"task": task, "log": str(log), "input": {"query": "greets"}})
    command = [sys.executable, "-m", "compactd.agents.hook"]
    return subprocess.run(command, input=request, capture_output=True, text=True)


@pytest.mark.parametrize("separator", [b"\n", b"\r\n", b"", b"\0\0\0\n"])
@pytest.mark.parametrize("name", LOGS)
def test_read_conversation_skips_line_truncated_at_any_byte(name, separator):
    records = LOGS[name]
    prefix, suffix = logs.encode_jsonl(records[:-1]).encode(), logs.encode_jsonl(records[-1:]).encode()
    for length in range(1, len(SAMPLE_LINE)):
        conversation = read_conversation(prefix + SAMPLE_LINE[:length] + separator + suffix)
        assert conversation.source == records, length
        assert f"skipped: {len(records)}." in conversation.notes[0]


def test_read_conversation_skips_truncated_first_line():
    assert read_conversation(truncate_line(logs.CLAUDE_CODE, 0)).source == logs.CLAUDE_CODE[1:]


def test_read_conversation_skips_truncated_stream_event():
    text = (
        logs.encode_event_stream(logs.EVENTS[:2])
        + 'data: {"type": "pi\n\n'
        + logs.encode_event_stream(logs.EVENTS[2:])
    )
    conversation = read_conversation(text.encode())
    assert logs.format_message_outline(conversation) == ["assistant: compaction"]
    assert conversation.skipped_lines == (7,)


def test_read_conversation_tolerates_malformed_line_only_in_agent_log():
    assert read_conversation(logs.encode_jsonl(logs.PI).encode() + b'end of a line"}\n').skipped_lines == (6,)
    with pytest.raises(UnreadableFile, match="line 5, column 1"):
        read_conversation(logs.encode_jsonl(logs.MESSAGES).encode() + b'end of a line"}\n')


@pytest.mark.parametrize("separator", [b"\n", b""])
@pytest.mark.parametrize("name", ["claude", "codex", "pi"])
def test_read_conversation_keeps_result_when_call_is_truncated(name, separator):
    conversation = read_conversation(truncate_line(LOGS[name], -3, separator))
    assert logs.format_message_outline(conversation) == [
        f"user: {logs.USER_PROMPT}",
        "user: INJECTED | INJECTED",
        "assistant: It greets.",
    ]


@pytest.mark.parametrize("name", ["claude", "pi"])
def test_read_conversation_keeps_assistant_messages_separate_when_result_is_truncated(name):
    expected = [f"user: {logs.USER_PROMPT}", "assistant: call a", "user: failed a", "assistant: It greets."]
    assert logs.format_message_outline(read_conversation(truncate_line(LOGS[name], -2))) == expected


@pytest.mark.parametrize("name", LOGS)
def test_compact_reports_truncated_line(name, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_bytes(truncate_line(LOGS[name], -3))
    process = run_compactd("compact", log)
    assert process.returncode == 0
    assert "skipped" in process.stderr


@pytest.mark.parametrize("task", ["record", "recall"])
def test_hook_reports_truncated_line(task, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_bytes(truncate_line(logs.CLAUDE_CODE, 3, b""))
    process = run_hook(log, task)
    assert "It greets." in process.stdout
    assert "skipped: 4." in process.stderr


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff\xfe\xfd}\n",
        b"{oops}\n",
        b'["uuid"]\n7\n',
        b'{"uuid": [], "parentUuid": {}}\n',
        b"[" * 99_999,
    ],
    ids=lambda data: repr(data[:12]),
)
def test_hook_prints_one_line_when_log_is_unreadable(data, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_bytes(data)
    process = run_hook(log, "record")
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1
