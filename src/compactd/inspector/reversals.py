"""Detect user statements that a summary reverses by adding or removing a negation."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

_NEGATION = re.compile(
    r"\b(?:no|not|never|none|nothing|nobody|neither|nor|cannot|dont|\w+n['’]t|avoid\w*|stop|refrain\w*"
    r"|forbid\w*|prohibit\w*|off.limits|nicht|nie|niemals|kein\w*|ne|pas|jamais|nunca|não|не|нет|нельзя"
    r"|никогда)\b|ないで|ない|ません|禁止|不要|不能|不得|不|别|別|(?:지 ?[마말않]|금지|없|\b안 )\w*",
    re.IGNORECASE,
)
# "Never deploy without tests" and "deploy only with tests" are equivalent, so conditions must match.
_CONDITION = re.compile(
    r"\b(?:without|unless|until|only|except|instead|rather|before|if|whether|than)\b", re.IGNORECASE
)
_STOP_WORDS = frozenset(
    "a an the to of in on at for is are was were be been do does did it its this that these those i we you "  # noqa: SIM905
    "must should shall can may will would please always ever any anything everything something and or "
    "user said says asked wants told allowed".split()
)
_SENTENCE = re.compile(r"(?:[^.!?。！？]|[.!?](?![\s\"”*]|$))+[.!?。！？]?")
_CLAUSE_END = re.compile(
    r"[,;:] |[、，；：]| [-–—] | \(|\) |\[…\]| (?=(?:and|but|because|so) )", re.IGNORECASE
)
# A question, or a report such as "I don't see it", may become stale.
_TRANSIENT_STATEMENT = re.compile(r"[?？]$|n['’o]t (?:see|know|think|understand|remember)\b")
_SPEAKER_PREFIX = re.compile(r"^[^:]{0,30}: ")
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d+[.)]) ")
_WORD = re.compile(r"(?=([\u3040-\u9fff\uac00-\ud7a3]{2}))|([^\W_\u3040-\u9fff\uac00-\ud7a3]+)")
_MAX_SENTENCE_CHARS = 500
_MIN_NEGATED_OVERLAP_FRACTION = 0.75
_MIN_OVERLAP_FRACTION = 0.6
_STEM_CHARS = 4
_NEGATION_LOOKBEHIND_CHARS = 60


class Reversal(msgspec.Struct, frozen=True):
    """A user statement and the summary text that contradicts it."""

    statement: str
    summary: str


class _Assertion(NamedTuple):
    """A clause or sentence with the stems of its content words."""

    text: str
    is_negated: bool
    stems: frozenset[str]
    conditions: frozenset[str]
    negated_stems: frozenset[str]
    """The stem after the negation. A clause without it is a fragment of the assertion, not its opposite."""


def _extract_stems(text: str) -> list[str]:
    words = (bigram or word for bigram, word in _WORD.findall(text))
    return [word[:_STEM_CHARS] if word.isalpha() else word for word in words if word not in _STOP_WORDS]


def _parse_assertion(text: str) -> _Assertion:
    parts = _NEGATION.split(text.lower())
    affirmative_text = " ".join(parts)
    return _Assertion(
        text.strip(' -*"“”'),
        is_negated=len(parts) > 1,
        stems=frozenset(_extract_stems(affirmative_text)),
        conditions=frozenset(_CONDITION.findall(affirmative_text)),
        negated_stems=frozenset(_extract_stems(" ".join(parts[1:]))[:1]),
    )


def _iter_assertions(line: str) -> Iterator[_Assertion]:
    """Yield each negated clause of `line`, and the clauses that precede a sentence's first negation."""
    for sentence in _SENTENCE.findall(line):
        if len(sentence) > _MAX_SENTENCE_CHARS or _TRANSIENT_STATEMENT.search(sentence):
            continue
        clauses = list(map(_parse_assertion, _CLAUSE_END.split(sentence)))
        first_negated_index = next((index for index, clause in enumerate(clauses) if clause.is_negated), None)
        yield from (clause for clause in clauses if clause.is_negated)
        yield from clauses[:first_negated_index]
        if first_negated_index is None and len(clauses) > 1:
            yield _parse_assertion(_SPEAKER_PREFIX.sub("", sentence))


def _iter_summary_assertions(summary: str) -> Iterator[_Assertion]:
    """Yield the assertions of `summary`, except list items under a negated heading such as "Do not:"."""
    is_forbidden = False
    for line in filter(str.strip, summary.split("\n")):
        is_heading = line.startswith("#") or line.rstrip("* ").endswith((":", "："))
        if is_heading or not _LIST_ITEM.match(line):
            is_forbidden = is_heading and bool(_NEGATION.search(line))
        if not is_forbidden:
            yield from _iter_assertions(line)


class _AssertionIndex:
    def __init__(self, assertions: Iterable[_Assertion]) -> None:
        self.assertions = [assertion for assertion in dict.fromkeys(assertions) if len(assertion.stems) > 1]
        self._indexes_by_stem: defaultdict[tuple[bool, str], list[int]] = defaultdict(list)
        for index, assertion in enumerate(self.assertions):
            for stem in assertion.stems:
                self._indexes_by_stem[assertion.is_negated, stem].append(index)

    def find_similar_assertions(self, assertion: _Assertion, *, is_negated: bool) -> list[_Assertion]:
        """Return the assertions with polarity `is_negated` and a majority stem overlap with `assertion`."""
        overlap_counts = Counter(
            index for stem in assertion.stems for index in self._indexes_by_stem[is_negated, stem]
        )
        similar = []
        for index, count in overlap_counts.items():
            if count > 1 and count >= _MIN_OVERLAP_FRACTION * len(assertion.stems):
                other = self.assertions[index]
                negated = assertion if assertion.is_negated else other
                min_count = max(
                    _MIN_NEGATED_OVERLAP_FRACTION * len(negated.stems),
                    _MIN_OVERLAP_FRACTION * len(other.stems),
                )
                has_negated_stems = negated.negated_stems <= assertion.stems & other.stems
                if count >= min_count and has_negated_stems and other.conditions == assertion.conditions:
                    similar.append(other)
        return similar


def find_contradictions(statements: Iterable[str], summary: str, source: str) -> list[Reversal]:
    """Return the `statements` that `summary` reverses. `source` is the full conversation in lowercase."""
    summary_index = _AssertionIndex(_iter_summary_assertions(summary))
    statements_by_assertion = {
        assertion: statement for statement in statements for assertion in _iter_assertions(statement)
    }
    user_index = _AssertionIndex(statements_by_assertion)
    reversals: dict[str, Reversal] = {}
    for assertion in user_index.assertions:
        # A list item may belong to a "Do not:" heading that is a separate statement.
        if not assertion.is_negated and _LIST_ITEM.match(statements_by_assertion[assertion]):
            continue
        for opposite in summary_index.find_similar_assertions(assertion, is_negated=not assertion.is_negated):
            # The user may have revised the statement, or the summary may quote another author.
            if not (
                user_index.find_similar_assertions(opposite, is_negated=opposite.is_negated)
                or _is_assertion_in_source(opposite, source)
            ):
                reversals.setdefault(
                    statements_by_assertion[assertion],
                    Reversal(statements_by_assertion[assertion], opposite.text),
                )
    return list(reversals.values())


def _is_assertion_in_source(assertion: _Assertion, source: str) -> bool:
    """Return whether `source` contains the words of `assertion` outside a clause that negates them."""
    pattern = r"\W+".join(re.findall(r"\w+", assertion.text.lower()))
    for match in re.finditer(pattern, source):
        prefix = source[max(0, match.start() - _NEGATION_LOOKBEHIND_CHARS) : match.start()]
        if assertion.is_negated or not _NEGATION.search(re.split(r"[\n.!?,;:。]", prefix)[-1]):
            return True
    return False
