"""Tests for `CompactionMiddleware` with the real LangChain."""

import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.load import dumpd, load
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
    messages_from_dict,
    messages_to_dict,
)
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver

from compactd.integrations.langchain import CompactionMiddleware
from tests.integrations.checks import task


class ScriptedModel(BaseChatModel):
    requests: list = []  # noqa: RUF012
    prompts: list = []  # noqa: RUF012
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options):
        if messages[0].type != "system":
            self.prompts.append(messages[0].text)
            return ChatResult(generations=[ChatGeneration(message=AIMessage(task.LLM_SUMMARY))])
        shelf = len(self.requests)
        self.requests.append(messages_to_dict(messages))
        call = {"name": "count", "args": {"shelf": shelf}, "id": f"call_{shelf}"}
        reply = AIMessage("", tool_calls=[call]) if shelf < task.SHELF_COUNT else AIMessage("All counted.")
        return ChatResult(generations=[ChatGeneration(message=reply)])


def build_agent(model, *middleware, **options):
    return create_agent(
        model, [task.count], system_prompt=task.SYSTEM_PROMPT, middleware=middleware, **options
    )


@pytest.mark.parametrize("uses_llm_summary", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_middleware_preserves_user_rule_in_long_task(uses_llm_summary, is_async):
    model = ScriptedModel()
    agent = build_agent(model, CompactionMiddleware(model if uses_llm_summary else None, **task.OPTIONS))
    initial_state = {"messages": [HumanMessage(task.USER_RULE)]}
    state = asyncio.run(agent.ainvoke(initial_state)) if is_async else agent.invoke(initial_state)
    summaries = task.assert_requests_compacted(model.requests)
    assert state["messages"][-1].text == "All counted."
    assert len(model.prompts) == (len(summaries) if uses_llm_summary else 0)
    assert all(("counted in order" in summary) == uses_llm_summary for summary in summaries)


def test_middleware_checkpoints_summary_and_omits_summary_from_stream():
    model = ScriptedModel()
    saver = InMemorySaver()
    thread = {"configurable": {"thread_id": "1"}}
    agent = build_agent(model, CompactionMiddleware(model, **task.OPTIONS), checkpointer=saver)
    chunks = [
        chunk for chunk, _ in agent.stream({"messages": task.USER_RULE}, thread, stream_mode="messages")
    ]
    assert not any("counted in order" in chunk.text for chunk in chunks if isinstance(chunk, AIMessage))
    summary_call_count = len(model.prompts)
    restarted_agent = build_agent(model, CompactionMiddleware(model, trigger=6000), checkpointer=saver)
    restarted_agent.invoke({"messages": "Thanks."}, thread)
    assert len(model.prompts) == summary_call_count
    assert "Never skip a shelf." in json.dumps(model.requests[-1])


def build_uncompacted_history():
    return build_agent(ScriptedModel()).invoke({"messages": task.USER_RULE})["messages"]


def test_middleware_preserves_identity_of_retained_messages():
    unusual_blocks = [
        {"type": "hologram", "bytes": b"\xff"},
        {"type": "image", "base64": "AAAA", "mime_type": "image/png"},
    ]
    call = {"name": "count", "args": {"shelf": float("nan")}, "id": "odd"}
    tail = [
        AIMessage("", tool_calls=[call]),
        ToolMessage(unusual_blocks, tool_call_id="odd", artifact=object()),
    ]
    messages = [SystemMessage(task.SYSTEM_PROMPT), *build_uncompacted_history(), *tail]
    update = CompactionMiddleware(**task.OPTIONS).before_model({"messages": messages}, None)
    _, system, summary, *retained = update["messages"]
    assert system is messages[0]
    assert isinstance(summary, HumanMessage)
    assert len(retained) >= 2
    assert list(map(id, retained)) == list(map(id, messages[-len(retained) :]))


@pytest.mark.parametrize(
    ("serialize", "deserialize"),
    [
        (messages_to_dict, messages_from_dict),
        (dumpd, lambda serialized: load(serialized, allowed_objects="messages")),
        (lambda messages: [message.model_dump() for message in messages], convert_to_messages),
    ],
)
def test_compact_preserves_serialized_message_format(serialize, deserialize):
    messages = build_uncompacted_history()
    summary, last_message = deserialize(
        task.compact_saved_history(json.dumps(serialize(messages)), "LangChain history")
    )
    assert isinstance(summary, HumanMessage)
    assert (last_message.id, last_message.text) == (messages[-1].id, "All counted.")


def test_documented_example_completes_task():
    model = ScriptedModel()
    agent = task.run_recipe("langchain", model=model, tools=[task.count])["agent"]
    state = agent.invoke({"messages": [SystemMessage(task.SYSTEM_PROMPT), task.USER_RULE]})
    assert state["messages"][-1].text == "All counted."
