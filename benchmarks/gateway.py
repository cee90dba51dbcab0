"""Compare compactd with LiteLLM's proxy on a fake upstream. See docs/internals/benchmarks.md."""

import argparse
import asyncio
import json
import statistics
import time
from pathlib import Path

import msgspec
import servers
from chart import render_ratio_chart
from workload import EXAMPLES_DIRECTORY, Workload

SIZES_AND_COUNTS = {
    "1 KB": (1_000, 2000),
    "100 KB": (100_000, 800),
    "600 KB": (600_000, 200),
    "6 MB": (6_000_000, 22),
}
TRIGGER_TOKENS = 50_000
WARMUP_REQUEST_COUNT = 2
SETTLE_SECONDS = 0.5
CLIENT_PAUSE_SECONDS = 0.5


def build_request(messages, trigger=None, **fields):
    body = {"model": "model", "max_tokens": 4096, "messages": messages, **fields}
    if trigger:
        edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": trigger}}
        body["context_management"] = {"edits": [edit]}
    return body


async def measure_cpu_ms(server, bodies, path="/v1/messages"):
    """Return the CPU milliseconds per request, excluding `WARMUP_REQUEST_COUNT` warm-up requests.

    The pauses include work that `server` does after it has responded.
    """
    for body in bodies[:WARMUP_REQUEST_COUNT]:
        await server.post_request(body, path)
    await asyncio.sleep(SETTLE_SECONDS)
    initial_cpu_seconds = server.get_cpu_seconds()
    for body in bodies[WARMUP_REQUEST_COUNT:]:
        await server.post_request(body, path)
    await asyncio.sleep(SETTLE_SECONDS)
    return (server.get_cpu_seconds() - initial_cpu_seconds) * 1000 / (len(bodies) - WARMUP_REQUEST_COUNT)


async def measure_delta_microseconds(server, upstream, delta_seconds, delta_count):
    costs = []
    for count in (delta_count, 1):
        await upstream.set_config(deltas=count, delta_seconds=delta_seconds)
        costs.append(
            await measure_cpu_ms(
                server, [build_request([{"role": "user", "content": "Hi"}], stream=True)] * 7
            )
        )
    return (costs[0] - costs[1]) * 1000 / delta_count


async def run_conversation(server, rounds, pause_seconds):
    """Return each turn's duration in seconds and whether it compacted. Summarized messages are dropped."""
    history, turns = [], []
    for round_messages in rounds:
        history += round_messages
        data = msgspec.json.encode(build_request(history, TRIGGER_TOKENS))
        start_time = time.perf_counter()
        reply = json.loads(await server.post_request(data))
        compacted = reply["content"][0]["type"] == "compaction"
        turns.append((time.perf_counter() - start_time, compacted))
        if compacted:
            history = [
                {"role": "assistant", "content": reply["content"]},
                {"role": "user", "content": "Go on."},
            ]
        await asyncio.sleep(pause_seconds)
    return turns


async def measure_compaction_latencies(proxies, upstream, workload):
    """Yield the compaction latencies of concurrent conversations, with a client pause after each turn."""
    await upstream.set_config(summary_seconds=3)
    conversations = [workload.generate_rounds(500_000) for _ in range(3)]
    wait_times_ms = []
    for server in proxies:
        turns = await asyncio.gather(
            *(run_conversation(server, rounds, CLIENT_PAUSE_SECONDS) for rounds in conversations)
        )
        wait_times_ms.append(
            [
                seconds * 1000
                for conversation_turns in turns
                for seconds, compacted in conversation_turns
                if compacted
            ]
        )
    yield (
        f"Wait at a compaction, median ({len(wait_times_ms[0])} and {len(wait_times_ms[1])} of them)",
        "ms",
        *map(statistics.median, wait_times_ms),
    )
    yield "Wait at a compaction, worst", "ms", *map(max, wait_times_ms)
    await upstream.set_config(summary_seconds=3, reply_seconds=0.2, is_serial=True)
    seconds = [
        [duration for duration, _ in await run_conversation(server, conversations[0], CLIENT_PAUSE_SECONDS)]
        for server in proxies
    ]
    yield f"One request at a time: all {len(seconds[0])} turns", "s", *map(sum, seconds)
    yield "One request at a time: worst turn", "s", *map(max, seconds)


async def iter_measurements(arguments):
    workload = Workload(arguments.conversations)
    async with (
        servers.start_fake_upstream() as upstream,
        servers.start_litellm(arguments.litellm, upstream) as litellm_proxy,
    ):
        async with servers.start_compactd(upstream) as compactd_proxy:
            proxies = (compactd_proxy, litellm_proxy)
            yield "Time to start", "s", *(server.start_seconds for server in proxies)
            litellm_cpu_ms = {}
            for edit_label, trigger in (("with a compaction edit", 100_000_000), ("with no edit", None)):
                for name, (size, count) in SIZES_AND_COUNTS.items():
                    bodies = [
                        msgspec.json.encode(build_request(workload.generate_messages(size), trigger))
                        for _ in range(count)
                    ]
                    costs = [await measure_cpu_ms(server, bodies) for server in proxies]
                    litellm_cpu_ms[name, bool(trigger)] = costs[1]
                    yield f"CPU, {name} {edit_label}", "ms", *costs
                    if trigger and size == 1_000:
                        yield (
                            "Memory after small requests",
                            "MB",
                            *(server.get_rss_megabytes() for server in proxies),
                        )
            yield "Memory after all requests", "MB", *(server.get_rss_megabytes() for server in proxies)
            yield (
                "CPU per stream delta, 1 ms apart",
                "µs",
                *[await measure_delta_microseconds(server, upstream, 0.001, 2000) for server in proxies],
            )
            yield (
                "CPU per stream delta, in a burst",
                "µs",
                *[await measure_delta_microseconds(server, upstream, 0, 10_000) for server in proxies],
            )
        async with servers.start_compactd(None) as compactd_proxy:
            bodies = [
                build_request(workload.generate_messages(600_000), compaction={"type": "summarize"})
                for _ in range(32)
            ]
            yield (
                "CPU, compacting 600 KB without a model (LiteLLM: forwarding it)",
                "ms",
                await measure_cpu_ms(compactd_proxy, bodies),
                litellm_cpu_ms["600 KB", True],
            )
        if not arguments.no_waits:
            async with servers.start_compactd(upstream, "--ahead") as compactd_proxy:
                async for row in measure_compaction_latencies(
                    (compactd_proxy, litellm_proxy), upstream, workload
                ):
                    yield row


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("litellm", help="the `litellm` executable, in a separate virtual environment")
    parser.add_argument(
        "conversations", nargs="?", default=EXAMPLES_DIRECTORY, help="a directory of logs or request bodies"
    )
    parser.add_argument("--chart", type=Path, help="the output path of an SVG chart")
    parser.add_argument("--no-waits", action="store_true", help="skip the slow latency measurements")
    arguments = parser.parse_args()
    print("| | compactd | LiteLLM | Ratio |\n|---|--:|--:|--:|")
    ratios = {}
    async for name, unit, compactd_value, litellm_value in iter_measurements(arguments):
        ratios[name] = litellm_value / compactd_value
        cells = (f"{value:,.{2 if value < 10 else 0}f} {unit}" for value in (compactd_value, litellm_value))
        print(f"| {name} | {' | '.join(cells)} | {litellm_value / compactd_value:.1f}× |", flush=True)
    if arguments.chart:
        arguments.chart.write_text(render_ratio_chart(ratios), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())
