"""Tests parsing of Chat Completions replies, including nonstandard and malformed ones."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compactd.apis.messages.events import assemble_message
from compactd.errors import UpstreamError
from compactd.upstreams.factory import create_upstream
from tests.upstreams.flow_runner import (
    CALLER,
    CHAT_PATH,
    HELLO_BODY,
    create_message,
    encode_frame,
    make_chat_frames,
    make_chat_upstream,
    make_completion,
    make_model_request,
    run_flow,
    stream_events,
    stream_message,
)


def make_call_delta(arguments="", name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


def get_tool_calls(message):
    return [(block["name"], block["input"]) for block in message["content"] if block["type"] == "tool_use"]


ARGUMENTS_A = '{"path": "a"}'
ARGUMENTS_B = '{"path": "b"}'
TWO_CALL_STREAMS = {
    "in order": [
        make_call_delta("", "read", index=0, id="a"),
        make_call_delta(ARGUMENTS_A, index=0),
        make_call_delta(ARGUMENTS_B, "read", index=1, id="b"),
    ],
    "interleaved": [
        make_call_delta(ARGUMENTS_A[:4], "read", index=0, id="a"),
        make_call_delta(ARGUMENTS_B[:4], "read", index=1, id="b"),
        make_call_delta(ARGUMENTS_A[4:], index=0),
        make_call_delta(ARGUMENTS_B[4:], index=1),
    ],
    "names first": [
        make_call_delta("", "read", index=0),
        make_call_delta("", "read", index=1),
        make_call_delta(ARGUMENTS_B, index=1),
        make_call_delta(ARGUMENTS_A, index=0),
    ],
    "no index": [
        make_call_delta(ARGUMENTS_A[:4], "read", id="a"),
        make_call_delta(ARGUMENTS_A[4:]),
        make_call_delta(ARGUMENTS_B[:4], "read", id="b"),
        make_call_delta(ARGUMENTS_B[4:], id="b"),
    ],
    "no index or id": [
        make_call_delta(ARGUMENTS_A[:4], "read"),
        make_call_delta(ARGUMENTS_A[4:]),
        make_call_delta(ARGUMENTS_B, "read"),
    ],
    "shared index": [
        make_call_delta(ARGUMENTS_A, "read", index=0, id="a"),
        make_call_delta(ARGUMENTS_B, "read", index=0, id="b"),
    ],
    "shared index and id": [
        make_call_delta(ARGUMENTS_A, "read", index=0, id="a"),
        make_call_delta(ARGUMENTS_B, "read", index=0, id="a"),
    ],
    "name repeated": [
        make_call_delta(ARGUMENTS_A[:4], "read", index=0),
        make_call_delta(ARGUMENTS_A[4:], "read", index=0),
        make_call_delta(ARGUMENTS_B, "read", index=1),
    ],
    "name in chunks": [
        make_call_delta("", "re", index=0),
        make_call_delta("", "ad", index=0),
        make_call_delta(ARGUMENTS_A, index=0),
        make_call_delta(ARGUMENTS_B, "read", index=1),
    ],
    "object arguments": [
        make_call_delta({"path": "a"}, "read", index=0),
        make_call_delta({"path": "b"}, "read", index=1),
    ],
    "blank lines between": [
        make_call_delta(ARGUMENTS_A, "read", index=0),
        {"content": "\n"},
        make_call_delta(ARGUMENTS_B, "read", index=1),
    ],
}


@pytest.mark.parametrize("deltas", TWO_CALL_STREAMS.values(), ids=TWO_CALL_STREAMS)
def test_chat_stream_assembles_tool_calls_from_any_delta_layout(deltas):
    message = stream_message(*deltas, finish="stop")
    assert get_tool_calls(message) == [("read", {"path": "a"}), ("read", {"path": "b"})]
    assert len({block["id"] for block in message["content"]}) == 2
    assert message["stop_reason"] == "tool_use"


def test_chat_stream_forwards_partial_tool_arguments():
    stream = run_flow(
        make_chat_upstream().open_stream(make_model_request(HELLO_BODY)),
        {CHAT_PATH: make_chat_frames(make_call_delta(ARGUMENTS_A[:4], "read", index=0))},
    )
    assert stream.buffered_events[-1]["delta"] == {
        "type": "input_json_delta",
        "partial_json": ARGUMENTS_A[:4],
    }


def test_chat_stream_keeps_text_after_tool_call():
    message = stream_message(
        make_call_delta(ARGUMENTS_A[:4], "read", index=0),
        {"content": "Reading."},
        make_call_delta(ARGUMENTS_A[4:], index=0),
    )
    assert get_tool_calls(message) == [("read", {"path": "a"})]
    assert message["content"][1]["text"] == "Reading."


def test_chat_parser_returns_empty_input_for_call_without_arguments():
    assert get_tool_calls(stream_message(make_call_delta("", "now", index=0))) == get_tool_calls(
        create_message(make_completion(**make_call_delta("", "now")))
    )
    assert get_tool_calls(stream_message(make_call_delta("", "now", index=0))) == [("now", {})]


@pytest.mark.parametrize(
    "malformed_delta",
    [make_call_delta('{"path": ', "read"), make_call_delta("[1]", "read"), make_call_delta(ARGUMENTS_A)],
)
def test_chat_parser_raises_502_for_malformed_tool_call(malformed_delta):
    for request_message in (
        lambda: stream_message(malformed_delta),
        lambda: create_message(make_completion(**malformed_delta)),
    ):
        with pytest.raises(UpstreamError, match="tool call") as exc_info:
            request_message()
        assert exc_info.value.status == 502


def test_chat_parser_omits_tool_call_truncated_by_max_tokens():
    message = create_message(
        make_completion("length", content="Writing.", **make_call_delta('{"path": ', "write"))
    )
    assert get_tool_calls(message) == []
    assert message["stop_reason"] == "max_tokens"


@pytest.mark.parametrize("upstream_call_id", ["call_0", "functions.read:0"])
def test_chat_parser_replaces_duplicate_or_invalid_call_id(upstream_call_id):
    history = [
        *HELLO_BODY["messages"],
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call_0", "name": "read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_0"}]},
    ]
    message = create_message(
        make_completion(**make_call_delta(ARGUMENTS_A, "read", id=upstream_call_id)), messages=history
    )
    assert message["content"][0]["id"].startswith("toolu_")


def test_chat_stream_enforces_disable_parallel_tool_use():
    fields = {"tools": [{"name": "read"}], "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    assert get_tool_calls(stream_message(*TWO_CALL_STREAMS["in order"], **fields)) == [
        ("read", {"path": "a"})
    ]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_chat_request_returns_thinking_in_original_field(field):
    reply = stream_message({field: "Let me "}, {field: "see."}, {"content": "Hi"})
    history = [
        *HELLO_BODY["messages"],
        {"role": "assistant", "content": reply["content"]},
        *HELLO_BODY["messages"],
    ]
    sent_requests = []
    run_flow(
        make_chat_upstream().create_message(make_model_request(HELLO_BODY | {"messages": history})),
        {CHAT_PATH: make_completion(content="x")},
        sent_requests,
    )
    assert sent_requests[-1].body["messages"][1] == {
        "role": "assistant",
        "content": "Hi",
        field: "Let me see.",
    }


def test_chat_stream_omits_thinking_when_disabled():
    message = stream_message({"reasoning": "Hm."}, {"content": "Hi"}, thinking={"type": "disabled"})
    assert message["content"] == [{"type": "text", "text": "Hi"}]


def test_chat_parser_preserves_refusal_text():
    message = create_message(make_completion(refusal="I cannot help."))
    assert message["stop_reason"] == "refusal"
    assert message["content"][0]["text"] == "I cannot help."
    assert create_message(make_completion("content_filter"))["stop_details"]["type"] == "refusal"


@pytest.mark.parametrize(
    "cache_usage", [{"prompt_tokens_details": {"cached_tokens": 80}}, {"prompt_cache_hit_tokens": 80}]
)
def test_chat_usage_excludes_cached_tokens_from_input_tokens(cache_usage):
    completion = make_completion(content="x") | {"usage": {"prompt_tokens": 100, **cache_usage}}
    usage = create_message(completion)["usage"]
    assert usage["input_tokens"] == 20
    assert usage["cache_read_input_tokens"] == 80


@pytest.mark.parametrize(
    "chunks",
    [
        make_chat_frames({"content": "Half"})[:1],
        make_chat_frames({"content": "Half"}, finish=None),
        make_chat_frames({"content": "Half"}, finish="abort"),
        [
            *make_chat_frames({"content": "Half"})[:1],
            encode_frame({"error": {"message": "Engine died", "code": 500}}),
        ],
        [b"<html>Sign in</html>"],
        [b"data: {broken\n\n"],
        [],
    ],
)
def test_chat_stream_raises_502_on_abnormal_termination(chunks):
    with pytest.raises(UpstreamError) as exc_info:
        stream_events(make_chat_upstream(), {CHAT_PATH: chunks})
    assert exc_info.value.status == 502


def test_chat_stream_completes_without_done_marker_or_trailing_blank_line():
    *frames, finish_frame, _ = make_chat_frames({"content": "Hi"})
    chunks = [b": keep-alive\n\n", encode_frame({"choices": []}), *frames, finish_frame.rstrip()]
    message = assemble_message(stream_events(make_chat_upstream(), {CHAT_PATH: chunks}))
    assert message["content"][0]["text"] == "Hi"


@given(
    st.lists(st.text("ab \n", max_size=4), max_size=8),
    st.lists(st.text("ab\n", min_size=1, max_size=4), min_size=1),
)
def test_chat_parser_matches_stop_sequence_across_chunk_boundaries(chunks, stop_sequences):
    text = "".join(chunks)
    match_ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stop_sequences))]
    expected_sequence = (
        max(filter(text[: match_ends[0]].endswith, stop_sequences), key=len) if match_ends else None
    )
    expected_text = text[: match_ends[0] - len(expected_sequence)] if match_ends else text
    frames = make_chat_frames(*({"content": chunk} for chunk in chunks))
    for message in (
        stream_message(*({"content": chunk} for chunk in chunks), stop_sequences=stop_sequences),
        create_message(frames, stop_sequences=stop_sequences),
    ):
        assert message["stop_sequence"] == expected_sequence
        assert [block["text"] for block in message["content"]] == (
            [expected_text] if expected_text.strip() else []
        )


@given(st.text(min_size=1).filter(str.strip), st.integers(1, 40), st.booleans())
def test_chat_stream_is_independent_of_chunk_size(text, chunk_size, is_ollama):
    if is_ollama:
        lines = [{"message": {"content": text}}, {"message": {}, "done": True}]
        data = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()
        routes = {"/api/version": {"version": "0.24.0"}, "/api/ps": {"models": []}}
    else:
        data = b"".join(make_chat_frames({"content": text}))
        routes = {}
    chunks = [data[offset : offset + chunk_size] for offset in range(0, len(data), chunk_size)]
    events = stream_events(make_chat_upstream(), {**routes, CHAT_PATH: chunks, "/api/chat": chunks})
    assert assemble_message(events)["content"] == [{"type": "text", "text": text}]


CALL_DELTAS = st.builds(
    make_call_delta,
    st.sampled_from(["", " ", "{", "}", "{}", ARGUMENTS_A, None]),
    st.sampled_from([None, "", "read", "write"]),
    index=st.sampled_from([None, 0, 1]),
    id=st.sampled_from([None, "", "a", "b"]),
)
DELTAS = CALL_DELTAS | st.dictionaries(
    st.sampled_from(["content", "reasoning", "refusal"]), st.text(" x", max_size=2)
)


@given(st.lists(DELTAS, max_size=8))
def test_chat_stream_returns_valid_message_or_upstream_error_for_arbitrary_deltas(deltas):
    with contextlib.suppress(UpstreamError):
        message = stream_message(*deltas)
        for name, arguments in get_tool_calls(message):
            assert name
            assert isinstance(arguments, dict)
        assert all(block["text"].strip() for block in message["content"] if block["type"] == "text")


PROTOCOL_KEYWORDS = st.sampled_from(
    [
        *("type", "message", "content", "usage", "error", "choices", "delta", "index", "code", "data", "id"),
        *(
            "text",
            "message_start",
            "content_block_delta",
            "details",
            "detail",
            "input_tokens",
            "meta",
            "created",
        ),
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.booleans() | PROTOCOL_KEYWORDS,
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(PROTOCOL_KEYWORDS, children, max_size=4)
    ),
    max_leaves=8,
)


@given(JSON_VALUES, st.sampled_from([200, 400, 500]))
def test_upstream_returns_result_or_upstream_error_for_arbitrary_json(value, status):
    paths = (CHAT_PATH, "/v1/messages", "/v1/models", "/v1/models/m", "/api/version")
    routes = dict.fromkeys(paths, (status, json.dumps(value).encode()))
    for upstream in (make_chat_upstream(), create_upstream("", "anthropic")):
        assert run_flow(upstream.fetch_window("m", CALLER), routes).tokens is None
        for flow in (upstream.create_message(make_model_request(HELLO_BODY)), upstream.list_models(CALLER)):
            with contextlib.suppress(UpstreamError):
                run_flow(flow, routes)
        with pytest.raises(UpstreamError):
            stream_events(upstream, {CHAT_PATH: [encode_frame(value)], "/v1/messages": [encode_frame(value)]})
