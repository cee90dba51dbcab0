"""Maps upstream error messages to request rewrites, and caches the rewrites that each model needs.

A workaround is applied only after a rejection, because an upstream that does not need it may reject it. No
rewrite may remove a feature that the client requested, such as a tool or a schema.
"""

import logging
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from compactd.apis.codec import OutgoingRequest
from compactd.apis.http_errors import is_request_rejection, strip_quoted_request
from compactd.engine.effects import Flow, T
from compactd.errors import UpstreamError
from compactd.upstreams import request_rewrites

_MAX_RETRIES = 8
_MAX_LEARNED_WORKAROUNDS = 64
_EFFORT_PATTERN = r"reasoning.?effort|\beffort\b|thinking.level|does not support thinking"
_ROLE_ORDER_PATTERN = (
    r"alternate|after (?:\w+ ){0,2}\W?tool|role\W+user|message.order|follow\w* (?:\w+ ){0,2}\W?tool"
)
_REASONING_ITEM_PATTERN = r"encrypted.content|\brs_\w|type\W+reasoning|reasoning item|item\['content'\]"
_UNSUPPORTED_FIELD_PATTERN = r"unsupported|not (?:support|permit|allow)|unknown|unrecognized|unexpected|extra"

log = logging.getLogger("compactd")


@dataclass(frozen=True, slots=True)
class Workaround:
    """Pairs a regular expression for an upstream's error message with the rewrite that avoids the error."""

    apis: tuple[str, ...]
    error_pattern: str
    description: str
    """The text that is logged after the rewrite has succeeded."""
    rewrite: Callable[..., OutgoingRequest]
    parse_argument: Callable[[OutgoingRequest, str], Hashable] | None = None
    """Returns the second argument of `rewrite` for a rejected request and its error message, or None."""
    translated_only: bool = True
    """Whether the rewrite is skipped for passthrough requests."""
    is_cacheable: bool = True
    """Whether the rejection applies to the model in general, and not only to one conversation."""


def _build_omit_workaround(field: str, error_pattern: str, api: str = "chat") -> Workaround:
    return Workaround(
        (api,), error_pattern, f"`{field}` is omitted", lambda request: request.omit_fields(field)
    )


def _build_rename_workaround(old_name: str, new_name: str, error_pattern: str) -> Workaround:
    rewrite = partial(request_rewrites.rename_field, old_name=old_name, new_name=new_name)
    return Workaround(
        ("chat",), error_pattern, f"`{old_name}` is sent as `{new_name}`", rewrite, translated_only=False
    )


# The first row that matches the error and changes the request is used, so the least invasive come first.
WORKAROUNDS = (
    _build_omit_workaround("cache_control", "cache.?control", "messages"),
    Workaround(
        ("messages",),
        "bound to a different conversation",
        "thinking from before a summary is dropped",
        request_rewrites.drop_stale_thinking,
        translated_only=False,
    ),
    Workaround(
        ("messages",),
        r"(?:unexpected|invalid|unknown|unsupported) role|role\W+system\W+(?:is )?not|\brole\W+input should",
        "system messages are sent as user text",
        request_rewrites.convert_system_messages,
        translated_only=False,
    ),
    Workaround(
        ("chat",),
        r"system\W+(?:role|messages?|prompt)\W+(?:is |are )?not|(?:support|unknown|unexpected)\w*\W+"
        r"(?:role\W+)?system|developer instruction is not enabled",
        "the system prompt is sent as user text",
        request_rewrites.move_system_to_user_message,
    ),
    Workaround(
        ("messages", "chat"),
        "alternate|(?:consecutive|successive) ",
        "consecutive messages with the same role are merged",
        request_rewrites.merge_consecutive_messages,
        translated_only=False,
    ),
    Workaround(
        ("chat",),
        _ROLE_ORDER_PATTERN,
        "an assistant message is inserted between a tool result and a user message",
        request_rewrites.insert_assistant_separators,
        translated_only=False,
    ),
    Workaround(
        ("chat",),
        r"call.?ids?\b.{0,120}\b9\b",
        "tool call IDs are shortened to nine characters",
        request_rewrites.shorten_call_ids,
    ),
    Workaround(
        ("chat",),
        "thought.?signature",
        "tool calls without a thought signature are marked as unsigned",
        request_rewrites.mark_unsigned_calls,
    ),
    Workaround(
        ("chat",),
        r"reasoning_content.{0,80}(?:passed back|missing|required)|missing.{0,20}reasoning_content",
        "missing `reasoning_content` is set to a space",
        request_rewrites.fill_missing_reasoning,
    ),
    Workaround(
        ("chat",),
        _UNSUPPORTED_FIELD_PATTERN,
        "an unsupported field of assistant messages is omitted",
        request_rewrites.strip_message_field,
        request_rewrites.find_rejected_message_field,
    ),
    _build_omit_workaround("include", r"\binclude\b|encrypted content is not supported", "responses"),
    Workaround(
        ("responses",),
        r"reasoning\W+summar",
        "`reasoning.summary` is omitted",
        request_rewrites.strip_reasoning_summary,
    ),
    Workaround(("responses",), r"\bphase\b", "messages have no `phase`", request_rewrites.strip_phase_fields),
    Workaround(
        ("responses",),
        "max_output_tokens.*below minimum",
        "`max_output_tokens` is raised to the minimum",
        request_rewrites.apply_min_output_limit,
    ),
    Workaround(
        ("responses",),
        _REASONING_ITEM_PATTERN,
        "the reasoning of completed turns is omitted",
        partial(request_rewrites.strip_reasoning_items, keep_current_turn=True),
        is_cacheable=False,
    ),
    Workaround(
        ("responses",),
        _REASONING_ITEM_PATTERN,
        "earlier reasoning is omitted",
        request_rewrites.strip_reasoning_items,
        is_cacheable=False,
    ),
    _build_rename_workaround("max_tokens", "max_completion_tokens", r"\buse\W+max_completion_tokens"),
    Workaround(
        ("chat", "responses"),
        r"max\w{0,12}.?tokens|(?:output|completion) (?:tokens?|limit|length)",
        "the output limit is lowered",
        request_rewrites.cap_output_limit,
        request_rewrites.parse_output_limit,
        translated_only=False,
    ),
    _build_rename_workaround(
        "max_completion_tokens",
        "max_tokens",
        rf"(?:{_UNSUPPORTED_FIELD_PATTERN}).{{0,60}}max_completion_tokens"
        rf"|max_completion_tokens.{{0,20}}(?:{_UNSUPPORTED_FIELD_PATTERN})",
    ),
    Workaround(
        ("chat",),
        r"tools.{0,200}effort(?: to|\W{1,3}| must be| is)\W+none",
        "requests with tools set `reasoning_effort` to `none`",
        lambda request: request.merge_fields(reasoning_effort="none") if "tools" in request.body else request,
    ),
    Workaround(
        ("chat",),
        r"tools.{0,40}effort|effort.{0,40}tools",
        "requests with tools omit `reasoning_effort`",
        lambda request: request.omit_fields("reasoning_effort") if "tools" in request.body else request,
    ),
    Workaround(
        ("chat",),
        _EFFORT_PATTERN,
        "`reasoning_effort` is replaced with the nearest supported value",
        request_rewrites.replace_effort,
        request_rewrites.find_nearest_effort,
    ),
    Workaround(
        ("chat",),
        _EFFORT_PATTERN,
        "`reasoning_effort` is omitted if it is `none`",
        lambda request: request_rewrites.replace_effort(request, ("none", None)),
    ),
    Workaround(("chat",), _EFFORT_PATTERN, "`reasoning_effort` is omitted", request_rewrites.strip_effort),
    Workaround(
        ("chat",),
        r"think value|invalid think",
        "`think` is sent as a boolean",
        lambda request: request.merge_fields(think=True) if request.body.get("think") else request,
    ),
    _build_omit_workaround(
        "chat_template_kwargs", r"chat_template|template.{0,10}(?:kw)?arg|enable_thinking"
    ),
    _build_omit_workaround("parallel_tool_calls", "parallel.tool.calls"),
    Workaround(
        ("chat",),
        "tool.?choice",
        "a named `tool_choice` is sent as `required` with only that tool",
        request_rewrites.filter_tools_by_tool_choice,
    ),
    Workaround(
        ("chat",),
        r"\bstrict\b|schema.{0,300}(?:required|additionalProperties)",
        "schemas with optional properties are not strict",
        partial(request_rewrites.disable_strict_schemas, keep_fully_required=True),
    ),
    Workaround(
        ("chat",),
        r"\bstrict\b|invalid schema",
        "no schema is strict",
        request_rewrites.disable_strict_schemas,
    ),
    Workaround(
        ("chat",),
        r"\$(?:ref|defs|schema)",
        "references in tool schemas are inlined",
        request_rewrites.inline_schema_references,
    ),
    Workaround(
        ("chat",),
        "stream_options|include_usage",
        "`stream_options` is omitted",
        lambda request: request.omit_fields("stream_options"),
        translated_only=False,
    ),
    Workaround(
        ("messages", "chat"),
        r"\bstream(?:ing)?\W+(?:\w+ ){0,2}(?:not |un)support"
        r"|(?:not support|unsupported \w+|verified to)\W+stream",
        "streaming is disabled",
        lambda request: request.omit_fields("stream", "stream_options"),
        translated_only=False,
    ),
    # compactd adds this field itself and few upstreams support it, so any error message matches.
    _build_omit_workaround("thinking", ""),
    # ChatGPT's Codex backend rejects this field. compactd adds it too, so any error message matches.
    Workaround(
        ("responses",),
        "",
        "summarization requests have no `max_output_tokens`",
        request_rewrites.strip_summary_output_limit,
        translated_only=False,
    ),
)


class _LearnedWorkaround(NamedTuple):
    row_index: int
    arguments: tuple[Hashable, ...]

    def rewrite_request(self, request: OutgoingRequest) -> OutgoingRequest:
        workaround = WORKAROUNDS[self.row_index]
        return (
            workaround.rewrite(request, *self.arguments)
            if _is_workaround_applicable(workaround, request)
            else request
        )


def _is_workaround_applicable(workaround: Workaround, request: OutgoingRequest) -> bool:
    return request.api in workaround.apis and (request.is_translated or not workaround.translated_only)


def _apply_workarounds(
    request: OutgoingRequest, learned_workarounds: tuple[_LearnedWorkaround, ...]
) -> OutgoingRequest:
    for learned in sorted(learned_workarounds, key=lambda learned: learned.row_index):
        request = learned.rewrite_request(request)
    return request


def _find_workaround(
    error_message: str, rejected_request: OutgoingRequest, applied: tuple[_LearnedWorkaround, ...]
) -> _LearnedWorkaround | None:
    """Return the first workaround not in `applied` that matches `error_message` and changes the request."""
    for row_index, workaround in enumerate(WORKAROUNDS):
        if _is_workaround_applicable(workaround, rejected_request) and re.search(
            workaround.error_pattern, error_message, re.I | re.DOTALL
        ):
            learned = _LearnedWorkaround(
                row_index,
                (workaround.parse_argument(rejected_request, error_message),)
                if workaround.parse_argument
                else (),
            )
            if (
                None not in learned.arguments
                and learned not in applied
                and learned.rewrite_request(rejected_request) != rejected_request
            ):
                return learned
    return None


class WorkaroundCache:
    """Caches the workarounds that one model's upstream requires."""

    def __init__(self) -> None:
        self._learned_workarounds: tuple[_LearnedWorkaround, ...] = ()

    def apply_workarounds(self, request: OutgoingRequest) -> OutgoingRequest:
        """Return `request` with all learned workarounds applied."""
        return _apply_workarounds(request, self._learned_workarounds)

    def send_request_with_retries(
        self, request: OutgoingRequest, send_request: Callable[[OutgoingRequest], Flow[T]]
    ) -> Flow[T]:
        """Send `request`, and retry each rejection that matches a row of `WORKAROUNDS`.

        The workarounds are cached only if the request then succeeds.
        """
        cached = self._learned_workarounds
        attempted: list[_LearnedWorkaround] = []
        while True:
            rewritten_request = _apply_workarounds(request, (*cached, *attempted))
            try:
                result = yield from send_request(rewritten_request)
                break
            except UpstreamError as error:
                if not is_request_rejection(error) or len(attempted) == _MAX_RETRIES:
                    raise
                learned = _find_workaround(
                    strip_quoted_request(error.upstream_message), rewritten_request, (*cached, *attempted)
                )
                if not learned:
                    raise
                attempted.append(learned)
        for learned in attempted:
            if WORKAROUNDS[learned.row_index].is_cacheable and learned not in self._learned_workarounds:
                self._learned_workarounds = (*self._learned_workarounds, learned)[-_MAX_LEARNED_WORKAROUNDS:]
                description = WORKAROUNDS[learned.row_index].description
                log.info(
                    "The upstream rejected a request for model %.80r. From now on, %s.",
                    rewritten_request.body["model"],
                    description,
                )
        return result
