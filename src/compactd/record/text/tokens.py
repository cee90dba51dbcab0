"""Estimates an upper bound for the token count of a text, without a tokenizer.

Text is split into the pretokens of o200k_base. The cost of each character is its average cost after the
two preceding ones, from a table that benchmarks/token_costs.py fits. An n-gram that is not in the table
gets a high cost, so random letters, rare scripts and encoded data are overestimated.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files

import msgspec

COST_PER_TOKEN = 20  # Costs are integers, in twentieths of a token.
START_SENTINEL = "\x02"
BYTES_PER_TOKEN = 4
_LOWERCASE = r"[^\x00-\x60\x7b-\xbf\u2000-\u2bff\u3000-\u3003\uff00-\uff20\U0001f000-\U0001faff]"
_SYMBOL = r"[^\sA-Za-z0-9\xc0-\u1fff\u2c00-\u2fff\u3004-\ufeff]"
PRETOKEN = re.compile(
    rf"(?:[ \t]|{_SYMBOL})?(?:[A-Z]{{0,40}}{_LOWERCASE}{{1,40}}|[A-Z]{{1,40}})|[0-9]{{1,3}}"
    rf"| ?{_SYMBOL}{{1,40}}[\r\n]{{0,2}}|\s{{0,8}}[\r\n]|[ ]{{1,16}}(?![^ ])|.",
    re.DOTALL,
)
# Words are much faster to match than pretokens, and a pretoken rarely spans two words.
_WORD = re.compile(r" {0,40}[^ ]{1,120}| {1,16}")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_CHUNK_CHARS = 50_000

_MAX_SHORT_WORD_CHARS = 7  # Each further character of a word costs at least half a token.


@cache
def _load_ngram_token_costs() -> dict[str, int]:
    # Each row is a cost and its n-grams. No n-gram contains a digit, so "0" is the separator.
    table = msgspec.json.decode(files(__package__).joinpath("token_costs.json").read_bytes())
    return {ngram: int(cost) for cost, ngrams in table for ngram in ngrams.split("0")}


def compute_pretoken_cost(pretoken: str, costs: dict[str, int]) -> int:
    """Return the cost of `pretoken` in twentieths of a token."""
    if pretoken.isascii() and (len(pretoken) == 1 or pretoken.isdigit()):
        return COST_PER_TOKEN
    if _CONTROL.search(pretoken):
        return COST_PER_TOKEN * count_bytes(pretoken)
    padded = START_SENTINEL + pretoken
    total = 0
    for index, character in enumerate(pretoken):
        cost = costs.get(padded[index - 1 if index else 0 : index + 2])
        if cost is None:
            cost = costs.get(padded[index : index + 2])
        if cost is None:
            cost = costs.get(character, COST_PER_TOKEN * count_bytes(character))
        total += cost
    # Frequent n-grams can form a rare word, and the probability increases with its length.
    min_word_cost = (
        (len(pretoken) - _MAX_SHORT_WORD_CHARS) * COST_PER_TOKEN // 2 if pretoken[-1].isalpha() else 0
    )
    return max(total, COST_PER_TOKEN, min_word_cost)


@lru_cache(maxsize=1 << 15)
def _get_pretoken_cost(pretoken: str) -> int:
    return compute_pretoken_cost(pretoken, _load_ngram_token_costs())


@lru_cache(maxsize=1 << 15)
def _get_word_cost(word: str) -> int:
    return sum(map(_get_pretoken_cost, PRETOKEN.findall(word)))


def iter_chunks(text: str, size: int = _CHUNK_CHARS) -> Iterator[str]:
    """Yield `text` in chunks of at most `size` characters that end at line breaks, to bound GIL hold time."""
    start = 0
    while len(text) - start > size:
        end = text.rfind("\n", start + size // 2, start + size) + 1 or start + size
        yield text[start:end]
        start = end
    yield text[start:]


def estimate_tokens(text: str) -> float:
    """Return the unrounded token estimate for `text`, which can be summed over many short texts."""
    if len(text) > _CHUNK_CHARS:
        return sum(map(estimate_tokens, iter_chunks(text)))
    return sum(map(_get_word_cost, _WORD.findall(text))) / COST_PER_TOKEN


def count_tokens(text: str) -> int:
    """Return the token estimate for `text`, rounded up."""
    return math.ceil(estimate_tokens(text))


def count_bytes(text: str) -> int:
    """Return the UTF-8 length of `text` in bytes."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


@dataclass(slots=True)
class SizeBudget:
    """A limit in tokens and in bytes (`size`), since many clients estimate four bytes per token."""

    tokens: float
    size: float

    @classmethod
    def from_tokens(cls, tokens: float) -> "SizeBudget":
        """Return a budget of `tokens` with the corresponding byte limit."""
        return cls(tokens, tokens * BYTES_PER_TOKEN)

    def can_fit_text(self, text: str) -> bool:
        """Return whether `text` is within both the `tokens` limit and the `size` limit."""
        return count_bytes(text) <= self.size and estimate_tokens(text) <= self.tokens

    def subtract_text(self, text: str) -> "SizeBudget":
        """Return the budget that remains after `text`."""
        return SizeBudget(self.tokens - estimate_tokens(text), self.size - count_bytes(text))
