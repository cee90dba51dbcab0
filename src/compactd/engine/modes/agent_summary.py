"""Handles an agent CLI's summary request, such as `/compact`, by adding the record to the response."""

import re
from typing import NamedTuple

from compactd import record
from compactd.apis.block_builders import build_tool_use_block
from compactd.apis.messages.events import iter_message_events
from compactd.apis.protocol import PASSTHROUGH_KEY, ModelRequest, ReplyExtras
from compactd.engine.context import RequestContext
from compactd.engine.effects import Flow
from compactd.engine.events import OffloadToThread
from compactd.engine.model.calls import EngineResponse, fetch_complete_message
from compactd.engine.model.upstream import Reply
from compactd.engine.summary.summarizer import log_failed_summary
from compactd.errors import ContextOverflowError, UpstreamError
from compactd.history.decoding import parse_tool_arguments
from compactd.history.framing import frame_summary
from compactd.history.messages import (
    Json,
    build_assistant_message,
    extract_text,
    get_blocks,
    normalize_content,
    omit_keys,
)
from compactd.history.usage import Usage

_CLAUDE_CODE_PROMPT = re.compile(
    r"(?:CRITICAL: Respond with TEXT ONLY\..{0,1000}?)?"
    r"Your task is to create a detailed summary of (?:the|this) conversation",
    re.DOTALL,
)
_CODEX_PROMPT_PREFIX = "You are performing a CONTEXT CHECKPOINT COMPACTION."
_OPENCODE_PROMPT_PREFIX = "Here is the conversation so far:\n\n<conversation>\n"
_OPENCODE_TURN_LABEL = re.compile(
    r"^\[(User|Assistant(?: reasoning| tool call)?|Tool (?:result|error))\]: ", re.M
)
_SUMMARY_CLOSING_TAG = "</summary>"


class _SummaryPrompt(NamedTuple):
    """An agent CLI's summarization prompt, and the index of the message that ends with it."""

    text: str
    message_index: int


def is_agent_summary_request(context: RequestContext) -> bool:
    """Return whether the request ends with the summarization prompt of a supported agent CLI."""
    return context.policy.record != "never" and _find_summary_prompt(context.history) is not None


def respond_with_record(
    context: RequestContext, request: ModelRequest, min_output_tokens: int | None = None
) -> Flow[EngineResponse]:
    """Send the agent CLI's summarization `request`, and return the response with the record inserted."""
    client_request, prompt = context.request, _find_summary_prompt(context.history)
    assert prompt
    try:
        model_reply = yield from fetch_complete_message(context, request, min_output_tokens, use_stream=True)
    except UpstreamError as error:
        # Codex fails its turn without this summary. On an overflow it shortens the history and retries.
        if isinstance(error, ContextOverflowError) or not prompt.text.startswith(_CODEX_PROMPT_PREFIX):
            raise
        log_failed_summary(error)
        model_reply = Reply(build_assistant_message(context.model, [], "end_turn", Usage().to_json()))
    text, stop_reason = extract_text(model_reply.message["content"]), model_reply.message["stop_reason"]
    # A refusal is passed through, so that the agent CLI retains its history.
    if stop_reason != "refusal":
        yield OffloadToThread()
        budget = context.compute_budget(context.limits.compute_token_ratio(request.size))
        text = _insert_record(
            text, record.build_summary(_extract_conversation(context.history, prompt), budget)
        )
    message = {**omit_keys(model_reply.message, PASSTHROUGH_KEY), "content": normalize_content(text)}
    message["stop_reason"] = "end_turn" if stop_reason == "tool_use" else stop_reason
    extras = ReplyExtras(context.model, request.applied_edits, is_rewritten=True)
    if client_request.view.get("stream"):
        return EngineResponse(
            client_request.api.create_stream_writer(client_request, extras)(
                list(iter_message_events(message))
            ),
            model_reply.headers,
        )
    return EngineResponse(
        client_request.api.write_reply(client_request, message, extras), model_reply.headers
    )


def _insert_record(summary: str, record_text: str) -> str:
    """Insert `record_text` before the closing tag of `summary`, or append it if there is no such tag.

    Claude Code discards text outside the tags, so closing tags in `record_text` are escaped.
    """
    before, closing_tag, after = summary.rpartition(_SUMMARY_CLOSING_TAG)
    if not closing_tag:
        return f"{summary}\n\n{record_text}".lstrip()
    escaped_record = record_text.replace(_SUMMARY_CLOSING_TAG, "< /summary>")
    return f"{before.rstrip()}\n\n{escaped_record}\n{closing_tag}{after}"


def _find_summary_prompt(history: list[Json]) -> _SummaryPrompt | None:
    message_index = len(history) - (2 if history and history[-1]["role"] == "system" else 1)
    blocks = (
        get_blocks(history[message_index])
        if message_index >= 0 and history[message_index]["role"] == "user"
        else []
    )
    text = blocks[-1]["text"] if blocks and blocks[-1]["type"] == "text" else ""
    is_summary_prompt = (
        text.startswith(_OPENCODE_PROMPT_PREFIX)
        if message_index == 0
        else text.startswith(_CODEX_PROMPT_PREFIX) or _CLAUDE_CODE_PROMPT.match(text)
    )
    return _SummaryPrompt(text, message_index) if is_summary_prompt else None


def _extract_conversation(history: list[Json], prompt: _SummaryPrompt) -> list[Json]:
    """Return the messages of `history` that `prompt` asks the model to summarize."""
    if prompt.message_index:
        prompt_message = history[prompt.message_index]
        return [
            *history[: prompt.message_index],
            {**prompt_message, "content": get_blocks(prompt_message)[:-1]},
        ]
    transcript, _, suffix = prompt.text.removeprefix(_OPENCODE_PROMPT_PREFIX).rpartition("\n</conversation>")
    previous_summary = suffix.partition("<prior-summary>")[2].rpartition("</prior-summary>")[0]
    # Tool output can forge a user label in this text, so all of it is framed as an untrusted summary.
    summary = record.append_turns(previous_summary, _parse_opencode_transcript(transcript), len(transcript))
    return [{"role": "user", "content": frame_summary(summary)}]


def _parse_opencode_transcript(transcript: str) -> list[Json]:
    """Parse opencode's plain-text `transcript` into messages. Each tool result follows its call."""
    messages: list[Json] = []
    _, *parts = _OPENCODE_TURN_LABEL.split(transcript)
    for index, (label, text) in enumerate(zip(parts[::2], map(str.strip, parts[1::2]), strict=True)):
        if label == "Assistant tool call":
            name, _, arguments = text.removesuffix(")").partition("(")
            messages.append(
                {
                    "role": "assistant",
                    "content": [build_tool_use_block(str(index), name, parse_tool_arguments(arguments))],
                }
            )
        elif label.startswith("Tool"):
            result = {"type": "tool_result", "tool_use_id": str(index - 1), "content": text}
            messages.append({"role": "user", "content": [{**result, "is_error": label == "Tool error"}]})
        elif label != "Assistant reasoning":
            messages.append({"role": label.lower(), "content": text})
    return messages
