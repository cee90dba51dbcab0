"""Measure the search on a directory of conversations, without an LLM judge.

    python benchmarks/recall.py DIRECTORY [--questions DIRECTORY]

It reads every .json and .jsonl file that `compactd recall` reads.
docs/internals/benchmarks.md explains the measures.
"""

import argparse
import json
import random
import re
import time
from collections import defaultdict
from pathlib import Path
from statistics import mean, median

from workload import Workload

import compactd
from compactd.formats import UnreadableFile, read_conversation
from compactd.history.messages import extract_text, iter_blocks
from compactd.history.text import extract_block_text
from compactd.history.token_estimates import estimate_messages_size, estimate_text_size
from compactd.search import (
    SearchIndex,
    find_passages,
    find_related_passages,
    format_quotation,
    run_recall_tool,
)
from compactd.search.sources import TextExtractor

SAMPLE_COUNT = 8


def load_conversations(directory):
    for path in sorted(directory.rglob("*.json*")):
        try:
            yield path, read_conversation(path.read_bytes(), path, whole_log=True).body["messages"]
        except UnreadableFile:
            continue


def summarize_messages(messages):
    budget = min(4096, max(1000, estimate_messages_size(messages).total // 25))
    return compactd.compact(messages, budget=budget, keep_turns=0).summary


def normalize_phrase(text):
    return re.sub(r"[\W_]+", "", text).casefold()


def is_probe_answered(probe, summary, passages):
    text = normalize_phrase(summary + "".join(passage.text for passage in passages))
    return any(all(normalize_phrase(phrase) in text for phrase in phrases) for phrases in probe["evidence"])


def score_questions(messages, questions):
    messages = messages[: questions["cut"]]
    index = SearchIndex(messages)
    summary = summarize_messages(messages)
    for probe in questions["probes"]:
        search_results = find_passages(index, probe["question"])
        related = find_related_passages(index, {"role": "user", "content": probe["question"]}, summary)
        yield "questions answered by the summary", is_probe_answered(probe, summary, [])
        yield "questions answered by a search", is_probe_answered(probe, "", search_results)
        yield "questions answered by both", is_probe_answered(probe, summary, search_results)
        yield (
            "questions answered by the summary and the related passages",
            is_probe_answered(probe, summary, related),
        )


def score_line_searches(messages, rng):
    """Search for assistant lines by three of their words. A non-Latin word is at most four characters."""
    index = SearchIndex(messages)
    lines = [
        line
        for message in messages
        if message["role"] == "assistant"
        for line in extract_text(message["content"]).split("\n")
    ]
    lines = [line for line in lines if 30 < len(line) < 200]
    for line in rng.sample(lines, min(len(lines), 5 * SAMPLE_COUNT)):
        if len(words := re.findall(r"[A-Za-z]{4,}|[^\W\x00-\u036f]{2,4}", line)) > 3:
            search_results = find_passages(index, " ".join(rng.sample(words, 3)))
            yield "lines found by three words", is_probe_answered({"evidence": [[line]]}, "", search_results)


def find_user_message_indexes(messages):
    """Return the indexes of the messages that contain user-written text."""
    extractor = TextExtractor()
    labeled_texts = [list(extractor.extract_texts(message)) for message in messages]
    return [
        message_index
        for message_index, texts in enumerate(labeled_texts)
        if any(source == "user" and text for source, text in texts)
    ]


def score_next_messages(messages, unrelated_messages):
    """Compact the first half of `messages`, and search with later user messages and unrelated ones."""
    if not (cut := len(messages) // 2):
        return
    index = SearchIndex(messages[:cut])
    summary = summarize_messages(messages[:cut])
    for message_index in [
        message_index for message_index in find_user_message_indexes(messages) if message_index > cut
    ][:SAMPLE_COUNT]:
        context_text = "\n".join(
            [summary, *map(extract_block_text, iter_blocks(messages[cut:message_index]))]
        )
        quotation_text = format_quotation(find_related_passages(index, messages[message_index], context_text))
        yield "next messages with related passages", bool(quotation_text)
        if quotation_text:
            yield "tokens in those passages", estimate_text_size(quotation_text).total
    for message in unrelated_messages:
        yield (
            "messages from other directories with related passages",
            bool(find_related_passages(index, message, summary)),
        )


def measure_cpu_ms(function, *arguments):
    start_time = time.process_time()
    function(*arguments)
    return (time.process_time() - start_time) * 1000


def print_search_timings(directory, user_messages):
    messages = Workload(directory).generate_messages(6_000_000)
    while estimate_messages_size(messages).total > 1_000_000:
        del messages[-10:]
    index = SearchIndex(messages)
    print(f"{estimate_messages_size(messages).total:,} tokens: an index of {index.size / 1e6:.0f} MB")
    timings = {
        "building": [measure_cpu_ms(SearchIndex, messages) for _ in range(5)],
        "a call": [
            measure_cpu_ms(run_recall_tool, index, {"query": extract_text(message["content"])[:100]})
            for message in user_messages
        ],
        "a message": [measure_cpu_ms(find_related_passages, index, message) for message in user_messages],
    }
    for name, times in timings.items():
        print(f"{name}: median {median(times):.1f} ms of CPU, at most {max(times):.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--questions", type=Path, help="probe files, with the same layout as DIRECTORY")
    options = parser.parse_args()
    messages_by_path = dict(load_conversations(options.directory))
    rng = random.Random(0)
    user_messages = [
        (path.parent, messages[message_index])
        for path, messages in messages_by_path.items()
        for message_index in find_user_message_indexes(messages)
    ]
    table = defaultdict(lambda: defaultdict(list))
    for path, messages in messages_by_path.items():
        unrelated_messages = [message for directory, message in user_messages if directory != path.parent]
        results = [*score_line_searches(messages, rng)]
        results += score_next_messages(
            messages, rng.sample(unrelated_messages, min(len(unrelated_messages), SAMPLE_COUNT))
        )
        questions = options.questions and options.questions / path.relative_to(options.directory)
        if questions and questions.exists():
            results += score_questions(messages, json.loads(questions.read_bytes()))
        for metric, value in results:
            table[metric][path.parent.name].append(value)
    for metric, values_by_directory in sorted(table.items()):
        values = [value for values in values_by_directory.values() for value in values]
        detail = " ".join(
            f"{directory}={mean(values):.2f}" for directory, values in values_by_directory.items()
        )
        print(f"{metric}: {mean(values):.3f} of {len(values)}   {detail}")
    print_search_timings(
        options.directory, [message for _, message in rng.sample(user_messages, min(len(user_messages), 100))]
    )


if __name__ == "__main__":
    main()
