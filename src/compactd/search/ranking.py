"""Score chunks by the weight of the terms in and near them, by source, and by recency."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable

from compactd.search.index import SearchIndex
from compactd.search.matches import Matches
from compactd.search.terms import build_search_terms, remove_stop_words, stem_word, tokenize_query

# The fraction of a term's weight that a chunk receives, by its offset from a chunk that contains the term.
_PROXIMITY_FACTORS = dict.fromkeys(range(-6, 7), 0.15) | {-2: 0.3, -1: 0.5, 0: 1, 1: 0.6, 2: 0.35}
_KIND_WEIGHTS = {"user": 1.0, "assistant": 1.0, "summary": 0.8, "call": 0.7}
_DEFAULT_KIND_WEIGHT = 0.55
_RECENCY_WEIGHT = 0.15
_TOKENS_PER_CANDIDATE = 20
_MIN_CANDIDATES = 60
_SHORTLIST_FACTOR = 5  # Priors are computed for this many times the candidate count.
_TEXT_LENGTH_PENALTY = 0.08
_CHUNK_LENGTH_EXPONENT = 0.2
_CHUNK_OVERHEAD_CHARS = 40
_TYPICAL_CHUNK_CHARS = 200

# These words usually select an author or a time ("what did the user ask for last"), not a topic.
_ATTRIBUTION_TERMS = {
    stem_word(word) for word in ("user", "assistant", "ask", "want", "say", "said", "tell", "told")
}
_RECENCY_WORDS = {"last", "latest", "newest", "current", "currently", "now", "final", "recent", "still"}
_ATTRIBUTION_WEIGHT_DIVISOR = 5
_USER_WEIGHT = 1.8
_USER_BONUS = 1.5
_LATEST_WEIGHT = 2
_LATEST_WEIGHT_EXPONENT = 4
_LATEST_BONUS = 3
_LATEST_BONUS_EXPONENT = 10
_LATEST_BONUS_START_FRACTION = 0.8
_MIN_PASTED_CHUNKS = 8  # A user text with this many chunks or more was probably pasted.
_MAX_BONUS_CHUNKS = 3000


def rank_chunks(
    index: SearchIndex, query: str, budget: int, end: int | None
) -> tuple[Matches, dict[int, float]]:
    """Return the matches of `query` in the first `end` messages, and the top scores by chunk index."""
    words = tokenize_query(query)
    matches = Matches(
        index, build_search_terms(remove_stop_words(words) or words), index.count_chunks_before(end)
    )
    for term in _ATTRIBUTION_TERMS & matches.weights.keys():
        matches.weights[term] /= _ATTRIBUTION_WEIGHT_DIVISOR
    ranking = Ranking(
        matches, prefers_user="user" in words, prefers_latest=not _RECENCY_WORDS.isdisjoint(words)
    )
    return matches, ranking.select_top_chunks(budget)


class Ranking:
    """The chunk order for one query, optionally biased toward user text or the latest messages."""

    def __init__(self, matches: Matches, *, prefers_user: bool = False, prefers_latest: bool = False) -> None:
        self._matches = matches
        self._index = matches.index
        self._chunk_count = matches.chunk_count
        self._prefers_user = prefers_user
        self._prefers_latest = prefers_latest

    def select_top_chunks(self, budget: int) -> dict[int, float]:
        """Return the top scores by chunk index, in descending order. Their count scales with `budget`."""
        matches = self._matches
        bonuses = self._compute_score_bonuses()
        direct_scores = defaultdict(float, bonuses)
        for term, qualities in matches.qualities_by_term.items():
            for chunk_index, quality in qualities.items():
                direct_scores[chunk_index] += quality * matches.weights[term]
        candidate_count = max(_MIN_CANDIDATES, budget // _TOKENS_PER_CANDIDATE)
        candidates = heapq.nlargest(
            candidate_count * _SHORTLIST_FACTOR, zip(direct_scores.values(), direct_scores, strict=True)
        )
        candidates = heapq.nlargest(
            candidate_count,
            (
                (score * self._compute_relevance_prior(chunk_index), chunk_index)
                for score, chunk_index in candidates
            ),
        )
        scores = self._compute_scores(
            _add_adjacent_indexes((chunk_index for _, chunk_index in candidates), self._chunk_count), bonuses
        )
        ranked = sorted(
            (
                (score * self._compute_relevance_prior(chunk_index), chunk_index)
                for chunk_index, score in scores.items()
            ),
            reverse=True,
        )
        return {chunk_index: score for score, chunk_index in ranked}

    def _compute_scores(self, chunk_indexes: set[int], bonuses: dict[int, float]) -> dict[int, float]:
        """Return the summed weight of the distinct terms in and near each of `chunk_indexes`."""
        matches = self._matches
        matches.scan_frequent_word_forms(_add_adjacent_indexes(chunk_indexes, self._chunk_count))
        scores = {chunk_index: bonuses.get(chunk_index, 0) for chunk_index in chunk_indexes}
        region = {chunk_index - offset for chunk_index in chunk_indexes for offset in _PROXIMITY_FACTORS}
        for term, qualities in matches.qualities_by_term.items():
            factors: dict[int, float] = {}
            for match_index in region & qualities.keys():
                for offset, factor in _PROXIMITY_FACTORS.items():
                    if (chunk_index := match_index + offset) in chunk_indexes and factor * qualities[
                        match_index
                    ] > factors.get(chunk_index, 0):
                        factors[chunk_index] = factor * qualities[match_index]
            for chunk_index, factor in factors.items():
                scores[chunk_index] += factor * matches.weights[term]
        return scores

    def _compute_score_bonuses(self) -> dict[int, float]:
        """Return term-independent scores by chunk index, if `_prefers_user` or `_prefers_latest` is set."""
        bonuses: dict[int, float] = defaultdict(float)
        if not (self._prefers_user or self._prefers_latest):
            return bonuses
        for chunk_index in range(self._chunk_count)[-_MAX_BONUS_CHUNKS:]:
            _, kind, chunk_range = self._index.origins[chunk_index]
            if self._prefers_user and kind == "user" and len(chunk_range) < _MIN_PASTED_CHUNKS:
                bonuses[chunk_index] += _USER_BONUS
            if (
                self._prefers_latest
                and kind in ("user", "assistant")
                and chunk_index > _LATEST_BONUS_START_FRACTION * self._chunk_count
            ):
                bonuses[chunk_index] += (
                    _LATEST_BONUS * (chunk_index / self._chunk_count) ** _LATEST_BONUS_EXPONENT
                )
        return bonuses

    def _compute_relevance_prior(self, chunk_index: int) -> float:
        """Return the term-independent relevance factor of the chunk at `chunk_index`."""
        _, kind, chunk_range = self._index.origins[chunk_index]
        source_weight = (
            _USER_WEIGHT
            if self._prefers_user and kind == "user"
            else _KIND_WEIGHTS.get(kind, _DEFAULT_KIND_WEIGHT)
        )
        position = chunk_index / self._chunk_count
        recency_weight = (
            1
            + _RECENCY_WEIGHT * position
            + (_LATEST_WEIGHT * position**_LATEST_WEIGHT_EXPONENT if self._prefers_latest else 0)
        )
        # A long text has more chance matches, and a long chunk uses more of the budget.
        text_penalty = 1 + _TEXT_LENGTH_PENALTY * math.log(len(chunk_range))
        relative_length = (
            len(self._index.chunks[chunk_index]) + _CHUNK_OVERHEAD_CHARS
        ) / _TYPICAL_CHUNK_CHARS
        length_penalty = text_penalty * math.pow(relative_length, _CHUNK_LENGTH_EXPONENT)
        return source_weight * recency_weight / length_penalty


def _add_adjacent_indexes(chunk_indexes: Iterable[int], chunk_count: int) -> set[int]:
    return {
        chunk_index + offset
        for chunk_index in chunk_indexes
        for offset in (-1, 0, 1)
        if 0 <= chunk_index + offset < chunk_count
    }
