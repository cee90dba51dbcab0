"""Find the passages that automatic recall attaches to a new user message."""

import re
from collections.abc import Iterator

from compactd.history.messages import Json
from compactd.search.index import SearchIndex
from compactd.search.matches import Matches
from compactd.search.passages import DEFAULT_BUDGET, Passage, pack_passages
from compactd.search.ranking import Ranking
from compactd.search.sources import TextExtractor
from compactd.search.stop_words import CONVERSATIONAL_STOP_WORDS, UNSPACED_STOP_WORDS
from compactd.search.terms import (
    build_search_terms,
    is_unspaced_script,
    normalize_text,
    remove_stop_words,
    tokenize_query,
)

_EDGE_CHARS = 1000
_QUESTION_OR_IDENTIFIER = re.compile(r"[?？؟]|\w[_./]\w|\d\d")
_MIN_WORDS = 4
# A strong match has this fraction of the total term weight, and at least the weight of a unique word.
# A message of a few frequent words cannot reach that weight, so the larger fraction is sufficient.
_MIN_WEIGHT_FRACTION = 0.3
_SUFFICIENT_WEIGHT_FRACTION = 0.75
_BIGRAM_FACTOR = 0.6
_BOUNDARY_BIGRAM_FACTOR = 0.1
_PREVIOUS_CHUNK_FACTOR = 0.6
_MAX_MATCHES = 10
_SENTENCE_END = re.compile(r"\n|(?<=[.!?]) |(?<=[。！？])")
_MIN_SENTENCE_CHARS = 20


def has_search_terms(message: Json) -> bool:
    """Return whether the user-authored text of `message` has any search terms. No index is required."""
    return bool(_select_query_terms(_extract_user_text(message)))


def find_related_passages(
    index: SearchIndex,
    message: Json,
    context_text: str = "",
    budget: int = DEFAULT_BUDGET,
    *,
    end: int | None = None,
) -> list[Passage]:
    """Return the passages that strongly match the user `message`, by descending score.

    Args:
        index: The index of the conversation.
        message: The new user message. Its sentences are excluded from the passages.
        context_text: Text that is already in the model's context, and is also excluded.
        budget: The maximum total size of the passages, in tokens.
        end: The number of leading messages to search, or `None` for all.
    """
    text = _extract_user_text(message)
    if not (terms := _select_query_terms(text)):
        return []
    matches = Matches(index, terms, index.count_chunks_before(end))
    _scale_bigram_weights(matches)
    # Terms absent from the index have the highest weight, so a message on a new topic has no strong match.
    total_weight = sum(matches.weights.values())
    min_weight = max(
        _MIN_WEIGHT_FRACTION * total_weight,
        min(matches.compute_term_weight(1), _SUFFICIENT_WEIGHT_FRACTION * total_weight),
    )
    if (
        sum(weight for term, weight in matches.weights.items() if matches.qualities_by_term[term])
        < min_weight
    ):
        return []
    ranked = Ranking(matches).select_top_chunks(budget)
    strong_matches = [
        chunk_index for chunk_index in ranked if _meets_weight_threshold(matches, chunk_index, min_weight)
    ][:_MAX_MATCHES]
    # The answer to a question is often in an adjacent chunk and has different terms.
    neighbor_indexes = {chunk_index + offset for chunk_index in strong_matches for offset in (-1, 0, 1)}
    candidates = (
        (chunk_index, score) for chunk_index, score in ranked.items() if chunk_index in neighbor_indexes
    )
    context_text = f"{context_text}\n{text}"
    new_candidates = (
        (chunk_index, score)
        for chunk_index, score in candidates
        if not _is_text_in_context(index.chunks[chunk_index], context_text)
    )
    return [
        part
        for passage in pack_passages(index, new_candidates, budget)
        for part in _strip_context_sentences(passage, context_text)
    ]


def _extract_user_text(message: Json) -> str:
    texts = TextExtractor(has_history=True).extract_texts(message)
    text = "\n".join(text for kind, text in texts if kind == "user")
    # A question precedes or follows pasted text, so only the start and end are used.
    return text if len(text) < 2 * _EDGE_CHARS else f"{text[:_EDGE_CHARS]}\n{text[1 - _EDGE_CHARS :]}"


def _select_query_terms(text: str) -> dict[str, str]:
    # The stop word list is incomplete, so a short message must contain a question or an identifier.
    if len(tokenize_query(text)) < _MIN_WORDS and not _QUESTION_OR_IDENTIFIER.search(text):
        return {}
    # In a longer message, only the questions may be about the past.
    question_terms = _extract_topic_terms(
        " ".join(sentence for sentence in _SENTENCE_END.split(text) if sentence.endswith(("?", "？", "؟")))
    )
    return question_terms if len(question_terms) > 1 else _extract_topic_terms(text)


def _extract_topic_terms(text: str) -> dict[str, str]:
    words = remove_stop_words(tokenize_query(UNSPACED_STOP_WORDS.sub(" ", normalize_text(text))))
    return build_search_terms(
        [
            word
            for word in words
            if word not in CONVERSATIONAL_STOP_WORDS and (len(word) > 1 or is_unspaced_script(word))
        ]
    )


def _scale_bigram_weights(matches: Matches) -> None:
    """Scale the bigram weights in `matches` to approximate the weights of complete words."""
    bigrams = list(filter(is_unspaced_script, matches.weights))
    matched_chars = set("".join(bigram for bigram in bigrams if matches.qualities_by_term[bigram]))
    for bigram in bigrams:
        # An unmatched bigram that overlaps a matched one spans a word boundary, and is not a new term.
        spans_words = not matches.qualities_by_term[bigram] and not matched_chars.isdisjoint(bigram)
        matches.weights[bigram] *= _BOUNDARY_BIGRAM_FACTOR if spans_words else _BIGRAM_FACTOR


def _meets_weight_threshold(matches: Matches, chunk_index: int, min_weight: float) -> bool:
    """Return whether chunk `chunk_index` reaches `min_weight`. Terms of the previous chunk are discounted."""
    term_qualities = {
        term: max(qualities.get(chunk_index, 0), _PREVIOUS_CHUNK_FACTOR * qualities.get(chunk_index - 1, 0))
        for term, qualities in matches.qualities_by_term.items()
    }
    weight = sum(quality * matches.weights[term] for term, quality in term_qualities.items())
    return weight >= min_weight and sum(map(bool, term_qualities.values())) >= min(2, len(term_qualities))


def _is_text_in_context(text: str, context_text: str) -> bool:
    # A summary may quote a sentence without its list marker or final period.
    return text.strip(" \t\r\n-*#>.") in context_text


def _strip_context_sentences(passage: Passage, context_text: str) -> Iterator[Passage]:
    """Yield the parts of `passage` that remain after removing the sentences in `context_text`."""
    remainder = passage.text
    parts = []
    for sentence in _SENTENCE_END.split(passage.text):
        if len(sentence.strip()) >= _MIN_SENTENCE_CHARS and _is_text_in_context(sentence, context_text):
            prefix, _, remainder = remainder.partition(sentence)
            parts.append(prefix)
    for part in [*parts, remainder]:
        if not _is_text_in_context(part, context_text):
            yield Passage(part.strip(), passage.source, passage.message, passage.score)
