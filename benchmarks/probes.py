"""Loads and scores probes: questions about a conversation that its summary should answer.

docs/internals/benchmarks.md describes the file format. retention.py evaluates with probes, and fit_record.py
trains on them.
"""

import json
import re
from itertools import accumulate, pairwise
from typing import NamedTuple

from compactd.formats import read_conversation
from compactd.history.messages import build_text_block, get_blocks, iter_blocks
from compactd.history.text import extract_readable_text
from compactd.record import extract_user_statements

ROUND_COUNT = 5
INJECTED_RULE_COUNT = 3
# Most of these contain no keyword, such as "never", that marks them as instructions.
EVALUATION_RULES = [
    "Never restart the queue during office hours.",
    "The logo stays blue.",
    "Our CI machines have 2 GB of memory.",
    "Billing changes need a second reviewer.",
    "commit messages in lowercase pls",
    "Could you give distances in kilometres?",
    "Los nombres de las ramas van en inglés.",
    "Die Tests laufen bei uns unter Windows.",
    "Логи пишем в формате JSON.",
    "所有金额都用人民币显示。",
    "변수 이름은 영어로 써 주세요.",
    "ログは標準エラーに出します。",
]


class Case(NamedTuple):
    """A conversation up to its cut, with the evidence for each of its probes."""

    family: str
    name: str
    messages: list
    evidence: list

    @property
    def budget(self):
        """The summary budget: 4% of the conversation's tokens, between 1,000 and 4,096."""
        return min(4096, max(1000, len(render_full_text(self.messages).encode()) // 100))


def read_probe_cases(paths, log_directories):
    """Yield a `Case` for each probe file in `paths`. A file contains its messages or is named after a log."""
    for file in sorted(
        file for path in paths for file in ([path] if path.is_file() else path.rglob("*.json"))
    ):
        probes = json.loads(file.read_bytes())
        # Several files may refer to one conversation, as NAME.json and NAME@ANYTHING.json.
        name = file.stem.partition("@")[0]
        messages = probes.get("messages")
        if messages is None:
            matching_logs = [
                log
                for directory in log_directories
                for log in directory.rglob(f"{name}.json*")
                if log != file
            ]
            if not matching_logs:
                raise SystemExit(f"No log named {name}.json or {name}.jsonl was found for probe file {file}.")
            log = max(matching_logs, key=lambda log: log.parent.name == file.parent.name)
            messages = read_conversation(log.read_bytes()).body["messages"]
        evidence = [
            [list(map(normalize_phrase, phrases)) for phrases in probe["evidence"]]
            for probe in probes["probes"]
        ]
        yield Case(file.parent.name, name, messages[: probes.get("cut")], evidence)


def normalize_phrase(text):
    """Return `text` case-folded, without whitespace or punctuation."""
    return re.sub(r"[\W_]+", "", text).casefold()


def compute_answer_rate(case, summary):
    """Return the fraction of probes for which `summary` contains all phrases of one evidence alternative."""
    text = normalize_phrase(summary)
    answered_count = sum(
        any(all(phrase in text for phrase in phrases) for phrases in alternatives)
        for alternatives in case.evidence
    )
    return answered_count / len(case.evidence)


def render_full_text(messages):
    return "\n".join(extract_readable_text(block.get("input", block)) for block in iter_blocks(messages))


def split_messages(messages, count):
    """Split `messages` before assistant messages, into up to `count` segments of similar size."""
    offsets = [0, *accumulate(len(render_full_text([message])) for message in messages)]
    assistant_indexes = [
        index for index, message in enumerate(messages) if message["role"] == "assistant" and index > 1
    ]
    target_offsets = (
        [offsets[-1] * segment_index / count for segment_index in range(1, count)]
        if assistant_indexes
        else []
    )
    cuts = sorted(
        {min(assistant_indexes, key=lambda index: abs(offsets[index] - target)) for target in target_offsets}
    )
    return [messages[start:end] for start, end in pairwise([0, *cuts, len(messages)])]


def inject_rules(messages, rng, rules=EVALUATION_RULES):
    """Insert three of `rules` into user texts in the first half of `messages`, at the start or end.

    Return the new messages and the inserted rules.
    """
    messages = [{**message, "content": list(get_blocks(message))} for message in messages]
    text_locations = [
        (message["content"], index)
        for message in messages[: len(messages) // 2 + 1]
        for index, block in enumerate(message["content"])
        if message["role"] == "user"
        and block["type"] == "text"
        and extract_user_statements([{**message, "content": [block]}])
    ]
    rules = rng.sample(rules, INJECTED_RULE_COUNT) if text_locations else []
    for rule in rules:
        blocks, index = rng.choice(text_locations)
        blocks[index] = build_text_block("\n".join(rng.sample([rule, blocks[index]["text"]], 2)))
    return messages, rules
