"""Detects assistant text that later tool calls or user messages made stale."""

import re

from compactd.record.extract.file_changes import get_file_name
from compactd.record.layout import DELETED_MARK
from compactd.record.models.candidates import Candidate, DialogueItem, PassageFlag
from compactd.record.models.facts import ConversationFacts, FileState
from compactd.record.text import lexicon

_MAX_COMPARED_BLOCKS = 30  # Each code block is compared with this many later ones.
_END_OF_SENTENCE = re.compile(r"[.:。]?\s{0,200}\Z")
_MAX_DELETED_NAMES = 20  # Replies are searched for this many deleted names.

_OBJECTION_SCAN_CHARS = 100


def mark_stale_passages(dialogue: list[DialogueItem], facts: ConversationFacts) -> None:
    """Exclude or penalize the stale passages in `dialogue`, or link them to the invalidating passage."""
    replies = [item for item in dialogue if item.passages and not item.message.is_from_user]
    _mark_stale_code(replies, facts.files.edit_count)
    # In a chat, "no" and "sorry" are rarely objections.
    if facts.is_chat:
        return
    _link_passages_to_declined_calls(dialogue)
    _penalize_rejected_turns(dialogue)
    for name, call_number in list(_find_deleted_names(facts.files).items())[-_MAX_DELETED_NAMES:]:
        _mark_deleted_name(replies, name, call_number)


def _mark_deleted_name(replies: list[DialogueItem], name: str, call_number: int) -> None:
    """Annotate the passages that mention `name` before call `call_number` deleted it."""
    name_pattern = re.compile(rf"(?<![\w.-]){re.escape(name)}(?!\w)")
    for item in replies:
        # The text directly before the call only announces the deletion.
        if item.message.call_count >= call_number - 1 or name not in item.message.text:
            continue
        for passage in item.passages:
            if name_pattern.search(passage.text):
                passage.features["mentions deleted name"] = 1
                if PassageFlag.CODE not in passage.flags and DELETED_MARK not in passage.text:
                    passage.text = _END_OF_SENTENCE.sub(rf"{DELETED_MARK}\g<0>", passage.text, count=1)


def _find_deleted_names(files: FileState) -> dict[str, int]:
    """Map each file name or definition in `files` that no longer exists to the deleting call's number."""
    deletion_calls = {
        path: call_number
        for path, call_number in files.change_calls.items()
        if files.changes[path] == "deleted"
    }
    if not (deletion_calls or files.removal_calls):
        return {}
    existing_names = {
        get_file_name(path) for path in (*files.changes, *files.definitions) if path not in deletion_calls
    }
    existing_names.update(*files.definitions.values())
    file_calls = {
        get_file_name(path): deletion_call
        for path, deletion_call in deletion_calls.items()
        if get_file_name(path) not in existing_names
    }
    return file_calls | {
        f"`{name.split()[1]}`": call_number
        for name, call_number in files.removal_calls.items()
        if name not in existing_names
    }


def _link_passages_to_declined_calls(dialogue: list[DialogueItem]) -> None:
    """Add each declined call's marker in `dialogue` as a dependency of the adjacent assistant passages."""
    preceding_passages: list[Candidate] = []
    declined_markers: list[Candidate] = []
    for item in dialogue:
        assistant_passages = [] if item.message.is_from_user else item.passages
        for passage in assistant_passages:
            if passage.flags and PassageFlag.DECLINED in passage.flags:
                for preceding_passage in preceding_passages:
                    preceding_passage.dependencies.append(passage)
                    preceding_passage.features["objection follows"] = 1
                preceding_passages = []
                declined_markers = [passage]
            else:
                passage.dependencies += declined_markers
                preceding_passages.append(passage)
        if not item.message.is_intermediate:
            preceding_passages = []
            declined_markers = []


def _penalize_rejected_turns(dialogue: list[DialogueItem]) -> None:
    """Penalize the assistant passages of each turn in `dialogue` that precedes a `lexicon.OBJECTION`."""
    has_objection = False
    for item in reversed(dialogue):
        if item.message.is_from_user:
            has_objection = lexicon.OBJECTION.match(item.message.text[:_OBJECTION_SCAN_CHARS]) is not None
        elif has_objection:
            for passage in item.passages:
                passage.features["objection follows"] = 1


def _mark_stale_code(replies: list[DialogueItem], edit_count: int) -> None:
    """Exclude superseded code blocks in `replies`, and penalize those older than file edit `edit_count`."""
    later_word_sets: list[frozenset[str]] = []
    for item in reversed(replies):
        blocks = [passage for passage in item.passages if passage.flags and PassageFlag.CODE in passage.flags]
        if not blocks:
            continue
        for block in blocks:
            is_revised = any(len(block.words & words) * 2 > len(block.words) for words in later_word_sets)
            block.is_standalone &= not is_revised
        if item.message.edit_count < edit_count:
            for block in blocks:
                block.features["code before edits"] = 1
            for passage in item.passages:
                passage.dependencies = [
                    dependency
                    for dependency in passage.dependencies
                    if PassageFlag.CODE not in dependency.flags
                ]
        later_word_sets = [*later_word_sets, *(block.words for block in blocks)][-_MAX_COMPARED_BLOCKS:]
