"""Segments the prose in tool calls and results: reports, plans, documents and code comments."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice, takewhile
from math import log1p

from compactd.record.extract.actions import is_commit
from compactd.record.extract.code_edits import (
    find_new_comments,
    format_new_definitions,
    is_source_file,
    is_test_file,
)
from compactd.record.extract.file_changes import get_file_name
from compactd.record.models.candidates import Candidate, PassageFlag, TextKind
from compactd.record.models.facts import Action, ConversationFacts
from compactd.record.text.lexicon import extract_words
from compactd.record.text.redaction import redact_head_and_tail
from compactd.record.text.segmentation import split_assistant_text
from compactd.record.text.sentences import is_prose

_MAX_EDITS = 16  # Comments and definitions are taken from this many of the latest edits.
# The first keyword that occurs in the source label determines the kind of the text.
_KINDS_BY_KEYWORD = {" returned": "report", "plan": "plan", "comments": "comment", "": "document"}

_END_CHARS = 1200
_CURRENT_PLAN_END_CHARS = 3000
_COMMENT_MATCH_CHARS = 30


def segment_tool_texts(facts: ConversationFacts, available_chars: int) -> list[tuple[str, list[Candidate]]]:
    """Return `(source, passages)` for the latest `available_chars` of tool text in `facts`, oldest first."""
    entries = sorted([*facts.tools.texts.items(), *_collect_comments(facts)], key=lambda entry: entry[1])
    request_call_counts = [message.call_count for message in facts.dialogue if message.is_user_authored]
    seen_texts: set[str] = set()
    latest_first = []
    for (source, full_text), call_number in reversed(entries):
        if available_chars <= 0:
            break
        later_request_count = len(request_call_counts) - bisect_left(request_call_counts, call_number)
        kind = next(kind for keyword, kind in _KINDS_BY_KEYWORD.items() if keyword in source.lower())
        # The current plan is the best description of the task, so it is truncated less.
        is_current_plan = kind == "plan" and later_request_count <= 1
        text = redact_head_and_tail(full_text, _CURRENT_PLAN_END_CHARS if is_current_plan else _END_CHARS)
        available_chars -= len(text)
        passages = split_assistant_text(text, TextKind.TOOL_TEXT)
        for passage in passages:
            passage.text = text = " ".join(passage.text.split())
            passage.is_standalone &= (
                text not in seen_texts and PassageFlag.CODE not in passage.flags and is_prose(text)
            )
            passage.features |= {kind: 1, "requests after the call": log1p(later_request_count)}
            if is_current_plan:
                passage.flags |= {PassageFlag.CURRENT_PLAN}
            seen_texts.add(text)
        latest_first.append((source, passages))
    return [*reversed(latest_first), *_collect_definitions(facts)]


def _find_source_edits(actions: Iterator[Action]) -> list[tuple[Action, str, str, str]]:
    """Return (action, path, new text, old text) for the first `_MAX_EDITS` source edits in `actions`."""
    edits = (
        (action, *edit) for action in actions if (edit := action.applied_edit) and is_source_file(edit.path)
    )
    return list(islice(edits, _MAX_EDITS))


def _collect_comments(facts: ConversationFacts) -> Iterator[tuple[tuple[str, str], int]]:
    """Yield the comments that edits added and no later edit removed, as items of `ToolActivity.texts`."""
    later_edits: list[tuple[str, str]] = []
    for action, path, new_text, old_text in _find_source_edits(reversed(facts.tools.actions)):
        comments = [
            comment
            for comment in find_new_comments(new_text, old_text)
            if not any(
                comment[:_COMMENT_MATCH_CHARS] in later_old
                and comment[:_COMMENT_MATCH_CHARS] not in later_new
                for later_new, later_old in later_edits
            )
        ]
        later_edits.append((new_text, old_text))
        if comments:
            source = f"{action.text.partition('(')[0]} put comments in {get_file_name(path)}"
            yield (source, "\n".join(comments)), action.call_number


def _collect_definitions(facts: ConversationFacts) -> Iterator[tuple[str, list[Candidate]]]:
    """Yield `(source, passages)` for each existing definition in `facts` added since the last commit."""
    edits = _find_source_edits(takewhile(lambda action: not is_commit(action), reversed(facts.tools.actions)))
    lines = {
        (path, name): line
        for _, path, new_text, old_text in reversed(edits)
        if not is_test_file(path) and facts.files.changes.get(path) == ""
        for name, line in format_new_definitions(new_text, old_text).items()
        if any(definition.endswith(f" {name}") for definition in facts.files.definitions.get(path, []))
    }
    for (path, _), line in lines.items():
        passage = Candidate(
            line, TextKind.TOOL_TEXT, frozenset({PassageFlag.DEFINITION}), words=extract_words(line)
        )
        yield f"Defined in {get_file_name(path)}", [passage]
