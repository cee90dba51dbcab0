"""Wraps a summary in a deterministic frame of user text, and parses that frame."""

import re

_TAG = "conversation_summary"
_FRAME_START = (
    "The earlier part of this conversation was compacted into the summary below. "
    f"It describes what happened; carry on from where it ends.\n\n<{_TAG}>\n"
)
_FRAME_END = f"\n</{_TAG}>"
# Escaping adds one backslash, so that no summary can close the frame and parsing is lossless.
_TAG_TO_ESCAPE = re.compile(rf"<(?=\\*\s*(?:/\s*)?{_TAG})", re.IGNORECASE)
_ESCAPED_TAG = re.compile(rf"<\\(?=\\*\s*(?:/\s*)?{_TAG})", re.IGNORECASE)


def frame_summary(summary: str) -> str:
    """Return `summary` wrapped in the frame that is sent to the model."""
    return _FRAME_START + _TAG_TO_ESCAPE.sub(r"<\\", summary) + _FRAME_END


def parse_summary_frame(text: str) -> tuple[str, str] | None:
    """Return `(summary, suffix)` if `text` starts with a summary frame, otherwise `None`."""
    if not text.startswith(_FRAME_START):
        return None
    summary, _, suffix = text.removeprefix(_FRAME_START).partition(_FRAME_END)
    return _ESCAPED_TAG.sub("<", summary), suffix


def find_summary_frame(text: str) -> tuple[str, str, str] | None:
    """Return `(prefix, summary, suffix)` for the first summary frame in `text`, or `None`."""
    prefix, frame_start, suffix = text.partition(_FRAME_START)
    parsed = parse_summary_frame(frame_start + suffix)
    return parsed and (prefix, *parsed)
