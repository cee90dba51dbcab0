"""Tests detection of the upstream implementation, its models and its context window."""

import pytest

from compactd.engine.model.upstream import WindowInfo
from compactd.errors import UpstreamError
from compactd.upstreams.factory import create_upstream
from tests.upstreams.flow_runner import (
    CALLER,
    CHAT_PATH,
    HELLO_BODY,
    create_message,
    make_chat_upstream,
    make_completion,
    make_model_request,
    run_flow,
)

OLLAMA_ROUTES = {
    "/v1/models": {"data": [{"id": "openai/m:latest", "owned_by": "openai"}]},
    "/api/version": {"version": "0.24.0"},
    "/api/ps": {"models": []},
    "/api/chat": {"message": {"content": "Hi"}, "done": True},
}


def make_model_routes(*entries):
    return {"/v1/models": {"data": list(entries)}}


@pytest.mark.parametrize(
    ("routes", "expected_window"),
    [
        (make_model_routes({"id": "other", "max_model_len": 1}, {"id": "m", "max_model_len": 4096}), 4096),
        (make_model_routes({"id": "base", "owned_by": "vllm", "max_model_len": 4096}, {"id": "m"}), 4096),
        (make_model_routes({"id": "m", "context_length": 4096}), 4096),
        (make_model_routes({"id": "other", "context_length": 4096}), None),
        (make_model_routes({"id": "m", "owned_by": "llamacpp", "meta": {"n_ctx_train": 131072}}), None),
        (make_model_routes({"id": "m", "owned_by": "llamacpp", "meta": {"n_ctx": 4096}}), 4096),
        ({"/v1/models": UpstreamError(504, "No answer.")}, None),
        (OLLAMA_ROUTES | {"/api/ps": {"models": [{"name": "M:latest", "context_length": 4096}]}}, 4096),
        (
            OLLAMA_ROUTES
            | {"/api/show": {"model_info": {"general.architecture": "x", "x.context_length": 9}}},
            None,
        ),
    ],
)
def test_window_discovery_returns_effective_context_length(routes, expected_window):
    assert run_flow(make_chat_upstream().fetch_window("m", CALLER), routes).tokens == expected_window


def test_upstream_detection_runs_once_across_requests():
    upstream = make_chat_upstream()
    sent_requests = []
    run_flow(upstream.create_message(make_model_request(HELLO_BODY)), OLLAMA_ROUTES)
    run_flow(upstream.create_message(make_model_request(HELLO_BODY)), OLLAMA_ROUTES, sent_requests)
    assert [request.url for request in sent_requests] == ["http://server.invalid/api/chat"]
    assert sent_requests[0].body["truncate"] is False
    assert sent_requests[0].body["shift"] is False


@pytest.mark.parametrize("error_response", [(401, b""), (503, b""), UpstreamError(502, "Unreachable.")])
def test_upstream_detection_does_not_cache_failure(error_response):
    upstream = make_chat_upstream()
    with pytest.raises(UpstreamError):
        run_flow(
            upstream.create_message(make_model_request(HELLO_BODY)),
            dict.fromkeys([*OLLAMA_ROUTES, CHAT_PATH], error_response),
        )
    message = run_flow(upstream.create_message(make_model_request(HELLO_BODY)), OLLAMA_ROUTES).message
    assert message["content"][0]["text"] == "Hi"


@pytest.mark.parametrize(
    "route_overrides", [{"/api/version": {"version": "0.5.1"}}, {"/api/chat": (404, b"")}]
)
def test_window_discovery_reports_truncation_when_ollama_cannot_disable_truncation(route_overrides):
    routes = OLLAMA_ROUTES | {"/api/show": {"parameters": "stop .\nnum_ctx   8192"}} | route_overrides
    for upstream in (make_chat_upstream(), create_upstream("http://server.invalid", "anthropic")):
        assert run_flow(upstream.fetch_window("m", CALLER), routes) == WindowInfo(8192, "truncates")


def test_create_message_raises_when_ollama_window_is_undiscoverable():
    with pytest.raises(UpstreamError, match="proxy"):
        create_message(make_completion(content="Hi") | {"system_fingerprint": "fp_ollama"})


def test_model_listing_follows_messages_pagination():
    def get_model_page(request):
        is_first_page = "after_id=org%2Fa" not in request.url
        return {"data": [{"id": "org/a" if is_first_page else "b"}], "has_more": is_first_page}

    models = run_flow(create_upstream("", "anthropic").list_models(CALLER), {"/v1/models": get_model_page})
    assert [model["id"] for model in models] == ["org/a", "b"]
