"""Minimal history files in the formats of opencode, Cline, Roo Code, mini-swe-agent and the frameworks."""

from tests.formats.logs import CHAT, CODEX, USER_PROMPT, make_tool_result, make_tool_use

TOOL_OUTPUT = "print('hi')"


def make_text_part(text, **fields):
    return {"type": "text", "text": text, **fields}


def make_opencode_message(message_id, role, *parts, **info):
    return {
        "info": {"id": message_id, "role": role, **info},
        "parts": [{"id": f"{message_id}.{index}", **part} for index, part in enumerate(parts)],
    }


def make_opencode_call(call_id, status="completed", **state):
    state = {"status": status, "input": {"n": 1}, **state}
    return {"type": "tool", "tool": "Read", "callID": call_id, "state": state}


def make_cline_message(role, *blocks, **fields):
    return {
        "role": role,
        "content": [make_text_part(block) if isinstance(block, str) else block for block in blocks],
        **fields,
    }


def make_trajectory(*messages):
    return {"info": {}, "messages": [*CHAT[:2], *messages], "trajectory_format": "mini-swe-agent-1.1"}


STEP_MARKERS = ({"type": "step-start"}, {"type": "step-finish", "reason": "stop"})
OPENCODE = {
    "info": {"id": "ses_1", "title": "Read a file"},
    "messages": [
        make_opencode_message("1", "user", make_text_part(USER_PROMPT), summary={"diffs": []}),
        make_opencode_message(
            "2",
            "assistant",
            STEP_MARKERS[0],
            make_opencode_call("a", output=TOOL_OUTPUT),
            STEP_MARKERS[1],
            modelID="m",
        ),
        make_opencode_message(
            "3",
            "assistant",
            STEP_MARKERS[0],
            {"type": "reasoning", "text": "Hm"},
            make_text_part("It greets."),
            STEP_MARKERS[1],
        ),
    ],
}
ENVIRONMENT_DETAILS = (
    "<environment_details>\n# Open Tabs\n<task>Not the user's</task>\n</environment_details>"
)
CLINE = [
    make_cline_message("user", f"<task>\n{USER_PROMPT}\n</task>", ENVIRONMENT_DETAILS),
    make_cline_message(
        "assistant", "<thinking>Use <read_file><a>.</thinking>\n<read_file>\n<path>a.py</path>\n</read_file>"
    ),
    make_cline_message("user", "[read_file for 'a.py'] Result:", TOOL_OUTPUT, ENVIRONMENT_DETAILS),
    make_cline_message(
        "assistant", "<attempt_completion>\n<result>\nIt greets.\n</result>\n</attempt_completion>"
    ),
]
ROO = [
    make_cline_message("user", f"<user_message>\n{USER_PROMPT}\n</user_message>", ENVIRONMENT_DETAILS, ts=1),
    {"type": "reasoning", "encrypted_content": "x"},
    make_cline_message("assistant", {"type": "reasoning", "text": "Hm"}, make_tool_use("read_file")),
    make_cline_message("user", make_tool_result("read_file"), ENVIRONMENT_DETAILS),
    make_cline_message(
        "assistant", {**make_tool_use("b"), "name": "attempt_completion", "input": {"result": "It greets."}}
    ),
]
MINI_SWE_AGENT = make_trajectory(
    {**CHAT[2], "extra": {"actions": [{"command": "cat app.py", "tool_call_id": "a"}]}},
    {**CHAT[3], "extra": {"returncode": 0}},
    {**CHAT[4], "extra": {"actions": []}},
)
LANGCHAIN = [
    {"type": "system", "data": {"content": "Be brief."}},
    {"type": "human", "data": {"content": USER_PROMPT}},
    {
        "type": "ai",
        "data": {"content": [make_tool_use("a")], "tool_calls": [{"name": "Read", "args": {}, "id": "a"}]},
    },
    {"type": "tool", "data": {"content": TOOL_OUTPUT, "tool_call_id": "a"}},
    {"type": "ai", "data": {"content": "It greets."}},
]
_CALL = {"tool_name": "Read", "tool_call_id": "a"}
PYDANTIC_AI = [
    {
        "kind": "request",
        "parts": [
            {"part_kind": "system-prompt", "content": "Be brief."},
            {"part_kind": "user-prompt", "content": USER_PROMPT},
        ],
    },
    {"kind": "response", "parts": [{"part_kind": "tool-call", "args": "{}", **_CALL}]},
    {"kind": "request", "parts": [{"part_kind": "tool-return", "content": {"text": TOOL_OUTPUT}, **_CALL}]},
    {"kind": "response", "parts": [{"part_kind": "text", "content": "It greets."}]},
]
ITEMS = [record["payload"] for record in CODEX if record["type"] == "response_item"]
RESPONSES = {"model": "m", "instructions": "Be brief.", "input": ITEMS}
FILES = {
    "OpenAI Responses input": RESPONSES,
    "opencode export": OPENCODE,
    "Cline or Roo Code history": CLINE,
    "mini-swe-agent trajectory": MINI_SWE_AGENT,
    "LangChain history": LANGCHAIN,
    "pydantic-ai history": PYDANTIC_AI,
}
