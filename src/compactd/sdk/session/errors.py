"""Session errors. Request errors come from the SDK, and store errors are defined in `store.errors`."""

from compactd.errors import CompactdError


class InvalidInputError(CompactdError, ValueError):
    """An argument is invalid or the session is closed. No request was sent."""


class IncompleteReply(CompactdError):
    """The response ended without a stop reason. The turn was not stored, and can be retried."""

    def __init__(self) -> None:
        super().__init__(
            "The reply ended without a `stop_reason`. The history is unchanged. Resend the turn."
        )


class CompactionUnsupported(CompactdError):
    """The server does not support compaction for the model.

    Args:
        model: The model name, for the error message.
    """

    def __init__(self, model: str) -> None:
        super().__init__(
            f"This server does not support compaction for model {model!r}. "
            "Pass `compactd.wrap(client)` as the session's `client` to enable it for any model."
        )
