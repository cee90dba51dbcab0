"""Signs and verifies compaction blocks and Responses compaction items.

A block signature is `compactd.1.KEY.CONTENT.TOOLS.ENCRYPTED.MAC`: the key ID, a keyed digest of each signed
field, and an HMAC-SHA-256 of that prefix. The `encrypted_content` of an item is `compactd1.KEY.PAYLOAD.MAC`.

Users store both, so version 1 must verify in every later release.
"""

import base64
import hmac
from collections.abc import Sequence

import msgspec

from compactd.history.messages import Json, omit_nulls

SIGNATURE_PREFIX = "compactd."
ITEM_PREFIX = "compactd1."
MIN_KEY_LENGTH = 32

_VERSION = "1"
_SIGNATURE_PART_COUNT = 7
_KEY_ID_CHARS = 8
_DIGEST_CHARS = 22


def is_compactd_signature(signature: str) -> bool:
    """Return whether `signature` is in compactd's format."""
    return signature.startswith(SIGNATURE_PREFIX)


def parse_key_id(signature: str) -> str | None:
    """Return the key ID in a compactd block or item `signature`, or `None` for any other format."""
    parts = signature.split(".")
    if signature.startswith(ITEM_PREFIX):
        return parts[1]
    return parts[2] if is_compactd_signature(signature) and len(parts) == _SIGNATURE_PART_COUNT else None


class Signer:
    """Signs with the first of `keys`, and verifies with any of them."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = {_compute_mac(key.encode(), "id", b"")[:_KEY_ID_CHARS]: key.encode() for key in keys}

    def has_signing_key(self, signature: str) -> bool:
        """Return whether this signer has the key whose ID is in `signature`."""
        return parse_key_id(signature) in self._keys

    def sign_block(self, block: Json) -> Json:
        """Return a copy of `block` with a `signature`."""
        signing_key_id, key = next(iter(self._keys.items()))
        claims = ".".join([SIGNATURE_PREFIX + _VERSION, signing_key_id, *_compute_digests(key, block)])
        return {**block, "signature": f"{claims}.{_compute_mac(key, 'signature', claims.encode())}"}

    def sign_item(self, payload: str) -> str:
        """Return the signed `encrypted_content` for an item's `payload`, which must not contain a dot."""
        signing_key_id, key = next(iter(self._keys.items()))
        claims = f"{ITEM_PREFIX}{signing_key_id}.{payload}"
        return f"{claims}.{_compute_mac(key, 'item', claims.encode())}"

    def has_valid_item_mac(self, encrypted_content: str) -> bool:
        """Return whether an item's `encrypted_content` has a valid MAC under one of the keys."""
        return self._find_signing_key(encrypted_content, "item") is not None

    def _find_signing_key(self, signed_value: str, purpose: str) -> bytes | None:
        """Return the key under which `signed_value` has a valid MAC for `purpose`, or `None`."""
        claims, _, mac = signed_value.rpartition(".")
        key = self._keys.get(parse_key_id(signed_value) or "")
        is_valid = key and hmac.compare_digest(
            mac.encode(), _compute_mac(key, purpose, claims.encode()).encode()
        )
        return key if is_valid else None

    def find_signature_error(self, block: Json) -> str | None:
        """Return the error code if the signed `block` fails verification, otherwise `None`."""
        if not (key := self._find_signing_key(block["signature"], "signature")):
            return "compaction_signature_invalid"
        # The MAC is valid, so comparing the digests in variable time leaks nothing.
        signed_digests = block["signature"].split(".")[3:-1]
        content_matches, tools_match, encrypted_content_matches = (
            signed == actual
            for signed, actual in zip(signed_digests, _compute_digests(key, block), strict=True)
        )
        if not encrypted_content_matches:
            return "compaction_signature_invalid"
        if not content_matches:
            return "compaction_content_mismatch"
        return None if tools_match else "compaction_tool_changes_mismatch"


def _compute_digests(key: bytes, block: Json) -> list[str]:
    fields = {
        "content": block.get("content"),
        "tool_changes": [_canonicalize_tool_change(change) for change in block.get("tool_changes") or ()],
        "encrypted_content": block.get("encrypted_content"),
    }
    return [
        _compute_mac(key, name, msgspec.json.encode(value, order="sorted"))[:_DIGEST_CHARS]
        for name, value in fields.items()
    ]


def _canonicalize_tool_change(change: Json) -> Json:
    """Return `change` without the null fields that SDKs add to a tool definition and its schema.

    More deeply nested nulls are user data, and are retained.
    """
    tool = omit_nulls(change["tool"])
    if "definition" in tool:
        definition = tool["definition"] = omit_nulls(tool["definition"])
        if "input_schema" in definition:
            definition["input_schema"] = omit_nulls(definition["input_schema"])
    return {**omit_nulls(change), "tool": _normalize_numbers(tool)}


def _normalize_numbers(value: object) -> object:
    """Convert the integral floats in `value` to integers, since JavaScript clients resend `1.0` as `1`."""
    if isinstance(value, dict):
        return {key: _normalize_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _compute_mac(key: bytes, purpose: str, data: bytes) -> str:
    digest = hmac.digest(key, f"compactd {_VERSION} {purpose}\0".encode() + data, "sha256")
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()
