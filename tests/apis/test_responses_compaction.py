"""Tests compaction for Responses clients through the gateway, with each upstream API."""

import json
from pathlib import Path

import openai
import pytest

from tests.support.fake_upstream import FakeUpstream, ScriptedError, ScriptedReply
from tests.support.gateway import SIGNING_KEY, start_gateway, wait_until
from tests.support.messages import make_filler_text
from tests.support.responses import (
    AGENTS_MD,
    TRIGGER_ITEM,
    create_response,
    get_output_types,
    make_dialogue,
    make_function_call,
    make_function_output,
    make_function_tool,
    make_message,
    make_sdk_client,
    parse_events,
    post_input_items,
)
from tests.support.timeouts import PING_SECONDS, shorten_ping_interval

WINDOW_TOKENS = 8000
STORED_ITEMS, STORED_TOOLS_ITEM = (
    json.loads((Path(__file__).parent / name).read_text(encoding="utf-8"))
    for name in ("items-v1.json", "item-v1-opening-tools.json")
)

parametrize_stream = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module", params=["openai", "anthropic", "responses"])
def upstream_and_gateway(request):
    with (
        FakeUpstream(request.param, window=WINDOW_TOKENS) as upstream,
        start_gateway(
            upstream, "--auto", "--window", WINDOW_TOKENS, prepare=shorten_ping_interval
        ) as gateway,
    ):
        yield upstream, gateway


@pytest.fixture
def upstream(upstream_and_gateway):
    upstream_and_gateway[0].requests.clear()
    return upstream_and_gateway[0]


@pytest.fixture
def gateway(upstream_and_gateway):
    return upstream_and_gateway[1]


def request_compaction_item(gateway, items, **fields):
    (item,) = create_response(gateway, [*items, TRIGGER_ITEM], **fields)["output"]
    return item


def make_threshold_config(tokens=None):
    return [{"type": "compaction", "compact_threshold": tokens}]


# The SDK's output types do not include the user messages that this endpoint returns.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_compact_endpoint_output_continues_conversation_through_sdk(upstream, gateway):
    client = make_sdk_client(gateway).responses
    history = [
        make_message("system", "Speak Dutch."),
        make_message("user", "Never touch billing."),
        *make_dialogue(3)[1:],
    ]
    compacted = client.compact(model="test-model", input=history, instructions="Be brief.")
    assert compacted.object == "response.compaction"
    assert [item.type for item in compacted.output] == ["message"] * 3 + ["compaction"]
    assert compacted.output[0].content[0].text == "Never touch billing."
    assert compacted.usage.input_tokens == upstream.requests[0].prompt_tokens
    assert "Be brief." in upstream.requests[0].text

    with client.stream(
        model="test-model", input=[*compacted.output, make_message("user", "Go on.")]
    ) as stream:
        assert stream.get_final_response().output_text == "ok"
    text = upstream.requests[-1].text
    assert text.index("Speak Dutch.") < text.index("question-2")
    assert text.index("question-2") < text.index("Summary so far.")
    assert text.index("Summary so far.") < text.index("Go on.")
    assert "Be brief." not in text


@parametrize_stream
def test_compaction_trigger_returns_single_self_contained_item(upstream, gateway, stream):
    history = [
        make_message("developer", "Speak Dutch."),
        {"type": "additional_tools", "role": "developer", "tools": [make_function_tool("deploy")]},
        make_message("user", AGENTS_MD),
        make_message("user", "Never touch billing."),
        make_function_call("a"),
        make_function_output("a", "found"),
        make_message("developer", "The sandbox is now read-only."),
        make_message("assistant", "Noted."),
    ]
    response = create_response(
        gateway, [*history, TRIGGER_ITEM], stream, tools=[make_function_tool("lookup")]
    )
    assert get_output_types(response) == ["compaction"]
    assert response["usage"]["output_tokens"] > 0
    recompacted_item = request_compaction_item(gateway, [*response["output"], *make_dialogue(1)])

    for item in (response["output"][0], recompacted_item):
        minimal_item = {key: item[key] for key in ("type", "encrypted_content")}
        assert get_output_types(create_response(gateway, [minimal_item], stream)) == ["message"]
        text = upstream.requests[-1].text
        for expected_text in ("Speak Dutch.", "make lint", "Never touch billing.", "Summary so far."):
            assert text.count(expected_text) == 1
        assert "read-only" in text.partition("<conversation_summary>")[0]
        assert b'"deploy"' in upstream.requests[-1].raw


def test_compaction_item_omits_context_resent_by_client(upstream, gateway):
    item = request_compaction_item(
        gateway, [make_message("system", "Speak Dutch."), make_message("user", AGENTS_MD), *make_dialogue(1)]
    )
    create_response(gateway, [make_message("system", "Speak Welsh."), make_message("user", AGENTS_MD), item])
    assert "Dutch" not in upstream.requests[-1].text
    assert "Welsh" in upstream.requests[-1].text
    assert upstream.requests[-1].text.count("make lint") == 1
    create_response(
        gateway,
        [
            item,
            make_message("system", "Speak Dutch."),
            make_message("user", AGENTS_MD),
            make_message("user", "Hi"),
        ],
    )
    assert upstream.requests[-1].text.count("Dutch") == 1
    assert upstream.requests[-1].text.count("make lint") == 1


def test_compaction_item_retains_preceding_user_messages_within_budget_when_pruned(upstream, gateway):
    item = request_compaction_item(gateway, make_dialogue(1))
    user_messages = [make_message("user", f"kept-{number} {make_filler_text(900)}") for number in range(4)]
    create_response(gateway, [*user_messages, item])
    assert [number for number in range(4) if f"kept-{number}" in upstream.requests[-1].text] == [2, 3]
    compacted = post_input_items(
        gateway, [*user_messages, item, make_message("user", "Hi")], "/compact"
    ).json()
    assert [message["content"][0]["text"][:6] for message in compacted["output"][:-1]] == [
        "kept-2",
        "kept-3",
        "Hi",
    ]

    unpruned_items = [
        user_messages[0],
        make_message("assistant", "dropped"),
        make_message("developer", "Speak Welsh."),
        item,
    ]
    create_response(gateway, unpruned_items)
    assert "kept-0" not in upstream.requests[-1].text
    assert "dropped" not in upstream.requests[-1].text
    assert "Welsh" in upstream.requests[-1].text
    count = make_sdk_client(gateway).responses.input_tokens.count(model="test-model", input=unpruned_items)
    assert count.object == "response.input_tokens"
    assert count.input_tokens == pytest.approx(upstream.requests[-1].prompt_tokens, rel=0.5)


@parametrize_stream
def test_threshold_compaction_emits_item_first_and_replays_same_prompt(upstream, gateway, stream):
    history = [
        make_message("user", AGENTS_MD),
        *make_dialogue(8, 400),
        make_message("developer", "Speak Dutch."),
        make_message("user", "Next?"),
    ]
    response = create_response(gateway, history[:4], stream, context_management=make_threshold_config(2500))
    assert get_output_types(response) == ["message"]
    response = create_response(gateway, history, stream, context_management=make_threshold_config(2500))
    first_request = upstream.requests[-1]
    assert get_output_types(response) == ["compaction", "message"]
    assert response["usage"]["input_tokens"] == first_request.prompt_tokens
    assert first_request.prompt_tokens < 2500
    assert "make lint" in first_request.text
    assert "Speak Dutch." in first_request.text
    assert "Next?" in first_request.text

    for prefix in ([], history):
        replay = [*prefix, *response["output"], make_message("user", "More?")]
        replay_response = create_response(
            gateway, replay, stream, context_management=make_threshold_config(2500)
        )
        assert get_output_types(replay_response) == ["message"]
        assert upstream.requests[-1].text.startswith(first_request.text)


def test_threshold_compaction_uses_default_threshold_and_multiple_passes(upstream, gateway):
    response = create_response(
        gateway,
        [*make_dialogue(30, 500), make_message("user", "Next?")],
        context_management=make_threshold_config(),
    )
    assert get_output_types(response) == ["compaction", "message"]
    summary_prompts = [
        request.text for request in upstream.requests if request.is_summary and request.status == 200
    ]
    assert len(summary_prompts) > 1
    assert all(f"answer-{number} " in "".join(summary_prompts) for number in range(30))


def test_compaction_returns_record_on_demand_and_no_item_at_threshold_for_invalid_summary(upstream, gateway):
    upstream.queue_replies(ScriptedReply("<summary>Cut o", stop_reason="max_tokens"))
    history = [make_message("user", "Never touch billing."), make_message("assistant", "Fine.")]
    create_response(gateway, [request_compaction_item(gateway, history)])
    assert "Never touch billing." in upstream.requests[-1].text
    assert "Cut o" not in upstream.requests[-1].text

    upstream.queue_replies(ScriptedReply("<summary>Cut o", stop_reason="max_tokens"))
    response = create_response(
        gateway,
        [*make_dialogue(8, 400), make_message("user", "Next?")],
        context_management=make_threshold_config(2500),
    )
    assert get_output_types(response) == ["message"]

    upstream.queue_replies(ScriptedError(500))
    assert post_input_items(gateway, make_dialogue(1), "/compact").json()["error"]["type"] == "server_error"


def test_threshold_compaction_backs_off_after_repeated_failures(upstream, gateway, monkeypatch):
    truncated_reply = ScriptedReply("<summary>Cut o", stop_reason="max_tokens")
    monkeypatch.setattr(
        upstream,
        "reply_factory",
        lambda request: truncated_reply if request.is_summary else ScriptedReply("ok"),
    )
    items = make_dialogue(7, 450)
    attempt_turns = []
    for turn in range(8):
        upstream.requests.clear()
        items.append(make_message("user", "Next?"))
        items += create_response(gateway, items, context_management=make_threshold_config(2500))["output"]
        if any(request.is_summary for request in upstream.requests):
            attempt_turns.append(turn)
    assert attempt_turns == [0, 1, 3, 7]


def test_auto_keeps_pinned_context_and_ignores_item_ids(upstream, gateway):
    search_output = {
        "type": "tool_search_output",
        "call_id": "s",
        "execution": "client",
        "tools": [make_function_tool("deploy")],
    }
    history = [
        make_message("developer", "Speak Dutch."),
        make_message("user", AGENTS_MD),
        make_message("user", "Start."),
    ]
    history += [{"type": "additional_tools", "role": "developer", "tools": search_output["tools"]}]
    history += [
        make_message("assistant", "Fine."),
        make_message("developer", "The sandbox is now read-only."),
    ]
    for number in range(12):
        history += [
            make_function_call(f"c{number}"),
            make_function_output(f"c{number}", make_filler_text(600, number)),
        ]
    for turn in range(2):
        items_with_new_ids = [
            {**item, "id": f"fc_{turn}_{index}"} if "call_id" in item else item
            for index, item in enumerate(history)
        ]
        response = create_response(gateway, items_with_new_ids, tools=[make_function_tool("lookup")])
        assert get_output_types(response) == ["message"]
        last_request = upstream.requests[-1]
        assert all(
            expected_text in last_request.text
            for expected_text in ("Speak Dutch.", "make lint", "read-only", "Summary so far.")
        )
        assert b'"deploy"' in last_request.raw
        assert any(request.is_summary for request in upstream.requests) == (turn == 0)
        upstream.requests.clear()


def test_auto_skips_request_with_compaction_item(upstream, gateway):
    with pytest.raises(openai.BadRequestError) as exc_info:
        make_sdk_client(gateway).responses.create(
            model="test-model",
            input=[request_compaction_item(gateway, make_dialogue(1)), *make_dialogue(30, 500)[:-1]],
        )
    assert exc_info.value.code == "context_length_exceeded"
    assert exc_info.value.param == "input"


def test_compaction_stream_sends_pings_as_response_events(upstream, gateway):
    upstream.queue_replies(ScriptedReply("<summary>Slow.</summary>", delay=PING_SECONDS * 1.5))
    history = [*make_dialogue(8, 400), make_message("user", "Next?")]
    with make_sdk_client(gateway).responses.stream(
        model="test-model", input=history, context_management=make_threshold_config(2500)
    ) as stream:
        events = list(stream)
        assert [item.type for item in stream.get_final_response().output] == ["compaction", "message"]
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_responses_stream_ends_with_failed_event_on_upstream_disconnect(upstream, gateway):
    upstream.queue_replies(ScriptedReply("Half an answer", disconnects=True))
    failed = parse_events(post_input_items(gateway, "Hi", stream=True))[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "server_error"


def test_gateway_rejects_corrupted_compaction_item(upstream, gateway):
    item = request_compaction_item(gateway, make_dialogue(1))
    encrypted_content = item["encrypted_content"]
    corrupted_contents = [encrypted_content[:-1], encrypted_content[:30] + encrypted_content[31:]]
    if upstream.kind != "responses":
        corrupted_contents += ["gAAAA", None]
    for content in corrupted_contents:
        error = post_input_items(
            gateway, [make_message("user", "Hi"), {**item, "encrypted_content": content}]
        ).json()["error"]
        assert error["code"] == "invalid_encrypted_content"
        assert error["param"] == "input.1"


def test_threshold_compaction_uses_background_summary():
    with FakeUpstream("openai") as upstream, start_gateway(upstream, "--ahead") as gateway:
        history = [*make_dialogue(6, 400), make_message("user", "Next?")]
        history += create_response(gateway, history, context_management=make_threshold_config(2800))["output"]
        wait_until(lambda: "background" in gateway.log)
        response = create_response(
            gateway,
            [*history, make_message("user", make_filler_text(600))],
            context_management=make_threshold_config(2800),
        )
    assert get_output_types(response) == ["compaction", "message"]
    assert "Summary so far." in upstream.requests[-1].text
    assert [request.is_summary for request in upstream.requests] == [False, True, False]


def test_compaction_item_v1_decodes_after_key_rotation():
    """Verify the stored version 1 format. Never regenerate the fixture files."""
    env = {"COMPACTD_SIGNING_KEYS": f"{SIGNING_KEY},the-key-that-signed-items-v1-0123456789"}
    with FakeUpstream("openai") as upstream, start_gateway(upstream, env=env) as gateway:
        create_response(gateway, [*STORED_ITEMS, make_message("user", "Go on.")])
        item = request_compaction_item(gateway, STORED_ITEMS)
        create_response(gateway, [STORED_TOOLS_ITEM])
    assert upstream.requests[-1].body["tools"][0]["function"]["name"] == "rollback"
    first_request = upstream.requests[0]
    for expected_text in (
        "Speak Dutch.",
        "read-only",
        "make lint",
        "Never use tabs. 운영 서버는 건드리지 마세요.",
    ):
        assert expected_text in first_request.text
    assert [tool["function"]["name"] for tool in first_request.body["tools"]] == ["deploy"]
    assert first_request.body["messages"][-2]["reasoning"] == "Tabs are out."
    assert item["encrypted_content"].split(".")[1] != STORED_ITEMS[0]["encrypted_content"].split(".")[1]
