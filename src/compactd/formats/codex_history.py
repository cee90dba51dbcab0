"""Loading of the earlier files of a forked or reverted Codex thread.

The log of such a thread contains only new entries. Its `history_base` identifies the preceding file by the ID
at the end of the file name, and specifies the first `ordinal` in that file that is not part of the thread.
"""

import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from compactd.formats.file_bytes import decompress_data
from compactd.formats.json_values import (
    ParsedFile,
    check_value_count,
    count_json_values,
    describe_skipped_lines,
    parse_json_values,
)
from compactd.formats.unknown_text import quote_name
from compactd.history import decoding
from compactd.history.decoding import UnreadableFile
from compactd.history.messages import Json

MAX_EARLIER_FILES = 1000

_SESSION_DIRECTORIES = ("sessions", "archived_sessions")


def iter_earlier_records(records: list[Json], path: Path | None, notes: list[str]) -> Iterator[list[Json]]:
    """Yield the entries of each file that precedes `records` (read from `path`), latest file first."""
    files: list[Path] = []
    visited_files: set[Path] = set()
    remaining_bytes = decoding.MAX_FILE_BYTES
    value_count = 0
    while base := _get_history_base(records):
        rollout_id, end_ordinal = base["thread_id"], base["end_ordinal_exclusive"]
        files = files or _list_rollout_files(path)
        try:
            file = _find_rollout_file(rollout_id, files)
            if file in visited_files or len(visited_files) == MAX_EARLIER_FILES:
                raise UnreadableFile(
                    f"The `history_base` chain forms a cycle or exceeds {MAX_EARLIER_FILES} linked files."
                )
            visited_files.add(file)
            with file.open("rb") as source:
                data = decompress_data(source.read(remaining_bytes + 1))
            remaining_bytes -= len(data)
            if remaining_bytes < 0:
                raise UnreadableFile(
                    f"The earlier logs exceed the limit of {decoding.MAX_FILE_BYTES >> 20} MB."
                )
            value_count += count_json_values(data.decode("latin-1"))
            check_value_count(value_count)
            parsed_file = parse_json_values(data, decoding.MAX_FILE_BYTES)
            skipped_line_notes = describe_skipped_lines(tuple(parsed_file.skipped_lines))
            notes += [f"Earlier log {quote_name(rollout_id)}: {note}" for note in skipped_line_notes]
            records = _select_records_before(end_ordinal, parsed_file)
        except (OSError, UnreadableFile) as error:
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            raise UnreadableFile(
                f"Cannot load the Codex thread's `history_base` log {quote_name(rollout_id)}. {cause}"
            ) from None
        yield records


def _get_history_base(records: list[Json]) -> Json | None:
    headers: list[Json] = [record["payload"] for record in records if record.get("type") == "session_meta"]
    return headers[0].get("history_base") if headers else None


def _list_rollout_files(path: Path | None) -> list[Path]:
    """List the logs in the Codex home that contains `path`, excluding symlinks to external files."""
    parents = [*Path(os.path.abspath(path)).parents, *path.resolve().parents] if path else []  # noqa: PTH100
    codex_home = next((parent.parent for parent in parents if parent.name in _SESSION_DIRECTORIES), None)
    directories = [(codex_home / name).resolve() for name in _SESSION_DIRECTORIES] if codex_home else []
    files = (
        file for directory in directories for file in directory.rglob("rollout-*.jsonl*") if file.is_file()
    )
    return sorted(file for file in files if any(map(file.resolve().is_relative_to, directories)))


def _find_rollout_file(rollout_id: str, files: list[Path]) -> Path:
    # `rollout_id` is only compared with file names, so it is never interpreted as a path or a glob.
    suffixes = (f"-{rollout_id}.jsonl", f"_{rollout_id}.jsonl")
    matches = [file for file in files if file.name.removesuffix(".zst").endswith(suffixes)]
    if not matches:
        raise UnreadableFile(
            f"Rollout file {quote_name(rollout_id)} was not found. Both logs must be in Codex's `sessions` "
            "directory, and the input path must point into it."
        )
    # Codex decompresses a log before appending to it, so an uncompressed copy is more recent.
    return min(matches, key=lambda file: file.suffix == ".zst")


def _select_records_before(end_ordinal: int, parsed_file: ParsedFile) -> list[Json]:
    records = parsed_file.values
    # Ordinals number the lines of a file, starting at the end ordinal of its `history_base`.
    first_ordinal = (_get_history_base(records) or {}).get("end_ordinal_exclusive", 0)
    skipped_ordinals = {first_ordinal + line_number - 1 for line_number in parsed_file.skipped_lines}
    line_ordinals = (
        line_ordinal for line_ordinal in count(first_ordinal) if line_ordinal not in skipped_ordinals
    )
    ordinals = [
        record.get("ordinal", line_ordinal)
        for line_ordinal, record in zip(line_ordinals, records, strict=False)
    ]
    if not first_ordinal < end_ordinal <= max([*ordinals, *skipped_ordinals], default=0) + 1:
        raise UnreadableFile(
            f"The earlier log does not contain `end_ordinal_exclusive` {quote_name(end_ordinal)}. "
            "Restore the complete file."
        )
    return [record for record, ordinal in zip(records, ordinals, strict=True) if ordinal < end_ordinal]
