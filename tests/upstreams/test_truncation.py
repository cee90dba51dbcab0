"""Tests detection of silent upstream truncation, including upstreams with unreliable token counts."""

import anthropic
import pytest

from tests.support.fake_upstream import FakeUpstream, ScriptedReply, make_default_reply
from tests.support.gateway import start_gateway, wait_until
from tests.support.messages import make_assistant_message, make_dialogue, make_filler_text, make_user_message

parametrize_stream = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def upstream_and_gateway():
    with (
        FakeUpstream("openai", flavor="truncating") as upstream,
        start_gateway(upstream, "--auto") as gateway,
    ):
        yield upstream, gateway


@pytest.fixture
def truncating_upstream(upstream_and_gateway, request):
    """Return an upstream with an unreported 4,096-token window and a request function for a unique model."""
    upstream, gateway = upstream_and_gateway
    upstream.window = 4096
    upstream.requests[:] = []
    upstream.reply_factory = lambda recorded_request: (
        ScriptedReply("truncated") if recorded_request.truncated else make_default_reply(recorded_request)
    )
    return upstream, lambda messages, stream: request_reply_text(gateway, messages, stream, request.node.name)


def request_reply_text(gateway, messages, stream, model="test-model"):
    request = {"model": model, "max_tokens": 200, "messages": messages}
    if not stream:
        return gateway.client.messages.create(**request).content[0].text
    with gateway.client.messages.stream(**request) as events:
        return events.get_final_text()


@parametrize_stream
def test_truncation_recovery_summarizes_complete_history_on_first_request(truncating_upstream, stream):
    upstream, request_reply_text = truncating_upstream
    history = [*make_dialogue(40, 400), make_user_message("Go on.")]
    assert request_reply_text(history, stream) == "ok"
    summarized_text = "".join(
        recorded_request.text
        for recorded_request in upstream.requests
        if recorded_request.is_summary and not recorded_request.truncated
    )
    assert all(f"question-{number} " in summarized_text + upstream.requests[-1].text for number in range(40))
    upstream.requests.clear()
    assert (
        request_reply_text([*history, *make_dialogue(20, 400)[1:], make_user_message("More.")], stream)
        == "ok"
    )
    assert not any(recorded_request.truncated for recorded_request in upstream.requests)


@parametrize_stream
def test_truncation_check_detects_single_dropped_message(truncating_upstream, stream):
    _, request_reply_text = truncating_upstream
    assert request_reply_text([make_user_message(make_filler_text(500))], stream) == "ok"
    assert (
        request_reply_text(
            [
                make_user_message(make_filler_text(9000)),
                make_assistant_message("Read."),
                make_user_message("Go on."),
            ],
            stream,
        )
        == "ok"
    )


@pytest.mark.parametrize(("stream", "window"), [(False, 4096), (False, 5500), (True, 4096), (True, 5000)])
def test_truncation_check_detects_gradual_growth_past_window(truncating_upstream, stream, window):
    upstream, request_reply_text = truncating_upstream
    upstream.window = window
    replies = []
    for turn_count in range(1, 14):
        history = [*make_dialogue(turn_count, 800), make_user_message("Go on.")]
        try:
            replies.append(request_reply_text(history, stream))
        except anthropic.APIStatusError as error:
            assert stream
            assert "Retry the request" in error.message
            replies.append(request_reply_text(history, stream))
    assert replies == ["ok"] * 13


@parametrize_stream
@pytest.mark.parametrize(("usage", "probe_count"), [((10, 5), 0), (False, 0), ((1500, 5), 1)])
def test_truncation_check_ignores_constant_or_missing_usage(truncating_upstream, stream, usage, probe_count):
    upstream, request_reply_text = truncating_upstream
    upstream.window = None
    upstream.reply_factory = lambda _: ScriptedReply("ok", usage=usage)
    for turn_count in (1, 20, 40, 80):
        assert (
            request_reply_text([*make_dialogue(turn_count, 400), make_user_message("Go on.")], stream) == "ok"
        )
    assert len(upstream.requests) == 4 + probe_count


@parametrize_stream
def test_truncation_check_ignores_usage_that_excludes_cached_tokens(truncating_upstream, stream):
    upstream, request_reply_text = truncating_upstream

    def report_uncached_usage(recorded_request):
        cached_tokens = max(
            (
                previous_request.prompt_tokens
                for previous_request in upstream.requests[:-1]
                if recorded_request.text.startswith(previous_request.text[:-9])
            ),
            default=0,
        )
        return ScriptedReply("ok", usage=(recorded_request.prompt_tokens - cached_tokens, 1))

    upstream.window = None
    upstream.reply_factory = report_uncached_usage
    for turn_count in range(20, 30):
        assert (
            request_reply_text([*make_dialogue(turn_count, 400), make_user_message("Go on.")], stream) == "ok"
        )
    assert len(upstream.requests) <= 14
    assert not any(recorded_request.is_summary for recorded_request in upstream.requests)


def test_truncation_check_does_not_buffer_stream_after_usage_is_verified(
    upstream_and_gateway, truncating_upstream
):
    _, gateway = upstream_and_gateway
    upstream, _ = truncating_upstream
    history = [*make_dialogue(12, 400), make_user_message("Go on.")]
    upstream.window = None
    for _ in range(2):
        request_reply_text(gateway, history, True, "steady")
    upstream.queue_replies(ScriptedReply("one two", chunk_delay=0.2))
    with gateway.client.messages.stream(model="steady", max_tokens=9, messages=history) as events:
        assert next(events.text_stream) == "one"
    wait_until(lambda: upstream.cancelled_count)


@parametrize_stream
@pytest.mark.parametrize("version", ["0.3", "0.4"])
def test_gateway_limits_prompt_to_lm_studio_loaded_context_length(upstream_and_gateway, stream, version):
    upstream, gateway = upstream_and_gateway
    upstream.window = 4096
    upstream.reply_factory = make_default_reply
    upstream.requests[:] = []
    upstream.api.lm_studio = version
    model = f"lm-{version}-{stream}"
    upstream.models = [model]
    try:
        assert (
            request_reply_text(gateway, [*make_dialogue(30, 400), make_user_message("Go on.")], stream, model)
            == "ok"
        )
        assert gateway.client.models.retrieve(model).max_input_tokens == 4096
    finally:
        upstream.api.lm_studio = None
    assert not any(recorded_request.truncated for recorded_request in upstream.requests)
