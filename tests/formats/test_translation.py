"""Tests that compaction and repair preserve the format of non-Anthropic message lists."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseFunctionToolCall

import compactd
from compactd.apis.responses.encrypted_content import ItemContent, encode_compaction_item
from compactd.apis.responses.inbound.request_parser import parse_items
from compactd.checks.findings import check_conversation
from compactd.checks.repair import repair_conversation
from compactd.formats import UnreadableFile, conversation_from, read_conversation
from compactd.runtime import keys
from tests.formats.agent_files import ITEMS, LANGCHAIN, PYDANTIC_AI, RESPONSES
from tests.formats.logs import (
    CHAT,
    CODEX,
    USER_PROMPT,
    encode_event_stream,
    format_message_outline,
    read_records,
)
from tests.support.messages import make_filler_text

DEVELOPER_MESSAGE = {"role": "developer", "content": "Be brief."}
NEXT_TURN = [{"role": "user", "content": "Next"}, {"role": "assistant", "content": "Done"}]
THIRD_PARTY_ITEM = {"type": "compaction", "encrypted_content": "gAAAA"}


def find_conversation_problems(value):
    return [
        (problem.rule, problem.path)
        for problem in check_conversation(conversation_from(value), None).problems
    ]


@pytest.mark.parametrize(
    ("entries", "key"),
    [(CHAT, "messages"), (LANGCHAIN, "messages"), (PYDANTIC_AI, "messages"), (ITEMS, "input")],
)
class TestListFormats:
    def test_compact_preserves_list_format(self, entries, key):
        original = conversation_from(entries)
        result = compactd.compact(entries, keep_turns=1)
        compacted = conversation_from(result.body)
        assert (compacted.kind, compacted.body.get("system")) == (original.kind, original.body.get("system"))
        assert USER_PROMPT in result.summary
        assert format_message_outline(compacted)[0].startswith("user: SUMMARY")
        assert result.messages == result.body[key]
        assert result.messages[-1] == entries[-1]

    def test_compact_retains_pending_tool_call(self, entries, key):
        assert compactd.compact(entries[:-2], keep_turns=0).messages[-1] == entries[-3]

    @pytest.mark.parametrize("missing_index", [-2, -3])
    def test_fix_repairs_incomplete_tool_pair(self, entries, key, missing_index):
        invalid_entries = [entry for entry in entries if entry is not entries[missing_index]]
        invalid_entries.insert(-1, entries[0 if entries in (ITEMS, PYDANTIC_AI) else 1])
        assert {path for _, path in find_conversation_problems(invalid_entries)} == {
            f"{key}.{len(entries) - 3}"
        }
        repair = repair_conversation(conversation_from(invalid_entries), None)
        assert not find_conversation_problems(repair.value)
        assert repair.value[-1] == entries[-1]
        assert conversation_from(repair.value).kind == conversation_from(entries).kind


@settings(max_examples=8)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 3)), min_size=12, max_size=12))
def test_compactor_preserves_reasoning_pairs_and_identity_of_responses_items(turns):
    compactor = compactd.Compactor(trigger=1500)
    items = [DEVELOPER_MESSAGE, {"role": "user", "content": USER_PROMPT}]
    for turn_index, (has_reasoning, has_text, call_count) in enumerate(turns):
        call_ids = [f"{turn_index}.{call_index}" for call_index in range(call_count)]
        if has_reasoning:
            items.append({"type": "reasoning", "summary": [], "id": f"rs_{turn_index}"})
        if has_text or not call_count:
            items.append({"role": "assistant", "content": make_filler_text(300, turn_index)})
        items += [
            ResponseFunctionToolCall(type="function_call", call_id=call_id, name="f", arguments="{}")
            for call_id in call_ids
        ]
        items += [
            {"type": "function_call_output", "call_id": call_id, "output": make_filler_text(300, turn_index)}
            for call_id in call_ids
        ]
        if not call_count:
            items.append({"role": "user", "content": "Go on."})
        if result := compactor.process({"input": items}):
            prompt, _, *tail = result.messages
            assert prompt is DEVELOPER_MESSAGE
            assert list(map(id, tail)) == list(map(id, items[result.cut :]))
            assert items[result.cut - 1].get("type") != "reasoning"
            assert USER_PROMPT in result.summary
            assert not find_conversation_problems({"input": result.messages})
    assert result


def test_compact_resummarizes_compactd_item_and_preserves_instructions_and_tools():
    tool = {"type": "function", "name": "look"}
    summary = compactd.compact(ITEMS, keep_turns=0).summary
    content = ItemContent(summary, [("system", "Be brief.")], ["Use metric units."], tools=[tool])
    items = [
        ITEMS[0],
        encode_compaction_item(content, keys.load_or_create_signer()),
        *NEXT_TURN,
        *NEXT_TURN,
        {"type": "compaction_trigger"},
    ]
    assert not find_conversation_problems(items)
    result = compactd.compact(items, keep_turns=1)
    body = conversation_from(result.body).body
    assert body["system"] == "Be brief.\n\nUse metric units."
    assert body["tools"][0]["name"] == "look"
    assert USER_PROMPT in result.summary
    assert result.messages[-2:] == NEXT_TURN
    assert len(result.messages) == 6


def test_compact_returns_verifiable_item_when_signed():
    result = compactd.compact(
        {**RESPONSES, "input": [DEVELOPER_MESSAGE, *ITEMS, *NEXT_TURN]}, keep_turns=1, signed=True
    )
    assert (
        parse_items(result.body["input"], signer=keys.load_or_create_signer()).item.summary == result.summary
    )
    assert [result.messages[0], *result.messages[2:]] == [DEVELOPER_MESSAGE, *NEXT_TURN]


def test_compact_preserves_third_party_item():
    items = [ITEMS[0], THIRD_PARTY_ITEM, *NEXT_TURN, *NEXT_TURN]
    result = compactd.compact(items, keep_turns=1)
    assert result.messages[0] == THIRD_PARTY_ITEM
    assert USER_PROMPT in result.summary
    assert "issuer" in result.notes[0]
    with pytest.raises(compactd.CompactdError, match="supersede"):
        compactd.compact(items, signed=True)


def test_compact_does_not_separate_delayed_result_from_call():
    result = compactd.compact([*ITEMS[:3], NEXT_TURN[0], ITEMS[3], NEXT_TURN[1]], keep_turns=1)
    assert not find_conversation_problems(result.body)


def test_read_conversation_parses_responses_object_and_stream():
    response = {"object": "response", "model": "m", "output": ITEMS[1:3]}
    events = [
        {"type": "response.created", "response": {**response, "output": []}},
        *({"type": "response.output_item.done", "item": item} for item in response["output"]),
        {"type": "response.completed", "response": {**response, "output": []}},
    ]
    for text in (json.dumps(response), encode_event_stream(events)):
        conversation = read_conversation(text.encode())
        assert (conversation.kind, conversation.source) == ("API response", response)
        assert format_message_outline(conversation) == ["assistant: call a"]
        assert not check_conversation(conversation, None).problems
    assert "incomplete" in read_conversation(encode_event_stream(events[:-1]).encode()).notes[0]


def test_responses_parser_reports_server_side_input():
    result = compactd.compact({"model": "m", "input": USER_PROMPT, "previous_response_id": "r"})
    assert "latest items" in result.notes[0]
    with pytest.raises(UnreadableFile, match=r"input\.1"):
        conversation_from([ITEMS[0], {"type": "item_reference", "id": "msg_1"}])


def test_codex_parser_uses_compactd_item_as_summary():
    history = [ITEMS[0], encode_compaction_item(ItemContent("So far"), keys.load_or_create_signer())]
    log = [*CODEX, {"type": "compacted", "payload": {"message": "", "replacement_history": history}}]
    assert format_message_outline(read_records(log)) == ["user: SUMMARY(So far)", f"user: {USER_PROMPT}"]


@pytest.mark.parametrize("item_type", ["mcp_call", "shell_call_output", "memo", "function_call_output"])
@pytest.mark.parametrize("length", [1925, 1950, 1975, 2000])
def test_conversation_from_adds_note_only_when_item_is_truncated(item_type, length):
    item = {"type": item_type, "id": "x", "output": "a" * length + "END"}
    conversation = conversation_from({"input": [*NEXT_TURN, item]})
    has_note = f"input.2 (`{item_type}`)" in str(conversation.notes)
    assert has_note != ("END" in str(conversation.body))


def test_fix_inserts_missing_result_directly_after_call():
    repair = repair_conversation(conversation_from([*CHAT[:3], CHAT[4], NEXT_TURN[0]]), None)
    assert repair.remaining_problems == []
    assert repair.value[3]["tool_call_id"] == "a"
