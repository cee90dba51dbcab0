"""Launch configuration and hook files for Claude Code."""

import json
import os
from pathlib import Path

from compactd.agents.launch import (
    LARGE_WINDOW_TOKENS,
    GatewayAddress,
    Launch,
    build_javascript_module,
    extract_option,
    parse_json_object,
    read_config_file,
)
from compactd.errors import CompactdError
from compactd.history.messages import Json

_CLAUDE_API_URL = "https://api.anthropic.com"
_CLOUD_ENV_VARS = tuple(
    f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS")
)
_PROJECT_SETTINGS_FILES = {
    "project": Path(".claude/settings.json"),
    "local": Path(".claude/settings.local.json"),
}


def build_launch_config(gateway: GatewayAddress, arguments: list[str]) -> Launch:
    """Route Claude Code through `gateway` with `--settings`, which overrides the user's settings files."""
    if {"--bg", "--background"} & set(arguments):
        raise CompactdError(
            "--background is not supported: the private gateway exits with `compactd run`. "
            "Use `compactd install claude`."
        )
    settings_values, arguments = extract_option(arguments, "--settings")
    cli_settings = _load_cli_settings(settings_values[-1]) if settings_values else {}
    env = _resolve_effective_env(arguments, cli_settings, uses_login=not gateway.settings.upstream)
    gateway_env = {"ANTHROPIC_BASE_URL": gateway.url, "DISABLE_AUTO_COMPACT": "1"}
    endpoint = env.get("ANTHROPIC_BASE_URL") or _CLAUDE_API_URL
    headers = [f"{name}: {value}" for name, value in gateway.build_headers(endpoint).items()]
    if gateway.settings.upstream:
        gateway_env |= {
            "ANTHROPIC_AUTH_TOKEN": "unused",
            "ANTHROPIC_API_KEY": "",
            **dict.fromkeys(_CLOUD_ENV_VARS, ""),
        }
    else:
        _reject_cloud_providers(env)
        headers += env.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines()
    gateway_env["ANTHROPIC_CUSTOM_HEADERS"] = "\n".join(headers)
    if gateway.settings.upstream or endpoint == _CLAUDE_API_URL:
        # With a custom base URL, Claude Code otherwise includes every tool definition in the prompt.
        gateway_env["ENABLE_TOOL_SEARCH"] = env.get("ENABLE_TOOL_SEARCH", "true")
    if "CLAUDE_CODE_MAX_CONTEXT_TOKENS" in env:
        # Near this limit Claude Code stops sending requests, so the gateway could not compact.
        gateway_env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = str(LARGE_WINDOW_TOKENS)
    settings_path = gateway.write_private_file(
        "settings.json", json.dumps(cli_settings | {"env": _get_settings_env(cli_settings) | gateway_env})
    )
    return Launch(["--settings", str(settings_path), *arguments], gateway_env)


def get_hook_directory() -> Path:
    """Return the directory from which Claude Code loads the plugin automatically."""
    return _get_config_directory() / "skills" / "compactd"


def build_hook_files() -> dict[str, str]:
    """Return the contents of the plugin's files by relative path."""
    manifest = {"name": "compactd", "description": "Compacts with compactd's record, and adds recall."}
    return {
        ".claude-plugin/plugin.json": json.dumps(manifest),
        "hooks/hooks.json": json.dumps({"modules": ["./register.js"]}),
        "hooks/register.js": build_javascript_module("claude_hook.js"),
    }


def _get_config_directory() -> Path:
    return Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")


def _load_cli_settings(value: str) -> Json:
    if value.lstrip().startswith("{"):
        return parse_json_object(value, "--settings")
    if not Path(value).exists():
        raise CompactdError(f"--settings: file {value} does not exist.")
    return parse_json_object(read_config_file(Path(value)), value)


def _get_settings_env(settings: Json) -> dict[str, str]:
    env = settings.get("env")
    return {name: str(value) for name, value in env.items()} if isinstance(env, dict) else {}


def _resolve_effective_env(arguments: list[str], cli_settings: Json, *, uses_login: bool) -> dict[str, str]:
    """Merge each settings file's `env` into the environment, in Claude Code's order of precedence."""
    source_values = extract_option(arguments, "--setting-sources")[0]
    env = dict(os.environ)
    for source, file in {
        "user": _get_config_directory() / "settings.json",
        **_PROJECT_SETTINGS_FILES,
    }.items():
        if source_values and source not in source_values[-1]:
            continue
        file_env = _get_settings_env(parse_json_object(read_config_file(file), file))
        endpoint = file_env.get("ANTHROPIC_BASE_URL")
        # Claude Code prompts before applying project settings, and the user's choice is not available here.
        if uses_login and source != "user" and endpoint and endpoint != env.get("ANTHROPIC_BASE_URL"):
            raise CompactdError(
                f"{file} would send your credentials to {endpoint}. "
                "If you trust that URL, set the environment variable ANTHROPIC_BASE_URL to it."
            )
        env |= file_env
    return env | _get_settings_env(cli_settings)


def _reject_cloud_providers(env: dict[str, str]) -> None:
    for name in _CLOUD_ENV_VARS:
        if env.get(name, "").lower() in ("1", "true", "yes", "on"):
            raise CompactdError(
                f"{name} is set, but the gateway cannot authenticate with that cloud provider. "
                "Use `compactd install claude`, or pass --upstream."
            )
