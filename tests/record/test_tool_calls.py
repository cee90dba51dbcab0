"""Tests for how the record reports tool calls, file changes, plans and JSON entities."""

import base64
import json
import random
import re

import pytest

from compactd.history.secrets import REDACTED, redact_secrets
from compactd.record import build_summary
from tests.record.builders import (
    EXAMPLE_MESSAGES,
    get_section,
    make_assistant_message,
    make_read_rounds,
    make_shell_round,
    make_summary_message,
    make_tool_round,
    make_user_message,
    summarize_rounds,
)


def test_build_summary_records_request_plan_errors_and_commands_of_example():
    summary = build_summary(EXAMPLE_MESSAGES, 1000)
    assert "User (open): One more: when the nightly job is down" in summary
    assert "Pass the last level sent" in get_section(summary, "Latest plan")
    assert "test_missed_day_is_caught_up" in get_section(summary, "Errors still open")
    assert "passed: `python -m pytest -v` → 17 passed" in summary
    assert "billing/reminders.py" not in get_section(summary, "Files changed")


@pytest.mark.parametrize(
    ("name", "arguments", "expected_line"),
    [
        ("Edit", {"file_path": "a/b.py", "old_string": "x", "new_string": "y"}, "- a/b.py"),
        ("frobnicate", {"targetFile": "a/b.py", "contents": "y"}, "- a/b.py"),
        ("editor", {"command": "str_replace", "path": "a/b.py", "old_str": "x"}, "- a/b.py"),
        (
            "apply_patch",
            {"input": "*** Begin Patch\n*** Delete File: a/b.py\n*** End Patch"},
            "- a/b.py (deleted)",
        ),
        ("sh", {"cmd": "sed -i 's/x/y/' a/b.py"}, "- a/b.py"),
        ("sh", {"command": ["bash", "-lc", "cat > a/b.py <<EOF\nif x > y.z: ...\nEOF"]}, "- a/b.py"),
        ("editor", {"command": "view", "path": "a/b.py"}, None),
        ("sh", {"cmd": "grep 'x > a/b.py' c/d.py"}, None),
    ],
)
def test_build_summary_detects_file_changes_from_call_arguments(name, arguments, expected_line):
    lines = get_section(summarize_rounds(make_tool_round(name, arguments, "ok")), "Files changed").split("\n")
    expected_lines = [expected_line] if expected_line else []
    assert [line for line in lines if line.startswith("- ")] == expected_lines


def test_build_summary_marks_failed_edit_in_file_changes():
    assert "a/b.py (edit failed)" in summarize_rounds(
        make_tool_round("edit", {"path": "a/b.py", "new": "x"}, "No match.", True)
    )


def test_build_summary_keeps_failure_open_until_superset_run_passes():
    failure = make_shell_round(
        "pytest tests/test_a.py -q | tail -5", "FAILED tests/test_a.py::test_x\n1 failed in 0.1s"
    )
    summary = summarize_rounds(
        failure, make_shell_round("pytest tests/test_b.py", "3 passed"), make_read_rounds(20)
    )
    assert "test_a.py::test_x" in get_section(summary, "Errors still open")
    next_summary = build_summary(
        [make_summary_message(summary), *make_shell_round("cd /repo && pytest tests/", "9 passed")], 1000
    )
    assert "failed" not in next_summary
    assert "9 passed" in next_summary


def test_build_summary_resolves_failure_after_passing_run_in_subshell():
    failure = make_shell_round("pytest", "pytest: command not found", is_error=True)
    assert "not found" not in summarize_rounds(
        failure, make_shell_round("(source env/bin/activate && pytest -x)", "5 passed")
    )


def test_build_summary_does_not_record_tool_option_as_file_content():
    summary = summarize_rounds(make_tool_round("sh", {"cmd": "cat lib/a.py", "timeout": 30000}, "x = 1"))
    assert "lib/a.py" in summary
    assert "30000" not in summary


def test_build_summary_retains_all_entity_states_at_small_budget():
    items = [{"name": f"Part {index}", "item_id": f"88123{index}"} for index in range(20)]
    orders = [{"order_id": f"W44{index}0", "items": items, "status": "pending"} for index in range(4)]
    summary = summarize_rounds(
        *(make_tool_round("get_order", {}, json.dumps(order)) for order in orders), budget=300
    )
    assert summary.count("status=pending") == 4


def test_build_summary_marks_pending_call_as_no_result():
    assert "no result: refund(order=A1)" in summarize_rounds(make_tool_round("refund", {"order": "A1"})[:1])


def test_build_summary_updates_plan_tasks_after_compaction():
    create_rounds = [
        make_tool_round("TaskCreate", {"subject": f"Step {index}"}, f"Task #{index} created")
        for index in (1, 2)
    ]
    update_round = make_tool_round("TaskUpdate", {"taskId": "1", "status": "completed"})
    summary = build_summary([make_summary_message(summarize_rounds(*create_rounds)), *update_round], 1000)
    assert "- [completed] #1 Step 1\n- [pending] #2 Step 2" in summary


def test_build_summary_records_latest_entity_fields_by_id():
    order = {"order_id": "W4417", "status": "pending", "items": [{"name": "Lamp", "item_id": "8812345"}]}
    summary = summarize_rounds(
        make_tool_round("get_order", {"order_id": "W4417"}, json.dumps(order)),
        make_tool_round("cancel_order", {"order_id": "W4417"}, json.dumps(order | {"status": "cancelled"})),
    )
    assert "- order_id=W4417: status=cancelled; {name=Lamp, item_id=8812345}" in summary
    assert "done: cancel_order(order_id=W4417)" in summary


def test_build_summary_updates_entity_state_from_nested_object():
    line = {"line_id": "L1002", "status": "suspended"}
    summary = summarize_rounds(
        make_tool_round("get_line", {"id": "L1002"}, json.dumps(line)),
        make_tool_round(
            "resume", {"id": "L1002"}, json.dumps({"message": "ok", "line": line | {"status": "active"}})
        ),
    )
    assert "- line_id=L1002: status=active" in summary
    assert "suspended" not in summary


def test_build_summary_lists_names_defined_by_edit():
    edit = {
        "path": "lib/a.py",
        "old": "def parse_line(): ...",
        "new": "def parse_line(): ...\ndef parse_row(): ...",
    }
    assert "- lib/a.py: def parse_row\n" in summarize_rounds(make_tool_round("edit", edit, "ok"))


def test_build_summary_restores_abbreviated_paths_on_recompaction():
    paths = {f"/home/dev/projects/storefront/{directory}/views.py" for directory in "abcdefgh"}
    summary = summarize_rounds(
        *(make_tool_round("write", {"path": path, "content": "x"}) for path in sorted(paths))
    )
    assert summary.count("/home/dev/projects/storefront/") == 1
    next_summary = build_summary(
        [make_summary_message(summary), *make_tool_round("write", {"path": min(paths), "content": "y"})], 1000
    )
    root = "/home/dev/projects/storefront/"
    lines = get_section(next_summary, "Files changed").replace("…/", root).split("\n")[1:-1]
    assert sorted(lines) == [f"- {path}" for path in sorted(paths)]


def test_build_summary_omits_base64_media():
    data = base64.b64encode(random.Random(0).randbytes(750_000)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    messages = [
        make_user_message([image, {"type": "text", "text": f"What is this? {data[:5000]}"}]),
        *make_tool_round("screenshot", {"image": data}, [image]),
        make_assistant_message(f"A cat. {data[:3000]}"),
    ]
    summary = build_summary(messages, 4096)
    assert "What is this?" in summary
    assert len(summary) < 400


SECRET_BODY = "aB3dE5gH7jK9mN1pQ2rS4tU6vW8xY0zC" * 2
SECRETS = [
    *(
        prefix + SECRET_BODY[:40]
        for prefix in ("sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "xoxb-", "AIza", "hf_")
    ),
    "AKIA" + "ABCD2345" * 2,
    f"eyJ{SECRET_BODY}.eyJ{SECRET_BODY}.{SECRET_BODY}",
    f"postgres://app:{SECRET_BODY[:20]}@db/main",
    f"Authorization: Bearer {SECRET_BODY}",
    f"aws_secret_access_key = {SECRET_BODY[:40]}",
    f"DB_PASSWORD={SECRET_BODY[:14]}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET_BODY}\n{SECRET_BODY}\n-----END RSA PRIVATE KEY-----",
    f"-----BEGIN PRIVATE KEY-----\n     2\t{SECRET_BODY}\n     3\t{SECRET_BODY}",
]


@pytest.mark.parametrize("secret", SECRETS)
def test_build_summary_redacts_credentials_in_tool_output(secret):
    assert REDACTED in redact_secrets(secret)
    summary = summarize_rounds(
        make_tool_round("read", {"path": "config/app.env"}, secret),
        make_shell_round(f"deploy '{secret}'", f"Error: rejected {secret}", is_error=True),
        make_tool_round("vault", {"name": "main"}, json.dumps({"id": "v1", "value": secret})),
        make_tool_round("whoami", {}, secret),
        [make_assistant_message(f"The file holds {secret} as its value.")],
    )
    assert SECRET_BODY[:10] not in summary
    assert "ABCD2345" not in summary


@pytest.mark.parametrize(
    "text",
    [
        "task-0123456789abcdefghij0123",
        "sk-learn-is-a-library-name",
        "API_KEY = read_key(v2)",
        "http://a:80/x@y",
    ],
)
def test_redact_secrets_preserves_non_credential_text(text):
    assert redact_secrets(text) == text


@pytest.mark.parametrize(
    "make_output",
    [
        lambda index: "\n".join(f"sku{row},{row}" for row in range(400)) + f"\ntotal 70{index}",
        lambda index: f"The count is 70{index}. " + "The shelf holds many things. " * 200,
        lambda index: json.dumps([{"sku": f"70{index}-{row}", "left": row} for row in range(300)]),
        lambda index: json.dumps({"rows": [{"left": row} for row in range(300)], "total": 700 + index}),
    ],
)
def test_build_summary_records_unknown_tool_calls_with_results(make_output):
    calls = [
        message
        for index in range(8)
        for message in make_tool_round("count", {"shelf": index}, make_output(index))
    ]
    summary = build_summary([make_user_message("Count the stock."), *calls], 4096)
    for text in (summary, build_summary([make_summary_message(summary), make_user_message("Go on.")], 4096)):
        assert all(re.search(rf"count\(shelf={index}\).*70{index}", text) for index in range(8))


def test_build_summary_quotes_latest_edit_only_for_source_files():
    def make_edit_round(path, old, new):
        return make_tool_round("edit", {"path": path, "old_text": old, "new_text": new}, "ok")

    summary = summarize_rounds(
        make_edit_round("tax.py", "def vat(x):\n    return x", "def vat(x):\n    return x * RATE"),
        make_edit_round(
            "tax.py", "def vat(x):\n    return x * RATE", "def vat(x):\n    return round(x * RATE)"
        ),
        make_edit_round("access.txt", "first", "opensesame"),
    )
    for text in (summary, build_summary([make_summary_message(summary), make_user_message("Go on.")], 1000)):
        assert get_section(text, "Commands and calls").strip() == (
            "- done: edit(tax.py) → replaced `return x * RATE` with `return round(x * RATE)`"
        )


def test_build_summary_ends_truncated_list_with_omission_marker():
    items = "\n".join(
        f"- Condition {index} is that the ledger holds {index * 37} entries." for index in range(60)
    )
    summary = build_summary(
        [
            make_user_message("When does it fail?"),
            make_assistant_message(f"It fails if all of these hold:\n{items}"),
        ],
        200,
    )
    dialogue = get_section(summary, "What was said").removesuffix("\nEnd of record.")
    assert "It fails if all of these hold:" in dialogue
    assert dialogue.endswith("[…]") or "Condition 59" in dialogue
