"""The interface of a session's append-only log, and an in-memory implementation. Entries are opaque bytes.

Each entry kind is numbered separately, so that a background summary never conflicts with a turn.
"""

import threading
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

EntryKind = Literal["turn", "view", "setup"]


class Entry(NamedTuple):
    """One log entry: a turn, a compacted view of the history, or the session's options."""

    kind: EntryKind
    number: int
    data: bytes


class Head(NamedTuple):
    """A log's counters. `key` is empty before the first write, and changes if a session ID is reused."""

    key: str = ""
    messages: int = 0
    turns: int = 0
    views: int = 0
    setups: int = 0

    def get_changed_fields(self, after: "Head") -> dict[str, object]:
        """Return the fields whose values differ between `self` and `after`, with the values of `after`."""
        return {name: new for name, old, new in zip(self._fields, self, after, strict=True) if new != old}


class Log(Protocol):
    """The storage interface for one session's entries."""

    def read_head(self) -> Head:
        """Return the log's current key and counters."""

    def read_entries(self, key: str, kind: EntryKind, first: int, last: int) -> list[Entry]:
        """Return the entries of `kind` in order, rounding `first` and `last` down to entry numbers."""

    def append_entries(self, before: Head, after: Head, entries: Sequence[Entry]) -> bool:
        """Append `entries` and update the head from `before` to `after`, atomically.

        Return False, without writing, if another writer changed the key or one of the updated counters.
        """

    def set_lease(self, key: str, holder: str, seconds: float) -> bool:
        """Acquire or renew the summary lease for `holder`, or release it if `seconds` is 0.

        Return False if the lease belongs to another holder.
        """


class MemoryLog:
    """A `Log` in process memory."""

    def __init__(self) -> None:
        self._head = Head()
        self._entries: dict[EntryKind, list[Entry]] = defaultdict(list)
        self._lease_holder = ""
        self._leased_until = 0.0
        self._lock = threading.Lock()

    def read_head(self) -> Head:
        """Return the log's current key and counters."""
        return self._head

    def read_entries(self, key: str, kind: EntryKind, first: int, last: int) -> list[Entry]:
        """Return the entries of `kind` numbered `first` to `last`."""
        entries = self._entries[kind]
        start, stop = (
            bisect_right(entries, number, key=lambda entry: entry.number) for number in (first, last)
        )
        return entries[max(0, start - 1) : stop]

    def append_entries(self, before: Head, after: Head, entries: Sequence[Entry]) -> bool:
        """Append `entries` atomically, or return False on a write conflict."""
        changes = before.get_changed_fields(after)
        with self._lock:
            if any(getattr(self._head, name) != getattr(before, name) for name in changes):
                return False
            for entry in entries:
                self._entries[entry.kind].append(entry)
            self._head = self._head._replace(**changes)  # type: ignore[arg-type]
        return True

    def set_lease(self, key: str, holder: str, seconds: float) -> bool:
        """Acquire, renew or release the summary lease, and return whether that succeeded."""
        with self._lock:
            if holder != self._lease_holder and time.monotonic() < self._leased_until:
                return False
            self._lease_holder = holder
            self._leased_until = time.monotonic() + seconds
        return True
