"""Translation to the Messages view, shared by the Chat Completions and Responses APIs."""

from compactd.apis.chat.outbound.dialect import AUTOMATIC_CACHING
from compactd.apis.chat.outbound.message_builder import format_system_text
from compactd.errors import ApiError
from compactd.history.message_order import is_valid_system_position
from compactd.history.messages import Json, extract_text, get_blocks

# The Messages API requires `max_tokens`. This default applies, capped by the available tokens, if an OpenAI
# client sets none.
DEFAULT_MAX_TOKENS = 32_000
_CHAT_ONLY_FIELDS = ("logprobs", "logit_bias", "audio", "functions")
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def convert_misplaced_system_messages(messages: list[Json]) -> list[Json]:
    """Convert system `messages` at indexes that the Messages API disallows to tagged user text."""
    return [
        {"role": "user", "content": format_system_text(extract_text(get_blocks(message)))}
        if message["role"] == "system" and not is_valid_system_position(messages, index)
        else message
        for index, message in enumerate(messages)
    ]


def apply_chat_options(view: Json, body: Json) -> Json:
    """Return `view` with the options of the chat `body` that have a Messages equivalent.

    Hints such as `seed` are dropped. Other unsupported options raise `ApiError` with status 400.
    """
    unsupported_params = [name for name in _CHAT_ONLY_FIELDS if body.get(name)]
    if body.get("n") not in (None, 1):
        unsupported_params.append("n")
    if any(tool.get("type") != "function" for tool in body.get("tools") or ()):
        unsupported_params.append("tools")
    contents = (
        message["content"] for message in body["messages"] if isinstance(message.get("content"), list)
    )
    if any(isinstance(part, dict) and "input_audio" in part for content in contents for part in content):
        unsupported_params.append("messages")
    if unsupported_params:
        message = f"{unsupported_params[0]}: this value requires a Chat Completions upstream (see --api)."
        raise ApiError(400, message, "unsupported_parameter", details={"param": unsupported_params[0]})
    view = {**view, "cache_control": AUTOMATIC_CACHING}
    stop, effort = body.get("stop"), body.get("reasoning_effort")
    options = {name: body.get(name) for name in ("temperature", "top_p")}
    options["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    output_config: Json = {}
    if effort == "none":
        options["thinking"] = {"type": "disabled"}
    elif effort:
        options["thinking"] = {"type": "adaptive"}
        output_config["effort"] = "low" if effort == "minimal" else effort
    match body.get("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            output_config["format"] = {"type": "json_schema", "schema": schema}
        case {"type": "json_object" | "json_schema"}:
            options["system"] = (
                f"{view['system'] or ''}\n\nAnswer with one JSON object and nothing else.".lstrip()
            )
    choice = _translate_tool_choice(body) if view["tools"] else None
    return {**view, **options, "output_config": output_config or None, "tool_choice": choice}


def _translate_tool_choice(body: Json) -> Json | None:
    choice: Json
    match body.get("tool_choice") or "auto":
        case str(mode) if mode in _TOOL_CHOICES:
            choice = {"type": _TOOL_CHOICES[mode]}
        case {"function": {"name": str(name)}}:
            choice = {"type": "tool", "name": name}
        case _:
            message = "tool_choice: expected 'auto', 'none', 'required' or an object with `function.name`."
            raise ApiError(400, message, details={"param": "tool_choice"})
    if body.get("parallel_tool_calls") is False and choice["type"] != "none":
        choice["disable_parallel_tool_use"] = True
    return None if choice == {"type": "auto"} else choice
