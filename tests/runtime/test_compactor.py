"""The `compactd.Compactor` class."""

import asyncio
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from anthropic.types import TextBlock
from hypothesis import given, settings
from hypothesis import strategies as st

import compactd
from tests.support.fake_upstream import FakeUpstream
from tests.support.messages import (
    make_assistant_message,
    make_dialogue,
    make_filler_text,
    make_system_message,
    make_tool_result,
    make_tool_round,
    make_unsigned_block,
    make_user_message,
)

USER_RULE = "Never edit anything under migrations/."
LLM_SUMMARY = "<summary>Each question about the order got its answer.</summary>"
INSTRUCTIONS = "<system-reminder>\nContents of /app/CLAUDE.md:\n\nUse tabs.\n</system-reminder>"


def make_long_dialogue(turn_count=30):
    return [make_user_message(USER_RULE), *make_dialogue(turn_count, 200)[1:]]


class FakeModel:
    def __init__(self, reply=LLM_SUMMARY):
        self.prompts = []
        self.reply = reply

    def __call__(self, prompt):
        self.prompts.append(prompt)
        return self.reply


def has_identical_elements(first, second):
    return list(map(id, first)) == list(map(id, second))


def test_process_returns_none_below_trigger():
    model = FakeModel()
    compactor = compactd.Compactor(summarize=model)
    assert compactor.process(make_long_dialogue()) is None
    assert compactor.process([]) is None
    assert not model.prompts


@pytest.mark.parametrize("input_format", ["list", "body", "snapshot"])
def test_process_retains_caller_objects_after_summary(input_format):
    messages = [
        *make_long_dialogue(),
        make_user_message("Next?"),
        {"role": "assistant", "content": [TextBlock(type="text", text="Yes.")]},
    ]
    messages_before = copy.deepcopy(messages)
    conversation = {
        "list": messages,
        "body": {"system": "Be brief.", "messages": messages},
        "snapshot": {"compaction_block": make_unsigned_block("They began."), "tail": messages},
    }[input_format]
    result = compactd.Compactor(trigger=3000, keep_turns=2).process(conversation)
    assert result.cut == len(messages) - 4
    assert has_identical_elements(result.messages[1:], messages[result.cut :])
    assert USER_RULE in result.summary
    assert result.summary in result.messages[0]["content"][0]["text"]
    assert messages == messages_before


def test_process_preserves_chat_format_and_system_prompt():
    calls = [{"id": "a.1", "type": "function", "function": {"name": "look", "arguments": "{}"}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        *(
            {"role": message["role"], "content": message["content"][0]["text"]}
            for message in make_long_dialogue()
        ),
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a.1", "content": "Seen."},
    ]
    result = compactd.Compactor(trigger=3000, keep_turns=1).process(messages)
    assert result.cut == len(messages) - 3
    assert USER_RULE in result.messages[1]["content"]
    assert has_identical_elements([result.messages[0], *result.messages[2:]], [messages[0], *messages[-3:]])


def test_process_reports_correct_cut_with_null_blocks_and_system_messages():
    messages = [
        make_user_message(USER_RULE),
        make_system_message("Answer in French."),
        *make_dialogue(30, 200)[1:],
        make_user_message("Hi"),
        make_assistant_message(make_unsigned_block(None)),
    ]
    messages += [make_assistant_message("Salut."), make_user_message("More")]
    result = compactd.Compactor(trigger=3000, keep_turns=1).process(messages)
    assert has_identical_elements(
        [message for message in result.messages[1:] if message["role"] != "system"], messages[result.cut :]
    )
    assert messages[result.cut] == make_user_message("Hi")
    assert result.messages[2] == make_system_message("Answer in French.")


@settings(max_examples=12)
@given(st.booleans(), st.booleans(), st.lists(st.integers(20, 900), min_size=25, max_size=25))
def test_process_retains_rules_and_reuses_summaries_in_loop(replaces_history, is_chat, sizes):
    model = FakeModel()
    compactor = compactd.Compactor(trigger=2000, summarize=model)
    summaries = set()
    history = [{"role": "system", "content": "Be brief."}] if is_chat else []
    history += [make_user_message(INSTRUCTIONS, USER_RULE), make_assistant_message("Understood.")]
    for number, size in enumerate([*sizes, 2500, 20, 20]):
        history += [
            make_user_message(f"Step {number}."),
            make_assistant_message(make_filler_text(size, number)),
        ]
        if result := compactor.process(history):
            prompt_count = len(model.prompts)
            summaries.add(result.summary)
            assert compactor.process(history) == result
            assert compactor.process(result.messages) is None
            assert len(model.prompts) == prompt_count == len(summaries)
            assert USER_RULE in result.summary
            assert "earlier summary" not in result.summary
            summary_index = 1 if is_chat else 0
            assert [block["text"] for block in result.messages[summary_index]["content"]][:-1] == [
                INSTRUCTIONS
            ]
            history = result.messages if replaces_history else history
    assert summaries


def test_process_recompacts_result_of_another_compactor():
    first = compactd.Compactor(trigger=3000).process(make_long_dialogue())
    second = compactd.Compactor(trigger=3000).process([*first.messages, *make_dialogue(30, 200)])
    assert USER_RULE in second.summary
    assert "earlier summary" not in second.summary


@pytest.mark.parametrize("is_async", [False, True])
def test_aprocess_deduplicates_concurrent_calls_with_sync_or_async_model(is_async):
    model = FakeModel()

    async def call_model_async(prompt):
        await asyncio.sleep(0.05)
        return model(prompt)

    async def process_concurrently():
        compactor = compactd.Compactor(trigger=3000, summarize=call_model_async if is_async else model)
        return await asyncio.gather(*(compactor.aprocess(make_long_dialogue()) for _ in range(4)))

    assert all("got its answer" in result.summary for result in asyncio.run(process_concurrently()))
    assert len(model.prompts) == 1
    assert USER_RULE in model.prompts[0]


def test_process_suggests_aprocess_for_async_model():
    async def generate_summary(prompt):
        return LLM_SUMMARY

    with pytest.raises(TypeError, match="aprocess"):
        compactd.Compactor(trigger=3000, summarize=generate_summary).process(make_long_dialogue())


def test_process_propagates_model_error_and_waiting_thread_retries():
    calls = []
    second_started = threading.Event()

    def generate_summary(prompt):
        calls.append(prompt)
        if len(calls) == 1:
            second_started.wait(0.2)
            raise ConnectionError
        return LLM_SUMMARY

    compactor = compactd.Compactor(trigger=3000, summarize=generate_summary, record="never")
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(compactor.process, make_long_dialogue()) for _ in range(2)]
    assert {type(future.exception()) for future in futures} == {ConnectionError, type(None)}


def test_process_falls_back_to_record_on_refusal_unless_instructions_are_set():
    refusing_model = FakeModel("I'm sorry, but I can't help with that.")
    result = compactd.Compactor(trigger=3000, summarize=refusing_model).process(make_long_dialogue())
    assert USER_RULE in result.summary
    assert "sorry" not in result.summary
    compactor = compactd.Compactor(trigger=3000, summarize=refusing_model, instructions="Leave out numbers.")
    assert [compactor.process(make_long_dialogue(turn_count)) for turn_count in (30, 31, 32)] == [None] * 3
    assert len(refusing_model.prompts) == 2


def test_process_summarizes_in_passes_within_window():
    model = FakeModel()
    messages = [make_user_message(USER_RULE), *make_tool_round(f"Top. {make_filler_text(9000)} Bottom.")]
    result = compactd.Compactor(summarize=model, window=4000).process(messages)
    assert len(model.prompts) > 2
    assert all(len(prompt) < 16_000 for prompt in model.prompts)
    assert result.cut == 3
    assert all(word in result.summary for word in (USER_RULE, "Top.", "Bottom."))


@pytest.mark.parametrize("api", ["openai", "responses"])
def test_compactor_generates_llm_summary_through_upstream(api):
    with FakeUpstream(api, window=2000) as upstream:
        upstream_options = {"upstream": upstream.url, "api": api, "model": "test-model"}
        assert "Summary so far." in compactd.compact(make_long_dialogue(3), **upstream_options).summary
        compactor = compactd.Compactor(trigger=5000, **upstream_options)
        assert compactor.process(make_long_dialogue(15)) is None
        assert "Summary so far." in compactor.process(make_long_dialogue()).summary


@pytest.mark.parametrize(
    "options",
    [
        {"trigger": 0},
        {"budget": 1},
        {"keep_turns": -1},
        {"keep_tokens": -1},
        {"summarize": "gpt"},
        {"instructions": "Be brief."},
    ],
)
def test_compactor_names_invalid_option_in_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        compactd.Compactor(**options)


def test_process_reports_retained_orphan_tool_result():
    messages = [
        *make_long_dialogue(),
        make_user_message(make_tool_result("gone")),
        make_assistant_message("Ok"),
    ]
    result = compactd.Compactor(trigger=2000).process(messages)
    assert result.messages[-2] is messages[-2]
    assert len(result.notes) == 1
    assert result.notes[0].startswith("messages.60.content.0: `tool_use_id`")
