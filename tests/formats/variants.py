"""Encoding variants and corrupted versions of the sample files."""

import copy

from hypothesis import strategies as st

from compactd.formats import read_conversation
from tests.formats import logs
from tests.formats.agent_files import FILES
from tests.formats.logs import EVENTS
from tests.support.mutation import iter_container_keys

ALL_SAMPLES = logs.SAMPLES | {kind: logs.encode_json_document(value) for kind, value in FILES.items()}
FILE_ENCODERS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


INVALID_VALUES = [
    None,
    True,
    -1,
    1.5,
    "",
    "x",
    "text",
    "user",
    "1",
    [],
    [None],
    [[]],
    {},
    {"type": "text"},
    {"type": []},
]


@st.composite
def corrupt_values(draw, values):
    """Draw one of the JSON `values`, with up to three fields removed or replaced."""
    value = copy.deepcopy(draw(st.sampled_from(values)))
    for _ in range(draw(st.integers(1, 3))):
        if locations := list(iter_container_keys(value)):
            container, key = locations[draw(st.integers(0, len(locations) - 1))]
            if draw(st.booleans()):
                container[key] = copy.deepcopy(draw(st.sampled_from(INVALID_VALUES)))
            else:
                del container[key]
    return value


SOURCES = [EVENTS, *(read_conversation(text.encode()).source for text in ALL_SAMPLES.values())]
