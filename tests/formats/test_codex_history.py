"""Tests for parsing a forked or reverted Codex thread, whose history spans several rollout files."""

import subprocess
import sys
from importlib import import_module

import pytest

from compactd.formats import UnreadableFile, codex_history, read_conversation
from compactd.history import decoding
from tests.formats.logs import encode_jsonl, format_message_outline, make_codex_message


@pytest.fixture
def rollout_factory(tmp_path):
    def write_rollout(name, *entries, base=None, end=0, directory="codex/sessions/2026/05/01"):
        history_base = base and {"thread_id": base, "end_ordinal_exclusive": end, "end_byte_offset": 0}
        header = {"type": "session_meta", "payload": {"id": name, "history_base": history_base}}
        records = [
            header,
            *(make_codex_message("user", entry) if isinstance(entry, str) else entry for entry in entries),
        ]
        path = tmp_path / directory / f"rollout-2026-05-01T10-00-00-{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            encode_jsonl({**record, "ordinal": ordinal} for ordinal, record in enumerate(records, end))
        )
        return path

    return write_rollout


def load_message_outline(path):
    return format_message_outline(read_conversation(path.read_bytes(), path))


def compress_file(path):
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    path.write_bytes(zstd.compress(path.read_bytes()))
    return path.rename(f"{path}.zst")


def test_read_conversation_decompresses_rollouts_within_size_limit(rollout_factory, monkeypatch):
    compress_file(rollout_factory("a", "One", "x" * 5000))
    fork = compress_file(rollout_factory("b", "Two", base="a", end=2))
    assert load_message_outline(fork) == ["user: One", "user: Two"]
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 2000)
    for path in (fork, compress_file(rollout_factory("c", "x" * 5000))):
        with pytest.raises(UnreadableFile, match="limit of 0 MB"):
            load_message_outline(path)


def test_read_conversation_includes_base_rollouts_up_to_fork(rollout_factory):
    rollout_factory("a", "One", "Left behind", directory="codex/archived_sessions")
    rollout_factory("a_b", "Two", "Left behind", base="a", end=2, directory="codex/sessions/2026/04/30")
    assert load_message_outline(rollout_factory("c", "Three", base="b", end=4)) == [
        "user: One",
        "user: Two",
        "user: Three",
    ]
    assert load_message_outline(rollout_factory("d", base="a", end=2)) == ["user: One"]


def test_cli_resolves_base_rollout_from_path_and_rejects_stdin(rollout_factory, tmp_path):
    rollout_factory("a", "Never deploy on Friday.")
    path = rollout_factory("b", "Go on.", base="a", end=2)

    def run_command(*arguments):
        command = [sys.executable, "-m", "compactd", *arguments]
        return subprocess.run(command, cwd=path.parent, input=path.read_bytes(), capture_output=True)

    assert b"Never deploy on Friday." in run_command("compact", path.name).stdout
    assert run_command("check", path.name).returncode == 0
    stdin_process = run_command("check", "-")
    assert stdin_process.returncode == 2
    assert b"input path" in stdin_process.stderr


def test_read_conversation_starts_at_earliest_rollout_when_whole_log_is_set(rollout_factory):
    rollout_factory("a", "One")
    path = rollout_factory(
        "b", "Two", {"type": "compacted", "payload": {"message": "So far"}}, base="a", end=2
    )
    assert format_message_outline(read_conversation(path.read_bytes(), path, whole_log=True)) == [
        "user: One",
        "user: Two",
    ]


def test_read_conversation_skips_base_rollout_unless_summary_is_rolled_back(rollout_factory):
    summary = {"type": "compacted", "payload": {"message": "So far"}}
    assert load_message_outline(rollout_factory("b", "Two", summary, base="a", end=2)) == [
        "user: SUMMARY(So far)"
    ]
    rollout_factory("a", "One")
    rollback = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    assert load_message_outline(rollout_factory("b", "Two", summary, rollback, base="a", end=2)) == [
        "user: One"
    ]


@pytest.mark.parametrize("base", ["missing", "outside", "linked", "*", "../../../../x/outside"])
def test_read_conversation_searches_only_codex_directories(rollout_factory, base):
    rollout_factory("a", "One")
    external_path = rollout_factory("outside", "Private", directory="x")
    path = rollout_factory("b", base=base, end=2)
    path.with_name("rollout-2026-05-01T10-00-00-linked.jsonl").symlink_to(external_path)
    with pytest.raises(UnreadableFile, match="not found"):
        load_message_outline(path)


def test_read_conversation_rejects_invalid_base_rollout(rollout_factory, monkeypatch):
    def get_error_message(base, end):
        with pytest.raises(UnreadableFile) as error_info:
            load_message_outline(rollout_factory("last", base=base, end=end))
        return str(error_info.value)

    compressed_path = compress_file(rollout_factory("packed", "One"))
    compressed_path.write_bytes(compressed_path.read_bytes()[:-5])
    assert "truncated" in get_error_message("packed", 2)
    rollout_factory("a", "One" * 200)
    assert "does not contain" in get_error_message("a", 3)
    rollout_factory("b", "Two" * 200, base="a", end=2)
    assert "does not contain" in get_error_message("last", 1)
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 1500)
    assert "the limit" in get_error_message("b", 4)
    monkeypatch.setattr(codex_history, "MAX_EARLIER_FILES", 1)
    assert "exceeds 1 linked files" in get_error_message("b", 4)
