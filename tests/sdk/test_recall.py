"""`Session.recall` and `Session.answer_recall`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import compactd
from tests.sdk.support import MODEL, SdkFactory, make_filler_text
from tests.search.samples import DISTRACTORS, FACTS_BY_QUERY, make_user_messages
from tests.support.fake_upstream import FakeUpstream, ScriptedReply


@pytest.fixture(scope="module")
def session_factory():
    """Yield a function that creates a session from a message list. Recall makes no upstream request."""
    with FakeUpstream("anthropic") as upstream:
        client = SdkFactory().make_client(upstream.url)
        yield lambda messages: restore_session(client, messages)


def restore_session(client, messages):
    return compactd.Session.restore(client, {"model": MODEL, "compaction_block": None, "tail": messages})


@pytest.mark.parametrize("query", FACTS_BY_QUERY)
def test_recall_ranks_relevant_passage_first(session_factory, query):
    session = session_factory(
        make_user_messages(
            *DISTRACTORS, *FACTS_BY_QUERY.values(), *DISTRACTORS, *map(make_filler_text, range(20))
        )
    )
    assert session.recall(query)[0].text == FACTS_BY_QUERY[query]


@given(offset=st.integers(0, 3000), padding=st.sampled_from(["lorem ", "あ", "x"]))
def test_recall_returns_complete_phrase_at_any_offset(session_factory, offset, padding):
    text = (padding * 3000)[:offset] + " quartz heron 81 " + padding * 1000
    top_passage = session_factory(make_user_messages(text)).recall("quartz heron 81")[0]
    assert "quartz heron 81" in top_passage.text
    assert len(top_passage.text) <= 800


@given(query=st.text(), text=st.text(st.characters(), min_size=1))
def test_recall_returns_substrings_for_arbitrary_query_and_text(session_factory, query, text):
    session = session_factory(make_user_messages(text))
    assert all(passage.text in session.messages[0]["content"] for passage in session.recall(query))


def test_recall_searches_tool_calls_and_results_but_not_images(session_factory):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "walrus"}}
    call = {"type": "tool_use", "id": "a", "name": "run", "input": {"type": "make\nwalrus", "jobs": 12}}
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [image, {"type": "text", "text": "no walrus"}],
    }
    session = session_factory(
        [
            *make_user_messages([image]),
            {"role": "assistant", "content": [call]},
            *make_user_messages([result]),
        ]
    )
    assert {(passage.message, passage.source) for passage in session.recall("walrus")} == {
        (1, "assistant"),
        (2, "tool"),
    }
    assert session.recall("zebra") == session.recall("") == []


def test_recall_reports_message_index_in_long_session(sync_client):
    session = restore_session(
        sync_client, make_user_messages(*(f"Note n{number}x" for number in range(1201)))
    )
    session.send("Note n1201x")
    assert [session.recall(f"n{number}x")[0].message for number in (0, 500, 1200, 1201)] == [
        0,
        500,
        1200,
        1201,
    ]


@pytest.mark.parametrize("session_id", [None, "durable"])
def test_answer_recall_returns_compacted_messages(upstream, sdk_factory, client, session_id):
    session = sdk_factory.make_session(client, tools=[compactd.RECALL_TOOL], keep_turns=0, id=session_id)
    session.send("The vault code is 88213.")
    session.compact("Leave out all numbers.")
    tool_name = compactd.RECALL_TOOL["name"]
    upstream.queue_replies(ScriptedReply(tool_calls=[(tool_name, {"query": "vault code"}), (tool_name, {})]))
    session.send("What was it?")
    assert "88213" not in upstream.requests[-1].text
    match_result, empty_result = map(session.answer_recall, session.pending_calls)
    session.send([match_result, empty_result])
    assert json.loads(match_result["content"])[0] == {
        "message": 0,
        "source": "user",
        "text": "The vault code is 88213.",
    }
    assert [passage.message for passage in session.recall("vault code")] == [0]
