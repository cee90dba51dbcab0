"""Parsers for conversation files: request bodies, snapshots, API responses and agent logs."""

from compactd.formats.conversation import Conversation, FileFormat
from compactd.formats.detection import conversation_from, read_conversation
from compactd.history.decoding import MAX_FILE_BYTES, UnreadableFile

__all__ = [
    "MAX_FILE_BYTES",
    "Conversation",
    "FileFormat",
    "UnreadableFile",
    "conversation_from",
    "read_conversation",
]
