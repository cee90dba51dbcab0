"""Flows that send HTTP requests to an upstream: metadata requests, probes and the start of a stream."""

from collections.abc import Mapping

from compactd.apis.codec import ResponseDecoder
from compactd.apis.http_errors import (
    create_malformed_response_error,
    parse_upstream_error,
    select_forwarded_headers,
)
from compactd.apis.json_values import parse_json
from compactd.apis.sse import MAX_FRAME_BYTES
from compactd.engine.effects import Fetch, FetchResponse, Flow, ReadChunk
from compactd.engine.model.upstream import OpenStream
from compactd.errors import UpstreamError
from compactd.history.messages import Json

PROBE_TIMEOUT_SECONDS = 5
LISTING_TIMEOUT_SECONDS = 30


def fetch_json(request: Fetch, key: str | None, *, verbatim: bool = False) -> Flow[object]:
    """Send `request` and decode its body. Raise `UpstreamError` unless it is JSON with status 200."""
    response: FetchResponse = yield request
    if response.status != 200:
        raise parse_upstream_error(response.status, response.headers, response.body, key, verbatim=verbatim)
    if (value := parse_json(response.body)) is None:
        raise create_malformed_response_error()
    return value


def probe_endpoint(url: str, headers: Mapping[str, str], body: Json | None = None) -> Flow[Json]:
    """Return the JSON object from the optional endpoint `url`, or an empty object on any failure."""
    try:
        value = yield from fetch_json(Fetch(url, headers, body, timeout_seconds=PROBE_TIMEOUT_SECONDS), None)
    except UpstreamError:
        return {}
    return value if isinstance(value, dict) else {}


def load_model(root_url: str, headers: Mapping[str, str], model: str) -> Flow[None]:
    """Send a one-token request, so that an upstream that loads models on demand loads `model`."""
    body = {"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    yield Fetch(f"{root_url}/v1/chat/completions", headers, body)


def open_stream(response: FetchResponse, decoder: ResponseDecoder) -> Flow[OpenStream]:
    """Read `response` until `decoder` emits an event, so early errors precede the client's response."""
    chunk = response.body or (yield from _read_chunk(response))
    while chunk.isspace():
        chunk = yield from _read_chunk(response)
    if decoder.is_sse and chunk.lstrip().startswith((b"{", b"[")):
        body = bytearray(chunk)
        while len(body) < MAX_FRAME_BYTES and (chunk := (yield from _read_chunk(response))):
            body += chunk
        events = decoder.decode_events(bytes(body))
    else:
        while not (events := decoder.feed(chunk) if chunk else decoder.finish()):
            chunk = yield from _read_chunk(response)
    return OpenStream(response.source, decoder, events, select_forwarded_headers(response.headers))


def _read_chunk(response: FetchResponse) -> Flow[bytes]:
    return b"" if response.source is None else (yield ReadChunk(response.source))
