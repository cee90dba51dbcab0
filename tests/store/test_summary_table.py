"""`SummaryTable`: eviction, expiry and leases."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from compactd.engine.summary.entries import InUseEntry, ReadyEntry
from compactd.store.database import open_database, parse_store_url
from compactd.store.summary_table import SummaryTable
from tests.support.postgres import postgres_url, store_url  # noqa: F401


@pytest.fixture
def summary_table(store_url):  # noqa: F811
    database = open_database(parse_store_url(store_url))
    yield SummaryTable(database, max_bytes=50_000)
    database.dispose()


def test_put_entry_evicts_oldest_entries_over_max_bytes(summary_table):
    keys = [str(number) for number in range(20)]
    assert summary_table.acquire_lease("job")
    for key in keys:
        summary_table.put_entry(ReadyEntry(key, "\0" + "x" * 9000))
    assert {entry.key for entry in summary_table.get_entries([*keys, "job"])} == {*keys[-5:], "job"}


def test_summary_table_expires_entries_unless_read_while_in_use(summary_table, monkeypatch):
    summary_table.put_entry(ReadyEntry("unused", "A."))
    summary_table.put_entry(InUseEntry("used", "B."))
    assert summary_table.acquire_lease("job")
    assert not summary_table.acquire_lease("job")
    start_time = time.time()
    for hours, expected_keys in ((20, {"unused", "used"}), (40, {"used"}), (70, set())):
        monkeypatch.setattr(time, "time", lambda hours=hours: start_time + hours * 3600)
        assert {entry.key for entry in summary_table.get_entries(["unused", "used", "job"])} == expected_keys
    assert summary_table.acquire_lease("job")


def test_acquire_lease_succeeds_once_across_threads_with_in_memory_database():
    table = SummaryTable(open_database(parse_store_url("sqlite:///:memory:")))
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(table.acquire_lease, [str(number // 4) for number in range(200)])) == 50
