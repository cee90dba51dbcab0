"""Content-based format detection, and dispatch to each format's parser."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any, cast

import msgspec

from compactd.apis.messages.events import (
    StreamEvent,
    assemble_message,
)
from compactd.formats import snapshot
from compactd.formats.claude_code import is_claude_code_entry, parse_claude_code_log
from compactd.formats.cline import is_cline_history, parse_cline_history
from compactd.formats.codex import is_codex_entry, parse_codex_log
from compactd.formats.conversation import Conversation, FileFormat, build_unknown_format_error
from compactd.formats.file_bytes import parse_file
from compactd.formats.json_values import check_entry_count, describe_skipped_lines
from compactd.formats.langchain import is_langchain_message, parse_langchain_messages
from compactd.formats.log_builder import LogBuilder
from compactd.formats.mini_swe_agent import is_mini_swe_agent_trajectory, parse_mini_swe_trajectory
from compactd.formats.openai_chat import is_openai_chat_body
from compactd.formats.openai_responses import is_responses_item, parse_responses_body
from compactd.formats.opencode import is_opencode_message, parse_opencode_export
from compactd.formats.pi import is_pi_header, parse_pi_log
from compactd.formats.pydantic_ai import is_pydantic_ai_message, parse_pydantic_ai_messages
from compactd.formats.translation import translate_chat_body
from compactd.formats.unknown_text import (
    build_unknown_text_error,
    contains_text,
    quote_name,
    reject_unknown_message_text,
)
from compactd.history.compaction_blocks import build_block_message
from compactd.history.decoding import (
    UnreadableFile,
    build_multiple_conversations_error,
    convert_to_json_value,
)
from compactd.history.messages import Json, omit_nulls

_MALFORMED_INPUT_ERRORS = (
    LookupError,
    StopIteration,
    TypeError,
    ValueError,
    AttributeError,
    RecursionError,
    msgspec.DecodeError,
)
_FRAMEWORK_PARSERS = (
    (FileFormat.LANGCHAIN, is_langchain_message, parse_langchain_messages),
    (FileFormat.PYDANTIC_AI, is_pydantic_ai_message, parse_pydantic_ai_messages),
)
_EVENT_TYPE_PREFIXES = ("message_", "content_block_", "error")
_INCOMPLETE_STREAM_NOTE = "The stream ends before its final event, so the response is incomplete."
_UNKNOWN_FORMAT_MESSAGE = "The JSON contains no conversation in a supported format."
_ROLES = ("user", "assistant", "system", "developer", "tool", "function")
# A list is in an unsupported format if at least this many entries, and more than this fraction, are invalid.
_MIN_INVALID_MESSAGES = 3
_MAX_INVALID_FRACTION = 1 / 3


def read_conversation(data: bytes, path: Path | None = None, *, whole_log: bool = False) -> Conversation:
    """Parse a conversation file in any supported format.

    Args:
        data: The file's content.
        path: The file's path. Required for a Codex log that continues an earlier log.
        whole_log: Parse an agent log from its start, with the original messages instead of their summaries.

    Returns:
        The conversation, with its detected format.

    Raises:
        UnreadableFile: `data` is empty, malformed, over a size limit or in an unsupported format.
    """
    parsed_file = parse_file(data)
    values = parsed_file.values
    skipped_lines = tuple(parsed_file.skipped_lines)
    notes = describe_skipped_lines(skipped_lines)
    if not values:
        raise UnreadableFile("The file is empty.")
    try:
        if len(values) == 1:
            conversation = _parse_json_conversation(values[0], path, whole_log)
        else:
            conversation = _parse_records(values, FileFormat.LINES, path, whole_log)
    except UnreadableFile as error:
        if not notes:
            raise
        raise parsed_file.syntax_error or UnreadableFile(f"{notes[0]} {error}") from None
    # Only agent logs tolerate malformed lines. In other formats the line may be a typo to correct.
    if parsed_file.syntax_error and not conversation.kind.is_log:
        raise parsed_file.syntax_error
    return replace(conversation, notes=(*notes, *conversation.notes), skipped_lines=skipped_lines)


def conversation_from(value: object) -> Conversation:
    """Build a `Conversation` from the already parsed JSON `value`.

    Args:
        value: A list or dict, which may contain SDK objects. It is not modified.

    Returns:
        The conversation, with its detected format.

    Raises:
        UnreadableFile: `value` is a string, bytes or a path, or is malformed or in an unsupported format.
    """
    if isinstance(value, str | bytes | PurePath):
        raise UnreadableFile(
            f"The conversation must be a list or dict, got {type(value).__name__}. "
            "`compactd.formats.read_conversation(data).source` parses a file's bytes."
        )
    return _parse_json_conversation(convert_to_json_value(value), None, whole_log=False)


def _parse_json_conversation(value: Any, path: Path | None, whole_log: bool) -> Conversation:
    match value:
        case list():
            return _parse_records(value, FileFormat.LIST, path, whole_log)
        case {"messages": list(messages)} if is_mini_swe_agent_trajectory(value):
            return _parse_log(FileFormat.MINI_SWE_AGENT, value, lambda: parse_mini_swe_trajectory(messages))
        case {"info": dict(info), "messages": [dict(first_message), *_] as messages} if is_opencode_message(
            first_message
        ):
            parse = partial(parse_opencode_export, messages, whole_log=whole_log, revert=info.get("revert"))
            return _parse_log(FileFormat.OPENCODE, value, parse)
        case {"messages": list()}:
            return _parse_body(value, FileFormat.BODY, value)
        case {"object": "response", "output": list()}:
            return _parse_responses_items(value, "output", FileFormat.RESPONSE, value)
        case {"object": "response.compaction", "output": list()}:
            return _parse_responses_items(value, "output", FileFormat.RESPONSES, value)
        case {"input": [] | [{"role": _} | {"type": _}, *_]} | {"input": str(), "model": _}:
            return _parse_responses_items(value, "input", FileFormat.RESPONSES, value)
        case dict() if is_responses_item(value):
            pass  # A single item resembles a Messages response or block, but is parsed as a list.
        case {"tail": list()}:
            reject_unknown_message_text(value["tail"], "tail")
            reject_unknown_message_text([{"content": value.get("compaction_block")}], "compaction_block")
            betas = snapshot.parse_file_betas(value.get("beta"))
            return Conversation(FileFormat.SNAPSHOT, snapshot.restore_body(value), value, betas=betas)
        case {"messages": messages}:
            raise build_unknown_format_error(
                f"`messages` must be a list of messages, got {type(messages).__name__}."
            )
        case {"compaction_block": _}:
            raise UnreadableFile("A snapshot requires `tail`, the list of messages after `compaction_block`.")
        case {"type": "compaction", "content": _} | {"type": "compaction", "signature": _}:
            return Conversation(FileFormat.BLOCK, {"messages": [build_block_message(value)]}, value)
        case {"role": "assistant", "content": _} if value.get("type") == "message" or "stop_reason" in value:
            return Conversation(FileFormat.RESPONSE, _build_response_body(value), value)
        case {"choices": [{"message": dict(message)}, *_]}:
            reject_unknown_message_text([message], "choices", is_chat=True)
            body, translation = translate_chat_body(
                omit_nulls({"model": value.get("model"), "messages": [message]})
            )
            return Conversation(FileFormat.RESPONSE, body, value, translation=translation)
        case {"error": dict()}:
            raise UnreadableFile("The input is an API error response. Pass the request body instead.")
    return _parse_records([value], FileFormat.LINES, path, whole_log)


def _parse_records(
    values: list[Any], file_format: FileFormat, path: Path | None, whole_log: bool
) -> Conversation:
    check_entry_count(len(values))
    records = [value for value in values if isinstance(value, dict)]
    log_parsers: tuple[tuple[FileFormat, bool, Callable[..., LogBuilder]], ...] = (
        (FileFormat.CLAUDE_CODE, any(map(is_claude_code_entry, records)), parse_claude_code_log),
        (FileFormat.CODEX, any(map(is_codex_entry, records)), partial(parse_codex_log, path=path)),
        (FileFormat.PI, any(map(is_pi_header, records)), parse_pi_log),
        (FileFormat.OPENCODE, any(map(is_opencode_message, records)), parse_opencode_export),
        (FileFormat.CLINE, is_cline_history(records), parse_cline_history),
    )
    for candidate_format, is_match, parse in log_parsers:
        if is_match:
            if any(contains_text(value) for value in values if not isinstance(value, dict)):
                raise build_unknown_text_error("a log line that is not a JSON object")
            return _parse_log(candidate_format, values, partial(parse, records, whole_log=whole_log))
    if any(record.get("type") == "message_start" for record in records):
        with _translate_parse_errors(FileFormat.STREAM):
            return _parse_messages_stream(records)
    if any(record.get("type") == "response.created" for record in records):
        with _translate_parse_errors(FileFormat.STREAM):
            return _parse_responses_stream(records)
    if any(map(is_responses_item, records)) and not any("tool_calls" in record for record in records):
        return _parse_responses_items({"input": values}, "input", FileFormat.RESPONSES, values)
    if not values or any(
        "role" in record or is_langchain_message(record) or is_pydantic_ai_message(record)
        for record in records
    ):
        return _parse_body({"messages": values}, file_format, values)
    if (conversation_count := sum("messages" in record for record in records)) > 1:
        raise build_multiple_conversations_error(conversation_count, "conversations")
    raise build_unknown_format_error(_UNKNOWN_FORMAT_MESSAGE)


def _parse_log(file_format: FileFormat, source: Any, parse: Callable[[], LogBuilder]) -> Conversation:
    with _translate_parse_errors(file_format):
        builder = parse()
        return Conversation(file_format, builder.build_body(), source, tuple(builder.notes))


@contextmanager
def _translate_parse_errors(file_format: FileFormat) -> Iterator[None]:
    """Raise `UnreadableFile` if the parser for `file_format` fails on a missing or mistyped field."""
    try:
        yield
    except UnreadableFile:
        raise
    except _MALFORMED_INPUT_ERRORS as error:
        detail = (
            f"lacks the field {quote_name(error.args[0])}"
            if isinstance(error, KeyError)
            else "has an unexpected structure"
        )
        raise build_unknown_format_error(f"Invalid {file_format}: an entry {detail}.") from None


def _parse_messages_stream(events: list[Json]) -> Conversation:
    """Assemble the `events` of a saved Messages stream into the equivalent non-streaming response."""
    event_types = [event["type"] for event in events]
    if (stream_count := event_types.count("message_start")) > 1:
        raise build_multiple_conversations_error(stream_count, "streams")
    for event in events:
        if not event["type"].startswith(_EVENT_TYPE_PREFIXES) and contains_text(event):
            raise build_unknown_text_error(f"the event {quote_name(event['type'])}")
    closed_indexes = {event["index"] for event in events if event["type"] == "content_block_stop"}
    # Partial tool input is invalid JSON, so a truncated call retains its empty initial input.
    parsable_events = [
        cast(StreamEvent, event)
        for event in events
        if "partial_json" not in event.get("delta", {}) or event["index"] in closed_indexes
    ]
    response = {
        **convert_to_json_value(assemble_message(parsable_events)),
        "type": "message",
        "role": "assistant",
    }
    notes = () if "message_stop" in event_types else (_INCOMPLETE_STREAM_NOTE,)
    return Conversation(FileFormat.STREAM, _build_response_body(response), response, notes)


def _parse_responses_stream(events: list[Json]) -> Conversation:
    """Collect the completed items from Responses `events`, since the final event may omit them."""
    event_types = [event["type"] for event in events]
    if (stream_count := event_types.count("response.created")) > 1:
        raise build_multiple_conversations_error(stream_count, "streams")
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    latest_response = next(event["response"] for event in reversed(events) if "response" in event)
    response = {**latest_response, "object": "response", "output": items}
    conversation = _parse_responses_items(response, "output", FileFormat.RESPONSE, response)
    return (
        conversation
        if "response.completed" in event_types
        else replace(conversation, notes=(_INCOMPLETE_STREAM_NOTE,))
    )


def _parse_responses_items(original: Json, key: str, file_format: FileFormat, source: Any) -> Conversation:
    notes: list[str] = []
    if isinstance(original[key], list):
        check_entry_count(len(original[key]))
    with _translate_parse_errors(file_format):
        body, translation = parse_responses_body(original, key, notes)
    return Conversation(file_format, body, source, tuple(notes), translation=translation)


def _parse_body(body: Json, file_format: FileFormat, source: Any) -> Conversation:
    check_entry_count(len(body["messages"]))
    for candidate_format, matches_format, parse in _FRAMEWORK_PARSERS:
        if any(matches_format(entry) for entry in body["messages"] if isinstance(entry, dict)):
            with _translate_parse_errors(candidate_format):
                translated_body, translation = parse(body)
            return Conversation(candidate_format, translated_body, source, translation=translation)
    is_chat = is_openai_chat_body(body)
    reject_unknown_message_text(body["messages"], "messages", is_chat=is_chat)
    if _is_unsupported_format(body):
        raise build_unknown_format_error(_UNKNOWN_FORMAT_MESSAGE)
    if is_chat:
        translated_body, translation = translate_chat_body(body)
        return Conversation(FileFormat.OPENAI, translated_body, source, translation=translation)
    # The SDKs take `betas` beside the body's fields; Bedrock takes `anthropic_beta` among them.
    betas = snapshot.parse_file_betas(body.get("betas") or body.get("anthropic_beta"))
    return Conversation(file_format, body, source, betas=betas)


def _is_unsupported_format(body: Json) -> bool:
    """Return whether `body` has so many invalid messages that it is classified as an unknown format."""
    invalid_count = sum(not _is_message(message) for message in body["messages"])
    is_request = "model" in body and "max_tokens" in body
    return (
        not is_request
        and invalid_count >= min(_MIN_INVALID_MESSAGES, len(body["messages"]))
        and invalid_count > 0
        and invalid_count / len(body["messages"]) > _MAX_INVALID_FRACTION
    )


def _is_message(value: Any) -> bool:
    match value:
        case {"content": [dict(block), *_]} if "type" not in block:
            return False
        case {"role": str(role)}:
            return role in _ROLES
    return False


def _build_response_body(response: Json) -> Json:
    message = {"role": "assistant", "content": response["content"]}
    reject_unknown_message_text([message], "messages")
    return omit_nulls({"model": response.get("model"), "messages": [message]})
