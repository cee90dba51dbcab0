"""Threshold compaction: requests with a `compact_20260112` edit."""

import anthropic
import pytest

from tests.support.fake_upstream import ScriptedError, ScriptedReply
from tests.support.gateway import EDITING_BETA, ON_DEMAND_BETA, THRESHOLD_BETA
from tests.support.messages import (
    convert_to_assistant_message,
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_filler_text,
    make_image_block,
    make_system_message,
    make_tool,
    make_tool_result,
    make_tool_round,
    make_tool_use,
    make_unsigned_block,
    make_user_message,
)

LONG_HISTORY = [*make_dialogue(20, 200), make_user_message("What now?")]
TRIGGER_2000_CONFIG = make_compact_config(2000)
PAUSE_CONFIG = make_compact_config(2000, pause_after_compaction=True)


def get_type_fields(items):
    return [item["type"] for item in items]


def test_threshold_rejects_invalid_edits_without_error_code(api_factory):
    api = api_factory()
    assert (
        THRESHOLD_BETA
        in api.get_rejection_error(LONG_HISTORY, ON_DEMAND_BETA, context_management=make_compact_config())[
            "message"
        ]
    )
    for config in (
        make_compact_config(49_999),
        make_compact_config(trigger=None, instructions="x" * 16_385),
        {"edits": [{"type": "compact_20260112", "trigger": {"type": "tool_uses", "value": 50_000}}]},
        {"edits": [{"type": "compact_20260112"}] * 2},
    ):
        assert api.get_error_code(LONG_HISTORY, context_management=config) is None


def test_threshold_uses_default_trigger(contract_client_factory):
    api = contract_client_factory()
    reply = api.send_request(
        [*make_dialogue(70, 2000), make_user_message("Hi")], context_management=make_compact_config()
    )
    assert get_type_fields(reply["content"]) == ["text"]
    reply = api.send_request(
        [*make_dialogue(80, 2000), make_user_message("Hi")], context_management=make_compact_config()
    )
    assert get_type_fields(reply["content"]) == ["compaction", "text"]


def test_threshold_compacts_when_token_count_equals_trigger(api):
    api.upstream.reply_factory = lambda request: ScriptedReply("Fine.", usage=False)
    tokens = api.count_tokens(LONG_HISTORY, system="Be brief.")["input_tokens"]
    below_trigger_reply = api.send_request(
        LONG_HISTORY, system="Be brief.", context_management=make_compact_config(tokens + 1)
    )
    assert get_type_fields(below_trigger_reply["content"]) == ["text"]
    assert get_type_fields(below_trigger_reply["usage"]["iterations"]) == ["message"]
    reply = api.send_request(LONG_HISTORY, system="Be brief.", context_management=make_compact_config(tokens))
    assert get_type_fields(reply["content"])[0] == "compaction"


def test_threshold_returns_block_then_assistant_text_with_usage_of_both(api):
    api.upstream.queue_replies(
        ScriptedReply("The gist.", usage=(1000, 100)),
        ScriptedReply("Next.", usage=(50, 10), stop_reason="max_tokens"),
    )
    reply = api.send_request(LONG_HISTORY, context_management=TRIGGER_2000_CONFIG)
    block, text_block = reply["content"]
    assert not block.get("signature")
    assert block["content"].startswith("The gist.")
    assert text_block["text"] == "Next."
    assert reply["stop_reason"] == "max_tokens"
    assert reply["context_management"] == {"applied_edits": []}
    usage = reply["usage"]
    usage_by_iteration = [
        (entry["type"], entry["input_tokens"], entry["output_tokens"]) for entry in usage["iterations"]
    ]
    assert usage_by_iteration == [("compaction", 1000, 100), ("message", 50, 10)]
    assert (usage["input_tokens"], usage["output_tokens"]) == (50, 10)


def test_threshold_replay_sends_same_prefix_with_or_without_pruning(api):
    reply = api.send_request(LONG_HISTORY, context_management=TRIGGER_2000_CONFIG)
    forwarded_messages = api.last_request.body["messages"]
    for history in (
        [*LONG_HISTORY, convert_to_assistant_message(reply)],
        [convert_to_assistant_message(reply)],
    ):
        next_reply = api.send_request(
            [*history, make_user_message("Go on.")], context_management=TRIGGER_2000_CONFIG
        )
        assert api.last_request.body["messages"][: len(forwarded_messages)] == forwarded_messages
        assert get_type_fields(next_reply["content"]) == ["text"]
        assert get_type_fields(next_reply["usage"]["iterations"]) == ["message"]


def test_threshold_forwards_latest_input_verbatim(api):
    large_input = make_filler_text(1500, seed=7)
    for last_turn in (
        [make_user_message(large_input)],
        [make_user_message("Read it."), *make_tool_round(large_input)],
    ):
        reply = api.send_request(
            [*make_dialogue(20, 200), *last_turn],
            context_management=make_compact_config(4000),
            tools=[make_tool("lookup")],
        )
        assert reply["content"][0]["content"].endswith(large_input)
        assert large_input in api.last_request.text


def test_threshold_limits_latest_input_to_half_of_trigger(api):
    reply = api.send_request(
        [make_user_message(f"Start. {make_filler_text(20_000)} End.")],
        context_management=make_compact_config(4000),
    )
    assert get_type_fields(reply["content"]) == ["compaction", "text"]
    assert api.last_request.prompt_tokens < 4000
    assert "Start." in api.last_request.text
    assert "End." in api.last_request.text


def test_threshold_forwards_latest_image_but_omits_data_from_block(api):
    old_image = make_image_block(900)
    latest_image = make_image_block(1000)
    reply = api.send_request(
        [
            make_user_message("First.", old_image),
            *make_dialogue(20, 200)[1:],
            make_user_message("And this?", latest_image),
        ],
        context_management=TRIGGER_2000_CONFIG,
    )
    assert latest_image["source"]["data"].encode() in api.last_request.raw
    assert old_image["source"]["data"].encode() not in api.last_request.raw
    assert latest_image["source"]["data"][20:60] not in reply["content"][0]["content"]


def test_threshold_with_instructions_returns_llm_summary_and_forwards_latest_input(api):
    reply = api.send_request(
        LONG_HISTORY, context_management=make_compact_config(2000, instructions="Leave out questions.")
    )
    assert reply["content"][0]["content"] == "Summary so far."
    assert "Leave out questions." in api.upstream.requests[0].text
    assert "What now?" in api.last_request.text


def test_threshold_preserves_trailing_system_message_and_prefill(api, surface):
    api.send_request(
        [*LONG_HISTORY, make_system_message("Answer in French.")], context_management=TRIGGER_2000_CONFIG
    )
    assert "Answer in French." in str(api.last_request.body["messages"][-1])
    if surface != "chat":
        api.send_request(
            [*LONG_HISTORY, make_assistant_message("In short,")], context_management=TRIGGER_2000_CONFIG
        )
        assert api.last_request.body["messages"][-1] == make_assistant_message("In short,")


def test_pause_after_compaction_returns_only_block_and_resumes_on_resend(api):
    paused_reply = api.send_request(LONG_HISTORY, context_management=PAUSE_CONFIG)
    assert (get_type_fields(paused_reply["content"]), paused_reply["stop_reason"]) == (
        ["compaction"],
        "compaction",
    )
    assert (paused_reply["usage"]["input_tokens"], paused_reply["usage"]["output_tokens"]) == (0, 0)
    assert get_type_fields(paused_reply["usage"]["iterations"]) == ["compaction"]
    resumed_reply = api.send_request(
        [*LONG_HISTORY, convert_to_assistant_message(paused_reply)],
        context_management=make_compact_config(100, pause_after_compaction=True),
    )
    assert get_type_fields(resumed_reply["content"]) == ["text"]
    assert "What now?" in api.last_request.text


def test_gateway_drops_history_before_last_block_without_compact_edit(api):
    messages = [
        make_user_message("Oldest."),
        make_assistant_message(make_unsigned_block("One."), "a"),
        make_user_message("b"),
        make_assistant_message("Gone.", make_unsigned_block("Two."), "Kept."),
    ]
    api.send_request(
        [
            *messages,
            make_user_message("Go on."),
            make_assistant_message(make_unsigned_block(None)),
            make_user_message("Well?"),
        ],
        THRESHOLD_BETA,
    )
    assert all(word in api.last_request.text for word in ("Two.", "Kept.", "Go on."))
    assert not any(word in api.last_request.text for word in ("Oldest.", "One.", "Gone."))


@pytest.mark.parametrize("failure", [ScriptedReply(tool_calls=[("lookup", {})]), ScriptedError(500)])
def test_threshold_returns_null_block_and_keeps_history_when_summary_fails(api, failure):
    api.upstream.queue_replies(failure)
    reply = api.send_request(
        LONG_HISTORY, context_management=TRIGGER_2000_CONFIG, tools=[make_tool("lookup")]
    )
    assert [block.get("content", "") for block in reply["content"]] == [None, ""]
    assert get_type_fields(reply["usage"]["iterations"]) == ["compaction", "message"]
    assert "answer-7" in api.last_request.text


def test_pause_after_compaction_does_not_loop_on_null_block(api):
    api.upstream.queue_replies(ScriptedReply("No.", stop_reason="refusal"), ScriptedReply(" "))
    assert api.send_request(LONG_HISTORY, context_management=PAUSE_CONFIG)["stop_reason"] == "refusal"
    paused_reply = api.send_request(LONG_HISTORY, context_management=PAUSE_CONFIG)
    assert (paused_reply["content"][0]["content"], paused_reply["stop_reason"]) == (None, "compaction")
    assert (
        api.send_request(
            [*LONG_HISTORY, convert_to_assistant_message(paused_reply)], context_management=PAUSE_CONFIG
        )["stop_reason"]
        == "end_turn"
    )


def test_threshold_falls_back_to_record_when_history_exceeds_window(api_factory):
    api = api_factory(3000, min_trigger=100)
    api.upstream.reply_factory = lambda request: ScriptedReply(" " if request.is_summary else "ok")
    for config in (TRIGGER_2000_CONFIG, PAUSE_CONFIG):
        assert (
            "What now?" in api.send_request(LONG_HISTORY, context_management=config)["content"][0]["content"]
        )
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        api.send_request(
            LONG_HISTORY, context_management=make_compact_config(2000, instructions="Leave out questions.")
        )


def test_summary_request_omits_output_constraints(api):
    fields = {
        "stop_sequences": ["."],
        "tools": [make_tool("lookup")],
        "tool_choice": {"type": "any"},
        "max_tokens": 20,
    }
    fields["output_config"] = {"format": {"type": "json_schema", "schema": {"type": "object"}}}
    api.send_request(LONG_HISTORY, context_management=TRIGGER_2000_CONFIG, **fields)
    summary_body, reply_body = (request.body for request in api.upstream.requests)
    assert not summary_body.keys() & {
        "stop",
        "stop_sequences",
        "tool_choice",
        "output_config",
        "response_format",
    }
    assert "tool_choice" in reply_body
    assert summary_body["max_tokens"] >= 500
    assert reply_body["max_tokens"] == 20


def test_threshold_streams_single_block_delta_and_shifts_content_indexes(contract_client_factory):
    events = contract_client_factory(min_trigger=100).stream_events(
        LONG_HISTORY, THRESHOLD_BETA, context_management=TRIGGER_2000_CONFIG
    )
    assert [(event["type"].removeprefix("content_block_"), event.get("index")) for event in events] == [
        ("message_start", None),
        *(("start", 0), ("delta", 0), ("stop", 0)),
        *(("start", 1), ("delta", 1), ("stop", 1)),
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[1]["content_block"] == make_unsigned_block(None)
    assert "What now?" in events[2]["delta"]["content"]
    assert events[-2]["context_management"] == {"applied_edits": []}
    assert get_type_fields(events[-2]["usage"]["iterations"]) == ["compaction", "message"]


def test_threshold_applies_clearing_edits_before_trigger_check(api):
    history = [
        make_user_message("Look things up."),
        *(message for _ in range(8) for message in make_tool_round(make_filler_text(500))),
    ]
    clear_edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
    reply = api.send_request(
        history,
        THRESHOLD_BETA,
        EDITING_BETA,
        context_management={"edits": [clear_edit, *make_compact_config(3000)["edits"]]},
    )
    assert get_type_fields(reply["content"]) == ["text"]


def test_threshold_skips_compaction_when_system_prompt_exceeds_trigger(api):
    history = []
    for _ in range(4):
        history.append(make_user_message(make_filler_text(50)))
        history.append(
            convert_to_assistant_message(
                api.send_request(
                    history, system=make_filler_text(3000), context_management=TRIGGER_2000_CONFIG
                )
            )
        )
    assert not any(request.is_summary for request in api.upstream.requests)


def test_threshold_compacts_repeatedly_in_long_tool_loop(api):
    history = [make_user_message("Never use tabs. Check every shelf.")]
    compaction_count = 0
    api.upstream.reply_factory = lambda request: (
        ScriptedReply("The gist.") if request.is_summary else ScriptedReply(tool_calls=[("lookup", {})])
    )
    for number in range(50):
        reply = api.send_request(history, context_management=TRIGGER_2000_CONFIG, tools=[make_tool("lookup")])
        compaction_count += reply["content"][0]["type"] == "compaction"
        tool_result = {
            "type": "tool_result",
            "tool_use_id": reply["content"][-1]["id"],
            "content": make_filler_text(150, number),
        }
        history += [convert_to_assistant_message(reply), make_user_message(tool_result)]
        assert api.last_request.prompt_tokens < 2200
        assert "Never use tabs." in api.last_request.text
    assert 3 <= compaction_count <= 12


def test_threshold_reuses_summary_on_retry(api):
    api.client = api.client.with_options(max_retries=2)
    api.upstream.queue_replies(
        ScriptedReply("The gist.", usage=(4321, 100)), ScriptedError(529, headers={"retry-after-ms": "1"})
    )
    reply = api.send_request(LONG_HISTORY, context_management=TRIGGER_2000_CONFIG)
    assert [request.is_summary for request in api.upstream.requests] == [True, False, False]
    assert reply["usage"]["iterations"][0]["input_tokens"] == 4321
    api.send_request(LONG_HISTORY, context_management=TRIGGER_2000_CONFIG)
    assert api.upstream.requests[-2].is_summary


@pytest.mark.parametrize(("tokens_per_char", "should_compact"), [(0.6, False), (2, True)])
def test_threshold_trigger_uses_reported_usage(api_factory, tokens_per_char, should_compact):
    api = api_factory(count_tokens=lambda prompt: int(len(prompt) * tokens_per_char), min_trigger=100)
    hangul = "오늘은 창고에서 상자를 정리했습니다" * 10
    history = [
        make_message(hangul)
        for _ in range(10)
        for make_message in (make_user_message, make_assistant_message)
    ] + [make_user_message("다음은요?")]
    api.send_request(history[:5])
    reply = api.send_request(
        history, context_management=make_compact_config(4500 if should_compact else 2500)
    )
    assert (reply["content"][0]["type"] == "compaction") == should_compact


def test_threshold_backs_off_after_repeated_summary_failures(api):
    api.upstream.reply_factory = lambda request: ScriptedReply(" " if request.is_summary else "ok")
    history = [*LONG_HISTORY]
    attempt_turns = []
    for number in range(12):
        reply = api.send_request(history, context_management=TRIGGER_2000_CONFIG)
        if reply["content"][0]["type"] == "compaction":
            attempt_turns.append(number)
        history += [convert_to_assistant_message(reply), make_user_message("Go on.")]
    assert attempt_turns == [0, 1, 3, 7]
    assert "answer-7" in api.last_request.text


def test_threshold_forwards_latest_attachments_once(api):
    image = make_image_block(1000)
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": "The fine print."},
    }
    api.send_request(
        [
            *LONG_HISTORY,
            make_assistant_message(make_tool_use("a")),
            make_user_message(make_tool_result("a", image), document),
        ],
        context_management=TRIGGER_2000_CONFIG,
    )
    assert (
        api.last_request.raw.count(image["source"]["data"].encode())
        == api.last_request.text.count("The fine print.")
        == 1
    )


@pytest.mark.on("messages", "wrap")
def test_threshold_skips_compaction_during_pending_server_tool_call(api):
    server_tool_call = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    assert get_type_fields(
        api.send_request(
            [*LONG_HISTORY, make_assistant_message(server_tool_call)], context_management=TRIGGER_2000_CONFIG
        )["content"]
    ) == ["text"]
