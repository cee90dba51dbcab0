"""Lookup, verification and decoding of the `compaction` item in a Responses API file."""

from typing import NamedTuple

from compactd.apis.responses.encrypted_content import decode_compaction_item, is_compactd_item
from compactd.checks.source_mapping import is_masked
from compactd.errors import ApiError
from compactd.formats import Conversation
from compactd.history.messages import Json, format_json
from compactd.history.schema_validation import Problem, build_coded_problem
from compactd.history.signing import Signer


class CompactionItem(NamedTuple):
    """The effective compaction item, which is the last one in the file, and its path."""

    path: str
    item: Json

    @property
    def encrypted_content(self) -> str:
        """The item's `encrypted_content` field."""
        return str(self.item.get("encrypted_content"))

    def get_skip_reason(self, signer: Signer | None) -> Problem | None:
        """Return the reason that `signer` cannot verify the item, or None if it can."""
        if is_masked(self.encrypted_content):
            reason = "the compaction item, because it is masked", "Check and send the original file."
        elif not is_compactd_item(self.item):
            reason = "the compaction item, which only its issuer can verify", ""
        elif not (signer and signer.has_signing_key(self.encrypted_content)):
            reason = (
                "the compaction item, whose signing key is not configured",
                "Add the key to COMPACTD_SIGNING_KEYS.",
            )
        else:
            return None
        return Problem("signature", self.path, *reason)

    def verify_signature(self, signer: Signer | None) -> Problem | None:
        """Return a `Problem` if `signer` did not issue the item or it was modified, otherwise None."""
        if signer and signer.has_valid_item_mac(self.encrypted_content):
            return None
        message = "this compaction item failed signature verification"
        fix = "Send it exactly as it was returned."
        return build_coded_problem(
            "invalid_encrypted_content", f"{self.path}.encrypted_content", message, fix
        )


def find_compaction_item(conversation: Conversation) -> CompactionItem | None:
    """Return the last compaction item of `conversation`, or None."""
    if translation := conversation.translation:
        for index, entry in reversed(list(enumerate(translation.entries))):
            if entry.get("type") == "compaction":
                return CompactionItem(f"{translation.list_format.key}.{index}", entry)
    return None


def decode_item_content(encrypted_content: object) -> str | None:
    """Decode `encrypted_content` to formatted JSON, or return None if it is not a compactd item."""
    try:
        return format_json(decode_compaction_item({"encrypted_content": encrypted_content}, None))
    except ApiError:
        return None
