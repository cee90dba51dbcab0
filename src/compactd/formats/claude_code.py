"""Parser for Claude Code session logs, whose entries form a tree through `parentUuid`."""

from collections import defaultdict, deque
from typing import Any

from compactd.apis.block_builders import build_reminder_block, normalize_parts
from compactd.formats.log_builder import LogBuilder, get_branch_ids
from compactd.formats.unknown_text import quote_name, reject_unknown_text_fields
from compactd.history.decoding import UnreadableFile, build_multiple_conversations_error
from compactd.history.injected_text import is_injected_text
from compactd.history.messages import Json

_MESSAGE_TYPES = ("user", "assistant")
_CONTEXT_ENTRY_TYPES = ("system", "attachment")
_KNOWN_ENTRY_TYPES = (
    *_MESSAGE_TYPES,
    *("attachment", "queue-operation", "system", "progress", "result", "stream_event"),
    *("summary", "task-summary", "last-prompt", "custom-title", "ai-title", "agent-name", "tag"),
    *("file-history-snapshot", "attribution-snapshot", "content-replacement"),
)


def is_claude_code_entry(record: Json) -> bool:
    """Return whether `record` is a Claude Code log entry."""
    return "parentUuid" in record or (record.get("type") in _MESSAGE_TYPES and "message" in record)


def parse_claude_code_log(records: list[Json], *, whole_log: bool) -> LogBuilder:
    """Parse the active branch of `records` from its latest compaction, or its root if `whole_log`."""
    # `api-request` entries are debug copies of requests, and are not part of the tree.
    records = [record for record in records if not str(record.get("type")).startswith("api-request")]
    # Sidechain entries belong to subagents. They are parsed only if the file contains no other messages.
    main_records = [
        record for record in records if not (record.get("isSidechain") or record.get("parent_tool_use_id"))
    ]
    if not any(record.get("type") in _MESSAGE_TYPES for record in main_records):
        main_records = records
    root_prompts = [
        entry for entry in main_records if entry.get("type") == "user" and not entry.get("parentUuid", True)
    ]
    if (session_count := len({entry.get("sessionId") for entry in root_prompts})) > 1:
        raise build_multiple_conversations_error(session_count, "sessions")
    builder = LogBuilder(whole_log)
    builder.check_entries(main_records, _KNOWN_ENTRY_TYPES)
    entries = _EntryTree(main_records, whole_log).get_active_entries()
    entry_ids = {entry.get("uuid") for entry in entries} - {None}
    is_replacement = False
    for entry in entries:
        # A plugin's compaction writes new entries after the boundary, mixed with copies of the retained ones.
        is_from_plugin = entry.get("rowSource") == "hook"
        is_replacement = _is_compaction_boundary(entry) or (
            is_replacement and (is_from_plugin or "copyOf" in entry or "message" not in entry)
        )
        if entry.get("copyOf") in entry_ids:
            continue
        if not (is_replacement and is_from_plugin):
            _replay_entry(entry, builder)
        elif entry.get("type") == "user" or not whole_log:
            _replay_entry({**entry, "isCompactSummary": True}, builder)
    return builder


class _EntryTree:
    """The parent links of a log's entries, repaired where lines are missing or were compacted."""

    def __init__(self, records: list[Json], whole_log: bool) -> None:
        self._whole_log = whole_log
        self._entries: dict[str, Json] = {}
        self._parents: dict[str, str | None] = {}
        self._leaf: str | None = None
        self._links_after_leaf: set[str] = set()
        # Maps each link that precedes a prompt to the entry at which a rewind to that link resumes.
        self._rewind_targets: dict[str, str | None] = {}
        self._queued_prompts: defaultdict[str | None, list[Json]] = defaultdict(list)
        self._link_entries(records)
        boundaries = [uuid for uuid, entry in self._entries.items() if _is_compaction_boundary(entry)]
        if boundaries and not whole_log:
            self._relink_preserved_messages(boundaries[-1])

    def _link_entries(self, records: list[Json]) -> None:
        ids = [record.get("uuid") or f"line {index}" for index, record in enumerate(records)]
        known_ids = set(ids)
        # In versions that write no attachments, only queue operations record a prompt submitted mid-turn.
        has_only_queue = not any(record.get("type") == "attachment" for record in records)
        queue: deque[Any] = deque()
        previous_id = None
        for uuid, record in zip(ids, records, strict=True):
            is_queue_operation = has_only_queue and record.get("type") == "queue-operation"
            if is_queue_operation and (prompt := _apply_queue_operation(record, queue)):
                self._queued_prompts[previous_id].append({"type": "user", "message": {"content": prompt}})
            if self._whole_log and uuid in self._entries:
                continue  # A compaction may write duplicates of the retained messages.
            if "uuid" in record or "message" in record:
                # A copied tool result still references the original call, which precedes the compaction.
                parent = previous_id if "copyOf" in record else record.get("parentUuid", previous_id)
                # If the parent's line is truncated or was never written, fall back to the previous entry.
                if parent is not None and (parent not in known_ids or parent == uuid):
                    parent = previous_id
                if _is_compaction_boundary(record):
                    parent = self._find_boundary_parent(record) if self._whole_log else None
                elif not _is_link_entry(record):
                    parent = self._resolve_parent(record, parent)
                self._entries[uuid], self._parents[uuid] = record, parent
                if _is_link_entry(record):
                    self._links_after_leaf.add(uuid)
                else:
                    self._leaf, self._links_after_leaf = uuid, set()
                if record.get("type") != "progress":
                    previous_id = uuid

    def _resolve_parent(self, message: Json, parent: str | None) -> str | None:
        """Return the effective parent of `message`: `parent`, or the latest message if link entries forked.

        Link entries such as `progress` fork while the conversation continues, so a child of one is not a
        rewind. A rewind reuses the parent of an earlier prompt, or starts with newly written context.
        """
        if parent in self._rewind_targets:
            return self._rewind_targets[parent]
        links: dict[str, None] = {}
        ancestor = parent
        while ancestor in self._entries and _is_link_entry(self._entries[ancestor]):
            if ancestor in self._rewind_targets or ancestor in links:
                break
            links[ancestor] = None
            ancestor = self._parents[ancestor]
        if not links:
            return parent
        first_link = next(reversed(links))
        is_new_context = (
            first_link in self._links_after_leaf
            and self._entries[first_link].get("type") in _CONTEXT_ENTRY_TYPES
        )
        resolved_parent = parent if ancestor == self._leaf or is_new_context else self._leaf
        if not _is_parallel_branch_entry(message, {_get_assistant_message_id(message)}):
            self._rewind_targets |= {
                link: link if resolved_parent == parent else resolved_parent for link in links
            }
        return resolved_parent

    def _find_boundary_parent(self, boundary: Json) -> str | None:
        """Return the ID of the latest entry before the compaction at `boundary`."""
        # If messages were preserved, `logicalParentUuid` may be only the last summarized entry.
        preservation_keys = {"preservedMessages", "preservedSegment"} & set(
            boundary.get("compactMetadata") or ()
        )
        logical_parent = boundary.get("logicalParentUuid")
        return logical_parent if logical_parent in self._entries and not preservation_keys else self._leaf

    def _relink_preserved_messages(self, boundary: str) -> None:
        """Reparent the messages preserved by the compaction at `boundary` so that they follow its anchor."""
        match self._entries[boundary].get("compactMetadata"):
            case {"preservedMessages": {"uuids": [_, *_] as uuids, "anchorUuid": str(anchor)}}:
                preserved_ids = [uuid for uuid in uuids if uuid in self._entries]
            case {"preservedSegment": {"headUuid": head, "tailUuid": tail, "anchorUuid": str(anchor)}}:
                path = get_branch_ids(tail, self._parents)
                preserved_ids = path[path.index(head) :] if head in path else []
            case _:
                preserved_ids = []
        if not preserved_ids:
            return
        for uuid, parent in self._parents.items():
            if parent == anchor:
                self._parents[uuid] = preserved_ids[-1]
        self._parents.update(zip(preserved_ids, [anchor, *preserved_ids], strict=False))
        if self._leaf == anchor:
            self._leaf = preserved_ids[-1]

    def get_active_entries(self) -> list[Json]:
        """Return the entries from the root to the latest message, including parallel tool call branches."""
        path = get_branch_ids(self._leaf, self._parents)
        first_message_id = next(
            (uuid for uuid, entry in self._entries.items() if entry.get("type") in _MESSAGE_TYPES), None
        )
        if path and path[0] != first_message_id and self._entries[path[0]].get("type") == "assistant":
            raise UnreadableFile(
                f"Invalid Claude Code log: assistant entry {quote_name(path[0])} has no parent "
                "in `parentUuid`."
            )
        reply_ids = {_get_assistant_message_id(self._entries[uuid]) for uuid in path} - {None}
        groups = {uuid: [uuid] for uuid in path}
        for uuid, entry in self._entries.items():
            parent = self._parents[uuid]
            if uuid not in groups and parent in groups and _is_parallel_branch_entry(entry, reply_ids):
                groups[uuid] = groups[parent]
                groups[uuid].append(uuid)
        active_ids = [uuid for path_id in path for uuid in groups[path_id]]
        return [entry for uuid in active_ids for entry in (self._entries[uuid], *self._queued_prompts[uuid])]


def _apply_queue_operation(record: Json, queue: deque[Any]) -> Any:
    """Apply the operation in `record` to `queue`, and return the prompt delivered mid-turn, if any.

    A `dequeue` returns None, because that prompt has a separate log entry.
    """
    match record.get("operation"):
        case "enqueue":
            queue.append(record.get("content"))
        case "popAll":
            queue.clear()
        case "dequeue" if queue:
            queue.popleft()
        case "remove" if queue:
            first_prompt = queue.popleft()
            return record.get("content") or first_prompt
    return None


def _is_compaction_boundary(entry: Json) -> bool:
    return entry.get("subtype") == "compact_boundary"


def _is_queued_command(entry: Json) -> bool:
    return entry.get("type") == "attachment" and entry["attachment"].get("type") == "queued_command"


def _is_link_entry(entry: Json) -> bool:
    """Return whether `entry` is a link entry: a node of the `parentUuid` chain with no message content."""
    return not (
        entry.get("type") in _MESSAGE_TYPES or _is_compaction_boundary(entry) or _is_queued_command(entry)
    )


def _get_assistant_message_id(entry: Json) -> object:
    return entry["message"].get("id") if entry.get("type") == "assistant" else None


def _is_parallel_branch_entry(entry: Json, reply_ids: set[object]) -> bool:
    """Return whether `entry` is a tool result or has a message ID in `reply_ids`, and so is no rewind."""
    match entry:
        case {"type": "assistant"}:
            return _get_assistant_message_id(entry) in reply_ids
        case {"type": "user", "message": {"content": [{"type": "tool_result"}, *_]}}:
            return True
        case {"type": "user"}:
            return "sourceToolUseID" in entry
    return not _is_queued_command(entry)


def _replay_entry(entry: Json, builder: LogBuilder) -> None:
    if entry.get("type") in _MESSAGE_TYPES:
        reject_unknown_text_fields(entry["message"], "a message in this log")
    match entry:
        case {"type": "assistant", "message": message}:
            if message.get("model") != "<synthetic>" and not entry.get("isApiErrorMessage"):
                builder.model = message.get("model") or builder.model
                builder.add_assistant_content(message["content"], message.get("id"))
        case {"type": "user", "isCompactSummary": True, "message": {"content": content}}:
            texts = [
                part if isinstance(part, str) else part.get("text", "") for part in normalize_parts(content)
            ]
            builder.add_summary("\n".join(texts))
        case {"type": "user"}:
            _replay_user_message(entry["message"]["content"], entry, builder)
        case {"attachment": {"type": "queued_command", "prompt": prompt} as attachment}:
            _replay_user_message(prompt, attachment, builder)


def _replay_user_message(content: Any, metadata: Json, builder: LogBuilder) -> None:
    origin = metadata.get("origin")
    injected = bool(
        metadata.get("isMeta")
        or metadata.get("isSynthetic")
        or metadata.get("commandMode") == "task-notification"
        or (isinstance(origin, dict) and origin.get("kind", "human") != "human")
    )
    parts = []
    for part in normalize_parts(content):
        match part:
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                builder.add_tool_result(call_id, part.get("content"), is_error=bool(part.get("is_error")))
            case str(text) | {"type": "text", "text": str(text)} if not injected and is_injected_text(text):
                parts.append(build_reminder_block(text))
            case _:
                parts.append(part)
    builder.add_user_message(parts, injected=injected)
