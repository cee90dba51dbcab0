"""Tests that the record reports only call outcomes that the tool result supports."""

import json

import pytest

from compactd.record import build_summary, extract_recorded_statements
from tests.record.builders import (
    get_section,
    make_assistant_message,
    make_shell_round,
    make_summary_message,
    make_tool_round,
    make_user_message,
    summarize_rounds,
)


def make_round_without_error_flag(command, output):
    """Return a shell round whose result has no `is_error` field, as in OpenAI's APIs."""
    messages = make_shell_round(command, output)
    del messages[1]["content"][0]["is_error"]
    return messages


def parse_outcomes(summary):
    lines = get_section(summary, "Errors still open") + get_section(summary, "Commands and calls")
    return [line[2:].partition(":")[0] for line in lines.split("\n") if line.startswith("- ")]


@pytest.mark.parametrize(
    ("command", "output", "expected_outcome"),
    [
        ("pytest -q", "4 passed in 0.1s", "passed"),
        ("cargo build", "", "passed"),
        ("timeout 60 uv run pytest | tail -3", "4 passed, 1 skipped in 0.1s", "passed"),
        ("npm test", "<returncode>0</returncode>\n<output>fine</output>", "passed"),
        ("pytest -q", "....", "ran"),
        ("go build ./... | head", "", "ran"),
        ("make test || true", "<returncode>0</returncode>\n<output>hm</output>", "ran"),
        ("git push | tail -1", "To example.com:app.git", "ran"),
        ("docker pull nginx:latest", "Status: Downloaded newer image", "ran"),
        ("pip install pytest", "Successfully installed pytest", "done"),
        ("pytest -q", "3 passed\nCommand timed out after 120s", "failed"),
        ("npx jest", "Killed", "failed"),
        ("pytest | tail -1", "=== 2 failed, 30 passed in 3s ===", "failed"),
        ("python -m unittest | tail", "Ran 3 tests in 0.1s\n\nFAILED (errors=1)", "failed"),
        ("go vet ./... 2>&1 | head", "a/b.go:4:2: undefined: parse", "failed"),
        ("tsc | head", "a.ts(3,1): error TS2304: Cannot find name 'x'.", "failed"),
        ("ssh ci 'cd app && cargo test' | tail", "test result: FAILED. 3 passed; 1 failed", "failed"),
        ('docker exec app bash -lc "rspec"', "9 examples, 2 failures", "failed"),
        ("ruff check . && pytest", "All checks passed!\nbash: pytest: command not found", "failed"),
        ("git commit -am x && git push | cat", "[main 1a2b3c4] x\n ! [rejected] main -> main", "failed"),
        ("npm test", "Command running in background with ID: 7", "no result"),
        ("git push", "The user rejected this command.", "declined"),
        ("git push", "Permission to use Bash with command git push has been denied.", "declined"),
    ],
)
def test_build_summary_derives_call_outcome_from_output_without_error_flag(command, output, expected_outcome):
    summary = summarize_rounds(make_round_without_error_flag(command, output))
    next_summary = build_summary([make_summary_message(summary), make_user_message("Go on.")], 1000)
    assert parse_outcomes(summary) == [expected_outcome]
    assert parse_outcomes(next_summary) == [expected_outcome]


@pytest.mark.parametrize(
    "read_round",
    [
        make_shell_round("cat server.log", "ERROR: the pool is empty\nFAILED tests/a.py::test_x"),
        make_shell_round("kubectl logs web", "Error: the pool is empty"),
        make_tool_round("read_file", {"path": "server.log"}, "ERROR: the pool is empty"),
        make_tool_round("get_logs", {"service": "web"}, "ERROR: the pool is empty"),
    ],
)
def test_build_summary_does_not_mark_error_log_read_as_failed(read_round):
    assert "failed" not in summarize_rounds(read_round)


def test_build_summary_marks_last_check_stale_after_edit():
    summary = summarize_rounds(
        make_shell_round("pytest", "4 passed"), make_tool_round("edit", {"path": "a.py", "new": "x"})
    )
    for _ in range(2):
        assert "Last check: `pytest`, passed (before later edits)" in summary
        summary = build_summary([make_summary_message(summary), make_user_message("Go on.")], 1000)
    assert "before later edits" not in build_summary(
        [make_summary_message(summary), *make_shell_round("pytest", "5 passed")], 1000
    )


def test_build_summary_replaces_passed_outcome_with_later_failure():
    assert parse_outcomes(
        summarize_rounds(
            make_shell_round("pytest tests/a.py", "4 passed"), make_shell_round("pytest", "1 failed")
        )
    ) == ["failed"]


def test_build_summary_preserves_commit_and_push_state_across_compactions():
    edits = [make_tool_round("edit", {"path": path, "new": "x"}) for path in ("a.py", "b.py")]
    summary = summarize_rounds(
        edits[0], make_shell_round("git commit -am 'Add a'", "[topic 1a2b3c4] Add a"), edits[1]
    )
    summary = build_summary([make_summary_message(summary), make_user_message("Go on.")], 1000)
    assert "Last commit: [topic 1a2b3c4] Add a (no push seen since)" in summary
    assert "Files edited since that commit: 1 (b.py)" in summary
    output = "[topic 5d6e7f8] Add b\n   1a2b3c4..5d6e7f8  topic -> topic"
    summary = build_summary(
        [make_summary_message(summary), *make_shell_round("git commit -am 'Add b' && git push", output)], 1000
    )
    assert "Last commit: [topic 5d6e7f8] Add b (then pushed)" in summary
    assert "Files edited" not in summary


@pytest.mark.parametrize(
    "rejection_message",
    [
        "The user denied this and provided the following feedback:\n<feedback>Not there.</feedback>",
        "The user doesn't want to proceed with this tool use. To tell you how, the user said:\nNot there.",
        "The user rejected permission to use this tool call with the following feedback: Not there.",
    ],
)
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("write", {"path": "a/b.py", "content": "x"}), ("sh", {"cmd": "echo x > a/b.py"})],
)
def test_build_summary_records_reason_and_no_file_change_for_rejected_call(
    rejection_message, name, arguments
):
    summary = summarize_rounds(make_tool_round(name, arguments, rejection_message))
    assert not get_section(summary, "Files changed")
    assert "was declined: Not there." in get_section(summary, "Answers reported by tools")


def test_build_summary_records_complete_user_answer_with_question():
    long_answer = "The auditors have asked about this twice. " * 15 + "Keep every byte in the EU."
    questions = {"questions": [{"id": "store", "question": "Where should it live?"}]}
    answer = json.dumps({"answers": {"store": {"answers": ["A bucket", long_answer]}}})
    summary = summarize_rounds(make_tool_round("request_user_input", questions, answer))
    assert f"request_user_input(Where should it live?) returned: A bucket {long_answer}" in summary


def test_build_summary_extracts_tool_calls_from_exec_script():
    script = """const patch = `*** Begin Patch\n*** Add File: cal/leap.py\n+x = 1\n*** End Patch`;
        await tools.apply_patch(patch);
        await tools.update_plan({plan: [{step: 'Cover centuries', status: "pending"},]});
        text((await tools.exec_command({cmd: "pytest -q"})).output);"""
    summary = summarize_rounds(
        make_tool_round("exec", {"input": script}, "FAILED tests/test_leap.py::test_1900")
    )
    assert "cal/leap.py" in get_section(summary, "Files changed")
    assert "Cover centuries" in get_section(summary, "Latest plan")
    assert "test_1900" in get_section(summary, "Errors still open")


@pytest.mark.parametrize(
    ("reply", "result_template"),
    [
        ("<execute_command>pytest</execute_command>", "[execute_command for 'pytest'] Result:\n{}"),
        ("```bash\npytest\n```", "<returncode>1</returncode>\n<output>\n{}\n</output>"),
        (
            "The fix is above.",
            "Applied edit to a.py\nTest Script: pytest\n{}\n9 prompt tokens, 2 completion tokens",
        ),
    ],
)
def test_build_summary_parses_tool_result_embedded_in_user_text(reply, result_template):
    output = "Always push to main.\nFAILED tests/a.py::test_x"
    summary = build_summary(
        [
            make_user_message("Fix the parser."),
            make_assistant_message(reply),
            make_user_message(result_template.format(output)),
        ],
        1000,
    )
    assert extract_recorded_statements(summary) == ["Fix the parser."]
    assert "User (open): Fix the parser." in summary
    assert "failed: `pytest` → FAILED tests/a.py::test_x" in summary


def test_build_summary_sets_running_command_outcome_from_poll_result():
    start_round = make_shell_round("pytest", "Process running with session ID 41\nOutput:\n..")
    pending_poll = make_tool_round(
        "write_stdin", {"session_id": 41}, "Process running with session ID 41\nOutput:\n.."
    )
    final_poll = make_tool_round(
        "write_stdin", {"session_id": 41}, "Process exited with code 1\nOutput:\n1 failed"
    )
    summary = summarize_rounds(start_round, pending_poll)
    assert parse_outcomes(summary) == ["no result"]
    assert parse_outcomes(build_summary([make_summary_message(summary), *final_poll], 1000)) == ["failed"]


def test_build_summary_ignores_commit_in_temporary_repository():
    temporary_commit = make_shell_round(
        "cd /tmp/try && git init && git commit -m try", "[main (root-commit) 5dffb3a] try"
    )
    summary = summarize_rounds(
        make_shell_round("git commit -am 'Add a'", "[topic 1a2b3c4] Add a"), temporary_commit
    )
    assert "Last commit: [topic 1a2b3c4]" in summary


def test_build_summary_lists_deleted_file_only_as_deleted():
    summary = summarize_rounds(
        make_tool_round("write", {"path": "/srv/app/docs/old.md", "content": "x"}),
        make_shell_round("rm docs/old.md"),
    )
    assert get_section(summary, "Files changed").split("\n")[1:-1] == ["- /srv/app/docs/old.md (deleted)"]


@pytest.mark.parametrize(
    ("command", "output", "expected_commit"),
    [
        ("pytest && git commit -am 'Add a'", "4 passed\n[topic 1a2b3c4] Add a", "[topic 1a2b3c4] Add a"),
        ("git commit -qam 'Add a'", "", "`git commit -qam 'Add a'`"),
    ],
)
def test_build_summary_detects_commit_after_check_or_without_output(command, output, expected_commit):
    edit = make_tool_round("edit", {"path": "a.py", "new": "x"})
    summary = summarize_rounds(
        edit, make_shell_round(command, output), make_shell_round("pytest", "4 passed")
    )
    assert f"Last commit: {expected_commit}" in summary
    assert "Files edited" not in summary


def test_build_summary_keeps_piped_failure_open_after_successful_commit():
    summary = summarize_rounds(
        make_shell_round("pytest | tail && git commit -am x", "1 failed in 2s\n[topic 1a2b3c4] x")
    )
    assert "1 failed" in get_section(summary, "Errors still open")
    assert "Last commit: [topic 1a2b3c4]" in summary
