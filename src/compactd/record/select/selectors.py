"""Finds the passages for each row of the priority table."""

from collections.abc import Iterator
from itertools import islice, pairwise

from compactd.record.layout import GAP, Section
from compactd.record.models.candidates import (
    Candidate,
    Candidates,
    DialogueItem,
    PassageFlag,
    Scores,
    TextKind,
)
from compactd.record.models.facts import ConversationFacts, RequestStatus
from compactd.record.scoring import find_top_scoring_passage
from compactd.record.select.packer import Packer
from compactd.record.text import lexicon

# Even a small record includes a first request up to both of these limits in full.
_MAX_FIRST_REQUEST_BYTES = 3200
_MAX_FIRST_REQUEST_FRACTION = 0.75
_TYPED_TEXT_FRACTION = 0.35
_OVERSIZED_TYPED_TEXT_FRACTION = 0.15  # Applies if typed text exceeds the budget, to leave space for replies.
_SHORT_REQUEST_CHARS = 80  # A shorter request depends on the preceding answer.
_MAX_PLAN_AGE_MESSAGES = 2  # After more user messages, a plan is probably finished or abandoned.
_LARGE_RECORD_BYTES = 8000  # A larger record includes more recent actions, and the last code read.

_MAX_OPEN_REQUESTS = 3
_REQUEST_START_PASSAGES = 4
_MAX_PASTE_STARTS = 6
_FIRST_REQUEST_BYTES_PER_TOKEN = 2
_MAX_SMALL_RECORD_ACTIONS = 3
_MAX_DEFINITIONS_PER_FILE = 3
# This many entries of each list precede the current state.
_TOP_FILE_COUNT = 12
_TOP_ERROR_COUNT = 2
_TOP_STEP_COUNT = 5
_MAX_ERROR_COUNT = 5


class Selectors:
    """Read-only queries over `Candidates`, which return passages in descending priority."""

    def __init__(
        self,
        facts: ConversationFacts,
        candidates: Candidates,
        scores: Scores,
        packer: Packer,
        summary_tokens: int,
    ) -> None:
        self._packer = packer  # Some queries depend on what higher priorities selected.
        self._facts = facts
        self._candidates = candidates
        self._scores = scores
        self._max_bytes = packer.budget.size
        self._summary_tokens = summary_tokens
        self._requests = [item for item in candidates.dialogue if item.message.is_from_user]
        self._first_request = next((item for item in self._requests if not item.message.is_untrusted), None)
        self._user_passages = [
            passage
            for request in self._requests
            for passage in request.passages
            if PassageFlag.REPEATED not in passage.flags
        ]
        self._typed_passages = [
            passage
            for passage in self._user_passages
            if passage.kind is TextKind.TYPED and not passage.words <= lexicon.FILLER_WORDS
        ]
        self._open_requests = [
            request
            for request in reversed(self._requests[-_MAX_OPEN_REQUESTS:])
            if request.message.is_user_authored and request.message.request_status is RequestStatus.OPEN
        ]
        self._open_passages = [
            passage
            for request in self._open_requests
            for passage in request.passages
            if passage.kind is TextKind.TYPED
        ]
        self._actions = candidates.get_passages(Section.ACTIONS)[::-1]

    def get_open_request_start(self) -> list[Candidate]:
        """Return the first passage of the open request, preferring one that is not only `FILLER_WORDS`."""
        return sorted(
            self._open_passages[:_REQUEST_START_PASSAGES],
            key=lambda passage: passage.words <= lexicon.FILLER_WORDS,
        )[:1]

    def get_retractions_and_answers(self) -> list[Candidate]:
        """Return the user's retractions and the answers that tools reported, latest first."""
        return [
            *_filter_passages_by_flag(self._typed_passages[::-1], PassageFlag.RETRACTION),
            *self._get_user_answers(),
        ]

    def _get_user_answers(self) -> list[Candidate]:
        items = reversed(self._candidates.sections[Section.USER_ANSWERS])
        passages = (passage for item in items for passage in item.passages)
        return sorted(passages, key=lambda passage: PassageFlag.CONTINUATION in passage.flags)

    def get_typed_rules(self) -> list[Candidate]:
        """Return the strict rules that the user typed."""
        return _filter_passages_by_flag(self._typed_passages, PassageFlag.STRICT_RULE)

    def get_first_request(self) -> list[Candidate]:
        """Return the complete first request, unless a previous record reduced it to an excerpt."""
        request = self._first_request
        if request is None:
            return []
        message = request.message
        is_document = request.is_long or message.is_stored_prompt
        return [] if message.is_carried_over and is_document and GAP in message.text else request.passages

    def get_first_request_fraction(self) -> float:
        """Return the budget fraction up to which the first request is included in full."""
        min_bytes = min(_MAX_FIRST_REQUEST_BYTES, self._max_bytes * _MAX_FIRST_REQUEST_FRACTION)
        return max(self._summary_tokens * _FIRST_REQUEST_BYTES_PER_TOKEN, min_bytes) / self._max_bytes

    def get_first_request_prose(self) -> list[Candidate]:
        """Return the first request without its pasted logs and code."""
        passages = self._first_request.passages if self._first_request else []
        return [
            passage
            for passage in passages
            if passage.kind is TextKind.TYPED
            or (PassageFlag.DOCUMENT in passage.flags and passage.is_standalone)
        ]

    def get_task_state_passages(self) -> list[Candidate]:
        """Return changed files, open errors, open plan steps, the current state and the latest actions."""
        candidates = self._candidates
        files = [item.passages[0] for item in reversed(candidates.sections[Section.CHANGED_FILES])]
        files.sort(key=lambda file: file.text.endswith("(deleted)"))
        errors = candidates.get_passages(Section.ERRORS)[::-1]
        plan_steps = candidates.get_passages(Section.PLAN)
        open_steps = [step for step in plan_steps if step.text.startswith(("[pending", "[in pro"))]
        latest_actions = [
            action
            for flag in (PassageFlag.COMMIT, PassageFlag.CHECK, PassageFlag.CHANGE)
            for action in _filter_passages_by_flag(self._actions, flag)[:1]
        ]
        return [
            *files[:_TOP_FILE_COUNT],
            *errors[:_TOP_ERROR_COUNT],
            *open_steps[:_TOP_STEP_COUNT],
            *candidates.get_passages(Section.CURRENT_STATE),
            *latest_actions,
            *files,
            *_filter_passages_by_flag(self.get_object_fields(), PassageFlag.STATE_FIELD)[::-1],
            *errors[:_MAX_ERROR_COUNT],
            *open_steps,
        ]

    def get_open_requests(self) -> list[Candidate]:
        """Return the typed passages of the open requests, then the first passage of each pasted block."""
        if not self._open_requests:
            return []
        passages = self._open_requests[0].passages
        paste_starts = (
            passage for previous, passage in pairwise(passages) if previous.kind is TextKind.TYPED
        )
        context = (*passages[:_REQUEST_START_PASSAGES], *islice(paste_starts, _MAX_PASTE_STARTS))
        return [*self._open_passages, *(passage for passage in context if passage.is_standalone)]

    def get_document_rules(self) -> list[Candidate]:
        """Return the strict rules in pasted documents and stored prompts."""
        rules = _filter_passages_by_flag(self._user_passages, PassageFlag.STRICT_RULE)
        return _filter_passages_by_flag(rules, PassageFlag.DOCUMENT)

    def get_typed_text(self) -> list[Candidate]:
        """Return all typed text, except long stored prompts that other requests have followed."""
        obsolete_passages = {
            passage
            for request in self._requests[:-1]
            if request.message.is_stored_prompt and GAP in request.message.text
            for passage in request.passages
        }
        return [passage for passage in self._typed_passages if passage not in obsolete_passages]

    def get_typed_text_fraction(self) -> float:
        """Return the budget fraction for typed text."""
        char_count = sum(len(self._packer.get_text(passage)) for passage in self._typed_passages)
        return _OVERSIZED_TYPED_TEXT_FRACTION if char_count > self._max_bytes else _TYPED_TEXT_FRACTION

    def get_recent_actions(self) -> list[Candidate]:
        """Return the lines of the recent actions, latest first."""
        lines = [item.passages[0] for item in reversed(self._candidates.sections[Section.RECENT_ACTIONS])]
        return lines if self._max_bytes > _LARGE_RECORD_BYTES else lines[:_MAX_SMALL_RECORD_ACTIONS]

    def get_last_read_code(self) -> list[Candidate]:
        """Return the code lines of the last tool result, or `[]` for budgets up to `_LARGE_RECORD_BYTES`."""
        items = self._candidates.sections[Section.RECENT_ACTIONS]
        if not items or self._max_bytes <= _LARGE_RECORD_BYTES:
            return []
        call_line, *code_lines = items[-1].passages
        return code_lines if call_line in self._packer.selected else []

    def get_proposal_passages(self) -> list[Candidate]:
        """Return the preceding assistant passages if the open request is under `_SHORT_REQUEST_CHARS`."""
        if not self._open_requests or len(self._open_requests[0].message.text) >= _SHORT_REQUEST_CHARS:
            return []
        dialogue = self._candidates.dialogue
        previous = dialogue[max(dialogue.index(self._open_requests[0]) - 1, 0)]
        return previous.passages if previous.message.is_answer else []

    def get_top_response_passages(self) -> list[Candidate]:
        """Return the highest-scoring passage of the assistant response to each selected request."""
        if self._facts.is_long_chat:
            return []
        return [
            find_top_scoring_passage(answer.passages, self._scores) for answer in self._find_response_items()
        ]

    def _find_response_items(self) -> Iterator[DialogueItem]:
        needs_answer = False
        for item in self._candidates.dialogue:
            if item.message.is_from_user:
                is_selected = not self._packer.selected.isdisjoint(item.passages)
                needs_answer = is_selected or (needs_answer and item.message.is_stored_prompt)
            elif needs_answer and item.passages and not item.message.is_intermediate:
                needs_answer = False
                yield item

    def get_current_plan_text(self) -> list[Candidate]:
        """Return the tool text passages that have the `CURRENT_PLAN` flag."""
        return _filter_passages_by_flag(
            self._candidates.get_passages(Section.TOOL_TEXT), PassageFlag.CURRENT_PLAN
        )

    def get_object_fields(self) -> list[Candidate]:
        """Return the fields of the JSON objects in tool results, or `[]` if any file changed."""
        fields = [] if self._facts.files.changes else self._candidates.get_passages(Section.VALUES)
        return [field for field in fields if PassageFlag.ROW not in field.flags]

    def get_non_shell_calls(self) -> list[Candidate]:
        """Return the calls of tools other than the shell, if no file changed."""
        calls = [] if self._facts.files.changes else self._actions
        return [call for call in calls if not call.text.partition(": ")[2].startswith("`")]

    def get_commits(self) -> list[Candidate]:
        """Return the commits, latest first."""
        return _filter_passages_by_flag(self._actions, PassageFlag.COMMIT)

    def get_new_definitions(self) -> list[Candidate]:
        """Return the definitions added since the last commit, latest first."""
        return _filter_passages_by_flag(
            self._candidates.get_passages(Section.TOOL_TEXT)[::-1], PassageFlag.DEFINITION
        )

    def get_uncommitted_edits(self) -> list[Candidate]:
        """Return the quoted edits, latest first, if any change is uncommitted."""
        return (
            _filter_passages_by_flag(self._actions, PassageFlag.EDIT)
            if self._facts.files.uncommitted_paths
            else []
        )

    def get_changed_file_definitions(self) -> list[Candidate]:
        """Return the first definitions of each changed file, latest file first."""
        files = reversed(self._candidates.sections[Section.CHANGED_FILES])
        return [
            definition for file in files for definition in file.passages[1 : 1 + _MAX_DEFINITIONS_PER_FILE]
        ]

    def get_recent_plan_steps(self) -> list[Candidate]:
        """Return the plan steps, or `[]` if over `_MAX_PLAN_AGE_MESSAGES` user messages followed the plan."""
        is_recent = self._facts.plan.user_messages_since_update <= _MAX_PLAN_AGE_MESSAGES
        return self._candidates.get_passages(Section.PLAN) if is_recent else []

    def get_files_and_definitions(self) -> list[Candidate]:
        """Return all file paths and definitions, those of changed files first."""
        return self._candidates.get_passages(Section.OTHER_FILES, Section.CHANGED_FILES)[::-1]

    def get_scored_passages(self) -> list[Candidate]:
        """Return every passage that has a score."""
        return [passage for passage in self._candidates.get_passages(*Section) if passage in self._scores]

    def get_list_entries(self) -> list[Candidate]:
        """Return the entries of the lists that higher priorities may have truncated."""
        return [
            *self._get_user_answers(),
            *self._candidates.get_passages(Section.PLAN),
            *self.get_files_and_definitions(),
            *self.get_non_shell_calls(),
        ]


def _filter_passages_by_flag(passages: list[Candidate], flag: PassageFlag) -> list[Candidate]:
    return [passage for passage in passages if flag in passage.flags]
