"""Model metadata reported by a client's server, cached per client so that sessions share it."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import anthropic

from compactd.apis.http_errors import parse_upstream_error
from compactd.apis.json_values import get_nested_value, parse_positive_int
from compactd.engine.effects import Flow, Invoke
from compactd.engine.model.limits import WindowCache
from compactd.engine.model.upstream import WindowInfo
from compactd.errors import ContextOverflowError
from compactd.history.betas import ON_DEMAND
from compactd.history.decoding import convert_to_json_value
from compactd.history.messages import encode_json
from compactd.sdk.client_wrapper import get_client_policy
from compactd.sdk.session.errors import CompactionUnsupported
from compactd.upstreams.http_requests import PROBE_TIMEOUT_SECONDS

_METADATA_TTL_SECONDS = 600


@dataclass(slots=True)
class ModelInfo:
    """The metadata that one client's server has reported for one model."""

    known_window: WindowCache = field(default_factory=WindowCache)
    configured_window: int | None = None
    max_output_tokens: int | None = None
    supports_compaction: bool = True
    was_compaction_rejected: bool = False
    """Whether the server rejected a background summary as unsupported. The next turn raises the error."""

    @property
    def window(self) -> int | None:
        """The model's context window in tokens, or None if it is unknown."""
        return self.known_window.resolve_window(self.configured_window)


_MODELS_BY_CLIENT: WeakKeyDictionary[Any, dict[str, ModelInfo]] = WeakKeyDictionary()


def get_model_info(client: Any, name: str) -> Flow[ModelInfo]:
    """Return the metadata of model `name`. Raise `CompactionUnsupported` if it lacks compaction support."""
    model = _MODELS_BY_CLIENT.setdefault(client, {}).setdefault(name, ModelInfo())
    yield from model.known_window.refresh_expired_window(
        lambda: _fetch_model_info(client, name, model), _METADATA_TTL_SECONDS
    )
    was_compaction_rejected = model.was_compaction_rejected
    model.was_compaction_rejected = False
    if was_compaction_rejected or not model.supports_compaction:
        raise CompactionUnsupported(name)
    return model


def _fetch_model_info(client: Any, name: str, model: ModelInfo) -> Flow[WindowInfo]:
    """Update `model` from the Models API entry for `name`, and return its context window in tokens."""
    metadata = None
    if getattr(client, "models", None) is not None:  # Bedrock, Vertex and Foundry have no Models API.
        models = client.with_options(max_retries=0, timeout=PROBE_TIMEOUT_SECONDS).beta.models
        # If the server is failing, the turn's request raises the error.
        with suppress(anthropic.APIError, ValueError):
            metadata = convert_to_json_value((yield Invoke(lambda: models.retrieve(name, betas=[ON_DEMAND]))))
    policy = get_client_policy(client)
    model.configured_window = policy.window if policy else None
    model.max_output_tokens = parse_positive_int(get_nested_value(metadata, "max_tokens"))
    capabilities = get_nested_value(metadata, "capabilities")
    model.supports_compaction = not capabilities or bool(
        get_nested_value(capabilities, "compaction", "supported")
    )
    return WindowInfo(parse_positive_int(get_nested_value(metadata, "max_input_tokens")))


def parse_overflow_error(error: anthropic.APIStatusError) -> ContextOverflowError | None:
    """Return the context overflow that the SDK's `error` reports, or None for any other error."""
    if error.status_code == 413:
        return ContextOverflowError()
    parsed_error = parse_upstream_error(
        error.status_code, {}, encode_json(convert_to_json_value(error.body)).encode()
    )
    return parsed_error if isinstance(parsed_error, ContextOverflowError) else None


def get_error_code(error: anthropic.APIStatusError) -> object:
    """Return `error.details.error_code` from the body of `error`, or None if it is absent."""
    return get_nested_value(error.body, "error", "details", "error_code")


def is_compaction_unsupported(client: Any, error: Exception) -> bool:
    """Return whether `error` rejects the `compaction` parameter or its beta as unsupported."""
    if not isinstance(error, anthropic.BadRequestError) or parse_overflow_error(error):
        return False
    # A server that supports compaction reports its errors with a `compaction_` code.
    if str(get_error_code(error)).startswith("compaction_") or get_client_policy(client):
        return False
    return any(
        keyword in error.message.lower() for keyword in ("compaction", ON_DEMAND, "beta", "not support")
    )
