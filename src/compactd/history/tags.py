"""Finds the regions of a text that an agent CLI wrapped in tags, in one pass over the text."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from compactd.history.framing import frame_summary

SUMMARY_TAG = "conversation_summary"
_SUMMARY_PREFACE = frame_summary("").partition(f"<{SUMMARY_TAG}>")[0]
INSTRUCTION_TAG = "pinned_instruction"
AGENTS_MD_HEADING = "# AGENTS.md instructions"
_MAX_HEADING_DISTANCE_CHARS = 2000

_OUTPUT_TAGS = (
    r"(?:bash|local-command)-std(?:out|err)|user_shell_command|tool_(?:result|response|output)"
    r"|function_results?"
)
# These contain files, terminal output or another agent's text.
_ATTACHMENT_TAGS = (
    r"ide_[a-z_]+|[a-z]+[-_]notification|agent_message_board_notification|environment_details|additional_data"
    r"|attached_files|file_content|open_and_recently_viewed_files|teammate-message|external_\w{1,40}"
)
_CONTEXT_TAGS = (
    r"system[-_](?:reminder|message)|local-command-[a-z]+|command-(?:message|contents)|[a-z-]+-hook"
    r"|(?:environment|session|codex_internal|goal)_context|turn_aborted|collaboration_mode|INSTRUCTIONS"
    r"|permissions instructions|skill(?:_content)?|user_(?:instructions|action)"
    rf"|recommended_plugins|hook_prompt|{INSTRUCTION_TAG}"
)
_TAG = re.compile(
    rf"<(?P<slash>/)?(?P<name>(?P<external>(?P<output>{_OUTPUT_TAGS})|{_ATTACHMENT_TAGS})|{_CONTEXT_TAGS}"
    rf"|{SUMMARY_TAG})(?(slash)|(?: [^<>\n]{{0,300}})?)>"
)
# Claude Code also puts files and task reports into reminders.
_EXTERNAL_REMINDER = re.compile(
    r"\n?(?:Result of calling the \w+ tool|Note: [^\n]{1,400}? (?:was modified|changed on disk)"
    r"|The user selected the lines|<new-diagnostics>|<task-notification>)"
)


class TaggedRegion(NamedTuple):
    """The offsets of a tagged region, including its tags and any heading that belongs to them."""

    start: int
    end: int
    tag: str
    is_external: bool = False
    """Whether the content originates outside the agent CLI, and so may contain forged tags."""
    is_tool_output: bool = False
    is_closed: bool = True


def find_tagged_regions(text: str) -> Iterator[TaggedRegion]:
    """Yield the outermost regions of `text` in order. Only a summary or a leading tag may be unclosed."""
    return _TagIndex(text).find_regions() if "<" in text else iter(())


class _TagIndex:
    """An index of the offsets of all recognized tags, built in one scan of the text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._opening_tags: list[re.Match[str]] = []
        self._opening_offsets: dict[str, list[int]] = defaultdict(list)
        self._block_offsets: dict[str, list[int]] = defaultdict(list)
        self._closing_ends: dict[str, list[int]] = defaultdict(list)
        self._external_offsets: list[int] = []
        for tag in _TAG.finditer(text):
            name = tag["name"]
            start, end = tag.span()
            if tag["slash"]:
                self._closing_ends[name].append(end)
                continue
            self._opening_tags.append(tag)
            self._opening_offsets[name].append(start)
            if text.endswith("\n", 0, start) or text.startswith("\n", end):
                self._block_offsets[name].append(start)
            if name == SUMMARY_TAG or self._is_external_tag(tag):
                self._external_offsets.append(start)

    def find_regions(self) -> Iterator[TaggedRegion]:
        region: TaggedRegion | None = None
        text_start = len(self._text) - len(self._text.lstrip())
        for tag in self._opening_tags:
            if region and tag.start() < region.end:
                # The closing tag that ends `region` may be forged inside this later external region.
                if (
                    tag["external"]
                    and region.tag != SUMMARY_TAG
                    and self._get_last_closing_offset(tag) > region.end
                ):
                    region = region._replace(end=self._get_last_closing_offset(tag), is_external=True)
            elif next_region := self._parse_region(tag, region.end if region else 0, text_start):
                if region:
                    yield region
                region = next_region
        if region:
            yield region

    def _parse_region(self, tag: re.Match[str], min_start: int, text_start: int) -> TaggedRegion | None:
        text = self._text
        name = tag["name"]
        start = tag.start()
        closing_ends = self._closing_ends[name]
        first_end = self._find_next_offset(closing_ends, tag.end() + 1)
        is_closed = first_end <= len(text)
        if name == SUMMARY_TAG:
            if not text.endswith(_SUMMARY_PREFACE, min_start, start) or not text.startswith("\n", tag.end()):
                return None
            return TaggedRegion(start - len(_SUMMARY_PREFACE), min(first_end, len(text)), name)
        if name == "INSTRUCTIONS":
            # Users also type this tag. It counts as injected only after the AGENTS.md heading.
            start = text.rfind(AGENTS_MD_HEADING, max(min_start, start - _MAX_HEADING_DISTANCE_CHARS), start)
        if start < 0 or not (is_closed or tag.start() == text_start):
            return None
        is_external = self._is_external_tag(tag)
        if not is_closed:
            end = len(text)
        elif is_external:
            end = closing_ends[-1]
        else:
            # The content may mention its own closing tag, so take the last one before the next region.
            offsets = self._block_offsets if text.startswith("\n", tag.end()) else self._opening_offsets
            limit = min(
                self._find_next_offset(offsets[name], first_end),
                self._find_next_offset(self._external_offsets, first_end),
            )
            end = closing_ends[bisect_left(closing_ends, limit + 1) - 1]
        return TaggedRegion(start, end, name, is_external, bool(tag["output"]), is_closed)

    def _is_external_tag(self, tag: re.Match[str]) -> bool:
        return bool(tag["external"] or _EXTERNAL_REMINDER.match(self._text, tag.end()))

    def _get_last_closing_offset(self, tag: re.Match[str]) -> int:
        closing_ends = self._closing_ends[tag["name"]]
        return closing_ends[-1] if closing_ends else 0

    def _find_next_offset(self, offsets: list[int], min_offset: int) -> int:
        """Return the first of `offsets` that is at least `min_offset`, or an offset past the text's end."""
        index = bisect_left(offsets, min_offset)
        return offsets[index] if index < len(offsets) else len(self._text) + 1
