"""Estimates token counts without a tokenizer, fast enough to run on every request.

A `Size` separates the input categories on which tokenizers and chat templates differ, so that calibration
can fit a per-model rate for each category.
"""

from bisect import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate, compress, count
from math import ceil
from operator import add, ne
from typing import NamedTuple

from compactd.history.messages import Json, encode_json, omit_keys

_BYTES_PER_SIZED_MESSAGE = 640
_BYTES_PER_SIZED_TEXT = 72
_MAX_BYTES_PER_WINDOW = 240
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_TOOL_BLOCK = 8
_TOKENS_PER_UNKNOWN_FIELD = 2
_IMAGE_TOKENS = 1_600
_MIN_IMAGE_TOKENS = 85
_BASE64_CHARS_PER_IMAGE_TOKEN = 10
_BASE64_CHARS_PER_FILE_TOKEN = 100
# File size predicts the page count poorly. The upstream corrects an underestimate, but not an overestimate.
_MAX_FILE_TOKENS = 8_000

# A longer text is sampled, in 128 to 256 evenly spaced windows. The stride changes only when the text
# doubles, so the estimate of a growing conversation is stable.
_MAX_UNSAMPLED_CHARS = 8192
_WINDOW_CHARS = 32
_MAX_WINDOW_COUNT = 256
_HOMOGENEOUS_SAMPLE_DIVISOR = 8

# Hundredths of a token for a character of the column's class that follows one of the row's class.
# benchmarks/token_rates.py fits them to o200k_base.
CHAR_CLASS_RATES = (
    (bytes(range(0x80, 0x100)), ( 67,  84,  74,  94,  54,  44,  79, 153,  77,  84)),
    (b"aeiouy",                 (  0,   0,  99,  63,  86, 131, 114,  67, 109, 108)),
    (b"bcdfghjklmnpqrstvwxz",   (  2,   4, 103, 131,  92, 147, 104,  97, 107, 117)),
    (bytes(range(65, 91)),      (  0,  45,   8, 165,  65, 118, 151,  83, 114, 100)),
    (b"0123456789",             ( 62, 112, 149,  28,  70,  78,  87,  50,  69,  95)),
    (b" ",                      ( 11,   0,  12, 165,   4,   1,  62,  64,  23,  25)),
    (b"\r\n\t",                 ( 28,  46,  98,  66, 102,  16, 113,  92,  87,  89)),
    (b"_./",                    ( 59,  46,  83,  95,  65,   0,  33,   0,  47,  23)),
    (b"\"'`()\\",               ( 64,  46,  67,  68,  72,   4,  24,  12,  74,  25)),
    (b"-=*#",                   ( 52,  60,  64,  87,  65,  52,  38,  45,   2,  48)),
    (b"",                       ( 95,  97, 111, 113,  64,  15,  31,  33,  26,   5)),  # any other
)  # fmt: skip
# A non-ASCII character has no column in that table. Its rate depends on its leading UTF-8 byte.
_NON_ASCII_RATES = (
    (range(0xC0, 0xE2), 35),  # alphabets: accented Latin, Greek, Cyrillic, Arabic, Indic, Thai
    (range(0xE2, 0xE3), 66),  # typographic marks, arrows, box drawing
    (range(0xE3, 0xF0), 76),  # Chinese, Japanese, Korean
    (range(0xF0, 0x100), 200),  # emoji
)
# The table rates some repetitive text at 0 tokens, but real text rarely costs less than this.
_MIN_TOKENS_PER_CHAR = 0.24

_SEPARATOR_CLASS = 15
_CLASS_BY_BYTE = {0: _SEPARATOR_CLASS} | {
    byte: char_class for char_class, (members, _) in enumerate(CHAR_CLASS_RATES) for byte in members
}
_CLASS_TABLE = bytes(_CLASS_BY_BYTE.get(byte, len(CHAR_CLASS_RATES) - 1) for byte in range(256))
_PAIR_RATES = {
    previous_class * 16 + char_class: rate
    for previous_class, (_, rates) in enumerate(CHAR_CLASS_RATES)
    for char_class, rate in enumerate(rates, 1)
}
_PAIR_RATE_TABLE = bytes(_PAIR_RATES.get(pair, 0) for pair in range(256))
_NON_ASCII_RATE_TABLE = bytes(
    next((rate for leading_bytes, rate in _NON_ASCII_RATES if byte in leading_bytes), 0)
    for byte in range(256)
)
_ASCII_BYTES = bytes(range(0x80))


class Size(NamedTuple):
    """A token estimate per input category."""

    ascii: float = 0
    non_ascii: float = 0
    thinking: float = 0
    media: float = 0
    framing: float = 0

    def __add__(self, other: "Size") -> "Size":  # type: ignore[override]
        return Size(*map(add, self, other))

    @property
    def total(self) -> int:
        """The rounded sum of all categories."""
        return round(sum(self))


def estimate_request_size(body: Json) -> Size:
    """Estimate the size of the request `body`."""
    return estimate_overhead_size(body) + estimate_messages_size(body["messages"])


def estimate_overhead_size(body: Json) -> Size:
    """Estimate the size of `system` and `tools` in `body`, which compaction does not reduce."""
    accumulator = _SizeAccumulator()
    accumulator.add_content(body.get("system"))
    if tools := [tool for tool in body.get("tools") or () if not tool.get("defer_loading")]:
        accumulator.texts.append(encode_json(tools))
    return accumulator.compute_size()


def estimate_messages_size(messages: Iterable[Json]) -> Size:
    """Estimate the size of `messages`."""
    accumulator = _SizeAccumulator()
    for message in messages:
        accumulator.add_message(message)
    return accumulator.compute_size()


def estimate_text_size(text: str) -> Size:
    """Estimate the size of `text`."""
    return Size(*estimate_text_tokens([text]))


class SizedMessages:
    """A message list with its `size`. The prefix that it shares with `previous` is not traversed again."""

    def __init__(self, messages: list[Json], previous: "SizedMessages | None" = None) -> None:
        self._messages = messages
        self._accumulator = _SizeAccumulator()
        self._checkpoints: list[tuple[int, int, int, int]] = [(0, 0, 0, 0)]
        accumulator = self._accumulator
        if previous:
            changed_indexes = compress(count(), map(ne, messages, previous._messages))
            self._checkpoints = previous._checkpoints[: next(changed_indexes, len(messages)) + 1]
            text_count, thinking_count, accumulator.media, accumulator.framing = self._checkpoints[-1]
            accumulator.texts = previous._accumulator.texts[:text_count]
            accumulator.thinking_texts = previous._accumulator.thinking_texts[:thinking_count]
            accumulator.sample = previous._accumulator.sample.copy_prefix(text_count)
        for message in messages[len(self._checkpoints) - 1 :]:
            accumulator.add_message(message)
            self._checkpoints.append(
                (
                    len(accumulator.texts),
                    len(accumulator.thinking_texts),
                    accumulator.media,
                    accumulator.framing,
                )
            )
        self.size = accumulator.compute_size()

    @property
    def memory_bytes(self) -> int:
        """An upper estimate of the memory that this object retains in addition to the request's messages."""
        texts = self._accumulator.texts + self._accumulator.thinking_texts
        overhead = len(self._checkpoints) * _BYTES_PER_SIZED_MESSAGE + len(texts) * _BYTES_PER_SIZED_TEXT
        sample_bytes = len(self._accumulator.sample.windows) * _MAX_BYTES_PER_WINDOW
        return overhead + sample_bytes + sum(map(str.__sizeof__, texts))


@dataclass(slots=True)
class _TextSample:
    """Fixed-length substrings (`windows`) of a list of texts, sampled every `stride` characters."""

    starts: list[int] = field(default_factory=lambda: [0])
    """The offset of each text in the concatenation of all, followed by the total length."""
    stride: int = 1
    windows: list[str] = field(default_factory=list)

    def copy_prefix(self, text_count: int) -> "_TextSample":
        """Return the sample of the first `text_count` texts."""
        starts = self.starts[: text_count + 1]
        return _TextSample(starts, self.stride, self.windows[: ceil(starts[-1] / self.stride)])

    def estimate_tokens(self, texts: list[str], sample_divisor: int = 1) -> tuple[float, float]:
        """Return the ASCII and non-ASCII token counts of `texts`, which extend the sampled texts."""
        starts = self.starts
        new_texts = texts[len(starts) - 1 :]
        starts += accumulate(map(len, new_texts), initial=starts.pop())
        char_count = starts[-1]
        if char_count <= _MAX_UNSAMPLED_CHARS // sample_divisor:
            return _estimate_unsampled_tokens("\n".join(["", *texts])) if texts else (0, 0)
        stride = (1 << (char_count * sample_divisor // _MAX_WINDOW_COUNT).bit_length()) - 1
        if stride != self.stride:
            self.stride, self.windows = stride, []
        windows = self.windows
        for offset in range(len(windows) * stride, char_count, stride):
            index = bisect(starts, offset) - 1
            offset -= starts[index]
            windows.append(texts[index][offset : offset + _WINDOW_CHARS])
        # The character before a window is unknown, so a window's first character forms no pair.
        sampled_text = "\0".join(windows)
        ascii_tokens, non_ascii_tokens = _estimate_unsampled_tokens(sampled_text)
        sampled_chars = len(sampled_text) - (len(windows) - 1)
        pair_count = max(sampled_chars - len(windows), len(windows))
        return ascii_tokens * char_count / pair_count, non_ascii_tokens * char_count / sampled_chars


class _SizeAccumulator:
    """Accumulates the texts and the fixed token costs of content blocks."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.thinking_texts: list[str] = []
        self.sample = _TextSample()
        self.media = self.framing = 0

    def add_message(self, message: Json) -> None:
        self.framing += _TOKENS_PER_MESSAGE
        self.add_content(message.get("content"))

    def add_content(self, content: str | list[Json] | None) -> None:
        if isinstance(content, str):
            self.texts.append(content)
            return
        for block in content or ():
            match block["type"]:
                case "text":
                    self.texts.append(block["text"])
                case "tool_use" | "server_tool_use" | "mcp_tool_use":
                    self.framing += _TOKENS_PER_TOOL_BLOCK
                    self.texts += (block["name"], encode_json(block["input"]))
                case "tool_result":
                    self.framing += _TOKENS_PER_TOOL_BLOCK
                    self.add_content(block.get("content"))
                case "thinking":
                    self.thinking_texts.append(block["thinking"])
                case "redacted_thinking":
                    self.framing += _TOKENS_PER_TOOL_BLOCK
                case "image" | "document":
                    self._add_media_source(block["type"], block["source"])
                case "compaction":
                    self.texts.append(block.get("content") or "")
                case _:
                    self._add_unknown_value(omit_keys(block, "cache_control"))

    def _add_media_source(self, block_type: str, source: Json) -> None:
        data_chars = len(source.get("data") or "")
        if source["type"] == "text":
            self.texts.append(source.get("data") or "")
        elif source["type"] == "content":
            self.add_content(source.get("content"))
        elif block_type == "image":
            # Upstreams downscale images to a fixed cost, so only a very small file costs less.
            scaled_tokens = _MIN_IMAGE_TOKENS + data_chars // _BASE64_CHARS_PER_IMAGE_TOKEN
            self.media += min(_IMAGE_TOKENS, scaled_tokens) if data_chars else _IMAGE_TOKENS
        else:
            scaled_tokens = data_chars // _BASE64_CHARS_PER_FILE_TOKEN
            self.media += min(max(_IMAGE_TOKENS, scaled_tokens), _MAX_FILE_TOKENS)

    def _add_unknown_value(self, value: object) -> None:
        """Add the strings in `value`, a block of another type such as a server tool result.

        Base64 sources are counted as documents.
        """
        if isinstance(value, dict) and value.get("type") == "base64" and isinstance(value.get("data"), str):
            self._add_media_source("document", value)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._add_unknown_value(item)
        elif isinstance(value, str):
            self.texts.append(value)
            self.framing += _TOKENS_PER_UNKNOWN_FIELD

    def compute_size(self) -> Size:
        thinking_tokens = sum(estimate_text_tokens(self.thinking_texts, is_homogeneous=True))
        return Size(*self.sample.estimate_tokens(self.texts), thinking_tokens, self.media, self.framing)


def estimate_text_tokens(texts: list[str], *, is_homogeneous: bool = False) -> tuple[float, float]:
    """Return the estimated ASCII and non-ASCII token counts of `texts`.

    Set `is_homogeneous` to use a smaller sample, which suffices for text of a single kind.
    """
    if not texts:
        return 0, 0
    return _TextSample().estimate_tokens(texts, _HOMOGENEOUS_SAMPLE_DIVISOR if is_homogeneous else 1)


def encode_class_pairs(data: bytes) -> bytes:
    """Return `previous_class * 16 + current_class` for each byte of `data`.

    A single big-integer shift computes all pairs at once.
    """
    classes = int.from_bytes(data.translate(_CLASS_TABLE))
    return (classes >> 4 | classes).to_bytes(len(data))


def _estimate_unsampled_tokens(text: str) -> tuple[float, float]:
    """Return the ASCII and non-ASCII token counts of `text` from the rate tables, without sampling."""
    data = text.encode(errors="surrogatepass")
    non_ascii_rates = data.translate(_NON_ASCII_RATE_TABLE, _ASCII_BYTES)
    ascii_tokens = sum(encode_class_pairs(data).translate(_PAIR_RATE_TABLE)) / 100
    # Exclude each NUL separator and the unpaired character after it.
    ascii_chars = len(data) - len(non_ascii_rates) - 2 * data.count(0)
    return max(ascii_tokens, ascii_chars * _MIN_TOKENS_PER_CHAR), sum(non_ascii_rates) / 100
