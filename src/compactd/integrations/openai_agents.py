"""An input filter for the OpenAI Agents SDK."""

# mypy: disable-error-code="import-not-found"

from contextvars import ContextVar
from typing import Any

from agents import Agent, Model, ModelSettings, OpenAIResponsesModel, RunConfig, Runner
from agents.run import CallModelData, ModelInputData

from compactd.history.decoding import convert_to_json_value
from compactd.integrations.adapter import FrameworkCompactor

_agent_store_setting: ContextVar[bool | None] = ContextVar("agent_store_setting")


class CompactionFilter:
    """A `call_model_input_filter` that replaces a run's older items with a summary in the model input.

    Args:
        model: The model, or its name, that generates the LLM summary. With None, no model is called.
        **options: Keyword arguments for `compactd.Compactor`.

    Raises:
        ValueError: If a value in `options` is invalid.
    """

    def __init__(self, model: Model | str | None = None, **options: Any) -> None:
        async def generate_summary(prompt: str) -> str:
            # The caller's `RunConfig` is not accessible here, and it may exclude content from traces.
            config = RunConfig(tracing_disabled=True, trace_include_sensitive_data=False)
            # This response need not be stored, but some Chat Completions upstreams reject `store`.
            store = False if isinstance(model, str | OpenAIResponsesModel) else _agent_store_setting.get()
            summary_agent = Agent(name="compactd", model=model, model_settings=ModelSettings(store=store))
            result = await Runner.run(summary_agent, prompt, run_config=config)
            return str(result.final_output or "")

        summarize_option = {} if model is None else {"summarize": generate_summary}
        self._compactor = FrameworkCompactor(convert_to_json_value, dict, **summarize_option, **options)

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        """Compact the input of one model call without modifying the run's items or its session.

        Args:
            data: The agent and the pending model input.

        Returns:
            The compacted input, or the original input if no compaction is needed.
        """
        model_input = data.model_data
        _agent_store_setting.set(data.agent.model_settings.store)
        compacted = await self._compactor.aprocess(
            {"instructions": model_input.instructions, "input": model_input.input}
        )
        return (
            ModelInputData(input=compacted.messages, instructions=model_input.instructions)
            if compacted
            else model_input
        )
