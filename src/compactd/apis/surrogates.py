"""Repairs JSON with lone surrogates, which a model emits when a token ends inside a surrogate pair."""

import re

_HIGH = r"u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = r"u[dD][c-fC-F][0-9a-fA-F]{2}"
# Match every escape, so that an escaped backslash is not parsed as the start of another escape.
_ESCAPE = re.compile(
    rf"\\(?:{_HIGH}\\{_LOW}|(?P<unfinished>(?:{_HIGH}\\?)?(?:u[0-9a-fA-F]{{0,3}})?\Z)"
    rf'|(?P<last>{_HIGH}(?="))|(?P<lone>{_HIGH}|{_LOW})|.)'
)
_LEADING_LOW_SURROGATE = re.compile(rf'(?<=[^\\]")\\{_LOW}')
_PING = re.compile(r'\{\s*"type":\s*"ping"')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]|\xed[\xa0-\xbf]")
_REPLACEMENT = r"\ufffd"


def _may_contain_surrogate(data: bytes) -> bool:
    return (b"\\u" in data or b"\xed" in data) and _SURROGATE.search(data) is not None


def _escape_surrogates(data: bytes) -> str:
    try:
        return data.decode(errors="surrogatepass").encode(errors="backslashreplace").decode()
    except UnicodeDecodeError:
        return data.decode(errors="replace")


def _replace_lone_surrogates(text: str) -> str:
    return _ESCAPE.sub(lambda match: _REPLACEMENT if match["lone"] or match["last"] else match[0], text)


def repair_surrogates(data: bytes) -> bytes:
    """Return the JSON `data` with each lone surrogate replaced by U+FFFD."""
    return (
        _replace_lone_surrogates(_escape_surrogates(data)).encode() if _may_contain_surrogate(data) else data
    )


class FrameRepairer:
    """Repairs stream frames. A frame whose text ends in a high surrogate is buffered until the next one."""

    def __init__(self) -> None:
        self._pending_frame = ""

    def feed(self, frames: list[bytes]) -> list[bytes]:
        """Repair `frames` and return those that need no further buffering, in order."""
        if not self._pending_frame and not any(map(_may_contain_surrogate, frames)):
            return frames
        ready_frames = []
        for frame in frames:
            text = _escape_surrogates(frame)
            if self._pending_frame and _PING.match(text):
                continue
            if self._pending_frame and (low_surrogate := _LEADING_LOW_SURROGATE.search(text)):
                self._complete_surrogate_pair(low_surrogate[0])
                text = _LEADING_LOW_SURROGATE.sub("", text)
            ready_frames += self.flush()
            if any(match["last"] for match in _ESCAPE.finditer(text)):
                self._pending_frame = text
            else:
                ready_frames.append(_replace_lone_surrogates(text).encode())
        return ready_frames

    def flush(self) -> list[bytes]:
        """Return the buffered frame, if any."""
        pending_frame, self._pending_frame = self._pending_frame, ""
        return [_replace_lone_surrogates(pending_frame).encode()] if pending_frame else []

    def _complete_surrogate_pair(self, low_surrogate: str) -> None:
        self._pending_frame = _ESCAPE.sub(
            lambda match: match[0] + low_surrogate if match["last"] else match[0], self._pending_frame
        )


class ArgumentRepairer:
    """Repairs streamed tool call arguments, which are nested JSON and may be split inside an escape."""

    def __init__(self) -> None:
        self._partial_escape = ""

    def feed(self, chunk: str) -> str:
        """Return the repaired `chunk`, buffering a trailing partial escape for the next call."""
        text, self._partial_escape = self._partial_escape + chunk, ""
        if "\\u" not in text and not text.endswith("\\"):
            return text
        *_, last_escape = _ESCAPE.finditer(text)
        self._partial_escape = "" if last_escape["unfinished"] is None else last_escape[0]
        return _replace_lone_surrogates(text).removesuffix(self._partial_escape)
