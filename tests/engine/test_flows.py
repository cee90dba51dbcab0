"""Tests for the order of effects in engine flows. Each test supplies the effect results manually."""

import json
from dataclasses import replace

import pytest

from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import Caller, ClientRequest, ModelRequest
from compactd.engine import dispatch
from compactd.engine.context import Services
from compactd.engine.effects import AcquireLease, Fetch, FetchResponse, GetCacheEntries, PutCacheEntry, Sleep
from compactd.engine.events import CompactionFinishedEvent, FlowEvent
from compactd.engine.policy import Policy
from compactd.engine.summary.entries import InUseEntry, RunningEntry
from compactd.history.compaction_blocks import render_leading_block
from compactd.history.messages import extract_text
from compactd.history.token_estimates import estimate_request_size
from compactd.runtime.drivers import run_flow
from compactd.upstreams.factory import create_upstream
from tests.support.messages import make_dialogue, make_user_message

AUTO_POLICY = Policy(auto=True, recall=False, window=8000)
LONG_BODY = {"model": "m", "max_tokens": 100, "messages": [*make_dialogue(21, 300), make_user_message("Hi")]}


class ManualDriver:
    """Run a flow one effect at a time, and collect its events in `events`."""

    def __init__(self, request, policy=AUTO_POLICY):
        self.flow = dispatch.handle_request(
            Services(policy, create_upstream("http://model", "anthropic")), request
        )
        self.events = []

    def resume_flow(self, result=None):
        """Send `result` to the flow, and return its next effect or its return value."""
        try:
            effect = self.flow.send(result)
            while isinstance(effect, FlowEvent):
                self.events.append(effect)
                effect = self.flow.send(None)
        except StopIteration as stop:
            return stop.value
        return effect

    def complete_window_lookup(self):
        assert self.resume_flow().url == "http://model/v1/models/m"
        return self.resume_flow(FetchResponse(200, {}, b'{"max_input_tokens": 8000}'))


def make_reply_response(text):
    message = {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn", "usage": {}}
    return FetchResponse(200, {}, json.dumps(message).encode())


def test_handle_request_fetches_window_before_model_request():
    driver = ManualDriver(MessagesApi().parse_request(LONG_BODY, Caller()), Policy())
    assert driver.complete_window_lookup().body == LONG_BODY
    assert extract_text(driver.resume_flow(make_reply_response("Hello.")).body["content"]) == "Hello."


def test_auto_acquires_lease_and_caches_summary_before_model_request():
    driver = ManualDriver(MessagesApi().parse_request(LONG_BODY, Caller()))
    assert isinstance(driver.complete_window_lookup(), GetCacheEntries)
    lease_effect = driver.resume_flow([])
    assert isinstance(lease_effect, AcquireLease)
    assert "<summary>" in extract_text(driver.resume_flow(True).body["messages"][-1]["content"])
    put_effect = driver.resume_flow(make_reply_response("<summary>Questions were answered.</summary>"))
    assert isinstance(put_effect, PutCacheEntry)
    assert (put_effect.entry.key, type(put_effect.entry)) == (lease_effect.key, InUseEntry)
    summary_message, *retained = driver.resume_flow().body["messages"]
    assert "Questions were answered." in extract_text(summary_message["content"])
    assert retained == LONG_BODY["messages"][-len(retained) :]
    assert extract_text(driver.resume_flow(make_reply_response("Hello.")).body["content"]) == "Hello."
    assert [
        (event.kind, event.outcome) for event in driver.events if isinstance(event, CompactionFinishedEvent)
    ] == [("auto", "model")]


def test_auto_polls_cache_when_lease_is_unavailable():
    driver = ManualDriver(MessagesApi().parse_request(LONG_BODY, Caller()))
    driver.complete_window_lookup()
    key = driver.resume_flow([]).key
    assert driver.resume_flow(False) == GetCacheEntries([key])
    assert isinstance(driver.resume_flow([RunningEntry(key)]), Sleep)
    assert driver.resume_flow() == GetCacheEntries([key])
    request = driver.resume_flow([InUseEntry(key, "The winner's summary.")])
    assert "The winner's summary." in extract_text(request.body["messages"][0]["content"])


class LinesApi:
    """A client API whose body is `{"lines": [...]}`, to verify that the engine reads only `view`."""

    def parse_request(self, body, caller):
        roles = ("user", "assistant")
        messages = [{"role": roles[index % 2], "content": line} for index, line in enumerate(body["lines"])]
        return ClientRequest(self, body, {"model": "m", "max_tokens": 100, "messages": messages}, caller)

    def splice_request(self, request, splice, model, count):
        view = {**request.view, "messages": render_leading_block(splice.build_messages(request.history))}
        lines = [*filter(None, [splice.summary]), *request.body["lines"][splice.start : splice.end]]
        return ModelRequest(self, {"lines": lines}, view, estimate_request_size(view), request.caller)

    def set_max_tokens(self, request, max_tokens):
        return replace(request, view={**request.view, "max_tokens": max_tokens})

    def write_reply(self, request, reply, extras):
        return {"line": extract_text(reply["content"])}


def test_auto_compacts_request_of_custom_client_api():
    lines = [extract_text(message["content"]) for message in LONG_BODY["messages"]]
    policy = Policy(auto=True, recall=False, summarizer="extractive")
    driver = ManualDriver(LinesApi().parse_request({"lines": lines}, Caller()), policy)
    driver.complete_window_lookup()
    driver.resume_flow([])
    assert "Conversation record" in extract_text(driver.resume_flow().body["messages"][0]["content"])
    assert driver.resume_flow(make_reply_response("Hello.")).body == {"line": "Hello."}


def test_run_flow_raises_uncatchable_error_for_unhandled_effect():
    def catch_all_exceptions():
        try:
            yield Sleep(1)
        except Exception:
            return "swallowed"

    with pytest.raises(TypeError, match="Sleep"):
        run_flow(catch_all_exceptions(), {Fetch: print})
