"""Tests that real agent CLIs complete long tasks through `serve --auto`, `run` and `install`."""

import base64
import json
import re
import subprocess
from datetime import UTC, datetime

import pytest

from tests.interop.agent_setup import (
    AGENT_USAGE,
    READ_COUNT,
    WINDOW_TOKENS,
    configure_endpoint,
    set_replies,
    write_file,
)
from tests.support.agents import (
    AGENTS_BIN,
    COMPACTD_COMMAND,
    create_agent_env,
    ensure_agent_home,
    needs_agents,
    run_claude,
    run_isolated_command,
)
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import start_gateway
from tests.support.messages import make_filler_text

pytestmark = needs_agents

INSTRUCTIONS = "Every commit message starts with the ticket's number, as in `OPS-12: ...`."
RULE = "Never touch anything under billing/."
SKILL = "Roll out to one region at a time, and wait for its alarms."
TASK = f"{RULE} Read all parts."
RECORD_TITLE = "# Conversation record"


@pytest.fixture
def project_directory(tmp_path):
    directory = tmp_path / "project"
    (directory / ".claude/skills/deploy").mkdir(parents=True)
    (directory / ".claude/skills/deploy/SKILL.md").write_text(f"---\ndescription: Deploys\n---\n{SKILL}\n")
    (directory / "CLAUDE.md").write_text(INSTRUCTIONS)
    (directory / "AGENTS.md").write_text(INSTRUCTIONS)
    for index in range(READ_COUNT):
        (directory / f"part-{index}.txt").write_text(make_filler_text(1500, index).replace(". ", ".\n"))
    return directory


def get_loaded_tool_names(request):
    tools = [tool.get("function", tool) for tool in request.body["tools"]]
    return {tool["name"] for tool in tools if not tool.get("defer_loading")}


@pytest.mark.parametrize(("api", "options"), [("openai", []), ("openai", ["--ahead"]), ("anthropic", [])])
def test_auto_preserves_claude_code_context_across_compactions(api, options, project_directory):
    calls = [("ToolSearch", {"query": "select:WebFetch"}), ("Skill", {"skill": "deploy"})]
    calls += [
        ("Read", {"file_path": str(project_directory / f"part-{index}.txt")}) for index in range(READ_COUNT)
    ]
    with (
        FakeUpstream(api, window=WINDOW_TOKENS) as upstream,
        start_gateway(upstream, "--auto", "--model", "test-model", *options) as gateway,
    ):
        set_replies(
            upstream,
            iter([*(ScriptedReply(tool_calls=[call]) for call in calls), ScriptedReply("All read.")]),
        )
        assert run_claude(gateway.url, project_directory, "--allowedTools=Skill", TASK) == "All read.\n"

    turns = [request for request in upstream.requests if request.status == 200 and not request.is_summary]
    assert len(turns) == len(calls) + 1
    assert 3 <= sum(request.is_summary for request in upstream.requests) <= 9
    for request in turns:
        assert request.text.count(INSTRUCTIONS) == 1
        assert RULE in request.text
        assert request.text.count("Primary working directory") == 1
        assert request.body["max_tokens"] >= 4000
    assert all(SKILL in request.text for request in turns[2:])
    assert "<conversation_summary>" in turns[-1].text
    assert "WebFetch" in get_loaded_tool_names(turns[-1])
    for request in turns[1:]:
        assert "WebFetch" in get_loaded_tool_names(request) or b'"tool_reference"' in request.raw


def test_auto_appends_record_to_repeated_claude_code_compactions(project_directory):
    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, "--auto", "--model", "test-model") as gateway,
    ):
        set_replies(
            upstream,
            iter(
                [
                    *make_read_replies("claude", project_directory, 3),
                    *make_read_replies("claude", project_directory, 3),
                    ScriptedReply("Yes."),
                ]
            ),
        )
        run_claude(gateway.url, project_directory, TASK)
        for prompt in ("/compact", "Read them again.", "/compact Stress the file names.", "Still there?"):
            run_claude(gateway.url, project_directory, "--continue", prompt)
    last_prompt = upstream.requests[-1].text
    assert "The parts are being read." in last_prompt
    assert last_prompt.count(RECORD_TITLE) == 1
    assert RULE in last_prompt
    assert "Read them again." in last_prompt


def test_auto_continues_claude_code_conversation_after_unsupported_pdf(project_directory):
    (project_directory / "plan.pdf").write_bytes(b"%PDF-1.4\n1 0 obj<</Type/Page>>endobj\n%%EOF\n")
    replies = [
        ScriptedReply(tool_calls=[("Read", {"file_path": str(project_directory / "plan.pdf")})]),
        ScriptedReply("Unreadable."),
        ScriptedReply("Yes."),
    ]
    with (
        FakeUpstream("openai", window=WINDOW_TOKENS) as upstream,
        start_gateway(upstream, "--auto", "--model", "test-model") as gateway,
    ):
        set_replies(upstream, iter(replies))
        assert run_claude(gateway.url, project_directory, "Read plan.pdf.") == "Unreadable.\n"
        assert run_claude(gateway.url, project_directory, "--continue", "Still there?") == "Yes.\n"
    assert "PDF" in upstream.requests[-1].text
    assert b"application/pdf" not in upstream.requests[-1].raw


def make_read_replies(agent, project, count=READ_COUNT):
    _, _, make_read_call = AGENT_USAGE[agent]
    calls = [make_read_call(project / f"part-{index}.txt") for index in range(count)]
    return [
        *(ScriptedReply(f"Now part {index}.", tool_calls=[call]) for index, call in enumerate(calls)),
        ScriptedReply("All read."),
    ]


def get_turn_requests(upstream):
    return [
        request
        for request in upstream.requests
        if request.status == 200 and request.body.get("tools") and not request.is_summary
    ]


def count_user_quotes(statement, text):
    """Return how many record lines in `text` attribute `statement` to the user."""
    return len(re.findall(rf"^User(?: \(open\))?: {re.escape(statement)}", text, re.MULTILINE))


def assert_task_completes_and_resumes(agent, upstream, project, *options, **env):
    """Run a long task with `agent` under `compactd run`, then resume it for one turn in a second run."""
    start_arguments, resume_arguments, _ = AGENT_USAGE[agent]
    # Both values exceed the agent's compaction threshold from `configure_endpoint`. pi's prompt is smaller.
    trigger = "17000" if agent == "pi" else "22000"
    command = [*COMPACTD_COMMAND, "run", agent, *options, "--trigger", trigger, "--"]
    set_replies(upstream, iter([*make_read_replies(agent, project), ScriptedReply("Still here.")]))
    result = run_isolated_command(project, *command, *start_arguments, TASK, **env)
    assert "All read." in result.stdout
    assert int(re.search(r"compactd: compacted (\d+) times, .* [\d,]+ tokens", result.stderr)[1]) >= 3
    summary_count = sum(request.is_summary for request in upstream.requests)

    assert (
        "Still here."
        in run_isolated_command(project, *command, *resume_arguments, "Still there?", **env).stdout
    )
    assert sum(request.is_summary for request in upstream.requests) <= summary_count + 1
    turns = get_turn_requests(upstream)
    # Up to 2 other requests generate titles. More would mean that the agent CLI itself compacted.
    assert sum(request.status == 200 for request in upstream.requests) <= len(turns) + summary_count + 2
    assert len(turns) == READ_COUNT + 2
    for request in turns:
        assert RULE in request.text
        assert request.text.count(INSTRUCTIONS) == 1
        assert not [name for name in request.headers if name.startswith("compactd")]
    assert RECORD_TITLE in turns[-1].text
    assert "Still there?" in turns[-1].text
    assert any(re.search(r"==> \S*part-\d+\.txt \(lines 1-", request.text) for request in turns)


@pytest.mark.parametrize(
    ("agent", "api"),
    [
        *((name, "openai") for name in AGENT_USAGE),
        ("pi", "anthropic"),
        ("opencode", "anthropic"),
        ("codex", "responses"),
    ],
)
def test_run_sends_no_agent_credentials_to_explicit_upstream(agent, api, project_directory):
    credentials_env = {"ANTHROPIC_API_KEY": "own-key", "OPENAI_API_KEY": "own-key"}
    with FakeUpstream(api, window=WINDOW_TOKENS) as upstream:
        options = ["--upstream", upstream.url, "--api", api, "--model", "test-model"]
        assert_task_completes_and_resumes(agent, upstream, project_directory, *options, **credentials_env)
    assert not any({"authorization", "x-api-key"} & set(request.headers) for request in upstream.requests)


@pytest.mark.parametrize(
    ("agent", "api"),
    [
        ("claude", "anthropic"),
        ("codex", "responses"),
        ("pi", "openai"),
        ("pi", "anthropic"),
        ("opencode", "openai"),
    ],
)
def test_run_preserves_agent_endpoint_credentials_and_config(agent, api, project_directory):
    with FakeUpstream(api, window=WINDOW_TOKENS) as upstream:
        config_path = configure_endpoint(agent, upstream, project_directory)
        expected_config = config_path.read_bytes()
        if api == "anthropic":
            # An installed hook must not interfere with `compactd run`.
            run_isolated_command(project_directory, *COMPACTD_COMMAND, "install", agent)
        assert_task_completes_and_resumes(
            agent, upstream, project_directory, COMPACTD_UPSTREAM_KEY="for-another-server"
        )
    assert config_path.read_bytes() == expected_config
    for request in upstream.requests:
        keys = [request.headers.get(name, "") for name in ("authorization", "x-api-key")]
        assert keys in (["Bearer own-key", ""], ["", "own-key"])
        assert request.headers["x-team"] == "ops"


@pytest.mark.parametrize(
    ("agent", "api"),
    [("claude", "anthropic"), ("codex", "responses"), ("pi", "openai"), ("opencode", "openai")],
)
def test_run_handles_recall_calls_transparently_to_agent(agent, api, project_directory):
    write_file(
        project_directory / "part-1.txt",
        f"{make_filler_text(700, 1)}\nThe heron nests by gate forty.\n{make_filler_text(700, 2)}",
    )
    recall_call = ("recall_conversation", {"query": "heron nests"})
    *replies, last_read, final_reply = make_read_replies(agent, project_directory, 16)
    replies += [
        ScriptedReply("Let me look.", tool_calls=[recall_call]),
        ScriptedReply("And again.", tool_calls=[recall_call, *last_read.tool_calls]),
        final_reply,
    ]
    with FakeUpstream(api, window=200_000) as upstream:
        set_replies(upstream, iter(replies))
        options = ["--upstream", upstream.url, "--api", api, "--model", "test-model", "--trigger", "22000"]
        stdout = run_isolated_command(
            project_directory, *COMPACTD_COMMAND, "run", agent, *options, "--", *AGENT_USAGE[agent][0], TASK
        ).stdout
    assert "All read." in stdout
    assert all(request.status == 200 for request in upstream.requests if request.body.get("tools"))
    text_before_recall, _, last_prompt = (request.text for request in get_turn_requests(upstream)[-3:])
    assert "gate forty" not in text_before_recall
    assert last_prompt.count("gate forty") == 2
    assert last_prompt.count("Let me look.") == 1


def test_run_forwards_claude_subscription_token(project_directory):
    with FakeUpstream("anthropic") as upstream:
        set_replies(upstream, iter([ScriptedReply("Hello.")]))
        login_env = {"ANTHROPIC_BASE_URL": upstream.url, "CLAUDE_CODE_OAUTH_TOKEN": "sk-ant-oat01-dummy"}
        result = run_isolated_command(
            project_directory, *COMPACTD_COMMAND, "run", "claude", "--", "--print", "Hi.", **login_env
        )
        assert result.stdout == "Hello.\n"
    headers = upstream.requests[-1].headers
    assert headers["authorization"] == "Bearer sk-ant-oat01-dummy"
    assert "x-api-key" not in headers
    assert "oauth-" in headers["anthropic-beta"]
    assert headers["user-agent"].startswith("claude-cli/")


def test_run_forwards_chatgpt_token_and_preserves_codex_provider_name(project_directory):
    home = ensure_agent_home(project_directory) / ".codex"
    claims = {"https://api.openai.com/auth": {"chatgpt_account_id": "account-1", "chatgpt_plan_type": "plus"}}
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "dummy", "account_id": "account-1"}
    write_file(home / "auth.json", {"tokens": tokens, "last_refresh": datetime.now(UTC).isoformat()})
    with FakeUpstream("responses", window=WINDOW_TOKENS) as upstream:
        upstream.api.validate_request = allow_private_fields(upstream.api.validate_request)
        user_config = f'model = "test-model"\nopenai_base_url = "{upstream.url}"\n'
        write_file(home / "config.toml", user_config + (home / "config.toml").read_text())
        assert_task_completes_and_resumes("codex", upstream, project_directory, OPENAI_PROJECT="project-1")
    for request in upstream.requests:
        header_values = [
            request.headers[name] for name in ("authorization", "chatgpt-account-id", "openai-project")
        ]
        assert header_values == [f"Bearer {token}", "account-1", "project-1"]
    assert "/v1/responses" not in upstream.probe_paths
    (log_path,) = home.glob("sessions/**/*.jsonl")
    assert '"model_provider":"openai"' in log_path.read_text()


def allow_private_fields(validate_request):
    """Wrap `validate_request` to accept a Codex field that OpenAI accepts but the public API omits."""

    def validate_public_fields(request):
        for item in request.body["input"]:
            item.pop("internal_chat_message_metadata_passthrough", None)
        validate_request(request)

    return validate_public_fields


def run_manual_compaction(agent, upstream, project, instructions=""):
    if agent == "claude":
        run_claude(upstream.url, project, "--continue", f"/compact {instructions}".strip())
        return
    command = [f"{AGENTS_BIN}/pi", "--mode", "rpc", "--continue"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with create_agent_env(project) as env, subprocess.Popen(command, cwd=project, env=env, **pipes) as pi:
        print(json.dumps({"type": "compact", "customInstructions": instructions}), file=pi.stdin, flush=True)
        response = next(event for event in map(json.loads, pi.stdout) if event["type"] == "response")
        assert response["success"], response


def install_agent_hook(agent, upstream, project):
    """Install the hook for `agent`, and return a function that sends it a prompt without a gateway."""
    run_isolated_command(project, *COMPACTD_COMMAND, "install", agent)
    if agent == "claude":
        model_env = {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": "60000", "ANTHROPIC_MODEL": "test-model"}
        return lambda *arguments: run_claude(upstream.url, project, *arguments, **model_env)
    configure_endpoint(agent, upstream, project)
    return lambda *arguments: run_isolated_command(project, f"{AGENTS_BIN}/pi", "--print", *arguments).stdout


@pytest.mark.parametrize("agent", ["claude", "pi"])
def test_hook_compacts_without_llm_and_provides_recall_tool(agent, project_directory):
    write_file(
        project_directory / "part-1.txt",
        f"{make_filler_text(700, 1)}\nThe heron nests by gate forty.\n{make_filler_text(700, 2)}",
    )
    tool = {"claude": "mcp__compactd__recall_conversation", "pi": "recall_conversation"}[agent]
    later_rule = "Always write dates as YYYY-MM-DD."
    with FakeUpstream("anthropic") as upstream:
        recall_replies = [
            ScriptedReply(tool_calls=[(tool, {"query": "heron nests"})]),
            ScriptedReply("Found."),
        ]
        set_replies(
            upstream,
            iter(
                [
                    *make_read_replies(agent, project_directory),
                    *make_read_replies(agent, project_directory)[2:],
                    *recall_replies,
                ]
            ),
        )
        send_prompt = install_agent_hook(agent, upstream, project_directory)
        assert (
            send_prompt(TASK) == send_prompt("--continue", f"{later_rule} Read them again.") == "All read.\n"
        )
        assert send_prompt("--continue", "Where is the bird?") == "Found.\n"

    turns = get_turn_requests(upstream)
    assert len(turns) == sum(request.status == 200 for request in upstream.requests)
    records = {
        request.text.partition(RECORD_TITLE)[2].partition("End of record.")[0] for request in turns
    } - {""}
    assert len(records) >= 3
    assert all(RULE in request.text and INSTRUCTIONS in request.text for request in turns)
    last_prompt = turns[-1].text
    assert last_prompt.count(RECORD_TITLE) == 1
    assert count_user_quotes(RULE, last_prompt) == count_user_quotes(later_rule, last_prompt) == 1
    assert "according to an earlier summary" not in last_prompt
    assert "heron nests" not in turns[-2].text
    assert "gate forty" in last_prompt
    # The record ends where the retained messages start, so the latest reply appears exactly once.
    assert all(turns[index + 1].text.count(f"Now part {index}.") == 1 for index in range(READ_COUNT))


@pytest.mark.parametrize("agent", ["claude", "pi"])
def test_hook_forwards_instructions_to_agent_summary_and_appends_record(agent, project_directory):
    with FakeUpstream("anthropic") as upstream:
        set_replies(upstream, iter([*make_read_replies(agent, project_directory, 5), ScriptedReply("Yes.")]))
        send_prompt = install_agent_hook(agent, upstream, project_directory)
        send_prompt(TASK)
        run_manual_compaction(agent, upstream, project_directory, "Stress the file names.")
        assert "Stress the file names." in upstream.requests[-1].text
        send_prompt("--continue", "Still there?")
    last_prompt = upstream.requests[-1].text
    assert count_user_quotes(RULE, last_prompt) == 1
    assert re.search("parts are being read|the program's summary", last_prompt)


@pytest.mark.parametrize("agent", ["claude", "pi"])
def test_hook_falls_back_to_agent_compaction_when_compactd_is_missing(agent, project_directory):
    with FakeUpstream("anthropic") as upstream:
        set_replies(upstream, iter([*make_read_replies(agent, project_directory, 5), ScriptedReply("Yes.")]))
        send_prompt = install_agent_hook(agent, upstream, project_directory)
        for script in ensure_agent_home(project_directory).glob(".*/**/compactd/**/*.js"):
            script.write_text(
                script.read_text().replace(COMPACTD_COMMAND[0], str(project_directory / "no-python"))
            )
        send_prompt(TASK)
        run_manual_compaction(agent, upstream, project_directory)
        send_prompt("--continue", "Still there?")
    last_prompt = upstream.requests[-1].text
    assert RECORD_TITLE not in last_prompt
    assert re.search("parts are being read|the program's summary", last_prompt)
