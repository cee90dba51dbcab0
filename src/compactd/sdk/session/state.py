"""The immutable entries of a session's log, and the state derived from them.

Entries are stored as JSON. A new field needs a default, a renamed field needs its stored `name`, and any
other change needs a migration.
"""

from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from compactd.history.compaction_blocks import build_block_message
from compactd.history.messages import Json
from compactd.history.usage import Usage
from compactd.store.log import Head

# A reported count is discarded if the estimate is more than this multiple of it.
_MAX_ESTIMATE_TO_REPORTED_RATIO = 10
# The maximum number of server tokens per estimated token for content added since the last count.
_MAX_GROWTH_RATIO = 1.5


class TokenCount(Struct, frozen=True, gc=False):
    """The reported and the estimated token count of the last request plus its response."""

    reported: int = 1
    estimated: int = 1

    def update_token_count(self, reported: int, estimated: int) -> "TokenCount":
        """Return an updated copy. A constant or implausibly low `reported` is not used for scaling."""
        if not reported:
            return self
        is_stuck = reported == self.reported and reported < estimated
        is_implausible = reported * _MAX_ESTIMATE_TO_REPORTED_RATIO < estimated
        return TokenCount(reported, reported if is_stuck or is_implausible else estimated)

    def scale_estimate(self, estimate: float) -> int:
        """Convert the uncalibrated token `estimate` to the server's token count."""
        # In a short request the ratio is mostly the server's fixed overhead, which does not grow.
        ratio = self.reported / self.estimated
        growth = max(0, estimate - self.estimated)
        return round((estimate - growth) * ratio + growth * min(ratio, _MAX_GROWTH_RATIO))


class TurnEntry(Struct, frozen=True):
    """One turn in the log. Its entry number is the index of its first message in the full history."""

    messages: list[Json]
    usage: Usage = Usage()
    """The cumulative usage of all turns, including this one."""
    token_count: TokenCount = msgspec.field(default=TokenCount(), name="reading")


class View(Struct, frozen=True, kw_only=True):
    """A compaction block and the range of messages that it replaces. Only the latest view is active."""

    block: Json | None = None
    summarized_count: int = msgspec.field(default=0, name="covered")
    """The number of messages that `block` replaces."""
    system_message: Json | None = msgspec.field(default=None, name="standing")
    """The summarized system messages that still apply, merged into one."""
    origin_number: int = msgspec.field(default=0, name="origin")
    """The number of the view that introduced `block`."""
    previous_number: int | None = msgspec.field(default=None, name="previous")
    """The number of the view that `undo` restores."""
    tokens_before: int = 0
    tokens_after: int = 0
    usage: Usage = Usage()
    """The cumulative usage of all requests that produced no turn."""
    failure_count: int = msgspec.field(default=0, name="failures")
    unfinished_job_count: int = msgspec.field(default=0, name="unfinished")
    """The number of background jobs started since one last finished."""
    paused_until_turn: int = msgspec.field(default=0, name="rest_until")
    """The turn count at which automatic compaction resumes."""


@dataclass(frozen=True, slots=True)
class State:
    """A session's state at the log position `head`."""

    head: Head = field(default_factory=Head)
    stored_options: Json = field(default_factory=dict)
    view: View = field(default_factory=View)
    tail: list[Json] = field(default_factory=list)
    estimated_tokens: int = 0
    """The estimated token count of `messages`."""
    usage: Usage = field(default_factory=Usage)
    token_count: TokenCount = field(default_factory=TokenCount)

    @property
    def summary_messages(self) -> list[Json]:
        """A list with the summary message, or an empty list before the first compaction."""
        return [build_block_message(self.view.block)] if self.view.block else []

    @property
    def messages(self) -> list[Json]:
        """The history prefix of the next request: `summary_messages`, then `tail`."""
        return [*self.summary_messages, *self.tail]
