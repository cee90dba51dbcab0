"""Encodes chat upstream state in thinking block signatures, so that the gateway remains stateless.

The client can read and modify such a signature, like the rest of its history. Users store it, so every later
release must parse this format.
"""

import base64
from typing import Any

import msgspec

from compactd.apis.chat.outbound.dialect import UNSIGNED_THINKING_PREFIX
from compactd.history.messages import Json, omit_nulls

_CONCATENATED_FIELDS = ("text", "summary")


class UpstreamState(msgspec.Struct, omit_defaults=True):
    """The assistant message fields that the client ignores but the upstream requires in later requests."""

    omitted_thinking: str = msgspec.field(default="", name="hidden")
    """Reasoning text that the client requested to omit."""
    reasoning_details: list[Any] = []
    extra_content: Any = None
    calls: dict[str, dict[str, Any]] = {}
    """Each tool call's non-standard fields, by the call ID that the client received."""


def encode_signature(field: str, state: UpstreamState) -> str:
    """Encode `state` and the reasoning field name `field` as a thinking block signature."""
    if state == UpstreamState():
        return UNSIGNED_THINKING_PREFIX + field
    return f"{UNSIGNED_THINKING_PREFIX}{field}:{base64.b64encode(msgspec.json.encode(state)).decode()}"


def decode_signature(signature: object) -> tuple[str, UpstreamState]:
    """Return the field name and state in `signature`, or empty values if it is third-party or corrupt."""
    if not isinstance(signature, str) or not signature.startswith(UNSIGNED_THINKING_PREFIX):
        return "", UpstreamState()
    field, _, encoded = signature.removeprefix(UNSIGNED_THINKING_PREFIX).partition(":")
    try:
        return field, msgspec.json.decode(base64.b64decode(encoded) or b"{}", type=UpstreamState)
    except (ValueError, RecursionError):
        return field, UpstreamState()


def merge_reasoning_details(fragments: list[Json]) -> list[Json]:
    """Merge streamed `reasoning_details` `fragments`, because a signature covers the complete text."""
    groups: list[list[Json]] = []
    for fragment in fragments:
        if groups and _is_detail_continuation(groups[-1][-1], fragment):
            groups[-1].append(fragment)
        else:
            groups.append([fragment])
    details = []
    for first, *continuations in groups:
        detail = dict(first)
        for fragment in continuations:
            detail |= {key: value for key, value in omit_nulls(fragment).items() if value != ""}
        for field in _CONCATENATED_FIELDS:
            if chunks := [
                part[field] for part in (first, *continuations) if isinstance(part.get(field), str)
            ]:
                detail[field] = "".join(chunks)
        details.append(detail)
    return details


def _is_detail_continuation(previous: Json, fragment: Json) -> bool:
    is_same_detail = all(previous.get(key) == fragment.get(key) for key in ("type", "index"))
    return is_same_detail and "data" not in fragment and not previous.get("signature")
