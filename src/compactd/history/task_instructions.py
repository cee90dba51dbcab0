"""Tracks the instructions of the current task: a slash command, an approved plan and attached documents.

Callers may store a rendered instruction in place of the messages that it came from, so its opening tag
contains the state that the next compaction needs to expire it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import PurePosixPath
from typing import NamedTuple

from compactd.history import injected_text
from compactd.history.approved_plans import parse_plan_message, parse_plan_result, parse_proposed_plan
from compactd.history.attached_files import find_attached_files
from compactd.history.messages import Json, is_tool_call, is_tool_result
from compactd.history.provenance import Source, Span, SpanKind, escape_wrapper_tags, wrap_tool_output
from compactd.history.secrets import redact_secrets
from compactd.history.tags import INSTRUCTION_TAG

_MAX_LATER_REQUESTS = 5
_LABELS = {
    "command": "The user started this command earlier. Continue it if it is unfinished.",
    "plan": "The user approved this plan earlier. Continue it if it is unfinished.",
    "attachment": "The user attached this file earlier. This is its content at that time.",
}
_RENDERED_INSTRUCTION = re.compile(
    rf'<{INSTRUCTION_TAG} kind="(?P<kind>{"|".join(_LABELS)})" later_requests="(?P<count>\d)"'
    r'(?P<idle> after_final_reply="true")?>\n[^\n]*\n(?:Path: "(?P<path>[^\n]*)"\n)?\n'
    rf"(?P<body>.*)\n</{INSTRUCTION_TAG}>",
    re.DOTALL,
)
_DOCUMENT_SUFFIXES = (".md", ".markdown", ".mdx", ".txt", ".text", ".rst", ".adoc")
_EDIT_TOOL = re.compile(r"edit|write|patch|replace", re.IGNORECASE)
_PATH_ARGUMENTS = ("file_path", "filePath", "path", "target_file")
# The target of a patch, or of a call that Cline writes as text.
_EDIT_TARGET = re.compile(
    r"^\*\*\* (?:Update|Add|Delete) File: (.+)|<(?:write_to_file|replace_in_file)>\s*<path>([^<\n]+)",
    re.MULTILINE,
)


class TaskInstruction(NamedTuple):
    """The text of an instruction with its label and tags, and the title for an omission notice."""

    title: str
    text: str


class _Entry(NamedTuple):
    kind: str
    body: str
    path: str = ""
    later_request_count: int = 0
    is_restored: bool = False
    """Whether an earlier compaction rendered `body`, which is then already redacted and wrapped."""


def find_task_instructions(parsed_messages: Iterable[tuple[Json, list[Span]]]) -> list[TaskInstruction]:
    """Return the instructions that still apply after `parsed_messages`, oldest first."""
    tracker = _InstructionTracker()
    for message, spans in parsed_messages:
        tracker.add_message(message["role"], spans)
    return [_render_entry(entry, tracker.is_idle) for entry in tracker.entries.values()]


class _InstructionTracker:
    """Updates `entries` with each consecutive message of one conversation."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, str], _Entry] = {}
        self.is_idle = False  # Whether the next text that the user types is a new request.
        self._has_reply = False
        self._restored: list[re.Match[str]] = []
        self._calls: dict[object, Json] = {}
        self._proposed_plan = ""
        self._invocation = ""  # The name and arguments of a slash command whose prompt may follow.

    def add_message(self, role: str, spans: list[Span]) -> None:
        if not self._has_reply:
            self._restore_entries(spans)
        if role == "assistant":
            self._add_reply(spans)
            return
        for span in spans:
            if span.source is Source.USER and span.kind is SpanKind.TEXT:
                self._add_user_text(span.text)
            elif self._invocation and span.kind is SpanKind.STORED_PROMPT:
                self._add_entry(_Entry("command", f"{self._invocation}\n\n{span.text}"))
            elif self._invocation and span.kind is SpanKind.SKILL:
                # The prompt of this command is pinned as a skill.
                self.entries.pop(("command", ""), None)
            elif is_tool_result(span.block) and (call := self._calls.get(span.block.get("tool_use_id"))):
                self._add_result(call, span.block)
        # After its own compaction, Claude Code attaches the files that the model had read.
        if all(span.source is Source.TOOL for span in spans) or any(
            span.kind is SpanKind.AGENT_SUMMARY for span in spans
        ):
            return
        titles = {span.block.get("title") or "" for span in spans if span.block["type"] == "document"}
        for path, text in find_attached_files(spans):
            suffix = PurePosixPath(path).suffix.lower()
            if suffix in _DOCUMENT_SUFFIXES or (path in titles and not suffix.removeprefix(".").isalpha()):
                self._add_entry(_Entry("attachment", text, json.dumps(path, ensure_ascii=False)[1:-1]))

    def _restore_entries(self, spans: list[Span]) -> None:
        """Restore the instructions that an earlier compaction rendered before the first reply."""
        matches = [
            match
            for span in spans
            if (span.source, span.kind) == (Source.AGENT, SpanKind.CONTEXT)
            and (match := _RENDERED_INSTRUCTION.fullmatch(span.text))
        ]
        self._restored += matches
        if matches or any(span.block["type"] == "compaction" for span in spans):
            # Codex resends summarized user messages before the summary. They must not renew an instruction.
            self.entries.clear()
            for match in self._restored:
                count = int(match["count"])
                self._add_entry(_Entry(match["kind"], match["body"], match["path"] or "", count, True))
                self.is_idle = bool(match["idle"])

    def _add_reply(self, spans: list[Span]) -> None:
        self._has_reply = True
        self._invocation = ""
        self._calls = {span.block.get("id"): span.block for span in spans if is_tool_call(span.block)}
        if text := "\n".join(span.text for span in spans if span.text):
            self._proposed_plan = parse_proposed_plan(text) or self._proposed_plan
            self._remove_attachments(_find_edit_targets(text))
        if text or self._calls:
            self.is_idle = not self._calls and not text.rstrip(" \n*_`\"')").endswith(("?", "\uff1f"))

    def _add_user_text(self, text: str) -> None:
        if not injected_text.strip_notices(text):
            return
        if self.is_idle:
            self.is_idle = False
            self.entries = {
                key: entry._replace(later_request_count=entry.later_request_count + 1)
                for key, entry in self.entries.items()
                if entry.later_request_count + 1 < _MAX_LATER_REQUESTS
            }
        is_command = text.lstrip().startswith("/")
        self._invocation = text.replace("</command-args>", "").strip() if is_command else ""
        if plan := parse_plan_message(text, self._proposed_plan):
            self._add_entry(_Entry("plan", plan))
        self._proposed_plan = ""

    def _add_result(self, call: Json, result: Json) -> None:
        if not isinstance(call.get("input"), dict):
            return
        if (plan := parse_plan_result(call, result)) is not None:
            self._add_entry(_Entry("plan", plan))
        elif not result.get("is_error"):
            self._remove_attachments(_find_edited_paths(call))

    def _add_entry(self, entry: _Entry) -> None:
        """Replace the entry with the same kind and path. An empty `entry.body` only removes it."""
        is_untitled = entry.kind == "attachment" and not entry.path
        key = entry.kind, _render_body(entry) if is_untitled else entry.path
        self.entries.pop(key, None)
        if entry.body:
            self.entries[key] = entry

    def _remove_attachments(self, edited_paths: Iterator[str]) -> None:
        # `edited_paths` is lazy, so a conversation without attachments does not pay for the search.
        if any(entry.path for entry in self.entries.values()):
            for path in edited_paths:
                self.entries = {
                    key: entry for key, entry in self.entries.items() if not is_same_file(entry.path, path)
                }


def _find_edit_targets(text: str) -> Iterator[str]:
    for target in _EDIT_TARGET.finditer(text):
        yield (target[1] or target[2]).strip()


def _find_edited_paths(call: Json) -> Iterator[str]:
    arguments = call["input"]
    is_edit = _EDIT_TOOL.search(call.get("name") or "") and arguments.get("command") != "view"
    for name, value in arguments.items():
        if isinstance(value, str):
            yield from [value] if is_edit and name in _PATH_ARGUMENTS else _find_edit_targets(value)


def is_same_file(path: str, other_path: str) -> bool:
    """Return whether one path is a suffix of the other, since either may be relative."""
    shorter, longer = sorted(
        (PurePosixPath(value.replace("\\", "/")).parts for value in (path, other_path)), key=len
    )
    return bool(shorter) and longer[-len(shorter) :] == shorter


@lru_cache(maxsize=16)  # Every turn renders the pinned context, and redaction is slow.
def _wrap_file_text(text: str) -> str:
    return wrap_tool_output(redact_secrets(text))


def _render_body(entry: _Entry) -> str:
    if entry.is_restored:
        return entry.body
    return _wrap_file_text(entry.body) if entry.kind == "attachment" else escape_wrapper_tags(entry.body)


def _render_entry(entry: _Entry, is_idle: bool) -> TaskInstruction:
    idle_attribute = ' after_final_reply="true"' if is_idle else ""
    path_line = f'Path: "{escape_wrapper_tags(entry.path)}"\n' if entry.path else ""
    return TaskInstruction(
        f"{entry.kind} {entry.path}" if entry.kind == "attachment" else f"{entry.kind} {entry.body}",
        f'<{INSTRUCTION_TAG} kind="{entry.kind}" later_requests="{entry.later_request_count}"'
        f"{idle_attribute}>\n{_LABELS[entry.kind]} Later messages take precedence.\n{path_line}\n"
        f"{_render_body(entry)}\n</{INSTRUCTION_TAG}>",
    )
