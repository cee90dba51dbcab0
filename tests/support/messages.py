"""Builders for Messages API conversations."""

import base64
import itertools
import random
from functools import lru_cache

_PROSE = (
    "the order was packed and left on a shelf while we counted boxes in our north room because nobody "
    "had told them which door to use for large parcels that come by road every morning"
)
_WORDS = _PROSE.split()
_call_ids = itertools.count()


def _make_blocks(parts):
    return [make_text_block(part) if isinstance(part, str) else part for part in parts]


def make_text_block(text):
    return {"type": "text", "text": text}


def make_user_message(*parts):
    return {"role": "user", "content": _make_blocks(parts)}


def make_assistant_message(*parts):
    return {"role": "assistant", "content": _make_blocks(parts)}


def make_system_message(*parts, **fields):
    return {"role": "system", "content": _make_blocks(parts), **fields}


def make_tool_use(call_id, name="lookup", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def make_tool_result(call_id, *parts):
    return {"type": "tool_result", "tool_use_id": call_id, "content": _make_blocks(parts)}


def make_thinking_block(text, signature="opaque"):
    return {"type": "thinking", "thinking": text, "signature": signature}


def make_unsigned_block(content):
    return {"type": "compaction", "content": content}


def make_tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object", "properties": {}}, **fields}


def make_image_block(size=1000):
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + random.Random(size).randbytes(size)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


@lru_cache(1024)
def make_filler_text(tokens, seed=0):
    """Return deterministic prose of about `tokens` tokens, at four bytes per token."""
    choose_words = random.Random(seed).choices
    sentences = (" ".join(choose_words(_WORDS, k=9)).capitalize() + "." for _ in range(tokens // 11 + 1))
    return " ".join(sentences)[: tokens * 4].strip()


def make_dialogue(turns, tokens_each=50):
    """Return `turns` message pairs, each with unique markers such as `question-3` and `answer-3`."""
    return [
        make_message(f"{name}-{number} {make_filler_text(tokens_each // 2, number)}")
        for number in range(turns)
        for make_message, name in ((make_user_message, "question"), (make_assistant_message, "answer"))
    ]


def make_tool_round(output="done", name="lookup", **arguments):
    call_id = f"call_{next(_call_ids)}"
    return [
        make_assistant_message(make_tool_use(call_id, name, **arguments)),
        make_user_message(make_tool_result(call_id, output)),
    ]


def make_compact_config(trigger=None, **options):
    """Return a `context_management` value that compacts at `trigger` input tokens."""
    edit = {"type": "compact_20260112", **options}
    if trigger:
        edit["trigger"] = {"type": "input_tokens", "value": trigger}
    return {"edits": [edit]}


def convert_to_assistant_message(message):
    return {"role": "assistant", "content": message["content"]}
