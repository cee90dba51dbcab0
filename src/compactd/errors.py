"""Defines the errors that compactd raises, and the response envelope in which a client receives them.

Error messages never contain a key. An upstream's message may quote the conversation, so none is logged.
"""

from collections.abc import Mapping
from typing import Any

ERROR_TYPES_BY_STATUS = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_DEFAULT_OVERFLOW_ADVICE = (
    "Compact the conversation: send `compaction`, add a `compact_20260112` edit to `context_management`, "
    "or start the gateway with --auto."
)


class CompactdError(Exception):
    """The base class of all compactd errors. The message states the cause and the fix."""


class ApiError(CompactdError):
    """An error that is sent as an HTTP response, or as an `error` event after a stream has started.

    Attributes:
        status: The HTTP status code.
        message: The error message for the client.
        code: The API error code, if any. It is also stored in `details["error_code"]`.
        headers: Additional response headers.
        details: The `error.details` object of the response.
        error_type: The `error.type` of the response. The default depends on `status`.
    """

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        details: dict[str, Any] | None = None,
        error_type: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.headers = dict(headers or {})
        self.details = dict(details or {})
        if code:
            self.details["error_code"] = code
        self.error_type = (
            error_type
            or ERROR_TYPES_BY_STATUS.get(status)
            or ERROR_TYPES_BY_STATUS[500 if status >= 500 else 400]
        )

    def build_envelope(self, request_id: str) -> dict[str, Any]:
        """Return the error response body for `request_id`, in the Messages API format."""
        error: dict[str, Any] = {"type": self.error_type, "message": self.message}
        if self.details:
            error["details"] = self.details
        return {"type": "error", "error": error, "request_id": request_id}


class UpstreamError(ApiError):
    """Raised if the upstream rejects a request, fails or is unreachable."""

    upstream_message = ""
    """The upstream's error message with keys redacted, or the empty string."""


class ContextOverflowError(UpstreamError):
    """Raised if the prompt, or the prompt plus `max_tokens`, exceeds the model's context window."""

    def __init__(self, window: int | None = None, prompt_tokens: int | None = None, advice: str = "") -> None:
        # Clients recognize an overflow by this prefix, which matches the Claude API's message.
        sizes = f": {prompt_tokens} tokens > {window} maximum" if window and prompt_tokens else ""
        super().__init__(400, f"prompt is too long{sizes}. {advice or _DEFAULT_OVERFLOW_ADVICE}")
        self.window = window
        self.prompt_tokens = prompt_tokens

    def copy_attributes_from(self, error: UpstreamError) -> "ContextOverflowError":
        """Copy the status, type, message and other attributes of the upstream `error`, and return `self`."""
        vars(self).update(vars(error))
        self.args = error.args
        return self
