"""`Session`, which runs turns in the calling thread and background compactions in a daemon thread."""

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar

from anthropic.types.beta import BetaMessage

from compactd.engine.effects import Flow, Invoke, RunBlocking, Sleep, StartBackgroundJob
from compactd.history.messages import Json
from compactd.runtime.drivers import run_flow
from compactd.sdk.session.base import DEFAULT_RECALL_LIMIT, BaseSession, Content
from compactd.sdk.session.compaction import Compaction
from compactd.sdk.session.streams import ReplyStream
from compactd.search import Passage

T = TypeVar("T")


class Session(BaseSession):
    """A conversation with automatic compaction and, if it has an `id`, durable storage.

    Used as a context manager, it calls `close` on exit.

    Attributes:
        id: The ID under which the session is stored, or None for an in-memory session.
    """

    _is_async = False

    def _init_concurrency(self) -> None:
        self._turn_lock = threading.RLock()
        self._job: threading.Thread | None = None

    def send(
        self, content: Content | None = None, *, system_message: Content | None = None, **options: Any
    ) -> BetaMessage:
        """Send one turn, and append it to the history unless it fails or its stop reason is `refusal`.

        Args:
            content: The user message, as text, a content block or a list of blocks. Omit it to continue
                after a `pause_turn` stop reason.
            system_message: A system message to insert after `content`, which also applies to later turns:
                text, blocks, or a dict with `content`, `clear_at` or `output_config`.
            **options: SDK arguments for this request only.

        Returns:
            The assistant message, as the SDK returns it.

        Raises:
            ValueError: If an argument is invalid or the session is closed. No request is sent.
            CompactionUnsupported: If the server does not support compaction for the model.
            IncompleteReply: If the response has no stop reason.
            SessionConflict: If another writer appended a turn or deleted the session.
            StoreError: If the store cannot be read or written.
            anthropic.APIError: If the request fails.
        """
        with self._turn_lock:
            reply: BetaMessage = self._run_flow(
                self._call_runner(lambda runner: runner.send_turn(content, system_message, options))
            )
        return reply

    @contextmanager
    def stream(
        self, content: Content | None = None, *, system_message: Content | None = None, **options: Any
    ) -> Iterator[ReplyStream]:
        """Send one turn as a stream, and append it to the history once the stream is fully read.

        Args:
            content: The user message, as for `send`.
            system_message: A system message to insert after `content`, as for `send`.
            **options: SDK arguments for this request only.

        Yields:
            A stream with the interface of the SDK's message stream.

        Raises:
            IncompleteReply: During iteration, if the stream ends before `message_stop`.
            CompactdError: In the other cases listed for `send`.
            anthropic.APIError: If the request fails.
        """
        with ExitStack() as exit_stack:

            def open_stream(**request: Any) -> Any:
                return exit_stack.enter_context(self._client.beta.messages.stream(**request))

            with self._turn_lock:
                sent_turn = self._run_flow(
                    self._call_runner(
                        lambda runner: runner.start_turn(open_stream, content, system_message, options)
                    )
                )
            yield ReplyStream(
                sent_turn.response,
                lambda reply: self._run_flow(self._get_runner().finish_turn(sent_turn, reply)),
            )

    def compact(self, instructions: str | None = None, *, keep_turns: int | None = None) -> Compaction | None:
        """Summarize the older turns immediately.

        Args:
            instructions: A prompt that replaces the default summarization prompt.
            keep_turns: The number of latest turns to retain verbatim. Defaults to the session's option.

        Returns:
            The compaction, or None if no summary was produced. In that case the history is unchanged.

        Raises:
            ValueError: If `keep_turns` is invalid or the session is closed.
            CompactionUnsupported: If the server does not support compaction for the model.
            SessionConflict: If another writer appended a turn or deleted the session.
            StoreError: If the store cannot be read or written.
            anthropic.APIError: If the summary request fails.
        """
        return self._run_flow(
            self._call_runner(lambda runner: runner.compact_history(instructions, keep_turns))
        )

    def undo(self) -> bool:
        """Revert the last compaction, retain the later turns, and pause automatic compaction for 4 turns.

        Returns:
            True if a compaction was reverted, or False if there is none.

        Raises:
            ValueError: If the session is closed.
            SessionConflict: If another writer appended a turn or deleted the session.
            StoreError: If the store cannot be read or written.
        """
        return self._run_flow(self._undo_compaction())

    def recall(self, query: str, limit: int = DEFAULT_RECALL_LIMIT) -> list[Passage]:
        """Search the original messages, including the summarized ones.

        Args:
            query: The search text.
            limit: The maximum number of passages.

        Returns:
            The matching passages, best match first, with secrets redacted.

        Raises:
            SessionConflict: If unindexed messages cannot be read because the session was deleted.
            StoreError: If the store cannot be read.
        """
        return self._run_flow(self._search_passages(query, limit))

    def answer_recall(self, call: Any) -> Json:
        """Execute the model's call of `RECALL_TOOL`.

        Args:
            call: The `tool_use` block, such as an item of `pending_calls`.

        Returns:
            The `tool_result` block to pass to `send`.

        Raises:
            SessionConflict: If unindexed messages cannot be read because the session was deleted.
            StoreError: If the store cannot be read.
        """
        return self._run_flow(self._answer_recall(call))

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the background compaction that this object started, if any.

        Args:
            timeout: The maximum wait in seconds, or None for no limit.

        Returns:
            False if the compaction is still running, otherwise True.
        """
        if job := self._job:
            job.join(timeout)
        return not (job and job.is_alive())

    def close(self) -> None:
        """Close the session without blocking. The client stays open.

        A running background compaction is still committed, unless the process exits first.
        """
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_flow(self, flow: Flow[T]) -> T:
        handlers = {
            Invoke: lambda effect: effect.function(),
            RunBlocking: lambda effect: effect.function(),
            Sleep: lambda effect: time.sleep(effect.seconds),
            StartBackgroundJob: self._start_job,
        }
        return run_flow(flow, handlers)

    def _start_job(self, effect: StartBackgroundJob) -> Callable[[], bool]:
        job = threading.Thread(
            target=contextvars.copy_context().run,
            name="compactd",
            args=(self._run_flow, effect.job),
            daemon=True,
        )
        job.start()
        self._job = job
        return job.is_alive
