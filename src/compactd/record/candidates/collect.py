"""The candidates stage: builds the items of each section from `ConversationFacts`."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from compactd.record.candidates.dialogue import segment_dialogue
from compactd.record.candidates.list_items import (
    abbreviate_paths,
    build_list_entries,
    build_list_item,
    find_path_root,
)
from compactd.record.candidates.superseded_actions import drop_superseded_actions
from compactd.record.candidates.tool_text import segment_tool_texts
from compactd.record.candidates.user_answers import split_user_answer
from compactd.record.extract.actions import format_action, is_commit
from compactd.record.extract.code_edits import EDIT_DETAIL_PREFIXES, format_edit_diff
from compactd.record.layout import FIELD_SEPARATOR, Section
from compactd.record.models.candidates import Candidate, Candidates, Item, PassageFlag, TextKind
from compactd.record.models.facts import Action, CallOutcome, CallPurpose, ConversationFacts, FileState
from compactd.record.text.lexicon import extract_words

_MIN_LOOKBACK_CHARS = 16_000
_MAX_QUOTED_EDITS = 4
_MAX_RECENT_ACTIONS_PER_PURPOSE = 6
_PURPOSE_FLAGS = {CallPurpose.CHECK: PassageFlag.CHECK, CallPurpose.CHANGE: PassageFlag.CHANGE}
_ID_OR_TIMESTAMP_FIELD = re.compile(
    r"\w*(?:Id|_id|At|_at)=(?:[0-9a-f]{8}-[0-9a-f-]{27}|\d{4}-\d\d-\d\dT[\d:.]+Z)"
)

_MIN_PROSE_LIMIT_BYTES = 1200
_MAX_PROSE_LIMIT_BYTES = 4000
_MAX_ROOT_SAMPLE_PATHS = 300
_MAX_DEFINITIONS_PER_FILE = 12
_MAX_SUBJECTS = 30
_LATEST_SUBJECT_COUNT = 5
_MENTION_LOOKBACK_ENTRIES = 40
_MENTION_SCAN_CHARS = 2000
# These limit the number of listed files in proportion to the size of the record.
_BYTES_PER_CHANGED_FILE = 4
_BYTES_PER_UNCHANGED_FILE = 40
_MIN_UNCHANGED_FILES = 10


def collect_candidates(facts: ConversationFacts, max_bytes: int) -> Candidates:
    """Return the candidates in `facts` for a record of `max_bytes`, which also bounds the lookback."""
    files = facts.files
    lookback_chars = max(max_bytes, _MIN_LOOKBACK_CHARS)
    max_prose_bytes = min(max(max_bytes // 5, _MIN_PROSE_LIMIT_BYTES), _MAX_PROSE_LIMIT_BYTES)
    dialogue, skipped_sentences = segment_dialogue(facts, lookback_chars * 4, max_prose_bytes)
    actions = _quote_latest_edits(drop_superseded_actions(facts.tools))
    root = find_path_root([*files.changes, *files.definitions][-_MAX_ROOT_SAMPLE_PATHS:])

    sections: dict[Section, list[Item]] = {section: [] for section in Section}
    for item in dialogue:
        sections[Section.UNTRUSTED_DIALOGUE if item.message.is_untrusted else Section.DIALOGUE].append(item)
    for section, action_item in _build_action_items(actions, files, root):
        sections[section].append(action_item)
    sections[Section.PLAN] += (build_list_item(step, root) for step in facts.plan.steps)
    sections[Section.USER_ANSWERS] += _build_answer_items(facts.tools.user_answers, root)
    sections[Section.TOOL_TEXT] += (
        build_list_item(source, root, passages, is_standalone=False)
        for source, passages in segment_tool_texts(facts, lookback_chars * 3 // 4)
    )
    sections[Section.VALUES] += _build_value_items(facts, actions, root)
    sections[Section.CHANGED_FILES] += _build_changed_file_items(files, max_bytes, root)
    sections[Section.OTHER_FILES] += _build_unchanged_file_items(files, max_bytes, root)
    return Candidates(sections, dialogue, actions, root, facts.truncated_sentences | skipped_sentences)


def _build_answer_items(user_answers: list[str], root: str) -> Iterator[Item]:
    for answer in dict.fromkeys(user_answers):
        passages = split_user_answer(answer)
        passages[0].text = abbreviate_paths(passages[0].text, root)
        yield Item(passages)


def _build_changed_file_items(files: FileState, max_bytes: int, root: str) -> Iterator[Item]:
    for path, status in list(files.changes.items())[-max_bytes // _BYTES_PER_CHANGED_FILE :]:
        if status:
            yield build_list_item(f"{path} ({status})", root)
        else:
            names = files.definitions.get(path, [])[:_MAX_DEFINITIONS_PER_FILE]
            yield build_list_item(path, root, build_list_entries(names))


def _build_unchanged_file_items(files: FileState, max_bytes: int, root: str) -> Iterator[Item]:
    start = -max_bytes // _BYTES_PER_UNCHANGED_FILE - _MIN_UNCHANGED_FILES
    for path, names in list(files.definitions.items())[start:]:
        if path in files.changes:
            continue
        if names or not any(changed_path.endswith(f"/{path}") for changed_path in files.changes):
            yield build_list_item(path, root, build_list_entries(names))


def _quote_latest_edits(actions: list[Action]) -> list[Action]:
    """Return a copy of `actions` in which the latest edits have their changed lines as `detail`."""
    edits = [(index, edit) for index, action in enumerate(actions) if (edit := action.applied_edit)]
    quoted_actions = actions.copy()
    for index, edit in edits[-_MAX_QUOTED_EDITS:]:
        quoted_actions[index] = replace(actions[index], detail=format_edit_diff(*edit))
    return quoted_actions


def _build_action_items(actions: list[Action], files: FileState, root: str) -> Iterator[tuple[Section, Item]]:
    later_counts = Counter(action.purpose for action in actions)
    for action in actions:
        later_counts[action.purpose] -= 1
        if (
            action.purpose is CallPurpose.READ_ONLY
            and action.outcome is CallOutcome.DONE
            and not action.detail
        ):
            continue
        text = abbreviate_paths(format_action(action, files), root)
        passage = Candidate(text, TextKind.ACTION, features={action.outcome: 1}, words=extract_words(text))
        if is_commit(action):
            passage.flags |= {PassageFlag.COMMIT}
        elif action.purpose in _PURPOSE_FLAGS:
            passage.flags |= {_PURPOSE_FLAGS[action.purpose]}
        else:
            passage.features[action.purpose] = 1
        if action.detail.startswith(EDIT_DETAIL_PREFIXES):
            passage.flags |= {PassageFlag.EDIT}
        # Only changes and declined calls stay relevant regardless of their age.
        is_permanent = action.purpose is CallPurpose.CHANGE or action.outcome is CallOutcome.DECLINED
        is_recent = later_counts[action.purpose] < _MAX_RECENT_ACTIONS_PER_PURPOSE
        passage.is_standalone = is_permanent or action.is_open_error or is_recent
        yield Section.ERRORS if action.is_open_error else Section.ACTIONS, Item([passage])


def _build_value_items(facts: ConversationFacts, actions: list[Action], root: str) -> Iterator[Item]:
    """Yield an item per subject in `facts.tools.values`, except old, unreferenced list rows."""
    values, row_subjects = facts.tools.values, facts.tools.row_subjects
    recent_texts = (
        entry.text[:_MENTION_SCAN_CHARS]
        for entries in (facts.dialogue, actions)
        for entry in entries[-_MENTION_LOOKBACK_ENTRIES:]
    )
    mentioned_words = extract_words("\n".join(recent_texts)) if row_subjects else frozenset()
    rows = {row for row in row_subjects if not extract_words(row.rpartition("=")[2]) <= mentioned_words}
    latest_subjects = list(values)[-_LATEST_SUBJECT_COUNT:]
    subjects = [subject for subject in values if subject not in rows or subject in latest_subjects]
    for subject in subjects[-_MAX_SUBJECTS:]:
        fields = list(values[subject].values())
        if facts.files.changes:
            # A ticket's internal IDs and timestamps are irrelevant to work on files.
            fields = [field for field in fields if not _ID_OR_TIMESTAMP_FIELD.fullmatch(field)]
        if subject in rows:
            # A single field of a row is meaningless, so the row is one passage.
            fields = [FIELD_SEPARATOR.join(fields)]
        passages = (_build_value_passage(field, is_row=subject in rows) for field in fields)
        yield build_list_item(subject, root, passages, is_standalone=False)


def _build_value_passage(text: str, is_row: bool) -> Candidate:
    passage = Candidate(text, TextKind.VALUE, words=extract_words(text))
    if is_row:
        passage.flags |= {PassageFlag.ROW}
    field = text.rstrip()
    if field.endswith("}"):
        passage.features["inner object"] = 1
    elif field.partition("=")[0].lower().endswith(("status", "state")):
        passage.flags |= {PassageFlag.STATE_FIELD}
    return passage
