"""Tests for the gateway's authentication, key management, redaction and startup validation."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.fake_upstream import FakeUpstream, RawResponse, ScriptedError
from tests.support.gateway import ON_DEMAND_BETA, SIGNING_KEY, start_gateway, wait_until
from tests.support.messages import make_assistant_message, make_dialogue, make_user_message
from tests.support.processes import run_compactd

MESSAGE_BODY = {"model": "test-model", "max_tokens": 500, "messages": [make_user_message("Hi")]}
COMPACTION_BODY = {**MESSAGE_BODY, "messages": make_dialogue(2), "compaction": {"type": "summarize"}}


def get_startup_error(*arguments, **env):
    result = run_compactd("serve", *arguments, env={**os.environ, **env})
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr


def test_gateway_requires_api_key_except_on_healthz_and_does_not_forward_key():
    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, env={"COMPACTD_API_KEYS": "first, second"}) as gateway,
    ):
        assert gateway.http.get("/healthz").status_code == 200
        for path in ("/v1/models", "/metrics", "/unknown"):
            assert gateway.http.get(path).json()["error"]["type"] == "authentication_error"
        assert gateway.post(MESSAGE_BODY, x_api_key="third").status_code == 401
        assert gateway.post(MESSAGE_BODY, x_api_key="first").status_code == 200
        assert gateway.post(MESSAGE_BODY, authorization="Bearer second").status_code == 200
        assert not any(
            api_key in str(request.headers)
            for request in upstream.requests
            for api_key in ("first", "second")
        )


def test_gateway_replaces_client_key_with_upstream_key():
    with (
        FakeUpstream("anthropic") as upstream,
        start_gateway(upstream, env={"COMPACTD_UPSTREAM_KEY": "operator-key"}) as gateway,
    ):
        gateway.client.messages.create(**MESSAGE_BODY)
        assert "operator-key" in str(upstream.requests[0].headers)
        assert "caller-key" not in str(upstream.requests[0].headers)


def test_serve_rejects_public_host_with_upstream_key_and_no_api_keys():
    assert "COMPACTD_API_KEYS" in get_startup_error(
        "--host", "0.0.0.0", "--port", "0", COMPACTD_UPSTREAM_KEY="k"
    )


def test_browser_guard_rejects_cross_origin_requests():
    with start_gateway(None, "--allow-host", "llm.example.com") as gateway:
        assert gateway.url.startswith("http://127.0.0.1:")
        assert f'base_url="{gateway.url}"' in gateway.log
        for headers in (
            {"host": "attacker.example"},
            {"host": "localhost.attacker.example"},
            {"origin": "https://attacker.example"},
            {"origin": "http://127.0.0.1:1"},
            {"origin": "null"},
            {"sec_fetch_site": "cross-site"},
        ):
            assert gateway.post(COMPACTION_BODY, ON_DEMAND_BETA, **headers).status_code == 403
        assert gateway.post(COMPACTION_BODY, ON_DEMAND_BETA, content_type="text/plain").status_code == 415
        for host in ("LLM.example.com", "localhost:8787", "[::1]:8787"):
            assert gateway.post(COMPACTION_BODY, ON_DEMAND_BETA, host=host).status_code == 200


def test_gateway_accepts_client_headers_and_rejects_unknown_routes():
    with FakeUpstream("anthropic") as upstream, start_gateway(upstream) as gateway:
        for version_headers in (
            [],
            [("anthropic-version", "2023-06-01")],
            [("anthropic-version", "2026-10-21")],
        ):
            headers = [
                *version_headers,
                ("anthropic-beta", "other, more"),
                ("anthropic-beta", ON_DEMAND_BETA),
                ("x-api-key", "k"),
            ]
            assert (
                gateway.http.post("/v1/messages?beta=true", json=COMPACTION_BODY, headers=headers).status_code
                == 200
            )
            assert upstream.requests[-1].headers["anthropic-beta"] == "other,more"
        assert (
            gateway.http.post("/v1/v1/messages", json=MESSAGE_BODY).json()["error"]["type"]
            == "not_found_error"
        )
        assert gateway.http.get("/v1/messages").json()["error"]["type"] == "not_found_error"


def test_gateway_omits_secrets_and_conversation_text_from_logs_and_errors():
    with FakeUpstream("openai") as upstream, start_gateway(upstream) as gateway:
        sensitive_body = {**COMPACTION_BODY, "messages": [make_user_message("Rosebud was the sled.")]}
        block = gateway.post(sensitive_body, ON_DEMAND_BETA, x_api_key="caller-key").json()["content"][0]
        upstream.queue_replies(ScriptedError(400, "Bad input 'Rosebud was the sled.' for key caller-key"))
        error_responses = [
            gateway.post(sensitive_body, ON_DEMAND_BETA, x_api_key="caller-key"),
            gateway.post(
                {**MESSAGE_BODY, "messages": [make_assistant_message({**block, "content": "Rosebud"})]},
                ON_DEMAND_BETA,
            ),
            gateway.post({**MESSAGE_BODY, "messages": [{"role": "Rosebud", "content": "x"}]}),
            gateway.http.get("/Rosebud?key=caller-key"),
        ]
        request_ids = [response.headers["request-id"] for response in error_responses]
        wait_until(lambda: all(gateway.log.count(request_id) == 1 for request_id in request_ids))
        output = gateway.log + "".join(response.text for response in error_responses[1:])
        assert "Rosebud was the sled." in error_responses[0].text
        assert "caller-key" not in error_responses[0].text
        assert not any(
            secret in output for secret in ("Rosebud", "caller-key", SIGNING_KEY, block["signature"][-30:])
        )


def test_gateway_ignores_upstream_redirects_and_cookies():
    with (
        FakeUpstream("openai") as upstream,
        FakeUpstream("openai") as redirect_target,
        start_gateway(upstream) as gateway,
    ):
        upstream.queue_replies(
            RawResponse(
                307,
                "",
                headers={"location": f"{redirect_target.url}/chat/completions", "set-cookie": "who=first"},
            )
        )
        response = gateway.post(MESSAGE_BODY)
        assert (response.status_code, response.headers["x-should-retry"], redirect_target.requests) == (
            502,
            "false",
            [],
        )
        gateway.post(MESSAGE_BODY)
        assert "cookie" not in upstream.requests[-1].headers


def test_gateway_accepts_signed_block_after_restart_key_rotation_and_upstream_change():
    new_signing_key = "another-signing-key-for-tests-0123456789"
    with start_gateway() as gateway:
        content = gateway.post(COMPACTION_BODY, ON_DEMAND_BETA).json()["content"]
        continuation_body = {
            **MESSAGE_BODY,
            "messages": [make_assistant_message(*content), make_user_message("Go on.")],
        }
    with (
        FakeUpstream("openai") as upstream,
        start_gateway(upstream, env={"COMPACTD_SIGNING_KEYS": f"{new_signing_key},{SIGNING_KEY}"}) as gateway,
    ):
        assert gateway.post(continuation_body, ON_DEMAND_BETA).status_code == 200
        response = gateway.post({**continuation_body, "compaction": {"type": "summarize"}}, ON_DEMAND_BETA)
        rotated_content = response.json()["content"]
    with (
        FakeUpstream("anthropic") as upstream,
        start_gateway(upstream, env={"COMPACTD_SIGNING_KEYS": new_signing_key}) as gateway,
    ):
        assert (
            gateway.post(
                {**MESSAGE_BODY, "messages": [make_assistant_message(*rotated_content)]}, ON_DEMAND_BETA
            ).status_code
            == 200
        )
        assert "compaction_signature_invalid" in gateway.post(continuation_body, ON_DEMAND_BETA).text


def test_gateway_creates_one_private_signing_key_under_concurrent_startup(compactd_home):
    env = {"COMPACTD_HOME": compactd_home, "COMPACTD_SIGNING_KEYS": None}
    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        gateways = list(pool.map(lambda _: stack.enter_context(start_gateway(env=env)), range(3)))
        responses = [gateway.post(COMPACTION_BODY, ON_DEMAND_BETA) for gateway in gateways]
        assert len({json.dumps(response.json()["content"]) for response in responses}) == 1
    (key_file,) = compactd_home.iterdir()
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(compactd_home.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("arguments", "env", "expected_name"),
    [
        (["--budget", "1"], {}, "--budget"),
        (["--api", "gemini"], {}, "--api"),
        (["--upstream", "localhost:11434"], {}, "--upstream"),
        (["--upstream", "http://me:hunter2@localhost/v1"], {}, "COMPACTD_UPSTREAM_KEY"),
        (["--auto", "--store", "mysql://me:hunter2@localhost/db"], {}, "--store"),
        ([], {"COMPACTD_WINDOW": "large"}, "COMPACTD_WINDOW"),
        ([], {"COMPACTD_AHEAD": "perhaps"}, "COMPACTD_AHEAD"),
        ([], {"COMPACTD_SIGNING_KEYS": "hunter2"}, "COMPACTD_SIGNING_KEYS"),
        ([], {"COMPACTD_API_KEYS": " , "}, "COMPACTD_API_KEYS"),
    ],
)
def test_serve_names_invalid_setting_in_error(arguments, env, expected_name):
    message = get_startup_error("--port", "0", *arguments, **env)
    assert expected_name in message
    assert "hunter2" not in message


def test_serve_names_port_option_when_port_is_in_use():
    with start_gateway() as gateway:
        assert "--port" in get_startup_error("--port", gateway.url.rpartition(":")[2])


def test_serve_reads_options_from_environment_variables():
    with FakeUpstream("anthropic") as upstream:
        env = {"COMPACTD_UPSTREAM": upstream.url, "COMPACTD_API": "Anthropic", "COMPACTD_MODEL": "lost"}
        with start_gateway(None, "--model", "chosen", env=env) as gateway:
            gateway.client.messages.create(**MESSAGE_BODY)
        assert upstream.requests[0].body["model"] == "chosen"
