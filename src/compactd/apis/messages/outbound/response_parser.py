"""Validates the response of a Messages upstream, streaming or not, so that clients can parse it."""

from collections.abc import Mapping
from typing import cast

from compactd.apis.http_errors import (
    create_incomplete_response_error,
    create_malformed_response_error,
    parse_upstream_error,
)
from compactd.apis.json_values import get_nested_value, parse_json
from compactd.apis.messages.events import (
    StreamEvent,
    build_block_delta,
    build_block_start,
    build_block_stop,
)
from compactd.apis.sse import FrameParser
from compactd.apis.surrogates import ArgumentRepairer, FrameRepairer
from compactd.history.messages import Json, encode_json
from compactd.history.usage import Usage

_TEXT_FIELDS = {"text": "text", "text_delta": "text", "thinking_delta": "thinking"}


def _validate_usage(usage: object, *required_fields: str) -> Json:
    usage = usage or {}
    if not isinstance(usage, dict) or any(
        not isinstance(usage.get(field) or 0, int) for field in Usage.__struct_fields__
    ):
        raise create_malformed_response_error()
    return {**usage, **{field: usage.get(field) or 0 for field in required_fields}}


def _is_valid_content_block(block: object) -> bool:
    if not isinstance(block, dict) or not isinstance(block.get("type"), str):
        return False
    field = _TEXT_FIELDS.get(block["type"])
    return field is None or isinstance(block.get(field), str)


def _validate_message(message: object) -> Json:
    if not isinstance(message, dict) or not isinstance(message.get("content"), list):
        raise create_malformed_response_error()
    if not all(map(_is_valid_content_block, message["content"])):
        raise create_malformed_response_error()
    usage = _validate_usage(message.get("usage"), "input_tokens", "output_tokens")
    return {**message, "stop_reason": message.get("stop_reason"), "usage": usage}


def _convert_message_to_events(message: Json) -> list[StreamEvent]:
    """Return the events of a stream that is equivalent to `message`, including its usage and tool calls."""
    stop_fields = {field: message.get(field) for field in ("stop_reason", "stop_sequence", "stop_details")}
    events: list[StreamEvent] = [
        {"type": "message_start", "message": {**message, **dict.fromkeys(stop_fields), "content": []}}
    ]
    for index, block in enumerate(message["content"]):
        text_fields = [
            field for field in ("text", "thinking", "signature") if isinstance(block.get(field), str)
        ]
        deltas = [{"type": f"{field}_delta", field: block[field]} for field in text_fields]
        empty_block = {**block, **dict.fromkeys(text_fields, "")}
        if "input" in block:
            empty_block["input"] = {}
            deltas.append({"type": "input_json_delta", "partial_json": encode_json(block["input"])})
        events += [
            build_block_start(index, empty_block),
            *(build_block_delta(index, delta) for delta in deltas),
            build_block_stop(index),
        ]
    return [
        *events,
        {"type": "message_delta", "delta": stop_fields, "usage": message["usage"]},
        {"type": "message_stop"},
    ]


class MessagesDecoder:
    """Implements `ResponseDecoder`, validating the schema and the order of stream events."""

    is_sse = True

    def __init__(self, key: str | None, headers: Mapping[str, str]) -> None:
        self._key = key
        self._headers = headers
        self._frame_parser = FrameParser()
        self._frame_repairer = FrameRepairer()
        self._argument_repairer = ArgumentRepairer()
        self._has_started = False
        self._has_stop_reason = False
        self._is_finished = False
        self._block_count = 0

    def feed(self, chunk: bytes) -> list[StreamEvent]:
        """Return the events that `chunk` completes."""
        events = []
        for frame in self._frame_repairer.feed(self._frame_parser.feed(chunk)):
            if self._is_finished:
                break
            event = parse_json(frame)
            if not isinstance(event, dict):
                raise create_malformed_response_error()
            if event.get("type") == "error" or "error" in event:
                raise parse_upstream_error(None, {}, frame, self._key, verbatim=True)
            if self._has_started or event.get("type") != "ping":
                events.append(self._validate_event(event))
                self._repair_arguments(events[-1])
        return events

    def finish(self) -> list[StreamEvent]:
        """Raise `UpstreamError` if the stream had no `message_stop` event."""
        if not self._is_finished:
            raise create_incomplete_response_error("a `message_stop` event")
        return []

    def decode_message(self, data: bytes) -> Json:
        """Return the validated message in `data`."""
        return self._parse_message(data, self._headers)

    def decode_events(self, data: bytes) -> list[StreamEvent]:
        """Return the message in `data` as a stream's events."""
        return _convert_message_to_events(self._parse_message(data, {}))

    def _parse_message(self, data: bytes, error_headers: Mapping[str, str]) -> Json:
        message = parse_json(data)
        if get_nested_value(message, "error"):
            raise parse_upstream_error(None, error_headers, data, self._key, verbatim=True)
        return _validate_message(message)

    def _repair_arguments(self, event: StreamEvent) -> None:
        if event["type"] == "content_block_start":
            self._argument_repairer = ArgumentRepairer()
        elif event["type"] == "content_block_delta" and isinstance(event["delta"].get("partial_json"), str):
            event["delta"]["partial_json"] = self._argument_repairer.feed(event["delta"]["partial_json"])

    def _validate_event(self, event: Json) -> StreamEvent:
        event_type = event.get("type")
        is_valid = (
            isinstance(event_type, str)
            and event_type.isprintable()
            and self._has_started != (event_type == "message_start")
        )
        if event_type in ("content_block_delta", "content_block_stop"):
            index = event.get("index")
            is_valid &= type(index) is int and 0 <= index < self._block_count
            is_valid &= event_type == "content_block_stop" or _is_valid_content_block(event.get("delta"))
        elif event_type == "content_block_start":
            is_valid &= event.get("index") == self._block_count and _is_valid_content_block(
                event.get("content_block")
            )
            self._block_count += 1
        elif event_type == "message_start":
            event["message"] = _validate_message(event.get("message"))
            self._has_started = True
        elif event_type == "message_delta":
            event["usage"] = _validate_usage(event.get("usage"), "output_tokens")
            is_valid &= isinstance(event.get("delta"), dict)
            self._has_stop_reason = True
        elif event_type == "message_stop":
            is_valid &= self._has_stop_reason
            self._is_finished = True
        if not is_valid:
            raise create_malformed_response_error()
        return cast(StreamEvent, event)
