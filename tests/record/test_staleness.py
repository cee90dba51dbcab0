"""Tests that later events supersede stale passages and that quotations preserve their meaning."""

import pytest

from compactd.record import build_summary, extract_recorded_statements
from tests.record.builders import (
    get_section,
    make_assistant_message,
    make_debugging_session,
    make_filler_dialogue,
    make_shell_round,
    make_summary_message,
    make_tool_round,
    make_user_message,
    summarize_rounds,
)

REJECTION_PREFIX = "The user doesn't want to proceed with this tool use. To tell you how, the user said:\n"


@pytest.mark.parametrize("budget", range(200, 700, 50))
def test_build_summary_retains_intermediate_text_only_with_call_rejection(budget):
    request, result = make_shell_round(
        "chmod -x hooks/post-commit", f"{REJECTION_PREFIX}The rebase has finished.", is_error=True
    )
    text_block = {
        "type": "text",
        "text": "The fix is to disable `post-commit`, because it corrupts the index.",
    }
    messages = [
        *make_filler_dialogue(20),
        make_user_message("Unblock me."),
        make_assistant_message([text_block, *request["content"]]),
        result,
    ]
    first_summary = build_summary(messages, budget)
    for summary in (
        first_summary,
        build_summary([make_summary_message(first_summary), *make_filler_dialogue(3, seed=1)], budget),
    ):
        dialogue = get_section(summary, "What was said")
        assert (
            "disable `post-commit`" not in dialogue or "with the words: The rebase has finished.]" in dialogue
        )
        assert "The rebase has finished." in summary
        assert "The rebase has finished." not in extract_recorded_statements(summary)


def test_build_summary_retains_only_latest_code_draft():
    def make_code_draft_message(limit):
        return make_assistant_message(
            f"```python\ndef fetch_rows(table):\n    return table.select(limit={limit})\n```"
        )

    summary = build_summary(
        [
            make_user_message("Sketch it."),
            make_code_draft_message(10),
            *make_shell_round("ls"),
            make_user_message("More rows."),
            make_code_draft_message(500),
        ],
        1000,
    )
    assert "limit=500" in summary
    assert "limit=10" not in summary


def test_build_summary_ranks_rejected_statement_below_accepted_statement():
    def find_min_budget(user_reply):
        request, result = make_shell_round("make")
        claim = {"type": "text", "text": "The cause is that `add_tax` runs twice, so the total doubles."}
        turn = [
            make_user_message("Why?"),
            make_assistant_message([claim, *request["content"]]),
            result,
            make_user_message(user_reply),
        ]
        return next(
            budget
            for budget in range(200, 3000, 50)
            if "add_tax" in build_summary([*turn, *make_debugging_session()], budget)
        )

    assert find_min_budget("No, look again at it.") > find_min_budget("So, look again at it.")


def test_build_summary_omits_code_comment_removed_by_later_edit():
    comment = "# The provider rounds once, so we must not round each line."
    comment_edit = make_tool_round("edit", {"path": "tax.py", "old": "x = 1", "new": f"{comment}\nx = 2"})
    assert "provider rounds once" in summarize_rounds(comment_edit)
    assert "provider" not in summarize_rounds(
        comment_edit, make_tool_round("edit", {"path": "tax.py", "old": comment, "new": "y = 1"})
    )


def test_build_summary_replaces_earlier_plans_with_accepted_plan():
    def make_plan_round(store, *result):
        return make_tool_round(
            "ExitPlanMode", {"plan": f"We keep the queue in {store}, as agreed today. " * 6}, *result
        )

    summary = summarize_rounds(
        make_plan_round("Redis", "ok"),
        make_plan_round("Kafka", "The user rejected it.", True),
        make_plan_round("SQLite", "ok"),
    )
    assert "SQLite" in summary
    assert not any(word in summary for word in ("Redis", "declined"))


def test_build_summary_replaces_test_failure_with_later_failure_from_other_command():
    summary = summarize_rounds(
        make_shell_round(
            "make test", "--- FAIL: TestSum\n    a_test.go:9: got 3\n--- FAIL: TestMean\nFAIL", is_error=True
        ),
        make_shell_round(
            "go test -run TestSum", "--- FAIL: TestSum\n    a_test.go:9: got 4\nFAIL", is_error=True
        ),
    )
    errors = get_section(summary, "Errors still open")
    assert "got 4" in errors
    assert "TestMean" in errors
    assert "got 3" not in summary


def test_build_summary_lists_all_failed_tests_and_counts():
    output = "".join(f"FAILED tests/a.py::test_{name}\n" for name in "xyz") + "3 failed, 9 passed in 1s"
    assert "test_x; also test_y, test_z; 3 failed, 9 passed" in summarize_rounds(
        make_shell_round("pytest", output, is_error=True)
    )


@pytest.mark.parametrize(
    ("failure", "retry"),
    [
        (
            make_shell_round("gh repo edit --public", "needs --yes", is_error=True),
            make_shell_round("gh repo edit --public --yes"),
        ),
        (
            make_shell_round("pytest -m unit", "=== 9 deselected in 1s ===", is_error=True),
            make_shell_round("pytest a.py", "9 passed"),
        ),
        (
            make_tool_round("find_user", {"name": "Ann"}, "Not found", True),
            make_tool_round("find_user", {"name": "Anne"}, "u7"),
        ),
    ],
)
def test_build_summary_resolves_failure_after_successful_retry(failure, retry):
    assert get_section(summarize_rounds(failure), "Errors still open")
    assert not get_section(summarize_rounds(failure, retry), "Errors still open")


def test_build_summary_reports_last_completed_of_concurrent_checks():
    summary = summarize_rounds(
        make_shell_round("pytest", "Process running with session ID 41\nOutput:\n.."),
        make_shell_round("ruff check .", "All checks passed!"),
        make_tool_round("write_stdin", {"session_id": 41}, "Process exited with code 1\nOutput:\n1 failed"),
    )
    assert "Last check: `pytest`, failed" in summary


def test_build_summary_clears_reverted_file_state_after_partial_patch():
    patch_round = make_shell_round(
        "patch -p1 < fix.diff", "patching file src/a.py\nHunk #2 FAILED at 9.", is_error=True
    )
    assert "- src/a.py\n" in summarize_rounds(make_shell_round("git checkout src/a.py"), patch_round)
    assert "reverted" not in summarize_rounds(make_shell_round("git checkout --ours src/a.py"))


def test_build_summary_retains_working_directory_of_push_command():
    summary = summarize_rounds(
        make_shell_round("cd ../topic && git push --force"), make_shell_round("cd app && pytest", "3 passed")
    )
    assert "`cd ../topic && git push --force`" in summary
    assert "passed: `pytest`" in summary


def test_build_summary_quotes_last_line_of_long_output_only_if_status_line():
    rows = "name = value\n" * 40
    assert "→" not in summarize_rounds(make_shell_round("./dump.sh", rows))
    assert "→ Wrote 40 rows" in summarize_rounds(make_shell_round("./dump.sh", rows + "Wrote 40 rows"))


@pytest.mark.parametrize("text", ["`filter(**query)`", "2 ** 8", "src/**/*.py", "run(**options)"])
def test_build_summary_strips_markdown_but_preserves_asterisks_in_code(text):
    summary = build_summary(
        [
            make_user_message("Why?"),
            make_assistant_message(f"**Cause:** it calls {text} on a **sliced** set."),
        ],
        500,
    )
    assert f"Cause: it calls {text} on a sliced set." in summary


def test_build_summary_quotes_unchanged_lines_between_edit_changes():
    edit = {"path": "a.py", "old": "if a:\n    stop()\nend()", "new": "if b:\n    stop()\nlog()\nend()"}
    assert "replaced `if a: stop()` with `if b: stop() log()`" in summarize_rounds(
        make_tool_round("edit", edit)
    )


def test_build_summary_does_not_split_table_row():
    rows = "".join(
        f"| Case {index} | It fails. The lock {index} is taken too late. |\n" for index in range(30)
    )
    summary = build_summary(
        [make_user_message("Which fail?"), make_assistant_message(f"| Case | Result |\n|---|---|\n{rows}")],
        200,
    )
    retained_lines = [line for line in summary.split("\n") if "fails" in line or "too late" in line]
    assert retained_lines
    assert all("It fails. The lock" in line for line in retained_lines if not line.startswith("- "))


def test_build_summary_retains_start_and_rules_of_long_user_answer():
    filler = " ".join(f"Team {index} reads these numbers on Mondays." for index in range(80))
    answers = f'"What is it for?"="It fetches data. {filler} Never rank anything.", "Which store?"="SQLite"'
    summary = summarize_rounds(
        make_tool_round("AskUserQuestion", {}, f"User has answered your questions: {answers}"), budget=500
    )
    section = get_section(summary, "Answers reported by tools")
    assert all(part in section for part in ("It fetches data.", "[…]", "Never rank anything.", '"="SQLite"'))


@pytest.mark.parametrize(
    ("initial_messages", "expected_goal"),
    [
        (
            [
                make_user_message("Have a look at ticket MCP-108 today."),
                make_user_message("Have a look at ticket ENT-108 today."),
            ],
            "Have a look at ticket ENT",
        ),
        (
            [make_user_message("Hi, thanks for picking up. It has been a long week. I need my orders back.")],
            "Hi, thanks for picking up. … I need my",
        ),
    ],
)
def test_build_summary_uses_corrected_or_substantive_request_as_goal(initial_messages, expected_goal):
    assert f"Goal, as first asked: {expected_goal}" in build_summary(
        [*initial_messages, *make_shell_round("ls"), *make_filler_dialogue(5)], 1000
    )


def test_build_summary_marks_sentence_about_deleted_file_stale():
    write_messages = [
        *make_tool_round("write", {"path": "docs/adr.md", "content": "x"}),
        make_assistant_message("I wrote `docs/adr.md` first."),
    ]
    first_summary = summarize_rounds(
        write_messages,
        [make_user_message("Drop it.")],
        make_shell_round("ls"),
        make_shell_round("rm docs/adr.md"),
    )
    for summary in (
        first_summary,
        build_summary([make_summary_message(first_summary), make_user_message("Go on.")], 1000),
    ):
        assert "I wrote `docs/adr.md` first [names something since removed].\n" in summary


def test_build_summary_does_not_mark_moved_function_removed():
    code = "def add_tax(net): ..."
    move_rounds = [
        make_tool_round("edit", {"path": "b.py", "old": "x", "new": code}),
        make_tool_round("edit", {"path": "a.py", "old": code, "new": ""}),
    ]
    dialogue = [make_assistant_message("The rate is applied in `add_tax`."), make_user_message("Move it.")]
    assert "since removed" not in summarize_rounds(dialogue, make_shell_round("ls"), *move_rounds)
    assert "since removed" in summarize_rounds(dialogue, make_shell_round("ls"), move_rounds[1])


@pytest.mark.parametrize(
    ("error", "is_retained"), [("Wait, we need the icon too", True), ("I/O error", False)]
)
def test_build_summary_retains_user_feedback_in_error_result_after_retry(error, is_retained):
    summary = summarize_rounds(
        make_shell_round("git push", error, is_error=True), make_shell_round("git push")
    )
    assert (error in get_section(summary, "Answers reported by tools")) is is_retained
