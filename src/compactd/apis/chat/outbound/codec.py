"""The codec that translates between Messages and an upstream's dialect of Chat Completions."""

from collections.abc import Mapping
from dataclasses import replace

from compactd.apis.chat.outbound.decoder import ChatDecoder
from compactd.apis.chat.outbound.ollama import build_ollama_request
from compactd.apis.chat.outbound.request_builder import build_chat_request
from compactd.apis.codec import HttpRequest, ModelProfile, OutgoingRequest, build_bearer_headers
from compactd.apis.http_errors import parse_upstream_error
from compactd.apis.protocol import ModelRequest
from compactd.errors import UpstreamError


class ChatCodec:
    """Implements `Codec` for `/chat/completions` and for Ollama's native `/api/chat`."""

    api = "chat"
    retries_body_errors = True

    def __init__(self, request: ModelRequest, profile: ModelProfile, *, stream: bool) -> None:
        self._caller = request.caller
        self._profile = profile
        self._chat_request = build_chat_request(request.view, profile.dialect)
        self._client_streams = stream
        # Only a stream can be closed as soon as a stop sequence appears.
        self._upstream_streams = stream or self._chat_request.emulates_stop_sequences

    def build_request(self) -> OutgoingRequest:
        """Return the request translated to Chat Completions format."""
        outgoing = OutgoingRequest(self.api, self._chat_request.body, self._caller)
        if self._upstream_streams:
            return outgoing.merge_fields(stream=True, stream_options={"include_usage": True})
        return outgoing

    def build_http_request(self, outgoing: OutgoingRequest, base_url: str) -> HttpRequest:
        """Return the POST of `outgoing` to `/chat/completions`, or to Ollama's `/api/chat`."""
        url, body = f"{base_url}/chat/completions", outgoing.body
        if self._profile.ollama_fields is not None:
            url = f"{base_url.removesuffix('/v1')}/api/chat"
            body = build_ollama_request(body) | self._profile.ollama_fields
        return HttpRequest(url, build_bearer_headers(self._caller), body, self._upstream_streams)

    def parse_error(self, status: int, headers: Mapping[str, str], data: bytes) -> UpstreamError:
        """Convert the error response (`status`, `headers`, `data`) to a Messages `UpstreamError`."""
        return parse_upstream_error(status, headers, data, self._caller.key)

    def create_decoder(self, outgoing: OutgoingRequest, headers: Mapping[str, str]) -> ChatDecoder:
        """Return a `ChatDecoder` that translates the response to `outgoing` into Messages format."""
        sent_request = self._chat_request
        if outgoing.body is not sent_request.body:
            sent_request = replace(sent_request, body=outgoing.body)
        return ChatDecoder(sent_request, self._profile, self._caller.key, eager=self._client_streams)
