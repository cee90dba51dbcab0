"""Adapts the caller's text-to-text `summarize` function to the `Upstream` protocol."""

from collections.abc import Callable
from typing import Any

from compactd.apis.protocol import Caller, ModelRequest
from compactd.engine.effects import Flow, Invoke
from compactd.engine.model.upstream import OpenStream, Reply, WindowInfo
from compactd.errors import UpstreamError
from compactd.history.messages import Json, build_assistant_message, build_text_block
from compactd.history.text import extract_readable_text
from compactd.history.usage import Usage


class SummarizeTypeError(TypeError):
    """`summarize` has the wrong type. This is a programming error, so no fallback may suppress it."""


class SummarizeCallError(UpstreamError):
    """`summarize` raised `exception`."""

    def __init__(self, exception: Exception) -> None:
        super().__init__(400, f"`summarize` raised {type(exception).__name__}.")
        self.exception = exception


class FunctionUpstream:
    """A summarization-only `Upstream` with an unknown window. Attachments become text placeholders."""

    is_native = True

    def __init__(self, function: Callable[[str], Any]) -> None:
        self._function = function

    def validate_request(self, request: ModelRequest) -> None:
        """Do nothing, because every `request` is valid for this upstream."""

    def create_message(self, request: ModelRequest) -> Flow[Reply]:
        """Call `summarize` with the prompt text of `request`, and return its result as a `Reply`."""
        prompt = extract_readable_text(request.view["messages"][0]["content"])
        try:
            text = yield Invoke(lambda: self._function(prompt))
        except SummarizeTypeError:
            raise
        except Exception as error:
            raise SummarizeCallError(error) from error
        # The OpenAI SDK returns None as the content of a refusal or a tool call.
        text = "" if text is None else text
        if not isinstance(text, str):
            raise SummarizeTypeError(f"`summarize` must return a str, not {type(text).__name__}.")
        return Reply(
            build_assistant_message(
                request.view["model"], [build_text_block(text)], "end_turn", Usage().to_json()
            )
        )

    def open_stream(self, request: ModelRequest) -> Flow[OpenStream]:
        """Raise `NotImplementedError`, so that the engine sends `request` without streaming."""
        raise NotImplementedError

    def fetch_window(self, model: str, caller: Caller) -> Flow[WindowInfo]:
        """Report the context window of `model` as unknown."""
        yield from ()
        return WindowInfo()

    def list_models(self, caller: Caller) -> Flow[list[Json]]:
        """Raise `NotImplementedError`. A `Compactor` never lists models."""
        raise NotImplementedError
