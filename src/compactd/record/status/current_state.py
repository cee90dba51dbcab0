"""Derives the lines of the current state section, which is recomputed at each compaction."""

import re
from collections.abc import Iterator
from itertools import pairwise

from compactd.record.layout import GAP
from compactd.record.models.candidates import (
    Candidate,
    Candidates,
    DialogueItem,
    PassageFlag,
    Scores,
    TextKind,
)
from compactd.record.models.facts import ConversationFacts, DialogueMessage, RequestStatus
from compactd.record.scoring import find_top_scoring_passage
from compactd.record.status.next_step import format_next_step
from compactd.record.status.progress import (
    format_next_plan_step,
    format_repository_state,
    format_request_progress,
)
from compactd.record.text import lexicon
from compactd.record.text.segmentation import QUESTION_MARKS, find_title_after_lead_in
from compactd.record.text.sentences import truncate_line

_MIN_QUOTED_DIALOGUE_CHARS = 600  # A shorter dialogue is not quoted again in this section.
_MAX_RECENT_GOAL_REQUESTS = 8
_NON_PROSE_FLAGS = {PassageFlag.CODE, PassageFlag.ROW, PassageFlag.LIST_ITEM}
_NON_REPORT_FLAGS = {PassageFlag.CODE, PassageFlag.LEAD_IN}
_HEADING_OR_SLASH_COMMAND = re.compile(r"#|/[\w:-]+$")

_SIZE_SAMPLE_MESSAGES = 100
_OPEN_REQUEST_LOOKBACK_MESSAGES = 40
_CLOSING_PASSAGE_COUNT = 3
_MAX_STORED_PROMPT_GOAL_REQUESTS = 2
_RESEND_SCAN_CHARS = 1000
_MIN_RESEND_OVERLAP = 0.8
_STATEMENT_SCAN_PASSAGES = 40
_MIN_STATEMENT_CHARS = 12
_MAX_LAST_LINE_CHARS = 200
_MAX_INSTRUCTION_CHARS = 80
_SHORT_REQUEST_CHARS = 20
_SHORT_REPORT_CHARS = 40


def format_current_state(
    facts: ConversationFacts, candidates: Candidates, scores: Scores, max_chars: int
) -> Iterator[str]:
    """Yield the lines of `Section.CURRENT_STATE`. Each quotes at most `max_chars` characters."""
    is_short = (
        sum(len(message.text) for message in facts.dialogue[:_SIZE_SAMPLE_MESSAGES])
        <= _MIN_QUOTED_DIALOGUE_CHARS
    )
    dialogue = [] if is_short else candidates.dialogue
    no_request = DialogueItem([], DialogueMessage(True, "", RequestStatus.ANSWERED))
    request = next((item for item in reversed(dialogue) if item.message.is_user_authored), no_request)
    is_open = request.message.request_status is RequestStatus.OPEN
    if not facts.is_long_chat:
        yield from _format_goal_line(dialogue, request, max_chars)
        if report := _find_report_passages(
            _get_last_response_passages(dialogue, facts.tools.call_count), scores
        ):
            yield f"{'Previous' if is_open else 'Last'} answer: {_quote_passages(report, max_chars)}"
    yield from format_repository_state(facts.files, candidates.actions)
    if is_open and not request.message.is_untrusted:
        yield from _format_open_requests(dialogue, request, max_chars)
    yield from format_request_progress(request.message, facts, candidates.actions)
    answer_index = facts.tools.last_answer_index
    if (
        dialogue
        and answer_index
        and not any(item.message.is_user_authored for item in dialogue[answer_index:])
    ):
        yield f"After the user's last message, {truncate_line(facts.tools.user_answers[-1], max_chars)}"
    if dialogue and (question := _find_trailing_question(dialogue[-1])):
        yield f"Waiting for the user to answer: {_quote_passages([question], max_chars)}"
    if (
        is_open
        and not facts.is_chat
        and (step := format_next_step(facts, candidates.actions, request.message, max_chars))
    ):
        yield f"Next step: {step}"
    yield from format_next_plan_step(facts, max_chars)


def _get_last_response_passages(dialogue: list[DialogueItem], call_count: int) -> list[Candidate]:
    """Return the last assistant passages in `dialogue`, or `[]` if intermediate or before `call_count`."""
    reply = next((item for item in reversed(dialogue) if not item.message.is_from_user), None)
    if reply and reply.message.is_answer and reply.message.call_count == call_count:
        return reply.passages
    return []


def _format_open_requests(
    dialogue: list[DialogueItem], request: DialogueItem, max_chars: int
) -> Iterator[str]:
    yield f"Open request: {_quote_request(request, max_chars)}"
    earlier_requests = [
        item
        for item in dialogue[-_OPEN_REQUEST_LOOKBACK_MESSAGES:]
        if item.message.is_user_authored
        and item.message.request_status is RequestStatus.OPEN
        and item.message.call_count < request.message.call_count
    ]
    if earlier_requests:
        quote = _quote_request(earlier_requests[-1], max_chars // 2)
        yield f"Asked before it, with no closing answer: {quote}"


def _find_trailing_question(item: DialogueItem) -> Candidate | None:
    """Return the last prose passage of the assistant message `item` if it is a question, else `None`."""
    prose = [
        passage
        for passage in item.passages[-_CLOSING_PASSAGE_COUNT:]
        if passage.flags.isdisjoint(_NON_PROSE_FLAGS) and not passage.words <= lexicon.FILLER_WORDS
    ]
    return prose[-1] if item.message.is_answer and prose and _is_question(prose[-1]) else None


def _is_question(passage: Candidate) -> bool:
    return passage.text.rstrip().endswith(QUESTION_MARKS)


def _has_keyword(passage: Candidate, group: str) -> bool:
    return group in lexicon.find_keyword_groups(passage.text, passage.words)


def _format_goal_line(
    dialogue: list[DialogueItem], last_request: DialogueItem, max_chars: int
) -> Iterator[str]:
    """Yield a line that quotes the first request in `dialogue`, unless that is the open `last_request`."""
    request = _find_goal_request(dialogue)
    if request is None:
        return
    # Rules are excluded, since a later message may have amended them.
    task = [
        passage for passage in _find_prose_passages(request) if PassageFlag.STRICT_RULE not in passage.flags
    ]
    if task[:1] == request.passages[:1] and (title := find_title_after_lead_in(request.passages)):
        subject = title.text[2:].partition("\n")[0].rstrip(". \r")
        task[0] = Candidate(f"{task[0].text.rstrip()} {subject}.", TextKind.TYPED, is_standalone=False)
    message = request.message
    request_count = sum(item.message.is_user_authored for item in dialogue)
    is_open = request is last_request and message.request_status is RequestStatus.OPEN
    # A stored prompt describes one command, not the user's later requests.
    is_obsolete = message.is_stored_prompt and request_count > _MAX_STORED_PROMPT_GOAL_REQUESTS
    if not task or is_open or is_obsolete:
        return
    if message.is_untrusted:
        label = "Goal, according to an earlier summary"
    elif message.is_stored_prompt:
        label = "Goal, according to a stored prompt"
    else:
        label = "Goal, as first asked"
    suffix = " (many requests followed)" if request_count > _MAX_RECENT_GOAL_REQUESTS else ""
    yield f"{label}: {_quote_passages(_strip_request_preamble(task), max_chars)}{suffix}"


def _find_goal_request(dialogue: list[DialogueItem]) -> DialogueItem | None:
    """Return the first request in `dialogue` that contains prose, or its directly following revision."""
    items = iter(dialogue)
    request = next((item for item in items if item.message.is_from_user and _find_prose_passages(item)), None)
    if request is None:
        return None
    for next_item in items:
        if not (next_item.message.is_user_authored and _is_revised_request(request, next_item)):
            break
        request = next_item
    return request


def _strip_request_preamble(task: list[Candidate]) -> list[Candidate]:
    """Omit the passages of `task` between a leading `courtesy` keyword and the first question or request."""
    if not (task[0].is_standalone and _has_keyword(task[0], "courtesy")):
        return task
    request_indexes = (
        index
        for index, passage in enumerate(task)
        if passage.is_standalone and (_is_question(passage) or _has_keyword(passage, "request"))
    )
    start = next(request_indexes, 0)
    return [task[0], Candidate("…", TextKind.TYPED), *task[start:]] if start > 1 else task


def _is_revised_request(request: DialogueItem, next_request: DialogueItem) -> bool:
    """Return whether `next_request` repeats more than `_MIN_RESEND_OVERLAP` of the words of `request`."""
    words, next_words = (
        lexicon.extract_words(item.message.text[:_RESEND_SCAN_CHARS]) for item in (request, next_request)
    )
    return len(words & next_words) > _MIN_RESEND_OVERLAP * len(words) and bool(
        _find_prose_passages(next_request)
    )


def _find_prose_passages(request: DialogueItem) -> list[Candidate]:
    """Return the first prose passages of `request`, without headings, slash commands and filler."""
    prose = (
        passage
        for passage in request.passages[:_STATEMENT_SCAN_PASSAGES]
        if passage.kind is TextKind.TYPED or PassageFlag.DOCUMENT in passage.flags
    )
    return [
        passage
        for passage in prose
        if len(passage.text) > _MIN_STATEMENT_CHARS
        and not _HEADING_OR_SLASH_COMMAND.match(passage.text)
        and not passage.words <= lexicon.FILLER_WORDS
    ]


def _quote_request(request: DialogueItem, max_chars: int) -> str:
    """Quote `request` up to `max_chars`, with its trailing instruction or the question that it answers."""
    text = _quote_passages(request.passages, max_chars)
    if not request.passages:
        return text
    last_passage = request.passages[-1]
    last_line = truncate_line(last_passage.text, _MAX_LAST_LINE_CHARS)
    has_paste = request.is_long or request.passages[0].kind is TextKind.PASTED
    is_instruction = last_passage.kind is TextKind.TYPED and len(last_line) < _MAX_INSTRUCTION_CHARS
    if has_paste and is_instruction and last_line[:-1] not in text:
        return f"{_quote_passages(request.passages, max_chars - len(last_line))} {GAP} {last_line}"
    if len(text) < _SHORT_REQUEST_CHARS and last_passage.dependencies:
        return f"{text} (in answer to: {_quote_passages(last_passage.dependencies, max_chars)})"
    return text


def _find_report_passages(reply: list[Candidate], scores: Scores) -> list[Candidate]:
    """Return the highest-scoring self-contained statement in `reply`, and optionally its successor."""
    statements = [passage for passage in reply if _is_self_contained_statement(passage)]
    if not statements:
        return []
    best = find_top_scoring_passage(statements, scores)
    successor = next((current for previous, current in pairwise(reply) if previous is best), None)
    if successor is None:
        return [best]
    # After a short sentence such as "Done.", the details are in the following list.
    has_details = PassageFlag.LIST_ITEM in successor.flags and len(best.text) < _SHORT_REPORT_CHARS
    return [best, successor] if successor in statements or has_details else [best]


def _is_self_contained_statement(passage: Candidate) -> bool:
    if not passage.is_standalone or passage.dependencies or passage.flags & _NON_REPORT_FLAGS:
        return False
    return not (_is_question(passage) or _has_keyword(passage, "courtesy"))


def _quote_passages(passages: list[Candidate], max_chars: int) -> str:
    """Join the leading `passages` that fit `max_chars`, or truncate the first one."""
    text = ""
    for passage in passages:
        if text and len(f"{text}{passage.text}".encode(errors="replace")) > max_chars:
            break
        text += passage.text.replace(GAP, "") + " "
    return truncate_line(text, max_chars).rstrip(":：")
