"""`AsyncSession`, which runs turns on the event loop and blocking store operations in a thread."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self, TypeVar

from anthropic.types.beta import BetaMessage

from compactd.engine.effects import Flow, Invoke, RunBlocking, Sleep, StartBackgroundJob
from compactd.history.messages import Json
from compactd.runtime.drivers import run_flow_async
from compactd.sdk.session.base import DEFAULT_RECALL_LIMIT, BaseSession, Content
from compactd.sdk.session.compaction import Compaction
from compactd.sdk.session.streams import AsyncReplyStream
from compactd.search import Passage

T = TypeVar("T")

# The event loop references tasks only weakly, and a background job can outlive its session.
_BACKGROUND_TASKS: set[asyncio.Task[None]] = set()


class AsyncSession(BaseSession):
    """The asyncio equivalent of `Session`.

    It reads its store in a thread on `async with` or the first awaited call. `restore` with an `id` blocks
    the event loop, as does reading a property or calling `snapshot` before the store has been read.

    Attributes:
        id: The ID under which the session is stored, or None for an in-memory session.
    """

    _is_async = True

    def _init_concurrency(self) -> None:
        self._turn_lock = asyncio.Lock()
        self._job: asyncio.Task[None] | None = None

    async def send(
        self, content: Content | None = None, *, system_message: Content | None = None, **options: Any
    ) -> BetaMessage:
        """Send one turn, and append it to the history unless it fails or its stop reason is `refusal`.

        Args:
            content: The user message, as for `Session.send`.
            system_message: A system message to insert after `content`, as for `Session.send`.
            **options: SDK arguments for this request only.

        Returns:
            The assistant message, as the SDK returns it.

        Raises:
            CompactdError: In the cases listed for `Session.send`.
            anthropic.APIError: If the request fails.
        """
        async with self._turn_lock:
            reply: BetaMessage = await self._run_flow(
                self._call_runner(lambda runner: runner.send_turn(content, system_message, options))
            )
        return reply

    @asynccontextmanager
    async def stream(
        self, content: Content | None = None, *, system_message: Content | None = None, **options: Any
    ) -> AsyncIterator[AsyncReplyStream]:
        """Send one turn as a stream, and append it to the history once the stream is fully read.

        Args:
            content: The user message, as for `Session.send`.
            system_message: A system message to insert after `content`, as for `Session.send`.
            **options: SDK arguments for this request only.

        Yields:
            A stream with the interface of the SDK's async message stream.

        Raises:
            CompactdError: In the cases listed for `Session.stream`.
            anthropic.APIError: If the request fails.
        """
        async with AsyncExitStack() as exit_stack:

            def open_stream(**request: Any) -> Any:
                return exit_stack.enter_async_context(self._client.beta.messages.stream(**request))

            async with self._turn_lock:
                sent_turn = await self._run_flow(
                    self._call_runner(
                        lambda runner: runner.start_turn(open_stream, content, system_message, options)
                    )
                )
            yield AsyncReplyStream(
                sent_turn.response,
                lambda reply: self._run_flow(self._get_runner().finish_turn(sent_turn, reply)),
            )

    async def compact(
        self, instructions: str | None = None, *, keep_turns: int | None = None
    ) -> Compaction | None:
        """Summarize the older turns immediately.

        Args:
            instructions: A prompt that replaces the default summarization prompt.
            keep_turns: The number of latest turns to retain verbatim. Defaults to the session's option.

        Returns:
            The compaction, or None if no summary was produced. In that case the history is unchanged.

        Raises:
            CompactdError: In the cases listed for `Session.compact`.
            anthropic.APIError: If the summary request fails.
        """
        return await self._run_flow(
            self._call_runner(lambda runner: runner.compact_history(instructions, keep_turns))
        )

    async def undo(self) -> bool:
        """Revert the last compaction, retain the later turns, and pause automatic compaction for 4 turns.

        Returns:
            True if a compaction was reverted, or False if there is none.

        Raises:
            CompactdError: In the cases listed for `Session.undo`.
        """
        return await self._run_flow(self._undo_compaction())

    async def recall(self, query: str, limit: int = DEFAULT_RECALL_LIMIT) -> list[Passage]:
        """Search the original messages, including the summarized ones.

        Args:
            query: The search text.
            limit: The maximum number of passages.

        Returns:
            The matching passages, best match first, with secrets redacted.

        Raises:
            CompactdError: In the cases listed for `Session.recall`.
        """
        return await self._run_flow(self._search_passages(query, limit))

    async def answer_recall(self, call: Any) -> Json:
        """Execute the model's call of `RECALL_TOOL`.

        Args:
            call: The `tool_use` block, such as an item of `pending_calls`.

        Returns:
            The `tool_result` block to pass to `send`.

        Raises:
            CompactdError: In the cases listed for `Session.answer_recall`.
        """
        return await self._run_flow(self._answer_recall(call))

    async def wait(self, timeout: float | None = None) -> bool:
        """Wait for the background compaction that this object started, if any.

        Args:
            timeout: The maximum wait in seconds, or None for no limit.

        Returns:
            False if the compaction is still running, otherwise True.
        """
        if not self._job or self._job.done():
            return True
        _, pending_tasks = await asyncio.wait([self._job], timeout=timeout)
        return not pending_tasks

    async def close(self) -> None:
        """Close the session without blocking. The client stays open.

        A durable session's background compaction is still committed, unless the event loop stops first.
        An in-memory session's is cancelled.
        """
        self._is_closed = True
        if self._job and self.id is None:  # Without a store, the summary would be unreachable.
            self._job.cancel()

    async def __aenter__(self) -> Self:
        await self._run_flow(self._require_open_runner())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_flow(self, flow: Flow[T]) -> T:
        handlers = {
            Invoke: lambda effect: effect.function(),
            RunBlocking: lambda effect: asyncio.to_thread(effect.function),
            Sleep: lambda effect: asyncio.sleep(effect.seconds),
            StartBackgroundJob: self._start_job,
        }
        return await run_flow_async(flow, handlers)

    def _start_job(self, effect: StartBackgroundJob) -> Callable[[], bool]:
        job = self._job = asyncio.create_task(self._run_flow(effect.job))
        _BACKGROUND_TASKS.add(job)
        job.add_done_callback(_BACKGROUND_TASKS.discard)
        return lambda: not job.done() and job.get_loop().is_running()
