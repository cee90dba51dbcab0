"""Minimal logs in each agent's native format, and helpers to inspect the parsed result."""

import json

from compactd.formats import read_conversation
from compactd.history.framing import parse_summary_frame


def encode_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read_records(records, **options):
    return read_conversation(encode_jsonl(records).encode(), **options)


def format_message_outline(conversation):
    """Return one short line per message, such as `assistant: Looking. | call a`."""
    return [
        f"{message['role']}: {' | '.join(map(_format_block_label, message['content']))}"
        for message in conversation.body["messages"]
    ]


def _format_block_label(block):
    match block["type"]:
        case "text" if summary_parts := parse_summary_frame(block["text"]):
            return f"SUMMARY({summary_parts[0]})"
        case "text" if block["text"].startswith("<system-reminder>"):
            return "INJECTED"
        case "text":
            return block["text"]
        case "tool_use":
            return f"call {block['id']}"
        case "tool_result":
            return f"{'failed' if block.get('is_error') else 'result'} {block['tool_use_id']}"
    return block["type"]


def make_tool_use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": "src/app.py"}}


def make_tool_result(call_id):
    return {"type": "tool_result", "tool_use_id": call_id, "content": "print('hi')"}


def make_claude_user_entry(uuid, parent_id, content, **fields):
    message = {"role": "user", "content": content}
    return {"type": "user", "uuid": uuid, "parentUuid": parent_id, "message": message, **fields}


def make_claude_assistant_entry(uuid, parent_id, block, reply_id=None, **fields):
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    message = {"id": reply_id or f"msg_{uuid}", "role": "assistant", "model": "claude-x", "content": [block]}
    return {"type": "assistant", "uuid": uuid, "parentUuid": parent_id, "message": message, **fields}


def make_codex_item(**payload):
    return {"type": "response_item", "payload": payload}


def make_codex_message(role, *texts):
    part_type = "output_text" if role == "assistant" else "input_text"
    return make_codex_item(
        type="message", role=role, content=[{"type": part_type, "text": text} for text in texts]
    )


def make_pi_entry(entry_id, parent_id, role, content, **fields):
    content = [{"type": "text", "text": content}] if isinstance(content, str) else content
    message = {"role": role, "content": content, **fields}
    return {"type": "message", "id": entry_id, "parentId": parent_id, "message": message}


USER_PROMPT = "src/app.py 를 읽어 줘"
MESSAGES = [
    {"role": "user", "content": USER_PROMPT},
    {"role": "assistant", "content": [make_tool_use("a")]},
    {"role": "user", "content": [make_tool_result("a")]},
    {"role": "assistant", "content": "It greets."},
]
BLOCK = {"type": "compaction", "content": "요약: the user wants app.py read.", "signature": "EqQBCkYIBxgCKkA"}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": USER_PROMPT},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "Read", "arguments": '{"n": 1}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "print('hi')"},
    {"role": "assistant", "content": "It greets."},
]
CLAUDE_CODE = [
    {"type": "file-history-snapshot", "messageId": "1"},
    make_claude_user_entry("1", None, USER_PROMPT),
    make_claude_assistant_entry("2", "1", {**make_tool_use("a"), "caller": {"type": "direct"}}),
    make_claude_user_entry("3", "2", [make_tool_result("a")]),
    make_claude_assistant_entry("4", "3", "It greets."),
]
CODEX = [
    {"type": "session_meta", "payload": {"id": "s", "base_instructions": {"text": "Be brief."}}},
    {"type": "turn_context", "payload": {"model": "gpt-x"}},
    make_codex_message("user", USER_PROMPT),
    {"type": "event_msg", "payload": {"type": "user_message", "message": USER_PROMPT}},
    make_codex_item(type="reasoning", summary=[], encrypted_content="gAAAAABopaque"),
    make_codex_item(type="function_call", name="Read", arguments='{"n": 1}', call_id="a"),
    make_codex_item(type="function_call_output", call_id="a", output="print('hi')"),
    make_codex_message("assistant", "It greets."),
]
PI = [
    {"type": "session", "version": 3, "id": "s"},
    make_pi_entry("1", None, "user", USER_PROMPT),
    make_pi_entry(
        "2", "1", "assistant", [{"type": "toolCall", "id": "a", "name": "Read", "arguments": {"n": 1}}]
    ),
    make_pi_entry("3", "2", "toolResult", "print('hi')", toolCallId="a", isError=False),
    make_pi_entry("4", "3", "assistant", "It greets.", model="claude-x", stopReason="stop"),
]
RESPONSE = {"type": "message", "role": "assistant", "model": "m", "content": [BLOCK], "usage": {}}
EVENTS = [
    {"type": "message_start", "message": {**RESPONSE, "content": []}},
    {"type": "content_block_start", "index": 0, "content_block": BLOCK},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "compaction"}, "usage": {"output_tokens": 0}},
    {"type": "message_stop"},
]


def encode_event_stream(events):
    return "".join(f"event: {event['type']}\ndata: {encode_jsonl([event])}\n" for event in events)


def encode_json_document(value):
    return json.dumps(value, ensure_ascii=False, indent=2) + "\n"


SAMPLES = {
    "Messages body": encode_json_document({"model": "m", "max_tokens": 100, "messages": MESSAGES}),
    "list of messages": encode_json_document(MESSAGES),
    "JSON Lines of messages": encode_jsonl(MESSAGES),
    "snapshot": encode_json_document(
        {"beta": "compact-2026-09-04", "compaction_block": BLOCK, "tail": MESSAGES}
    ),
    "compaction block": encode_json_document(BLOCK),
    "API response": encode_json_document(RESPONSE),
    "event stream": encode_event_stream(EVENTS),
    "OpenAI chat": encode_json_document({"model": "m", "messages": CHAT}),
    "Claude Code log": encode_jsonl(CLAUDE_CODE),
    "Codex log": encode_jsonl(CODEX),
    "pi log": encode_jsonl(PI),
}


def make_claude_compact_boundary(uuid, **fields):
    return {"type": "system", "subtype": "compact_boundary", "uuid": uuid, "parentUuid": None, **fields}
