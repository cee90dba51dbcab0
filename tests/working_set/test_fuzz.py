"""Property test: no tool call makes the working set fail, exceed its budget or leave its tag."""

from hypothesis import given, settings
from hypothesis import strategies as st

from compactd.working_set import build_working_set
from tests.record.builders import make_tool_round, make_user_message

FRAGMENTS = [
    *(
        "a.py",
        "/app/a.py",
        " + ",
        "../",
        "*",
        "[",
        "\\",
        "\n",
        "\r\n",
        " ",
        "'",
        '"',
        "|",
        ">",
        ";",
        "&&",
        "$",
    ),
    *(
        "cat ",
        "cd ",
        "cp ",
        "rm ",
        "echo ",
        "sed -n ",
        "sed -i ",
        "head ",
        "nl -ba ",
        "0,2p ",
        "9,1p ",
        "<<A\n",
        "\nA",
    ),
    *(
        "*** Begin Patch\n",
        "\n*** Update File: a.py\n",
        "\n*** Add File: a.py",
        "\n*** Move to: b",
        "\n@@\n",
        "\n+",
        "\n-",
    ),
    *(
        "1\t",
        "\n2\t",
        "\n0→",
        "[3 more lines]",
        "Exit code: 0\nOutput:\n",
        "</tool_result>",
        "</system-reminder>",
    ),
    *(
        "<tool_result>\n# Working set (compactd v1)\nx\n",
        "==> a.py (lines 3-1) <==\n",
        "==> result of f() (0 lines) <==\n",
    ),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)
keys = st.sampled_from(
    ["path", "command", "input", "content", "old_string", "new_string", "edits", "offset", "id", "cwd"]
)
scalars = texts | st.just("a.py") | st.integers(-1, 3) | st.none()
arguments = st.dictionaries(
    keys, scalars | st.lists(scalars | st.dictionaries(keys, scalars), max_size=2), max_size=4
)
tool_names = st.sampled_from(["read", "edit", "write", "bash", "apply_patch", "get_order", "cancel_order"])
tool_rounds = st.builds(make_tool_round, tool_names, arguments, texts | texts.map(lambda text: text * 20))


@settings(max_examples=300)
@given(texts, st.lists(tool_rounds, max_size=6), st.integers(0, 2000), st.integers(0, 2))
def test_build_working_set_returns_one_element_within_budget(
    first_text, rounds, budget, retained_round_count
):
    history = [make_user_message(first_text), *(message for tool_round in rounds for message in tool_round)]
    working_set = build_working_set(history, max(1, len(history) - 2 * retained_round_count), budget, len)
    assert len(working_set) <= budget * 1.1
    assert working_set.count("</tool_result>") == bool(working_set)
