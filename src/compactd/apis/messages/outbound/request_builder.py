"""Builds the headers and the body of a request to a Messages upstream."""

from compactd.apis.chat.outbound.dialect import UNSIGNED_THINKING_PREFIX
from compactd.apis.protocol import Caller
from compactd.history.messages import Json

_FIRST_VERSION = "2023-06-01"


def build_headers(caller: Caller) -> dict[str, str]:
    """Return the version, beta and authentication headers for `caller`."""
    # The first version is the default, because later ones reject sampling fields.
    headers = {"anthropic-version": _FIRST_VERSION, **caller.headers}
    if caller.betas:
        headers["anthropic-beta"] = ",".join(caller.betas)
    if caller.key:
        headers["authorization"] = f"Bearer {caller.key}"
        is_oauth_token = caller.key.startswith("sk-ant-oat")
        if headers["anthropic-version"] == _FIRST_VERSION and not is_oauth_token:
            headers["x-api-key"] = caller.key
    return headers


def _is_unsigned_thinking(block: Json) -> bool:
    return block["type"] == "thinking" and str(block.get("signature")).startswith(UNSIGNED_THINKING_PREFIX)


def strip_unsigned_thinking(body: Json) -> Json:
    """Return `body` without the thinking blocks from chat upstreams, which have no valid signature."""
    messages = []
    for message in body["messages"]:
        content = message.get("content")
        if message["role"] != "assistant" or isinstance(content, str) or not content:
            messages.append(message)
        elif signed_content := [block for block in content if not _is_unsigned_thinking(block)]:
            messages.append({**message, "content": signed_content})
    return {**body, "messages": messages}
