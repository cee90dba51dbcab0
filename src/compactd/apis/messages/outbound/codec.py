"""The codec for a Messages upstream. Fields that compactd does not recognize pass through unchanged."""

from collections.abc import Mapping

from compactd.apis.chat.outbound.dialect import AUTOMATIC_CACHING
from compactd.apis.codec import HttpRequest, ModelProfile, OutgoingRequest
from compactd.apis.http_errors import parse_upstream_error
from compactd.apis.messages.outbound.request_builder import build_headers, strip_unsigned_thinking
from compactd.apis.messages.outbound.response_parser import MessagesDecoder
from compactd.apis.protocol import ModelRequest
from compactd.errors import UpstreamError
from compactd.history.messages import omit_keys


class MessagesCodec:
    """Implements `Codec` by sending the request's `view`, which is already in Messages format."""

    api = "messages"
    retries_body_errors = True

    def __init__(self, request: ModelRequest, profile: ModelProfile, *, stream: bool) -> None:
        self._request = request
        self._stream = stream

    def build_request(self) -> OutgoingRequest:
        """Return the request's `view`, with `stream` set or removed."""
        request = self._request
        body = {**request.view, "stream": True} if self._stream else omit_keys(request.view, "stream")
        is_translated = body.get("cache_control") is AUTOMATIC_CACHING
        return OutgoingRequest(self.api, body, request.caller, request.is_rewritten, is_translated)

    def build_http_request(self, outgoing: OutgoingRequest, base_url: str) -> HttpRequest:
        """Return the POST of `outgoing` to `/v1/messages` under `base_url`."""
        body = strip_unsigned_thinking(outgoing.body)
        return HttpRequest(f"{base_url}/v1/messages", build_headers(outgoing.caller), body, self._stream)

    def parse_error(self, status: int, headers: Mapping[str, str], data: bytes) -> UpstreamError:
        """Convert the error body `data` to an `UpstreamError` with the upstream's message verbatim."""
        return parse_upstream_error(status, headers, data, self._request.caller.key, verbatim=True)

    def create_decoder(self, outgoing: OutgoingRequest, headers: Mapping[str, str]) -> MessagesDecoder:
        """Return a `MessagesDecoder` that validates the response to `outgoing`."""
        return MessagesDecoder(self._request.caller.key, headers)
