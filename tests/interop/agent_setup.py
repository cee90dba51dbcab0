"""Command lines, endpoint configuration and scripted replies for the real agent CLIs."""

import json

from tests.support.agents import ensure_agent_home
from tests.support.fake_upstream import ScriptedReply

WINDOW_TOKENS = 32_000
READ_COUNT = 30


def set_replies(upstream, replies):
    """Make `upstream` return the next of `replies` for each non-summary request with tools."""

    def make_scripted_response(request):
        if request.is_summary:
            return ScriptedReply("<summary>The parts are being read.</summary>")
        return (
            next(replies)
            if request.body.get("tools")
            else ScriptedReply("A title, or the program's summary.")
        )

    upstream.reply_factory = make_scripted_response
    # Claude Code sends fields that the fake upstream's API version does not define.
    upstream.extra_fields = {"safeguards", "context_management"} if upstream.kind == "anthropic" else set()


# Per agent CLI: the start arguments, the resume arguments, and a factory for a file-read tool call.
AGENT_USAGE = {
    "claude": (["--print"], ["--print", "--continue"], lambda path: ("Read", {"file_path": str(path)})),
    "codex": (
        ["exec", "--skip-git-repo-check"],
        ["exec", "--skip-git-repo-check", "resume", "--last"],
        lambda path: ("exec_command", {"cmd": f"cat {path}", "login": False}),
    ),
    "pi": (["--print"], ["--print", "--continue"], lambda path: ("read", {"path": str(path)})),
    "opencode": (["run"], ["run", "--continue"], lambda path: ("read", {"filePath": str(path)})),
}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def configure_endpoint(agent, upstream, project):
    """Configure `agent` for `upstream` with a key and a custom header. Return the config file's path."""
    home, headers = ensure_agent_home(project), {"x-team": "ops"}
    if agent == "claude":
        env = {
            "ANTHROPIC_BASE_URL": upstream.url,
            "ANTHROPIC_AUTH_TOKEN": "own-key",
            "ANTHROPIC_CUSTOM_HEADERS": "x-team: ops",
            "ANTHROPIC_MODEL": "test-model",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(WINDOW_TOKENS),
            "ENABLE_TOOL_SEARCH": "true",
        }
        return write_file(home / ".claude/settings.json", {"env": env})
    if agent == "codex":
        path = home / ".codex/config.toml"
        provider = f"""model = "test-model"
            model_provider = "own"
            model_context_window = {WINDOW_TOKENS}
            model_auto_compact_token_limit = 15000
            [model_providers.own]
            name = "Own"
            base_url = "{upstream.url}"
            experimental_bearer_token = "own-key"
            http_headers.x-team = "ops"
        """
        return write_file(path, path.read_text() + provider)
    if agent == "pi":
        api = {"anthropic": "anthropic-messages", "openai": "openai-completions"}[upstream.kind]
        models = [
            {
                "id": "test-model",
                "contextWindow": WINDOW_TOKENS,
                "maxTokens": 4000,
                "compat": {"supportsStore": False},
            }
        ]
        provider = {
            "baseUrl": upstream.url,
            "api": api,
            "apiKey": "own-key",
            "headers": headers,
            "models": models,
        }
        settings = {
            "defaultProvider": "own",
            "defaultModel": "test-model",
            "compaction": {"keepRecentTokens": 3000},
        }
        write_file(home / ".pi/agent/settings.json", settings)
        return write_file(home / ".pi/agent/models.json", {"providers": {"own": provider}})
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": upstream.url, "apiKey": "own-key", "headers": headers},
        "models": {"test-model": {"limit": {"context": 20_000, "output": 4000}}},
    }
    config = {
        "$schema": "https://opencode.ai/config.json",
        "provider": {"own": provider},
        "model": "own/test-model",
    }
    return write_file(home / ".config/opencode/opencode.json", config)
