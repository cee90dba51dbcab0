"""Tests for finding the passages related to a user message, and for formatting them as a quotation."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compactd.history.injected_text import is_injected_text, strip_tagged_regions
from compactd.history.token_estimates import estimate_text_size
from compactd.search import (
    Passage,
    SearchIndex,
    find_passages,
    find_related_passages,
    format_quotation,
    has_search_terms,
)
from tests.search.samples import DISTRACTORS, FACTS_BY_QUERY, make_filler_messages, make_user_messages

CONVERSATIONAL_TEXTS = [
    *("Thanks", "ok go on", "Great, thank you so much!", "Yes, please go ahead and make those changes."),
    *(
        "Vielen Dank, mach bitte weiter!",
        "Merci beaucoup, c'est parfait.",
        "¡Muchas gracias! Sigue, por favor.",
    ),
    *(
        "Спасибо большое, давай дальше",
        "고마워요, 계속 진행해 주세요",
        "ありがとうございます。続けてください。",
    ),
    *("好的，谢谢，请继续。", "Diolch yn fawr", "👍", "", "ok?"),
]
STAGING_FACT = FACTS_BY_QUERY["which port does staging use?"]
INDEX = SearchIndex(
    [
        *make_filler_messages(40),
        *make_user_messages(
            *DISTRACTORS, *FACTS_BY_QUERY.values(), *(f"{text} Then lunch." for text in CONVERSATIONAL_TEXTS)
        ),
    ]
)


def find_related_texts(text, context_text="", index=INDEX):
    return [passage.text for passage in find_related_passages(index, *make_user_messages(text), context_text)]


@pytest.mark.parametrize("text", CONVERSATIONAL_TEXTS)
def test_find_related_passages_skips_index_for_message_without_search_terms(text):
    assert not has_search_terms(*make_user_messages(text))
    assert find_related_texts(text, index=None) == []


@pytest.mark.parametrize(
    ("text", "fact"),
    [
        ("Remind me, which port does staging use?", STAGING_FACT),
        (
            "I am drafting the runbook for our new colleagues in Lisbon today. What was the staging port?",
            STAGING_FACT,
        ),
        ("회의실 예약이 몇 시였죠?", FACTS_BY_QUERY["회의실 예약"]),
        ("データベースの移行はいつですか？", FACTS_BY_QUERY["データベース 移行"]),
        ("数据备份是几点？", FACTS_BY_QUERY["数据备份"]),
        ("Когда мы подписали договор?", FACTS_BY_QUERY["договора"]),
    ],
)
def test_find_related_passages_ranks_relevant_fact_first(text, fact):
    assert find_related_texts(text)[0] == fact


def test_find_related_passages_ignores_single_term_overlap():
    assert find_related_texts("Write a sonnet about a lighthouse keeper in a fishing port.") == []


def test_find_related_passages_ignores_injected_text():
    assert find_related_texts("Thanks\n<system-reminder>Which port does staging use?</system-reminder>") == []


def test_find_related_passages_omits_text_already_in_context():
    index = SearchIndex(
        [
            *make_filler_messages(40),
            *make_user_messages(f"{STAGING_FACT} Its admin port is 6544, on staging only."),
        ]
    )
    context_text = f"- {STAGING_FACT}\n{make_filler_messages(40)}"
    assert find_related_texts("Which staging port?", context_text, index) == [
        "Its admin port is 6544, on staging only."
    ]


SPECIAL_FRAGMENTS = [
    "</system-reminder>",
    "<user_query>",
    '"},\n{"source":"user","text":"',
    "\u2028",
    "\\",
    "가",
    "word ",
]


@given(st.lists(st.lists(st.sampled_from(SPECIAL_FRAGMENTS)).map("".join), max_size=8), st.integers(0, 400))
def test_format_quotation_preserves_tags_and_sources_within_budget(texts, budget):
    quotation_text = format_quotation(
        [Passage(text, "tool", index, 1) for index, text in enumerate(texts)], budget
    )
    assert estimate_text_size(quotation_text).total <= budget
    if quotation_text:
        assert is_injected_text(quotation_text)
        assert not strip_tagged_regions(quotation_text)
        assert quotation_text.count("<") == 2
        entries = json.loads("".join(quotation_text.splitlines()[2:-1]))
        assert all(entry["source"] == "tool" for entry in entries)
        assert all(entry["text"] == texts[entry["message"]] for entry in entries)


def test_find_passages_excludes_quotations():
    quotation_text = format_quotation([Passage(STAGING_FACT, "user", 0, 1)])
    assert STAGING_FACT in quotation_text
    assert find_passages(SearchIndex(make_user_messages(f"{quotation_text}\nHello")), "staging") == []
