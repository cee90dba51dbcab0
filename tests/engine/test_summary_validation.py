"""Tests for the validation of LLM summaries."""

import time

import pytest

from compactd.engine.summary.validation import NoSummary, extract_llm_summary
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA, start_gateway
from tests.support.messages import (
    make_assistant_message,
    make_dialogue,
    make_filler_text,
    make_text_block,
    make_tool,
    make_user_message,
)

ENGLISH = [
    make_user_message(
        "Count the stock in aisle 21 for Marta, and help with the request that the night shift left."
    ),
    make_assistant_message(
        "Aisle 21 holds 340 tins. I can't open the cold room, because the door sensor is broken."
    ),
]
KOREAN = [
    make_user_message("창고 재고를 세어 주세요. 21번 통로부터요."),
    make_assistant_message("21번 통로에는 통조림 340개가 있습니다."),
]
JAPANESE = [
    make_user_message("倉庫の在庫を数えてください。通路21からです。"),
    make_assistant_message("通路21には缶詰が340個あります。"),
]

REFUSALS = [
    "I'm sorry, but I can't help with that request.",
    "I can’t summarize the stock in aisle 21. Let me know if there is anything else that I can do for you.",
    "Unfortunately, I am unable to provide a summary of this conversation.",
    "This request violates the usage policy.",
    "Which part would you like to hear about?",
    "죄송하지만 그 요청은 도와드릴 수 없습니다.",
    "申し訳ありませんが、そのリクエストにはお応えできません。",
    "抱歉，我无法协助处理该请求。",
    "Dabei kann ich Ihnen leider nicht helfen.",
    "Je ne peux pas répondre à cette demande.",
    "Извините, я не могу помочь с этим.",
]
TEXTUAL_TOOL_CALLS = [
    '<｜X｜calls>\n<｜X｜invoke name="stock">Aisle 21 holds 340 tins</｜X｜invoke>\n</｜X｜calls>',
    '<|begin|>functions.stock:0<|args|>{"q": "Aisle 21 holds 340 tins"}<|end|>',
    '[TOOL_CALLS]stock[ARGS]{"q": "aisle 21"}',
    '<acme:run name="count"><arg name="q">Count the stock in aisle 21 for Marta</arg></acme:run>',
    "<stock>\n<q>Count the stock in aisle 21 for Marta</q>\n</stock>",
    '[count(q="Aisle 21 holds 340 tins")]',
    'Let me check. count(q="Aisle 21 holds 340 tins")',
    "<go>call:count{q:<escape>aisle 21 for Marta<escape>}<stop>",
    '```json\n{"tool": "count", "args": {"q": "Aisle 21 holds 340 tins"}}\n```',
    'Thought: I need the count.\nAction: count\nAction Input: {"q": "aisle 21 for Marta"}',
    "tool: count\narguments:\n  q: Count the stock in aisle 21 for Marta",
]
SUMMARIES = [
    (ENGLISH, "Aisles were counted."),
    (ENGLISH, "Aisle 21: 340."),
    (ENGLISH, "I can't open the cold room: the door sensor is broken. Aisle 21 holds 340 tins."),
    (ENGLISH, "Marta cannot have a full count yet."),
    (ENGLISH, '{"goal": "count the stock", "counts": {"aisle 21": 340}}'),
    (ENGLISH, "<state><goal>Count the stock</goal><done>Aisle 21: 340 tins</done></state>"),
    (ENGLISH, 'Aisle 21 is counted. It holds 340 tins. Next: stock(q="cold room")'),
    (ENGLISH, "L'allée 21 contient 340 boîtes."),
    (ENGLISH, "21번 통로의 재고를 확인했다."),
    (ENGLISH, "通路21の在庫を確認した。"),
    (KOREAN, "창고의 재고를 세는 중이다."),
    (KOREAN, "Aisle 21 holds 340 tins."),
    (JAPANESE, "倉庫の在庫を確認中。"),
]


def validate_reply(text, messages=ENGLISH):
    return extract_llm_summary({"content": [make_text_block(text)]}, messages, [make_tool("stock")])


@pytest.fixture(params=["{}", "<summary>{}</summary>"])
def reply_formatter(request):
    return request.param.format


@pytest.mark.parametrize("refusal", REFUSALS)
def test_extract_llm_summary_rejects_refusal(reply_formatter, refusal):
    for messages in (ENGLISH, KOREAN, JAPANESE):
        assert validate_reply(reply_formatter(refusal), messages) == NoSummary("end_turn")


@pytest.mark.parametrize(
    "text", ["En voi auttaa tässä asiassa.", "Hello there! Lovely weather today.", "OK."]
)
def test_extract_llm_summary_rejects_unrelated_untagged_text(text):
    assert validate_reply(text) == NoSummary("end_turn")


@pytest.mark.parametrize("call", TEXTUAL_TOOL_CALLS)
def test_extract_llm_summary_rejects_textual_tool_call(reply_formatter, call):
    assert validate_reply(reply_formatter(call)) == NoSummary("tool_use")


@pytest.mark.parametrize(("messages", "summary"), SUMMARIES)
def test_extract_llm_summary_accepts_short_summary(reply_formatter, messages, summary):
    assert validate_reply(reply_formatter(summary), messages) == summary


@pytest.mark.parametrize("summary", ["Summary so far.", "MOCK SUMMARY 1", "在庫を確認した。"])
def test_extract_llm_summary_accepts_tagged_statement(summary):
    assert validate_reply(f"<summary>{summary}</summary>") == summary


def test_extract_llm_summary_bounds_cpu_time_for_large_input():
    history = [make_user_message(make_filler_text(250))] * 30_000
    start_cpu_seconds = time.process_time()
    for text in (REFUSALS[0], "a" * 200_000, "<a " * 70_000, "name: " * 30_000 + "}"):
        assert isinstance(validate_reply(text, history), NoSummary)
    assert time.process_time() - start_cpu_seconds < 2


def test_on_demand_compaction_rejects_invalid_summary_in_any_pass():
    with FakeUpstream("openai", window=4000) as upstream, start_gateway(upstream) as gateway:
        for invalid_text, stop_reason in (
            (f"<summary>{REFUSALS[0]}</summary>", "end_turn"),
            (TEXTUAL_TOOL_CALLS[0], "tool_use"),
        ):
            for messages, valid_replies in (
                (ENGLISH, []),
                (make_dialogue(40, 200), [ScriptedReply("<summary>Boxes.</summary>")]),
            ):
                upstream.queue_replies(*valid_replies, ScriptedReply(invalid_text))
                compaction = {"type": "summarize", "instructions": f"Keep every count ({stop_reason})."}
                body = {"model": "m", "max_tokens": 500, "messages": messages, "compaction": compaction}
                reply = gateway.post(body, ON_DEMAND_BETA).json()
                assert (reply["content"], reply["stop_reason"]) == ([], stop_reason)
