"""Queries Ollama's native API for a model's context window and for whether truncation can be disabled."""

import re
from dataclasses import dataclass

import msgspec

from compactd.apis.json_values import PositiveInt, convert_items, get_nested_value, parse_positive_int
from compactd.engine.effects import Fetch, FetchResponse, Flow
from compactd.history.messages import Json
from compactd.upstreams.http_requests import load_model, probe_endpoint

# `truncate` drops messages from the prompt, and `shift` discards its first tokens during generation.
_NO_TRUNCATION_FIELDS = {"truncate": False, "shift": False}
# From this release on, `shift` is a launch setting, so sending it would reload a shared model.
_MIN_VERSION_WITH_SHIFT_AT_LAUNCH = (0, 33, 0)
_MIN_VERSION_WITH_TRUNCATE_FIELD = (0, 12, 6)
_DEVELOPMENT_VERSION = (0, 0, 0)
_MIN_DEFAULT_WINDOW_TOKENS = 2048


class RunningModel(msgspec.Struct):
    """An entry of `/api/ps`."""

    name: str
    context_length: PositiveInt | None = None


def parse_running_models(body: object) -> list[RunningModel] | None:
    """Return the entries in a response body of `/api/ps`, or None if `body` has another format."""
    models = get_nested_value(body, "models")
    return convert_items(models, RunningModel) if isinstance(models, list) else None


@dataclass(frozen=True, slots=True)
class OllamaClient:
    """A client for the model metadata endpoints of Ollama's native API."""

    root_url: str
    headers: dict[str, str]

    def fetch_model_details(self, model: str) -> Flow[Json]:
        """Return the `/api/show` response for `model`, or an empty object if there is no such model."""
        return probe_endpoint(f"{self.root_url}/api/show", self.headers, {"model": model})

    def probe_no_truncation_fields(self, model: str, details: Json) -> Flow[Json | None]:
        """Load `model`, and return the `/api/chat` fields that disable truncation, or None if unsupported.

        The request sets no timeout: the next request needs the model anyway, and disconnecting cancels the
        load.
        """
        version_info = yield from probe_endpoint(f"{self.root_url}/api/version", self.headers)
        version_match = re.match(r"(\d{1,6})\.(\d{1,6})\.(\d{1,6})", str(version_info.get("version")))
        if not version_match:
            return None
        version = tuple(map(int, version_match.groups()))
        if _DEVELOPMENT_VERSION < version < _MIN_VERSION_WITH_TRUNCATE_FIELD:
            return None
        fields = _NO_TRUNCATION_FIELDS if version < _MIN_VERSION_WITH_SHIFT_AT_LAUNCH else {"truncate": False}
        request = {"model": model, "messages": [], "stream": False, **fields}
        response: FetchResponse = yield Fetch(f"{self.root_url}/api/chat", self.headers, request)
        # For a model that exists, these statuses mean that a proxy blocks the endpoint.
        return None if details and response.status in (403, 404, 405) else fields

    def fetch_reported_window(self, model: str, details: Json) -> Flow[int | None]:
        """Return the window of the loaded `model`, or else the `num_ctx` parameter in `details`."""
        if details.get("remote_host"):  # A cloud model is not loaded locally, and has its full window.
            architecture = get_nested_value(details, "model_info", "general.architecture")
            return parse_positive_int(
                get_nested_value(details, "model_info", f"{architecture}.context_length")
            )
        running_model = yield from self._find_running_model(model)
        if running_model and running_model.context_length:
            return running_model.context_length
        num_ctx_match = re.search(r"^num_ctx\s+(\d{1,9})", str(details.get("parameters")), re.MULTILINE)
        return parse_positive_int(int(num_ctx_match[1])) if num_ctx_match else None

    def fetch_window_lower_bound(self, model: str, details: Json) -> Flow[int]:
        """Return a lower bound for the window of `model`, loading the model if necessary."""
        window = yield from self.fetch_reported_window(model, details)
        if not window and not (yield from self._find_running_model(model)):
            yield from load_model(self.root_url, self.headers, model)
            window = yield from self.fetch_reported_window(model, details)
        return window or _MIN_DEFAULT_WINDOW_TOKENS

    def list_running_models(self) -> Flow[list[RunningModel] | None]:
        """Return the loaded models, or None if the upstream does not respond like Ollama."""
        return parse_running_models((yield from probe_endpoint(f"{self.root_url}/api/ps", self.headers)))

    def _find_running_model(self, model: str) -> Flow[RunningModel | None]:
        running_models = yield from self.list_running_models()
        names = (model.lower(), f"{model.lower()}:latest")
        return next((entry for entry in running_models or () if entry.name.lower() in names), None)
