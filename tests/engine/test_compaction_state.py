"""Tests for `CompactionState` and its flows, with an in-memory cache and a function upstream."""

from dataclasses import FrozenInstanceError

import pytest

from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import Caller
from compactd.engine.clock import Clock
from compactd.engine.context import RequestContext, Services
from compactd.engine.conversation_cache import ConversationCache
from compactd.engine.effects import GetCacheEntries, Invoke, StartBackgroundJob
from compactd.engine.events import FlowEvent
from compactd.engine.modes.compaction_state import CompactionInputs, disable_recall, render_summary_messages
from compactd.engine.modes.prefix_compaction import (
    compact_prefix,
    load_compaction_state,
    replan_after_overflow,
    start_background_summary,
)
from compactd.engine.policy import Policy
from compactd.engine.recall.service import Recall
from compactd.engine.summary.entries import FailedEntry, InUseEntry, ReadyEntry
from compactd.history.messages import extract_text
from compactd.runtime.drivers import ignore_event, run_flow
from compactd.store.memory_cache import MemorySummaryCache
from compactd.upstreams.function_upstream import FunctionUpstream
from tests.support.messages import (
    make_dialogue,
    make_filler_text,
    make_image_block,
    make_tool,
    make_user_message,
)

TRIGGER = 5000
LLM_SUMMARY = "The user asked numbered questions."
LONG_HISTORY = [*make_dialogue(21, 300), make_user_message("Hi")]
SHORT_HISTORY = [*LONG_HISTORY[:20], make_user_message("Hi")]


class FlowDriver:
    """Run flows against one summary cache, and count their model calls and cache lookups."""

    def __init__(self, **policy_options):
        self.now = 0
        self.model_reply = f"<summary>{LLM_SUMMARY}</summary>"
        self.model_call_count = 0
        self.lookup_count = 0
        self.summary_cache = MemorySummaryCache(100)
        clock = Clock(get_monotonic_time=lambda: self.now)
        self.services = Services(
            Policy(auto=True, **policy_options), FunctionUpstream(self.call_model), clock
        )

    def call_model(self, _prompt):
        self.model_call_count += 1
        return self.model_reply

    def get_entries(self, effect):
        self.lookup_count += 1
        return self.summary_cache.get_entries(effect.keys)

    def run_flow(self, flow):
        with self.summary_cache.open_handlers() as handlers:
            handlers |= {
                GetCacheEntries: self.get_entries,
                Invoke: lambda effect: effect.function(),
                StartBackgroundJob: lambda effect: self.run_flow(effect.job),
                FlowEvent: ignore_event,
            }
            return run_flow(flow, handlers)

    def load_state(self, history, conversation=None, *, has_recall=False, **fields):
        body = {"model": "m", "max_tokens": 100, "messages": history, **fields}
        context = RequestContext(self.services, MessagesApi().parse_request(body, Caller()), conversation)
        recall = Recall(context) if has_recall else None
        return self.run_flow(load_compaction_state(CompactionInputs(context, TRIGGER, recall=recall)))

    def compact_history(self, history, conversation=None, **options):
        return self.run_flow(compact_prefix(self.load_state(history, conversation, **options)))


@pytest.fixture
def flow_driver():
    return FlowDriver()


def get_upstream_messages(state):
    return state.planned.request.body["messages"]


def test_load_state_keeps_history_without_cached_summary(flow_driver):
    state = flow_driver.load_state(LONG_HISTORY)
    assert state.summary_hit is None
    assert state.plan.is_due
    assert get_upstream_messages(state) == LONG_HISTORY


def test_compact_prefix_replaces_prefix_with_summary(flow_driver):
    state = flow_driver.compact_history(LONG_HISTORY)
    summary_message, *retained = get_upstream_messages(state)
    assert LLM_SUMMARY in extract_text(summary_message["content"])
    assert retained == LONG_HISTORY[state.splice.start :]
    assert render_summary_messages(state) == [summary_message]
    assert not state.plan.is_due


def test_compact_prefix_does_not_modify_input_state(flow_driver):
    state = flow_driver.load_state(LONG_HISTORY)
    flow_driver.run_flow(compact_prefix(state))
    assert state.splice.start == 0
    assert get_upstream_messages(state) == LONG_HISTORY
    with pytest.raises(FrozenInstanceError):
        state.splice = None


def test_compact_prefix_returns_same_state_below_trigger(flow_driver):
    state = flow_driver.load_state(SHORT_HISTORY)
    assert flow_driver.run_flow(compact_prefix(state)) is state


def test_compact_prefix_reuses_summary_of_concurrent_request(flow_driver):
    states = [flow_driver.load_state(LONG_HISTORY) for _ in range(2)]
    first, second = (flow_driver.run_flow(compact_prefix(state)) for state in states)
    assert second.splice == first.splice
    assert flow_driver.model_call_count == 1


def test_compact_prefix_keeps_history_and_delays_retry_after_failure(flow_driver):
    flow_driver.model_reply = " "
    state = flow_driver.compact_history(LONG_HISTORY)
    call_count = flow_driver.model_call_count
    assert get_upstream_messages(state) == LONG_HISTORY
    assert [type(hit.entry) for hit in state.pending_hits] == [FailedEntry]
    flow_driver.run_flow(compact_prefix(state))
    flow_driver.compact_history(LONG_HISTORY)
    assert flow_driver.model_call_count == call_count


def test_compact_prefix_adopts_background_summary():
    driver = FlowDriver(ahead=True)
    driver.run_flow(
        start_background_summary(driver.load_state([*LONG_HISTORY[:26], make_user_message("Hi")]))
    )
    state = driver.load_state(LONG_HISTORY)
    assert [type(hit.entry) for hit in state.pending_hits] == [ReadyEntry]
    compacted = driver.run_flow(compact_prefix(state))
    assert driver.model_call_count == 1
    assert compacted.splice.start > state.pending_hits[0].prefix_length
    assert isinstance(driver.load_state(LONG_HISTORY).summary_hit.entry, InUseEntry)


def test_compact_prefix_keeps_image_of_summarized_latest_turn():
    driver = FlowDriver(window=8000, summarizer="extractive")
    image = make_image_block()
    history = [*make_dialogue(3), make_user_message(make_filler_text(9000), image)]
    state = driver.compact_history(history)
    assert state.splice.start == len(history)
    assert image in get_upstream_messages(state)[0]["content"]


def test_load_state_restores_summary_from_summary_cache(flow_driver):
    compacted = flow_driver.compact_history(LONG_HISTORY)
    assert flow_driver.load_state([*LONG_HISTORY, *make_dialogue(2)[1:3]]).splice == compacted.splice


@pytest.mark.parametrize(("elapsed_seconds", "expected_lookups"), [(599, 0), (600, 1)])
def test_load_state_skips_lookup_while_conversation_cache_is_fresh(
    flow_driver, elapsed_seconds, expected_lookups
):
    conversation = ConversationCache()
    compacted = flow_driver.compact_history(LONG_HISTORY, conversation)
    flow_driver.now = elapsed_seconds
    flow_driver.lookup_count = 0
    assert flow_driver.load_state(LONG_HISTORY, conversation).splice == compacted.splice
    assert flow_driver.lookup_count == expected_lookups


def test_load_state_ignores_conversation_cache_after_prefix_edit(flow_driver):
    conversation = ConversationCache()
    flow_driver.compact_history(LONG_HISTORY, conversation)
    assert (
        flow_driver.load_state([make_user_message("Edited."), *LONG_HISTORY[1:]], conversation).summary_hit
        is None
    )


def test_replan_after_overflow_forces_compaction_below_trigger(flow_driver):
    state = flow_driver.run_flow(replan_after_overflow(flow_driver.load_state(SHORT_HISTORY)))
    assert not state.plan.is_within_capacity
    assert flow_driver.run_flow(compact_prefix(state)).splice.start > 0


def test_replan_after_overflow_adopts_summary_of_concurrent_request(flow_driver):
    state = flow_driver.load_state(LONG_HISTORY)
    compacted = flow_driver.compact_history(LONG_HISTORY)
    replanned = flow_driver.run_flow(replan_after_overflow(state))
    assert replanned.splice == compacted.splice
    assert replanned.plan.is_within_capacity


def test_disable_recall_persists_in_derived_states(flow_driver):
    tools = [make_tool("lookup")]
    state = flow_driver.compact_history(LONG_HISTORY, has_recall=True, tools=tools)
    replanned = flow_driver.run_flow(replan_after_overflow(disable_recall(state)))
    assert len(state.planned.request.body["tools"]) == 2
    assert replanned.planned.request.body["tools"] == tools


def test_conversation_cache_drops_values_that_reference_removed_messages(flow_driver):
    conversation = ConversationCache()
    history = flow_driver.compact_history(LONG_HISTORY, conversation).context.history
    assert conversation.copy_valid_values(history) == conversation
    assert conversation.copy_valid_values(history[:4]) == ConversationCache()
