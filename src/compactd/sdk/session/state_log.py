"""Synchronizes a session's state with its log. The state changes only after the log write succeeds.

The methods of `SessionLog` block on the store, and are thread-safe.
"""

import secrets
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import msgspec

from compactd.history.messages import Json
from compactd.history.token_estimates import estimate_messages_size
from compactd.history.usage import Usage
from compactd.sdk.session.state import State, TokenCount, TurnEntry, View
from compactd.search import SearchIndex
from compactd.store.errors import SessionConflict, StoreError
from compactd.store.log import Entry, EntryKind, Head, Log

T = TypeVar("T")

# Recall reads the history in pages. Decoding all of it would trigger a slow, full garbage collection.
_PAGE_MESSAGE_COUNT = 500
_KEY_BYTES = 8

_encode_json = msgspec.json.encode


class SessionLog:
    """Reads and appends a session's entries, and updates `state` to match."""

    def __init__(self, entries: Log, session_id: str | None) -> None:
        self._label = format_session_label(session_id)
        self.entries = entries
        self._lock = threading.Lock()
        self._index = SearchIndex()
        head = entries.read_head()
        self.state = State(head)
        view = self._read_view(head.views)
        turns = self._read_turns(view.summarized_count, head.messages)
        last_turn = turns[-1][1] if turns else TurnEntry([])
        stored_options = (
            self._read_entries("setup", head.setups, head.setups, dict)[0][1] if head.setups else {}
        )
        self._set_state(
            State(head, stored_options, usage=last_turn.usage, token_count=last_turn.token_count),
            view,
            _slice_messages(turns, view.summarized_count),
        )

    def refresh_state(self) -> State:
        """Load the latest committed view. Raise `SessionConflict` if another writer appended a turn."""
        with self._lock:
            head = self.entries.read_head()
            local_head = self.state.head
            if (head.key, head.messages) != (local_head.key, local_head.messages):
                raise _build_conflict_error(self._label, head, local_head)
            if head.views != local_head.views:
                self._apply_view(self._read_view(head.views), head.views)
            return self.state

    def initialize_from_snapshot(self, stored_options: Json, view: View, messages: list[Json]) -> None:
        """Write `stored_options`, `view` and `messages` to an empty log, or raise `SessionConflict`."""
        turn_count = sum(message["role"] == "assistant" for message in messages)
        head = Head(secrets.token_hex(_KEY_BYTES), len(messages), turn_count, 1, 1)
        view = msgspec.structs.replace(view, origin_number=1)
        entries = [Entry("setup", 1, _encode_json(stored_options)), Entry("view", 1, _encode_json(view))]
        if messages:
            entries.append(Entry("turn", 0, _encode_json(TurnEntry(messages))))
        with self._lock:
            if not self.entries.append_entries(Head(), head, entries):
                raise SessionConflict(
                    f"{self._label} already exists. Delete it, or restore with a different `id`."
                )
            self._set_state(State(head, stored_options), view, messages)

    def add_turn(
        self,
        base_head: Head,
        messages: list[Json],
        stored_options: Json,
        usage: Usage,
        token_count: TokenCount,
    ) -> None:
        """Append `messages` as a turn built at `base_head`. Concurrent view changes do not conflict."""
        with self._lock:
            state = self.state
            old_head = state.head
            turn = TurnEntry(messages, state.usage + usage, token_count)
            new_head = old_head._replace(
                key=old_head.key or secrets.token_hex(_KEY_BYTES),
                messages=old_head.messages + len(messages),
                turns=old_head.turns + 1,
                setups=old_head.setups + (stored_options != state.stored_options),
            )
            entries = [Entry("turn", old_head.messages, _encode_json(turn))]
            if stored_options != state.stored_options:
                entries.append(Entry("setup", new_head.setups, _encode_json(stored_options)))
            if base_head.messages != old_head.messages or not self.entries.append_entries(
                old_head, new_head, entries
            ):
                raise _build_conflict_error(self._label, self.entries.read_head(), base_head)
            estimated_tokens = state.estimated_tokens + estimate_messages_size(messages).total
            self.state = State(
                new_head,
                stored_options,
                state.view,
                state.tail + messages,
                estimated_tokens,
                turn.usage,
                token_count,
            )

    def update_view(self, transform: Callable[[View, Head], View | None]) -> View | None:
        """Append the view `transform(view, head)`, unless it is None. Concurrent turns do not conflict."""
        with self._lock:
            while True:
                head = self.entries.read_head()
                if head.key != self.state.head.key:
                    raise _build_conflict_error(self._label, head, self.state.head)
                new_head = head._replace(key=head.key or secrets.token_hex(_KEY_BYTES), views=head.views + 1)
                if (view := transform(self._read_view(head.views), head)) is None:
                    return None
                if self.entries.append_entries(
                    head, new_head, [Entry("view", new_head.views, _encode_json(view))]
                ):
                    self.state = replace(self.state, head=self.state.head._replace(key=new_head.key))
                    self._apply_view(view, new_head.views)
                    return view

    def undo_compaction(self, pause_turns: int) -> bool:
        """Restore the previous view and pause compaction for `pause_turns`. Return False if there is none."""

        def build_previous_view(view: View, head: Head) -> View | None:
            if view.previous_number is None:
                return None
            return msgspec.structs.replace(
                self._read_view(view.previous_number),
                usage=view.usage,
                failure_count=0,
                unfinished_job_count=0,
                paused_until_turn=head.turns + pause_turns,
            )

        self.refresh_state()
        return self.update_view(build_previous_view) is not None

    def read_original_messages(self, start: int = 0) -> list[Json]:
        """Return the original messages from index `start`, including the summarized ones."""
        return _slice_messages(self._read_turns(start, self.state.head.messages), start)

    def build_uncompacted_state(self) -> State:
        """Return the state with all compactions reverted, except a block restored from a snapshot."""
        first_view = self._read_view(min(1, self.state.head.views))
        return State(
            view=first_view if first_view.previous_number is None else View(),
            tail=self.read_original_messages(),
        )

    def search_messages(self, run_query: Callable[[SearchIndex], T]) -> T:
        """Add new messages to the search index, and return the result of `run_query` on it."""
        with self._index.lock:
            while (start := self._index.message_count) < (end := self.state.head.messages):
                self._index.extend(
                    _slice_messages(self._read_turns(start, min(end, start + _PAGE_MESSAGE_COUNT)), start)
                )
            return run_query(self._index)

    def _apply_view(self, view: View, number: int) -> None:
        state = self.state
        # Another writer has appended turns. `refresh_state` reports that conflict.
        if view.summarized_count > state.head.messages:
            return
        dropped_count = view.summarized_count - state.view.summarized_count
        tail = (
            state.tail[dropped_count:]
            if dropped_count >= 0
            else self.read_original_messages(view.summarized_count)
        )
        self._set_state(replace(state, head=state.head._replace(views=number)), view, tail)

    def _set_state(self, state: State, view: View, tail: list[Json]) -> None:
        state = replace(state, view=view, tail=tail)
        self.state = replace(state, estimated_tokens=estimate_messages_size(state.messages).total)

    def _read_view(self, number: int) -> View:
        return self._read_entries("view", number, number, View)[0][1] if number else View()

    def _read_turns(self, start: int, end: int) -> list[tuple[int, TurnEntry]]:
        """Return `(number, turn)` for turns that span message indexes `start:end`, or for the last turn."""
        turns = self._read_entries("turn", min(start, end - 1), end - 1, TurnEntry) if end else []
        starts = [number for number, _ in turns]
        ends = [number + len(turn.messages) for number, turn in turns]
        if turns and (starts[0] > start or starts[1:] != ends[:-1] or ends[-1] < end):
            raise _build_corruption_error(self._label, "turn")
        return turns

    def _read_entries(
        self, kind: EntryKind, first_number: int, last_number: int, entry_type: type[T]
    ) -> list[tuple[int, T]]:
        entries = self.entries.read_entries(self.state.head.key, kind, first_number, last_number)
        decode = msgspec.json.Decoder(entry_type).decode
        if not entries and (head := self.entries.read_head()).key != self.state.head.key:
            raise _build_conflict_error(self._label, head, self.state.head)
        if not entries or (kind != "turn" and entries[0].number != first_number):
            raise _build_corruption_error(self._label, kind)
        try:
            return [(entry.number, decode(entry.data)) for entry in entries]
        except ValueError:
            raise _build_corruption_error(self._label, kind) from None


def _slice_messages(turns: list[tuple[int, TurnEntry]], start: int) -> list[Json]:
    messages = [message for _, turn in turns for message in turn.messages]
    return messages[start - turns[0][0] :] if turns else []


def format_session_label(session_id: str | None) -> str:
    """Return the subject that identifies `session_id` in an error message."""
    return "The in-memory session" if session_id is None else f"Session {session_id!r}"


def _build_conflict_error(label: str, actual_head: Head, expected_head: Head) -> SessionConflict:
    if expected_head.key and actual_head.key != expected_head.key:
        return SessionConflict(f"{label} was deleted from its store after it was opened.")
    return SessionConflict(
        f"{label} has a new turn from another writer, so the change was not stored. "
        "Reopen the session to load that turn."
    )


def _build_corruption_error(label: str, kind: EntryKind) -> StoreError:
    return StoreError(
        f"{label} is corrupt: a {kind!r} log entry is missing or cannot be decoded. Restore a backup."
    )
