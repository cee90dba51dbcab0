"""Merges the rounds of a turn into one client response, omitting the recall tool calls."""

from compactd.apis.messages.events import (
    BlockEvent,
    MessageDelta,
    MessageStop,
    StreamEvent,
    assemble_message,
    build_passthrough_frame,
)
from compactd.apis.protocol import PASSTHROUGH_KEY
from compactd.apis.recall.additions import Round, is_recall_call
from compactd.history.decoding import parse_tool_arguments
from compactd.history.messages import Json, is_blank_text

# Clients concatenate text blocks without a separator.
TEXT_SEPARATOR = "\n\n"


class RoundJoiner:
    """Joins rounds in Messages format. Subclasses also join the passthrough format of their API."""

    def __init__(self) -> None:
        self.last_message: Json = {}
        """The assistant message of the last completed round."""
        self._replies: list[Json] = []
        self._events: list[StreamEvent] = []
        self._deferred_events: list[MessageDelta | MessageStop] = []
        self._client_indexes: dict[int, int] = {}
        self._client_block_count = 0
        self._has_text = False
        self._needs_separator = False
        self._is_continuation = False
        self._has_recall_call = False

    @property
    def has_searched(self) -> bool:
        """Whether the model has called the recall tool in this turn."""
        return self._has_recall_call

    def feed(self, events: list[StreamEvent]) -> list[StreamEvent]:
        """Return the `events` to forward to the client. Final events are deferred to `finish_stream`."""
        client_events = []
        for event in events:
            if event["type"] == PASSTHROUGH_KEY:
                client_events += _build_passthrough_events(self._filter_frame(event["data"]))
                continue
            self._events.append(event)
            if "index" in event:
                client_events += self._translate_block_event(event)
            elif event["type"] == "message_delta" or event["type"] == "message_stop":
                self._deferred_events.append(event)
            elif not (self._is_continuation and event["type"] == "message_start"):
                client_events.append(event)
        return client_events

    def add_reply(self, reply: Json) -> None:
        """Append the non-streaming assistant message `reply` as a round."""
        self._replies.append(reply)
        self._has_recall_call |= any(map(is_recall_call, reply["content"]))

    def build_round(self) -> Round:
        """Build the `Round` for the latest completed upstream response."""
        self.last_message = (
            self._replies[-1] if self._replies else assemble_message(self._events, parse_tool_arguments)
        )
        return Round([block for block in self.last_message["content"] if not is_blank_text(block)])

    def strip_resent_content(self, ended_round: Round) -> Round:
        """Return `ended_round` for storage, without the content that the client receives."""
        return ended_round.strip_resent_content()

    def start_next_round(self) -> list[StreamEvent]:
        """Reset the state for the next round, and return the current round's final events."""
        final_events = _build_passthrough_events(self._flush_frames(has_next_round=True))
        self._events, self._deferred_events, self._client_indexes = [], [], {}
        self._is_continuation, self._needs_separator = True, self._has_text
        return final_events

    def finish_stream(self) -> list[StreamEvent]:
        """Return the stream's final events. After a recall call, `build_round` must be called first."""
        if self._has_recall_call and (first_event := self._deferred_events[0])["type"] == "message_delta":
            first_event["delta"]["stop_reason"] = _get_client_stop_reason(self.last_message)
        return [*self._deferred_events, *_build_passthrough_events(self._flush_frames(has_next_round=False))]

    def merge_assistant_messages(self) -> Json:
        """Merge the non-streaming rounds into one assistant message, with the usage of the last round."""
        last_reply = self._replies[-1]
        content: list[Json] = []
        if not self.has_searched:
            return last_reply
        for reply in self._replies:
            needs_separator = any(block["type"] == "text" for block in content)
            for block in reply["content"]:
                if needs_separator and block["type"] == "text":
                    block = {**block, "text": TEXT_SEPARATOR + block["text"]}
                    needs_separator = False
                if not is_recall_call(block):
                    content.append(block)
        joined_reply = {**last_reply, "content": content, "stop_reason": _get_client_stop_reason(last_reply)}
        if PASSTHROUGH_KEY in last_reply:
            joined_reply[PASSTHROUGH_KEY] = self._join_bodies(
                [reply[PASSTHROUGH_KEY] for reply in self._replies]
            )
        return joined_reply

    def _translate_block_event(self, event: BlockEvent) -> list[StreamEvent]:
        if event["type"] == "content_block_start" and is_recall_call(event["content_block"]):
            self._has_recall_call = True
        elif event["type"] == "content_block_start":
            self._client_indexes[event["index"]] = self._client_block_count
            self._client_block_count += 1
        if event["index"] not in self._client_indexes:
            return []
        event = event.copy()
        event["index"] = self._client_indexes[event["index"]]
        if event["type"] == "content_block_delta" and (text := event["delta"].get("text")):
            if self._needs_separator:
                event["delta"] = {**event["delta"], "text": TEXT_SEPARATOR + text}
            self._has_text, self._needs_separator = True, False
        return [event]

    def _filter_frame(self, data: bytes) -> list[bytes]:
        """Return the passthrough frames to forward on receiving the frame `data`."""
        return [data]

    def _flush_frames(self, *, has_next_round: bool) -> list[bytes]:
        """Return the frames that were buffered until `has_next_round` was known."""
        return []

    def _join_bodies(self, bodies: list[Json]) -> Json:
        """Merge the upstream's original response `bodies` into one."""
        return bodies[-1]


def _build_passthrough_events(frames: list[bytes]) -> list[StreamEvent]:
    return [build_passthrough_frame(data) for data in frames]


def _get_client_stop_reason(reply: Json) -> str | None:
    has_client_call = any(
        block["type"] == "tool_use" and not is_recall_call(block) for block in reply["content"]
    )
    reason: str | None = reply["stop_reason"]
    return "end_turn" if reason == "tool_use" and not has_client_call else reason
