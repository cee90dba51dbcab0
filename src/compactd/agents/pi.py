"""Launch configuration and hook files for pi."""

import os
from pathlib import Path

from compactd.agents.launch import (
    LARGE_WINDOW_TOKENS,
    GatewayAddress,
    Launch,
    build_javascript_module,
    extract_option,
)

_PI_API_NAMES = {
    "anthropic": "anthropic-messages",
    "openai": "openai-completions",
    "responses": "openai-responses",
}
_MAX_OUTPUT_TOKENS = 16_384


def build_launch_config(gateway: GatewayAddress, arguments: list[str]) -> Launch:
    """Route pi through `gateway` with an extension that is loaded only for this run."""
    provider = None
    model_arguments = []
    if gateway.settings.upstream:
        model_names = gateway.list_models()
        api = gateway.settings.api
        provider = {
            "baseUrl": gateway.url if api == "anthropic" else f"{gateway.url}/v1",
            "apiKey": "unused",
            "headers": gateway.build_headers(),
            "api": _PI_API_NAMES[api],
            "models": [_build_model_config(name) for name in model_names],
        }
        # If pi resolved the model to another provider, requests would bypass `--upstream`.
        _, arguments = extract_option(arguments, "--provider")
        requested_models, arguments = extract_option(arguments, "--model")
        model_arguments = [
            "--provider",
            "compactd",
            "--model",
            requested_models[-1] if requested_models else model_names[0],
        ]
    source = build_javascript_module(
        "redirect.js",
        "pi_record.js",
        "pi_run.js",
        GATEWAY=gateway.url,
        TOKEN=gateway.token,
        PROVIDER=provider,
    )
    extension = str(gateway.write_private_file("compactd.js", source))
    return Launch(
        ["--extension", extension, *model_arguments, *arguments], {"COMPACTD_RUN_EXTENSION": extension}
    )


def get_hook_directory() -> Path:
    """Return the directory from which pi loads the extension automatically."""
    config_directory = Path(os.environ.get("PI_CODING_AGENT_DIR") or "~/.pi/agent").expanduser()
    return config_directory / "extensions" / "compactd"


def build_hook_files() -> dict[str, str]:
    """Return the contents of the extension's files by relative path."""
    return {"index.js": build_javascript_module("pi_record.js", "pi_hook.js")}


def _build_model_config(name: str) -> dict[str, object]:
    return {
        "id": name,
        "name": name,
        "reasoning": False,
        "input": ["text", "image"],
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        "contextWindow": LARGE_WINDOW_TOKENS,
        "maxTokens": _MAX_OUTPUT_TOKENS,
        # pi treats an unknown URL as OpenAI's and would send `store`, which other upstreams reject.
        "compat": {"supportsStore": False},
    }
