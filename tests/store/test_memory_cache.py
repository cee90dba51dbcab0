"""`MemorySummaryCache`: eviction, expiry and leases."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from compactd.engine.clock import Clock
from compactd.engine.effects import AcquireLease, PutCacheEntry
from compactd.engine.summary.entries import FailedEntry, InUseEntry, ReadyEntry, RunningEntry
from compactd.store.memory_cache import MemorySummaryCache
from compactd.store.summary_entries import get_ttl_seconds

HOUR_SECONDS = 3600


class ManualTime:
    def __init__(self):
        self.now = 0
        self.clock = Clock(get_monotonic_time=lambda: self.now)


@pytest.fixture
def manual_time():
    return ManualTime()


@pytest.fixture
def summary_cache(manual_time):
    return MemorySummaryCache(10, get_ttl_seconds=get_ttl_seconds, clock=manual_time.clock)


def get_cached_keys(cache, *keys):
    return [entry.key for entry in cache.get_entries(list(keys))]


def test_put_entry_evicts_least_recently_used_entry():
    cache = MemorySummaryCache(2)
    cache.put_entry(ReadyEntry("a", "A."))
    cache.put_entry(ReadyEntry("b", "B."))
    cache.get_entries(["a"])
    cache.put_entry(ReadyEntry("c", "C."))
    assert get_cached_keys(cache, "a", "b", "c") == ["a", "c"]


def test_put_entry_bounds_total_measured_size():
    cache = MemorySummaryCache(100, measure_entry=lambda entry: len(entry.summary))
    for key in "abcd":
        cache.put_entry(ReadyEntry(key, "x" * 40))
    assert get_cached_keys(cache, *"abcd") == ["c", "d"]


def test_put_entry_ends_lease_when_entry_is_oversized():
    cache = MemorySummaryCache(100, measure_entry=lambda entry: len(repr(entry)))
    cache.acquire_lease("a")
    cache.put_entry(ReadyEntry("a", "x" * 101))
    assert cache.get_entries(["a"]) == []


def test_memory_cache_does_not_expire_entries_by_default(manual_time):
    cache = MemorySummaryCache(10, clock=manual_time.clock)
    cache.put_entry(ReadyEntry("ready", "A."))
    cache.acquire_lease("job")
    manual_time.now = 1000 * HOUR_SECONDS
    assert get_cached_keys(cache, "ready", "job") == ["ready", "job"]


def test_memory_cache_expires_entries_unless_read_while_in_use(summary_cache, manual_time):
    for entry in (FailedEntry("failed", 1, 1), ReadyEntry("ready", "A."), InUseEntry("used", "B.")):
        summary_cache.put_entry(entry)
    expected_keys_by_hour = {0.5: ["failed", "ready", "used"], 20: ["ready", "used"], 40: ["used"], 70: []}
    for hour, expected_keys in expected_keys_by_hour.items():
        manual_time.now = hour * HOUR_SECONDS
        assert get_cached_keys(summary_cache, "failed", "ready", "used") == expected_keys


def test_memory_cache_expires_lease_unless_renewed(summary_cache, manual_time):
    ttl_seconds = get_ttl_seconds(RunningEntry("any"))
    summary_cache.acquire_lease("renewed")
    summary_cache.acquire_lease("abandoned")
    manual_time.now = ttl_seconds * 0.75
    summary_cache.renew_lease("renewed")
    manual_time.now = ttl_seconds * 1.5
    assert not summary_cache.acquire_lease("renewed")
    assert summary_cache.acquire_lease("abandoned")


def test_acquire_lease_replaces_only_equal_entry(summary_cache):
    summary_cache.put_entry(FailedEntry("a", 2, 9))
    assert not summary_cache.acquire_lease("a")
    assert not summary_cache.acquire_lease("a", FailedEntry("a", 1, 5))
    assert summary_cache.acquire_lease("a", FailedEntry("a", 2, 9))


def test_acquire_lease_succeeds_once_under_concurrent_calls():
    cache = MemorySummaryCache(100)
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(cache.acquire_lease, [str(number // 4) for number in range(200)])) == 50


def test_release_lease_keeps_summary(summary_cache):
    summary_cache.put_entry(ReadyEntry("a", "A."))
    summary_cache.release_lease("a")
    assert get_cached_keys(summary_cache, "a") == ["a"]


def test_open_handlers_releases_only_leases_acquired_through_handlers(summary_cache):
    summary_cache.acquire_lease("foreign")
    failure = FailedEntry("retried", 1, 1)
    with pytest.raises(KeyboardInterrupt), summary_cache.open_handlers() as handlers:
        for key in ("foreign", "retried", "abandoned"):
            handlers[AcquireLease](AcquireLease(key))
        handlers[PutCacheEntry](PutCacheEntry(failure))
        summary_cache.acquire_lease("retried", failure)
        raise KeyboardInterrupt
    assert get_cached_keys(summary_cache, "foreign", "retried", "abandoned") == ["foreign", "retried"]
