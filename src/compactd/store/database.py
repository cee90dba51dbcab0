"""Connection handling and schema migrations for SQLite and PostgreSQL stores."""

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from compactd.store.errors import StoreError

DEFAULT_DATABASE_FILENAME = "compactd.db"

Migration = Callable[[sql.Connection], None]

# The store requires upserts (SQLite 3.24) and window functions (SQLite 3.25).
_MIN_SQLITE_VERSION = (3, 25)
# A scheme, `host=...` or `user:password@` indicates a connection string. `C:\` is a drive letter.
_CONNECTION_STRING = re.compile(r"(?![A-Za-z]:[\\/](?!/))(?:[^/\\:=]*[:=]|//[^/:]*:)|.*://", re.DOTALL)
_UNESCAPED_PASSWORD = re.compile(r"[^/]*//[^:/]*:[^@]*@.*@")
_BUSY_TIMEOUT_SECONDS = 10
_WAL_RETRY_DELAY_SECONDS = 0.01
# With these timeouts, an unresponsive server causes an error within a minute instead of hours.
_POSTGRES_TIMEOUTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
}
_MAX_SHARED_POOLS = 16
_SCHEMA_LOCK_ID = int.from_bytes(b"compactd")
_VERSIONS_TABLE = sql.Table(
    "compactd_schema",
    sql.MetaData(),
    sql.Column("part", sql.Text, primary_key=True),
    sql.Column("version", sql.Integer, nullable=False),
)


def parse_store_url(location: str | os.PathLike[str]) -> sql.URL:
    """Parse `location`, a URL or a file path. Errors omit it, since it may contain a password."""
    text = os.fspath(location)
    if text == ":memory:" or not _CONNECTION_STRING.match(text):
        return _build_sqlite_url(text)
    try:
        url = sql.make_url(text)
    except (sql.exc.ArgumentError, ValueError):
        url = None
    if url and url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        # In both cases the password would be parsed as the host or database name, which errors include.
        if _UNESCAPED_PASSWORD.match(text) or "=" in f"{url.host}{url.database}":
            raise StoreError(
                "Invalid store URL: expected postgresql://user:password@host/name, "
                "with any other @ encoded as %40."
            )
        return url.set(drivername="postgresql+psycopg")
    if url and url.drivername == "sqlite":
        if url.host or url.username or url.port or url.query.keys() & {"uri", "mode"}:
            raise StoreError(
                "Invalid store URL: expected sqlite:///name.db, with three slashes and no options."
            )
        return _build_sqlite_url(url.database or "")
    raise StoreError(
        "Invalid store: expected a postgresql:// URL, a sqlite:/// URL or a file path. "
        "Prefix a file name that contains `:` or `=` with ./"
    )


def _build_sqlite_url(path: str) -> sql.URL:
    """Return a URL with `path` made absolute, so that it is independent of the working directory."""
    is_in_memory = path in ("", ":memory:")
    return sql.URL.create(
        "sqlite", database=None if is_in_memory else str(Path(path).expanduser().absolute())
    )


def open_database(url: sql.URL) -> sql.Engine:
    """Return a lazily connecting pool for `url`. A new SQLite file is readable only by the user."""
    if url.drivername != "sqlite":
        options = {name: value for name, value in _POSTGRES_TIMEOUTS.items() if name not in url.query}
        try:
            return sql.create_engine(url, pool_pre_ping=True, hide_parameters=True, connect_args=options)
        except ImportError as error:
            raise StoreError("A PostgreSQL store requires the `postgres` extra of compactd.") from error
    if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
        raise StoreError(
            f"A SQLite store requires SQLite 3.25 or later, but found {sqlite3.sqlite_version}. "
            "Upgrade SQLite, or use a postgresql:// store."
        )
    options = {"timeout": _BUSY_TIMEOUT_SECONDS, "check_same_thread": False}
    if not url.database:
        # An in-memory database exists per connection, so all threads must share one connection.
        pool_options = {"poolclass": sql.QueuePool, "pool_size": 1, "max_overflow": 0}
        return sql.create_engine(url, hide_parameters=True, connect_args=options, **pool_options)
    database = sql.create_engine(url, hide_parameters=True, connect_args=options)
    file = _SqliteFile(Path(url.database))
    sql.event.listen(database, "do_connect", file.create_private_file)
    sql.event.listen(database, "connect", file.configure_connection)
    sql.event.listen(database, "checkout", file.validate_connection)
    return database


def get_shared_database(url: sql.URL) -> sql.Engine:
    """Return the per-process connection pool for `url`. A forked child creates a new pool."""
    return _open_cached_database(url, os.getpid())


@lru_cache(_MAX_SHARED_POOLS)
def _open_cached_database(url: sql.URL, _pid: int) -> sql.Engine:
    return open_database(url)


class _SqliteFile:
    """SQLAlchemy event listeners for a file-backed SQLite database."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def create_private_file(self, *_: object) -> None:
        # An existing file is not opened, since closing any handle on it would release SQLite's locks.
        if not self._path.exists():
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)

    def configure_connection(self, connection: sqlite3.Connection, record: Any) -> None:
        record.info["inode"] = self._path.stat().st_ino
        deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                # When several processes switch to WAL at once, SQLITE_BUSY bypasses the busy timeout.
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                    raise
                time.sleep(_WAL_RETRY_DELAY_SECONDS)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")

    def validate_connection(self, _connection: object, record: Any, _proxy: object) -> None:
        """Discard a connection whose file was deleted or replaced, since SQLite would still write to it."""
        if not self._path.exists() or self._path.stat().st_ino != record.info["inode"]:
            raise sql.exc.DisconnectionError


@contextmanager
def translate_database_errors(database: sql.Engine) -> Iterator[None]:
    """Convert errors of `database` to a `StoreError` that omits the password and the statement."""
    try:
        yield
    except (sql.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
        url = database.url
        cause = getattr(error, "orig", None) or error
        location = (
            url.database if database.name == "sqlite" else f"{url.database} on {url.host or 'localhost'}"
        )
        reason = getattr(cause, "strerror", None) or str(cause).partition("\n")[0].rstrip(".")
        raise StoreError(f"Cannot access the store ({location}): {reason}.") from cause


def build_insert_statement(database: sql.Engine, table: sql.Table) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT for `table` with the dialect's `on_conflict` methods and a valid `rowcount`."""
    insert = sqlite.insert(table) if database.name == "sqlite" else postgresql.insert(table)
    # Without this option, an INSERT on PostgreSQL reports -1.
    return insert.execution_options(preserve_rowcount=True)


def apply_migrations(database: sql.Engine, component: str, migrations: Sequence[Migration]) -> None:
    """Apply the pending `migrations` of `component`, under a lock that serializes concurrent processes."""
    with database.begin() as connection:
        has_versions = sql.inspect(connection).has_table(_VERSIONS_TABLE.name)
        if has_versions and _get_schema_version(connection, component) == len(migrations):
            return
        if database.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK_ID)))
        connection.execute(sql.schema.CreateTable(_VERSIONS_TABLE, if_not_exists=True))
        version = _get_schema_version(connection, component)
        if version > len(migrations):
            raise StoreError(
                f"The store's {component} schema has version {version}, but the latest supported version "
                f"is {len(migrations)}. Install a newer compactd."
            )
        for migration in migrations[version:]:
            migration(connection)
        insert = build_insert_statement(database, _VERSIONS_TABLE).values(
            part=component, version=len(migrations)
        )
        connection.execute(
            insert.on_conflict_do_update(index_elements=["part"], set_={"version": len(migrations)})
        )


def _get_schema_version(connection: sql.Connection, component: str) -> int:
    return (
        connection.scalar(sql.select(_VERSIONS_TABLE.c.version).where(_VERSIONS_TABLE.c.part == component))
        or 0
    )
