"""Durable sessions (created with an `id`), on SQLite and PostgreSQL."""

import asyncio
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import anthropic
import pytest

import compactd
from tests.sdk.support import (
    MODEL,
    TOOLS,
    SdkFactory,
    block_summary_responses,
    get_compaction_block,
    get_summary_requests,
    make_filler_text,
    set_summary_reply,
)
from tests.support.fake_upstream import ScriptedReply
from tests.support.gateway import wait_until
from tests.support.processes import ForkedProcess, run_python
from tests.support.timeouts import shorten_lease_duration

SCRIPT_PREAMBLE = """
import sys, anthropic, compactd
client = compactd.wrap(anthropic.Anthropic(base_url=sys.argv[1], api_key="key"), budget=100)
session = compactd.Session(client, model="test-model", id="s", store=sys.argv[2], compact_at=300)
"""


def get_original_messages(store, session_id="s"):
    return compactd.SessionStore(store).export(session_id, originals=True)["tail"]


def test_session_resumes_from_store_with_different_home_directory(
    upstream, sdk_factory, store_url, tmp_path, monkeypatch
):
    def make_client_with_home(name):
        monkeypatch.setenv("COMPACTD_HOME", str(tmp_path / name))
        return compactd.wrap(sdk_factory.make_client(upstream.url))

    options = {"system": "Be brief.", "tools": TOOLS, "keep_turns": 1, "extra_headers": {"x-secret": "hush"}}
    with sdk_factory.make_session(
        make_client_with_home("a"), id="s", store=store_url, **options
    ) as first_session:
        first_session.send("My locker is 4417.", system_message="Use French.")
        first_session.send("Thanks.")
        first_session.compact()
    with sdk_factory.wrap_in_blocking_proxy(
        sdk_factory.session_class(make_client_with_home("b"), id="s", store=store_url)
    ) as second_session:
        assert (second_session.snapshot(), second_session.usage) == (
            first_session.snapshot(),
            first_session.usage,
        )
        second_session.send("Which locker?")
        assert all(text in upstream.requests[-1].text for text in ("4417", "Be brief.", "Use French."))
        assert "x-secret" not in upstream.requests[-1].headers
        assert second_session.compact()
        assert second_session.undo()
        assert second_session.undo()
        assert (
            second_session.messages[0]["content"]
            == second_session.recall("4417")[0].text
            == "My locker is 4417."
        )


def test_default_store_has_owner_only_permissions(sync_client, compactd_home):
    SdkFactory().make_session(sync_client, id="s").send("Hello")
    assert {path.stat().st_mode & 0o077 for path in (compactd_home, *compactd_home.iterdir())} == {0}
    assert [info.id for info in compactd.SessionStore().list()] == ["s"]


def test_send_raises_conflict_before_upstream_call_for_stale_writer(upstream, sdk_factory, client, store_url):
    for turn_count in (1, 2):
        first_session, second_session = (
            sdk_factory.make_session(client, id="s", store=store_url).__enter__() for _ in range(2)
        )
        first_session.send("First")
        with pytest.raises(compactd.SessionConflict, match="Reopen the session"):
            second_session.send("Second")
        assert len(upstream.requests) == turn_count
        assert get_original_messages(store_url) == first_session.messages


def test_send_commits_exactly_one_of_concurrent_writers(upstream, sync_client, store_url):
    for turn_count in (1, 2):
        sessions = [SdkFactory().make_session(sync_client, id="s", store=store_url) for _ in range(4)]
        release_event = threading.Event()
        upstream.queue_replies(*[ScriptedReply("ok", release_event=release_event)] * 4)
        upstream.requests.clear()
        with ThreadPoolExecutor(4) as pool:
            futures = [pool.submit(session.send, f"From {index}") for index, session in enumerate(sessions)]
            wait_until(lambda: len(upstream.requests) == 4)
            release_event.set()
        error_types = [type(future.exception()) for future in futures]
        assert error_types.count(compactd.SessionConflict) == 3
        assert get_original_messages(store_url) == sessions[error_types.index(type(None))].messages
        assert len(get_original_messages(store_url)) == 2 * turn_count


def test_session_compacts_once_when_reopened_per_request(upstream, sdk_factory, client, store_url):
    release_event = block_summary_responses(upstream)
    reports = []

    def handle_web_request(number):
        options = {"compact_at": 1000, "keep_turns": 2, "on_compaction": reports.append}
        with sdk_factory.make_session(client, id="s", store=store_url, **options) as session:
            session.send(make_filler_text(number, 200))

    for number in range(4):
        handle_web_request(number)
    wait_until(lambda: get_summary_requests(upstream))
    handle_web_request(4)
    reply_event = threading.Event()
    upstream.queue_replies(ScriptedReply("ok", release_event=reply_event))
    with ThreadPoolExecutor() as pool:
        in_flight = pool.submit(handle_web_request, 5)
        wait_until(lambda: len(upstream.requests) == 7)
        assert len(get_summary_requests(upstream)) == 1
        release_event.set()
        wait_until(lambda: reports)
        set_summary_reply(
            upstream, ScriptedReply("<summary>Never.</summary>", release_event=threading.Event())
        )
        reply_event.set()
        in_flight.result()
    messages = sdk_factory.make_session(client, id="s", store=store_url).messages
    assert get_compaction_block(messages)
    assert messages[1:] == get_original_messages(store_url)[4:]
    assert len(messages) == 9


def test_session_preserves_summary_backoff_when_reopened(upstream, sync_client):
    set_summary_reply(upstream, ScriptedReply(" "))
    for number in range(8):
        with SdkFactory().make_session(sync_client, id="s", compact_at=100, keep_turns=0) as session:
            session.send(make_filler_text(number))
            session.wait()
    assert len(get_summary_requests(upstream)) == 2


def test_session_blocks_neither_exit_nor_next_process_on_running_summary(upstream, sync_client, tmp_path):
    store = str(tmp_path / "store.db")
    block_summary_responses(upstream)
    script = "session.send('word ' * 300); session.send('more'); session.wait(0.5); session.close()"
    # Start a new interpreter, because a forked process skips the exit handlers.
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + script, upstream.url, store]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, timeout=60) == b""
    assert get_summary_requests(upstream)
    set_summary_reply(upstream, ScriptedReply("<summary>Now.</summary>"))
    session = compactd.Session(sync_client, id="s", store=store)
    session.send("Again")
    session.wait()
    assert get_compaction_block(session.messages)


def test_store_retains_acknowledged_turns_after_sigkill(upstream, sync_client, store_url, tmp_path):
    script = """
while True:
    sessions = compactd.SessionStore(sys.argv[2]).list()
    text = f"Turn {sessions[0].turns if sessions else 0} " + "word " * 100
    session.send(text)
    print(text.split()[1], flush=True)
"""
    rng = random.Random(5)
    output_path = tmp_path / "output"

    def read_acknowledged_turns():
        return [int(line) for line in output_path.read_text().splitlines()]

    for min_turn_count in rng.choices(range(1, 7), k=4):
        output_path.write_text("")
        process = ForkedProcess(
            ["-c", SCRIPT_PREAMBLE + script, upstream.url, store_url],
            [os.devnull, output_path, output_path],
            prepare=partial(shorten_lease_duration, 0.1),
        )
        try:
            wait_until(lambda min_turn_count=min_turn_count: len(read_acknowledged_turns()) >= min_turn_count)
            time.sleep(rng.uniform(0, 0.05))
        finally:
            process.kill()
        assert process.wait() == -signal.SIGKILL
        acknowledged_count = read_acknowledged_turns()[-1] + 1
        stored_turns = [
            int(message["content"].split()[1]) for message in get_original_messages(store_url)[::2]
        ]
        assert stored_turns in (list(range(acknowledged_count)), list(range(acknowledged_count + 1)))
    session = compactd.Session(sync_client, id="s", store=store_url)
    assert session.compact()
    assert session.send("Still there?")


def test_store_round_trips_nul_surrogates_and_large_text(upstream, store_url):
    sync_client = SdkFactory().make_client(upstream.url)
    upstream.api.handle_discovery_request = lambda *_: None
    large_text = "a large paste " * 400_000
    upstream.queue_replies(
        ScriptedReply("NUL \0 and half a pair \ud83d", usage=(1, 1)), ScriptedReply("ok", usage=(1, 1))
    )
    session = SdkFactory().make_session(sync_client, id="s", store=store_url, compact_at=10**9)
    session.send("NUL \0, half a pair \udc00, 한국어 🙂")
    session.send(large_text)
    first_message, reply, large_message, _ = compactd.Session(sync_client, id="s", store=store_url).messages
    assert first_message["content"] == "NUL \0, half a pair \ufffd, 한국어 🙂"
    assert large_message["content"] == large_text
    assert reply["content"][0]["text"] == "NUL \0 and half a pair \ufffd"


def test_send_raises_store_error_on_full_disk_and_succeeds_on_retry(upstream, tmp_path):
    script = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
session.send("First")
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
try:
    session.send("secret " * 100_000)
except compactd.StoreError as error:
    print(error, len(session.messages))
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
session.send("Second")
"""
    store = str(tmp_path / "store.db")
    result = run_python("-c", SCRIPT_PREAMBLE + script, upstream.url, store)
    assert result.stdout + result.stderr == f"Cannot access the store ({store}): disk I/O error. 2\n"
    assert [message["content"] for message in get_original_messages(store)[::2]] == ["First", "Second"]


def test_send_raises_store_error_after_database_file_is_deleted(sync_client, compactd_home):
    session = SdkFactory().make_session(sync_client, id="s")
    session.send("First")
    for path in compactd_home.glob("compactd.db*"):
        path.unlink()
    with pytest.raises(compactd.StoreError):
        session.send("Second")
    assert len(session.messages) == 2
    assert SdkFactory().make_session(sync_client, id="s").messages == []


def test_send_raises_store_error_until_postgres_accepts_connections(sync_client, postgres_url):
    import psycopg

    session = SdkFactory().make_session(sync_client, id="s", store=postgres_url)
    session.send("First")
    server_url, _, name = postgres_url.rpartition("/")
    with psycopg.connect(f"{server_url}/postgres", autocommit=True) as admin_connection:
        admin_connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        admin_connection.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [name]
        )
        with pytest.raises(compactd.StoreError, match=name):
            session.send("Second")
        admin_connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    session.send("Second")
    assert len(get_original_messages(postgres_url)) == 4


@pytest.mark.parametrize(
    "corrupting_statement", ["DELETE FROM {} WHERE number = 2", "UPDATE {} SET data = x'7b' WHERE number = 2"]
)
def test_session_raises_store_error_on_corrupt_log(sync_client, compactd_home, corrupting_statement):
    session = SdkFactory().make_session(sync_client, id="s")
    for text in ("One", "Two", "Three"):
        session.send(text)
    with sqlite3.connect(compactd_home / "compactd.db") as database:
        database.execute(corrupting_statement.format("compactd_session_log"))
    with pytest.raises(compactd.StoreError, match="corrupt"):
        compactd.Session(sync_client, id="s")


def test_session_rejects_writes_after_deletion(upstream, sync_client, store_url):
    release_event = block_summary_responses(upstream)
    deleted_session = SdkFactory().make_session(
        sync_client, id="s", store=store_url, compact_at=100, keep_turns=0
    )
    deleted_session.send(make_filler_text(0))
    wait_until(lambda: get_summary_requests(upstream))
    compactd.SessionStore(store_url).delete("s")
    new_session = SdkFactory().make_session(sync_client, id="s", store=store_url)
    new_session.send("A fresh start")
    release_event.set()
    deleted_session.wait()
    with pytest.raises(compactd.SessionConflict, match="deleted"):
        deleted_session.send("More")
    assert compactd.Session(sync_client, id="s", store=store_url).messages == new_session.messages


def test_restore_persists_immediately_and_rejects_existing_id(sdk_factory, client):
    source_session = sdk_factory.make_session(client, keep_turns=0)
    source_session.send("Hello")
    source_session.compact()
    sdk_factory.restore_session(client, source_session.snapshot(), id="s")
    assert compactd.SessionStore().export("s") == source_session.snapshot()
    with pytest.raises(compactd.SessionConflict, match="exists"):
        sdk_factory.restore_session(client, source_session.snapshot(), id="s")


@pytest.mark.parametrize("closed_resource", ["event loop", "abandoned event loop", "client"])
def test_send_compacts_after_background_summary_is_aborted(upstream, closed_resource):
    options = {"model": MODEL, "id": "s", "compact_at": 100, "keep_turns": 0}

    async def send_async_turn(text):
        client = compactd.wrap(anthropic.AsyncAnthropic(base_url=upstream.url, api_key="key"))
        async with compactd.AsyncSession(client, **options) as session:
            await session.send(text)

    def handle_web_request(text):
        if closed_resource == "client":
            with anthropic.Anthropic(base_url=upstream.url, api_key="key") as client:
                compactd.Session(compactd.wrap(client), **options).send(text)
        elif closed_resource == "event loop":
            asyncio.run(send_async_turn(text))
        else:
            with closing(asyncio.new_event_loop()) as loop:
                loop.run_until_complete(send_async_turn(text))

    for number in range(3):
        block_summary_responses(upstream)
        handle_web_request(make_filler_text(number, 2000))
        set_summary_reply(upstream, ScriptedReply(f"<summary>Round {number} of lorem ipsum.</summary>"))
        handle_web_request("Short.")
        turn = next(request for request in reversed(upstream.requests) if not request.is_summary)
        assert f"Round {number}" in turn.text
        assert turn.prompt_tokens < 1000
