"""Builders for Responses API items, and request helpers that validate the response format."""

import json

import openai

from tests.support.messages import make_filler_text

TRIGGER_ITEM = {"type": "compaction_trigger"}
AGENTS_MD = "# AGENTS.md instructions for /app\n\n<INSTRUCTIONS>\nRun `make lint` first.\n</INSTRUCTIONS>"


def make_message(role, text):
    return {"role": role, "content": text}


def make_function_tool(name, **fields):
    return {"type": "function", "name": name, "parameters": {"type": "object", "properties": {}}, **fields}


def make_function_call(call_id, name="lookup", **arguments):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}


def make_function_output(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def make_dialogue(turns, tokens_each=50):
    return [
        make_message(role, f"{name}-{number} {make_filler_text(tokens_each // 2, number)}")
        for number in range(turns)
        for role, name in (("user", "question"), ("assistant", "answer"))
    ]


def get_output_types(response):
    return [item["type"] for item in response["output"]]


def make_sdk_client(gateway):
    return openai.OpenAI(
        base_url=f"{gateway.url}/v1", api_key="caller-key", max_retries=0, http_client=gateway.http
    )


def post_input_items(gateway, items, path="", **fields):
    return gateway.http.post(f"/v1/responses{path}", json={"model": "test-model", "input": items, **fields})


def parse_events(http_response):
    """Return the stream events in `http_response` after validating their framing and numbering."""
    assert http_response.status_code == 200, http_response.text
    *frames, last_frame = http_response.text.removesuffix("\n\n").split("\n\n")
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert last_frame == "data: [DONE]"
    assert events[0]["type"] == "response.created"
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    return events


def create_response(gateway, items, stream=False, **fields):
    """Return the final response object. If streaming, assert that it matches the streamed items."""
    http_response = post_input_items(gateway, items, stream=stream, **fields)
    assert http_response.status_code == 200, http_response.text
    if not stream:
        response = http_response.json()
    else:
        events = parse_events(http_response)
        response = events[-1]["response"]
        done_events = [event for event in events if event["type"] == "response.output_item.done"]
        assert [(event["output_index"], event["item"]) for event in done_events] == list(
            enumerate(response["output"])
        )
    assert response["store"] is False
    return response
