"""Parser for Codex logs, which contain Responses API items, rollbacks and compactions."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from compactd.apis.block_builders import build_reminder_block, build_tool_use_block, normalize_parts
from compactd.apis.responses.encrypted_content import decode_compaction_item, is_compactd_item
from compactd.errors import ApiError
from compactd.formats.codex_history import iter_earlier_records
from compactd.formats.log_builder import LogBuilder
from compactd.formats.unknown_text import reject_unknown_text_fields
from compactd.history.decoding import UnreadableFile
from compactd.history.injected_text import is_injected_text
from compactd.history.messages import Json, encode_json, omit_keys

_ENVELOPE_TYPES = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")
_SUMMARY_PREFIX = re.compile(r"Another language model started to solve this problem[^\n]*\n?")
_KNOWN_ENVELOPE_TYPES = (
    *_ENVELOPE_TYPES,
    *("inter_agent_communication", "inter_agent_communication_metadata", "world_state"),
    *("dynamic_tools_updated", "token_usage_record", "security_risk_score", "realtime_item"),
)
_IGNORED_ITEM_TYPES = (
    "reasoning",
    "compaction",
    "ghost_snapshot",
    "additional_tools",
    "configuration_update",
)


def is_codex_entry(record: Json) -> bool:
    """Return whether `record` is a Codex log entry. Early versions wrote items without an envelope."""
    return (record.get("type") in _ENVELOPE_TYPES and "payload" in record) or "record_type" in record


def parse_codex_log(records: list[Json], path: Path | None, *, whole_log: bool) -> LogBuilder:
    """Parse `records` into the next request's items, using `path` to locate the thread's earlier files."""
    builder = LogBuilder()
    records = _load_thread_records(records, path, whole_log, builder.notes)
    builder.check_entries([record for record in records if "payload" in record], _KNOWN_ENVELOPE_TYPES)
    items = _apply_rollbacks(records, builder)
    compaction_indexes = [index for index, item in enumerate(items) if item.get("type") == "compacted"]
    if whole_log:
        # Use a summary only if the log starts with it, since the summarized messages are then unavailable.
        compaction_indexes = [
            index for index in compaction_indexes[:1] if not _has_turn_or_tool_items(items[:index])
        ]
        items = [
            item
            for index, item in enumerate(items)
            if index in compaction_indexes or item.get("type") != "compacted"
        ]
    plaintext_indexes = [index for index in compaction_indexes if _extract_compaction_summary(items[index])]
    if compaction_indexes[-1:] != plaintext_indexes[-1:]:
        if not plaintext_indexes and not _has_turn_or_tool_items(items[: compaction_indexes[0]]):
            raise UnreadableFile(
                "The Codex log starts with an encrypted `compacted` summary. Pass the preceding log."
            )
        builder.notes.append(
            "Codex's latest summary is encrypted, so the summarized messages were read instead."
        )
    for item in items[max(plaintext_indexes, default=0) :]:
        replay_item(item, builder)
    return builder


def _has_turn_or_tool_items(items: list[Json]) -> bool:
    return any("call_id" in item or _is_turn_start(item) for item in items)


def _load_thread_records(
    records: list[Json], path: Path | None, whole_log: bool, notes: list[str]
) -> list[Json]:
    """Prepend earlier files' entries to `records`, up to a plaintext summary that is not rolled back."""
    files = [records]
    earlier_files = iter_earlier_records(records, path, notes)
    has_rollback = False
    while True:
        entries: list[tuple[Any, Any]] = [(record.get("type"), record.get("payload")) for record in files[-1]]
        has_rollback |= any(
            entry_type == "event_msg" and "num_turns" in payload for entry_type, payload in entries
        )
        has_summary = any(
            entry_type == "compacted" and _extract_compaction_summary(payload)
            for entry_type, payload in entries
        )
        if (has_summary and not has_rollback and not whole_log) or not (
            previous_records := next(earlier_files, None)
        ):
            return [record for file in reversed(files) for record in file]
        files.append(previous_records)


def _apply_rollbacks(records: list[Json], builder: LogBuilder) -> list[Json]:
    """Return the items of `records` after rollbacks. A turn's rollback also reverts its compactions."""
    items: list[Json] = []
    turn_starts: list[int] = []
    for record in records:
        match record.get("type"), record.get("payload", record):
            case "session_meta", {"base_instructions": {"text": text} | str(text)}:
                builder.system = text
            case "turn_context", {"model": model}:
                builder.model = model
            case "event_msg", {"type": "thread_rolled_back", "num_turns": int(turn_count)}:
                if turn_count > 0 and turn_starts:
                    del items[turn_starts[-turn_count:][0] :], turn_starts[-turn_count:]
            case "compacted", payload:
                items.append({**payload, "type": "compacted"})
            case "inter_agent_communication", payload:
                items.append({**payload, "type": "agent_message"})
            case None, {"id": _, "instructions": _} | {"record_type": "state"}:
                pass  # These are the headers of early versions.
            case entry_type, item if entry_type == "response_item" or item is record:
                if _is_turn_start(item):
                    turn_starts.append(len(items))
                items.append(item)
    return items


def _get_part_text(part: Any) -> str:
    return part if isinstance(part, str) else part.get("text") or ""


def _is_injected_part(part: Any) -> bool:
    return is_injected_text(_get_part_text(part))


def _is_turn_start(item: Json) -> bool:
    return item.get("role") == "user" and not all(map(_is_injected_part, normalize_parts(item["content"])))


def _extract_item_summary(item: Json) -> str:
    if item.get("type") == "compaction" and is_compactd_item(item):
        with suppress(ApiError):
            return decode_compaction_item(item, None).summary
    text = (
        "".join(map(_get_part_text, normalize_parts(item.get("content"))))
        if item.get("role") == "user"
        else ""
    )
    prefix = _SUMMARY_PREFIX.match(text)
    return text[prefix.end() :] if prefix else ""


def _extract_compaction_summary(compaction: Json) -> str:
    message = compaction.get("message") or ""
    item_summaries = [_extract_item_summary(item) for item in compaction.get("replacement_history") or []]
    return _SUMMARY_PREFIX.sub("", message, count=1).strip() or "".join(item_summaries)


def replay_item(item: Json, builder: LogBuilder) -> None:
    """Add the Responses API `item` to `builder`."""
    if "role" in item:
        reject_unknown_text_fields(item, "a message in this log")
    match item:
        case {"type": "compacted"}:
            if summary := _extract_compaction_summary(item):
                builder.add_summary(summary)
                for retained_item in item.get("replacement_history") or []:
                    if not _extract_item_summary(retained_item):
                        replay_item(retained_item, builder)
        case {"role": "assistant", "content": content}:
            builder.add_assistant_content(content)
        case {"role": "user", "content": content}:
            builder.add_user_message(
                [
                    build_reminder_block(_get_part_text(part)) if _is_injected_part(part) else part
                    for part in normalize_parts(content)
                ]
            )
        case {"role": "developer" | "system"} | {"type": "agent_message"}:
            builder.add_user_message(item["content"], injected=True)
        case {"type": "web_search_call", "action": action}:
            builder.add_assistant_content(f"[Searched the web: {encode_json(action)}]")
        case {"type": "image_generation_call"}:
            builder.add_assistant_content(f"[Generated an image: {item.get('revised_prompt') or ''}]")
        case {"type": str(item_type)} if item_type.endswith("_call") and "call_id" in item:
            arguments = next(filter(None, map(item.get, ("arguments", "input", "action", "operation"))), None)
            name = item.get("name") or item_type.removesuffix("_call")
            builder.add_assistant_content(
                {**build_tool_use_block(item["call_id"] or "", name, {}), "input": arguments}
            )
        case {"type": str(item_type)} if item_type.endswith("_output"):
            builder.add_tool_result(item.get("call_id") or "", _get_item_output(item))
        case {"role": role}:
            builder.handle_unknown_type(item, "role", role)
        case _ if item.get("type") not in _IGNORED_ITEM_TYPES:
            builder.handle_unknown_type(item, "item", item.get("type"))


def _get_item_output(item: Json) -> Any:
    match item.get("output"):
        case str(output) | list(output) | {"content": output}:
            return output
    return encode_json(omit_keys(item, "type", "call_id"))
