"""Launch configuration for Codex."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

from compactd.agents.launch import (
    LARGE_WINDOW_TOKENS,
    GatewayAddress,
    Launch,
    extract_option,
    read_config_file,
)
from compactd.errors import CompactdError
from compactd.history.messages import Json

_OPENAI_API_URL = "https://api.openai.com/v1"
_CHATGPT_API_URL = "https://chatgpt.com/backend-api/codex"


def build_launch_config(gateway: GatewayAddress, arguments: list[str]) -> Launch:
    """Route Codex through `gateway` with `--config`, which overrides the user's configuration files."""
    if "--oss" in arguments:
        raise CompactdError("--oss is not supported. Pass the local server's URL as --upstream.")
    user_overrides, arguments = extract_option(arguments, "-c", "--config")
    config = _load_config(arguments, user_overrides)
    # Resuming a session requires its original provider, so the provider name is preserved.
    provider_name = config.get("model_provider", "openai")
    if gateway.settings.upstream:
        gateway_config, env = _redirect_provider("compactd", gateway, gateway.build_headers())
        gateway_config |= {"model_provider": "compactd", "model_providers.compactd.name": "compactd"}
    elif provider_name == "openai":
        gateway_config, env = _redirect_builtin_provider(
            gateway, config.get("openai_base_url") or _detect_openai_endpoint()
        )
    else:
        gateway_config, env = _redirect_provider(
            provider_name, gateway, gateway.build_headers(_get_provider_endpoint(provider_name, config))
        )
    gateway_config |= {
        "model_context_window": LARGE_WINDOW_TOKENS,
        "model_auto_compact_token_limit": LARGE_WINDOW_TOKENS,
    }
    gateway_config["features.enable_request_compression"] = False
    if gateway.settings.model:
        gateway_config["model"] = gateway.settings.model
    # Later overrides take precedence, so the user's come first.
    overrides = [
        *user_overrides,
        *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in gateway_config.items()),
    ]
    # Codex's shared daemon would lack these environment variables and outlive the gateway.
    other_arguments = [argument for argument in arguments if argument != "--no-daemon"]
    return Launch([*(f"--config={text}" for text in overrides), "--no-daemon", *other_arguments], env)


def _redirect_provider(
    provider_name: str, gateway: GatewayAddress, headers: dict[str, str]
) -> tuple[Json, dict[str, str]]:
    """Return the configuration and environment variables that route `provider_name` to `gateway`."""
    provider_config: Json = {"base_url": f"{gateway.url}/v1", "supports_websockets": False}
    env = {}
    for index, (header, value) in enumerate(headers.items()):
        provider_config[f"env_http_headers.{header}"] = env_name = f"CODEX_GATEWAY_HEADER_{index}"
        env[env_name] = value
    return {f"model_providers.{provider_name}.{key}": value for key, value in provider_config.items()}, env


def _redirect_builtin_provider(gateway: GatewayAddress, endpoint: str) -> tuple[Json, dict[str, str]]:
    """Return the configuration and environment variables that route the `openai` provider to `gateway`.

    That provider accepts no custom headers, so the gateway's headers are encoded in `OpenAI-Project`.
    """
    project = os.environ.get("OPENAI_PROJECT", "")
    headers = gateway.build_headers(endpoint) | {"openai-project": project}
    settings = {
        "openai_base_url": f"{gateway.url}/v1",
        "shell_environment_policy.set.OPENAI_PROJECT": project,
    }
    return settings, {"OPENAI_PROJECT": json.dumps(headers)}


def _get_provider_endpoint(provider_name: str, config: Json) -> str:
    provider = config.get("model_providers", {}).get(provider_name, {})
    if not provider.get("base_url") or provider.get("query_params") or provider.get("aws"):
        raise CompactdError(
            f"Codex provider {provider_name} must have a base_url and no query_params or aws setting. "
            "Pass --upstream, and set COMPACTD_UPSTREAM_KEY to its API key."
        )
    return str(provider["base_url"])


def _detect_openai_endpoint() -> str:
    """Return the base URL for Codex's login method. Run the CLI, since credentials may be in a keyring."""
    command = [shutil.which("codex") or "codex", "login", "status"]
    status = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    uses_chatgpt = b"using ChatGPT" in status.stdout + status.stderr and not os.environ.get("CODEX_API_KEY")
    return _CHATGPT_API_URL if uses_chatgpt else _OPENAI_API_URL


def _load_config(arguments: list[str], overrides: list[str]) -> Json:
    """Merge the configuration layers that can select a provider, which excludes project files."""
    config_directory = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    files = [Path("/etc/codex/config.toml")]
    if "--ignore-user-config" not in arguments:
        files.append(config_directory / "config.toml")
    files += [
        config_directory / f"{profile}.config.toml"
        for profile in extract_option(arguments, "-p", "--profile")[0]
    ]
    config: Json = {}
    for file in files:
        try:
            _merge_config(config, tomllib.loads(read_config_file(file)))
        except tomllib.TOMLDecodeError as error:
            raise CompactdError(f"{file} is not valid TOML: {error}") from None
    for override in overrides:
        key, _, text = override.partition("=")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text.strip()
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        _merge_config(config, value)
    return config


def _merge_config(config: Json, layer: Json) -> None:
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            _merge_config(config[key], value)
        else:
            config[key] = value
