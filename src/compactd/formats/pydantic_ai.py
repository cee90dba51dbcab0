"""Translation of pydantic-ai requests and responses serialized by `all_messages_json`."""

from typing import Any

from compactd.apis.block_builders import build_reminder_block, normalize_parts
from compactd.formats.translation import (
    ListFormat,
    Translation,
    build_chat_tool_call,
    translate_framework_messages,
)
from compactd.history.framing import frame_summary
from compactd.history.messages import Json, encode_json, omit_keys
from compactd.history.text import extract_readable_text

_SUCCESS_OUTCOMES = (None, "success")
# pydantic-ai derives the effective system prompt, tools and settings from these parts.
_PINNED_PART_KINDS = ("system-prompt", "tool-availability-delta", "model-settings-delta")


def is_pydantic_ai_message(entry: Json) -> bool:
    """Return whether `entry` is a serialized pydantic-ai message."""
    return entry.get("kind") in ("request", "response") and isinstance(entry.get("parts"), list)


def parse_pydantic_ai_messages(original: Json) -> tuple[Json, Translation]:
    """Translate `original` to a Messages body, and return it with the reverse mapping."""
    entries = original["messages"]
    model = next((entry["model_name"] for entry in reversed(entries) if entry.get("model_name")), None)
    body, translation = translate_framework_messages(
        original, _LIST_FORMAT, _convert_entry_to_chat, model=model
    )
    # Every request repeats `instructions`, and only the latest value is sent to the model.
    if instructions := next(
        (entry["instructions"] for entry in reversed(entries) if entry.get("instructions")), ""
    ):
        body["system"] = f"{body.get('system', '')}\n\n{instructions}".strip()
    return body, translation


def _convert_entry_to_chat(entry: Json) -> list[Json]:
    if entry["kind"] == "response":
        calls = [part for part in entry["parts"] if part["part_kind"] == "tool-call"]
        reply = {
            "role": "assistant",
            "content": [_render_response_part(part) for part in entry["parts"]],
            "tool_calls": [
                build_chat_tool_call(call["tool_call_id"], call["tool_name"], call["args"]) for call in calls
            ],
        }
        return [reply]
    # Tool results are sent to the model first, regardless of their order in the request.
    return sorted(map(_convert_request_part, entry["parts"]), key=lambda message: message["role"] != "tool")


def _render_response_part(part: Json) -> str:
    match part["part_kind"]:
        case "tool-call" | "thinking":
            return ""
        case "builtin-tool-call":
            return f"[Called {part['tool_name']}: {_serialize_value(part['args'])}]"
        case "file":
            return "[Sent a file]"
    return extract_readable_text(part.get("content") or part.get("transcript"))


def _convert_request_part(part: Json) -> Json:
    part_kind = part["part_kind"]
    content = part.get("content")
    match part_kind:
        case "system-prompt":
            return {"role": "system", "content": content}
        case "user-prompt" | "speech":
            return {
                "role": "user",
                "content": list(
                    map(_convert_content_item, normalize_parts(content or part.get("transcript")))
                ),
            }
        case "tool-return" | "retry-prompt" if part.get("tool_name"):
            items = (
                normalize_parts(content)
                if any(map(_is_file_content, normalize_parts(content)))
                else [_serialize_value(content)]
            )
            return {
                "role": "tool",
                "tool_call_id": part["tool_call_id"],
                "content": list(map(_convert_content_item, items)),
                "is_error": part_kind == "retry-prompt" or part.get("outcome") not in _SUCCESS_OUTCOMES,
            }
        case "compaction" if content:
            return {"role": "user", "content": frame_summary(content)}
    # The framework or a capability generated this part, so it is not user input.
    return {
        "role": "user",
        "content": [build_reminder_block(extract_readable_text(content))] if content else [],
    }


def _serialize_value(value: Any) -> str:
    return value if isinstance(value, str) else encode_json(value)


def _is_file_content(item: Any) -> bool:
    return isinstance(item, dict) and "media_type" in item and "kind" in item


def _convert_content_item(item: Any) -> Any:
    match item:
        case {"kind": "text-content" | "structured-content", "content": str(text)}:
            return text
        case {"kind": "cache-point"}:
            return ""
        case {"kind": "image-url", "url": str(url)}:
            return {"image_url": url}
        case {"kind": "binary", "media_type": str(media_type), "data": str(data)} if "image/" in media_type:
            # pydantic serializes bytes as URL-safe base64.
            return {"image_url": f"data:{media_type};base64,{data.replace('-', '+').replace('_', '/')}"}
        case {"url": str(url)} if _is_file_content(item):
            return f"[Attached: {url}]"
    return {"type": str(item["media_type"])} if _is_file_content(item) else _serialize_value(item)


def _is_pinned_part(part: Json) -> bool:
    if part["part_kind"] == "compaction":
        # A compaction part that only the provider can decode cannot be summarized.
        return not part.get("content")
    is_state = part["part_kind"] in _PINNED_PART_KINDS or bool(part.get("compaction_survival"))
    return is_state and part.get("scope") != "request"


def _get_pinned_entries(entry: Json) -> list[Json]:
    if not (parts := list(filter(_is_pinned_part, entry["parts"]))):
        return []
    return [entry if len(parts) == len(entry["parts"]) else {**entry, "parts": parts}]


def _convert_chat_to_entry(message: Json, template: Json) -> Json:
    if message["role"] == "tool":
        part = {"part_kind": "tool-return", "tool_name": message["name"], "outcome": "failed"}
        part |= omit_keys(message, "role", "name")
    else:
        texts = [
            item if isinstance(item, str) else extract_readable_text(item)
            for item in normalize_parts(message["content"])
        ]
        part = {"part_kind": "user-prompt", "content": texts if len(texts) > 1 else texts[0]}
    # Copying `run_id` includes the summary in that run's `new_messages()`.
    inherited_fields: Json = {
        key: template[key] for key in ("run_id", "conversation_id", "instructions") if key in template
    }
    return {"kind": "request", "parts": [part], **inherited_fields}


_LIST_FORMAT = ListFormat(_convert_chat_to_entry, _get_pinned_entries)
