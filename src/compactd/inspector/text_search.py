"""Search displayed text for a phrase, ignoring differences in case and whitespace."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from compactd.history.messages import Json

MAX_RESULT_ROWS = 10_000
_EXCERPT_PREFIX_CHARS = 24
_EXCERPT_CHARS = 240


def _compile_phrase(phrase: str) -> re.Pattern[str]:
    return re.compile(r"\s+".join(map(re.escape, phrase.split())) or "(?!)", re.IGNORECASE)


def find_search_hits(phrase: str, rows: Iterable[Sequence[str]]) -> Json:
    """Return the `rows` that contain `phrase`, each with its hit count and an excerpt of the first hit."""
    pattern = _compile_phrase(phrase)
    matching = (
        {"index": index, "count": count, "excerpt": extract_excerpt(phrase, texts)}
        for index, texts in enumerate(rows)
        if (count := sum(len(pattern.findall(text)) for text in texts))
    )
    return {"rows": list(islice(matching, MAX_RESULT_ROWS)), "has_more": next(matching, None) is not None}


def extract_excerpt(phrase: str, texts: Iterable[str], hit_index: int = 0) -> str:
    """Return the text around occurrence `hit_index` of `phrase` in `texts`, or `phrase` if there is none."""
    matches = chain.from_iterable(map(_compile_phrase(phrase).finditer, texts))
    if (match := next(islice(matches, hit_index, None), None)) is None:
        return phrase
    text = match.string
    offset = match.start()
    start = (
        (text.find(" ", offset - _EXCERPT_PREFIX_CHARS, offset) + 1 or offset)
        if offset > _EXCERPT_PREFIX_CHARS
        else 0
    )
    words = " ".join(text[start : max(match.end(), offset + _EXCERPT_CHARS)].split())
    return f"… {words}" if start else words
