"""The stored bytes of each summary cache entry. Workers of different releases share one table."""

import pytest

from compactd.engine.summary.entries import (
    FailedEntry,
    InUseEntry,
    MarkerEntry,
    ReadyEntry,
    RecallEntry,
    RunningEntry,
    SummaryOrigin,
    TurnAdditions,
)
from compactd.history.usage import Usage
from compactd.store.summary_entries import decode_entry, encode_entry

ORIGIN = SummaryOrigin("m", 4, 1.5, 6, "digest", 6, True)
STORED_ENTRIES = [
    (
        RunningEntry("k"),
        rb'{"key":"k","state":"running","summary":"","usage":null,"failures":0,"turn":0,"origin":null}',
    ),
    (
        FailedEntry("k", 2, 9),
        rb'{"key":"k","state":"failed","summary":"","usage":null,"failures":2,"turn":9,"origin":null}',
    ),
    (
        ReadyEntry("k", "Text.", ORIGIN, Usage(7, 3)),
        rb'{"key":"k","state":"ready","summary":"Text.","usage":{"input_tokens":7,"output_tokens":3,'
        rb'"cache_creation_input_tokens":0,"cache_read_input_tokens":0},"failures":0,"turn":0,'
        rb'"origin":{"model":"m","messages":4,"written":1.5,"request_length":6,"system_digest":"digest",'
        rb'"private_since":6,"is_shared":true}}',
    ),
    (
        InUseEntry("k", "Text.", ORIGIN),
        rb'{"key":"k","state":"in_use","summary":"Text.","usage":null,"failures":0,"turn":0,'
        rb'"origin":{"model":"m","messages":4,"written":1.5,"request_length":6,"system_digest":"digest",'
        rb'"private_since":6,"is_shared":true}}',
    ),
    (
        RecallEntry("k", TurnAdditions({3: "Passage."})),
        rb'{"key":"k","state":"recalled","summary":"{\"passages\":{\"3\":\"Passage.\"},\"rounds\":[],'
        rb'\"reply_digest\":\"\"}","usage":null,"failures":0,"turn":0,"origin":null}',
    ),
    (
        MarkerEntry("k", ORIGIN),
        rb'{"key":"k","state":"marker","summary":"","usage":null,"failures":0,"turn":0,'
        rb'"origin":{"model":"m","messages":4,"written":1.5,"request_length":6,"system_digest":"digest",'
        rb'"private_since":6,"is_shared":true}}',
    ),
]


@pytest.mark.parametrize(
    ("entry", "stored_bytes"), STORED_ENTRIES, ids=[type(entry).__name__ for entry, _ in STORED_ENTRIES]
)
def test_cache_entry_round_trips_through_stored_bytes(entry, stored_bytes):
    assert encode_entry(entry) == stored_bytes
    assert decode_entry(stored_bytes) == entry
