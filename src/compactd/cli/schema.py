"""The `compactd schema` command."""

from typing import Annotated, Literal

import msgspec
import typer

from compactd.cli.console import write_output
from compactd.formats.snapshot import Snapshot
from compactd.history.messages import Json, format_json
from compactd.history.request_schema import CompactionBlock, Message

_SCHEMA_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_REF_TEMPLATE = "#/$defs/{name}"


def print_schema(
    name: Annotated[
        Literal["block", "snapshot"],
        typer.Argument(metavar="NAME", help="Schema to print: block or snapshot."),
    ],
) -> None:
    """Print the JSON Schema (2020-12) of a compaction block or a snapshot."""
    write_output(format_json(_build_block_schema() if name == "block" else _build_snapshot_schema()))


def _build_block_schema() -> Json:
    _, definitions = msgspec.json.schema_components([CompactionBlock], ref_template=_REF_TEMPLATE)
    return {"$schema": _SCHEMA_DIALECT, **definitions.pop(CompactionBlock.__name__), "$defs": definitions}


def _build_snapshot_schema() -> Json:
    types = [Snapshot, CompactionBlock, Message]
    (_, block, message), definitions = msgspec.json.schema_components(types, ref_template=_REF_TEMPLATE)
    snapshot = definitions.pop(Snapshot.__name__)
    # `Snapshot` declares these fields as untyped JSON, so that they round-trip without loss.
    snapshot["properties"]["compaction_block"]["anyOf"] = [block, {"type": "null"}]
    snapshot["properties"]["tail"]["items"] = message
    return {"$schema": _SCHEMA_DIALECT, **snapshot, "$defs": definitions}
