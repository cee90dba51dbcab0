"""Formats the latest turns as a transcript after a summary, and parses that transcript."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from compactd.history.framing import parse_summary_frame
from compactd.history.messages import THINKING_TYPES, Json, build_text_block, is_tool_call, is_tool_result
from compactd.history.provenance import Source, Span, parse_spans, parse_text_result
from compactd.history.secrets import redact_json, redact_secrets
from compactd.history.text import extract_readable_text
from compactd.record import layout
from compactd.record.text.pin_tags import PIN_TAG
from compactd.record.text.redaction import redact_pasted_secrets
from compactd.record.text.sentences import truncate_text_middle
from compactd.record.text.tokens import BYTES_PER_TOKEN, estimate_tokens, iter_chunks

_HEADER = re.compile(rf"\n{layout.TURN_HEADER}\n")
_TEXT_RESULT_HEADER = "Tool result"  # Without a tool name, it marks output that was sent as user text.
_SAMPLE_CHARS = 400
_OVERESTIMATE_RATIO = 1.1  # The token estimate divided by the true count, for typical text.
_MIN_ENTRY_TOKENS = 40  # An entry that is truncated further is useless.

_MAX_SAMPLE_COUNT = 24
_MAX_TOOL_NAME_CHARS = 100
_INPUT_SCAN_CHARS = 1000
_TITLE_TOKENS = 30
_HEADER_OVERHEAD_TOKENS = 3
_GAP_NOTE_TOKENS = 12
_USER_WEIGHT = 8
_RECENCY_WEIGHT = 3  # The weight of an entry increases linearly, to 1 plus this value for the latest one.


class _Entry(NamedTuple):
    header: str
    text: str
    tokens: float


def _estimate_unbiased_tokens(text: str) -> float:
    """Estimate the tokens in `text` without a safety margin, by sampling if it is long."""
    if len(text) <= 3 * _SAMPLE_CHARS:
        return estimate_tokens(text) / _OVERESTIMATE_RATIO
    stride = max(len(text) // _MAX_SAMPLE_COUNT, 3 * _SAMPLE_CHARS)
    sample = "".join(text[start : start + _SAMPLE_CHARS // 2] for start in range(0, len(text), stride))
    return estimate_tokens(sample) / _OVERESTIMATE_RATIO * len(text) / len(sample)


def _format_blocks(messages: list[Json], redact_input: bool = False) -> Iterator[tuple[str, str]]:
    """Yield a header and a text for each content block of `messages`."""
    tool_names: dict[str, str] = {}
    for message, message_spans in parse_spans(messages, has_history=True):
        for _, group in groupby(message_spans, lambda span: id(span.block)):
            spans = list(group)
            block = spans[0].block
            if is_tool_call(block):
                name = re.sub(r"[^\w.:-]", "_", str(block.get("name"))[:_MAX_TOOL_NAME_CHARS])
                tool_names[str(block.get("id"))] = name
                arguments = redact_json(block.get("input")) if redact_input else block.get("input")
                yield f"Tool call: {name}", json.dumps(arguments, ensure_ascii=False)
            elif is_tool_result(block):
                kind = "Tool error" if block.get("is_error") else "Tool result"
                name = tool_names.get(str(block.get("tool_use_id")), "tool")
                yield f"{kind}: {name}", extract_readable_text(block.get("content"))
            elif block["type"] == "text" and any(span.source is Source.TOOL for span in spans):
                yield from map(_format_span, spans)
            elif block["type"] == "text":
                summary_frame = parse_summary_frame(block["text"]) if message["role"] == "user" else None
                if text := summary_frame[1].strip() if summary_frame else block["text"]:
                    yield message["role"].capitalize(), text
            elif block["type"] not in (*THINKING_TYPES, "compaction"):
                yield (
                    f"{message['role'].capitalize()}: attachment",
                    extract_readable_text(block) or f"[{block['type']}]",
                )


def _format_span(span: Span) -> tuple[str, str]:
    """Return the header and text for a `span` of a user text block that contains tool output."""
    if span.source is Source.TOOL:
        return _TEXT_RESULT_HEADER, span.text
    return "User" if span.source is Source.USER else "System", span.text


def _compute_tokens_per_weight(sizes: list[float], weights: list[float], available_tokens: float) -> float:
    """Return the largest token allowance per unit of weight at which all `sizes` fit `available_tokens`."""
    remaining_weight = sum(weights)
    for size, weight in sorted(zip(sizes, weights, strict=True), key=lambda pair: pair[0] / pair[1]):
        if size / weight * remaining_weight > available_tokens:
            return available_tokens / remaining_weight
        available_tokens -= size
        remaining_weight -= weight
    return float("inf")


def _truncate_entry(entry: _Entry, max_tokens: float) -> str:
    if entry.tokens <= max_tokens:
        return entry.text
    end_chars = int(len(entry.text) * max(max_tokens - _GAP_NOTE_TOKENS, 0) / entry.tokens / 2)
    # The ends may have more tokens per character than the complete text.
    retained_tokens = _estimate_unbiased_tokens(
        entry.text[:end_chars] + entry.text[len(entry.text) - end_chars :]
    )
    end_chars = max(1, int(end_chars * min(1, (max_tokens - _GAP_NOTE_TOKENS) / max(retained_tokens, 1))))
    truncated_text = truncate_text_middle(entry.text, end_chars)
    head, gap, tail = truncated_text.partition(f"\n{layout.GAP}\n")
    omitted_chars = len(entry.text) - len(head) - len(tail)
    return f"{head}\n{layout.GAP} ({omitted_chars} characters left out)\n{tail}" if gap else truncated_text


def _escape_text(text: str) -> str:
    return "".join(map(layout.TRANSCRIPT_ESCAPER.escape_lines, iter_chunks(text)))


def append_turns(summary: str, messages: list[Json], max_tokens: int) -> str:
    """Return `summary` followed by a transcript of `messages` of at most about `max_tokens`."""
    return _append_transcript(summary, list(_format_blocks(messages)), max_tokens, messages)


def append_redacted_turns(summary: str, messages: list[Json], max_tokens: int) -> str:
    """Return the result of `append_turns`, with secrets redacted in all text that the user did not type."""
    texts = [
        (header, redact_pasted_secrets(text) if header == "User" else redact_secrets(text))
        for header, text in _format_blocks(messages, redact_input=True)
    ]
    return _append_transcript(summary, texts, max_tokens, messages)


def _find_pin_texts(texts: Iterable[tuple[str, str]]) -> list[str]:
    """Return the user texts that contain a pin tag, among the `(header, text)` pairs of `texts`."""
    return [text for header, text in texts if header == "User" and PIN_TAG.search(text)]


def _append_transcript(
    summary: str, texts: list[tuple[str, str]], max_tokens: int, messages: list[Json]
) -> str:
    """Append to `summary` the `(header, text)` pairs of `messages`, truncated by weight to `max_tokens`."""
    available_tokens: float = max_tokens - _TITLE_TOKENS
    last_index = len(texts) - 1

    def get_sort_key(index: int) -> tuple[bool, int]:
        """Return a key that orders `index` first for user text or the last entry, then by recency."""
        is_essential = texts[index][0] == "User" or index == last_index
        return not is_essential, -index

    # Each entry first reserves its header and a minimum of text.
    entries: dict[int, _Entry] = {}
    for index in sorted(range(len(texts)), key=get_sort_key):
        header, text = texts[index]
        entry = _Entry(header, text, _estimate_unbiased_tokens(text))
        min_tokens = (
            min(entry.tokens, _MIN_ENTRY_TOKENS) + _HEADER_OVERHEAD_TOKENS + len(header) / BYTES_PER_TOKEN
        )
        if min_tokens > available_tokens:
            break
        available_tokens -= min_tokens
        entries[index] = entry
    if not entries:
        return summary
    entries = dict(sorted(entries.items()))
    weights = [
        (_USER_WEIGHT if entry.header == "User" else 1) * (1 + _RECENCY_WEIGHT * (index + 1) / len(texts))
        for index, entry in entries.items()
    ]
    extra_tokens = [max(entry.tokens - _MIN_ENTRY_TOKENS, 0) for entry in entries.values()]
    tokens_per_weight = _compute_tokens_per_weight(extra_tokens, weights, available_tokens)
    written_texts = [
        (entry.header, _truncate_entry(entry, _MIN_ENTRY_TOKENS + tokens_per_weight * weight))
        for entry, weight in zip(entries.values(), weights, strict=True)
    ]
    parts = layout.split_summary(summary)
    lines = [] if parts.turns else ["", layout.TURNS_TITLE]
    # Parsing a truncated or redacted pin would corrupt the pins that the record has from the same messages.
    if (
        parts.record
        and _find_pin_texts(texts)
        and (_find_pin_texts(written_texts) != _find_pin_texts(_format_blocks(messages)))
    ):
        lines.append(layout.RECORDED_PINS_ENTRY)
    if omitted_count := len(texts) - len(entries):
        lines += ["[System: note]", f"{omitted_count} older pieces of these turns are left out."]
    for header, text in written_texts:
        lines += [f"[{header}]", _escape_text(text)]
    return "\n".join([summary, *lines])


def parse_turns(transcript: str) -> list[Json]:
    """Parse `transcript` into Messages API messages. Truncated text is not restored."""
    _, *parts = _HEADER.split(f"\n{transcript}\n")
    messages: list[Json] = []
    pending_call_ids: dict[str, list[str]] = {}
    for index, (kind, name, escaped_text) in enumerate(
        zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    ):
        text = layout.TRANSCRIPT_ESCAPER.unescape_lines(escaped_text)
        if kind == _TEXT_RESULT_HEADER and name is None:
            # The output keeps its label even if truncation removed its header or tag.
            output = text if parse_text_result(text) else f"<tool_output>\n{text}\n</tool_output>"
            # A text result extends to the end of its message, so the next entry starts a new one.
            messages += [
                {"role": "user", "content": [build_text_block(output)]},
                {"role": "user", "content": []},
            ]
            continue
        if kind == "Tool call":
            pending_call_ids.setdefault(name, []).append(f"turns-{index}")
            block = {
                "type": "tool_use",
                "id": f"turns-{index}",
                "name": name,
                "input": _parse_tool_input(text),
            }
        elif kind.startswith("Tool"):
            call_id = pending_call_ids[name].pop(0) if pending_call_ids.get(name) else ""
            block = {
                "type": "tool_result",
                "tool_use_id": call_id,
                "content": text,
                "is_error": kind == "Tool error",
            }
        elif name is None:
            block = build_text_block(text)
        else:
            continue
        role = {"Tool call": "assistant", "Assistant": "assistant", "System": "system"}.get(kind, "user")
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"].append(block)
        else:
            messages.append({"role": role, "content": [block]})
    return messages


def _parse_tool_input(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        # The JSON was truncated in the middle, but short leading fields such as a path are intact.
        return dict(re.findall(r'"(\w{1,40})": "([^"\\]{1,300})"', text[:_INPUT_SCAN_CHARS]))
