"""Tests parsing of server-sent events."""

import json

from hypothesis import given
from hypothesis import strategies as st

from compactd.apis.sse import FrameParser


@given(st.lists(st.text(), max_size=5), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 9))
def test_frame_parser_is_independent_of_chunk_size(payloads, newline, chunk_size):
    encoded_payloads = [json.dumps(payload, ensure_ascii=False) for payload in payloads]
    text = "".join(f": comment\nevent: e\ndata: {data}\n\n" for data in encoded_payloads)
    stream = text.replace("\n", newline).encode()
    parser = FrameParser()
    chunks = [stream[offset : offset + chunk_size] for offset in range(0, len(stream), chunk_size)]
    frames = [frame for chunk in chunks for frame in parser.feed(chunk)]
    assert frames == FrameParser().feed(stream)
    assert frames == [data.encode() for data in encoded_payloads]
