"""Tests for `whole_log=True`, which includes the messages that precede the compactions in a log."""

import pytest

from tests.formats.logs import (
    CLAUDE_CODE,
    CODEX,
    PI,
    format_message_outline,
    make_claude_assistant_entry,
    make_claude_compact_boundary,
    make_claude_user_entry,
    make_codex_message,
    make_pi_entry,
    read_records,
)

INITIAL_OUTLINE = format_message_outline(read_records(CLAUDE_CODE))
SUBSEQUENT_OUTLINE = ["user: Next", "assistant: Done", "user: Last"]


def make_claude_code_compactions(first_boundary, *copies):
    return [
        first_boundary,
        make_claude_user_entry("s1", "b1", "So far", isCompactSummary=True),
        *copies,
        make_claude_user_entry("5", copies[-1]["uuid"] if copies else "s1", "Next"),
        make_claude_assistant_entry("6", "5", "Done"),
        make_claude_compact_boundary("b2", logicalParentUuid="6"),
        make_claude_user_entry("s2", "b2", "Further", isCompactSummary=True),
        make_claude_user_entry("7", "s2", "Last"),
    ]


def make_codex_compactions():
    retained = [make_codex_message("user", "Kept")["payload"]]
    return [
        {"type": "compacted", "payload": {"message": "So far", "replacement_history": []}},
        make_codex_message("user", "Next"),
        make_codex_message("assistant", "Done"),
        {"type": "compacted", "payload": {"message": "Further", "replacement_history": retained}},
        make_codex_message("user", "Last"),
    ]


def make_pi_compactions(parent):
    return [
        {"type": "compaction", "id": "c1", "parentId": parent, "summary": "So far", "firstKeptEntryId": "4"},
        make_pi_entry("5", "c1", "user", "Next"),
        make_pi_entry("6", "5", "assistant", "Done"),
        {"type": "compaction", "id": "c2", "parentId": "6", "summary": "Further", "retainedTail": [PI[4]]},
        make_pi_entry("7", "c2", "user", "Last"),
    ]


PRESERVED_SEGMENT_METADATA = {"preservedSegment": {"headUuid": "2", "tailUuid": "4", "anchorUuid": "s1"}}


@pytest.mark.parametrize(
    "log",
    [
        [*CLAUDE_CODE, *make_claude_code_compactions(make_claude_compact_boundary("b1"))],
        [
            *CLAUDE_CODE,
            *make_claude_code_compactions(
                make_claude_compact_boundary(
                    "b1", logicalParentUuid="1", compactMetadata=PRESERVED_SEGMENT_METADATA
                )
            ),
        ],
        [
            *CLAUDE_CODE,
            *make_claude_code_compactions(
                make_claude_compact_boundary("b1"), make_claude_assistant_entry("4", "s1", "It greets.")
            ),
        ],
        [
            *CLAUDE_CODE,
            make_claude_user_entry("x", "4", "Rewound"),
            *make_claude_code_compactions(make_claude_compact_boundary("b1", logicalParentUuid="4")),
        ],
        [*CODEX, *make_codex_compactions()],
        [*PI, *make_pi_compactions("4")],
    ],
)
def test_whole_log_option_returns_each_message_once_without_summaries(log):
    assert format_message_outline(read_records(log, whole_log=True)) == [
        *INITIAL_OUTLINE,
        *SUBSEQUENT_OUTLINE,
    ]


@pytest.mark.parametrize(
    "log",
    [
        make_claude_code_compactions(make_claude_compact_boundary("b1")),
        [CODEX[0], *make_codex_compactions()],
        [PI[0], *make_pi_compactions(None)],
    ],
)
def test_whole_log_option_keeps_leading_summary(log):
    assert format_message_outline(read_records(log, whole_log=True)) == [
        "user: SUMMARY(So far)",
        *SUBSEQUENT_OUTLINE,
    ]


def test_claude_code_parser_deduplicates_messages_copied_by_plugin():
    log = [
        *CLAUDE_CODE,
        {"type": "api-request-blob", "message": {"role": "user", "content": "Sent"}},
        make_claude_compact_boundary("b1", logicalParentUuid="4"),
        make_claude_user_entry("s1", "b1", "So far", rowSource="hook"),
        {**CLAUDE_CODE[2], "uuid": "c2", "parentUuid": "s1", "copyOf": "2"},
        {**CLAUDE_CODE[3], "uuid": "c3", "parentUuid": "2", "copyOf": "3"},
        {**CLAUDE_CODE[4], "uuid": "c4", "parentUuid": "c3", "copyOf": "4"},
        make_claude_user_entry("5", "c4", "Next"),
    ]
    assert format_message_outline(read_records(log)) == [
        "user: SUMMARY(So far)",
        *INITIAL_OUTLINE[1:],
        "user: Next",
    ]
    assert format_message_outline(read_records(log, whole_log=True)) == [*INITIAL_OUTLINE, "user: Next"]
