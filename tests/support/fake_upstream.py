"""Strict fake upstreams on loopback sockets. They share no code with compactd.

with FakeUpstream("openai", window=4000) as upstream:
    upstream.queue_replies(ScriptedReply("Hello"), ScriptedError(429, headers={"retry-after": "3"}))
    ...  # Send requests to upstream.url.
    assert upstream.requests[-1].status == 429
"""

import asyncio
import collections
import json
import math
import socket
import threading

from aiohttp import web

from tests.support.fake_anthropic import AnthropicApi
from tests.support.fake_common import (
    IMAGE_TOKENS,
    MODELS,
    RawResponse,
    RecordedRequest,
    RejectionError,
    ScriptedError,
    ScriptedReply,
)
from tests.support.fake_ollama import OllamaApi, TruncatingApi
from tests.support.fake_openai import LlamaCppApi, OpenAIApi, VllmApi
from tests.support.fake_responses import ResponsesApi

__all__ = [
    "IMAGE_TOKENS",
    "MODELS",
    "FakeUpstream",
    "RawResponse",
    "RecordedRequest",
    "ScriptedError",
    "ScriptedReply",
]

API_CLASSES = {"anthropic": AnthropicApi, "responses": ResponsesApi}
CHAT_API_CLASSES = {
    "openai": OpenAIApi,
    "vllm": VllmApi,
    "llamacpp": LlamaCppApi,
    "ollama": OllamaApi,
    "truncating": TruncatingApi,
}
BYTES_PER_TOKEN = 4


def _estimate_tokens(text):
    return math.ceil(len(text.encode()) / BYTES_PER_TOKEN)


def make_default_reply(request):
    return ScriptedReply("<summary>Summary so far.</summary>" if request.is_summary else "ok")


class FakeUpstream:
    """An HTTP server that validates and records requests, and returns scripted replies.

    `kind` is "anthropic", "openai" or "responses". `flavor` selects a chat server in `CHAT_API_CLASSES`.
    `window` is the context window in tokens, as measured by `count_tokens`.
    """

    def __init__(self, kind, window=None, flavor=None, count_tokens=None):
        self.kind = kind
        self.flavor = (flavor or "vllm") if kind == "openai" else None
        self.window = window
        self.count_tokens = count_tokens or _estimate_tokens
        # Runs on the server's event loop, so it must not block: use `ScriptedReply.release_event`.
        self.reply_factory = make_default_reply
        self.publish_window = True
        self.binds_thinking = False
        self.extra_fields = set()  # Additional top-level request fields to accept.
        self.models = list(MODELS)
        self.keep_requests = True
        self.requests = []
        self.probe_paths = []  # Paths of all non-generation requests.
        self.cancelled_count = 0
        self._queued_replies = collections.deque()
        self.api = (API_CLASSES.get(kind) or CHAT_API_CLASSES[self.flavor])(self)

    def queue_replies(self, *replies):
        """Queue `replies` for the next valid requests. They take precedence over `reply_factory`."""
        self._queued_replies.extend(replies)

    def make_signed_block(self, content):
        """Return a compaction block with this upstream's signature. It rejects any other signature."""
        return self.api.make_signed_block(content)

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = self.origin + ("" if self.kind == "anthropic" else "/v1")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._runner = asyncio.run_coroutine_threadsafe(self._start_server(listener), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop_server(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start_server(self, listener):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle_request)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=2048).start()
        return runner

    async def _stop_server(self):
        await self._runner.cleanup()
        pending_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)

    async def _handle_request(self, http_request):
        raw_body = await http_request.read()
        body = json.loads(raw_body) if raw_body else {}
        api = self.api.get_generation_api(http_request.path, body) if http_request.method == "POST" else None
        if api is None:
            self.probe_paths.append(http_request.path)
            probe_body = self.api.handle_discovery_request(http_request, body)
            if probe_body is None:
                return web.Response(status=404, text="not found")
            return web.json_response(probe_body)
        request = RecordedRequest(
            body, raw_body, {name.lower(): value for name, value in http_request.headers.items()}
        )
        try:
            return await self._generate_response(http_request, api, request)
        except (asyncio.CancelledError, ConnectionError):
            self.cancelled_count += 1
            raise asyncio.CancelledError from None

    async def _generate_response(self, http_request, api, request):
        try:
            _validate_request(api, request)
        except RejectionError as rejection:
            request.status, request.rejection_message = rejection.status, rejection.message
            if rejection.frames:
                return await _send_frames(
                    http_request, ScriptedReply(), api.stream_content_type, rejection.frames
                )
            return web.json_response(
                rejection.body or api.make_error_body(rejection.status, rejection.message),
                status=rejection.status,
            )
        finally:
            if self.keep_requests:
                self.requests.append(request)
        reply = self._queued_replies.popleft() if self._queued_replies else self.reply_factory(request)
        request.status = 200 if isinstance(reply, ScriptedReply) else reply.status
        if isinstance(reply, RawResponse):
            headers = {"content-type": reply.content_type, **reply.headers}
            return web.Response(status=reply.status, body=reply.body, headers=headers)
        if isinstance(reply, ScriptedError):
            body = api.make_error_body(reply.status, reply.message or "Scripted failure.")
            return web.json_response(body, status=reply.status, headers=reply.headers)
        await asyncio.sleep(reply.delay)
        while reply.release_event and not reply.release_event.is_set():
            await asyncio.sleep(0.01)
        if request.body.get("stream"):
            return await _send_frames(
                http_request, reply, api.stream_content_type, list(api.build_frames(request, reply))
            )
        response_body = json.dumps(api.build_response(request, reply)).encode()
        if reply.disconnects:
            return await _send_frames(
                http_request, reply, "application/json", [response_body[: len(response_body) // 2]]
            )
        return web.Response(body=response_body, content_type="application/json", headers=reply.headers)


def _validate_request(api, request):
    """Raise `RejectionError` if `request` is invalid. Malformed bodies get a 400, as on real servers."""
    try:
        api.validate_request(request)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise RejectionError(f"A parameter is missing or has the wrong type: {error!r}") from error


async def _send_frames(http_request, reply, content_type, frames):
    response = web.StreamResponse(headers={"content-type": content_type, **reply.headers})
    await response.prepare(http_request)
    for frame in frames:
        await response.write(frame)
        if reply.chunk_delay:
            await asyncio.sleep(reply.chunk_delay)
    if reply.disconnects:
        await asyncio.sleep(0.05)  # Let the client read the frames before the connection closes.
        if http_request.transport:
            http_request.transport.close()
    return response
