"""Bedrock and Vertex clients against loopback fakes. Explicit fake credentials prevent credential lookup."""

import base64
import json
import struct
import zlib

import pytest
from aiohttp import web

import compactd
from tests.sdk.support import MODEL, ON_DEMAND_BETA, get_compaction_block, make_filler_text
from tests.support.fake_common import RecordedRequest
from tests.support.fake_upstream import FakeUpstream, ScriptedReply

AWS_CREDENTIALS = {"aws_access_key": "AKIDEXAMPLE", "aws_secret_key": "made-up", "aws_region": "us-east-1"}
GOOGLE_CREDENTIALS = {"access_token": "made-up", "project_id": "a-project", "region": "us-east5"}
VERTEX_MODELS_PATH = "/projects/a-project/locations/us-east5/publishers/anthropic/models"


def encode_aws_frame(event):
    header_values = {
        b":message-type": b"event",
        b":event-type": b"chunk",
        b":content-type": b"application/json",
    }
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in header_values.items()
    )
    payload = json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return frame + struct.pack(">I", zlib.crc32(frame))


class FakeCloudUpstream(FakeUpstream):
    """A strict fake Messages API served under a cloud platform's URL paths."""

    def __init__(self):
        super().__init__("anthropic")
        self.paths = []

    async def _handle_request(self, http_request):
        raw_body = await http_request.read()
        self.paths.append(http_request.path)
        if "count-tokens" in http_request.path:
            return web.json_response({self.token_count_key: 77})
        body = json.loads(raw_body)
        headers = {name.lower(): value for name, value in http_request.headers.items()}
        assert body.pop("anthropic_version")
        assert "model" not in body
        self.translate_request(http_request, body, headers)
        request = RecordedRequest(
            {**body, "model": MODEL}, raw_body, {**headers, "anthropic-version": "2026-10-21"}
        )
        return await self._generate_response(http_request, self.api, request)


class FakeVertex(FakeCloudUpstream):
    client_class_name = "AnthropicVertex"
    credentials = GOOGLE_CREDENTIALS
    token_count_key = "input_tokens"

    def translate_request(self, http_request, body, headers):
        method = "streamRawPredict" if body.get("stream") else "rawPredict"
        assert http_request.path == f"{VERTEX_MODELS_PATH}/{MODEL}:{method}"
        assert headers["authorization"] == "Bearer made-up"


class FakeBedrock(FakeCloudUpstream):
    client_class_name = "AnthropicBedrock"
    credentials = AWS_CREDENTIALS
    token_count_key = "inputTokens"

    def __init__(self):
        pytest.importorskip("boto3")
        super().__init__()
        self.api.stream_content_type = "application/vnd.amazon.eventstream"
        self.api.build_frames = lambda request, reply: map(
            encode_aws_frame, self.api.generate_events(self.api.build_response(request, reply))
        )

    def translate_request(self, http_request, body, headers):
        assert http_request.path in (f"/model/{MODEL}/invoke", f"/model/{MODEL}/invoke-with-response-stream")
        assert headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/")
        headers["anthropic-beta"] = ",".join(body.pop("anthropic_beta", []))
        body["stream"] = http_request.path.endswith("stream")


@pytest.fixture(params=[FakeBedrock, FakeVertex])
def cloud_upstream(request, monkeypatch):
    for name in ("AWS_BEARER_TOKEN_BEDROCK", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with request.param() as server:
        yield server


@pytest.fixture
def cloud_client(cloud_upstream, sdk_factory):
    return compactd.wrap(
        sdk_factory.make_client(
            cloud_upstream.url, cloud_upstream.client_class_name, **cloud_upstream.credentials
        ),
        budget=200,
    )


def test_wrap_streams_summary_and_accepts_block_on_cloud_platform(cloud_upstream, sdk_factory, cloud_client):
    messages = sdk_factory.wrap_in_blocking_proxy(cloud_client).beta.messages
    common_options = {"model": MODEL, "betas": [ON_DEMAND_BETA, "theirs"]}
    history = [{"role": "user", "content": "Hello"}]
    with messages.stream(
        **common_options, max_tokens=500, messages=history, compaction={"type": "summarize"}
    ) as stream:
        summary = stream.get_final_message()
    cloud_upstream.queue_replies(ScriptedReply("One two three"))
    with messages.stream(**common_options, max_tokens=500, messages=[summary.to_param()]) as stream:
        assert stream.get_final_text() == "One two three"
    assert "Summary so far." in cloud_upstream.requests[-1].text
    assert {request.headers["anthropic-beta"] for request in cloud_upstream.requests} == {"theirs"}
    assert messages.count_tokens(**common_options, messages=[summary.to_param()]).input_tokens == 77
    assert len(cloud_upstream.paths) == 3


def test_session_infers_window_from_overflow_on_cloud_platform(cloud_upstream, sdk_factory, cloud_client):
    cloud_upstream.window = 2000
    session = sdk_factory.make_session(cloud_client)
    for number in range(12):
        session.send(make_filler_text(number, 300))
        session.wait()
    assert get_compaction_block(session.messages)
    assert sum(request.status == 400 for request in cloud_upstream.requests) == 1
