"""Measure the error of the token estimate against real tokenizers, on a directory of conversations.

With --fit, also print the best-fitting rates for history/token_estimates.py.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import mean, median

import numpy
import tiktoken
from scipy.optimize import lsq_linear

from compactd.engine.model.limits import Calibration
from compactd.formats import read_conversation
from compactd.history.messages import extract_text, iter_blocks
from compactd.history.token_estimates import (
    CHAR_CLASS_RATES,
    encode_class_pairs,
    estimate_request_size,
    estimate_text_tokens,
)

WARMUP_CONVERSATION_COUNT = 5
SHUFFLE_COUNT = 20
REGULARIZATION_WEIGHT = 0.2


def render_prompt(body):
    parts = [extract_text(body.get("system")), json.dumps(body.get("tools", []), separators=(",", ":"))]
    for block in iter_blocks(body["messages"]):
        if block["type"] == "tool_use":
            parts.append(f"{block['name']} {json.dumps(block['input'], ensure_ascii=False)}")
        else:
            parts.append(block.get("text") or block.get("thinking") or extract_text(block.get("content")))
    return "\n".join(parts)


def iter_relative_errors(sizes, counts):
    """Yield each conversation's relative error before its count is observed, in `SHUFFLE_COUNT` orders."""
    for seed in range(SHUFFLE_COUNT):
        calibration = Calibration()
        for observed_count, index in enumerate(random.Random(seed).sample(range(len(sizes)), len(sizes))):
            if observed_count >= min(WARMUP_CONVERSATION_COUNT, len(sizes) - 1):
                yield abs(calibration.estimate_tokens(sizes[index]) / counts[index] - 1)
            calibration.observe_usage(sizes[index], counts[index])


def fit_token_rates(prompts, count_tokens):
    chunks = [
        prompt[offset : offset + 4000]
        for prompt in prompts
        for offset in range(0, len(prompt), len(prompt) // 25 + 1)
    ]
    tokens = numpy.array([count_tokens(chunk) for chunk in chunks])
    pairs = [
        numpy.bincount(list(encode_class_pairs(chunk.encode())), minlength=256).reshape(16, 16)
        for chunk in chunks
    ]
    features = (
        numpy.array(
            [pair_counts[: len(CHAR_CLASS_RATES), 1 : len(CHAR_CLASS_RATES)].ravel() for pair_counts in pairs]
        )
        / tokens[:, None]
    )
    targets = 1 - numpy.array([estimate_text_tokens([chunk])[1] for chunk in chunks]) / tokens
    current_rates = numpy.array([rates for _, rates in CHAR_CLASS_RATES]).ravel() / 100
    regularizer = numpy.eye(len(current_rates)) * REGULARIZATION_WEIGHT
    rates = lsq_linear(
        numpy.vstack([features, regularizer]),
        numpy.concatenate([targets, regularizer @ current_rates]),
        (0, 2.5),
    ).x
    return (rates * 100).round().astype(int).reshape(len(CHAR_CLASS_RATES), -1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", type=Path)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    bodies = [
        read_conversation(path.read_bytes()).body for path in sorted(arguments.conversations.rglob("*.json*"))
    ]
    prompts = list(map(render_prompt, bodies))
    sizes = list(map(estimate_request_size, bodies))
    for name in ("o200k_base", "cl100k_base"):
        encode = tiktoken.get_encoding(name).encode_ordinary
        counts = [
            len(encode(prompt)) + 4 * len(body["messages"])
            for prompt, body in zip(prompts, bodies, strict=True)
        ]
        errors = list(iter_relative_errors(sizes, counts))
        print(
            f"{name}: {mean(error <= 0.1 for error in errors):.1%} within 10%, "
            f"median error {median(errors):.1%}"
        )
    if arguments.fit:
        print(
            fit_token_rates(
                prompts, lambda text: len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))
            )
        )


if __name__ == "__main__":
    main()
