"""The scoring stage: estimates the probability that a passage answers a question after compaction.

The model is a logistic regression on cheap features. benchmarks/fit_record.py fits its weights.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import chain, pairwise
from math import exp, log, log1p
from operator import mul

import msgspec

from compactd.record.layout import Section
from compactd.record.models.candidates import (
    Candidate,
    Candidates,
    DialogueItem,
    Item,
    PassageFlag,
    Scores,
    TextKind,
)
from compactd.record.models.facts import CallPurpose, ConversationFacts, DialogueMessage
from compactd.record.text import lexicon
from compactd.record.text.tokens import count_bytes

Features = dict[str, float]
Weights = dict[str, dict[str, float]]

_SUBSTRING_FEATURES = {"`": "backticks", "/": "path", "](": "link", '"': "quote", "(": "brackets"}
_PATTERN_FEATURES = {"number": re.compile("[0-9]"), "proper name": re.compile(" (?<=[a-z] )[A-Z][a-z]")}
_SENTENCE_PREFIX = re.compile(
    r"\W{0,5}(?:(?P<report>(?:I(?:['’]ve| have)? )?\w{2,20}ed\b)"
    r"|(?P<diagnosis>(?:So |The |the |real |actual |[Rr]oot ){1,3}(?:issue|problem|bug|cause|fix|reason)\b)"
    r"|(?P<speculation>(?:If|Wait|But|Maybe|Now|Actually)\b))"
)
# The training labels reflect neither staleness nor redundancy, so these are added to the fitted weights.
_PENALTIES: dict[str, float] = {
    "code before edits": -1.25,
    "mentions deleted name": -1.25,
    "objection follows": -1.0,
    "answer follows": -0.5,
    CallPurpose.OTHER: -0.8,
}
_ID = re.compile(r"[0-9][0-9a-f]{5}|#[0-9]")
_LAST_CHAR_FEATURES = {"?": "question", "？": "question", "!": "exclamation"}
_SUCCESSOR_FEATURES = {
    name: f"after {name}" for name in ("finding", "problem", "uncertainty", "intent", "list item")
}
_ID_FIELD = re.compile(r"(?:ids?|number|url|title)=", re.IGNORECASE)

_MIN_LOG_ODDS = -30  # Prevents an overflow in `exp`.
_FULL_WEIGHT_BYTES = 60
# The fitted weights depend on the following values, so refit them after a change.
_RARITY_SCALE = 1000
_MIN_RECURRING_LIMIT = 4
_PASSAGES_PER_RECURRENCE = 25
_LATEST_PASSAGE_COUNT = 15
_LATEST_ITEM_COUNT = 3
_MIN_USER_WORD_OVERLAP = 3
_MAX_SINGLE_TASK_REQUESTS = 2
_AGE_UNIT_PASSAGES = 10
_MAX_HEADING_CHARS = 60
_SHORT_PASSAGE_BYTES = 35
_MAX_LENGTH_BYTES = 400
_LENGTH_UNIT_BYTES = 80
_LENGTH_SMOOTHING = 0.05


@cache
def load_default_weights() -> Weights:
    """Return the weights by group: "all", each text kind, and each conversation kind."""
    return msgspec.json.decode(files(__package__).joinpath("weights.json").read_bytes(), type=Weights)


def score_candidates(facts: ConversationFacts, candidates: Candidates, weights: Weights) -> Scores:
    """Return the logistic regression score under `weights` of each standalone passage in `candidates`."""

    @cache
    def sum_weights(groups: tuple[str, ...]) -> dict[str, float]:
        total: dict[str, float] = defaultdict(float, _PENALTIES)
        for name, weight in chain.from_iterable(weights.get(group, {}).items() for group in groups):
            total[name] += weight
        return total

    scores = {}
    for passage, features, groups in compute_features(facts, candidates):
        log_odds = sum(map(mul, map(sum_weights(groups).__getitem__, features), features.values()))
        scores[passage] = 1 / (1 + exp(-max(log_odds, _MIN_LOG_ODDS)))
    return scores


def find_top_scoring_passage(passages: list[Candidate], scores: Scores) -> Candidate:
    """Return the highest-scoring of `passages`, discounting those shorter than `_FULL_WEIGHT_BYTES`."""
    return max(
        passages,
        key=lambda passage: scores.get(passage, 0) * min(count_bytes(passage.text), _FULL_WEIGHT_BYTES),
    )


def compute_features(
    facts: ConversationFacts, candidates: Candidates
) -> Iterator[tuple[Candidate, Features, tuple[str, ...]]]:
    """Yield each standalone passage with its features and the names of its weight groups."""
    dialogue, sections = candidates.dialogue, candidates.sections
    tool_texts, values = sections[Section.TOOL_TEXT], sections[Section.VALUES]
    actions = sections[Section.ACTIONS] + sections[Section.ERRORS]
    dialogue_passages = [passage for item in dialogue for passage in item.passages]
    tool_passages = [passage for item in (*tool_texts, *actions, *values) for passage in item.passages]
    word_counts = Counter(chain.from_iterable(passage.words for passage in dialogue_passages + tool_passages))
    # A sum of integers is independent of set order, so the result is the same in every process.
    rarity_by_count = {count: int(_RARITY_SCALE / count**0.5) for count in set(word_counts.values())}
    rarity = dict(zip(word_counts, map(rarity_by_count.__getitem__, word_counts.values()), strict=True))
    max_recurring_count = max(_MIN_RECURRING_LIMIT, len(dialogue_passages) // _PASSAGES_PER_RECURRENCE)
    recurring_words = {word for word, count in word_counts.items() if 1 < count <= max_recurring_count}
    typed_passages = [passage for passage in dialogue_passages if passage.kind is TextKind.TYPED]
    user_words = recurring_words & _collect_words(typed_passages)
    later_words: set[str] = set()
    topics = {
        "words of the user": user_words,
        "words of the latest turns": recurring_words
        & _collect_words(dialogue_passages[-_LATEST_PASSAGE_COUNT:]),
        "words of later messages": later_words,
    }
    conversation_kind = _classify_conversation(facts)
    is_chat = facts.is_chat
    turn_features = {} if is_chat else dict(_compute_turn_features(facts))
    for items in (dialogue, tool_texts, actions, values):
        for item, passage_features in _compute_position_features(items, turn_features):
            # An object whose ID or name the user gave is the subject of the conversation.
            is_named_by_user = items is values and any(
                len(passage.words & user_words) >= _MIN_USER_WORD_OVERLAP for passage in passage_features
            )
            previous_features: Features = {}
            for passage, features in passage_features.items():
                if is_named_by_user:
                    features["named by the user"] = 1
                word_count = len(passage.words) or 1
                shared_words = passage.words & recurring_words
                features["rare words"] = (
                    sum(map(rarity.__getitem__, passage.words)) / word_count / _RARITY_SCALE
                )
                features["recurring words"] = len(shared_words) / word_count
                for name, topic_words in topics.items():
                    if overlap := len(shared_words & topic_words):
                        features[name] = overlap / word_count
                _add_text_features(features, passage)
                for name, successor_name in _SUCCESSOR_FEATURES.items():
                    if name in previous_features:
                        features[successor_name] = 1
                previous_features = features
                if is_chat and passage.kind is not TextKind.PASTED:
                    # In a chat, both speakers use the same weights.
                    yield passage, features, ("all", conversation_kind)
                else:
                    yield passage, features, ("all", conversation_kind, passage.kind)
            if items is dialogue:
                for passage in item.passages:
                    later_words |= passage.words


def _collect_words(passages: list[Candidate]) -> set[str]:
    return set().union(*[passage.words for passage in passages])


def _classify_conversation(facts: ConversationFacts) -> str:
    if facts.is_chat:
        return "chat"
    request_count = sum(message.is_from_user for message in facts.dialogue)
    return "one task" if request_count <= _MAX_SINGLE_TASK_REQUESTS else "tasks"


def _compute_turn_features(facts: ConversationFacts) -> Iterator[tuple[DialogueMessage, Features]]:
    """Yield each message with the features of its turn, which extends from one request to the next."""
    sentinel = DialogueMessage(True, "", call_count=facts.tools.call_count, edit_count=facts.files.edit_count)
    messages = [*facts.dialogue, sentinel]
    turn_starts = [index for index, message in enumerate(messages) if message.is_from_user or not index]
    for start, end in pairwise(turn_starts):
        turn_features = {
            "calls in the turn": log1p(messages[end].call_count - messages[start].call_count) / 2
        }
        if messages[end].edit_count > messages[start].edit_count:
            turn_features["edits in the turn"] = 1
        for index, message in enumerate(messages[start:end], start):
            features = {**turn_features, "messages left in the turn": log1p(end - index)}
            if message.is_intermediate and not messages[end - 1].is_intermediate:
                features["answer follows"] = 1
            if message.is_intermediate and messages[index + 1].edit_count > message.edit_count:
                features["edit follows"] = 1
            yield message, features


def _compute_position_features(
    items: Sequence[Item], turn_features: dict[DialogueMessage, Features]
) -> Iterator[tuple[Item, dict[Candidate, Features]]]:
    """Yield `items` in reverse order, each with new feature dicts for its standalone passages."""
    remaining_count = total_count = sum(len(item.passages) for item in items)
    later_request_count = 0
    last_items = set(items[-_LATEST_ITEM_COUNT:])
    for item in reversed(items):
        message = item.message if isinstance(item, DialogueItem) else None
        if item.passages:
            item_features: Features = {
                "bias": 1,
                "message length": log1p(len(item.passages)),
                "later requests": log1p(later_request_count),
            }
            if message:
                item_features.update(turn_features.get(message, ()))
                if message.is_carried_over:
                    item_features["carried over"] = 1
            if item in last_items:
                item_features["in the last messages"] = 1
            if item is items[0]:
                item_features["in the first message"] = 1
            remaining_count -= len(item.passages)
            yield item, _compute_passage_features(item, item_features, remaining_count, total_count)
        if message and message.is_from_user:
            later_request_count += 1


def _compute_passage_features(
    item: Item, item_features: Features, offset: int, total_count: int
) -> dict[Candidate, Features]:
    """Return the features of the standalone passages of `item`, which starts at `offset` of `total_count`."""
    passage_features: dict[Candidate, Features] = {}
    inherited_features = item_features
    for index, passage in enumerate(item.passages):
        if passage.is_standalone:
            features = inherited_features | passage.features
            if passage.flags:
                # Sorting makes the floating-point sum independent of set order.
                for flag in sorted(passage.flags):
                    features[flag] = 1
            distance_to_end = total_count - offset - index
            features["age"] = log1p(distance_to_end / _AGE_UNIT_PASSAGES)
            features["relative position"] = distance_to_end / total_count
            features["depth"] = log1p(len(passage_features))
            if index == 0:
                features["opens the message"] = 1
            if passage.dependencies:
                features["has dependencies"] = 1
            if passage is item.passages[-1]:
                features["ends the message"] = 1
            passage_features[passage] = features
        if passage.flags and PassageFlag.LEAD_IN in passage.flags and len(passage.text) < _MAX_HEADING_CHARS:
            groups = lexicon.find_keyword_groups(passage.text, passage.words)
            inherited_features = item_features | {f"under {group}": 1 for group in groups}
    return passage_features


def _add_text_features(features: Features, passage: Candidate) -> None:
    text = passage.text.rstrip()
    size = count_bytes(text)
    features["length"] = log(min(size, _MAX_LENGTH_BYTES) / _LENGTH_UNIT_BYTES + _LENGTH_SMOOTHING)
    if size < _SHORT_PASSAGE_BYTES:
        features["short"] = 1
    for group in lexicon.find_keyword_groups(text, passage.words):
        features[group] = 1
    for substring, name in _SUBSTRING_FEATURES.items():
        if substring in text:
            features[name] = 1
    for name, pattern in _PATTERN_FEATURES.items():
        if pattern.search(text):
            features[name] = 1
    if prefix := _SENTENCE_PREFIX.match(text):
        features[f"opens as a {prefix.lastgroup}"] = 1
    if "number" in features and _ID.search(text):
        features["id"] = 1
    if last_char_feature := _LAST_CHAR_FEATURES.get(text[-1:]):
        features[last_char_feature] = 1
    if "=" in text and passage.kind is TextKind.VALUE and _ID_FIELD.search(text):
        features["id field"] = 1
