"""Behavior specific to `compactd.wrap`. The API contract is tested in tests/contract."""

import anthropic
import pytest

import compactd
from tests.sdk.support import MODEL, ON_DEMAND_BETA, SdkFactory, get_summary_requests, make_filler_text
from tests.support.fake_upstream import ScriptedError, ScriptedReply
from tests.support.gateway import THRESHOLD_BETA, wait_until

MESSAGE_REQUEST = {"model": MODEL, "max_tokens": 500, "messages": [{"role": "user", "content": "Hello"}]}
SUMMARY_REQUEST = {**MESSAGE_REQUEST, "compaction": {"type": "summarize"}, "betas": [ON_DEMAND_BETA]}


def test_wrap_returns_same_type_and_leaves_original_unchanged(upstream, sdk_factory):
    original = sdk_factory.make_client(upstream.url)
    wrapped = compactd.wrap(compactd.wrap(original))
    assert type(wrapped) is type(original)
    assert (len(original.middleware), len(wrapped.middleware)) == (0, 1)
    assert (
        sdk_factory.wrap_in_blocking_proxy(wrapped).beta.messages.create(**SUMMARY_REQUEST).stop_reason
        == "compaction"
    )
    with pytest.raises(anthropic.BadRequestError):
        sdk_factory.wrap_in_blocking_proxy(original).beta.messages.create(**SUMMARY_REQUEST)


def test_wrap_uses_key_and_headers_from_with_options(upstream, sdk_factory, client):
    derived_client = client.with_options(
        api_key="other", default_headers={"anthropic-beta": ON_DEMAND_BETA, "x-team": "a"}
    )
    sdk_factory.wrap_in_blocking_proxy(derived_client).beta.messages.create(
        **MESSAGE_REQUEST, compaction={"type": "summarize"}
    )
    headers = upstream.requests[0].headers
    assert (headers["authorization"], headers["x-team"]) == ("Bearer other", "a")
    assert "anthropic-beta" not in headers


def test_wrap_exposes_single_request_to_caller_middleware(upstream):
    stop_reasons = []

    def record_stop_reason(request, call_next):
        response = call_next(request)
        stop_reasons.append(response.parse().stop_reason)
        return response

    compactd.wrap(
        SdkFactory().make_client(upstream.url, middleware=[record_stop_reason])
    ).beta.messages.create(**SUMMARY_REQUEST)
    assert stop_reasons == ["compaction"]


def test_wrap_preserves_upstream_headers_in_raw_responses(upstream, sync_client):
    upstream.queue_replies(
        *[ScriptedReply("ok", headers={"request-id": "req_theirs", "anthropic-ratelimit-tokens-limit": "9"})]
        * 2
    )
    raw_response = sync_client.messages.with_raw_response.create(**MESSAGE_REQUEST)
    assert raw_response.headers["anthropic-ratelimit-tokens-limit"] == "9"
    assert raw_response.elapsed
    with sync_client.messages.with_streaming_response.create(**MESSAGE_REQUEST) as streaming_response:
        assert streaming_response.parse()._request_id == raw_response.request_id == "req_theirs"


def test_wrap_propagates_upstream_error_unchanged(upstream, sdk_factory, client):
    upstream.queue_replies(ScriptedError(401, "invalid x-api-key", headers={"request-id": "req_theirs"}))
    with pytest.raises(anthropic.AuthenticationError, match="invalid x-api-key") as raised:
        sdk_factory.wrap_in_blocking_proxy(client).messages.create(**MESSAGE_REQUEST)
    assert raised.value.request_id == "req_theirs"


@pytest.mark.parametrize("request_body", [MESSAGE_REQUEST, SUMMARY_REQUEST])
def test_wrap_raises_retryable_sdk_errors_on_timeout_and_disconnect(
    upstream, sdk_factory, client, request_body
):
    upstream.queue_replies(
        ScriptedReply("Late", delay=30),
        ScriptedReply("Half", disconnects=True),
        ScriptedReply("Half", disconnects=True),
    )
    with pytest.raises(anthropic.APITimeoutError):
        sdk_factory.wrap_in_blocking_proxy(client).beta.messages.create(**request_body, timeout=0.2)
    with pytest.raises(anthropic.APIConnectionError):
        sdk_factory.wrap_in_blocking_proxy(client).beta.messages.create(**request_body)
    assert (
        sdk_factory.wrap_in_blocking_proxy(client.with_options(max_retries=1))
        .beta.messages.create(**request_body)
        .content
    )


def test_wrap_reuses_summary_on_retry(upstream, sdk_factory):
    client = sdk_factory.wrap_in_blocking_proxy(
        compactd.wrap(sdk_factory.make_client(upstream.url, max_retries=2), min_trigger=500, budget=100)
    )
    overloaded_error = ScriptedError(529, headers={"retry-after-ms": "1"})
    upstream.queue_replies(
        ScriptedReply("<summary>Once.</summary>", usage=(1000, 100)), overloaded_error, overloaded_error
    )
    turns = [{"role": role, "content": make_filler_text(0, 500)} for role in ("user", "assistant")]
    reply = client.beta.messages.create(
        **{**MESSAGE_REQUEST, "messages": [*turns, *MESSAGE_REQUEST["messages"]]},
        betas=[THRESHOLD_BETA],
        context_management={
            "edits": [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 500}}]
        },
    )
    assert "Once." in reply.content[0].content
    assert reply.usage.iterations[0].input_tokens == 1000
    assert (len(get_summary_requests(upstream)), len(upstream.requests)) == (1, 4)


def test_wrap_closes_upstream_connection_on_stream_exit(upstream, sdk_factory, client):
    upstream.queue_replies(ScriptedReply("word " * 2000, chunk_delay=0.01))
    with sdk_factory.wrap_in_blocking_proxy(client).messages.stream(**MESSAGE_REQUEST) as stream:
        assert next(iter(stream.text_stream)) == "word"
    assert wait_until(lambda: upstream.cancelled_count) == 1


def test_count_tokens_sends_rendered_block_to_upstream(upstream, sync_client):
    block = sync_client.beta.messages.create(**SUMMARY_REQUEST).to_param()
    request = {"model": MODEL, "messages": [block], "betas": [ON_DEMAND_BETA]}
    counted_bodies = []
    assert 10 < sync_client.beta.messages.count_tokens(**request).input_tokens < 500
    upstream.api.handle_discovery_request = lambda http_request, body: (
        counted_bodies.append(body) or {"input_tokens": 12345}
    )
    assert sync_client.beta.messages.count_tokens(**request).input_tokens == 12345
    assert counted_bodies[0]["messages"][0]["content"][0]["type"] == "text"


def test_models_retrieve_preserves_upstream_metadata(upstream, sync_client):
    upstream.window = 9000
    model = sync_client.beta.models.retrieve("an-alias")
    assert model.capabilities.compaction.supported
    assert model.capabilities.image_input.supported
    assert (model.max_input_tokens, model.max_tokens) == (9000, 64000)


def test_wrap_forwards_other_endpoints(upstream, sync_client):
    with pytest.raises(anthropic.NotFoundError):
        sync_client.messages.batches.list()
    assert upstream.probe_paths == ["/v1/messages/batches"]


def test_wrap_rejects_invalid_option_and_client(upstream):
    with pytest.raises(ValueError, match=r"^summarizer: "):
        compactd.wrap(SdkFactory().make_client(upstream.url), summarizer="magic")
    with pytest.raises(TypeError, match="anthropic"):
        compactd.wrap(object())
