"""Mapping of Messages body paths and changes back to the source file's paths and format."""

import re
from typing import Any

from compactd.formats import Conversation, FileFormat
from compactd.formats.snapshot import split_compaction_block
from compactd.history.messages import Json

_MESSAGE_PATH = re.compile(r"messages\.(\d+)((?:\.content\.(\d+)(?:\.compaction\b)?)?(.*))", re.DOTALL)
# Matches the placeholders that `mask` writes, and common manual redactions.
_MASKED_VALUE = re.compile(r"[\[<].*[\]>]\Z|.*(?:\.\.\.|…|\*\*\*)|(?:redacted|masked)\Z", re.IGNORECASE)


def is_masked(value: object) -> bool:
    """Return whether `value` was redacted, by `mask` or manually."""
    return isinstance(value, str) and bool(_MASKED_VALUE.match(value))


def get_display_json(conversation: Conversation) -> Any:
    """Return the JSON value that `get_source_path` indexes: for a log, `conversation.body`."""
    if conversation.kind is FileFormat.SNAPSHOT or conversation.kind.is_response:
        return conversation.source
    return conversation.translation.original if conversation.translation else conversation.body


def get_source_path(conversation: Conversation, path: str) -> str:
    """Convert `path` in the Messages body to the corresponding path in the source file."""
    match = _MESSAGE_PATH.fullmatch(path)
    if not match:
        return path
    message_index = int(match[1])
    message_subpath = match[2]
    block_index = int(match[3] or 0)
    block_subpath = match[4]
    match conversation.kind:
        case FileFormat.SNAPSHOT if conversation.source.get("compaction_block") is None:
            return f"tail.{message_index}{message_subpath}"
        case FileFormat.SNAPSHOT:
            return (
                f"tail.{message_index - 1}{message_subpath}"
                if message_index
                else f"compaction_block{block_subpath}"
            )
        case FileFormat.BLOCK:
            return block_subpath.lstrip(".")
        case FileFormat.RESPONSE | FileFormat.STREAM if "output" not in conversation.source:
            return "choices.0.message" if conversation.translation else message_subpath.lstrip(".")
        case _ if translation := conversation.translation:
            return f"{translation.list_format.key}.{translation.origins[message_index][block_index]}"
    return path


def convert_to_source_format(conversation: Conversation, body: Json) -> Any:
    """Convert the modified `body` to the source format. For a log, return `body` unchanged."""
    source = conversation.source
    messages = body["messages"]
    if conversation.kind.is_log:
        return body
    if body == conversation.body:
        return source
    if translation := conversation.translation:
        messages = translation.apply_changes(conversation.body["messages"], messages)
        body = {**translation.original, translation.list_format.key: messages}
    if conversation.kind is FileFormat.SNAPSHOT:
        block, tail = split_compaction_block(messages)
        return {**source, "compaction_block": block, "tail": tail}
    if conversation.kind.is_response and "output" not in source:
        content = [block for message in messages for block in message["content"]]
        return (
            next(iter(content), None)
            if conversation.kind is FileFormat.BLOCK
            else {**source, "content": content}
        )
    return messages if isinstance(source, list) else body
