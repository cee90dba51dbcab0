"""Token usage of upstream calls."""

from operator import add
from typing import Self

import msgspec

from compactd.history.messages import Json


class Usage(msgspec.Struct, frozen=True, gc=False):
    """The token counts of one or more upstream calls. Add two values with `+`.

    Attributes:
        input_tokens: Prompt tokens that were neither read from nor written to the prompt cache.
        output_tokens: Generated tokens.
        cache_creation_input_tokens: Prompt tokens written to the prompt cache.
        cache_read_input_tokens: Prompt tokens read from the prompt cache.
    """

    # Sessions and cache entries store these fields by name and in this order.
    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0

    @classmethod
    def from_json(cls, usage: Json | None) -> Self:
        """Read the counts of a Messages `usage` object. A missing or null count is 0."""
        return cls(*[usage.get(name) or 0 for name in cls.__struct_fields__]) if usage else cls()

    @classmethod
    def from_iterations(cls, usage: Json) -> "Usage":
        """Sum the `iterations` of a Messages `usage` object, whose top-level counts exclude compaction."""
        return sum(map(cls.from_json, usage.get("iterations") or [usage]), cls())

    def to_json(self) -> Json:
        """Return the counts as a Messages `usage` object."""
        return msgspec.structs.asdict(self)

    @property
    def prompt_tokens(self) -> int:
        """The size of the prompt, including cached tokens."""
        return self.input_tokens + self.cache_creation_input_tokens + self.cache_read_input_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, msgspec.structs.astuple(self), msgspec.structs.astuple(other)))
