"""Tests for the record's size limits and token estimates."""

import base64
import json
import os
import random
import string

import pytest

from compactd.record import append_turns, build_summary, count_tokens
from tests.record.builders import (
    EXAMPLE_MESSAGES,
    make_assistant_message,
    make_filler_dialogue,
    make_shell_round,
    make_summary_message,
    make_tool_round,
    make_user_message,
)


@pytest.fixture(scope="module")
def exact_token_counter():
    if "TIKTOKEN_CACHE_DIR" not in os.environ:
        pytest.skip("TIKTOKEN_CACHE_DIR is not set to a directory with o200k_base")
    import tiktoken

    encoding = tiktoken.get_encoding("o200k_base")
    return lambda text: len(encoding.encode_ordinary(text))


def list_characters(start, stop):
    return [chr(code_point) for code_point in range(start, stop)]


ALPHABETS = {
    "lower case": string.ascii_lowercase,
    "upper case": string.ascii_uppercase,
    "printable": string.printable,
    "hex": "0123456789abcdef",
    "base64": base64.b64encode(bytes(range(256))).decode(),
    "syllables": [consonant + vowel for consonant in "bdklmnrstz" for vowel in "aeiou"],
    "accented": list_characters(0xC0, 0x250),
    "Cyrillic": list_characters(0x410, 0x450),
    "Thai": list_characters(0xE01, 0xE30),
    "Ethiopic": list_characters(0x1200, 0x1350),
    "Han": list_characters(0x4E00, 0x9FFF),
    "Hangul": list_characters(0xAC00, 0xD7A3),
    "emoji": list_characters(0x1F300, 0x1F650),
    "astral": list_characters(0x20000, 0x21000),
    "Finnish": [
        "Älä",
        "koskaan",
        "käynnistä",
        "tuotantopalvelinta",
        "uudelleen",
        "kysymättä",
        "ensin",
        "ylläpitäjältä",
    ],
    "Zulu": [
        "Ungalokothi",
        "uthumele",
        "izinguquko",
        "ngaphandle",
        "kokungibuza",
        "kuqala",
        "ngiyabonga",
        "kakhulu",
    ],
    "Korean": ["배포하기", "전에", "반드시", "모든", "테스트를", "실행하고", "결과를", "알려", "주세요"],
}


def make_random_conversation(alphabet):
    rng = random.Random(1)

    def make_random_text(word_count):
        max_symbols = 1 if len(alphabet[0]) > 2 else 9
        return " ".join(
            "".join(rng.choices(alphabet, k=rng.randint(1, max_symbols))) for _ in range(word_count)
        )

    messages = []
    for _ in range(25):
        messages += [
            make_user_message(f"{make_random_text(12)}. {make_random_text(40)}"),
            *make_tool_round(
                "write",
                {
                    "path": f"{make_random_text(1)}/{make_random_text(1)}.py",
                    "content": make_random_text(30).replace(" ", "_", 9),
                },
            ),
            *make_shell_round(make_random_text(6), make_random_text(30), is_error=True),
            *make_tool_round(
                "lookup",
                {"key": make_random_text(1)},
                json.dumps({"id": make_random_text(1), "name": make_random_text(3)}),
            ),
            make_assistant_message(make_random_text(30)),
        ]
    return messages, make_random_text(3000)


@pytest.mark.parametrize("alphabet_name", ALPHABETS)
def test_build_summary_exceeds_budget_by_at_most_ten_percent(exact_token_counter, alphabet_name):
    messages, llm_summary = make_random_conversation(ALPHABETS[alphabet_name])
    for budget in (64, 100, 400, 3000):
        for summary in (
            build_summary(messages, budget),
            build_summary(messages, budget, llm_summary),
            build_summary([make_summary_message(llm_summary), *messages], budget),
        ):
            assert exact_token_counter(summary) <= budget * 1.1


@pytest.mark.parametrize("alphabet_name", ALPHABETS)
def test_append_turns_exceeds_budget_by_at_most_twenty_percent(exact_token_counter, alphabet_name):
    messages, paste = make_random_conversation(ALPHABETS[alphabet_name])
    assert exact_token_counter(append_turns("", [*messages, make_user_message(paste)], 2000)) <= 2000 * 1.2


def test_build_summary_uses_most_of_budget(exact_token_counter):
    assert (
        exact_token_counter(build_summary([*EXAMPLE_MESSAGES, *make_filler_dialogue(200)], 1500))
        > 1500 * 0.75
    )


def test_count_tokens_approximates_tokenizer_on_typical_text(exact_token_counter):
    text = json.dumps(EXAMPLE_MESSAGES, indent=1).replace("\\n", "\n")
    assert 1 <= count_tokens(text) / exact_token_counter(text) < 1.2


@pytest.mark.parametrize("budget", [1, 20, 64])
def test_build_summary_never_returns_empty_text(budget):
    assert build_summary([], budget).strip()
    assert build_summary(EXAMPLE_MESSAGES, budget, "Too long for this. " * 50).strip()


def test_build_summary_includes_open_request_at_minimum_budget():
    assert "User (open): Migrate the" in build_summary(
        [make_user_message("Migrate the " + "very " * 90 + "old schema")], 64
    )
