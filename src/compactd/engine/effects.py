"""Flows and their effects.

A flow is a generator that yields an effect for each I/O operation, and is resumed with its result or
exception. A driver (see `runtime/drivers.py`) only executes effects, so sync and async callers share the same
logic.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from compactd.engine.summary.entries import CacheEntry
from compactd.history.messages import Json

T = TypeVar("T")


class Effect:
    """The base class of the operations that a flow yields to its driver."""


Flow: TypeAlias = Generator[Effect, Any, T]


@dataclass(slots=True)
class Fetch(Effect):
    """Send one HTTP request, a POST of `body` or a GET without one, and resume with a `FetchResponse`.

    Redirects are not followed. A missing response raises `UpstreamError`: 504 on a timeout, else 502.
    """

    url: str
    headers: Mapping[str, str] = field(repr=False)
    body: Json | None = field(default=None, repr=False)
    stream: bool = False
    timeout_seconds: float | None = None
    """A read timeout that is shorter than the configured one, for example for a probe."""


@dataclass(slots=True)
class FetchResponse:
    """An HTTP response with lowercase header names. A streamed 200 may have `source` instead of `body`."""

    status: int
    headers: Mapping[str, str]
    body: bytes = b""
    source: Any = None


@dataclass(slots=True)
class ReadChunk(Effect):
    """Resume with the next chunk of `source`, empty at its end. The driver closes the sources it opened."""

    source: Any


@dataclass(slots=True)
class Invoke(Effect):
    """Call `function`, which is SDK or user code, and resume with its result, awaited if it is awaitable."""

    function: Callable[[], Any] = field(repr=False)


@dataclass(slots=True)
class RunBlocking(Effect):
    """Call `function`, which may block on I/O such as a database query, and resume with its result."""

    function: Callable[[], Any] = field(repr=False)


@dataclass(slots=True)
class Sleep(Effect):
    """Resume after `seconds`."""

    seconds: float


@dataclass(slots=True)
class StartBackgroundJob(Effect):
    """Start the flow `job`, and transfer the lease on `key` to it if `key` is set.

    A session's driver resumes with a function that returns whether the job can still finish.
    """

    job: Flow[None]
    key: str | None = None


@dataclass(slots=True)
class GetCacheEntries(Effect):
    """Resume with the summary cache's unexpired entries for `keys`."""

    keys: list[str]


@dataclass(slots=True)
class AcquireLease(Effect):
    """Store a `RunningEntry` if `key` has no entry or it equals `replacing`. Resume with True on success.

    The lease lasts until the flow puts an entry under `key`, or ends.
    """

    key: str
    replacing: CacheEntry | None = None


@dataclass(slots=True)
class PutCacheEntry(Effect):
    """Store `entry` in the summary cache."""

    entry: CacheEntry
