"""Caches parsed requests, so that the unchanged prefix of a history is not decoded or validated again."""

import asyncio
import threading
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable
from copy import copy
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from typing import NamedTuple

from compactd.apis.protocol import Caller, ClientApi, ClientRequest
from compactd.engine.conversation_cache import ConversationCache
from compactd.gateway.memory_size import MeasuredLists, compute_request_size_bytes
from compactd.history.messages import Json
from compactd.history.request_limits import (
    MEGABYTE,
    RawFields,
    decode_list_items,
    decode_raw_fields,
    decode_request,
)
from compactd.search.index import IndexSegment

_MAX_BYTES = 128 * MEGABYTE
_BYTES_PER_ENTRY = 16 * 1024
_TTL_SECONDS = 900
_EXPIRY_CHECKS_PER_TTL = 60
_HISTORY_FIELDS = ("messages", "input")
# These history items identify a conversation. The first is excluded: it may contain the current time.
_KEY_ITEMS = slice(1, 4)


class _CachedRequest(NamedTuple):
    raw_fields: RawFields
    body: Json
    request: ClientRequest
    conversation: ConversationCache
    measured_lists: MeasuredLists


@dataclass(slots=True)
class _CacheEntry:
    """A conversation's latest request or, if that exceeds `_MAX_BYTES`, only its search index segments."""

    size: int
    cached: _CachedRequest | None
    segments: list[IndexSegment]
    oversized_length: float = inf
    """The length in bytes of a request that did not fit. Longer ones are not measured."""
    expires_at: float = field(default_factory=lambda: time.monotonic() + _TTL_SECONDS)


class ParsedRequest(NamedTuple):
    """A request and its conversation's cache, with the values that `RequestCache.store_request` needs."""

    request: ClientRequest
    conversation: ConversationCache | None
    """None if the request is too short to cache."""
    key: Hashable
    raw_fields: RawFields
    body: Json
    length: int


class RequestCache:
    """Caches the latest request of each recent conversation. Only byte-identical items are reused."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _CacheEntry] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()
        self._expiry_timer: asyncio.TimerHandle | None = None

    def parse_request(self, api: ClientApi, data: bytes, caller: Caller) -> ParsedRequest:
        """Parse `data`, and return the request with a copy of its conversation's cache."""
        raw_fields = decode_raw_fields(data) or {}
        history = next(
            (items for name in _HISTORY_FIELDS if isinstance(items := raw_fields.get(name), list)), []
        )
        if len(history) < _KEY_ITEMS.stop:
            return ParsedRequest(
                api.parse_request(decode_request(data), caller), None, None, {}, {}, len(data)
            )
        key = api.name, caller.identity, *(hash(bytes(item)) for item in history[_KEY_ITEMS])
        with self._lock:
            entry = self._entries.get(key)
        cached = entry.cached if entry else None
        body = (
            decode_list_items(raw_fields, cached.raw_fields, cached.body)
            if cached
            else decode_list_items(raw_fields, {}, {})
        )
        request = api.parse_request(body, caller, cached.request if cached else None)
        conversation = copy(cached.conversation) if cached else ConversationCache()
        if entry:
            conversation.restored_segments = entry.segments
        return ParsedRequest(request, conversation, key, raw_fields, body, len(data))

    def store_request(self, parsed: ParsedRequest) -> None:
        """Cache `parsed`. Call it after the turn, since its `conversation` counts toward `_MAX_BYTES`."""
        if parsed.conversation is None:
            return
        with self._lock:
            previous = self._entries.get(parsed.key)
        entry = _create_entry(parsed, parsed.conversation, previous)
        with self._lock:
            self._put_entry(parsed.key, entry)
            while self._size > _MAX_BYTES:
                key, evicted = self._entries.popitem(last=False)
                self._size -= evicted.size
                # Segments save the most time per byte, so they are evicted one round later.
                if evicted.cached and evicted.segments:
                    demoted = _create_segments_entry(key, evicted.segments)
                    demoted.expires_at = evicted.expires_at
                    self._put_entry(key, demoted)

    def schedule_expiry(self) -> None:
        """Start a timer on the running event loop, so that an idle worker also frees expired entries."""
        if self._expiry_timer is None and self._entries:
            self._expiry_timer = asyncio.get_running_loop().call_later(
                _TTL_SECONDS / _EXPIRY_CHECKS_PER_TTL, self._expire_entries
            )

    def _expire_entries(self) -> None:
        now = time.monotonic()
        with self._lock:
            for key in [key for key, entry in self._entries.items() if entry.expires_at <= now]:
                self._size -= self._entries.pop(key).size
        self._expiry_timer = None
        self.schedule_expiry()

    def _put_entry(self, key: Hashable, entry: _CacheEntry) -> None:
        if replaced := self._entries.pop(key, None):
            self._size -= replaced.size
        self._entries[key] = entry
        self._size += entry.size


def _create_entry(
    parsed: ParsedRequest, conversation: ConversationCache, previous: _CacheEntry | None
) -> _CacheEntry:
    # A cached request is retained both as bytes and as objects.
    oversized_length = min(_MAX_BYTES / 2, previous.oversized_length if previous else inf)
    if parsed.length < oversized_length:
        entry = _create_request_entry(parsed, conversation, previous.cached if previous else None)
        if entry.size <= _MAX_BYTES:
            return entry
        oversized_length = parsed.length
    entry = _create_segments_entry(parsed.key, conversation.index_segments)
    entry.oversized_length = oversized_length
    return entry


def _create_request_entry(
    parsed: ParsedRequest, conversation: ConversationCache, previous: _CachedRequest | None
) -> _CacheEntry:
    request = copy(parsed.request)
    # The next turn reads none of these. `api` may reference the response, and `estimate_size` stale values.
    del request.api, request.caller, request.estimate_size
    segments = conversation.index_segments
    conversation = conversation.copy_valid_values(request.history)
    size, measured_lists = compute_request_size_bytes(request, previous.measured_lists if previous else {})
    size += parsed.length + _compute_key_size_bytes(parsed.key)
    size += conversation.size_bytes + sum(segment.size for segment in segments)
    cached = _CachedRequest(parsed.raw_fields, parsed.body, request, conversation, measured_lists)
    return _CacheEntry(size, cached, segments)


def _create_segments_entry(key: Hashable, segments: list[IndexSegment]) -> _CacheEntry:
    """Return an entry with the longest prefix of `segments` within `_MAX_BYTES`. The rest is reindexed."""
    sizes = list(accumulate((segment.size for segment in segments), initial=_compute_key_size_bytes(key)))
    segment_count = bisect_right(sizes, _MAX_BYTES, lo=1) - 1
    return _CacheEntry(sizes[segment_count], None, segments[:segment_count])


def _compute_key_size_bytes(key: Hashable) -> int:
    return _BYTES_PER_ENTRY + len(repr(key))
