"""The extract stage: parses messages into `ConversationFacts`, with authorship from `history.provenance`."""

import re
from itertools import islice, takewhile

from compactd.history import injected_text
from compactd.history.messages import Json, is_tool_call, is_tool_result
from compactd.history.provenance import Source, Span, SpanKind, parse_spans, parse_text_result
from compactd.history.secrets import redact_secrets
from compactd.history.text import extract_readable_text
from compactd.record import layout
from compactd.record.extract.parsed_calls import infer_text_calls
from compactd.record.extract.pins import apply_pin_elements, extract_pin_elements, parse_recorded_pins
from compactd.record.extract.previous_record import parse_record
from compactd.record.extract.tool_calls import add_tool_call
from compactd.record.models.facts import ConversationFacts, DialogueMessage, IntermediateText, RequestStatus
from compactd.record.text.lexicon import ACKNOWLEDGMENT, ends_with_announcement
from compactd.record.text.redaction import redact_pasted_secrets
from compactd.record.text.segmentation import extract_typed_sentences
from compactd.record.text.sentences import strip_base64_data, truncate_text_middle
from compactd.record.transcript import parse_turns

_MAX_PREFACE_CHARS = 600  # Longer text before a pasted record is its LLM summary.
SENTENCE_COUNT_END_CHARS = 20_000  # Sentences are only counted this close to each end of a message.
_MAX_FULL_PROMPT_CHARS = 2000  # A longer stored prompt is truncated.
_MAX_END_CHARS = 1_000_000
_BACKGROUND_TASK_RESULT = re.compile(r".{0,80}?[-_]notification>.{0,2000}?<result>(.*)</result>", re.DOTALL)

_MAX_SCAN_CHARS = 20_000
_MAX_NOTIFICATION_CHARS = 100_000
_MAX_TURN_MESSAGES = 500
_MAX_DUPLICATE_MESSAGES = 50
_EXCERPT_SCAN_CHARS = 200
_EXCERPT_MATCH_CHARS = 60


def extract_facts(messages: list[Json], end_chars: int) -> ConversationFacts:
    """Return the facts in `messages`. Parse `end_chars` characters at each end of a long request."""
    parser = _MessageParser(end_chars)
    parser.parse_messages(messages)
    parser.facts.llm_summary = truncate_text_middle("\n\n".join(parser.llm_summaries), _MAX_END_CHARS)
    return parser.facts


class _MessageParser:
    """Accumulates `ConversationFacts` from messages, and from the summaries nested in them."""

    def __init__(self, end_chars: int) -> None:
        self.facts = ConversationFacts()
        self.llm_summaries: dict[str, None] = {}
        self._end_chars = end_chars
        self._is_untrusted = False
        self._is_in_transcript = False
        self._are_pins_recorded = False  # The record supersedes the pin tags of the current transcript.
        self._answered_requests: list[DialogueMessage] = []  # Answered by the last reply.
        self._recorded_messages: list[DialogueMessage] = []  # The current transcript may repeat these.

    def parse_messages(self, messages: list[Json]) -> None:
        pending_calls: dict[str, Json] = {}
        for message, spans in parse_spans(messages, has_history=self._is_in_transcript):
            reply_parts: list[str] = []
            for span in spans:
                block = span.block
                if block["type"] == "compaction":
                    self._parse_summary(block.get("content") or "", is_trusted=True)
                elif message["role"] == "system":
                    continue
                elif block["type"] == "text":
                    if span.source is Source.MODEL:
                        reply_parts.append(span.text)
                    else:
                        self._parse_text_span(span, pending_calls)
                elif is_tool_call(block):
                    self._flush_assistant_text(reply_parts, is_intermediate=True)
                    pending_calls[str(block.get("id"))] = block
                elif is_tool_result(block):
                    call = pending_calls.pop(str(block.get("tool_use_id")), {})
                    self.facts.tools.has_error_flags |= "is_error" in block
                    self._add_tool_call(
                        call, extract_readable_text(block.get("content")), bool(block.get("is_error"))
                    )
                elif block["type"] == "thinking" and isinstance(block.get("thinking"), str):
                    self.facts.tools.recent_events.append(
                        IntermediateText(block["thinking"], is_thinking=True)
                    )
            if reply_parts:
                self._flush_assistant_text(
                    reply_parts, is_intermediate=any(span.block["type"] == "tool_use" for span in spans)
                )
        for call in pending_calls.values():
            self._add_tool_call(call, None)

    def _add_tool_call(self, call: Json, output: str | None, is_error: bool = False) -> None:
        add_tool_call(self.facts, str(call.get("name") or ""), call.get("input"), output, is_error)

    def _reopen_turn(self) -> str:
        """Mark the last assistant message as intermediate and its requests as `OPEN`. Return its text."""
        if not self.facts.dialogue or (reply := self.facts.dialogue[-1]).is_from_user:
            return ""
        reply.is_intermediate = True
        for request in self._answered_requests:
            request.request_status = RequestStatus.OPEN
        self._answered_requests = []
        return reply.text

    def _flush_assistant_text(self, parts: list[str], is_intermediate: bool) -> None:
        """Add the text in `parts` as one assistant message, and clear `parts`."""
        if not parts:
            return
        # Citations split one sentence into several blocks.
        text = "".join(part if part[-1:].isspace() or part[-1:].isalnum() else part + " " for part in parts)
        parts.clear()
        text = text.strip()
        if (
            not text
            or self._consume_duplicate_message(text, is_from_user=False)
            or (self._recorded_messages and is_intermediate)
        ):
            return
        self._answered_requests = []
        self.facts.tools.recent_events.append(IntermediateText(text, is_thinking=False))
        # A reply that was interrupted between an announcement and its call is not an answer.
        is_intermediate = is_intermediate or (
            self.facts.tools.call_count > 0 and ends_with_announcement(text)
        )
        if not is_intermediate:
            turn_messages = takewhile(
                lambda message: not message.is_answer,
                islice(reversed(self.facts.dialogue), _MAX_TURN_MESSAGES),
            )
            self._answered_requests = [
                message
                for message in turn_messages
                if message.is_from_user and message.request_status is RequestStatus.OPEN
            ]
        for request in self._answered_requests:
            request.request_status = (
                RequestStatus.NOTED if ACKNOWLEDGMENT.match(text) else RequestStatus.ANSWERED
            )
        self.facts.add_message(
            DialogueMessage(False, text, is_intermediate=is_intermediate, is_untrusted=self._is_untrusted)
        )

    def _parse_text_span(self, span: Span, pending_calls: dict[str, Json]) -> None:
        """Parse a `span` from a text block of a user message."""
        if span.kind is SpanKind.SUMMARY:
            self._parse_summary(span.text, is_trusted=False)
        elif span.kind is SpanKind.TEXT_RESULT and (result := parse_text_result(span.text)):
            for call, output in infer_text_calls(result, self._reopen_turn(), pending_calls):
                self._add_tool_call(call, output)
        elif span.kind in (SpanKind.TEXT, SpanKind.SKILL, SpanKind.STORED_PROMPT, SpanKind.AGENT_SUMMARY):
            text, elements = (
                extract_pin_elements(span.text) if span.source is Source.USER else (span.text, [])
            )
            text = truncate_text_middle(text, _MAX_END_CHARS)
            if span.kind is SpanKind.SKILL:
                text = injected_text.strip_tagged_regions(text)
            if layout.TITLE in text or layout.TURNS_TITLE in text:
                self._parse_pasted_summary(text.replace("\r\n", "\n"), is_typed=span.source is Source.USER)
            elif span.kind is SpanKind.AGENT_SUMMARY:
                self._add_llm_summary(f"{layout.AGENT_SUMMARY_TITLE}\n{text.strip()}")
            else:
                self._add_user_request(
                    text, self._is_untrusted, is_stored_prompt=span.source is not Source.USER
                )
            if not self._are_pins_recorded:
                apply_pin_elements(elements, self.facts.pins, is_trusted=not self._is_untrusted)
        elif span.source is Source.AGENT and (
            report := _BACKGROUND_TASK_RESULT.match(span.text[:_MAX_NOTIFICATION_CHARS])
        ):
            self.facts.tools.add_text("A background task returned", report[1])

    def _parse_pasted_summary(self, text: str, is_typed: bool) -> None:
        before, record, after, turns = layout.split_summary(text)
        if record is None and not turns:
            self._add_user_request(text, self._is_untrusted or not is_typed)
            return
        if len(before) > _MAX_PREFACE_CHARS:
            self._add_llm_summary(before)
        else:
            self._add_user_request(before, is_untrusted=True)
        self._parse_record_and_turns(record, turns, is_trusted=False)
        self._add_user_request(after, self._is_untrusted or not is_typed or layout.TITLE in after)

    def _add_user_request(self, text: str, is_untrusted: bool, is_stored_prompt: bool = False) -> None:
        if not text:
            return
        if injected_text.is_format_reminder(text):
            self._reopen_turn()
        text = redact_secrets(text) if is_stored_prompt else redact_pasted_secrets(text)
        content = _truncate_user_text(text, self._end_chars)
        if not content or self._consume_duplicate_message(content, is_from_user=True):
            return
        if is_stored_prompt:
            content = _truncate_stored_prompt(content)
        elif len(text) > 2 * self._end_chars:
            self.facts.truncated_sentences.update(
                extract_typed_sentences(_truncate_user_text(text, SENTENCE_COUNT_END_CHARS))
            )
        if not is_stored_prompt:
            self.facts.plan.user_messages_since_update += 1
            self.facts.tools.recent_events.clear()
        self.facts.add_message(
            DialogueMessage(True, content, is_untrusted=is_untrusted, is_stored_prompt=is_stored_prompt)
        )

    def _add_llm_summary(self, llm_summary: str) -> None:
        if llm_summary.strip():
            self.llm_summaries[redact_secrets(llm_summary.strip())] = None

    def _parse_summary(self, text: str, is_trusted: bool) -> None:
        before, record, after, turns = layout.split_summary(text)
        self._add_llm_summary(f"{before}\n\n{after}")
        self._parse_record_and_turns(record, turns, is_trusted)

    def _parse_record_and_turns(self, record: str | None, turns: str, is_trusted: bool) -> None:
        record_start = len(self.facts.dialogue)
        if record is not None:
            parse_recorded_pins(record, self.facts.pins, is_trusted and not self._is_untrusted)
            text = record if is_trusted else redact_pasted_secrets(record)
            parse_record(text, self.facts, is_trusted and not self._is_untrusted)
        if not turns or self._is_in_transcript:
            return
        # A background summary does not include the turns after it, so those are parsed too.
        self._is_in_transcript = True
        self._is_untrusted = not is_trusted
        self._are_pins_recorded = f"\n{layout.RECORDED_PINS_ENTRY}\n" in f"\n{turns}\n"
        messages = parse_turns(turns)
        text_count = sum(block["type"] == "text" for message in messages for block in message["content"])
        overlap_count = min(text_count, _MAX_DUPLICATE_MESSAGES)
        self._recorded_messages = self.facts.dialogue[record_start:][-overlap_count:] if overlap_count else []
        self.parse_messages(messages)
        self._is_in_transcript = False
        self._is_untrusted = False
        self._are_pins_recorded = False
        self._recorded_messages = []

    def _consume_duplicate_message(self, text: str, is_from_user: bool) -> bool:
        """Return whether `text` matches one of `_recorded_messages`. If so, remove all up to the match."""
        for index, message in enumerate(self._recorded_messages):
            if message.is_from_user == is_from_user and _is_recorded_excerpt(message, text):
                del self._recorded_messages[: index + 1]
                return True
        return False


def _truncate_user_text(text: str, end_chars: int) -> str:
    return strip_base64_data(injected_text.strip_notices(truncate_text_middle(text, end_chars)))


def _truncate_stored_prompt(text: str) -> str:
    """Truncate a `text` above `_MAX_FULL_PROMPT_CHARS` to its first lines and trailing argument lines."""
    lines = text.split("\n")
    head_lines = [line for index, line in enumerate(lines[:3]) if not index or line[:1].isalnum()]
    tail_lines = list(takewhile(lambda line: line[:1].isalnum(), lines[:2:-1]))
    return (
        "\n".join([*head_lines, layout.GAP, *tail_lines[::-1]])
        if len(text) > _MAX_FULL_PROMPT_CHARS
        else text
    )


def _is_recorded_excerpt(message: DialogueMessage, text: str) -> bool:
    """Return whether the recorded `message` equals `text` or is an excerpt of it."""
    excerpts = [
        "".join(filter(str.isalnum, part[:_EXCERPT_SCAN_CHARS])) for part in message.text.split(layout.GAP)
    ]
    if len(excerpts) == 1 and message.is_from_user and layout.GAP not in text:
        return message.text == text
    first_excerpt = next(filter(None, excerpts), "")
    return bool(first_excerpt) and first_excerpt[:_EXCERPT_MATCH_CHARS] in "".join(
        filter(str.isalnum, truncate_text_middle(text, _MAX_SCAN_CHARS))
    )
