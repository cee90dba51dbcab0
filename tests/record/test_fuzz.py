"""Property tests for the record on arbitrary conversations and corrupted summaries."""

import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from compactd.history.framing import frame_summary
from compactd.record import (
    append_turns,
    build_summary,
    count_tokens,
    escape_llm_summary,
    extract_recorded_statements,
    extract_user_statements,
)
from tests.record.builders import (
    EXAMPLE_MESSAGES,
    make_assistant_message,
    make_summary_message,
    make_tool_round,
    make_user_message,
)

SAMPLE_SUMMARY = append_turns(
    build_summary(EXAMPLE_MESSAGES, 900, "A narrative."), EXAMPLE_MESSAGES[-4:], 300
)
FRAGMENTS = [
    *SAMPLE_SUMMARY.split("\n"),
    *["\n"] * 20,
    *(
        "[…]",
        "…/",
        "\\",
        "\r",
        "\u2028",
        " ",
        ": ",
        "- ",
        "```",
        "{",
        "}",
        "User: ",
        "[User]",
        "Asked: ",
        "<skill>",
    ),
    *(
        "In paths, …/ stands for ",
        "User sentences left out: ",
        "## Values from tool results",
        "- also seen: ",
        "## Latest steps",
        "The user rejected this call, and the user said: ",
        "src/a.py:1:",
    ),
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), max_size=25).map("".join)
json_keys = st.sampled_from(
    ["path", "command", "plan", "todos", "status", "content", "id", "taskId", "subject", "name", "input"]
) | st.text(max_size=3)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(json_keys, children, max_size=3),
    max_leaves=6,
)
tool_names = st.sampled_from(
    ["edit", "bash", "TaskCreate", "todo", "apply_patch", "ask_user", "get", "grep", "read"]
)
tool_rounds = st.builds(
    make_tool_round,
    tool_names,
    st.dictionaries(json_keys, json_values, max_size=3),
    texts | st.none(),
    st.booleans(),
)
unknown_block_rounds = st.dictionaries(json_keys, json_values, max_size=2).map(
    lambda fields: [make_assistant_message([fields | {"type": "novel"}])]
)
thinking_rounds = texts.map(
    lambda text: [make_assistant_message([{"type": "thinking", "thinking": text, "signature": "x"}])]
)
non_user_rounds = (
    tool_rounds
    | unknown_block_rounds
    | thinking_rounds
    | texts.map(lambda text: [make_assistant_message(text)])
)
all_rounds = non_user_rounds | st.builds(
    lambda make_message, text: [make_message(text)],
    st.sampled_from([make_user_message, make_summary_message]),
    texts,
)


def build_conversation_strategy(rounds):
    return st.lists(rounds, max_size=6).map(
        lambda round_list: [message for round_messages in round_list for message in round_messages]
    )


@st.composite
def draw_corrupted_summary(draw):
    lines = SAMPLE_SUMMARY.split("\n")
    for _ in range(draw(st.integers(1, 8))):
        index = draw(st.integers(0, len(lines) - 1))
        lines[index] = lines[index][: draw(st.integers(0, 40))] + draw(texts)
    return "\n".join(lines)


@settings(max_examples=120)
@given(build_conversation_strategy(all_rounds), st.integers(64, 600), st.none() | texts)
def test_build_summary_returns_one_record_within_budget_for_any_conversation(messages, budget, llm_summary):
    summary = build_summary(messages, budget, llm_summary)
    assert count_tokens(summary) <= budget * 1.1
    assert summary.split("\n").count("# Conversation record (compactd v1)") == 1
    next_summary = build_summary([make_summary_message(summary), make_assistant_message("Done.")], 20_000)
    assert extract_recorded_statements(next_summary) == extract_recorded_statements(summary)
    extract_user_statements(messages)


@settings(max_examples=120)
@given(build_conversation_strategy(non_user_rounds), texts)
def test_build_summary_records_no_user_statements_without_user_messages(messages, llm_summary):
    for summary in (build_summary(messages, 2000, llm_summary), escape_llm_summary(llm_summary)):
        next_summary = build_summary([make_summary_message(append_turns(summary, messages, 2000))], 2000)
        assert extract_recorded_statements(summary) == extract_recorded_statements(next_summary) == []


@settings(max_examples=100)
@given(draw_corrupted_summary())
def test_build_summary_tolerates_corrupted_previous_summary(text):
    assert count_tokens(build_summary([make_summary_message(text), make_user_message("Go on.")], 500)) <= 550
    assert extract_recorded_statements(build_summary([make_user_message(frame_summary(text))], 500)) == []


def build_example_summary():
    return build_summary(EXAMPLE_MESSAGES, 900)


def test_build_summary_is_deterministic_across_processes():
    script = "from tests.record.test_fuzz import build_example_summary; print(ascii(build_example_summary()))"
    stdout = subprocess.check_output(
        [sys.executable, "-c", script], text=True, cwd=__file__.rsplit("tests", 1)[0]
    )
    assert stdout.strip() == ascii(build_example_summary())
