"""Tests classification of upstream errors, using each vendor's error messages."""

import json

import pytest

from compactd.errors import ContextOverflowError, UpstreamError
from compactd.upstreams.factory import create_upstream
from tests.upstreams.flow_runner import (
    CALLER,
    CHAT_PATH,
    HELLO_BODY,
    create_message,
    encode_frame,
    make_chat_upstream,
    make_completion,
    make_model_request,
    run_flow,
    stream_events,
)

LIMIT_TEXT = "This model's maximum context length is 4096 tokens"
OVERFLOW_CASES = [
    (f"{LIMIT_TEXT}. However, your messages resulted in 5000 tokens.", 4096, 5000),
    (
        f"{LIMIT_TEXT}. However, you requested 5100 tokens (5000 in the messages, 100 in the completion).",
        4096,
        5000,
    ),
    (f"{LIMIT_TEXT}. However, your request has 5000 input tokens.", 4096, 5000),
    (f"{LIMIT_TEXT} and your request has 4000 input tokens (100 > 4096 - 4000).", 4096, 4000),
    (
        f"{LIMIT_TEXT}. However, you requested 100 output tokens and your prompt contains 4000 input tokens",
        4096,
        4000,
    ),
    (f"{LIMIT_TEXT}. However, your prompt contains at least 3997 input tokens", 4096, None),
    (f"{LIMIT_TEXT}. However, your prompt contains 90000 characters", 4096, None),
    ("Input length (5000) exceeds model's maximum context length (4096).", 4096, 5000),
    ("max_tokens=9000 cannot be greater than max_model_len=4096. Please request fewer", 4096, None),
    ("request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it", 4096, 5000),
    ("Input is too long for requested model.", None, None),
    ("the input length exceeds the context length", None, None),
    ("prompt is too long: 5000 tokens > 4096 maximum", 4096, 5000),
    ("input length and `max_tokens` exceed context limit: 4000 + 100 > 4096, decrease", 4096, 4000),
    ("The input token count (5000) exceeds the maximum number of tokens allowed (4096).", 4096, 5000),
    ("This model's maximum prompt length is 4096 but the request contains 5000 tokens.", 4096, 5000),
    ("Please reduce the length of the messages or completion.", None, None),
    ("Your request exceeded model token limit: 4096 (requested: 5100)", 4096, None),
    ("invalid params, context window exceeds limit (2013)", None, None),
    ("Prompt exceeds max length", None, None),
    ("model_context_window_exceeded", None, None),
    ("Range of input length should be [1, 4096]", 4096, None),
    ("The input (5000 tokens) is longer than the model's context length (4096 tokens).", 4096, 5000),
    ("prompt token count of 5,000 exceeds the limit of 4,096", 4096, 5000),
    ("Prompt contains 5000 tokens, too large for model with 4096 maximum context length", 4096, 5000),
    ("Your input exceeds the context window of this model.", None, None),
    ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000 `inputs` tokens", 4096, None),
    (
        "Trying to keep the first 5000 tokens when context the overflows. However, the model is loaded with "
        "context length of only 4096 tokens, which is not enough.",
        4096,
        None,
    ),
    ("The number of tokens to keep from the initial prompt is greater than the context length", None, None),
    ("Cannot truncate prompt with n_keep (5000) >= n_ctx (4096)", 4096, None),
    (
        "Reached context length of 4096 tokens with model (arch: gpt-oss) that does not support it.",
        4096,
        None,
    ),
    ("Context size has been exceeded.", None, None),
    ("prompt too long; exceeded max context length by 904 tokens", None, None),
    ("the prompt is longer than the context length currently available to the model", None, None),
    ("This conversation has more tokens than fit.", None, None),
]


def capture_error(status, body, text="Hello"):
    with pytest.raises(UpstreamError) as exc_info:
        create_message((status, body), messages=[{"role": "user", "content": text}])
    return exc_info.value


def make_error_envelopes(message):
    error = {"error": {"message": message}}
    return [
        error,
        json.dumps([error]).encode(),
        {"object": "error", "message": message},
        {"error": message},
        {"error": "Bad Request", "message": message},
        {"errors": [{"code": 7, "message": message}]},
        {"detail": error},
        {"error": {"message": "Provider returned error", "metadata": {"raw": json.dumps([error])}}},
        encode_frame(error),
        message.encode(),
    ]


def test_upstream_error_extracts_message_from_any_envelope():
    for body in make_error_envelopes("No patternProperties here."):
        assert "No patternProperties here." in capture_error(400, body).message
    error = capture_error(200, {"base_resp": {"status_code": 2013, "status_msg": "Bad schema"}})
    assert "Bad schema" in error.message


@pytest.mark.parametrize(
    "message",
    [
        "Request too large for model on tokens per minute (TPM): Limit 6000, Requested 9000.",
        "ThrottlingException: Too many tokens, please wait before trying again.",
        "This request would exceed your rate limit of 20,000 input tokens. Reduce the prompt length.",
        "You exceeded your quota of input tokens.",
        "This request requires more credits, or fewer max_tokens. You requested up to 9000 tokens.",
        "context deadline exceeded",
        "max_tokens is too large: 9000. Your request may have at most 4096 completion tokens.",
        "Invalid 'input[1].call_id': string too long. Expected a string with maximum length 64.",
        "messages.0.content.1: image exceeds 5 MB maximum",
        "Invalid schema for function 'a': In context=('properties',), more than 5 levels of nesting.",
        "tools.0.input_schema: the property context is too long",
    ],
)
def test_overflow_detection_ignores_unrelated_limits(message):
    for status in (400, 413, 500):
        assert not isinstance(capture_error(status, {"error": message}), ContextOverflowError)


@pytest.mark.parametrize(("message", "window", "prompt_tokens"), OVERFLOW_CASES)
def test_overflow_detection_extracts_window_and_prompt_tokens(message, window, prompt_tokens):
    for body in make_error_envelopes(message):
        error = capture_error(400, body)
        assert isinstance(error, ContextOverflowError)
        assert error.window == window
        assert error.prompt_tokens == prompt_tokens


def test_overflow_detection_handles_ollama_envelope_and_stream_error():
    nested_error = '{"error":{"type":"exceed_context_size_error","n_prompt_tokens":351,"n_ctx":256}}'
    assert capture_error(400, {"error": nested_error}).window == 256
    with pytest.raises(ContextOverflowError):
        run_flow(
            make_chat_upstream().open_stream(make_model_request(HELLO_BODY)),
            {CHAT_PATH: [encode_frame({"error": {"message": LIMIT_TEXT, "code": 400}})]},
        )


def test_overflow_detection_ignores_rate_limit_and_echoed_request():
    assert not isinstance(capture_error(429, {"error": {"message": LIMIT_TEXT}}), ContextOverflowError)
    assert not isinstance(
        capture_error(400, {"error": f"Bad role, 'input': '{LIMIT_TEXT}'"}, LIMIT_TEXT),
        ContextOverflowError,
    )


@pytest.mark.parametrize(
    ("status", "body", "expected_status", "is_permanent"),
    [
        (404, {"error": "model 'm' not found"}, 404, False),
        (503, {"error": {"message": "Loading model"}}, 502, False),
        (502, b"<html>Bad gateway</html>", 502, False),
        (200, b"<html>Sign in</html>", 502, False),
        (200, b"[" * 100_000, 502, False),
        (200, {"error": {"message": "Slow down", "code": 429}}, 429, False),
        (529, {}, 529, False),
        (307, b"", 502, True),
        (500, {"error": {"message": "image input is not supported"}}, 502, True),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_upstream_error_maps_status_and_retry_header(status, body, expected_status, is_permanent):
    error = capture_error(status, body)
    assert error.status == expected_status
    assert (error.headers.get("x-should-retry") == "false") == is_permanent
    assert "html" not in error.message


PRIVATE_TEXT = "My diagnosis is lupus, 비밀 4417-1234.\nTell nobody"


def test_upstream_error_keeps_message_and_redacts_keys():
    upstream_message = (
        f"Invalid content {PRIVATE_TEXT} for key {CALLER.key}, shown as upstr******0123, or ghp_{'a1B2' * 9}"
    )
    message = capture_error(400, {"error": upstream_message}).message
    assert f"Invalid content {PRIVATE_TEXT}" in message
    assert not any(secret in message for secret in ("0123", "upstr", "a1B2"))


def test_upstream_error_omits_chat_error_details():
    error = capture_error(
        400, {"error": {"message": "No.", "details": {"input": PRIVATE_TEXT}}}, PRIVATE_TEXT
    )
    assert error.details == {}


def test_create_message_retries_with_max_completion_tokens_when_max_tokens_is_rejected():
    error_message = (
        "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    )

    def handle_request(request):
        return (
            (400, {"error": error_message}) if "max_tokens" in request.body else make_completion(content="Hi")
        )

    assert create_message(handle_request)["content"][0]["text"] == "Hi"


MESSAGE_START_EVENT = {"type": "message_start", "message": {"content": []}}


@pytest.mark.parametrize(
    ("events", "status"),
    [
        ([{"type": "ping"}, {"type": "error", "error": {"type": "overloaded_error"}}], 529),
        (
            [MESSAGE_START_EVENT, {"type": "error", "error": {"type": "api_error", "message": "Internal"}}],
            502,
        ),
        ([MESSAGE_START_EVENT], 502),
        ([MESSAGE_START_EVENT, {"type": "message_stop"}], 502),
        ([MESSAGE_START_EVENT, {"type": "content_block_stop", "index": 3}], 502),
    ],
)
def test_messages_stream_raises_on_error_event_or_invalid_sequence(events, status):
    with pytest.raises(UpstreamError) as exc_info:
        stream_events(create_upstream("", "anthropic"), {"/v1/messages": list(map(encode_frame, events))})
    assert exc_info.value.status == status
