"""The summary cache table for `--ahead` and `--auto`, with expiry and size-based eviction."""

import time

import sqlalchemy as sql

from compactd.engine.summary.entries import CacheEntry, RunningEntry, SummaryEntry
from compactd.store.database import (
    apply_migrations,
    build_insert_statement,
    open_database,
    translate_database_errors,
)
from compactd.store.summary_entries import (
    LEASE_SECONDS,
    RENEWED_ON_READ,
    decode_entry,
    decode_summary_entry,
    encode_entry,
    get_ttl_seconds,
)

MAX_BYTES = 256 * 1024 * 1024

# A read renews an entry at most this often, so that most reads need no write.
_RENEWAL_INTERVAL_SECONDS = 3600
_ROW_OVERHEAD_BYTES = 200

_TABLE = sql.Table(
    "compactd_summaries",
    sql.MetaData(),
    sql.Column("key", sql.Text, primary_key=True),
    sql.Column("expires", sql.Double, nullable=False),
    sql.Column("size", sql.Integer, nullable=False),
    sql.Column("entry", sql.LargeBinary, nullable=False),
    sql.Index("compactd_summaries_by_age", "expires", "size"),
)
_SELECT_UNEXPIRED = sql.select(_TABLE.c.key, _TABLE.c.expires, _TABLE.c.entry).where(
    _TABLE.c.key.in_(sql.bindparam("keys", expanding=True)), _TABLE.c.expires > sql.bindparam("now")
)


def _build_lease_filter(key: str) -> sql.ColumnElement[bool]:
    return (_TABLE.c.key == key) & (_TABLE.c.entry == encode_entry(RunningEntry(key)))


class SummaryTable:
    """The summary cache's entries in one database."""

    def __init__(self, database: sql.Engine, max_bytes: int = MAX_BYTES) -> None:
        apply_migrations(database, "summaries", [_TABLE.create])
        self._database = database
        self._max_bytes = max_bytes

    def get_entries(self, keys: list[str]) -> list[CacheEntry]:
        """Return the unexpired entries for `keys`, and restart the time to live of those in use."""
        now = time.time()
        with self._database.begin() as connection:
            rows = connection.execute(_SELECT_UNEXPIRED, {"keys": keys, "now": now}).all()
            entries = [decode_entry(row.entry) for row in rows]
            for row, entry in zip(rows, entries, strict=True):
                expires_at = now + get_ttl_seconds(entry)
                if (
                    isinstance(entry, RENEWED_ON_READ)
                    and row.expires < expires_at - _RENEWAL_INTERVAL_SECONDS
                ):
                    connection.execute(
                        _TABLE.update().where(_TABLE.c.key == row.key).values(expires=expires_at)
                    )
        return entries

    def acquire_lease(self, key: str, replacing: CacheEntry | None = None) -> bool:
        """Lease `key` if its entry is missing, expired or equal to `replacing`. Return True on success."""
        is_available = _TABLE.c.expires <= time.time()
        if replacing:
            is_available |= _TABLE.c.entry == encode_entry(replacing)
        with self._database.begin() as connection:
            return self._upsert_entry(connection, RunningEntry(key), is_available)

    def renew_lease(self, key: str) -> None:
        """Restart the time to live of the lease on `key`, if there is one."""
        with self._database.begin() as connection:
            connection.execute(
                _TABLE.update().where(_build_lease_filter(key)).values(expires=time.time() + LEASE_SECONDS)
            )

    def release_lease(self, key: str) -> None:
        """Remove the lease on `key`, if there is one."""
        with self._database.begin() as connection:
            connection.execute(_TABLE.delete().where(_build_lease_filter(key)))

    def put_entry(self, entry: CacheEntry) -> None:
        """Store `entry`, delete expired entries, and evict entries that exceed `max_bytes`."""
        with self._database.begin() as connection:
            self._upsert_entry(connection, entry, None)
        with self._database.begin() as connection:
            connection.execute(_TABLE.delete().where(_TABLE.c.expires <= time.time()))
            excess_bytes = (connection.scalar(sql.select(sql.func.sum(_TABLE.c.size))) or 0) - self._max_bytes
            if excess_bytes > 0:
                self._evict_entries(connection, excess_bytes)

    def _upsert_entry(
        self, connection: sql.Connection, entry: CacheEntry, update_condition: sql.ColumnElement[bool] | None
    ) -> bool:
        data = encode_entry(entry)
        values = {
            "expires": time.time() + get_ttl_seconds(entry),
            "size": len(data) + _ROW_OVERHEAD_BYTES,
            "entry": data,
        }
        insert = build_insert_statement(self._database, _TABLE).values(key=entry.key, **values)
        upsert = insert.on_conflict_do_update(index_elements=["key"], set_=values, where=update_condition)
        return connection.execute(upsert).rowcount > 0

    def _evict_entries(self, connection: sql.Connection, excess_bytes: int) -> None:
        outlives_lease = _TABLE.c.expires > time.time() + LEASE_SECONDS
        preceding_bytes = (
            sql.func.sum(_TABLE.c.size).over(order_by=[_TABLE.c.expires, _TABLE.c.key]) - _TABLE.c.size
        )
        by_expiry = sql.select(_TABLE.c.key, preceding_bytes.label("freed")).where(outlives_lease).subquery()
        connection.execute(
            _TABLE.delete().where(
                _TABLE.c.key.in_(sql.select(by_expiry.c.key).where(by_expiry.c.freed < excess_bytes))
            )
        )


def list_stored_summaries(url: sql.URL) -> list[SummaryEntry]:
    """Return the unexpired summary entries at `url`, latest first, without modifying the store."""
    database = open_database(url)
    with translate_database_errors(database), database.connect() as connection:
        if not sql.inspect(connection).has_table(_TABLE.name):
            return []
        rows = connection.scalars(sql.select(_TABLE.c.entry).where(_TABLE.c.expires > time.time()))
        summaries = list(filter(None, map(decode_summary_entry, rows)))
    return sorted(summaries, key=lambda entry: -entry.origin.written if entry.origin else 0)
