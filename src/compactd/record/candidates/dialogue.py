"""Segments the dialogue into passages, and flags the user's rules and retractions."""

import re
from bisect import bisect
from collections import Counter
from itertools import accumulate, chain, islice, pairwise

from compactd.record.candidates.staleness import mark_stale_passages
from compactd.record.layout import GAP
from compactd.record.models.candidates import Candidate, DialogueItem, PassageFlag, TextKind
from compactd.record.models.facts import ConversationFacts, DialogueMessage, RequestStatus
from compactd.record.text import lexicon
from compactd.record.text.redaction import redact_head_and_tail
from compactd.record.text.segmentation import (
    QUESTION_MARKS,
    extract_typed_sentences,
    find_title_after_lead_in,
    split_assistant_text,
    split_user_text,
)
from compactd.record.text.sentences import split_sentences
from compactd.record.text.tokens import count_bytes

_INITIAL_REQUEST_COUNT = 10  # The first requests are never skipped.
_MAX_COUNTED_CHARS = 1000  # A longer message is mostly pasted, and counts as this length.
_DIGITS = re.compile(r"\d+")
# Matches the letter or number of an option, as in "b", "1 and 2" or "I think B)".
_OPTION_LABEL = re.compile(r"(?<![\w.'])(?:[a-d](?=[.,)]|\s*$)|[1-9](?=[,)+]|\.?\s*$| and))", re.IGNORECASE)

_MIN_REPEATED_LINE_CHARS = 12
_SHORT_TEXT_CHARS = 60
_INITIAL_SENTENCE_COUNT = 50
# The lookback characters per recent sentence that is always scored.
_LOOKBACK_CHARS_PER_SENTENCE = 80
_LONG_CHAT_LOOKBACK_CHARS_PER_SENTENCE = 240
_LATEST_MESSAGE_COUNT = 3
_MIN_DOCUMENT_CHARS = 800

# Limits for linking an answer to its question.
_QUESTION_LOOKBACK_PASSAGES = 8
_MAX_SHORT_ANSWER_BYTES = 30
_MAX_YES_OR_NO_ANSWER_BYTES = 60
_OPTION_SCAN_CHARS = 25

# Limits for linking a rule to its amendments.
_MIN_SUBJECT_CHARS = 4
_MAX_SUBJECT_OCCURRENCES = 3
_MAX_WORDS_PER_SHARED_SUBJECT = 6
_MAX_FOLLOW_UP_CHARS = 120
_MAX_FOLLOW_UP_PASSAGES = 2
_MAX_AMENDMENT_CHARS = 200
_MAX_ACKNOWLEDGED_PASSAGES = 3
_MAX_AMENDABLE_PASSAGES = 7


def segment_dialogue(
    facts: ConversationFacts, lookback_chars: int, max_prose_bytes: int
) -> tuple[list[DialogueItem], set[str]]:
    """Return an item for each message in `facts`, and the sentences of the skipped user messages.

    Replies and pasted text are only considered within `lookback_chars` of the end.
    """
    skipped = _find_skippable_requests(
        [message for message in facts.dialogue if message.is_user_authored], lookback_chars
    )
    dialogue = _segment_messages(facts.dialogue, skipped, lookback_chars, max_prose_bytes)
    _mark_repeated_and_pasted_text(dialogue, lookback_chars // 2)
    for reply, answer in pairwise(dialogue):
        if answer.passages and answer.message.is_from_user and not reply.message.is_from_user:
            _link_answer_to_question(reply.passages, answer.passages[0])
    mark_stale_passages(dialogue, facts)
    _flag_rules_and_retractions([item for item in dialogue if item.message.is_from_user])
    _exclude_old_long_sentences(dialogue, lookback_chars, has_skipped=bool(skipped))
    skipped_sentences: set[str] = set()
    for text in (message.text for message in skipped):
        # Treating a one-line message as prose saves most of the time.
        skipped_sentences.update(
            extract_typed_sentences(text) if "\n" in text else map(str.strip, split_sentences(text))
        )
    return dialogue, skipped_sentences


def _segment_messages(
    messages: list[DialogueMessage], skipped: set[DialogueMessage], lookback_chars: int, max_prose_bytes: int
) -> list[DialogueItem]:
    # Few replies of a very long chat can be selected, so its CPU time is spent on user text.
    available_reply_chars = lookback_chars // 4 if skipped else lookback_chars
    items = []
    is_answered = False
    for message in reversed(messages):
        if message in skipped:
            items.append(DialogueItem([], message))
            continue
        is_answered = not message.is_from_user and (is_answered or not message.is_intermediate)
        if message.is_from_user:
            items.append(_segment_request(message, max_prose_bytes))
        # Old intermediate text is skipped first if the turn's answer summarizes it.
        elif available_reply_chars > (lookback_chars // 2 if message.is_intermediate and is_answered else 0):
            # The latest replies contain the latest conclusions, so they are truncated less.
            end_chars = lookback_chars // (4 if message in messages[-_LATEST_MESSAGE_COUNT:] else 10)
            text = message.text if message.is_carried_over else redact_head_and_tail(message.text, end_chars)
            kind = TextKind.INTERMEDIATE if message.is_intermediate else TextKind.REPLY
            items.append(DialogueItem(split_assistant_text(text, kind), message))
            available_reply_chars -= len(text)
        else:
            items.append(DialogueItem([], message))
    return items[::-1]


def _mark_repeated_and_pasted_text(dialogue: list[DialogueItem], available_paste_chars: int) -> None:
    """Flag duplicates in `dialogue`, and exclude pasted text beyond `available_paste_chars` from scoring."""
    first_request = next((item for item in dialogue if item.message.is_from_user), None)
    later_lines: set[str] = set()
    for item in reversed(dialogue):
        for passage in item.passages:
            line = passage.text.strip()
            if passage.kind is TextKind.PASTED:
                available_paste_chars -= len(line)
                passage.is_standalone &= available_paste_chars > 0 or item is first_request
                # The lines of a log differ only in their numbers.
                line = _DIGITS.sub("", line.partition("\n")[0])
            if line in later_lines and len(line) > _MIN_REPEATED_LINE_CHARS:
                passage.flags |= {PassageFlag.REPEATED}
            later_lines.add(line)


def _exclude_old_long_sentences(dialogue: list[DialogueItem], lookback_chars: int, has_skipped: bool) -> None:
    """Exclude long typed sentences outside the `lookback_chars` window from scoring, except strict rules."""
    typed_passages = [
        (item.message, passage)
        for item in dialogue
        for passage in item.passages
        if passage.kind is TextKind.TYPED
    ]
    chars_per_sentence = (
        _LONG_CHAT_LOOKBACK_CHARS_PER_SENTENCE if has_skipped else _LOOKBACK_CHARS_PER_SENTENCE
    )
    for message, passage in typed_passages[_INITIAL_SENTENCE_COUNT : -lookback_chars // chars_per_sentence]:
        text = message.text if has_skipped and not message.is_carried_over else passage.text
        passage.is_standalone &= len(text) < _SHORT_TEXT_CHARS or PassageFlag.STRICT_RULE in passage.flags


def _find_skippable_requests(requests: list[DialogueMessage], lookback_chars: int) -> set[DialogueMessage]:
    """Return the old `requests` that neither state nor amend a rule, if all exceed `lookback_chars`."""
    cumulative_chars = list(
        accumulate(min(len(message.text), _MAX_COUNTED_CHARS) for message in reversed(requests))
    )
    if not cumulative_chars or cumulative_chars[-1] <= lookback_chars:
        return set()
    recent_count = bisect(cumulative_chars, lookback_chars // 4)
    old_requests = [
        message for message in requests[_INITIAL_REQUEST_COUNT:-recent_count] if not message.is_carried_over
    ]
    word_sets = [lexicon.extract_words(message.text) for message in old_requests]
    word_counts = Counter(chain.from_iterable(word_sets))
    skipped = set()
    subjects: set[str] = set()
    follows_rule = False
    for message, words in zip(old_requests, word_sets, strict=True):
        text = message.text
        may_amend = (follows_rule and len(text) < _MAX_FOLLOW_UP_CHARS) or not subjects.isdisjoint(words)
        follows_rule = message.request_status is RequestStatus.NOTED or lexicon.is_rule_sentence(text, words)
        if follows_rule:
            subjects.update(
                word
                for word in words
                if word_counts[word] <= _MAX_SUBJECT_OCCURRENCES and _is_content_word(word)
            )
        elif not (may_amend or len(text) < _SHORT_TEXT_CHARS or lexicon.is_retraction(text, words)):
            skipped.add(message)
    return skipped


def _is_content_word(word: str) -> bool:
    return len(word) >= _MIN_SUBJECT_CHARS or not word.isascii()


def _segment_request(message: DialogueMessage, max_prose_bytes: int) -> DialogueItem:
    """Segment `message`. If its prose exceeds `max_prose_bytes`, label all but its end passages `PASTED`."""
    passages = split_user_text(message.text)
    typed_passages = [passage for passage in passages if passage.kind is TextKind.TYPED]
    is_document = message.is_stored_prompt or (
        len(message.text) > _MIN_DOCUMENT_CHARS and message.text.count("\n##") > 1
    )
    is_long = (
        message.is_long
        or is_document
        or sum(count_bytes(passage.text) for passage in typed_passages) > max_prose_bytes
    )
    if is_long:
        # The text that the user typed is the plain sentences before or after the paste.
        user_passages = [
            passage for passage in (*passages[:2], *passages[-2:]) if passage.text[0] not in "#-*<"
        ]
        for passage in typed_passages:
            if passage not in user_passages:
                passage.kind = TextKind.PASTED
                passage.flags |= {PassageFlag.DOCUMENT}
    if is_long and passages and passages[0].text.startswith("# "):
        # "Convert this one too" is meaningless without the title of the pasted document.
        passages[-1].dependencies.append(passages[0])
    elif title := find_title_after_lead_in(passages):
        passages[0].dependencies.append(title)
    return DialogueItem(passages, message, is_long)


def _link_answer_to_question(reply: list[Candidate], answer: Candidate) -> None:
    """Add dependencies between `answer` and the question and options in `reply` that it refers to."""
    last_passages = reversed(reply[-_QUESTION_LOOKBACK_PASSAGES:])
    question = next(
        (passage for passage in last_passages if passage.text.rstrip().endswith(QUESTION_MARKS)), None
    )
    if question and answer.text != GAP:
        question.dependencies.append(answer)
        is_yes_or_no = lexicon.YES_OR_NO.match(answer.text)
        if count_bytes(answer.text) < (
            _MAX_YES_OR_NO_ANSWER_BYTES if is_yes_or_no else _MAX_SHORT_ANSWER_BYTES
        ):
            answer.dependencies.append(question)
    prefix = answer.text
    if len(prefix) > _OPTION_SCAN_CHARS:
        # The hyphen prevents `$` from matching at the truncation point.
        prefix = prefix[:_OPTION_SCAN_CHARS] + "-"
    for label in _OPTION_LABEL.findall(prefix):
        option_pattern = re.compile(rf"\W*(?:option )?{label}[.):]", re.IGNORECASE)
        options = (passage for passage in reversed(reply) if option_pattern.match(passage.text))
        answer.dependencies += islice(options, 1)


def _flag_rules_and_retractions(requests: list[DialogueItem]) -> None:
    """Flag the rules and retractions in `requests`, and add possible amendments as rule dependencies."""
    word_counts = Counter(
        chain.from_iterable(passage.words for request in requests for passage in request.passages)
    )
    rare_words = {
        word
        for word, count in word_counts.items()
        if 1 < count <= _MAX_SUBJECT_OCCURRENCES and _is_content_word(word)
    }
    rules_by_subject: dict[str, Candidate] = {}
    latest_rules: list[Candidate] = []
    for request in requests:
        previous_rules = latest_rules
        latest_rules = []
        passage_count = len(request.passages)
        is_acknowledged = (
            request.message.request_status is RequestStatus.NOTED
            and passage_count <= _MAX_ACKNOWLEDGED_PASSAGES
        )
        for passage in request.passages:
            text = passage.text.strip()
            words = passage.words
            is_typed = passage.kind is TextKind.TYPED
            is_prose = is_typed or PassageFlag.DOCUMENT in passage.flags
            if not is_prose or words <= lexicon.FILLER_WORDS or text.endswith(QUESTION_MARKS):
                continue
            subjects = sorted(words & rare_words)
            if is_typed and len(text) < _MAX_AMENDMENT_CHARS:
                # A short message directly after a rule may retract it without any lexicon keyword.
                is_follow_up = passage_count <= _MAX_FOLLOW_UP_PASSAGES and len(text) < _SHORT_TEXT_CHARS
                amended_rules = previous_rules if is_follow_up else []
                related_rules = [rules_by_subject[word] for word in subjects if word in rules_by_subject]
                if len(related_rules) * _MAX_WORDS_PER_SHARED_SUBJECT >= len(words):
                    amended_rules = [*amended_rules, *related_rules]
                for rule in dict.fromkeys(amended_rules):
                    rule.dependencies.append(passage)
                if lexicon.is_retraction(text, words):
                    passage.flags |= {PassageFlag.RETRACTION}
            if is_acknowledged or lexicon.is_rule_sentence(text, words):
                if is_acknowledged or lexicon.is_strict_rule(text):
                    passage.flags |= {PassageFlag.STRICT_RULE}
                else:
                    passage.features["weak rule"] = 1
                if is_typed:
                    rules_by_subject.update(dict.fromkeys(subjects, passage))
                    latest_rules = [passage] if passage_count <= _MAX_AMENDABLE_PASSAGES else []
