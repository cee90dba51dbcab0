"""Identifies the implementation behind an OpenAI-compatible URL, and reads its model metadata."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import msgspec

from compactd.apis.chat.outbound.dialect import (
    GENERIC,
    LLAMA_CPP,
    LM_STUDIO,
    OLLAMA,
    OPENAI,
    TRUNCATING_OLLAMA,
    VLLM,
    Dialect,
)
from compactd.apis.codec import ModelProfile, OutgoingRequest
from compactd.apis.json_values import PositiveInt, convert_items, parse_json
from compactd.apis.messages.model_objects import build_default_model_object
from compactd.apis.protocol import Caller
from compactd.engine.effects import Fetch, FetchResponse, Flow
from compactd.errors import UpstreamError
from compactd.history.messages import Json
from compactd.upstreams.http_requests import PROBE_TIMEOUT_SECONDS
from compactd.upstreams.request_rewrites import OUTPUT_LIMIT_FIELDS
from compactd.upstreams.servers.llama_cpp import fetch_llama_cpp_props
from compactd.upstreams.servers.lm_studio import fetch_lm_studio_window
from compactd.upstreams.servers.ollama import OllamaClient, parse_running_models
from compactd.upstreams.workarounds import WorkaroundCache

_DIALECTS_BY_OWNER = {"vllm": VLLM, "llamacpp": LLAMA_CPP, "openai": OPENAI, "system": OPENAI}
_LM_STUDIO_OWNER = "organization_owner"
_UNLIMITED_TOKENS = 2**40
_YEAR_10000_TIMESTAMP = 253_402_300_800


class _LlamaCppMeta(msgspec.Struct, frozen=True):
    # `n_ctx_train` is ignored, because the upstream may run the model with a smaller window.
    n_ctx: PositiveInt | None = None


class ModelEntry(msgspec.Struct):
    """An entry of `/models`. The context window's field name depends on the upstream implementation."""

    id: str
    owned_by: str = ""
    created: PositiveInt | None = None
    max_model_len: PositiveInt | None = None
    context_length: PositiveInt | None = None
    context_window: PositiveInt | None = None
    max_input_tokens: PositiveInt | None = None
    meta: _LlamaCppMeta = _LlamaCppMeta()

    @property
    def window(self) -> int | None:
        """The context window in tokens, if the entry reports one."""
        return (
            self.max_model_len
            or self.context_length
            or self.context_window
            or self.max_input_tokens
            or self.meta.n_ctx
        )


@dataclass(frozen=True, slots=True)
class ServerProbe:
    """Queries an upstream's metadata endpoints with one caller's credentials."""

    base_url: str
    headers: dict[str, str]

    @property
    def root_url(self) -> str:
        """The upstream's URL without `/v1`."""
        return self.base_url.removesuffix("/v1")

    @property
    def ollama(self) -> OllamaClient:
        """The client for Ollama's native API at the same address."""
        return OllamaClient(self.root_url, self.headers)

    def _fetch_status_and_json(self, url: str) -> Flow[tuple[int, object]]:
        try:
            response: FetchResponse = yield Fetch(url, self.headers, timeout_seconds=PROBE_TIMEOUT_SECONDS)
        except UpstreamError as error:
            return error.status, None
        return response.status, parse_json(response.body) if response.status == 200 else None

    def fetch_profile(self, model: str) -> Flow[ModelProfile]:
        """Identify the upstream, and return the profile of `model`."""
        status, listing = yield from self._fetch_status_and_json(f"{self.base_url}/models")
        entries = parse_model_list(listing)
        dialect, is_certain = yield from self.identify_dialect(entries)
        # Statuses 403, 404 and 405 are permanent for this key. Any other failure may be transient.
        is_certain &= dialect is not GENERIC or status in (200, 403, 404, 405)
        entry = next((entry for entry in entries if entry.id == model), ModelEntry(model))
        profile = yield from self.fetch_entry_profile(dialect, entry, entries)
        return replace(profile, is_certain=is_certain)

    def identify_dialect(self, entries: list[ModelEntry]) -> Flow[tuple[Dialect, bool]]:
        """Return the dialect of the upstream that lists `entries`, and whether detection was conclusive."""
        owners = [entry.owned_by for entry in entries]
        owner_dialect = next(filter(None, map(_DIALECTS_BY_OWNER.get, owners)), GENERIC)
        # Ollama may list any owner, even one in `_DIALECTS_BY_OWNER`, but its model names all have a `:tag`.
        may_be_ollama = "library" in owners or all(":" in entry.id for entry in entries)
        if owner_dialect is not GENERIC and not may_be_ollama:
            return owner_dialect, True
        status, running_models = yield from self._fetch_status_and_json(f"{self.root_url}/api/ps")
        if parse_running_models(running_models) is not None:
            return OLLAMA, True
        if (
            "library" in owners
            and status < 500
            and (yield from self.ollama.fetch_model_details(entries[0].id))
        ):
            return OLLAMA, True
        return owner_dialect, status < 500

    def fetch_entry_profile(
        self, dialect: Dialect, entry: ModelEntry, entries: list[ModelEntry], *, may_load: bool = True
    ) -> Flow[ModelProfile]:
        """Return the profile of `entry`. If `may_load` is true, the requests may load the model."""
        if dialect is OLLAMA:
            return (yield from self._fetch_ollama_profile(entry.id, may_load=may_load))
        window = entry.window
        if dialect is VLLM and entries:  # A LoRA adapter has the window of its base, which is listed first.
            window = window or entries[0].window
        if dialect is GENERIC and not window and (may_load or entry.owned_by == _LM_STUDIO_OWNER):
            window = yield from fetch_lm_studio_window(
                self.root_url, self.headers, entry.id, may_load=may_load
            )
            dialect = LM_STUDIO if window else dialect
        # In router mode, llama.cpp loads the model that a `/props` request names.
        if dialect is LLAMA_CPP and (may_load or len(entries) == 1):
            props, _ = yield from fetch_llama_cpp_props(self.root_url, self.headers, entry.id)
            window = props.default_generation_settings.n_ctx or window
            dialect = replace(
                dialect,
                supports_images=props.modalities.vision,
                supports_tools=props.chat_template_caps.supports_tools,
            )
        return ModelProfile(dialect, window)

    def _fetch_ollama_profile(self, model: str, *, may_load: bool) -> Flow[ModelProfile]:
        ollama = self.ollama
        details = yield from ollama.fetch_model_details(model)
        fields = (yield from ollama.probe_no_truncation_fields(model, details)) if may_load else {}
        if fields is None:
            return ModelProfile(
                TRUNCATING_OLLAMA, (yield from ollama.fetch_window_lower_bound(model, details))
            )
        dialect = OLLAMA
        if isinstance(capabilities := details.get("capabilities"), list):
            dialect = replace(
                OLLAMA,
                supports_tools="tools" in capabilities,
                supports_images="vision" in capabilities,
                supports_thinking="thinking" in capabilities,
            )
        return ModelProfile(dialect, (yield from ollama.fetch_reported_window(model, details)), fields)


def parse_model_list(listing: object) -> list[ModelEntry]:
    """Return the entries that have an `id`. `listing` is an array, or an object with one under `data`."""
    return convert_items(listing.get("data") if isinstance(listing, dict) else listing, ModelEntry)


def build_model_object(entry: ModelEntry, profile: ModelProfile, workarounds: WorkaroundCache) -> Json:
    """Return the Models API object for `entry`.

    A capability is reported as supported unless `profile` or `workarounds` shows that it is not.
    """
    dialect = profile.dialect
    # The learned workarounds reduce a request with maximal parameters to what the upstream accepts.
    maximal_body = {
        "messages": [],
        "max_tokens": profile.window or _UNLIMITED_TOKENS,
        "reasoning_effort": "medium",
    }
    accepted_body = workarounds.apply_workarounds(OutgoingRequest("chat", maximal_body, Caller())).body
    supports_thinking = dialect.supports_thinking and "reasoning_effort" in accepted_body
    max_output_tokens = min(accepted_body[name] for name in OUTPUT_LIMIT_FIELDS if name in accepted_body)
    model = build_default_model_object(
        entry.id,
        supports_images=dialect.supports_images,
        supports_pdfs=dialect.supports_pdfs,
        supports_thinking=supports_thinking,
    )
    model["capabilities"]["structured_outputs"] = {"supported": True}
    if entry.created and entry.created < _YEAR_10000_TIMESTAMP:
        model["created_at"] = f"{datetime.fromtimestamp(entry.created, UTC):%Y-%m-%dT%H:%M:%SZ}"
    return {
        **model,
        "max_input_tokens": profile.window,
        "max_tokens": None if max_output_tokens == _UNLIMITED_TOKENS else max_output_tokens,
    }
