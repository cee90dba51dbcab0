"""Composes the `HttpUpstream` for each value of the `api` setting, and selects the passthrough API."""

from compactd.apis.chat.outbound.codec import ChatCodec
from compactd.apis.chat.outbound.passthrough import ChatPassthroughCodec
from compactd.apis.messages.outbound.codec import MessagesCodec
from compactd.apis.responses.outbound.codec import ResponsesCodec, ResponsesPassthroughCodec
from compactd.engine.clock import SYSTEM_CLOCK, Clock
from compactd.upstreams.http_upstream import HttpUpstream
from compactd.upstreams.servers.anthropic import AnthropicServer
from compactd.upstreams.servers.openai import OpenAIServer


def create_upstream(base_url: str, api: str, clock: Clock = SYSTEM_CLOCK) -> HttpUpstream:
    """Return the upstream at `base_url`. `api` is `anthropic`, `openai` or `responses`.

    `clock` expires what the upstream caches about its models. Pass the same one to `Services`.
    """
    if api == "anthropic":
        return HttpUpstream(AnthropicServer(base_url, clock), MessagesCodec)
    if api == "responses":
        server = OpenAIServer(base_url, clock, has_passthrough=True)
        return HttpUpstream(server, ResponsesCodec, ResponsesPassthroughCodec)
    return HttpUpstream(OpenAIServer(base_url, clock, has_passthrough=False), ChatCodec)


def create_chat_passthrough(
    base_url: str | None, api: str, clock: Clock = SYSTEM_CLOCK
) -> HttpUpstream | None:
    """Return a separate upstream for chat clients, or None if their requests must be translated.

    It needs separate limits: Ollama truncates an oversized passthrough request, but rejects a translated one.
    """
    if base_url is None or api != "openai":
        return None
    return HttpUpstream(OpenAIServer(base_url, clock, has_passthrough=True), ChatCodec, ChatPassthroughCodec)


def is_passthrough(upstream: object, client_api: str) -> bool:
    """Return whether `upstream` forwards requests in `client_api` without translating them."""
    return isinstance(upstream, HttpUpstream) and upstream.is_passthrough(client_api)
