"""Tests for the Responses endpoints of real llama.cpp and Ollama, with a 1,024-token window."""

import json
import os
import random

import pytest

from tests.support.dialogues import API_ERRORS, DIALOGUES
from tests.support.gateway import start_gateway

CITY_SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


@pytest.fixture(scope="module", params=["TEST_LLAMA_CPP_URL", "TEST_OLLAMA_URL"])
def gateway(request):
    if request.param not in os.environ:
        pytest.skip("needs .ci/setup/models.sh")
    with start_gateway(
        None, "--upstream", os.environ[request.param], "--api", "responses"
    ) as running_gateway:
        yield running_gateway


def create_dialogue(gateway, api, max_tokens, streamed=False):
    dialogue = DIALOGUES[api](DIALOGUES[api].make_client(gateway.url, "key"), "smol", streamed)
    dialogue.options = {dialogue.max_tokens_key: max_tokens, "extra_body": {"temperature": 0}}
    return dialogue


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", DIALOGUES)
def test_responses_upstream_returns_text_and_usage(gateway, api, streamed, request):
    if streamed and api == "responses" and "LLAMA_CPP" in request.node.name:
        pytest.skip("llama.cpp events lack the indexes that the SDK's stream helper requires")
    dialogue = create_dialogue(gateway, api, 5, streamed)
    dialogue.add_message("What is the capital of France?")
    turn = dialogue.request_reply()
    assert "France" in turn.text
    assert turn.usage[:2] == (16, 5)
    assert turn.is_truncated or api == "responses"  # The gateway relays the upstream's status unchanged.


def test_responses_upstream_output_conforms_to_json_schema(gateway):
    dialogue = create_dialogue(gateway, "messages", 50)
    dialogue.options["output_config"] = {"format": {"type": "json_schema", "schema": CITY_SCHEMA}}
    dialogue.add_message("What is the capital of France?")
    assert "city" in json.loads(dialogue.request_reply().text)


def assert_overflow_is_rejected(dialogue, last_role="user"):
    """Assert that `dialogue` rejects a history of digits, whose token count is twice the estimate."""
    rng = random.Random(0)
    for _ in range(3):
        dialogue.add_message(" ".join(str(rng.randrange(10**8)) for _ in range(44)))
        dialogue.add_message("Noted.", "assistant")
    dialogue.add_message("Hi", last_role)
    with pytest.raises(API_ERRORS, match="prompt is too long"):
        dialogue.request_reply()


@pytest.mark.parametrize("api", DIALOGUES)
def test_responses_upstream_rejects_underestimated_history_without_truncation(gateway, api):
    assert_overflow_is_rejected(create_dialogue(gateway, api, 2))


@pytest.mark.skipif("TEST_OLLAMA_URL" not in os.environ, reason="needs .ci/setup/models.sh")
@pytest.mark.parametrize("last_role", ["user", "assistant"])
def test_ollama_chat_relay_rejects_underestimated_history_without_truncation(last_role):
    with start_gateway(None, "--upstream", os.environ["TEST_OLLAMA_URL"]) as gateway:
        assert_overflow_is_rejected(create_dialogue(gateway, "chat", 2), last_role)


@pytest.mark.parametrize("api", DIALOGUES)
def test_responses_upstream_includes_strict_tool_in_prompt(gateway, api):
    """The Agents SDK sets `strict` on every tool."""
    dialogue = create_dialogue(gateway, api, 2)
    dialogue.set_tool("lookup")
    (tool,) = dialogue.options["tools"]
    tool.get("function", tool)["strict"] = True
    dialogue.add_message("What is the capital of France?")
    assert dialogue.request_reply().usage[0] > 30  # The question alone is 16 tokens.
