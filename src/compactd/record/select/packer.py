"""Selects passages and their dependencies up to a `SizeBudget`."""

import heapq
from collections.abc import Iterable

from compactd.record import layout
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
from compactd.record.text.sentences import truncate_line
from compactd.record.text.tokens import SizeBudget, count_bytes, estimate_tokens

_REDUNDANCY_PENALTY = 0.95  # The fraction of its score that a passage loses if it adds no new word.
_REPEATED_SCORE_FACTOR = 0.01
_PASSAGE_OVERHEAD_BYTES = 20  # Added to each size, which favors fewer and longer passages.
_MIN_TRUNCATED_BYTES = 40
_LABEL_BYTES = 40
_MAX_GROUP_SIZE = 12
_MAX_CONSECUTIVE_MISSES = 30
_REQUEUE_RATIO = 0.9
# Sizes are estimates here, so the packer overfills slightly and rendering drops the excess.
_OVERFILL_RATIO = 1.03


class Packer:
    """Accumulates passage groups. Each `max_fraction` limits one call to that fraction of the budget."""

    def __init__(
        self, candidates: Candidates, scores: Scores, budget: SizeBudget, is_long_chat: bool
    ) -> None:
        self.groups: list[list[Candidate]] = []
        self.selected: set[Candidate] = set()
        self.truncated_texts: dict[Candidate, str] = {}
        self.covered_words: set[str] = set()
        self.budget = budget
        self._scores = scores
        # A new finding reuses most words of a task, whereas repeated words in a chat indicate redundancy.
        self._overlap_exponent = 2 if is_long_chat else 8
        overfilled = SizeBudget(budget.tokens * _OVERFILL_RATIO, budget.size * _OVERFILL_RATIO)
        self._available = overfilled.subtract_text(layout.TITLE)
        locations = ((section, item) for section, items in candidates.sections.items() for item in items)
        self._locations = {passage: location for location in locations for passage in location[1].passages}
        self._started: set[Item | Section] = set()

    def get_text(self, passage: Candidate) -> str:
        """Return the text that would be rendered for `passage`."""
        return self.truncated_texts.get(passage, passage.text)

    def truncate_passage(self, passage: Candidate, max_fraction: float) -> None:
        """Truncate the rendered text of `passage` to `max_fraction` of the budget, including its label."""
        max_bytes = max(_MIN_TRUNCATED_BYTES, int(self.budget.size * max_fraction) - _LABEL_BYTES)
        size = count_bytes(passage.text)
        if size > max_bytes:
            prefix = truncate_line(passage.text, max_bytes * len(passage.text) // size).rstrip("…")
            self.truncated_texts[passage] = f"{prefix}{layout.GAP} "

    def add_passages_atomically(self, passages: Iterable[Candidate], max_fraction: float) -> None:
        """Select `passages` as one group if their total size is within `max_fraction` of the budget."""
        self._add_passage_group(
            [passage for passage in passages if passage not in self.selected], max_fraction
        )

    def add_passages_in_order(self, passages: Iterable[Candidate], max_fraction: float) -> None:
        """Select `passages` in order up to `max_fraction` of the budget, skipping any that exceed it."""
        for passage in passages:
            if passage in self.selected:
                continue
            if min(max_fraction * self.budget.size, self._available.size) > len(self.get_text(passage)):
                max_fraction -= self._add_passage_group(self._build_dependency_group(passage), max_fraction)

    def add_leading_passages(self, passages: Iterable[Candidate], max_fraction: float) -> None:
        """Select the longest prefix of `passages` that is within `max_fraction` of the budget."""
        for passage in passages:
            max_fraction -= self._add_passage_group([passage], max_fraction)
            if passage not in self.selected:
                return

    def add_passages_by_score(self, passages: Iterable[Candidate], max_fraction: float) -> None:
        """Select standalone `passages` by descending score per byte, up to `max_fraction` of the budget."""
        queue = [
            (
                -self._scores.get(passage, 0) / (self._get_size_bytes(passage) + _PASSAGE_OVERHEAD_BYTES),
                index,
                passage,
            )
            for index, passage in enumerate(passages)
            if passage.is_standalone and passage not in self.selected
        ]
        heapq.heapify(queue)
        miss_count = 0
        while queue and miss_count < _MAX_CONSECUTIVE_MISSES:
            _, index, passage = heapq.heappop(queue)
            if passage in self.selected:
                continue
            group = self._build_dependency_group(passage)
            group_size = sum(map(self._get_size_bytes, group)) + _PASSAGE_OVERHEAD_BYTES
            density = sum(map(self._compute_marginal_score, group)) / group_size
            # The queue's keys are estimates, so a passage with a lower actual density is requeued.
            if queue and density < -queue[0][0] * _REQUEUE_RATIO:
                heapq.heappush(queue, (-density, index, passage))
            else:
                used_fraction = self._add_passage_group(group, max_fraction)
                max_fraction -= used_fraction
                miss_count = 0 if used_fraction else miss_count + 1

    def _add_passage_group(self, group: list[Candidate], max_fraction: float) -> float:
        """Select `group` if it is within `max_fraction` of the budget. Return the fraction used, or 0."""
        text = self._estimate_rendered_text(group)
        size = count_bytes(text)
        if not group or size > min(max_fraction * self.budget.size, self._available.size):
            return 0
        tokens = estimate_tokens(text)
        if tokens > min(max_fraction * self.budget.tokens, self._available.tokens):
            return 0
        self._available = SizeBudget(self._available.tokens - tokens, self._available.size - size)
        self.groups.append(group)
        self.selected.update(group)
        for passage in group:
            self._started.update(self._locations[passage])
            self.covered_words |= passage.words
        return max(size / self.budget.size, tokens / self.budget.tokens)

    def _build_dependency_group(self, passage: Candidate) -> list[Candidate]:
        """Return `passage` and its transitive dependencies that are not selected yet."""
        group = [passage]
        for member in group:
            if len(group) < _MAX_GROUP_SIZE:
                for dependency in member.dependencies:
                    if dependency not in self.selected and dependency not in group:
                        group.append(dependency)
        return group

    def _get_size_bytes(self, passage: Candidate) -> int:
        return count_bytes(self.truncated_texts.get(passage, passage.text))

    def _compute_marginal_score(self, passage: Candidate) -> float:
        """Return the score of `passage`, reduced by its overlap with `covered_words`."""
        score = self._scores.get(passage, 0)
        if passage.flags and PassageFlag.REPEATED in passage.flags:
            return score * _REPEATED_SCORE_FACTOR
        if passage.kind is TextKind.VALUE:
            return score
        overlap = len(passage.words & self.covered_words) / (len(passage.words) or 1)
        return score * (1 - _REDUNDANCY_PENALTY * overlap**self._overlap_exponent)

    def _estimate_rendered_text(self, group: list[Candidate]) -> str:
        """Return approximately what `group` adds to the record, including labels and headings."""
        text = "".join(map(self.get_text, group))
        for section, item in dict.fromkeys(map(self._locations.__getitem__, group)):
            if section not in self._started:
                text += f"\n\n{section}"
            has_label = isinstance(item, DialogueItem) and not item.message.is_intermediate
            text += "\nAssistant: " if has_label and item not in self._started else " - "
        return text
