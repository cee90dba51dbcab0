"""The render stage: formats a `Selection` as the text of a record."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from compactd.record import layout
from compactd.record.layout import GAP, Section
from compactd.record.models.candidates import Candidate, Candidates, DialogueItem, Item, PassageFlag, TextKind
from compactd.record.models.facts import ConversationFacts, DialogueMessage, RequestStatus
from compactd.record.models.selection import Selection
from compactd.record.text.tokens import SizeBudget, count_bytes, estimate_tokens

_WORD = re.compile(r"\w+")
_ONLY_PIN_MARKERS = re.compile(
    rf"(?:(?:{re.escape(layout.PIN_MARKER)}|{re.escape(layout.UNPIN_MARKER)})\s*)+"
)
# The estimated size of the label and separators of a passage.
_SEPARATOR_TOKENS = 3
_SEPARATOR_BYTES = 12
_MAX_SEARCHED_SENTENCES = 300  # Searching the record for more sentences is too slow.
_LONG_DIALOGUE_LINES = 24
_SHORT_MESSAGE_CHARS = 160  # A shorter message may depend on the previous one.

_LINE_END_SCAN_CHARS = 40


def render_record(
    facts: ConversationFacts,
    candidates: Candidates,
    selection: Selection,
    budget: SizeBudget,
    pin_lines: Sequence[str] = (),
) -> str:
    """Render `pin_lines` and `selection`, dropping the lowest-priority groups until both fit `budget`."""
    while True:
        record = _format_record(facts, candidates, selection, pin_lines)
        available = budget.subtract_text(record)
        if (available.tokens >= 0 and available.size >= 0) or not selection.groups:
            return record
        selection = _drop_last_groups(selection, -available.tokens, -available.size)


def _drop_last_groups(selection: Selection, excess_tokens: float, excess_bytes: float) -> Selection:
    """Return `selection` without trailing groups that total at least `excess_tokens` and `excess_bytes`."""
    groups = selection.groups.copy()
    while groups and (excess_tokens > 0 or excess_bytes > 0):
        for text in map(selection.get_text, groups.pop()):
            excess_tokens = excess_tokens - estimate_tokens(text) - _SEPARATOR_TOKENS
            excess_bytes = excess_bytes - count_bytes(text) - _SEPARATOR_BYTES
    return Selection(groups, selection.truncated_texts)


def format_excerpt(passages: list[Candidate], selection: Selection, mark_all_gaps: bool) -> str:
    """Join the `passages` in `selection`. Insert `GAP` at omissions (at all of them if `mark_all_gaps`)."""
    text = omitted_text = ""
    is_gap_in_list = False  # A partial list must not be mistaken for a complete one.
    for passage in passages:
        passage_text = selection.get_text(passage)
        if passage not in selection.passages or passage_text == GAP:
            if not omitted_text:
                is_gap_in_list = (
                    passage_text == GAP or _is_list_item_or_row(passage) or text.rstrip().endswith(":")
                )
            omitted_text += passage_text
            continue
        if omitted_text:
            preceding_text = text[-_LINE_END_SCAN_CHARS:] + omitted_text.replace(GAP, "")
            starts_line = preceding_text.rstrip(" \t").endswith("\n")
            needs_marker = (
                not starts_line or GAP in omitted_text or is_gap_in_list or _is_list_item_or_row(passage)
            )
            if mark_all_gaps or (text and needs_marker):
                indent = preceding_text.rpartition("\n")[2]
                separator = f"\n{indent}" if starts_line and text else " "
                text = f"{text.rstrip()} {GAP}{separator}"
            elif text:
                text = text.rstrip() + "\n"
        text += passage_text
        omitted_text = ""
    return f"{text.strip()} {GAP}" if omitted_text and (mark_all_gaps or is_gap_in_list) else text.strip()


def _is_list_item_or_row(passage: Candidate) -> bool:
    return PassageFlag.LIST_ITEM in passage.flags or PassageFlag.ROW in passage.flags


def _format_record(
    facts: ConversationFacts, candidates: Candidates, selection: Selection, pin_lines: Sequence[str]
) -> str:
    lines: dict[Section, list[str]] = {section: [] for section in Section}
    lines[Section.PINS] += pin_lines
    for section, line in _format_dialogue(candidates.dialogue, selection):
        # An omission that spans two messages only needs one marker.
        if lines[section] and line.startswith(f"User: {GAP}") and lines[section][-1].startswith("User: "):
            lines[section][-1] = lines[section][-1].removesuffix(f" {GAP}")
        lines[section].append(line)
    for section, items in candidates.sections.items():
        if section not in layout.SPEAKER_LABELS:
            lines[section] += (f"- {line}" for line in _format_list_lines(section, items, selection))
    if lines[Section.PLAN]:
        omitted_step_count = facts.plan.omitted_step_count + len(facts.plan.steps) - len(lines[Section.PLAN])
        counts = {
            layout.PLAN_AGE_NOTE: facts.plan.user_messages_since_update,
            layout.OMITTED_STEPS_NOTE: omitted_step_count,
        }
        lines[Section.PLAN][:0] = (f"{note}{count}" for note, count in counts.items() if count)
    body = [line for section, texts in lines.items() if texts for line in (f"\n{section}", *texts)]
    omitted_sentence_count = facts.omitted_sentence_count + len(
        _find_omitted_sentences(candidates, selection, body)
    )
    notes = [f"{layout.OMITTED_NOTE}{omitted_sentence_count}"] if omitted_sentence_count else []
    if any(
        line.startswith(("User: ", "User (long): ")) and next_line.startswith("User")
        for line, next_line in pairwise(lines[Section.DIALOGUE])
    ):
        notes.append(layout.ANSWERED_NOTE)
    if len(lines[Section.DIALOGUE]) > _LONG_DIALOGUE_LINES and not facts.is_chat:
        notes.append(layout.ORDER_NOTE)
    if candidates.path_root and any(layout.ROOT_MARK in line for line in body):
        notes.append(layout.ROOT_NOTE + candidates.path_root)
    return "\n".join([layout.TITLE, *notes, *body, layout.END])


def _find_omitted_sentences(candidates: Candidates, selection: Selection, lines: list[str]) -> set[str]:
    """Return the user's sentences that do not occur in the record `lines`, excluding logs and code."""
    passages = [
        passage
        for item in candidates.dialogue
        if item.passages and item.message.is_user_authored
        for passage in item.passages
    ]
    included = {selection.get_text(passage).strip() for passage in selection.passages.intersection(passages)}
    prose = {
        selection.get_text(passage).strip()
        for passage in passages
        if passage.kind is TextKind.TYPED or PassageFlag.DOCUMENT in passage.flags
    }
    omitted = (prose | candidates.unsegmented_sentences) - included
    omitted = {sentence for sentence in omitted if not _ONLY_PIN_MARKERS.fullmatch(sentence)}
    if not 0 < len(omitted) <= _MAX_SEARCHED_SENTENCES:
        return omitted
    # A plan or a reply may repeat a sentence, with other punctuation.
    text = _normalize_words("\n".join(lines))
    return {sentence for sentence in omitted if _normalize_words(sentence) not in text}


def _normalize_words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text.lower()))} "


def _format_dialogue(dialogue: list[DialogueItem], selection: Selection) -> Iterator[tuple[Section, str]]:
    """Yield the section and labeled excerpt of each item of `dialogue` that has a passage in `selection`."""
    previous: DialogueMessage | None = None
    has_skipped_request = False
    for item in dialogue:
        message = item.message
        if selection.passages.isdisjoint(item.passages) or all(
            passage.text == GAP for passage in item.passages if passage in selection.passages
        ):
            has_skipped_request |= message.is_user_authored or message.answers_omitted_request
            continue
        section = Section.UNTRUSTED_DIALOGUE if message.is_untrusted else Section.DIALOGUE
        text = format_excerpt(item.passages, selection, mark_all_gaps=message.is_from_user)
        markers = {"working": message.is_intermediate, "long": item.is_long}
        if message.is_from_user:
            markers[message.request_status] = message.request_status is not RequestStatus.ANSWERED
            # Without a gap, "never mind that" would appear to refer to the previous selected message.
            if (
                previous
                and has_skipped_request
                and len(text) < _SHORT_MESSAGE_CHARS
                and not text.startswith(GAP)
            ):
                text = f"{GAP} {text}"
        else:
            is_request_omitted = has_skipped_request or message.answers_omitted_request
            markers["later"] = bool(previous and previous.is_from_user and is_request_omitted)
            # A trailing colon introduced a tool call, which is not rendered here.
            if message.is_intermediate and text.endswith(":"):
                text = text[:-1] + "."
        if previous and _is_continuation_message(previous, message):
            yield section, layout.DIALOGUE_ESCAPER.escape_lines(text)
        else:
            # The first line follows the label, so it needs no escaping.
            yield (
                section,
                _format_speaker_label(section, message, markers)
                + layout.DIALOGUE_ESCAPER.escape_lines(f": {text}"),
            )
        previous = message
        has_skipped_request = False


def _is_continuation_message(previous: DialogueMessage, message: DialogueMessage) -> bool:
    """Return whether `message` is rendered under the label of `previous`."""
    are_intermediate = previous.is_intermediate and message.is_intermediate
    return are_intermediate and previous.is_untrusted == message.is_untrusted


def _format_speaker_label(section: Section, message: DialogueMessage, markers: dict[str, bool]) -> str:
    if message.is_stored_prompt:
        return layout.STORED_PROMPT_LABEL
    request_label, reply_label = layout.SPEAKER_LABELS[section]
    label = request_label if message.is_from_user else reply_label
    marker_list = ", ".join(marker for marker, applies in markers.items() if applies)
    return f"{label} ({marker_list})" if marker_list else label


def _format_list_lines(section: Section, items: list[Item], selection: Selection) -> Iterator[str]:
    separator = layout.FIELD_SEPARATOR if section is Section.VALUES else ", "
    paths_without_names = []
    for head, *tail in (item.passages for item in items if item.passages[0] in selection.passages):
        if section is Section.USER_ANSWERS:
            yield format_excerpt([head, *tail], selection, mark_all_gaps=True)
        elif section is Section.RECENT_ACTIONS:
            code = [passage.text for passage in tail if passage in selection.passages]
            yield "\n  | ".join([head.text, *code, GAP] if code else [head.text])
        elif section is Section.TOOL_TEXT:
            runs = groupby(tail, lambda passage: passage in selection.passages and passage.text != GAP)
            excerpts = (" ".join(passage.text for passage in run) for is_selected, run in runs if is_selected)
            yield f"{head.text}: " + f" {GAP} ".join(excerpts)
        elif details := separator.join(passage.text for passage in tail if passage in selection.passages):
            yield f"{head.text}: {details}"
        elif section is Section.OTHER_FILES:
            paths_without_names.append(head.text)
        else:
            yield head.text
    if paths_without_names:
        yield f"{layout.OTHER_FILES_LABEL}: {', '.join(paths_without_names)}"
