"""An expiring lock that allows one compaction per session at a time, across processes."""

import atexit
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from compactd.store.errors import StoreError
from compactd.store.log import Log

LEASE_SECONDS = 10

_RENEWAL_INTERVAL_SECONDS = LEASE_SECONDS / 3
_EXIT_TIMEOUT_SECONDS = 0.2
_ACTIVE_LEASES: set["Lease"] = set()


class Lease:
    """One attempt to acquire a session's lease. A thread renews an acquired lease until its release."""

    def __init__(self, log: Log, key: str) -> None:
        self._log = log
        self._key = key
        self._holder = secrets.token_hex(8)
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(
            target=self._renew_until_released, name="compactd-lease", daemon=True
        )
        self.is_needed: Callable[[], bool] = lambda: True
        """Returns whether the job can finish. A job with a closed loop or client cannot call `release`."""

    @property
    def is_released(self) -> bool:
        """Whether the lease was released, in which case another job may have acquired it."""
        return self._released.is_set()

    def acquire(self) -> bool:
        """Acquire the lease if it is available, and return whether that succeeded."""
        for other_lease in _ACTIVE_LEASES.copy():
            if other_lease._key == self._key and (other_lease.is_released or not other_lease.is_needed()):
                other_lease.release()
        if is_acquired := self._log.set_lease(self._key, self._holder, LEASE_SECONDS):
            _ACTIVE_LEASES.add(self)
            self._renewal_thread.start()
        return is_acquired

    def release(self, timeout: float | None = None) -> None:
        """Release the lease, and wait up to `timeout` seconds for the store to be updated."""
        self._released.set()
        if self._renewal_thread.is_alive():
            self._renewal_thread.join(timeout)

    def _renew_until_released(self) -> None:
        # At worst, an expired lease causes a duplicate summary, and only one of the two is committed.
        while not self._released.wait(_RENEWAL_INTERVAL_SECONDS) and self.is_needed():
            with suppress(StoreError):
                self._log.set_lease(self._key, self._holder, LEASE_SECONDS)
        self._released.set()
        with suppress(StoreError):
            self._log.set_lease(self._key, self._holder, 0)
        _ACTIVE_LEASES.discard(self)


@atexit.register
def _release_all_leases() -> None:
    """Release all leases of this process at exit, so that other processes need not wait for their expiry."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    for lease in _ACTIVE_LEASES.copy():
        lease.release(timeout=max(0, deadline - time.monotonic()))
