"""Tests for decoding conversation files, for their error messages, and for exporting the parsed result."""

import json
import pickle

import msgspec
import pytest
from anthropic import Anthropic
from anthropic.types import Message
from hypothesis import given, settings

import compactd
from compactd.formats import UnreadableFile, conversation_from, read_conversation
from compactd.formats.snapshot import Snapshot, split_compaction_block
from compactd.history import decoding
from compactd.history.request_limits import MAX_DEPTH
from tests.formats import logs
from tests.formats.logs import (
    BLOCK,
    CHAT,
    EVENTS,
    MESSAGES,
    encode_event_stream,
    encode_jsonl,
    format_message_outline,
)
from tests.formats.variants import ALL_SAMPLES, FILE_ENCODERS, SOURCES, corrupt_values

SUMMARY_MESSAGE = {"role": "user", "content": [{"type": "text", "text": "So far"}]}


def get_error_message(data):
    with pytest.raises(UnreadableFile) as error_info:
        read_conversation(data if isinstance(data, bytes) else data.encode())
    return str(error_info.value)


@pytest.mark.parametrize("file_format", ALL_SAMPLES)
def test_read_conversation_returns_same_result_for_every_encoding(file_format):
    expected = read_conversation(ALL_SAMPLES[file_format].encode())
    assert (expected.kind, expected.notes) == (file_format, ())
    for encoding, encode in FILE_ENCODERS.items():
        assert read_conversation(encode(ALL_SAMPLES[file_format])) == expected, encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("log", [MESSAGES, logs.CLAUDE_CODE, logs.CODEX, logs.PI])
def test_read_conversation_skips_last_line_truncated_at_any_byte(log, encoding):
    last_line = '{"text": "한글 \\u00e9", "done": true, "usage": {"cost": -1.5e-3}, "next": null}'
    data = (encode_jsonl(log) + last_line).encode(encoding)
    for end in range(len((encode_jsonl(log) + "{").encode(encoding)), len(data) - 1):
        conversation = read_conversation(data[:end])
        assert conversation.body == logs.read_records(log).body
        assert f"skipped: {len(log) + 1}." in conversation.notes[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{\n  "messages": [\n    {"role": "user",, }\n', "line 3, column 21"),
        ('{"role": "user"}\n{"role":,\n{"role": "user"}\n', "line 2, column 9"),
        ('{"role": "user"}\n{"role" "user", "content": "Hi"}', "line 2, column 9"),
        ('{\n"messages": []\n}\n{"more', "line 4, column 2"),
        ("event: ping\ndata: {oops}\n\n", "line 2, column 8"),
        ('[\n"café"]'.encode("latin-1"), "UTF-8 at line 2, column 5"),
        ("event: ping\n\x1b[32mdata: {}\n\n", "line 2, column 1"),
        ("```json\n[]\n```", "code fences"),
        (" \n", "empty"),
        ('["NaN \\" I",\n NaN]', "line 2, column 2: JSON does not allow NaN"),
        ("[1e999]", "Infinity"),
        ("[" + "9" * 5000 + "]", "digits"),
        ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "nested"),
        ("[" * 500_000, "nested"),
        ('{"name": "left-pad"}', "no conversation"),
        ('{"messages": "Hi"}', "must be a list"),
        ('{"messages": []}\n{"messages": []}', "2 conversations"),
        ('{"type": "error", "error": {}}', "error response"),
        ('{"type": "assistant", "parentUuid": null, "uuid": "1"}', "lacks the field `message`"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_read_conversation_error_names_cause(data, message):
    assert message in get_error_message(data)


def test_read_conversation_rejects_file_above_size_limit(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 1 << 20)
    assert "size limit of 1 MB" in get_error_message(b" " * (2 << 20))


def test_read_conversation_replaces_lone_surrogate():
    data = rb'[{"role": "user", "content": "\ud83d\ude00 \ud83d \\ud83d"}]'
    assert read_conversation(data).body["messages"][0]["content"] == "😀 \ufffd \\ud83d"


def test_conversation_from_preserves_invalid_messages_and_unknown_fields():
    body = {"betas": ["a", "b"], "future": 1, "messages": [*MESSAGES[2:], {"role": "robot"}, 7]}
    conversation = conversation_from(body)
    assert (conversation.body, conversation.betas) == (body, ("a", "b"))
    assert conversation.build_compacted_request(SUMMARY_MESSAGE, 2) == {
        **body,
        "messages": [SUMMARY_MESSAGE, {"role": "robot"}, 7],
    }


def test_conversation_from_serializes_sdk_objects():
    content = [{"type": "text", "text": "Reading"}, logs.make_tool_use("a")]
    usage = {"input_tokens": 1, "output_tokens": 1}
    reply = Message(id="msg", type="message", role="assistant", model="m", content=content, usage=usage)
    for message in (reply, {"role": "assistant", "content": reply.content}):
        assert conversation_from([message]).body["messages"] == [{"role": "assistant", "content": content}]
    with pytest.raises(UnreadableFile, match="not set"):
        conversation_from([{"role": "user", "content": {"Hi"}}])


class TestOpenAIChat:
    def test_build_compacted_request_preserves_system_and_retained_messages(self):
        developer_message = {"role": "developer", "content": "Use metric units."}
        original = {"model": "m", "seed": 1, "messages": [*CHAT[:2], developer_message, *CHAT[2:]]}
        conversation = conversation_from(original)
        assert conversation.body["system"] == "Be brief.\n\nUse metric units."
        leading_messages = [CHAT[0], developer_message, {"role": "user", "content": "So far"}]
        assert conversation.build_compacted_request(SUMMARY_MESSAGE, 1) == {
            **original,
            "messages": [*leading_messages, *CHAT[2:]],
        }
        assert conversation.build_compacted_request(SUMMARY_MESSAGE, 4)["messages"] == leading_messages

    def test_build_compacted_request_returns_messages_body_for_compaction_block(self):
        tool = {"type": "function", "function": {"name": "Read", "parameters": {"type": "object"}}}
        conversation = conversation_from({"messages": CHAT, "tools": [tool]})
        exported = conversation.build_compacted_request({"role": "assistant", "content": [BLOCK]}, 1)
        assert exported["tools"] == [{"name": "Read", "input_schema": {"type": "object"}}]
        assert exported["messages"][1]["content"][0]["input"] == {"n": 1}

    def test_chat_parser_deduplicates_call_ids_across_turns(self):
        assert format_message_outline(conversation_from([*CHAT[:4], *CHAT[2:4]]))[-2:] == [
            "assistant: call a_2",
            "user: result a_2",
        ]

    def test_chat_parser_converts_legacy_functions_images_and_malformed_arguments(self):
        image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        chat = [
            {"role": "user", "content": [image]},
            {"role": "assistant", "function_call": {"name": "look", "arguments": '{"half'}},
            {"role": "function", "name": "look", "content": "A cat"},
        ]
        conversation = conversation_from(chat)
        assert format_message_outline(conversation) == [
            "user: image",
            "assistant: call look",
            "user: result look",
        ]
        assert conversation.body["messages"][1]["content"][0]["input"] == {"input": '{"half'}


def test_read_conversation_accepts_stream_truncated_in_tool_input():
    start = {
        "type": "content_block_start",
        "index": 1,
        "content_block": {**logs.make_tool_use("a"), "input": {}},
    }
    delta = {
        "type": "content_block_delta",
        "index": 1,
        "delta": {"type": "input_json_delta", "partial_json": "{"},
    }
    conversation = read_conversation(
        encode_event_stream([*EVENTS[:3], start, delta]).encode() + b"event: content_bl"
    )
    assert format_message_outline(conversation) == ["assistant: compaction | call a"]
    assert "incomplete" in conversation.notes[0]


@pytest.mark.parametrize("leading_blocks", [[], [BLOCK], [BLOCK, {"type": "text", "text": "And then"}]])
def test_snapshot_round_trips_through_json(leading_blocks):
    messages = [{"role": "assistant", "content": leading_blocks}, *MESSAGES] if leading_blocks else MESSAGES
    block, tail = split_compaction_block(messages)
    serialized = Snapshot(model="m", compaction_block=block, tail=tail).to_json()
    assert list(serialized) == ["beta", "model", "system", "tools", "compaction_block", "tail"]
    restored = Snapshot.from_json({**serialized, "added_later": 1})
    assert restored.messages == conversation_from(serialized).body["messages"]
    assert restored.messages[-4:] == MESSAGES
    assert [block for message in restored.messages[:-4] for block in message["content"]] == leading_blocks
    with pytest.raises(UnreadableFile, match="tail"):
        Snapshot.from_json({**serialized, "tail": None})


@settings(max_examples=600)
@given(corrupt_values(SOURCES))
def test_read_conversation_raises_only_unreadable_file_for_corrupt_input(value):
    try:
        conversation = read_conversation(json.dumps(value).encode())
    except UnreadableFile:
        return
    assert msgspec.json.encode(conversation.build_compacted_request(SUMMARY_MESSAGE, 0))


@pytest.mark.parametrize(
    "invalid_value", [object(), float("nan"), b"bytes", json.loads("[" * 200 + "]" * 200)]
)
def test_session_raises_value_error_for_non_json_input(invalid_value):
    client = Anthropic(api_key="unused", base_url="http://127.0.0.1:9")
    block = {"type": "text", "text": "Hi", "extra": invalid_value}
    session = compactd.Session(client, model="m", max_tokens=10)
    for operation in (
        lambda: session.send([block]),
        lambda: session.send("Hi", system=[block]),
        lambda: session.send("Hi", system_message=[block]),
        lambda: compactd.Session(client, model="m", tools=[{"name": "t", "input_schema": block}]),
        lambda: compactd.Session.restore(client, {"compaction_block": None, "tail": [invalid_value]}),
        lambda: compactd.Session.restore(client, {"tail": None}),
    ):
        with pytest.raises(ValueError, match=r"JSON|snapshot"):
            operation()


def test_json_syntax_error_keeps_line_and_column_after_pickling():
    with pytest.raises(UnreadableFile) as error_info:
        read_conversation(b'[\n{"role" "user"}]')
    error = pickle.loads(pickle.dumps(error_info.value))
    assert (error.line, error.column) == (2, 9)
    assert str(error).startswith("Invalid JSON at line 2, column 9")
