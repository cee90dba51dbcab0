"""Tests for `compactd.recall`, `SearchIndex` and the recall tool."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import compactd
from compactd.history.framing import frame_summary
from compactd.history.secrets import REDACTED
from compactd.history.token_estimates import estimate_text_size
from compactd.search import SearchIndex, find_passages, run_recall_tool
from tests.formats import logs
from tests.search.samples import (
    DISTRACTORS,
    FACTS_BY_QUERY,
    make_filler_messages,
    make_tool_round,
    make_user_messages,
)


def recall_passage_texts(messages, query, **options):
    return [passage.text for passage in compactd.recall(messages, query, **options)]


def test_recall_returns_assistant_message_after_matching_question():
    dialogue = [
        *make_user_messages("What shall we name the boat?"),
        {"role": "assistant", "content": "Albatross."},
    ]
    assert "Albatross." in recall_passage_texts(
        [*make_filler_messages(50), *dialogue, *make_filler_messages(50)], "boat name", budget=60
    )


def test_recall_ranks_latest_state_first():
    messages = [
        *make_user_messages("The demo is on Monday."),
        *make_filler_messages(30),
        *make_user_messages("The demo is on Friday."),
        *make_filler_messages(30),
    ]
    assert recall_passage_texts(messages, "When is the demo?")[0] == "The demo is on Friday."


def test_recall_returns_last_user_message_without_matching_terms():
    messages = [
        *make_user_messages("Paint the fence."),
        *make_tool_round("a", "last user id: 7\n" * 400),
        *make_user_messages("Mow the lawn."),
    ]
    assert recall_passage_texts(messages, "What did the user ask for last?")[0] == "Mow the lawn."


def test_recall_finds_early_passage_by_two_frequent_terms():
    subsequent_messages = make_user_messages(
        *(f"{word} {number}" for number in range(700) for word in ("staging", *"vwxyz", "port", *"vwxyz"))
    )
    assert (
        recall_passage_texts(
            [*make_user_messages("staging port: 6543"), *subsequent_messages], "staging port"
        )[0]
        == "staging port: 6543"
    )


@pytest.mark.parametrize(
    ("content", "source"),
    [
        ("Look at this.\n<system-reminder>\nThe heron is blue.\n</system-reminder>", "program"),
        ("<system-reminder>The heron is blue.", "program"),
        ("Stop hook feedback: the heron is blue.", "program"),
        ("<returncode>0</returncode>\n<output>The heron is blue.</output>", "tool"),
        (frame_summary("The heron is blue."), "summary"),
        (
            [{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "heron"}}],
            "document",
        ),
        ("<system-reminder>Be brief.</system-reminder>\nThe heron is blue.", "user"),
    ],
)
def test_recall_attributes_only_user_text_to_user(content, source):
    passages = compactd.recall(make_user_messages(content), "heron")
    assert [passage.source for passage in passages if "heron" in passage.text] == [source]


def test_recall_returns_original_message_index_for_openai_chat():
    passages = compactd.recall([*logs.CHAT[:4], *make_user_messages("And the heron?")], "print heron")
    assert {(3, "tool"), (4, "user")} <= {(passage.message, passage.source) for passage in passages}


def test_recall_searches_log_entries_before_compaction():
    compaction = {
        "type": "compaction",
        "id": "5",
        "parentId": "4",
        "summary": "Nothing.",
        "firstKeptEntryId": "5",
    }
    assert recall_passage_texts([*logs.PI, compaction], "greets")[0] == "It greets."


@pytest.mark.parametrize(
    "arguments",
    [
        (make_user_messages("a"), None),
        (make_user_messages("a"), "a", 0),
        (make_user_messages("a"), "a", "9"),
        ([{"role": "user"}], "a"),
        (7, "a"),
    ],
)
def test_recall_raises_compactd_error_for_invalid_input(arguments):
    with pytest.raises(compactd.CompactdError):
        compactd.recall(*arguments)


@settings(max_examples=30)
@given(budget=st.integers(1, 400), offset=st.integers(0, 300))
def test_recall_redacts_secrets_at_any_offset_within_budget(budget, offset):
    key = "\n".join(f"MIIEv{number:03}" + "Qw9z" * 14 for number in range(50))
    pem = f"-----BEGIN PRIVATE KEY-----\n{key}\n-----END PRIVATE KEY-----"
    output = f"{'. ' * offset}\nDB_PASS=hunter2xyz\n{pem}\nheron"
    messages = [*make_user_messages("Read it."), *make_tool_round("a", output)]
    for query in ("DB_PASS", "heron", key.split()[25]):
        passage_texts = recall_passage_texts(messages, query, budget=budget)
        assert sum(estimate_text_size(text).total for text in passage_texts) <= budget
        tool_output = run_recall_tool(SearchIndex(messages), {"query": query, "message": 2}, budget)
        assert not any("hunter2" in text or "Qw9z" in text for text in [*passage_texts, tool_output])


def test_recall_preserves_secret_name_and_user_sentence():
    user_text = "Please use the password: hunter2xyz for the staging database."
    passage_texts = recall_passage_texts(
        [*make_user_messages(user_text), *make_tool_round("a", "port=1\npassword=swordfish99\nhost=db")],
        "password",
    )
    assert user_text in passage_texts
    assert f"port=1\npassword={REDACTED}\nhost=db" in passage_texts


@settings(max_examples=30)
@given(
    st.permutations([*FACTS_BY_QUERY.values(), *DISTRACTORS]),
    st.sampled_from(list(FACTS_BY_QUERY)),
    st.integers(0, 17),
    st.integers(0, 17),
)
def test_find_passages_with_end_matches_index_of_prefix(texts, query, split_index, end):
    messages = make_user_messages(*texts)
    extended_index = SearchIndex(messages[:split_index])
    extended_index.extend(messages[split_index:])
    assert find_passages(extended_index, query, end=end) == find_passages(SearchIndex(messages[:end]), query)


def test_search_index_size_approximates_allocated_memory():
    messages = make_tool_round("a", " ".join(f"word{number % 3000} 단어" for number in range(20_000)))
    tracemalloc.start()
    index = SearchIndex(messages)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.7 * allocated_bytes < index.size < 1.5 * allocated_bytes


def test_run_recall_tool_returns_complete_message_or_excerpt_around_query():
    lines = [f"Line {number} of the report." for number in range(2000)]
    index = SearchIndex(make_user_messages("\n".join(lines[:60]), "\n".join(lines)))
    assert json.loads(run_recall_tool(index, {"query": "x", "message": "0"}))[0]["text"] == "\n".join(
        lines[:60]
    )
    [excerpt] = json.loads(run_recall_tool(index, {"query": "1234", "message": 1}))
    assert excerpt["text"][0] == excerpt["text"][-1] == "…"
    assert "\n".join(lines[1200:1270]) in excerpt["text"]
    assert "report" not in run_recall_tool(index, {"query": "report", "message": 1}, end=1)


ARGUMENT_VALUES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.just([{}])
)


@given(ARGUMENT_VALUES | st.dictionaries(st.sampled_from(["query", "message", "other"]), ARGUMENT_VALUES))
def test_run_recall_tool_returns_result_for_any_input(arguments):
    tool_output = run_recall_tool(SearchIndex(make_user_messages("The cat \ud800 sleeps.", "")), arguments)
    assert tool_output.startswith(("[{", "Nothing matches", "Give a few words", "No earlier message"))
