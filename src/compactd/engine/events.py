"""Events that a flow yields for metrics, logs and progress displays."""

from dataclasses import dataclass
from typing import Literal

from compactd.apis.protocol import ModelRequest
from compactd.engine.effects import Effect
from compactd.history.usage import Usage

CompactionKind = Literal["on_demand", "threshold", "auto", "ahead"]
CompactionOutcome = Literal["model", "model_free", "stored", "missing", "failed"]
CallPurpose = Literal[
    "turn",  # The reply to a client's request.
    "recall_round",  # The continuation of a turn with the recall tool's results.
    "summarization",  # An LLM summary, or one pass of it.
    "truncation_probe",  # A prompt that is sent only for its token count.
    "discarded",  # A call whose prompt was truncated, or whose stream did not complete.
]


class FlowEvent(Effect):
    """The base class of the effects that only notify the caller, and resume with no result."""


class OffloadToThread(FlowEvent):
    """A hint that the flow's next operations are CPU-bound and should run in a worker thread."""


@dataclass(slots=True)
class CompactionFinishedEvent(FlowEvent):
    """An event emitted when a compaction ends, with or without a summary."""

    kind: CompactionKind
    outcome: CompactionOutcome
    tokens_saved: int
    seconds: float


@dataclass(slots=True)
class UsageEvent(FlowEvent):
    """The tokens that one upstream call used. Every call that the upstream accepts emits exactly one."""

    request_id: str
    model: str
    purpose: CallPurpose
    usage: Usage


@dataclass(slots=True)
class RecallEvent(FlowEvent):
    """An event emitted when recall adds passages to a message or executes a recall tool call."""

    kind: Literal["passages", "tool"]
    starts_round: bool = False
    """Whether a recall round follows, so that the client never receives the preceding call's usage."""


@dataclass(slots=True)
class UpstreamErrorEvent(FlowEvent):
    """An upstream call has failed with HTTP `status` and will not be retried."""

    status: int


@dataclass(slots=True)
class ProgressEvent(FlowEvent):
    """The fraction of the transcript that a multi-pass summarization has processed."""

    fraction_read: float


def build_usage_event(request: ModelRequest, purpose: CallPurpose, usage: Usage) -> UsageEvent:
    """Build the event for the upstream call that sent `request`."""
    return UsageEvent(request.caller.request_id, request.view["model"], purpose, usage)
