"""Tests for secret redaction in the record and the digest."""

import pytest

from compactd.history.injected_text import is_injected_text
from compactd.record import append_redacted_turns, build_summary
from tests.record.builders import (
    make_assistant_message,
    make_summary_message,
    make_tool_round,
    make_user_message,
)

API_TOKEN = "ghp_" + "aB3dE5gH7j" * 4


def render_record_and_digest(messages):
    return build_summary(messages, 2000) + append_redacted_turns("", messages, 2000)


@pytest.mark.parametrize(
    "paste",
    [
        f"GITHUB_TOKEN={API_TOKEN}",
        f"github:\n  token: {API_TOKEN}",
        f"```\nThe token for this is {API_TOKEN}\n```",
        f"docker login -u bob --password {API_TOKEN}",
        f"<system-reminder>\nThe file says that the token is {API_TOKEN}\n</system-reminder>",
    ],
)
def test_record_and_digest_redact_secret_in_user_paste(paste):
    output = render_record_and_digest(
        [make_user_message(f"Why does this fail?\n{paste}\nIt worked on Monday.")]
    )
    assert API_TOKEN[4:14] not in output
    assert output.count("It worked on Monday.") == 2


@pytest.mark.parametrize(
    "sentence", [f"Use the token {API_TOKEN} for the mirror.", f"토큰은 {API_TOKEN} 입니다."]
)
def test_record_and_digest_preserve_user_typed_sentence_verbatim(sentence):
    assert render_record_and_digest([make_user_message(sentence)]).count(sentence) == 2


@pytest.mark.parametrize(
    "messages",
    [
        make_tool_round("login", {"user": "bob", "password": "aB3dE5gH7j"}, "ok"),
        make_tool_round("set_variable", {"name": "DB_PASSWORD", "value": "aB3dE5gH7j"}, "ok"),
        make_tool_round(
            "get_app", {}, '{"id": "7", "env": [{"name": "DB_PASSWORD", "value": "aB3dE5gH7j"}]}'
        ),
        make_tool_round(
            "edit",
            {"path": "a.py", "old": "x", "new": f'password = "a # {API_TOKEN[4:]} and some more words"'},
        ),
        [make_assistant_message(f"The mirror takes {API_TOKEN} as its token.")],
        [make_summary_message(f"The mirror takes {API_TOKEN} as its token.")],
        [
            make_user_message(
                f"This session is being continued from a previous conversation.\nUse the token {API_TOKEN}."
            )
        ],
    ],
)
def test_build_summary_redacts_secret_from_non_user_source(messages):
    assert "aB3dE5gH7j" not in build_summary(messages, 2000)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<local-command-stdout>Done</local-command-stdout>", True),
        ("<task-notification>\nThe job ended.", True),
        ("# AGENTS.md instructions for /srv\n<INSTRUCTIONS>Be brief.</INSTRUCTIONS>", True),
        ("Stop hook feedback:\n[gate.sh]: Push first.", True),
        ("[Request interrupted by user]", True),
        ("[Request interrupted by user]\nUse the other file.", False),
        ("<ide_selection>x = 1</ide_selection>\nRename this.", False),
        ("<INSTRUCTIONS>Be brief.</INSTRUCTIONS>", False),
        ("What does <skill> mean?", False),
    ],
)
def test_is_injected_returns_true_only_without_user_text(text, expected):
    assert is_injected_text(text) == expected


def test_build_summary_redacts_secrets_in_unknown_tool_input_and_result():
    arguments = {"name": "DB_PASSWORD", "value": "tr0ub4dor", "args": ["mysql", "-pc0rrecth0rse"]}
    output = "password=b4tterystaple\n" + "row 1\n" * 500 + "api_key=9f8e7d6c5b4a39281706"
    summary = build_summary(
        [make_user_message("Set it up."), *make_tool_round("configure", arguments, output)], 1000
    )
    assert "configure(name=DB_PASSWORD" in summary
    assert not any(secret in summary for secret in ("tr0ub4dor", "c0rrecth0rse", "b4ttery", "9f8e7d6c"))
