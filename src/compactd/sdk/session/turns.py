"""The turn logic of a session, as flows that `Session` and `AsyncSession` both run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anthropic

from compactd.engine.effects import Flow, RunBlocking
from compactd.history.decoding import convert_to_json_value
from compactd.history.messages import Json, omit_keys
from compactd.history.token_estimates import estimate_messages_size, estimate_overhead_size
from compactd.history.usage import Usage
from compactd.sdk.session.compaction import Compaction
from compactd.sdk.session.errors import IncompleteReply, InvalidInputError
from compactd.sdk.session.requests import (
    build_input_messages,
    build_stored_turn,
    build_turn_messages,
    build_turn_request,
    merge_options,
    normalize_options,
)
from compactd.sdk.session.scheduler import CompactionScheduler
from compactd.sdk.session.server_info import get_model_info, parse_overflow_error
from compactd.sdk.session.sizing import SessionSize
from compactd.sdk.session.snapshots import STORED_OPTIONS
from compactd.sdk.session.state_log import SessionLog
from compactd.sdk.session.summary_writer import SummaryWriter

DEFAULT_MAX_TOKENS = 8192

_SINGLE_REQUEST_OPTIONS = ("timeout", "container", "fallback_credit_token")


@dataclass(frozen=True, slots=True)
class SentTurn:
    """A request that the server accepted, with the input messages to commit together with its response."""

    response: Any
    messages: list[Json]
    size: SessionSize
    summary_options: Json


class TurnRunner:
    """Sends an open session's turns, and schedules compactions before or after them."""

    def __init__(
        self, client: Any, log: SessionLog, options: Json, on_compaction: Callable[[Compaction], Any] | None
    ) -> None:
        self.log = log
        options = {"max_tokens": DEFAULT_MAX_TOKENS, **log.state.stored_options, **options}
        if not options.get("model"):
            raise InvalidInputError("`model` is required for a new session.")
        self.stored_options = {name: options[name] for name in STORED_OPTIONS if name in options}
        self._client = client
        self._defaults = omit_keys(options, "compact_at", "keep_turns")
        self._prompt_estimate = estimate_overhead_size(options).total
        self._writer = SummaryWriter(client, log)
        self._scheduler = CompactionScheduler(client, log, self._writer, on_compaction)
        self._was_reopened = bool(log.state.head.key)

    def send_turn(self, content: Any, system_message: Any, options: Json) -> Flow[Any]:
        """Send and commit one non-streaming turn, and return the SDK's message."""
        sent_turn = yield from self.start_turn(
            self._client.beta.messages.create, content, system_message, options
        )
        yield from self.finish_turn(sent_turn, sent_turn.response)
        return sent_turn.response

    def start_turn(
        self, send_request: Callable[..., Any], content: Any, system_message: Any, options: Json
    ) -> Flow[SentTurn]:
        """Send a turn's request through `send_request`, compacting first if necessary."""
        input_messages = build_input_messages(content, system_message)
        turn_options = normalize_options(options)
        options = merge_options(self._defaults, turn_options)
        summary_options = merge_options(self._defaults, omit_keys(turn_options, *_SINGLE_REQUEST_OPTIONS))
        prompt_estimate = (
            estimate_overhead_size(options).total
            if "system" in turn_options or "tools" in turn_options
            else self._prompt_estimate
        )
        size = yield from self._build_session_size(options["model"], prompt_estimate)
        input_estimate = estimate_messages_size(input_messages).total
        find_cut = partial(
            SessionSize.find_foreground_cut, input_estimate=input_estimate, max_tokens=options["max_tokens"]
        )
        # If the compaction fails, the server may still accept the request.
        with suppress(anthropic.APIError):
            if find_cut(size):
                yield from self._scheduler.run_compaction(size, find_cut, summary_options)
            elif size.state.view.unfinished_job_count:
                yield from self._scheduler.retry_unfinished_job(size, summary_options)
            elif self._was_reopened:  # It may have been restored, or opened with a lower `compact_at`.
                yield from self._scheduler.start_background_job(size, summary_options)
        self._was_reopened = False
        initial_origin_number = self.log.state.view.origin_number
        # Popped from the end: the first overflow retains the usual turns, and the second retains none.
        keep_turns_stack = [0, size.keep_turns]
        while True:
            size = size.replace_state(self.log.state)
            messages = build_turn_messages(size.state, input_messages)
            try:
                response = yield from self._writer.send_messages(
                    [*size.state.messages, *messages],
                    lambda request_messages: send_request(**build_turn_request(options, request_messages)),
                )
                return SentTurn(response, messages, size, summary_options)
            except anthropic.APIStatusError as error:
                if (overflow := parse_overflow_error(error)) is None:
                    raise
                if overflow.window:
                    size.model.known_window.record_window(overflow.window)
                if keep_turns_stack:
                    rejected_size = replace(size, keep_turns=keep_turns_stack.pop())
                    compaction = yield from self._compact_after_overflow(
                        rejected_size, input_estimate, summary_options
                    )
                    if compaction:
                        continue
                # Compaction did not resolve the overflow, so revert it.
                while self.log.state.view.origin_number > initial_origin_number:
                    if not (yield RunBlocking(partial(self.log.undo_compaction, pause_turns=0))):
                        break
                raise

    def _compact_after_overflow(
        self, rejected_size: SessionSize, input_estimate: int, options: Json
    ) -> Flow[Compaction | None]:
        """Compact after a context overflow error for a request of `rejected_size`."""

        def find_cut(size: SessionSize) -> int | None:
            is_unchanged = size.state.view.origin_number == rejected_size.state.view.origin_number
            return size.find_cut_after_overflow(input_estimate) if is_unchanged else None

        if not find_cut(rejected_size):
            return None
        return (yield from self._scheduler.run_compaction(rejected_size, find_cut, options, is_required=True))

    def finish_turn(self, sent_turn: SentTurn, reply: Any) -> Flow[None]:
        """Commit `sent_turn` with assistant message `reply`, and start a background compaction if needed."""
        if getattr(reply, "stop_reason", None) is None:
            raise IncompleteReply
        usage = convert_to_json_value(reply.usage) or {}
        size = sent_turn.size
        if reply.stop_reason == "refusal":  # Storing it would cause a refusal in every later turn.
            yield from self._writer.commit_usage(Usage.from_iterations(usage))
            return
        messages = build_stored_turn(
            sent_turn.messages, convert_to_json_value(reply.content), reply.stop_reason
        )
        estimated_tokens = (
            size.prompt_estimate + size.state.estimated_tokens + estimate_messages_size(messages).total
        )
        token_count = size.state.token_count.update_token_count(_get_context_tokens(usage), estimated_tokens)
        yield RunBlocking(
            lambda: self.log.add_turn(
                size.state.head, messages, self.stored_options, Usage.from_iterations(usage), token_count
            )
        )
        yield from self._scheduler.start_background_job(
            size.replace_state(self.log.state), sent_turn.summary_options
        )

    def compact_history(self, instructions: str | None, keep_turns: int | None) -> Flow[Compaction | None]:
        """Summarize all but the last `keep_turns` turns in the foreground, using `instructions` if set."""
        validate_count("keep_turns", keep_turns, minimum=0)
        if not (yield RunBlocking(self.log.refresh_state)).messages:
            return None
        size = yield from self._build_session_size(self._defaults["model"], self._prompt_estimate)
        size = size if keep_turns is None else replace(size, keep_turns=keep_turns)
        return (
            yield from self._scheduler.run_compaction(
                size,
                lambda latest_size: latest_size.build_plan().choose_cut(),
                self._defaults,
                convert_to_json_value(instructions),
            )
        )

    def _build_session_size(self, model: str, prompt_estimate: int) -> Flow[SessionSize]:
        state = yield RunBlocking(self.log.refresh_state)
        model_info = yield from get_model_info(self._client, model)
        return SessionSize(
            state,
            prompt_estimate,
            model_info,
            self.stored_options.get("compact_at"),
            self.stored_options.get("keep_turns"),
        )


def validate_count(name: str, value: object, minimum: int) -> None:
    """Raise `InvalidInputError` unless the option `value` is None or an integer of at least `minimum`."""
    if value is not None and (type(value) is not int or value < minimum):
        raise InvalidInputError(f"`{name}` must be an integer of at least {minimum}, got {value!r}.")


def _get_context_tokens(usage: Json) -> int:
    """Return the total tokens in `usage`, or 0 if it is missing or aggregated over server tool calls."""
    iterations = [entry for entry in usage.get("iterations") or () if entry.get("type") == "message"]
    if len(iterations) < 2 and any((usage.get("server_tool_use") or {}).values()):
        return 0
    last_usage = Usage.from_json(iterations[-1] if iterations else usage)
    return last_usage.prompt_tokens + last_usage.output_tokens if last_usage.prompt_tokens else 0
