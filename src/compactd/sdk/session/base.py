"""The option validation and the flows that `Session` and `AsyncSession` share."""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from compactd.engine.effects import Flow, RunBlocking
from compactd.engine.planner import SILENT_FAILURE_RETRY_TURNS
from compactd.history.decoding import convert_to_json_value
from compactd.history.messages import Json
from compactd.history.usage import Usage
from compactd.sdk.session.compaction import Compaction
from compactd.sdk.session.errors import InvalidInputError
from compactd.sdk.session.requests import find_pending_client_calls, normalize_options
from compactd.sdk.session.snapshots import build_snapshot, parse_snapshot
from compactd.sdk.session.state_log import SessionLog, format_session_label
from compactd.sdk.session.turns import TurnRunner, validate_count
from compactd.search import Passage, run_recall_tool
from compactd.search.passages import search_top_passages
from compactd.store.log import Log, MemoryLog

Content: TypeAlias = str | Mapping[str, Any] | Iterable[Any]

T = TypeVar("T")

DEFAULT_RECALL_LIMIT = 5


class BaseSession:
    """The members that are identical in `Session` and `AsyncSession`."""

    _is_async: ClassVar[bool]

    def __init__(
        self,
        client: Any,
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        system: str | Iterable[Any] | None = None,
        tools: Iterable[Any] | None = None,
        compact_at: int | None = None,
        keep_turns: int | None = None,
        id: str | None = None,
        store: str | os.PathLike[str] | None = None,
        on_compaction: Callable[[Compaction], Any] | None = None,
        **options: Any,
    ) -> None:
        """Create a session, or reopen the durable session `id`.

        On reopening, `model`, `max_tokens`, `system`, `tools`, `thinking`, `betas`, `compact_at` and
        `keep_turns` default to their stored values.

        Args:
            client: An `anthropic` client: sync for `Session`, async for `AsyncSession`. It must be wrapped
                with `compactd.wrap`, or connect to a server that supports compaction.
            model: The model name. Required for a new session.
            max_tokens: The output token limit of each response. Defaults to 8,192.
            system: The system prompt, as in the SDK.
            tools: The tool definitions, as in the SDK.
            compact_at: The request size in tokens at which a background compaction starts. Defaults to 60%
                of the model's window, or 100,000 if the window is unknown.
            keep_turns: The number of latest turns to retain verbatim. Defaults to 2, or fewer if they
                would exceed half of `compact_at`.
            id: The ID under which the session is stored. Without it, the session is in memory only.
            store: A `postgresql://` URL, a `sqlite:///` URL or a file path. Defaults to `COMPACTD_STORE`,
                then to `compactd.db` in compactd's home directory.
            on_compaction: A callback that receives each `Compaction`, in the thread or task that produced
                it. Its exceptions are logged, not raised.
            **options: SDK arguments to send with every request, such as `thinking` or `betas`.

        Raises:
            TypeError: If `client` is not an `anthropic` client of the required type.
            ValueError: If an option is invalid, or a new session has no `model`.
            StoreError: If `id` is invalid or the store cannot be read. An `AsyncSession` with an `id`
                raises this, and the error for a missing `model`, on first use.
        """
        if not hasattr(client, "middleware"):
            raise TypeError(
                f"`client` must be a client of the anthropic package, got {type(client).__name__}."
            )
        if inspect.iscoroutinefunction(client.close) != self._is_async:
            raise TypeError(
                "Session requires a sync `client` and AsyncSession an async `client`, "
                f"got {type(client).__name__}."
            )
        if store is not None and id is None:
            raise InvalidInputError("`id` is required when `store` is set.")
        validate_count("compact_at", compact_at, minimum=1)
        validate_count("keep_turns", keep_turns, minimum=0)
        validate_count("max_tokens", max_tokens, minimum=1)
        named_options = {"model": model, "max_tokens": max_tokens, "system": system, "tools": tools}
        options = normalize_options(
            {**options, **named_options, "compact_at": compact_at, "keep_turns": keep_turns}
        )
        self.id = id
        self._client = client
        self._store = store
        self._create_turn_runner = partial(TurnRunner, client, options=options, on_compaction=on_compaction)
        self._turn_runner: TurnRunner | None = None
        self._open_lock = threading.Lock()
        self._is_closed = False
        self._init_concurrency()
        if id is None or not self._is_async:
            self._get_runner()

    @classmethod
    def restore(cls, client: Any, snapshot: Mapping[str, Any], **options: Any) -> Self:
        """Create a session from a snapshot.

        Args:
            client: An `anthropic` client, as for the constructor.
            snapshot: The result of `snapshot()` or `SessionStore.export()`.
            **options: Constructor keywords, which override the options in `snapshot`. With an `id`, the
                session is stored immediately.

        Returns:
            The restored session.

        Raises:
            CompactdError: If `snapshot` or an option is invalid, or a later release wrote `snapshot`.
            SessionConflict: If a session with the given `id` already exists.
            StoreError: If the store cannot be opened or written.
        """
        saved_options, view, tail = parse_snapshot(snapshot)
        overrides = {name: value for name, value in options.items() if value is not None}
        session = cls(client, **(saved_options | overrides))
        runner = session._get_runner()
        runner.log.initialize_from_snapshot(runner.stored_options, view, tail)
        return session

    @property
    def messages(self) -> list[Json]:
        """A copy of the next request's history: the compaction block, if any, then the later messages."""
        return list(map(convert_to_json_value, self._get_runner().log.state.messages))

    @property
    def pending_calls(self) -> list[Json]:
        """The last assistant message's `tool_use` blocks. An unanswered one gets an error result."""
        return list(map(convert_to_json_value, find_pending_client_calls(self._get_runner().log.state.tail)))

    @property
    def usage(self) -> Usage:
        """The token usage of all of the session's requests, including summary requests."""
        state = self._get_runner().log.state
        return state.usage + state.view.usage

    def snapshot(self) -> Json:
        """Export the session's current state.

        Returns:
            A JSON-serializable dict for `restore`, with the stored options, the compaction block and the
            later messages. It does not contain the summarized messages.
        """
        runner = self._get_runner()
        return build_snapshot(runner.log.state, runner.stored_options)

    def _init_concurrency(self) -> None:
        """Initialize the turn lock and the background job, whose types depend on the subclass."""

    def _get_runner(self) -> TurnRunner:
        with self._open_lock:
            self._turn_runner = self._turn_runner or self._create_turn_runner(
                SessionLog(self._open_log(), self.id)
            )
            return self._turn_runner

    def _open_log(self) -> Log:
        if self.id is None:
            return MemoryLog()
        from compactd.sdk.session.session_store import open_session_tables

        return open_session_tables(self._store).open_log(self.id)

    def _require_open_runner(self) -> Flow[TurnRunner]:
        if self._is_closed:
            raise InvalidInputError(
                f"{format_session_label(self.id)} is closed. Create a new `{type(self).__name__}`."
            )
        return self._turn_runner or (yield RunBlocking(self._get_runner))

    def _call_runner(self, action: Callable[[TurnRunner], Flow[T]]) -> Flow[T]:
        runner = yield from self._require_open_runner()
        return (yield from action(runner))

    def _undo_compaction(self) -> Flow[bool]:
        runner = yield from self._require_open_runner()
        return bool((yield RunBlocking(partial(runner.log.undo_compaction, SILENT_FAILURE_RETRY_TURNS))))

    def _search_passages(self, query: str, limit: int) -> Flow[list[Passage]]:
        find_top_passages = partial(search_top_passages, query=convert_to_json_value(query), limit=limit)
        return list((yield RunBlocking(lambda: self._get_runner().log.search_messages(find_top_passages))))

    def _answer_recall(self, call: Any) -> Flow[Json]:
        call = convert_to_json_value(call)
        text = yield RunBlocking(
            lambda: self._get_runner().log.search_messages(partial(run_recall_tool, arguments=call["input"]))
        )
        return {"type": "tool_result", "tool_use_id": call["id"], "content": text}
