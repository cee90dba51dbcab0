"""Applies a splice to a Responses request, both in Messages format and to the client's items."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from math import inf
from typing import Protocol

from compactd.apis.block_builders import build_reminder_block
from compactd.apis.protocol import ClientRequest, Splice
from compactd.apis.responses.content_parts import build_input_part
from compactd.apis.responses.encrypted_content import ItemContent, is_compactd_item
from compactd.apis.responses.inbound.recall_rounds import build_recall_replacements, build_responses_tool
from compactd.apis.responses.inbound.request_parser import ParsedItems, filter_missing_texts
from compactd.apis.responses.inbound.tool_translation import merge_tools
from compactd.history.compaction_blocks import render_leading_block
from compactd.history.framing import frame_summary
from compactd.history.messages import Json, build_text_block
from compactd.history.pinned_context import PinnedContext, build_pinned_context
from compactd.history.token_estimates import Size, estimate_messages_size, estimate_text_size

_MAX_RETAINED_TOKENS = 64_000
_RETAINED_WINDOW_FRACTION = 0.25
_PINNED_CONTEXT_FRACTION = 0.5  # Of the window minus the system prompt and tools.
_CONTINUE_MESSAGE = {"role": "user", "content": [build_reminder_block("Continue.")]}


class TokenLimits(Protocol):
    """The context window and token estimator of one model."""

    @property
    def window(self) -> int | None:
        """The model's context window in tokens, or None if unknown."""

    def estimate_added_tokens(self, size: Size) -> int:
        """Estimate the tokens that content of `size` adds to a request."""


@dataclass(slots=True)
class ResponsesRequest(ClientRequest):
    """A Responses request with its parsed items."""

    parsed: ParsedItems = field(default_factory=lambda: ParsedItems([]))

    def select_retained_indexes(self, indexes: Iterable[int], limits: TokenLimits) -> list[int]:
        """Return the latest message `indexes` that fit the retention token budget derived from `limits`."""
        available_tokens = min((limits.window or inf) * _RETAINED_WINDOW_FRACTION, _MAX_RETAINED_TOKENS)
        retained_indexes = []
        for index in sorted(indexes, reverse=True):
            available_tokens -= limits.estimate_added_tokens(
                estimate_messages_size([self.parsed.messages[index]])
            )
            if available_tokens < 0:
                break
            retained_indexes.append(index)
        return retained_indexes[::-1]

    def get_user_items(self) -> dict[int, Json]:
        """Return the item of each user message, by its index in `parsed.messages`."""
        items = self.parsed.items
        return {
            index: items[item_index]
            for index, item_indexes in enumerate(self.parsed.item_indexes)
            for item_index in item_indexes
            if items[item_index].get("role") == "user" and items[item_index].get("content")
        }

    def collect_pinned_context(self, end: int | None, limits: TokenLimits) -> PinnedContext:
        """Return the pinned context of `history[:end]`, including that restored from the compaction item."""
        parsed, restored = self.parsed, self.parsed.restored
        restored_messages = [
            {"role": "system", "content": list(map(build_text_block, restored.directives))},
            {"role": "user", "content": list(map(build_text_block, restored.context))},
        ]
        messages = [*restored_messages, *parsed.messages[: parsed.start], *self.history[:end]]
        non_overhead_tokens = (limits.window or inf) - limits.estimate_added_tokens(self.overhead_size)
        available_tokens = min(non_overhead_tokens * _PINNED_CONTEXT_FRACTION, _MAX_RETAINED_TOKENS)
        return build_pinned_context(
            messages, available_tokens, lambda text: limits.estimate_added_tokens(estimate_text_size(text))
        )

    def build_item_content(self, summary: str, limits: TokenLimits) -> ItemContent:
        """Build the payload of a compaction item that replaces this entire request with `summary`."""
        pinned_context, parsed = self.collect_pinned_context(None, limits), self.parsed
        tools = [parsed.get_active_added_tools(initial=is_initial) for is_initial in (False, True)]
        initial_messages = list(dict.fromkeys(parsed.initial_messages))
        return ItemContent(
            summary,
            initial_messages,
            _get_directives(pinned_context),
            _get_block_texts(pinned_context.texts),
            *tools,
        )


class SplicedRequest:
    """A request with a splice applied. A new summary replaces the compaction item and its content."""

    def __init__(self, request: ResponsesRequest, splice: Splice, limits: TokenLimits) -> None:
        self._request, self._parsed = request, request.parsed
        parsed, restored = request.parsed, request.parsed.restored
        self._retained_indexes: list[int] = []
        if splice.summary is None:
            self._retained_indexes = request.select_retained_indexes(range(parsed.start), limits)
            retained_messages = [parsed.messages[index] for index in self._retained_indexes]
            self.directives, self._context = (
                restored.directives,
                filter_missing_texts(restored.context, retained_messages),
            )
        else:
            # A reply after a new compaction item must use the same pinned context as that item.
            pinned_context = (
                request.collect_pinned_context(splice.start, limits) if request.compaction else splice.context
            )
            self.directives, self._context = (
                _get_directives(pinned_context),
                _get_block_texts(pinned_context.texts),
            )
        self._splice = replace(splice, context=PinnedContext())

    def build_messages(self, *, awaits_reply: bool) -> list[Json]:
        """Build the view messages. If `awaits_reply`, a user prompt follows a final assistant message."""
        history = self._splice.build_messages(self._request.history)
        messages = render_leading_block(history, prefix_blocks=list(map(build_text_block, self._context)))
        if self._retained_indexes:
            messages = [*map(self._parsed.messages.__getitem__, self._retained_indexes), *messages]
        if not messages or (awaits_reply and messages[-1]["role"] == "assistant"):
            return [*messages, _CONTINUE_MESSAGE]
        return messages

    def build_body(self) -> Json:
        """Build the passthrough body, with the summary as a user message."""
        parsed, splice, body = self._parsed, self._splice, self._request.body
        items, summary = parsed.items, splice.upstream_summary or parsed.restored.summary
        history_indexes = parsed.item_indexes[parsed.start :]
        start = splice.start or int(bool(parsed.item))
        retained_indexes = sorted(chain.from_iterable(history_indexes[start : splice.end]))
        summarized_updates = (
            sorted(set(parsed.update_indexes).intersection(chain(*history_indexes[:start])))
            if parsed.update_indexes
            else []
        )
        restored = [*parsed.restored.initial_messages, *(("developer", text) for text in self.directives)]
        summary_content = [
            *map(build_text_block, [*self._context, frame_summary(summary)]),
            *splice.blocks_after_summary,
        ]
        upstream_items = [
            *(items[item_index] for item_index in [*parsed.setup_indexes, *summarized_updates]),
            *({"role": role, "content": text} for role, text in restored),
            *(
                items[item_index]
                for index in self._retained_indexes
                for item_index in parsed.item_indexes[index]
            ),
            *([{"role": "user", "content": list(map(build_input_part, summary_content))}] if summary else []),
            *(items[item_index] for item_index in retained_indexes),
        ]
        replacements = splice.recalled and build_recall_replacements(
            items, history_indexes, splice.recalled, start, splice.end
        )
        if replacements:
            tail = [
                item
                for item_index in retained_indexes
                for item in replacements.get(item_index, [items[item_index]])
            ]
            upstream_items[len(upstream_items) - len(retained_indexes) :] = [
                *tail,
                *replacements.get(len(items), ()),
            ]
        # Tools that a summarized item added are moved to the request's `tools`.
        included_indexes = {*parsed.setup_indexes, *summarized_updates, *retained_indexes}
        summarized_tools = [
            tool
            for item_index, tools in parsed.added_tools.items()
            if item_index not in included_indexes
            for tool in tools
        ]
        tools = (
            {"tools": merge_tools([*(body.get("tools") or ()), *summarized_tools])}
            if summarized_tools
            else {}
        )
        if splice.tool:
            tools = {"tools": [*((body | tools).get("tools") or ()), build_responses_tool(splice.tool)]}
        return {**body, **tools, "input": strip_compactd_items(upstream_items)}


def strip_compactd_items(items: list[Json]) -> list[Json]:
    """Return `items` without those that only compactd can decode, such as another API's thinking."""
    return [item for item in items if "encrypted_content" not in item or not is_compactd_item(item)]


def _get_block_texts(blocks: list[Json]) -> list[str]:
    return [block["text"] for block in blocks]


def _get_directives(pinned_context: PinnedContext) -> list[str]:
    return _get_block_texts(pinned_context.system["content"]) if pinned_context.system else []
