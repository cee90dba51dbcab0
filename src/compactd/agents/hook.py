"""The subprocess of an installed hook: reads one JSON request from stdin and prints the JSON response.

Installed scripts are not updated by an upgrade, so this protocol must remain backward compatible.
"""

import json
import sys
import time
from pathlib import Path

from compactd.errors import CompactdError
from compactd.formats import MAX_FILE_BYTES, read_conversation
from compactd.formats.caller_log import FLUSH_TIMEOUT_SECONDS
from compactd.formats.json_values import describe_skipped_lines, parse_json_values
from compactd.history.framing import frame_summary
from compactd.history.messages import Json, omit_keys
from compactd.runtime.compact_function import compact_conversation
from compactd.runtime.compaction_options import CompactionOptions
from compactd.runtime.recall_function import build_search_index
from compactd.runtime.settings import Settings
from compactd.search import run_recall_tool

# Claude Code logs each result a second time as `toolUseResult`, which does not count toward the file limit.
_MAX_LOG_BYTES = 2 * MAX_FILE_BYTES
_POLL_INTERVAL_SECONDS = 0.1


def handle_hook_request(request: Json) -> Json:
    """Run `request["task"]` (`record` or `recall`) on pi's `entries` or Claude Code's `log`."""
    entries = request.get("entries")
    skipped_lines: list[int] = []
    if entries is None:
        entries, skipped_lines = _wait_for_log_entries(Path(request["log"]), request.get("through"))
        entry_ids = [entry["uuid"] for entry in entries]
        end_index = entry_ids.index(request["until"]) if request.get("until") in entry_ids else None
        entries = entries[:end_index]
    notes = describe_skipped_lines(tuple(skipped_lines))
    for note in notes:
        print(note, file=sys.stderr)
    conversation = read_conversation("\n".join(map(json.dumps, entries)).encode(), whole_log=True)
    if request["task"] == "recall":
        return {
            "text": "\n".join([run_recall_tool(build_search_index(conversation), request["input"]), *notes])
        }
    options = CompactionOptions(Settings.from_options_and_env({}, names=("budget",)), keep_turns=0)
    summary = compact_conversation(conversation, options).summary
    return {"summary": summary, "framed": frame_summary(summary)}


def _wait_for_log_entries(log_path: Path, required_id: str | None) -> tuple[list[Json], list[int]]:
    """Wait until `log_path` contains `required_id`, then return its entries and skipped line numbers."""
    deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
    while True:
        with log_path.open("rb") as file:
            parsed = parse_json_values(
                file.read(min(log_path.stat().st_size, _MAX_LOG_BYTES + 1)), _MAX_LOG_BYTES
            )
        records = (value for value in parsed.values if isinstance(value, dict))
        entries = [omit_keys(record, "toolUseResult") for record in records if "uuid" in record]
        if required_id is None or any(entry["uuid"] == required_id for entry in entries):
            return entries, parsed.skipped_lines
        if time.monotonic() > deadline:
            raise CompactdError(
                f"Timed out after {FLUSH_TIMEOUT_SECONDS} s waiting for entry {required_id!r} in {log_path}."
            )
        time.sleep(_POLL_INTERVAL_SECONDS)


if __name__ == "__main__":
    try:
        print(json.dumps(handle_hook_request(json.load(sys.stdin.buffer))))
    except (CompactdError, OSError) as error:
        sys.exit(str(error))
