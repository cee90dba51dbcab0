"""Wrappers for the SDK's message streams that commit the turn before yielding the final event."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from anthropic.types.beta import BetaMessage


class _CommittingStream:
    def __init__(self, stream: Any, commit_turn: Callable[[Any], Any]) -> None:
        self._stream = stream
        self._commit_turn = commit_turn
        self._reply: Any = None
        self._is_committed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _capture_final_message(self, event: Any) -> bool:
        """Store the assistant message if `event` is `message_stop`, and return whether one is stored."""
        if event.type == "message_stop":
            self._reply = event.message
        return self._reply is not None


def _get_delta_text(event: Any) -> str | None:
    """Return the text of `event` if it is a text delta that a resumed stream did not replay, else None."""
    is_text = event.type == "content_block_delta" and event.delta.type == "text_delta"
    return event.delta.text if is_text and not event.replayed else None


class ReplyStream(_CommittingStream):
    """A wrapper for the SDK's message stream that commits the turn on `message_stop`."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        event = next(self._stream, None)
        if not self._is_committed and (event is None or self._capture_final_message(event)):
            self._commit_turn(self._reply)
            self._is_committed = True
        if event is None:
            raise StopIteration
        return event

    @property
    def text_stream(self) -> Iterator[str]:
        """An iterator over the assistant message's text deltas."""
        return (text for event in self if (text := _get_delta_text(event)) is not None)

    def until_done(self) -> None:
        """Consume the remaining events, which commits the turn."""
        for _ in self:
            pass

    def get_final_message(self) -> BetaMessage:
        """Consume the stream, and return the complete assistant message."""
        self.until_done()
        message: BetaMessage = self._stream.get_final_message()
        return message

    def get_final_text(self) -> str:
        """Consume the stream, and return the text of the assistant message."""
        self.until_done()
        return str(self._stream.get_final_text())


class AsyncReplyStream(_CommittingStream):
    """The asyncio equivalent of `ReplyStream`."""

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        event = await anext(self._stream, None)
        if not self._is_committed and (event is None or self._capture_final_message(event)):
            await self._commit_turn(self._reply)
            self._is_committed = True
        if event is None:
            raise StopAsyncIteration
        return event

    @property
    def text_stream(self) -> AsyncIterator[str]:
        """An iterator over the assistant message's text deltas."""
        return (text async for event in self if (text := _get_delta_text(event)) is not None)

    async def until_done(self) -> None:
        """Consume the remaining events, which commits the turn."""
        async for _ in self:
            pass

    async def get_final_message(self) -> BetaMessage:
        """Consume the stream, and return the complete assistant message."""
        await self.until_done()
        message: BetaMessage = await self._stream.get_final_message()
        return message

    async def get_final_text(self) -> str:
        """Consume the stream, and return the text of the assistant message."""
        await self.until_done()
        return str(await self._stream.get_final_text())
