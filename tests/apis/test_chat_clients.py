"""Tests the Chat Completions endpoint through the official SDK."""

import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import start_gateway
from tests.support.messages import make_filler_text

FUNCTION_TOOL = {
    "type": "function",
    "function": {"name": "look", "parameters": {"type": "object", "properties": {}}},
}
HELLO_BODY = {"model": "test-model", "messages": [{"role": "user", "content": "Hi"}]}


def make_sdk_client(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="caller-key", max_retries=0)


def make_long_history(turn_count=30):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Never use tabs."}]
    for number in range(turn_count):
        messages += [
            {"role": "assistant", "content": make_filler_text(300, number)},
            {"role": "user", "content": "Go on."},
        ]
    return messages


@pytest.fixture(scope="module", params=["openai", "anthropic"])
def upstream_and_gateway(request):
    with FakeUpstream(request.param, window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        yield upstream, gateway


parametrize_passthrough = pytest.mark.parametrize("upstream_and_gateway", ["openai"], indirect=True)
parametrize_translation = pytest.mark.parametrize("upstream_and_gateway", ["anthropic"], indirect=True)


def test_chat_summary_request_retries_without_rejected_field():
    with (
        FakeUpstream("openai", window=40_000) as upstream,
        start_gateway(upstream, "--auto", "--trigger", 6000) as gateway,
    ):
        upstream.queue_replies(ScriptedError(400, "stream_options: Extra inputs are not permitted"))
        create_completion(gateway, False, messages=make_long_history())
    assert upstream.requests[1].is_summary
    assert "stream_options" not in upstream.requests[1].body
    assert "Summary so far." in upstream.requests[-1].text


def create_completion(gateway, stream, **request):
    completions = make_sdk_client(gateway).chat.completions
    if not stream:
        return completions.create(**HELLO_BODY | request)
    state = ChatCompletionStreamState()
    for chunk in completions.create(
        **HELLO_BODY | request, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
def test_chat_auto_compacts_long_history_and_reports_response_usage(upstream_and_gateway, stream):
    upstream, gateway = upstream_and_gateway
    reply = create_completion(
        gateway,
        stream,
        messages=[
            *make_long_history(),
            {"role": "assistant", "content": str(stream)},
            *HELLO_BODY["messages"],
        ],
    )
    upstream_request = upstream.requests[-1]
    assert reply.choices[0].message.content == "ok"
    assert reply.usage.prompt_tokens == upstream_request.prompt_tokens
    assert all(text in upstream_request.text for text in ("Be brief.", "Never use tabs.", "Summary so far."))


@parametrize_passthrough
def test_chat_passthrough_changes_only_summarized_messages(upstream_and_gateway):
    upstream, gateway = upstream_and_gateway
    messages = [*make_long_history(31)[:-1], {"role": "user", "content": [{"type": "text", "text": "Last."}]}]
    options = {"seed": 7, "n": 2, "logprobs": True, "future": {"a": None}, "max_tokens": 50, "stop": ["END"]}
    upstream.extra_fields = set(options)
    upstream_body = {
        "id": "x",
        "choices": [{"message": {"content": [{"type": "text"}], "new": 1}}, {}],
        "more": [1.5],
    }
    upstream.reply_factory = lambda request: (
        ScriptedReply("<summary>Counted.</summary>")
        if request.is_summary
        else RawResponse(200, json.dumps(upstream_body))
    )
    try:
        response = gateway.post({"model": "m", "messages": messages, **options}, path="/v1/chat/completions")
        assert response.json() == upstream_body
    finally:
        upstream.reply_factory = FakeUpstream("openai").reply_factory
    body = upstream.requests[-1].body
    assert {**body, "messages": None} == {"model": "m", "messages": None, **options}
    assert body["messages"][0] == messages[0]
    assert body["messages"][-5:] == messages[-5:]
    assert len(body["messages"]) == 8


@parametrize_passthrough
def test_chat_passthrough_forwards_frames_except_gateway_requested_usage(upstream_and_gateway):
    upstream, gateway = upstream_and_gateway
    call = {"index": 0, "id": "c", "function": {"name": "look", "arguments": "{broken"}, "extra": "kept"}
    frames = [{"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "stop"}], "odd": True}]
    content_frames = "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames)
    usage_frame = 'data: {"choices": [], "usage": {"prompt_tokens": 3}}\n\n'
    for options, expected in (
        (None, content_frames),
        ({"include_usage": True}, content_frames + usage_frame),
    ):
        upstream.queue_replies(
            RawResponse(200, f"{content_frames}{usage_frame}data: [DONE]\n\n", "text/event-stream")
        )
        response = gateway.post(
            {**HELLO_BODY, "stream": True, "stream_options": options}, path="/v1/chat/completions"
        )
        assert response.text == f"{expected}data: [DONE]\n\n"
        assert not {"max_tokens", "max_completion_tokens"} & upstream.requests[-1].body.keys()


@parametrize_passthrough
def test_chat_passthrough_keeps_upstream_error_code_and_param(upstream_and_gateway):
    upstream, gateway = upstream_and_gateway
    error = {
        "message": "No such value.",
        "type": "invalid_request_error",
        "param": "seed",
        "code": "bad_value",
    }
    upstream.queue_replies(RawResponse(400, json.dumps({"error": error})))
    with pytest.raises(openai.BadRequestError) as exc_info:
        create_completion(gateway, False)
    assert exc_info.value.body == error


def test_chat_stream_reports_upstream_disconnect_and_rate_limit(upstream_and_gateway):
    upstream, gateway = upstream_and_gateway
    upstream.queue_replies(
        ScriptedReply("One two three four five six.", disconnects=True),
        ScriptedError(429, headers={"retry-after": "3"}),
    )
    with pytest.raises(openai.APIError, match="upstream connection"):
        create_completion(gateway, True)
    with pytest.raises(openai.RateLimitError) as exc_info:
        create_completion(gateway, True)
    assert exc_info.value.response.headers["retry-after"] == "3"


def test_chat_endpoint_returns_context_length_exceeded_on_overflow(upstream_and_gateway):
    with pytest.raises(openai.BadRequestError) as exc_info:
        create_completion(
            upstream_and_gateway[1],
            False,
            messages=[{"role": "system", "content": make_filler_text(9000)}, *HELLO_BODY["messages"]],
        )
    assert exc_info.value.code == "context_length_exceeded"


@parametrize_translation
@pytest.mark.parametrize("stream", [False, True])
def test_chat_translation_round_trips_tool_calls_and_signed_thinking(upstream_and_gateway, stream):
    upstream, gateway = upstream_and_gateway
    upstream.queue_replies(
        ScriptedReply(thinking="Look twice.", tool_calls=[("look", {"at": "é"}), ("look", {})])
    )
    tools = [{**FUNCTION_TOOL, "function": {**FUNCTION_TOOL["function"], "strict": True}}]
    choice = create_completion(gateway, stream, tools=tools, reasoning_effort="low").choices[0]
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert choice.message.reasoning_content == "Look twice."
    assert [json.loads(call.function.arguments) for call in calls] == [{"at": "é"}, {}]
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Seen."} for call in calls]
    create_completion(
        gateway,
        stream,
        tools=tools,
        reasoning_effort="low",
        messages=[*HELLO_BODY["messages"], choice.message, *results],
    )
    thinking = upstream.requests[-1].body["messages"][1]["content"][0]
    assert thinking["thinking"] == "Look twice."
    assert thinking["signature"]


@parametrize_translation
@pytest.mark.parametrize(
    "option",
    [{"n": 2}, {"logprobs": True}, {"logit_bias": {"1": 5}}, {"audio": {"voice": "x", "format": "wav"}}],
)
def test_chat_translation_rejects_unsupported_option(upstream_and_gateway, option):
    with pytest.raises(openai.BadRequestError) as exc_info:
        create_completion(upstream_and_gateway[1], False, **option)
    assert exc_info.value.param == next(iter(option))


@parametrize_translation
def test_chat_translation_accepts_mid_conversation_developer_message(upstream_and_gateway):
    upstream, gateway = upstream_and_gateway
    messages = [
        *make_long_history(1)[:-1],
        {"role": "developer", "content": "Answer in French."},
        *HELLO_BODY["messages"],
    ]
    assert create_completion(gateway, False, messages=messages).choices
    assert "Answer in French." in upstream.requests[-1].text


def test_chat_endpoint_lists_models_and_reports_wrong_base_url(upstream_and_gateway):
    _, gateway = upstream_and_gateway
    model = make_sdk_client(gateway).models.list().data[0]
    assert model.id == "test-model"
    assert model.object == "model"
    assert model.created > 0
    assert model.owned_by
    with pytest.raises(openai.NotFoundError, match="ends in /v1"):
        make_sdk_client(gateway).with_options(base_url=gateway.url).chat.completions.create(**HELLO_BODY)


def test_chat_auto_prevents_ollama_truncation():
    with (
        FakeUpstream("openai", window=4000, flavor="ollama") as upstream,
        start_gateway(upstream, "--auto") as gateway,
    ):
        for turn_count in range(8, 16):
            create_completion(gateway, False, messages=make_long_history(turn_count))
        assert not any(request.truncated for request in upstream.requests)
        assert "Never use tabs." in upstream.requests[-1].text
