"""Database tables for session logs, with one row per session and one row per entry."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sql

from compactd.store.database import (
    apply_migrations,
    build_insert_statement,
    get_shared_database,
    parse_store_url,
    translate_database_errors,
)
from compactd.store.errors import StoreError
from compactd.store.log import Entry, EntryKind, Head

MAX_SESSION_ID_CHARS = 512

_SCHEMA = sql.MetaData()
_SESSIONS_TABLE = sql.Table(
    "compactd_sessions",
    _SCHEMA,
    sql.Column("id", sql.Text, primary_key=True),
    sql.Column("key", sql.Text, nullable=False),
    *(sql.Column(counter_name, sql.BigInteger, nullable=False) for counter_name in Head._fields[1:]),
    sql.Column("created", sql.Double, nullable=False),
    sql.Column("updated", sql.Double, nullable=False),
    sql.Column("lease_holder", sql.Text, nullable=False, server_default=""),
    sql.Column("leased_until", sql.Double, nullable=False, server_default="0"),
)
_ENTRIES_TABLE = sql.Table(
    "compactd_session_log",
    _SCHEMA,
    sql.Column("key", sql.Text, primary_key=True),
    sql.Column("kind", sql.Text, primary_key=True),
    sql.Column("number", sql.BigInteger, primary_key=True, autoincrement=False),
    # The data is bytes, since PostgreSQL's text and jsonb cannot contain NUL.
    sql.Column("data", sql.LargeBinary, nullable=False),
)
_MIGRATIONS = [_SCHEMA.create_all]

_SELECT_HEAD = sql.select(*(_SESSIONS_TABLE.c[name] for name in Head._fields)).where(
    _SESSIONS_TABLE.c.id == sql.bindparam("id")
)
_KEY_AND_KIND_FILTER = (
    _ENTRIES_TABLE.c.key == sql.bindparam("key"),
    _ENTRIES_TABLE.c.kind == sql.bindparam("kind"),
)
_SELECT_START_NUMBER = sql.select(sql.func.max(_ENTRIES_TABLE.c.number)).where(
    *_KEY_AND_KIND_FILTER, _ENTRIES_TABLE.c.number <= sql.bindparam("first")
)
_SELECT_ENTRIES = (
    sql.select(_ENTRIES_TABLE.c.number, _ENTRIES_TABLE.c.data)
    .where(*_KEY_AND_KIND_FILTER, _ENTRIES_TABLE.c.number <= sql.bindparam("last"))
    .where(
        _ENTRIES_TABLE.c.number
        >= sql.func.coalesce(_SELECT_START_NUMBER.correlate(None).scalar_subquery(), 0)
    )
    .order_by(_ENTRIES_TABLE.c.number)
)


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """The metadata of a stored session.

    Attributes:
        id: The session ID.
        turns: The number of turns.
        messages: The number of messages.
        created: The time of the first write, in UTC.
        updated: The time of the latest write, in UTC.
    """

    id: str
    turns: int
    messages: int
    created: datetime
    updated: datetime


class SessionTables:
    """The session tables of the store at `location`, which are created or migrated on construction."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        url = parse_store_url(location)
        if url.drivername == "sqlite" and not url.database:
            raise StoreError(
                "A durable session cannot use an in-memory store. Use a file, such as sqlite:///sessions.db."
            )
        self._database = get_shared_database(url)
        with translate_database_errors(self._database):
            apply_migrations(self._database, "sessions", _MIGRATIONS)

    def open_log(self, session_id: str) -> "StoredLog":
        """Return the log of session `session_id`, which need not exist yet."""
        return StoredLog(self._database, _validate_session_id(session_id))

    def list_sessions(self) -> list[SessionInfo]:
        """Return all sessions, most recently updated first."""
        with translate_database_errors(self._database), self._database.connect() as connection:
            rows = connection.execute(
                _SESSIONS_TABLE.select().order_by(_SESSIONS_TABLE.c.updated.desc(), _SESSIONS_TABLE.c.id)
            ).all()
        return [
            SessionInfo(
                row.id, row.turns, row.messages, _parse_timestamp(row.created), _parse_timestamp(row.updated)
            )
            for row in rows
        ]

    def delete_session(self, session_id: str) -> bool:
        """Delete session `session_id` and its entries, and return whether it existed."""
        with translate_database_errors(self._database), self._database.connect() as connection:
            key = connection.scalar(
                sql.select(_SESSIONS_TABLE.c.key).where(
                    _SESSIONS_TABLE.c.id == _validate_session_id(session_id)
                )
            )
            deleted_count = connection.execute(
                _SESSIONS_TABLE.delete().where(
                    _SESSIONS_TABLE.c.id == session_id, _SESSIONS_TABLE.c.key == key
                )
            ).rowcount
            connection.execute(_ENTRIES_TABLE.delete().where(_ENTRIES_TABLE.c.key == key))
            connection.commit()
            if self._database.name == "sqlite":
                # Without a checkpoint, the deleted text would stay in the write-ahead log.
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        return deleted_count > 0


class StoredLog:
    """A `Log` in the database."""

    def __init__(self, database: sql.Engine, session_id: str) -> None:
        self._database = database
        self._session_id = session_id

    def read_head(self) -> Head:
        """Return the log's current key and counters."""
        with translate_database_errors(self._database), self._database.connect() as connection:
            return Head(*connection.execute(_SELECT_HEAD, {"id": self._session_id}).first() or ())

    def read_entries(self, key: str, kind: EntryKind, first: int, last: int) -> list[Entry]:
        """Return the entries of `kind` numbered `first` to `last`."""
        with translate_database_errors(self._database), self._database.connect() as connection:
            rows = connection.execute(
                _SELECT_ENTRIES, {"key": key, "kind": kind, "first": first, "last": last}
            ).all()
        return [Entry(kind, number, data) for number, data in rows]

    def append_entries(self, before: Head, after: Head, entries: Sequence[Entry]) -> bool:
        """Append `entries` atomically, or return False on a write conflict."""
        now = time.time()
        head_statement: sql.Insert | sql.Update
        if before.key:
            changes = before.get_changed_fields(after)
            unchanged_conditions = (_SESSIONS_TABLE.c[name] == getattr(before, name) for name in changes)
            head_statement = (
                self._build_head_update(before.key)
                .where(*unchanged_conditions)
                .values(**changes, updated=now)
            )
        else:
            values = {**after._asdict(), "id": self._session_id, "created": now, "updated": now}
            head_statement = (
                build_insert_statement(self._database, _SESSIONS_TABLE)
                .values(values)
                .on_conflict_do_nothing()
            )
        with translate_database_errors(self._database), self._database.begin() as connection:
            if connection.execute(head_statement).rowcount == 0:
                return False
            connection.execute(
                _ENTRIES_TABLE.insert(), [{"key": after.key, **entry._asdict()} for entry in entries]
            )
        return True

    def set_lease(self, key: str, holder: str, seconds: float) -> bool:
        """Acquire, renew or release the summary lease, and return whether that succeeded."""
        now = time.time()
        is_available = (_SESSIONS_TABLE.c.lease_holder == holder) | (_SESSIONS_TABLE.c.leased_until <= now)
        expires_at = now + seconds if seconds else 0
        statement = (
            self._build_head_update(key)
            .where(is_available)
            .values(lease_holder=holder, leased_until=expires_at)
        )
        with translate_database_errors(self._database), self._database.begin() as connection:
            return connection.execute(statement).rowcount > 0

    def _build_head_update(self, key: str) -> sql.Update:
        return _SESSIONS_TABLE.update().where(
            _SESSIONS_TABLE.c.id == self._session_id, _SESSIONS_TABLE.c.key == key
        )


def _validate_session_id(session_id: object) -> str:
    """Return `session_id`, or raise `StoreError` unless it is valid in SQLite and PostgreSQL."""
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_SESSION_ID_CHARS:
        raise StoreError(
            f"The session id {session_id!r:.60} must be a string of 1 to {MAX_SESSION_ID_CHARS} characters."
        )
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in session_id):
        raise StoreError(f"The session id {session_id!r} must not contain NUL or a surrogate code point.")
    return session_id


def _parse_timestamp(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
