"""Implements `compactd.compact()`, which compacts one conversation synchronously."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from compactd.apis.messages.inbound.api import MessagesApi
from compactd.apis.protocol import Caller, ClientRequest, NoSummary, Splice
from compactd.checks.repair import repair_compacted_request
from compactd.engine.context import RequestContext, Services
from compactd.engine.effects import Fetch, Flow
from compactd.engine.events import FlowEvent, ProgressEvent
from compactd.engine.planner import ONE_SHOT_CONFIG, PlannerLimits, plan_compaction
from compactd.engine.policy import DEFAULT_BUDGET
from compactd.engine.summary.generation import SummaryOptions
from compactd.engine.summary.summarizer import Summarizer
from compactd.errors import CompactdError
from compactd.formats import Conversation, FileFormat, conversation_from
from compactd.formats.openai_responses import splice_signed_item
from compactd.history.compaction_blocks import (
    build_block_message,
    build_summary_block,
    render_leading_block,
    strip_thinking,
)
from compactd.history.messages import Json
from compactd.history.request_validation import has_content
from compactd.history.schema_validation import find_first_schema_problem
from compactd.history.token_estimates import estimate_messages_size, estimate_request_size
from compactd.runtime import keys
from compactd.runtime.compaction_options import CompactionOptions
from compactd.runtime.drivers import ignore_event, run_flow
from compactd.runtime.settings import ConfigError, Settings, format_setting_name

# A summary request's output limit, as a multiple of the summary budget.
_OUTPUT_TO_BUDGET_RATIO = 4
_DEFAULT_MAX_TOKENS = 8192
_NO_SUMMARY_REASONS = {
    "max_tokens": "the output was truncated at max_tokens. Increase --budget, or use a more concise model",
    "model_context_window_exceeded": "the summarization prompt exceeds its context window",
    "tool_use": "it returned a tool call",
    "refusal": "it returned a refusal",
}


@dataclass(frozen=True, slots=True)
class Result:
    """The result of `compact()`.

    Attributes:
        summary: The summary text.
        messages: The summary message followed by the retained turns. For Responses input, these are items.
        body: The complete request: `messages` together with `system`, `tools` and the other input fields.
        tokens_before: The estimated request size before the compaction.
        tokens_after: The estimated request size after the compaction.
        notes: One sentence for each part of the input that the parser skipped or repaired.
        repairs: The repairs made to the retained turns, and the problems that the caller must still fix
            before sending them.
    """

    summary: str
    messages: list[Json] = field(repr=False)
    body: Json = field(repr=False)
    tokens_before: int
    tokens_after: int
    notes: tuple[str, ...] = ()
    repairs: tuple[str, ...] = ()


def compact(
    conversation: Any,
    *,
    budget: int = DEFAULT_BUDGET,
    keep_turns: int | None = None,
    instructions: str | None = None,
    signed: bool = False,
    upstream: str | None = None,
    api: Literal["openai", "anthropic", "responses"] = "openai",
    model: str | None = None,
    summary_model: str | None = None,
    summarizer: Literal["model", "extractive"] = "model",
    record: Literal["auto", "always", "never"] = "auto",
    window: int | None = None,
) -> Result:
    """Replace the older turns of a conversation with a summary. Block until the summary is complete.

    Args:
        conversation: A list of messages, a request body, or the parsed JSON of another supported file
            format. It is not modified.
        budget: The maximum summary size, in tokens.
        keep_turns: The number of latest turns to retain verbatim, or None to choose it automatically.
        instructions: A prompt that replaces the default summarization prompt. Requires `upstream`.
        signed: Whether to return the summary as a signed compaction block instead of a user message.
        upstream: The base URL of the server for the LLM summary. Without it, the record is the summary.
            The API key is read from `COMPACTD_UPSTREAM_KEY`.
        api: The API that `upstream` implements.
        model: The model name. Defaults to `summary_model`, then to the conversation's `model` field.
        summary_model: The model that generates the summary, if it differs from `model`.
        summarizer: `"model"` for an LLM summary if `upstream` is set, or `"extractive"` for the record only.
        record: When to append the record to an LLM summary. `"auto"` omits it if `instructions` is set.
        window: The model's context window in tokens.

    Returns:
        The summary and the compacted conversation.

    Raises:
        CompactdError: If `conversation` or an option is invalid, `upstream` fails, or no summary is produced.
    """
    policy_options = {"budget": budget, "summarizer": summarizer, "record": record, "window": window}
    upstream_options = {"upstream": upstream, "api": api, "model": model, "summary_model": summary_model}
    options = CompactionOptions.from_arguments(
        Settings.from_options(policy_options | upstream_options), keep_turns, instructions
    )
    return compact_conversation(conversation_from(conversation), options, signed=signed)


def compact_conversation(
    conversation: Conversation,
    options: CompactionOptions,
    *,
    signed: bool = False,
    on_progress: Callable[[float], None] = lambda _fraction: None,
) -> Result:
    """Compact a parsed `conversation`, as `compact()` does.

    `on_progress` receives the fraction of the history that has been summarized so far.
    """
    settings = options.settings
    instructions = options.instructions
    if instructions and not settings.upstream:
        raise ConfigError(f"`instructions` requires a model. Set {format_setting_name('upstream')}.")
    body = conversation.body
    services = Services(settings, settings.build_upstream())
    model = settings.model or settings.summary_model or body.get("model")
    context = RequestContext(
        services, build_local_request(body, model or "", uses_key=bool(services.upstream))
    )
    if not has_content(context.history):
        raise CompactdError(
            "`conversation` has no user or assistant content, so there is nothing to summarize."
        )
    if not model and services.upstream and services.uses_llm_summary(instructions):
        raise ConfigError(f"The conversation has no `model` field. Set {format_setting_name('model')}.")
    signer = keys.load_or_create_signer() if signed else None
    handlers = {
        Fetch: options.handle_fetch,
        ProgressEvent: lambda event: on_progress(event.fraction_read),
        FlowEvent: ignore_event,
    }
    summary, cut = run_flow(_summarize_history(context, options.keep_turns, instructions), handlers)
    block = build_summary_block(summary, context.compute_tool_changes(cut))
    tail = context.history[cut:]
    # A model that binds thinking to its history would reject the tail's thinking blocks.
    # For a signed block, the gateway removes them.
    messages = (
        [build_block_message(signer.sign_block(block)), *tail]
        if signer
        else render_leading_block([build_block_message(block), *strip_thinking(tail)])
    )
    summarized_count = len(body["messages"]) - len(tail)
    translation = conversation.translation
    if translation and not signer:
        messages_key = translation.list_format.key
        exported_body = conversation.build_compacted_request(messages[0], summarized_count)
    elif translation and signer and conversation.kind is FileFormat.RESPONSES:
        messages_key = translation.list_format.key
        exported_body = {
            **translation.original,
            messages_key: splice_signed_item(translation, summary, summarized_count, signer),
        }
    else:
        messages_key = "messages"
        exported_body = {
            **conversation.build_compacted_request(messages[0], summarized_count),
            "messages": messages,
        }
    tokens_before = estimate_request_size({**body, "messages": context.history}).total
    tokens_after = estimate_request_size({**body, "messages": messages}).total
    request, repairs = repair_compacted_request(exported_body, signer)
    return Result(
        summary,
        request[messages_key],
        request,
        tokens_before,
        tokens_after,
        conversation.notes,
        tuple(repairs),
    )


def build_local_request(body: Json, model: str, *, uses_key: bool) -> ClientRequest:
    """Build an engine request from the fields of `body` that affect a summary."""
    if problem := find_first_schema_problem(body):
        raise CompactdError(problem.to_api_error().message)
    request = {name: body.get(name) for name in ("messages", "system", "tools")}
    request |= {"model": model, "max_tokens": body.get("max_tokens") or _DEFAULT_MAX_TOKENS}
    return ClientRequest(
        MessagesApi(), request, request, Caller(key=keys.get_upstream_key() if uses_key else None)
    )


def _summarize_history(
    context: RequestContext, keep_turns: int | None, instructions: str | None
) -> Flow[tuple[str, int]]:
    if context.services.uses_llm_summary(instructions):
        yield from context.refresh_limits()
    history = context.history
    prompt_tokens = context.request.overhead_size.total
    limits = PlannerLimits(
        estimate_added_tokens=lambda messages: estimate_messages_size(messages).total,
        request_tokens=prompt_tokens + estimate_messages_size(history).total,
        prompt_tokens=prompt_tokens,
        max_budget=context.policy.base_budget,
        # This is the user's window. The summary model's window limits only its passes.
        window=context.policy.window,
        keep_turns=keep_turns,
    )
    plan = plan_compaction(history, limits, ONE_SHOT_CONFIG)
    cut = plan.choose_cut() or len(history)
    # With `keep_turns=0`, a pending tool call is retained, but is also included in the summary.
    summarized_range = Splice(end=None if keep_turns == 0 else cut)
    options = SummaryOptions(
        plan.budget, plan.budget * _OUTPUT_TO_BUDGET_RATIO, instructions, as_transcript=True
    )
    summary = yield from Summarizer(context, "on_demand", options, summarized_range).write_summary()
    if isinstance(summary, NoSummary):
        reason = _NO_SUMMARY_REASONS.get(summary.stop_reason, "it returned no complete text")
        raise CompactdError(
            f"The model returned no summary: {reason}. "
            "To compact without a model, use --summarizer extractive."
        )
    return summary, cut
