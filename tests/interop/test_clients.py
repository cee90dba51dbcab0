"""Tests that third-party clients compact through the gateway with the documented recipes."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import start_gateway

PYTHON = os.environ.get("TEST_CLIENTS_PYTHON")
NODE_MODULES = os.environ.get("TEST_CLIENTS_NODE_MODULES")
CLIENTS_GUIDE_PATH = Path(__file__).parents[2] / "docs/guides/clients.md"
RECIPES = re.findall(
    r"^```(python|typescript)\n(.*?)^```", CLIENTS_GUIDE_PATH.read_text(encoding="utf-8"), re.S | re.M
)
# The guide describes these recipe variants in prose only.
VARIANTS = {
    "OpenAICompaction()": lambda code: code.replace("Compaction()", "Compaction(message_count_threshold=4)"),
    "responses.compact": lambda code: code.replace("len(history) == 4", "False").replace(
        "create(", 'create(context_management=[{"type": "compaction"}], '
    ),
}
RECIPES += [
    (language, transform(code))
    for language, code in RECIPES
    for marker, transform in VARIANTS.items()
    if marker in code
]

pytestmark = pytest.mark.skipif(not (PYTHON and NODE_MODULES), reason="needs .ci/setup/clients.sh")


def run_recipe(language, code, directory):
    (directory / "node_modules").symlink_to(NODE_MODULES)
    interpreter, script = (PYTHON, "recipe.py") if language == "python" else ("node", "recipe.mjs")
    (directory / script).write_text(code, encoding="utf-8")
    result = subprocess.run([interpreter, script], cwd=directory, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("language", "recipe"),
    RECIPES,
    ids=[f"{index}-{language}" for index, (language, _) in enumerate(RECIPES)],
)
def test_documented_recipe_compacts_and_continues(language, recipe, tmp_path):
    # The first two replies fill the window. Two more turns verify that the compaction block is sent back.
    replies = (
        ScriptedReply(f"Reply {index}. " + "Walk up the hill and rest. " * (index < 2) * 550)
        for index in range(5)
    )
    recipe = recipe.replace('"What should I pack?"', '"What should I pack?", "And then?"')
    with (
        FakeUpstream("openai", window=8000) as upstream,
        start_gateway(upstream, "--model", "test-model") as gateway,
    ):
        upstream.reply_factory = lambda request: (
            ScriptedReply("<summary>A trip is planned.</summary>") if request.is_summary else next(replies)
        )
        stdout = run_recipe(language, recipe.replace("http://127.0.0.1:8787", gateway.url), tmp_path)

    assert re.findall(r"Reply (\d)", stdout) == ["0", "1", "2", "3"]
    # The upstream may reject a request for context overflow, but never for an invalid history.
    assert all(
        "context length" in request.rejection_message
        for request in upstream.requests
        if request.rejection_message
    )
    assert sum(request.is_summary for request in upstream.requests) >= 1
    last_request = upstream.requests[-1]
    assert "A trip is planned." in last_request.body["messages"][0]["content"]
    assert "Reply 2" in last_request.text
    assert last_request.prompt_tokens < 4000
