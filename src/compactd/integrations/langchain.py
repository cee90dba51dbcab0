"""Middleware for LangChain's `create_agent`."""

# mypy: disable-error-code="import-not-found, misc"

from typing import Any

from langchain.agents.middleware import AgentMiddleware, AgentState
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain_core.messages import BaseMessage, HumanMessage, RemoveMessage
from langgraph.constants import TAG_NOSTREAM
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.runtime import Runtime

from compactd.integrations.adapter import FrameworkCompactor
from compactd.runtime.compactor import CompactedHistory

# The other fields, such as a tool's artifact, are never sent to the model.
_MODEL_VISIBLE_FIELDS = {
    "type",
    "role",
    "name",
    "content",
    "tool_calls",
    "invalid_tool_calls",
    "tool_call_id",
    "status",
}


class CompactionMiddleware(AgentMiddleware):
    """Middleware that replaces older messages with a summary before a model call that reaches the trigger.

    Args:
        model: The model, or its name, that generates the LLM summary. With None, no model is called.
        **options: Keyword arguments for `compactd.Compactor`.

    Raises:
        ValueError: If a value in `options` is invalid.
    """

    def __init__(self, model: BaseChatModel | str | None = None, **options: Any) -> None:
        super().__init__()
        if model is None:
            self._sync_compactor = self._async_compactor = _create_compactor(**options)
            return
        # The tag excludes the summary from the tokens that the agent streams to its user.
        chat_model = (init_chat_model(model) if isinstance(model, str) else model).with_config(
            tags=[TAG_NOSTREAM]
        )

        async def generate_summary(prompt: str) -> str:
            return str((await chat_model.ainvoke(prompt)).text)

        self._sync_compactor = _create_compactor(
            summarize=lambda prompt: str(chat_model.invoke(prompt).text), **options
        )
        self._async_compactor = _create_compactor(summarize=generate_summary, **options)

    def before_model(self, state: AgentState, runtime: Runtime) -> dict[str, Any] | None:
        """Compact the messages in `state` if they have reached the trigger.

        Args:
            state: The agent state.
            runtime: Unused; required by the middleware interface.

        Returns:
            A state update that replaces the messages, or None if no compaction is needed.
        """
        return _build_state_update(self._sync_compactor.process(state["messages"]))

    async def abefore_model(self, state: AgentState, runtime: Runtime) -> dict[str, Any] | None:
        """Compact the messages in `state` if they have reached the trigger, without blocking the event loop.

        Args:
            state: The agent state.
            runtime: Unused; required by the middleware interface.

        Returns:
            A state update that replaces the messages, or None if no compaction is needed.
        """
        return _build_state_update(await self._async_compactor.aprocess(state["messages"]))


def _create_compactor(**options: Any) -> FrameworkCompactor:
    return FrameworkCompactor(_serialize_messages, lambda entry: HumanMessage(entry["content"]), **options)


def _serialize_messages(messages: list[BaseMessage]) -> list[dict[str, Any]]:
    return [{name: value for name, value in message if name in _MODEL_VISIBLE_FIELDS} for message in messages]


def _build_state_update(compacted: CompactedHistory | None) -> dict[str, Any] | None:
    return {"messages": [RemoveMessage(id=REMOVE_ALL_MESSAGES), *compacted.messages]} if compacted else None
