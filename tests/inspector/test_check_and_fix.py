"""Tests for the `check` and `fix` commands."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compactd.checks.findings import check_conversation
from compactd.checks.repair import repair_conversation
from compactd.formats import UnreadableFile, conversation_from
from compactd.history.signing import Signer
from compactd.inspector.documents import OpenDocuments
from compactd.inspector.masking import mask_json
from tests.formats.logs import CHAT, EVENTS, RESPONSE, encode_event_stream, make_tool_result, make_tool_use
from tests.formats.variants import SOURCES, corrupt_values
from tests.inspector.samples import (
    ANTHROPIC_BLOCK,
    COMPACTD_BLOCK,
    ON_DEMAND_BETA,
    SIGNING_KEY,
    THINKING_BLOCK,
    THRESHOLD_BETA,
    UNSIGNED_BLOCK,
    make_assistant_message,
    make_request_body,
    make_snapshot,
    make_user_message,
)

USER_MESSAGE = make_user_message("Hi")
ASSISTANT_MESSAGE = make_assistant_message("Hello")
FIRST_BLOCK_PATH = "messages.0.content.0"
EDITS = [{"type": "compact_20260112"}, {"type": "clear_thinking_20251015"}]
# Each case is a file and the expected path of each problem, by rule.
REPAIRABLE_FILES = {
    "misplaced": (
        make_request_body(
            USER_MESSAGE, ASSISTANT_MESSAGE, make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE
        ),
        {"compaction_block_misplaced": "messages.2.content.0"},
    ),
    "block after text": (
        make_request_body(make_assistant_message("So", ANTHROPIC_BLOCK), USER_MESSAGE),
        {"compaction_block_misplaced": "messages.0.content.1"},
    ),
    "two blocks": (
        make_snapshot(ANTHROPIC_BLOCK, USER_MESSAGE, make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE),
        {"compaction_block_ambiguous": "tail.1.content.0", "compaction_block_misplaced": "tail.1.content.0"},
    ),
    "serialized nulls": (
        make_request_body(make_assistant_message({**COMPACTD_BLOCK, "citations": None}), USER_MESSAGE),
        {"extra": f"{FIRST_BLOCK_PATH}.compaction.citations"},
    ),
    "wrong beta": (
        make_snapshot(COMPACTD_BLOCK, USER_MESSAGE, beta=THRESHOLD_BETA),
        {"beta": "compaction_block"},
    ),
    "orphan result": (
        make_snapshot(COMPACTD_BLOCK, make_user_message(make_tool_result("a"), "Go on")),
        {"orphan_result": "tail.0.content.0"},
    ),
    "no result": (
        [USER_MESSAGE, make_assistant_message(make_tool_use("a")), USER_MESSAGE],
        {"unanswered_call": "messages.1.content.0"},
    ),
    "late result": (
        [
            USER_MESSAGE,
            make_assistant_message(make_tool_use("a")),
            make_user_message("Oh", make_tool_result("a")),
        ],
        {"late_result": "messages.2.content.1"},
    ),
    "chat without result": ([*CHAT[:3], CHAT[1]], {"unanswered_call": "messages.2"}),
    "chat without call": ({"messages": [*CHAT[:2], *CHAT[3:]]}, {"orphan_result": "messages.2"}),
    "stale thinking": (
        make_request_body(
            make_assistant_message(UNSIGNED_BLOCK),
            USER_MESSAGE,
            make_assistant_message(THINKING_BLOCK, "Ok"),
            USER_MESSAGE,
        ),
        {"stale_thinking": "messages.2.content.0"},
    ),
    "conflict": (
        make_request_body(USER_MESSAGE, compaction={"type": "summarize"}, stop_sequences=["."]),
        {"conflict": "stop_sequences"},
    ),
    "edits": (
        make_request_body(
            make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE, context_management={"edits": EDITS}
        ),
        {"conflict": "context_management.edits", "edit": "context_management.edits.1"},
    ),
    "thread": (
        make_request_body(USER_MESSAGE, thread={"type": "create"}),
        {"thread_unsupported_request": "thread"},
    ),
}
UNREPAIRABLE_FILES = {
    "edited": (
        make_request_body(make_assistant_message({**COMPACTD_BLOCK, "content": "Other"})),
        {"compaction_content_mismatch": FIRST_BLOCK_PATH},
    ),
    "truncated": (
        make_request_body(
            make_assistant_message({**COMPACTD_BLOCK, "signature": COMPACTD_BLOCK["signature"][:30]})
        ),
        {"compaction_signature_invalid": FIRST_BLOCK_PATH},
    ),
    "no signature": (
        make_snapshot(UNSIGNED_BLOCK, USER_MESSAGE),
        {"compaction_signature_invalid": "compaction_block"},
    ),
    "empty summary": ({**ANTHROPIC_BLOCK, "content": ""}, {"shape": "content"}),
    "no summary": ({**RESPONSE, "content": []}, {"no_summary": "content"}),
    "no summary, no type": (
        {"role": "assistant", "content": [], "stop_reason": "refusal"},
        {"no_summary": "content"},
    ),
    "text instead of block": (
        make_snapshot({"type": "text", "text": "So"}, USER_MESSAGE),
        {"shape": "compaction_block.type"},
    ),
    "incomplete stream": (encode_event_stream(EVENTS[:3]).encode(), {"incomplete_stream": "stop_reason"}),
    "multiple problems": (
        make_request_body(
            {"role": "robot", "content": "Hi"},
            make_assistant_message(COMPACTD_BLOCK, make_tool_use("a")),
            USER_MESSAGE,
        ),
        {
            "shape": "messages.0.role",
            "compaction_block_misplaced": "messages.1.content.0",
            "unanswered_call": "messages.1.content.1",
        },
    ),
}


@pytest.fixture(autouse=True)
def signing_key_env(monkeypatch):
    monkeypatch.setenv("COMPACTD_SIGNING_KEYS", SIGNING_KEY)


def get_paths_by_rule(result, key="problems"):
    return {problem["rule"]: problem["path"] for problem in result.stdout_json[key]}


@pytest.mark.parametrize("name", [*REPAIRABLE_FILES, *UNREPAIRABLE_FILES])
def test_check_reports_each_problem_with_path_and_fix(cli_runner, name):
    file, expected = (REPAIRABLE_FILES | UNREPAIRABLE_FILES)[name]
    result = cli_runner("check", "--json", file)
    assert (result.exit_code, get_paths_by_rule(result)) == (1, expected)
    stdout = cli_runner("check", file).stdout
    for problem in result.stdout_json["problems"]:
        assert problem["fix"]
        assert all((problem[key] or "") in stdout for key in ("path", "code", "fix"))


@pytest.mark.parametrize("name", REPAIRABLE_FILES)
def test_fix_returns_valid_file_in_same_format(cli_runner, name):
    file, _ = REPAIRABLE_FILES[name]
    fix_result = cli_runner("fix", file)
    assert fix_result.exit_code == 0
    assert fix_result.stderr.strip() != "Nothing to fix."
    original_check = cli_runner("check", "--json", file)
    fixed_check = cli_runner("check", "--json", fix_result.stdout_json)
    assert (fixed_check.exit_code, fixed_check.stdout_json["format"]) == (
        0,
        original_check.stdout_json["format"],
    )
    assert cli_runner("fix", fix_result.stdout_json).stdout_json == fix_result.stdout_json


@pytest.mark.parametrize("name", REPAIRABLE_FILES)
def test_mask_preserves_check_problems(cli_runner, name):
    file, expected = REPAIRABLE_FILES[name]
    assert get_paths_by_rule(cli_runner("check", "--json", cli_runner("mask", file).stdout_json)) == expected


@pytest.mark.parametrize(
    "name", ["edited", "truncated", "no signature", "empty summary", "multiple problems"]
)
def test_fix_returns_unrepairable_file_unchanged(cli_runner, name):
    file, _ = UNREPAIRABLE_FILES[name]
    fix_result = cli_runner("fix", file)
    assert (fix_result.exit_code, fix_result.stdout_json) == (1, file)
    assert fix_result.stderr.startswith("Not fixed")


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (ANTHROPIC_BLOCK, "issuer"),
        (Signer(["x" * 32]).sign_block(UNSIGNED_BLOCK), "key"),
        (mask_json(COMPACTD_BLOCK), "masked"),
        ({**COMPACTD_BLOCK, "signature": "compactd.1.abc…"}, "masked"),
        ({**COMPACTD_BLOCK, "encrypted_content": "<redacted>"}, "masked"),
    ],
)
def test_check_reports_unverifiable_block_as_not_checked(cli_runner, block, reason):
    result = cli_runner("check", "--json", make_snapshot(block, USER_MESSAGE))
    assert (result.exit_code, result.stdout_json["verified"]) == (0, [])
    assert reason in result.stdout_json["not_checked"][0]["message"]


def test_check_does_not_create_signing_key(cli_runner, compactd_home, monkeypatch):
    monkeypatch.delenv("COMPACTD_SIGNING_KEYS")
    assert get_paths_by_rule(cli_runner("check", "--json", make_snapshot(COMPACTD_BLOCK)), "not_checked") == {
        "signature": "compaction_block"
    }
    assert not compactd_home.exists()


def test_check_validates_beta_only_when_specified(cli_runner):
    file = make_request_body(make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE)
    assert get_paths_by_rule(cli_runner("check", "--json", file), "not_checked") == {"beta": FIRST_BLOCK_PATH}
    assert get_paths_by_rule(cli_runner("check", "--json", "--beta", THRESHOLD_BETA, file)) == {
        "beta": FIRST_BLOCK_PATH
    }
    report = cli_runner("check", "--json", "--beta", f"other,{ON_DEMAND_BETA}", file).stdout_json
    assert (report["ok"], report["not_checked"], report["verified"]) == (True, [], [FIRST_BLOCK_PATH])


@pytest.mark.parametrize(
    ("messages", "is_undated"),
    [
        (
            [
                make_assistant_message(ANTHROPIC_BLOCK),
                USER_MESSAGE,
                make_assistant_message(THINKING_BLOCK, "Ok"),
            ],
            False,
        ),
        (
            [
                USER_MESSAGE,
                make_assistant_message(UNSIGNED_BLOCK, THINKING_BLOCK, "Ok"),
                USER_MESSAGE,
                make_assistant_message({**THINKING_BLOCK, "thinking": "So."}, "Ok"),
            ],
            False,
        ),
        (
            [
                make_assistant_message(COMPACTD_BLOCK),
                USER_MESSAGE,
                make_assistant_message(THINKING_BLOCK, "Ok"),
            ],
            True,
        ),
        ([make_assistant_message(UNSIGNED_BLOCK), make_assistant_message(THINKING_BLOCK, "Ok")], True),
    ],
)
def test_check_accepts_possibly_valid_thinking(cli_runner, messages, is_undated):
    result = cli_runner("check", "--json", messages)
    assert result.exit_code == 0
    assert ("undated_thinking" in get_paths_by_rule(result, "not_checked")) == is_undated


def test_fix_adds_only_required_betas(cli_runner):
    edits = {"edits": [{"type": "clear_thinking_20251015"}]}
    fix_result = cli_runner(
        "fix",
        make_request_body(
            make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE, betas=["other"], context_management=edits
        ),
    )
    assert (fix_result.exit_code, fix_result.stdout_json["betas"]) == (
        0,
        ["other", ON_DEMAND_BETA, "context-management-2025-06-27"],
    )
    assert cli_runner(
        "fix", make_request_body(make_assistant_message(UNSIGNED_BLOCK), USER_MESSAGE, betas=["other"])
    ).stdout_json["betas"] == [
        "other",
        THRESHOLD_BETA,
    ]


def test_check_accepts_response_ending_with_tool_call(cli_runner):
    assert cli_runner("check", {**RESPONSE, "content": [make_tool_use("a")]}).exit_code == 0
    assert cli_runner("check", {"choices": [{"message": CHAT[2]}]}).exit_code == 0


def test_fix_drops_messages_before_misplaced_block_only_with_summarized_option(cli_runner):
    file = make_request_body(
        USER_MESSAGE, ASSISTANT_MESSAGE, make_user_message("Next"), make_assistant_message(COMPACTD_BLOCK)
    )
    assert cli_runner("fix", file).stdout_json == make_request_body(
        make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE, ASSISTANT_MESSAGE, make_user_message("Next")
    )
    assert cli_runner("fix", "--summarized", 2, file).stdout_json == make_request_body(
        make_assistant_message(COMPACTD_BLOCK), make_user_message("Next")
    )
    assert cli_runner(
        "fix", "--summarized", 2, cli_runner("fix", file).stdout_json
    ).stdout_json == make_request_body(make_assistant_message(COMPACTD_BLOCK), make_user_message("Next"))
    assert cli_runner("fix", "--summarized", 9, file).exit_code == 2
    assert cli_runner("fix", "--summarized", 1, [USER_MESSAGE, ASSISTANT_MESSAGE]).exit_code == 2


def test_fix_preserves_both_summaries_of_adjacent_blocks(cli_runner):
    latest_message = make_assistant_message({**ANTHROPIC_BLOCK, "content": "The newer summary"})
    assert cli_runner(
        "fix", [make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE, latest_message]
    ).stdout_json == [
        latest_message,
        USER_MESSAGE,
    ]
    fix_result = cli_runner("fix", [latest_message, make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE])
    assert (fix_result.exit_code, fix_result.stdout_json[0]) == (0, make_assistant_message(COMPACTD_BLOCK))
    assert "The newer summary" in fix_result.stdout


def test_fix_preserves_text_of_orphan_result(cli_runner):
    messages = [
        USER_MESSAGE,
        make_assistant_message(make_tool_use("a")),
        USER_MESSAGE,
        ASSISTANT_MESSAGE,
        make_user_message(make_tool_result("a")),
    ]
    assert cli_runner("fix", messages).stdout_json == [
        USER_MESSAGE,
        make_assistant_message(make_tool_use("a")),
        make_user_message(make_tool_result("a"), "Hi"),
        ASSISTANT_MESSAGE,
    ]
    assert "print('hi')" in cli_runner("fix", [make_user_message(make_tool_result("a"))]).stdout


def test_fix_preserves_all_parts_of_orphan_result(cli_runner):
    search_result = {
        "type": "search_result",
        "source": "wiki",
        "title": "Ports",
        "content": make_user_message("8443")["content"],
    }
    parts = [search_result, {"type": "tool_reference", "tool_name": "deploy"}]
    orphan_message = make_user_message({**make_tool_result("a"), "content": parts, "is_error": True})
    text_block, retained_block = cli_runner("fix", [orphan_message]).stdout_json[0]["content"]
    assert retained_block == search_result
    assert "deploy" in text_block["text"]
    assert "failed" in text_block["text"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = [CHAT[1], {"role": "tool", "tool_call_id": "a", "content": [image]}]
    assert cli_runner("fix", chat).stdout_json[-1] == {"role": "user", "content": [image]}


def test_fix_reports_failure_to_drop_summarized_messages(cli_runner):
    result = cli_runner(
        "fix",
        "--summarized",
        2,
        [USER_MESSAGE, make_assistant_message({"type": "text"}), make_assistant_message(COMPACTD_BLOCK)],
    )
    assert (result.exit_code, len(result.stdout_json)) == (1, 3)
    assert "No message was dropped" in result.stderr


def test_fix_preserves_other_content_of_openai_chat(cli_runner):
    fixed_body = cli_runner("fix", {"seed": 1, "messages": [*CHAT[:3], CHAT[0], CHAT[1]]}).stdout_json
    inserted_result = {"role": "tool", "tool_call_id": "a", "content": "No result was recorded."}
    assert fixed_body == {"seed": 1, "messages": [*CHAT[:3], inserted_result, CHAT[0], CHAT[1]]}


def test_fix_writes_output_file_and_rejects_input_path(cli_runner, file_factory, tmp_path):
    file = file_factory([USER_MESSAGE, make_assistant_message(COMPACTD_BLOCK)])
    assert cli_runner("fix", file, "-o", file).exit_code == 2
    assert cli_runner("fix", file, "-o", tmp_path / "out.json").stdout == ""
    assert json.loads((tmp_path / "out.json").read_text()) == [
        make_assistant_message(COMPACTD_BLOCK),
        USER_MESSAGE,
    ]


CALL_IDS = st.sampled_from("abc")
MESSAGE_STRATEGY = st.one_of(
    st.lists(st.one_of(st.just("Hi"), CALL_IDS.map(make_tool_result)), min_size=1, max_size=3).map(
        lambda parts: make_user_message(*parts)
    ),
    st.lists(
        st.one_of(
            st.sampled_from(["Ok", THINKING_BLOCK, COMPACTD_BLOCK, ANTHROPIC_BLOCK]),
            CALL_IDS.map(make_tool_use),
        ),
        min_size=1,
        max_size=3,
        unique_by=str,
    ).map(lambda parts: make_assistant_message(*parts)),
)


@settings(max_examples=300)
@given(st.lists(MESSAGE_STRATEGY, min_size=1, max_size=6))
def test_fix_repairs_any_order_of_blocks_and_tool_pairs(messages):
    repair = repair_conversation(conversation_from(messages), Signer([SIGNING_KEY]))
    assert repair.remaining_problems == []
    assert json.dumps(repair.value).count('"Hi"') == json.dumps(messages).count('"Hi"')


@settings(max_examples=500)
@given(corrupt_values([*SOURCES, *(file for file, _ in REPAIRABLE_FILES.values())]))
def test_inspector_handles_any_parsable_input(value):
    try:
        conversation = conversation_from(value)
    except UnreadableFile:
        return
    documents = OpenDocuments(Signer([SIGNING_KEY]))
    document = documents.add_document("a", conversation)
    other_document = documents.add_document(
        "b", conversation_from([make_assistant_message(COMPACTD_BLOCK), USER_MESSAGE])
    )
    assert len(document.get_lines(0, 10_000)) == document.build_overview()["lines"]
    assert (
        document.build_comparison(other_document)["tokens"]["before"]
        == other_document.build_comparison(document)["tokens"]["after"]
    )
    assert document.build_comparison(document)["added"] == []
    assert repair_conversation(conversation, None).format_report()
    if conversation.kind.is_log and conversation.body["messages"]:
        assert check_conversation(conversation, None).problems == []


def test_check_and_fix_apply_claude_api_constraints(cli_runner):
    tool_pair = [
        {"role": "assistant", "content": [make_tool_use("a")]},
        {"role": "user", "content": [make_tool_result("a")]},
    ]
    blank_messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("Hi", " ")]}]
    messages = [
        *blank_messages,
        {"role": "assistant", "content": []},
        {"role": "user", "content": "Hm?"},
        *tool_pair,
    ]
    problems = cli_runner("check", [*messages, *tool_pair], "--json").stdout_json["problems"]
    assert [(problem["rule"], problem["path"]) for problem in problems] == [
        ("blank", "messages.0.content.1"),
        ("blank", "messages.1"),
        ("repeated_id", "messages.5.content.0"),
    ]
    fix_result = cli_runner("fix", [*messages, *tool_pair])
    assert fix_result.exit_code == 0
    assert len(fix_result.stdout_json) == 6
