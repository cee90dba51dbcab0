"""Serializes errors in the format of OpenAI's APIs."""

from compactd.errors import ApiError, ContextOverflowError
from compactd.history.messages import Json


def build_error_object(error: ApiError) -> Json:
    """Build the `error` field of a response. Clients detect a context overflow by its `code`."""
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else error.code
    error_type = "server_error" if error.status >= 500 else error.error_type
    return {"message": error.message, "type": error_type, "param": error.details.get("param"), "code": code}
