"""Implements `compactd.recall()`, which searches a conversation's messages."""

from typing import Any

from compactd.errors import CompactdError
from compactd.formats import Conversation, conversation_from, read_conversation
from compactd.history.messages import Json, encode_json, get_blocks
from compactd.history.schema_validation import find_first_schema_problem
from compactd.search import DEFAULT_BUDGET, Passage, SearchIndex, find_passages


def recall(messages: Any, query: str, budget: int = DEFAULT_BUDGET) -> list[Passage]:
    """Search a conversation for passages that match `query`, without calling a model or storing data.

    Args:
        messages: A conversation in any format that `compact()` accepts.
        query: The search text.
        budget: The maximum total size of the passages, in tokens.

    Returns:
        The matching passages, best match first, with secrets redacted.

    Raises:
        CompactdError: If `messages` is malformed, `query` is not a string, or `budget` is not a positive
            integer.
    """
    if not isinstance(query, str):
        raise CompactdError(f"`query` must be a string, got {type(query).__name__}.")
    if type(budget) is not int or budget < 1:
        raise CompactdError(f"`budget` must be an integer of at least 1, got {budget!r}.")
    conversation = conversation_from(messages)
    if conversation.kind.is_log:
        conversation = read_conversation(encode_json(conversation.source).encode(), whole_log=True)
    return find_passages(build_search_index(conversation), query, budget)


def build_search_index(conversation: Conversation) -> SearchIndex:
    """Build a search index for `conversation`. Raise `CompactdError` if a message is malformed."""
    messages: list[Json] = conversation.body["messages"]
    if messages and (problem := find_first_schema_problem({"messages": messages})):
        raise CompactdError(problem.to_api_error().message)
    if (translation := conversation.translation) is None:
        return SearchIndex(messages)
    # Translation merges messages. Split them again, so that passage numbers refer to the caller's list.
    split_messages: list[Json] = [{"role": "system", "content": []} for _ in translation.entries]
    for message, entry_indexes in zip(messages, translation.origins, strict=True):
        for block, entry_index in zip(get_blocks(message), entry_indexes, strict=True):
            split_messages[entry_index]["role"] = message["role"]
            split_messages[entry_index]["content"].append(block)
    return SearchIndex(split_messages)
