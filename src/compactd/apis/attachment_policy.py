"""Selects the attachments that may be rejected, and formats the note that replaces the others."""

from itertools import takewhile

from compactd.history.framing import parse_summary_frame
from compactd.history.injected_text import is_injected_text
from compactd.history.messages import Json, iter_blocks

ATTACHMENT_TYPES = frozenset({"image", "document", "container_upload"})


def format_omission_note(description: str) -> str:
    """Return the placeholder text for the unsupported content that `description` names."""
    return f"[{description} was here. It could not be shown, because this model's server does not accept it.]"


def find_new_block_ids(messages: list[Json]) -> set[int]:
    """Return the `id()` of each block in the latest user input of `messages`, which may be rejected.

    After a rejection, agent CLIs keep the message and append the next user input, often merged into it. A
    block is therefore no longer new once another message or a second user text follows it.
    """
    non_system_messages = (message for message in reversed(messages) if message["role"] != "system")
    turn = list(takewhile(lambda message: message["role"] == "user", non_system_messages))
    # Claude Code adds a PDF that a tool has read as a sibling of the tool result.
    if any(block["type"] == "tool_result" for block in iter_blocks(turn)):
        return set()
    latest_blocks = list(iter_blocks(turn[:1]))
    texts = {index: block["text"] for index, block in enumerate(latest_blocks) if block["type"] == "text"}
    user_text_indexes = [
        index for index, text in texts.items() if not is_injected_text(text) and not parse_summary_frame(text)
    ]
    # A summary message includes the attachments of the summarized turn.
    if not user_text_indexes and any(map(parse_summary_frame, texts.values())):
        return set()
    return set(
        map(id, latest_blocks[user_text_indexes[-1] :] if len(user_text_indexes) > 1 else latest_blocks)
    )
