"""The server profile of the Claude API and of other upstreams that implement Messages."""

from urllib.parse import quote

import msgspec

from compactd.apis.codec import ModelProfile
from compactd.apis.http_errors import create_malformed_response_error
from compactd.apis.json_values import PositiveInt, convert_struct, filter_json_objects
from compactd.apis.messages.outbound.request_builder import build_headers
from compactd.apis.protocol import Caller
from compactd.engine.clock import Clock
from compactd.engine.effects import Fetch, Flow
from compactd.engine.model.upstream import WindowInfo
from compactd.errors import UpstreamError
from compactd.history.messages import Json
from compactd.upstreams.http_requests import LISTING_TIMEOUT_SECONDS, fetch_json, probe_endpoint
from compactd.upstreams.servers.llama_cpp import fetch_llama_cpp_props
from compactd.upstreams.servers.lm_studio import fetch_lm_studio_window
from compactd.upstreams.servers.ollama import OllamaClient
from compactd.upstreams.servers.protocol import UNIDENTIFIED_PROFILE, create_model_state_cache

_MAX_LISTING_PAGES = 20


class _ModelLimits(msgspec.Struct):
    max_input_tokens: PositiveInt | None = None


class AnthropicServer:
    """Implements `Server` with the Models API."""

    def __init__(self, base_url: str, clock: Clock) -> None:
        self.base_url = base_url.rstrip("/")
        self.get_model_state = create_model_state_cache(clock)

    def fetch_profile(self, model: str, caller: Caller) -> Flow[ModelProfile]:
        """Return a constant profile, because Messages has no dialects."""
        yield from ()
        return UNIDENTIFIED_PROFILE

    def fetch_window(self, model: str, caller: Caller) -> Flow[WindowInfo]:
        """Return the context window of `model` from the Models API, or else a local server's native API."""
        if not model.strip("."):  # As a path segment, it would select another endpoint.
            return WindowInfo()
        headers = build_headers(caller)
        model_object = yield from probe_endpoint(
            f"{self.base_url}/v1/models/{quote(model, safe='')}", headers
        )
        if tokens := convert_struct(model_object, _ModelLimits).max_input_tokens:
            return WindowInfo(tokens)
        try:
            return (yield from self._fetch_local_server_window(model, headers))
        except UpstreamError:
            return WindowInfo()

    def list_models(self, caller: Caller) -> Flow[list[Json]]:
        """Return the models from all pages of `/v1/models`, as dicts to preserve unknown fields."""
        models: dict[str, Json] = {}
        cursor_query = ""
        for _ in range(_MAX_LISTING_PAGES):
            url = f"{self.base_url}/v1/models?limit=1000{cursor_query}"
            request = Fetch(url, build_headers(caller), timeout_seconds=LISTING_TIMEOUT_SECONDS)
            page = yield from fetch_json(request, caller.key, verbatim=True)
            if not isinstance(page, dict):
                raise create_malformed_response_error()
            entries = [
                entry for entry in filter_json_objects(page.get("data")) if isinstance(entry.get("id"), str)
            ]
            new_models = {entry["id"]: entry for entry in entries if entry["id"] not in models}
            models |= new_models
            if not new_models or not page.get("has_more"):
                break
            cursor_query = f"&after_id={quote(entries[-1]['id'], safe='')}"
        return [{"lifecycle": "active", **model} for model in models.values()]

    def _fetch_local_server_window(self, model: str, headers: dict[str, str]) -> Flow[WindowInfo]:
        """Query Ollama, llama.cpp and LM Studio for `model`, and record the attachment types they drop."""
        attachments = self.get_model_state(model).attachments
        ollama = OllamaClient(self.base_url, headers)
        if (yield from ollama.list_running_models()) is not None:
            details = yield from ollama.fetch_model_details(model)
            capabilities = details.get("capabilities")
            lacks_vision = isinstance(capabilities, list) and "vision" not in capabilities
            attachments.dropped_types = ("document", "image") if lacks_vision else ("document",)
            return WindowInfo((yield from ollama.fetch_window_lower_bound(model, details)), "truncates")
        props, is_llama_cpp = yield from fetch_llama_cpp_props(self.base_url, headers, model)
        if is_llama_cpp:
            attachments.dropped_types = ("document",)
            return WindowInfo(props.default_generation_settings.n_ctx)
        tokens = yield from fetch_lm_studio_window(self.base_url, headers, model, may_load=True)
        return WindowInfo(tokens, "truncates") if tokens else WindowInfo()
