"""Tests for `--auto` summary frequency under a large system prompt, and for `compactd summaries`."""

import json
import subprocess
import sys

from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import start_gateway
from tests.support.messages import make_filler_text, make_tool, make_tool_round, make_user_message

USER_RULE = "Never ship on a Friday."


def run_large_system_prompt_task(*options, turn_count=25):
    """Return the upstream requests of a task whose system prompt exceeds half of the window."""
    with FakeUpstream("openai", 32_000) as upstream, start_gateway(upstream, "--auto", *options) as gateway:
        body = {
            "model": "test-model",
            "max_tokens": 32_000,
            "system": make_filler_text(17_000),
            "tools": [make_tool("lookup")],
        }
        messages = [make_user_message(USER_RULE)]
        for index in range(turn_count):
            messages += make_tool_round(make_filler_text(1000, index), q=f"part {index}")
            assert gateway.post({**body, "messages": messages}).status_code == 200
        return upstream.requests


def test_auto_limits_summary_count_with_large_system_prompt():
    auto_requests = run_large_system_prompt_task()
    ahead_requests = run_large_system_prompt_task("--ahead")
    summary_counts = [
        sum(request.is_summary for request in requests) for requests in (auto_requests, ahead_requests)
    ]
    assert 2 <= summary_counts[0] <= 4
    assert summary_counts[1] <= summary_counts[0] + 1
    turn_requests = [request for request in [*auto_requests, *ahead_requests] if not request.is_summary]
    assert all(USER_RULE in request.text for request in turn_requests)
    assert all(request.prompt_tokens <= 32_000 - 3000 for request in turn_requests)


def run_summaries_command(*arguments):
    command = [sys.executable, "-m", "compactd", "summaries", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_summaries_command_lists_and_shows_cached_summaries(tmp_path):
    store_options = ("--store", tmp_path / "store.db")
    assert "Store file not found" in run_summaries_command("list", *store_options).stderr
    upstream_prompt = run_large_system_prompt_task(*store_options, turn_count=18)[-1].text
    latest, previous = json.loads(run_summaries_command("list", "--json", *store_options).stdout)
    assert latest["summary"] in upstream_prompt
    assert latest["messages"] > previous["messages"]
    assert run_summaries_command("show", *store_options).stdout == latest["summary"] + "\n"
    assert (
        run_summaries_command("show", previous["id"][:8], *store_options).stdout == previous["summary"] + "\n"
    )
    header_row, first_row, _ = (
        line.split() for line in run_summaries_command("list", *store_options).stdout.splitlines()
    )
    assert (header_row[0], first_row[0], first_row[3], first_row[-1]) == (
        "ID",
        latest["id"],
        "given",
        "test-model",
    )
    assert run_summaries_command("show", "zzz", *store_options).returncode == 2
