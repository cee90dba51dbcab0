"""Fit the n-gram cost table that estimates summary sizes, and write it into the package.

    pip install wordfreq tiktoken
    python benchmarks/token_costs.py DIRECTORY...

The directories provide source code and technical English, such as the standard library and site-packages. The
word lists of wordfreq provide about forty languages, and random strings represent all other text. Each
sample's label is its o200k_base token count times a margin, which is larger where errors are larger.
"""

import json
import random
import string
import sys
from collections import Counter, defaultdict
from pathlib import Path

import tiktoken
import wordfreq

from compactd.record.text import tokens
from compactd.record.text.tokens import COST_PER_TOKEN, PRETOKEN, START_SENTINEL

ENCODING = tiktoken.get_encoding("o200k_base")
TRIGRAM_COUNT = 9000
BIGRAM_COUNT = 7000
EPOCH_COUNT = 6
LEARNING_RATE = 0.12
LEARNING_RATE_DECAY = 0.55
FREQUENCY_EXPONENT = 0.75
FULL_STOP_PROBABILITY = 0.2
CAPITALIZATION_PROBABILITY = 0.12
ALPHABETS = [
    string.ascii_lowercase,
    string.ascii_uppercase,
    string.ascii_letters + string.digits + "+/",
    string.punctuation,
    string.printable,
    "0123456789abcdef",
    "ACGT",
    "acgt",
    " \t\r\n",
    *(
        "".join(map(chr, range(first, last)))
        for first, last in [
            (0xE0, 0x100), (0x3B1, 0x3CA), (0x430, 0x450), (0x5D0, 0x5EB), (0x627, 0x64B), (0x905, 0x94E),
            (0xE01, 0xE3A), (0x3041, 0x3097), (0x30A1, 0x30FB),
        ]
    ),
]  # fmt: skip
rng = random.Random(0)


def count_reference_tokens(text):
    return len(ENCODING.encode_ordinary(text))


def sample_source_pretokens(directories, count):
    paths = sorted(
        path
        for directory in directories
        for path in Path(directory).rglob("*")
        if path.suffix in (".py", ".md", ".js", ".rst")
    )
    pretokens = []
    for path in rng.sample(paths, min(len(paths), 3000)):
        pretokens += PRETOKEN.findall(path.read_text(encoding="utf-8", errors="ignore")[:12_000])
    return rng.sample(pretokens, min(count, len(pretokens)))


def sample_language_pretokens(language, count):
    frequencies = dict(list(wordfreq.get_frequency_dict(language).items())[:30_000])
    # The distribution is flattened, so that rarer words and related languages are covered too.
    words = rng.choices(
        list(frequencies), [frequency**FREQUENCY_EXPONENT for frequency in frequencies.values()], k=count
    )
    if language in ("zh", "ja"):
        return PRETOKEN.findall(
            "".join(word + "。" * (rng.random() < FULL_STOP_PROBABILITY) for word in words)
        )
    cased = (word.capitalize() if rng.random() < CAPITALIZATION_PROBABILITY else word for word in words)
    return PRETOKEN.findall("".join(rng.choice("         \n") + word for word in cased))


def sample_random_pretokens(alphabet, count):
    return PRETOKEN.findall(
        " ".join("".join(rng.choices(alphabet, k=rng.randint(2, 30))) for _ in range(count))
    )


def generate_pseudowords(count):
    def generate_syllable():
        return rng.choice("bcdfghklmnprstvwz") + rng.choice("aeiou") + rng.choice(["", "", "n", "r", "l"])

    return [
        rng.choice("  _") + "".join(generate_syllable() for _ in range(rng.randint(2, 5)))
        for _ in range(count)
    ]


def generate_character_runs():
    return [
        character * length
        for character in string.ascii_letters + string.punctuation
        for length in (3, 5, 9, 20, 40)
    ]


def build_samples(directories):
    """Return a list of `(pretoken, target cost, whether its n-grams may enter the table)`."""
    groups = [
        (sample_source_pretokens(directories, 900_000), 1.0, True),
        (sample_language_pretokens("en", 150_000), 1.0, True),
    ]
    for name in sorted(wordfreq.available_languages()):
        # The margin allows for related languages. No other language uses the Japanese or Korean script.
        has_unique_script = name in ("ja", "ko")
        groups.append(
            (
                sample_language_pretokens(name, 40_000 if has_unique_script else 14_000),
                1.0 if has_unique_script else 1.25,
                True,
            )
        )
    groups += [(sample_random_pretokens(alphabet, 2500), 1.2, False) for alphabet in ALPHABETS]
    groups += [(generate_pseudowords(25_000), 1.25, False), (generate_character_runs() * 5, 1.3, False)]
    counts = {
        pretoken: count_reference_tokens(pretoken)
        for pretokens, _, _ in groups
        for pretoken in set(pretokens)
    }
    return [
        (pretoken, counts[pretoken] * COST_PER_TOKEN * (margin if counts[pretoken] > 1 else 1), is_natural)
        for pretokens, margin, is_natural in groups
        for pretoken in pretokens
        if not (pretoken.isascii() and (len(pretoken) == 1 or pretoken.isdigit()))
    ]


def get_ngram_contexts(pretoken):
    """Return the n-grams that may determine the cost of each character in `pretoken`, longest first."""
    padded = START_SENTINEL + pretoken
    return [
        (padded[max(index - 1, 0) : index + 2], padded[index : index + 2], pretoken[index])
        for index in range(len(pretoken))
    ]


def fit_ngram_token_costs(samples):
    counts_by_length = {2: Counter(), 3: Counter()}
    for pretoken, occurrences in Counter(
        pretoken for pretoken, _, is_natural in samples if is_natural
    ).items():
        for ngram in {ngram for context in get_ngram_contexts(pretoken) for ngram in context[:2]}:
            counts_by_length[len(ngram)][ngram] += occurrences
    costs = {
        ngram: COST_PER_TOKEN / 3
        for ngram, _ in counts_by_length[3].most_common(TRIGRAM_COUNT)
        + counts_by_length[2].most_common(BIGRAM_COUNT)
    }
    ngrams_by_pretoken = {}
    for pretoken in {pretoken for pretoken, _, _ in samples}:
        ngrams_by_pretoken[pretoken] = [
            next((ngram for ngram in context if ngram in costs), context[2])
            for context in get_ngram_contexts(pretoken)
        ]
    # A character without a matching n-gram uses its standalone token count.
    standalone_costs = {
        chr(code): count_reference_tokens(chr(code)) * COST_PER_TOKEN for code in range(0x20, 0xD800)
    }
    standalone_costs |= {
        chr(code): count_reference_tokens(chr(code)) * COST_PER_TOKEN
        for code in [*range(0xFE00, 0x10000), *range(0x1F300, 0x1FA00)]
    }
    for epoch in range(EPOCH_COUNT):
        rng.shuffle(samples)
        for pretoken, target_cost, _ in samples:
            ngrams = ngrams_by_pretoken[pretoken]
            error = target_cost - sum(
                costs[ngram] if ngram in costs else standalone_costs.get(ngram, COST_PER_TOKEN)
                for ngram in ngrams
            )
            step = error * LEARNING_RATE * LEARNING_RATE_DECAY**epoch / len(ngrams)
            for ngram in ngrams:
                if ngram in costs:
                    costs[ngram] = max(0, costs[ngram] + step)
    single_token_costs = {
        character: cost
        for character, cost in standalone_costs.items()
        if cost == COST_PER_TOKEN and not character.isascii()
    }
    return {ngram: round(cost) for ngram, cost in (single_token_costs | costs).items() if "0" not in ngram}


def write_cost_table(costs):
    by_cost = defaultdict(list)
    for ngram, cost in sorted(costs.items()):
        by_cost[cost].append(ngram)
    rows = (
        json.dumps([cost, "0".join(ngrams)], ensure_ascii=False) for cost, ngrams in sorted(by_cost.items())
    )
    Path(tokens.__file__).with_name("token_costs.json").write_text(
        "[\n" + ",\n".join(rows) + "\n]\n", "utf-8"
    )


if __name__ == "__main__":
    write_cost_table(fit_ngram_token_costs(build_samples(sys.argv[1:])))
