"""Tests for passage scoring and selection when the conversation exceeds the budget."""

import re
import time

import pytest

from compactd.record import build_summary, count_tokens
from compactd.record.scoring import load_default_weights
from tests.record.builders import (
    EXAMPLE_MESSAGES,
    FINDINGS,
    get_section,
    make_assistant_message,
    make_debugging_session,
    make_filler_dialogue,
    make_shell_round,
    make_summary_message,
    make_tool_round,
    make_user_message,
)

FACTS = ["My sister moved to Lisbon last March.", "I started a pottery course with Amara on Tuesday."]
FILLER_PHRASES = [
    "Never give up!",
    "You're so strong, keep going!",
    "That sounds really great, thanks so much!",
]


def make_casual_dialogue():
    lines = [
        f"{FILLER_PHRASES[index % 3]} What do you think of it all, number {index}?" for index in range(90)
    ]
    lines[20], lines[51] = (f"Hey there! {fact}" for fact in FACTS)
    return [(make_user_message, make_assistant_message)[index % 2](line) for index, line in enumerate(lines)]


@pytest.mark.parametrize(
    ("messages", "expected_sentences", "budget"),
    [(make_debugging_session(), FINDINGS, 400), (make_casual_dialogue(), FACTS, 200)],
)
def test_build_summary_ranks_facts_above_filler_unless_weights_are_negated(
    messages, expected_sentences, budget
):
    negated_weights = {
        group: {feature: -weight for feature, weight in weights.items()}
        for group, weights in load_default_weights().items()
    }
    assert all(sentence in build_summary(messages, budget) for sentence in expected_sentences)
    assert not all(
        sentence in build_summary(messages, budget, weights=negated_weights)
        for sentence in expected_sentences
    )


def test_build_summary_renders_current_state_section_first():
    summary = build_summary(EXAMPLE_MESSAGES, 1000)
    assert re.search(r"^## .*", summary, re.MULTILINE)[0] == "## Where things stand"
    current_state = get_section(summary, "Where things stand")
    for line in (
        "Goal, as first asked: Invoice INV-20417 came out one cent higher",
        "Last check: `python -m pytest tests/test_reminders.py`, failed",
        "Open request: One more: when the nightly job is down",
        "Next step in the plan: [in progress] Pass the last level sent",
    ):
        assert line in current_state


@pytest.mark.parametrize("budget", range(150, 700, 50))
def test_build_summary_includes_dependencies_of_selected_passages(budget):
    reply = (
        "These settings were ruled out:\n- `pool_size` is 20 in every environment\n"
        "- `timeout` is never reached\n"
        "We keep SQLite for the queue. That is because the hosts have no network between them.\n\n"
        "Which should I use?\nA) A cron job that runs `sweep.py` every night\n"
        "B) A systemd timer for `sweep.py`"
    )
    summary = build_summary(
        [
            *make_debugging_session(),
            make_user_message("And the queue?"),
            make_assistant_message(reply),
            make_user_message("b"),
            *make_shell_round("ls"),
        ],
        budget,
    )
    dialogue = get_section(summary, "What was said")
    assert "ruled out:" in dialogue or not ("`pool_size`" in dialogue or "`timeout`" in dialogue)
    assert ("We keep SQLite" in dialogue) == ("no network between them" in dialogue)
    assert "cron job" not in dialogue
    assert "systemd timer" in dialogue or not re.search(r"^User.*: b$", dialogue, re.MULTILINE)


def test_build_summary_omits_read_preamble_and_retains_edit_preamble():
    announcements = [
        "Now let me check the file:",
        "Now let me replace the recursive walk with an explicit stack:",
    ]
    messages = [make_user_message("Speed it up.")]
    for announcement in announcements:
        request, result = make_shell_round("ls")
        messages += [
            make_assistant_message([{"type": "text", "text": announcement}, *request["content"]]),
            result,
        ]
    summary = build_summary(messages, 1000)
    assert "Assistant (working): I'll replace the recursive walk with an explicit stack.\n" in summary
    assert "let me" not in summary


def test_build_summary_limits_file_list_to_tenth_of_record():
    read_messages = [
        message
        for index in range(300)
        for message in make_tool_round("read", {"path": f"src/part_{index}/views.py"}, "x")
    ]
    summary = build_summary([*make_debugging_session(), *make_filler_dialogue(100), *read_messages], 1000)
    assert 0 < len(get_section(summary, "Other files")) < len(summary) / 10


def test_build_summary_fills_budget_without_repeating_llm_summary():
    summary = build_summary(
        [*make_debugging_session(), *make_filler_dialogue(200)], 1000, llm_summary=FINDINGS[0]
    )
    assert count_tokens(summary) > 900
    assert build_summary(make_debugging_session(), 330, llm_summary=FINDINGS[1]).count(FINDINGS[1]) == 1


def test_build_summary_ranks_referenced_entity_above_search_rows():
    flights = ",".join(
        f'{{"flight_number": "HAT{index:03}", "status": "available", "seats": {index}, "price": {index}9}}'
        for index in range(20)
    )
    messages = [
        make_user_message("Please move reservation ZFA04Y to Friday."),
        *make_tool_round(
            "get_reservation", {"id": "ZFA04Y"}, '{"reservation_id": "ZFA04Y", "status": "confirmed"}'
        ),
        *make_tool_round("search_flights", {"day": "Friday"}, f"[{flights}]"),
        *make_filler_dialogue(30),
    ]
    summary = build_summary(messages, 300)
    assert "reservation_id=ZFA04Y: status=confirmed" in summary
    assert summary.count("status=available") == summary.count("; price=") <= 5


@pytest.mark.parametrize(
    "repeated_text",
    [
        " ",
        "\n",
        "a",
        "- a\n",
        "```\n",
        "**",
        "[a](",
        "'",
        '"\\',
        "<<A\n",
        "tools.a(",
        "No. ",
        "1 ",
        "<skill>",
        "a/",
        "| a. ",
        "// a\ndef abcd(\n",
        ', "a"=',
    ],
)
def test_build_summary_cpu_time_scales_linearly(repeated_text):
    def measure_cpu_seconds(char_count):
        text = "tools.x" + repeated_text * (char_count // len(repeated_text))
        messages = [
            make_summary_message(text),
            make_user_message(text),
            make_assistant_message(text),
            *make_shell_round(f"pytest {text}", text, is_error=True),
        ]
        for name in ("edit", "ask_user", "exec", "apply_patch", "get"):
            messages += make_tool_round(name, {"input": text, "path": "a.py", "new": text, "old": "x"}, text)
            messages += make_tool_round(name, {"input": text}, text)
        messages += make_tool_round("grep", {"pattern": "a"}, text)
        messages.append(make_assistant_message([{"type": "thinking", "thinking": text}]))
        start = time.process_time()
        build_summary(messages, 2000)
        return time.process_time() - start

    assert measure_cpu_seconds(40_000) < 0.25 + 16 * measure_cpu_seconds(5000)
