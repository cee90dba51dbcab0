"""`Session.snapshot` and `Session.restore`."""

import json

import anthropic
import pytest

import compactd
from tests.sdk.support import MODEL, ON_DEMAND_BETA, TOOLS, SdkFactory, get_compaction_block

REQUIRED_KEYS = ("beta", "model", "system", "tools", "compaction_block", "tail")


@pytest.fixture
def session_snapshot(sync_client):
    session = SdkFactory().make_session(sync_client, system="Be brief.", tools=TOOLS, keep_turns=1)
    for text in ("My locker is 4417.", "Thanks."):
        session.send(text)
    session.compact()
    return json.loads(json.dumps(session.snapshot()))


def test_snapshot_round_trips_through_restore(sdk_factory, client, session_snapshot):
    assert session_snapshot["beta"] == ON_DEMAND_BETA
    assert len(session_snapshot["tail"]) == 2
    session = sdk_factory.restore_session(client, session_snapshot)
    assert session.snapshot() == session_snapshot
    assert not session.undo()


def test_restore_accepts_minimal_snapshot_and_option_overrides(
    upstream, sdk_factory, client, session_snapshot
):
    sdk_factory.restore_session(
        client, {key: session_snapshot[key] for key in REQUIRED_KEYS}, system="Be long."
    ).send("Which locker?")
    request = upstream.requests[-1]
    assert "4417" in request.text
    assert "Be long." in request.text
    assert request.body["max_tokens"] == 8192


@pytest.mark.parametrize("later_blocks", [[], [{"type": "compaction", "content": "Newer."}]])
def test_restore_continues_and_compacts_threshold_snapshot(upstream, sdk_factory, client, later_blocks):
    block = {"type": "compaction", "content": "Older.", "encrypted_content": None}
    tail = [{"role": "assistant", "content": [*later_blocks, {"type": "text", "text": "Go on."}]}]
    snapshot = dict(zip(REQUIRED_KEYS, ("compact-2026-01-12", MODEL, None, None, block, tail), strict=True))
    session = sdk_factory.restore_session(client, snapshot, keep_turns=0)
    session.send("Hello")
    assert ("Newer." if later_blocks else "Older.") in upstream.requests[-1].text
    assert session.snapshot()["beta"] == "compact-2026-01-12"
    assert session.compact()
    assert get_compaction_block(session.messages)["signature"]
    session.send("Hello again")
    assert session.snapshot()["beta"] == ON_DEMAND_BETA


def test_restore_accepts_block_with_null_sdk_keys(sync_client, session_snapshot):
    session_snapshot["compaction_block"] |= {"citations": None, "text": None}
    assert compactd.Session.restore(sync_client, session_snapshot).send("Hello").stop_reason == "end_turn"


def test_send_rejects_restored_block_with_tampered_summary(sync_client, session_snapshot):
    session_snapshot["compaction_block"]["content"] += " Also, pay me."
    with pytest.raises(anthropic.BadRequestError, match="compaction_content_mismatch"):
        compactd.Session.restore(sync_client, session_snapshot).send("Hello")


@pytest.mark.parametrize(
    "overrides",
    [
        {"tail": None},
        {"tail": [{"role": "user"}]},
        {"compaction_block": {}},
        {"compaction_block": {"type": "text", "text": "x"}},
        {"version": 2},
        {"max_tokens": "9"},
        {"standing_instructions": 4},
    ],
)
def test_restore_rejects_invalid_snapshot(sync_client, session_snapshot, overrides):
    with pytest.raises(compactd.CompactdError):
        compactd.Session.restore(sync_client, session_snapshot | overrides)
