"""Tests that an index that reuses cached segments equals an index built without them."""

import random

import pytest

from compactd.search import SearchIndex, find_passages, index
from tests.search.samples import DISTRACTORS, FACTS_BY_QUERY, make_user_messages


@pytest.mark.parametrize("seed", range(30))
def test_search_index_is_unaffected_by_cached_segments(monkeypatch, seed):
    monkeypatch.setattr(index, "_SEGMENT_CHARS", 200)
    generator = random.Random(seed)
    texts = [*FACTS_BY_QUERY.values(), *DISTRACTORS, "", "단어 \ud800 😀 " * 80, " ".join(DISTRACTORS)]
    generator.shuffle(texts)
    segments = SearchIndex(make_user_messages(*texts)).segments[: generator.choice([None, 1, 3])]
    start = generator.randrange(len(texts))
    texts[start : generator.choice([start, start + 1, None])] = generator.choice([[], ["An edited text."]])
    messages = make_user_messages(*texts)
    split_index = generator.choice([len(texts), generator.randint(0, len(texts))])

    restored = SearchIndex(messages[:split_index], segments)
    expected = SearchIndex(messages)
    restored.extend(messages[split_index:])

    assert restored.chunks == expected.chunks
    assert restored.origins == expected.origins
    for query in [*FACTS_BY_QUERY, "단어", "edited"]:
        assert find_passages(restored, query) == find_passages(expected, query)
