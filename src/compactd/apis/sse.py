"""Parsing and encoding of server-sent event frames."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from compactd.errors import UpstreamError

MAX_FRAME_BYTES = 32 * 1024 * 1024
DONE_FRAME = b"data: [DONE]\n\n"


class FrameParser:
    """Incremental parser of SSE frames from chunks of any size."""

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []
        self._data_lines: list[bytes] = []
        self._frame_bytes = 0
        self._ended_on_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the `data` of each frame that `chunk` completes."""
        if not chunk:
            return []
        if self._ended_on_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_on_cr = chunk.endswith(b"\r")
        frames = []
        for line in chunk.splitlines(keepends=True):
            self._frame_bytes += len(line)
            if not line.endswith((b"\n", b"\r")):
                self._partial_line.append(line)
                continue
            if self._partial_line:
                line = b"".join([*self._partial_line, line])
                self._partial_line.clear()
            line = line.rstrip(b"\r\n")
            if line.startswith(b"data:"):
                self._data_lines.append(line[5:].removeprefix(b" "))
            elif not line:
                if self._data_lines:
                    frames.append(b"\n".join(self._data_lines))
                self._data_lines, self._frame_bytes = [], 0
        if self._frame_bytes > MAX_FRAME_BYTES:
            raise UpstreamError(502, f"An upstream SSE frame exceeds the limit of {MAX_FRAME_BYTES:,} bytes.")
        return frames


def encode_events(events: Iterable[Mapping[str, Any]]) -> bytes:
    """Encode `events` as SSE frames, with each event's `type` as the event name."""
    encode = msgspec.json.encode
    return b"".join(
        [b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events]
    )
