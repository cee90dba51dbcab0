"""Tests decoding of UTF-16 surrogates at every delta boundary of a stream."""

import json

from hypothesis import given
from hypothesis import strategies as st

from compactd.apis.messages.events import assemble_message
from tests.upstreams.flow_runner import CHAT_PATH, make_chat_frames, make_chat_upstream, stream_events

TEXTS = st.lists(
    st.sampled_from(["a", "\ud83d", "\ude00", "\\", "ud83d", "ping", '"', "한"]), max_size=8
).map("".join)


def repair_surrogates(text):
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def stream_content(deltas, is_frame_escaped):
    frames = [json.dumps({"choices": [{"delta": delta}]}, ensure_ascii=is_frame_escaped) for delta in deltas]
    encoded_frames = [f"data: {frame}\n\n".encode(errors="surrogatepass") for frame in frames]
    events = stream_events(make_chat_upstream(), {CHAT_PATH: encoded_frames + make_chat_frames()})
    return assemble_message(events)["content"]


def split_text(text, chunk_size):
    return [text[offset : offset + chunk_size] for offset in range(0, len(text), chunk_size)]


@given(TEXTS, st.integers(1, 4), st.booleans())
def test_chat_stream_repairs_surrogates_in_text(text, chunk_size, is_frame_escaped):
    (block,) = stream_content(
        [{"content": chunk} for chunk in split_text(f"<{text}", chunk_size)], is_frame_escaped
    )
    assert block["text"] == repair_surrogates(f"<{text}")


@given(TEXTS, st.integers(1, 9), st.booleans(), st.booleans())
def test_chat_stream_repairs_surrogates_in_tool_arguments(
    text, chunk_size, is_argument_escaped, is_frame_escaped
):
    chunks = split_text(json.dumps({"q": text}, ensure_ascii=is_argument_escaped), chunk_size)
    functions = [{"name": "find"}, *({"arguments": chunk} for chunk in chunks)]
    (block,) = stream_content(
        [{"tool_calls": [{"index": 0, "function": function}]} for function in functions], is_frame_escaped
    )
    assert block["input"] == {"q": repair_surrogates(text)}
