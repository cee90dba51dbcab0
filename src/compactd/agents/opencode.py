"""Launch configuration for opencode."""

import json
import os

from compactd.agents.launch import GatewayAddress, Launch, build_javascript_module, parse_json_object
from compactd.errors import CompactdError

_CONFIG_ENV_VAR = "OPENCODE_CONFIG_CONTENT"
_PROVIDER_PACKAGES = {
    "anthropic": "@ai-sdk/anthropic",
    "openai": "@ai-sdk/openai-compatible",
    "responses": "@ai-sdk/openai",
}


def build_launch_config(gateway: GatewayAddress, arguments: list[str]) -> Launch:
    """Route opencode through `gateway` with inline configuration, which overrides the user's files."""
    config = parse_json_object(os.environ.get(_CONFIG_ENV_VAR, ""), _CONFIG_ENV_VAR)
    if gateway.settings.upstream:
        model_names = gateway.list_models()
        options = {"baseURL": f"{gateway.url}/v1", "apiKey": "unused", "headers": gateway.build_headers()}
        models = {
            name: {"modalities": {"input": ["text", "image"], "output": ["text"]}} for name in model_names
        }
        provider = {"npm": _PROVIDER_PACKAGES[gateway.settings.api], "options": options, "models": models}
        config["provider"] = config.get("provider", {}) | {"compactd": provider}
        config["compaction"] = config.get("compaction", {}) | {"auto": False, "prune": False}
        # Title generation and resumed sessions must also use `--upstream`, not another provider.
        config |= {"enabled_providers": ["compactd"], "model": f"compactd/{model_names[0]}"}
        config["small_model"] = config["model"]
    elif "--pure" in arguments:
        raise CompactdError(
            "--pure disables the plugin that redirects requests. Remove it, or pass --upstream."
        )
    else:
        plugin = gateway.write_private_file(
            "compactd.js",
            build_javascript_module(
                "redirect.js", "opencode_run.js", GATEWAY=gateway.url, TOKEN=gateway.token
            ),
        )
        config["plugin"] = [*config.get("plugin", []), plugin.as_uri()]
    return Launch(arguments, {_CONFIG_ENV_VAR: json.dumps(config)})
