"""Tests for the fallback to the record when the summarization call for an oversized request fails."""

import asyncio
import threading
from itertools import cycle

import anthropic
import pytest

import compactd
from tests.support.fake_responses import reject_output_limit
from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA, THRESHOLD_BETA, start_gateway
from tests.support.messages import make_compact_config, make_dialogue, make_filler_text, make_user_message

RULE = "Never use tabs."
HISTORY = [make_user_message(RULE), *make_dialogue(30, 300)[1:], make_user_message("Hi")]
BODY = {"model": "test-model", "max_tokens": 100, "messages": HISTORY}
ITEMS = [{"role": message["role"], "content": message["content"][0]["text"]} for message in HISTORY]
TRIGGER_ITEM = {"type": "compaction_trigger"}
CODEX_PROMPT = {"role": "user", "content": "You are performing a CONTEXT CHECKPOINT COMPACTION."}
FAILURES = {
    "400": ScriptedError(400),
    "403": ScriptedError(403),
    "429": ScriptedError(429),
    "500": ScriptedError(500),
    "timeout": ScriptedReply("Late.", release_event=threading.Event()),
    "broken stream": ScriptedReply("<summary>The user asked", disconnects=True),
    "malformed body": RawResponse(200, "<html>", "text/html"),
    "blank text": ScriptedReply(" "),
}
parametrize_failures = pytest.mark.parametrize("failure", FAILURES.values(), ids=FAILURES)


def inject_summary_failure(upstream, failure):
    upstream.reply_factory = lambda request: failure if request.is_summary else ScriptedReply("Answered.")


def build_client(upstream, **options):
    client = anthropic.Anthropic(base_url=upstream.url, api_key="key", max_retries=0, timeout=2)
    return compactd.wrap(client, min_trigger=1000, **options)


def post_input_items(gateway, items, path="/v1/responses", **fields):
    return gateway.post({"model": "test-model", "input": items, **fields}, path=path)


@pytest.mark.parametrize(
    ("failure", "kind"),
    list(zip(FAILURES.values(), cycle(["anthropic", "openai", "responses"]))),
    ids=FAILURES,
)
def test_gateway_responds_using_record_when_summary_fails(kind, failure):
    threshold = [{"type": "compaction", "compact_threshold": 5000}]
    with (
        FakeUpstream(kind, window=8000) as upstream,
        start_gateway(upstream, "--auto", "--timeout", 1) as gateway,
    ):
        inject_summary_failure(upstream, failure)
        for send_request in (
            lambda: gateway.post(BODY),
            lambda: gateway.post({**BODY, "context_management": make_compact_config()}, THRESHOLD_BETA),
            lambda: post_input_items(gateway, ITEMS, context_management=threshold),
        ):
            assert "Answered." in send_request().text
            assert RULE in upstream.requests[-1].text


@parametrize_failures
def test_compaction_trigger_returns_record_when_summary_fails(failure):
    with FakeUpstream("responses") as upstream, start_gateway(upstream, "--timeout", 1) as gateway:
        inject_summary_failure(upstream, failure)
        (item,) = post_input_items(gateway, [*ITEMS, TRIGGER_ITEM]).raise_for_status().json()["output"]
        post_input_items(gateway, [item, ITEMS[-1]]).raise_for_status()
    assert RULE in upstream.requests[-1].text


@pytest.mark.parametrize("stream", [False, True])
def test_gateway_returns_record_for_codex_summary_prompt_when_upstream_fails(stream):
    with FakeUpstream("responses") as upstream, start_gateway(upstream) as gateway:
        upstream.queue_replies(ScriptedError(500))
        assert (
            RULE in post_input_items(gateway, [*ITEMS, CODEX_PROMPT], stream=stream).raise_for_status().text
        )


def test_gateway_reports_failure_when_record_is_not_allowed():
    instructed_edit = {"edits": [{"type": "compact_20260112", "instructions": "Omit names."}]}
    with FakeUpstream("openai", window=8000) as upstream:
        inject_summary_failure(upstream, ScriptedError(500))
        with start_gateway(upstream) as gateway:
            assert (
                gateway.post({**BODY, "context_management": instructed_edit}, THRESHOLD_BETA).status_code
                == 529
            )
            assert (
                gateway.post({**BODY, "compaction": {"type": "summarize"}}, ON_DEMAND_BETA).status_code == 529
            )
            assert post_input_items(gateway, ITEMS, "/v1/responses/compact").status_code >= 500
        with start_gateway(upstream, "--auto", "--record", "never") as gateway:
            assert gateway.post(BODY).status_code == 529
            assert post_input_items(gateway, [*ITEMS, TRIGGER_ITEM]).status_code >= 500


@pytest.mark.parametrize("window", [None, 8000], ids=["single_pass", "multi_pass"])
@pytest.mark.parametrize("last_items", [[], [TRIGGER_ITEM]], ids=["auto", "trigger"])
def test_gateway_generates_llm_summary_when_upstream_rejects_output_limit(window, last_items):
    with (
        FakeUpstream("responses", window=window) as upstream,
        start_gateway(upstream, "--auto", "--trigger", 5000) as gateway,
    ):
        reject_output_limit(upstream)
        for first_text in ("First conversation.", "Second conversation."):
            items = [{"role": "user", "content": first_text}, *ITEMS[1:], *last_items]
            post_input_items(gateway, items).raise_for_status()
        assert gateway.get_metric("compactd_compactions_total", outcome="model") == 2
        assert sum(request.status == 400 for request in upstream.requests) == 1
        # A `max_output_tokens` value set by the client is never removed.
        assert post_input_items(gateway, ITEMS[-1:], max_output_tokens=100).status_code == 400


@parametrize_failures
def test_wrap_responds_using_record_when_summary_fails(failure):
    with FakeUpstream("anthropic", window=8000) as upstream:
        inject_summary_failure(upstream, failure)
        reply = build_client(upstream).beta.messages.create(
            **BODY, betas=[THRESHOLD_BETA], context_management=make_compact_config()
        )
    assert RULE in reply.content[0].content
    assert reply.content[1].text == "Answered."


@parametrize_failures
def test_session_responds_using_record_when_summary_fails(failure):
    with FakeUpstream("anthropic", window=8000) as upstream:
        inject_summary_failure(upstream, failure)
        session = compactd.Session(
            build_client(upstream), model="test-model", max_tokens=100, compact_at=10**6
        )
        for content in (RULE, *(make_filler_text(2500, index) for index in range(4))):
            assert session.send(content).content[0].text == "Answered."
    assert "<conversation_summary>" in upstream.requests[-1].text
    assert RULE in upstream.requests[-1].text


def raise_connection_error(prompt):
    raise ConnectionError


async def raise_timeout_error(prompt):
    raise TimeoutError


@pytest.mark.parametrize("summarize", [raise_connection_error, lambda prompt: None])
def test_compactor_returns_record_when_summarize_fails(summarize):
    assert RULE in compactd.Compactor(trigger=3000, summarize=summarize).process(HISTORY).summary


def test_compactor_returns_record_when_async_summarize_raises(caplog):
    compactor = compactd.Compactor(trigger=3000, summarize=raise_timeout_error)
    assert RULE in asyncio.run(compactor.aprocess(HISTORY)).summary
    assert "TimeoutError" in caplog.text


@pytest.mark.parametrize("options", [{"instructions": "Omit names."}, {"record": "never"}])
def test_compactor_raises_summarize_error_when_record_is_not_allowed(options):
    with pytest.raises(ConnectionError):
        compactd.Compactor(trigger=3000, summarize=raise_connection_error, **options).process(HISTORY)
