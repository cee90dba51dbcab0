"""Parser for mini-swe-agent trajectories. Commands in assistant text are converted to tool calls."""

import re

from compactd.apis.block_builders import build_tool_use_block, normalize_parts
from compactd.formats.codex import replay_item
from compactd.formats.log_builder import LogBuilder
from compactd.history.messages import Json, omit_keys
from compactd.history.text import extract_readable_text

_COMMAND_FENCE = re.compile(r"^```(?:mswea_bash_command|bash)[ \t]*\n((?:(?!```).*\n)++)```", re.MULTILINE)
# Version 1 has no metadata, so only these prefixes distinguish user input from command output.
_USER_INPUT_PREFIXES = ("Interrupted by user", "The user added a new task", "Command not executed")


def is_mini_swe_agent_trajectory(value: Json) -> bool:
    """Return whether `value` is a mini-swe-agent trajectory."""
    return str(value.get("trajectory_format")).startswith("mini-swe-agent")


def parse_mini_swe_trajectory(messages: list[Json]) -> LogBuilder:
    """Parse a trajectory's `messages`, in Chat Completions or Responses format."""
    builder = LogBuilder()
    has_actions = any("actions" in (message.get("extra") or {}) for message in messages)
    pending_call_ids: dict[str, None] = {}
    has_task = False
    for message in messages:
        role = message.get("role")
        extra = message.get("extra") or {}
        content = [_convert_content_part(part) for part in normalize_parts(message.get("content"))]
        text = extract_readable_text(content)
        is_error = extra.get("returncode") not in (None, 0, "0")
        if role == "system":
            builder.system = text
        elif role == "assistant" or message.get("object") == "response":
            pending_call_ids = dict.fromkeys(_replay_assistant_message(message, text, has_actions, builder))
        elif role == "tool" or "call_id" in message:
            call_id = message.get("tool_call_id") or message["call_id"]
            pending_call_ids.pop(call_id, None)
            builder.add_tool_result(call_id, message.get("output") or content, is_error=is_error)
        elif role not in ("user", "exit"):
            builder.handle_unknown_type(message, "role", role)
        elif role == "user" and (not has_task or _is_user_input(text, extra)):
            has_task = True
            pending_call_ids = {}
            builder.add_user_message(content)
        elif pending_call_ids:
            # The exit message is the only result of the final submit command.
            call_id = next(iter(pending_call_ids))
            del pending_call_ids[call_id]
            builder.add_tool_result(call_id, content, is_error=is_error)
        else:
            builder.add_user_message(content, injected=True)
    return builder


def _convert_content_part(part: object) -> object:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return {"type": "input_image", "image_url": url}
        case {"type": "input_text", "text": text}:
            return text
    return part


def _is_user_input(text: str, extra: Json) -> bool:
    return str(extra.get("interrupt_type")).startswith("User") or text.startswith(_USER_INPUT_PREFIXES)


def _replay_assistant_message(message: Json, text: str, has_actions: bool, builder: LogBuilder) -> list[str]:
    """Add the assistant `message` to `builder`, and return its tool call IDs."""
    extra = message.get("extra") or {}
    response = extra.get("response") or message
    builder.model = (response.get("model") if isinstance(response, dict) else None) or builder.model
    if has_actions:
        actions = extra.get("actions") or []
    else:
        commands = _COMMAND_FENCE.findall(text)
        actions = [{"command": commands[0].strip()}] if len(commands) == 1 else []
    for item in message.get("output") or []:
        if "call_id" not in item:
            replay_item(item, builder)
    call_ids = [action.get("tool_call_id") or f"command_{index}" for index, action in enumerate(actions)]
    calls = [
        build_tool_use_block(call_id, "bash", omit_keys(action, "tool_call_id"))
        for call_id, action in zip(call_ids, actions, strict=True)
    ]
    builder.add_assistant_content(
        [_COMMAND_FENCE.sub("", text).strip() if calls and not message.get("tool_calls") else text, *calls]
    )
    return call_ids
