"""Describes the latest events of an unfinished turn, so that the model can resume it."""

from collections.abc import Iterator

from compactd.record.layout import GAP
from compactd.record.models.candidates import Candidate, PassageFlag, TextKind
from compactd.record.models.facts import (
    Action,
    CallOutcome,
    ConversationFacts,
    IntermediateText,
    ReadOnlyCall,
)
from compactd.record.status.read_only_calls import extract_code_lines, format_read_only_call
from compactd.record.text import lexicon
from compactd.record.text.redaction import redact_head_and_tail
from compactd.record.text.segmentation import split_assistant_text
from compactd.record.text.sentences import truncate_line

_MAX_CALLS = 6
_MAX_THOUGHTS = 3
_MIN_THOUGHT_CHARS = 50  # Shorter thinking rarely contains a finding.

_MAX_EMPTY_RESULT_CALLS = 2  # A read-only call without a result summary is only listed if it is this recent.


def format_recent_actions(facts: ConversationFacts, max_chars: int) -> list[list[str]]:
    """Return the lines for each recent event, oldest first. Only the last event can have code lines."""
    events = facts.tools.recent_events
    is_answered = any(
        message.is_answer and message.call_count == facts.tools.call_count for message in facts.dialogue[-1:]
    )
    # The section is omitted if other sections already list all of its events.
    if is_answered or all(isinstance(event, Action) or _is_assistant_text(event) for event in events):
        return []
    lines = [[line] for line in _format_events(facts, max_chars)][::-1]
    last_event = events[-1]
    if isinstance(last_event, ReadOnlyCall) and last_event.outcome is CallOutcome.DONE:
        lines[-1] += extract_code_lines(last_event)
    return lines


def find_last_announced_action(facts: ConversationFacts, max_chars: int) -> str:
    """Return the last announced action in `facts` up to `max_chars`, or "" if a later call may fulfill it."""
    read_count = 0
    for event in reversed(facts.tools.recent_events):
        if isinstance(event, Action) or (
            isinstance(event, ReadOnlyCall) and event.outcome is CallOutcome.DECLINED
        ):
            break
        if isinstance(event, ReadOnlyCall):
            read_count += 1
            continue
        last_passages = _split_prose(event.text, max_chars)[-2:]
        if intents := [
            passage.text for passage in last_passages if _is_pending_announcement(passage, read_count)
        ]:
            return truncate_line(" ".join(intents), max_chars).rstrip(":：.")
    return ""


def _is_assistant_text(event: Action | ReadOnlyCall | IntermediateText) -> bool:
    return isinstance(event, IntermediateText) and not event.is_thinking


def _is_pending_announcement(passage: Candidate, later_read_count: int) -> bool:
    prefix = lexicon.INTENT_PREFIX.match(passage.text)
    if not prefix:
        return False
    # Any later read-only call fulfills "I'm reading the tests" and "I'll read the tests".
    is_read_intent = prefix[0].endswith("ing") or lexicon.READ_ONLY_VERB.match(
        passage.text[prefix.end() :].lstrip()
    )
    return not (later_read_count and is_read_intent)


def _split_prose(text: str, max_chars: int) -> list[Candidate]:
    passages = split_assistant_text(redact_head_and_tail(text, max_chars * 4), TextKind.INTERMEDIATE)
    return [
        passage
        for passage in passages
        if PassageFlag.CODE not in passage.flags and not passage.words <= lexicon.FILLER_WORDS
    ]


def _format_events(facts: ConversationFacts, max_chars: int) -> Iterator[str]:
    """Yield a line for each call and thinking block in `facts.tools.recent_events`, latest first."""
    call_count = thought_count = 0
    for event in reversed(facts.tools.recent_events):
        if isinstance(event, IntermediateText):
            # Assistant text is rendered in the dialogue section.
            if event.is_thinking and thought_count < _MAX_THOUGHTS:
                text = _extract_trailing_sentences(event.text, max_chars if thought_count else max_chars * 2)
                if len(text) > _MIN_THOUGHT_CHARS:
                    thought_count += 1
                    yield f"thought: {text}"
            continue
        call_count += 1
        if call_count > _MAX_CALLS:
            return
        if isinstance(event, Action):
            yield f"{event.outcome}: {event.text}"
            continue
        line = format_read_only_call(event)
        has_result = not line.startswith("looked") or " → " in line
        if has_result or call_count <= _MAX_EMPTY_RESULT_CALLS:
            yield line


def _extract_trailing_sentences(thinking: str, max_chars: int) -> str:
    """Return the last sentences of `thinking` that fit `max_chars`, excluding announcements of calls."""
    passages = [
        passage
        for passage in _split_prose(thinking, max_chars)
        if PassageFlag.ANNOUNCEMENT not in passage.flags
    ]
    start = len(passages) - 1
    while start > 0 and sum(len(passage.text) for passage in passages[start - 1 :]) <= max_chars:
        start -= 1
    # List items are meaningless without their lead-in.
    while 0 < start < len(passages) - 1 and PassageFlag.LIST_ITEM in passages[start].flags:
        start += 1
    line = truncate_line(" ".join(passage.text for passage in passages[start:]), max_chars).rstrip(":：")
    return f"{GAP} {line}" if start > 0 else line
