"""The codecs for a Responses upstream. Both disable storage on the upstream."""

from collections.abc import Mapping
from dataclasses import replace

from compactd.apis.chat.outbound.request_builder import ChatRequest
from compactd.apis.codec import HttpRequest, ModelProfile, OutgoingRequest, build_bearer_headers
from compactd.apis.http_errors import parse_passthrough_error, parse_upstream_error
from compactd.apis.protocol import ModelRequest
from compactd.apis.responses.outbound.request_builder import build_intermediate_request, build_responses_body
from compactd.apis.responses.outbound.response_parser import ResponsesDecoder
from compactd.errors import UpstreamError
from compactd.history.messages import Json, omit_keys

_NO_OUTPUT_LIMIT = 2**53


class ResponsesCodec:
    """Implements `Codec` by translating Messages to Responses, with chat as the intermediate format."""

    api = "responses"
    retries_body_errors = True

    def __init__(self, request: ModelRequest, profile: ModelProfile, *, stream: bool) -> None:
        self._request = request
        self._profile = profile
        self._chat_request = build_intermediate_request(request.view, profile.dialect)
        self._client_streams = stream

    def build_request(self) -> OutgoingRequest:
        """Return the intermediate chat request, so that the workarounds for chat apply too."""
        chat_request = self._chat_request
        outgoing = OutgoingRequest(
            "chat", chat_request.body, self._request.caller, convert_body=self._translate_chat_body
        )
        # Only a stream can be closed as soon as a stop sequence appears.
        if self._client_streams or chat_request.emulates_stop_sequences:
            return outgoing.merge_fields(stream=True)
        return outgoing

    def build_http_request(self, outgoing: OutgoingRequest, base_url: str) -> HttpRequest:
        """Return the POST of `outgoing` to `/responses` under `base_url`."""
        return _build_http_request(outgoing, base_url)

    def parse_error(self, status: int, headers: Mapping[str, str], data: bytes) -> UpstreamError:
        """Convert the error response (`status`, `headers`, `data`) to a Messages `UpstreamError`."""
        return parse_upstream_error(status, headers, data, self._request.caller.key)

    def create_decoder(self, outgoing: OutgoingRequest, headers: Mapping[str, str]) -> ResponsesDecoder:
        """Return a `ResponsesDecoder` that translates the response to `outgoing` into Messages format."""
        max_tokens = outgoing.body.get("max_output_tokens", _NO_OUTPUT_LIMIT)
        sent_request = replace(self._chat_request, max_tokens=max_tokens)
        # Eager tool calls stay in order with the reasoning items, but cannot be omitted if truncated.
        eager = self._client_streams or not sent_request.emulates_stop_sequences
        return ResponsesDecoder(sent_request, self._profile.window, self._request.caller.key, eager=eager)

    def _translate_chat_body(self, chat_body: Json) -> OutgoingRequest:
        request = self._request
        with_summary = "thinking" in request.view and not self._chat_request.suppresses_thinking_text
        body = build_responses_body(chat_body, self._profile.dialect, with_summary=with_summary)
        return OutgoingRequest(self.api, body, request.caller, is_summary_request=request.is_summary_request)


class ResponsesPassthroughCodec:
    """Implements `Codec` by forwarding a Responses client's body and the upstream's response."""

    api = "responses"
    retries_body_errors = True

    def __init__(self, request: ModelRequest, profile: ModelProfile, *, stream: bool) -> None:
        self._request = request
        self._window = profile.window
        self._stream = stream

    def build_request(self) -> OutgoingRequest:
        """Return the client's body, with storage and truncation disabled."""
        request = self._request
        body = {**request.body, "store": False}
        body = {**body, "stream": True} if self._stream else omit_keys(body, "stream", "stream_options")
        if body.get("truncation"):
            body["truncation"] = "disabled"
        return OutgoingRequest(
            self.api, body, request.caller, is_translated=False, is_summary_request=request.is_summary_request
        )

    def build_http_request(self, outgoing: OutgoingRequest, base_url: str) -> HttpRequest:
        """Return the POST of `outgoing` to `/responses` under `base_url`."""
        return _build_http_request(outgoing, base_url)

    def parse_error(self, status: int, headers: Mapping[str, str], data: bytes) -> UpstreamError:
        """Convert the error body `data` to an `UpstreamError` that preserves its OpenAI error fields."""
        return parse_passthrough_error(status, headers, data, self._request.caller.key)

    def create_decoder(self, outgoing: OutgoingRequest, headers: Mapping[str, str]) -> ResponsesDecoder:
        """Return a decoder for the response to `outgoing` that also includes the untranslated response."""
        body = outgoing.body
        max_tokens = body.get("max_output_tokens") or _NO_OUTPUT_LIMIT
        sent_request = ChatRequest(body, body["model"], max_tokens, used_call_ids=set(), stop_sequences=[])
        return ResponsesDecoder(sent_request, self._window, self._request.caller.key, is_passthrough=True)


def _build_http_request(outgoing: OutgoingRequest, base_url: str) -> HttpRequest:
    headers = build_bearer_headers(outgoing.caller)
    return HttpRequest(f"{base_url}/responses", headers, outgoing.body, bool(outgoing.body.get("stream")))
