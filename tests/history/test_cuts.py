"""Property tests for the cut points of generated conversations."""

from hypothesis import given
from hypothesis import strategies as st

import compactd
from compactd.history.cuts import find_cut_points
from compactd.history.request_validation import ValidationRules, validate_request
from tests.support.messages import (
    make_assistant_message,
    make_system_message,
    make_thinking_block,
    make_tool_result,
    make_tool_use,
    make_user_message,
)


@st.composite
def generate_conversation(draw):
    messages = [make_user_message("Start.")]
    for index, variant in enumerate(draw(st.lists(st.integers(0, 6), max_size=12))):
        first_id = f"a{index}"
        second_id = f"b{index}"
        search_call = {"type": "server_tool_use", "id": second_id, "name": "web_search", "input": {}}
        search_result = {"type": "web_search_tool_result", "tool_use_id": second_id, "content": []}
        messages += [
            [make_assistant_message("Reply."), make_user_message("Question.")],
            [
                make_assistant_message(make_thinking_block("Hm.")),
                make_assistant_message(make_tool_use(first_id)),
                make_user_message(make_tool_result(first_id, "x")),
            ],
            [
                make_assistant_message(make_tool_use(first_id), make_tool_use(second_id)),
                make_user_message(make_tool_result(second_id, "x")),
                make_user_message(make_tool_result(first_id, "x"), "And this."),
            ],
            [
                make_assistant_message(search_call, make_tool_use(first_id)),
                make_user_message(make_tool_result(first_id, "x")),
                make_assistant_message(search_result, "So."),
                make_user_message("Good."),
            ],
            [
                make_system_message("Be brief."),
                make_assistant_message("Reply."),
                make_user_message("Question."),
            ],
            [
                make_assistant_message(search_call),
                make_assistant_message(search_result),
                make_user_message("Good."),
            ],
            [
                make_assistant_message(make_tool_use(first_id)),
                make_user_message({**make_tool_result(first_id, "x"), "status": "running"}),
                make_assistant_message("So."),
                make_user_message(make_tool_result(first_id, "y")),
            ],
        ][variant]
    return messages


def collect_ids(messages, key):
    return {block[key] for message in messages for block in message["content"] if key in block}


@given(generate_conversation(), st.integers(0, 5))
def test_find_cut_points_never_separates_call_from_result(messages, keep_turns):
    for cut in find_cut_points(messages, keep_turns):
        prefix, tail = messages[:cut], messages[cut:]
        assert collect_ids(prefix, "id") == collect_ids(prefix, "tool_use_id")
        assert collect_ids(tail, "id") == collect_ids(tail, "tool_use_id")
        assert not list(
            validate_request({"messages": prefix, "compaction": {"type": "summarize"}}, ValidationRules())
        )


@given(generate_conversation(), st.integers(0, 5))
def test_compact_returns_valid_request_when_applied_twice(messages, keep_turns):
    for _ in range(2):
        messages = compactd.compact(messages, keep_turns=keep_turns).messages
        assert not list(validate_request({"messages": messages}, ValidationRules()))
