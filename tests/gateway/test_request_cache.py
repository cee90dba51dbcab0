"""Tests that a worker's cached copy of the previous request does not change the next request's result."""

import random

import pytest

from compactd.history.token_estimates import SizedMessages, estimate_messages_size
from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import start_gateway
from tests.support.messages import (
    make_assistant_message,
    make_filler_text,
    make_image_block,
    make_text_block,
    make_thinking_block,
    make_tool_use,
)


@pytest.fixture(scope="module")
def upstream_and_gateway():
    options = ("--auto", "--summarizer", "extractive", "--trigger", 3000, "--no-recall")
    with FakeUpstream("openai", 32_000) as upstream, start_gateway(upstream, *options) as gateway:
        yield upstream, gateway


def test_request_cache_reflects_appended_edited_and_rewound_history(upstream_and_gateway, dialogue_class):
    upstream, gateway = upstream_and_gateway
    rng = random.Random(7)
    with dialogue_class.make_client(gateway.url, "caller-key") as client:
        dialogue = dialogue_class(client)
        for iteration in range(40):
            history = dialogue.history
            random_value = rng.random()
            user_indexes = [index for index, message in enumerate(history) if message.get("role") == "user"]
            if random_value < 0.15 and len(user_indexes) > 3:
                del history[rng.choice(user_indexes[3:]) :]
            elif random_value < 0.35 and user_indexes:
                index = rng.choice(user_indexes)
                history[index] = {**history[index], "content": f"Never use mark{iteration}x."}
            dialogue.add_message(f"Never use mark{iteration}y. {make_filler_text(500, iteration)}")
            dialogue.request_reply()
            upstream_request = upstream.requests[-1]
            user_text = " ".join(
                str(message["content"]) for message in history if message.get("role") == "user"
            )
            upstream_markers = {
                token.strip(".")
                for token in upstream_request.text.split()
                if token.startswith("mark") and token[4:5].isdigit()
            }
            assert all(token in user_text for token in upstream_markers)
            assert f"mark{iteration}y" in upstream_markers
    assert sum("conversation_summary" in request.text for request in upstream.requests[-40:]) >= 10


def test_sized_messages_incremental_size_equals_full_estimate():
    rng = random.Random(3)
    messages = []
    sized_messages = None
    for iteration in range(200):
        messages = messages[: rng.choice([None, None, rng.randint(0, len(messages))])]
        block = rng.choice(
            [
                make_text_block(make_filler_text(300, iteration)),
                make_thinking_block(make_filler_text(90, iteration)),
                make_image_block(),
                make_tool_use("a", q=iteration),
            ]
        )
        messages.insert(
            rng.choice([len(messages), rng.randint(0, len(messages))]), make_assistant_message(block)
        )
        sized_messages = SizedMessages(messages, sized_messages)
        assert sized_messages.size == estimate_messages_size(messages)
