"""Tests that text in an unknown field or type is parsed, or rejected with an error that names the cause."""

import pytest

import compactd
from compactd.formats import UnreadableFile, conversation_from
from tests.formats.logs import (
    CHAT,
    CLAUDE_CODE,
    CODEX,
    EVENTS,
    MESSAGES,
    PI,
    format_message_outline,
    make_claude_assistant_entry,
    make_claude_user_entry,
    make_codex_item,
    make_codex_message,
    make_pi_entry,
    make_tool_result,
    make_tool_use,
    read_records,
)

RULE = "Never deploy on Friday."


def make_message(*parts, role="user", **fields):
    return {"role": role, "content": list(parts), **fields}


REJECTED_INPUTS = {
    "unknown Responses part": (
        {"input": [make_message({"type": "memo", "says": RULE})]},
        "`memo` block of input.0",
    ),
    "unknown Responses item": ({"input": [make_message(RULE, type="MESSAGE")]}, "`MESSAGE` item at input.0"),
    "Responses item in chat": (
        [*CHAT, {"type": "function_call_output", "output": "ok"}],
        "`output` of messages.5",
    ),
    "Gemini": ([{"role": "user", "parts": [{"text": RULE}]}], "`parts` of messages.0"),
    "serialized LangChain object": ({"messages": [{"lc": 1, "kwargs": {"content": RULE}}]}, "`kwargs`"),
    "AI SDK calls": (
        [CHAT[0], make_message({"type": "tool-call", "input": {"a": 1}}, role="assistant")],
        "tool-call",
    ),
    "AI SDK parts": ([{"role": "user", "content": "Hi", "parts": [{"text": RULE}]}], "`parts`"),
    "audio transcript": ([*CHAT, {"role": "assistant", "audio": {"transcript": RULE}}], "`audio`"),
    "chat tool calls in Messages body": ({"system": "Hi", "messages": CHAT[1:3]}, "`tool_calls`"),
    "unknown block with unspaced text": ([make_message({"type": "memo", "says": "金曜日は禁止"})], "`memo`"),
    "unknown block in snapshot": (
        {"tail": [*MESSAGES, make_message({"type": "memo", "says": RULE})]},
        "tail.4",
    ),
    "unknown stream event": ([*EVENTS, {"type": "memo", "says": RULE}], "event `memo`"),
    "two pi logs": ([*PI, *PI], "2 sessions"),
    "two Claude Code logs": (
        [*CLAUDE_CODE, make_claude_user_entry("5", None, "Hi", sessionId="other")],
        "2 sessions",
    ),
    "two streams": ([*EVENTS, *EVENTS], "2 streams"),
    "unknown block in log": (
        [*CLAUDE_CODE, make_claude_user_entry("5", "4", [{"type": "memo", "says": RULE}])],
        "block `memo`",
    ),
    "unknown entry in log": (
        [*CLAUDE_CODE, {"type": "tool_result", "message": {"parts": [1]}}],
        "`tool_result`",
    ),
    "API message in log": ([*CLAUDE_CODE, MESSAGES[0]], "entry"),
    "string line in log": ([*CLAUDE_CODE, RULE], "not a JSON object"),
    "Gemini parts in log": ([{**CLAUDE_CODE[1], "message": {"parts": [{"text": RULE}]}}], "`parts`"),
    "chat tool calls in log": ([{**CLAUDE_CODE[2], "message": CHAT[2]}], "`tool_calls`"),
    "unlinked entries": (
        [make_claude_user_entry("1", None, RULE), make_claude_assistant_entry("2", None, "Ok")],
        "no parent",
    ),
    "encrypted summary without history": ([{"type": "compacted", "payload": {}}, *CODEX], "encrypted"),
    "unknown Codex role": ([*CODEX, make_codex_message("narrator", "Later")], "role `narrator`"),
    "unknown Codex item": ([*CODEX, make_codex_item(type="memo", says=RULE)], "item `memo`"),
    "unknown Codex entry": ([*CODEX, {"type": "event", "payload": {"message": RULE}}], "entry `event`"),
    "unknown pi role": ([*PI, make_pi_entry("5", "4", "narrator", "Later")], "role `narrator`"),
    "unknown pi entry": ([*PI, {"type": "memo", "id": "5", "parentId": "4", "text": RULE}], "entry `memo`"),
    "Anthropic tool result in pi log": (
        [*PI[:3], make_pi_entry("3", "2", "user", [make_tool_result("a")])],
        "`tool_result`",
    ),
    "unknown header in pi log": ([{"type": "session_start"}, *PI[1:]], "no conversation"),
    "unlinked pi reply": ([*PI[:2], make_pi_entry("2", None, "assistant", "Ok")], "parent"),
}


@pytest.mark.parametrize(("value", "expected_cause"), REJECTED_INPUTS.values(), ids=REJECTED_INPUTS)
def test_compact_rejects_unknown_text_and_names_cause(value, expected_cause):
    with pytest.raises(UnreadableFile) as error_info:
        compactd.compact(value)
    assert expected_cause in str(error_info.value)
    assert RULE not in str(error_info.value)


@pytest.mark.parametrize(
    "value",
    [
        [
            *CLAUDE_CODE[:3],
            make_claude_user_entry(
                "3", "2", [{**make_tool_result("a"), "content": [{"type": "memo", "says": RULE}]}]
            ),
        ],
        [*CODEX, make_codex_item(type="function_call_output", call_id="a", output=RULE)],
        [*CODEX, make_codex_item(type="function_call_output", output=RULE)],
        [*CODEX, make_codex_item(type="agent_message", content=[{"type": "input_text", "text": RULE}])],
        [*CODEX, {"type": "inter_agent_communication", "payload": {"content": RULE}}],
        [
            *CODEX,
            make_codex_item(type="message", role="assistant", content=[{"type": "refusal", "refusal": RULE}]),
        ],
        [*CODEX, make_codex_item(type="image_generation_call", revised_prompt=RULE, result="AAAA")],
        [CHAT[0], make_message({"type": "input_text", "text": RULE})],
    ],
)
def test_conversation_from_keeps_unknown_text_with_known_role(value):
    assert RULE in str(conversation_from(value).body["messages"])


def test_log_parser_deduplicates_tool_result():
    log = [
        make_claude_user_entry("1", None, "Go"),
        make_claude_assistant_entry("2", "1", make_tool_use("a")),
        make_claude_user_entry("3", "2", [make_tool_result("a"), make_tool_result("a")]),
    ]
    assert str(read_records(log).body).count("print(") == 1


def test_conversation_from_ignores_unknown_metadata():
    annotated_chat = [
        {**message, "sent": "2 May 2026", "reasoning_content": "Let me see"} for message in CHAT
    ]
    assert conversation_from(annotated_chat).body == conversation_from(CHAT).body
    log = [
        *CLAUDE_CODE,
        make_claude_user_entry("5", "4", [{"type": "hologram"}]),
        {"type": "motto", "motto": "Fix it all"},
    ]
    assert format_message_outline(read_records(log)) == format_message_outline(read_records(CLAUDE_CODE))
    assert read_records(log).notes == ("Unknown types were skipped: `hologram`, `motto`.",)
