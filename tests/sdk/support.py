"""Helpers that run one test against both sync and async clients and sessions."""

import asyncio
import inspect
import threading
from collections.abc import AsyncIterator
from contextlib import contextmanager

import anthropic

import compactd
from tests.support.fake_upstream import ScriptedReply

MODEL = "test-model"
ON_DEMAND_BETA = "compact-2026-09-04"
TOOLS = [{"name": "look", "input_schema": {"type": "object"}}]


def make_filler_text(number, words=100):
    return f"Message {number}. " + "lorem ipsum dolor sit amet " * (words // 5)


def get_summary_requests(upstream):
    return [request for request in upstream.requests if request.is_summary]


def get_compaction_block(messages):
    """Return the first block of `messages` if it is a compaction block, otherwise None."""
    first_block = messages[0]["content"][0] if messages else None
    return first_block if isinstance(first_block, dict) and first_block["type"] == "compaction" else None


def make_tool_result(call, content="done"):
    return {"type": "tool_result", "tool_use_id": call["id"], "content": content}


def set_summary_reply(upstream, summary):
    upstream.reply_factory = lambda request: summary if request.is_summary else ScriptedReply("ok")


def block_summary_responses(upstream):
    """Block summary responses from `upstream` until the returned event is set."""
    release_event = threading.Event()
    set_summary_reply(upstream, ScriptedReply("<summary>Held.</summary>", release_event=release_event))
    return release_event


class BlockingProxy:
    """A synchronous proxy for an async object whose event loop runs in another thread."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def _resolve_value(self, value):
        if inspect.isawaitable(value):

            async def await_value(awaitable):
                return await awaitable

            value = asyncio.run_coroutine_threadsafe(await_value(value), self._loop).result()
        is_async = isinstance(value, AsyncIterator) or hasattr(value, "__aenter__")
        return BlockingProxy(value, self._loop) if is_async or "Async" in type(value).__name__ else value

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return (
            (lambda *args, **kwargs: self._resolve_value(value(*args, **kwargs)))
            if callable(value)
            else self._resolve_value(value)
        )

    def __enter__(self):
        return self._resolve_value(self._target.__aenter__())

    def __exit__(self, *exc_info):
        return self._resolve_value(self._target.__aexit__(*exc_info))

    def __iter__(self):
        items = aiter(self._target)
        while (item := self._resolve_value(anext(items, None))) is not None:
            yield item


class SdkFactory:
    """Creates sync clients and sessions or, given `loop`, async ones with the same interface."""

    def __init__(self, loop=None):
        self.loop = loop
        self.session_class = compactd.AsyncSession if loop else compactd.Session

    def wrap_in_blocking_proxy(self, value):
        return BlockingProxy(value, self.loop) if self.loop else value

    def make_client(self, url, kind="Anthropic", **options):
        credentials = {"api_key": "key"} if kind == "Anthropic" else {}
        client_class = getattr(anthropic, "Async" * bool(self.loop) + kind)
        return client_class(base_url=url, **{"max_retries": 0, **credentials, **options})

    def make_session(self, client, **options):
        return self.wrap_in_blocking_proxy(
            self.session_class(client, **{"model": MODEL, "max_tokens": 200, **options})
        )

    def restore_session(self, client, snapshot, **options):
        return self.wrap_in_blocking_proxy(self.session_class.restore(client, snapshot, **options))


@contextmanager
def start_event_loop():
    """Yield an event loop that runs in a background thread."""
    started, stop = threading.Event(), asyncio.Event()
    loops = []

    async def wait_for_stop_event():
        loops.append(asyncio.get_running_loop())
        started.set()
        await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=[wait_for_stop_event()], daemon=True)
    thread.start()
    started.wait()
    try:
        yield loops[0]
    finally:
        loops[0].call_soon_threadsafe(stop.set)
        thread.join()
