"""Tests for the billing and the reread detection of the rereads benchmark."""

import asyncio
import importlib
import json
from pathlib import Path

import pytest

pytest.importorskip("psutil")

LINE = 'timeout_seconds = config["timeout"]'
EDIT_INPUTS = [
    {"old_string": f"    {LINE}\n"},
    {"edits": [{"oldText": LINE}]},
    {"input": f"*** Begin Patch\n*** Update File: a.py\n@@\n-{LINE}\n+pass\n*** End Patch"},
]


@pytest.fixture
def rereads(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("rereads")


def replay_edit(rereads, edit_input, removed_text):
    """Replay a read and an edit through a proxy that removes `removed_text` from the first tool result."""
    blocks = [
        {"type": "text", "text": "Fix a.py."},
        {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a.py"}},
        {"type": "tool_result", "tool_use_id": "1", "content": f"1\t{LINE}\n2\tunrelated_line = 1"},
        {"type": "tool_use", "id": "2", "name": "edit", "input": edit_input},
    ]
    messages = [
        {"role": role, "content": [block]}
        for role, block in zip(["user", "assistant"] * 2, blocks, strict=True)
    ]
    replay = rereads.Replay()
    responses = []

    async def send_request(data):
        data = data.replace(json.dumps(removed_text)[1:-1].encode(), b"", 1)
        responses.append(json.loads(await replay.build_response(data)))

    asyncio.run(replay.run([rereads.Conversation({"messages": messages})], send_request))
    return replay, responses


@pytest.mark.parametrize("edit_input", EDIT_INPUTS)
@pytest.mark.parametrize(("removed_text", "expected_count"), [(LINE, 1), ("unrelated_line", 0)])
def test_replay_repeats_read_only_if_quoted_line_is_removed(
    rereads, edit_input, removed_text, expected_count
):
    replay, responses = replay_edit(rereads, edit_input, removed_text)
    inputs = [response["content"][0]["input"] for response in responses]
    assert replay.reread_count == expected_count
    assert inputs == [{"path": "a.py"}] * (1 + expected_count) + [edit_input]


@pytest.mark.parametrize(("added_block_count", "expected_read_tokens"), [(20, 10), (21, 0)])
def test_prompt_cache_reads_prefix_within_lookback(rereads, added_block_count, expected_read_tokens):
    block = {"type": "text", "text": "x" * 15}  # 40 bytes of JSON, or 10 tokens.
    cache = rereads.PromptCache()
    for block_count in (1, 1 + added_block_count):
        data = rereads.EncodedMessage("user", [block] * block_count).data_with_breakpoint
        usage = cache.compute_input_usage(rereads.Request([data]))
    written_tokens = 10 * block_count - expected_read_tokens
    expected_cost = 0.05 * expected_read_tokens + 1.25 * written_tokens + 5
    assert usage["cache_read_input_tokens"] == expected_read_tokens
    assert rereads.compute_cost({**usage, "output_tokens": 1}) == pytest.approx(expected_cost)
