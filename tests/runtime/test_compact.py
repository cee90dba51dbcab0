"""The `compactd.compact` function."""

import copy
from pathlib import Path

import pytest

import compactd
from compactd.checks.findings import check_conversation
from compactd.formats import conversation_from
from compactd.runtime import keys
from tests.support.messages import (
    make_assistant_message,
    make_dialogue,
    make_filler_text,
    make_thinking_block,
    make_tool_result,
    make_tool_round,
    make_tool_use,
    make_unsigned_block,
    make_user_message,
)


def test_compact_preserves_openai_chat_format():
    tool_call = {"id": "a", "type": "function", "function": {"name": "lookup", "arguments": "{}"}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *(
            {"role": role, "content": f"{role} {number}"}
            for number in range(3)
            for role in ("user", "assistant")
        ),
        {"role": "user", "content": "Look it up."},
        {"role": "assistant", "content": None, "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "a", "content": "Found."},
    ]
    messages = compactd.compact(chat, keep_turns=1).messages
    assert messages[0] == chat[0]
    assert "user 2" in messages[1]["content"]
    assert messages[2:] == chat[-3:]


def test_compact_strips_stale_thinking_without_mutating_input():
    messages = [
        *make_dialogue(20, 200),
        make_user_message("Think."),
        make_assistant_message(make_thinking_block("Hm."), "Done."),
    ]
    original = copy.deepcopy(messages)
    compacted = compactd.compact(messages, budget=500, keep_turns=1)
    assert messages == original
    assert compacted.messages[1:] == [make_user_message("Think."), make_assistant_message("Done.")]
    assert compacted.summary in compacted.messages[0]["content"][0]["text"]
    assert compacted.tokens_after < 700 < 3000 < compacted.tokens_before


def test_compact_retains_latest_rounds_of_tool_loop():
    tool_loop = [
        make_user_message("Check the shelves."),
        *make_tool_round("one"),
        *make_tool_round("two"),
        *make_tool_round(make_filler_text(3000)),
    ]
    assert compactd.compact(tool_loop).messages[1:] == tool_loop[3:]
    assert len(compactd.compact(tool_loop, window=2000).messages) == 1
    pending_history = [
        *tool_loop,
        make_assistant_message(make_tool_use("a"), make_tool_use("b")),
        make_user_message(make_tool_result("a", "three")),
    ]
    assert compactd.compact(pending_history, keep_turns=0).messages[1:] == pending_history[-2:]


def test_compact_ignores_messages_before_last_block():
    messages = [
        make_user_message("Forgotten."),
        make_assistant_message(make_unsigned_block("The gist."), "So."),
        *make_dialogue(3),
        make_assistant_message(make_unsigned_block(None), "End."),
    ]
    compacted = compactd.compact(messages)
    assert "The gist." in compacted.summary
    assert "Forgotten." not in compacted.summary
    assert compacted.messages[-1] == make_assistant_message("End.")


def test_compact_recompacts_output_without_loss_or_nesting():
    messages = [make_user_message("Never use tabs."), make_assistant_message("Noted.")]
    for _ in range(5):
        messages = compactd.compact([*messages, *make_dialogue(10, 200)], budget=1000).messages
    assert str(messages).count("Never use tabs.") == 1
    assert str(messages).count("<conversation_summary>") == 1


ORPHAN_RESULT_HISTORIES = {
    "Messages": [
        *make_dialogue(3, 50),
        make_user_message(make_tool_result("gone")),
        make_assistant_message("Ok"),
    ],
    "chat": [
        *make_dialogue(3, 50),
        {"role": "tool", "tool_call_id": "gone", "content": "Found."},
        make_assistant_message("Ok"),
    ],
    "Responses": [
        *({"role": role, "content": "Look it up."} for role in ("user", "assistant") * 3),
        {"type": "function_call_output", "call_id": "gone", "output": "Found."},
        {"role": "assistant", "content": "Ok"},
    ],
}


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("api_format", ORPHAN_RESULT_HISTORIES)
def test_compact_repairs_retained_orphan_tool_result(api_format, signed):
    compacted = compactd.compact(ORPHAN_RESULT_HISTORIES[api_format], signed=signed)
    assert check_conversation(conversation_from(compacted.body), keys.load_or_create_signer()).problems == []
    assert "no matching call" in compacted.repairs[1]
    assert "earlier tool call" in str(compacted.messages)


def test_compact_leaves_tool_call_pending_only_in_last_turn():
    pending_history = [
        *make_dialogue(3, 50),
        make_user_message("Go."),
        make_assistant_message(make_tool_use("a"), make_tool_use("b")),
        make_user_message(make_tool_result("a")),
    ]
    compacted = compactd.compact(pending_history)
    assert compacted.messages[-2:] == pending_history[-2:]
    assert "pending tool call" in compacted.repairs[0]
    compacted = compactd.compact([*pending_history, make_user_message("Never mind.")])
    assert check_conversation(conversation_from(compacted.body), None).problems == []
    assert "awaits" not in str(compacted)
    assert compactd.compact(make_dialogue(3, 50)).repairs == ()


@pytest.mark.parametrize("invalid_input", ["chat.json", b"[]", Path("chat.json")])
def test_compact_rejects_text_or_path(invalid_input):
    with pytest.raises(compactd.CompactdError, match="must be a list or dict"):
        compactd.compact(invalid_input)
