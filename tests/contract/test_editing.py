"""Context editing and token counting."""

import pytest

from tests.support.fake_upstream import ScriptedReply
from tests.support.gateway import EDITING_BETA, ON_DEMAND_BETA, THRESHOLD_BETA
from tests.support.messages import (
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_filler_text,
    make_image_block,
    make_thinking_block,
    make_tool_result,
    make_tool_round,
    make_tool_use,
    make_unsigned_block,
    make_user_message,
)

CLEAR_TOOL_USES = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
CLEAR_THINKING = {"type": "clear_thinking_20251015"}
TOOL_NAMES = ["read", "memory", "read", "grep", "read", "read"]
TOOL_HISTORY = [
    make_user_message("Look things up."),
    *(
        message
        for index, name in enumerate(TOOL_NAMES)
        for message in make_tool_round(
            f"output-{index} {make_filler_text(200)}", name, query=f"input-{index}"
        )
    ),
]
THINKING_HISTORY = [
    *(make_user_message("One"), make_assistant_message(make_thinking_block("thought-0"), "a")),
    *(
        make_user_message("Two"),
        make_assistant_message(
            {"type": "redacted_thinking", "data": "sealed"}, make_thinking_block("thought-1"), "b"
        ),
    ),
    *(
        make_user_message("Three"),
        make_assistant_message(make_thinking_block("thought-2"), make_tool_use("x")),
        make_user_message(make_tool_result("x", "y")),
    ),
    *(
        make_assistant_message(make_thinking_block("thought-3"), make_tool_use("z")),
        make_user_message(make_tool_result("z", "y")),
    ),
]


def request_applied_edits(api, messages, *edits):
    return api.send_request(messages, context_management={"edits": list(edits)})["context_management"][
        "applied_edits"
    ]


def find_forwarded_markers(api, prefix):
    """Return each N for which the last upstream request contains `{prefix}-N`."""
    return [number for number in range(10) if f"{prefix}-{number}".encode() in api.last_request.raw]


def test_gateway_rejects_invalid_edits_without_error_code(api):
    assert (
        EDITING_BETA
        in api.get_rejection_error(
            TOOL_HISTORY, THRESHOLD_BETA, context_management={"edits": [CLEAR_TOOL_USES]}
        )["message"]
    )
    for edits in (
        [{"type": "clear_everything"}],
        [CLEAR_TOOL_USES, CLEAR_TOOL_USES],
        [CLEAR_TOOL_USES, CLEAR_THINKING],
        [{**CLEAR_THINKING, "keep": {"type": "thinking_turns", "value": 0}}],
        [{**CLEAR_TOOL_USES, "keep": {"type": "input_tokens", "value": 1}}],
    ):
        assert api.get_error_code(TOOL_HISTORY, context_management={"edits": edits}) is None


def test_clear_tool_uses_clears_and_reports_old_results(api):
    (report,) = request_applied_edits(api, TOOL_HISTORY, CLEAR_TOOL_USES)
    assert find_forwarded_markers(api, "output") == [3, 4, 5]
    assert find_forwarded_markers(api, "input") == [0, 1, 2, 3, 4, 5]
    assert (report["type"], report["cleared_tool_uses"]) == (CLEAR_TOOL_USES["type"], 3)
    assert 450 < report["cleared_input_tokens"] < 750


def test_clear_tool_uses_applies_only_above_trigger(api):
    for trigger, should_apply in (
        (None, False),
        (("tool_uses", 6), False),
        (("tool_uses", 5), True),
        (("input_tokens", 900), True),
    ):
        edit = {**CLEAR_TOOL_USES, "trigger": trigger and {"type": trigger[0], "value": trigger[1]}}
        assert bool(request_applied_edits(api, TOOL_HISTORY, edit)) == should_apply


def test_clear_tool_uses_respects_options(api):
    keep_one_edit = {**CLEAR_TOOL_USES, "keep": {"type": "tool_uses", "value": 1}}
    request_applied_edits(api, TOOL_HISTORY, {**keep_one_edit, "exclude_tools": ["read"]})
    assert find_forwarded_markers(api, "output") == [0, 2, 3, 4, 5]
    request_applied_edits(api, TOOL_HISTORY, {**keep_one_edit, "clear_tool_inputs": True})
    assert find_forwarded_markers(api, "input") == [5]
    request_applied_edits(api, TOOL_HISTORY, {**keep_one_edit, "clear_tool_inputs": ["read"]})
    assert find_forwarded_markers(api, "input") == [1, 3, 5]
    assert (
        request_applied_edits(
            api, TOOL_HISTORY, {**keep_one_edit, "clear_at_least": {"type": "input_tokens", "value": 5000}}
        )
        == []
    )
    assert len(find_forwarded_markers(api, "output")) == 6


def test_clear_tool_uses_counts_parallel_calls_individually(api):
    call_ids = "abcde"
    history = [
        make_user_message("Go."),
        make_assistant_message(*map(make_tool_use, call_ids)),
        make_user_message(
            *(make_tool_result(call_id, f"output-{index}") for index, call_id in enumerate(call_ids))
        ),
    ]
    assert request_applied_edits(api, history, CLEAR_TOOL_USES)[0]["cleared_tool_uses"] == 2
    assert find_forwarded_markers(api, "output") == [2, 3, 4]


def test_clear_thinking_retains_complete_turns(api):
    (report,) = request_applied_edits(api, THINKING_HISTORY, CLEAR_THINKING)
    assert report["cleared_thinking_turns"] == 2
    assert find_forwarded_markers(api, "thought") == [2, 3]
    assert b"sealed" not in api.last_request.raw


@pytest.mark.on("messages", "wrap")
def test_clear_thinking_respects_keep_setting(api_factory):
    api = api_factory(keep_thinking=["test-model=2"])
    assert request_applied_edits(api, THINKING_HISTORY, CLEAR_THINKING)[0]["cleared_thinking_turns"] == 1
    for keep in ("all", {"type": "all"}, {"type": "thinking_turns", "value": 3}):
        assert request_applied_edits(api, THINKING_HISTORY, {**CLEAR_THINKING, "keep": keep}) == []
        assert len(find_forwarded_markers(api, "thought")) == 4


def test_gateway_omits_context_management_unless_requested(api):
    assert api.send_request(TOOL_HISTORY).get("context_management") is None


def test_count_tokens_applies_blocks_and_edits_without_compacting(contract_client_factory):
    api = contract_client_factory(min_trigger=100)
    unedited_count = api.count_tokens(TOOL_HISTORY)
    assert set(unedited_count) == {"input_tokens"}
    assert 1100 < unedited_count["input_tokens"] < 1700
    assert api.count_tokens(TOOL_HISTORY, compaction={"type": "summarize"}) == unedited_count
    edited_count = api.count_tokens(
        TOOL_HISTORY,
        EDITING_BETA,
        THRESHOLD_BETA,
        context_management={"edits": [CLEAR_TOOL_USES, *make_compact_config(100)["edits"]]},
    )
    assert edited_count["context_management"] == {"original_input_tokens": unedited_count["input_tokens"]}
    assert edited_count["input_tokens"] < unedited_count["input_tokens"] - 450
    edited_count = api.count_tokens(
        [*TOOL_HISTORY, make_assistant_message(make_unsigned_block("The gist.")), make_user_message("Hi")],
        THRESHOLD_BETA,
        context_management=make_compact_config(),
    )
    assert edited_count["input_tokens"] < 100
    assert edited_count["context_management"]["original_input_tokens"] > 1100
    assert not api.upstream.requests


def test_count_tokens_validates_blocks(contract_client_factory):
    api = contract_client_factory()
    with pytest.raises(Exception, match="compaction_content_mismatch"):
        api.count_tokens(
            [make_assistant_message({**api.request_compaction_block(make_dialogue(1)), "content": "Other."})],
            ON_DEMAND_BETA,
        )


def test_count_tokens_estimates_image_independently_of_base64_length(contract_client_factory):
    api = contract_client_factory()
    image = make_image_block(750_000)
    for messages in (
        [make_user_message(image)],
        [
            make_user_message("Hi"),
            make_assistant_message(make_tool_use("a")),
            make_user_message(make_tool_result("a", image)),
        ],
    ):
        assert 500 < api.count_tokens(messages)["input_tokens"] < 3000


def test_clear_tool_uses_has_default_trigger_and_counts_excluded_tools(contract_client_factory):
    api = contract_client_factory()
    for tokens, should_apply in ((90_000, False), (110_000, True)):
        history = [make_user_message(make_filler_text(tokens)), *TOOL_HISTORY[1:]]
        assert bool(request_applied_edits(api, history, {"type": CLEAR_TOOL_USES["type"]})) == should_apply
    edit_options = {"trigger": {"type": "tool_uses", "value": 5}, "keep": {"type": "tool_uses", "value": 0}}
    assert (
        request_applied_edits(
            api, TOOL_HISTORY, {**CLEAR_TOOL_USES, **edit_options, "exclude_tools": ["read"]}
        )[0]["cleared_tool_uses"]
        == 2
    )


def test_gateway_reports_applied_edits_with_compaction(api):
    edits = [CLEAR_TOOL_USES, *make_compact_config(2000)["edits"]]
    reply = api.send_request([*make_dialogue(20, 200), *TOOL_HISTORY], context_management={"edits": edits})
    assert reply["content"][0]["type"] == "compaction"
    assert [edit["type"] for edit in reply["context_management"]["applied_edits"]] == [
        CLEAR_TOOL_USES["type"]
    ]


@pytest.mark.on("messages")
def test_count_tokens_calibration_ignores_unrepresentative_usage(contract_client_factory):
    api = contract_client_factory()
    history = make_dialogue(100, 500)
    initial_tokens = api.count_tokens(history)["input_tokens"]
    api.upstream.reply_factory = lambda request: ScriptedReply("ok", usage=(2500, 1))
    api.send_request(
        [make_user_message(make_filler_text(300))],
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
    )
    assert api.count_tokens(history)["input_tokens"] == initial_tokens
    for tokens in (1000, 2000, 4000, 8000):
        api.send_request([make_user_message(make_filler_text(tokens))])
    assert api.count_tokens(history)["input_tokens"] == initial_tokens
