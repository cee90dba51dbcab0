"""Tests that files with too many values or lines are rejected before they exhaust memory."""

import json
import tracemalloc

import pytest

from compactd.formats import UnreadableFile, json_values, read_conversation
from compactd.formats.json_values import MAX_FILE_ENTRIES, MAX_FILE_VALUES, MAX_SKIPPED_LINES
from tests.formats import logs


@pytest.mark.parametrize(
    ("prefix", "item"),
    [
        (b"[", b"{},"),
        (b'{"arguments": "[', b"{},"),
        (b"[", b"[],"),
        (b"[", b"1,"),
        (b"", b"{}\n"),
        (b"", b"[]"),
        (b'{}\n{"a": "b{"c": [', b"1,"),
    ],
)
def test_read_conversation_enforces_json_value_limit_before_parsing(prefix, item):
    data = prefix + item * (MAX_FILE_VALUES + 2000) + b"1]}"
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableFile, match="limit of 8,000,000 JSON values"):
            read_conversation(data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10 * len(data)


@pytest.mark.parametrize(("line", "count"), [(b":\n", MAX_FILE_ENTRIES), (b'{"a\n', MAX_SKIPPED_LINES)])
def test_read_conversation_enforces_line_limit(line, count):
    with pytest.raises(UnreadableFile, match=f"the limit of {count:,} "):
        read_conversation(line * (count + 1))


@pytest.mark.parametrize("template", ["%s", '{"messages": %s}', '{"input": %s}'])
def test_read_conversation_enforces_message_limit(template, monkeypatch):
    monkeypatch.setattr(json_values, "MAX_FILE_ENTRIES", 3)
    with pytest.raises(UnreadableFile, match="limit of 3 entries"):
        read_conversation((template % json.dumps(logs.MESSAGES)).encode())


def test_read_conversation_enforces_top_level_value_limit(monkeypatch):
    monkeypatch.setattr(json_values, "MAX_FILE_ENTRIES", 10)
    with pytest.raises(UnreadableFile, match="limit of 10 entries"):
        read_conversation(b"1 " * 11)


def test_read_conversation_excludes_string_contents_from_value_count():
    messages = [{"role": "user", "content": '"\\' + "," * (MAX_FILE_VALUES + 2000)}, *logs.MESSAGES[1:]]
    assert len(read_conversation(json.dumps(messages).encode()).body["messages"]) == 4
