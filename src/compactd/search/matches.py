"""Find the chunks that contain each query term, and weight the terms by inverse frequency."""

import math
from collections.abc import Collection, Iterator
from itertools import islice

from compactd.search.index import SearchIndex

# A word's frequency is estimated from its latest occurrences. Earlier ones are scanned, rarest word
# first, up to a limit for the whole query.
_SAMPLE_CHUNKS = 60
_MAX_SCANNED_CHUNKS = 3000
_IDF_EXPONENT = 0.8


class Matches:
    """The occurrences of `terms` in the first `chunk_count` chunks of `index`."""

    def __init__(self, index: SearchIndex, terms: dict[str, str], chunk_count: int) -> None:
        self.index = index
        self.chunk_count = chunk_count
        self.weights: dict[str, float] = {}
        """The weight of each term. Rarer terms have higher weights."""
        self.qualities_by_term: dict[str, dict[int, float]] = {term: {} for term in terms}
        """For each term, the match quality by index of the chunks that contain it."""
        self._partially_scanned_forms: list[tuple[str, str, float]] = []
        frequent_forms: list[tuple[float, str, str, float, Iterator[int]]] = []
        for term, word in terms.items():
            frequency = 0.0
            for needle, quality in index.find_word_forms(term, word).items():
                occurrences = index.get_search_text(term).find_chunks(needle, chunk_count)
                chunk_indexes = list(islice(occurrences, _SAMPLE_CHUNKS))
                self._record_matches(term, chunk_indexes, quality)
                estimated_count = (
                    len(chunk_indexes) * chunk_count / (chunk_count - chunk_indexes[-1])
                    if len(chunk_indexes) == _SAMPLE_CHUNKS
                    else len(chunk_indexes)
                )
                frequency += quality * estimated_count
                if len(chunk_indexes) == _SAMPLE_CHUNKS:
                    frequent_forms.append((estimated_count, term, needle, quality, occurrences))
            self.weights[term] = self.compute_term_weight(frequency)
        remaining_chunks = _MAX_SCANNED_CHUNKS
        for _, term, needle, quality, occurrences in sorted(frequent_forms, key=lambda form: form[0]):
            chunk_indexes = list(islice(occurrences, remaining_chunks))
            self._record_matches(term, chunk_indexes, quality)
            remaining_chunks -= len(chunk_indexes)
            if not remaining_chunks:
                self._partially_scanned_forms.append((term, needle, quality))

    def compute_term_weight(self, frequency: float) -> float:
        """Return the weight of a term that occurs in `frequency` chunks."""
        return math.pow(math.log(1 + (self.chunk_count + 1) / (frequency + 0.5)), _IDF_EXPONENT)

    def scan_frequent_word_forms(self, chunk_indexes: Collection[int]) -> None:
        """Scan `chunk_indexes` for the word forms that were too frequent for a full scan."""
        for term, needle, quality in self._partially_scanned_forms:
            search_text = self.index.get_search_text(term)
            self._record_matches(
                term,
                [
                    chunk_index
                    for chunk_index in chunk_indexes
                    if needle in search_text.get_chunk(chunk_index)
                ],
                quality,
            )

    def get_chunk_terms(self, chunk_index: int) -> list[str]:
        """Return the terms that occur in the chunk at `chunk_index`."""
        return [term for term, qualities in self.qualities_by_term.items() if chunk_index in qualities]

    def _record_matches(self, term: str, chunk_indexes: list[int], quality: float) -> None:
        qualities = self.qualities_by_term[term]
        qualities.update(
            {chunk_index: quality for chunk_index in chunk_indexes if qualities.get(chunk_index, 0) < quality}
        )
