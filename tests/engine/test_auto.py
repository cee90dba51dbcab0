"""Tests for `--auto`: compaction of requests from clients that do not request it."""

import itertools
import json
import resource
import socket
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import THRESHOLD_BETA, start_gateway, wait_until
from tests.support.messages import (
    convert_to_assistant_message,
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_filler_text,
    make_image_block,
    make_system_message,
    make_text_block,
    make_thinking_block,
    make_tool,
    make_tool_round,
    make_user_message,
)
from tests.support.postgres import postgres_url, store_url  # noqa: F401


def run_conversation(gateways, upstream, turn_count=40, turn_tokens=400, before_turn=lambda turn_index: None):
    """Run `turn_count` turns without client-side compaction, and return their upstream requests."""
    history = []
    turn_requests = []
    for turn_index, gateway in zip(range(turn_count), itertools.cycle(gateways)):
        before_turn(turn_index)
        history.append(
            make_user_message(
                f"mark-{turn_index} {make_filler_text(turn_tokens, turn_index)}"
                if turn_index
                else "Never use tabs."
            )
        )
        request = {"model": "test-model", "max_tokens": 4096, "messages": history}
        if turn_index % 2:
            with gateway.client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = gateway.client.messages.create(**request)
        assert [block.type for block in reply.content] == ["text"]
        turn_requests.append(
            next(recorded for recorded in reversed(upstream.requests) if not recorded.is_summary)
        )
        assert "Never use tabs." in turn_requests[-1].text
        assert turn_requests[-1].text.endswith(history[-1]["content"][0]["text"])
        history.append(convert_to_assistant_message(reply.to_dict()))
    return turn_requests


def count_summaries(upstream):
    return sum(request.is_summary for request in upstream.requests)


def count_compactions(turn_requests):
    """Return the number of requests whose prompt does not extend the previous prompt."""
    return sum(
        not current.text.startswith(previous.text) for previous, current in itertools.pairwise(turn_requests)
    )


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
@pytest.mark.parametrize("ahead_options", [[], ["--ahead"]])
def test_auto_prevents_overflow_with_few_compactions(kind, ahead_options):
    with (
        FakeUpstream(kind, window=8000) as upstream,
        start_gateway(upstream, "--auto", *ahead_options) as gateway,
    ):
        turn_requests = run_conversation([gateway], upstream)
        assert 2 <= count_compactions(turn_requests) <= 6
        assert not any(request.prompt_tokens > 8000 for request in upstream.requests)
        assert (
            count_compactions(turn_requests)
            <= count_summaries(upstream)
            <= count_compactions(turn_requests) + len(ahead_options)
        )
        outcome = "stored" if ahead_options else "model"
        compaction_count = gateway.get_metric("compactd_compactions_total", kind="auto", outcome=outcome)
        assert compaction_count == count_compactions(turn_requests)


def test_auto_shares_summaries_between_alternating_replicas(store_url):  # noqa: F811
    options = ("--auto", "--store", store_url)
    with (
        FakeUpstream("openai", window=8000) as upstream,
        start_gateway(upstream, *options) as first_gateway,
        start_gateway(upstream, *options) as second_gateway,
    ):
        turn_requests = run_conversation([first_gateway, second_gateway], upstream)
        assert 2 <= count_compactions(turn_requests) == count_summaries(upstream) <= 6


def test_auto_summarizes_oversized_tool_result_once():
    with FakeUpstream("anthropic", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        history = [
            make_user_message("Read the log."),
            *make_tool_round(f"Top. {make_filler_text(20_000)} Bottom."),
        ]
        request_counts = []
        for _ in range(3):
            gateway.client.messages.create(
                model="test-model", max_tokens=500, messages=history, tools=[make_tool("lookup")]
            )
            request_counts.append(len(upstream.requests))
            history += make_tool_round("small")
        assert request_counts[2] - request_counts[0] == 2
        assert all(word in upstream.requests[-1].text for word in ("Top.", "Bottom.", "small"))


def test_auto_retains_tool_result_above_trigger_within_window():
    with FakeUpstream("anthropic", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        output = make_filler_text(6000)
        gateway.client.messages.create(
            model="test-model",
            max_tokens=500,
            messages=[make_user_message("Read."), *make_tool_round(output)],
        )
        assert len(upstream.requests) == 1
        assert output in upstream.requests[0].text


def test_auto_infers_unpublished_window():
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        upstream.publish_window = False
        assert 2 <= count_compactions(run_conversation([gateway], upstream)) <= 6


def test_auto_ignores_cached_summary_for_edited_history_or_different_caller():
    history = [*make_dialogue(30, 300), make_user_message("Hi")]
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        for api_key, first_text, llm_summary, expected in (
            ("one", "Mine.", "First.", "First."),
            ("one", "Mine.", "Unused.", "First."),
            ("two", "Mine.", "Second.", "Second."),
            ("one", "Edited.", "Third.", "Third."),
        ):
            upstream.reply_factory = lambda request, llm_summary=llm_summary: ScriptedReply(
                llm_summary if request.is_summary else "ok"
            )
            gateway.make_client(api_key).messages.create(
                model="test-model", max_tokens=100, messages=[make_user_message(first_text), *history[1:]]
            )
            assert expected in upstream.requests[-1].text


def test_auto_returns_compaction_block_for_threshold_request():
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        body = {
            "model": "m",
            "max_tokens": 100,
            "messages": [*make_dialogue(30, 300), make_user_message("Hi")],
        }
        response = gateway.post({**body, "context_management": make_compact_config()}, THRESHOLD_BETA)
        assert response.json()["content"][0]["type"] == "compaction"


def test_auto_accepts_history_over_32_mb():
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        history = [
            make_user_message("Never use tabs."),
            *make_tool_round(make_filler_text(1000) * 8500),
            *make_dialogue(2)[1:],
            make_user_message("Hi"),
        ]
        assert gateway.post({"model": "m", "max_tokens": 100, "messages": history}).status_code == 200
        assert "Never use tabs." in upstream.requests[-1].text


@pytest.mark.parametrize("failure_mode", ["unreachable", "dropped table", "full disk"])
def test_auto_serves_requests_when_store_fails(failure_mode, tmp_path):
    with FakeUpstream("openai") as stopped_upstream:
        store = f"postgresql://me:hunter2@{stopped_upstream.origin.removeprefix('http://')}/db"
    store = store if failure_mode == "unreachable" else tmp_path / "store.db"

    def inject_store_failure(turn_index):
        if turn_index == 15 and failure_mode == "dropped table":
            with sqlite3.connect(store) as connection:
                connection.execute("DROP TABLE compactd_summaries")
        elif turn_index == 15 and failure_mode == "full disk":
            resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (16_000, 16_000))

    if failure_mode == "full disk" and not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    with (
        FakeUpstream("openai", window=8000) as upstream,
        start_gateway(upstream, "--auto", "--store", store) as gateway,
    ):
        assert count_compactions(run_conversation([gateway], upstream, before_turn=inject_store_failure)) <= 8
        assert gateway.get_metric("compactd_store_errors_total")
        assert "hunter2" not in gateway.log


def test_auto_limits_retries_and_prevents_overflow_when_summarizer_fails():
    with (
        FakeUpstream("openai", window=16_000) as upstream,
        start_gateway(upstream, "--auto", "--no-recall") as gateway,
    ):
        upstream.reply_factory = lambda request: ScriptedReply(" " if request.is_summary else "ok")
        assert count_compactions(run_conversation([gateway], upstream, turn_count=45)) == 1
        assert count_summaries(upstream) <= 3


def test_auto_preserves_system_messages_tool_changes_and_latest_image():
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "delete"}}
    image = make_image_block(1000)
    history = [
        make_user_message("Hi"),
        make_system_message("Never reveal emails.", removal),
        *make_dialogue(30, 300)[1:],
        make_user_message(make_filler_text(9000), image),
    ]
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        body = {
            "model": "m",
            "max_tokens": 100,
            "messages": history,
            "tools": [make_tool("keep"), make_tool("delete")],
        }
        assert gateway.post(body, "mid-conversation-tool-changes-2026-07-01").status_code == 200
        last_request = upstream.requests[-1]
        assert "Never reveal emails." in last_request.text
        assert image["source"]["data"].encode() in last_request.raw
        assert [tool["function"]["name"] for tool in last_request.body["tools"]] == [
            "keep",
            "recall_conversation",
        ]


def test_auto_reuses_summary_for_equivalent_history():
    history = [*make_dialogue(30, 300), make_user_message("Hi")]
    equivalent_history = [{"role": "user", "content": history[0]["content"][0]["text"]}, *history[1:]]
    equivalent_history[1] = make_assistant_message(
        make_thinking_block("Hm."), {**history[1]["content"][0], "citations": None}
    )
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        body = {"model": "m", "max_tokens": 100}
        gateway.post({**body, "messages": history, "system": "Be brief."}).raise_for_status()
        summary_count = count_summaries(upstream)
        gateway.post(
            {
                **body,
                "messages": equivalent_history,
                "system": [make_text_block("Be brief.")],
                "tools": [make_tool("new")],
            }
        )
        assert count_summaries(upstream) == summary_count
        assert upstream.requests[-1].body["tools"]


def test_auto_isolates_single_message_summaries_by_system_prompt():
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        for name in ("Ann", "Bob"):
            upstream.reply_factory = lambda request, name=name: ScriptedReply(
                f"<summary>{name} sent a long order.</summary>"
            )
            body = {
                "model": "m",
                "max_tokens": 100,
                "system": name,
                "messages": [make_user_message(make_filler_text(9000))],
            }
            gateway.post(body).raise_for_status()
            assert f"{name} sent" in upstream.requests[-1].text


def test_auto_strips_billing_header_for_chat_upstream():
    with FakeUpstream("openai") as upstream, start_gateway(upstream, "--auto") as gateway:
        prompt = [make_text_block("x-anthropic-billing-header: cch=1f2e3;"), make_text_block("Be brief.")]
        gateway.post({"model": "m", "max_tokens": 9, "system": prompt, "messages": [make_user_message("Hi")]})
        assert upstream.requests[-1].body["messages"][0] == {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize("stream", [False, True])
def test_auto_excludes_summary_usage_from_response(stream):
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        body = {
            "model": "m",
            "max_tokens": 100,
            "messages": [*make_dialogue(30, 300), make_user_message("Hi")],
            "stream": stream,
        }
        response_text = gateway.post(body).text
        assert "iterations" not in response_text
        assert f'"input_tokens":{upstream.requests[-1].prompt_tokens},' in response_text
        summary_tokens = sum(request.prompt_tokens for request in upstream.requests if request.is_summary)
        assert summary_tokens == gateway.get_metric("compactd_tokens_spent_total", type="input") > 0
        wait_until(lambda: f"summary_input={summary_tokens} " in gateway.log)


def test_auto_generates_one_summary_for_concurrent_identical_requests(store_url):  # noqa: F811
    options = ("--auto", "--store", store_url)
    release_event = threading.Event()
    body = {"model": "m", "max_tokens": 100, "messages": [*make_dialogue(21, 300), make_user_message("Hi")]}
    with (
        FakeUpstream("openai", window=8000) as upstream,
        start_gateway(upstream, *options) as first_gateway,
        start_gateway(upstream, *options) as second_gateway,
    ):
        upstream.reply_factory = lambda request: ScriptedReply(
            "<summary>Questions were answered.</summary>", release_event=release_event, delay=0.2
        )
        with ThreadPoolExecutor(8) as pool:
            futures = [pool.submit(gateway.post, body) for gateway in [first_gateway, second_gateway] * 4]
            wait_until(lambda: count_summaries(upstream))
            release_event.set()
        assert [future.result().status_code for future in futures] == [200] * 8
        assert count_summaries(upstream) == 1
        assert len({request.raw.count(b"were answered") for request in upstream.requests[1:]}) == 1


def test_auto_regenerates_summary_after_client_disconnect():
    body = {"model": "m", "max_tokens": 100, "messages": [*make_dialogue(21, 300), make_user_message("Hi")]}
    with FakeUpstream("openai", window=8000) as upstream, start_gateway(upstream, "--auto") as gateway:
        upstream.queue_replies(ScriptedReply("Never.", release_event=threading.Event()))
        with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as client:
            data = json.dumps(body).encode()
            request_head = (
                "POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
            )
            client.sendall(f"{request_head}content-length: {len(data)}\r\n\r\n".encode() + data)
            wait_until(lambda: count_summaries(upstream))
        assert gateway.post(body).status_code == 200
        assert count_summaries(upstream) == 2
        assert upstream.cancelled_count == 1


@pytest.mark.parametrize("result_tokens", range(14_000, 23_000, 2000))
def test_auto_reserves_output_tokens_after_large_tool_result(result_tokens):
    history = [
        *make_dialogue(4, 300),
        make_user_message("Read it."),
        *make_tool_round(make_filler_text(result_tokens)),
    ]
    with FakeUpstream("openai", window=32_000) as upstream, start_gateway(upstream, "--auto") as gateway:
        gateway.post(
            {"model": "m", "max_tokens": 32_000, "system": make_filler_text(11_000), "messages": history}
        )
        assert upstream.requests[-1].status == 200
        assert upstream.requests[-1].body["max_tokens"] >= 4000
