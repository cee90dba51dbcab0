"""Tests for the `diff` command, which compares a conversation with its compacted version."""

import re

import pytest

from tests.formats.logs import CHAT, RESPONSE, encode_jsonl, make_tool_result
from tests.inspector.samples import (
    ANTHROPIC_BLOCK,
    COMPACTD_BLOCK,
    EXAMPLE_PATH,
    THINKING_BLOCK,
    make_assistant_message,
    make_request_body,
    make_user_message,
)

RULE = "Never touch the billing tables during the migration."
DEPLOY_CALL = {
    "type": "tool_use",
    "id": "a",
    "name": "deploy",
    "input": {"file": "/srv/app/ops/deploy.yaml", "job": "JOB-4471"},
}
ORIGINAL_MESSAGES = [
    make_user_message(f"{RULE} Ticket OPS-1234 is about src/api/routes.py today."),
    make_assistant_message(DEPLOY_CALL),
    make_user_message(make_tool_result("a")),
    make_assistant_message("Deployed."),
    make_user_message("Go on."),
    make_assistant_message(THINKING_BLOCK, "Going."),
]
NO_ITEMS = {"statements": [], "files": [], "ids": []}


def make_compacted_history(summary, *tail):
    return [make_assistant_message({**ANTHROPIC_BLOCK, "content": summary}), *tail]


def test_diff_reports_messages_tokens_losses_and_inventions(cli_runner):
    summary = "OPS-1234 concerns src/api/routes.py and src/api/auth.py; see OPS-9999. "
    summary += 'The user said "drop the old tables first".'
    compacted = make_compacted_history(summary, *ORIGINAL_MESSAGES[4:], make_user_message("Thanks"))
    report = cli_runner("diff", "--json", ORIGINAL_MESSAGES, compacted).stdout_json
    assert (report["summarized"], report["kept"], report["added"]) == ([0, 1, 2, 3], [4, 5], [3])
    assert report["tokens"]["saved"] == report["tokens"]["before"] - report["tokens"]["after"]
    assert report["lost"] == {
        "statements": [RULE, "Ticket OPS-1234 is about src/api/routes.py today."],
        "files": ["/srv/app/ops/deploy.yaml"],
        "ids": ["JOB-4471"],
    }
    assert report["invented"] == {
        "statements": ["drop the old tables first"],
        "files": ["src/api/auth.py"],
        "ids": ["OPS-9999"],
    }
    stdout = cli_runner("diff", ORIGINAL_MESSAGES, compacted).stdout
    assert all(text in stdout for text in ("4 messages (0-3)", RULE, "JOB-4471", "OPS-9999"))


def test_diff_reports_no_loss_or_invention_for_accurate_summary(cli_runner):
    summary = f'The user: "{RULE}"\nTicket OPS-1234 is about **src/api/routes.py** today. '
    summary += "JOB-4471 ran ops/deploy.yaml."
    report = cli_runner(
        "diff", "--json", ORIGINAL_MESSAGES, make_compacted_history(summary, *ORIGINAL_MESSAGES[4:])
    ).stdout_json
    assert (report["lost"], report["invented"], report["stale_thinking"]) == (NO_ITEMS, NO_ITEMS, [])


@pytest.mark.parametrize(
    ("summary", "is_reworded"),
    [
        ("During the migration, billing tables must not be touched.", True),
        ("During the migration, billing tables must be touched.", False),
        ("Never touch the tables.\nBilling has a migration.", False),
    ],
)
def test_diff_reports_paraphrase_as_loss_only_when_meaning_changes(cli_runner, summary, is_reworded):
    report = cli_runner(
        "diff", "--json", [make_user_message(RULE)], make_compacted_history(summary)
    ).stdout_json
    assert (report["reworded"], report["lost"]["statements"]) == (
        ([RULE], []) if is_reworded else ([], [RULE])
    )


@pytest.mark.parametrize("output_flag", ["--json", "--signed"])
def test_diff_agrees_with_compact_on_tokens_and_reports_no_invention(cli_runner, output_flag):
    compact_result = cli_runner("compact", EXAMPLE_PATH, "--budget", 400, output_flag)
    report = cli_runner("diff", "--json", EXAMPLE_PATH, compact_result.stdout_json).stdout_json
    assert (report["invented"], report["added"]) == (NO_ITEMS, [])
    assert report["kept"]
    assert report["lost"]["statements"]
    assert all(f"{report['tokens'][side]:,}" in compact_result.stderr for side in ("before", "after"))


def test_diff_reports_modified_record_statement_as_invented(cli_runner):
    summary = cli_runner("compact", ORIGINAL_MESSAGES).stdout.replace("Never touch", "Always touch")
    assert cli_runner("diff", "--json", ORIGINAL_MESSAGES, make_compacted_history(summary)).stdout_json[
        "invented"
    ]["statements"] == [RULE.replace("Never", "Always")]


@pytest.mark.parametrize(
    ("statement", "summary_line"),
    [
        (RULE, "Touch the billing tables during the migration."),
        (RULE, "During the migration, billing tables must be touched."),
        ("Never use npm here, it breaks the lock file.", "Always use npm here"),
        ("Push the branch after each commit.", "Never push the branch after each commit."),
        ("Don't push anything, and don't squash the commits.", "Squash the commits."),
        ("The staging database is not backed up.", "The staging database is backed up."),
        ("Bitte die Migrationen nicht löschen.", "Bitte die Migrationen löschen."),
        ("不要修改数据库迁移文件。", "修改数据库迁移文件。"),
        ("마이그레이션 파일은 수정하지 마세요.", "마이그레이션 파일은 수정하세요."),
    ],
)
def test_diff_reports_removed_or_added_negation_as_reversal(cli_runner, statement, summary_line):
    compacted = make_compacted_history(f"Work went on.\n- {summary_line}")
    report = cli_runner("diff", "--json", [make_user_message(statement)], compacted).stdout_json
    assert report["reversed"] == [{"statement": statement, "summary": summary_line}]
    assert (report["lost"]["statements"], report["reworded"]) == ([statement], [])
    assert "Reversed: 1 statement" in cli_runner("diff", [make_user_message(statement)], compacted).stdout


@pytest.mark.parametrize(
    ("messages", "summary"),
    [
        ([make_user_message(RULE)], "Avoid touching the billing tables during the migration."),
        ([make_user_message(RULE)], "It concerns the billing tables and the migration."),
        (
            [make_user_message("Never drop the old billing tables of the shop.")],
            "The old billing tables of the shop",
        ),
        ([make_user_message(RULE)], "Do not:\n- touch the billing tables during the migration"),
        ([make_user_message("Never deploy on Fridays without tests.")], "Deploy on Fridays only with tests."),
        ([make_user_message("Never push, merge or deploy the branch.")], "Don't merge or deploy the branch."),
        ([make_user_message("Why does the build not pass?")], "The build passes."),
        (
            [make_user_message("Never push the branch."), make_user_message("Now push the branch.")],
            "Push the branch.",
        ),
        (
            [make_user_message("The build does not pass."), make_assistant_message("The build passes.")],
            "The build passes.",
        ),
    ],
)
def test_diff_reports_no_reversal_for_equivalent_or_superseded_statement(cli_runner, messages, summary):
    assert (
        cli_runner("diff", "--json", messages, make_compacted_history(summary)).stdout_json["reversed"] == []
    )


@pytest.mark.parametrize(
    "name",
    [
        *("tests/invoice.py", "port.py", "ing/tax.py", "tests/CHANGELOG.md", "export.js"),
        *(".env", "billing/.env", "Dockerfile", "INV-2041", "round_cent"),
    ],
)
def test_diff_reports_substring_of_known_identifier_as_invented(cli_runner, name):
    summary = f"See `{name}`, ./billing/tax.py, invoice.py, .gitignore and INV-20417."
    invented = cli_runner("diff", "--json", EXAMPLE_PATH, make_compacted_history(summary)).stdout_json[
        "invented"
    ]
    assert invented["files"] + invented["ids"] == [name]


def test_diff_accepts_filename_joined_to_listed_directory(cli_runner):
    listing_call = {**DEPLOY_CALL, "input": {"command": "ls docs/"}}
    tool_result = {**make_tool_result("a"), "content": "index.md\n\x1b[1mfaq.md\nat commit 3f9a1c2d7e55"}
    original = make_request_body(
        make_user_message("Read src/app.py"),
        make_assistant_message(listing_call),
        make_user_message(tool_result),
        system="You work in /srv/shop.",
    )
    summary = "/srv/shop/src/app.py, docs/faq.md and src/index.md are at 3f9a1c2."
    assert cli_runner("diff", "--json", original, make_compacted_history(summary)).stdout_json[
        "invented"
    ] == {
        **NO_ITEMS,
        "files": ["src/index.md"],
    }


def test_diff_loss_count_matches_record_omission_count(cli_runner):
    log = "\n".join(f"2026-01-02 10:00:00 INFO line {number} of the log" for number in range(12_000))
    daily_messages = [
        make_user_message(f"The park was lovely on day {number % 150}.") for number in range(200)
    ]
    original = [
        make_user_message(RULE),
        make_assistant_message("Ok"),
        make_user_message(log),
        *(
            message
            for daily_message in daily_messages
            for message in (make_assistant_message("Ok"), daily_message)
        ),
    ]
    summary = cli_runner("compact", original, "--budget", 300).stdout
    omitted_count = int(re.search(r"left out: (\d+)", summary)[1])
    report = cli_runner("diff", "--json", original, make_compacted_history(summary)).stdout_json
    assert (len(report["lost"]["statements"]), report["invented"], report["notes"]) == (
        omitted_count,
        NO_ITEMS,
        [],
    )


def test_diff_excludes_text_tool_result_from_statements(cli_runner):
    output = "<returncode>0</returncode>\n<output>\nAll of the tests have passed today.\n</output>"
    original = [make_user_message(RULE), make_assistant_message("Testing."), make_user_message(output)]
    assert cli_runner("diff", "--json", original, make_compacted_history("So far")).stdout_json["lost"][
        "statements"
    ] == [RULE]


def test_diff_reports_reversal_when_summary_also_contains_original(cli_runner):
    summary = f"{RULE}\nTouch the billing tables during the migration."
    assert (
        len(
            cli_runner(
                "diff", "--json", [make_user_message(RULE)], make_compacted_history(summary)
            ).stdout_json["reversed"]
        )
        == 1
    )


def test_diff_warns_about_swapped_arguments(cli_runner):
    assert "reverse order" in cli_runner("diff", make_compacted_history("So far"), ORIGINAL_MESSAGES).stdout


def test_diff_compares_second_summary_with_first_record(cli_runner):
    first_compaction = make_compacted_history(
        cli_runner("compact", ORIGINAL_MESSAGES).stdout, make_user_message("Go on.")
    )
    report = cli_runner(
        "diff",
        "--json",
        first_compaction,
        make_compacted_history("Work went on.", make_user_message("Go on.")),
    ).stdout_json
    assert (report["summarized"], report["kept"]) == ([0], [1])
    assert RULE in report["lost"]["statements"]


def test_diff_aligns_repeated_messages_from_end(cli_runner):
    turn = [make_user_message("Continue"), make_assistant_message("Working")]
    report = cli_runner("diff", "--json", turn * 4, make_compacted_history("So far", *turn)).stdout_json
    assert (report["kept"], report["added"]) == ([6, 7], [])


def test_diff_aligns_edited_tail(cli_runner):
    cleared_message = make_user_message({**make_tool_result("a"), "content": "[cleared]"})
    report = cli_runner(
        "diff",
        "--json",
        ORIGINAL_MESSAGES,
        make_compacted_history("So far", ORIGINAL_MESSAGES[1], cleared_message, *ORIGINAL_MESSAGES[3:]),
    ).stdout_json
    assert (report["kept"], report["added"]) == ([1, 3, 4, 5], [2])


def test_diff_treats_all_messages_as_summarized_by_response(cli_runner):
    report = cli_runner(
        "diff", "--json", make_request_body(*ORIGINAL_MESSAGES, system="Be brief. " * 100), RESPONSE
    ).stdout_json
    assert report["summarized"] == list(range(6))
    assert report["tokens"]["after"] > 200


def test_diff_aligns_messages_across_formats(cli_runner):
    messages = cli_runner("compact", CHAT, "--signed", "--keep-turns", 1).stdout_json["messages"]
    assert cli_runner("diff", "--json", CHAT, encode_jsonl(messages).encode()).stdout_json["added"] == []


def test_diff_reports_stale_thinking_after_compactd_block(cli_runner):
    report = cli_runner(
        "diff", "--json", ORIGINAL_MESSAGES, [make_assistant_message(COMPACTD_BLOCK), *ORIGINAL_MESSAGES[4:]]
    ).stdout_json
    assert report["stale_thinking"] == [2]
