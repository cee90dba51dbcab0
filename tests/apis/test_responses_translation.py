"""Tests translation of Responses requests to each upstream API, and of replies back to Responses."""

import json

import pytest
from openai.types import responses as types

from tests.support.fake_common import encode_sse
from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import start_gateway
from tests.support.messages import make_image_block
from tests.support.responses import (
    TRIGGER_ITEM,
    create_response,
    get_output_types,
    make_dialogue,
    make_function_call,
    make_function_output,
    make_function_tool,
    make_message,
    parse_events,
    post_input_items,
)

PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'},
}
SEARCH_TOOL = {
    "type": "tool_search",
    "execution": "client",
    "parameters": {"type": "object", "properties": {}},
}

parametrize_stream = pytest.mark.parametrize("stream", [False, True])


def make_servers_fixture(kind):
    @pytest.fixture(scope="module")
    def upstream_and_gateway():
        with FakeUpstream(kind, window=100_000) as upstream, start_gateway(upstream) as gateway:
            yield upstream, gateway

    return upstream_and_gateway


chat_servers = make_servers_fixture("openai")
anthropic_servers = make_servers_fixture("anthropic")
responses_servers = make_servers_fixture("responses")


def make_namespace_tool(name, *tools):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": list(tools)}


def get_sent_tool_names(upstream):
    return [tool["function"]["name"] for tool in upstream.requests[-1].body.get("tools", ())]


@parametrize_stream
def test_responses_translation_round_trips_every_tool_type(chat_servers, stream):
    upstream, gateway = chat_servers
    tools = [
        make_function_tool("crm__find"),
        make_namespace_tool("crm", make_function_tool("find"), make_function_tool("add")),
        PATCH_TOOL,
        SEARCH_TOOL,
    ]
    tools += [{"type": "web_search"}, make_function_tool("hidden", defer_loading=True)]
    create_response(gateway, "Hi", tools=tools)
    names = get_sent_tool_names(upstream)
    assert len(set(names)) == len(names)
    assert len(names) == 5
    assert "*** Begin" in upstream.requests[-1].text

    inputs = [{"n": 1}, {"n": 2}, {}, {"input": '*** Begin\n"é"'}, {"query": "hid"}]
    upstream.queue_replies(ScriptedReply("Working.", tool_calls=list(zip(names, inputs, strict=True))))
    output = create_response(gateway, "Hi", stream, tools=tools)["output"]
    _, function_call, namespaced_call, empty_call, patch_call, search_call = output
    assert function_call["name"] == "crm__find"
    assert function_call.get("namespace") is None
    assert json.loads(function_call["arguments"]) == {"n": 1}
    assert namespaced_call["name"] == "find"
    assert namespaced_call["namespace"] == "crm"
    assert empty_call["arguments"] == "{}"
    assert patch_call["type"] == "custom_tool_call"
    assert patch_call["input"] == '*** Begin\n"é"'
    assert search_call["type"] == "tool_search_call"
    assert search_call["execution"] == "client"
    assert search_call["arguments"] == inputs[4]

    results = [
        make_function_output(call["call_id"], "done") for call in (function_call, namespaced_call, empty_call)
    ]
    results.append({"type": "custom_tool_call_output", "call_id": patch_call["call_id"], "output": "patched"})
    results.append({"type": "tool_search_output", "call_id": search_call["call_id"], "tools": [tools[-1]]})
    history = [make_message("user", "Hi"), *output, *results]
    create_response(gateway, history, tools=tools)
    calls = [call["function"] for call in upstream.requests[-1].body["messages"][1]["tool_calls"]]
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == list(
        zip(names, inputs, strict=True)
    )
    assert get_sent_tool_names(upstream) == [*names, "hidden"]
    compacted_items = create_response(gateway, [*history, TRIGGER_ITEM], tools=tools)["output"]
    create_response(gateway, compacted_items, tools=tools)
    assert get_sent_tool_names(upstream) == [*names, "hidden"]


def test_compaction_item_restores_initial_tools_unless_client_replaces_them(chat_servers):
    upstream, gateway = chat_servers
    old_tools, new_tools = (
        {"type": "additional_tools", "role": "developer", "tools": [make_function_tool(name)]}
        for name in ("old", "new")
    )
    (item,) = create_response(gateway, [old_tools, *make_dialogue(1), TRIGGER_ITEM])["output"]
    for prefix, expected_names in (([], ["old"]), ([new_tools], ["new"])):
        create_response(gateway, [*prefix, item])
        assert get_sent_tool_names(upstream) == expected_names


def test_responses_stream_includes_required_sdk_fields(chat_servers):
    upstream, gateway = chat_servers
    upstream.queue_replies(
        ScriptedReply(
            "Hello.", thinking="Hmm.", tool_calls=[("lookup", {"a": 1}), ("apply_patch", {"input": "x"})]
        )
    )
    events = parse_events(
        post_input_items(gateway, "Hi", stream=True, tools=[make_function_tool("lookup"), PATCH_TOOL])
    )
    items = [event["item"] for event in events if "item" in event]
    for values, union in ((events, types.ResponseStreamEvent), (items, types.ResponseOutputItem)):
        classes_by_type = {
            model_class.model_fields["type"].annotation.__args__[0]: model_class
            for model_class in union.__origin__.__args__
        }
        for value in values:
            fields = classes_by_type[value["type"]].model_fields
            assert {name for name, field in fields.items() if field.is_required()} <= value.keys()
    final_response = events[-1]["response"]
    required_fields = {name for name, field in types.Response.model_fields.items() if field.is_required()}
    assert required_fields <= final_response.keys()
    assert (
        types.ResponseUsage.model_validate(final_response["usage"]).output_tokens_details.reasoning_tokens > 0
    )
    assert (
        "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
        == "Hello."
    )


@parametrize_stream
def test_responses_translation_round_trips_thinking_blocks_exactly(anthropic_servers, stream):
    upstream, gateway = anthropic_servers
    blocks = [
        {"type": "thinking", "thinking": "Let me see.", "signature": "first=="},
        {"type": "redacted_thinking", "data": "opaque"},
        {"type": "thinking", "thinking": "", "signature": "second"},
        {"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {}},
    ]
    message = {
        "type": "message",
        "role": "assistant",
        "content": blocks,
        "stop_reason": "tool_use",
        "usage": {},
    }
    events = [{"type": "message_start", "message": {**message, "content": []}}]
    for index, block in enumerate(blocks):
        events += [{"type": "content_block_start", "index": index, "content_block": block}]
        events += [{"type": "content_block_stop", "index": index}]
    events += [{"type": "message_delta", "delta": {"stop_reason": "tool_use"}}, {"type": "message_stop"}]
    upstream.queue_replies(
        RawResponse(200, b"".join(map(encode_sse, events)), "text/event-stream")
        if stream
        else RawResponse(200, json.dumps(message))
    )
    output = create_response(gateway, "Hi", stream, tools=[make_function_tool("lookup")])["output"]
    assert [item["summary"] for item in output[:3]] == [
        [{"type": "summary_text", "text": "Let me see."}],
        [],
        [],
    ]

    third_party_item = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
    post_input_items(
        gateway,
        [make_message("user", "Hi"), third_party_item, *output, make_function_output("toolu_1", "done")],
        tools=[make_function_tool("lookup")],
    )
    assert upstream.requests[-1].body["messages"][1]["content"] == blocks


def test_responses_translation_normalizes_malformed_history(anthropic_servers):
    upstream, gateway = anthropic_servers
    image_part = {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{make_image_block()['source']['data']}",
    }
    history = [
        make_message("developer", "Second."),
        {
            **make_message("user", [{"type": "input_text", "text": "Look."}, image_part]),
            "id": None,
            "unknown": 1,
        },
        *(make_function_call("same id"), make_function_call("same id"), make_function_call("never")),
        make_message("developer", "Approved."),
        *(
            make_function_output("same id", "one"),
            make_function_output("same id", [image_part]),
            make_function_output("nobody's", "stray"),
        ),
        make_message("assistant", "Done."),
    ]
    create_response(
        gateway,
        history,
        instructions="First.",
        tools=[make_function_tool("lookup")],
        truncation="auto",
        include=["x"],
    )
    upstream_request = upstream.requests[-1]
    assert upstream_request.body["system"] == "First.\n\nSecond."
    assert upstream_request.body["messages"][-1]["role"] == "user"
    assert "Approved." in upstream_request.text
    assert "<tool_output>\nstray\n</tool_output>" in upstream_request.text
    assert upstream_request.raw.count(b'"image"') == 2


def test_responses_translation_applies_options_and_configuration_updates(chat_servers):
    upstream, gateway = chat_servers
    tools = [make_function_tool("a"), make_function_tool("b"), make_function_tool("c", strict=True)]
    tool_changes = {
        "add": [{"definition": make_function_tool("d")}],
        "remove": [{"type": "function", "name": "a"}],
    }
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": tool_changes}
    schema = {"type": "json_schema", "name": "out", "schema": {"type": "object"}}
    options = {"reasoning": {"effort": "low"}, "text": {"format": schema}, "temperature": 0.5, "tools": tools}
    create_response(
        gateway,
        [update, make_message("user", "Hi")],
        tool_choice={"type": "function", "name": "d"},
        **options,
    )
    upstream_body = upstream.requests[-1].body
    assert get_sent_tool_names(upstream) == ["b", "c", "d"]
    assert upstream_body["tool_choice"]["function"] == {"name": "d"}
    assert upstream_body["reasoning_effort"] == "high"
    assert upstream_body["temperature"] == 0.5
    assert upstream_body["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert upstream_body["max_tokens"] > 90_000

    tool_choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "b"}]}
    create_response(
        gateway, "Hi", tools=tools, tool_choice=tool_choice, parallel_tool_calls=False, max_output_tokens=50
    )
    upstream_body = upstream.requests[-1].body
    assert get_sent_tool_names(upstream) == ["b"]
    assert upstream_body["tool_choice"] == "required"
    assert upstream_body["parallel_tool_calls"] is False
    assert upstream_body["max_tokens"] == 50


@parametrize_stream
def test_responses_translation_reports_incomplete_status_and_cached_usage(chat_servers, stream):
    upstream, gateway = chat_servers
    upstream.queue_replies(ScriptedReply("Half", stop_reason="max_tokens", usage=(10, 5, 30)))
    response = create_response(gateway, "Hi", stream)
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert response["output"][0]["status"] == "incomplete"
    usage = response["usage"]
    assert usage["input_tokens"] == 40
    assert usage["input_tokens_details"]["cached_tokens"] == 30
    assert usage["total_tokens"] == 45


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        (
            {"previous_response_id": "resp_1", "input": None},
            "previous_response_id",
            "previous_response_not_found",
        ),
        ({"conversation": "conv_1"}, "conversation", "unsupported_parameter"),
        ({"prompt": {"id": "p"}}, "prompt", "unsupported_parameter"),
        ({"background": True}, "background", "unsupported_parameter"),
        ({"input": [{"id": "msg_1"}]}, "input.0", "unsupported_parameter"),
        ({"input": [make_message("user", "Hi"), {"type": "novel"}]}, "input.1", "unsupported_parameter"),
        ({"tools": [{"type": "local_shell"}]}, "tools.0", "unsupported_parameter"),
        ({"input": [TRIGGER_ITEM, make_message("user", "Hi")]}, "input.0", None),
        ({"input": [make_message("system", "Hi"), TRIGGER_ITEM]}, "input", None),
        ({"input": [make_message("robot", "Hi")]}, "input.0", None),
        ({"input": []}, "input", None),
        ({"model": None}, "model", None),
        ({"context_management": [{"type": "other"}]}, "context_management.0.type", None),
        (
            {"context_management": [{"type": "compaction", "compact_threshold": 999}]},
            "context_management.0.compact_threshold",
            None,
        ),
    ],
)
def test_responses_endpoint_names_param_in_validation_error(chat_servers, fields, param, code):
    response = post_input_items(chat_servers[1], "Hi", **fields)
    error = response.json()["error"]
    assert response.status_code == 400
    assert error["type"] == "invalid_request_error"
    assert error["param"] == param
    assert error["code"] == code


def test_responses_endpoint_returns_transport_errors_in_openai_format(chat_servers):
    upstream, gateway = chat_servers
    upgrade_headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
    upstream.queue_replies(ScriptedError(429, headers={"retry-after": "3"}))
    responses_by_status = {
        426: gateway.http.get("/v1/responses", headers=upgrade_headers),
        415: gateway.http.post("/v1/responses", json={}, headers={"content-encoding": "zstd"}),
        429: post_input_items(gateway, "Hi", stream=True),
    }
    for status, response in responses_by_status.items():
        assert response.status_code == status
        assert list(response.json()) == ["error"]


@parametrize_stream
def test_responses_passthrough_forwards_client_items_unchanged(responses_servers, stream):
    upstream, gateway = responses_servers
    tools = [{"type": "file_search"}, make_namespace_tool("crm", make_function_tool("find")), PATCH_TOOL]
    fields = {"tools": tools, "prompt_cache_key": "k", "reasoning": {"summary": "auto"}}
    upstream.queue_replies(ScriptedReply(thinking="Hmm.", tool_calls=[("lookup", {})]))
    output = create_response(gateway, "Hi", stream, store=True, **fields)["output"]
    history = [
        make_message("developer", "Be brief."),
        make_message("user", "Hi"),
        *output,
        make_function_output(output[1]["call_id"], "x"),
    ]
    create_response(gateway, history, stream, **fields)
    upstream_body = upstream.requests[-1].body
    assert upstream_body == {
        "model": "test-model",
        "input": history,
        "store": False,
        **fields,
        **({"stream": True} if stream else {}),
    }

    response = create_response(gateway, [*history, TRIGGER_ITEM], stream, **fields)
    assert get_output_types(response) == ["compaction"]
    assert upstream.requests[-1].body["input"][:-1] == history
    assert upstream.requests[-1].body["tool_choice"] == "none"


def test_responses_passthrough_forwards_request_with_third_party_item(responses_servers):
    upstream, gateway = responses_servers
    history = [
        *make_dialogue(1),
        {"type": "compaction", "encrypted_content": "gAAAA"},
        make_message("user", "Hi"),
    ]
    threshold_config = [{"type": "compaction", "compact_threshold": 1000}]
    upstream.extra_fields = {"context_management"}
    create_response(gateway, history, context_management=threshold_config)
    assert upstream.requests[-1].body["input"] == history
    assert upstream.requests[-1].body["context_management"] == threshold_config
    post_input_items(gateway, history, "/compact")
    assert upstream.requests[-1].body["input"] == [*history, TRIGGER_ITEM]
