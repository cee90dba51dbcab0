"""Caches recall's additions to each turn, so that later requests repeat them at the same positions."""

from functools import cached_property

from compactd.apis.recall.additions import RecallAdditions, is_recall_call
from compactd.apis.recall.references import hash_text
from compactd.engine.context import RequestContext
from compactd.engine.conversation_cache import CachedRecall
from compactd.engine.effects import Flow, PutCacheEntry
from compactd.engine.summary.cache import get_entries, get_history_keys
from compactd.engine.summary.entries import RecallEntry, TurnAdditions
from compactd.history.messages import Json, count_assistant_messages, extract_text, get_blocks


class RecallCache:
    """The recall additions of one conversation, each keyed by the history of its request."""

    def __init__(self, context: RequestContext) -> None:
        self._context, self._history = context, context.history
        self._additions_by_key: dict[str, TurnAdditions] = {}
        self._start = len(self._history) + 1

    @cached_property
    def _keys(self) -> list[str]:
        return get_history_keys(self._context)

    @cached_property
    def _assistant_message_count(self) -> int:
        return count_assistant_messages(self._history)

    def load_additions(self, start: int) -> Flow[None]:
        """Load the additions from message index `start`. Query the store only if the local copy is stale."""
        if start >= self._start:
            return
        cached = self._context.conversation.recall
        if cached and self._has_all_additions(cached, start):
            self._additions_by_key = cached.additions_by_key
            if cached.start < start:
                self._additions_by_key = {
                    key: self._additions_by_key[key]
                    for _, key in self._list_turn_keys(start)
                    if key in self._additions_by_key
                }
        else:
            entries = yield from get_entries([key for _, key in self._list_turn_keys(start)], RecallEntry)
            self._additions_by_key = {entry.key: entry.additions for entry in entries}
        self._start = start
        self._update_conversation_cache()

    def _has_all_additions(self, cached: CachedRecall, start: int) -> bool:
        """Return whether `cached` contains all additions from message index `start`."""
        # If more than one reply is new, another worker has served a turn.
        new_reply_count = self._assistant_message_count - cached.reply_count
        return cached.model == self._context.model and cached.start <= start and 0 <= new_reply_count <= 1

    def _update_conversation_cache(self) -> None:
        context = self._context
        context.conversation.recall = CachedRecall(
            context.model, self._start, self._assistant_message_count, self._additions_by_key
        )

    def get_additions(self, start: int, *, include_rounds: bool) -> RecallAdditions:
        """Return the passages from message index `start`, and the recall rounds if `include_rounds`."""
        recalled = RecallAdditions()
        for prefix_length, key in self._list_turn_keys(start) if self._additions_by_key else ():
            if additions := self._additions_by_key.get(key):
                recalled.passages.update(item for item in additions.passages.items() if item[0] >= start)
                if (
                    include_rounds
                    and additions.rounds
                    and self._matches_assistant_message(additions, prefix_length)
                ):
                    recalled.rounds[prefix_length] = additions.rounds
        return recalled

    @property
    def current_additions(self) -> TurnAdditions:
        """The additions from an earlier attempt at the current request, or empty ones."""
        return (
            self._additions_by_key and self._additions_by_key.get(self._build_key(len(self._history)))
        ) or TurnAdditions()

    def store_additions(self, additions: TurnAdditions) -> Flow[None]:
        """Store `additions` for the current request."""
        key = self._build_key(len(self._history))
        self._additions_by_key = {**self._additions_by_key, key: additions}
        self._update_conversation_cache()
        yield PutCacheEntry(RecallEntry(key, additions))

    def _build_key(self, prefix_length: int) -> str:
        # Entries under the prefix "recall" contain complete replies. They are never read, so they expire.
        return f"recall-v2 {self._keys[prefix_length - 1]}"

    def _list_turn_keys(self, start: int) -> list[tuple[int, str]]:
        """Return the history length and cache key of each request from index `start` to the current one."""
        history = self._history
        prefix_lengths = [
            prefix_length
            for prefix_length in range(start, len(history))
            if history[prefix_length]["role"] == "assistant"
        ]
        return [
            (prefix_length, self._build_key(prefix_length))
            for prefix_length in [*prefix_lengths, len(history)]
        ]

    def _matches_assistant_message(self, additions: TurnAdditions, prefix_length: int) -> bool:
        """Return whether `additions` matches the client's assistant message at index `prefix_length`."""
        return prefix_length < len(self._history) and additions.reply_digest == hash_assistant_message(
            get_blocks(self._history[prefix_length])
        )


def hash_assistant_message(blocks: list[Json]) -> str:
    """Hash the non-whitespace text and tool call count of `blocks`, which clients do not normalize."""
    call_count = sum(block["type"] == "tool_use" and not is_recall_call(block) for block in blocks)
    return hash_text(f"{call_count} {''.join(extract_text(blocks).split())}")
