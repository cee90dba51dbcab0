"""A history processor for pydantic-ai."""

# mypy: disable-error-code="import-not-found"

from typing import Any

from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelRequest
from pydantic_ai.models import Model

from compactd.history.messages import Json, encode_json
from compactd.integrations.adapter import FrameworkCompactor


class CompactionProcessor:
    """A processor for `ProcessHistory` that replaces a run's older messages with a summary.

    Args:
        model: The model, or its name, that generates the LLM summary. With None, no model is called.
        **options: Keyword arguments for `compactd.Compactor`.

    Raises:
        ValueError: If a value in `options` is invalid.
    """

    def __init__(self, model: Model | str | None = None, **options: Any) -> None:
        async def generate_summary(prompt: str) -> str:
            return (await model_request(model, [ModelRequest.user_text_prompt(prompt)])).text or ""

        summarize_option = {} if model is None else {"summarize": generate_summary}
        self._compactor = FrameworkCompactor(
            _serialize_messages, _deserialize_message, **summarize_option, **options
        )

    async def __call__(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        """Compact `messages` if they have reached the trigger.

        Args:
            messages: The run's message history.

        Returns:
            The compacted history, or `messages` if no compaction is needed.
        """
        compacted = await self._compactor.aprocess(messages)
        return compacted.messages if compacted else messages


def _serialize_messages(messages: list[ModelMessage]) -> Any:
    return ModelMessagesTypeAdapter.dump_python(messages, mode="json", fallback=repr)


def _deserialize_message(entry: Json) -> ModelMessage:
    return ModelMessagesTypeAdapter.validate_json(encode_json([entry]))[0]
