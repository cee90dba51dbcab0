"""Tests for the memory bound of the `--auto` request cache, measured with tracemalloc in a gateway."""

import gc
import json
import os
import signal
import tracemalloc
from itertools import count

import pytest

from compactd.apis.protocol import ClientRequest
from compactd.gateway import request_cache
from compactd.search.index import SearchIndex
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import start_gateway, wait_until
from tests.support.messages import (
    make_assistant_message,
    make_filler_text,
    make_image_block,
    make_tool_result,
    make_tool_use,
    make_user_message,
)

MAX_BYTES = 2 * 1024 * 1024
OPTIONS = ("--auto", "--summarizer", "extractive", "--trigger", 3000)
TINY_VALUES = {"rows": [[{}], {"a": 1.5}] * 1000}
FACT = "The staging database listens on port 6543."
QUESTION = "Which port does the staging database listen on?"
REPORT_PREFIX = "cache report: "
conversation_ids = count()


def install_cache_report():
    """Make the gateway log a JSON report on SIGUSR2. SIGUSR1 also clears the cache, to measure its size."""
    totals = {"indexed_chars": 0}
    caches = []
    build_segment = SearchIndex._build_segment
    initialize_cache = request_cache.RequestCache.__init__

    def register_cache(cache):
        initialize_cache(cache)
        caches.append(cache)

    def count_indexed_chars(index, texts):
        totals["indexed_chars"] += sum(map(len, texts))
        return build_segment(index, texts)

    def log_cache_report(signal_number, _frame):
        totals["request_count"] = sum(
            issubclass(type(instance), ClientRequest) for instance in gc.get_objects()
        )
        gc.collect()
        traced_bytes = tracemalloc.get_traced_memory()[0]
        accounted_bytes = sum(cache._size for cache in caches)
        totals["entry_count"] = sum(len(cache._entries) for cache in caches)
        if signal_number == signal.SIGUSR1:
            for cache in caches:
                cache._entries.clear()
                cache._size = 0
        retained_bytes = traced_bytes - tracemalloc.get_traced_memory()[0]
        fields = {"retained_bytes": retained_bytes, "accounted_bytes": accounted_bytes, **totals}
        os.write(2, f"{REPORT_PREFIX}{json.dumps(fields)}\n".encode())
        tracemalloc.start()

    request_cache._MAX_BYTES = MAX_BYTES
    request_cache.RequestCache.__init__ = register_cache
    SearchIndex._build_segment = count_indexed_chars
    signal.signal(signal.SIGUSR1, log_cache_report)
    signal.signal(signal.SIGUSR2, log_cache_report)


def disable_garbage_collector():
    install_cache_report()
    gc.disable()


def install_short_ttl():
    install_cache_report()
    request_cache._TTL_SECONDS = 0.5


def get_cache_report(gateway, *, clear=True):
    def read_reports():
        return [line.split("\n")[0] for line in gateway.log.split(REPORT_PREFIX)[1:]]

    gateway.http.get("/healthz")  # Ensures that the last turn's handler has returned.
    report_count = len(read_reports())
    gateway.process.send_signal(signal.SIGUSR1 if clear else signal.SIGUSR2)
    return json.loads(wait_until(lambda: read_reports()[report_count:])[0])


@pytest.fixture(scope="module")
def upstream():
    with FakeUpstream("openai", 1_000_000) as instance:
        yield instance


@pytest.fixture(scope="module")
def module_gateway(upstream):
    with start_gateway(upstream, *OPTIONS, prepare=install_cache_report) as instance:
        for route in ROUTES:  # Lazy imports and tables are slow under tracemalloc.
            send_turn(instance, route, create_history(create_dialogue(make_filler_text(2000), 4)))
        yield instance


@pytest.fixture
def gateway(module_gateway):
    get_cache_report(module_gateway)
    return module_gateway


ROUTES = {"messages": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}


def create_dialogue(text, turn_count):
    return [{"role": role, "content": text} for _ in range(turn_count) for role in ("user", "assistant")]


def create_history(extra_messages):
    return [*create_dialogue(f"Conversation {next(conversation_ids)}.", 2), *extra_messages]


def send_turn(gateway, route, history, model="test-model"):
    messages = [*history, {"role": "user", "content": QUESTION}]
    fields = {"input": messages} if route == "responses" else {"messages": messages, "max_tokens": 100}
    response = gateway.post({"model": model, **fields}, path=ROUTES[route])
    assert response.status_code == 200, response.text


def create_chat_call(arguments):
    function = {"name": "lookup", "arguments": json.dumps(arguments)}
    return [
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
    ]


def create_responses_call(arguments):
    return [
        {"type": "function_call", "call_id": "a", "name": "lookup", "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": "a", "output": "ok"},
    ]


SHAPES = {
    "tiny_values": (
        "messages",
        [
            make_user_message("Go."),
            make_assistant_message(make_tool_use("a", **TINY_VALUES)),
            make_user_message(make_tool_result("a", "ok")),
        ],
    ),
    "chat_arguments": ("chat", create_chat_call(TINY_VALUES)),
    "responses_arguments": ("responses", create_responses_call(TINY_VALUES)),
    "escaped_emoji_arguments": ("chat", create_chat_call({"text": make_filler_text(10_000), "icon": "😀"})),
    "four_byte_characters": ("messages", create_dialogue(f"😀 {make_filler_text(50)}" * 20, 5)),
    "cjk_text": ("chat", create_dialogue("数据库 在 端口 监听。" * 200, 5)),
    "distinct_words": ("messages", create_dialogue(" ".join(f"w{index}" for index in range(3000)), 2)),
    "images": ("messages", [make_user_message(make_image_block(100_000)), make_assistant_message("Seen.")]),
    **{f"tiny_{route}_items": (route, create_dialogue("ab", 200)) for route in ROUTES},
}


def assert_cache_within_max_bytes(gateway):
    report = get_cache_report(gateway)
    assert 0 < report["retained_bytes"] <= report["accounted_bytes"] <= MAX_BYTES


@pytest.mark.parametrize(("route", "extra_messages"), SHAPES.values(), ids=SHAPES)
def test_request_cache_accounts_for_all_retained_memory(gateway, route, extra_messages):
    history = create_history(extra_messages)
    for _ in range(2):
        history += create_dialogue("Continue.", 1)
        send_turn(gateway, route, history)
    assert_cache_within_max_bytes(gateway)


@pytest.mark.parametrize("route", ROUTES)
def test_request_cache_releases_old_messages_after_rewind(gateway, route):
    history = create_history(create_dialogue(make_filler_text(1500), 4))
    send_turn(gateway, route, history)
    send_turn(gateway, route, history[:4])
    report = get_cache_report(gateway)
    assert report["retained_bytes"] <= report["accounted_bytes"]
    assert report["retained_bytes"] < len(json.dumps(history))


def test_request_cache_accounts_for_prefix_keys_of_each_model(gateway):
    history = create_history(create_dialogue("ab", 100))
    for index in range(15):
        send_turn(gateway, "messages", history, model=f"model-{index}")
    assert_cache_within_max_bytes(gateway)


def test_request_cache_has_one_bound_for_all_routes(gateway):
    for route in [*ROUTES] * 4:
        send_turn(gateway, route, create_history(create_dialogue("x" * 40_000, 1)))
    assert_cache_within_max_bytes(gateway)


def test_gateway_frees_finished_requests_without_garbage_collection(upstream):
    with start_gateway(upstream, *OPTIONS, prepare=disable_garbage_collector) as gateway:
        for route in ROUTES:
            send_turn(gateway, route, create_history(create_dialogue(make_filler_text(1000), 3)))
        for is_streaming in (True, False):
            upstream.queue_replies(ScriptedReply(make_filler_text(20), disconnects=True))
            messages = [*create_history([]), make_user_message(QUESTION)]
            body = {"model": "test-model", "max_tokens": 100, "stream": is_streaming, "messages": messages}
            assert "api_error" in gateway.post(body).text
        report = get_cache_report(gateway)
    assert report["request_count"] == report["entry_count"]


def test_request_cache_expires_entries_while_idle(upstream):
    with start_gateway(upstream, *OPTIONS, prepare=install_short_ttl) as gateway:
        send_turn(gateway, "messages", create_history([]))
        wait_until(lambda: get_cache_report(gateway, clear=False)["accounted_bytes"] == 0)
        assert get_cache_report(gateway)["entry_count"] == 0


@pytest.mark.parametrize(
    ("conversation_count", "turn_count"), [(1, 60), (2, 16)], ids=["oversized", "evicted"]
)
def test_recall_indexes_history_once_when_request_is_not_cached(upstream, conversation_count, turn_count):
    tool_round = [
        make_user_message("Go."),
        make_assistant_message(make_tool_use("a")),
        make_user_message(make_tool_result("a", f"{make_filler_text(500)}\n{FACT}\n{make_filler_text(500)}")),
    ]
    extra_messages = [
        *tool_round,
        make_assistant_message("Done."),
        *create_dialogue(make_filler_text(2500), turn_count),
    ]
    histories = [create_history(extra_messages) for _ in range(conversation_count)]
    with start_gateway(upstream, *OPTIONS, prepare=install_cache_report) as gateway:
        for _ in range(3):
            for history in histories:
                history += create_dialogue(make_filler_text(1500), 1)
                send_turn(gateway, "messages", history)
                assert FACT in upstream.requests[-1].text
        report = get_cache_report(gateway, clear=False)
    assert len(json.dumps(extra_messages)) * 0.9 < report["indexed_chars"] <= len(json.dumps(histories))
