"""The stored format and the time to live of the summary cache's entries."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from compactd.engine.summary.entries import (
    CacheEntry,
    FailedEntry,
    InUseEntry,
    MarkerEntry,
    ReadyEntry,
    RecallEntry,
    RunningEntry,
    SummaryEntry,
    SummaryOrigin,
    TurnAdditions,
)
from compactd.history.messages import encode_json
from compactd.history.usage import Usage

LEASE_SECONDS = 10
RENEWED_ON_READ = (InUseEntry, RecallEntry)
"""The entry types whose time to live restarts when they are read."""

_FAILURE_TTL_SECONDS = 3600
_DEFAULT_TTL_SECONDS = 24 * 3600


@dataclass(frozen=True, slots=True)
class _EntryRow:
    """The stored form of every entry type. The field order is fixed, since leases compare encoded bytes."""

    key: str
    state: Literal["running", "failed", "ready", "in_use", "recalled", "marker"]
    summary: str = ""
    """The summary or, in the state `recalled`, the `TurnAdditions` as JSON."""
    usage: Usage | None = None
    failures: int = 0
    turn: int = 0
    origin: SummaryOrigin | None = None
    working_set: str | msgspec.UnsetType = msgspec.UNSET
    """Omitted if empty, so that the bytes of other entries are the same in every release."""


def get_ttl_seconds(entry: CacheEntry) -> float:
    """Return the time to live of `entry`."""
    if isinstance(entry, RunningEntry):
        return LEASE_SECONDS
    return _FAILURE_TTL_SECONDS if isinstance(entry, FailedEntry) else _DEFAULT_TTL_SECONDS


def encode_entry(entry: CacheEntry) -> bytes:
    """Return the stored bytes of `entry`."""
    match entry:
        case RunningEntry():
            row = _EntryRow(entry.key, "running")
        case FailedEntry():
            row = _EntryRow(entry.key, "failed", failures=entry.failure_count, turn=entry.reply_count)
        case ReadyEntry():
            row = _EntryRow(entry.key, "ready", entry.summary, entry.usage, origin=entry.origin)
        case InUseEntry():
            row = _EntryRow(
                entry.key,
                "in_use",
                entry.summary,
                entry.usage,
                origin=entry.origin,
                working_set=entry.working_set or msgspec.UNSET,
            )
        case RecallEntry():
            row = _EntryRow(entry.key, "recalled", encode_json(entry.additions))
        case MarkerEntry():
            row = _EntryRow(entry.key, "marker", origin=entry.origin)
        case _:
            raise TypeError(f"Entry type {type(entry).__name__} has no stored format.")
    return msgspec.json.encode(row)


def decode_entry(data: bytes) -> CacheEntry:
    """Return the entry that `data` encodes."""
    row = msgspec.json.decode(data, type=_EntryRow)
    match row.state:
        case "running":
            return RunningEntry(row.key)
        case "failed":
            return FailedEntry(row.key, row.failures, row.turn)
        case "ready" | "in_use":
            return _build_summary_entry(row)
        case "recalled":
            return RecallEntry(row.key, msgspec.json.decode(row.summary, type=TurnAdditions))
        case "marker":
            assert row.origin is not None, "Every marker is stored with its origin."
            return MarkerEntry(row.key, row.origin)


def decode_summary_entry(data: bytes) -> SummaryEntry | None:
    """Return the entry that `data` encodes if it is a summary. Other payloads are not decoded."""
    row = msgspec.json.decode(data, type=_EntryRow)
    return _build_summary_entry(row) if row.state in ("ready", "in_use") else None


def _build_summary_entry(row: _EntryRow) -> SummaryEntry:
    if row.state == "ready":
        return ReadyEntry(row.key, row.summary, row.origin, row.usage)
    return InUseEntry(row.key, row.summary, row.origin, row.usage, row.working_set or "")
