"""Compatibility with official SDK features: headers, threads, the tool runner and the Models API."""

import anthropic
import pytest

from tests.support.fake_upstream import ScriptedError, ScriptedReply
from tests.support.gateway import EDITING_BETA, ON_DEMAND_BETA, THRESHOLD_BETA
from tests.support.messages import (
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_filler_text,
    make_user_message,
)


@anthropic.beta_tool
def lookup() -> str:
    """Looks something up."""
    return "shelf_4711 " + make_filler_text(1500)


def run_tool_loop(api, on_turn=lambda runner: None, **options):
    runner = api.client.beta.messages.tool_runner(
        model="test-model",
        max_tokens=500,
        tools=[lookup],
        messages=[make_user_message("Never use tabs.")],
        stream=api.streamed,
        **options,
    )
    replies = []
    for turn in runner:
        replies.append(turn.get_final_message() if api.streamed else turn)
        on_turn(runner)
    return replies


def make_tool_loop_reply_factory(call_count):
    """Return a reply factory that makes `call_count` tool calls and then ends the turn."""
    remaining_calls = iter(range(call_count))

    def make_reply(request):
        if request.is_summary:
            return ScriptedReply("The gist.")
        if next(remaining_calls, None) is None:
            return ScriptedReply("Done.")
        return ScriptedReply(tool_calls=[("lookup", {})])

    return make_reply


def test_tool_runner_compacts_before_next_turn(api):
    api.upstream.reply_factory = make_tool_loop_reply_factory(2)
    compaction_requests = iter([True])
    replies = run_tool_loop(
        api,
        lambda runner: next(compaction_requests, False) and runner.compact_before_next_turn(),
        betas=[ON_DEMAND_BETA],
    )
    assert replies[-1].content[0].text == "Done."
    assert [request.is_summary for request in api.upstream.requests] == [False, True, False, False]
    next_request = api.upstream.requests[2]
    assert "The gist." in next_request.text
    assert "Never use tabs." in next_request.text
    assert next_request.prompt_tokens < 700


@pytest.mark.parametrize("should_pause", [False, True])
def test_tool_runner_continues_across_threshold_compactions(api, should_pause):
    api.upstream.reply_factory = make_tool_loop_reply_factory(6)
    replies = run_tool_loop(
        api,
        betas=[THRESHOLD_BETA],
        context_management=make_compact_config(4000, pause_after_compaction=should_pause),
    )
    assert replies[-1].content[-1].text == "Done."
    assert "Never use tabs." in api.last_request.text
    assert any(request.is_summary for request in api.upstream.requests)


def test_gateway_rejects_thread_request_and_sdk_resends_full_history(contract_client_factory):
    api = contract_client_factory()
    assert (
        api.get_error_code([make_user_message("Hi")], thread={"type": "create"})
        == "thread_unsupported_request"
    )
    thread = api.client.beta.messages.thread(
        model="test-model", max_tokens=100, unsupported_request_behavior="continue_unthreaded"
    )
    for text in ("First.", "Second."):
        thread.send(make_user_message(text))
    assert "First." in api.last_request.text


def test_gateway_treats_null_fields_as_absent(api):
    call = {
        "type": "tool_use",
        "id": "a",
        "name": "lookup",
        "input": {},
        "caller": None,
        "toolset_name": None,
    }
    tool_result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": "x",
        "is_error": None,
        "cache_control": None,
    }
    history = [
        make_user_message("Hi"),
        make_assistant_message({"type": "text", "text": "So", "citations": None}, call),
        make_user_message(tool_result),
    ]
    null_fields = dict.fromkeys(
        ["compaction", "thread", "system", "tools", "thinking", "tool_choice", "output_config"]
    )
    assert api.send_request(history, **null_fields)["content"][0]["text"] == "ok"


def test_gateway_strips_compaction_betas_and_forwards_api_key(api, surface):
    api.send_request(
        [make_user_message("Hi")], ON_DEMAND_BETA, THRESHOLD_BETA, EDITING_BETA, "unknown-2030-01-01"
    )
    assert api.last_request.headers["authorization"] == "Bearer caller-key"
    assert api.last_request.headers.get("anthropic-beta") == (
        None if surface == "chat" else "unknown-2030-01-01"
    )
    assert not api.last_request.body.keys() & {"temperature", "top_p", "top_k"}


def test_gateway_counts_cached_tokens_once_and_estimates_missing_usage(api):
    api.upstream.queue_replies(
        ScriptedReply("ok", usage=(100, 5, 900)),
        ScriptedReply(make_filler_text(100), usage=False),
        ScriptedReply("The gist.", usage=False),
    )
    usage = api.send_request([make_user_message(make_filler_text(1000))])["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (100, 900)
    usage = api.send_request([make_user_message(make_filler_text(1000))])["usage"]
    assert 900 < usage["input_tokens"] < 1100
    assert 80 < usage["output_tokens"] < 130
    assert usage["cache_read_input_tokens"] == usage["cache_creation_input_tokens"] == 0
    assert (
        api.request_summary([make_user_message(make_filler_text(1000))])["usage"]["iterations"][0][
            "input_tokens"
        ]
        > 1000
    )


@pytest.mark.on("chat", "messages")
def test_gateway_maps_upstream_errors_to_status_and_error_type(api):
    for upstream_status, expected_status, expected_type in (
        (401, 401, "authentication_error"),
        (403, 403, "permission_error"),
        (404, 404, "not_found_error"),
        (429, 429, "rate_limit_error"),
        (500, 502, "api_error"),
        (529, 529, "overloaded_error"),
    ):
        api.upstream.queue_replies(ScriptedError(upstream_status))
        with pytest.raises(anthropic.APIStatusError) as raised:
            api.send_request([make_user_message("Hi")])
        assert (raised.value.status_code, raised.value.body["error"]["type"]) == (
            expected_status,
            expected_type,
        )


def test_sdk_raises_api_error_on_upstream_disconnect(api):
    api.upstream.queue_replies(ScriptedReply(make_filler_text(50), disconnects=True))
    with pytest.raises(anthropic.APIError):
        api.send_request([*make_dialogue(1), make_user_message("Hi")])


def test_models_retrieve_reports_compaction_support(contract_client_factory):
    models = contract_client_factory(8000).client.beta.models
    model = models.retrieve("org/other-model")
    type(model).model_validate(model.to_dict(mode="json"))
    assert (model.id, model.type, model.lifecycle, model.max_input_tokens) == (
        "org/other-model",
        "model",
        "active",
        8000,
    )
    assert model.capabilities.compaction.to_dict() == {"supported": True, "summarize": {"supported": True}}
    editing = model.capabilities.context_management
    assert editing.supported
    assert editing.compact_20260112.supported
    assert editing.clear_thinking_20251015.supported


def test_models_list_paginates(contract_client_factory):
    api = contract_client_factory()
    api.upstream.models = [f"model-{number:02}" for number in range(25)]
    models = api.client.beta.models
    first_page = models.list()
    assert (len(first_page.data), first_page.has_more, first_page.first_id, first_page.last_id) == (
        20,
        True,
        "model-00",
        "model-19",
    )
    assert [model.id for model in models.list(limit=7)] == api.upstream.models
    assert [model.id for model in models.list(limit=2, before_id="model-05").data] == ["model-03", "model-04"]
    assert models.list(lifecycle=["retired"]).data == []
    with pytest.raises(anthropic.BadRequestError):
        models.list(limit=1001)
    handle_discovery_request = api.upstream.api.handle_discovery_request
    api.upstream.api.handle_discovery_request = lambda http_request, body: (
        None if http_request.path.endswith("/missing") else handle_discovery_request(http_request, body)
    )
    with pytest.raises(anthropic.NotFoundError):
        models.retrieve("missing")


@pytest.mark.on("chat")
def test_model_option_overrides_requested_model(api_factory):
    api = api_factory(8000, model="test-model")
    api.send_request([make_user_message("Hi")], model="claude-anything")
    assert api.last_request.body["model"] == "test-model"
    assert api.client.beta.models.retrieve("claude-anything").max_input_tokens == 8000
    assert [model.id for model in api.client.beta.models.list()] == ["test-model"]
