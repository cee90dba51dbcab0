"""Compare the CPU time of `--auto` and CliffCompaction on full conversations: `auto.py CLIFF DIRECTORY`.

Each proxy receives every turn of every conversation with its full history, in each of the three APIs. The
upstream implements the client's API, and neither proxy uses an LLM to summarize.
"""

import argparse
import asyncio
from pathlib import Path

import msgspec
import servers

from compactd import CompactdError
from compactd.formats import read_conversation
from compactd.history.messages import encode_json, extract_text, get_blocks
from compactd.history.text import extract_block_text

PATHS_BY_API = {"anthropic": "/v1/messages", "openai": "/v1/chat/completions", "responses": "/v1/responses"}


def filter_blocks(message, block_type):
    return [block for block in get_blocks(message) if block["type"] == block_type]


def convert_to_chat_messages(message):
    results = filter_blocks(message, "tool_result")
    tool_messages = [
        {"role": "tool", "tool_call_id": block["tool_use_id"], "content": extract_block_text(block)}
        for block in results
    ]
    chat_message = {"role": message["role"], "content": extract_text(message["content"]) or None}
    if calls := filter_blocks(message, "tool_use"):
        chat_message["tool_calls"] = [
            {
                "id": block["id"],
                "type": "function",
                "function": {"name": block["name"], "arguments": encode_json(block["input"])},
            }
            for block in calls
        ]
    return [*tool_messages, chat_message] if chat_message["content"] or calls else tool_messages


def convert_to_responses_items(message):
    results = filter_blocks(message, "tool_result")
    items = [
        {"type": "function_call_output", "call_id": block["tool_use_id"], "output": extract_block_text(block)}
        for block in results
    ]
    if text := extract_text(message["content"]):
        part_type = "output_text" if message["role"] == "assistant" else "input_text"
        items.append(
            {"type": "message", "role": message["role"], "content": [{"type": part_type, "text": text}]}
        )
    return items + [
        {
            "type": "function_call",
            "call_id": block["id"],
            "name": block["name"],
            "arguments": encode_json(block["input"]),
        }
        for block in filter_blocks(message, "tool_use")
    ]


def build_tools_field(conversation, api):
    """Return a `tools` field for each tool that `conversation` calls, since most logs have no definitions."""
    names = sorted(
        {
            block["name"]
            for message in conversation["messages"]
            for block in filter_blocks(message, "tool_use")
        }
    )
    schema = {"type": "object"}
    builders_by_api = {
        "anthropic": lambda name: {"name": name, "input_schema": schema},
        "openai": lambda name: {"type": "function", "function": {"name": name, "parameters": schema}},
        "responses": lambda name: {"type": "function", "name": name, "parameters": schema},
    }
    return {"tools": list(map(builders_by_api[api], names))} if names else {}


def iter_request_bodies(conversation, api):
    """Yield the encoded request body for each turn of `conversation`."""
    system = extract_text(conversation.get("system")) or "You are a careful assistant."
    history = []
    tools = build_tools_field(conversation, api)
    for message in conversation["messages"]:
        if api == "anthropic":
            history.append(message)
            fields = {"max_tokens": 4096, "system": system, "messages": history}
        elif api == "openai":
            history += convert_to_chat_messages(message)
            fields = {"messages": [{"role": "system", "content": system}, *history]}
        else:
            history += convert_to_responses_items(message)
            fields = {"instructions": system, "input": history, "store": False}
        if message["role"] == "user":
            yield msgspec.json.encode({"model": "model", "stream": True, **tools, **fields})


def load_conversations(directory):
    for path in sorted(Path(directory).rglob("*.json*")):
        try:
            yield read_conversation(path.read_bytes()).body
        except CompactdError:
            continue


async def compare_proxies(arguments, upstream, api, trigger):
    options = ("--auto", "--summarizer", "extractive", "--trigger", trigger, *arguments.options)
    async with (
        servers.start_compactd(upstream, *options, api=api) as compactd_proxy,
        servers.start_cliff(arguments.cliff, upstream, trigger) as cliff_proxy,
    ):
        for proxy in (compactd_proxy, cliff_proxy):
            await proxy.post_request(
                next(iter_request_bodies({"messages": [{"role": "user", "content": "Hi"}]}, api)),
                PATHS_BY_API[api],
            )
        initial_cpu_seconds = [proxy.get_cpu_seconds() for proxy in (compactd_proxy, cliff_proxy)]
        turn_count = total_bytes = 0
        # The proxies alternate, so that background load affects both equally.
        for conversation in list(load_conversations(arguments.directory))[:: arguments.every]:
            bodies = list(iter_request_bodies(conversation, api))
            turn_count += len(bodies)
            total_bytes += sum(map(len, bodies))
            for proxy in (compactd_proxy, cliff_proxy):
                for body in bodies:
                    await proxy.post_request(body, PATHS_BY_API[api])
        compactd_ms, cliff_ms = (
            (proxy.get_cpu_seconds() - initial_seconds) * 1000 / turn_count
            for proxy, initial_seconds in zip((compactd_proxy, cliff_proxy), initial_cpu_seconds, strict=True)
        )
    cells = [
        PATHS_BY_API[api],
        f"{trigger:,}",
        f"{compactd_ms:.2f} ms",
        f"{cliff_ms:.2f} ms",
        f"{cliff_ms / compactd_ms:.1f}×",
    ]
    print(
        f"| {' | '.join(cells)} | {turn_count:,} turns of {total_bytes // turn_count // 1000} KB", flush=True
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cliff", help="the path of the `cliff` executable")
    parser.add_argument("directory")
    parser.add_argument("--api", action="append", choices=PATHS_BY_API)
    parser.add_argument("--trigger", action="append", type=int)
    parser.add_argument("--every", type=int, default=1, help="replay only every Nth conversation")
    parser.add_argument("--no-recall", dest="options", action="append_const", const="--no-recall", default=[])
    arguments = parser.parse_args()
    print("| Route | Trigger | compactd | CliffCompaction | Ratio |\n|---|--:|--:|--:|--:|")
    async with servers.start_fake_upstream() as upstream:
        for api in arguments.api or PATHS_BY_API:
            for trigger in arguments.trigger or (32_000, 150_000):
                await compare_proxies(arguments, upstream, api, trigger)


if __name__ == "__main__":
    asyncio.run(main())
