"""Tests for `--ahead`: generation, sharing and reuse of background summaries."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_upstream import FakeUpstream, ScriptedError, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA, THRESHOLD_BETA, start_gateway, wait_until
from tests.support.messages import (
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_filler_text,
    make_tool,
    make_tool_round,
    make_user_message,
)
from tests.support.postgres import postgres_url, store_url  # noqa: F401
from tests.support.timeouts import LEASE_SECONDS, shorten_lease_duration

OPTIONS = ("--ahead", "--min-trigger", 100)
NEAR_TRIGGER_HISTORY = [*make_dialogue(36, 200), make_user_message("Near the trigger.")]
LATEST_TEXT = f"At the trigger. {make_filler_text(2800, 3)}"
DUE_HISTORY = [
    *NEAR_TRIGGER_HISTORY,
    make_assistant_message("I chose the blue shelf."),
    make_user_message("Never use tabs."),
    make_assistant_message("Noted."),
    make_user_message(LATEST_TEXT),
]


@pytest.fixture
def upstream():
    with FakeUpstream("anthropic") as server:
        server.reply_factory = lambda request: (
            ScriptedReply("<summary>Written ahead.</summary>", usage=(7500, 100))
            if request.is_summary
            else ScriptedReply("ok")
        )
        yield server


def send_turn(gateway, messages, api_key="caller-key", instructions=None, **fields):
    body = {"model": "test-model", "max_tokens": 500, "messages": messages, **fields}
    response = gateway.post(
        {**body, "context_management": make_compact_config(8000, instructions=instructions)},
        THRESHOLD_BETA,
        x_api_key=api_key,
    )
    assert response.status_code == 200
    return response.json()


def count_summaries(upstream):
    return sum(request.is_summary for request in upstream.requests)


def run_background_summary(gateway, **fields):
    initial_count = gateway.get_metric("compactd_compactions_total", kind="ahead")
    assert len(send_turn(gateway, NEAR_TRIGGER_HISTORY, **fields)["content"]) == 1
    wait_until(lambda: gateway.get_metric("compactd_compactions_total", kind="ahead") > initial_count)


def test_ahead_serves_threshold_compaction_from_cached_summary_and_digest(upstream):
    with start_gateway(upstream, *OPTIONS) as gateway:
        send_turn(gateway, NEAR_TRIGGER_HISTORY[:41])
        run_background_summary(gateway)
        assert count_summaries(upstream) == 1
        assert gateway.get_metric("compactd_tokens_spent_total", type="input") == 7500
        reply = send_turn(gateway, DUE_HISTORY)
        content = reply["content"][0]["content"]
        assert count_summaries(upstream) == 1
        assert content.startswith("Written ahead.")
        assert content.endswith(LATEST_TEXT)
        assert "I chose the blue shelf." in content
        assert "Never use tabs." in content
        iteration = reply["usage"]["iterations"][0]
        assert (iteration["type"], iteration["input_tokens"]) == ("compaction", 7500)
        assert gateway.get_metric("compactd_compactions_total", kind="threshold", outcome="stored") == 1


def test_ahead_starts_one_job_that_threshold_request_awaits(upstream):
    release_event = threading.Event()
    upstream.reply_factory = lambda request: (
        ScriptedReply("Written ahead.", release_event=release_event)
        if request.is_summary
        else ScriptedReply("ok")
    )
    with start_gateway(upstream, *OPTIONS) as gateway, ThreadPoolExecutor() as pool:
        for message_count in (
            len(NEAR_TRIGGER_HISTORY),
            len(NEAR_TRIGGER_HISTORY),
            len(NEAR_TRIGGER_HISTORY) + 2,
        ):
            send_turn(gateway, DUE_HISTORY[:message_count])
        future = pool.submit(send_turn, gateway, DUE_HISTORY)
        assert not release_event.wait(0.3)
        assert not future.done()
        release_event.set()
        assert future.result()["content"][0]["content"].startswith("Written ahead.")
        assert count_summaries(upstream) == 1


def test_ahead_reuses_summary_only_for_same_caller_and_history(upstream):
    upstream.reply_factory = lambda request: ScriptedReply("Fine.")
    equivalent_history = [*DUE_HISTORY]
    equivalent_history[4] = make_user_message(
        {**DUE_HISTORY[4]["content"][0], "cache_control": {"type": "ephemeral"}}
    )
    equivalent_history[6] = {"role": "user", "content": DUE_HISTORY[6]["content"][0]["text"]}
    with start_gateway(upstream, *OPTIONS) as gateway:
        run_background_summary(gateway)
        send_turn(gateway, equivalent_history)
        send_turn(gateway, DUE_HISTORY, system="Today is Monday.", tools=[make_tool("a")])
        assert count_summaries(upstream) == 1
        overrides = [
            {"api_key": "other"},
            {"model": "other"},
            {"instructions": "Be brief."},
        ]
        for expected_count, override in enumerate(overrides, 2):
            send_turn(gateway, DUE_HISTORY, **override)
            assert count_summaries(upstream) == expected_count
        send_turn(gateway, [make_user_message("Edited."), *DUE_HISTORY[1:]])
        assert count_summaries(upstream) == len(overrides) + 2


def test_ahead_starts_no_job_with_custom_instructions(upstream):
    with start_gateway(upstream, *OPTIONS) as gateway:
        send_turn(gateway, NEAR_TRIGGER_HISTORY, instructions="Be brief.")
        assert (
            send_turn(gateway, DUE_HISTORY, instructions="Be brief.")["content"][0]["content"]
            == "Written ahead."
        )
        assert count_summaries(upstream) == 1
        assert LATEST_TEXT in upstream.requests[1].text


def test_on_demand_compaction_reuses_background_summary_within_budget(upstream):
    with start_gateway(upstream, *OPTIONS) as gateway:
        run_background_summary(gateway)
        body = {"model": "test-model", "messages": DUE_HISTORY[:-1], "compaction": {"type": "summarize"}}
        for max_tokens, expected_count in ((4096, 1), (200, 2)):
            response = gateway.post(
                {**body, "max_tokens": max_tokens}, ON_DEMAND_BETA, x_api_key="caller-key"
            )
            (block,) = response.json()["content"]
            assert count_summaries(upstream) == expected_count
            assert block["signature"]
            assert "Never use tabs." in block["content"]


def test_ahead_does_not_retry_failed_job_on_next_turn(upstream):
    upstream.queue_replies(ScriptedReply("ok"), ScriptedError(500))
    with start_gateway(upstream, *OPTIONS) as gateway:
        run_background_summary(gateway)
        send_turn(gateway, DUE_HISTORY[:-2])
        assert send_turn(gateway, DUE_HISTORY)["content"][0]["content"].startswith("Written ahead.")
        assert count_summaries(upstream) == 2


def test_ahead_shares_summaries_between_replicas(upstream, store_url):  # noqa: F811
    with (
        start_gateway(upstream, *OPTIONS, "--store", store_url) as first_gateway,
        start_gateway(upstream, *OPTIONS, "--store", store_url) as second_gateway,
    ):
        run_background_summary(first_gateway)
        send_turn(second_gateway, DUE_HISTORY[:-2])
        assert send_turn(second_gateway, DUE_HISTORY)["content"][0]["content"].startswith("Written ahead.")
        assert count_summaries(upstream) == 1


def test_ahead_shares_summaries_between_workers(upstream):
    with start_gateway(upstream, *OPTIONS, "--workers", 2) as gateway, ThreadPoolExecutor(6) as pool:
        run_background_summary(gateway)
        assert all(
            reply["content"][0]["type"] == "compaction"
            for reply in pool.map(send_turn, [gateway] * 18, [DUE_HISTORY] * 18)
        )
        assert count_summaries(upstream) == 1


def test_ahead_recovers_from_job_of_killed_process(upstream, compactd_home):
    upstream.queue_replies(ScriptedReply("ok"), ScriptedReply("Never.", release_event=threading.Event()))
    with start_gateway(
        upstream, *OPTIONS, env={"COMPACTD_HOME": compactd_home}, prepare=shorten_lease_duration
    ) as gateway:
        send_turn(gateway, NEAR_TRIGGER_HISTORY)
        wait_until(lambda: count_summaries(upstream))
        gateway.process.kill()
    with start_gateway(upstream, *OPTIONS, env={"COMPACTD_HOME": compactd_home}) as gateway:
        assert send_turn(gateway, DUE_HISTORY)["content"][0]["content"].startswith("Written ahead.")


def test_ahead_adds_redacted_digest_and_reports_usage_once(upstream):
    secret = "ghp_" + "a1B2" * 9
    later_messages = [
        *make_tool_round(f"Shelf 77 is blue. token {secret}"),
        make_assistant_message("So."),
        make_user_message(make_filler_text(5000)),
    ]
    with start_gateway(upstream, *OPTIONS, "--record", "never") as gateway:
        run_background_summary(gateway)
        first_reply = send_turn(gateway, [*NEAR_TRIGGER_HISTORY, *later_messages])
        second_reply = send_turn(gateway, [*NEAR_TRIGGER_HISTORY, *later_messages])
        assert "Shelf 77 is blue." in first_reply["content"][0]["content"]
        assert secret not in str(first_reply)
        assert [reply["usage"]["iterations"][0]["input_tokens"] for reply in (first_reply, second_reply)] == [
            7500,
            0,
        ]


def test_ahead_runs_one_job_when_job_exceeds_lease_duration(upstream):
    upstream.queue_replies(ScriptedReply("ok"), ScriptedReply("Slow.", delay=LEASE_SECONDS + 1))
    with start_gateway(upstream, *OPTIONS, prepare=shorten_lease_duration) as gateway:
        send_turn(gateway, NEAR_TRIGGER_HISTORY)
        assert send_turn(gateway, DUE_HISTORY)["content"][0]["content"].startswith("Slow.")
        assert count_summaries(upstream) == 1
