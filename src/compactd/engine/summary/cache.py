"""Computes summary cache keys from history prefixes and looks up entries, for `--auto` and `--ahead`."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import msgspec

from compactd.engine.context import RequestContext
from compactd.engine.conversation_cache import PrefixKeys
from compactd.engine.effects import Flow, GetCacheEntries, PutCacheEntry, Sleep
from compactd.engine.planner import compute_retry_delay_turns
from compactd.engine.summary.entries import (
    CacheEntry,
    CacheHit,
    FailedEntry,
    InUseEntry,
    RunningEntry,
    SummaryEntry,
    SummaryHit,
)
from compactd.history.messages import (
    THINKING_TYPES,
    Json,
    count_assistant_messages,
    count_identical_prefix,
    normalize_content,
)

_POLL_SECONDS = 0.05
_KEYS_PER_QUERY = 250

_encode_json = msgspec.json.Encoder(order="sorted").encode


EntryT = TypeVar("EntryT", bound=CacheEntry)
EntryFilter: TypeAlias = Callable[[CacheHit], bool]


def compute_prefix_keys(
    context: RequestContext,
    messages: list[Json],
    instructions: str | None = None,
    *,
    include_setup: bool = False,
) -> list[str]:
    """Return the key of `messages[:1]`, of `messages[:2]`, and so on, for this caller and model.

    `system` and `tools` are hashed only with `include_setup` or before the first assistant message, since
    users of one API key can send the same first message. `scope.py` derives the summary keys from these.
    """
    view, policy = context.request.view, context.policy
    origin = [context.caller.identity, context.model, instructions, policy.record, policy.summarizer]
    setup = _encode_json([_normalize_blocks(view.get("system")), _normalize_blocks(view.get("tools"))])
    keys = _compute_hash_chain(
        hashlib.sha256(_encode_json(origin) + (setup if include_setup else b"")).hexdigest(), messages
    )
    for index in range(_find_first_assistant_index(messages)):
        keys[index] = hashlib.sha256(keys[index].encode() + setup).hexdigest()
    return keys


def get_history_keys(context: RequestContext, instructions: str | None = None) -> list[str]:
    """Return the prefix keys of the history. Only messages that are new in this request are hashed."""
    history, conversation = context.history, context.conversation
    cached_by_variant = {(cached.model, cached.instructions): cached for cached in conversation.prefix_keys}
    cached = cached_by_variant.pop((context.model, instructions), None)
    if cached and cached.messages is history:
        return cached.keys
    shared_count = count_identical_prefix(history, cached.messages) if cached else 0
    if cached and shared_count > _find_first_assistant_index(history):
        keys = cached.keys[:shared_count] + _compute_hash_chain(
            cached.keys[shared_count - 1], history[shared_count:]
        )
    else:
        keys = compute_prefix_keys(context, history, instructions)
    updated = PrefixKeys(context.model, instructions, history, keys)
    conversation.prefix_keys = (*cached_by_variant.values(), updated)
    return keys


def _compute_hash_chain(key: str, messages: list[Json]) -> list[str]:
    keys = []
    for message in messages:
        encoded_message = _encode_json(
            [key, message["role"], message.get("clear_at"), _normalize_blocks(message.get("content"))]
        )
        keys.append(key := hashlib.sha256(encoded_message).hexdigest())
    return keys


def _find_first_assistant_index(messages: list[Json]) -> int:
    return next(
        (index for index, message in enumerate(messages) if message["role"] == "assistant"), len(messages)
    )


def _normalize_blocks(content: str | list[Json] | None) -> list[Json]:
    """Return the blocks of `content` without cache markers, nulls and thinking, which vary between turns."""
    blocks = []
    for block in normalize_content(content):
        block_type = block.get("type")
        if block_type == "tool_result" or "cache_control" in block or None in block.values():
            block = {
                key: value for key, value in block.items() if value is not None and key != "cache_control"
            }
            if block_type == "tool_result":
                block["content"] = _normalize_blocks(block.get("content"))
        if block_type not in THINKING_TYPES:
            blocks.append(block)
    return blocks


def find_cache_hits(prefix_lengths: dict[str, int], is_usable: EntryFilter) -> Flow[list[CacheHit]]:
    """Return the usable entries for the keys of `prefix_lengths`, in order, up to the first one in use."""
    keys, hits = list(prefix_lengths), []
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        batch = keys[start : start + _KEYS_PER_QUERY]
        entries = {entry.key: entry for entry in (yield GetCacheEntries(batch))}
        for key in filter(entries.__contains__, batch):
            if is_usable(hit := CacheHit(entries[key], prefix_lengths[key])):
                hits.append(hit)
                if isinstance(hit.entry, InUseEntry):
                    return hits
    return hits


def get_entries(keys: list[str], entry_type: type[EntryT]) -> Flow[list[EntryT]]:
    """Return the entries of `entry_type` for `keys`."""
    entries = []
    for start in range(0, len(keys), _KEYS_PER_QUERY):
        entries += yield GetCacheEntries(keys[start : start + _KEYS_PER_QUERY])
    return [entry for entry in entries if isinstance(entry, entry_type)]


def wait_for_entry(key: str) -> Flow[CacheEntry | None]:
    """Return the entry for `key` once it is not leased. The lease of a terminated process expires."""
    while (entries := (yield GetCacheEntries([key]))) and isinstance(entries[0], RunningEntry):
        yield Sleep(_POLL_SECONDS)
    return entries[0] if entries else None


def wait_for_longest_summary(hits: Sequence[CacheHit]) -> Flow[SummaryHit | None]:
    """Return the first summary among `hits`, which are ordered longest first. Wait for running jobs."""
    for hit in hits:
        is_running = isinstance(hit.entry, RunningEntry)
        entry = (yield from wait_for_entry(hit.entry.key)) if is_running else hit.entry
        if isinstance(entry, SummaryEntry):
            return SummaryHit(entry, hit.prefix_length)
    return None


def mark_usage_reported(hit: SummaryHit) -> Flow[None]:
    """Remove the usage from the entry of `hit`, after a response has reported it."""
    if hit.entry.usage:
        yield PutCacheEntry(replace(hit.entry, usage=None))


def build_failed_entry(key: str, hits: Sequence[CacheHit], history: list[Json]) -> FailedEntry:
    """Return a `FailedEntry` for `key` and `history` that increments the failure count in `hits`."""
    failure_count = max((entry.failure_count for entry in _get_failed_entries(hits)), default=0)
    return FailedEntry(key, failure_count + 1, count_assistant_messages(history))


def is_retry_delayed(hits: Sequence[CacheHit], history: list[Json]) -> bool:
    """Return whether the retry delay of a `FailedEntry` in `hits` has not yet elapsed for `history`."""
    return any(
        count_assistant_messages(history) < entry.reply_count + compute_retry_delay_turns(entry.failure_count)
        for entry in _get_failed_entries(hits)
    )


def _get_failed_entries(hits: Sequence[CacheHit]) -> list[FailedEntry]:
    return [hit.entry for hit in hits if isinstance(hit.entry, FailedEntry)]
