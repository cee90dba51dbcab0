"""Redact secrets and opaque payloads in a file, preserving its JSON structure and other text."""

import re
from typing import Any

from compactd.checks.source_mapping import get_display_json
from compactd.formats import Conversation
from compactd.history.messages import Json, encode_json
from compactd.history.secrets import count_redactions, redact_json
from compactd.inspector import format_count

_PLACEHOLDER_PREFIX = "[masked: "
_OPAQUE_KEY = re.compile(r"(?:thinking|thought_?|text)?[sS]ignature|encrypted_\w+|base64|b64_json|file_data")
# These IDs link entries, so they must still match when `compactd check` reads the masked file.
_LINK_KEYS = frozenset({"id", "tool_use_id", "tool_call_id", "call_id", "toolCallId"})
_PAYLOADS_IN_TEXT = (
    re.compile(r"(;base64,)([A-Za-z0-9+/=_-]+)"),
    re.compile(r"""(ignature\\*["']: ?\\*["'])([\w.:+/=-]{16,})"""),
    re.compile(r"""(encrypted_\w{1,20}\\*["']: ?\\*["'])([\w.:+/=-]{16,})"""),
)
_LONG_RUN = re.compile(
    r"(?<![A-Za-z0-9+/_-])(?:(?:[A-Za-z0-9+/]{60,76}+\r?\n){3,}+[A-Za-z0-9+/]*+|[A-Za-z0-9+/_-]{120,}+)={0,2}"
)
_MIN_BASE64_CHARS_PER_SEPARATOR = 14


def mask_json(value: Any) -> Any:
    """Return the JSON `value` with its secrets and opaque payloads masked."""
    return _mask_json_payloads(redact_json(value))


def mask_conversation(conversation: Conversation) -> tuple[Any, list[str]]:
    """Return the masked JSON of `conversation`, and the notices that describe the masking.

    A log also contains compacted turns, abandoned branches and metadata that the inspector does not
    display, so only its parsed request body is exported.
    """
    is_log = conversation.kind.is_log
    original = get_display_json(conversation) if is_log else conversation.source
    masked = mask_json(original)
    notices = [_format_mask_counts(original, masked)]
    if is_log:
        notices.append(
            f"This is the request read from the {conversation.kind}. Its other entries are left out."
        )
    return masked, notices


def _format_mask_counts(original: Any, masked: Any) -> str:
    """Return a notice with the numbers of secrets and payloads masked in `original`."""
    before, after = encode_json(original), encode_json(masked)
    secret_count = count_redactions(after) - count_redactions(before)
    payload_count = after.count(_PLACEHOLDER_PREFIX) - before.count(_PLACEHOLDER_PREFIX)
    return (
        f"Masked {format_count(secret_count, 'secret')} and {format_count(payload_count, 'opaque value')}. "
        "Names and other private text stay, so read the result before you share it."
    )


def _mask_json_payloads(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mask_field(key, item, value) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_json_payloads(item) for item in value]
    return mask_payloads(value) if isinstance(value, str) else value


def _mask_field(key: str, value: Any, parent: Json) -> Any:
    # An empty field is an error that `compactd check` reports, so it stays empty.
    if isinstance(value, str) and value and _is_opaque_field(key, value, parent):
        return value if value.startswith(_PLACEHOLDER_PREFIX) else _format_placeholder(value)
    return value if key in _LINK_KEYS and isinstance(value, str) else _mask_json_payloads(value)


def _is_opaque_field(key: str, value: str, parent: Json) -> bool:
    if key == "data":
        kind = parent.get("type")
        return kind in ("base64", "redacted_thinking", "image", "reasoning.encrypted") or "format" in parent
    # A tool argument named `signature` may contain a function signature.
    return bool(_OPAQUE_KEY.fullmatch(key)) and ("type" in parent or "(" not in value)


def _format_placeholder(payload: str) -> str:
    return f"{_PLACEHOLDER_PREFIX}{len(payload)} characters]"


def mask_payloads(text: str) -> str:
    """Return `text` with its signatures and base64 payloads masked."""
    for pattern in _PAYLOADS_IN_TEXT:
        text = pattern.sub(lambda match: match[1] + _format_placeholder(match[2]), text)
    return _LONG_RUN.sub(
        lambda run: _format_placeholder(run[0]) if _is_likely_base64(run[0]) else run[0], text
    )


def _is_likely_base64(run: str) -> bool:
    """Return whether the substring `run` is likely base64, not a separator, a path or a list of hashes."""
    separators = sum(map(run.count, "/_-"))
    return run not in (run.lower(), run.upper()) and separators * _MIN_BASE64_CHARS_PER_SEPARATOR < len(run)
