"""Generates unique conversations of a given size from the turns of real ones."""

import random
from itertools import pairwise
from pathlib import Path

import msgspec

from compactd import CompactdError
from compactd.formats import read_conversation
from compactd.history.message_order import validate_tool_pairs

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


class Workload:
    def __init__(self, directory, seed=0):
        self._random = random.Random(seed)
        self._conversations = []
        for path in sorted(Path(directory).rglob("*.json*")):
            try:
                messages = read_conversation(path.read_bytes()).body["messages"]
            except CompactdError:
                continue
            if rounds := _encode_rounds(messages):
                self._conversations.append(rounds)
        if not self._conversations:
            raise SystemExit(f"No conversation was found in {directory}.")

    def generate_rounds(self, size):
        """Return a unique first message, then assistant and user message pairs, up to `size` bytes."""
        rounds = [
            [{"role": "user", "content": f"Ticket {self._random.getrandbits(64):x}: please look into this."}]
        ]
        remaining_bytes = size - 100
        for _ in range(1000):
            source = self._random.choice(self._conversations)
            for data in source[self._random.randrange(len(source)) :]:
                if len(data) <= remaining_bytes:
                    rounds.append(_add_id_suffix(msgspec.json.decode(data), len(rounds)))
                    remaining_bytes -= len(data)
            if remaining_bytes < size / 50:
                break
        return rounds

    def generate_messages(self, size):
        return [message for round_messages in self.generate_rounds(size) for message in round_messages]


def _encode_rounds(messages):
    pairs = (
        list(pair)
        for pair in pairwise(messages)
        if [message["role"] for message in pair] == ["assistant", "user"]
    )
    return [msgspec.json.encode(pair) for pair in pairs if not any(validate_tool_pairs(pair))]


def _add_id_suffix(messages, suffix):
    for message in messages:
        if not isinstance(message["content"], list):
            continue
        for block in message["content"]:
            for key in block.keys() & {"id", "tool_use_id"}:
                block[key] = f"{block[key]}_{suffix}"
    return messages
