"""Recall under `--auto`: searches the summarized messages, which the client resends in every request.

Passages that match a new user message are added to it. A model that has tools also gets the recall tool,
whose calls the gateway executes.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from compactd import search
from compactd.apis.messages.events import StreamEvent
from compactd.apis.protocol import ModelRequest, ReplyExtras, Splice
from compactd.apis.recall.additions import RECALL_TOOL_NAME, RecallAdditions, Round, is_recall_call
from compactd.engine.context import PlannedRequest, RequestContext
from compactd.engine.conversation_cache import ConversationCache, IndexedHistory, RecallRejection
from compactd.engine.effects import Flow
from compactd.engine.events import CallPurpose, OffloadToThread, RecallEvent
from compactd.engine.model.calls import (
    EngineResponse,
    fetch_complete_message,
    generate_client_response,
    open_stream_relay,
)
from compactd.engine.recall.cache import RecallCache, hash_assistant_message
from compactd.engine.summary.entries import TurnAdditions
from compactd.errors import ContextOverflowError, UpstreamError
from compactd.history.cuts import find_latest_turn_start
from compactd.history.decoding import parse_tool_arguments
from compactd.history.messages import Json, count_assistant_messages, encode_json, iter_blocks
from compactd.history.secrets import redact_secrets
from compactd.history.text import extract_block_text
from compactd.history.token_estimates import estimate_overhead_size

MAX_ROUNDS = 3

_MIN_SEARCH_BUDGET = 50
# The results of one search may use one part in this many of the trigger.
_BUDGET_TRIGGER_DIVISOR = 10
_TOOL_SIZE = estimate_overhead_size({"tools": [search.RECALL_TOOL]})
_BUDGET_EXHAUSTED_RESULT = "There is no room left for results. Go on without them."
_TOOL_ERROR_PATTERN = re.compile(
    rf"{RECALL_TOOL_NAME}|too many (?:tools|functions)|tools\W+array too long", re.IGNORECASE
)


def _reset_index(conversation: ConversationCache) -> IndexedHistory:
    """Replace the conversation's search index with an empty one that can reuse its segments."""
    index = search.SearchIndex(cached_segments=conversation.index_segments)
    conversation.indexed_history = IndexedHistory(index)
    return conversation.indexed_history


class Recall:
    """The recall service for one request."""

    def __init__(self, context: RequestContext) -> None:
        self._context, self._history = context, context.history
        self.cache = RecallCache(context)
        self._has_run_calls = False
        body, tools = context.request.body, context.request.view.get("tools") or ()
        # An MCP tool's name is prefixed with its server's name.
        has_name_conflict = any(str(tool.get("name")).endswith(RECALL_TOOL_NAME) for tool in tools)
        self._can_call_tool = bool(tools) and not has_name_conflict and not body.get("functions")
        choice = body.get("tool_choice") or "auto"
        is_auto_choice = (choice.get("type") if isinstance(choice, dict) else choice) == "auto"
        is_single_new_reply = body.get("n") in (None, 1) and count_assistant_messages(self._history[-1:]) == 0
        self._tool = (
            search.RECALL_TOOL if self._can_call_tool and is_auto_choice and is_single_new_reply else None
        )

    def get_additions(self, start: int) -> RecallAdditions | None:
        """Return the additions to a request whose first `start` messages are summarized, or None."""
        if not start or self._context.conversation.recall_rejection == (self._context.model, start):
            return None
        recalled = self.cache.get_additions(start, include_rounds=self._can_call_tool)
        return RecallAdditions(self._tool, recalled.passages, recalled.rounds, _TOOL_SIZE)

    def add_passages(self, splice: Splice, planned: PlannedRequest) -> Flow[bool]:
        """Search for passages that match the latest user message, and return whether any were added."""
        history = self._history
        budget = _compute_search_budget(planned, 0)
        if not splice.recalled or budget < _MIN_SEARCH_BUDGET:
            return False
        candidate_indexes = range(
            len(history) - 1, max(splice.start, find_latest_turn_start(history)) - 1, -1
        )
        message_index = next(
            (
                message_index
                for message_index in candidate_indexes
                if search.has_search_terms(history[message_index])
            ),
            None,
        )
        if message_index is None or message_index in splice.recalled.passages:
            return False
        indexed = yield from self._prepare_index(splice.start)
        texts = [extract_block_text(block) for block in iter_blocks(planned.request.view["messages"])]
        context_text = "\n".join([*texts, *search.extract_quoted_texts(_iter_quotations(splice.recalled))])
        with self._lock_index(indexed, splice.start) as index:
            passages = search.find_related_passages(
                index, history[message_index], context_text, budget, end=splice.start
            )
        if quoted_text := search.format_quotation(passages, budget):
            yield RecallEvent("passages")
            yield from self.cache.store_additions(TurnAdditions({message_index: quoted_text}))
        return bool(quoted_text)

    def is_possible_error_cause(self, error: UpstreamError, splice: Splice) -> bool:
        """Return whether the recall additions in `splice` may have caused `error`."""
        if error.status != 400 or isinstance(error, ContextOverflowError) or not splice.recalled:
            return False
        has_rounds = self._has_run_calls or bool(splice.recalled.rounds)
        return has_rounds or bool(splice.tool and _TOOL_ERROR_PATTERN.search(error.message))

    def record_rejection(self, splice: Splice) -> None:
        """Disable recall for this conversation until its cut differs from `splice.start`."""
        self._context.conversation.recall_rejection = RecallRejection(self._context.model, splice.start)

    def generate_client_response(self, splice: Splice, planned: PlannedRequest) -> Flow[EngineResponse]:
        """Return the response to `planned.request`, and execute its recall tool calls."""
        if not splice.tool:
            return generate_client_response(
                self._context, planned.request, min_output_tokens=planned.reply_tokens
            )
        return _RecallTurn(self, self._context, splice, planned).generate_response()

    def run_tool_calls(self, calls: list[Json], end: int, budget: int) -> Flow[list[str]]:
        """Return the results of `calls`, searching the first `end` messages within a total `budget`."""
        self._has_run_calls = True
        if budget // len(calls) < _MIN_SEARCH_BUDGET:
            return [_BUDGET_EXHAUSTED_RESULT] * len(calls)
        indexed = yield from self._prepare_index(end)
        with self._lock_index(indexed, end) as index:
            return [
                search.run_recall_tool(index, call["input"], budget // len(calls), end=end) for call in calls
            ]

    def _prepare_index(self, end: int) -> Flow[IndexedHistory]:
        """Return the search index. Yield `OffloadToThread` if it contains fewer than `end` messages."""
        conversation = self._context.conversation
        indexed = conversation.indexed_history
        if not indexed or indexed.diverges_from(self._history[:end]):
            indexed = _reset_index(conversation)
        if len(indexed.messages) < end:
            yield OffloadToThread()
        return indexed

    @contextmanager
    def _lock_index(self, indexed: IndexedHistory, end: int) -> Iterator[search.SearchIndex]:
        """Yield the index under its lock, extended to the first `end` messages."""
        summarized_messages = self._history[:end]
        with indexed.index.lock:
            # Another branch of the conversation may have added its own messages in the meantime.
            if indexed.diverges_from(summarized_messages):
                indexed = _reset_index(self._context.conversation)
            if len(indexed.messages) < end:
                indexed.index.extend(summarized_messages[len(indexed.messages) :])
                indexed.messages = summarized_messages
            yield indexed.index


class _RecallTurn:
    """A turn in which the model may call the recall tool. All rounds are merged into one response."""

    def __init__(
        self, recall: Recall, context: RequestContext, splice: Splice, planned: PlannedRequest
    ) -> None:
        self._recall = recall
        self._context = context
        self._splice = splice
        self._planned = planned
        self._client_request, self._request = context.request, planned.request
        self._extras = ReplyExtras(context.model, planned.request.applied_edits)
        self._joiner = self._client_request.api.create_joiner()
        self._rounds: list[Round] = []

    def generate_response(self) -> Flow[EngineResponse]:
        if self._client_request.view.get("stream"):
            self._write_events = self._client_request.api.create_stream_writer(
                self._client_request, self._extras
            )
            return (yield from self._open_round_stream([], self._planned.reply_tokens))
        model_reply = yield from fetch_complete_message(
            self._context, self._request, self._planned.reply_tokens
        )
        self._joiner.add_reply(model_reply.message)
        while (yield from self._finish_round()):
            self._joiner.start_next_round()
            model_reply = yield from fetch_complete_message(
                self._context, self._request, purpose="recall_round"
            )
            self._joiner.add_reply(model_reply.message)
        return EngineResponse(
            self._client_request.api.write_reply(
                self._client_request, self._joiner.merge_assistant_messages(), self._extras
            ),
            model_reply.headers,
        )

    def _open_round_stream(
        self, pending_events: list[StreamEvent], min_output_tokens: int | None = None
    ) -> Flow[EngineResponse]:
        def write_events(events: list[StreamEvent]) -> bytes:
            client_events = [*pending_events, *self._joiner.feed(events)]
            pending_events.clear()
            return self._write_events(client_events)

        purpose: CallPurpose = "recall_round" if self._rounds else "turn"
        response = yield from open_stream_relay(
            self._context, self._request, write_events, min_output_tokens, purpose=purpose
        )
        return replace(response, continuation=self._continue_stream)

    def _continue_stream(self) -> Flow[EngineResponse]:
        if not (yield from self._finish_round()):
            return EngineResponse(self._write_events(self._joiner.finish_stream()))
        try:
            return (yield from self._open_round_stream(self._joiner.start_next_round()))
        except UpstreamError as error:
            # A started stream cannot be retried, but the client's retry can omit recall.
            if self._recall.is_possible_error_cause(error, self._splice):
                self._recall.record_rejection(self._splice)
            raise

    def _finish_round(self) -> Flow[bool]:
        """Execute the recall calls of the latest round, and return whether another round follows."""
        if not self._joiner.has_searched:
            return False
        ended_round = self._joiner.build_round()
        recall = self._recall
        if calls := list(filter(is_recall_call, ended_round.calls)):
            used_tokens = (
                self._context.limits.estimate_tokens(self._request.size) - self._planned.plan.request_tokens
            )
            budget = _compute_search_budget(
                self._planned, used_tokens + self._joiner.last_message["usage"]["output_tokens"]
            )
            ended_round = replace(
                ended_round, results=(yield from recall.run_tool_calls(calls, self._splice.start, budget))
            )
        self._rounds.append(_redact_queries(ended_round))
        is_complete = self._joiner.last_message["stop_reason"] in ("tool_use", "end_turn")
        should_continue = (
            bool(calls) and calls == ended_round.calls and is_complete and len(self._rounds) <= MAX_ROUNDS
        )
        for call in calls:
            yield RecallEvent("tool", starts_round=should_continue and call is calls[0])
        if should_continue:
            self._request = self._build_next_request()
        elif is_complete or not calls:
            rounds = list(map(self._joiner.strip_resent_content, self._rounds))
            digest = hash_assistant_message(
                [block for recall_round in self._rounds for block in recall_round.content]
            )
            yield from recall.cache.store_additions(
                TurnAdditions(recall.cache.current_additions.passages, rounds, digest)
            )
        return should_continue

    def _build_next_request(self) -> ModelRequest:
        previous_additions = self._splice.recalled or RecallAdditions()
        # Omitting the tool in the last round prevents further searches.
        tool = previous_additions.tool if len(self._rounds) < MAX_ROUNDS else None
        rounds = {**previous_additions.rounds, len(self._context.history): self._rounds}
        return self._context.build_model_request(
            replace(self._splice, recalled=replace(previous_additions, tool=tool, rounds=rounds))
        )


def _redact_queries(ended_round: Round) -> Round:
    """Redact secrets in the recall calls of `ended_round`, so that every replay is identical."""

    def redact_call(call: Json) -> Json:
        if not is_recall_call(call):
            return call
        arguments = call["input"] if "input" in call else parse_tool_arguments(call.get("arguments"))
        redacted = {
            key: redact_secrets(value) if isinstance(value, str) else value
            for key, value in arguments.items()
        }
        if redacted == arguments:
            return call
        return call | ({"input": redacted} if "input" in call else {"arguments": encode_json(redacted)})

    content, items = list(map(redact_call, ended_round.content)), list(map(redact_call, ended_round.items))
    return replace(ended_round, content=content, items=items)


def _compute_search_budget(planned: PlannedRequest, used_tokens: int) -> int:
    """Return the budget for one search's results, in search tokens, after `used_tokens` of this turn."""
    plan = planned.plan
    available_tokens = min(
        search.DEFAULT_BUDGET,
        plan.trigger / _BUDGET_TRIGGER_DIVISOR,
        plan.capacity - plan.request_tokens - used_tokens,
    )
    return int(available_tokens / max(1, planned.token_ratio))


def _iter_quotations(recalled: RecallAdditions) -> Iterator[str]:
    yield from recalled.passages.values()
    yield from (
        text
        for rounds in recalled.rounds.values()
        for recall_round in rounds
        for text in recall_round.results
    )
