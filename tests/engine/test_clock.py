"""Tests for cache expiry in the engine, with a fake `Services.clock`."""

import json

import pytest

from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import Caller
from compactd.engine import dispatch
from compactd.engine.clock import Clock
from compactd.engine.context import Services
from compactd.engine.effects import Fetch, FetchResponse
from compactd.engine.events import FlowEvent
from compactd.engine.policy import Policy
from compactd.runtime.drivers import ignore_event, run_flow
from compactd.upstreams.factory import create_upstream
from compactd.upstreams.servers.openai import OpenAIServer
from tests.support.messages import make_text_block, make_user_message

REQUEST_BODY = {"model": "test-model", "max_tokens": 100, "messages": [make_user_message("Hello.")]}
REPLY_BODY = {"content": [make_text_block("Hi.")], "usage": {"input_tokens": 9, "output_tokens": 2}}


class FakeTime:
    def __init__(self):
        self.seconds = 1000.0
        self.clock = Clock(self.get_seconds, self.get_seconds)

    def get_seconds(self):
        return self.seconds


@pytest.fixture
def fake_time():
    return FakeTime()


@pytest.fixture
def services(fake_time):
    return Services(
        Policy(), create_upstream("http://upstream.invalid", "anthropic", fake_time.clock), fake_time.clock
    )


def run_turn(services):
    """Run one turn without I/O, and return how many times it requested the model's window."""
    window_requests = []

    def fetch_response(effect):
        if effect.body is None:
            window_requests.append(effect)
        return FetchResponse(
            200, {}, json.dumps(REPLY_BODY if effect.body else {"max_input_tokens": 8000}).encode()
        )

    request = MessagesApi().parse_request(REQUEST_BODY, Caller())
    run_flow(dispatch.handle_request(services, request), {Fetch: fetch_response, FlowEvent: ignore_event})
    return len(window_requests)


@pytest.mark.parametrize(("elapsed_seconds", "expected_request_count"), [(59, 0), (60, 1)])
def test_window_cache_expires_listed_value_after_one_minute(
    services, fake_time, elapsed_seconds, expected_request_count
):
    assert run_turn(services) == 1
    fake_time.seconds += elapsed_seconds
    assert run_turn(services) == expected_request_count


@pytest.mark.parametrize(("elapsed_seconds", "expected_tokens"), [(3599, 4000), (3600, 8000)])
def test_window_cache_expires_inferred_value_after_one_hour(
    services, fake_time, elapsed_seconds, expected_tokens
):
    run_turn(services)
    window = services.get_model_stats("test-model").window
    window.record_window(4000)
    fake_time.seconds += elapsed_seconds
    assert window.resolve_window(None) == expected_tokens


@pytest.mark.parametrize(("elapsed_seconds", "is_expired"), [(59, False), (60, True)])
def test_fetch_profile_refetches_after_one_minute(fake_time, elapsed_seconds, is_expired):
    server = OpenAIServer("http://upstream.invalid/v1", fake_time.clock, has_passthrough=False)
    requested_urls = []

    def fetch_model_list(effect):
        requested_urls.append(effect.url)
        return FetchResponse(
            200, {}, json.dumps({"data": [{"id": "test-model", "owned_by": "vllm"}]}).encode()
        )

    run_flow(server.fetch_profile("test-model", Caller()), {Fetch: fetch_model_list})
    requested_urls.clear()
    fake_time.seconds += elapsed_seconds
    run_flow(server.fetch_profile("test-model", Caller()), {Fetch: fetch_model_list})
    assert bool(requested_urls) == is_expired
