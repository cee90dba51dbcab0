"""Measure what summaries retain, on a directory of conversations, without an LLM judge.

    python benchmarks/retention.py DIRECTORY [--probes PROBES] [--budget TOKENS] [--upstream URL --model NAME]

It reads every .json and .jsonl file that `compactd compact` reads.
docs/internals/benchmarks.md explains the measures.
"""

import argparse
import os
import random
import re
import secrets
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

from probes import (
    ROUND_COUNT,
    compute_answer_rate,
    inject_rules,
    read_probe_cases,
    render_full_text,
    split_messages,
)

import compactd
from compactd.errors import CompactdError
from compactd.formats import read_conversation
from compactd.history.messages import extract_text, iter_blocks
from compactd.history.text import extract_readable_text
from compactd.record import count_tokens, extract_user_statements


def find_edited_files(messages):
    files = set()
    for block in iter_blocks(messages):
        if block["type"] == "tool_use" and re.search("edit|write|patch", block["name"], re.IGNORECASE):
            files.update(value for key, value in block["input"].items() if key.endswith("path"))
            files.update(
                re.findall(r"^\*\*\* \w+ File: (.+)", extract_readable_text(block["input"]), re.MULTILINE)
            )
    return {"/".join(str(path).split("/")[-2:]) for path in files}


def extract_user_sentences(messages):
    """Return the user's sentences of five or more words, in messages too short to be pasted text."""
    short_messages = [
        message
        for message in messages
        if message["role"] == "user" and len(extract_text(message["content"])) < 1000
    ]
    return {sentence for sentence in extract_user_statements(short_messages) if len(sentence.split()) >= 5}


def compute_retention_rate(expected_items, summary):
    return mean(item in summary for item in expected_items) if expected_items else None


def run_compaction_rounds(round_count, compact, messages, budget):
    """Return the summary after `round_count` consecutive compactions."""
    summary_messages = []
    for segment in split_messages(messages, round_count):
        summary, summary_messages = compact([*summary_messages, *segment], budget)
    return summary


def score_log_retention(compact, messages, budget, seed):
    summary = run_compaction_rounds(1, compact, messages, budget)
    yield "files", compute_retention_rate(find_edited_files(messages), summary)
    yield "sentences", compute_retention_rate(extract_user_sentences(messages), summary)
    messages, rules = inject_rules(messages, random.Random(seed))
    yield (
        "rules",
        compute_retention_rate(rules, run_compaction_rounds(ROUND_COUNT, compact, messages, budget)),
    )


def build_compaction_methods(options):
    """Return the compaction functions by name. Each returns a summary and the replacement messages."""

    def keep_latest_text(messages, budget):
        text = "\n".join(extract_text(message["content"]) for message in messages)[-budget * 6 :]
        while count_tokens(text) > budget * 1.08 or len(text.encode()) > budget * 4:
            text = text[len(text) // 50 + 1 :]
        return text, [{"role": "user", "content": text}]

    def run_compactd(messages, budget):
        upstream_options = {"upstream": options.upstream, "api": options.api, "model": options.model}
        result = compactd.compact(messages, budget=budget, keep_turns=0, signed=True, **upstream_options)
        return result.summary, result.messages

    return {"compactd": run_compactd, "latest text": keep_latest_text}


def iter_scores(options):
    """Yield the metric name, the method and the score for each log and each probe file."""
    for path in sorted(path for path in options.directory.rglob("*") if path.suffix in (".json", ".jsonl")):
        try:
            messages = read_conversation(path.read_bytes()).body["messages"]
        except (ValueError, CompactdError) as error:
            print(f"Skipped {path}: {error}", file=sys.stderr)
            continue
        if len(render_full_text(messages)) >= options.budget * 8:
            for method, compact in build_compaction_methods(options).items():
                for name, score in score_log_retention(compact, messages, options.budget, path.name):
                    yield name, method, score
    for case in read_probe_cases(options.probes, [options.directory]):
        for method, compact in build_compaction_methods(options).items():
            for name, round_count in (("answers", 1), ("answers-5", ROUND_COUNT)):
                yield (
                    name,
                    method,
                    compute_answer_rate(
                        case, run_compaction_rounds(round_count, compact, case.messages, case.budget)
                    ),
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--probes", type=Path, action="append", default=[])
    parser.add_argument("--budget", type=int, default=4096)
    parser.add_argument("--upstream")
    parser.add_argument("--api", choices=["openai", "anthropic"], default="openai")
    parser.add_argument("--model")
    # The signed blocks are discarded after this run, so it needs no key in the home directory.
    os.environ["COMPACTD_SIGNING_KEYS"] = secrets.token_hex(32)
    scores = defaultdict(lambda: defaultdict(list))
    options = parser.parse_args()
    for name, method, score in iter_scores(options):
        if score is not None:
            scores[name][method].append(score)
    if not scores:
        sys.exit(f"No conversation in {options.directory} is long enough for --budget {options.budget}.")
    print(f"{'':10}{'compactd':>10}{'latest text':>13}{'samples':>9}")
    for name, by_method in sorted(scores.items()):
        compactd_scores, baseline_scores = by_method.values()
        print(f"{name:10}{mean(compactd_scores):10.0%}{mean(baseline_scores):13.0%}{len(compactd_scores):9}")


if __name__ == "__main__":
    main()
