"""Split a conversation's text into chunks, and find the chunks that contain a term.

An inverted index would be too slow to build in Python. Instead, each ASCII word is assigned a
one-character code, and the conversation is stored as a string of codes that `str.find` scans in
microseconds. Words in other scripts are stored verbatim in a second string.
"""

import re
import sys
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, filterfalse, islice, pairwise, repeat
from typing import NamedTuple

from compactd.history.messages import Json
from compactd.search.sources import TextExtractor
from compactd.search.terms import normalize_text, stem_word

# A chunk ends at a line break if possible, otherwise at the end of a sentence or a word.
_CHUNK = re.compile(r".{1,260}\Z|.{60,260}\n|.{60,260}(?:[.!?] |[。！？])|.{60,260} |.{260}", re.DOTALL)
_ASCII_WORD_TABLE = bytes(byte if byte < 128 and chr(byte).isalnum() else 32 for byte in range(255)) + b"\xff"
_CHUNK_SEPARATOR = b"\xff"  # This byte never occurs in UTF-8.
_BATCH_CHUNKS = 500
_MAX_PREFIX_FORMS = 8
_MAX_SCANNED_FORMS = 300
# Match quality of a word form, relative to an exact match.
_SAME_STEM_QUALITY = 0.9
_PREFIX_QUALITY = 0.5
_BYTES_PER_TEXT = 240
_BYTES_PER_CHUNK = 64
_BYTES_PER_WORD = 220
_BYTES_PER_SEGMENT = 1024
_SEGMENT_CHARS = 256 * 1024


class Origin(NamedTuple):
    """The message index, kind and chunk range of an indexed text."""

    message: int
    kind: str
    chunk_range: range


class _PackedParts(NamedTuple):
    """One string per chunk, concatenated as UTF-8, and the length of each in characters."""

    data: bytes
    lengths: Sequence[int]


class IndexSegment(NamedTuple):
    """The index data of consecutive texts, without the texts. Valid only after the same earlier segments."""

    texts_hash: int
    chunk_counts: Sequence[int]
    """The number of chunks in each text."""
    chunk_lengths: Sequence[int]
    coded: _PackedParts
    folded: _PackedParts
    new_words: bytes

    @property
    def size(self) -> int:
        """The memory that the segment retains, in bytes."""
        parts = (self.chunk_counts, self.chunk_lengths, *self.coded, *self.folded, self.new_words)
        return _BYTES_PER_SEGMENT + sum(map(sys.getsizeof, parts))


class JoinedChunks:
    """The concatenated searchable forms of all chunks, with the start offset of each chunk."""

    def __init__(self) -> None:
        self.text = ""
        self.starts = array("q", [0])

    def extend(self, packed_parts: list[_PackedParts]) -> None:
        """Append `packed_parts`, which contain one string per new chunk."""
        lengths = chain.from_iterable(parts.lengths for parts in packed_parts)
        self.starts.extend(accumulate(lengths, initial=self.starts.pop()))
        self.text += "".join([parts.data.decode(errors="surrogatepass") for parts in packed_parts])

    def get_chunk(self, chunk_index: int) -> str:
        """Return the searchable form of the chunk at `chunk_index`."""
        return self.text[self.starts[chunk_index] : self.starts[chunk_index + 1]]

    def find_chunks(self, needle: str, end: int) -> Iterator[int]:
        """Yield the indexes below `end` of the chunks that contain `needle`, in descending order."""
        while (offset := self.text.rfind(needle, 0, self.starts[end])) >= 0:
            end = bisect_right(self.starts, offset) - 1
            yield end


class SearchIndex:
    """A full-text index of a conversation. Threads that share an instance must acquire its `lock`.

    `cached_segments` are the first `segments` of an earlier index. They are reused up to the first one whose
    texts differ, which is about ten times faster than indexing those texts again.
    """

    def __init__(self, messages: Iterable[Json] = (), cached_segments: Iterable[IndexSegment] = ()) -> None:
        self._segments: list[IndexSegment] = []
        self._cached_segments = deque(cached_segments)
        self.lock = threading.Lock()
        self.message_count = 0
        """The number of messages."""
        self.chunks: list[str] = []
        self.origins: list[Origin] = []
        """The origin of each chunk."""
        self._coded, self._folded = JoinedChunks(), JoinedChunks()
        # Codes are reused after a million distinct words, which at worst causes a false match.
        codes = map(chr, chain.from_iterable(repeat(range(1, sys.maxunicode))))
        self._codes: dict[bytes, str] = defaultdict(codes.__next__, {_CHUNK_SEPARATOR: "\0"})
        self._vocabulary = b" "
        self._extractor = TextExtractor()
        self._text_bytes = 0
        self.extend(messages)

    @property
    def size(self) -> int:
        """An upper estimate of the memory that the index retains apart from its `segments`, in bytes."""
        joined_bytes = sum(map(sys.getsizeof, (self._coded.text, self._folded.text)))
        vocabulary_bytes = len(self._codes) * _BYTES_PER_WORD + 2 * len(self._vocabulary)
        overhead_bytes = (
            len(self.chunks) * _BYTES_PER_CHUNK + len(self._extractor.recall_call_ids) * _BYTES_PER_TEXT
        )
        return self._text_bytes + joined_bytes + vocabulary_bytes + overhead_bytes

    @property
    def segments(self) -> list[IndexSegment]:
        """The index segments, reusable as `cached_segments` of a later index of the same conversation."""
        return [*self._segments, *self._cached_segments]

    def extend(self, messages: Iterable[Json]) -> None:
        """Append `messages`, which must be in Messages API format, to the index."""
        texts, sources = [], []
        for message in messages:
            for kind, text in self._extractor.extract_texts(message):
                texts.append(text)
                sources.append((self.message_count, kind))
            self.message_count += 1
        offsets = [0, *accumulate(map(len, texts))]
        segments = []
        start = 0
        chunk_index = len(self.chunks)
        while start < len(texts):
            end = bisect_left(offsets, offsets[start] + _SEGMENT_CHARS)
            segment, chunks = self._restore_segment(texts, start) or self._build_segment(texts[start:end])
            segments.append(segment)
            self.chunks += chunks
            self._text_bytes += sum(map(str.__sizeof__, chunks)) + len(segment.chunk_counts) * _BYTES_PER_TEXT
            start += len(segment.chunk_counts)
        chunk_counts = chain.from_iterable(segment.chunk_counts for segment in segments)
        for source, count in zip(sources, chunk_counts, strict=True):
            self.origins += [Origin(*source, range(chunk_index, chunk_index + count))] * count
            chunk_index += count
        self._coded.extend([segment.coded for segment in segments])
        self._folded.extend([segment.folded for segment in segments])
        self._vocabulary += b"".join([segment.new_words for segment in segments])
        self._segments += segments

    def count_chunks_before(self, end: int | None) -> int:
        """Return the number of chunks in the first `end` messages, or in all messages if `end` is `None`."""
        return len(self.chunks) if end is None else bisect_left(self.origins, (end,))

    def get_search_text(self, term: str) -> JoinedChunks:
        """Return the string to scan for `term`: the word codes if it is ASCII, else the normalized text."""
        return self._coded if term.isascii() else self._folded

    def find_word_forms(self, term: str, word: str) -> dict[str, float]:
        """Return the search strings for `term`, each mapped to its match quality for the query `word`."""
        if not term.isascii():
            return {term: 1}
        forms = {word: 1.0}
        if len(term) > 2 and term.isalpha():
            # The vocabulary is in order of first use, so later messages never displace a form.
            prefix_matches = re.finditer(rb" (%b[a-z]*+\d?)(?= )" % term.encode(), self._vocabulary)
            extended_forms = [form[1].decode() for form in islice(prefix_matches, _MAX_SCANNED_FORMS)]
            same_stem_forms = (form for form in extended_forms if stem_word(form) == term)
            prefix_forms = extended_forms[:_MAX_PREFIX_FORMS] if len(term) > 3 else []
            forms = (
                dict.fromkeys(prefix_forms, _PREFIX_QUALITY)
                | dict.fromkeys(same_stem_forms, _SAME_STEM_QUALITY)
                | forms
            )
        codes = ((self._codes.get(form.encode()), quality) for form, quality in forms.items())
        return {code: quality for code, quality in codes if code}

    def _restore_segment(self, texts: list[str], start: int) -> tuple[IndexSegment, list[str]] | None:
        """Return the next cached segment and its chunks, or `None` unless it matches `texts` at `start`."""
        if not self._cached_segments:
            return None
        segment = self._cached_segments[0]
        texts = texts[start : start + len(segment.chunk_counts)]
        if hash(tuple(texts)) != segment.texts_hash:
            # Codes depend on all earlier words, so no later segment is valid either.
            self._cached_segments.clear()
            return None
        self._cached_segments.popleft()
        for word in segment.new_words.split():
            self._codes[word]  # The first lookup assigns the next code.
        joined, offsets = "".join(texts), accumulate(segment.chunk_lengths, initial=0)
        return segment, [joined[left:right] for left, right in pairwise(offsets)]

    def _build_segment(self, texts: list[str]) -> tuple[IndexSegment, list[str]]:
        """Return the segment and the chunks for `texts`, and assign codes to new words."""
        chunks_by_text = list(map(_CHUNK.findall, texts))
        chunks = list(chain.from_iterable(chunks_by_text))
        previous_word_count = len(self._codes)
        coded = []
        folded = list(map(normalize_text, chunks))
        # Batching keeps the per-word loop in C.
        for start in range(0, len(folded), _BATCH_CHUNKS):
            data = b" \xff ".join(
                [text.encode(errors="replace") for text in folded[start : start + _BATCH_CHUNKS]]
            )
            words = data.translate(_ASCII_WORD_TABLE).split()
            coded += "".join(map(self._codes.__getitem__, words)).split("\0")
        new_words = list(islice(reversed(self._codes), len(self._codes) - previous_word_count))
        segment = IndexSegment(
            hash(tuple(texts)),
            array("I", map(len, chunks_by_text)),
            array("H", map(len, chunks)),
            _pack_chunk_strings(coded),
            _pack_chunk_strings(
                ["" if text.isascii() else _extract_non_ascii_words(text) for text in folded]
            ),
            b" ".join([*reversed(new_words), b""]),
        )
        return segment, chunks


def _pack_chunk_strings(parts: list[str]) -> _PackedParts:
    return _PackedParts("".join(parts).encode(errors="surrogatepass"), array("H", map(len, parts)))


def _extract_non_ascii_words(text: str) -> str:
    return " ".join(filterfalse(str.isascii, text.split())) + " "
