"""Tests that version 1 thinking signatures in stored histories decode. Never regenerate the fixture."""

import json
from pathlib import Path

import pytest

from compactd.apis.chat.inbound.request_parser import ParsedChat
from compactd.upstreams.factory import create_upstream
from tests.support.messages import make_assistant_message, make_tool_result, make_tool_use, make_user_message
from tests.upstreams.flow_runner import (
    CHAT_PATH,
    HELLO_BODY,
    make_chat_upstream,
    make_completion,
    make_model_request,
    run_flow,
)

STORED_BLOCKS = json.loads((Path(__file__).parent / "thinking-v1.json").read_text(encoding="utf-8"))
TOOL_CALL = make_tool_use("call_1")
REASONING_ITEM = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": "Look it up. 먼저?>"}],
    "content": [{"type": "reasoning_text", "text": "Hm."}],
    "encrypted_content": "gAAAA-b_c=",
}


def capture_request_body(upstream, routes, block):
    messages = [
        make_user_message("A"),
        make_assistant_message(block, TOOL_CALL),
        make_user_message(make_tool_result("call_1", "B")),
    ]
    sent_requests = []
    run_flow(
        upstream.create_message(make_model_request(HELLO_BODY | {"messages": messages})),
        routes,
        sent_requests,
    )
    return sent_requests[-1].body


def capture_chat_message(block):
    return capture_request_body(make_chat_upstream(), {CHAT_PATH: make_completion(content="C")}, block)[
        "messages"
    ][1]


def capture_reasoning_items(block):
    routes = {"/v1/responses": {"status": "completed", "output": []}}
    items = capture_request_body(create_upstream("http://server.invalid/v1", "responses"), routes, block)[
        "input"
    ]
    return [item for item in items if item["type"] == "reasoning"]


def test_stored_signature_restores_chat_reasoning_field():
    assert capture_chat_message(STORED_BLOCKS["chat"])["reasoning"] == "Look it up."


def test_stored_signature_restores_chat_upstream_state():
    reply = capture_chat_message(STORED_BLOCKS["chat with state"])
    assert reply["reasoning_content"] == "Look it up. 먼저?>"
    assert reply["reasoning_details"] == [{"type": "reasoning.encrypted", "index": 0, "data": "abc"}]
    assert reply["extra_content"] == {"google": {"thought_signature": "bWVzc2FnZQ=="}}
    assert reply["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "c2ln+/=="}}


def test_stored_signature_restores_responses_reasoning_item():
    assert capture_reasoning_items(STORED_BLOCKS["responses with item"]) == [REASONING_ITEM]
    assert capture_reasoning_items(STORED_BLOCKS["responses"]) == []


def test_stored_signature_decodes_from_chat_client_history():
    (reply,) = ParsedChat().parse_messages([STORED_BLOCKS["in a chat client's history"]]).messages
    assert capture_reasoning_items(reply["content"][0]) == [REASONING_ITEM]


@pytest.mark.parametrize("name", ["chat", "chat with state", "responses", "responses with item"])
def test_messages_upstream_request_omits_stored_signature(name):
    body = capture_request_body(
        create_upstream("", "anthropic"), {"/v1/messages": {"content": []}}, STORED_BLOCKS[name]
    )
    assert body["messages"][1]["content"] == [TOOL_CALL]
