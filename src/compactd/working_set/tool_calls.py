"""Parses a tool call into operations. Tools are recognized by their verbs and their input's structure."""

import posixpath
import re
from collections.abc import Iterator
from itertools import islice

from compactd.history.messages import Json
from compactd.record.extract.command_results import has_patch_failure
from compactd.record.extract.json_fields import MAX_ARGUMENTS, format_tool_call
from compactd.record.extract.parsed_calls import ToolCall
from compactd.record.models.facts import CallOutcome
from compactd.record.text.sentences import parse_word_set
from compactd.working_set import listings
from compactd.working_set.operations import (
    PATH_SEPARATOR,
    EntityResult,
    FileOperation,
    Invalidate,
    Operation,
    PossibleChange,
    Read,
    Replace,
    split_lines,
)
from compactd.working_set.patches import PATCH_START, parse_patch
from compactd.working_set.shell_calls import parse_shell_call

_FILE_READ_VERBS = parse_word_set("read view open cat")
_OVERWRITE_VERBS = parse_word_set("write create save put overwrite")
# Calls with these words return the agent's own state or a process's output, not an entity.
_AGENT_STATE_WORDS = parse_word_set("todo todos task plan skill stdin output ask question recall tool think")
_DIRECTORY_KEYS = ("workdir", "cwd", "directory")
_START_LINE_KEYS = ("offset", "start_line", "startLine")
_IDENTIFIER_KEY = re.compile(r"(?:^|_)(?:ids?|key|number|name|url)$|[a-z](?:Ids?|ID|Key|Number|Name)$")
_CONTENT_KEY = re.compile(r"contents?$|text$", re.IGNORECASE)
_APPENDED_REMINDER = "\n\n<system-reminder>"
# Cline returns the saved file, after any formatter has run.
_SAVED_FILE = re.compile(
    r'(?>.*?<final_file_content path="[^"\n]{0,400}">\n)(.*)\n</final_file_content>', re.DOTALL
)
# The OpenAI APIs have no error flag. The first of these phrases in a result determines its outcome.
_OUTCOME_PHRASE = re.compile(
    r"\b(?:success|updated|edited|created|wrote|saved|applied|(?P<failure>error|fail|could ?n[o']t|cannot"
    r"|unable|not (?:found|been|exist)|no (?:such|match|change)|found (?:\d+|multiple)|must|denied|enoent))",
    re.IGNORECASE,
)
_MEDIA_PLACEHOLDER = re.compile(r"^\[(?:image|document)\]$", re.MULTILINE)
_MAX_OPERATIONS = 300  # Per call. After a larger change, all files are treated as unknown.
_HEAD_CHARS = 200
_MIN_RESULT_CHARS = 80  # The record contains a shorter result.
_MIN_IDENTIFIER_CHARS = 3


class CallParser:
    """Parses the calls of one conversation, in order."""

    def __init__(self) -> None:
        self._numbering_tools: set[str] = set()

    def parse_call(self, call: ToolCall) -> list[Operation]:
        """Return the operations of `call`, with relative paths joined to its working directory, if any."""
        directory = next(
            (value for key in _DIRECTORY_KEYS if isinstance(value := call.arguments.get(key), str)), ""
        )
        operations = list(islice(self._dispatch_call(call), _MAX_OPERATIONS + 1))
        if len(operations) > _MAX_OPERATIONS:
            return [Invalidate(".")]
        return [
            operation._replace(path=_join_directory(directory, operation.path))
            if isinstance(operation, FileOperation) and operation.path
            else operation
            for operation in operations
        ]

    def _dispatch_call(self, call: ToolCall) -> Iterator[Operation]:
        if call.outcome is CallOutcome.DECLINED:
            return
        is_done = call.outcome is CallOutcome.DONE
        texts = (value for value in (call.command, *call.arguments.values()) if isinstance(value, str))
        patch = next((text for text in texts if PATCH_START in text[:_HEAD_CHARS]), "")
        if patch and not call.path:
            yield from parse_patch(patch, is_applied=is_done and not has_patch_failure(call.output))
        elif call.command:
            yield from parse_shell_call(call)
        elif call.path and call.is_file_change:
            is_applied = is_done and not _reports_failure(call)
            yield from _parse_file_change(call) if is_applied else [PossibleChange(call.path)]
        elif call.path and call.verbs & _FILE_READ_VERBS:
            # A longer result is file content, which may itself start like an error message.
            has_content = is_done and ("\n" in call.output.strip() or not _reports_failure(call))
            yield from self._parse_file_read(call) if has_content else [PossibleChange(call.path)]
        elif "patch" in call.verbs or ("prompt" in call.arguments and "fetch" not in call.verbs):
            yield PossibleChange()  # A patch in another format, or a subagent.
        elif is_done and not (call.path or call.is_search or call.verbs & _AGENT_STATE_WORDS):
            yield from _parse_entity_result(call)

    def _parse_file_read(self, call: ToolCall) -> Iterator[Read]:
        text = call.output
        if text.rstrip().endswith("</system-reminder>"):
            text = text.rpartition(_APPENDED_REMINDER)[0]
        if not text.strip() or _MEDIA_PLACEHOLDER.search(text):
            return
        lines = split_lines(text)
        requests_all = not any(type(value) in (int, list) for value in call.arguments.values())
        if listings.has_line_numbers(lines):
            self._numbering_tools.add(call.name)
            yield from listings.parse_numbered_lines(call.path, lines, requests_all=requests_all)
        elif call.name not in self._numbering_tools:  # Otherwise the output is a notice.
            start = _find_start_line(call.arguments)
            yield from listings.parse_plain_lines(call.path, lines, start, requests_all=requests_all)


def _reports_failure(call: ToolCall) -> bool:
    phrase = _OUTCOME_PHRASE.search(call.output[: len(call.path) + _HEAD_CHARS].replace(call.path, ""))
    return bool(phrase and phrase["failure"])


def _find_start_line(arguments: Json) -> int | None:
    """Return the number of the first line that a read with `arguments` returns, or None if it is unknown."""
    ranges = {key: value for key, value in arguments.items() if type(value) in (int, list) and key != "limit"}
    starts = (max(value, 1) for key in _START_LINE_KEYS if type(value := ranges.get(key)) is int)
    return next(starts, None if ranges else 1)


def _join_directory(directory: str, path: str) -> str:
    return PATH_SEPARATOR.join(posixpath.join(directory, part) for part in path.split(PATH_SEPARATOR))


def _parse_file_change(call: ToolCall) -> Iterator[Operation]:
    if saved_file := _SAVED_FILE.match(call.output):
        yield Read(call.path, split_lines(saved_file[1]), 1, is_complete=True, is_write=True)
        return
    edits = call.arguments.get("edits")
    replacements = [
        _parse_replacement(call.path, edit)
        for edit in (edits if isinstance(edits, list) else [call.arguments])
    ]
    contents = [
        value for key, value in call.arguments.items() if isinstance(value, str) and _CONTENT_KEY.search(key)
    ]
    is_append = call.arguments.get("append") or "append" in call.arguments.values()
    if replacements and all(replacements):
        yield from filter(None, replacements)
        if listings.has_line_numbers(output_lines := split_lines(call.output)):
            yield from listings.parse_numbered_lines(call.path, output_lines)
    elif len(contents) == 1 and call.verbs & _OVERWRITE_VERBS and not is_append:
        yield Read(call.path, split_lines(contents[0]), 1, is_complete=True, is_write=True)
    else:
        yield Invalidate(call.path)


def _parse_replacement(path: str, arguments: object) -> Replace | None:
    """Return the edit that `arguments` describe with an `old…` and a `new…` string, if they do."""
    fields: Json = arguments if isinstance(arguments, dict) else {}
    old_text, new_text = (
        next((text for key, text in fields.items() if key.startswith(prefix) and isinstance(text, str)), None)
        for prefix in ("old", "new")
    )
    if not old_text or new_text is None:
        return None
    replaces_all = any(value is True for key, value in fields.items() if key.lower().endswith("all"))
    return Replace(path, old_text.replace("\r\n", "\n"), new_text.replace("\r\n", "\n"), replaces_all)


def _parse_entity_result(call: ToolCall) -> Iterator[EntityResult]:
    values = {
        key: str(value)
        for key, value in call.arguments.items()
        if type(value) in (str, int) and len(str(value)) >= _MIN_IDENTIFIER_CHARS
    }
    identifiers = [value for key, value in values.items() if _IDENTIFIER_KEY.search(key)] or list(
        values.values()
    )
    lines = split_lines(call.output) if len(call.output) >= _MIN_RESULT_CHARS else []
    label = format_tool_call(call.name, call.arguments, MAX_ARGUMENTS)
    yield EntityResult(label, identifiers[:MAX_ARGUMENTS], lines, is_change=not call.is_read_only)
