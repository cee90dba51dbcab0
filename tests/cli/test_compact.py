"""Tests for `compactd compact`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import compactd
from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError, ScriptedReply
from tests.support.gateway import ON_DEMAND_BETA, SIGNING_KEY, start_gateway
from tests.support.messages import make_assistant_message, make_dialogue, make_tool_result, make_user_message
from tests.support.processes import run_compactd

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "agent-conversation.json"
BODY = {"model": "test-model", "max_tokens": 500, "system": "Be brief.", "messages": make_dialogue(30, 200)}


def run_compact_command(*arguments, stdin=None, exit_code=0):
    result = run_compactd("compact", *arguments, stdin=json.dumps(stdin))
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def test_compact_prints_deterministic_summary_without_signing_key(compactd_home):
    result = run_compact_command(EXAMPLE_PATH)
    assert "Never edit anything under migrations/" in result.stdout
    assert "same reminder twice" in result.stdout
    assert "tokens before" in result.stderr
    assert not compactd_home.exists()
    # A new interpreter has a different hash seed. The output must not depend on set order.
    second_output = subprocess.check_output(
        [sys.executable, "-m", "compactd", "compact", EXAMPLE_PATH], encoding="utf-8"
    )
    assert second_output == result.stdout
    assert len(run_compact_command(EXAMPLE_PATH, "--budget", 300).stdout) < 300 * 4.5


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_compact_json_outputs_valid_request(api):
    body = json.loads(run_compact_command("-", "--json", stdin=BODY).stdout)
    assert body["messages"][1:] == BODY["messages"][-4:]
    assert body["system"] == "Be brief."
    assert body["messages"][0]["role"] == "user"
    assert "question-28" not in str(body["messages"][0])
    with FakeUpstream(api) as upstream, start_gateway(upstream) as gateway:
        assert (
            gateway.post({**body, "messages": [*body["messages"], make_user_message("Go on.")]}).status_code
            == 200
        )


def test_compact_signs_output_that_gateway_accepts_with_same_key(monkeypatch):
    monkeypatch.setenv("COMPACTD_SIGNING_KEYS", SIGNING_KEY)
    body = json.loads(run_compact_command(EXAMPLE_PATH, "--signed").stdout)
    assert body["messages"][0]["content"][0]["type"] == "compaction"
    with FakeUpstream("anthropic") as upstream, start_gateway(upstream) as gateway:
        next_body = {**body, "messages": [*body["messages"], make_user_message("Go on.")]}
        assert gateway.post(next_body, ON_DEMAND_BETA).status_code == 200


def test_compact_never_overwrites_input_file(tmp_path):
    source = tmp_path / "대화 1.json"
    link = tmp_path / "link.json"
    target = tmp_path / "out.json"
    source.write_text(json.dumps(BODY))
    link.symlink_to(source)
    for output in (source, link):
        assert "is the input file" in run_compact_command(source, "-o", output, exit_code=2).stderr
    assert run_compact_command(source, "-o", target).stdout == ""
    assert json.loads(source.read_text()) == BODY
    assert len(json.loads(target.read_text())["messages"]) == 5
    assert (
        "Cannot write" in run_compact_command(source, "-o", tmp_path / "no" / "out.json", exit_code=2).stderr
    )


def test_compact_reports_invalid_input():
    assert "Cannot read" in run_compact_command("missing.json", exit_code=2).stderr
    assert (
        "messages.0.content.0.text.text"
        in run_compact_command("-", stdin=[make_user_message({"type": "text"})], exit_code=2).stderr
    )
    assert (
        "nothing to summarize"
        in run_compact_command("-", stdin={"messages": [make_user_message(" ")]}, exit_code=2).stderr
    )
    assert (
        "--upstream"
        in run_compact_command("-", "--instructions", "Be brief.", stdin=BODY, exit_code=2).stderr
    )
    assert "--budget" in run_compact_command("-", "--budget", 0, stdin=BODY, exit_code=2).stderr


def test_compact_emits_no_terminal_control_characters():
    messages = [
        make_user_message("Hello \x1b]0;title\x07 and \x9b2J."),
        make_assistant_message("Hi."),
        make_user_message("Again \x9b2J."),
        make_assistant_message("Hi."),
    ]
    json_output = run_compact_command("-", "--json", "--keep-turns", 1, stdin=messages).stdout
    assert not set(run_compact_command("-", stdin=messages).stdout + json_output) & set("\x1b\x07\x9b")
    assert json.loads(json_output)["messages"][1] == messages[2]


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_compact_generates_llm_summary_in_multiple_passes(api, monkeypatch):
    monkeypatch.setenv("COMPACTD_UPSTREAM_KEY", "operator-key")
    with FakeUpstream(api, window=4000) as upstream:
        result = run_compact_command("-", "--upstream", upstream.url, "--api", api, stdin=BODY)
        assert result.stdout.startswith("Summary so far.")
        assert "question-29" in result.stdout
        assert result.stderr.count("% done") == len(upstream.requests) > 1
        assert upstream.requests[0].headers["authorization"] == "Bearer operator-key"


def test_compact_fails_without_output_on_upstream_error():
    with FakeUpstream("openai") as upstream:
        for reply in (
            ScriptedReply("Half", stop_reason="max_tokens"),
            ScriptedError(500),
            RawResponse(302, "", headers={"location": upstream.url}),
        ):
            upstream.queue_replies(reply)
            assert run_compact_command("-", "--upstream", upstream.url, stdin=BODY, exit_code=2).stdout == ""
        assert (
            "--model"
            in run_compact_command(
                "-", "--upstream", upstream.url, stdin=make_dialogue(2), exit_code=2
            ).stderr
        )
    with pytest.raises(compactd.CompactdError, match="connection"):
        compactd.compact(BODY, upstream=upstream.url)


def test_compact_json_repairs_and_reports_orphaned_tool_result():
    result = run_compact_command(
        "-",
        "--json",
        stdin=[
            *make_dialogue(3, 50),
            make_user_message(make_tool_result("gone")),
            make_assistant_message("Ok"),
        ],
    )
    assert "converted this result to text, since it has no matching call" in result.stderr
    assert run_compactd("check", "-", stdin=result.stdout).returncode == 0
