"""The Models API: the upstream's model list, with compaction added to each model's capabilities."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime

from compactd.apis.messages.model_objects import build_default_model_object
from compactd.apis.protocol import Caller
from compactd.engine.context import Services
from compactd.engine.effects import Flow
from compactd.engine.model.upstream import Upstream
from compactd.errors import ApiError, UpstreamError
from compactd.history.context_edits import CLEAR_THINKING, CLEAR_TOOL_USES, COMPACT
from compactd.history.messages import Json

EXTRACTIVE_MODEL_ID = "extractive"

_DEFAULT_PAGE_SIZE = 20
_MAX_PAGE_SIZE = 1000
_MAX_LIMIT_DIGITS = 8
_SUPPORTED = {"supported": True}
_COMPACTD_CAPABILITIES = {
    "compaction": {**_SUPPORTED, "summarize": _SUPPORTED},
    "context_management": {
        **_SUPPORTED,
        COMPACT: _SUPPORTED,
        CLEAR_TOOL_USES: _SUPPORTED,
        CLEAR_THINKING: _SUPPORTED,
    },
}


def list_models(
    services: Services, query: Mapping[str, Sequence[str]], caller: Caller, *, is_paginated: bool = True
) -> Flow[Json]:
    """Return the page of models that `query` selects. Without `is_paginated`, the default is all models."""
    limit, after_id, before_id = (
        next(iter(query.get(name, ())), None) for name in ("limit", "after_id", "before_id")
    )
    if limit is not None and not (
        limit.isdecimal() and len(limit) <= _MAX_LIMIT_DIGITS and 1 <= int(limit) <= _MAX_PAGE_SIZE
    ):
        raise ApiError(400, f"limit: must be an integer from 1 to {_MAX_PAGE_SIZE}, got {limit!r:.40}")
    page_size = int(limit or (_DEFAULT_PAGE_SIZE if is_paginated else sys.maxsize))
    if services.upstream is None or services.policy.model:
        models = [(yield from get_model(services, services.policy.model or EXTRACTIVE_MODEL_ID, caller))]
    else:
        upstream_models = yield from _fetch_models(services.upstream, caller)
        models = [add_compaction_capabilities(services, model) for model in upstream_models or ()]
    if lifecycles := [*query.get("lifecycle[]", ()), *query.get("lifecycle", ())]:
        models = [model for model in models if model.get("lifecycle", "active") in lifecycles]
    ids = [model["id"] for model in models]
    for name, cursor in (("after_id", after_id), ("before_id", before_id)):
        if cursor is not None and cursor not in ids:
            raise ApiError(400, f"{name}: unknown model ID {cursor!r:.100}")
    start = 0 if after_id is None else ids.index(after_id) + 1
    end = None if before_id is None else ids.index(before_id)
    models = models[start:end]
    page = models[-page_size:] if before_id is not None else models[:page_size]
    first_id, last_id = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    return {
        "object": "list",
        "data": page,
        "has_more": len(models) > page_size,
        "first_id": first_id,
        "last_id": last_id,
    }


def get_model(services: Services, name: str, caller: Caller) -> Flow[Json]:
    """Return the model object for `name`, which may be an alias or a name that `--model` overrides."""
    upstream = services.upstream
    model_id = services.policy.model or name
    model: Json | None = None
    if upstream is not None:
        upstream_models = yield from _fetch_models(upstream, caller)
        model = (
            build_default_model_object(model_id)
            if upstream_models is None
            else next((candidate for candidate in upstream_models if candidate["id"] == model_id), None)
        )
        if not (model and model.get("max_input_tokens")):
            window = (yield from upstream.fetch_window(model_id, caller)).tokens
            if not (model or window or services.policy.model):
                raise ApiError(404, f"Model {name!r:.100} was not found on the upstream. See GET /v1/models.")
            model = {**(model or build_default_model_object(model_id)), "max_input_tokens": window}
    return add_compaction_capabilities(
        services, {**(model or build_default_model_object(model_id)), "id": name}
    )


def _fetch_models(upstream: Upstream, caller: Caller) -> Flow[list[Json] | None]:
    """Return the models of `upstream`, or None if it has no endpoint that lists them."""
    try:
        return (yield from upstream.list_models(caller))
    except UpstreamError as error:
        if error.status not in (404, 405):
            raise
        return None


def add_compaction_capabilities(services: Services, model: Json) -> Json:
    """Return `model` with compactd's capabilities and the configured window."""
    model = _merge_default_fields(model, build_default_model_object(model["id"]))
    window = services.policy.window or model["max_input_tokens"]
    openai_fields = {"object": "model", "created": 0, "owned_by": "compactd"}
    with suppress(ValueError, OverflowError):
        openai_fields["created"] = int(datetime.fromisoformat(str(model["created_at"])).timestamp())
    capabilities = model["capabilities"] | _COMPACTD_CAPABILITIES
    return {**openai_fields, **model, "max_input_tokens": window, "capabilities": capabilities}


def _merge_default_fields(value: Json, defaults: Json) -> Json:
    """Return `value` with missing keys from `defaults`. The SDK requires keys that some upstreams omit."""
    merged = dict(value)
    for key, default in defaults.items():
        if isinstance(default, dict):
            merged[key] = _merge_default_fields(
                value[key] if isinstance(value.get(key), dict) else {}, default
            )
        elif value.get(key) is None:
            merged[key] = default
    return merged
