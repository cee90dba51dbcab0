"""Tests request translation and response parsing for a Responses upstream."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import TypeAdapter

from compactd.apis.messages.events import assemble_message
from compactd.apis.protocol import PASSTHROUGH_KEY
from compactd.errors import ContextOverflowError, UpstreamError
from compactd.upstreams.factory import create_chat_passthrough, create_upstream
from tests.support.fake_common import RecordedRequest
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.messages import (
    make_assistant_message,
    make_image_block,
    make_system_message,
    make_text_block,
    make_thinking_block,
    make_tool,
    make_tool_result,
    make_tool_use,
    make_user_message,
)
from tests.support.mutation import FUZZ_ROUNDS, mutate_sample
from tests.upstreams.flow_runner import (
    CALLER,
    CHAT_PATH,
    HELLO_BODY,
    encode_frame,
    make_completion,
    make_model_request,
    run_flow,
    stream_events,
)

RESPONSES_PATH = "/v1/responses"
TOOL_FIELDS = {"tools": [make_tool("lookup")]}
MESSAGE_ITEM = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]}
CALL_ITEM = {"type": "function_call", "call_id": "c1", "name": "lookup", "arguments": '{"q":1}'}
COMPLETED_RESPONSE = {"status": "completed", "output": [MESSAGE_ITEM]}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}


def make_responses_upstream():
    return create_upstream("http://server.invalid/v1", "responses")


def make_reasoning_item(name, **fields):
    return {"type": "reasoning", "id": f"rs_{name}", "summary": [], "encrypted_content": name, **fields}


def create_message(response, upstream=None, sent_bodies=None, **fields):
    upstream = upstream or make_responses_upstream()
    effects = []
    try:
        return run_flow(
            upstream.create_message(make_model_request(HELLO_BODY | fields)),
            {RESPONSES_PATH: response},
            effects,
        ).message
    finally:
        if sent_bodies is not None:
            sent_bodies += [effect.body for effect in effects if effect.url.endswith(RESPONSES_PATH)]


def capture_request_body(**fields):
    sent_bodies = []
    create_message(COMPLETED_RESPONSE, sent_bodies=sent_bodies, **fields)
    return sent_bodies[-1]


def stream_message(events, **fields):
    return assemble_message(
        stream_events(
            make_responses_upstream(), {RESPONSES_PATH: list(map(encode_frame, events))}, HELLO_BODY | fields
        )
    )


def make_response_events(response):
    items = enumerate(response["output"])
    done_events = [
        {"type": "response.output_item.done", "output_index": index, "item": item} for index, item in items
    ]
    return [*done_events, {"type": f"response.{response['status']}", "response": response}]


@pytest.fixture(params=["non_streaming", "streamed"])
def reply_parser(request):
    """Return a function that parses a response through the non-streaming or the streaming code path."""
    if request.param == "non_streaming":
        return create_message
    return lambda response, **fields: stream_message(make_response_events(response), **fields)


def make_fake_upstream_events():
    api = FakeUpstream("responses").api
    scripted_reply = ScriptedReply("Two words.", "I think.", [("lookup", {"q": "a b"})] * 2)
    request = RecordedRequest({"model": "m", "reasoning": {"summary": "auto"}}, b"", {})
    return [json.loads(data.partition(b"data: ")[2]) for data in api.build_frames(request, scripted_reply)]


def test_fake_upstream_events_match_sdk_types():
    events = make_fake_upstream_events()
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert Response.model_validate(events[-1]["response"]).output_text == "Two words."


def test_responses_request_matches_sdk_types():
    schema = {"type": "object", "properties": {}}
    body = capture_request_body(
        system="Be brief.",
        messages=[
            make_user_message("Look.", make_image_block(), PDF),
            make_assistant_message(make_thinking_block("Of another server."), "So.", make_tool_use("a", q=1)),
            make_user_message(make_tool_result("a", "Found.")),
            make_system_message("Note."),
        ],
        tool_choice={"type": "tool", "name": "lookup", "disable_parallel_tool_use": True},
        thinking={"type": "adaptive"},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": schema}},
        temperature=0.5,
        **TOOL_FIELDS,
    )
    adapter = TypeAdapter(ResponseCreateParamsNonStreaming)
    validated_body = adapter.validate_python(body)
    assert validated_body.keys() == body.keys()
    assert list(validated_body["tools"]) == body["tools"]
    user_item, *remaining_items = body.pop("input")
    assert [part["type"] for part in user_item["content"] if "text" not in part] == [
        "input_image",
        "input_file",
    ]
    assert remaining_items[:3] == [
        {"type": "message", "role": "assistant", "content": "So."},
        {**CALL_ITEM, "call_id": "a"},
        {"type": "function_call_output", "call_id": "a", "output": "Found."},
    ]
    assert "Note." in remaining_items[3]["content"]
    assert body.pop("tools")[0]["strict"] is False
    assert body == {
        "model": "m",
        "instructions": "Be brief.",
        "max_output_tokens": 100,
        "temperature": 0.5,
        "tool_choice": {"type": "function", "name": "lookup"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "output", "strict": True, "schema": schema}},
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }


@pytest.mark.parametrize(
    "thinking_config",
    [{"type": "adaptive"}, {"type": "adaptive", "display": "omitted"}, {"type": "disabled"}],
)
def test_responses_upstream_round_trips_reasoning_items_in_order_across_instances(
    reply_parser, thinking_config
):
    summary = [{"type": "summary_text", "text": text} for text in ("One.", "Two.")]
    first_reasoning = make_reasoning_item("a", summary=summary)
    second_reasoning = make_reasoning_item("b")
    third_reasoning = make_reasoning_item("c")
    output = [
        first_reasoning,
        second_reasoning,
        MESSAGE_ITEM,
        CALL_ITEM,
        third_reasoning,
        {**CALL_ITEM, "call_id": "c2"},
    ]
    content = reply_parser({**COMPLETED_RESPONSE, "output": output}, thinking=thinking_config, **TOOL_FIELDS)[
        "content"
    ]
    assert content[0]["thinking"] == ("One.\n\nTwo." if thinking_config == {"type": "adaptive"} else "")
    history = [
        make_user_message("Go."),
        make_assistant_message(*content),
        make_user_message(make_tool_result("c1", "x"), make_tool_result("c2", "y")),
    ]
    commentary_item = {"type": "message", "role": "assistant", "content": "Hi.", "phase": "commentary"}
    assert capture_request_body(messages=history)["input"][1:7] == [
        first_reasoning,
        second_reasoning,
        commentary_item,
        *output[3:],
    ]


def test_responses_parser_omits_empty_reasoning_without_tools(reply_parser):
    assert reply_parser({**COMPLETED_RESPONSE, "output": [make_reasoning_item("a"), MESSAGE_ITEM]})[
        "content"
    ] == [make_text_block("Hi.")]


def test_responses_request_omits_unreplayable_reasoning(reply_parser):
    output = [make_reasoning_item("a", encrypted_content=None), MESSAGE_ITEM, make_reasoning_item("last")]
    content = reply_parser({**COMPLETED_RESPONSE, "output": output}, **TOOL_FIELDS)["content"]
    corrupted_block = make_thinking_block("", content[-1]["signature"][:-9])
    history = [
        make_user_message("Go."),
        make_assistant_message(corrupted_block, *content),
        make_user_message("More."),
    ]
    items = capture_request_body(messages=history)["input"]
    assert [item["type"] for item in items] == ["message"] * 3


def test_responses_stream_parses_llama_cpp_events_without_output_index():
    reasoning_item = {
        "type": "reasoning",
        "id": "r",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm."}],
    }
    events = [
        {"type": "response.output_item.added", "item": {**reasoning_item, "content": []}},
        {"type": "response.reasoning_text.delta", "item_id": "r", "delta": "Hm."},
        {"type": "response.output_item.added", "item": {**CALL_ITEM, "arguments": ""}},
        {"type": "response.function_call_arguments.delta", "item_id": "c1", "delta": CALL_ITEM["arguments"]},
        *({"type": "response.output_item.done", "item": item} for item in (reasoning_item, CALL_ITEM)),
        {"type": "response.completed", "response": {"output": [reasoning_item, CALL_ITEM]}},
    ]
    content = stream_message(events)["content"]
    assert content[0]["thinking"] == "Hm."
    assert content[1:] == [make_tool_use("c1", q=1)]
    history = [
        make_user_message("Go."),
        make_assistant_message(*content),
        make_user_message(make_tool_result("c1", "x")),
    ]
    assert capture_request_body(messages=history)["input"][1:3] == [reasoning_item, CALL_ITEM]


@pytest.mark.parametrize(
    ("fields", "expected_stop_reason"),
    [
        ({}, "end_turn"),
        ({"output": [CALL_ITEM]}, "tool_use"),
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "max_tokens"),
        ({"usage": {"output_tokens": 100}}, "max_tokens"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "refusal"),
        ({"output": [{**MESSAGE_ITEM, "content": [{"type": "refusal", "refusal": "No."}]}]}, "refusal"),
    ],
)
def test_responses_parser_maps_stop_reason(reply_parser, fields, expected_stop_reason):
    assert reply_parser(COMPLETED_RESPONSE | fields)["stop_reason"] == expected_stop_reason


def test_responses_parser_omits_truncated_call_when_non_streaming():
    message = create_message(
        {"status": "incomplete", "output": [MESSAGE_ITEM, {**CALL_ITEM, "arguments": '{"q'}]}
    )
    assert message["content"] == [make_text_block("Hi.")]
    assert message["stop_reason"] == "max_tokens"


def test_responses_parser_truncates_at_stop_sequence_when_non_streaming():
    message = create_message(
        list(map(encode_frame, make_response_events(COMPLETED_RESPONSE))), stop_sequences=["i."]
    )
    assert message["content"] == [make_text_block("H")]
    assert message["stop_sequence"] == "i."


@pytest.mark.parametrize(
    ("code", "status"), [("rate_limit_exceeded", 429), ("invalid_prompt", 400), ("server_error", 502)]
)
def test_responses_parser_raises_error_with_key_redacted_for_failed_status(reply_parser, code, status):
    with pytest.raises(UpstreamError, match="Sorry") as exc_info:
        reply_parser(
            {"status": "failed", "output": [], "error": {"code": code, "message": f"Sorry, {CALLER.key}."}}
        )
    assert exc_info.value.status == status
    assert CALLER.key not in exc_info.value.message


def test_responses_stream_raises_overflow_before_first_event():
    events = [
        {"type": "response.created"},
        {"type": "error", "code": "context_length_exceeded", "message": "No."},
    ]
    with pytest.raises(ContextOverflowError):
        run_flow(
            make_responses_upstream().open_stream(make_model_request(HELLO_BODY)),
            {RESPONSES_PATH: list(map(encode_frame, events))},
        )


@pytest.mark.parametrize(
    ("error_message", "rejected_fragment"),
    [
        ("Encrypted content is not supported with this model.", '"include"'),
        ("Your organization must be verified to generate reasoning summaries.", '"summary"'),
        ("Unsupported parameter: 'reasoning.effort' is not supported with this model.", '"effort"'),
        ("Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.", 's": 1,'),
    ],
)
def test_responses_upstream_caches_workaround_after_parameter_rejection(error_message, rejected_fragment):
    def handle_request(effect):
        return (
            (400, {"error": {"message": error_message}})
            if rejected_fragment in json.dumps(effect.body)
            else COMPLETED_RESPONSE
        )

    upstream = make_responses_upstream()
    sent_bodies = []
    fields = {"max_tokens": 1, "thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    for _ in range(2):
        assert create_message(handle_request, upstream, sent_bodies, **fields)["content"] == [
            make_text_block("Hi.")
        ]
    assert len(sent_bodies) == 3


def test_responses_retry_drops_undecryptable_reasoning_and_keeps_current_turn():
    def handle_request(effect):
        error_body = {"error": {"message": "The encrypted content gAAA could not be verified."}}
        return (400, error_body) if make_reasoning_item("old") in effect.body["input"] else COMPLETED_RESPONSE

    stale_message, current_message = (
        make_assistant_message(
            *create_message({**COMPLETED_RESPONSE, "output": output}, **TOOL_FIELDS)["content"]
        )
        for output in ([make_reasoning_item("old"), MESSAGE_ITEM], [make_reasoning_item("new"), CALL_ITEM])
    )
    upstream = make_responses_upstream()
    sent_bodies = []
    create_message(
        handle_request,
        upstream,
        sent_bodies,
        messages=[
            make_user_message("A."),
            stale_message,
            make_user_message("B."),
            current_message,
            make_user_message(make_tool_result("c1", "x")),
        ],
    )
    assert len(sent_bodies) == 2
    assert make_reasoning_item("new") in sent_bodies[1]["input"]
    # The workaround is not cached: another conversation still sends reasoning from completed turns.
    create_message(
        handle_request,
        upstream,
        sent_bodies,
        messages=[
            make_user_message("B."),
            current_message,
            make_user_message(make_tool_result("c1", "x")),
            make_user_message("C."),
        ],
    )
    assert make_reasoning_item("new") in sent_bodies[2]["input"]


def make_passthrough_request(**fields):
    body = {"model": "m", "input": "Hello", "unknown": 1, **fields}
    return replace(make_model_request(HELLO_BODY), api=SimpleNamespace(name="responses"), body=body)


def test_responses_passthrough_preserves_bodies_and_disables_store_and_truncation():
    response = {
        **COMPLETED_RESPONSE,
        "output": [{"type": "web_search_call", "id": "w"}, {**CALL_ITEM, "arguments": "{oops"}],
        "new": 1,
    }
    request = make_passthrough_request(store=True, truncation="auto")
    sent_requests = []
    assert (
        run_flow(
            make_responses_upstream().create_message(request), {RESPONSES_PATH: response}, sent_requests
        ).message[PASSTHROUGH_KEY]
        == response
    )
    assert sent_requests[-1].body == {**request.body, "store": False, "truncation": "disabled"}
    events = [
        {"type": "response.created"},
        {"type": "response.new", "delta": {}},
        *make_response_events(response),
    ]
    stream = run_flow(
        make_responses_upstream().open_stream(make_passthrough_request()),
        {RESPONSES_PATH: [b"".join(map(encode_frame, events))]},
    )
    assert [
        json.loads(event["data"]) for event in stream.buffered_events if event["type"] == PASSTHROUGH_KEY
    ] == events


def test_responses_stream_is_independent_of_chunk_size():
    events = make_fake_upstream_events()
    data = b"".join(map(encode_frame, events))
    expected_content = create_message(events[-1]["response"])["content"]
    for chunk_size in (1, 7, len(data)):
        chunks = [data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size)]
        assert (
            assemble_message(stream_events(make_responses_upstream(), {RESPONSES_PATH: chunks}))["content"]
            == expected_content
        )


def test_responses_parser_returns_valid_message_or_upstream_error_for_mutated_input():
    rng = random.Random(0)
    events = make_fake_upstream_events()
    statuses = set()
    for iteration in range(FUZZ_ROUNDS * 3):
        try:
            if iteration % 3 == 0:
                create_message(mutate_sample(rng, [events[-1]["response"]]), **TOOL_FIELDS)
            elif iteration % 3 == 1:
                stream_events(
                    make_responses_upstream(),
                    {RESPONSES_PATH: list(map(encode_frame, mutate_sample(rng, [events])))},
                    HELLO_BODY | TOOL_FIELDS,
                )
            else:
                create_message(
                    list(map(encode_frame, mutate_sample(rng, [events]))),
                    stop_sequences=["words"],
                    **TOOL_FIELDS,
                )
            statuses.add(200)
        except UpstreamError as error:
            statuses.add(error.status)
    assert {200, 502} <= statuses


def test_responses_passthrough_synthesizes_events_for_non_streaming_response():
    stream = run_flow(
        make_responses_upstream().open_stream(make_passthrough_request()),
        {RESPONSES_PATH: [json.dumps(COMPLETED_RESPONSE).encode()]},
    )
    frames = [
        json.loads(event["data"]) for event in stream.buffered_events if event["type"] == PASSTHROUGH_KEY
    ]
    assert frames[-2]["item"] == MESSAGE_ITEM
    assert frames[-1] == {"type": "response.completed", "response": COMPLETED_RESPONSE}


@pytest.mark.parametrize(
    ("api", "upstream_api", "factory"),
    [("responses", "responses", create_upstream), ("chat", "openai", create_chat_passthrough)],
)
def test_ollama_passthrough_counts_prompt_tokens_near_window_limit(api, upstream_api, factory):
    token_counts = []

    def handle_chat_request(effect):
        token_count = sum(len(message["content"]) for message in effect.body["messages"]) // 2
        if token_count:
            token_counts.append(token_count)
        response = {"message": {"content": "x"}, "done": True, "prompt_eval_count": token_count}
        return (
            response
            if token_count < 4000
            else (400, {"error": "the input length exceeds the context length"})
        )

    routes = {
        "/api/ps": {"models": [{"name": "m", "context_length": 4000}]},
        "/api/version": {"version": "0.24.0"},
        "/api/chat": handle_chat_request,
        RESPONSES_PATH: COMPLETED_RESPONSE,
        CHAT_PATH: make_completion(content="Hi."),
    }
    upstream = factory("http://server.invalid/v1", upstream_api)
    history = []
    request = replace(make_passthrough_request(), api=SimpleNamespace(name=api))
    with pytest.raises(ContextOverflowError):
        while len(history) < 100:
            history += [make_user_message("7" * 100), make_assistant_message("7" * 100)]
            run_flow(
                upstream.create_message(replace(request, view={**HELLO_BODY, "messages": history[:-1]})),
                routes,
            )
    assert len(history) == 82
    assert len(token_counts) < 12
