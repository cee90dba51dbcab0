"""Align two integer sequences."""

from bisect import bisect_left
from collections import Counter
from difflib import SequenceMatcher
from itertools import pairwise


def find_overlap_length(old: list[int], new: list[int]) -> int:
    """Return the length of the longest suffix of `old` that is a prefix of `new` (Knuth-Morris-Pratt)."""
    joined = [*new, -1, *old]
    borders = [0] * len(joined)
    for index in range(1, len(joined)):
        length = borders[index - 1]
        while length and joined[index] != joined[length]:
            length = borders[length - 1]
        borders[index] = length + (joined[index] == joined[length])
    return borders[-1]


def align_sequences(old: list[int], new: list[int]) -> dict[int, int]:
    """Return a strictly increasing mapping from indexes in `old` to indexes of equal values in `new`."""
    # `SequenceMatcher` is quadratic for many small edits, so run it only on the gaps between anchors.
    anchors = _find_unique_key_matches(old, new)
    pairs = dict(anchors)
    for (old_index, new_index), (old_end, new_end) in pairwise([(-1, -1), *anchors, (len(old), len(new))]):
        for block in SequenceMatcher(
            None, old[old_index + 1 : old_end], new[new_index + 1 : new_end]
        ).get_matching_blocks():
            pairs |= {
                old_index + 1 + block.a + offset: new_index + 1 + block.b + offset
                for offset in range(block.size)
            }
    return dict(sorted(pairs.items()))


def _find_unique_key_matches(old: list[int], new: list[int]) -> list[tuple[int, int]]:
    """Return the longest increasing sequence of index pairs whose key is unique in `old` and `new`."""
    old_indexes, new_indexes = _index_unique_keys(old), _index_unique_keys(new)
    ends: list[int] = []
    last_of_length: list[tuple[int, int]] = []
    previous: dict[tuple[int, int], tuple[int, int]] = {}
    for pair in ((index, new_indexes[key]) for key, index in old_indexes.items() if key in new_indexes):
        if length := bisect_left(ends, pair[1]):
            previous[pair] = last_of_length[length - 1]
        ends[length : length + 1] = [pair[1]]
        last_of_length[length : length + 1] = [pair]
    subsequence = last_of_length[-1:]
    while subsequence and subsequence[-1] in previous:
        subsequence.append(previous[subsequence[-1]])
    return subsequence[::-1]


def _index_unique_keys(numbers: list[int]) -> dict[tuple[int, ...], int]:
    """Return the indexes in `numbers` by unique key: one value, or a 3-gram if that value is not unique."""
    value_counts = Counter(numbers)
    keys = [
        tuple(numbers[index : index + (3 if value_counts[number] > 1 else 1)])
        for index, number in enumerate(numbers)
    ]
    key_counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
