"""The output of the select stage. Rendering only reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from compactd.record.models.candidates import Candidate


@dataclass(frozen=True)
class Selection:
    """The passages to render."""

    groups: list[list[Candidate]]  # Each is a passage with its dependencies, in descending priority.
    truncated_texts: Mapping[Candidate, str] = field(default_factory=dict)  # For passages that are too long.

    @cached_property
    def passages(self) -> frozenset[Candidate]:
        """The passages of all groups."""
        return frozenset(chain.from_iterable(self.groups))

    def get_text(self, passage: Candidate) -> str:
        """Return the text to render for `passage`."""
        return self.truncated_texts.get(passage, passage.text)
