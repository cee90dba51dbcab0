"""Conversation builders and summary helpers for the record tests."""

import itertools
import json
import random
from pathlib import Path

from compactd.record import build_summary

EXAMPLE_MESSAGES = json.loads(
    (Path(__file__).parents[2] / "examples/agent-conversation.json").read_text("utf-8")
)["messages"]
_call_ids = itertools.count()


def make_user_message(content):
    return {"role": "user", "content": content}


def make_assistant_message(content):
    return {"role": "assistant", "content": content}


def make_summary_message(summary):
    return make_assistant_message([{"type": "compaction", "content": summary}])


def make_tool_round(name, arguments, output="", is_error=False):
    call_id = f"toolu_{next(_call_ids)}"
    return [
        make_assistant_message([{"type": "tool_use", "id": call_id, "name": name, "input": arguments}]),
        make_user_message(
            [{"type": "tool_result", "tool_use_id": call_id, "content": output, "is_error": is_error}]
        ),
    ]


def make_shell_round(command, output="", is_error=False):
    return make_tool_round("run", {"command": command}, output, is_error)


def make_filler_dialogue(rounds, seed=0):
    rng = random.Random(seed)
    topics = [
        "weather",
        "garden",
        "film",
        "train",
        "harbour",
        "recipe",
        "concert",
        "museum",
        "market",
        "river",
    ]
    messages = []
    for number in range(rounds):
        first, second = rng.sample(topics, 2)
        messages += [
            make_user_message(
                f"The {first} was lovely on day {seed}{number}. Tell me something about the {second} too."
            ),
            make_assistant_message(
                f"The {second} has a long history, and people who like the {first} often enjoy it."
            ),
        ]
    return messages


def make_read_rounds(rounds, seed=0):
    messages = []
    for number in range(rounds):
        source = "\n".join(
            f"def handle_{'abcdefgh'[line]}_{chr(97 + number % 26)}x(): ..." for line in range(8)
        )
        messages += make_tool_round("read", {"path": f"src/part{seed}/module_{number}.py"}, source)
    return messages


def recompact_summary(summary, rounds, budget):
    """Return `summary` after `rounds` more compactions, each with new dialogue and tool calls."""
    for seed in range(1, rounds + 1):
        summary = build_summary(
            [
                make_summary_message(summary),
                *make_filler_dialogue(40, seed),
                make_user_message("Go on."),
                *make_read_rounds(20, seed),
            ],
            budget,
        )
    return summary


def get_section(summary, heading):
    return summary.partition(f"\n## {heading}")[2].partition("\n\n## ")[0]


def summarize_rounds(*rounds, budget=1000):
    return build_summary(
        [make_user_message("Do it."), *(message for messages in rounds for message in messages)], budget
    )


FINDINGS = [
    "The root cause is that `flush_queue` runs before the lock is taken, so two workers send the same batch.",
    "I rejected a retry loop because the provider bills every attempt, and fixed `send_batch` instead.",
    "The migration failed on staging because `orders.paid_at` is still nullable there.",
]
FILLER_TEMPLATE = """Great question about {}! Happy to help with {}.

### Benefits
- **Cleaner**: {} and {} are nicer to read
- **Simpler**: less {} and {} to think about

Maybe we could look at {} or {} again. Would you like {}?"""


def make_debugging_session():
    """Return a conversation in which `FINDINGS` are spread among filler messages."""
    messages = [make_user_message("Customers are billed twice. Find out why.")]
    for number in range(18):
        finding = FINDINGS[number // 6] if number % 6 == 2 else ""
        filler = FILLER_TEMPLATE.format(*(f"{chr(97 + number)}{letter}ling" for letter in "aeioulrwy"))
        messages += [
            *make_shell_round("ls"),
            make_assistant_message(f"{finding}\n\n{filler}"),
            make_user_message("Go on."),
        ]
    return [*messages, *make_tool_round("edit", {"path": "billing/send.py", "new": "x"})]
