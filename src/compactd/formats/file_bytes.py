"""Conversion of file bytes to JSON values, including Zstandard decompression of Codex logs."""

import io
import json
import re
import sys
from importlib import import_module

from compactd.formats.conversation import build_unknown_format_error
from compactd.formats.json_values import LimitExceededError, ParsedFile, parse_json_values
from compactd.history import decoding
from compactd.history.decoding import UnreadableFile

_ZSTANDARD_MAGIC = b"\x28\xb5\x2f\xfd"
_HEAD_BYTES = 8192
# opencode prints this to stderr before an export, so `2>&1` includes it in the file.
_EXPORT_NOTICE = re.compile(rb"\AExporting session: \w+")
# Matches the start of JSON, optionally after a code fence or a comment, or the start of an event stream.
_JSON_LIKE_PREFIX = re.compile(
    r"""[\s\ufeff]*+(?:(?:```|//|/\*)[^\r\n]*+\s*+)*+(?:\{(?![\\{%])|\[\s*+(?:[\[\]{"'/]|[\d.e]*+]?\s*+\Z))"""
    r"|[\s\ufeff]*+(?:event|data):"
)


def decompress_data(data: bytes) -> bytes:
    """Decompress Zstandard `data` to at most `MAX_FILE_BYTES + 1` bytes. Return other data unchanged."""
    if not data.startswith(_ZSTANDARD_MAGIC):
        return data
    zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    try:
        with zstd.open(io.BytesIO(data)) as file:
            return bytes(file.read(decoding.MAX_FILE_BYTES + 1))
    except (zstd.ZstdError, EOFError) as error:
        raise UnreadableFile(f"The Zstandard-compressed file is corrupt or truncated: {error}.") from None


def parse_file(data: bytes) -> ParsedFile:
    """Parse every JSON value in `data`. The error for non-JSON input lists the supported formats."""
    data = _EXPORT_NOTICE.sub(b"", decompress_data(data), count=1)
    try:
        return parse_json_values(data, decoding.MAX_FILE_BYTES)
    except UnreadableFile as error:
        head = data[:_HEAD_BYTES].decode(json.detect_encoding(data), "ignore")
        if _JSON_LIKE_PREFIX.match(head) or isinstance(error, LimitExceededError):
            raise
        raise build_unknown_format_error("This file is not JSON.") from None
