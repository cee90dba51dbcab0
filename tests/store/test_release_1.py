"""Data written by version 0.1 must load completely in every later release. Never regenerate the fixtures."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import anthropic
import pytest

import compactd
from tests.support.fake_upstream import FakeUpstream
from tests.support.processes import run_compactd

FIXTURE_DIRECTORY = Path(__file__).parent / "release_1"
SNAPSHOT = json.loads((FIXTURE_DIRECTORY / "snapshot.json").read_text(encoding="utf-8"))
SIGNING_KEY = "the-key-that-signed-the-release-1-files"


@pytest.fixture
def populated_store_url(store_url):
    if store_url.startswith("sqlite"):
        with closing(sqlite3.connect(store_url.removeprefix("sqlite:///"))) as database:
            database.executescript((FIXTURE_DIRECTORY / "sqlite.sql").read_text(encoding="utf-8"))
    else:
        import psycopg

        with psycopg.connect(store_url) as database:
            database.execute((FIXTURE_DIRECTORY / "postgresql.sql").read_text(encoding="utf-8"))
    return store_url


@pytest.fixture
def upstream():
    with FakeUpstream("anthropic") as fake_upstream:
        yield fake_upstream


def assert_session_resumes(upstream, open_session):
    session = open_session(
        compactd.wrap(anthropic.Anthropic(base_url=upstream.url, api_key="key"), signing_keys=SIGNING_KEY)
    )
    assert session.messages[1:] == SNAPSHOT["tail"]
    assert [call["input"] for call in session.pending_calls] == [{"at": "shelf"}]
    session.send("Go on")
    assert all(
        text in upstream.requests[-1].text for text in ("Be brief.", "4417", "Use French.", "interrupted")
    )
    assert upstream.requests[-1].body["max_tokens"] == 300
    return session


def test_restore_opens_release_1_snapshot(upstream):
    assert_session_resumes(upstream, lambda client: compactd.Session.restore(client, SNAPSHOT))


def test_session_opens_release_1_database(upstream, populated_store_url):
    assert (
        compactd.SessionStore(populated_store_url).export("ticket-42")["compaction_block"]
        == SNAPSHOT["compaction_block"]
    )
    session = assert_session_resumes(
        upstream, lambda client: compactd.Session(client, id="ticket-42", store=populated_store_url)
    )
    assert session.usage.cache_read_input_tokens == 70
    assert session.recall("사물함")[0].text == "My locker (사물함) is 4417."
    assert session.undo()
    assert session.undo()
    assert not session.undo()
    assert len(session.messages) == 13


def run_sessions_command(*arguments):
    return run_compactd("sessions", *arguments)


def test_sessions_command_lists_exports_and_deletes(populated_store_url, monkeypatch):
    assert run_sessions_command("list", "--store", populated_store_url).stdout.splitlines()[1].split()[
        2:
    ] == ["4", "ticket-42"]
    monkeypatch.setenv("COMPACTD_STORE", populated_store_url)
    assert json.loads(run_sessions_command("export", "ticket-42").stdout)["tail"] == SNAPSHOT["tail"]
    assert run_sessions_command("delete", "ticket-42").returncode == 0
    export_result = run_sessions_command("export", "ticket-42")
    assert (export_result.returncode, export_result.stdout) == (2, "")
    assert "no session with this id" in export_result.stderr


def test_sessions_list_escapes_id_and_creates_no_store(upstream, tmp_path):
    client = anthropic.Anthropic(base_url=upstream.url, api_key="key")
    compactd.Session.restore(client, SNAPSHOT, id="a\x1b[2J\nb")
    assert run_sessions_command("list").stdout.splitlines()[1].endswith(r"  a\x1b[2J\nb")
    assert json.loads(run_sessions_command("list", "--json").stdout)[0]["id"] == "a\x1b[2J\nb"
    assert "Store file not found" in run_sessions_command("list", "--store", tmp_path / "typo.db").stderr
    assert not (tmp_path / "typo.db").exists()
