"""Compaction triggers, background summaries, overflow recovery and undo in `Session` and `AsyncSession`."""

import threading

import anthropic
import httpx2
import pytest

import compactd
from tests.sdk.support import (
    ON_DEMAND_BETA,
    TOOLS,
    SdkFactory,
    block_summary_responses,
    get_compaction_block,
    get_summary_requests,
    make_filler_text,
    make_tool_result,
    set_summary_reply,
)
from tests.support.fake_upstream import FakeUpstream, ScriptedError, ScriptedReply
from tests.support.gateway import start_gateway, wait_until


def send_turns(session, turn_count, start=0, words=100):
    for number in range(start, start + turn_count):
        session.send(make_filler_text(number, words))
        session.wait()


def test_send_does_not_block_on_background_summary(upstream, sdk_factory, client):
    release_event = block_summary_responses(upstream)
    reports = []
    session = sdk_factory.make_session(client, compact_at=1000, keep_turns=2, on_compaction=reports.append)
    for number in range(4):
        session.send(make_filler_text(number, 200))
    wait_until(lambda: get_summary_requests(upstream))
    for number in range(4, 7):
        session.send(make_filler_text(number, 200))
    messages_before = session.messages
    assert len(messages_before) == 14
    assert not session.wait(0)
    release_event.set()
    session.wait()
    assert session.messages[1:] == messages_before[4:]
    assert len(get_summary_requests(upstream)) == 1
    (report,) = reports
    assert report.summary == get_compaction_block(session.messages)["content"]
    assert report.tokens_before == upstream.requests[-1].prompt_tokens + 1 > report.tokens_after
    session.send("Next")
    assert "Held." in upstream.requests[-1].text


def test_undo_discards_running_summary_but_counts_usage(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, compact_at=1500, keep_turns=1)
    send_turns(session, 2)
    session.compact()
    release_event = block_summary_responses(upstream)
    send_turns(session, 1, words=600)
    session.send(make_filler_text(9, 600))
    wait_until(lambda: len(get_summary_requests(upstream)) == 2)
    assert session.undo()
    release_event.set()
    session.wait()
    assert len(session.messages) == 8
    assert not get_compaction_block(session.messages)
    assert session.usage.input_tokens == sum(request.prompt_tokens for request in upstream.requests)


def test_session_defaults_compact_at_to_fraction_of_window(upstream, sdk_factory, client):
    upstream.window = 4000
    session = sdk_factory.make_session(client)
    send_turns(session, 25)
    turn_requests = [request for request in upstream.requests if not request.is_summary]
    assert get_summary_requests(upstream)
    assert {request.status for request in upstream.requests} == {200}
    assert 2200 < max(request.prompt_tokens for request in turn_requests) < 2700


def test_session_compares_compact_at_with_reported_usage_when_window_is_unknown(
    upstream, sdk_factory, client
):
    session = sdk_factory.make_session(client)
    upstream.queue_replies(
        ScriptedReply("ok"),
        ScriptedReply("ok"),
        ScriptedReply("ok", usage=(9_000, 10, 90_000)),
        ScriptedReply("ok", usage=(9_000, 10, 92_000)),
    )
    send_turns(session, 3)
    assert not get_summary_requests(upstream)
    send_turns(session, 1)
    assert get_compaction_block(session.messages)


@pytest.mark.parametrize("token_count", [10, 1000])
def test_session_compacts_when_reported_usage_is_constant(upstream, sdk_factory, client, token_count):
    upstream.reply_factory = lambda request: ScriptedReply("So.", usage=(token_count, 5, 0))
    reports = []
    send_turns(sdk_factory.make_session(client, compact_at=2000, on_compaction=reports.append), 20)
    assert reports
    assert 2000 <= reports[0].tokens_before < 2500


def test_background_summary_respects_keep_turns(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, compact_at=100, keep_turns=2)
    send_turns(session, 2)
    assert not get_summary_requests(upstream)
    send_turns(session, 1, start=2)
    assert [message["content"] for message in session.messages[1::2]] == [
        make_filler_text(1),
        make_filler_text(2),
    ]


def test_session_avoids_repeated_compaction_when_compact_at_is_below_budget(upstream, sdk_factory):
    reports = []
    client = compactd.wrap(sdk_factory.make_client(upstream.url))
    session = sdk_factory.make_session(client, compact_at=3000, on_compaction=reports.append)
    for turn in range(40):
        session.send(
            " ".join(f"Always keep file_{turn}_{index}.py under {index} lines." for index in range(15))
        )
        session.wait()
    assert reports
    assert all(report.tokens_after < 2000 for report in reports)


def test_summary_retry_increases_max_tokens_after_truncation(upstream, sdk_factory, client):
    truncated_reply = ScriptedReply("Half a sen", stop_reason="max_tokens")
    upstream.reply_factory = lambda request: (
        truncated_reply if request.is_summary and request.body["max_tokens"] < 1000 else ScriptedReply("So.")
    )
    session = sdk_factory.make_session(client, compact_at=600)
    send_turns(session, 10)
    assert get_compaction_block(session.messages)
    assert [request.body["max_tokens"] for request in get_summary_requests(upstream)[:2]] == [512, 8192]


def test_compact_keeps_history_and_suggests_wrap_when_upstream_ignores_parameter(
    upstream, sdk_factory, caplog
):
    upstream.extra_fields = {"compaction"}
    upstream.api.handle_discovery_request = lambda *_: None
    upstream.api.check_compaction_blocks = lambda *_: None
    session = sdk_factory.make_session(sdk_factory.make_client(upstream.url))
    send_turns(session, 3)
    assert not session.compact()
    assert len(session.messages) == 6
    assert "compactd.wrap" in caplog.text


def test_send_succeeds_when_models_api_returns_invalid_json(upstream):
    class InvalidJsonTransport(httpx2.HTTPTransport):
        def handle_request(self, request):
            if request.method == "GET":
                return httpx2.Response(200, content=b'{"id', headers={"content-type": "application/json"})
            return super().handle_request(request)

    client = SdkFactory().make_client(
        upstream.url, http_client=httpx2.Client(transport=InvalidJsonTransport())
    )
    assert SdkFactory().make_session(client).send("Hello").stop_reason == "end_turn"


def test_send_waits_for_running_summary_when_turn_exceeds_window(upstream, sdk_factory, client):
    upstream.window = 3000
    release_event = block_summary_responses(upstream)
    session = sdk_factory.make_session(client, compact_at=1500, keep_turns=0)
    session.send(make_filler_text(0, 1300))
    wait_until(lambda: get_summary_requests(upstream))
    threading.Timer(0.1, release_event.set).start()
    session.send(make_filler_text(1, 1300))
    assert "Held." in upstream.requests[2].text
    assert {request.status for request in upstream.requests} == {200}


@pytest.mark.parametrize("streamed", [False, True])
def test_send_compacts_and_retries_with_complete_message_on_overflow(upstream, sdk_factory, client, streamed):
    upstream.window = 3000
    upstream.publish_window = False
    session = sdk_factory.make_session(client)
    send_turns(session, 3, words=600)
    if streamed:
        with session.stream(make_filler_text(9, 1200)) as stream:
            stream.until_done()
    else:
        session.send(make_filler_text(9, 1200))
    session.wait()
    assert any(
        make_filler_text(9, 1200) in request.text and request.status == 200 and not request.is_summary
        for request in upstream.requests
    )
    assert get_compaction_block(session.messages)


def test_send_requests_no_summary_when_message_exceeds_window(upstream, sdk_factory, client):
    upstream.window = 3000
    session = sdk_factory.make_session(client)
    send_turns(session, 3)
    messages_before = session.messages
    with pytest.raises(anthropic.BadRequestError, match="too long"):
        session.send(make_filler_text(9, 5000))
    assert session.messages == messages_before
    assert not get_summary_requests(upstream)


@pytest.mark.parametrize(
    "summary_failure", [ScriptedReply("Half a sen", stop_reason="max_tokens"), ScriptedError(500)]
)
def test_session_retries_failed_summary_with_backoff(upstream, sdk_factory, client, summary_failure):
    set_summary_reply(upstream, summary_failure)
    session = sdk_factory.make_session(client, compact_at=300)
    send_turns(session, 12)
    assert len(get_summary_requests(upstream)) == 2
    assert len(session.messages) == 24
    set_summary_reply(upstream, ScriptedReply("<summary>At last.</summary>"))
    send_turns(session, 4)
    assert get_compaction_block(session.messages)


def test_compact_returns_falsy_on_blank_summary_and_raises_on_error(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client)
    assert not session.compact()
    send_turns(session, 3)
    messages_before = session.messages
    upstream.queue_replies(ScriptedReply(" "), ScriptedError(500))
    assert not session.compact()
    with pytest.raises(anthropic.APIStatusError, match="compaction_unavailable"):
        session.compact()
    assert session.messages == messages_before
    assert not session.undo()


def test_session_skips_summary_when_token_savings_are_small(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, system=make_filler_text(0, 3000), compact_at=2000)
    send_turns(session, 8, words=5)
    assert not get_summary_requests(upstream)


def test_summary_request_omits_incompatible_options(upstream, sdk_factory, client):
    options = {"stop_sequences": ["END"], "tool_choice": {"type": "any"}, "system": "Be brief."}
    session = sdk_factory.make_session(client, tools=TOOLS, keep_turns=0, max_tokens=5, **options)
    send_turns(session, 1)
    assert session.compact("Keep only numbers.").summary == "Summary so far."
    turn_request, summary_request = upstream.requests
    assert "Keep only numbers." in summary_request.text
    assert summary_request.body["max_tokens"] > 1000
    assert [summary_request.body[key] for key in ("system", "tools")] == [
        turn_request.body[key] for key in ("system", "tools")
    ]


def test_session_compacts_tool_loop_between_rounds(upstream, sdk_factory, client):
    upstream.binds_thinking = True
    tool_call_reply = ScriptedReply(thinking="Next", tool_calls=[("look", {})])
    upstream.reply_factory = lambda request: (
        ScriptedReply("<summary>Looked.</summary>") if request.is_summary else tool_call_reply
    )
    session = sdk_factory.make_session(client, tools=TOOLS, compact_at=1200, thinking={"type": "adaptive"})
    session.send("Look at everything")
    for number in range(20):
        session.send([make_tool_result(call, make_filler_text(number)) for call in session.pending_calls])
        session.wait()
    assert len(get_summary_requests(upstream)) > 1
    assert len(session.messages) < 20
    assert len(session.pending_calls) == 1


def test_session_resends_system_messages_once_in_order_after_compaction(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, keep_turns=1)
    session.send("One", system_message={"content": "Use French.", "output_config": {"effort": "low"}})
    session.send("Two", system_message={"content": "Just now, shout.", "clear_at": "next_user_message"})
    session.send("Three", system_message="Use German after all.")
    for _ in range(2):
        session.compact()
        session = sdk_factory.restore_session(client, session.snapshot())
        session.send("Next")
        resent_message = upstream.requests[-1].body["messages"][-1]
        assert [block["text"] for block in resent_message["content"]] == [
            "Use French.",
            "Use German after all.",
        ]
        assert (resent_message["role"], resent_message["output_config"]) == ("system", {"effort": "low"})
        session.send("And on")
        assert upstream.requests[-1].body["messages"][-1]["role"] == "user"


def test_compact_preserves_tool_changes(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, tools=TOOLS, keep_turns=0)
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "look"}}
    session.send("One", system_message=[removal])
    session.compact()
    session.send("Two")
    assert upstream.requests[-1].body["messages"][-1] == {"role": "system", "content": [removal]}


def test_undo_reverts_one_compaction_and_keeps_later_turns(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, keep_turns=1)
    send_turns(session, 3)
    session.compact()
    first_block = get_compaction_block(session.messages)
    send_turns(session, 2, start=3)
    session.compact()
    send_turns(session, 1, start=5)
    assert session.undo()
    assert get_compaction_block(session.messages) == first_block
    assert len(session.messages) == 9
    assert session.undo()
    assert not session.undo()
    assert [message["content"] for message in session.messages[::2]] == list(map(make_filler_text, range(6)))


def test_close_does_not_wait_for_running_summary(upstream, sdk_factory, client):
    block_summary_responses(upstream)
    with sdk_factory.make_session(client, compact_at=100, keep_turns=0) as session:
        session.send(make_filler_text(0))
        wait_until(lambda: get_summary_requests(upstream))
    assert len(session.messages) == 2


def test_compact_succeeds_when_on_compaction_raises(sdk_factory, client, caplog):
    session = sdk_factory.make_session(client, keep_turns=0, on_compaction=lambda report: 1 / 0)
    send_turns(session, 1)
    assert session.compact()
    assert "on_compaction raised" in caplog.text


def test_send_suggests_wrap_when_model_lacks_compaction(upstream, sdk_factory):
    with pytest.raises(compactd.CompactionUnsupported, match=r"compactd\.wrap"):
        sdk_factory.make_session(sdk_factory.make_client(upstream.url)).send("Hello")
    assert upstream.requests == []


def test_session_suggests_wrap_when_upstream_rejects_parameter(upstream, sdk_factory):
    upstream.api.handle_discovery_request = lambda *_: None
    session = sdk_factory.make_session(sdk_factory.make_client(upstream.url), compact_at=100, keep_turns=0)
    send_turns(session, 1)
    for operation in (lambda: session.send("More"), session.compact):
        with pytest.raises(compactd.CompactionUnsupported, match=r"compactd\.wrap"):
            operation()
    assert len(session.messages) == 2


def test_session_uses_native_upstream_compaction_unchanged(upstream, sdk_factory):
    """Configure the fake upstream to accept `compaction` and return a natively signed block."""
    block = upstream.make_signed_block("Their summary.")
    build_response = upstream.api.build_response
    check_compaction_blocks = upstream.api.check_compaction_blocks
    upstream.extra_fields = {"compaction"}
    upstream.api.handle_discovery_request = lambda *_: None
    upstream.api.check_compaction_blocks = lambda messages, blocks, betas: (
        get_compaction_block(messages) and check_compaction_blocks(messages, blocks, betas)
    )
    summary = {"content": [block], "stop_reason": "compaction"}
    upstream.api.build_response = lambda request, reply: (
        build_response(request, reply) | (summary if "compaction" in request.body else {})
    )
    session = sdk_factory.make_session(sdk_factory.make_client(upstream.url), compact_at=400, keep_turns=1)
    send_turns(session, 4)
    assert get_compaction_block(session.messages) == block
    assert {request.status for request in upstream.requests} == {200}
    assert upstream.requests[-1].headers["anthropic-beta"] == ON_DEMAND_BETA


@pytest.fixture(scope="module")
def gateway():
    with (
        FakeUpstream("openai", window=3000) as chat_upstream,
        start_gateway(chat_upstream, "--budget", 300) as running_gateway,
    ):
        yield running_gateway


def test_session_compacts_through_gateway_from_block_with_different_signing_key(gateway, sdk_factory, client):
    local_session = sdk_factory.make_session(client, keep_turns=0)
    local_session.send("The password hint is heliotrope.")
    local_session.compact()
    session = sdk_factory.restore_session(sdk_factory.make_client(gateway.url), local_session.snapshot())
    send_turns(session, 20)
    assert len(session.messages) < 30
    assert "heliotrope" in get_compaction_block(session.messages)["content"]


def test_send_reverts_summaries_when_turn_still_overflows(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client)
    send_turns(session, 5)
    messages_before = session.messages
    upstream.reply_factory = lambda request: (
        ScriptedReply("<summary>So.</summary>") if request.is_summary else ScriptedError(413)
    )
    with pytest.raises(anthropic.APIStatusError, match="413"):
        session.send("A paste that is too large")
    assert len(get_summary_requests(upstream)) == 2
    assert session.messages == messages_before


def test_session_skips_summary_when_system_prompt_nearly_fills_window(upstream, sdk_factory, client):
    upstream.window = 4000
    session = sdk_factory.make_session(client, system=make_filler_text(0, 2400), max_tokens=2000)
    send_turns(session, 6, words=5)
    assert not get_summary_requests(upstream)
