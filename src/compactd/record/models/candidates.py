"""The output of the candidates stage: all selectable passages. Later stages only read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from compactd.record.layout import Section
from compactd.record.models.facts import Action, DialogueMessage


class TextKind(StrEnum):
    """The origin of a passage. A value is also the name of a weight group in weights.json."""

    TYPED = "typed"
    PASTED = "pasted"
    REPLY = "reply"
    INTERMEDIATE = "intermediate"
    TOOL_TEXT = "tool text"
    ACTION = "action"
    VALUE = "value"
    LIST_ENTRY = "list entry"


class PassageFlag(StrEnum):
    """A property of a passage that code branches on. Scoring uses its value as a binary feature."""

    # Text structure
    CODE = "code"
    LEAD_IN = "lead-in"  # Ends in a colon and introduces the next passage.
    LIST_ITEM = "list item"
    ROW = "row"  # A table row, or one of many objects in a JSON result.
    REPEATED = "repeated"  # The same text occurs later in the dialogue.
    # User text
    DOCUMENT = "document"  # Prose in a pasted document.
    STRICT_RULE = "strict rule"
    RETRACTION = "retraction"
    CONTINUATION = "continuation"  # The optional remainder of a long answer that a tool reported.
    # Assistant text
    ANNOUNCEMENT = "announcement"  # Announces the next tool call.
    DECLINED = "declined"  # Marks the position of a tool call that the user declined.
    # Tool activity
    COMMIT = "commit"
    CHECK = "check"
    CHANGE = "change"
    EDIT = "edit"  # Quotes the changed lines of a file.
    CURRENT_PLAN = "current plan"
    DEFINITION = "definition"
    STATE_FIELD = "state field"  # A JSON field such as "status=shipped".


@dataclass(slots=True, eq=False)
class Candidate:
    """A selectable passage: a sentence, a list item or a code block, with its trailing whitespace."""

    text: str
    kind: TextKind
    flags: frozenset[PassageFlag] = frozenset()  # Most passages have none, and share this default.
    features: dict[str, float] = field(default_factory=dict)  # Regression inputs. Only scoring reads them.
    dependencies: list["Candidate"] = field(default_factory=list)  # Selected together with this passage.
    is_standalone: bool = True  # If false, the passage is unscored, and mostly selected as a dependency.
    words: frozenset[str] = frozenset()


@dataclass(slots=True, eq=False)
class Item:
    """An entry of a section. In a list section, the first passage is the subject of the others."""

    passages: list[Candidate]


@dataclass(slots=True, eq=False)
class DialogueItem(Item):
    """The passages of `message`. The list is empty if `message` is outside the lookback window."""

    message: DialogueMessage
    is_long: bool = False  # The message is probably a pasted document.


@dataclass(frozen=True, slots=True)
class Candidates:
    """The items of every section, ordered from oldest to latest."""

    sections: Mapping[Section, list[Item]]
    dialogue: list[DialogueItem]  # The items of both dialogue sections, in conversation order.
    actions: list[Action]  # The actions that no later call superseded.
    path_root: str  # The directory that `ROOT_MARK` replaces in paths, or "".
    unsegmented_sentences: set[str]  # User sentences that may have no passage.

    def get_passages(self, *sections: Section) -> list[Candidate]:
        """Return the passages of `sections`, in order."""
        items = (item for section in sections for item in self.sections[section])
        return [passage for item in items for passage in item.passages]


# The output of the scoring stage: a probability for each standalone passage.
Scores = Mapping[Candidate, float]
