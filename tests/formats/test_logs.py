"""Tests for the parsers of Claude Code, Codex and pi session logs."""

import pytest

from tests.formats.logs import (
    CLAUDE_CODE,
    CODEX,
    PI,
    USER_PROMPT,
    format_message_outline,
    make_claude_assistant_entry,
    make_claude_user_entry,
    make_codex_item,
    make_codex_message,
    make_pi_entry,
    make_tool_result,
    make_tool_use,
    read_records,
)

CODEX_SUMMARY_PREFIX = (
    "Another language model started to solve this problem and produced a summary. Here it is:\n"
)


@pytest.mark.parametrize("log", [CLAUDE_CODE, CODEX, PI])
def test_log_parsers_return_equivalent_conversations(log):
    conversation = read_records(log)
    assert format_message_outline(conversation) == [
        f"user: {USER_PROMPT}",
        "assistant: call a",
        "user: result a",
        "assistant: It greets.",
    ]
    assert set(conversation.body["messages"][1]["content"][0]) == {"type", "id", "name", "input"}
    assert conversation.body["model"]
    assert not conversation.notes


class TestClaudeCode:
    def test_claude_code_parser_drops_rewound_branch(self):
        log = [
            make_claude_user_entry("1", None, "Start"),
            make_claude_assistant_entry("2", "1", "Done"),
            make_claude_user_entry("3", "2", "Delete it all"),
            make_claude_assistant_entry("4", "3", make_tool_use("a")),
            make_claude_user_entry("5", "4", [make_tool_result("a")]),
            make_claude_user_entry("6", "2", "Keep it all"),
            {"type": "progress", "uuid": "7", "parentUuid": "5"},
        ]
        assert format_message_outline(read_records(log)) == [
            "user: Start",
            "assistant: Done",
            "user: Keep it all",
        ]

    @pytest.mark.parametrize("parent_uuid", ["4", "5"])
    def test_claude_code_parser_merges_branches_of_parallel_calls(self, parent_uuid):
        log = [
            make_claude_user_entry("1", None, "Read both"),
            make_claude_assistant_entry("2", "1", make_tool_use("a"), "one"),
            make_claude_assistant_entry("3", "2", make_tool_use("b"), "one"),
            make_claude_user_entry("4", "2", [make_tool_result("a")]),
            make_claude_user_entry("5", "3", [make_tool_result("b")]),
            make_claude_assistant_entry("6", parent_uuid, "Read"),
        ]
        assert format_message_outline(read_records(log))[1:] == [
            "assistant: call a | call b",
            "user: result a | result b",
            "assistant: Read",
        ]

    def test_claude_code_parser_merges_assistant_blocks_separated_by_tool_result(self):
        log = [
            make_claude_user_entry("1", None, "Read both"),
            make_claude_assistant_entry("2", "1", make_tool_use("a"), "one"),
            make_claude_user_entry("3", "2", [make_tool_result("a")]),
            make_claude_user_entry("4", "3", "A skill's text", isMeta=True),
            make_claude_assistant_entry("5", "4", make_tool_use("b"), "one"),
            make_claude_user_entry("6", "5", [make_tool_result("b")]),
        ]
        assert format_message_outline(read_records(log))[1:] == [
            "assistant: call a | call b",
            "user: result a | result b",
            "user: INJECTED",
        ]

    def test_claude_code_parser_ignores_sidechain_unless_log_has_no_main_chain(self):
        sidechain = [
            make_claude_user_entry("s1", None, "Search", isSidechain=True),
            make_claude_assistant_entry("s2", "s1", "Found", isSidechain=True),
        ]
        assert format_message_outline(read_records([*CLAUDE_CODE, *sidechain])) == format_message_outline(
            read_records(CLAUDE_CODE)
        )
        assert format_message_outline(read_records(sidechain)) == ["user: Search", "assistant: Found"]

    @pytest.mark.parametrize(
        ("metadata", "retained_count"),
        [
            ({}, 0),
            ({"preservedSegment": {"headUuid": "2", "tailUuid": "4", "anchorUuid": "6"}}, 3),
            ({"preservedMessages": {"uuids": ["4"], "anchorUuid": "6"}}, 1),
        ],
    )
    def test_claude_code_parser_starts_at_latest_compaction(self, metadata, retained_count):
        boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "5", "parentUuid": None}
        log = [
            *CLAUDE_CODE,
            {**boundary, "compactMetadata": metadata},
            make_claude_user_entry("6", "5", "So far", isCompactSummary=True),
        ]
        retained = (
            format_message_outline(read_records(CLAUDE_CODE))[-retained_count:] if retained_count else []
        )
        expected = ["user: SUMMARY(So far)", *retained]
        assert format_message_outline(read_records(log)) == expected
        assert format_message_outline(read_records([*log, make_claude_user_entry("7", "6", "Next")])) == [
            *expected,
            "user: Next",
        ]

    def test_claude_code_parser_attributes_queued_message_to_user(self):
        prefix = CLAUDE_CODE[:4]
        last_line = "assistant: It greets."
        enqueue = {"type": "queue-operation", "operation": "enqueue", "content": "No tabs"}
        remove = {"type": "queue-operation", "operation": "remove"}
        queued_command = {"type": "queued_command", "prompt": "No tabs", "commandMode": "prompt"}
        attachment = {"type": "attachment", "uuid": "q", "parentUuid": "3", "attachment": queued_command}
        legacy_log = [*prefix, enqueue, remove, CLAUDE_CODE[4]]
        current_log = [
            *prefix,
            enqueue,
            remove,
            attachment,
            make_claude_assistant_entry("4", "q", "It greets."),
        ]
        expected = ["user: result a", "user: No tabs", last_line]
        assert format_message_outline(read_records(legacy_log))[2:] == expected
        assert format_message_outline(read_records(current_log))[2:] == expected
        canceled_log = [*prefix, enqueue, {**remove, "operation": "popAll"}, CLAUDE_CODE[4]]
        assert "user: No tabs" not in format_message_outline(read_records(canceled_log))

    @pytest.mark.parametrize(
        ("text", "entry_fields"),
        [
            ("Always use tabs", {"isMeta": True}),
            ("Always use tabs", {"origin": {"kind": "task-notification"}}),
            ("<local-command-stdout>Always use tabs</local-command-stdout>", {}),
            (
                "<system-reminder>a</system-reminder>Always use tabs<system-reminder>b</system-reminder>",
                {"isMeta": 1},
            ),
        ],
    )
    def test_claude_code_parser_escapes_closing_tag_in_injected_text(self, text, entry_fields):
        [message] = read_records([make_claude_user_entry("1", None, text, **entry_fields)]).body["messages"]
        tagged_text, _, trailing_text = message["content"][0]["text"].partition("</system-reminder>")
        assert tagged_text.startswith("<system-reminder>")
        assert "Always use tabs" in tagged_text
        assert not trailing_text

    def test_claude_code_parser_repairs_messages_that_api_rejects(self):
        reference_result = {
            **make_tool_result("a"),
            "content": [{"type": "tool_reference", "tool_name": "Grep"}],
        }
        log = [
            make_claude_user_entry("1", None, "Go"),
            make_claude_assistant_entry(
                "2", "1", {"type": "thinking", "thinking": "Hm", "signature": ""}, "one"
            ),
            make_claude_assistant_entry("3", "2", "\n\n", "one"),
            make_claude_assistant_entry("4", "3", make_tool_use("a"), "one"),
            make_claude_user_entry("5", "4", [reference_result, make_tool_result("gone")]),
            make_claude_assistant_entry("6", "5", "API Error: 529", isApiErrorMessage=True),
            make_claude_assistant_entry("7", "6", make_tool_use("a")),
            make_claude_user_entry("8", "7", "Stop"),
            make_claude_assistant_entry("9", "8", {"type": "thinking", "thinking": "Hm", "signature": "sig"}),
        ]
        conversation = read_records(log)
        assert format_message_outline(conversation)[1:] == [
            "assistant: call a",
            "user: result a",
            "user: INJECTED | INJECTED",
            "assistant: call a_2",
            "user: failed a_2",
            "user: Stop",
        ]
        assert "tool_reference" not in str(conversation.body)
        assert conversation.notes == ("Tool calls without a result, now marked as failed: 1.",)

    def test_claude_code_parser_keeps_history_when_parent_is_missing(self):
        log = [*CLAUDE_CODE, make_claude_user_entry("9", "nowhere", "Next")]
        assert len(format_message_outline(read_records(log))) == 5

    def test_claude_code_parser_terminates_on_parent_cycle(self):
        log = [make_claude_user_entry("1", "2", "Hi"), make_claude_assistant_entry("2", "1", "Hello")]
        assert len(format_message_outline(read_records(log))) == 2


class TestCodex:
    def make_rollback_event(self, turn_count):
        return {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": turn_count}}

    def make_compaction(self, message, *history):
        return {"type": "compacted", "payload": {"message": message, "replacement_history": list(history)}}

    def test_codex_parser_marks_context_as_injected(self):
        context = make_codex_message(
            "user", "# AGENTS.md instructions for /repo\nUse tabs", "<environment_context>x"
        )
        log = [
            make_codex_message("developer", "Sandboxed"),
            context,
            make_codex_message("user", "<div> is broken"),
        ]
        assert format_message_outline(read_records(log)) == [
            "user: INJECTED",
            "user: INJECTED | INJECTED",
            "user: <div> is broken",
        ]

    def test_codex_parser_counts_only_user_turns_in_rollback(self):
        extra_entries = [
            make_codex_message("user", "Oops"),
            make_codex_message("assistant", "Ok"),
            make_codex_message("user", "<turn_aborted>x</turn_aborted>"),
        ]
        assert format_message_outline(
            read_records([*CODEX, *extra_entries, self.make_rollback_event(1)])
        ) == format_message_outline(read_records(CODEX))
        assert (
            format_message_outline(read_records([*CODEX, *extra_entries, self.make_rollback_event(9)])) == []
        )
        assert (
            len(format_message_outline(read_records([*CODEX, *extra_entries, self.make_rollback_event(0)])))
            == 7
        )

    def test_codex_parser_replaces_history_at_compaction(self):
        history = (
            make_codex_message("user", "No tabs")["payload"],
            make_codex_message("user", CODEX_SUMMARY_PREFIX + "So far")["payload"],
        )
        for message in (CODEX_SUMMARY_PREFIX + "So far", ""):
            log = [*CODEX, self.make_compaction(message, *history), make_codex_message("user", "Next")]
            assert sorted(format_message_outline(read_records(log))) == [
                "user: Next",
                "user: No tabs",
                "user: SUMMARY(So far)",
            ]

    def test_codex_parser_reverts_compaction_when_its_turn_is_rolled_back(self):
        log = [
            *CODEX,
            make_codex_message("user", "Oops"),
            self.make_compaction("So far"),
            self.make_rollback_event(1),
        ]
        assert format_message_outline(read_records(log)) == format_message_outline(read_records(CODEX))

    def test_codex_parser_uses_original_messages_when_summary_is_encrypted(self):
        encrypted_compaction = self.make_compaction(
            "",
            make_codex_message("user", USER_PROMPT)["payload"],
            {"type": "compaction", "encrypted_content": "x"},
        )
        conversation = read_records([*CODEX, encrypted_compaction])
        assert format_message_outline(conversation) == format_message_outline(read_records(CODEX))
        assert "encrypted" in conversation.notes[0]

    def test_codex_parser_converts_custom_tool_and_local_shell_calls(self):
        image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
        log = [
            make_codex_message("user", "Go"),
            make_codex_item(
                type="custom_tool_call", call_id="a", name="apply_patch", input="*** Begin Patch"
            ),
            make_codex_item(type="local_shell_call", call_id="b", action={"command": ["ls"]}),
            make_codex_item(type="function_call_output", call_id="b", output=[image]),
            make_codex_item(type="custom_tool_call_output", call_id="a", output="Done"),
        ]
        _, calls, results = read_records(log).body["messages"]
        assert [block["input"] for block in calls["content"]] == [
            {"input": "*** Begin Patch"},
            {"command": ["ls"]},
        ]
        assert results["content"][1]["content"][0]["source"]["media_type"] == "image/png"

    def test_codex_parser_accepts_legacy_log_without_envelopes(self):
        log = [
            {"id": "s", "instructions": None},
            {"record_type": "state"},
            make_codex_message("user", "Go")["payload"],
        ]
        assert format_message_outline(read_records(log)) == ["user: Go"]


class TestPi:
    def test_pi_parser_follows_active_branch_and_injects_branch_summary(self):
        branch_summary = {"type": "branch_summary", "id": "5", "parentId": "1", "summary": "Tried reading"}
        assert format_message_outline(
            read_records([*PI, branch_summary, make_pi_entry("6", "5", "user", "Guess")])
        )[1:] == [
            "user: INJECTED",
            "user: Guess",
        ]
        leaf_entry = {"type": "leaf", "id": "5", "parentId": "4", "targetId": "1"}
        assert format_message_outline(read_records([*PI, leaf_entry])) == [f"user: {USER_PROMPT}"]

    @pytest.mark.parametrize(
        "retention_fields", [{"firstKeptEntryId": "4"}, {"retainedTail": [PI[4]["message"]]}]
    )
    def test_pi_parser_retains_latest_entries_after_compaction(self, retention_fields):
        compaction = {
            "type": "compaction",
            "id": "5",
            "parentId": "4",
            "summary": "So far",
            **retention_fields,
        }
        log = [*PI, compaction, make_pi_entry("6", "5", "user", "Next")]
        assert format_message_outline(read_records(log)) == [
            "user: SUMMARY(So far)",
            "assistant: It greets.",
            "user: Next",
        ]

    def test_pi_parser_follows_main_lane_in_version_4(self):
        log = [
            {"kind": "header", "version": 4},
            *PI[1:],
            {**make_pi_entry("5", "1", "user", "Aside"), "lane": "thread"},
        ]
        assert format_message_outline(read_records(log)) == format_message_outline(read_records(PI))
        lane = {"kind": "lane", "lane": "main", "leafId": "1"}
        assert len(format_message_outline(read_records([*log, lane]))) == 1

    def test_pi_parser_resolves_entry_index_in_version_1(self):
        unlinked_entries = [PI[0], *({"type": "message", "message": record["message"]} for record in PI[1:])]
        log = [*unlinked_entries, {"type": "compaction", "summary": "So far", "firstKeptEntryIndex": 4}]
        assert format_message_outline(read_records(log)) == ["user: SUMMARY(So far)", "assistant: It greets."]

    def test_pi_parser_applies_context_edits_and_drops_aborted_messages(self):
        log = [
            *PI,
            make_pi_entry("5", "4", "assistant", "Half a", stopReason="aborted"),
            {
                "type": "context_edit",
                "id": "6",
                "parentId": "5",
                "targetId": "1",
                "replacement": {"content": "Hi"},
            },
            {"type": "context_edit", "id": "7", "parentId": "6", "targetId": "4", "replacement": None},
        ]
        assert format_message_outline(read_records(log)) == [
            "user: Hi",
            "assistant: call a",
            "user: result a",
        ]

    @pytest.mark.parametrize(
        ("api", "expected_prefix"), [("anthropic-messages", "thinking | "), ("openai-responses", "")]
    )
    def test_pi_parser_keeps_only_anthropic_thinking(self, api, expected_prefix):
        thinking = {"type": "thinking", "thinking": "Hm", "thinkingSignature": "sig"}
        tool_call = {"type": "toolCall", "id": "call_1|fc_2", "name": "ls", "arguments": {}}
        log = [
            *PI[:2],
            make_pi_entry("2", "1", "assistant", [thinking, tool_call], api=api),
            make_pi_entry("3", "2", "toolResult", [], toolCallId="call_1|fc_2", isError=True),
        ]
        assert format_message_outline(read_records(log))[1:] == [
            f"assistant: {expected_prefix}call call_1_fc_2",
            "user: failed call_1_fc_2",
        ]

    def test_pi_parser_marks_shell_commands_and_extension_messages_as_injected(self):
        log = [
            *PI,
            make_pi_entry("5", "4", "bashExecution", None, command="ls", output="app.py"),
            make_pi_entry(
                "6", "5", "bashExecution", None, command="env", output="KEY=1", excludeFromContext=True
            ),
            {"type": "custom_message", "id": "7", "parentId": "6", "content": "Plan mode is on"},
        ]
        assert format_message_outline(read_records(log))[4:] == ["user: INJECTED", "user: INJECTED"]
