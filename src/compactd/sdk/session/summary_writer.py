"""Requests a session's summaries from its server, and commits each result to the session's log."""

import logging
from collections.abc import Callable
from typing import Any

import anthropic
from msgspec.structs import replace

from compactd.engine.effects import Flow, Invoke, RunBlocking
from compactd.engine.planner import compute_retry_delay_turns
from compactd.engine.policy import Policy
from compactd.engine.summary.summarizer import build_record
from compactd.history.compaction_blocks import build_block_message, build_summary_block, get_leading_block
from compactd.history.decoding import convert_to_json_value
from compactd.history.messages import Json, omit_keys, omit_nulls
from compactd.history.pinned_context import merge_system_messages
from compactd.history.token_estimates import estimate_messages_size
from compactd.history.tool_set import ToolSet
from compactd.history.usage import Usage
from compactd.sdk.client_wrapper import get_client_policy
from compactd.sdk.session.compaction import Compaction
from compactd.sdk.session.errors import CompactionUnsupported
from compactd.sdk.session.requests import build_summary_request
from compactd.sdk.session.server_info import get_error_code, is_compaction_unsupported
from compactd.sdk.session.sizing import SessionSize
from compactd.sdk.session.state import View
from compactd.sdk.session.state_log import SessionLog
from compactd.store.log import Head

# Summarizing a long history can take many calls to a slow model.
_SUMMARY_TIMEOUT = anthropic.Timeout(3600, connect=5)

logger = logging.getLogger("compactd")


class SummaryWriter:
    """Writes one session's summaries. The caller must have acquired the session's lease."""

    def __init__(self, client: Any, log: SessionLog) -> None:
        self._client = client
        self._log = log
        self._rejected_signatures: set[str] = set()

    def send_messages(self, messages: list[Json], send: Callable[[list[Json]], Any]) -> Flow[Any]:
        """Call `send(messages)`. If the server rejects the block's signature, resend the block unsigned."""
        block = get_leading_block(messages) or {}
        signature = block.get("signature")
        if signature not in self._rejected_signatures:
            try:
                return (yield Invoke(lambda: send(messages)))
            except anthropic.BadRequestError as error:
                if not signature or get_error_code(error) != "compaction_signature_invalid":
                    raise
                self._rejected_signatures.add(signature)
        unsigned_messages = [
            build_block_message(omit_keys(block, "signature", "encrypted_content")),
            *messages[1:],
        ]
        return (yield Invoke(lambda: send(unsigned_messages)))

    def write_summary(
        self, size: SessionSize, cut: int, budget: int, options: Json, instructions: str | None = None
    ) -> Flow[Compaction | None]:
        """Summarize the first `cut` messages. Return None if there is no summary, or it is already stale."""
        max_tokens = min(budget, size.model.max_output_tokens or budget)
        if self._client.timeout == anthropic.DEFAULT_TIMEOUT:
            options = {"timeout": _SUMMARY_TIMEOUT, **options}

        def request_summary(messages: list[Json]) -> Any:
            request = build_summary_request(options, messages, max_tokens, instructions)
            return self._client.beta.messages.create(**request)

        try:
            reply = yield from self.send_messages(size.state.messages[:cut], request_summary)
        except Exception as error:
            # A call that was interrupted by closing the client does not predict another failure.
            if not self._client.is_closed():
                yield RunBlocking(lambda: self._log.update_view(_increment_failure_count))
            if is_compaction_unsupported(self._client, error):
                raise CompactionUnsupported(options["model"]) from error
            raise
        usage = Usage.from_iterations(convert_to_json_value(reply.usage) or {})
        block = get_leading_block([{"content": convert_to_json_value(reply.content)}])
        if reply.stop_reason != "compaction" or not block or not block.get("content"):
            logger.warning(
                "The server returned no summary (stop_reason=%r). The history is unchanged.",
                reply.stop_reason,
            )
            if reply.content and not block:  # An ordinary reply: the server ignored the parameter.
                logger.warning("%s", CompactionUnsupported(options["model"]))
            yield RunBlocking(
                lambda: self._log.update_view(
                    lambda view, head: _add_usage(_increment_failure_count(view, head), usage)
                )
            )
            return None
        compaction: Compaction | None = yield RunBlocking(
            lambda: self._commit_block(size, cut, omit_nulls(block), usage)
        )
        return compaction

    def write_summary_or_record(self, size: SessionSize, cut: int, options: Json) -> Flow[Compaction | None]:
        """Summarize the first `cut` messages. If that fails, use the record unless the policy forbids it."""
        policy = get_client_policy(self._client) or Policy()
        if policy.record == "never":
            return (yield from self.write_summary(size, cut, size.summary_budget, options))
        try:
            if compaction := (yield from self.write_summary(size, cut, size.summary_budget, options)):
                return compaction
        except anthropic.APIError as error:
            logger.warning("The summarization call failed (%s).", type(error).__name__)
        logger.warning("The request exceeds the context window. Using the record as the summary.")

        def commit_record() -> Compaction | None:
            messages = size.state.messages[:cut]
            summary = build_record(messages, min(policy.base_budget, size.summary_budget))
            tool_changes = ToolSet(options.get("tools"), messages).compute_net_changes()
            return self._commit_block(size, cut, build_summary_block(summary, tool_changes), Usage())

        fallback: Compaction | None = yield RunBlocking(commit_record)
        return fallback

    def commit_usage(self, usage: Usage) -> Flow[None]:
        """Add the `usage` of a call that produced no turn to the session's total."""
        yield RunBlocking(lambda: self._log.update_view(lambda view, _head: _add_usage(view, usage)))

    def _commit_block(self, size: SessionSize, cut: int, block: Json, usage: Usage) -> Compaction | None:
        """Replace the first `cut` messages with `block`. Return None if the view in `size` is stale."""
        base_view = size.state.view
        summarized_messages = size.state.messages[:cut]
        estimate_delta = (
            estimate_messages_size([build_block_message(block)]).total
            - estimate_messages_size(summarized_messages).total
        )

        def build_view(view: View, head: Head) -> View:
            if (
                view.origin_number != base_view.origin_number
            ):  # The summarized history has been undone or replaced.
                return _add_usage(view, usage)
            current_size = size.replace_state(self._log.state)
            return View(
                block=block,
                summarized_count=base_view.summarized_count + cut - len(size.state.summary_messages),
                system_message=merge_system_messages([base_view.system_message, *summarized_messages]),
                origin_number=head.views + 1,
                previous_number=base_view.origin_number,
                tokens_before=current_size.estimate_tokens(),
                tokens_after=current_size.estimate_tokens(estimate_delta),
                usage=view.usage + usage,
            )

        view = self._log.update_view(build_view)
        return Compaction.from_view(view) if view and view.block is block else None


def _add_usage(view: View, usage: Usage) -> View:
    return replace(view, usage=view.usage + usage)


def _increment_failure_count(view: View, head: Head) -> View:
    """Return `view` with `failure_count` incremented and automatic compaction paused for the retry delay."""
    failure_count = view.failure_count + 1
    return replace(
        view,
        failure_count=failure_count,
        unfinished_job_count=0,
        paused_until_turn=head.turns + compute_retry_delay_turns(failure_count),
    )
