"""A summary cache in process memory, with the same operations as `SummaryTable`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import Any

from cachetools import TLRUCache

from compactd.engine.clock import SYSTEM_CLOCK, Clock
from compactd.engine.effects import AcquireLease, GetCacheEntries, PutCacheEntry
from compactd.engine.summary.entries import CacheEntry, RunningEntry
from compactd.store.summary_entries import RENEWED_ON_READ


class MemorySummaryCache:
    """A thread-safe summary cache that evicts the least recently used entries.

    Args:
        max_size: The limit on the total size of all entries.
        measure_entry: Returns the size of an entry. By default `max_size` is a number of entries.
        get_ttl_seconds: Returns the time to live of an entry. By default entries do not expire.
        clock: The time source for expiry.
    """

    def __init__(
        self,
        max_size: int,
        *,
        measure_entry: Callable[[CacheEntry], int] = lambda _entry: 1,
        get_ttl_seconds: Callable[[CacheEntry], float] = lambda _entry: inf,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._entries: TLRUCache[str, CacheEntry] = TLRUCache(
            max_size,
            ttu=lambda _key, entry, now: now + get_ttl_seconds(entry),
            timer=clock.get_monotonic_time,
            getsizeof=measure_entry,
        )
        self._lock = threading.RLock()

    def get_entries(self, keys: list[str]) -> list[CacheEntry]:
        """Return the unexpired entries for `keys`, and restart the time to live of those in use."""
        with self._lock:
            entries = [entry for key in keys if (entry := self._entries.get(key))]
            for entry in entries:
                if isinstance(entry, RENEWED_ON_READ):
                    self.put_entry(entry)
        return entries

    def put_entry(self, entry: CacheEntry) -> None:
        """Store `entry`. An entry larger than `max_size` only removes the previous one for its key."""
        with self._lock, suppress(ValueError):
            self._entries.pop(entry.key, None)
            self._entries[entry.key] = entry

    def acquire_lease(self, key: str, replacing: CacheEntry | None = None) -> bool:
        """Lease `key` if it has no entry or its entry equals `replacing`, and return True on success."""
        with self._lock:
            is_available = self._entries.get(key) in (None, replacing)
            if is_available:
                self.put_entry(RunningEntry(key))
        return is_available

    def renew_lease(self, key: str) -> None:
        """Restart the time to live of the lease on `key`, if there is one."""
        with self._lock:
            if isinstance(entry := self._entries.get(key), RunningEntry):
                self.put_entry(entry)

    def release_lease(self, key: str) -> None:
        """Remove the lease on `key`, if there is one."""
        with self._lock:
            if isinstance(self._entries.get(key), RunningEntry):
                self._entries.pop(key, None)

    @contextmanager
    def open_handlers(self) -> Iterator[dict[type, Any]]:
        """Yield the handlers for one flow's cache effects, and release its remaining leases on exit."""
        leased_keys: set[str] = set()

        def acquire_lease(effect: AcquireLease) -> bool:
            if is_acquired := self.acquire_lease(effect.key, effect.replacing):
                leased_keys.add(effect.key)
            return is_acquired

        def put_entry(effect: PutCacheEntry) -> None:
            self.put_entry(effect.entry)
            leased_keys.discard(effect.entry.key)

        try:
            yield {
                GetCacheEntries: lambda effect: self.get_entries(effect.keys),
                AcquireLease: acquire_lease,
                PutCacheEntry: put_entry,
            }
        finally:
            for key in leased_keys:
                self.release_lease(key)
