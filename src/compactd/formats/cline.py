"""Parser for `api_conversation_history.json`, the task history of Cline and Roo Code.

The file resembles a list of messages, but the agent generates most of the user-role text, and user input is
enclosed in XML tags. Tool calls may be XML in the assistant text. Their results are then user-role text with
a heading.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from compactd.apis.block_builders import (
    CallIdAllocator,
    build_reminder_block,
    build_tool_use_block,
    normalize_parts,
)
from compactd.formats.log_builder import LogBuilder
from compactd.history.decoding import parse_tool_arguments
from compactd.history.injected_text import is_injected_text
from compactd.history.messages import Json
from compactd.history.text import extract_readable_text

# Maps each tool that only sends a message to the user to the parameter that contains the message.
_DIALOGUE_TOOLS = {
    "attempt_completion": "result",
    "ask_followup_question": "question",
    "plan_mode_respond": "response",
    "plan_mode_response": "response",
    "act_mode_respond": "response",
}
_CALL_OR_THINKING_TAG = re.compile(r"<([a-z]+(?:_[a-z]+)+|thinking)>(?:(?<=<thinking>)|(?=\s*<))")
_PARAMETER_TAG = re.compile(r"<(\w+)>")
_RESULT_HEADING = re.compile(r"\[([a-z_]+)\b.*?\] Result:\s*", re.DOTALL)
_USER_INPUT_TAG = re.compile(r"<(task|feedback|answer|user_message)>")
# Tool output may contain the same tags, so in a result they are user input only after this prefix.
_FEEDBACK_PREFIX = re.compile(
    r"(?:The user (?:denied|approved|provided|has provided)|New instructions)[^\n]*\n(?=<)"
)
# These tools return untrusted content verbatim, so their output could match `_FEEDBACK_PREFIX`.
_VERBATIM_TOOLS = ("read_file", "web_fetch", "web_search", "use_mcp_tool", "access_mcp_resource")
_INJECTED_TEXT_PREFIXES = ("<environment_details>", "Files attached by the user")


def is_cline_history(messages: list[Json]) -> bool:
    """Return whether the first of `messages` starts a Cline or Roo Code task."""
    match messages:
        case [{"role": "user", "content": list(blocks)}, *_]:
            texts = [str(block.get("text")) for block in blocks if isinstance(block, dict)]
            has_details = any(text.startswith("<environment_details>") for text in texts)
            return (has_details or "ts" in messages[0]) and any(map(_USER_INPUT_TAG.search, texts))
    return False


def parse_cline_history(messages: list[Json], *, whole_log: bool) -> LogBuilder:
    """Parse `messages` from Roo Code's latest summary, or from index 0 if `whole_log` is set."""
    builder = LogBuilder(whole_log)
    summary_indexes = [index for index, message in enumerate(messages) if message.get("isSummary")]
    if summary_indexes and not whole_log:
        messages = messages[summary_indexes[-1] :]
    # Roo Code writes `ts` in its messages. The Cline versions that write `ts` also write `modelInfo`.
    keys = {key for message in messages for key in message}
    parser = _TaskParser(builder, is_roo="ts" in keys and "modelInfo" not in keys)
    for message in messages:
        if message.get("type") == "reasoning" or message.get("isTruncationMarker"):
            continue
        parts = [
            {"type": "text", "text": part} if isinstance(part, str) else part
            for part in normalize_parts(message["content"])
        ]
        if message.get("isSummary"):
            texts = [part["text"] for part in parts if part["type"] == "text"]
            builder.add_summary("\n".join(text for text in texts if not is_injected_text(text)))
        elif message["role"] == "assistant":
            builder.model = (message.get("modelInfo") or {}).get("modelId") or builder.model
            parser.add_assistant_parts(parts)
        elif message["role"] == "user":
            parser.add_user_parts(parts)
        else:
            builder.handle_unknown_type(message, "role", message["role"])
    return builder


class _TaskParser:
    """A parser that pairs the tool calls of each assistant message with the results in the next message."""

    def __init__(self, builder: LogBuilder, is_roo: bool) -> None:
        self._builder = builder
        self._is_roo = is_roo
        self._pending_call_ids: deque[str] = deque()
        self._completed_call_ids: set[str] = set()
        # Both tool names and call IDs, since a result references its call by either.
        self._dialogue_call_keys: set[str] = set()
        self._tool_names: dict[str, str] = {}

    def add_assistant_parts(self, parts: list[Json]) -> None:
        self._pending_call_ids = deque()
        self._completed_call_ids = set()
        self._dialogue_call_keys = set()
        blocks: list[Any] = []
        call_ids = CallIdAllocator()
        for part in parts:
            if part["type"] != "reasoning":
                blocks += _parse_xml_calls(part["text"], call_ids) if part["type"] == "text" else [part]
        for block in blocks:
            match block:
                case {"type": "tool_use", "name": name} if name in _DIALOGUE_TOOLS:
                    self._dialogue_call_keys |= {name, block["id"]}
                    block = extract_readable_text(block["input"].get(_DIALOGUE_TOOLS[name]) or block["input"])
                case {"type": "tool_use"}:
                    self._pending_call_ids.append(block["id"])
                    self._tool_names[block["id"]] = block["name"]
            self._builder.add_assistant_content(block)

    def add_user_parts(self, parts: list[Json]) -> None:
        user_blocks: list[Any] = []
        for call_id, content, is_error in self._group_results(parts):
            texts = [part["text"] for part in content if part["type"] == "text"]
            if call_id is None or call_id in self._dialogue_call_keys:
                user_blocks += [block for part in content for block in _split_user_input(part)]
                continue
            tool_name = self._tool_names.get(call_id, "")
            feedback = list(filter(None, map(_extract_feedback, texts)))
            # Roo Code prefixes file content with the path, so only a real denial or approval is a JSON
            # object.
            is_roo_status = (
                tool_name == "read_file" and self._is_roo and not any(map(_FEEDBACK_PREFIX.match, texts))
            )
            if tool_name not in _VERBATIM_TOOLS or is_roo_status:
                user_blocks += feedback
            elif feedback:
                # The record attributes the feedback of a failed call to the tool, not to the user.
                is_error |= texts[0].startswith("The user denied")
            self._builder.add_tool_result(call_id, content, is_error=is_error)
        self._builder.add_user_message(user_blocks)

    def _group_results(self, parts: list[Json]) -> Iterator[tuple[str | None, list[Json], bool]]:
        """Yield `(call_id, content, is_error)` per result in `parts`. Other blocks have `call_id` None."""
        remaining_parts = parts[::-1]
        while remaining_parts:
            part = remaining_parts.pop()
            if part["type"] == "tool_result":
                content = normalize_parts(part.get("content"))
                blocks = [
                    {"type": "text", "text": part} if isinstance(part, str) else part for part in content
                ]
                self._completed_call_ids.add(part["tool_use_id"])
                yield part["tool_use_id"], blocks, bool(part.get("is_error"))
            elif heading := _RESULT_HEADING.match(part.get("text", "")):
                # The output follows its heading in the same block, or else in the next.
                output = part["text"][heading.end() :]
                is_in_next_block = (
                    not output
                    and remaining_parts
                    and not remaining_parts[-1].get("text", "").startswith(_INJECTED_TEXT_PREFIXES)
                )
                block = remaining_parts.pop() if is_in_next_block else {"type": "text", "text": output}
                if heading[1] in self._dialogue_call_keys:
                    yield None, [block], False
                else:
                    is_error = block.get("text", "").startswith("The tool execution failed")
                    yield self._pop_pending_call(), [block], is_error
            else:
                yield None, [part], False

    def _pop_pending_call(self) -> str:
        """Pop the oldest pending call ID, for a text-format tool result, which has no call ID."""
        while self._pending_call_ids:
            if (call_id := self._pending_call_ids.popleft()) not in self._completed_call_ids:
                return call_id
        return ""


def _iter_xml_elements(text: str, start_tag_pattern: re.Pattern[str]) -> Iterator[tuple[str, str, int, int]]:
    """Yield `(name, content, start, end)` per top-level XML element of `text`. Stop at an unclosed tag."""
    offset = 0
    while (tag := start_tag_pattern.search(text, offset)) and (
        end := text.find(f"</{tag[1]}>", tag.end())
    ) >= 0:
        offset = end + len(tag[1]) + len("</>")
        yield tag[1], text[tag.end() : end].strip(), tag.start(), offset


def _parse_xml_calls(text: str, call_ids: CallIdAllocator) -> list[Any]:
    """Split assistant `text` into strings and `tool_use` blocks, omitting `<thinking>` elements."""
    blocks: list[Any] = []
    offset = 0
    for name, inner_xml, start, end in _iter_xml_elements(text, _CALL_OR_THINKING_TAG):
        blocks.append(text[offset:start].strip())
        if name != "thinking":
            arguments = {key: value for key, value, _, _ in _iter_xml_elements(inner_xml, _PARAMETER_TAG)}
            blocks.append(build_tool_use_block(call_ids.allocate_id(name), name, arguments))
        offset = end
    return [*blocks, text[offset:].strip()]


def _split_user_input(part: Json) -> list[Any]:
    """Split `part` into the tagged user input and a reminder block that contains the injected text."""
    if part["type"] != "text":
        return [part]
    text = part["text"]
    if not text.startswith(_INJECTED_TEXT_PREFIXES):
        for _, user_input, start, end in _iter_xml_elements(text, _USER_INPUT_TAG):
            surrounding_text = (text[:start] + text[end:]).strip()
            return [user_input, build_reminder_block(surrounding_text)] if surrounding_text else [user_input]
    return [build_reminder_block(text)] if text.strip() else []


def _extract_feedback(output: str) -> str | None:
    """Return the user's feedback from the `output` of an approved or denied call, or None."""
    if prefix := _FEEDBACK_PREFIX.match(output):
        return next(
            (
                user_input
                for _, user_input, _, _ in _iter_xml_elements(output[prefix.end() :], _USER_INPUT_TAG)
            ),
            None,
        )
    # Newer Roo Code versions write a JSON status line, optionally followed by the tool output.
    match parse_tool_arguments(output.partition("\n")[0]):
        case {"status": "approved" | "denied", "feedback": str(user_input)}:
            return user_input
    return None
