"""The content that recall adds to an upstream request. The client's history never contains it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from compactd.apis.recall.references import EditedReplyError, ReferenceResolver, replace_text_with_references
from compactd.history.messages import Json, build_text_block, get_blocks, is_tool_result
from compactd.history.token_estimates import Size

RECALL_TOOL_NAME = "recall_conversation"


def is_recall_call(call: Json) -> bool:
    """Return whether `call`, a Messages block or a Responses item, calls the recall tool."""
    is_call = call.get("type") in ("tool_use", "function_call")
    return is_call and call.get("name") == RECALL_TOOL_NAME and not call.get("namespace")


@dataclass(frozen=True, slots=True)
class Round:
    """One of the upstream responses that were merged into a single assistant message for the client."""

    content: list[Json]
    results: list[str] = field(default_factory=list)
    """The results of the round's recall tool calls."""
    items: list[Json] = field(default_factory=list)
    """The same reply as the output items of a Responses upstream."""
    has_references: bool = False
    """Whether references replace what the client resends. See `resolve_rounds`."""

    @property
    def calls(self) -> list[Json]:
        """The round's calls to the recall tool and to client tools."""
        return [block for block in self.content if block["type"] == "tool_use"]

    def build_result_blocks(self) -> list[Json]:
        """Build a `tool_result` block for each of `results`."""
        call_results = zip(filter(is_recall_call, self.calls), self.results, strict=True)
        return [
            {"type": "tool_result", "tool_use_id": call["id"], "content": text} for call, text in call_results
        ]

    def merge_entries_in_call_order(
        self, recall_entries: Iterable[Json], client_entries: Iterable[Json]
    ) -> list[Json]:
        """Merge `recall_entries` and `client_entries` in call order: some templates pair them by index."""
        recall_entries, client_entries = iter(recall_entries), iter(client_entries)
        merged = [
            next(recall_entries if is_recall_call(call) else client_entries, None) for call in self.calls
        ]
        return [*filter(None, merged), *client_entries]

    def strip_resent_content(self) -> "Round":
        """Return a copy for storage, with references replacing all but the recall calls and results."""
        return Round(
            list(map(_strip_block_content, self.content)),
            self.results,
            list(map(_strip_block_content, self.items)),
            True,
        )


def _strip_block_content(block: Json) -> Json:
    if is_recall_call(block):
        return block
    # A call to a client tool is replayed from the client's copy, so only its position is needed.
    if block.get("type") == "tool_use":
        return {"type": "tool_use", "id": block["id"], "name": "client_tool", "input": {}}
    if block.get("call_id"):
        return {"call_id": block["call_id"]}
    stripped: Json = replace_text_with_references(block)
    return stripped


def resolve_rounds(
    rounds: list[Round], resent_reply: list[Json], *, field_name: str = "content"
) -> list[Round]:
    """Return `rounds` with the references in `field_name` resolved, or none if `resent_reply` was edited."""
    if not any(recall_round.has_references for recall_round in rounds):
        return rounds
    resolver, resolved_rounds = ReferenceResolver(resent_reply), []
    try:
        for recall_round in rounds:
            blocks: Any = []
            for block in getattr(recall_round, field_name):
                blocks += [block] if is_recall_call(block) else resolver.resolve_references([block])
            resolved_rounds.append(replace(recall_round, **{field_name: blocks}))
    except EditedReplyError:
        return []
    return resolved_rounds


@dataclass(frozen=True, slots=True)
class RecallAdditions:
    """The recall tool, and the content to insert at each history index."""

    tool: Json | None = None
    passages: dict[int, str] = field(default_factory=dict)
    """The quotation to prepend to the text of each user message, by history index."""
    rounds: dict[int, list[Round]] = field(default_factory=dict)
    """The upstream rounds of each assistant message, by history index. The last may be in progress."""
    tool_size: Size = field(default_factory=Size)

    def get_rounds_in_range(self, start: int, end: int | None) -> list[tuple[int, list[Round]]]:
        """Return the rounds of `history[start:end]` in descending index order, for in-place insertion."""
        latest_first = sorted(self.rounds.items(), reverse=True)
        return [
            (index, rounds)
            for index, rounds in latest_first
            if index >= start and (end is None or index < end)
        ]

    def build_messages(self, history: list[Json], start: int, end: int | None = None) -> list[Json]:
        """Return `history[start:end]` with the passages and rounds inserted."""
        messages = history[start:end]
        for index, quotation in self.passages.items():
            if 0 <= index - start < len(messages):
                blocks = get_blocks(history[index])
                result_count = sum(map(is_tool_result, blocks))
                content = [*blocks[:result_count], build_text_block(quotation), *blocks[result_count:]]
                messages[index - start] = {**history[index], "content": content}
        for index, rounds in self.get_rounds_in_range(start, end):
            messages[index - start : index - start + 2] = _replay_rounds(
                rounds, messages[index - start : index - start + 2]
            )
        return messages


def _replay_rounds(rounds: list[Round], client_messages: list[Json]) -> list[Json]:
    """Replace the assistant message `client_messages[0]` with `rounds`, preserving its tool calls."""
    if not (rounds := resolve_rounds(rounds, client_messages[:1])):
        return client_messages
    client_calls = (
        block for reply in client_messages[:1] for block in get_blocks(reply) if block["type"] == "tool_use"
    )
    messages, remaining = [], client_messages[1:]
    for recall_round in rounds:
        client_call_flags = [
            block["type"] == "tool_use" and not is_recall_call(block) for block in recall_round.content
        ]
        content = [
            next(client_calls) if is_client_call else block
            for block, is_client_call in zip(recall_round.content, client_call_flags, strict=True)
        ]
        if content:
            messages.append({"role": "assistant", "content": content})
        if recall_round.results and any(client_call_flags) and remaining and remaining[0]["role"] == "user":
            result_message = remaining.pop()
            messages.append(
                {
                    **result_message,
                    "content": recall_round.merge_entries_in_call_order(
                        recall_round.build_result_blocks(), get_blocks(result_message)
                    ),
                }
            )
        elif recall_round.results:
            messages.append({"role": "user", "content": recall_round.build_result_blocks()})
    return [*messages, *remaining]
