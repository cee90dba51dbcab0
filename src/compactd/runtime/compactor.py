"""Implements `compactd.Compactor`, which compacts a history inside the caller's agent loop."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from compactd.checks.source_mapping import get_source_path
from compactd.engine.context import RequestContext, Services
from compactd.engine.effects import Fetch, Flow, Invoke, Sleep
from compactd.engine.events import FlowEvent
from compactd.engine.modes.compaction_state import CompactionInputs, render_summary_messages
from compactd.engine.modes.prefix_compaction import compact_prefix, load_compaction_state
from compactd.engine.object_size import compute_object_size_bytes
from compactd.formats import Conversation, FileFormat, conversation_from
from compactd.history.compaction_blocks import build_summary_block, insert_system_message, is_null_block
from compactd.history.framing import find_summary_frame
from compactd.history.message_order import validate_tool_pairs
from compactd.history.messages import Json, build_text_block, get_blocks
from compactd.runtime.compact_function import build_local_request
from compactd.runtime.compaction_options import CompactionOptions
from compactd.runtime.drivers import ignore_event, run_flow, run_flow_async
from compactd.runtime.settings import ConfigError, Settings
from compactd.store.memory_cache import MemorySummaryCache
from compactd.upstreams.function_upstream import FunctionUpstream, SummarizeCallError, SummarizeTypeError

DEFAULT_TRIGGER = 100_000

_MAX_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True, slots=True)
class CompactedHistory:
    """A history whose older messages were replaced by a summary.

    Attributes:
        summary: The summary text.
        cut: The number of input messages that the summary replaces.
        messages: One user message with the summary and the working set, followed by the caller's original
            objects from index `cut`. A chat's leading system messages remain first.
        notes: One sentence for each part of the input that the parser skipped, and for each unpaired tool
            call or result among the retained messages.
    """

    summary: str
    cut: int
    messages: list[Any] = field(repr=False)
    notes: tuple[str, ...] = ()


class Compactor:
    """Compacts a history once it reaches `trigger` tokens.

    An instance caches its latest summaries, and can be shared between threads and conversations. Without
    `summarize` or `upstream`, no model is called and the record is the summary.

    Args:
        trigger: The estimated history size, in tokens, at which to compact.
        budget: The maximum summary size, in tokens. The default grows with `trigger` from 4,096 to 8,192.
            It is capped at a quarter of `trigger`.
        keep_turns: The number of latest turns to retain verbatim. By default, `keep_tokens` determines it.
        summarize: A sync or async function that sends a prompt to a model and returns the reply text.
        keep_tokens: The size of the working set and the recent turns together. The default grows with
            `trigger` up to 40,000. With 0, there is no working set and up to 2 turns are retained.
        instructions: A prompt that replaces the default summarization prompt. Requires a model.
        upstream: The base URL of the server for the LLM summary, as an alternative to `summarize`.
        api: The API that `upstream` implements.
        model: The model to request from `upstream`.
        summary_model: The same as `model`, but takes precedence over it.
        summarizer: `"model"` for an LLM summary if there is a model, or `"extractive"` for the record only.
        record: When to append the record to an LLM summary. `"auto"` omits it if `instructions` is set.
        window: The model's context window in tokens. It caps `trigger`, and a longer history is summarized
            in several passes.

    Raises:
        ValueError: If an option is invalid, or conflicts with another.
    """

    def __init__(
        self,
        trigger: int = DEFAULT_TRIGGER,
        budget: int | None = None,
        keep_turns: int | None = None,
        summarize: Callable[[str], str | Awaitable[str]] | None = None,
        *,
        keep_tokens: int | None = None,
        instructions: str | None = None,
        upstream: str | None = None,
        api: Literal["openai", "anthropic", "responses"] = "openai",
        model: str | None = None,
        summary_model: str | None = None,
        summarizer: Literal["model", "extractive"] = "model",
        record: Literal["auto", "always", "never"] = "auto",
        window: int | None = None,
    ) -> None:
        if type(trigger) is not int or trigger < 1:
            raise ConfigError(f"trigger: expected an integer of at least 1, got {trigger!r}.")
        self._trigger = trigger
        if summarize is not None and not callable(summarize):
            raise ConfigError(f"summarize: expected a callable, got {type(summarize).__name__}.")
        if summarize is not None and upstream:
            raise ConfigError("summarize: cannot be combined with `upstream`.")
        if upstream and not (model or summary_model):
            raise ConfigError("model: `model` or `summary_model` is required when `upstream` is set.")
        has_model = summarize or upstream
        if not has_model and ((instructions or "").strip() or record == "never"):
            raise ConfigError('`instructions` and `record="never"` require `summarize` or `upstream`.')
        # Set as `summary_model`, the model's window limits only summary requests, not the history.
        settings = Settings.from_keywords(
            budget=budget,
            keep_tokens=keep_tokens,
            upstream=upstream,
            api=api,
            summary_model=summary_model or model or "summarize",
            summarizer=summarizer,
            record=record,
            window=window,
        )
        self._options = CompactionOptions.from_arguments(settings, keep_turns, instructions)
        summary_upstream = FunctionUpstream(summarize) if summarize else settings.build_upstream()
        self._services = Services(settings, summary_upstream)
        self._uses_key = upstream is not None
        self._summary_cache = MemorySummaryCache(
            _MAX_CACHE_BYTES, measure_entry=compute_object_size_bytes, clock=self._services.clock
        )

    def process(self, messages: Any) -> CompactedHistory | None:
        """Compact `messages` if it has reached the trigger. Call this before each model request.

        Args:
            messages: A conversation in any format that `compact()` accepts. It is not modified.

        Returns:
            The compacted history, or None if no compaction is due or no summary was produced.

        Raises:
            CompactdError: If `messages` is malformed.
            TypeError: If `summarize` is async, or does not return a string.
            Exception: The error from `summarize` or `upstream`, if `instructions` or `record="never"` is set.
                Otherwise that error is logged, and the record is the summary.
        """
        with self._summary_cache.open_handlers() as handlers:
            handlers |= {
                FlowEvent: ignore_event,
                Invoke: _invoke_sync_function,
                Fetch: self._options.handle_fetch,
                Sleep: lambda effect: time.sleep(effect.seconds),
            }
            return run_flow(self._compact_history(messages), handlers)

    async def aprocess(self, messages: Any) -> CompactedHistory | None:
        """Compact `messages` if it has reached the trigger, without blocking the event loop.

        Args:
            messages: A conversation in any format that `compact()` accepts. It is not modified.

        Returns:
            The compacted history, or None if no compaction is due or no summary was produced.

        Raises:
            Exception: The same errors as `process`, except that `summarize` may be async.
        """
        import asyncio

        async def invoke_function_async(effect: Invoke) -> Any:
            result = await asyncio.to_thread(effect.function)
            return await result if inspect.isawaitable(result) else result

        with self._summary_cache.open_handlers() as handlers:
            handlers |= {
                FlowEvent: ignore_event,
                Invoke: invoke_function_async,
                Fetch: lambda effect: asyncio.to_thread(self._options.handle_fetch, effect),
                Sleep: lambda effect: asyncio.sleep(effect.seconds),
            }
            return await run_flow_async(self._compact_history(messages), handlers, in_thread=True)

    def _compact_history(self, history_input: Any) -> Flow[CompactedHistory | None]:
        conversation = self._parse_history(history_input)
        messages = conversation.body["messages"]
        request = build_local_request(conversation.body, "", uses_key=self._uses_key)
        request.history = _restore_summary_block(request.history)
        context = RequestContext(self._services, request)
        if (
            not messages
            or not context.plan_request(
                context.build_model_request(), context.history, self._trigger
            ).plan.is_due
        ):
            return None
        inputs = CompactionInputs(
            context, self._trigger, self._options.keep_turns, self._options.instructions, is_direct=True
        )
        state = yield from load_compaction_state(inputs)
        try:
            state = yield from compact_prefix(state)
        except SummarizeCallError as error:
            raise error.exception from error.exception.__cause__
        if (summary := state.splice.summary) is None:
            return None
        cut = _find_tail_start(messages, len(context.history) - state.splice.start)
        return self._build_compacted_history(
            history_input, conversation, summary, cut, render_summary_messages(state)
        )

    def _parse_history(self, history_input: Any) -> Conversation:
        """Parse the caller's history. Framework adapters override this and `_convert_to_caller_message`."""
        return conversation_from(history_input)

    def _convert_to_caller_message(self, entry: Json) -> Any:
        """Convert `entry` to the message type of the caller's list."""
        return entry

    def _build_compacted_history(
        self,
        history_input: Any,
        conversation: Conversation,
        summary: str,
        cut: int,
        summary_messages: list[Json],
    ) -> CompactedHistory:
        """Replace the caller's first `cut` messages with `summary_messages`, and return the result."""
        summary_message, *system_messages = summary_messages
        # The caller's objects are never modified, so problems in them are only reported.
        pairing_problems = validate_tool_pairs(conversation.body["messages"], cut)
        problem_notes = [
            f"{get_source_path(conversation, problem.path)}: {problem.message}."
            for problem in pairing_problems
        ]
        if translation := conversation.translation:
            messages_key = translation.list_format.key
            entries = translation.entries
            spliced_entries = translation.splice_summary(summary_message, cut)
            cut = translation.get_entry_index(cut)
        else:
            messages_key = "messages"
            entries = conversation.body["messages"]
            spliced_entries = insert_system_message(
                [summary_message, *entries[cut:]], next(iter(system_messages), None)
            )
            if conversation.kind is FileFormat.SNAPSHOT:
                messages_key = "tail"
                leading_count = len(entries) - len(history_input["tail"])
                entries = entries[leading_count:]
                cut -= leading_count
        caller_messages = (
            history_input.get(messages_key) if isinstance(history_input, Mapping) else history_input
        )
        if (
            conversation.kind.is_log
            or conversation.kind.is_response
            or not isinstance(caller_messages, list | tuple)
        ):
            caller_messages = entries
        caller_messages_by_id = dict(zip(map(id, entries), caller_messages, strict=True))
        messages = [
            caller_messages_by_id[id(entry)]
            if id(entry) in caller_messages_by_id
            else self._convert_to_caller_message(entry)
            for entry in spliced_entries
        ]
        return CompactedHistory(summary, cut, messages, (*conversation.notes, *problem_notes))


def _invoke_sync_function(effect: Invoke) -> Any:
    if inspect.iscoroutine(result := effect.function()):
        result.close()
        raise SummarizeTypeError("`summarize` is async, so use `await compactor.aprocess(...)`.")
    return result


def _restore_summary_block(history: list[Json]) -> list[Json]:
    """Convert a framed summary in the first message back into a block, so that its record remains trusted.

    Only the caller or the user can write the first message, so this does not elevate untrusted text.
    """
    blocks = get_blocks(history[0]) if history and history[0]["role"] == "user" else []
    for index, block in enumerate(blocks):
        if block["type"] == "text" and (parts := find_summary_frame(block["text"])):
            text_before, summary, text_after = parts
            other_blocks = [
                *blocks[:index],
                *(build_text_block(text) for text in (text_before, text_after) if text.strip()),
                *blocks[index + 1 :],
            ]
            return [{"role": "user", "content": [build_summary_block(summary), *other_blocks]}, *history[1:]]
    return history


def _find_tail_start(messages: list[Json], retained_count: int) -> int:
    """Return the start index of the last `retained_count` messages, not counting all-null ones."""
    index = len(messages)
    while retained_count:
        index -= 1
        blocks = get_blocks(messages[index])
        if not blocks or not all(map(is_null_block, blocks)):
            retained_count -= 1
    return index
