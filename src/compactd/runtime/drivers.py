"""The blocking and async drivers that run a flow.

The caller provides a handler for each effect type that it supports. A handler's exception is thrown into the
flow. An effect without a handler is a bug, and raises `TypeError` to the caller.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from compactd.engine.effects import Effect, Flow
from compactd.engine.events import FlowEvent, OffloadToThread

Handlers: TypeAlias = Mapping[Any, Any]
"""Maps each effect type to its handler. The handler for the event base class is the default for events."""

T = TypeVar("T")


@dataclass(slots=True)
class _FlowResult(Generic[T]):
    result: T


def _advance_flow(flow: Flow[T], result: Any, error: Exception | None) -> Effect | _FlowResult[T]:
    try:
        return flow.throw(error) if error else flow.send(result)
    except StopIteration as stop_iteration:
        return _FlowResult(stop_iteration.value)
    finally:
        # The traceback references this frame. Break the cycle, or the request would stay in memory.
        del error


def ignore_event(_event: Effect) -> None:
    """Discard an event that the caller does not use."""


def _get_handler(effect: Effect, handlers: Handlers) -> Callable[[Any], Any]:
    effect_type = (
        FlowEvent if isinstance(effect, FlowEvent) and type(effect) not in handlers else type(effect)
    )
    handler: Callable[[Any], Any] | None = handlers.get(effect_type)
    if handler is None:
        raise TypeError(f"`handlers` has no entry for the effect type {type(effect).__name__}.")
    return handler


def run_flow(flow: Flow[T], handlers: Handlers) -> T:
    """Run `flow` to completion in the current thread with `handlers`, and return its result."""
    result, error = None, None
    try:
        while not isinstance(effect := _advance_flow(flow, result, error), _FlowResult):
            handler = _get_handler(effect, handlers)
            try:
                result, error = handler(effect), None
            except Exception as handler_error:
                error = handler_error
        return effect.result
    finally:
        del error
        flow.close()


async def run_flow_async(
    flow: Flow[T], handlers: Handlers, *, in_thread: bool = False, allow_offload: bool = False
) -> T:
    """Run `flow` to completion, awaiting the results of `handlers`, and return its result.

    Args:
        flow: The generator of effects.
        handlers: A sync or async handler for each effect type.
        in_thread: Whether to advance `flow` in a worker thread, so that it does not block the event loop.
        allow_offload: Whether to switch to a worker thread once `flow` yields `OffloadToThread`.
    """
    import asyncio

    result, error, advance_future = None, None, None
    try:
        while True:
            if in_thread:
                advance_future = asyncio.get_running_loop().run_in_executor(
                    None, _advance_flow, flow, result, error
                )
                effect = await asyncio.shield(advance_future)
            else:
                effect = _advance_flow(flow, result, error)
            if isinstance(effect, _FlowResult):
                return effect.result
            in_thread |= allow_offload and isinstance(effect, OffloadToThread)
            handler = _get_handler(effect, handlers)
            try:
                result, error = handler(effect), None
                if isinstance(result, Awaitable):
                    result = await result
            except Exception as handler_error:
                result, error = None, handler_error
    finally:
        if advance_future is None or advance_future.done():
            flow.close()
        else:
            # The task was cancelled, and a generator cannot be closed while another thread runs it.
            advance_future.add_done_callback(lambda _: flow.close())
        del error, advance_future
