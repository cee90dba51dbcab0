"""Tests that upstream state round-trips through each client API and is not sent to other upstream APIs."""

import json

import openai
import pytest

from compactd.upstreams.factory import create_upstream
from tests.support.agents import needs_agents, run_claude
from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedReply
from tests.support.gateway import start_gateway
from tests.support.messages import (
    make_assistant_message,
    make_thinking_block,
    make_tool,
    make_tool_result,
    make_tool_use,
    make_user_message,
)
from tests.upstreams.flow_runner import (
    CHAT_PATH,
    HELLO_BODY,
    create_message,
    make_chat_frames,
    make_chat_upstream,
    make_completion,
    make_model_request,
    run_flow,
    stream_message,
)

SIGNATURE_FIELDS = {"extra_content": {"google": {"thought_signature": "c2ln+/=="}}}
TEXT_DETAIL = {"type": "reasoning.text", "index": 0}
ENCRYPTED_DETAIL = {"type": "reasoning.encrypted", "index": 1, "data": "abc"}
REASONING_DETAILS = [{**TEXT_DETAIL, "text": "Let me look.", "signature": "sig"}, ENCRYPTED_DETAIL]
THINKING_DISABLED = {"thinking": {"type": "disabled"}}


def make_chat_call(name="lookup", arguments="{}", **fields):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def make_vendor_replies(*call_args):
    """Return `(deltas, message)` per vendor. The next request must repeat every field of `message`."""
    call_delta = {"tool_calls": [make_chat_call(*call_args, index=0)]}
    reasoning_deltas = [
        {"reasoning": text, "reasoning_details": [{**TEXT_DETAIL, "text": text}]}
        for text in ("Let me", " look.")
    ]
    return {
        "gemini": (
            [{"tool_calls": [make_chat_call(*call_args, **SIGNATURE_FIELDS)]}],
            {"tool_calls": [make_chat_call(*call_args, **SIGNATURE_FIELDS)]},
        ),
        "late_signature": (
            [call_delta, {"tool_calls": [{"index": 0, **SIGNATURE_FIELDS}]}],
            {"tool_calls": [make_chat_call(*call_args, **SIGNATURE_FIELDS)]},
        ),
        "openrouter": (
            [
                *reasoning_deltas,
                {"reasoning_details": [{**TEXT_DETAIL, "signature": "sig"}]},
                call_delta,
                {"reasoning_details": [ENCRYPTED_DETAIL]},
            ],
            {
                "reasoning": "Let me look.",
                "reasoning_details": REASONING_DETAILS,
                "tool_calls": [make_chat_call(*call_args)],
            },
        ),
        "deepseek": (
            [
                {"reasoning_content": "Let me"},
                {"reasoning_content": " look."},
                {"content": "Wait."},
                call_delta,
            ],
            {
                "reasoning_content": "Let me look.",
                "content": "Wait.",
                "tool_calls": [make_chat_call(*call_args)],
            },
        ),
    }


@pytest.fixture(scope="module")
def upstream_and_gateway():
    with (
        FakeUpstream("openai", flavor="truncating") as upstream,
        start_gateway(upstream, "--model", "test-model") as gateway,
    ):
        upstream.api.check_message = lambda message, path: None
        yield upstream, gateway


def emulate_vendor(upstream, vendor, *call_args):
    deltas, message = make_vendor_replies(*call_args)[vendor]

    def make_reply(request):
        if request.body["messages"][-1]["role"] == "tool" or "tool_calls" in str(request.body["messages"]):
            return ScriptedReply("Done.")
        if request.body.get("stream"):
            return RawResponse(
                200, b"".join(make_chat_frames(*deltas, finish="tool_calls")), "text/event-stream"
            )
        return RawResponse(200, json.dumps(make_completion("tool_calls", **message)))

    upstream.reply_factory = make_reply
    return message


def get_sent_assistant_message(upstream):
    return next(
        message for message in upstream.requests[-1].body["messages"] if message["role"] == "assistant"
    )


parametrize_vendor = pytest.mark.parametrize("vendor", make_vendor_replies())
parametrize_stream = pytest.mark.parametrize("stream", [False, True])


@parametrize_vendor
@parametrize_stream
@pytest.mark.parametrize(
    "thinking_fields", [{}, THINKING_DISABLED, {"thinking": {"type": "adaptive", "display": "omitted"}}]
)
def test_upstream_state_round_trips_through_messages(upstream_and_gateway, vendor, stream, thinking_fields):
    upstream, gateway = upstream_and_gateway
    expected = emulate_vendor(upstream, vendor)
    request = {**HELLO_BODY, **thinking_fields, "tools": [make_tool("lookup")]}
    if stream:
        with gateway.client.beta.messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = gateway.client.beta.messages.create(**request)
    if thinking_fields:
        assert not any(block.type == "thinking" and block.thinking for block in reply.content)
    messages = [
        *HELLO_BODY["messages"],
        {"role": "assistant", "content": reply.content},
        make_user_message(make_tool_result("call_1", "12")),
    ]
    gateway.client.beta.messages.create(**request | {"messages": messages})
    assert expected.items() <= get_sent_assistant_message(upstream).items()


@parametrize_vendor
@parametrize_stream
def test_upstream_state_round_trips_through_chat(upstream_and_gateway, vendor, stream):
    upstream, gateway = upstream_and_gateway
    expected = emulate_vendor(upstream, vendor)
    deltas, _ = make_vendor_replies()[vendor]
    chat = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key", max_retries=0).chat.completions
    response = chat.create(**HELLO_BODY, stream=stream)
    if stream:
        assert [chunk.choices[0].delta.to_dict() for chunk in response][:-1] == deltas
    assistant_fields = expected if stream else response.choices[0].message.to_dict()
    tool_result = {"role": "tool", "tool_call_id": "call_1", "content": "12"}
    chat.create(
        **HELLO_BODY
        | {"messages": [*HELLO_BODY["messages"], {"role": "assistant", **assistant_fields}, tool_result]}
    )
    assert expected.items() <= get_sent_assistant_message(upstream).items()


@parametrize_vendor
@parametrize_stream
@pytest.mark.parametrize("thinking_fields", [{}, {"reasoning": {"effort": "none"}}])
def test_upstream_state_round_trips_through_responses(upstream_and_gateway, vendor, stream, thinking_fields):
    upstream, gateway = upstream_and_gateway
    expected = emulate_vendor(upstream, vendor)
    input_items = HELLO_BODY["messages"]
    responses = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="key", max_retries=0).responses
    request = {
        "model": "m",
        "tools": [{"type": "function", "name": "lookup", "parameters": {}}],
        **thinking_fields,
    }
    response = responses.create(**request, input=input_items, stream=stream)
    output = list(response)[-1].response.output if stream else response.output
    tool_result = {"type": "function_call_output", "call_id": "call_1", "output": "12"}
    responses.create(**request, input=[*input_items, *output, tool_result])
    assert expected.items() <= get_sent_assistant_message(upstream).items()


@needs_agents
@parametrize_vendor
def test_upstream_state_round_trips_through_claude_code_with_thinking_disabled(
    upstream_and_gateway, vendor, tmp_path
):
    upstream, gateway = upstream_and_gateway
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "a.txt").write_text("12")
    expected = emulate_vendor(
        upstream, vendor, "Read", json.dumps({"file_path": str(directory / "a.txt")}, separators=(",", ":"))
    )
    settings = json.dumps({"alwaysThinkingEnabled": False, "env": {"MAX_THINKING_TOKENS": "0"}})
    stdout = run_claude(
        gateway.url, directory, "--model=claude-sonnet-4-5", "--settings", settings, "Read a.txt"
    )
    assert stdout == "Done.\n"
    assert upstream.requests[-1].body["thinking"] == THINKING_DISABLED["thinking"]
    assert expected.items() <= get_sent_assistant_message(upstream).items()


def test_messages_upstream_request_omits_upstream_state():
    content = create_message(
        make_completion(tool_calls=[make_chat_call(**SIGNATURE_FIELDS)]),
        tools=[make_tool("lookup")],
        **THINKING_DISABLED,
    )["content"]
    assert [block["type"] for block in content] == ["thinking", "tool_use"]
    body = HELLO_BODY | {
        "messages": [
            make_user_message("A"),
            make_assistant_message(*content),
            make_user_message(make_tool_result("call_1", "B")),
        ]
    }
    sent_requests = []
    run_flow(
        create_upstream("", "anthropic").create_message(make_model_request(body)),
        {"/v1/messages": {"content": []}},
        sent_requests,
    )
    assert sent_requests[0].body["messages"][1]["content"] == content[1:]


def test_chat_parser_omits_disabled_thinking_block_without_tool_calls():
    reply = stream_message(
        {"reasoning_content": "Hm"},
        {"content": "Hi", **SIGNATURE_FIELDS},
        tools=[make_tool("lookup")],
        **THINKING_DISABLED,
    )
    assert reply["content"] == [{"type": "text", "text": "Hi"}]


@pytest.mark.parametrize("suffix", ["", ":", ":!!", ":é", ":WzFd", ":eyJjYWxscyI6MX0="])
def test_chat_upstream_drops_state_and_keeps_thinking_when_signature_is_corrupted(suffix):
    messages = [
        make_user_message("A"),
        make_assistant_message(make_thinking_block("Hm", f"compactd-unsigned:reasoning{suffix}"), "B"),
        make_user_message("C"),
    ]
    sent_requests = []
    run_flow(
        make_chat_upstream().create_message(make_model_request(HELLO_BODY | {"messages": messages})),
        {CHAT_PATH: make_completion(content="D")},
        sent_requests,
    )
    assert sent_requests[-1].body["messages"][1] == {"role": "assistant", "content": "B", "reasoning": "Hm"}


def test_chat_upstream_round_trips_long_tool_names_with_shared_prefix_and_suffix():
    names = [f"mcp__{'a' * 40}{number}{'b' * 60}" for number in (1, 2)]
    sent_requests = []
    messages = [
        make_user_message("A"),
        make_assistant_message(make_tool_use("call_0", names[1])),
        make_user_message(make_tool_result("call_0", "B")),
    ]
    request = {
        "messages": messages,
        "tools": list(map(make_tool, names)),
        "tool_choice": {"type": "tool", "name": names[1]},
    }
    routes = {
        CHAT_PATH: lambda effect: make_completion(
            tool_calls=[make_chat_call(effect.body["tool_choice"]["function"]["name"])]
        )
    }
    reply = run_flow(
        make_chat_upstream().create_message(make_model_request(HELLO_BODY | request)), routes, sent_requests
    ).message
    sent_names = [tool["function"]["name"] for tool in sent_requests[-1].body["tools"]]
    assert len(set(sent_names)) == 2
    assert max(map(len, sent_names)) <= 64
    assert sent_requests[-1].body["messages"][1]["tool_calls"][0]["function"]["name"] == sent_names[1]
    assert reply["content"][0]["name"] == names[1]


def test_chat_parser_accepts_content_part_list():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Multiply."}]},
        {"type": "text", "text": "Forty"},
        {"type": "reference", "reference_ids": [1]},
        "-two.",
    ]
    for reply in (
        create_message(make_completion(content=parts)),
        stream_message(*({"content": [part]} for part in parts)),
    ):
        assert [block.get("thinking") or block["text"] for block in reply["content"]] == [
            "Multiply.",
            "Forty-two.",
        ]
