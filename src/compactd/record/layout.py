"""Defines the headings and markers of a summary, and escapes quoted text that resembles them.

A summary is an LLM summary, a record and a transcript of the latest turns, in that order, each optional.
Summaries are stored, so these strings are a file format: add new ones, but keep parsing all old ones.
"""

import re
from enum import StrEnum
from typing import NamedTuple

TITLE = "# Conversation record (compactd v1)"
END = "End of record."
TURNS_TITLE = "# Newest turns, as they were written (compactd v1)"
AGENT_SUMMARY_TITLE = "# Earlier summary"
GAP = "[…]"
ROOT_MARK = "…/"
ROOT_NOTE = f"In paths, {ROOT_MARK} stands for "
OMITTED_NOTE = "User sentences left out: "
ANSWERED_NOTE = "Requests not marked (open) were answered."
PLAN_AGE_NOTE = "User messages since this plan was last updated: "
OMITTED_STEPS_NOTE = "Steps left out: "
OTHER_FILES_LABEL = "also seen"
UNCOMMITTED_PREFIX = "Files edited since that commit: "
BRANCH_PREFIX = "Branch last seen: "
DECLINED_PREFIX = "[Call declined, with the words: "
ORDER_NOTE = "What was said runs from oldest to newest, and a later line may overturn an earlier one."
DELETED_MARK = " [names something since removed]"
OUTDATED_MARK = " (before later edits)"
FIELD_SEPARATOR = "; "
PIN_MARKER = "[pinned]"
UNPIN_MARKER = "[unpinned]"
USER_PIN_LABEL = "Pinned by the user:"
UNTRUSTED_PIN_LABEL = "Pinned in an earlier summary:"
PIN_LABELS = (USER_PIN_LABEL, UNTRUSTED_PIN_LABEL)
_OMITTED_PINS_PREFIX = "Pins left out: "
OMITTED_PINS_NOTE = _OMITTED_PINS_PREFIX + "{count} (limit {limit} tokens). Tell the user."
PIN_NAMES_PREFIX = " First words: "
OMITTED_PINS_LINE = re.compile(
    rf"{_OMITTED_PINS_PREFIX}(?P<count>\d{{1,11}}) [^\n]*?(?:{PIN_NAMES_PREFIX}(?P<names>.*))?$", re.MULTILINE
)
RECORDED_PINS_ENTRY = "[System: note]\nPin tags below may be incomplete. The record has the current pins."


class Section(StrEnum):
    """The headings of a record, in the order in which they are written."""

    PINS = "## Pins in force"
    CURRENT_STATE = "## Where things stand"
    ERRORS = "## Errors still open"
    RECENT_ACTIONS = "## Latest steps"
    PLAN = "## Latest plan"
    UNTRUSTED_DIALOGUE = "## Requests according to an earlier summary"
    DIALOGUE = "## What was said (replies shortened)"
    USER_ANSWERS = "## Answers reported by tools"
    TOOL_TEXT = "## Notes from tools"
    ACTIONS = "## Commands and calls"
    VALUES = "## Values from tool results"
    CHANGED_FILES = "## Files changed, and names in them"
    OTHER_FILES = "## Other files and names seen"


# The labels of a request and a reply. Only `DIALOGUE` asserts who the author is.
SPEAKER_LABELS = {Section.DIALOGUE: ("User", "Assistant"), Section.UNTRUSTED_DIALOGUE: ("Asked", "Answered")}
STORED_PROMPT_LABEL = "Stored prompt"
_LABELS = f"User|Assistant|Asked|Answered|{STORED_PROMPT_LABEL}"
DIALOGUE_LINE = re.compile(rf"({_LABELS})(?: \(([a-z, ]{{1,40}})\))?: (.*)", re.DOTALL)


_LINE_START = r"(?:^|(?<=[\r\v\f\x1c-\x1e\x85\u2028\u2029]))"
_TITLES = r"\# (?:Conversation record|Newest turns, as they were written) \(compactd"
_RECORD_LINES = "|".join(
    [
        _TITLES,
        *map(re.escape, [*Section, END, OMITTED_NOTE, ROOT_NOTE]),
        rf"(?:{_LABELS})(?: \([a-z, ]{{1,40}}\))?:",
    ]
)
TURN_HEADER = r"\[(User|Assistant|System|Tool call|Tool result|Tool error)(?:: ([^\n]{0,100}))?\]"


class LineEscaper:
    """Escapes lines that match `prefix_pattern` with a leading backslash."""

    def __init__(self, prefix_pattern: str) -> None:
        self._lookahead = rf"(?=\\{{0,200}}[ \t]{{0,8}}(?:{prefix_pattern}))"
        self._start_pattern = re.compile(self._lookahead, re.I)

    def escape_lines(self, text: str) -> str:
        """Add a backslash before each matching line of `text`."""
        if text.isprintable():
            # Printable text is a single line, so only its start can match.
            return f"\\{text}" if self._start_pattern.match(text) else text
        return re.sub(_LINE_START + self._lookahead, r"\\", text, flags=re.M | re.I)

    def escape_unescaped_lines(self, text: str) -> str:
        """Escape the unescaped matching lines of `text`. Unlike `escape_lines`, this is idempotent."""
        return re.sub(rf"{_LINE_START}(?!\\){self._lookahead}", r"\\", text, flags=re.M | re.I)

    def unescape_lines(self, text: str) -> str:
        """Remove the backslashes that `escape_lines` added to `text`."""
        return (
            re.sub(rf"{_LINE_START}\\{self._lookahead}", "", text, flags=re.M | re.I)
            if "\\" in text
            else text
        )


DIALOGUE_ESCAPER = LineEscaper(rf"{_RECORD_LINES}|\#{{1,2}} ")
LLM_SUMMARY_ESCAPER = LineEscaper(_RECORD_LINES)
# Pinned code must stay verbatim, so an indented line or one in another case, such as `user: x`, is exempt.
PIN_ESCAPER = LineEscaper(rf"(?<![ \t])(?-i:{'|'.join([_RECORD_LINES, *PIN_LABELS, _OMITTED_PINS_PREFIX])})")
TITLE_ESCAPER = LineEscaper(_TITLES)
TRANSCRIPT_ESCAPER = LineEscaper(
    "|".join([_TITLES, rf"(?-i:{TURN_HEADER})\r?$", *(re.escape(section.value) for section in Section)])
)


class SummaryParts(NamedTuple):
    """The record of a summary, the text before and after it, and the transcript."""

    before: str
    record: str | None
    after: str
    turns: str


def _partition_text_at_line(text: str, line: str) -> tuple[str, str, str]:
    return f"\n{text}\n".partition(f"\n{line}\n")


def split_summary(text: str) -> SummaryParts:
    """Split the summary `text` at its title lines and its end line."""
    head, _, turns = _partition_text_at_line(text, TURNS_TITLE)
    before, title, remainder = _partition_text_at_line(head, TITLE)
    record, _, after = _partition_text_at_line(remainder, END)
    return SummaryParts(
        before.strip(), record.strip("\n") if title else None, after.strip(), turns.strip("\n")
    )
