"""The `Upstream` for every HTTP API, composed from a server profile, codecs and workarounds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

from compactd.apis.chat.outbound.codec import ChatCodec
from compactd.apis.codec import Codec, ModelProfile, OutgoingRequest, ResponseDecoder
from compactd.apis.http_errors import select_forwarded_headers
from compactd.apis.messages.events import assemble_message
from compactd.apis.protocol import Caller, ModelRequest
from compactd.engine.effects import Fetch, FetchResponse, Flow, T
from compactd.engine.model.upstream import OpenStream, Reply, WindowInfo
from compactd.errors import ContextOverflowError
from compactd.history.messages import Json
from compactd.upstreams.http_requests import open_stream
from compactd.upstreams.servers.ollama_truncation import TruncationGuard
from compactd.upstreams.servers.protocol import UNIDENTIFIED_PROFILE, ModelState, Server

_ResponseReader = Callable[[Fetch, FetchResponse, ResponseDecoder], Flow[T]]


class HttpUpstream:
    """Implements `Upstream`.

    A request in the API of `passthrough_codec` is forwarded without translation. For any other request,
    including those that the engine builds, `codec` encodes the Messages view.
    """

    def __init__(
        self, server: Server, codec: type[Codec], passthrough_codec: type[Codec] | None = None
    ) -> None:
        self.is_native = codec.api == "messages"
        self._server = server
        self._codec = codec
        self._passthrough_codec = passthrough_codec
        self._truncation_guard = TruncationGuard()

    def is_passthrough(self, client_api: str) -> bool:
        """Return whether the passthrough codec handles requests in `client_api`."""
        return self._passthrough_codec is not None and self._passthrough_codec.api == client_api

    def validate_request(self, request: ModelRequest) -> None:
        """Raise `ApiError` with status 400 if `request` needs a translation and cannot be translated."""
        profile = self._server.get_model_state(request.view["model"]).profile
        codec_type = self._select_codec(request)
        codec_type(request, profile or UNIDENTIFIED_PROFILE, stream=False)

    def create_message(self, request: ModelRequest) -> Flow[Reply]:
        """Send `request` without streaming, and return the assistant message."""
        return self._send_request(request, self._select_codec(request), _read_message_response, stream=False)

    def open_stream(self, request: ModelRequest) -> Flow[OpenStream]:
        """Send `request` with streaming, and return the open event stream."""
        return self._send_request(request, self._select_codec(request), _read_stream, stream=True)

    def fetch_window(self, model: str, caller: Caller) -> Flow[WindowInfo]:
        """Return the context window of `model`."""
        return self._server.fetch_window(model, caller)

    def list_models(self, caller: Caller) -> Flow[list[Json]]:
        """Return the models available to `caller` as Models API objects."""
        return self._server.list_models(caller)

    def _select_codec(self, request: ModelRequest) -> type[Codec]:
        if self._passthrough_codec and self.is_passthrough(request.api.name):
            return self._passthrough_codec
        return self._codec

    def _send_request(
        self,
        request: ModelRequest,
        codec_type: type[Codec],
        read_response: _ResponseReader[T],
        *,
        stream: bool,
    ) -> Flow[T]:
        model = request.view["model"]
        profile = yield from self._server.fetch_profile(model, request.caller)
        state = self._server.get_model_state(model)
        is_passthrough = codec_type is self._passthrough_codec
        if is_passthrough:
            yield from self._validate_prompt_length(request, profile)
        elif profile.is_any_ollama:
            codec_type = ChatCodec  # Only Ollama's native chat endpoint can disable truncation.

        def send_view(view: Json) -> Flow[T]:
            attempt = request if view is request.view else replace(request, view=view)
            codec = codec_type(attempt, profile, stream=stream)
            return _Exchange(self._server.base_url, state, codec, read_response).send_request()

        if is_passthrough or self.is_native:
            return (yield from send_view(request.view))
        try:
            # The attachment fallback edits Messages blocks, so it runs before the translation.
            return (yield from state.attachments.send_request_with_fallback(request.view, send_view))
        except ContextOverflowError as overflow:
            if overflow.window or not profile.is_ollama:
                raise
            window = yield from self.fetch_window(model, request.caller)
            raise ContextOverflowError(window.tokens) from None

    def _validate_prompt_length(self, request: ModelRequest, profile: ModelProfile) -> Flow[None]:
        """Raise `ContextOverflowError` if Ollama would silently truncate the passthrough `request`."""
        if profile.is_ollama:
            create_reply = partial(
                self._send_request, codec_type=ChatCodec, read_response=_read_message_response, stream=False
            )
            yield from self._truncation_guard.validate_prompt_length(request, profile.window, create_reply)


@dataclass(frozen=True, slots=True)
class _Exchange(Generic[T]):
    """Sends one encoded request, retries it with workarounds, and decodes the response."""

    base_url: str
    state: ModelState
    codec: Codec
    read_response: _ResponseReader[T]

    def send_request(self) -> Flow[T]:
        outgoing = self.codec.build_request()
        if self.codec.retries_body_errors:
            return (yield from self.state.workarounds.send_request_with_retries(outgoing, self._send_attempt))
        request, response = yield from self.state.workarounds.send_request_with_retries(
            outgoing, self._post_request
        )
        decoder = self.codec.create_decoder(outgoing, response.headers)
        return (yield from self.read_response(request, response, decoder))

    def _send_attempt(self, outgoing: OutgoingRequest) -> Flow[T]:
        if outgoing.convert_body:
            return self.state.workarounds.send_request_with_retries(
                outgoing.convert_body(outgoing.body), self._send_attempt
            )
        if outgoing.api == "messages":
            return self.state.attachments.send_request_with_fallback(
                outgoing.body, partial(self._post_and_read_response, outgoing)
            )
        return self._post_and_read_response(outgoing, outgoing.body)

    def _post_and_read_response(self, outgoing: OutgoingRequest, body: Json) -> Flow[T]:
        if body is not outgoing.body:
            outgoing = replace(outgoing, body=body)
        request, response = yield from self._post_request(outgoing)
        decoder = self.codec.create_decoder(outgoing, response.headers)
        return (yield from self.read_response(request, response, decoder))

    def _post_request(self, outgoing: OutgoingRequest) -> Flow[tuple[Fetch, FetchResponse]]:
        request = Fetch(*self.codec.build_http_request(outgoing, self.base_url))
        response: FetchResponse = yield request
        if response.status != 200:
            raise self.codec.parse_error(response.status, response.headers, response.body)
        return request, response


def _read_stream(_request: Fetch, response: FetchResponse, decoder: ResponseDecoder) -> Flow[OpenStream]:
    return open_stream(response, decoder)


def _read_message_response(request: Fetch, response: FetchResponse, decoder: ResponseDecoder) -> Flow[Reply]:
    if not request.stream:
        return Reply(decoder.decode_message(response.body), select_forwarded_headers(response.headers))
    stream = yield from open_stream(response, decoder)
    yield from stream.read_remaining_events()
    return Reply(assemble_message(stream.buffered_events), stream.headers)
