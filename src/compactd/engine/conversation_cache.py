"""Caches the results that one request of a conversation computes, for reuse by the next request.

Any field may be missing on any request, for example on another worker. Each cached value reports the bytes
that it retains in addition to the request (`size_bytes`) and, if it references messages, whether they all
belong to a given history (`is_valid_for`). The gateway uses both to bound its memory usage.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from sys import getsizeof
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from compactd.apis.protocol import Splice
from compactd.engine.object_size import BYTES_PER_OBJECT, compute_object_size_bytes
from compactd.engine.summary.entries import SummaryHit, TurnAdditions
from compactd.history.messages import Json, count_identical_prefix
from compactd.history.token_estimates import Size, SizedMessages

if TYPE_CHECKING:
    from compactd.search.index import IndexSegment, SearchIndex


def _is_prefix(messages: list[Json], history: list[Json]) -> bool:
    """Return whether `history` starts with the same objects as `messages`."""
    return count_identical_prefix(messages, history) == len(messages)


@dataclass(frozen=True, slots=True)
class PrefixKeys:
    """The cache key of each prefix of `messages`, for one model and one `instructions` value."""

    model: str
    instructions: str | None
    messages: list[Json]
    keys: list[str]

    def is_valid_for(self, history: list[Json]) -> bool:
        """Return whether `messages` is a prefix of `history`."""
        return _is_prefix(self.messages, history)

    @property
    def size_bytes(self) -> int:
        """The retained memory in bytes. All keys have the same length."""
        key_bytes = getsizeof(self.keys[0]) + BYTES_PER_OBJECT if self.keys else 0
        list_bytes = getsizeof(self.messages) + getsizeof(self.keys) + len(self.keys) * key_bytes
        return getsizeof(self) + list_bytes + compute_object_size_bytes([self.model, self.instructions])


@dataclass(frozen=True)
class CachedCompaction:
    """The splice of the previous request, cached to avoid a summary cache lookup in the next request."""

    model: str
    summarized_messages: list[Json]
    splice: Splice
    pinned_size: Size
    summary_hit: SummaryHit | None
    created_at: float
    """The monotonic time of the lookup."""

    def is_valid_for(self, history: list[Json]) -> bool:
        """Return whether `summarized_messages` is a prefix of `history`."""
        return _is_prefix(self.summarized_messages, history)

    @cached_property
    def size_bytes(self) -> int:
        """The retained memory in bytes, computed once because many turns share this object."""
        values = [self.model, self.splice, self.pinned_size, self.summary_hit, self.created_at]
        object_bytes = getsizeof(self) + getsizeof(vars(self))
        return object_bytes + getsizeof(self.summarized_messages) + compute_object_size_bytes(values)


@dataclass(slots=True)
class IndexedHistory:
    """A search index and its messages. Concurrent requests share it, and extend it under `index.lock`."""

    index: "SearchIndex"
    messages: list[Json] = field(default_factory=list)

    def diverges_from(self, messages: list[Json]) -> bool:
        """Return whether `messages` belongs to another branch of the conversation."""
        return count_identical_prefix(messages, self.messages) < min(len(messages), len(self.messages))

    def is_valid_for(self, history: list[Json]) -> bool:
        """Return whether `messages` is a prefix of `history`, and no thread is extending the index."""
        return not self.index.lock.locked() and _is_prefix(self.messages, history)

    @property
    def size_bytes(self) -> int:
        """The retained memory in bytes, excluding the index's segments."""
        return getsizeof(self) + getsizeof(self.messages) + self.index.size


@dataclass(frozen=True, slots=True)
class CachedSize:
    """The token estimate of the latest upstream request that was built from `history`."""

    history: list[Json]
    sized_messages: SizedMessages

    def is_valid_for(self, history: list[Json]) -> bool:
        """Return whether the estimate was computed for this `history` object."""
        return self.history is history

    @property
    def size_bytes(self) -> int:
        """The retained memory in bytes."""
        return self.sized_messages.memory_bytes


class CachedRecall(NamedTuple):
    """The recall additions from index `start`, as of a request with `reply_count` assistant messages."""

    model: str
    start: int
    reply_count: int
    additions_by_key: dict[str, TurnAdditions]

    @property
    def size_bytes(self) -> int:
        """The retained memory in bytes."""
        return compute_object_size_bytes(self)


class RecallRejection(NamedTuple):
    """The compaction for which the upstream rejected recall's additions."""

    model: str
    summarized_count: int


class ThresholdFailures(NamedTuple):
    """The consecutive failures of threshold compaction, and the assistant message count since the last."""

    failure_count: int = 0
    reply_count: int = 0


_Value = TypeVar("_Value", CachedCompaction, IndexedHistory, CachedSize)


def _get_value_if_valid(value: _Value | None, history: list[Json]) -> _Value | None:
    return value if value and value.is_valid_for(history) else None


@dataclass(slots=True)
class ConversationCache:
    """The cached values of one conversation. Each request gets a shallow copy, and reassigns its fields."""

    prefix_keys: tuple[PrefixKeys, ...] = ()
    compaction: CachedCompaction | None = None
    request_size: CachedSize | None = None
    recall: CachedRecall | None = None
    recall_rejection: RecallRejection | None = None
    indexed_history: IndexedHistory | None = None
    restored_segments: "list[IndexSegment]" = field(default_factory=list)
    """The segments of an earlier search index, from which a new one is built faster."""
    threshold_failures: ThresholdFailures = field(default_factory=ThresholdFailures)

    @property
    def index_segments(self) -> "list[IndexSegment]":
        """The segments from which a later request can restore the search index."""
        return self.indexed_history.index.segments if self.indexed_history else self.restored_segments

    @property
    def size_bytes(self) -> int:
        """An upper estimate of the memory retained in addition to the request and `index_segments`."""
        values = (*self.prefix_keys, self.compaction, self.request_size, self.recall, self.indexed_history)
        return sum(value.size_bytes for value in values if value) + compute_object_size_bytes(
            self.recall_rejection
        )

    def estimate_size(self, history: list[Json], messages: list[Json]) -> Size:
        """Return the size of `messages`, built from `history`, reusing the cached estimate."""
        previous = self.request_size.sized_messages if self.request_size else None
        self.request_size = CachedSize(history, SizedMessages(messages, previous))
        return self.request_size.sized_messages.size

    def copy_valid_values(self, history: list[Json]) -> "ConversationCache":
        """Return a copy that references no message outside `history`, without `restored_segments`."""
        return replace(
            self,
            prefix_keys=tuple(keys for keys in self.prefix_keys if keys.is_valid_for(history)),
            compaction=_get_value_if_valid(self.compaction, history),
            request_size=_get_value_if_valid(self.request_size, history),
            indexed_history=_get_value_if_valid(self.indexed_history, history),
            restored_segments=[],
        )
