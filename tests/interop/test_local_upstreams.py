"""Tests against real llama.cpp and Ollama upstreams, with a small model and a 1,024-token window."""

import json
import os

import anthropic
import pytest

from tests.support.gateway import start_gateway

WINDOW_TOKENS = 1024
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
GREEDY_OPTIONS = {
    "model": "smol",
    "extra_body": {"temperature": 0},
    "extra_headers": {"anthropic-version": "2023-06-01"},
}


@pytest.fixture(scope="module", params=["TEST_LLAMA_CPP_URL", "TEST_OLLAMA_URL"])
def client(request):
    if request.param not in os.environ:
        pytest.skip("needs .ci/setup/models.sh")
    with start_gateway(None, "--upstream", os.environ[request.param]) as gateway:
        yield gateway.client


def make_report_message(day):
    """Return a user message of about 170 tokens for `day`."""
    lines = [
        f"Pump {pump} moved {day * 37 + pump * 11} litres and its valve was checked." for pump in range(10)
    ]
    return {"role": "user", "content": f"Here is the report for day {day}. {' '.join(lines)} Say noted."}


def count_prompt_tokens(usage):
    return usage.input_tokens + (usage.cache_read_input_tokens or 0)


def test_messages_endpoint_returns_same_result_streaming_and_non_streaming(client):
    non_streaming = client.messages.create(messages=QUESTION, max_tokens=5, **GREEDY_OPTIONS)
    with client.messages.stream(messages=QUESTION, max_tokens=5, **GREEDY_OPTIONS) as stream:
        streamed = stream.get_final_message()
    assert "France" in non_streaming.content[0].text
    assert streamed.content[0].text == non_streaming.content[0].text
    assert streamed.stop_reason == non_streaming.stop_reason == "max_tokens"
    assert count_prompt_tokens(streamed.usage) == count_prompt_tokens(non_streaming.usage) > 10


def test_models_list_reports_configured_upstream_window(client):
    client.messages.create(messages=QUESTION, max_tokens=1, **GREEDY_OPTIONS)
    assert [model.max_input_tokens for model in client.models.list()] == [WINDOW_TOKENS]


def test_messages_endpoint_reports_matched_stop_sequence(client):
    reply = client.messages.create(
        messages=QUESTION, max_tokens=50, stop_sequences=["zzz", "Paris"], **GREEDY_OPTIONS
    )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Paris")
    assert "Paris" not in reply.content[0].text
    assert reply.usage.output_tokens > 0


def test_messages_endpoint_output_conforms_to_json_schema(client):
    config = {"format": {"type": "json_schema", "schema": CITY_SCHEMA}}
    reply = client.messages.create(messages=QUESTION, max_tokens=50, output_config=config, **GREEDY_OPTIONS)
    assert json.loads(reply.content[0].text).keys() == {"city"}


def test_messages_endpoint_rejects_image_for_text_only_model(client):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.0\.content\.0: An image"):
        client.messages.create(
            messages=[{"role": "user", "content": [image]}], max_tokens=5, **GREEDY_OPTIONS
        )


def test_messages_endpoint_returns_tool_call(client):
    tools = [{"name": "weather", "description": "Today's weather", "input_schema": CITY_SCHEMA}]
    messages = []
    # The test model needs few-shot examples to call a tool.
    for index, city in enumerate(["Rome", "Paris", "Rome"]):
        call = {"type": "tool_use", "id": f"call_{index}", "name": "weather", "input": {"city": city}}
        messages += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "content": [call]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": "sun"}],
            },
            {"role": "assistant", "content": "Sunny."},
        ]
    messages.append({"role": "user", "content": "Weather in Paris?"})
    request = {"messages": messages, "tools": tools, "max_tokens": 60, **GREEDY_OPTIONS}
    with client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, client.messages.create(**request)):
        assert reply.stop_reason == "tool_use"
        assert [(call.name, call.input) for call in reply.content] == [("weather", {"city": "Paris"})]


def make_long_history(day_count):
    return [
        turn
        for day in range(day_count)
        for turn in (make_report_message(day), {"role": "assistant", "content": "Noted."})
    ]


def test_messages_endpoint_rejects_oversized_history_without_truncation(client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(messages=make_long_history(8) + QUESTION, max_tokens=5, **GREEDY_OPTIONS)


@pytest.mark.timeout(900)
def test_threshold_compaction_summarizes_history_larger_than_window(client):
    edits = {"betas": ["compact-2026-01-12"], "context_management": {"edits": [{"type": "compact_20260112"}]}}
    messages = []
    summary_count = 0
    for day in range(19):
        messages.append(make_report_message(day))
        with client.beta.messages.stream(
            messages=messages, max_tokens=4, **edits, **GREEDY_OPTIONS
        ) as stream:
            reply = stream.get_final_message()
        assert reply.stop_reason in ("end_turn", "max_tokens")
        assert count_prompt_tokens(reply.usage) < WINDOW_TOKENS
        summary_count += any(block.type == "compaction" and block.content for block in reply.content)
        messages.append({"role": "assistant", "content": reply.content or "Noted."})
    assert summary_count >= 3


@pytest.mark.timeout(900)
def test_on_demand_compaction_summarizes_history_larger_than_window(client):
    request = {"betas": ["compact-2026-09-04"], **GREEDY_OPTIONS}
    compaction = {"messages": make_long_history(19), "max_tokens": 1024, "compaction": {"type": "summarize"}}
    # The test model can repeat itself until `max_tokens` or stop mid-sentence, so retry as a client would.
    for temperature in (0, 0.3, 0.5, 0.7, 0.9):
        summary = client.beta.messages.create(
            **compaction, **request | {"extra_body": {"temperature": temperature}}
        )
        if summary.content:
            break
    assert summary.stop_reason == "compaction"
    assert count_prompt_tokens(summary.usage.iterations[0]) > 3 * WINDOW_TOKENS
    messages = [{"role": "assistant", "content": summary.content}, *QUESTION]
    reply = client.beta.messages.create(messages=messages, max_tokens=4, **request)
    assert count_prompt_tokens(reply.usage) < WINDOW_TOKENS / 2


@pytest.mark.parametrize("url_env_var", ["TEST_LLAMA_CPP_URL", "TEST_OLLAMA_URL"])
def test_messages_upstream_does_not_drop_pdf_silently(url_env_var):
    if url_env_var not in os.environ:
        pytest.skip("needs .ci/setup/models.sh")
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    text = {"type": "text", "text": "What does it say?"}
    with start_gateway(
        None, "--api", "anthropic", "--upstream", os.environ[url_env_var].removesuffix("/v1")
    ) as gateway:
        conversations = [[{"role": "user", "content": content}] for content in ([text], [pdf, text])]
        text_reply, pdf_reply = (
            gateway.client.messages.create(messages=messages, max_tokens=1, **GREEDY_OPTIONS)
            for messages in conversations
        )
    assert count_prompt_tokens(pdf_reply.usage) > count_prompt_tokens(text_reply.usage) + 15
