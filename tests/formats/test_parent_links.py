"""Tests that entries of any type link the parent chain, and that a missing parent drops no history."""

import pytest

from tests.formats.logs import (
    CLAUDE_CODE,
    PI,
    format_message_outline,
    make_claude_assistant_entry,
    make_claude_user_entry,
    make_pi_entry,
    read_records,
)

HISTORY = format_message_outline(read_records(CLAUDE_CODE))
LINK_TYPES = ["progress", "system", "queue-operation", "future-type"]


def make_linked_entry(uuid, parent, entry_type="progress"):
    return {"type": entry_type, "uuid": uuid, "parentUuid": parent}


@pytest.mark.parametrize("whole_log", [False, True])
@pytest.mark.parametrize("entry_type", LINK_TYPES)
@pytest.mark.parametrize("fork_parent", [None, "1", "2", "missing"])
def test_claude_code_parser_keeps_history_when_parent_is_on_inactive_branch(
    entry_type, fork_parent, whole_log
):
    links = [make_linked_entry("p1", fork_parent, entry_type), make_linked_entry("p2", "p1", entry_type)]
    log = [*CLAUDE_CODE[:3], *links, *CLAUDE_CODE[3:], make_claude_user_entry("5", "p2", "Next")]
    assert format_message_outline(read_records(log, whole_log=whole_log)) == [*HISTORY, "user: Next"]


@pytest.mark.parametrize("entry_type", ["progress", "future-type"])
def test_claude_code_parser_keeps_history_when_link_is_written_late(entry_type):
    log = [*CLAUDE_CODE, make_linked_entry("p", "2", entry_type), make_claude_user_entry("5", "p", "Next")]
    assert format_message_outline(read_records(log)) == [*HISTORY, "user: Next"]


def test_claude_code_parser_keeps_history_when_result_and_prompt_share_link():
    result = {**CLAUDE_CODE[3], "parentUuid": "p"}
    log = [
        *CLAUDE_CODE[:3],
        make_linked_entry("p", "2"),
        result,
        CLAUDE_CODE[4],
        make_claude_user_entry("5", "p", "Next"),
    ]
    assert format_message_outline(read_records(log)) == [*HISTORY, "user: Next"]


@pytest.mark.parametrize("entry_type", LINK_TYPES)
@pytest.mark.parametrize("fork_parent", ["2", "4"])
def test_claude_code_parser_drops_only_rewound_turn_when_prompts_share_link(entry_type, fork_parent):
    index = int(fork_parent) + 1
    log = [*CLAUDE_CODE[:index], make_linked_entry("p", fork_parent, entry_type), *CLAUDE_CODE[index:]]
    log += [
        make_claude_user_entry("5", "p", "Rewound"),
        make_claude_assistant_entry("6", "5", "Done"),
        make_claude_user_entry("7", "p", "Next"),
    ]
    assert format_message_outline(read_records(log)) == [*HISTORY, "user: Next"]


def test_claude_code_parser_drops_rewound_turn_when_new_branch_starts_with_context():
    rewound = [make_claude_user_entry("5", "4", "Rewound"), make_claude_assistant_entry("6", "5", "Done")]
    log = [
        *CLAUDE_CODE,
        *rewound,
        make_linked_entry("s", "4", "system"),
        make_claude_user_entry("7", "s", "Next"),
    ]
    assert format_message_outline(read_records(log)) == [*HISTORY, "user: Next"]


def test_pi_parser_follows_link_of_unknown_type():
    link = {"type": "future-type", "id": "p", "parentId": "4"}
    assert format_message_outline(read_records([*PI, link, make_pi_entry("5", "p", "user", "Next")])) == [
        *HISTORY,
        "user: Next",
    ]


def test_pi_parser_keeps_history_and_warns_when_parent_is_missing():
    conversation = read_records([*PI, make_pi_entry("5", "missing", "user", "Next")])
    assert format_message_outline(conversation) == [*HISTORY, "user: Next"]
    assert "Missing parent" in conversation.notes[0]


def test_pi_parser_keeps_history_when_leaf_target_is_missing():
    lane = {"kind": "lane", "lane": "main", "leafId": "missing"}
    assert format_message_outline(read_records([*PI, lane])) == HISTORY


def test_pi_parser_keeps_tail_when_first_kept_entry_is_missing():
    compaction = {"type": "compaction", "id": "5", "parentId": "4", "summary": "S", "firstKeptEntryId": "3"}
    assert format_message_outline(read_records([*PI[:3], PI[4], compaction])) == [
        "user: SUMMARY(S)",
        HISTORY[-1],
    ]
