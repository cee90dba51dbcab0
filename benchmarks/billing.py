"""Bills Messages requests against a simulated prompt cache, in units of one uncached input token."""

from functools import lru_cache
from typing import NamedTuple

import msgspec

from compactd.history.messages import get_blocks, normalize_content

BYTES_PER_TOKEN = 4
LOOKBACK_BLOCKS = 20
PRICES = {
    "input_tokens": 1,
    "cache_read_input_tokens": 0.05,
    "cache_creation_input_tokens": 1.25,
    "output_tokens": 5,
}


class Request(msgspec.Struct):
    messages: list[msgspec.Raw]
    system: msgspec.Raw = msgspec.Raw(b"[]")
    tools: msgspec.Raw = msgspec.Raw(b"[]")


class Block(NamedTuple):
    content_hash: int
    tokens: int
    is_breakpoint: bool


def count_tokens(value):
    return len(msgspec.json.encode(value)) // BYTES_PER_TOKEN


def measure_block(block, role):
    content = {key: value for key, value in block.items() if key != "cache_control"}
    data = msgspec.json.encode(content, order="sorted")
    return Block(hash((role, data)), len(data) // BYTES_PER_TOKEN, "cache_control" in block)


@lru_cache(maxsize=4096)
def measure_message(data):
    message = msgspec.json.decode(data)
    return [measure_block(block, message["role"]) for block in get_blocks(message)]


@lru_cache(maxsize=64)
def measure_field(data):
    return [measure_block(block, None) for block in normalize_content(msgspec.json.decode(data))]


class PromptCache:
    """Stores the prefix at each breakpoint of a request. Entries never expire."""

    def __init__(self):
        self.prefix_hashes = set()

    def compute_input_usage(self, request):
        """Return the input fields of `usage` for `request`, and cache its prefixes."""
        blocks = measure_field(bytes(request.tools)) + measure_field(bytes(request.system))
        for message in request.messages:
            blocks += measure_message(bytes(message))
        prefixes = []
        breakpoint_indexes = []
        prefix_hash = total_tokens = 0
        for index, block in enumerate(blocks):
            prefix_hash = hash((prefix_hash, block.content_hash))
            total_tokens += block.tokens
            prefixes.append((prefix_hash, total_tokens))
            if block.is_breakpoint:
                breakpoint_indexes.append(index)
        read_tokens = max(
            (
                tokens
                for index in breakpoint_indexes
                for prefix_hash, tokens in prefixes[max(0, index - LOOKBACK_BLOCKS) : index + 1]
                if prefix_hash in self.prefix_hashes
            ),
            default=0,
        )
        self.prefix_hashes.update(prefixes[index][0] for index in breakpoint_indexes)
        cached_tokens = prefixes[breakpoint_indexes[-1]][1] if breakpoint_indexes else 0
        return {
            "input_tokens": total_tokens - cached_tokens,
            "cache_read_input_tokens": read_tokens,
            "cache_creation_input_tokens": cached_tokens - read_tokens,
        }


def compute_cost(usage):
    return sum(PRICES[name] * tokens for name, tokens in usage.items())
