"""Load-test the gateway with many streams, a concurrent 30 MB compaction, and large requests."""

import argparse
import asyncio
import time

import msgspec
import psutil
import servers
from gateway import build_request, measure_cpu_ms
from workload import EXAMPLES_DIRECTORY, Workload

MAX_DATA_BYTES = 2**30
SUMMARIZE_COMPACTION = {"type": "summarize"}
CLEAR_TOOL_USES = {
    "edits": [{"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 3}}]
}
STREAMING_REQUEST = msgspec.json.encode(build_request([{"role": "user", "content": "Hi"}], stream=True))


async def measure_max_gap_ms(server):
    """Return the maximum interval between the chunks of one stream, in milliseconds."""
    max_gap = 0.0
    last_chunk_time = None
    last_chunk = b""
    async with server.open_request(STREAMING_REQUEST) as response:
        async for chunk in response.content.iter_any():
            now = time.perf_counter()
            max_gap = max(max_gap, now - (last_chunk_time or now))
            last_chunk_time = now
            last_chunk = chunk
    if b"message_stop" not in last_chunk:
        raise SystemExit("A stream ended without a message_stop event.")
    return max_gap * 1000


async def measure_concurrent_streams(upstream):
    await upstream.set_config(deltas=200, delta_seconds=0.05)
    async with servers.start_compactd(upstream) as server:
        start_time = time.perf_counter()
        initial_cpu_seconds = server.get_cpu_seconds()
        gaps = await asyncio.gather(*(measure_max_gap_ms(server) for _ in range(500)))
        seconds = time.perf_counter() - start_time
        print(
            f"500 streams of 20 deltas a second for 10 s: all finished in {seconds:.1f} s, longest gap "
            f"{max(gaps):.0f} ms, "
            f"{(server.get_cpu_seconds() - initial_cpu_seconds) / seconds:.0%} of a core, "
            f"{server.get_rss_megabytes():.0f} MB"
        )


async def measure_stream_during_compaction(upstream, workload):
    large_body = msgspec.json.encode(
        build_request(workload.generate_messages(30_000_000), compaction=SUMMARIZE_COMPACTION)
    )
    await upstream.set_config(deltas=1200, delta_seconds=0.005)
    for summarizer in ("extractive", "model"):
        async with servers.start_compactd(
            upstream, "--summarizer", summarizer, "--window", 200_000
        ) as server:
            stream = asyncio.create_task(measure_max_gap_ms(server))
            await asyncio.sleep(0.5)
            start_time = time.perf_counter()
            await asyncio.to_thread(server.post_request_blocking, large_body)
            seconds = time.perf_counter() - start_time
            print(
                f"30 MB, --summarizer {summarizer}: {seconds:.1f} s; "
                f"a stream beside it paused {await stream:.0f} ms at most"
            )


async def measure_request_sizes(upstream, workload):
    """Print CPU time and peak memory by request size, each from a new gateway with `MAX_DATA_BYTES`."""
    await upstream.set_config()
    scenarios = {
        "count_tokens": ({}, "/v1/messages/count_tokens", ()),
        "A turn with context editing": ({"context_management": CLEAR_TOOL_USES}, "/v1/messages", ()),
        "A compaction without a model": (
            {"compaction": SUMMARIZE_COMPACTION},
            "/v1/messages",
            ("--summarizer", "extractive"),
        ),
        "A turn under --auto, from a stored summary": (
            {},
            "/v1/messages",
            ("--auto", "--window", 32_000, "--summarizer", "extractive"),
        ),
    }
    sizes = {
        "30 KB": (30_000, 100),
        "300 KB": (300_000, 40),
        "3 MB": (3_000_000, 8),
        "30 MB": (30_000_000, 4),
    }
    print(f"\n| CPU; peak memory | {' | '.join(sizes)} |\n|---|{'--:|' * len(sizes)}")
    histories = [(workload.generate_messages(size), count) for size, count in sizes.values()]
    for name, (fields, path, options) in scenarios.items():
        cells = []
        for messages, count in histories:
            async with servers.start_compactd(upstream, *options) as server:
                server.process.rlimit(psutil.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
                cpu_milliseconds = await measure_cpu_ms(
                    server, [msgspec.json.encode(build_request(messages, **fields))] * count, path
                )
                decimals = 1 if cpu_milliseconds < 10 else 0
                cells.append(f"{cpu_milliseconds:,.{decimals}f} ms; {server.get_peak_rss_megabytes():.0f} MB")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", nargs="?", default=EXAMPLES_DIRECTORY)
    workload = Workload(parser.parse_args().conversations)
    async with servers.start_fake_upstream() as upstream:
        await measure_concurrent_streams(upstream)
        await measure_stream_during_compaction(upstream, workload)
        await measure_request_sizes(upstream, workload)


if __name__ == "__main__":
    asyncio.run(main())
