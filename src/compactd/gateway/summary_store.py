"""Provides the gateway's summary cache and background jobs, and tolerates database failures."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from compactd.engine.clock import Clock
from compactd.engine.object_size import compute_object_size_bytes
from compactd.engine.summary.entries import CacheEntry
from compactd.gateway.monitoring import log, log_unexpected_error
from compactd.store.database import open_database, parse_store_url
from compactd.store.memory_cache import MemorySummaryCache
from compactd.store.summary_entries import LEASE_SECONDS, get_ttl_seconds
from compactd.store.summary_table import SummaryTable

T = TypeVar("T")

_DATABASE_TIMEOUT_SECONDS = 3
_RETRY_DELAY_SECONDS = 10
_MAX_FALLBACK_BYTES = 32 * 1024 * 1024
_MAX_TASKS = 512  # A background summary uses two tasks: its flow and its lease renewal.
_THREAD_COUNT = 4
_RENEWALS_PER_LEASE = 3


class SummaryStore:
    """The summary cache in a database, with a `MemorySummaryCache` as the fallback during failures."""

    def __init__(self, location: str, on_failure: Callable[[], None], clock: Clock) -> None:
        self._database = open_database(parse_store_url(location))
        self._table: SummaryTable | None = None
        self._clock = clock
        self._fallback = MemorySummaryCache(
            _MAX_FALLBACK_BYTES,
            measure_entry=compute_object_size_bytes,
            get_ttl_seconds=get_ttl_seconds,
            clock=clock,
        )
        self._on_failure = on_failure
        self._retry_at = 0.0
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "compactd-store")
        self._tasks: set[asyncio.Task[None]] = set()
        self._renewal_tasks: dict[str, asyncio.Task[None]] = {}

    async def get_entries(self, keys: list[str]) -> list[CacheEntry]:
        """Return the unexpired entries for `keys`."""
        return await self._run_operation(lambda table: table.get_entries(keys))

    async def acquire_lease(self, key: str, replacing: CacheEntry | None) -> bool:
        """Try to acquire the lease on `key`, and renew it until `put_entry` or `release_lease`."""
        if is_acquired := await self._run_operation(lambda table: table.acquire_lease(key, replacing)):
            self._renewal_tasks[key] = self._start_task(self._renew_lease(key))
        return is_acquired

    async def put_entry(self, entry: CacheEntry) -> None:
        """Store `entry`, which ends any lease on its key."""
        await self._run_operation(lambda table: table.put_entry(entry))
        if renewal := self._renewal_tasks.pop(entry.key, None):
            renewal.cancel()

    def release_lease(self, key: str) -> None:
        """Release the lease on `key`, so that another request need not wait for it to expire."""
        if renewal := self._renewal_tasks.pop(key, None):
            renewal.cancel()
            self._start_task(self._run_operation(lambda table: table.release_lease(key)))

    def start_job(self, job: Coroutine[Any, Any, None]) -> bool:
        """Run `job` in the background. Return False if `_MAX_TASKS` tasks are already running."""
        if len(self._tasks) >= _MAX_TASKS:
            job.close()
            return False
        self._start_task(job)
        return True

    def _start_task(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        return task

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log_unexpected_error("a background summary", error)

    async def _renew_lease(self, key: str) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / _RENEWALS_PER_LEASE)
            await self._run_operation(lambda table: table.renew_lease(key))

    async def _run_operation(self, operation: Callable[[SummaryTable | MemorySummaryCache], T]) -> T:
        """Run `operation` on the database, or on the fallback cache if the database has recently failed."""
        if self._clock.get_monotonic_time() >= self._retry_at:
            try:
                async with asyncio.timeout(_DATABASE_TIMEOUT_SECONDS):
                    return await asyncio.get_running_loop().run_in_executor(
                        self._executor, self._run_database_operation, operation
                    )
            except Exception as error:
                self._retry_at = self._clock.get_monotonic_time() + _RETRY_DELAY_SECONDS
                self._on_failure()
                log.warning(
                    "The store failed (%s). Summaries are cached in memory until it recovers.",
                    type(error).__name__,
                )
        return operation(self._fallback)

    def _run_database_operation(self, operation: Callable[[SummaryTable], T]) -> T:
        self._table = self._table or SummaryTable(self._database)
        return operation(self._table)

    async def close(self) -> None:
        """Cancel the background tasks and close the database."""
        for task in self._tasks:
            task.cancel()
        while self._tasks:  # A cancelled job starts another task to release its lease.
            await asyncio.wait(self._tasks)
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._database.dispose()
