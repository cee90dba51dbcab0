"""The gateway's log and Prometheus metrics. Neither contains keys, signatures or conversation text."""

import logging
import os
import traceback
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from compactd.engine.events import (
    CompactionFinishedEvent,
    FlowEvent,
    RecallEvent,
    UpstreamErrorEvent,
    UsageEvent,
)
from compactd.history.usage import Usage

log = logging.getLogger("compactd")

_WAIT_BUCKETS_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


def configure_stderr_logging() -> None:
    """Configure logging to stderr for a dedicated gateway process."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # The format omits these fields, and collecting them dominates a record's cost (see the logging HOWTO).
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False


def log_unexpected_error(context: str, error: BaseException) -> None:
    """Log the type and traceback of `error`. Its message is omitted, because it may contain secrets."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("Unexpected %s in %s:\n%s", type(error).__name__, context, frames)


def format_log_fields(events: list[FlowEvent]) -> str:
    """Return the log fields for the compactions, recalls and summarization usage in `events`."""
    log_fields = "".join(
        f" compaction={event.kind}:{event.outcome}"
        for event in events
        if isinstance(event, CompactionFinishedEvent)
    )
    log_fields += "".join(f" recall={event.kind}" for event in events if isinstance(event, RecallEvent))
    usages = [
        event.usage for event in events if isinstance(event, UsageEvent) and event.purpose == "summarization"
    ]
    if usages:
        total_usage = sum(usages, Usage())
        log_fields += f" summary_input={total_usage.prompt_tokens} summary_output={total_usage.output_tokens}"
    return log_fields


def _increment_token_counters(counter: Counter, usage: Usage) -> None:
    for name, tokens in usage.to_json().items():
        counter.labels(name.removesuffix("_tokens")).inc(max(0, tokens))


class Metrics:
    """The gateway's metrics. Workers share them through the files in `PROMETHEUS_MULTIPROC_DIR`."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.requests = self._create_counter("requests", "Requests handled.", "route", "status")
        self.store_errors = self._create_counter("store_errors", "Failures of the summary store.")
        self._compactions = self._create_counter("compactions", "Compactions attempted.", "kind", "outcome")
        self._tokens_saved = self._create_counter("tokens_saved", "Estimated tokens removed by compaction.")
        self._tokens_spent = self._create_counter(
            "tokens_spent", "Tokens used by summarization requests.", "type"
        )
        self._recalls = self._create_counter(
            "recalls", "Searches of summarized messages whose results were sent to a model.", "kind"
        )
        self._recall_tokens = self._create_counter(
            "recall_tokens", "Tokens used by recall tool rounds.", "type"
        )
        self._upstream_errors = self._create_counter("upstream_errors", "Failed upstream requests.", "status")
        self._wait_seconds = Histogram(
            "compactd_wait_seconds",
            "Time that requests waited for a summary.",
            ["kind"],
            registry=self._registry,
            buckets=_WAIT_BUCKETS_SECONDS,
        )

    def _create_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"compactd_{name}", description, labels, registry=self._registry)

    def record_event(self, event: FlowEvent, previous_events: Sequence[FlowEvent]) -> None:
        """Count `event`, which follows `previous_events` in the same request or background job."""
        if isinstance(event, CompactionFinishedEvent):
            self._compactions.labels(event.kind, event.outcome).inc()
            self._tokens_saved.inc(event.tokens_saved)
            if event.kind != "ahead":
                self._wait_seconds.labels(event.kind).observe(event.seconds)
        elif isinstance(event, UsageEvent) and event.purpose == "summarization":
            _increment_token_counters(self._tokens_spent, event.usage)
        elif isinstance(event, RecallEvent):
            self._recalls.labels(event.kind).inc()
            if event.starts_round:
                # The client receives only the last round's usage, so the metric counts the other rounds.
                latest_call = next(
                    event for event in reversed(previous_events) if isinstance(event, UsageEvent)
                )
                _increment_token_counters(self._recall_tokens, latest_call.usage)
        elif isinstance(event, UpstreamErrorEvent):
            self._upstream_errors.labels(event.status).inc()

    def render_prometheus_text(self) -> bytes:
        """Return the metrics of all workers in the Prometheus text format."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        return generate_latest(MultiProcessCollector(None))  # type: ignore[no-untyped-call]
