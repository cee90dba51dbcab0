"""Tests for `CompactionFilter` with the real OpenAI Agents SDK."""

import asyncio
import json

import pytest
from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunConfig,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI

from compactd.integrations.openai_agents import CompactionFilter
from tests.integrations.checks import task
from tests.support.fake_upstream import FakeUpstream, ScriptedReply

set_tracing_disabled(True)


@pytest.fixture(params=["openai", "responses"])
def upstream(request):
    """A validating fake upstream. `agent` is its client, and `turns` lists that agent's request bodies."""

    def make_reply(request):
        if not request.body.get("tools"):
            return ScriptedReply(task.LLM_SUMMARY)
        shelf = len(upstream.turns)
        upstream.turns.append(request.body)
        if shelf >= task.SHELF_COUNT:
            return ScriptedReply("All counted.")
        return ScriptedReply(thinking="The next shelf.", tool_calls=[("count", {"shelf": shelf})])

    with FakeUpstream(request.param) as upstream:
        upstream.reply_factory = make_reply
        upstream.turns = []
        model_class = OpenAIResponsesModel if request.param == "responses" else OpenAIChatCompletionsModel
        model = model_class("test-model", AsyncOpenAI(base_url=upstream.url, api_key="unused"))
        upstream.agent = Agent(
            name="Clerk", instructions=task.SYSTEM_PROMPT, tools=[function_tool(task.count)], model=model
        )
        if request.param == "responses":
            upstream.agent.model_settings = ModelSettings(store=False)
        yield upstream
    assert not any(request.rejection_message for request in upstream.requests)


async def run_streamed(*arguments, **options):
    result = Runner.run_streamed(*arguments, **options)
    async for _ in result.stream_events():
        pass
    return result


RUNNERS = {
    "sync": Runner.run_sync,
    "async": lambda *arguments, **options: asyncio.run(Runner.run(*arguments, **options)),
    "streamed": lambda *arguments, **options: asyncio.run(run_streamed(*arguments, **options)),
}


@pytest.mark.parametrize(
    ("runner", "uses_llm_summary"), [("sync", False), ("async", True), ("streamed", True)]
)
def test_filter_preserves_user_rule_and_stored_session_in_long_task(upstream, runner, uses_llm_summary):
    compaction_filter = CompactionFilter(upstream.agent.model if uses_llm_summary else None, **task.OPTIONS)
    config = RunConfig(call_model_input_filter=compaction_filter)
    session = SQLiteSession("1")
    result = RUNNERS[runner](upstream.agent, task.USER_RULE, run_config=config, session=session, max_turns=50)
    summaries = task.assert_requests_compacted(upstream.turns)
    assert len(upstream.requests) - len(upstream.turns) == (len(summaries) if uses_llm_summary else 0)
    assert all(("counted in order" in summary) == uses_llm_summary for summary in summaries)
    session_json = json.dumps(asyncio.run(session.get_items()))
    assert task.count(0) in session_json
    assert "conversation_summary" not in session_json
    assert (
        task.compact_saved_history(session_json, "OpenAI Responses input")[-1] == result.to_input_list()[-1]
    )


def test_filter_reuses_summary_in_later_run(upstream):
    async def main():
        config = RunConfig(call_model_input_filter=CompactionFilter(upstream.agent.model, **task.OPTIONS))
        options = {"run_config": config, "session": SQLiteSession("1"), "max_turns": 50}
        await Runner.run(upstream.agent, task.USER_RULE, **options)
        await Runner.run(upstream.agent, "Thanks.", **options)

    asyncio.run(main())
    prompts = [json.dumps(request.body) for request in upstream.requests if not request.body.get("tools")]
    assert sum("crate 0-20 " in prompt for prompt in prompts) == 1
    assert "Never skip a shelf." in json.dumps(upstream.turns[-1])


def test_documented_example_completes_task(upstream):
    upstream.queue_replies(ScriptedReply("All counted."))
    assert task.run_recipe("openai_agents", agent=upstream.agent)["result"].final_output == "All counted."
