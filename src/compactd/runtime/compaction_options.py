"""The validated options of `compact()`, `Compactor` and `compactd compact`."""

from dataclasses import dataclass
from typing import Self

from compactd.apis.messages.inbound.api import get_instructions
from compactd.engine.effects import Fetch, FetchResponse
from compactd.history.request_schema import MAX_INSTRUCTIONS_CHARS
from compactd.runtime.settings import ConfigError, Settings


@dataclass(frozen=True, slots=True)
class CompactionOptions:
    """The options of a compaction that runs in the caller's process."""

    settings: Settings
    keep_turns: int | None = None
    instructions: str | None = None

    @classmethod
    def from_arguments(cls, settings: Settings, keep_turns: int | None, instructions: str | None) -> Self:
        """Validate a user's `keep_turns` and `instructions`. Blank `instructions` become None."""
        if keep_turns is not None and (type(keep_turns) is not int or keep_turns < 0):
            raise ConfigError(f"`keep_turns` must be a non-negative integer, got {keep_turns!r}.")
        if (length := len(instructions or "")) > MAX_INSTRUCTIONS_CHARS:
            raise ConfigError(
                f"`instructions` must not exceed {MAX_INSTRUCTIONS_CHARS} characters, got {length}."
            )
        return cls(settings, keep_turns, get_instructions({"instructions": instructions}))

    def handle_fetch(self, effect: Fetch) -> FetchResponse:
        """Send a blocking HTTP request, with `settings.timeout` as its default timeout."""
        # Imported here so that a compaction without an upstream starts faster.
        from compactd.runtime.http_client import send_blocking_request

        return send_blocking_request(effect, self.settings.timeout)
