"""Tests for the inspector commands on files that contain a Responses compaction item."""

import pytest

from compactd.apis.responses.encrypted_content import ItemContent, encode_compaction_item
from compactd.history.signing import Signer
from tests.inspector.samples import (
    COMPACTED_ITEMS,
    COMPACTION_ITEM,
    ITEMS,
    ON_DEMAND_BETA,
    SIGNING_KEY,
    SUMMARY,
)

ENCRYPTED_CONTENT = COMPACTION_ITEM["encrypted_content"]
THIRD_PARTY_ITEM = {**COMPACTION_ITEM, "encrypted_content": "gAAAAABpM0Yj"}
ITEM_CONTAINERS = {
    "body": ({"model": "m", "input": COMPACTED_ITEMS}, "input.1"),
    "list": (COMPACTED_ITEMS, "input.1"),
    "single item": (COMPACTION_ITEM, "input.0"),
    "compact response": ({"object": "response.compaction", "output": COMPACTED_ITEMS}, "output.1"),
    "response": ({"object": "response", "output": [COMPACTION_ITEM]}, "output.0"),
}


@pytest.fixture(autouse=True)
def signing_key_env(monkeypatch):
    monkeypatch.setenv("COMPACTD_SIGNING_KEYS", SIGNING_KEY)


@pytest.mark.parametrize("name", ITEM_CONTAINERS)
def test_commands_verify_display_and_preserve_compactd_item(cli_runner, name):
    file, path = ITEM_CONTAINERS[name]
    for options in ([], ["--beta", ON_DEMAND_BETA]):
        report = cli_runner("check", "--json", *options, file).stdout_json
        assert (report["problems"], report["not_checked"], report["verified"]) == ([], [], [path])
    assert SUMMARY in cli_runner("show", file).stdout
    assert cli_runner("fix", file).stdout_json == (file if name != "single item" else [COMPACTION_ITEM])
    assert cli_runner("diff", "--json", ITEMS, file).stdout_json["lost"]["files"] == ["src/db.py"]
    mask_result = cli_runner("mask", file)
    assert ENCRYPTED_CONTENT.split(".")[2] not in mask_result.stdout
    report = cli_runner("check", "--json", mask_result.stdout_json).stdout_json
    assert report["ok"]
    assert "masked" in report["not_checked"][0]["message"]


def test_diff_reports_user_messages_before_item_as_retained(cli_runner):
    assert cli_runner("diff", "--json", ITEMS, COMPACTED_ITEMS).stdout_json["kept"] == [3]
    assert "Replaced" not in cli_runner("show", COMPACTED_ITEMS).stdout


def test_check_rejects_item_with_modified_summary(cli_runner):
    mac = ENCRYPTED_CONTENT.rpartition(".")[2]
    other_content = encode_compaction_item(ItemContent("Other"), Signer([SIGNING_KEY]))["encrypted_content"]
    file = [{**COMPACTION_ITEM, "encrypted_content": f"{other_content.rpartition('.')[0]}.{mac}"}]
    result = cli_runner("check", "--json", file)
    (problem,) = result.stdout_json["problems"]
    assert (result.exit_code, problem["code"]) == (1, "invalid_encrypted_content")
    assert problem["path"] == "input.0.encrypted_content"
    fix_result = cli_runner("fix", file)
    assert (fix_result.exit_code, fix_result.stdout_json) == (1, file)


@pytest.mark.parametrize(
    ("item", "reason"),
    [(THIRD_PARTY_ITEM, "issuer"), (encode_compaction_item(ItemContent("So"), Signer(["x" * 32])), "key")],
)
def test_check_reports_unverifiable_item_as_not_checked(cli_runner, item, reason):
    report = cli_runner("check", "--json", [item, ITEMS[3]]).stdout_json
    assert (report["ok"], report["verified"]) == (True, [])
    assert reason in report["not_checked"][0]["message"]


def test_diff_reports_unreadable_item(cli_runner):
    assert "cannot be read" in cli_runner("diff", ITEMS, [THIRD_PARTY_ITEM]).stdout


def test_fix_repairs_tool_pairs_after_item(cli_runner):
    for tail in (ITEMS[1:2], ITEMS[2:3]):
        file = [*COMPACTED_ITEMS, *tail, ITEMS[3]]
        assert cli_runner("check", file).exit_code == 1
        fix_result = cli_runner("fix", file)
        assert (fix_result.exit_code, fix_result.stdout_json[:2]) == (0, COMPACTED_ITEMS)
    assert cli_runner("fix", "--summarized", 1, COMPACTED_ITEMS).exit_code == 2
