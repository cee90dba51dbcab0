"""Runs a session's compactions one at a time, in the foreground or the background, under its lease."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from compactd.engine.effects import Flow, Invoke, RunBlocking, Sleep, StartBackgroundJob
from compactd.engine.planner import SESSION_CONFIG
from compactd.history.messages import Json
from compactd.history.signing import is_compactd_signature
from compactd.sdk.client_wrapper import get_client_policy
from compactd.sdk.session.compaction import Compaction
from compactd.sdk.session.errors import CompactionUnsupported
from compactd.sdk.session.lease import Lease
from compactd.sdk.session.sizing import SessionSize
from compactd.sdk.session.state import View
from compactd.sdk.session.state_log import SessionLog
from compactd.sdk.session.summary_writer import SummaryWriter
from compactd.store.errors import SessionConflict, StoreError
from compactd.store.log import Head

_POLL_INTERVAL_SECONDS = 0.05

logger = logging.getLogger("compactd")


class CompactionScheduler:
    """Acquires the session's lease, runs `writer`, and passes each result to `on_compaction`."""

    def __init__(
        self,
        client: Any,
        log: SessionLog,
        writer: SummaryWriter,
        on_compaction: Callable[[Compaction], Any] | None,
    ) -> None:
        self._client = client
        self._log = log
        self._writer = writer
        self._on_compaction = on_compaction

    def start_background_job(self, size: SessionSize, options: Json) -> Flow[None]:
        """Start a background compaction if `size` reaches the trigger and no process has the lease."""
        cut = size.find_background_cut()
        if cut is None:
            return
        lease = Lease(self._log.entries, size.state.head.key)
        origin_number = size.state.view.origin_number

        def mark_job_started(view: View, _head: Head) -> View | None:
            return (
                replace(view, unfinished_job_count=view.unfinished_job_count + 1)
                if view.origin_number == origin_number
                else None
            )

        is_job_running = None
        try:
            # The job is logged before the turn returns, so that the next turn can detect a lost job.
            with suppress(StoreError, SessionConflict):
                if (yield RunBlocking(lambda: lease.acquire() and self._log.update_view(mark_job_started))):
                    is_job_running = yield StartBackgroundJob(
                        self._run_background_job(lease, size, cut, options)
                    )
                    lease.is_needed = lambda: is_job_running() and not self._client.is_closed()
        finally:
            if not is_job_running:
                lease.release(timeout=0)

    def retry_unfinished_job(self, size: SessionSize, options: Json) -> Flow[None]:
        """Compact in the foreground if a background job is unfinished and its lease is no longer held."""

        def find_cut(latest_size: SessionSize) -> int | None:
            return latest_size.find_background_cut() if latest_size.state.view.unfinished_job_count else None

        if size.state.view.unfinished_job_count:
            budget = self._compute_background_budget(size)
            yield from self.run_compaction(size, find_cut, options, budget=budget, wait=False)

    def run_compaction(
        self,
        size: SessionSize,
        find_cut: Callable[[SessionSize], int | None],
        options: Json,
        instructions: str | None = None,
        *,
        budget: int | None = None,
        wait: bool = True,
        is_required: bool = False,
    ) -> Flow[Compaction | None]:
        """Compact in the foreground, at the cut that `find_cut` returns for the latest state.

        If another compaction is running, wait for it, or return None if `wait` is false. If `is_required`
        and the server returns no summary, use the record as the summary.
        """
        lease = Lease(self._log.entries, size.state.head.key)
        origin_number = size.state.view.origin_number
        compaction = None
        try:
            while not (yield RunBlocking(lease.acquire)):
                if not wait:
                    return None
                yield Sleep(_POLL_INTERVAL_SECONDS)
                yield RunBlocking(self._log.refresh_state)
            size = size.replace_state((yield RunBlocking(self._log.refresh_state)))
            cut = find_cut(size)
            was_just_compacted = size.state.view.origin_number > origin_number
            if was_just_compacted and not instructions and (cut or 0) <= 1:
                return Compaction.from_view(size.state.view)
            if cut and is_required:
                compaction = yield from self._writer.write_summary_or_record(size, cut, options)
            elif cut:
                budget = budget or size.summary_budget
                compaction = yield from self._writer.write_summary(size, cut, budget, options, instructions)
            yield RunBlocking(lease.release)
        finally:
            lease.release(timeout=0)
        yield from self._report_compaction(compaction)
        return compaction

    def _run_background_job(self, lease: Lease, size: SessionSize, cut: int, options: Json) -> Flow[None]:
        try:
            if not lease.is_released:
                budget = self._compute_background_budget(size)
                compaction = yield from self._writer.write_summary(size, cut, budget, options)
                yield RunBlocking(lease.release)
                yield from self._report_compaction(compaction)
        except CompactionUnsupported as error:
            size.model.was_compaction_rejected = True
            logger.warning("%s", error)
        except SessionConflict:
            logger.info("A background summary was discarded because its session was deleted.")
        except Exception as error:
            logger.warning(
                "A background summary failed (%s). The history is unchanged.", type(error).__name__
            )
        finally:
            lease.release(timeout=0)

    def _compute_background_budget(self, size: SessionSize) -> int:
        """Return the budget for `size`, reduced only for compactd since other servers truncate summaries."""
        view = size.state.view
        is_compactd = get_client_policy(self._client) or is_compactd_signature(
            (view.block or {}).get("signature") or ""
        )
        if not is_compactd or view.failure_count:
            return size.summary_budget
        return SESSION_CONFIG.compute_background_budget(size.summary_budget, size.trigger)

    def _report_compaction(self, compaction: Compaction | None) -> Flow[None]:
        callback = self._on_compaction
        if compaction and callback:
            try:
                yield Invoke(lambda: callback(compaction))
            except Exception:
                logger.exception("on_compaction raised an exception. The compaction remains committed.")
