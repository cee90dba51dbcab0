"""Extracts the text of content blocks of any type. Binary media are replaced by a type placeholder."""

from compactd.history.messages import Json, encode_json, is_tool_call, is_tool_result

_MEDIA_TYPES = ("image", "document", "container_upload")
_OPAQUE_KEYS = frozenset({"type", "data", "signature", "cache_control", "tool_use_id", "citations"})


def extract_block_text(block: Json) -> str:
    """Return the text of `block`, which may have any type."""
    if block["type"] == "text":
        return str(block["text"])
    if is_tool_call(block):
        return f"{block['name']}\n{format_arguments(block['input'])}"
    if block["type"] == "thinking":
        return str(block["thinking"])
    if is_tool_result(block) or block["type"] == "compaction":
        return extract_readable_text(block.get("content"))
    return extract_readable_text(block)


def format_arguments(arguments: Json) -> str:
    """Format the tool call `arguments` as `key: value` lines, with string values unquoted."""
    return "\n".join(
        f"{key}: {value if isinstance(value, str) else encode_json(value)}"
        for key, value in arguments.items()
    )


def extract_readable_text(content: object) -> str:
    """Return the human-readable text in `content`, at any nesting depth."""
    lines = []
    stack = [content]
    while stack:
        item = stack.pop()
        if isinstance(item, list):
            stack += reversed(item)
        elif not isinstance(item, dict):
            if item is not None:
                lines.append(str(item))
        elif item.get("type") in _MEDIA_TYPES:
            source = item["source"] if isinstance(item.get("source"), dict) else {}
            stack.append(source.get("data") if source.get("type") == "text" else source.get("content"))
            lines.append(f"[{item['type']}]")
        elif item.get("type") == "text":
            stack.append(item.get("text"))
        else:
            fields = [
                (key, value)
                for key, value in item.items()
                if key not in _OPAQUE_KEYS and not key.startswith("encrypted")
            ]
            stack += [
                f"{key}: {value}" if isinstance(value, str | int | float) else value
                for key, value in reversed(fields)
            ]
    return "\n".join(lines)
