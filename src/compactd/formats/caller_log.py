"""Discovery of the log of the Claude Code, Codex or pi session that made an MCP call."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from compactd.apis.recall.additions import RECALL_TOOL_NAME
from compactd.errors import CompactdError
from compactd.formats.json_values import parse_json_values
from compactd.history.decoding import UnreadableFile, parse_tool_arguments
from compactd.history.messages import Json, encode_json

_CLAUDE_CODE, _CODEX, _PI = "claude-code", "codex-mcp-client", "pi"
# Maps each MCP client name to rows of (directory environment variable, default directory, log glob).
_LOG_LOCATIONS: dict[str, list[tuple[str, str, str]]] = {
    _CLAUDE_CODE: [
        ("CLAUDE_CONFIG_DIR", "~/.claude", "projects/*/*.jsonl"),
        ("CLAUDE_CONFIG_DIR", "~/.claude", "projects/*/*/subagents/**/*.jsonl"),
    ],
    _CODEX: [("CODEX_HOME", "~/.codex", "sessions/**/rollout-*.jsonl")],
    _PI: [
        ("PI_CODING_AGENT_DIR", "~/.pi/agent", "sessions/*/*.jsonl"),
        ("PI_CODING_AGENT_SESSION_DIR", "", "*.jsonl"),
    ],
    "opencode": [],
}
_HEAD_LINES = 100
_TAIL_BYTES = 1024 * 1024
_MAX_ACTIVE_LOGS = 50
_MAX_LISTED_LOGS = 5
_POLL_INTERVAL_SECONDS = 0.1
FLUSH_TIMEOUT_SECONDS = 3
"""The maximum delay before Claude Code writes an entry to its log."""


@dataclass(frozen=True, slots=True)
class Caller:
    """The fields of an MCP call that identify the calling session."""

    client_name: str
    query: str
    metadata: Mapping[str, Any]
    """The call's `_meta` object."""


def find_caller_log(caller: Caller, directory: Path) -> Path:
    """Return the log path of `caller`, whose working directory is `directory`.

    Raises:
        CompactdError: No log matches, or more than one does.
    """
    if caller.client_name == _CODEX and (thread_id := caller.metadata.get("threadId")):
        # A reverted thread continues in a new file, whose name contains the thread's ID too.
        logs = [log for log in _list_logs(_CODEX) if str(thread_id) in log.name][:1]
    elif call_id := caller.metadata.get("claudecode/toolUseId"):
        logs = _wait_for_pending_call(call_id)
        if len(logs) != 1:
            logs = _find_session_logs(caller) or logs
    else:
        all_logs = _list_logs(caller.client_name)
        logs = (
            _find_logs_by_query(
                caller.query, list(_filter_logs_by_directory(all_logs[:_MAX_ACTIVE_LOGS], directory))
            )
            or _find_session_logs(caller)
            or list(islice(_filter_logs_by_directory(all_logs, directory), _MAX_LISTED_LOGS))
        )
    if not logs:
        raise CompactdError(
            f"No log of the calling session was found for {directory}. Log discovery supports only "
            "Claude Code, Codex and pi. Pass the log path as FILE, or set CLAUDE_CONFIG_DIR, CODEX_HOME or "
            "PI_CODING_AGENT_DIR in the MCP server's environment."
        )
    if len(logs) > 1:
        raise CompactdError(
            f"The calling session is ambiguous: its log may be any of {', '.join(map(str, logs))}. "
            "Retry with another query, or start the server as `compactd mcp FILE`."
        )
    return logs[0]


def _list_logs(client_name: str) -> list[Path]:
    """Return the logs of `client_name` (of all agents if it is unknown), by descending modification time."""
    all_locations = [location for locations in _LOG_LOCATIONS.values() for location in locations]
    mtimes_ns = {}
    for env_name, default_directory, pattern in _LOG_LOCATIONS.get(client_name, all_locations):
        directory = os.environ.get(env_name) or default_directory
        if not directory:
            continue
        for path in Path(directory).expanduser().glob(pattern):
            with suppress(OSError):
                mtimes_ns[path.resolve()] = path.stat().st_mtime_ns
    return sorted(mtimes_ns, key=mtimes_ns.__getitem__, reverse=True)


def _find_session_logs(caller: Caller) -> list[Path]:
    # Only a fallback: the environment variable is set once per server process, and other agents inherit it
    # from a shell.
    session_id = os.environ.get("CLAUDE_CODE_SESSION_ID")
    if caller.client_name != _CLAUDE_CODE or not session_id:
        return []
    return [log for log in _list_logs(_CLAUDE_CODE) if log.stem == session_id][:1]


def _wait_for_pending_call(call_id: object) -> list[Path]:
    """Poll for logs in which `call_id` is pending, since Claude Code logs a call after sending it."""
    deadline = time.monotonic() + FLUSH_TIMEOUT_SECONDS
    while True:
        active_logs = _list_logs(_CLAUDE_CODE)[:_MAX_ACTIVE_LOGS]
        logs = [log for log in active_logs if call_id in list(_read_pending_calls(log))]
        if logs or time.monotonic() > deadline:
            return logs
        time.sleep(_POLL_INTERVAL_SECONDS)


def _find_logs_by_query(query: str, logs: list[Path]) -> list[Path]:
    """Return the `logs` with a pending call for `query`, falling back to pending scripted recall calls."""
    direct_call_logs, script_logs, matching_script_logs = [], [], []
    for log in logs:
        for call in _read_pending_calls(log).values():
            arguments = parse_tool_arguments(call.get("arguments") or call.get("input"))
            if str(call.get("name")).endswith(RECALL_TOOL_NAME):
                if arguments.get("query", "") == query:
                    direct_call_logs.append(log)
            else:
                script_logs.append(log)
                if encode_json(query)[1:-1] in encode_json(arguments):
                    matching_script_logs.append(log)
    return list(dict.fromkeys(direct_call_logs + matching_script_logs or script_logs))


def _read_pending_calls(log: Path) -> dict[str, Json]:
    """Return the pending calls at the end of `log` that reference the recall tool, keyed by call ID."""
    calls: dict[str, Json] = {}
    for entry in _read_last_entries(log):
        match entry:
            case {"payload": {"call_id": str(call_id), "name": _} as call}:
                calls[call_id] = call
            case {"payload": {"call_id": str(call_id), "output": _}} | {
                "message": {"toolCallId": str(call_id)}
            }:
                calls.pop(call_id, None)
            case {"message": {"content": list(blocks)}}:
                for block in blocks:
                    match block:
                        case {"type": "tool_use" | "toolCall", "id": str(call_id)}:
                            calls[call_id] = block
                        case {"tool_use_id": str(call_id)}:
                            calls.pop(call_id, None)
    return {call_id: call for call_id, call in calls.items() if RECALL_TOOL_NAME in encode_json(call)}


def _read_last_entries(log: Path) -> list[Any]:
    """Return the last entries of `log`, or an empty list if they do not contain `RECALL_TOOL_NAME`."""
    with suppress(OSError, UnreadableFile), log.open("rb") as file:
        if file.seek(max(0, log.stat().st_size - _TAIL_BYTES)):
            file.readline(_TAIL_BYTES)
        if RECALL_TOOL_NAME.encode() in (tail := file.read(_TAIL_BYTES)):
            return parse_json_values(tail, _TAIL_BYTES).values
    return []


def _filter_logs_by_directory(logs: list[Path], directory: Path) -> Iterator[Path]:
    # The agents' directory names do not distinguish `a/b` from `a-b`, so each log's `cwd` is read.
    for log in logs:
        with suppress(OSError, ValueError):
            if (cwd := _read_cwd(log)) and directory.samefile(cwd):
                yield log


def _read_cwd(log: Path) -> str | None:
    with log.open("rb") as file:
        for line in islice(file, _HEAD_LINES):
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                match msgspec.json.decode(line):
                    case {"isSidechain": True}:
                        return None
                    case {"cwd": str(cwd)} | {"payload": {"cwd": str(cwd)}}:
                        return cwd
    return None
