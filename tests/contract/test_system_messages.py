"""Mid-conversation system messages and their tool changes."""

import pytest

from tests.support.gateway import ON_DEMAND_BETA, THRESHOLD_BETA
from tests.support.messages import (
    convert_to_assistant_message,
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_system_message,
    make_tool,
    make_tool_result,
    make_tool_use,
    make_user_message,
)

CLEAR_AT_BETA = "mid-conversation-system-clear-at-2026-08-21"
TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"
INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
TOOLS = [make_tool("search"), make_tool("delete"), make_tool("deploy", defer_loading=True)]
INLINE_TOOL = {
    "name": "convert",
    "description": "Converts.",
    "input_schema": {
        "type": "object",
        "properties": {"unit": {"type": "string", "default": None, "maximum": 1.0}},
    },
}


def make_tool_addition(name):
    return {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}


def make_tool_removal(name):
    return {**make_tool_addition(name), "type": "tool_removal"}


def make_tool_definition(definition):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}


def make_tool_change_turn(*changes):
    return [make_user_message("Hi"), make_system_message(*changes), make_assistant_message("Hello.")]


def get_active_tool_names(api):
    """Return the names of the callable tools in the last upstream request, after applying tool changes."""
    body = api.last_request.body
    names = {
        tool.get("function", tool)["name"] for tool in body.get("tools", []) if not tool.get("defer_loading")
    }
    for message in body["messages"]:
        if message["role"] != "system" or api.upstream.kind != "anthropic":
            continue
        for block in message["content"]:
            if "tool" in block:
                name = block["tool"].get("definition", block["tool"])["name"]
                if block["type"] == "tool_addition":
                    names.add(name)
                else:
                    names.discard(name)
    return names


def test_gateway_validates_system_message_position(api):
    system_message = make_system_message("Be brief.")
    for messages in (
        [system_message, make_user_message("Hi")],
        [make_user_message("Hi"), system_message, make_user_message("Hi")],
        [make_user_message("Hi"), make_assistant_message("Hello."), system_message],
        [
            make_user_message("Hi"),
            make_assistant_message(make_tool_use("a")),
            system_message,
            make_user_message(make_tool_result("a", "x")),
        ],
    ):
        assert "system message" in api.get_rejection_error(messages)["message"]
    api.send_request([make_assistant_message(api.request_compaction_block(make_dialogue(1))), system_message])
    assert api.last_request.text.rstrip().count("Be brief.") == 1


def test_gateway_preserves_system_message_order(api):
    api.send_request(
        [
            make_user_message("First."),
            make_system_message("Be brief."),
            make_assistant_message("Second."),
            make_user_message("Third."),
        ],
        system="Top.",
    )
    expected_order = ["Top.", "First.", "Be brief.", "Second."]
    assert sorted(expected_order, key=api.last_request.text.index) == expected_order


def test_system_message_clear_at_expires_on_next_user_message(api, surface):
    history = [make_user_message("Hi"), make_system_message("Only now.", clear_at="next_user_message")]
    assert CLEAR_AT_BETA in api.get_rejection_error(history)["message"]
    api.send_request(history, CLEAR_AT_BETA)
    assert "Only now." in api.last_request.text
    api.send_request([*history, make_assistant_message("Hello."), make_user_message("Again.")], CLEAR_AT_BETA)
    if surface == "chat":
        assert "Only now." not in api.last_request.text
    else:
        assert api.last_request.body["messages"][1] == history[1]
        assert CLEAR_AT_BETA in api.last_request.headers["anthropic-beta"]


def test_system_message_expires_once_summarized(api):
    block = api.request_compaction_block(
        [
            make_user_message("Hi"),
            make_system_message("Answer in French."),
            make_assistant_message("Bonjour."),
            make_user_message("More."),
            make_system_message("Be brief."),
        ]
    )
    api.send_request([make_assistant_message(block), make_user_message("Go on.")])
    assert "French" not in api.last_request.text


def test_tool_changes_update_active_tools(api):
    api.send_request([make_user_message("Hi")], tools=TOOLS)
    assert get_active_tool_names(api) == {"search", "delete"}
    api.send_request(
        [
            *make_tool_change_turn(
                make_tool_addition("deploy"), make_tool_removal("delete"), make_tool_definition(INLINE_TOOL)
            ),
            make_user_message("Go."),
        ],
        INLINE_TOOLS_BETA,
        tools=TOOLS,
    )
    assert get_active_tool_names(api) == {"search", "deploy", "convert"}


def test_gateway_requires_beta_and_known_tool_name_for_tool_changes(api):
    assert (
        TOOL_CHANGES_BETA
        in api.get_rejection_error(make_tool_change_turn(make_tool_removal("delete")), tools=TOOLS)["message"]
    )
    assert (
        INLINE_TOOLS_BETA
        in api.get_rejection_error(
            make_tool_change_turn(make_tool_definition(INLINE_TOOL)), TOOL_CHANGES_BETA, tools=TOOLS
        )["message"]
    )
    assert (
        api.get_error_code(
            make_tool_change_turn(make_tool_addition("unknown")), TOOL_CHANGES_BETA, tools=TOOLS
        )
        == "tool_reference_unresolved"
    )


def test_compaction_block_accumulates_net_tool_changes(api):
    betas = (ON_DEMAND_BETA, INLINE_TOOLS_BETA)
    cached_tool = {**INLINE_TOOL, "cache_control": {"type": "ephemeral"}}
    history = make_tool_change_turn(
        make_tool_removal("search"), make_tool_removal("delete"), make_tool_definition(cached_tool)
    ) + make_tool_change_turn(make_tool_addition("search"))
    first_block = api.request_compaction_block(history, *betas, tools=TOOLS)
    assert first_block["tool_changes"] == [make_tool_removal("delete"), make_tool_definition(INLINE_TOOL)]
    later_history = [
        make_assistant_message(first_block),
        *make_tool_change_turn(make_tool_addition("deploy"), make_tool_removal("convert")),
    ]
    api.send_request([make_assistant_message(first_block), make_user_message("Go.")], *betas, tools=TOOLS)
    assert get_active_tool_names(api) == {"search", "convert"}
    api.send_request([*later_history, make_user_message("Go.")], *betas, tools=TOOLS)
    assert get_active_tool_names(api) == {"search", "deploy"}
    assert api.request_compaction_block(later_history, *betas, tools=TOOLS)["tool_changes"] == [
        make_tool_removal("delete"),
        make_tool_addition("deploy"),
    ]
    assert "tool_changes" not in api.request_compaction_block(
        make_tool_change_turn(make_tool_removal("delete"), make_tool_addition("delete")), *betas, tools=TOOLS
    )
    assert "tool_changes" not in api.request_compaction_block(
        make_tool_change_turn(make_tool_removal("delete")), ON_DEMAND_BETA, TOOL_CHANGES_BETA, tools=TOOLS
    )


def test_block_signature_accepts_model_dump_but_rejects_schema_change(contract_client_factory):
    api = contract_client_factory()
    betas = [ON_DEMAND_BETA, INLINE_TOOLS_BETA]
    reply = api.client.beta.messages.create(
        model="test-model",
        max_tokens=500,
        messages=make_tool_change_turn(make_tool_definition(INLINE_TOOL)),
        betas=betas,
        compaction={"type": "summarize"},
    )
    dumped_block = reply.content[0].model_dump()
    unit_schema = dumped_block["tool_changes"][0]["tool"]["definition"]["input_schema"]["properties"]["unit"]
    unit_schema["maximum"] = 1
    for block in (reply.content[0], dumped_block):
        api.send_request([make_assistant_message(block), make_user_message("Go.")], *betas)
        assert get_active_tool_names(api) == {"convert"}
    del unit_schema["default"]
    assert (
        api.get_error_code([make_assistant_message(dumped_block)], *betas)
        == "compaction_tool_changes_mismatch"
    )


def test_summarize_rejects_tool_changes_over_limit(api_factory):
    history = make_tool_change_turn(make_tool_removal("search"), make_tool_removal("delete"))
    fields = {"tools": TOOLS, "compaction": {"type": "summarize"}}
    assert (
        api_factory(max_tool_changes=1).get_error_code(history, ON_DEMAND_BETA, INLINE_TOOLS_BETA, **fields)
        == "compaction_too_many_tool_references"
    )


@pytest.mark.parametrize("beta", [TOOL_CHANGES_BETA, INLINE_TOOLS_BETA])
def test_threshold_compaction_preserves_tool_removal(api, beta):
    fields = {"tools": TOOLS, "context_management": make_compact_config(2000)}
    reply = api.send_request(
        [
            *make_tool_change_turn(make_tool_removal("delete")),
            *make_dialogue(20, 200),
            make_user_message("Go."),
        ],
        THRESHOLD_BETA,
        beta,
        **fields,
    )
    assert reply["content"][0]["type"] == "compaction"
    assert get_active_tool_names(api) == {"search"}
    api.send_request(
        [convert_to_assistant_message(reply), make_user_message("Go on.")], THRESHOLD_BETA, beta, **fields
    )
    assert get_active_tool_names(api) == {"search"}


@pytest.mark.on("messages", "wrap")
def test_gateway_accepts_system_message_after_server_tool_result_or_null_block(api):
    server_tool_call = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    server_tool_result = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
    for blocks in ([server_tool_call, server_tool_result], [{"type": "compaction", "content": None}]):
        api.send_request(
            [make_user_message("Hi"), make_assistant_message(*blocks), make_system_message("Be brief.")]
        )
        assert api.last_request.body["messages"][-1] == make_system_message("Be brief.")


def test_system_message_effort_expires_once_summarized(api):
    history = [make_user_message("Hi"), {"role": "system", "output_config": {"effort": "low"}, "content": []}]
    api.send_request(history)
    assert b'"low"' in api.last_request.raw
    api.send_request(
        [
            make_assistant_message(
                api.request_compaction_block([*history, make_assistant_message("Hello.")])
            ),
            make_user_message("Go on."),
        ]
    )
    assert b'"low"' not in api.last_request.raw
