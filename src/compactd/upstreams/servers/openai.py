"""The server profile of OpenAI and of compatible upstreams, such as vLLM, llama.cpp and Ollama."""

from contextlib import suppress

from compactd.apis.chat.outbound.dialect import GENERIC, LM_STUDIO, OPENAI, TRUNCATING_OLLAMA
from compactd.apis.codec import ModelProfile, build_bearer_headers
from compactd.apis.protocol import Caller
from compactd.engine.clock import Clock
from compactd.engine.effects import Fetch, Flow
from compactd.engine.model.upstream import WindowInfo
from compactd.errors import UpstreamError
from compactd.history.messages import Json
from compactd.upstreams.discovery import ServerProbe, build_model_object, parse_model_list
from compactd.upstreams.http_requests import LISTING_TIMEOUT_SECONDS, fetch_json
from compactd.upstreams.servers.protocol import create_model_state_cache

_PROFILE_TTL_SECONDS = 60  # Another model or server may be started at the same address.


class OpenAIServer:
    """Implements `Server` by probing the upstream and caching each model's profile.

    Set `has_passthrough` if the reported windows must also be valid for passthrough requests.
    """

    def __init__(self, base_url: str, clock: Clock, *, has_passthrough: bool) -> None:
        self.base_url = base_url.rstrip("/")
        self.get_model_state = create_model_state_cache(clock)
        self._clock = clock
        self._has_passthrough = has_passthrough

    def fetch_profile(self, model: str, caller: Caller) -> Flow[ModelProfile]:
        """Return the cached profile of `model`, refreshing it if it has expired."""
        state = self.get_model_state(model)
        if state.profile and self._clock.get_monotonic_time() < state.profile_expires_at:
            return state.profile
        return (yield from self._refresh_profile(model, caller))

    def fetch_window(self, model: str, caller: Caller) -> Flow[WindowInfo]:
        """Refresh the profile of `model`, and return its window."""
        window = WindowInfo()
        with suppress(UpstreamError):
            window = self._get_window((yield from self._refresh_profile(model, caller)))
        profile = self.get_model_state(model).profile
        if self._has_passthrough and profile and profile.is_any_ollama:
            # A passthrough request cannot disable Ollama's truncation.
            with suppress(UpstreamError):
                ollama = self._create_probe(caller).ollama
                tokens = window.tokens or (yield from ollama.fetch_window_lower_bound(model, {}))
                window = WindowInfo(tokens, "truncates")
        return window

    def list_models(self, caller: Caller) -> Flow[list[Json]]:
        """Return the models available to `caller` as Models API objects, without loading any."""
        probe = self._create_probe(caller)
        request = Fetch(f"{self.base_url}/models", probe.headers, timeout_seconds=LISTING_TIMEOUT_SECONDS)
        entries = parse_model_list((yield from fetch_json(request, caller.key)))
        dialect, _ = yield from probe.identify_dialect(entries)
        models = []
        for entry in entries:
            profile = yield from probe.fetch_entry_profile(dialect, entry, entries, may_load=False)
            models.append(build_model_object(entry, profile, self.get_model_state(entry.id).workarounds))
        return models

    def _create_probe(self, caller: Caller) -> ServerProbe:
        return ServerProbe(self.base_url, build_bearer_headers(caller))

    def _refresh_profile(self, model: str, caller: Caller) -> Flow[ModelProfile]:
        state = self.get_model_state(model)
        if state.profile:  # Concurrent requests use the old profile instead of probing too.
            state.profile_expires_at = self._clock.get_monotonic_time() + _PROFILE_TTL_SECONDS
        profile = yield from self._create_probe(caller).fetch_profile(model)
        if profile.is_certain:
            state.profile = profile
            state.profile_expires_at = self._clock.get_monotonic_time() + _PROFILE_TTL_SECONDS
        return state.profile or profile

    def _get_window(self, profile: ModelProfile) -> WindowInfo:
        if profile.dialect in (TRUNCATING_OLLAMA, LM_STUDIO):
            return WindowInfo(profile.window, "truncates")
        if profile.dialect is GENERIC:
            return WindowInfo(profile.window, "unknown")
        # Proxies such as LiteLLM list every model as OpenAI's, whichever upstream serves it.
        is_known_server = profile.dialect is not OPENAI or ".openai." in self.base_url
        # Ollama is asked to reject oversized prompts, but does not report whether it honors that.
        return WindowInfo(profile.window, "unknown" if profile.is_ollama else "rejects", is_known_server)
