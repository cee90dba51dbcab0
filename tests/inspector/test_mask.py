"""Tests that `mask` exports only displayed content, and that its notice counts the exported redactions."""

import json

import pytest
from starlette.testclient import TestClient

from compactd.history.secrets import REDACTED
from compactd.inspector.app import create_inspector_app
from compactd.inspector.documents import OpenDocuments
from tests.formats import logs
from tests.formats.logs import make_claude_compact_boundary
from tests.inspector.samples import API_KEY, SAMPLE_TEXTS, make_assistant_message, make_user_message

COMPACTED_LOG = logs.encode_jsonl(
    [
        logs.make_claude_user_entry("1", None, "An earlier request\npassword: earlier1"),
        logs.make_claude_assistant_entry("2", "1", "An earlier reply"),
        make_claude_compact_boundary("b"),
        logs.make_claude_user_entry("s", "b", "So far", isCompactSummary=True),
        logs.make_claude_user_entry("3", "s", f"Created: \x1b[32m{API_KEY}\x1b[0m"),
    ]
)


def fetch_masked_document(text):
    """Return the masked download of the file `text`, and the lines of its JSON view."""
    client = TestClient(create_inspector_app(OpenDocuments(None)), base_url="http://127.0.0.1")
    response = client.post("/documents", content=text, headers={"content-type": "application/json"})
    path = f"/documents/{response.json()['id']}"
    line_count = response.json()["lines"]
    lines = [client.get(f"{path}/lines/{index}").json()["value"] for index in range(line_count)]
    return client.get(f"{path}/download/masked").json(), lines


def collect_strings(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [string for item in items for string in collect_strings(item)]
    return [value] if isinstance(value, str) else []


def test_mask_omits_compacted_entries(cli_runner):
    result = cli_runner("mask", COMPACTED_LOG.encode())
    assert "earlier re" not in result.stdout
    assert "So far" in result.stdout
    assert "other entries are left out" in result.stderr


def test_mask_counts_only_exported_secrets(cli_runner):
    result = cli_runner("mask", COMPACTED_LOG.encode())
    assert "A1b2" not in result.stdout
    assert result.stdout.count(REDACTED) == 1
    assert "Masked 1 secret and" in result.stderr


def test_page_masked_download_equals_mask_output(cli_runner):
    download, _ = fetch_masked_document(COMPACTED_LOG)
    result = cli_runner("mask", COMPACTED_LOG.encode())
    assert json.loads(download["text"]) == result.stdout_json
    assert " ".join(download["remarks"]).split() == result.stderr.split()


@pytest.mark.parametrize("file_format", SAMPLE_TEXTS)
def test_page_masked_download_contains_only_displayed_strings(file_format):
    download, lines = fetch_masked_document(SAMPLE_TEXTS[file_format])
    exported = {
        string for string in collect_strings(json.loads(download["text"])) if "[masked: " not in string
    }
    assert exported - set(lines) == set()


def test_mask_preserves_entries_whose_keys_are_secrets(cli_runner):
    tool_call = {**logs.make_tool_use("a"), "input": {f"{API_KEY}1": "first", f"{API_KEY}2": "second"}}
    result = cli_runner("mask", [make_user_message("Hi"), make_assistant_message(tool_call)])
    assert list(result.stdout_json[1]["content"][0]["input"].values()) == ["first", "second"]
    assert "Masked 2 secrets" in result.stderr
