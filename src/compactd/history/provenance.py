"""Splits messages into spans, each labelled with its source: user, agent CLI, tool or model.

A label is derived from structure that the labelled text does not control: the role, the block type, the
call of a tool result, and the header or tag that the agent CLI wrote before the text. Tool output is never
searched for markers, so it cannot obtain a more trusted label.
"""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from compactd.history import injected_text
from compactd.history.framing import find_summary_frame, parse_summary_frame
from compactd.history.messages import Json, extract_text, get_blocks, is_tool_call, is_tool_result
from compactd.history.tags import INSTRUCTION_TAG, SUMMARY_TAG, TaggedRegion, find_tagged_regions

PINNED_OUTPUT_TAG = "tool_result"
"""The tag in which compactd wraps pinned tool output."""
WORKING_SET_TITLE = "# Working set (compactd v1)"
"""The first line in that tag if it contains the working set, which is replaced and never pinned."""

_WRAPPER_TAG = re.compile(rf"<(?=/?(?:{PINNED_OUTPUT_TAG}|{INSTRUCTION_TAG}|{SUMMARY_TAG}))", re.IGNORECASE)
_SKILL_TOOLS = ("Skill", "skill")
_SKILL_HEADING = "Base directory for this skill: "
_MAX_SKILL_HEADING_OFFSET = 500
# Agent CLIs that do not use `tool_result` blocks start the user message with one of these headers.
_RESULT_HEADER = re.compile(
    r"\s*+(?:\[(?P<tool>\w{1,60})(?: (?:for|to|in) (?:'(?P<subject>.{0,2000}?)'[^\n]{0,200}?|.*?))?\] Result:"
    r"|EXECUTION RESULT of \[|\[ERROR\] You did not use a tool"
    r"|(?:Observation: )?(?=<returncode>)|(?=The last command <command>)"
    r"|(?P<ambiguous>(?:OBSERVATION|Observation):\r?\n|(?=<exception>.*?</exception>\s*<returncode>)"
    r"|(?P<aider>(?=Applied edit to \S+\r?\n|Test Script: |The LLM did not conform to the edit format))))",
    re.DOTALL,
)
_AIDER_BANNER = re.compile(r"\s*Aider v\d")
# aider prints one of these lines after the output, so the last match is never part of the output.
_AIDER_TRAILER = re.compile(r"\n(?:\d+ prompt tokens, \d+ completion tokens|Only \d+ reflections allowed).*")
_COMPLETION_FEEDBACK = re.compile(r"\s*+(?:[^\n<]*\n)?(<(feedback|user_message)>(.+)</\2>)", re.DOTALL)
_CODE_FENCE = re.compile(r"```+|^~~~+", re.MULTILINE)
# Match only the exact agent CLI wording, since users also start messages with "Here is a summary".
_AGENT_SUMMARY = re.compile(
    r"\s*(?:This session is being continued from a previous conversation"
    r"|Another language model started to solve this problem"
    r"|The conversation history before this point was compacted"
    r"|I spoke to you previously about a number of things\."
    r"|Here is a summary of the conversation to date:|<state_snapshot>|\[CONTEXT COMPACTION)"
)


class Source(Enum):
    """The author of a span."""

    USER = auto()
    AGENT = auto()
    TOOL = auto()
    MODEL = auto()


class SpanKind(Enum):
    """The content category of a `Span`."""

    BLOCK = auto()
    """A block other than text. The span's `text` is empty."""
    TEXT = auto()
    """Text of the user, of the model or of a system message."""
    TEXT_RESULT = auto()
    """A tool result that was sent as user text, with its header."""
    CONTEXT = auto()
    """A tagged region before the user's text, or without any."""
    APPENDED_CONTEXT = auto()
    """A tagged region after the user's text. It could also be the end of a paste."""
    NOTICE = auto()
    """Any other text that the agent CLI inserted or that is tagged as such. It is never pinned."""
    SKILL = auto()
    STORED_PROMPT = auto()
    SUMMARY = auto()
    """The content of a compactd summary frame."""
    AGENT_SUMMARY = auto()


class TextResult(NamedTuple):
    """The parts of a `TEXT_RESULT` span. `tool` and `subject` are empty if the header does not name them."""

    tool: str
    subject: str
    output: str


class Span(NamedTuple):
    """A text range or content block with a single `source`. `block` is the block in which it starts."""

    source: Source
    kind: SpanKind
    block: Json
    text: str = ""


_LabelledText = tuple[Source, SpanKind, str]


def escape_wrapper_tags(text: str) -> str:
    """Return `text` with the tags that compactd writes escaped, so that it cannot open or close one."""
    return _WRAPPER_TAG.sub(r"<\\", text)


def wrap_tool_output(text: str) -> str:
    """Return `text` in the tag that marks tool output inside a user message. `text` cannot close the tag."""
    return f"<{PINNED_OUTPUT_TAG}>\n{escape_wrapper_tags(text)}\n</{PINNED_OUTPUT_TAG}>"


def is_working_set(text: str) -> bool:
    """Return whether `text` starts like a working set in its tool output tag."""
    return text.lstrip().startswith(f"<{PINNED_OUTPUT_TAG}>\n{WORKING_SET_TITLE}\n")


def parse_text_result(text: str) -> TextResult | None:
    """Parse `text` as a tool result. Return `None` if it does not start with a result header."""
    if not (header := _RESULT_HEADER.match(text)):
        return None
    output = text[header.end() :]
    if header["aider"] is not None:
        output = _AIDER_TRAILER.sub("", output)
    return TextResult(header["tool"] or "", header["subject"] or "", output.strip())


def parse_spans(messages: Iterable[Json], *, has_history: bool = False) -> Iterator[tuple[Json, list[Span]]]:
    """Yield each message with its spans. Set `has_history` if `messages` continue a conversation."""
    parser = SpanParser(has_history=has_history)
    return ((message, parser.parse_message(message)) for message in messages)


class SpanParser:
    """A stateful parser that splits the consecutive messages of one conversation into `Span` values."""

    def __init__(self, *, has_history: bool = False) -> None:
        self._has_history = self._has_reply = has_history
        self._is_aider = False
        self._reply_has_command = has_history  # An earlier reply may have contained a command.
        self._skill_call_ids: set[object] = set()
        self._expected_prompt: SpanKind | None = None  # Set after a skill call or a slash command.

    def parse_message(self, message: Json) -> list[Span]:
        """Return the spans of `message`, which must be the next message of the conversation."""
        role = message["role"]
        blocks = get_blocks(message)
        if role == "user":
            spans = list(self._parse_user_blocks(blocks))
            self._has_history = True
            return spans
        if role == "assistant":
            self._has_history = self._has_reply = True
            self._reply_has_command = "<command>" in extract_text(blocks)
            self._expected_prompt = None
            self._skill_call_ids = {
                block.get("id")
                for block in blocks
                if block.get("name") in _SKILL_TOOLS and is_tool_call(block)
            }
        source = Source.MODEL if role == "assistant" else Source.AGENT
        return [
            Span(source, SpanKind.TEXT, block, block["text"])
            if block["type"] == "text"
            else self._parse_block(block, source)
            for block in blocks
        ]

    def _parse_block(self, block: Json, source: Source) -> Span:
        if not is_tool_result(block):
            return Span(source, SpanKind.BLOCK, block)
        if block.get("tool_use_id") in self._skill_call_ids and not block.get("is_error"):
            text = extract_text(block.get("content")).rstrip()
            if not text.startswith("Launching skill"):
                return Span(Source.TOOL, SpanKind.SKILL, block, text)
            self._expected_prompt = SpanKind.SKILL
        return Span(Source.TOOL, SpanKind.BLOCK, block)

    def _parse_user_blocks(self, blocks: list[Json]) -> Iterator[Span]:
        for index, block in enumerate(blocks):
            if block["type"] != "text":
                yield self._parse_block(block, Source.USER)
                continue
            header = _RESULT_HEADER.match(block["text"])
            if header and (self._has_history or header["ambiguous"] is None):
                # Nothing marks the end of the output, which may continue in any later block.
                text_blocks = [block for block in blocks[index:] if block["type"] == "text"]
                other_blocks = [block for block in blocks[index:] if block["type"] != "text"]
                yield from self._parse_text_result(header, text_blocks)
                yield from (self._parse_block(block, Source.TOOL) for block in other_blocks)
                return
            for source, kind, text in self._parse_text(block["text"]):
                yield Span(source, kind, block, text)

    def _parse_text_result(self, header: re.Match[str], blocks: list[Json]) -> Iterator[Span]:
        texts = [block["text"] for block in blocks]
        output_index = 0 if texts[0][header.end() :].strip() else 1
        has_details = len(texts) > output_index + 1 and texts[-1].startswith("<environment_details>")
        details = texts.pop() if has_details else ""
        user_text = ""
        if header["tool"] == "attempt_completion":
            # In Cline, this result contains user feedback, after the output of the call's command if any.
            first_index = output_index + self._reply_has_command
            for index in range(first_index, len(texts)):
                if feedback := _COMPLETION_FEEDBACK.match(texts[index], 0 if index else header.end()):
                    user_text = injected_text.strip_tagged_regions(feedback[3])
                    texts[index] = texts[index][: feedback.start(1)] + texts[index][feedback.end(1) :]
                    break
        result_text = "\n".join(texts)
        if self._is_aider and header["aider"] is not None:
            end = max((trailer.end() for trailer in _AIDER_TRAILER.finditer(result_text)), default=None)
            if end:
                user_text = injected_text.strip_tagged_regions(result_text[end:])
                result_text = result_text[:end]
        yield Span(Source.TOOL, SpanKind.TEXT_RESULT, blocks[0], result_text)
        if user_text.strip():
            yield Span(Source.USER, SpanKind.TEXT, blocks[0], user_text)
        if details:
            yield Span(Source.AGENT, SpanKind.NOTICE, blocks[-1], details)

    def _parse_text(self, text: str) -> Iterator[_LabelledText]:
        self._is_aider |= _AIDER_BANNER.match(text) is not None
        if not self._has_reply and _is_pinned_output(text):
            yield Source.TOOL, SpanKind.NOTICE if is_working_set(text) else SpanKind.CONTEXT, text
            return
        if injected_text.is_untagged_notice(text):
            yield Source.AGENT, SpanKind.NOTICE, text
            yield from _find_summaries(text)
            return
        if text.startswith(_SKILL_HEADING) or (self._expected_prompt is SpanKind.SKILL and _is_prose(text)):
            self._expected_prompt = None
            yield Source.AGENT, SpanKind.SKILL, text
            return
        # Agent CLIs join messages, so a summary frame may separate two of them.
        start = 0
        regions: list[TaggedRegion] = []
        for region in find_tagged_regions(text):
            if region.tag == SUMMARY_TAG:
                yield from self._parse_segment(text, start, region.start, regions)
                yield from _find_summaries(text[region.start : region.end])
                start = region.end
                regions = []
            else:
                regions.append(region)
        yield from self._parse_segment(text, start, len(text), regions)

    def _parse_segment(
        self, text: str, start: int, end: int, regions: list[TaggedRegion]
    ) -> Iterator[_LabelledText]:
        """Yield the `regions` of `text[start:end]`, then the text between them as one span."""
        gaps = []
        for region in regions:
            gaps.append(text[start : region.start])
            start = region.end
        gaps.append(text[start:end])
        untagged = "".join(gaps)
        if regions:
            yield from _label_regions(text, regions, gaps)
        if _AGENT_SUMMARY.match(untagged):
            yield Source.AGENT, SpanKind.AGENT_SUMMARY, untagged
        elif _has_stored_prompt_command(regions, gaps):
            self._expected_prompt = SpanKind.STORED_PROMPT
            yield Source.USER, SpanKind.TEXT, injected_text.format_slash_command(untagged)
        elif injected_text.contains_only_notices(untagged, has_tags=bool(regions)):
            if untagged.strip():
                yield Source.AGENT, SpanKind.NOTICE, untagged
        else:
            prompt_start = untagged.find(_SKILL_HEADING, 0, _MAX_SKILL_HEADING_OFFSET)
            if prompt_start < 0:
                prompt_start = 0 if self._expected_prompt else len(untagged)
            self._expected_prompt = None
            if prompt_start:
                yield Source.USER, SpanKind.TEXT, untagged[:prompt_start]
            if prompt_start < len(untagged):
                yield Source.AGENT, SpanKind.STORED_PROMPT, untagged[prompt_start:]


def _label_regions(text: str, regions: list[TaggedRegion], gaps: list[str]) -> Iterator[_LabelledText]:
    """Yield the source, kind and text of each of `regions`. `gaps[i]` is the text before `regions[i]`."""
    user_text_indexes = [index for index, gap in enumerate(gaps) if injected_text.strip_notices(gap)]
    has_open_fence = len(_CODE_FENCE.findall("".join(gaps))) % 2 == 1
    for index, region in enumerate(regions):
        # A region inside the user's text, inside a line or inside a code fence is a quotation.
        starts_line = region.start == 0 or text[region.start - 1] == "\n" or (index > 0 and not gaps[index])
        kind = SpanKind.NOTICE
        if region.is_closed and starts_line and not region.is_external:
            if not user_text_indexes or index < user_text_indexes[0]:
                kind = SpanKind.CONTEXT
            elif index >= user_text_indexes[-1] and not has_open_fence:
                kind = SpanKind.APPENDED_CONTEXT
        content = text[region.start : region.end]
        yield Source.TOOL if region.is_tool_output else Source.AGENT, kind, content
        if not region.is_external:
            yield from _find_summaries(content)


def _find_summaries(text: str) -> Iterator[_LabelledText]:
    """Yield the first summary frame in `text`, which must not be tool output or user text."""
    if parsed_frame := find_summary_frame(text):
        yield Source.AGENT, SpanKind.SUMMARY, parsed_frame[1]


def _is_pinned_output(text: str) -> bool:
    """Return whether `text` is a single pinned tool output element, with any nested tags escaped."""
    closing_tag = f"\n</{PINNED_OUTPUT_TAG}>"
    is_wrapped = text.startswith(f"<{PINNED_OUTPUT_TAG}>\n") and text.endswith(closing_tag)
    return is_wrapped and text.count(closing_tag) == 1


def _is_prose(text: str) -> bool:
    return (
        not text.startswith("<")
        and not parse_summary_frame(text)
        and not injected_text.contains_only_notices(text)
    )


def _has_stored_prompt_command(regions: list[TaggedRegion], gaps: list[str]) -> bool:
    """Return whether `regions` contain a slash command that expands to a stored prompt.

    Such a command has `command-message` before `command-name`. Other commands start with their name.
    """
    return any(
        region.tag == "command-message" and gap.lstrip().startswith("<command-name>")
        for region, gap in zip(regions, gaps[1:], strict=True)
    )
