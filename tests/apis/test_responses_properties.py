"""Property tests for the Responses item parser and the compaction item encoding."""

from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compactd.apis.responses.encrypted_content import (
    ItemContent,
    decode_compaction_item,
    encode_compaction_item,
    encode_thinking,
)
from compactd.apis.responses.inbound.request_parser import parse_items
from compactd.errors import ApiError
from compactd.history.message_order import validate_tool_pairs, validate_unique_call_ids
from compactd.history.schema_validation import find_first_schema_problem
from compactd.history.signing import Signer
from tests.support.messages import make_thinking_block
from tests.support.responses import make_function_call, make_function_output, make_function_tool, make_message

SIGNER = Signer(["k" * 32])
SAMPLE_ITEMS = [
    *(make_message(role, text) for role in ("user", "assistant", "developer") for text in ("Words.", " ")),
    make_message(
        "user", [{"type": "input_file", "file_data": "JVBE", "filename": "a.pdf"}, {"type": "input_audio"}]
    ),
    *(
        item
        for call_id in ("a", "b", "")
        for item in (make_function_call(call_id), make_function_output(call_id, "Output."))
    ),
    {"type": "custom_tool_call", "call_id": "a", "name": "patch", "namespace": "files", "input": "x"},
    {"type": "tool_search_output", "call_id": "b", "tools": [make_function_tool("found")]},
    {"type": "reasoning", "encrypted_content": encode_thinking(make_thinking_block("Hmm."))},
    {"type": "reasoning", "encrypted_content": "foreign"},
    {
        "type": "additional_tools",
        "tools": [{"type": "namespace", "name": "n", "tools": [make_function_tool("f")]}],
    },
    {"type": "configuration_update", "tools": {"replace": [{"definition": make_function_tool("g")}]}},
    {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
    {"type": "novel"},
]
COMPACTION_ITEM = encode_compaction_item(
    ItemContent("Summary.", [("system", "Rule.")], ["Later."], ["<a>b</a>"]), SIGNER
)
INVALID_VALUES = [
    None,
    True,
    1,
    "",
    "x",
    [],
    [1],
    [{}],
    {},
    {"type": []},
    [{"type": "input_text", "text": 1}],
]

HISTORIES = st.lists(st.sampled_from(SAMPLE_ITEMS), max_size=12)


def assert_valid_history(parsed):
    assert (
        find_first_schema_problem({"messages": parsed.messages, "tools": parsed.tools.build_messages_tools()})
        is None
    )
    assert not list(validate_tool_pairs(parsed.messages))
    assert not list(validate_unique_call_ids(parsed.messages))


@given(HISTORIES)
def test_parse_items_returns_valid_history_and_indexes_each_item_once(items):
    parsed = parse_items(items)
    assert_valid_history(parsed)
    assert len(parsed.item_indexes) == len(parsed.messages)
    assert sorted([*parsed.setup_indexes, *chain.from_iterable(parsed.item_indexes)]) == list(
        range(len(items))
    )


@settings(max_examples=40)
@given(HISTORIES, HISTORIES)
def test_parse_items_output_after_compaction_item_is_independent_of_prefix(prefix, suffix):
    parsed_without_prefix = parse_items([COMPACTION_ITEM, *suffix])
    parsed_with_prefix = parse_items([*prefix, COMPACTION_ITEM, *suffix])
    assert_valid_history(parsed_with_prefix)
    assert parsed_with_prefix.messages[parsed_with_prefix.start :] == parsed_without_prefix.messages


@given(HISTORIES, HISTORIES, HISTORIES)
def test_parse_items_incremental_result_matches_full_parse_and_preserves_previous(
    base_items, appended_items, alternative_items
):
    previous = parse_items(base_items)
    for items in (
        [*base_items, *appended_items],
        [*base_items, *alternative_items, COMPACTION_ITEM],
        [*base_items, *alternative_items],
        appended_items,
        base_items,
    ):
        incremental_parse = parse_items(items, previous=previous)
        full_parse = parse_items(items)
        assert incremental_parse.messages == full_parse.messages
        assert incremental_parse.item_indexes == full_parse.item_indexes
        assert incremental_parse.setup_indexes == full_parse.setup_indexes
        assert incremental_parse.initial_messages == full_parse.initial_messages
        assert incremental_parse.added_tools == full_parse.added_tools
        assert incremental_parse.untranslatable == full_parse.untranslatable
        assert incremental_parse.tools.build_messages_tools() == full_parse.tools.build_messages_tools()


def test_parse_items_accepts_or_rejects_any_field_type():
    for item in [*SAMPLE_ITEMS, COMPACTION_ITEM]:
        for malformed_item in [
            *INVALID_VALUES,
            *({**item, key: invalid_value} for key in item for invalid_value in INVALID_VALUES),
        ]:
            try:
                assert_valid_history(
                    parse_items(
                        [
                            malformed_item,
                            COMPACTION_ITEM,
                            malformed_item,
                            make_function_call("a"),
                            malformed_item,
                        ],
                        signer=SIGNER,
                    )
                )
            except ApiError as error:
                assert error.status == 400
                assert error.details["param"].startswith("input.")


@settings(max_examples=40)
@given(
    st.text(), st.lists(st.text(), max_size=2), st.integers(min_value=0), st.sampled_from(["", "A", ".", "é"])
)
def test_compaction_item_round_trips_and_detects_tampering(summary, texts, offset, replacement):
    content = ItemContent(
        summary, [("developer", summary)], texts, texts, [make_function_tool("f")], [make_function_tool("g")]
    )
    item = encode_compaction_item(content, SIGNER)
    assert decode_compaction_item(item, Signer(["new" * 11, "k" * 32])) == content
    assert decode_compaction_item(item, None) == content
    encrypted_content = item["encrypted_content"]
    offset %= len(encrypted_content)
    if replacement != encrypted_content[offset]:
        with pytest.raises(ApiError, match="compaction item"):
            decode_compaction_item(
                {
                    "encrypted_content": encrypted_content[:offset]
                    + replacement
                    + encrypted_content[offset + 1 :]
                },
                SIGNER,
            )
