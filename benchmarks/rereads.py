"""Compare the cost and the rereads of `--auto` and CliffCompaction: `rereads.py CLIFF DIRECTORY`.

Each proxy receives every turn of every long conversation with its full history. The upstream bills each
request and returns the recorded response. If that response is an edit that quotes a line which the proxy
removed, the upstream first repeats the tool call that returned the line: a reread.
"""

import argparse
import asyncio
import socket
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path

import msgspec
import servers
from aiohttp import web
from auto import build_tools_field, load_conversations
from billing import BYTES_PER_TOKEN, PromptCache, Request, compute_cost, count_tokens
from edits import build_reread_turn, iter_message_edits
from line_chart import render_line_charts

from compactd.history.messages import extract_text, get_blocks
from compactd.history.text import extract_readable_text

MIN_CONVERSATION_TOKENS = 60_000
SYSTEM_PROMPT_TOKENS = 16_000
SYSTEM_PROMPT_PADDING = " Work carefully, and report what you changed."
DEFAULT_TRIGGERS = (50_000, 80_000, 110_000, 150_000)
MODEL = {"type": "model", "id": "model", "display_name": "model", "max_input_tokens": 1_000_000}
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
COMPACTD_OPTIONS = {"compactd": (), "compactd --keep-tokens 0": ("--keep-tokens", 0)}
PROXY_NAMES = (*COMPACTD_OPTIONS, "CliffCompaction")


class EncodedMessage:
    """A client message, encoded once with a cache breakpoint on its last block and once without."""

    def __init__(self, role, blocks):
        self.role = role
        self.blocks = [{key: block[key] for key in block if key not in BREAKPOINT} for block in blocks]
        self.data = self._encode(self.blocks)
        self.data_with_breakpoint = self._encode(
            self.blocks[:-1] + [block | BREAKPOINT for block in self.blocks[-1:]]
        )

    def _encode(self, blocks):
        return msgspec.json.encode({"role": self.role, "content": blocks})


class Conversation:
    """A recorded conversation, prepared once for all replays."""

    def __init__(self, body):
        self.messages = [EncodedMessage(message["role"], get_blocks(message)) for message in body["messages"]]
        self.edits_by_message = list(iter_message_edits(body["messages"]))
        system = extract_text(body.get("system"))
        padding_bytes = SYSTEM_PROMPT_TOKENS * BYTES_PER_TOKEN - len(system.encode())
        system += SYSTEM_PROMPT_PADDING * (padding_bytes // len(SYSTEM_PROMPT_PADDING))
        fields = {
            "model": MODEL["id"],
            "max_tokens": 4096,
            **build_tools_field(body, "anthropic"),
            "system": [{"type": "text", "text": system, **BREAKPOINT}],
        }
        self.request_prefix = msgspec.json.encode(fields).removesuffix(b"}")

    def encode_request(self, history):
        messages = [*(message.data for message in history[:-1]), history[-1].data_with_breakpoint]
        return b'%b,"messages":[%b]}' % (self.request_prefix, b",".join(messages))


@lru_cache(maxsize=4096)
def extract_search_text(data):
    return extract_readable_text(msgspec.json.decode(data))


class Replay:
    """Acts as both the client and the upstream of one proxy, and sums the cost and the rereads."""

    def __init__(self):
        self.cost = self.request_count = self.reread_count = 0
        self.cache = PromptCache()
        self.recorded_response = None
        self.pending_edits = []
        self.reread_messages = []

    async def run(self, conversations, send_request):
        for conversation in conversations:
            self.cache = PromptCache()
            history = []
            for message, edits in zip(conversation.messages, conversation.edits_by_message, strict=True):
                if message.role == "assistant" and history:
                    self.recorded_response, self.pending_edits, self.reread_messages = message, edits, []
                    await send_request(conversation.encode_request(history))
                    if self.reread_messages:
                        history += self.reread_messages
                        await send_request(conversation.encode_request(history))
                history.append(message)

    async def build_response(self, data):
        """Bill the upstream request `data`, and return the encoded response."""
        request = msgspec.json.decode(data, type=Request)
        self.request_count += 1
        blocks = self._select_response(request).blocks
        usage = {**self.cache.compute_input_usage(request), "output_tokens": count_tokens(blocks)}
        self.cost += compute_cost(usage)
        has_calls = any(block["type"] == "tool_use" for block in blocks)
        return msgspec.json.encode(
            {
                "id": f"msg_{self.request_count}",
                "type": "message",
                "role": "assistant",
                "model": MODEL["id"],
                "content": blocks,
                "stop_reason": "tool_use" if has_calls else "end_turn",
                "stop_sequence": None,
                "usage": usage,
            }
        )

    def _select_response(self, request):
        edits, self.pending_edits = self.pending_edits, []
        if not edits:
            return self.recorded_response
        text = "\n".join(extract_search_text(bytes(part)) for part in (request.system, *request.messages))
        reread_count, calls, results = build_reread_turn(edits, text, f"toolu_reread_{self.request_count}")
        if not reread_count:
            return self.recorded_response
        self.reread_count += reread_count
        self.reread_messages = [EncodedMessage("assistant", calls), EncodedMessage("user", results)]
        return self.reread_messages[0]


class Upstream(msgspec.Struct):
    url: str


@asynccontextmanager
async def start_upstream(replay):
    async def handle_messages_request(request):
        return web.json_response(body=await replay.build_response(await request.read()))

    async def handle_model_request(_):
        return web.json_response(MODEL)

    app = web.Application(client_max_size=2**28)
    app.router.add_post("/v1/messages", handle_messages_request)
    app.router.add_get("/v1/models/{model}", handle_model_request)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener).start()
        yield Upstream(f"http://127.0.0.1:{listener.getsockname()[1]}")
    finally:
        await runner.cleanup()


def start_proxy(name, cliff_path, upstream, trigger):
    if name not in COMPACTD_OPTIONS:
        return servers.start_cliff(cliff_path, upstream, trigger)
    options = ("--auto", "--summarizer", "extractive", "--trigger", trigger, *COMPACTD_OPTIONS[name])
    return servers.start_compactd(upstream, *options, api="anthropic")


async def replay_through_proxy(conversations, name, cliff_path, trigger):
    replay = Replay()
    async with start_upstream(replay) as upstream, start_proxy(name, cliff_path, upstream, trigger) as proxy:
        await replay.run(conversations, proxy.post_request)
    return replay


def is_long_agent_conversation(body):
    return (
        bool(build_tools_field(body, "anthropic"))
        and count_tokens(body["messages"]) >= MIN_CONVERSATION_TOKENS
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cliff", help="the path of the `cliff` executable")
    parser.add_argument("directory")
    parser.add_argument("--trigger", action="append", type=int)
    parser.add_argument("--every", type=int, default=1, help="replay only every Nth conversation")
    parser.add_argument("--proxy", action="append", choices=PROXY_NAMES)
    parser.add_argument("--svg", type=Path, help="the output path of the plot")
    arguments = parser.parse_args()
    bodies = list(filter(is_long_agent_conversation, load_conversations(arguments.directory)))
    conversations = list(map(Conversation, bodies[:: arguments.every]))
    edit_count = sum(len(edits) for conversation in conversations for edits in conversation.edits_by_message)
    if not edit_count:
        parser.error(f"no selected conversation has edits and at least {MIN_CONVERSATION_TOKENS:,} tokens")
    baseline = Replay()
    await baseline.run(conversations, baseline.build_response)
    print(f"{len(conversations)} conversations, {baseline.request_count:,} turns, {edit_count:,} edits\n")
    print("| Trigger | Proxy | Cost against no proxy | Edits that need a reread |\n|--:|---|--:|--:|")
    triggers = sorted(set(arguments.trigger or DEFAULT_TRIGGERS))
    names = [name for name in PROXY_NAMES if name in (arguments.proxy or PROXY_NAMES)]
    costs, rereads = ({name: [] for name in names} for _ in range(2))
    for trigger in triggers:
        replays = await asyncio.gather(
            *(replay_through_proxy(conversations, name, arguments.cliff, trigger) for name in names)
        )
        for name, replay in zip(names, replays, strict=True):
            costs[name].append(100 * replay.cost / baseline.cost)
            rereads[name].append(100 * replay.reread_count / edit_count)
            print(f"| {trigger:,} | {name} | {costs[name][-1]:.1f}% | {rereads[name][-1]:.1f}% |", flush=True)
    if arguments.svg:
        panels = {"Cost against no proxy": costs, "Edits that need a reread": rereads}
        arguments.svg.write_text(render_line_charts(triggers, panels), encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())
