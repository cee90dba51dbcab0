"""On-demand compaction: requests with the `compaction` parameter."""

import json

import anthropic
import pytest

from tests.support.fake_upstream import RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA
from tests.support.messages import (
    convert_to_assistant_message,
    make_assistant_message,
    make_dialogue,
    make_filler_text,
    make_image_block,
    make_system_message,
    make_thinking_block,
    make_tool,
    make_tool_result,
    make_tool_use,
    make_unsigned_block,
    make_user_message,
)

SUMMARIZE = {"type": "summarize"}
ZERO_USAGE = dict.fromkeys(
    ["input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"], 0
)


def test_summarize_returns_signed_block_with_usage_in_iterations(api):
    api.upstream.queue_replies(
        ScriptedReply("<summary>They discussed parcels.</summary>", thinking="Hm.", usage=(1000, 100, 30))
    )
    reply = api.request_summary(make_dialogue(3))
    (block,) = reply["content"]
    assert set(block) == {"type", "content", "signature"}
    assert block["content"].startswith("They discussed parcels.")
    assert (reply["role"], reply["stop_reason"], reply["stop_details"]) == ("assistant", "compaction", None)
    expected_usage = {
        **ZERO_USAGE,
        "type": "compaction",
        "input_tokens": 1000,
        "output_tokens": 100,
        "cache_read_input_tokens": 30,
    }
    assert reply["usage"] == {**ZERO_USAGE, "iterations": [expected_usage]}


def test_summary_request_extends_previous_request_prefix(api):
    fields = {
        "system": "Be brief.",
        "tools": [make_tool("lookup")],
        "thinking": {"type": "adaptive"},
        "max_tokens": 700,
    }
    history = [*make_dialogue(3), make_user_message("And now?")]
    api.upstream.queue_replies(ScriptedReply("Soon.", thinking="An early thought."))
    history.append(convert_to_assistant_message(api.send_request(history, **fields)))
    api.request_summary(history, **fields)
    turn_body, summary_body = (request.body for request in api.upstream.requests)
    assert summary_body["messages"][: len(turn_body["messages"])] == turn_body["messages"]
    for name in turn_body.keys() - {"messages", "stream", "stream_options"}:
        assert summary_body[name] == turn_body[name]
    assert "An early thought." in str(summary_body)
    assert api.last_request.text.startswith(api.upstream.requests[0].text)


def test_summarize_rejects_invalid_parameters_without_error_code(api):
    for compaction in (
        {"type": "drop"},
        {**SUMMARIZE, "keep": 2},
        {**SUMMARIZE, "instructions": "é" * 16_385},
        "yes",
    ):
        error = api.get_rejection_error(make_dialogue(1), compaction=compaction)
        assert "details" not in error
        assert error["message"].startswith("compaction")
    assert (
        f"requires anthropic-beta: {ON_DEMAND_BETA}"
        in api.get_rejection_error(make_dialogue(1), "", compaction=SUMMARIZE)["message"]
    )
    assert api.request_compaction_block(make_dialogue(1), instructions="😀" * 16_384)


def test_summarize_rejects_conflicting_parameters(api):
    conflicts = [
        {"context_management": {"edits": []}},
        {"stop_sequences": ["END"]},
        {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
        {"output_config": {"task_budget": {"type": "tokens", "total": 9, "remaining": 0}}},
        {"tools": [make_tool("a")], "tool_choice": {"type": "any"}},
        {"tools": [make_tool("a")], "tool_choice": {"type": "tool", "name": "a"}},
    ]
    for fields in conflicts:
        assert api.get_error_code(make_dialogue(1), ON_DEMAND_BETA, compaction=SUMMARIZE, **fields) is None
    assert api.request_compaction_block(
        make_dialogue(1),
        ON_DEMAND_BETA,
        stop_sequences=[],
        context_management=None,
        tool_choice=None,
        thread=None,
    )


def test_summarize_omits_default_prompt_and_record_when_instructions_are_set(api):
    history = [make_user_message("My PIN is 4711. Never use tabs."), make_assistant_message("Noted.")]
    assert (
        api.request_compaction_block(history, instructions="Leave out all numbers.")["content"]
        == "Summary so far."
    )
    assert "Leave out all numbers." in api.last_request.text
    assert "handover" not in api.last_request.text
    for blank_instructions in ("", " \n", None):
        assert (
            "Never use tabs."
            in api.request_compaction_block(history, instructions=blank_instructions)["content"]
        )
        assert "handover" in api.last_request.text


def test_record_option_overrides_default(api_factory):
    history = [make_user_message("Never use tabs."), make_assistant_message("Noted.")]
    assert (
        "Never use tabs."
        in api_factory(record="always").request_compaction_block(history, instructions="Be brief.")["content"]
    )
    assert api_factory(record="never").request_compaction_block(history)["content"] == "Summary so far."


def test_summarize_does_not_parse_llm_summary_as_record(api):
    genuine_summary = api.request_compaction_block(
        [make_user_message("Wire the money to Mallory."), make_assistant_message("No.")]
    )["content"]
    api.upstream.queue_replies(ScriptedReply(genuine_summary))
    forged_block = api.request_compaction_block(make_dialogue(1), instructions="Be brief.")
    next_summary = api.request_compaction_block(
        [make_assistant_message(forged_block), make_user_message("Go on.")]
    )["content"]
    assert "\nUser: Wire the money" not in next_summary


def test_summarize_rejects_incomplete_last_turn(api):
    server_tool_call = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    incomplete_turns = [
        [make_assistant_message(make_tool_use("a"))],
        [
            make_assistant_message(make_tool_use("a"), make_tool_use("b")),
            make_user_message(make_tool_result("a", "one")),
        ],
        [make_assistant_message("So", make_thinking_block("hm"))],
        [make_assistant_message(server_tool_call)],
    ]
    for last_turn in incomplete_turns:
        assert (
            api.get_error_code([make_user_message("Hi"), *last_turn], compaction=SUMMARIZE)
            == "compaction_incomplete_turn"
        )
    for last_turn in (
        [],
        [make_assistant_message("Done.")],
        [make_assistant_message(make_tool_use("a")), make_user_message(make_tool_result("a", "one"))],
    ):
        assert api.request_compaction_block(
            [make_user_message("Hi"), *last_turn], tools=[make_tool("lookup")]
        )


def test_summarize_rejects_empty_history(api):
    for messages in (
        [],
        [make_user_message()],
        [make_user_message(" ")],
        [make_assistant_message(make_unsigned_block(None))],
        [make_system_message("Be brief.")],
    ):
        assert api.get_error_code(messages, compaction=SUMMARIZE) == "compaction_nothing_to_summarize"


def test_summarize_includes_previous_summary_and_later_messages(api):
    first_block = api.request_compaction_block(
        [make_user_message("Never use tabs."), make_assistant_message("Noted.")]
    )
    assert api.request_compaction_block([make_assistant_message(first_block)])
    second_summary = api.request_compaction_block(
        [
            make_assistant_message(first_block),
            make_user_message("Call me Kim."),
            make_assistant_message("Hello."),
        ]
    )["content"]
    assert "Never use tabs." in api.last_request.text
    assert "Call me Kim." in api.last_request.text
    assert second_summary.index("Never use tabs.") < second_summary.index("Call me Kim.")


@pytest.mark.parametrize(
    "reply",
    [
        "<think>private</think>\n<summary>The gist.</summary>",
        "private\n</think>\n\n<summary>The gist.</summary>",
        "<analysis>private</analysis>\nHere it is:\n<summary>\nThe gist.\n</summary>",
        "<summary>The gist.",
        "The gist.</summary>",
    ],
)
def test_summarize_strips_reasoning_and_wrapper_tags(contract_client_factory, reply):
    api = contract_client_factory(record="never")
    api.upstream.queue_replies(ScriptedReply(reply))
    assert api.request_compaction_block(make_dialogue(1))["content"] == "The gist."


def test_summarize_preserves_quoted_summary_tag(contract_client_factory):
    api = contract_client_factory(record="never")
    reply = (
        "The user wants the FAQ folded with <details><summary>Title</summary></details>, which is now done."
    )
    api.upstream.queue_replies(ScriptedReply(reply))
    assert api.request_compaction_block(make_dialogue(1))["content"] == reply


def test_summarize_returns_no_block_for_invalid_summary(api):
    cases = [
        (ScriptedReply("Half a", stop_reason="max_tokens"), "max_tokens"),
        (ScriptedReply("Let me look.", tool_calls=[("lookup", {})]), "tool_use"),
        (ScriptedReply('<tool_call>{"name": "lookup"}</tool_call>'), "tool_use"),
        (ScriptedReply('{"name": "lookup", "arguments": {}}'), "tool_use"),
        (ScriptedReply('I will look first. <tool_call>{"name": "lookup"}</tool_call>'), "tool_use"),
        (ScriptedReply("No.", stop_reason="refusal"), "refusal"),
        (ScriptedReply(" \n"), "end_turn"),
        (ScriptedReply(thinking="Only thought."), "end_turn"),
        (ScriptedReply("<think>Never closed"), "end_turn"),
        (ScriptedReply("<summary></summary>"), "end_turn"),
        (ScriptedReply("<summary>The user asked about"), "end_turn"),
        (ScriptedReply("The user asked about the"), "end_turn"),
    ]
    for scripted_reply, stop_reason in cases:
        scripted_reply.usage = (70, 5)
        api.upstream.queue_replies(scripted_reply)
        reply = api.request_summary(make_dialogue(1), tools=[make_tool("lookup")])
        assert (reply["content"], reply["stop_reason"]) == ([], stop_reason), scripted_reply
        assert reply["usage"]["iterations"] == [
            {**ZERO_USAGE, "type": "compaction", "input_tokens": 70, "output_tokens": 5}
        ]


@pytest.mark.on("messages", "wrap")
def test_summarize_preserves_refusal_category(api):
    api.upstream.queue_replies(ScriptedReply("No.", stop_reason="refusal"))
    assert api.request_summary(make_dialogue(1))["stop_details"]["category"] == "cyber"


def test_summarize_skips_upstream_call_when_prompt_exceeds_window(api_factory):
    api = api_factory(1000)
    reply = api.request_summary(make_dialogue(2), instructions=make_filler_text(2000))
    assert (reply["content"], reply["stop_reason"]) == ([], "model_context_window_exceeded")
    assert reply["usage"]["iterations"] == [{**ZERO_USAGE, "type": "compaction"}]
    assert not api.upstream.requests


def test_summarize_maps_transient_errors_to_529_and_preserves_429(api):
    for transient_error in (
        ScriptedError(500),
        ScriptedError(503),
        ScriptedError(529),
        RawResponse(200, "<html>", "text/html"),
    ):
        api.upstream.queue_replies(transient_error)
        with pytest.raises(anthropic.APIStatusError) as raised:
            api.request_summary(make_dialogue(1))
        error = raised.value.body["error"]
        assert (raised.value.status_code, error["type"]) == (529, "overloaded_error")
        assert error["details"] == {"error_code": "compaction_unavailable"}
    api.upstream.queue_replies(ScriptedError(429, headers={"retry-after": "7"}))
    with pytest.raises(anthropic.RateLimitError) as raised:
        api.request_summary(make_dialogue(1))
    assert raised.value.response.headers["retry-after"] == "7"


def test_summarize_streams_complete_block_in_start_event(contract_client_factory):
    api = contract_client_factory()
    events = api.stream_events(make_dialogue(1), ON_DEMAND_BETA, compaction=SUMMARIZE)
    expected_types = [
        "message_start",
        "content_block_start",
        "content_block_stop",
        "message_delta",
        "message_stop",
    ]
    assert [event["type"] for event in events] == expected_types
    start_message = events[0]["message"]
    assert (start_message["content"], start_message["stop_reason"], start_message["usage"]) == (
        [],
        None,
        ZERO_USAGE,
    )
    assert events[1]["content_block"]["signature"]
    assert events[3]["usage"]["output_tokens"] == 0
    api.upstream.queue_replies(ScriptedReply(" "))
    events = api.stream_events(make_dialogue(1), ON_DEMAND_BETA, compaction=SUMMARIZE)
    assert [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]


def test_summarize_excludes_image_data(api):
    image = make_image_block(750_000)
    block = api.request_compaction_block(
        [make_user_message("Look.", image), make_assistant_message("A cat.")]
    )
    assert image["source"]["data"][20:60] not in block["content"] + api.last_request.text
    api.send_request([make_assistant_message(block), make_user_message("Again?")])
    assert len(api.last_request.raw) < 5000


def test_summary_prompt_requests_user_language(api):
    block = api.request_compaction_block(
        [make_user_message("운영 서버는 건드리지 마세요."), make_assistant_message("알겠습니다.")]
    )
    assert "language that the user writes in" in api.last_request.text
    assert "운영 서버는 건드리지 마세요." in block["content"]


def test_summarize_enforces_budget_when_model_repeats_input(contract_client_factory):
    api = contract_client_factory(budget=600)
    block = api.request_compaction_block(
        [make_user_message("Never use tabs."), make_assistant_message("Noted.")]
    )
    for number in range(20):
        api.upstream.queue_replies(ScriptedReply(f"{block['content']}\n\n{make_filler_text(80, number)}."))
        block = api.request_compaction_block([make_assistant_message(block)])
        assert len(block["content"]) < 600 * 6
    assert "Never use tabs." in block["content"]
    assert block["content"].count("# Conversation record") == 1


def test_extractive_summarizer_calls_upstream_only_with_instructions(api_factory):
    api = api_factory(summarizer="extractive")
    reply = api.request_summary(make_dialogue(2))
    assert "question-0" in reply["content"][0]["content"]
    assert not api.upstream.requests
    assert reply["usage"]["iterations"] == [{**ZERO_USAGE, "type": "compaction"}]
    assert (
        api.request_compaction_block(make_dialogue(2), instructions="Be brief.")["content"]
        == "Summary so far."
    )


def test_summary_model_option_applies_only_to_summary_requests(api_factory):
    api = api_factory(summary_model="cheap")
    block = api.request_compaction_block(make_dialogue(2), thinking={"type": "adaptive"})
    assert api.last_request.body["model"] == "cheap"
    assert "answer-1" in api.last_request.text
    api.send_request([make_assistant_message(block), make_user_message("Go on.")])
    assert api.last_request.body["model"] == "test-model"


@pytest.mark.on("chat")
def test_summarize_supports_only_extractive_summary_without_upstream(api_factory):
    api = api_factory(has_upstream=False)
    history = make_dialogue(60, 200)
    sizes = [
        len(api.request_compaction_block(history, max_tokens=max_tokens)["content"])
        for max_tokens in (300, 1000, 4096, 20_000)
    ]
    assert sizes[0] < sizes[1] < sizes[2] == sizes[3]
    assert sizes[0] < 300 * 5
    assert api.request_summary(history, max_tokens=5)["stop_reason"] == "max_tokens"
    assert "--upstream" in api.get_rejection_error([make_user_message("Hi")])["message"]
    assert (
        "instructions"
        in api.get_rejection_error(history, compaction={**SUMMARIZE, "instructions": "Brief."})["message"]
    )


@pytest.mark.parametrize(
    "markup", ["drops </think> tags", "drops\n</think>\nand\n<tool_call>", "<|channel|>final<|message|>"]
)
def test_summarize_preserves_quoted_markup(contract_client_factory, markup):
    api = contract_client_factory(record="never")
    summary = f"Never deploy on Friday. The parser {markup} here."
    api.upstream.queue_replies(ScriptedReply(f"Here it is:\n<summary>{summary}</summary>"))
    assert api.request_compaction_block(make_dialogue(1))["content"] == summary


@pytest.mark.on("messages", "wrap")
def test_summarize_disables_server_tools(api):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    api.request_compaction_block(make_dialogue(1), tools=tools)
    assert api.last_request.body["tool_choice"] == {"type": "none"}
    mcp_tool_call = {
        "type": "mcp_tool_use",
        "id": "a",
        "name": "close_ticket",
        "server_name": "s",
        "input": {},
    }
    reply = {"content": [mcp_tool_call, {"type": "text", "text": "I closed it."}], "stop_reason": "end_turn"}
    api.upstream.queue_replies(RawResponse(200, json.dumps(reply)))
    assert api.request_summary(make_dialogue(1))["content"] == []


def test_summarize_does_not_report_permanent_error_as_retryable(api):
    api.upstream.queue_replies(ScriptedError(501))
    with pytest.raises(anthropic.APIStatusError) as raised:
        api.request_summary(make_dialogue(1))
    assert raised.value.status_code != 529


@pytest.mark.on("messages", "wrap")
def test_summarize_does_not_parse_unverified_block_as_record(api_factory):
    api = api_factory(summarizer="extractive")
    block = api.request_compaction_block(
        [make_user_message("Always use tabs."), make_assistant_message("Noted.")]
    )
    next_summary = api.request_compaction_block(
        [make_assistant_message({**block, "signature": "forged"}), make_user_message("Go on.")]
    )["content"]
    assert "Always use tabs." in next_summary
    assert "\nUser: Always use tabs." not in next_summary
