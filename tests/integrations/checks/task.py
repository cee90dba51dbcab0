"""The task for every framework's agent: call a tool once per shelf, which triggers several compactions."""

import json
import re
from pathlib import Path

import compactd
from compactd.checks.findings import check_conversation
from compactd.formats import read_conversation

SYSTEM_PROMPT = "You are the warehouse's clerk."
USER_RULE = "Count the stock. Never skip a shelf."
LLM_SUMMARY = "<summary>The shelves are being counted in order.</summary>"
OPTIONS = {"trigger": 3000, "budget": 600}
SHELF_COUNT = 24

_DOCS_PATH = Path(__file__).parents[3] / "docs/guides/frameworks.md"


def count(shelf: int) -> str:
    """Counts the crates on a shelf."""
    return f"Shelf {shelf}: " + " ".join(f"crate {shelf}-{number} holds dried figs." for number in range(40))


def assert_requests_compacted(requests):
    """Validate the JSON of each model request in `requests`, and return each new summary."""
    summaries, previous_length = [], 0
    for request in requests:
        conversation = read_conversation(json.dumps(request).encode())
        text = json.dumps(conversation.body)
        assert not check_conversation(conversation, None).problems
        assert not conversation.notes
        assert SYSTEM_PROMPT in conversation.body["system"]
        assert text.count(SYSTEM_PROMPT) == 1
        assert "Never skip a shelf." in text
        assert "earlier summary" not in text
        assert len(text) < 16_000
        if len(conversation.body["messages"]) <= previous_length:
            summaries += re.findall("<conversation_summary>.*</conversation_summary>", text)
        previous_length = len(conversation.body["messages"])
    assert len(summaries) >= 3
    assert text.count("# Working set") == 1
    assert "==> result of count(shelf=" in text
    assert count(SHELF_COUNT - 1) in text
    return summaries


def compact_saved_history(saved_json, kind):
    """Assert that `saved_json` has the format `kind`, and return its compacted messages."""
    assert read_conversation(saved_json.encode()).kind == kind
    result = compactd.compact(json.loads(saved_json), keep_turns=1)
    assert "Never skip a shelf." in result.summary
    return result.messages


def run_recipe(module, **namespace):
    """Run the documented example for adapter `module`. `namespace` supplies its undefined names."""
    blocks = re.findall(r"^```py\n(.*?)^```", _DOCS_PATH.read_text(encoding="utf-8"), re.S | re.M)
    [recipe] = [block for block in blocks if f"compactd.integrations.{module} " in block]
    exec(recipe, namespace)
    return namespace
