"""Tests for file handling in the inspector commands, and for `show`, `mask` and `schema`."""

import base64
import json
import os
import random
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from tests.formats.logs import CLAUDE_CODE, encode_event_stream, encode_jsonl, make_tool_result, make_tool_use
from tests.formats.variants import FILE_ENCODERS
from tests.inspector.samples import (
    ANTHROPIC_BLOCK,
    API_KEY,
    COMPACTD_BLOCK,
    EXAMPLE_PATH,
    SAMPLE_TEXTS,
    THINKING_BLOCK,
    UNSIGNED_BLOCK,
    make_assistant_message,
    make_request_body,
    make_snapshot,
    make_user_message,
)

PAYLOAD = base64.b64encode(random.Random(1).randbytes(600)).decode()
ESCAPES = "\x1b]0;title\x07\x1b[31m\x9b2J\u202e[bold red]markup[/]\r"
COMMANDS = (["show"], ["check"], ["fix"], ["mask"], ["diff", EXAMPLE_PATH])


@pytest.mark.parametrize("file_format", SAMPLE_TEXTS)
def test_commands_accept_every_format_in_utf8_and_utf16(cli_runner, file_format):
    for command in COMMANDS:
        expected = cli_runner(*command, SAMPLE_TEXTS[file_format].encode())
        assert expected.exit_code == 0
        assert cli_runner(*command, FILE_ENCODERS["UTF-16"](SAMPLE_TEXTS[file_format])) == expected


@pytest.mark.parametrize("command", [*COMMANDS, ["inspect"]], ids=lambda command: command[0])
def test_commands_report_name_line_and_column_of_unreadable_file(cli_runner, command):
    result = cli_runner(*command, b'{\n"messages": [,]}')
    assert (result.exit_code, result.stdout) == (2, "")
    assert "대화 0.json: Invalid JSON at line 2, column 14" in result.stderr


def test_show_accepts_and_reports_truncated_log(cli_runner):
    result = cli_runner("show", (encode_jsonl(CLAUDE_CODE) + '{"type": "us').encode())
    assert "4 messages" in result.stdout
    assert "Truncated" in result.stderr


def test_show_splits_timeline_at_compaction_block(cli_runner):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PAYLOAD}}
    file = make_request_body(
        make_user_message("Long ago " * 999),
        make_assistant_message(UNSIGNED_BLOCK),
        make_user_message("Look", image),
        make_assistant_message(make_tool_use("a")),
        make_user_message(make_tool_result("a")),
    )
    output = cli_runner("show", file).stdout
    expected_labels = [
        "Replaced by",
        "Long ago",
        "Summary, unsigned",
        "Tail",
        "Look · (image/png)",
        "Context window usage",
        "media",
        "Tools by token count",
    ]
    assert sorted(expected_labels, key=output.index) == expected_labels
    assert int(output.partition("about ")[2].split()[0]) < 500


def make_body_with_escapes():
    tool_call = {**make_tool_use("a"), "name": ESCAPES}
    return make_request_body(
        make_user_message(f"Never do this {ESCAPES}"),
        make_assistant_message({**ANTHROPIC_BLOCK, ESCAPES: 1}, tool_call),
        model=ESCAPES,
    )


@pytest.mark.parametrize("command", ["show", "check", "fix", "mask", "diff"])
def test_commands_escape_control_characters_in_piped_output(cli_runner, command):
    extra_files = [[make_user_message("Hi")]] if command == "diff" else []
    result = cli_runner(command, make_body_with_escapes(), *extra_files)
    assert "[bold red]markup[/]" in result.stdout
    assert not set(result.stdout + result.stderr) & set("\x1b\x07\x9b\u202e\r")


def test_show_emits_only_compactd_escape_sequences_to_terminal():
    reader_fd, terminal_fd = pytest.importorskip("pty").openpty()
    command = [sys.executable, "-c", "from compactd.cli import main; main()", "show", "-"]
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", "COLUMNS": "200"}
    subprocess.run(
        command, input=json.dumps(make_body_with_escapes()).encode(), stdout=terminal_fd, env=env, check=True
    )
    output = os.read(reader_fd, 65536).decode()
    os.close(reader_fd)
    os.close(terminal_fd)
    assert "\x1b[1m" in output
    assert "\x1b]" not in output
    assert "[bold red]markup[/]" in output


def test_mask_redacts_opaque_values_and_secrets_and_preserves_text(cli_runner):
    wrapped_payload = "\n".join(PAYLOAD[offset : offset + 76] for offset in range(0, len(PAYLOAD), 76))
    arguments = {
        "password": "hunter2",
        "signature": "def total(self)",
        "path": "/".join(["Some/long/path"] * 12),
    }
    file = make_request_body(
        make_assistant_message({**ANTHROPIC_BLOCK, "content": f"The user gave {API_KEY} for app.py."}),
        make_user_message(
            {"type": "document", "source": {"type": "base64", "data": "c2hvcnQ="}},
            f"data:image/png;base64,{PAYLOAD[:40]}",
        ),
        make_assistant_message(
            THINKING_BLOCK,
            {"type": "redacted_thinking", "data": "RW5jcnlwdGVk"},
            {**make_tool_use("a"), "input": arguments},
        ),
        make_user_message(
            {
                **make_tool_result("a"),
                "content": f"{wrapped_payload}\n\n{PAYLOAD} {json.dumps(COMPACTD_BLOCK)}",
            }
        ),
        mcp_servers=[{"name": "jira", "authorization_token": "opensesame"}],
    )
    mask_result = cli_runner("mask", file)
    secrets = [
        ANTHROPIC_BLOCK["signature"],
        ANTHROPIC_BLOCK["encrypted_content"],
        THINKING_BLOCK["signature"],
        COMPACTD_BLOCK["signature"],
        API_KEY,
    ]
    secrets += ["c2hvcnQ=", "RW5jcnlwdGVk", "hunter2", "opensesame", PAYLOAD[:20], PAYLOAD[-20:]]
    assert [secret for secret in secrets if secret in mask_result.stdout] == []
    assert all(
        text in mask_result.stdout
        for text in ("The user gave", "for app.py.", "def total(self)", arguments["path"])
    )
    assert cli_runner("mask", mask_result.stdout_json).stdout_json == mask_result.stdout_json


@pytest.mark.parametrize(
    "value",
    [
        {"token": "sesame"},
        {"env": {"GITHUB_TOKEN": "sesame", "DB_PASS": "sesame"}},
        {"api_keys": ["sesame"], "passphrase": "sesame", "password": 770077},
        {"sk-ant-api03-sesame" + "A1b2" * 5: True},
        json.dumps({"password": 'open " sesame'}),
        json.dumps(json.dumps({"client_secret": "sesame"})),
        "client = Client(api_key='sesame')",
        "My password: sesame7",
        'curl -H "x-api-key: sesame7" https://example.com/?access_token=sesame7&page=2',
        "mysql --password sesame7",
        "export DB_PASSWORD=sesame COMPACTD_SIGNING_KEYS=sesame",
        "Cookie: theme=dark; sid=sesame",
        {"env": [{"name": "DB_PASSWORD", "value": "sesame"}]},
        ["deploy", "--password", "open sesame"],
        ["mysql", "-u", "root", "-psesame", "app"],
        {"auth": "Zq81sesame02x"},
    ],
)
def test_mask_redacts_secret_identified_by_name(cli_runner, value):
    mask_result = cli_runner(
        "mask", [make_assistant_message({**make_tool_use("a"), "input": {"value": value}})]
    )
    assert mask_result.exit_code == 0
    assert "sesame" not in mask_result.stdout
    assert "770077" not in mask_result.stdout
    assert cli_runner("mask", mask_result.stdout_json).stdout_json == mask_result.stdout_json


def test_mask_reports_redaction_counts(cli_runner):
    mask_result = cli_runner(
        "mask",
        [make_assistant_message(COMPACTD_BLOCK), make_user_message("password: sesame\ntoken: sesame7")],
    )
    assert "Masked 2 secrets and 1 opaque value." in mask_result.stderr
    assert "Masked 0 secrets and 0 opaque values." in cli_runner("mask", mask_result.stdout_json).stderr


def test_mask_preserves_text_after_cookie(cli_runner):
    assert "gives a 401" in cli_runner("mask", [make_user_message("Cookie: sid=sesame gives a 401")]).stdout


def test_mask_preserves_code_and_schemas_that_mention_secrets(cli_runner):
    code = """def login(password: str, token=None): return post(token=token, secret=secrets[10])
    password = input("Password: ") or read("x"); bypass = "yes"; TOKEN=$TOKEN; max_tokens=100000"""
    schema = {"type": "object", "properties": {"password": {"type": "string"}}, "required": ["password"]}
    file = make_request_body(make_user_message(code), tools=[{"name": "login", "input_schema": schema}])
    assert cli_runner("mask", file).stdout_json == file


def test_mask_redacts_credential_split_across_stream_deltas(cli_runner):
    deltas = [
        {"type": "text_delta", "text": API_KEY[offset : offset + 9]} for offset in range(0, len(API_KEY), 9)
    ]
    events = [
        {"type": "message_start", "message": {"type": "message", "role": "assistant", "usage": {}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
    ]
    assert "A1b2" not in cli_runner("mask", encode_event_stream(events).encode()).stdout


@pytest.mark.parametrize(
    ("name", "valid_values", "invalid_values"),
    [
        (
            "block",
            [COMPACTD_BLOCK, ANTHROPIC_BLOCK, {**UNSIGNED_BLOCK, "content": None}],
            [{**COMPACTD_BLOCK, "text": None}, {**COMPACTD_BLOCK, "content": ""}, {}],
        ),
        (
            "snapshot",
            [
                make_snapshot(COMPACTD_BLOCK, make_user_message("Hi")),
                {**make_snapshot(None), "added_later": 1},
            ],
            [
                make_snapshot({**COMPACTD_BLOCK, "text": None}),
                make_snapshot(None, {"role": "robot"}),
                {"compaction_block": None},
            ],
        ),
    ],
)
def test_schema_accepts_valid_and_rejects_invalid_values(cli_runner, name, valid_values, invalid_values):
    schema = cli_runner("schema", name).stdout_json
    assert schema["$schema"] == Draft202012Validator.META_SCHEMA["$id"]
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    assert all(map(validator.is_valid, valid_values))
    assert not any(map(validator.is_valid, invalid_values))
