"""Extracts the pinned context: injected text that still applies after its messages are summarized.

Agent CLIs inject project instructions, skills and environment details into the conversation. They resend
this text after they compact, but cannot detect a compaction by compactd, which therefore resends it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from compactd.history.messages import Json, build_text_block, get_blocks, omit_nulls
from compactd.history.provenance import Source, Span, SpanKind, parse_spans, wrap_tool_output
from compactd.history.task_instructions import find_task_instructions
from compactd.history.tool_set import find_loaded_tools


class PinPriority(IntEnum):
    """The retention order if the pinned context exceeds its budget. `TRANSIENT` text is never retained."""

    INSTRUCTIONS = 0
    DIRECTIVES = 1
    TASK = 2
    ENVIRONMENT = 3
    SKILL = 4
    LISTING = 5
    TRANSIENT = 6


# The priority, topic and prefix pattern of each kind of injected text. A text replaces earlier texts with
# the same topic and captured name. Texts without a topic accumulate.
_PREFIX_RULES: tuple[tuple[PinPriority, str, str], ...] = (
    (PinPriority.INSTRUCTIONS, "file", r"(?:Contents of|Instructions from:) (\S[^\n]{0,400}?\.md\b)"),
    (PinPriority.INSTRUCTIONS, "folder", r"# AGENTS\.md instructions([^\n]*)"),
    (PinPriority.INSTRUCTIONS, "user", r"<user_instructions>"),
    (
        PinPriority.INSTRUCTIONS,
        "preamble",
        r"Codebase and user instructions|As you answer the user's questions",
    ),
    (PinPriority.INSTRUCTIONS, "", r"# claudeMd|(?:These i|I)nstruction files (?:changed|were)"),
    (PinPriority.DIRECTIVES, "attribution", r"Attribution for git commits"),
    (PinPriority.DIRECTIVES, "plan mode", r"Plan mode is active|## (?:Exited|Re-entering) Plan Mode"),
    (PinPriority.DIRECTIVES, "mode", r"<(collaboration_mode|permissions instructions)>"),
    (
        PinPriority.DIRECTIVES,
        "",
        r"SessionStart[:\w]* hook|# MCP Server Instructions|The user sent a new message",
    ),
    (PinPriority.DIRECTIVES, "prompt hook", r"UserPromptSubmit hook (?:success|additional context)"),
    (PinPriority.ENVIRONMENT, "environment", r"# Environment\nYou have been invoked|<session_context>"),
    (PinPriority.ENVIRONMENT, "environment", r"<environment_context>"),
    (PinPriority.ENVIRONMENT, "date", r"(?:The date has changed\. )?Today's date is"),
    (
        PinPriority.ENVIRONMENT,
        "",
        r"# Environment update|The following deferred tools|You are powered by the model",
    ),
    (PinPriority.SKILL, "skill", r"Base directory for this skill: ([^\n]*)"),
    (PinPriority.SKILL, "skill", r"<skill>\s*<name>([^<\n]*)|<skill(?:_content)? name=\"([^\"\n]*)"),
    (PinPriority.SKILL, "", r"The following skills were invoked"),
    (PinPriority.LISTING, "", r"The following skills are available|(?:Available|New) agent types"),
    (
        PinPriority.TRANSIENT,
        "",
        r"The [\w ]{1,30} tools? ha(?:s|ve)n't been used recently|Plan mode still active",
    ),
    (PinPriority.TRANSIENT, "", r"This is a reminder that your todo list|Your todo list has changed"),
    (PinPriority.TRANSIENT, "", r"Note: [^\n]{1,400}? (?:was modified|changed on disk)|<new-diagnostics>"),
    (PinPriority.TRANSIENT, "", r"The user (?:opened the file|selected the lines)|Whenever you read a file"),
    (PinPriority.TRANSIENT, "", r"Called the \w+ tool with|Result of calling the \w+ tool"),
    (PinPriority.TRANSIENT, "meter", r"Token usage: \d|USD budget: |<total_tokens>"),
)
_COMPILED_PREFIX_RULES = [
    (priority, topic, re.compile(pattern)) for priority, topic, pattern in _PREFIX_RULES
]
_SINGLE_PARAGRAPH_TOPICS = ("date", "meter", "prompt hook")

_REMINDER_START = "<system-reminder>"
_REMINDER_END = "</system-reminder>"
_FILE_BOUNDARY = re.compile(r"(?<=\n\n)(?=Contents of \S[^\n]{0,400}:\n)")
_PARAGRAPH_BOUNDARY = re.compile(r"(?<=\n\n)(?=\S)")
_TRUNCATION_NOTICE = "\n[The rest of this text does not fit the model's window.]"
_OMISSION_NOTICE = "These earlier texts no longer fit the model's window. Load one again if you need it: {}"
_MAX_OMITTED_TITLES = 10
_MAX_TITLE_CHARS = 100
_MAX_PREFIX_CHARS = 600
# One third of the budget is reserved for the conversation. Only project instructions may use it.
_RESERVE_DIVISOR = 3


class _Section(NamedTuple):
    priority: PinPriority
    topic: tuple[str, ...]
    text: str
    title: str = ""
    """The name in the omission notice. The default is the start of `text`."""


class _Wrapper(NamedTuple):
    """The role, span index and enclosing tags of a section. Sections with equal wrappers are concatenated."""

    role: str
    span_index: int
    opening_tag: str = ""
    closing_tag: str = ""


@dataclass(frozen=True, slots=True)
class PinnedContext:
    """The user text blocks, system message and loaded tool names that are sent with a summary."""

    texts: list[Json] = field(default_factory=list)
    system: Json | None = None
    tools: frozenset[str] = frozenset()


def build_pinned_context(
    messages: list[Json], available_tokens: float, estimate_tokens: Callable[[str], int]
) -> PinnedContext:
    """Return the latest version of each injected text in `messages` that still applies.

    Args:
        messages: The messages that the summary replaces.
        available_tokens: The token limit for the pinned text.
        estimate_tokens: Returns the token count of a text.
    """
    latest_by_topic: dict[tuple[str, ...], tuple[_Wrapper, _Section]] = {}
    for wrapper, section in _iter_sections(messages):
        if section.priority is not PinPriority.TRANSIENT:
            latest_by_topic.pop(section.topic, None)
            latest_by_topic[section.topic] = wrapper, section
    retained, omitted = _select_sections(list(latest_by_topic.values()), available_tokens, estimate_tokens)
    texts: dict[str, list[Json]] = {"user": [], "system": []}
    for wrapper, group in groupby(retained, lambda pair: pair[0]):
        joined = "".join(section.text for _, section in group)
        texts[wrapper.role].append(build_text_block(wrapper.opening_tag + joined + wrapper.closing_tag))
    if omitted:
        titles = "; ".join(
            " ".join((section.title or section.text)[:_MAX_TITLE_CHARS].split())
            for section in omitted[:_MAX_OMITTED_TITLES]
        )
        texts["user"].append(
            build_text_block(
                _REMINDER_START + _OMISSION_NOTICE.format(titles.replace("<", " ")) + _REMINDER_END
            )
        )
    return PinnedContext(
        texts["user"], _build_system_message(texts["system"], messages), find_loaded_tools(messages)
    )


def merge_system_messages(messages: Iterable[Json | None]) -> Json | None:
    """Merge the persistent text and `output_config` of the system messages in `messages`, in order."""
    non_null_messages = [message for message in messages if message]
    texts: dict[str, None] = {}
    for text in (text for message in non_null_messages for text in _get_persistent_texts(message)):
        texts[text] = texts.pop(text, None)
    return _build_system_message(list(map(build_text_block, texts)), non_null_messages)


def _build_system_message(content: list[Json], messages: list[Json]) -> Json | None:
    config: Json = {}
    for message in messages:
        if message["role"] == "system":
            config |= omit_nulls(message.get("output_config") or {})
    if not (content or config):
        return None
    return omit_nulls({"role": "system", "content": content, "output_config": config or None})


def _get_persistent_texts(message: Json) -> list[str]:
    if message["role"] != "system" or message.get("clear_at") == "next_user_message":
        return []
    return [block["text"] for block in get_blocks(message) if block["type"] == "text"]


def _select_sections(
    sections: list[tuple[_Wrapper, _Section]], available_tokens: float, estimate_tokens: Callable[[str], int]
) -> tuple[list[tuple[_Wrapper, _Section]], list[_Section]]:
    """Return the `sections` that fit `available_tokens`, in their original order, and the omitted ones.

    Sections are selected by priority, and latest first within a priority.
    """
    retained = {}
    omitted = []
    reserved_tokens = available_tokens / _RESERVE_DIVISOR if available_tokens < float("inf") else 0
    for index in sorted(range(len(sections)), key=lambda index: (sections[index][1].priority, -index)):
        wrapper, section = sections[index]
        tokens = estimate_tokens(section.text)
        is_instructions = section.priority is PinPriority.INSTRUCTIONS
        if tokens <= available_tokens - (0 if is_instructions else reserved_tokens):
            retained[index] = sections[index]
            available_tokens -= tokens
        elif is_instructions and available_tokens > 0:
            prefix = section.text[: int(len(section.text) * available_tokens / tokens)]
            retained[index] = wrapper, section._replace(text=prefix + _TRUNCATION_NOTICE)
            available_tokens = 0
        else:
            omitted.append(section)
    return [retained[index] for index in sorted(retained)], omitted


def _iter_sections(messages: list[Json]) -> Iterator[tuple[_Wrapper, _Section]]:
    """Yield each pinnable section of `messages` with its wrapper."""
    instruction_topics: set[tuple[str, ...]] = set()
    parsed_messages = list(parse_spans(messages))
    for span_index, (span, default_priority) in enumerate(_find_pinnable_spans(parsed_messages)):
        wrapper = _Wrapper("user", span_index)
        text = span.text
        if span.kind is SpanKind.TEXT:
            wrapper = _Wrapper("system", span_index)
            sections = _split_system_sections(text)
        elif span.source is Source.TOOL and span.kind is SpanKind.SKILL:
            # The tag marks the skill as tool output, which is less trusted than user text.
            topic = ("tool", *_classify_section(text, default_priority).topic)
            sections = [_Section(PinPriority.SKILL, topic, wrap_tool_output(text))]
        elif text.startswith(_REMINDER_START) and text.endswith(_REMINDER_END):
            wrapper = _Wrapper("user", span_index, _REMINDER_START, _REMINDER_END)
            sections = _split_file_sections(
                text[len(_REMINDER_START) : -len(_REMINDER_END)], default_priority
            )
        else:
            sections = [_classify_section(text, default_priority)]
        topics = {section.topic for section in sections if section.priority is PinPriority.INSTRUCTIONS}
        if span.kind is not SpanKind.APPENDED_CONTEXT:
            instruction_topics |= topics
        elif topics and instruction_topics:
            # This agent CLI puts instructions before the user's text, so these were pasted.
            continue
        yield from ((wrapper, section) for section in sections)
    for index, (title, text) in enumerate(find_task_instructions(parsed_messages)):
        # Each has a distinct wrapper, so that it is sent as a separate block.
        yield _Wrapper("user", -1 - index), _Section(PinPriority.TASK, ("task", str(index)), text, title)


def _find_pinnable_spans(
    parsed_messages: list[tuple[Json, list[Span]]],
) -> Iterator[tuple[Span, PinPriority]]:
    """Yield each pinnable span with the priority that applies if no prefix rule matches."""
    # Agent CLIs inject configuration before the first reply. Later reminders are mostly transient.
    reminder_priority = PinPriority.DIRECTIVES
    for message, spans in parsed_messages:
        if message["role"] == "assistant":
            reminder_priority = PinPriority.TRANSIENT
        elif message["role"] == "system":
            if _get_persistent_texts(message):
                yield from ((span, PinPriority.DIRECTIVES) for span in spans if span.kind is SpanKind.TEXT)
        else:
            for span in spans:
                is_context = span.kind in (SpanKind.CONTEXT, SpanKind.APPENDED_CONTEXT)
                if span.kind is SpanKind.SKILL or (is_context and span.source is Source.TOOL):
                    yield span, PinPriority.SKILL
                elif is_context:
                    yield (
                        span,
                        reminder_priority if span.text.startswith(_REMINDER_START) else PinPriority.TRANSIENT,
                    )


def _match_section(text: str) -> _Section | None:
    """Return `text` as a section if a prefix rule matches it, otherwise `None`."""
    prefix = text[:_MAX_PREFIX_CHARS].lstrip()
    for priority, topic, pattern in _COMPILED_PREFIX_RULES:
        if match := pattern.match(prefix):
            names = (name for name in match.groups() if name)
            return _Section(priority, (topic, *names) if topic else ("", text.strip()), text)
    return None


def _classify_section(text: str, default_priority: PinPriority) -> _Section:
    return _match_section(text) or _Section(default_priority, ("", text.strip()), text)


def _split_file_sections(text: str, default_priority: PinPriority) -> list[_Section]:
    """Split the reminder `text` into one section per instruction file, since each is replaced separately."""
    section = _classify_section(text, default_priority)
    if section.priority is not PinPriority.INSTRUCTIONS or text.lstrip().startswith(
        "These instruction files changed"
    ):
        return [section]
    return [_classify_section(part, PinPriority.INSTRUCTIONS) for part in _FILE_BOUNDARY.split(text)]


def _split_system_sections(text: str) -> list[_Section]:
    """Split `text` into sections, since Claude Code joins simultaneous notices into one system message."""
    paragraph_groups: list[list[str]] = []
    is_open = False
    for paragraph in _PARAGRAPH_BOUNDARY.split(text):
        matched_section = _match_section(paragraph)
        if matched_section or not is_open:
            paragraph_groups.append([])
            is_open = not matched_section or matched_section.topic[0] not in _SINGLE_PARAGRAPH_TOPICS
        paragraph_groups[-1].append(paragraph)
    return [_classify_section("".join(paragraphs), PinPriority.DIRECTIVES) for paragraphs in paragraph_groups]
