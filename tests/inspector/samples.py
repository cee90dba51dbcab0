"""Sample blocks, items and request builders for the inspector tests."""

import json
from pathlib import Path

from compactd.apis.responses.encrypted_content import ItemContent, encode_compaction_item
from compactd.history.signing import Signer
from tests.formats.agent_files import FILES
from tests.formats.logs import SAMPLES

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "agent-conversation.json"
SIGNING_KEY = "k" * 32
ON_DEMAND_BETA, THRESHOLD_BETA = "compact-2026-09-04", "compact-2026-01-12"
UNSIGNED_BLOCK = {"type": "compaction", "content": "The user wants app.py read."}
COMPACTD_BLOCK = Signer([SIGNING_KEY]).sign_block(UNSIGNED_BLOCK)
ANTHROPIC_BLOCK = {
    **UNSIGNED_BLOCK,
    "signature": "EqQBCkYIBxgCKkA0ZjFh",
    "encrypted_content": "RXBpc29kaWMgbWVtb3J5",
}
THINKING_BLOCK = {"type": "thinking", "thinking": "Hm.", "signature": "RXJVQkNrWUlCeGdDSWtB"}
SUMMARY = "The user wants app.py read."
COMPACTION_ITEM = encode_compaction_item(
    ItemContent(SUMMARY, [("developer", "Answer in French.")]), Signer([SIGNING_KEY])
)
ITEMS = [
    {"role": "user", "content": "Read app.py, and never touch the lock file."},
    {"type": "function_call", "call_id": "a", "name": "read", "arguments": '{"path": "src/db.py"}'},
    {"type": "function_call_output", "call_id": "a", "output": "print('hi')"},
    {"role": "user", "content": "Now go on with the next step."},
]
COMPACTED_ITEMS = [ITEMS[3], COMPACTION_ITEM]


def _make_message(role, parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def make_user_message(*parts):
    return _make_message("user", parts)


def make_assistant_message(*parts):
    return _make_message("assistant", parts)


def make_request_body(*messages, **fields):
    return {"model": "m", "max_tokens": 100, **fields, "messages": list(messages)}


def make_snapshot(block, *tail, beta=ON_DEMAND_BETA):
    return {
        "beta": beta,
        "model": "m",
        "system": None,
        "tools": None,
        "compaction_block": block,
        "tail": list(tail),
    }


API_KEY = "sk-ant-api03-" + "A1b2" * 10
SAMPLE_TEXTS = SAMPLES | {kind: json.dumps(value) for kind, value in FILES.items()}
