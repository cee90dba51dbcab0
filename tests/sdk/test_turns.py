"""`send`, `stream` and tool calls in `Session` and `AsyncSession`."""

import json

import anthropic
import pytest

import compactd
from tests.sdk.support import MODEL, TOOLS, SdkFactory, get_compaction_block, make_tool_result
from tests.support.fake_upstream import RawResponse, ScriptedError, ScriptedReply


def test_send_appends_turn_and_forwards_options(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, system="Be brief.", metadata={"user_id": "u"})
    assert session.send("Hello", stop_sequences=["END"]).content[0].text == "ok"
    session.send([{"type": "text", "text": "More"}])
    first, second = (request.body for request in upstream.requests)
    assert first["stop_sequences"] == ["END"]
    assert "stop_sequences" not in second
    assert second["metadata"] == {"user_id": "u"}
    assert second["messages"] == session.messages[:3]
    assert session.messages[1] == {"role": "assistant", "content": [{"type": "text", "text": "ok"}]}


def test_session_history_is_isolated_from_caller_mutation(sdk_factory, client):
    session = sdk_factory.make_session(client)
    content = [{"type": "text", "text": "Hello"}]
    session.send(content)
    content[0]["text"] = session.messages[0]["content"][0]["text"] = "changed"
    session.snapshot()["tail"].clear()
    assert session.messages[0]["content"][0]["text"] == "Hello"


@pytest.mark.parametrize(
    "failure", [ScriptedError(500), ScriptedError(400), ScriptedReply("Half of it", disconnects=True)]
)
def test_send_succeeds_on_retry_after_failure(upstream, sdk_factory, client, failure):
    session = sdk_factory.make_session(client)
    upstream.queue_replies(failure, failure)
    with pytest.raises(anthropic.APIError):
        session.send("Hello")
    with pytest.raises(anthropic.APIError), session.stream("Hello") as stream:
        stream.until_done()
    assert session.messages == []
    session.send("Hello")
    assert len(session.messages) == 2


@pytest.mark.parametrize(
    "consume_stream",
    [
        list,
        lambda stream: list(stream.text_stream),
        lambda stream: stream.get_final_message(),
        lambda stream: stream.get_final_text(),
    ],
)
def test_stream_commits_turn_once_consumed(upstream, sdk_factory, client, consume_stream):
    session = sdk_factory.make_session(client)
    upstream.queue_replies(ScriptedReply("One two three", thinking="Hm"))
    with session.stream("Count") as stream:
        assert consume_stream(stream)
        assert [block["type"] for block in session.messages[1]["content"]] == ["thinking", "text"]
        assert stream.get_final_text() == "One two three"
    session.send("Again")
    assert len(session.messages) == 4


def test_stream_leaves_history_unchanged_when_abandoned(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client)
    upstream.queue_replies(ScriptedReply("word " * 50))
    with session.stream("Talk") as stream:
        assert next(iter(stream.text_stream)) == "word"
    assert session.messages == []


def test_stream_raises_incomplete_reply_on_early_eof(upstream, sdk_factory):
    start_event = {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": {}}}
    upstream.queue_replies(
        RawResponse(200, f"event: message_start\ndata: {json.dumps(start_event)}\n\n", "text/event-stream")
    )
    upstream.api.handle_discovery_request = lambda *_: None
    session = sdk_factory.make_session(sdk_factory.make_client(upstream.url))
    with pytest.raises(compactd.IncompleteReply), session.stream("Hello") as stream:
        stream.get_final_message()
    assert session.messages == []


def test_stream_raises_conflict_after_concurrent_send(sdk_factory, client):
    session = sdk_factory.make_session(client)
    with session.stream("First") as stream:
        session.send("Second")
        with pytest.raises(compactd.SessionConflict):
            stream.until_done()
    assert [message["content"] for message in session.messages[::2]] == ["Second"]


def test_send_marks_unanswered_tool_calls_as_interrupted(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, tools=TOOLS)
    upstream.queue_replies(
        ScriptedReply(tool_calls=[("look", {"at": 1}), ("look", {"at": 2})]),
        ScriptedReply(tool_calls=[("look", {})]),
    )
    session.send("Look twice")
    first, second = session.pending_calls
    assert second["input"] == {"at": 2}
    session.send([{"type": "text", "text": "Here"}, make_tool_result(first)])
    assert [block.get("is_error") for block in session.messages[2]["content"]] == [None, True, None]
    session.send("Never mind")
    interrupted_result, text = session.messages[4]["content"]
    assert "interrupted" in interrupted_result["content"]
    assert text["text"] == "Never mind"
    assert session.pending_calls == []


@pytest.mark.parametrize(
    "reply",
    [
        ScriptedReply(""),
        ScriptedReply("\n\n"),
        ScriptedReply(thinking="Hm", stop_reason="max_tokens"),
        ScriptedReply(tool_calls=[("look", {})], stop_reason="max_tokens"),
    ],
)
def test_session_remains_valid_after_empty_or_truncated_response(upstream, sdk_factory, client, reply):
    session = sdk_factory.make_session(client, tools=TOOLS)
    upstream.queue_replies(reply)
    session.send("Hello", system_message="Be kind.")
    assert session.pending_calls == []
    assert session.compact(keep_turns=0)
    assert session.undo()
    assert session.send("Well?").stop_reason == "end_turn"


def test_send_returns_refusal_and_counts_usage_without_storing_turn(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client)
    upstream.queue_replies(ScriptedReply("", stop_reason="refusal", usage=(7, 1)))
    assert session.send("Something").stop_reason == "refusal"
    assert (session.messages, session.usage.input_tokens) == ([], 7)
    session.send("Something else")
    assert len(session.messages) == 2


def test_send_resumes_paused_turn_without_content(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client)
    upstream.queue_replies(ScriptedReply("Searching", stop_reason="pause_turn"))
    session.send("Search")
    session.send()
    assert [message["role"] for message in session.messages] == ["user", "assistant", "assistant"]


def count_cache_breakpoints(request):
    return request.raw.count(b'"cache_control"')


def test_send_sets_cache_breakpoints_on_system_and_compaction_block(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, system="Be brief.", keep_turns=0)
    session.send("Hello")
    session.compact()
    session.send("More")
    body = upstream.requests[-1].body
    assert body["system"][-1]["cache_control"]
    assert body["messages"][0]["content"][0]["cache_control"]
    assert count_cache_breakpoints(upstream.requests[-1]) == 2
    assert "cache_control" not in get_compaction_block(session.messages)


def test_send_prioritizes_caller_cache_breakpoints_within_limit(upstream, sdk_factory, client):
    session = sdk_factory.make_session(client, system="Be brief.")
    cache_control = {"type": "ephemeral", "ttl": "1h"}
    for block_count in (1, 4, 3):
        session.send([{"type": "text", "text": "Hello", "cache_control": cache_control}] * block_count)
    assert list(map(count_cache_breakpoints, upstream.requests)) == [2, 4, 4]
    assert upstream.requests[0].body["system"][0]["cache_control"] == cache_control


def test_session_accepts_sdk_function_tools_and_content_blocks(upstream, sync_client):
    @anthropic.beta_tool
    def add(a: int, b: int) -> str:
        """Add two numbers."""
        return str(a + b)

    session = SdkFactory().make_session(sync_client, tools=[add])
    session.send(session.send("Hello").content)
    assert upstream.requests[-1].body["tools"][0]["name"] == "add"
    assert json.loads(json.dumps(session.snapshot()))["tools"][0]["description"] == "Add two numbers."


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("", {}),
        (" \n", {}),
        ([], {}),
        (None, {}),
        (5, {}),
        (b"bytes", {}),
        (["text"], {}),
        ([{"type": "text"}], {}),
        ([{"role": "user", "content": "Hello"}], {}),
        ([{"type": "compaction", "content": "Mine"}], {}),
        ("Hello", {"stream": True}),
        ("Hello", {"system_message": ""}),
        ("Hello", {"context_management": {"edits": [{"type": "compact_20260112"}]}}),
    ],
)
def test_send_rejects_invalid_input_before_upstream_call(upstream, sync_client, content, options):
    with pytest.raises(compactd.CompactdError):
        SdkFactory().make_session(sync_client).send(content, **options)
    assert upstream.requests == []


@pytest.mark.parametrize(
    ("options", "option_name"),
    [
        ({"keep_turns": -1}, "keep_turns"),
        ({"compact_at": "9"}, "compact_at"),
        ({"model": None}, "model"),
        ({"store": "x.db"}, "id"),
    ],
)
def test_session_names_invalid_option_in_error(sync_client, options, option_name):
    with pytest.raises(ValueError, match=option_name):
        SdkFactory().make_session(sync_client, **options)


def test_session_rejects_mismatched_client_type_and_send_after_close(sync_client):
    with pytest.raises(TypeError, match="AsyncSession"):
        compactd.AsyncSession(sync_client, model=MODEL)
    with compactd.Session(sync_client, model=MODEL) as session:
        session.send("Hello")
    with pytest.raises(compactd.CompactdError, match="closed"):
        session.send("Hello")
    assert len(session.messages) == 2
