"""Tests that the record marks stale, unfinished and truncated state as such."""

import re

import pytest

from compactd.record import build_summary
from tests.record.builders import (
    get_section,
    make_assistant_message,
    make_filler_dialogue,
    make_read_rounds,
    make_shell_round,
    make_summary_message,
    make_tool_round,
    make_user_message,
)

INITIAL_MESSAGES = [
    *make_filler_dialogue(5),
    *make_read_rounds(1),
    make_user_message("Merge the two kinds of hook."),
]


def build_and_recompact_summary(messages, budget=1000):
    """Return the summary of `messages`, and its recompaction after one more tool call."""
    summary = build_summary(messages, budget)
    return summary, build_summary([make_summary_message(summary), *make_read_rounds(1)], budget)


def make_todo_round(*steps):
    return make_tool_round("todo", {"todos": [{"content": text, "status": status} for status, text in steps]})


@pytest.mark.parametrize(
    ("reply", "is_open"),
    [
        ("Now I see the pattern. Let me check the constants:", True),
        ("Now I see the pattern.\n\nNow let me read hooks.go.", True),
        ("They are merged. Let me know if you want more.", False),
        ("Let me explain. They are merged.", False),
    ],
)
def test_build_summary_keeps_request_open_after_incomplete_assistant_message(reply, is_open):
    for summary in build_and_recompact_summary(
        [*INITIAL_MESSAGES, *make_read_rounds(1), make_assistant_message(reply)]
    ):
        assert ("User (open): Merge the two" in summary) is is_open


def test_build_summary_reports_plan_age_until_plan_is_updated():
    plan = make_todo_round(("pending", "Add a licence"))
    first_summary, second_summary = build_and_recompact_summary(
        [*INITIAL_MESSAGES, *plan, *make_filler_dialogue(3, seed=1)]
    )
    for summary in (first_summary, second_summary):
        assert "since this plan was last updated: 3\n" in summary
        assert "Add a licence (the plan is older than the last request)" in summary
    assert "last updated: 4\n" in build_summary(
        [make_summary_message(second_summary), make_user_message("Go on.")], 1000
    )
    assert "last updated" not in build_summary(
        [make_summary_message(second_summary), make_user_message("Go on."), *plan], 1000
    )


def test_build_summary_reports_omitted_plan_step_count():
    steps = [("completed", f"Move the handlers of part {index} to the registry") for index in range(30)]
    for summary in build_and_recompact_summary(
        [*INITIAL_MESSAGES, *make_todo_round(*steps, ("pending", "Run the tests"))], 400
    ):
        plan = get_section(summary, "Latest plan")
        assert int(re.search(r"Steps left out: (\d+)", plan)[1]) + plan.count("\n- ") == 31


def test_build_summary_updates_plan_from_task_list_result():
    create_messages = [
        message
        for index in (1, 2)
        for message in make_tool_round("TaskCreate", {"subject": f"Step {index}"}, f"Task #{index} created")
    ]
    list_round = make_tool_round("TaskList", {}, "#2 [pending] Step 2\n#1 [completed] Step 1")
    assert "- [completed] #1 Step 1\n- [pending] #2" in build_summary(
        [*INITIAL_MESSAGES, *create_messages, *list_round], 1000
    )


LOG = "a line of the log\n" * 200
FAILED_TEST_LINE = "--- FAIL: TestSum (0.1s)\n"
CAUSE_LINE = "    sum_test.go:9: got 3\n"
FAILURE_FOOTER = "FAIL\nFAIL\tapp/sum\t3.2s\nFAIL"


@pytest.mark.parametrize(
    ("output", "expected_detail"),
    [
        (LOG + FAILURE_FOOTER, "FAIL app/sum 3.2s"),
        (FAILED_TEST_LINE + CAUSE_LINE + FAILURE_FOOTER, "TestSum (0.1s) sum_test.go:9: got 3"),
        (CAUSE_LINE + FAILED_TEST_LINE + FAILURE_FOOTER, "TestSum (0.1s) sum_test.go:9: got 3"),
        (LOG + FAILED_TEST_LINE + CAUSE_LINE + LOG + FAILURE_FOOTER, "TestSum (0.1s) sum_test.go:9: got 3"),
        (LOG + "ValueError: no rows\n" + LOG + "1 failed, 30 passed in 3s", "ValueError: no rows"),
        ("--all needs --yes\n\nUsage: make\n  --yes  Go ahead", "--all needs --yes"),
    ],
    ids=["package_only", "cause_after_name", "cause_before_name", "mid_log", "failure_count", "usage"],
)
def test_build_summary_reports_error_detail_of_failed_check(output, expected_detail):
    summary = build_summary([*INITIAL_MESSAGES, *make_shell_round("make test", output, is_error=True)], 1000)
    assert expected_detail in get_section(summary, "Errors still open")


def test_build_summary_resolves_missing_directory_error_after_retry():
    failed_round = make_shell_round(
        "cd app && go test -timeout 30s", "bash: cd: app: No such file or directory", is_error=True
    )
    summary = build_summary([*INITIAL_MESSAGES, *failed_round], 1000)
    assert "No such file" in get_section(summary, "Errors still open")
    retry = make_shell_round("go test ./src/app", "ok  src/app")
    assert "No such file" not in build_summary([*INITIAL_MESSAGES, *failed_round, *retry], 1000)
    assert "No such file" not in build_summary([make_summary_message(summary), *retry], 1000)


def test_build_summary_resolves_command_not_found_after_alternative_invocation():
    failed_round = make_shell_round("ruff check src", "bash: ruff: command not found", is_error=True)
    assert "not found" in build_summary(
        [*INITIAL_MESSAGES, *failed_round, *make_shell_round("pytest", "3 passed")], 1000
    )
    assert "not found" not in build_summary(
        [*INITIAL_MESSAGES, *failed_round, *make_shell_round("uvx ruff check app")], 1000
    )


def test_build_summary_includes_requested_plan_title_in_goal():
    parts = "".join(
        f"## Part {index}\n\nThe guides of team {index} are kept in a wiki today.\n\n" for index in range(90)
    )
    request = make_user_message(f"Implement the following plan:\n\n# Guide migration\n\n{parts}")
    for summary in build_and_recompact_summary(
        [request, *make_read_rounds(1), make_assistant_message("They are moved."), *INITIAL_MESSAGES]
    ):
        assert "Goal, as first asked: Implement the following plan: Guide migration." in summary


@pytest.mark.parametrize("item_template", ["**{}. {}** - worth a test", "### {}. {}", "{}. {}"])
@pytest.mark.parametrize("labels", ["12", "AB"])
def test_build_summary_retains_list_item_and_label_of_selected_option(item_template, labels):
    items = zip(labels, ["Subagent checkpoints", "Subdirectory execution"], strict=True)
    detail = "".join(f"\n- It covers case {index} of the hooks." for index in range(20))
    reply = "\n\n".join(item_template.format(*item) + detail for item in items) + "\n\nShall I add one?"
    summary = build_summary(
        [
            make_user_message("What is missing?"),
            make_assistant_message(reply),
            make_user_message(f"yes, do {labels[0]}"),
        ],
        200,
    )
    assert f"{labels[0]}. Subagent checkpoints" in summary
