"""Converts a session's state to and from a snapshot."""

from typing import Any

from compactd.formats.snapshot import Snapshot, split_compaction_block
from compactd.formats.unknown_text import quote_name
from compactd.history import betas as beta
from compactd.history.compaction_blocks import get_active_messages
from compactd.history.decoding import convert_to_json_value
from compactd.history.messages import Json, omit_nulls
from compactd.history.pinned_context import merge_system_messages
from compactd.history.request_schema import CompactionBlock
from compactd.sdk.session.errors import InvalidInputError
from compactd.sdk.session.requests import get_required_betas, validate_body
from compactd.sdk.session.state import State, View

SNAPSHOT_VERSION = 1

_OPTIONAL_FIELDS = ("max_tokens", "thinking", "compact_at", "keep_turns")
STORED_OPTIONS = ("model", "system", "tools", "betas", *_OPTIONAL_FIELDS)
"""The only options that are stored. Others, such as headers and MCP servers, can contain credentials."""


def build_snapshot(state: State, stored_options: Json) -> Json:
    """Return the snapshot of `state` and `stored_options`."""
    block = state.view.block
    compaction_beta = beta.THRESHOLD if block and not block.get("signature") else beta.ON_DEMAND
    betas = beta.parse_betas(
        [compaction_beta, *get_required_betas(state.messages), *stored_options.get("betas", ())]
    )
    prompt_fields = {name: stored_options.get(name) for name in ("model", "system", "tools")}
    required_fields = Snapshot(
        beta=",".join(betas), compaction_block=block, tail=state.tail, **prompt_fields
    ).to_json()
    optional_fields = {name: stored_options.get(name) for name in _OPTIONAL_FIELDS} | {
        "standing_instructions": state.view.system_message
    }
    snapshot: Json = convert_to_json_value(
        {**required_fields, **omit_nulls(optional_fields), "version": SNAPSHOT_VERSION}
    )
    return snapshot


def parse_snapshot(value: Any) -> tuple[Json, View, list[Json]]:
    """Validate the snapshot `value`, and return its options, view and tail."""
    snapshot = Snapshot.from_json(value)
    if isinstance(version := value.get("version"), int) and version > SNAPSHOT_VERSION:
        raise InvalidInputError(
            f"Snapshot `version` {version} exceeds {SNAPSHOT_VERSION}. Upgrade compactd to restore it."
        )
    system_messages = (
        [convert_to_json_value(value["standing_instructions"])] if value.get("standing_instructions") else []
    )
    validate_body({"messages": [*snapshot.messages, *system_messages]}, "The snapshot")
    if snapshot.compaction_block and snapshot.compaction_block["type"] != "compaction":
        block_type = quote_name(snapshot.compaction_block["type"])
        raise InvalidInputError(
            f"The snapshot is not valid: `compaction_block.type` must be 'compaction', got {block_type}."
        )
    # After threshold compaction the tail can contain more blocks, and only the last is active.
    block, tail = split_compaction_block(get_active_messages(snapshot.messages))
    if block:  # The SDK's `model_dump()` adds null keys that the API rejects.
        block = {
            key: field_value
            for key, field_value in block.items()
            if field_value is not None or key in CompactionBlock.__struct_fields__
        }
    betas = [name for name in snapshot.betas if name not in (beta.ON_DEMAND, beta.THRESHOLD)]
    options = {
        "model": snapshot.model,
        "system": snapshot.system,
        "tools": snapshot.tools,
        "betas": betas or None,
    }
    options |= {name: value.get(name) for name in _OPTIONAL_FIELDS}
    return (
        omit_nulls(options),
        View(block=block, system_message=merge_system_messages(system_messages)),
        tail,
    )
