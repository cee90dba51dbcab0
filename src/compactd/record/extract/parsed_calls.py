"""Classifies a tool call by its verbs and the structure of its input, so that any agent's tools work."""

import re

from compactd.history.injected_text import strip_tagged_regions
from compactd.history.messages import Json
from compactd.history.provenance import TextResult
from compactd.record.extract.actions import READ_VERBS, split_tool_name
from compactd.record.extract.json_fields import KEY_SCAN_CHARS
from compactd.record.extract.script_calls import parse_script_calls
from compactd.record.models.facts import CallOutcome
from compactd.record.text.sentences import parse_word_set, truncate_line

_PATH_KEY = re.compile(r"(?:^|_)(?:file_?(?:path|name)?|path)$|[a-z](?:Path|File)$|^(?:target|dest)$", re.I)
_COMMAND_KEYS = ("command", "cmd", "command_line", "commandLine", "CommandLine", "script")
_CONTENT_KEY = re.compile(r"content|^(?:new|old)|text$|diff|patch|edits?$|replace|^body$|^data$", re.I)
_WRITE_VERBS = parse_word_set(
    "edit write patch create replace insert save append update modify put overwrite apply"
)
DELETE_VERBS = parse_word_set("delete remove rm unlink")
_SEARCH_VERBS = parse_word_set("grep glob ls")
ERROR_PREFIX = re.compile(r"""\s*(?:\{\s*"error"\s*:\s*["{]|(?:Error|ERROR|error)\b ?[:!])""")
_DECLINED_RESULT = re.compile(
    r"(?:\W*Error: )?\W*(?:(?:the )?user (?:doesn't want|denied|rejected|declined|cancell?ed|did not)"
    r"|permission (?:to use|for this) .{0,300}denied|[^\n]{0,60}\b(?:rejected|denied|declined|interrupted"
    r"|cancell?ed|aborted|blocked) by (?:the |a )?(?:user|hook|policy))",
    re.IGNORECASE,
)
_SHELL_BLOCK = re.compile(r"```(?:\w{0,20}sh\w{0,20})\n(.*?)\n```", re.DOTALL)

# The number of characters that are parsed at the start or the end of a long text.
_ERROR_HEAD_CHARS = 100
_DECLINED_HEAD_CHARS = 400
_RESULT_HEAD_CHARS = 2000
_ASSISTANT_TAIL_CHARS = 20_000

_MAX_NAME_CHARS = 80
_MAX_PATH_CHARS = 300


class ToolCall:
    """A tool call and its result, with its path, command, verbs and outcome."""

    def __init__(self, name: str, arguments: Json, output: str | None, is_error: bool) -> None:
        self.arguments = arguments
        self.output = output or ""
        self.name = truncate_line(name.rpartition("__")[2], _MAX_NAME_CHARS).replace(": ", " ") or "tool"
        self.path = _find_path_argument(arguments)
        self.command = _find_command_argument(arguments)
        self.verbs = split_tool_name(self.name)
        if self.path and self.command.isidentifier():
            # An editor tool takes its verb as "command".
            self.verbs = split_tool_name(self.command[:_MAX_NAME_CHARS])
            self.command = ""
        self.is_read_only = not self.verbs.isdisjoint(READ_VERBS) and self.verbs.isdisjoint(_WRITE_VERBS)
        self.is_search = not self.verbs.isdisjoint(_SEARCH_VERBS)
        # Content that a call read may itself start like an error message.
        has_error_prefix = not (self.is_read_only or self.command) and ERROR_PREFIX.match(
            self.output[:_ERROR_HEAD_CHARS]
        )
        self.outcome = CallOutcome.DONE
        if output is None:
            self.outcome = CallOutcome.UNANSWERED
        elif (is_error or not self.is_read_only) and _DECLINED_RESULT.match(output[:_DECLINED_HEAD_CHARS]):
            self.outcome = CallOutcome.DECLINED
        elif is_error or has_error_prefix or output.startswith("<tool_use_error>"):
            self.outcome = CallOutcome.FAILED

    @property
    def content_arguments(self) -> Json:
        """The arguments that contain text to write."""
        return {
            key: value for key, value in self.arguments.items() if _CONTENT_KEY.search(key[:KEY_SCAN_CHARS])
        }

    @property
    def is_file_change(self) -> bool:
        """Whether the call writes or deletes `path`."""
        has_change_verb = self.verbs & (_WRITE_VERBS | DELETE_VERBS)
        return bool(has_change_verb or (not self.is_read_only and self.content_arguments))


def parse_tool_calls(name: str, arguments: object, output: str | None, is_error: bool) -> list[ToolCall]:
    """Return the call of tool `name`, or the calls in its script. `output` is `None` if it has no result."""
    arguments = arguments if isinstance(arguments, dict) else {}
    script = arguments.get("input") or arguments.get("code")
    calls = parse_script_calls(script) if isinstance(script, str) and "tools." in script else []
    if calls:
        is_error |= (output or "").startswith("Script failed")
    # The commands of a script share its output, like the lines of one command.
    commands = [command for _, call_arguments in calls if (command := _find_command_argument(call_arguments))]
    calls = [
        (tool_name, call_arguments)
        for tool_name, call_arguments in calls
        if not _find_command_argument(call_arguments)
    ]
    if commands:
        calls.append((name, {"command": "\n".join(commands)}))
    return [ToolCall(tool, fields, output, is_error) for tool, fields in calls or [(name, arguments)]]


def infer_text_calls(
    result: TextResult, assistant_text: str, pending_calls: dict[str, Json]
) -> list[tuple[Json, str]]:
    """Return `(call, output)` for each call that `result`, which was sent as user text, reports.

    The call is the oldest of `pending_calls`, which is removed, or is in the header or in `assistant_text`.
    """
    output = strip_tagged_regions(result.output).strip()
    edited_paths = re.findall(r"^Applied edit to (\S+)$", output[:_RESULT_HEAD_CHARS], re.MULTILINE)
    calls: list[tuple[Json, str]] = [({"name": "edit", "input": {"path": path}}, "") for path in edited_paths]
    test_commands = re.findall(r"^Test Script: (.*?);?$", output[:_RESULT_HEAD_CHARS], re.MULTILINE)
    if pending_calls:
        calls.append((pending_calls.pop(next(iter(pending_calls))), output))
    elif result.tool:
        key = next((key for key in ("command", "question") if key in result.tool), "path")
        calls.append(({"name": result.tool, "input": {key: result.subject}}, output))
    elif commands := test_commands or _SHELL_BLOCK.findall(assistant_text[-_ASSISTANT_TAIL_CHARS:]):
        calls.append(({"name": "shell", "input": {"command": commands[-1]}}, output))
    return calls


def _find_command_argument(arguments: Json) -> str:
    for key in _COMMAND_KEYS:
        value = arguments.get(key)
        if isinstance(value, list) and all(isinstance(word, str) for word in value):
            return str(value[-1]) if value[1:2] in (["-c"], ["-lc"]) else " ".join(value)
        if isinstance(value, str):
            return value
    return ""


def _find_path_argument(arguments: Json) -> str:
    paths = (
        path
        for key, path in arguments.items()
        if isinstance(path, str) and _PATH_KEY.search(key[:KEY_SCAN_CHARS])
    )
    return next((path for path in paths if 0 < len(path) < _MAX_PATH_CHARS and "\n" not in path), "")
