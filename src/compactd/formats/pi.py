"""Parser for pi session logs, whose entries form a list in version 1 and a tree in later versions."""

from typing import Any

from compactd.apis.block_builders import normalize_parts
from compactd.apis.chat.inbound.request_parser import parse_tools
from compactd.formats.log_builder import LogBuilder, get_branch_ids
from compactd.formats.unknown_text import reject_unknown_text_fields
from compactd.history.decoding import UnreadableFile, build_multiple_conversations_error
from compactd.history.messages import Json
from compactd.history.text import extract_readable_text

_IGNORED_STOP_REASONS = ("error", "aborted", "deferred")
_MODEL_INPUT_TYPES = ("message", "custom_message", "branch_summary", "compaction")
_KNOWN_ENTRY_TYPES = (*_MODEL_INPUT_TYPES, "context_edit", "session", "session_info", "label", "custom")


def is_pi_header(record: Json) -> bool:
    """Return whether `record` is a pi session header, which distinguishes pi logs from similar formats."""
    return record.get("type") == "session" or (record.get("kind") == "header" and "version" in record)


def parse_pi_log(records: list[Json], *, whole_log: bool) -> LogBuilder:
    """Parse the active branch of `records` from its latest compaction, or its root if `whole_log`."""
    if (session_count := sum(map(is_pi_header, records))) > 1:
        raise build_multiple_conversations_error(session_count, "sessions")
    builder = LogBuilder(whole_log)
    # Version 4 also writes operation records, which have a different `kind`.
    entries = [record for record in records if record.get("kind", "entry") == "entry"]
    builder.check_entries(entries, _KNOWN_ENTRY_TYPES)
    path = _get_active_branch(records, builder.notes)
    _replay_system_prompt(path, builder)
    edits = {
        entry["targetId"]: entry.get("replacement") for entry in path if entry.get("type") == "context_edit"
    }
    compaction_indexes = [index for index, entry in enumerate(path) if entry.get("type") == "compaction"]
    if whole_log:
        # Use a summary only if the log starts with it, since the summarized messages are then unavailable.
        first_input_index = next(
            (index for index, entry in enumerate(path) if entry.get("type") in _MODEL_INPUT_TYPES), None
        )
        compaction_indexes = [index for index in compaction_indexes if index == first_input_index]
    if compaction_indexes:
        latest_compaction = path[compaction_indexes[-1]]
        builder.add_summary(latest_compaction["summary"])
        for message in latest_compaction.get("retainedTail") or []:
            _replay_message(message, builder)
        path = path[_find_first_retained_index(path, compaction_indexes[-1]) :]
    for entry in path:
        message = _extract_message(entry)
        if entry.get("id") in edits:
            replacement = edits[entry["id"]]
            message = {} if replacement is None else {**message, "content": replacement["content"]}
        _replay_message(message, builder)
    return builder


def _replay_system_prompt(path: list[Json], builder: LogBuilder) -> None:
    """Set the system prompt and tools of `builder` from the system messages and compactions in `path`."""
    changes: list[Json] = []
    for entry in path:
        if entry.get("type") == "compaction" and entry.get("systemMessage"):
            changes = [entry["systemMessage"]]
        elif _extract_message(entry).get("role") == "system":
            changes.append(entry["message"])
    sections: Json = {}
    tools: Json = {}
    for change in changes:
        sections |= change.get("sections") or {}
        for tool in change.get("toolsRemoved") or []:
            tools.pop(tool["name"], None)
        tools |= {tool["name"]: tool for tool in change.get("toolsAdded") or []}
    texts = [*(extract_readable_text(change.get("content")) for change in changes), *sections.values()]
    builder.system = "\n\n".join(filter(None, texts))
    builder.tools = parse_tools({"tools": list(tools.values())})


def _get_active_branch(records: list[Json], notes: list[str]) -> list[Json]:
    entries = {record["id"]: record for record in records if "parentId" in record}
    if not entries:
        return records
    # Version 4 stores several lanes in one file, and updates a lane's leaf with a separate record.
    leaves: dict[str, str | None] = {}
    parents: dict[str, str | None] = {}
    # An ID without an entry, e.g. from a truncated line, resolves to the lane's leaf at its first reference.
    fallback_ids: dict[str, str | None] = {}

    def resolve_id(entry_id: str | None, lane: str) -> str | None:
        if entry_id is None or entry_id in entries:
            return entry_id
        return fallback_ids.setdefault(entry_id, leaves.get(lane))

    for record in records:
        lane = record.get("lane", "main")
        if "parentId" in record:
            parents[record["id"]] = resolve_id(record["parentId"], lane)
            leaves[lane] = record["id"]
        match record:
            case {"type": "leaf", "targetId": target} | {"kind": "lane", "leafId": target}:
                leaves[lane] = resolve_id(target, lane)
    if fallback_ids:
        notes.append(f"Missing parent entries, each replaced by the entry before it: {len(fallback_ids)}.")
    path = [entries[key] for key in get_branch_ids(leaves.get("main"), parents)]
    # A branch that starts after the first entry is complete only if the user rewound to the root.
    is_disconnected = bool(path) and path[0]["id"] != next(iter(entries)) and not _is_root_entry(path[0])
    if is_disconnected or any(
        record.get("type") in _MODEL_INPUT_TYPES and "parentId" not in record for record in records
    ):
        raise UnreadableFile("Invalid pi log: the `parentId` of an entry is missing or unresolved.")
    return path


def _is_root_entry(entry: Json) -> bool:
    return entry["parentId"] is None and _extract_message(entry).get("role") != "assistant"


def _find_first_retained_index(path: list[Json], compaction_index: int) -> int:
    match path[compaction_index]:
        case {"retainedTail": list()}:
            pass
        case {"firstKeptEntryId": str(first_retained_id)}:
            # If the first retained entry is missing, start at its child.
            id_pairs = [(entry.get("id"), entry.get("parentId")) for entry in path[:compaction_index]]
            return next(
                (index for index, pair in enumerate(id_pairs) if first_retained_id in pair), compaction_index
            )
        case {"firstKeptEntryIndex": int(index)} if 0 <= index < compaction_index:
            return index
    return compaction_index


def _extract_message(entry: Json) -> Any:
    match entry.get("type"):
        case "message":
            return entry["message"]
        case "custom_message":
            return {"role": "custom", "content": entry["content"]}
        case "branch_summary":
            return {"role": "branchSummary", "summary": entry["summary"]}
    return {}


def _replay_message(message: Json, builder: LogBuilder) -> None:
    if message.get("role") in ("user", "assistant"):
        reject_unknown_text_fields(message, "a message in this log")
    match message.get("role"):
        case "user":
            builder.add_user_message(message["content"])
        case "assistant" if message.get("stopReason") not in _IGNORED_STOP_REASONS:
            builder.model = message.get("model") or builder.model
            builder.add_assistant_content(
                [_convert_assistant_part(part, message) for part in normalize_parts(message["content"])],
                reply_id=object(),
            )
        case "toolResult":
            builder.add_tool_result(
                message["toolCallId"], message["content"], is_error=bool(message.get("isError"))
            )
        case "custom" | "hookMessage":
            builder.add_user_message(message.get("content"), injected=True)
        case "compactionSummary":
            builder.add_summary(message["summary"])
        case "branchSummary":
            builder.add_user_message(
                f"A branch that was tried and left:\n{message['summary']}", injected=True
            )
        case "bashExecution" if not message.get("excludeFromContext"):
            status = f" (exit code {message['exitCode']})" if message.get("exitCode") else ""
            output = message.get("output") or "(no output)"
            builder.add_user_message(f"The user ran `{message['command']}`{status}:\n{output}", injected=True)
        case role if message and role not in ("assistant", "bashExecution", "system"):
            builder.handle_unknown_type(message, "role", role)


def _convert_assistant_part(part: Any, message: Json) -> Any:
    match part:
        case {"type": "toolCall"}:
            return {**part, "type": "tool_use", "input": part.get("arguments")}
        # Reasoning from other APIs also has a signature, but the Messages API cannot verify it.
        case {"type": "thinking", "thinkingSignature": signature} if (
            message.get("api") == "anthropic-messages"
        ):
            if part.get("redacted"):
                return {"type": "redacted_thinking", "data": signature}
            return {**part, "signature": signature}
    return part
