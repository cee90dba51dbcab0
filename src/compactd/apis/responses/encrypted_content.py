"""Encodes a compaction item's summary or a reasoning item's thinking as `encrypted_content`.

Users store both, so every later release must decode these formats. Neither is confidential.
"""

import base64
import zlib
from typing import Any

import msgspec

from compactd.errors import ApiError
from compactd.history.messages import Json, generate_id
from compactd.history.request_limits import MAX_REQUEST_BYTES, exceeds_max_depth
from compactd.history.signing import ITEM_PREFIX, Signer

_THINKING_PREFIX = "compactd-thinking1."


class ItemContent(msgspec.Struct, frozen=True, omit_defaults=True):
    """The payload of a compaction item, which is sufficient to resume the conversation."""

    summary: str
    initial_messages: list[tuple[str, str]] = msgspec.field(default_factory=list, name="standing")
    """The role and text of each system or developer message that preceded the conversation."""
    directives: list[str] = msgspec.field(default_factory=list, name="directions")
    """The texts of later system or developer messages that still apply."""
    context: list[str] = []
    """The pinned context that an agent CLI injected into user messages, such as AGENTS.md."""
    tools: list[dict[str, Any]] = []
    """The tools that input items added, in Responses format."""
    initial_tools: list[dict[str, Any]] = msgspec.field(default_factory=list, name="opening_tools")
    """The tools added before the conversation. Resent `additional_tools` items replace them."""


def encode_compaction_item(content: ItemContent, signer: Signer) -> Json:
    """Encode `content` as a compaction item signed by `signer`."""
    payload = _encode_base64(zlib.compress(msgspec.json.encode(content)))
    return {"type": "compaction", "id": generate_id("cmp"), "encrypted_content": signer.sign_item(payload)}


def is_compactd_item(item: Json) -> bool:
    """Return whether the compaction or reasoning `item` has a compactd prefix, without verifying it."""
    return str(item.get("encrypted_content")).startswith((ITEM_PREFIX, _THINKING_PREFIX))


def decode_compaction_item(item: Json, signer: Signer | None, path: str = "input") -> ItemContent:
    """Decode `item`, verifying it if `signer` is given. Raise `ApiError` (400) for `path` on failure."""
    encrypted_content = str(item.get("encrypted_content"))
    if not encrypted_content.startswith(ITEM_PREFIX):
        cause = "was not written by compactd. Only the service that issued it can decrypt it"
    elif signer and not signer.has_valid_item_mac(encrypted_content):
        cause = "failed signature verification. Send it unmodified to a gateway that has its signing key"
    else:
        try:
            data = zlib.decompressobj().decompress(
                _decode_base64(encrypted_content.split(".")[2]), MAX_REQUEST_BYTES
            )
            return msgspec.json.decode(data, type=ItemContent)
        except (IndexError, ValueError, zlib.error, RecursionError):
            cause = "has corrupt `encrypted_content`. Send it unmodified"
    message = f"{path}: this compaction item {cause}."
    raise ApiError(400, message, "invalid_encrypted_content", details={"param": path})


def encode_thinking(block: Json) -> str:
    """Encode the thinking `block` as text. It is not signed, because the upstream verifies the block."""
    return _THINKING_PREFIX + _encode_base64(msgspec.json.encode(block))


def decode_thinking(item: Json) -> Json | None:
    """Return the thinking block in the reasoning `item`, or None if it is third-party or corrupt."""
    encrypted_content = item.get("encrypted_content")
    if not isinstance(encrypted_content, str) or not encrypted_content.startswith(_THINKING_PREFIX):
        return None
    try:
        block = msgspec.json.decode(
            _decode_base64(encrypted_content.removeprefix(_THINKING_PREFIX)), type=Json
        )
    except (ValueError, RecursionError):
        return None
    match block:
        case {"type": "thinking", "thinking": str()} | {"type": "redacted_thinking", "data": str()}:
            return (
                block
                if isinstance(block.get("signature") or "", str) and not exceeds_max_depth(block)
                else None
            )
    return None


def _encode_base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode()


def _decode_base64(text: str) -> bytes:
    return base64.urlsafe_b64decode(text)
