"""Recorded requests, scripted replies and validation helpers that all fake upstream APIs share."""

import json
import re
import threading
from dataclasses import dataclass, field

IMAGE_TOKENS = 800
MODELS = ("test-model", "org/other-model")


@dataclass
class RecordedRequest:
    body: dict
    raw: bytes = field(repr=False)
    headers: dict  # Names are lowercase.
    text: str = field(default="", repr=False)
    is_summary: bool = False
    status: int | None = None
    rejection_message: str | None = None
    prompt_tokens: int = 0
    truncated: bool = False
    dropped_thinking: list = field(default_factory=list)

    def record_prompt(self, preamble, messages, image_count, count_tokens):
        """Set `text`, `is_summary` and `prompt_tokens` from the texts in `preamble` and `messages`."""
        self.text = "\n".join([*filter(None, preamble), *messages])
        self.is_summary = bool(messages) and "<summary>" in messages[-1]
        self.prompt_tokens = count_tokens(self.text) + image_count * IMAGE_TOKENS


@dataclass
class ScriptedReply:
    """An assistant message, and the timing of the response that delivers it."""

    text: str = ""
    thinking: str | None = None
    tool_calls: list = field(default_factory=list)  # (name, input) pairs.
    stop_reason: str | None = None  # A Messages stop reason.
    # (uncached input, output[, cached input]) token counts. None computes them, and False omits usage.
    usage: tuple | bool | None = None
    delay: float = 0  # Seconds before the response.
    release_event: threading.Event | None = None  # The response blocks until this is set.
    chunk_delay: float = 0  # Seconds after each stream frame.
    disconnects: bool = False  # Closes the connection before the response is complete.
    headers: dict = field(default_factory=dict)

    @property
    def effective_stop_reason(self):
        return self.stop_reason or ("tool_use" if self.tool_calls else "end_turn")

    def get_token_counts(self, request, count_tokens):
        """Return the uncached input, output and cached input token counts."""
        if self.usage:
            return (*self.usage, 0)[:3]
        output_text = (
            (self.thinking or "") + self.text + (json.dumps(self.tool_calls) if self.tool_calls else "")
        )
        return request.prompt_tokens, max(1, count_tokens(output_text)), 0


@dataclass
class ScriptedError:
    """An error response in the format of the upstream's API."""

    status: int
    message: str = ""
    headers: dict = field(default_factory=dict)


@dataclass
class RawResponse:
    """A response that is sent verbatim."""

    status: int
    body: bytes | str
    content_type: str = "application/json"
    headers: dict = field(default_factory=dict)


class RejectionError(Exception):
    """The request is invalid. `body` overrides the API's default error body."""

    def __init__(self, message, status=400, body=None):
        self.message = message
        self.status = status
        self.body = body
        self.frames = None  # If set, the error is sent as these stream frames.


def require_condition(condition, message):
    """Raise `RejectionError` with `message` if `condition` is false."""
    if not condition:
        raise RejectionError(message)


def require_known_keys(value, allowed_keys, path):
    for key in value:
        require_condition(key in allowed_keys, f"{path}{key}: Extra inputs are not permitted")


def split_stream_deltas(text):
    """Split `text` into stream deltas of about one word each."""
    return re.findall(r"\s*\S{1,12}|\s+", text)


def encode_sse(data, event=None):
    return ((f"event: {event}\n" if event else "") + f"data: {json.dumps(data)}\n\n").encode()
