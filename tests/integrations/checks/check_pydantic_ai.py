"""Tests for `CompactionProcessor` with the real Pydantic AI."""

import asyncio
import json

import pytest
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.capabilities import Capability, ProcessHistory
from pydantic_ai.messages import (
    CompactionPart,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.models.function import FunctionModel

from compactd.integrations.pydantic_ai import CompactionProcessor
from tests.integrations.checks import task


class ScriptedModel:
    def __init__(self, *first_calls):
        self.requests, self.prompts, self.infos = [], [], []
        self.calls = [
            *first_calls,
            *(ToolCallPart("count", {"shelf": shelf}) for shelf in range(task.SHELF_COUNT)),
        ]
        self.model = FunctionModel(self.make_reply)

    def make_reply(self, messages, info):
        if not info.function_tools:
            self.prompts.append(messages[0].parts[0].content)
            return ModelResponse([TextPart(task.LLM_SUMMARY)])
        self.requests.append(ModelMessagesTypeAdapter.dump_python(messages, mode="json"))
        self.infos.append(info)
        return ModelResponse([self.calls.pop(0) if self.calls else TextPart("All counted.")])


def build_agent(scripted_model, *capabilities, prompt_parameter="instructions"):
    return Agent(
        scripted_model.model,
        tools=[task.count],
        capabilities=capabilities,
        **{prompt_parameter: task.SYSTEM_PROMPT},
    )


@pytest.mark.parametrize("uses_llm_summary", [False, True])
@pytest.mark.parametrize("prompt_parameter", ["instructions", "system_prompt"])
def test_processor_preserves_user_rule_in_long_task(uses_llm_summary, prompt_parameter):
    scripted_model = ScriptedModel()
    processor = CompactionProcessor(scripted_model.model if uses_llm_summary else None, **task.OPTIONS)
    agent = build_agent(scripted_model, ProcessHistory(processor), prompt_parameter=prompt_parameter)
    result = asyncio.run(agent.run(task.USER_RULE)) if uses_llm_summary else agent.run_sync(task.USER_RULE)
    summaries = task.assert_requests_compacted(scripted_model.requests)
    assert result.output == "All counted."
    assert len(scripted_model.prompts) == (len(summaries) if uses_llm_summary else 0)
    assert all(("counted in order" in summary) == uses_llm_summary for summary in summaries)
    assert b"Never skip a shelf." in result.new_messages_json()
    agent.run_sync(
        "Thanks.", message_history=ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
    )
    task.assert_requests_compacted(scripted_model.requests[:-1])
    assert "Never skip a shelf." in json.dumps(scripted_model.requests[-1])


def test_processor_preserves_identity_of_retained_messages_and_encrypted_summary():
    encrypted_part = CompactionPart(encrypted_content="gAAAA", provider_name="openai", id="cmp_1")
    image_part = UserPromptPart(["And this?", BinaryContent(b"\xff\xfe", media_type="image/png")])
    history = build_agent(ScriptedModel()).run_sync(task.USER_RULE).all_messages()
    messages = [
        ModelResponse([encrypted_part]),
        *history,
        ModelRequest([image_part], metadata={"own": object()}),
    ]
    first_message, summary, *retained = asyncio.run(CompactionProcessor(**task.OPTIONS)(messages))
    assert first_message is messages[0]
    assert "Never skip a shelf." in summary.parts[0].content[0]
    assert retained
    assert list(map(id, retained)) == list(map(id, messages[-len(retained) :]))


def test_processor_allows_capability_reload_after_compaction():
    def get_weight() -> str:
        return "12 kg"

    capability = Capability(
        id="scales", description="Weighs.", instructions="Tare first.", tools=[get_weight], defer_loading=True
    )
    scripted_model = ScriptedModel(ToolCallPart("load_capability", {"id": "scales"}))
    scripted_model.calls += [
        ToolCallPart("load_capability", {"id": "scales"}),
        ToolCallPart("get_weight", {}),
    ]
    build_agent(scripted_model, capability, ProcessHistory(CompactionProcessor(**task.OPTIONS))).run_sync(
        task.USER_RULE
    )
    assert "Tare first." in json.dumps(scripted_model.requests[-1][-3:])
    assert "12 kg" in json.dumps(scripted_model.requests[-1])


def test_compact_preserves_serialized_message_format():
    result = build_agent(ScriptedModel(), prompt_parameter="system_prompt").run_sync(task.USER_RULE)
    serialized = task.compact_saved_history(result.all_messages_json().decode(), "pydantic-ai history")
    system, summary, last_message = ModelMessagesTypeAdapter.validate_python(serialized)
    assert [part.content for part in system.parts] == [task.SYSTEM_PROMPT]
    assert isinstance(summary.parts[0], UserPromptPart)
    assert last_message == result.all_messages()[-1]


def test_documented_example_completes_task():
    agent = task.run_recipe("pydantic_ai", model=ScriptedModel().model, tools=[task.count])["agent"]
    assert agent.run_sync(task.USER_RULE).output == "All counted."
