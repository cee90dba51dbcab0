"""The entry types of the summary cache. Cache operations never raise, and a missing entry is recomputed."""

from dataclasses import dataclass, field

from compactd.apis.recall.additions import Round
from compactd.history.usage import Usage


@dataclass(frozen=True, slots=True)
class SummaryOrigin:
    """The request that a summary was written for. The field names are part of the stored format."""

    model: str
    messages: int
    """The number of summarized messages."""
    written: float
    """The creation time, in seconds since the Unix epoch."""
    request_length: int = 0
    """The number of messages in the request."""
    system_digest: str = ""
    """The hash of the request's system prompt."""
    private_since: int = 0
    """The `request_length` of the first summary in its chain whose model read a system prompt, or 0."""
    is_shared: bool = False
    """Whether a request with another system prompt may reuse the summary."""


@dataclass(frozen=True, slots=True)
class TurnAdditions:
    """The recall passages and rounds of one turn. The field names are part of the stored format."""

    passages: dict[int, str] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)
    """The rounds of the reply, without the content that the client resends."""
    reply_digest: str = ""
    """The `hash_assistant_message` of the blocks that the client received."""


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """The base class of all entries."""

    key: str


@dataclass(frozen=True, slots=True)
class RunningEntry(CacheEntry):
    """A lease: a request or a background job is writing the summary for `key`."""


@dataclass(frozen=True, slots=True)
class FailedEntry(CacheEntry):
    """A failed summarization, which delays the next attempt."""

    failure_count: int
    """The number of consecutive failures in this conversation."""
    reply_count: int
    """The number of assistant messages at the latest failure."""


@dataclass(frozen=True, slots=True)
class SummaryEntry(CacheEntry):
    """The base class of the entries that contain a summary."""

    summary: str
    origin: SummaryOrigin | None = None
    """None in entries that an early release wrote."""
    usage: Usage | None = None
    """The cost of the summary, until a response has reported it."""


@dataclass(frozen=True, slots=True)
class ReadyEntry(SummaryEntry):
    """A summary that was written in the background and has not yet replaced a prefix."""


@dataclass(frozen=True, slots=True)
class InUseEntry(SummaryEntry):
    """A summary that replaces its prefix in upstream requests."""

    working_set: str = ""
    """Stored because its size depends on token estimates, which drift between requests and workers."""


@dataclass(frozen=True, slots=True)
class RecallEntry(CacheEntry):
    """The recall additions of one turn."""

    additions: TurnAdditions


@dataclass(frozen=True, slots=True)
class MarkerEntry(CacheEntry):
    """A marker indicating that a prefix was summarized under the system prompt of `origin`."""

    origin: SummaryOrigin


@dataclass(frozen=True, slots=True)
class CacheHit:
    """An entry whose key matches the first `prefix_length` messages of a history."""

    entry: CacheEntry
    prefix_length: int


@dataclass(frozen=True, slots=True)
class SummaryHit(CacheHit):
    """A cache hit that contains a summary."""

    entry: SummaryEntry
