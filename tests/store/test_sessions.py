"""The session tables and session log, on SQLite and PostgreSQL."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql

import compactd
from compactd.store import database
from compactd.store.log import Entry, Head, MemoryLog
from compactd.store.session_tables import SessionTables

FIRST_HEAD = Head("key", messages=2, turns=1)
SESSION_IDS = [
    "a",
    "A",
    "a ",
    "../../etc",
    "'; DROP TABLE compactd_sessions; --",
    "%",
    "a\nb",
    "한국어🙂" * 128,
]


@pytest.fixture(params=["memory", "database"])
def populated_log(request, store_url):
    session_log = MemoryLog() if request.param == "memory" else SessionTables(store_url).open_log("s")
    assert session_log.read_head() == Head()
    assert session_log.append_entries(Head(), FIRST_HEAD, [Entry("turn", 0, b"first \0\xff")])
    return session_log


def test_log_append_conflicts_only_on_changed_head_fields(populated_log):
    second_head = FIRST_HEAD._replace(messages=5, turns=2)
    assert not populated_log.append_entries(
        Head(), FIRST_HEAD._replace(key="other"), [Entry("turn", 0, b"rival")]
    )
    assert populated_log.append_entries(FIRST_HEAD, second_head, [Entry("turn", 2, b"second")])
    assert not populated_log.append_entries(FIRST_HEAD, second_head, [Entry("turn", 2, b"rival")])
    assert populated_log.append_entries(
        FIRST_HEAD, FIRST_HEAD._replace(views=1), [Entry("view", 1, b"summary")]
    )
    assert populated_log.read_head() == second_head._replace(views=1)
    assert [entry.data for entry in populated_log.read_entries("key", "turn", 1, 4)] == [
        b"first \0\xff",
        b"second",
    ]
    assert populated_log.read_entries("key", "turn", 3, 4) == [Entry("turn", 2, b"second")]


def test_log_lease_is_exclusive_until_released_or_expired(populated_log):
    assert populated_log.set_lease("key", "a", 60)
    assert populated_log.set_lease("key", "a", 60)
    assert not populated_log.set_lease("key", "b", 60)
    assert not populated_log.set_lease("key", "b", 0)
    assert populated_log.set_lease("key", "a", 0)
    assert populated_log.set_lease("key", "b", -1)
    assert populated_log.set_lease("key", "c", 60)


def test_session_tables_store_arbitrary_ids_distinctly(store_url):
    tables = SessionTables(store_url)
    for number, session_id in enumerate(SESSION_IDS):
        assert tables.open_log(session_id).append_entries(
            Head(), Head(str(number), 2, 1), [Entry("turn", 0, b"{}")]
        )
    assert [info.id for info in tables.list_sessions()] == SESSION_IDS[::-1]
    assert tables.delete_session("%")
    assert not tables.delete_session("%")
    assert len(tables.list_sessions()) == len(SESSION_IDS) - 1
    assert tables.open_log("%").read_entries("5", "turn", 0, 9) == []


@pytest.mark.parametrize("session_id", ["", "x" * 513, "a\0", "\ud800", 42])
def test_open_log_rejects_unstorable_session_id(tmp_path, session_id):
    with pytest.raises(compactd.StoreError, match="session id"):
        SessionTables(tmp_path / "store.db").open_log(session_id)


def test_delete_session_erases_text_from_database_files(tmp_path):
    tables = SessionTables(tmp_path / "store.db")
    tables.open_log("s").append_entries(Head(), FIRST_HEAD, [Entry("turn", 0, b"confidential " * 1000)])
    tables.delete_session("s")
    assert not any(b"confidential" in path.read_bytes() for path in tmp_path.glob("store.db*"))


def test_apply_migrations_runs_once_under_concurrent_calls(store_url):
    barrier = threading.Barrier(6)
    migration_calls = []

    def migrate_store(_):
        engine = database.open_database(database.parse_store_url(store_url))
        barrier.wait()
        database.apply_migrations(engine, "part", [migration_calls.append])
        engine.dispose()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(migrate_store, range(6)))
    assert len(migration_calls) == 1


def test_session_store_rejects_newer_schema_version(store_url):
    engine = database.get_shared_database(database.parse_store_url(store_url))
    database.apply_migrations(engine, "sessions", [lambda _: None] * 99)
    with pytest.raises(compactd.StoreError, match="newer compactd"):
        compactd.SessionStore(store_url)


@pytest.mark.parametrize(
    "store", ["{}/notes.txt", "{}/notes.txt/store.db", "{}", "sqlite://", "mysql://u:hush@h/d", ""]
)
def test_session_store_rejects_invalid_location(tmp_path, store):
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    with pytest.raises(compactd.StoreError) as raised:
        compactd.SessionStore(store.format(tmp_path))
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    "store",
    [
        "sqlite://x.db",
        "sqlite://data/x.db",
        "sqlite:x.db",
        "sqlite:/x.db",
        "sqlite:///file:x?mode=memory&uri=true",
        "file::memory:",
        "host=db user=me password=hush",
        "Server=db;Password=hush",
        "postgres:/me:hush@db/name",
        "me:hush@db/name",
        "//me:hush@db/name",
        "postgresql://me:so@hush@127.0.0.1/name",
        "postgresql://me:hush",
        "postgresql:///name password=hush",
    ],
)
def test_session_store_rejects_malformed_url_without_leaking_password(tmp_path, monkeypatch, store):
    monkeypatch.chdir(tmp_path)
    for open_store in (compactd.SessionStore, database.parse_store_url):
        with pytest.raises(compactd.StoreError, match=r"///|%40") as raised:
            open_store(store)
        assert "hush" not in str(raised.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("store", ["x.db", "./a=b:c.db", "data/year=2026/x.db", "sqlite:///x.db?timeout=5"])
def test_session_store_creates_file_at_path(tmp_path, monkeypatch, store):
    monkeypatch.chdir(tmp_path)
    compactd.SessionStore(store)
    assert (tmp_path / store.removeprefix("sqlite:///").removesuffix("?timeout=5")).is_file()


def test_session_tables_avoid_returning_clause(tmp_path):
    tables = SessionTables(tmp_path / "store.db")
    statements = []
    engine = database.get_shared_database(database.parse_store_url(tmp_path / "store.db"))
    sql.event.listen(engine, "before_cursor_execute", lambda *event: statements.append(event[2]))
    assert tables.open_log("s").append_entries(Head(), FIRST_HEAD, [Entry("turn", 0, b"{}")])
    assert tables.open_log("s").append_entries(
        FIRST_HEAD, FIRST_HEAD._replace(turns=2), [Entry("turn", 2, b"{}")]
    )
    assert tables.delete_session("s")
    assert statements
    assert not any("RETURNING" in statement for statement in statements)


def test_session_store_rejects_unsupported_sqlite_version(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 24, 0))
    with pytest.raises(compactd.StoreError, match=r"3\.25 or later"):
        compactd.SessionStore(tmp_path / "store.db")
