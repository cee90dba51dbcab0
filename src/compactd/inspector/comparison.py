"""Compare two states of a conversation: summarized, retained and added messages, and lost information."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

import msgspec

from compactd.checks.compaction_item import find_compaction_item
from compactd.checks.lenient_parser import ActiveSummary, build_display_body, find_active_summary
from compactd.formats import Conversation
from compactd.history.compaction_blocks import (
    build_block_message,
    build_summary_block,
    has_thinking,
    has_third_party_signature,
)
from compactd.history.injected_text import strip_notices, strip_tagged_regions
from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    extract_text,
    get_blocks,
    is_tool_call,
    is_tool_result,
    iter_blocks,
    normalize_content,
    omit_keys,
    omit_nulls,
)
from compactd.history.provenance import Source, parse_spans
from compactd.history.secrets import redact_secrets
from compactd.history.text import extract_readable_text
from compactd.inspector import format_count
from compactd.inspector.fidelity import (
    RemainingText,
    SourceText,
    SummaryItems,
    find_unsupported_items,
    iter_strings,
    parse_omitted_count,
)
from compactd.inspector.identifiers import extract_identifiers
from compactd.inspector.masking import mask_payloads
from compactd.inspector.reversals import Reversal, find_contradictions
from compactd.inspector.sequence_matching import align_sequences, find_overlap_length
from compactd.inspector.timeline import OVERHEAD_PARTS, build_timeline
from compactd.record import extract_user_statements

# These fields may change when a message is saved, converted or resent, so they are not compared.
_IGNORED_FIELDS = ("id", "tool_use_id", "cache_control", "caller", "citations")
# With fewer unknown names, a summary is not attributed to a different conversation.
_MIN_UNRELATED_NAMES = 5


@dataclass(frozen=True, slots=True)
class Comparison:
    """The diff of a compaction. `summarized` and `kept` index the earlier file, `added` the later file."""

    summarized: list[int]
    kept: list[int]
    added: list[int]
    tokens: dict[str, int]
    lost: SummaryItems
    invented: SummaryItems
    reworded: list[str]
    """Statements that the summary only paraphrases. They are not counted as lost."""
    reversed: list[Reversal]
    """Statements that the summary contradicts. They are also counted as lost."""
    stale_thinking: list[int]
    """Indexes of the messages in the later file whose thinking the compaction invalidated."""
    summary: str | None
    losses: dict[int, list[str]]
    """The lost items by index of the summarized message."""
    item_indexes: dict[str, int]
    """The index of the first message that contains each lost or reworded item."""
    notes: list[str]
    """Short explanations of the counts."""


class ComparedFile:
    """One input of a comparison, with its analysis cached for repeated comparisons."""

    def __init__(self, conversation: Conversation) -> None:
        self.is_reply = conversation.kind.is_response
        self.timeline = build_timeline(conversation)
        self.body = build_display_body(conversation)
        self.has_item = find_compaction_item(conversation) is not None
        summary = find_active_summary(self.body["messages"])
        self.summary = summary.text if summary else None
        self.block = summary.block if summary else None
        self.summary_index = summary.message_index if summary else 0
        self.tail = _get_retained_messages(summary, self.body["messages"])
        self.get_statements_and_names = cache(
            lambda index: _extract_statements_and_names(self.tail[index], index)
        )

    @cached_property
    def sources(self) -> SourceText:
        """The text of this conversation against which a summary's identifiers and quotations are verified."""
        return _build_source_text(
            self.body["messages"], self.summary or "", self.body.get("system"), self.body.get("tools")
        )


def _get_retained_messages(summary: ActiveSummary | None, messages: list[Json]) -> dict[int, Json]:
    """Return the active `messages` by index, excluding `summary` itself."""
    if summary is None:
        return dict(enumerate(messages))
    tail = dict(enumerate(messages[summary.replaced_count :], summary.replaced_count))
    tail[summary.message_index] = {**tail[summary.message_index], "content": summary.sibling_blocks}
    return {
        index: message
        for index, message in tail.items()
        if index != summary.message_index or summary.sibling_blocks
    }


def compare_files(old: ComparedFile, new: ComparedFile) -> Comparison:
    """Return the changes between the conversation `old` and its compacted form `new`."""
    is_new_summary = new.summary is not None and new.summary != old.summary
    old_indexes, new_indexes = list(old.tail), list(new.tail)
    pairs = _match_retained_messages(
        list(old.tail.values()), list(new.tail.values()), summarized=is_new_summary
    )
    retained = {
        old_indexes[old_position]: new_indexes[new_position] for old_position, new_position in pairs.items()
    }
    items_by_index = {
        index: old.get_statements_and_names(index) for index in old.tail if index not in retained
    }
    if old.summary and old.summary != new.summary:
        statements, names = items_by_index.get(old.summary_index, ([], []))
        recorded = extract_user_statements([build_block_message(build_summary_block(old.summary))])
        items_by_index[old.summary_index] = (
            [*recorded, *statements],
            [*_extract_paths_and_ids(old.summary), *names],
        )
    user_texts = dict.fromkeys(chain.from_iterable(statements for statements, _ in items_by_index.values()))
    reversals = find_contradictions(user_texts, new.summary or "", old.sources.text) if is_new_summary else []
    lost, reworded, losses = _find_omitted_items(
        dict(sorted(items_by_index.items())), new, {item.statement for item in reversals}
    )
    reported_items = {*reworded, *chain.from_iterable(losses.values())}
    item_indexes = {
        item: index
        for index in sorted(items_by_index, reverse=True)
        for item in chain(*items_by_index[index])
        if item in reported_items
    }
    tokens_before = old.timeline.tokens
    tokens_after = new.timeline.tokens
    if new.is_reply:
        # A response does not repeat the system prompt and the tools, but the next request will.
        tokens_after += sum(old.timeline.parts.get(part, 0) for part in OVERHEAD_PARTS)
    return Comparison(
        summarized=sorted(items_by_index),
        kept=list(retained),
        added=sorted(set(new.tail) - set(retained.values())),
        tokens={"before": tokens_before, "after": tokens_after, "saved": tokens_before - tokens_after},
        lost=lost,
        invented=_find_hallucinated_items(old, new) if is_new_summary else SummaryItems(),
        reworded=reworded,
        stale_thinking=_find_stale_thinking(old, new, retained) if is_new_summary else [],
        summary=new.summary,
        losses=losses,
        item_indexes=item_indexes,
        notes=list(_iter_comparison_warnings(old, new, lost)),
        reversed=reversals,
    )


def _iter_comparison_warnings(old: ComparedFile, new: ComparedFile, lost: SummaryItems) -> Iterator[str]:
    if new.has_item and new.summary is None:
        yield "The compaction item cannot be read, so the content of its summary is counted as lost."
    elif old.summary is not None and new.summary is None:
        yield "Only the first file has a summary, so the files may be in reverse order."
    if new.summary != old.summary and (total := parse_omitted_count(new.summary)) not in (
        0,
        len(lost.statements),
    ):
        yield _explain_omitted_count(
            total, min(total, parse_omitted_count(old.summary)), len(lost.statements)
        )


def _explain_omitted_count(omitted_count: int, previous_count: int, lost_count: int) -> str:
    """Return a note that reconciles the record's `omitted_count` with `lost_count`."""
    prefix = f"The record counts {format_count(omitted_count, 'user sentence')} left out"
    if previous_count + lost_count > omitted_count:
        return f"{prefix}, but {lost_count:,} were lost. It was edited, or a long message was truncated."
    parts = {
        "lost": lost_count,
        "omitted by an earlier summary": previous_count,
        "reworded, or repeated in the kept turns": omitted_count - previous_count - lost_count,
    }
    return f"{prefix}: {', '.join(f'{count:,} {kind}' for kind, count in parts.items() if count)}."


def is_earlier_file(first: ComparedFile, second: ComparedFile) -> bool:
    """Return whether `first` is an earlier state of the conversation than `second`."""

    def build_sort_key(file: ComparedFile, other_file: ComparedFile) -> tuple[int, ...]:
        overlap_length = find_overlap_length(
            *_assign_message_ids(list(other_file.tail.values()), list(file.tail.values()))
        )
        return file.is_reply, file.summary is not None or file.has_item, overlap_length, -file.timeline.tokens

    return build_sort_key(first, second) <= build_sort_key(second, first)


def is_likely_compaction(old: ComparedFile, new: ComparedFile) -> bool:
    """Return whether `new` is likely a compaction of `old`, rather than a repaired or unrelated file."""
    if new.summary in (None, old.summary):
        return False
    result = compare_files(old, new)
    if result.kept:
        return len(result.kept) < len(old.tail)
    unknown_count = len(result.invented.files + result.invented.ids)
    return unknown_count < _MIN_UNRELATED_NAMES or unknown_count * 2 < len(
        extract_identifiers(new.summary or "")
    )


def _extract_paths_and_ids(text: str) -> list[str]:
    """Return the paths and IDs in `text`, excluding secrets and base64 payloads."""
    return sorted(extract_identifiers(mask_payloads(redact_secrets(text))))


def _extract_statements_and_names(message: Json, index: int) -> tuple[list[str], list[str]]:
    """Return the statements of `message`, and the identifiers in its user text or tool calls."""
    if message["role"] != "user":
        inputs = [block["input"] for block in get_blocks(message) if is_tool_call(block)]
        return [], _extract_paths_and_ids("\n".join(iter_strings(inputs)))
    return _extract_statements({index: message}), _extract_paths_and_ids(
        strip_tagged_regions(extract_text(get_blocks(message)))
    )


def _extract_statements(messages: dict[int, Json]) -> list[str]:
    """Return the user statements in `messages`, excluding tool results that are sent as user text."""
    dialogue: list[Json] = []
    for index, message in messages.items():
        if message["role"] == "user" and (
            text_blocks := [block for block in get_blocks(message) if block["type"] == "text"]
        ):
            if index:
                dialogue.append({"role": "assistant", "content": "A reply."})
            dialogue.append({"role": "user", "content": text_blocks})
    return extract_user_statements(dialogue)


def _find_omitted_items(
    items_by_index: dict[int, tuple[list[str], list[str]]], new: ComparedFile, reversed_statements: set[str]
) -> tuple[SummaryItems, list[str], dict[int, list[str]]]:
    if not items_by_index:
        return SummaryItems(), [], {}
    tail = list(new.tail.values())
    remaining_text = RemainingText(
        new.summary or "",
        _extract_statements(new.tail),
        extract_readable_text([get_blocks(message) for message in tail]),
    )
    statements = dict.fromkeys(chain.from_iterable(statements for statements, _ in items_by_index.values()))
    unquoted = [
        statement
        for statement in statements
        if statement in reversed_statements or not remaining_text.has_verbatim_statement(statement)
    ]
    reworded = [
        statement
        for statement in unquoted
        if statement not in reversed_statements and remaining_text.has_reworded_statement(statement)
    ]
    # Names in user text have the highest priority, so they are listed first.
    by_importance = sorted(items_by_index.values(), key=lambda item_lists: not item_lists[0])
    names = list(chain.from_iterable(names for _, names in by_importance))
    lost = (set(unquoted) - set(reworded)) | remaining_text.find_missing_names(names)
    losses = {
        index: [item for item in chain(*item_lists) if item in lost]
        for index, item_lists in items_by_index.items()
    }
    items = SummaryItems.from_items(filter(lost.__contains__, unquoted), filter(lost.__contains__, names))
    return items, reworded, {index: lost_items for index, lost_items in losses.items() if lost_items}


def _build_source_text(messages: list[Json], summary: str = "", *context: object) -> SourceText:
    user_text = [extract_text(get_blocks(message)) for message in messages if message["role"] == "user"]
    user_spans = (span for _, spans in parse_spans(messages) for span in spans if span.source is Source.USER)
    authored_texts = [strip_notices(span.text) for span in user_spans]
    # An earlier record abbreviates paths, so its names are added in their full form.
    all_texts = [*iter_strings([*context, messages], include_keys=True), *extract_identifiers(summary)]
    return SourceText(
        "\n".join(all_texts), "\n".join([summary, *user_text, *authored_texts]), _iter_call_texts(messages)
    )


def _iter_call_texts(messages: list[Json]) -> Iterator[tuple[str, str]]:
    """Yield the input text and the result text of each tool call in `messages`."""
    results = {block.get("tool_use_id"): block for block in iter_blocks(messages) if is_tool_result(block)}
    for call in filter(is_tool_call, iter_blocks(messages)):
        yield (
            "\n".join(iter_strings(call["input"])),
            extract_readable_text(results.get(call["id"], {}).get("content")),
        )


def _find_hallucinated_items(old: ComparedFile, new: ComparedFile) -> SummaryItems:
    # A client may keep the messages that a threshold summary replaces, so those are a source too.
    return find_unsupported_items(
        new.summary or "", [old.sources, _build_source_text(new.body["messages"][: new.summary_index])]
    )


def _find_stale_thinking(old: ComparedFile, new: ComparedFile, retained: dict[int, int]) -> list[int]:
    """Return the indexes of the `retained` messages that contain thinking blocks.

    The list is empty if Claude generated the summary and nothing else changed.
    """
    if not retained or new.has_item:
        return []
    first_index = next(iter(retained))
    is_unchanged = all(old.body.get(field) == new.body.get(field) for field in ("system", "tools"))
    roles = (old.body["messages"][max(first_index - 1, 0)]["role"], "system")
    if (
        new.block
        and has_third_party_signature(new.block)
        and is_unchanged
        and old.tail[first_index]["role"] not in roles
    ):
        return []
    return [index for index in retained.values() if has_thinking(new.tail[index])]


def _match_retained_messages(before: list[Json], after: list[Json], *, summarized: bool) -> dict[int, int]:
    """Return a mapping from the index of each retained message in `before` to its index in `after`."""
    old, new = _assign_message_ids(before, after)
    if length := find_overlap_length(old, new):
        return {len(old) - length + offset: offset for offset in range(length)}
    # The tail was edited, or something other than a tail was kept.
    pairs = align_sequences(old, new)
    # A single match from the middle, such as a repeated "continue", is a new message.
    return {} if summarized and len(pairs) == 1 and pairs.keys().isdisjoint((0, len(old) - 1)) else pairs


def _assign_message_ids(*message_lists: list[Json]) -> list[list[int]]:
    """Return an integer ID for each message in `message_lists`. Equal messages get the same ID."""
    ids_by_key: dict[bytes, int] = {}
    return [
        [ids_by_key.setdefault(_build_message_key(message), len(ids_by_key)) for message in messages]
        for messages in message_lists
    ]


def _build_message_key(message: Json) -> bytes:
    """Return the equality key of `message`. Thinking is excluded because a compaction may strip it."""
    blocks = [_normalize_block(block) for block in get_blocks(message) if block["type"] not in THINKING_TYPES]
    return msgspec.json.encode([message["role"], blocks], order="sorted")


def _normalize_block(block: Json) -> Json:
    normalized = omit_keys(omit_nulls(block), *_IGNORED_FIELDS)
    if block["type"] == "tool_result":
        normalized["content"] = [_normalize_block(part) for part in normalize_content(block.get("content"))]
        normalized["is_error"] = bool(block.get("is_error"))
    return normalized
