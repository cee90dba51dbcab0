"""The shared base of the adapters: a `Compactor` that accepts and returns framework message objects."""

import json
import logging
from collections.abc import Callable
from typing import Any

from compactd.formats import Conversation, UnreadableFile, conversation_from
from compactd.history.messages import Json
from compactd.runtime.compactor import Compactor

_log = logging.getLogger("compactd")


class FrameworkCompactor(Compactor):
    """A `Compactor` that converts between a framework's message objects and JSON.

    Args:
        serialize: Converts the framework's history to a value in a supported file format.
        deserialize: Converts one JSON message to the framework's message type.
        **options: Keyword arguments for `Compactor`.
    """

    def __init__(
        self, serialize: Callable[[Any], Any], deserialize: Callable[[Json], Any], **options: Any
    ) -> None:
        super().__init__(**options)
        self._serialize = serialize
        self._deserialize = deserialize

    def _parse_history(self, history: Any) -> Conversation:
        # A tool result may not be valid JSON, such as bytes or NaN, and that must not abort the agent.
        value = json.loads(
            json.dumps(self._serialize(history), default=repr, skipkeys=True), parse_constant=str
        )
        try:
            return conversation_from(value)
        except UnreadableFile as error:
            _log.warning("Skipping compaction because the history cannot be parsed: %s", error)
            return conversation_from([])

    def _convert_to_caller_message(self, entry: Json) -> Any:
        return self._deserialize(entry)
