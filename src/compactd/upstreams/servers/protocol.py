"""The interface of a server profile, and the state that it caches for each model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from compactd.apis.chat.outbound.dialect import PERMISSIVE
from compactd.apis.codec import ModelProfile
from compactd.apis.protocol import Caller
from compactd.engine.clock import Clock
from compactd.engine.effects import Flow
from compactd.engine.model.upstream import WindowInfo
from compactd.history.messages import Json
from compactd.upstreams.attachment_fallback import AttachmentFallback
from compactd.upstreams.workarounds import WorkaroundCache

UNIDENTIFIED_PROFILE = ModelProfile(PERMISSIVE)

_MAX_CACHED_MODELS = 256


@dataclass(slots=True)
class ModelState:
    """The cached profile, workarounds and rejected attachments of one model."""

    attachments: AttachmentFallback
    profile: ModelProfile | None = None
    profile_expires_at: float = 0
    workarounds: WorkaroundCache = field(default_factory=WorkaroundCache)


def create_model_state_cache(clock: Clock) -> Callable[[str], ModelState]:
    """Return a function that gets or creates a model's state in a new LRU cache."""
    return lru_cache(_MAX_CACHED_MODELS)(lambda _model: ModelState(AttachmentFallback(clock)))


class Server(Protocol):
    """Discovers the models of one family of upstreams, with their dialects and context windows."""

    base_url: str
    get_model_state: Callable[[str], ModelState]

    def fetch_profile(self, model: str, caller: Caller) -> Flow[ModelProfile]:
        """Return the profile of `model`, which may be cached."""

    def fetch_window(self, model: str, caller: Caller) -> Flow[WindowInfo]:
        """Return the context window of `model`, or an unknown window on failure."""

    def list_models(self, caller: Caller) -> Flow[list[Json]]:
        """Return the models available to `caller` as Models API objects, without loading any."""
