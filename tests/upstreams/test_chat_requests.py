"""Property tests for the translation of Messages requests to Chat Completions."""

import contextlib
import copy
import json

from hypothesis import example, given
from hypothesis import strategies as st

from compactd.apis.chat.outbound.dialect import GENERIC, LLAMA_CPP, OLLAMA, OPENAI, VLLM
from compactd.apis.chat.outbound.request_builder import build_chat_request
from compactd.errors import ApiError
from tests.support.fake_upstream import FakeUpstream, RecordedRequest
from tests.upstreams.flow_runner import HELLO_BODY

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
TEXT_BLOCKS = st.text("abc\n é", min_size=1, max_size=8).map(
    lambda text: {"type": "text", "text": f"[{text}]"}
)
CONTENT_LISTS = st.lists(TEXT_BLOCKS | st.just(IMAGE), min_size=1, max_size=2)


@st.composite
def generate_history(draw):
    messages = []
    for turn in range(draw(st.integers(1, 5))):
        call_ids = [
            f"{turn}-{call_index}" + draw(st.sampled_from(["", "x" * 50]))
            for call_index in range(draw(st.integers(0, 2)))
        ]
        messages += [
            {"role": "user", "content": content} for content in draw(st.lists(CONTENT_LISTS, max_size=2))
        ]
        if messages and messages[-1]["role"] == "user" and draw(st.booleans()):
            messages.append({"role": "system", "content": [draw(TEXT_BLOCKS)]})
        calls = [{"type": "tool_use", "id": call_id, "name": "run", "input": {}} for call_id in call_ids]
        messages.append({"role": "assistant", "content": [draw(TEXT_BLOCKS), *calls]})
        results = [
            {"type": "tool_result", "tool_use_id": call_id, "content": draw(CONTENT_LISTS)}
            for call_id in call_ids
        ]
        if results:
            messages.append({"role": "user", "content": results})
    return [*messages, {"role": "user", "content": [draw(TEXT_BLOCKS)]}]


def translate_messages(messages, dialect=VLLM):
    return build_chat_request(HELLO_BODY | {"messages": messages}, dialect).body


@given(generate_history())
def test_build_chat_request_preserves_content_and_passes_strict_validation(messages):
    original_messages = copy.deepcopy(messages)
    request = RecordedRequest(translate_messages(messages), b"", {})
    FakeUpstream("openai").api.validate_request(request)
    top_level_blocks = [block for message in messages for block in message["content"]]
    blocks = [leaf for block in top_level_blocks for leaf in block.get("content", [block])]
    assert all(block["text"] in request.text for block in blocks if block["type"] == "text")
    assert json.dumps(request.body).count("data:image/png") == blocks.count(IMAGE)
    assert messages == original_messages


@given(generate_history(), st.sampled_from([GENERIC, OPENAI, VLLM, LLAMA_CPP, OLLAMA]), TEXT_BLOCKS)
def test_build_chat_request_keeps_prefix_bytes_when_history_grows(messages, dialect, text):
    def serialize_prompt(history):
        return json.dumps(translate_messages(history, dialect)["messages"])

    question = {"role": "user", "content": [text]}
    for extended_history in (
        [*messages, question],
        [*messages, {"role": "assistant", "content": [text]}, question],
        [*messages[:-1], {"role": "user", "content": [*messages[-1]["content"], text]}],
    ):
        assert serialize_prompt(extended_history).startswith(serialize_prompt(messages).rstrip('"}]'))


PROTOCOL_KEYWORDS = st.sampled_from(
    [
        *("type", "text", "source", "content", "data", "name", "id", "input", "format", "effort", "schema"),
        *(
            "image",
            "document",
            "tool_result",
            "tool_use",
            "thinking",
            "enabled",
            "citations",
            "base64",
            "tool",
        ),
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.integers(0, 2) | PROTOCOL_KEYWORDS,
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(PROTOCOL_KEYWORDS, children, max_size=4)
    ),
    max_leaves=8,
)
BLOCKS = st.builds(
    lambda block_type, fields: {**fields, "type": block_type},
    PROTOCOL_KEYWORDS,
    st.dictionaries(PROTOCOL_KEYWORDS, JSON_VALUES, max_size=4),
)
FIELD_NAMES = st.sampled_from(
    ["tools", "tool_choice", "thinking", "output_config", "output_format", "stop_sequences"]
)


@given(st.sampled_from(["user", "assistant", "system"]), BLOCKS, FIELD_NAMES, JSON_VALUES)
@example("user", {"type": "text", "text": "x"}, "tools", [None])
def test_build_chat_request_raises_only_api_error_for_malformed_input(role, block, field, value):
    for fields in (
        {"messages": [{"role": role, "content": [block]}, *HELLO_BODY["messages"]]},
        {field: value},
    ):
        with contextlib.suppress(ApiError):
            assert build_chat_request(HELLO_BODY | fields, VLLM).body["messages"][-1]["role"] == "user"
