"""Converts an upstream's error responses, in any API's format, to `UpstreamError`."""

import re
from collections.abc import Iterator, Mapping

import msgspec

from compactd.apis.json_values import convert_struct, get_nested_value, parse_json, parse_positive_int
from compactd.apis.overflows import parse_overflow
from compactd.errors import ERROR_TYPES_BY_STATUS, ContextOverflowError, UpstreamError
from compactd.history.messages import Json, encode_json
from compactd.history.secrets import REDACTED, redact_known_key_formats

NO_RETRY_HEADERS = {"x-should-retry": "false"}

_FORWARDED_HEADER_PREFIXES = ("retry-after", "x-should-retry", "anthropic-ratelimit-", "x-ratelimit-")
_STATUS_BY_ERROR_TYPE = {error_type: status for status, error_type in ERROR_TYPES_BY_STATUS.items()}
# The keys under which upstreams and proxies nest an error or its message.
_REASON_KEYS = (
    *("error", "errors", "message", "Message", "msg", "detail", "metadata", "raw", "innererror", "base_resp"),
    *("status_msg", "error_message", "error_msg", "errorMessage", "description"),
)
_MAX_ERROR_DEPTH = 8
# llama.cpp and Ollama return status 500 for some requests that can never succeed.
_PERMANENT_FAILURE = re.compile(
    r"not supported|[Uu]nsupported|requires --jinja|Jinja Exception|image: unknown format|for image input"
    r"|Unexpected (?:reasoning|role|message)|must alternate|TemplateError|jinja template"
)
_MASKED_KEY = re.compile(r"[\w-]{0,24}\*{3,}[\w-]{0,8}")
_MIN_SECRET_KEY_CHARS = 8
_MAX_ERROR_CHARS = 2000  # Some upstreams quote the entire request, including files.


class _OpenAIError(msgspec.Struct):
    type: str | None = None
    code: str | None = None
    param: str | None = None


def select_forwarded_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the `headers` to forward to the client, such as rate limits."""
    return {name: value for name, value in headers.items() if name.startswith(_FORWARDED_HEADER_PREFIXES)}


def create_incomplete_response_error(expected_terminator: str) -> UpstreamError:
    """Return the 502 error for an upstream response that ended without `expected_terminator`."""
    return UpstreamError(
        502, f"The upstream's response is incomplete: it ended without {expected_terminator}."
    )


def create_malformed_response_error(data: bytes = b"", key: str | None = None) -> UpstreamError:
    """Return the error for a malformed response, or the upstream's error if `data` contains one."""
    if parse_json(data) and (error := parse_upstream_error(None, {}, data, key)).upstream_message:
        return error
    return UpstreamError(
        502, "The upstream's response body does not match the API schema. Check --upstream and --api."
    )


def parse_upstream_error(
    status: int | None,
    headers: Mapping[str, str],
    data: bytes,
    key: str | None = None,
    *,
    verbatim: bool = False,
) -> UpstreamError:
    """Parse the error body `data`, redacting `key`. `status` is None for an error in a 200 response.

    `verbatim` preserves a Messages upstream's error message, which clients match exactly in order to recover.
    """
    if status is not None and 300 <= status < 400:
        cause = f"The upstream returned a redirect ({status}), which compactd does not follow."
        return UpstreamError(502, f"{cause} Set --upstream to the final URL.", headers=NO_RETRY_HEADERS)
    body = parse_json(data.removeprefix(b"data:"))
    if body is None and status != 404 and not data.lstrip().startswith((b"<", b"{", b"[")):
        body = data[:_MAX_ERROR_CHARS].decode(errors="replace").strip()
    parts = list(_iter_error_parts(body))
    layers = [part for part in parts if isinstance(part, dict)]
    error_fields = {name: value for layer in layers for name, value in layer.items() if value is not None}
    status = status or _infer_status(error_fields)
    text = _redact_api_keys(
        ": ".join(dict.fromkeys(part for part in parts if isinstance(part, str))), key, status
    )
    is_envelope = verbatim and get_nested_value(body, "type") == "error" and bool(text)
    if is_envelope and isinstance(message := get_nested_value(body, "error", "message"), str):
        error_fields, text = body["error"], _redact_api_keys(message, key, status)
    overflow = _detect_overflow(layers, text) if status not in (401, 402, 429, 529) else None
    if overflow and not is_envelope:
        return overflow

    forwarded_headers = select_forwarded_headers(headers)
    if status == 501 or (status == 500 and _PERMANENT_FAILURE.search(text)):
        forwarded_headers |= NO_RETRY_HEADERS
    message = text if verbatim and text else _format_error_message(status, text)
    error_type = error_fields["type"] if is_envelope and isinstance(error_fields.get("type"), str) else None
    if not (400 <= status < 500 or status == 529):
        status, error_type = 502, None
    details = (
        parse_json(_redact_api_keys(encode_json(error_fields.get("details")), key).encode())
        if is_envelope
        else None
    )
    details = details if isinstance(details, dict) else {}
    code = details["error_code"] if isinstance(details.get("error_code"), str) else None
    error = UpstreamError(
        status, message, code, headers=forwarded_headers, details=details, error_type=error_type
    )
    error.upstream_message = text
    return overflow.copy_attributes_from(error) if overflow else error


def parse_passthrough_error(
    status: int | None, headers: Mapping[str, str], data: bytes, key: str | None
) -> UpstreamError:
    """Parse the error body `data`, preserving its `message`, `type`, `code` and `param` fields."""
    error = parse_upstream_error(status, headers, data, key)
    if isinstance(error, ContextOverflowError) or not error.upstream_message:
        return error
    fields = convert_struct(get_nested_value(parse_json(data), "error"), _OpenAIError)
    passthrough_error = UpstreamError(
        error.status,
        error.upstream_message,
        fields.code,
        headers=error.headers,
        details={"param": fields.param},
        error_type=fields.type,
    )
    passthrough_error.upstream_message = error.upstream_message
    return passthrough_error


def is_request_rejection(error: UpstreamError) -> bool:
    """Return whether `error` permanently rejects the request for a reason other than context overflow."""
    is_permanent = error.status in (400, 404, 413, 415, 422) or error.headers.get("x-should-retry") == "false"
    return is_permanent and not isinstance(error, ContextOverflowError)


def strip_quoted_request(text: str) -> str:
    """Return the prefix of the error message `text` that precedes any quotation of the request."""
    return text[:_MAX_ERROR_CHARS].partition("'input':")[0]


def _format_error_message(status: int, text: str) -> str:
    if status == 401:
        return "The upstream rejected the API key. Send a valid key, or set COMPACTD_UPSTREAM_KEY."
    if text:
        return f"Upstream returned {status}: {text[:_MAX_ERROR_CHARS]}"
    if status == 404:
        return "Upstream returned 404. Check --upstream and --api."
    return f"Upstream returned {status}."


def _redact_api_keys(text: str, key: str | None, status: int = 400) -> str:
    # A local upstream's key is often a common word, such as "none", which can also occur in other errors.
    if key and (len(key) >= _MIN_SECRET_KEY_CHARS or status in (401, 403)):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(key)}(?![A-Za-z0-9])", REDACTED, text)
    return redact_known_key_formats(
        _MASKED_KEY.sub(REDACTED, text) if "***" in text and "key" in text.lower() else text
    )


def _iter_error_parts(value: object, depth: int = 0) -> Iterator[Json | str]:
    """Yield each error object and error message nested in `value`, outermost first."""
    if depth > _MAX_ERROR_DEPTH:
        return
    if isinstance(value, str) and value:
        # Ollama and OpenRouter forward another server's error as a JSON string.
        inner_parts = (
            list(_iter_error_parts(parse_json(value.encode()), depth + 1)) if value[0] in "{[" else []
        )
        yield from inner_parts or [value]
    elif isinstance(value, list):
        for item in value:
            yield from _iter_error_parts(item, depth + 1)
    elif isinstance(value, dict) and "loc" in value:  # FastAPI's validation error format.
        yield f"{value['loc']}: {value.get('msg')}"
    elif isinstance(value, dict):
        yield value
        for name in _REASON_KEYS:
            yield from _iter_error_parts(value.get(name), depth + 1)


def _infer_status(error: Json) -> int:
    code = error.get("code")
    if isinstance(code, int) and 400 <= code < 600:
        return code
    return _STATUS_BY_ERROR_TYPE.get(str(error.get("type")), 500)


def _detect_overflow(layers: list[Json], text: str) -> ContextOverflowError | None:
    codes = " ".join(str(layer.get(name)) for layer in layers for name in ("code", "type"))
    if not (overflow := parse_overflow(strip_quoted_request(text), codes)):
        return None
    token_counts = next(
        (layer for layer in layers if "n_ctx" in layer), {}
    )  # llama.cpp uses separate fields.
    window, prompt_tokens = (
        parse_positive_int(token_counts.get("n_ctx")),
        parse_positive_int(token_counts.get("n_prompt_tokens")),
    )
    return ContextOverflowError(window or overflow.window, prompt_tokens or overflow.prompt_tokens)
