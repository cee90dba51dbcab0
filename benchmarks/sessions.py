"""Measure the overhead of sessions and `wrap`, with an in-process fake model that has no latency.

python benchmarks/sessions.py [--store URL] [--turns 10000]
"""

import argparse
import itertools
import random
import secrets
import string
import tempfile
import time
from pathlib import Path
from statistics import median

import anthropic
import httpx2

import compactd
from compactd.history.token_estimates import estimate_messages_size

MODEL = "instant"
SYLLABLES = {
    "English": [letter + vowel for letter in string.ascii_lowercase for vowel in "aeiou"],
    "Korean": [chr(code) for code in range(0xAC00, 0xD7A4, 28)],
}


class TextGenerator:
    """Generates synthetic words with a Zipf frequency distribution."""

    def __init__(self, language):
        self._random = random.Random(0)
        lengths = (self._random.randint(1, 3) for _ in range(20_000))
        self._words = ["".join(self._random.choices(SYLLABLES[language], k=length)) for length in lengths]
        self._weights = list(itertools.accumulate(1 / rank for rank in range(1, 20_001)))

    def __call__(self, word_count):
        return " ".join(self._random.choices(self._words, cum_weights=self._weights, k=word_count))

    def generate_history(self, tokens):
        messages = []
        while tokens > 0:
            messages += [{"role": role, "content": self(35)} for role in ("user", "assistant")]
            tokens -= estimate_messages_size(messages[-2:]).total
        return messages


def create_fake_client(generator):
    def handle_request(request):
        if request.method == "GET":
            return httpx2.Response(404)
        if b'"summarize"' in request.content:
            block, stop_reason = (
                {"type": "compaction", "content": generator(2000), "signature": "theirs"},
                "compaction",
            )
        else:
            block, stop_reason = {"type": "text", "text": generator(50)}, "end_turn"
        usage = {"input_tokens": len(request.content) // 5, "output_tokens": 50}
        message = {"type": "message", "role": "assistant", "content": [block], "stop_reason": stop_reason}
        return httpx2.Response(200, json={**message, "id": "msg", "model": MODEL, "usage": usage})

    http_client = httpx2.Client(transport=httpx2.MockTransport(handle_request))
    return anthropic.Anthropic(api_key="none", base_url="http://localhost", http_client=http_client)


def measure_call_milliseconds(function):
    """Return the milliseconds that `function` takes: wall time, including disk I/O, and thread CPU time."""
    wall = time.perf_counter()
    cpu = time.thread_time()
    function()
    return (time.perf_counter() - wall) * 1000, (time.thread_time() - cpu) * 1000


def subtract_timings(first, second):
    return first[0] - second[0], first[1] - second[1]


def print_medians(label, timings):
    wall, cpu = map(median, zip(*timings, strict=True))
    print(f"{label:<58} {wall:8.2f} {cpu:8.2f}", flush=True)


def measure_turn_overhead(store, turn_count):
    generator = TextGenerator("English")
    sdk_timings = []
    client = create_fake_client(generator)
    create = client.beta.messages.create

    def create_timed_message(**request):
        replies = []
        timing = measure_call_milliseconds(lambda: replies.append(create(**request)))
        if "compaction" not in request:
            sdk_timings.append((timing, len(request["messages"])))
        return replies[0]

    client.beta.messages.create = create_timed_message
    options = {"id": f"benchmark-{secrets.token_hex(4)}", "store": store}
    session = compactd.Session(client, model=MODEL, system=generator(200), **options)
    overheads = []
    for _ in range(turn_count):
        text = generator(46)
        overheads.append(
            subtract_timings(
                measure_call_milliseconds(lambda text=text: session.send(text)), sdk_timings[-1][0]
            )
        )
        session.wait()
    print_medians("Added to a turn, around turn 10", overheads[5:15])
    print_medians(f"Added to a turn, around turn {turn_count:,}", overheads[-100:])
    longest_history_turns = sorted(range(turn_count), key=lambda turn: sdk_timings[turn][1])[-100:]
    print_medians(
        f"Added to a turn, just before compacting ({sdk_timings[longest_history_turns[-1]][1]:,} messages)",
        [overheads[turn] for turn in longest_history_turns],
    )
    print_medians(
        "  the SDK's own time for those turns", [sdk_timings[turn][0] for turn in longest_history_turns]
    )
    print_medians(
        "Reopening",
        [measure_call_milliseconds(lambda: compactd.Session(client, **options)) for _ in range(9)],
    )
    tokens = estimate_messages_size(
        compactd.SessionStore(store).export(options["id"], originals=True)["tail"]
    ).total
    measure_recall_latency(f"{tokens:,} tokens", lambda: compactd.Session(client, **options), generator)
    compactd.SessionStore(store).delete(options["id"])


def measure_recall_latency(label, open_session, generator):
    first_timings, later_timings = [], []
    for _ in range(9):
        session = open_session()
        first_timings.append(measure_call_milliseconds(lambda session=session: session.recall(generator(6))))
        later_timings.append(measure_call_milliseconds(lambda session=session: session.recall(generator(6))))
    print_medians(f"Recall over {label}, first after opening", first_timings)
    print_medians(f"Recall over {label}, later", later_timings)


def measure_korean_recall_latency():
    generator = TextGenerator("Korean")
    client = create_fake_client(generator)
    snapshot = {"compaction_block": None, "tail": generator.generate_history(1_000_000)}
    measure_recall_latency(
        "1,000,000 of Korean, in memory",
        lambda: compactd.Session.restore(client, snapshot, model=MODEL),
        generator,
    )


def measure_wrap_overhead():
    generator = TextGenerator("English")
    plain_client = create_fake_client(generator)
    wrapped_client = compactd.wrap(plain_client, signing_keys=secrets.token_hex(16))
    for tokens in (200, 20_000, 150_000):
        request = {"model": MODEL, "max_tokens": 100, "messages": generator.generate_history(tokens)}

        def time_request(client, request=request):
            return measure_call_milliseconds(lambda: client.beta.messages.create(**request))

        pairs = [(time_request(wrapped_client), time_request(plain_client)) for _ in range(31)]
        print_medians(
            f"Added by wrap, {tokens:,} tokens in {len(request['messages']):,} messages",
            [subtract_timings(*pair) for pair in pairs],
        )
        print_medians("  the SDK's own time", [pair[1] for pair in pairs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", help="default: SQLite in a temporary directory")
    parser.add_argument("--turns", type=int, default=10_000)
    arguments = parser.parse_args()
    print(f"{'Medians, in milliseconds':<58} {'clock':>8} {'CPU':>8}")
    with tempfile.TemporaryDirectory() as directory:
        measure_turn_overhead(arguments.store or Path(directory, "benchmark.db"), arguments.turns)
    measure_korean_recall_latency()
    measure_wrap_overhead()


if __name__ == "__main__":
    main()
