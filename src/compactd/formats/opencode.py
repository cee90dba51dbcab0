"""Parser for `opencode export` output. Messages have `info` and `parts`; tool parts include the result."""

from typing import Any

from compactd.apis.block_builders import build_media_block, build_reminder_block, build_tool_use_block
from compactd.formats.log_builder import LogBuilder
from compactd.history.messages import Json

# opencode does not send these part types to the model. A subtask's prompt is repeated in its tool call.
_IGNORED_PART_TYPES = (
    *("step-start", "step-finish", "reasoning", "snapshot", "patch", "agent", "retry"),
    *("compaction", "subtask"),
)


def is_opencode_message(message: Json) -> bool:
    """Return whether `message` is in opencode's format."""
    return "parts" in message and isinstance(message.get("info"), dict) and "role" in message["info"]


def parse_opencode_export(messages: list[Json], *, whole_log: bool, revert: Json | None = None) -> LogBuilder:
    """Parse `messages` from the latest compaction (index 0 if `whole_log`) up to the `revert` point."""
    builder = LogBuilder(whole_log)
    messages = _apply_revert(revert, messages) if revert else messages
    summaries = [message for message in messages if _is_summary_message(message["info"])]
    start_index = 0
    if summaries and not whole_log:
        indexes_by_id = {message["info"]["id"]: index for index, message in enumerate(messages)}
        request_index = indexes_by_id[summaries[-1]["info"]["parentID"]]
        tail_ids = [part.get("tail_start_id") for part in messages[request_index]["parts"]]
        start_index = next(
            (indexes_by_id[tail_id] for tail_id in tail_ids if tail_id in indexes_by_id), request_index
        )
        builder.add_summary(
            "\n".join(part["text"] for part in summaries[-1]["parts"] if part["type"] == "text")
        )
    for message in messages[start_index:]:
        info, parts = message["info"], message["parts"]
        if info["role"] == "user":
            builder.add_user_message([block for part in parts for block in _convert_content_part(part)])
        elif info["role"] != "assistant":
            builder.handle_unknown_type(message, "role", info["role"])
        elif not info.get("summary") and (info.get("error") or {}).get("name") in (
            None,
            "MessageAbortedError",
        ):
            builder.model = info.get("modelID") or builder.model
            _replay_assistant_message(parts, builder)
    return builder


def _apply_revert(revert: Json, messages: list[Json]) -> list[Json]:
    """Remove the content after `revert` from `messages`. opencode defers that until the next user message."""
    for index, message in enumerate(messages):
        if message["info"]["id"] == revert["messageID"]:
            part_ids = [part["id"] for part in message["parts"]]
            retained_count = part_ids.index(revert["partID"]) if revert.get("partID") in part_ids else 0
            return [*messages[:index], {**message, "parts": message["parts"][:retained_count]}]
    return messages


def _is_summary_message(info: Json) -> bool:
    return bool(info.get("summary") is True and info.get("finish") and not info.get("error"))


def _convert_content_part(part: Json) -> list[Any]:
    match part:
        case {"type": "text", "ignored": True}:
            return []
        case {"type": "text", "text": str(text)}:
            return [build_reminder_block(text) if part.get("synthetic") else text]
        case {"type": "file", "mime": str(media_type), "url": str(url)}:
            if media_type.startswith("image/") and url.startswith("data:"):
                return [build_media_block("image", url)]
            return [build_reminder_block(f"Attached: {part.get('filename') or media_type}")]
    return [] if part["type"] in _IGNORED_PART_TYPES else [part]


def _replay_assistant_message(parts: list[Json], builder: LogBuilder) -> None:
    # `reply_id` groups the calls of one step into one message, although each result follows its call.
    reply_id = object()
    for part in parts:
        if part["type"] == "step-start":
            reply_id = object()
        elif part["type"] != "tool":
            for block in _convert_content_part(part):
                builder.add_assistant_content(block, reply_id)
        else:
            state = part["state"]
            builder.add_assistant_content(
                build_tool_use_block(part["callID"], part["tool"], state.get("input")), reply_id
            )
            if state["status"] == "completed":
                attachment_blocks = [
                    block
                    for attachment in state.get("attachments") or []
                    for block in _convert_content_part(attachment)
                ]
                builder.add_tool_result(part["callID"], [state["output"], *attachment_blocks])
            elif state["status"] == "error":
                output = (state.get("metadata") or {}).get("output")
                builder.add_tool_result(part["callID"], [state["error"], output or ""], is_error=True)
