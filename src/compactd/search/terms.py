"""Tokenize, normalize and stem a query into search terms."""

import re
import unicodedata
from functools import lru_cache

_MAX_QUERY_CHARS = 2000
_MAX_TERMS = 24
# A non-ASCII word is stemmed by truncation.
_MIN_STEM_CHARS = 5
_MAX_SUFFIX_CHARS = 2

_HAN, _HANGUL = "\u3400-\u9fff\uf900-\ufaff", "\uac00-\ud7af"
_UNSPACED_SCRIPTS = f"{_HAN}{_HANGUL}\u3041-\u30fa\u30fc\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_WORD = re.compile(
    rf"([{_UNSPACED_SCRIPTS}]+)|((?:[^\W_{_UNSPACED_SCRIPTS}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff])+)"
)
# A bigram would join a single-character word to the adjacent particle.
_SINGLE_CHAR_WORD = re.compile(rf"(?<![{_HAN}])[{_HAN}](?![{_HAN}])|^[{_HANGUL}](?=.$)")
_ENGLISH_SUFFIX = re.compile(
    r"(?<=[a-z]{2}([bdgmnprt]))\1(?:ed|ing)$|(?<=[a-z]{5})(?:ments?|ly)$|(?<=[a-z]{3}[st])ions?$"
    r"|(?<=[a-z]{3})(?:ings?|ie[sd]|ed|es|(?<!s)s|e|y)$"
)
_STOP_WORDS = frozenset(
    """a about after all also am an and any are as at be been before being but by can could d did do does
    doing for from had has have he her here him his how i if in into is it its just ll m me my of on or our re
    s she should so some t than that the their them then there these they this those to us ve was we were what
    when where which while who whom whose why will with would you your""".split()  # noqa: SIM905
)


def normalize_text(text: str) -> str:
    """Return `text` with case, character width and accent encoding normalized."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


@lru_cache(maxsize=4096)
def stem_word(word: str) -> str:
    """Return the English `word` without its suffix."""
    return _ENGLISH_SUFFIX.sub("", word)


def tokenize_query(query: str) -> list[str]:
    """Return the distinct words of `query`. Scripts without word spacing are split into bigrams."""
    words = []
    for unspaced_run, word in _WORD.findall(normalize_text(query[:_MAX_QUERY_CHARS])):
        if unspaced_run:
            words += [
                unspaced_run[offset : offset + 2] for offset in range(max(1, len(unspaced_run) - 1))
            ] + _SINGLE_CHAR_WORD.findall(unspaced_run)
        else:
            words.append(word)
    return list(dict.fromkeys(words))


def is_unspaced_script(term: str) -> bool:
    """Return whether `term` is in a script without word spacing."""
    return re.match(f"[{_UNSPACED_SCRIPTS}]", term) is not None


def remove_stop_words(words: list[str]) -> list[str]:
    """Return `words` without English stop words."""
    return [word for word in words if word not in _STOP_WORDS]


def build_search_terms(words: list[str]) -> dict[str, str]:
    """Return a mapping from each search term (a stem) to its source word in `words`."""
    terms = {}
    # Only the longest words of a long query are used, since they tend to be the rare ones.
    for word in sorted(words, key=len, reverse=True)[:_MAX_TERMS]:
        prefix = word[: max(_MIN_STEM_CHARS, len(word) - _MAX_SUFFIX_CHARS)]
        if word.isascii():
            terms[stem_word(word)] = word
        else:
            terms[word if prefix.isascii() else prefix] = word
    return terms
