"""Build a timeline with one row per message, and a breakdown of context window usage."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from compactd.checks.lenient_parser import build_display_body, find_active_summary
from compactd.checks.source_mapping import is_masked
from compactd.formats import Conversation
from compactd.history.framing import parse_summary_frame
from compactd.history.messages import Json, get_blocks, iter_blocks, normalize_content, omit_keys
from compactd.history.provenance import Source, Span, SpanKind, parse_spans
from compactd.history.signing import ITEM_PREFIX, is_compactd_signature
from compactd.history.text import format_arguments
from compactd.history.token_estimates import (
    estimate_messages_size,
    estimate_overhead_size,
    estimate_request_size,
)
from compactd.inspector import format_count
from compactd.inspector.masking import mask_json

OVERHEAD_PARTS = ("system prompt", "tool definitions")
PARTS = (
    *OVERHEAD_PARTS,
    "summary",
    "user text",
    "injected text",
    "assistant text",
    "thinking",
    "tool calls",
    "tool results",
    "media",
)
_LABELS = {"summary": "summary", "injected text": "injected", "tool results": "result", "tool calls": "call"}
_PREVIEW_CHARS = 200
_PREVIEW_BLOCKS = 3
_PREVIEW_SOURCE_CHARS = 1000
_MAX_LISTED_TOOLS = 5
_REMINDER_START_TAG = "<system-reminder>"
_REMINDER_END_TAG = "</system-reminder>"


class DisplayBlock(NamedTuple):
    """A content block formatted for display."""

    part: str
    label: str
    text: str
    tokens: int


@dataclass(frozen=True, slots=True)
class TimelineRow:
    """One message in the timeline."""

    index: int
    section: str
    """`dropped` before the active block, then `summary` and `tail`; `message` if there is no summary."""
    label: str
    heading: str
    main_part: str
    start: str
    tokens: int
    parts: dict[str, int]


@dataclass(frozen=True)
class Timeline:
    """The rows of a conversation and its token counts by category."""

    rows: list[TimelineRow]
    tokens: int
    """The estimated input tokens, excluding messages that a compaction block replaced."""
    parts: dict[str, int]
    tools: list[Json]
    caption: str
    contents: list[list[DisplayBlock]]


def build_timeline(conversation: Conversation) -> Timeline:
    """Return the timeline of `conversation`, which may be malformed."""
    body = build_display_body(conversation)
    messages = body["messages"]
    summary = find_active_summary(messages)
    summary_index, dropped_count = (
        (summary.message_index, summary.replaced_count) if summary else (len(messages), 0)
    )
    overhead_tokens = [
        estimate_overhead_size({field: body.get(field)}).total for field in ("system", "tools")
    ]
    parts = Counter(dict(zip(OVERHEAD_PARTS, overhead_tokens, strict=True)))
    # Spans are matched to blocks by identity, so string content must become a block only once.
    normalized_messages = ({**message, "content": get_blocks(message)} for message in messages)
    contents = [_build_display_blocks(message, spans) for message, spans in parse_spans(normalized_messages)]
    active_body = {**body, "messages": messages[dropped_count:]}
    contents[dropped_count:] = _scale_token_counts(
        estimate_request_size(active_body).total - sum(overhead_tokens), contents[dropped_count:]
    )
    rows = []
    for index, (message, display_blocks) in enumerate(zip(messages, contents, strict=True)):
        if index < dropped_count:
            section = "dropped"
        elif index < summary_index:
            section = "message"
        else:
            section = "summary" if index == summary_index else "tail"
        rows.append(_build_row(index, section, message["role"], display_blocks))
        if index >= dropped_count:
            parts.update(rows[-1].parts)
    tools = _find_largest_tools(messages[dropped_count:], contents[dropped_count:])
    return Timeline(
        rows, parts.total(), _sort_token_categories(parts), tools, _format_caption(rows), contents
    )


def _scale_token_counts(total_tokens: int, contents: list[list[DisplayBlock]]) -> list[list[DisplayBlock]]:
    """Scale the token counts in `contents` proportionally so that they sum to `total_tokens`."""
    cumulative_tokens = list(
        accumulate(
            (display_block.tokens for display_blocks in contents for display_block in display_blocks),
            initial=0,
        )
    )
    scaled_offsets = [
        round(offset * total_tokens / max(cumulative_tokens[-1], 1)) for offset in cumulative_tokens
    ]
    sizes = (end - start for start, end in pairwise(scaled_offsets))
    return [
        [display_block._replace(tokens=next(sizes)) for display_block in display_blocks]
        for display_blocks in contents
    ]


def _format_caption(rows: list[TimelineRow]) -> str:
    sections = Counter(row.section for row in rows)
    phrases = {
        "dropped": f"{sections['dropped']:,} replaced",
        "message": format_count(sections["message"], "message"),
        "summary": f"a summary and a tail of {sections['tail']:,}",
    }
    return ", then ".join(phrase for name, phrase in phrases.items() if sections[name]) or "no messages"


def _sort_token_categories(parts: Counter[str]) -> dict[str, int]:
    return {part: parts[part] for part in PARTS if parts[part]}


def _build_row(index: int, section: str, role: str, display_blocks: list[DisplayBlock]) -> TimelineRow:
    parts: Counter[str] = Counter()
    for display_block in display_blocks:
        parts[display_block.part] += display_block.tokens
    # The preview lists the message text first, then the tool calls.
    ranked = sorted(
        display_blocks,
        key=lambda display_block: (
            display_block.part in ("injected text", "thinking"),
            PARTS.index(display_block.part),
        ),
    )
    main_part = ranked[0].part if ranked else "user text"
    preview = " · ".join(
        f"{display_block.label}: {display_block.text[:_PREVIEW_SOURCE_CHARS].partition(': ')[2]}"
        if display_block.part == "tool calls"
        else display_block.text[:_PREVIEW_SOURCE_CHARS]
        for display_block in ranked[:_PREVIEW_BLOCKS]
    )
    preview = " ".join(preview.split())[:_PREVIEW_CHARS]
    heading = ranked[0].label if ranked else ""
    return TimelineRow(
        index,
        section,
        _LABELS.get(main_part, role),
        heading,
        main_part,
        preview,
        parts.total(),
        _sort_token_categories(parts),
    )


def _find_largest_tools(messages: list[Json], contents: list[list[DisplayBlock]]) -> list[Json]:
    names: dict[str, str] = {}
    calls: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for block, display_block in zip(iter_blocks(messages), chain.from_iterable(contents), strict=True):
        if display_block.part == "tool calls":
            names[block["id"]] = display_block.label
            calls[display_block.label] += 1
            tokens[display_block.label] += display_block.tokens
        elif display_block.part == "tool results" and block.get("tool_use_id") in names:
            tokens[names[block["tool_use_id"]]] += display_block.tokens
    return [
        {"name": name, "calls": calls[name], "tokens": count}
        for name, count in tokens.most_common(_MAX_LISTED_TOOLS)
    ]


def _build_display_blocks(message: Json, spans: list[Span]) -> list[DisplayBlock]:
    overhead_tokens = estimate_messages_size([{"content": []}]).total
    block_spans = defaultdict(list)
    for span in spans:
        block_spans[id(span.block)].append(span)
    display_blocks = []
    for index, block in enumerate(get_blocks(message)):
        tokens = estimate_messages_size([{"content": [block]}]).total - (overhead_tokens if index else 0)
        if block["type"] == "text" and message["role"] == "user":
            description = _describe_user_text(block["text"], block_spans[id(block)])
        else:
            description = _describe_block(block, message["role"])
        display_blocks.append(DisplayBlock(*description, tokens))
    return display_blocks


def _describe_user_text(text: str, spans: list[Span]) -> tuple[str, str, str]:
    """Return the category, heading and display text of user `text`, given the `spans` that start in it."""
    sources = {span.source for span in spans}
    if framed := spans and spans[0].kind is SpanKind.SUMMARY and parse_summary_frame(text):
        return "summary", "Summary, as framed text", "".join(framed)
    if Source.USER in sources or not text.strip():
        return "user text", "User", text
    # A block in which no span starts continues a text result.
    if Source.TOOL in sources or not spans:
        return "tool results", "Result", text
    return (
        "injected text",
        "Injected",
        text.strip().removeprefix(_REMINDER_START_TAG).removesuffix(_REMINDER_END_TAG).strip(),
    )


def _describe_block(block: Json, role: str) -> tuple[str, str, str]:
    """Return the token category, heading and display text of `block`."""
    match block["type"]:
        case "compaction":
            return "summary", _describe_issuer(block), block.get("content") or "(no summary)"
        case "text":
            return "system prompt" if role == "system" else f"{role} text", role.capitalize(), block["text"]
        case "thinking" | "redacted_thinking":
            return "thinking", "Thinking", str(block.get("thinking") or "(hidden thinking)")
        case "tool_use" | "server_tool_use" | "mcp_tool_use":
            return "tool calls", block["name"], format_arguments(block["input"])
        case "tool_result":
            text = "\n".join(
                _describe_block(part, "assistant")[2] for part in normalize_content(block.get("content"))
            )
            return "tool results", "Error" if block.get("is_error") else "Result", text
        case "image" | "document" as kind:
            source = block["source"]
            title = block.get("title") or source.get("media_type") or source["type"]
            text = source.get("data") if source["type"] == "text" else f"({title})"
            return "media", kind.capitalize(), text or ""
    part = "tool results" if block["type"].endswith("_tool_result") else "media"
    return part, block["type"], format_arguments(mask_json(omit_keys(block, "type")))


def _describe_issuer(block: Json) -> str:
    signature = block.get("signature")
    if signature is None:
        return "Summary, unsigned"
    if is_masked(signature):
        return "Summary, signature masked"
    if signature.startswith(ITEM_PREFIX):
        return "Summary, in a compactd compaction item"
    return (
        "Summary, signed by compactd"
        if is_compactd_signature(signature)
        else "Summary, signed by another issuer"
    )
