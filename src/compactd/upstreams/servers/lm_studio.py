"""Reads a model's context window from LM Studio, which reports it only in its native API."""

from typing import Any

import msgspec

from compactd.apis.json_values import PositiveInt, convert_items
from compactd.engine.effects import Flow
from compactd.upstreams.http_requests import load_model, probe_endpoint


class _InstanceConfig(msgspec.Struct, frozen=True):
    context_length: PositiveInt | None = None


class _Instance(msgspec.Struct):
    id: str | None = None
    config: _InstanceConfig = _InstanceConfig()


class _Model(msgspec.Struct):
    key: str | None = None
    loaded_instances: Any = msgspec.UNSET
    """This field identifies LM Studio by its presence, whatever its value."""


class _LegacyModel(msgspec.Struct):
    id: str
    state: Any
    loaded_context_length: PositiveInt | None = None


def fetch_lm_studio_window(
    root_url: str, headers: dict[str, str], model: str, *, may_load: bool
) -> Flow[int | None]:
    """Return the window that `model` is loaded with, or None if it is not an LM Studio model."""
    windows = yield from _fetch_instance_windows(root_url, headers, model)
    if windows == [] and may_load:
        yield from load_model(root_url, headers, model)
        windows = yield from _fetch_instance_windows(root_url, headers, model)
    return min(filter(None, windows or ()), default=None)


def _fetch_instance_windows(
    root_url: str, headers: dict[str, str], model: str
) -> Flow[list[int | None] | None]:
    """Return the window of each loaded instance of `model`, or None if `model` is not listed."""
    listing = yield from probe_endpoint(f"{root_url}/api/v1/models", headers)
    for entry in convert_items(listing.get("models"), _Model):
        instances = convert_items(entry.loaded_instances, _Instance)
        matches = [instance for instance in instances if instance.id == model]
        if matches or (entry.key == model and entry.loaded_instances is not msgspec.UNSET):
            return [instance.config.context_length for instance in matches or instances]
    # Releases before 0.4 have only this listing.
    listing = yield from probe_endpoint(f"{root_url}/api/v0/models", headers)
    for legacy_entry in convert_items(listing.get("data"), _LegacyModel):
        if legacy_entry.id == model:
            return [legacy_entry.loaded_context_length] if legacy_entry.state == "loaded" else []
    return None
