"""Tests that a stored version 1 block remains usable. Never regenerate `block-v1.json`."""

import json
from pathlib import Path

from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import ON_DEMAND_BETA, start_gateway
from tests.support.messages import make_assistant_message, make_user_message

BLOCK = json.loads((Path(__file__).parent / "block-v1.json").read_text(encoding="utf-8"))


def test_gateway_verifies_renders_and_recompacts_version_1_block(compactd_home):
    compactd_home.mkdir()
    (compactd_home / "signing.key").write_bytes(
        b"\xef\xbb\xbfthe-key-that-signed-block-v1-0123456789\r\n\r\n"
    )
    env = {"COMPACTD_HOME": compactd_home, "COMPACTD_SIGNING_KEYS": None}
    body = {
        "model": "m",
        "max_tokens": 2000,
        "messages": [make_assistant_message(BLOCK), make_user_message("Go on.")],
    }
    with FakeUpstream("openai") as upstream, start_gateway(upstream, env=env) as gateway:
        assert gateway.post(body, ON_DEMAND_BETA).status_code == 200
        assert BLOCK["content"] in upstream.requests[0].text
        assert [tool["function"]["name"] for tool in upstream.requests[0].body["tools"]] == ["convert"]
        response = gateway.post({**body, "compaction": {"type": "summarize"}}, ON_DEMAND_BETA)
        (block,) = response.json()["content"]
    assert "User: Never use tabs. 운영 서버는 건드리지 마세요." in block["content"]
    assert "src/app.py" in block["content"]
