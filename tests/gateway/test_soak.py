"""Soak tests: concurrent conversations against a flaky upstream. `TEST_SOAK=full` selects the full size."""

import gc
import os
import random
import re
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from compactd.gateway import request_cache
from tests.support.dialogues import API_ERRORS, DIALOGUES, MessagesDialogue
from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA, THRESHOLD_BETA, start_gateway, wait_until
from tests.support.messages import convert_to_assistant_message, make_compact_config, make_filler_text

IS_FULL = os.environ.get("TEST_SOAK") == "full"
CONCURRENCY = 200 if IS_FULL else 7
CONVERSATION_COUNT = 600 if IS_FULL else 7
UPSTREAM_KINDS = ["openai", "responses", "anthropic"] if IS_FULL else ["openai"]
API_MODE_PAIRS = [
    *((api, mode) for api in ("messages", "responses") for mode in ("on demand", "threshold", "auto")),
    ("chat", "auto"),
]
TURN_COUNT = 30 if IS_FULL else 20
CACHE_LIMIT_BYTES = 400 * 1024
MAX_RETAINED_BYTES = 800 * 1024
MAX_ATTEMPTS = 12
RETRY_HEADERS = {"retry-after-ms": "1"}


class FlakyModel:
    """A reply factory that fails 10% of calls and records invalid prompts in `violations`."""

    def __init__(self):
        self.rng = random.Random(0)
        self.violations = []
        self.error_count = 0

    def __call__(self, request):
        owners = set(re.findall(r"owner_(\d+)", request.text))
        if len(owners) > 1:
            self.violations.append(f"prompt contains text of multiple owners: {owners}")
        if not request.is_summary and not all(
            make_user_rule(owner) in request.text for owner in owners or ["nobody"]
        ):
            self.violations.append(f"prompt lacks the rule of owners {owners}")
        if self.rng.random() < 0.1:
            self.error_count += 1
            error_replies = [
                ScriptedError(500, headers=RETRY_HEADERS),
                ScriptedError(429, headers=RETRY_HEADERS),
                RawResponse(200, "<html>", "text/html"),
            ]
            return self.rng.choice(
                [
                    *error_replies,
                    ScriptedReply(make_filler_text(20), disconnects=True),
                    ScriptedReply("Half", stop_reason="max_tokens"),
                ]
            )
        if (
            "the tool `recall_conversation`" in request.text
            and not request.is_summary
            and self.rng.random() < 0.2
        ):
            return ScriptedReply(
                "Let me see.", tool_calls=[("recall_conversation", {"query": "owner depot Friday"})]
            )
        return ScriptedReply(f"About owner_{max(owners, default='')}.", delay=self.rng.random() / 50)


def make_user_rule(owner):
    return f"Never ship to the depot of owner_{owner} on a Friday."


def enable_threshold_compaction(dialogue):
    if isinstance(dialogue, MessagesDialogue):
        dialogue.options = {"betas": [THRESHOLD_BETA], "context_management": make_compact_config()}
    else:
        dialogue.options = {"context_management": [{"type": "compaction"}]}


def request_on_demand_compaction(dialogue):
    if isinstance(dialogue, MessagesDialogue):
        summary = dialogue.client.beta.messages.create(
            **dialogue.build_body(), compaction={"type": "summarize"}
        )
        if summary.content:
            dialogue.history = [convert_to_assistant_message(summary.to_dict(mode="json", warnings=False))]
    else:
        compacted = dialogue.client.responses.compact(model=dialogue.model, input=dialogue.history)
        dialogue.history = [item.to_dict(warnings=False) for item in compacted.output]


def call_with_retries(action):
    for _ in range(MAX_ATTEMPTS):
        try:
            return action()
        except API_ERRORS as error:
            assert getattr(error, "status_code", 200) in (200, 429, 502, 529), error
    raise AssertionError(f"request failed {MAX_ATTEMPTS} consecutive times")


def run_conversation(clients, owner, turn_count, after_turn):
    rng = random.Random(owner)
    api, mode = API_MODE_PAIRS[owner % len(API_MODE_PAIRS)]
    dialogue = DIALOGUES[api](clients[api])
    if mode == "threshold":
        enable_threshold_compaction(dialogue)
    elif mode == "auto":
        dialogue.set_tool("lookup")
    elif api == "messages":
        dialogue.options = {"betas": [ON_DEMAND_BETA]}
    for turn_index in range(turn_count):
        dialogue.add_message(
            f"For owner_{owner}: {make_filler_text(900, rng.random())}"
            if turn_index
            else make_user_rule(owner)
        )
        dialogue.streamed = rng.random() < 0.5
        call_with_retries(dialogue.request_reply)
        if mode == "on demand" and turn_index % 3 == 2:
            call_with_retries(lambda: request_on_demand_compaction(dialogue))
        after_turn()


def run_concurrent_conversations(gateway, owners, turn_count, after_turn=lambda: None):
    with ExitStack() as stack, ThreadPoolExecutor(CONCURRENCY) as pool:
        clients = {
            name: stack.enter_context(api.make_client(gateway.url, "key")) for name, api in DIALOGUES.items()
        }
        list(pool.map(lambda owner: run_conversation(clients, owner, turn_count, after_turn), owners))


def read_resident_megabytes(gateway):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024


@pytest.mark.skipif(not Path("/proc").exists(), reason="reads memory from /proc")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", UPSTREAM_KINDS)
def test_gateway_preserves_rules_and_isolates_conversations_under_load(kind):
    model = FlakyModel()
    memory_samples = []
    with (
        FakeUpstream(kind, window=8000) as upstream,
        start_gateway(upstream, "--auto", "--ahead", forked=not IS_FULL) as gateway,
    ):
        upstream.reply_factory = model
        upstream.keep_requests = False
        run_concurrent_conversations(
            gateway,
            range(CONVERSATION_COUNT),
            TURN_COUNT,
            lambda: memory_samples.append(read_resident_megabytes(gateway)),
        )
        outcome_counts = [
            gateway.get_metric("compactd_compactions_total", outcome=outcome)
            for outcome in ("model", "model_free", "stored")
        ]
        background_count = gateway.get_metric("compactd_compactions_total", kind="ahead", outcome="model")
        compaction_count = sum(outcome_counts) - background_count
        recall_counts = [
            gateway.get_metric("compactd_recalls_total", kind=kind) for kind in ("passages", "tool")
        ]
    quarter_samples = [memory_samples[len(memory_samples) * quarter // 4 - 1] for quarter in (1, 2, 3, 4)]
    print(f"{compaction_count:.0f} compactions, {model.error_count} injected errors, {recall_counts} recalls")
    print(f"MB after each quarter: {quarter_samples}")
    assert not model.violations
    assert model.error_count
    assert recall_counts[1]
    assert compaction_count >= CONVERSATION_COUNT * TURN_COUNT * 2 // 15
    # The request cache takes hundreds of conversations to fill, and memory grows until then.
    if IS_FULL:
        assert quarter_samples[3] < quarter_samples[2] * 1.1


def install_memory_report():
    """Make the gateway log, on each SIGUSR1, the bytes still allocated since the first SIGUSR1."""

    def log_retained_bytes(*_):
        gc.collect()
        tracemalloc.start()
        os.write(2, f"{tracemalloc.get_traced_memory()[0]} bytes retained\n".encode())

    assert request_cache._MAX_BYTES > CACHE_LIMIT_BYTES
    request_cache._MAX_BYTES = CACHE_LIMIT_BYTES
    signal.signal(signal.SIGUSR1, log_retained_bytes)


def measure_retained_bytes(gateway):
    report_count = gateway.log.count("bytes retained")
    gateway.process.send_signal(signal.SIGUSR1)
    return int(wait_until(lambda: re.findall(r"(\d+) bytes retained", gateway.log)[report_count:])[0])


def test_gateway_retains_only_cache_memory_after_conversations_finish():
    """Use tracemalloc, because resident memory is too coarse to detect a leak in a short run."""
    with (
        FakeUpstream("openai", window=8000) as upstream,
        start_gateway(upstream, "--auto", "--ahead", prepare=install_memory_report) as gateway,
    ):
        upstream.reply_factory = FlakyModel()
        upstream.keep_requests = False
        run_concurrent_conversations(gateway, range(len(API_MODE_PAIRS)), 7)
        measure_retained_bytes(gateway)
        run_concurrent_conversations(gateway, range(len(API_MODE_PAIRS), 2 * len(API_MODE_PAIRS)), 8)
        # A background summary uses memory briefly. Leaking every request body would retain 2.5 MB.
        wait_until(lambda: measure_retained_bytes(gateway) < MAX_RETAINED_BYTES)
