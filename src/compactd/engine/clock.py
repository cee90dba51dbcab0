"""The only source of time for the engine and the upstreams, so that tests and replays can replace it."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Clock:
    """A pair of time sources. The defaults are the system's.

    Attributes:
        get_wall_time: Returns seconds since the Unix epoch, for timestamps that are stored.
        get_monotonic_time: Returns seconds that never decrease, for durations and in-process expiry.
    """

    get_wall_time: Callable[[], float] = time.time
    get_monotonic_time: Callable[[], float] = time.monotonic


SYSTEM_CLOCK = Clock()
