"""Reads llama.cpp's `/props` endpoint, which reports a model's context window and capabilities."""

from urllib.parse import quote

import msgspec

from compactd.apis.json_values import PositiveInt, convert_struct
from compactd.engine.effects import Flow
from compactd.upstreams.http_requests import probe_endpoint


class _GenerationSettings(msgspec.Struct, frozen=True):
    n_ctx: PositiveInt | None = None


class _Modalities(msgspec.Struct, frozen=True):
    vision: bool = True


class _TemplateCapabilities(msgspec.Struct, frozen=True):
    supports_tools: bool = True


class LlamaCppProps(msgspec.Struct):
    """The response of `/props`. A capability that it omits is assumed to be supported."""

    default_generation_settings: _GenerationSettings = _GenerationSettings()
    modalities: _Modalities = _Modalities()
    chat_template_caps: _TemplateCapabilities = _TemplateCapabilities()


def fetch_llama_cpp_props(
    root_url: str, headers: dict[str, str], model: str
) -> Flow[tuple[LlamaCppProps, bool]]:
    """Return the properties of `model`, and whether the response identifies the upstream as llama.cpp."""
    body = yield from probe_endpoint(f"{root_url}/props?model={quote(model, safe='')}", headers)
    return convert_struct(body, LlamaCppProps), "default_generation_settings" in body
