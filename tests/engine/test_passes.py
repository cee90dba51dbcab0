"""Tests for splitting a long history into chunks for multi-pass summarization."""

from hypothesis import given
from hypothesis import strategies as st

from compactd.engine.summary.passes import Position, Transcript
from tests.support.messages import make_user_message


@given(
    st.lists(st.text(st.sampled_from("ab 가\n😀"), min_size=1, max_size=900), min_size=1, max_size=5),
    st.integers(20, 400),
)
def test_transcript_chunks_contain_each_character_once(texts, available_tokens):
    transcript = Transcript([make_user_message(text) for text in texts])
    position = Position()
    combined_text = ""
    while position != transcript.end:
        (block,), position = transcript.read_chunk(position, available_tokens, lambda size: size.total)
        combined_text += "".join(
            part.partition("\n</user>")[0] for part in block["text"].split("<user>\n")[1:]
        )
    assert combined_text == "".join(texts)
