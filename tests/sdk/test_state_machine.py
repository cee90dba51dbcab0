"""Stateful property test: the strict fake upstream accepts requests after any sequence of operations."""

import itertools
import json

import anthropic
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import compactd
from tests.sdk.support import (
    TOOLS,
    SdkFactory,
    get_compaction_block,
    make_filler_text,
    make_tool_result,
    set_summary_reply,
)
from tests.support.fake_upstream import ScriptedError, ScriptedReply

REPLIES = st.sampled_from(
    [
        ScriptedReply("ok"),
        ScriptedReply(""),
        ScriptedReply("Well", thinking="Hm"),
        ScriptedReply(thinking="Hm", stop_reason="max_tokens"),
        ScriptedReply(tool_calls=[("look", {})]),
        ScriptedReply("Both", thinking="Hm", tool_calls=[("look", {}), ("look", {})]),
    ]
)
SUMMARY_REPLY = ScriptedReply("<summary>So far.</summary>")


def test_session_sends_valid_requests_and_loses_no_turn_in_any_operation_order(upstream, sync_client):
    counter = itertools.count()

    class SessionStateMachine(RuleBasedStateMachine):
        @initialize(is_durable=st.booleans(), keep_turns=st.sampled_from([None, 0, 1, 3]))
        def create_session(self, is_durable, keep_turns):
            self.is_durable = is_durable
            self.sent_texts = []
            self.system_messages = set()
            options = {"tools": TOOLS, "compact_at": 700, "keep_turns": keep_turns}
            self.session = SdkFactory().make_session(sync_client, id=self.generate_session_id(), **options)

        def generate_session_id(self):
            return f"s{next(counter)}" if self.is_durable else None

        def set_reply(self, reply):
            upstream.reply_factory = lambda request: SUMMARY_REPLY if request.is_summary else reply

        @rule(
            reply=REPLIES,
            result_count=st.integers(0, 2),
            system_message=st.sampled_from([None, None, "Rule A", "Rule B"]),
            streamed=st.booleans(),
        )
        def send_turn(self, reply, result_count, system_message, streamed):
            self.set_reply(reply)
            text = make_filler_text(next(counter))
            content = [
                *map(make_tool_result, self.session.pending_calls[:result_count]),
                {"type": "text", "text": text},
            ]
            if streamed:
                with self.session.stream(content, system_message=system_message) as stream:
                    stream.until_done()
            else:
                self.session.send(content, system_message=system_message)
            self.session.wait()
            self.sent_texts.append(text)
            self.system_messages |= {system_message} - {None}
            sent_messages = next(request for request in upstream.requests if text in request.text).body[
                "messages"
            ]
            system_messages_json = json.dumps(
                [message for message in sent_messages if message["role"] == "system"]
            )
            assert all(expected in system_messages_json for expected in self.system_messages)

        @rule(reply=REPLIES)
        def send_tool_results(self, reply):
            if calls := self.session.pending_calls:
                self.set_reply(reply)
                self.session.send(map(make_tool_result, calls))
                self.session.wait()

        @rule(failure=st.sampled_from([ScriptedError(500), ScriptedError(429)]))
        def send_failing_turn(self, failure):
            state_before = self.session.messages
            upstream.reply_factory = lambda _: failure
            with pytest.raises(anthropic.APIStatusError):
                self.session.send("Lost")
            self.session.wait()
            assert self.session.messages == state_before

        @rule(summary=st.sampled_from([SUMMARY_REPLY, SUMMARY_REPLY, ScriptedReply(" ")]))
        def compact_session(self, summary):
            state_before = self.session.messages
            calls = self.session.pending_calls
            set_summary_reply(upstream, summary)
            assert self.session.compact() or self.session.messages == state_before
            assert self.session.pending_calls == calls

        @rule()
        def undo_compaction(self):
            tail = self.session.snapshot()["tail"]
            self.session.undo()
            assert not tail or self.session.messages[-len(tail) :] == tail

        @rule()
        def restore_snapshot(self):
            snapshot = json.loads(json.dumps(self.session.snapshot()))
            self.session = compactd.Session.restore(sync_client, snapshot, id=self.generate_session_id())
            assert self.session.snapshot() == snapshot
            self.sent_texts = [text for text in self.sent_texts if text in json.dumps(snapshot["tail"])]

        @rule()
        def reopen_session(self):
            if self.is_durable and self.session.messages:
                state_before = self.session.snapshot(), self.session.usage
                self.session = compactd.Session(sync_client, id=self.session.id)
                assert (self.session.snapshot(), self.session.usage) == state_before

        @invariant()
        def assert_no_rejected_requests(self):
            assert [
                request.rejection_message for request in upstream.requests if request.rejection_message
            ] == []
            upstream.requests.clear()

        def teardown(self):
            while self.session.undo():
                pass
            messages = self.session.messages
            start_index = 1 if get_compaction_block(messages) else 0
            last_user_blocks = (
                message["content"][-1] for message in messages[start_index:] if message["role"] == "user"
            )
            assert [block["text"] for block in last_user_blocks if block["type"] == "text"] == self.sent_texts

    run_state_machine_as_test(SessionStateMachine, settings=settings(max_examples=25, stateful_step_count=25))
