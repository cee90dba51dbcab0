"""Segments the user answers that tool results reported."""

import re

from compactd.record.models.candidates import Candidate, PassageFlag, TextKind
from compactd.record.text import lexicon
from compactd.record.text.sentences import split_sentences

_NEXT_QUESTION = re.compile(r'(?<=, )(?="[^=]{1,400}"=)')
_REQUIRED_ANSWER_CHARS = 200  # The remainder of an answer is optional.


def split_user_answer(line: str) -> list[Candidate]:
    """Split `line` losslessly into passages. A question and its answer's prefix form one passage."""
    passages: list[Candidate] = []
    for part in _NEXT_QUESTION.split(line):
        end = part.find(" ", max(part.find('"='), 0) + _REQUIRED_ANSWER_CHARS) + 1 or len(part)
        head = Candidate(part[:end], TextKind.LIST_ENTRY, dependencies=passages[:1])
        passages.append(head)
        for sentence in split_sentences(part[end:]):
            is_rule = lexicon.is_rule_sentence(sentence, lexicon.extract_words(sentence))
            flags = frozenset([] if is_rule else [PassageFlag.CONTINUATION])
            passages.append(Candidate(sentence, TextKind.LIST_ENTRY, flags, dependencies=[head]))
    return passages
