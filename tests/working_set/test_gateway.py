"""Tests the working set under `--auto`, through each API's official SDK."""

import json
from itertools import pairwise

import pytest

from tests.support.dialogues import DIALOGUES
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import start_gateway
from tests.working_set.builders import TITLE, join_lines, make_history, make_read_round, make_source

UPSTREAM_KINDS = {"messages": "anthropic", "chat": "openai", "responses": "responses"}
FILE_COUNT = 40


def run_read_loop(upstream, gateway, api):
    """Read one file per turn, and return the accepted upstream requests for those turns."""
    calls = (
        ScriptedReply(tool_calls=[("read", {"path": f"/app/m{index}.py"})]) for index in range(FILE_COUNT)
    )
    summary = ScriptedReply("<summary>The handlers of the modules are being read.</summary>")
    upstream.reply_factory = lambda request: summary if request.is_summary else next(calls)
    dialogue = DIALOGUES[api](DIALOGUES[api].make_client(gateway.url, "key"))
    dialogue.set_tool("read")
    dialogue.add_message("Read all modules.")
    for index in range(FILE_COUNT):
        dialogue.request_reply()
        dialogue.add_tool_results(join_lines(make_source(60, f"m{index}")))
    return [request for request in upstream.requests if request.status == 200 and not request.is_summary]


@pytest.mark.parametrize(
    ("api", "kind", "options"),
    [*((api, kind, []) for api, kind in UPSTREAM_KINDS.items()), ("messages", "openai", ["--ahead"])],
)
def test_auto_sends_working_set_and_extends_requests_between_compactions(api, kind, options):
    with (
        FakeUpstream(kind) as upstream,
        start_gateway(upstream, "--auto", "--trigger", 12_000, *options) as gateway,
    ):
        turns = run_read_loop(upstream, gateway, api)
    compactions = [
        index
        for index, (earlier, later) in enumerate(pairwise(turns), 1)
        if not later.text.startswith(earlier.text)
    ]
    assert 2 <= len(compactions) <= 6
    for index in compactions:
        assert turns[index].text.count(TITLE) == 1
        assert all("\n".join(make_source(60, f"m{index - age}")) in turns[index].text for age in (1, 2, 3))


@pytest.mark.parametrize("options", [[], ["--keep-tokens", 100_000]])
@pytest.mark.parametrize("is_window_published", [False, True])
def test_auto_does_not_compact_on_consecutive_turns_in_small_window(options, is_window_published):
    with (
        FakeUpstream("openai", window=8000) as upstream,
        start_gateway(upstream, "--auto", *options) as gateway,
    ):
        upstream.publish_window = is_window_published
        assert len(run_read_loop(upstream, gateway, "messages")) == FILE_COUNT
    assert sum(request.is_summary for request in upstream.requests) <= FILE_COUNT / (2 if options else 3)


def test_auto_sends_same_working_set_after_restart(tmp_path):
    body = {
        "model": "test-model",
        "max_tokens": 100,
        "messages": make_history(make_read_round(make_source()))[:-1],
    }
    options = ["--auto", "--summarizer", "extractive", "--trigger", 20_000, "--store", tmp_path / "store.db"]
    with FakeUpstream("anthropic") as upstream:
        for keep_tokens in (5000, 3000, 0):
            with start_gateway(upstream, *options, "--keep-tokens", keep_tokens) as gateway:
                gateway.post(body).raise_for_status()
    first, second, third = (json.dumps(request.body) for request in upstream.requests)
    assert TITLE in first
    assert second == first
    assert TITLE not in third
