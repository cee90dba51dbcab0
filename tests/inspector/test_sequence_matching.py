"""Tests for aligning the messages of an edited conversation with the original messages."""

import time
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from compactd.inspector.sequence_matching import align_sequences

INTEGER_LISTS = st.lists(st.integers(0, 12), max_size=30)


@settings(derandomize=True, max_examples=60)
@given(INTEGER_LISTS, INTEGER_LISTS)
def test_align_sequences_returns_equal_items_in_order(old, new):
    pairs = align_sequences(old, new)
    assert all(old[old_index] == new[new_index] for old_index, new_index in pairs.items())
    assert all(
        old_index < next_old and new_index < next_new
        for (old_index, new_index), (next_old, next_new) in pairwise(pairs.items())
    )
    assert bool(pairs) == bool(set(old) & set(new))


def test_align_sequences_scales_to_thousands_of_cleared_results():
    old = list(range(20_000))
    new = [number if number % 2 else 50_000 for number in old]
    start = time.process_time()
    assert align_sequences(old, new) == {index: index for index in old[1::2]}
    assert time.process_time() - start < 3
