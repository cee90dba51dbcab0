"""Tests that each vendor's rejection triggers a retry with the closest request that the upstream accepts."""

import itertools
import logging
import re

import pytest

from compactd.errors import UpstreamError
from tests.support.messages import (
    make_assistant_message,
    make_thinking_block,
    make_tool,
    make_tool_result,
    make_tool_use,
    make_user_message,
)
from tests.upstreams.flow_runner import (
    CALLER,
    CHAT_PATH,
    HELLO_BODY,
    make_chat_upstream,
    make_completion,
    make_model_request,
    run_flow,
)

OPTIONAL_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "additionalProperties": False,
}
STRICT_SCHEMA = {**OPTIONAL_SCHEMA, "required": ["city"]}
NESTED_SCHEMA = {
    "type": "object",
    "properties": {"home": {"$ref": "#/$defs/Place", "description": "Where they live"}},
    "$defs": {"Place": STRICT_SCHEMA},
}
TOOL_FIELDS = {"tools": [make_tool("lookup"), make_tool("other")]}
TOOL_HISTORY = [
    make_user_message("Go"),
    make_assistant_message(make_tool_use("toolu_0123456789")),
    make_user_message(make_tool_result("toolu_0123456789", "done")),
]
THINKING_DISABLED = {"thinking": {"type": "disabled"}}
THINKING_ENABLED = {"thinking": {"type": "adaptive"}}
TOOL_EFFORT_ERROR = "Function tools with reasoning_effort are not supported for m in /v1/chat/completions."


def make_effort_fields(level):
    return {"output_config": {"effort": level}}


def get_roles(body):
    return [message["role"] for message in body["messages"]]


def get_max_tokens(body):
    return body.get("max_tokens") or body["max_completion_tokens"]


def get_tool_calls(body):
    return [call for message in body["messages"] for call in message.get("tool_calls", ())]


class RejectingUpstream:
    """A fake upstream with `owner` that returns `error_message` if `should_reject(body)` is true."""

    def __init__(self, owner, error_message, should_reject, status=400):
        self.upstream = make_chat_upstream()
        self.bodies = []

        def handle_request(effect):
            self.bodies.append(effect.body)
            if should_reject(effect.body):
                return status, {"error": {"message": error_message}}
            return make_completion(content="Hi")

        self.routes = {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}, CHAT_PATH: handle_request}

    def request_reply(self, **fields):
        run_flow(self.upstream.create_message(make_model_request(HELLO_BODY | fields)), self.routes)
        return self.bodies[-1]


CASES = {
    "qwen-template": (
        "llamacpp",
        "Jinja Exception: Unexpected reasoning effort high. "
        "Supported types are xhigh (default), medium, and low.",
        lambda body: body["chat_template_kwargs"]["reasoning_effort"] == "high",
        THINKING_ENABLED | make_effort_fields("high"),
        lambda body: body["reasoning_effort"] == body["chat_template_kwargs"]["reasoning_effort"] == "xhigh",
    ),
    "gpt-5.6": (
        "openai",
        f"{TOOL_EFFORT_ERROR} To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        lambda body: body.get("reasoning_effort") != "none",
        TOOL_FIELDS,
        lambda body: len(body["tools"]) == 2,
    ),
    "gpt-5.4": (
        "openai",
        f"{TOOL_EFFORT_ERROR} Please use /v1/responses instead.",
        lambda body: "reasoning_effort" in body,
        TOOL_FIELDS | make_effort_fields("high"),
        lambda body: len(body["tools"]) == 2,
    ),
    "gpt-4o-effort": (
        "openai",
        "Unrecognized request argument supplied: reasoning_effort",
        lambda body: "reasoning_effort" in body,
        make_effort_fields("max"),
        lambda body: get_max_tokens(body) == 100,
    ),
    "gpt-5-thinking-required": (
        "openai",
        "Unsupported value: 'reasoning_effort' does not support 'none' with this model. "
        "Supported values are: 'minimal', 'low', 'medium', and 'high'.",
        lambda body: body["reasoning_effort"] == "none",
        THINKING_DISABLED,
        lambda body: body["reasoning_effort"] == "minimal",
    ),
    "effort-values-unlisted": (
        "other",
        "Invalid reasoning effort: xhigh",
        lambda body: body["reasoning_effort"] == "xhigh",
        make_effort_fields("xhigh"),
        lambda body: body["reasoning_effort"] == "high",
    ),
    "azure": (
        "other",
        "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
        lambda body: "max_tokens" in body,
        {},
        lambda body: get_max_tokens(body) == 100,
    ),
    "strict": (
        "openai",
        "Invalid schema for function 'a': In context=(), 'required' is required to be supplied and to be an "
        "array including every key in properties. Missing 'city'.",
        lambda body: body["tools"][0]["function"].get("strict"),
        {
            "tools": [
                make_tool("a", strict=True, input_schema=OPTIONAL_SCHEMA),
                make_tool("b", strict=True, input_schema=STRICT_SCHEMA),
            ]
        },
        lambda body: (
            body["tools"][0]["function"]["parameters"] == OPTIONAL_SCHEMA
            and body["tools"][1]["function"]["strict"]
        ),
    ),
    "strict-output": (
        "openai",
        "Invalid schema for response_format 'output': In context=(), 'required' is required to be supplied.",
        lambda body: body["response_format"]["json_schema"].get("strict"),
        {"output_config": {"format": {"type": "json_schema", "schema": OPTIONAL_SCHEMA}}},
        lambda body: body["response_format"]["json_schema"]["schema"] == OPTIONAL_SCHEMA,
    ),
    "mistral-tokenizer": (
        "vllm",
        "chat_template is not supported for Mistral tokenizers.",
        lambda body: "chat_template_kwargs" in body,
        THINKING_DISABLED,
        lambda body: get_max_tokens(body) == 100,
    ),
    "mistral-order": (
        "other",
        "Unexpected role 'user' after role 'tool'",
        lambda body: ("tool", "user") in itertools.pairwise(get_roles(body)),
        {"messages": [*TOOL_HISTORY, make_user_message("Summarize")]},
        lambda body: get_roles(body) == ["user", "assistant", "tool", "assistant", "user"],
    ),
    "mistral-ids": (
        "other",
        "Tool call id was toolu_0123456789 but must be a-z, A-Z, 0-9, with a length of 9.",
        lambda body: not re.fullmatch("[A-Za-z0-9]{9}", get_tool_calls(body)[0]["id"]),
        {"messages": TOOL_HISTORY},
        lambda body: get_tool_calls(body)[0]["id"] == body["messages"][-1]["tool_call_id"],
    ),
    "gemma": (
        "vllm",
        "System role not supported",
        lambda body: "system" in get_roles(body),
        {"system": "Be brief."},
        lambda body: re.search("(?s)Be brief.*Hello", body["messages"][0]["content"]),
    ),
    "named-choice": (
        "other",
        "Invalid tool_choice type: 'object'. Supported string values: none, auto, required",
        lambda body: isinstance(body["tool_choice"], dict),
        TOOL_FIELDS | {"tool_choice": {"type": "tool", "name": "other"}},
        lambda body: (
            [tool["function"]["name"] for tool in body["tools"]] + [body["tool_choice"]]
            == ["other", "required"]
        ),
    ),
    "gemini-unsigned-call": (
        "google",
        "Function call is missing a thought_signature in functionCall parts.",
        lambda body: "extra_content" not in get_tool_calls(body)[0],
        {"messages": TOOL_HISTORY},
        lambda body: get_tool_calls(body)[0]["function"]["name"] == "lookup",
    ),
    "references": (
        "google",
        'Unknown name "$ref" at tools[0].function_declarations[0].parameters',
        lambda body: "$ref" in str(body),
        {"tools": [make_tool("a", input_schema=NESTED_SCHEMA)]},
        lambda body: body["tools"][0]["function"]["parameters"]["properties"]["home"]["required"] == ["city"],
    ),
    "deepseek-missing-reasoning": (
        "deepseek",
        "The `reasoning_content` in the thinking mode must be passed back to the API.",
        lambda body: not body["messages"][1].get("reasoning_content"),
        {"messages": TOOL_HISTORY},
        lambda body: get_tool_calls(body),
    ),
    "reasoning-field-unsupported": (
        "other",
        "'messages.1': property 'reasoning_content' is unsupported",
        lambda body: "reasoning_content" in body["messages"][1],
        {
            "messages": [
                make_user_message("A"),
                make_assistant_message(make_thinking_block("Hm", "compactd-unsigned:reasoning_content"), "B"),
                make_user_message("C"),
            ]
        },
        lambda body: body["messages"][1]["content"] == "B",
    ),
    "thinking-field-unsupported": (
        "other",
        "Bad request",
        lambda body: "thinking" in body,
        THINKING_DISABLED,
        lambda body: get_max_tokens(body) == 100,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_workaround_is_applied_cached_and_logged_once(name, caplog):
    owner, error_message, should_reject, fields, is_expected_body = CASES[name]
    server = RejectingUpstream(owner, error_message, should_reject, 500 if "Jinja" in error_message else 400)
    with caplog.at_level(logging.INFO, "compactd"):
        assert is_expected_body(server.request_reply(**fields))
        assert server.request_reply(**fields) == server.bodies[1]
    assert len(server.bodies) == 3
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "error_message",
    [
        "max_tokens is too large: 32000. This model supports at most 8192 completion tokens.",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is less "
        "than the `context_window` for this model",
        "maxOutputTokens is 32000 but the supported range is from 1 (inclusive) to 8193 (exclusive).",
        "The requested output tokens exceed the limit of 8,192 for gpt-4o-2024-08-06.",
    ],
)
def test_output_limit_workaround_caps_max_tokens_and_updates_model_listing(error_message):
    server = RejectingUpstream("openai", error_message, lambda body: get_max_tokens(body) > 8192)
    assert get_max_tokens(server.request_reply(max_tokens=32000)) == 8192
    assert get_max_tokens(server.request_reply(max_tokens=50)) == 50
    assert run_flow(server.upstream.list_models(CALLER), server.routes)[0]["max_tokens"] == 8192


def test_effort_workaround_removes_capability_from_model_listing():
    server = RejectingUpstream(*CASES["gpt-4o-effort"][:3])
    server.request_reply(**make_effort_fields("high"))
    model = run_flow(server.upstream.list_models(CALLER), server.routes)[0]
    assert not model["capabilities"]["effort"]["supported"]
    server.bodies.clear()
    server.request_reply(**make_effort_fields("low"))
    assert len(server.bodies) == 1


def test_tools_workaround_does_not_affect_requests_without_tools():
    server = RejectingUpstream(
        "openai", TOOL_EFFORT_ERROR, lambda body: {"tools", "reasoning_effort"} <= body.keys()
    )
    server.request_reply(**TOOL_FIELDS, **make_effort_fields("high"))
    assert server.request_reply(**make_effort_fields("high"))["reasoning_effort"] == "high"


@pytest.mark.parametrize(
    "error_message",
    ["tools are not supported", "tool_choice is not supported", "response_format: Invalid schema"],
)
def test_workaround_keeps_required_fields_and_is_discarded_after_failure(error_message):
    server = RejectingUpstream("other", error_message, lambda body: True)
    output_fields = {"output_config": {"format": {"type": "json_schema", "schema": OPTIONAL_SCHEMA}}}
    for _ in range(2):
        with pytest.raises(UpstreamError, match=error_message):
            server.request_reply(
                **TOOL_FIELDS, **THINKING_DISABLED, **output_fields, tool_choice={"type": "any"}
            )
    assert all({"tools", "tool_choice", "response_format"} <= body.keys() for body in server.bodies)
    assert server.bodies[len(server.bodies) // 2] == server.bodies[0]


def test_workaround_is_not_applied_on_transient_error():
    server = RejectingUpstream("other", "reasoning_effort: worker died", lambda body: True, 503)
    with pytest.raises(UpstreamError):
        server.request_reply(**make_effort_fields("high"))
    assert len(server.bodies) == 1


def make_ollama_routes(version, should_reject=lambda body: False):
    def handle_chat_request(effect):
        if should_reject(effect.body):
            return 400, {"error": 'think value "high" is not supported for this model'}
        return {"message": {"content": "Hi"}, "done": True}

    return {"/api/ps": {"models": []}, "/api/version": {"version": version}, "/api/chat": handle_chat_request}


def capture_ollama_bodies(routes, **fields):
    sent_requests = []
    run_flow(
        make_chat_upstream().create_message(make_model_request(HELLO_BODY | fields)), routes, sent_requests
    )
    return [effect.body for effect in sent_requests if effect.url.endswith("/api/chat")]


def test_ollama_workaround_sends_boolean_think_when_levels_are_unsupported():
    routes = make_ollama_routes("0.15.0", lambda body: isinstance(body.get("think"), str))
    assert capture_ollama_bodies(routes, **make_effort_fields("high"))[-1]["think"] is True


@pytest.mark.parametrize(("version", "shift"), [("0.24.0", False), ("0.33.2", None)])
def test_ollama_request_avoids_model_reload(version, shift):
    assert {
        (body["truncate"], body.get("shift")) for body in capture_ollama_bodies(make_ollama_routes(version))
    } == {(False, shift)}


def test_ollama_upstream_maps_stop_reason_to_context_window_exceeded():
    routes = make_ollama_routes("0.33.2") | {
        "/api/ps": {"models": [{"name": "m", "context_length": 64}]},
        "/api/chat": {"message": {"content": "Hi"}, "done": True, "prompt_eval_count": 50, "eval_count": 20},
    }
    reply = run_flow(make_chat_upstream().create_message(make_model_request(HELLO_BODY)), routes).message
    assert reply["stop_reason"] == "model_context_window_exceeded"


def test_ollama_request_preserves_nested_schemas():
    tree = {
        "type": "object",
        "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}},
    }
    schema = {
        "properties": {
            **NESTED_SCHEMA["properties"],
            "tree": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]},
        },
        "$defs": {"Place": STRICT_SCHEMA, "Tree": tree},
    }
    function = capture_ollama_bodies(
        make_ollama_routes("0.24.0"), tools=[make_tool("a", input_schema=schema)]
    )[-1]["tools"][0]["function"]
    home_schema, tree_schema = function["parameters"]["properties"].values()
    assert home_schema["type"] == "object"
    assert re.match('Where they live.*"city".*"required"', home_schema["description"])
    assert "children" in tree_schema["description"]
    assert function["parameters"]["$defs"]["Tree"] == tree


def test_schema_inlining_bounds_size_for_exponential_references():
    levels = {str(depth): {"anyOf": [{"$ref": f"#/$defs/{depth + 1}"}] * 9} for depth in range(40)}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels}
    assert (
        len(
            str(
                capture_ollama_bodies(
                    make_ollama_routes("0.24.0"), tools=[make_tool("a", input_schema=schema)]
                )[-1]
            )
        )
        < 400_000
    )
