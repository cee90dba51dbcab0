"""The snapshot format, which stores a conversation as a compaction block and the messages after it."""

from typing import Annotated

import msgspec

from compactd.history.betas import parse_betas
from compactd.history.compaction_blocks import build_block_message
from compactd.history.decoding import UnreadableFile, convert_to_json_value
from compactd.history.messages import Json, get_blocks, omit_nulls


class Snapshot(msgspec.Struct, kw_only=True):
    """A saved conversation, restored as an assistant message with `compaction_block`, then `tail`."""

    beta: Annotated[
        str | list[str] | None, msgspec.Meta(description="The anthropic-beta that the block needs.")
    ] = None
    model: str | None = None
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    compaction_block: Annotated[
        Json | None, msgspec.Meta(description="The complete block. Null before the first compaction.")
    ]
    tail: Annotated[list[Json], msgspec.Meta(description="The messages that follow the block.")]

    @classmethod
    def from_json(cls, value: object) -> "Snapshot":
        """Validate the JSON `value` and convert it to a `Snapshot`, ignoring unknown keys."""
        try:
            return msgspec.convert(convert_to_json_value(value), cls)
        except msgspec.ValidationError as error:
            raise UnreadableFile(f"Invalid snapshot: {error}.") from None

    @property
    def messages(self) -> list[Json]:
        """The restored message history."""
        messages: list[Json] = restore_body(self.to_json())["messages"]
        return messages

    @property
    def betas(self) -> tuple[str, ...]:
        """The beta names that `compaction_block` requires."""
        return parse_file_betas(self.beta)

    def to_json(self) -> Json:
        """Return the snapshot as a JSON object."""
        return msgspec.structs.asdict(self)


def split_compaction_block(messages: list[Json]) -> tuple[Json | None, list[Json]]:
    """Split `messages` into the leading compaction block (or None) and the remaining messages."""
    match messages:
        case [{"content": [{"type": "compaction"}, *_]} as first_message, *tail]:
            block, *other_blocks = get_blocks(first_message)
            return block, [{**first_message, "content": other_blocks}, *tail] if other_blocks else tail
    return None, list(messages)


def restore_body(snapshot: Json) -> Json:
    """Return the request body for `snapshot` without validation, so that `check` can report its errors."""
    block = snapshot.get("compaction_block")
    summary_messages = [] if block is None else [build_block_message(block)]
    fields = omit_nulls({key: snapshot.get(key) for key in ("model", "max_tokens", "system", "tools")})
    return {**fields, "messages": [*summary_messages, *snapshot["tail"]]}


def parse_file_betas(value: object) -> tuple[str, ...]:
    """Parse beta names from `value`, which is a comma-separated string or a list."""
    names = value if isinstance(value, list) else [value]
    return parse_betas(name for name in names if isinstance(name, str))
