"""Fuzz tests: a valid request with one or two randomly replaced values must not cause a 500 or a crash."""

import json
import random

import pytest

from tests.support.dialogues import TOOL_SCHEMA, make_data_url
from tests.support.fake_responses import encrypt_content
from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import EDITING_BETA, ON_DEMAND_BETA, THRESHOLD_BETA, start_gateway
from tests.support.messages import (
    make_assistant_message,
    make_compact_config,
    make_filler_text,
    make_image_block,
    make_system_message,
    make_text_block,
    make_thinking_block,
    make_tool,
    make_tool_result,
    make_tool_use,
    make_unsigned_block,
    make_user_message,
)
from tests.support.mutation import FUZZ_ROUNDS, mutate_sample

BETAS = (
    ON_DEMAND_BETA,
    THRESHOLD_BETA,
    EDITING_BETA,
    "inline-tools-2026-09-15",
    "mid-conversation-system-clear-at-2026-08-21",
)
TOOL_ADDITION = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": make_tool("new")}}
TOOL_REMOVAL = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "lookup"}}
DOCUMENTS = [
    {
        "type": "document",
        "title": "A",
        "source": {"type": "text", "media_type": "text/plain", "data": "Words."},
    },
    {"type": "document", "source": {"type": "content", "content": [make_text_block("Words.")]}},
    {"type": "search_result", "source": "a", "title": "b", "content": [make_text_block("c")]},
]
MESSAGES_BODY = {
    "model": "test-model",
    "max_tokens": 2000,
    "system": [make_text_block("Be brief.")],
    "tools": [make_tool("lookup"), make_tool("later", defer_loading=True)],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "output_config": {"effort": "low"},
    "metadata": {"user_id": "u"},
    "stream": False,
    "messages": [
        make_user_message(
            {**make_unsigned_block("The gist."), "tool_changes": [TOOL_ADDITION]},
            "Hello.",
            make_image_block(),
            *DOCUMENTS,
        ),
        make_assistant_message(make_thinking_block("Hm."), "So.", make_tool_use("a", path="a/b.py")),
        make_user_message(
            make_tool_result(
                "a",
                make_filler_text(1500),
                make_image_block(),
                {"type": "tool_reference", "tool_name": "later"},
            )
        ),
        make_system_message("Note.", TOOL_REMOVAL, clear_at="never"),
        make_assistant_message("Done."),
        make_user_message("Go on."),
    ],
}
CLEAR_EDITS = [
    {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}},
    {
        "type": "clear_tool_uses_20250919",
        "trigger": {"type": "tool_uses", "value": 0},
        "clear_tool_inputs": ["lookup"],
    },
]
MESSAGES_REQUESTS = [
    {
        **MESSAGES_BODY,
        "stop_sequences": ["END"],
        "output_config": {"format": {"type": "json_schema", "schema": {}}},
    },
    {**MESSAGES_BODY, "compaction": {"type": "summarize", "instructions": ""}},
    {
        **MESSAGES_BODY,
        "context_management": {
            "edits": [*CLEAR_EDITS, *make_compact_config(1000, pause_after_compaction=False)["edits"]]
        },
    },
]
IMAGE_URL = make_data_url(make_image_block(10))
FILE_FIELDS = {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBERg=="}
FUNCTION_DEFINITION = {"name": "lookup", "description": "Looks.", "parameters": TOOL_SCHEMA, "strict": False}
OUTPUT_FORMAT = {"name": "answer", "schema": TOOL_SCHEMA, "strict": True}
FUNCTION_CALL = {"name": "lookup", "arguments": '{"q": "a/b.py"}'}
CHAT_BODY = {
    "model": "test-model",
    "max_completion_tokens": 500,
    "tools": [{"type": "function", "function": FUNCTION_DEFINITION}],
    "tool_choice": {"type": "function", "function": {"name": "lookup"}},
    "parallel_tool_calls": False,
    "response_format": {"type": "json_schema", "json_schema": OUTPUT_FORMAT},
    "reasoning_effort": "low",
    "stop": ["END"],
    "messages": [
        {"role": "system", "content": "Be brief."},
        make_user_message("Hello.", {"type": "image_url", "image_url": {"url": IMAGE_URL}}),
        {
            "role": "assistant",
            "content": "So.",
            "tool_calls": [{"id": "a", "type": "function", "function": FUNCTION_CALL}],
        },
        {"role": "tool", "tool_call_id": "a", "content": make_filler_text(1500)},
        {"role": "assistant", "content": "Done."},
        {"role": "user", "content": "Go on."},
    ],
}
EXTRA_CHAT_MESSAGES = [
    {
        "role": "assistant",
        "content": "More.",
        "reasoning_details": [{"format": "compactd", "data": json.dumps(make_thinking_block("Hm."))}],
    },
    {"role": "developer", "content": "Note."},
    make_user_message({"type": "file", "file": FILE_FIELDS}),
]
CHAT_REQUESTS = [
    CHAT_BODY,
    {**CHAT_BODY, "stream": True, "stream_options": {"include_usage": True}},
    {**CHAT_BODY, "messages": [*CHAT_BODY["messages"], *EXTRA_CHAT_MESSAGES]},
]
CONTENT_PARTS = [
    {"type": "input_text", "text": "Hello."},
    {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"},
    {"type": "input_file", **FILE_FIELDS},
]
INPUT_ITEMS = [
    {"role": "developer", "content": "Be exact."},
    {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "function", **FUNCTION_DEFINITION, "name": "new"}],
    },
    {"type": "message", "role": "user", "content": CONTENT_PARTS},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": encrypt_content("rs_1", "Hm.")},
    {"type": "function_call", "call_id": "a", "namespace": "files", **FUNCTION_CALL},
    {"type": "function_call_output", "call_id": "a", "output": make_filler_text(1500)},
    {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+ a line"},
    {"type": "custom_tool_call_output", "call_id": "b", "output": CONTENT_PARTS[:1]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]},
    {"role": "user", "content": "Go on."},
]
RESPONSES_BODY = {
    "model": "test-model",
    "instructions": "Be brief.",
    "max_output_tokens": 500,
    "tools": [
        {"type": "function", **FUNCTION_DEFINITION},
        {
            "type": "namespace",
            "name": "files",
            "description": "Files.",
            "tools": [{"type": "function", **FUNCTION_DEFINITION}],
        },
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "a"},
        },
        {"type": "web_search"},
    ],
    "tool_choice": {"type": "function", "name": "lookup"},
    "parallel_tool_calls": False,
    "text": {"format": {"type": "json_schema", **OUTPUT_FORMAT}},
    "reasoning": {"effort": "low", "summary": "auto"},
    "truncation": "auto",
    "stream": False,
    "input": INPUT_ITEMS,
}


def build_responses_requests(gateway):
    compact_response = gateway.post(
        {"model": "test-model", "input": "Never use tabs."}, path="/v1/responses/compact"
    )
    return [
        RESPONSES_BODY,
        {**RESPONSES_BODY, "stream": True, "input": [*compact_response.json()["output"], *INPUT_ITEMS]},
        {**RESPONSES_BODY, "input": [*INPUT_ITEMS, {"type": "compaction_trigger"}]},
        {**RESPONSES_BODY, "context_management": [{"type": "compaction", "compact_threshold": 1000}]},
    ]


@pytest.mark.parametrize(
    ("kind", "window"),
    [(None, 8000), ("openai", 8000), ("openai", 2000), ("anthropic", 8000), ("responses", 2000)],
)
def test_gateway_never_returns_500_for_mutated_request(kind, window):
    rng = random.Random(f"{kind}{window}")
    options = ["--auto"] if window < 8000 else []
    with (
        FakeUpstream(kind or "openai", window) as upstream,
        start_gateway(kind and upstream, "--min-trigger", 100, *options) as gateway,
    ):
        for samples, paths in (
            (MESSAGES_REQUESTS, ["/v1/messages", "/v1/messages/count_tokens"]),
            (CHAT_REQUESTS, ["/v1/chat/completions"]),
            (
                build_responses_requests(gateway),
                ["/v1/responses", "/v1/responses/compact", "/v1/responses/input_tokens"],
            ),
        ):
            statuses = set()
            for _ in range(FUZZ_ROUNDS // 2):
                body = mutate_sample(rng, samples)
                for path in {paths[0], rng.choice(paths)}:
                    response = gateway.post(body, *BETAS, path=path)
                    assert response.status_code != 500, gateway.log[-1500:]
                    statuses.add(response.status_code)
            # Without an upstream, every chat request is rejected.
            assert 400 in statuses
            assert 200 in statuses or (samples is CHAT_REQUESTS and not kind)


def test_gateway_relays_non_string_tool_name_without_500():
    tools = [{"type": "function", "function": {"name": ["lookup"]}}]
    with FakeUpstream("openai", 2000) as upstream, start_gateway(upstream, "--auto") as gateway:
        assert gateway.post({**CHAT_BODY, "tools": tools}, path="/v1/chat/completions").status_code != 500
