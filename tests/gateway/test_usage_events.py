"""Tests that each upstream call emits exactly one `UsageEvent`, using an in-process gateway."""

from contextlib import ExitStack

import pytest
from starlette.testclient import TestClient

from compactd import Usage
from compactd.engine.events import UsageEvent
from compactd.gateway import create_app
from compactd.gateway.monitoring import Metrics
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import THRESHOLD_BETA, wait_until
from tests.support.messages import make_compact_config, make_dialogue, make_tool, make_user_message

SHORT_HISTORY = [make_user_message("Hello.")]
LONG_HISTORY = [*make_dialogue(40, 400), make_user_message("Continue.")]
RECALL_CALL = ("recall_conversation", {"query": "question-3"})


@pytest.fixture
def captured_events(monkeypatch):
    """Return a list that collects the usage events that the gateway's metrics receive."""
    usage_events = []
    record_event = Metrics.record_event

    def capture_event(metrics, event, previous_events):
        if isinstance(event, UsageEvent):
            usage_events.append(event)
        record_event(metrics, event, previous_events)

    monkeypatch.setattr(Metrics, "record_event", capture_event)
    return usage_events


@pytest.fixture(params=["anthropic", "openai", "responses"])
def upstream(request):
    with FakeUpstream(request.param, 64_000) as fake_upstream:
        yield fake_upstream


@pytest.fixture
def client_factory():
    with ExitStack() as stack:

        def start_gateway_client(upstream, **options):
            app = create_app(upstream=upstream.url, api=upstream.kind, **options)
            return stack.enter_context(TestClient(app, base_url="http://127.0.0.1"))

        yield start_gateway_client


def send_turn(client, messages, streamed, **fields):
    """Send a Messages request, and return its request ID."""
    body = {"model": "test-model", "max_tokens": 200, "messages": messages, "stream": streamed, **fields}
    response = client.post("/v1/messages", json=body, headers={"anthropic-beta": THRESHOLD_BETA})
    assert response.status_code == 200, response.text
    return response.headers["request-id"]


def get_event_purposes(events):
    return [event.purpose for event in events]


def test_gateway_emits_turn_event_with_reported_usage(client_factory, upstream, captured_events, streamed):
    upstream.queue_replies(ScriptedReply("Hi.", usage=(15, 7, 60)))
    request_id = send_turn(client_factory(upstream), SHORT_HISTORY, streamed)
    expected_usage = Usage(input_tokens=15, output_tokens=7, cache_read_input_tokens=60)
    assert captured_events == [UsageEvent(request_id, "test-model", "turn", expected_usage)]


def test_gateway_emits_usage_event_for_each_summary_pass(client_factory, captured_events, streamed):
    with FakeUpstream("anthropic", 8000) as upstream:
        request_id = send_turn(client_factory(upstream, auto=True), LONG_HISTORY, streamed)
    pass_count = len(upstream.requests) - 1
    assert pass_count > 1
    assert get_event_purposes(captured_events) == ["summarization"] * pass_count + ["turn"]
    assert {event.request_id for event in captured_events} == {request_id}


def test_summarization_event_names_summary_model(client_factory, upstream, captured_events, streamed):
    client = client_factory(upstream, summary_model="small-model", min_trigger=1000)
    send_turn(client, LONG_HISTORY, streamed, context_management=make_compact_config(8000))
    assert [(event.purpose, event.model) for event in captured_events] == [
        ("summarization", "small-model"),
        ("turn", "test-model"),
    ]
    assert len(upstream.requests) == 2


def test_background_summary_event_has_id_of_originating_request(
    client_factory, upstream, captured_events, streamed
):
    client = client_factory(upstream, ahead=True, min_trigger=1000)
    request_id = send_turn(client, LONG_HISTORY, streamed, context_management=make_compact_config(19_000))
    wait_until(lambda: len(captured_events) == 2)
    assert sorted(get_event_purposes(captured_events)) == ["summarization", "turn"]
    assert {event.request_id for event in captured_events} == {request_id}
    assert 'compactd_wait_seconds_count{kind="threshold"}' not in client.get("/metrics").text


def test_recall_emits_event_for_each_round(client_factory, upstream, captured_events, streamed):
    client = client_factory(upstream, auto=True, summarizer="extractive", trigger=6000)
    upstream.queue_replies(
        ScriptedReply(tool_calls=[RECALL_CALL], usage=(3000, 1)),
        ScriptedReply(tool_calls=[RECALL_CALL], usage=(3500, 20)),
        ScriptedReply("Found it.", usage=(4000, 300)),
    )
    send_turn(client, LONG_HISTORY, streamed, tools=[make_tool("lookup")])
    assert [(event.purpose, event.usage.output_tokens) for event in captured_events] == [
        ("turn", 1),
        ("recall_round", 20),
        ("recall_round", 300),
    ]
    # The client receives the last round's usage, so the metric counts only the first two.
    assert 'compactd_recall_tokens_total{type="output"} 21.0' in client.get("/metrics").text


def test_truncation_check_emits_events_for_probes_and_discarded_call(
    client_factory, captured_events, streamed
):
    with FakeUpstream("openai", 4096, flavor="truncating") as upstream:
        send_turn(client_factory(upstream, auto=True), LONG_HISTORY, streamed)
    assert get_event_purposes(captured_events)[:3] == ["truncation_probe", "truncation_probe", "discarded"]
    assert len(captured_events) == len(upstream.requests)


def test_gateway_emits_discarded_event_on_upstream_disconnect(client_factory, captured_events):
    with FakeUpstream("anthropic") as upstream:
        upstream.queue_replies(ScriptedReply("A truncated reply.", disconnects=True))
        send_turn(client_factory(upstream), SHORT_HISTORY, streamed=True)
    assert get_event_purposes(captured_events) == ["discarded"]
