"""Retries a request with text placeholders instead of the attachments that the upstream rejects."""

import re
from collections import deque
from collections.abc import Callable, Hashable

from compactd.apis.attachment_policy import ATTACHMENT_TYPES, find_new_block_ids, format_omission_note
from compactd.apis.http_errors import is_request_rejection
from compactd.apis.json_values import filter_json_objects, get_nested_value
from compactd.engine.clock import Clock
from compactd.engine.effects import Flow, T
from compactd.errors import UpstreamError
from compactd.history.messages import Json, build_text_block, iter_blocks
from compactd.history.text import extract_readable_text

_ATTACHMENT_ERROR_PATTERN = re.compile(
    r"image|vision|modal|pdf|document|\bfile|media|attachment|message (?:format|content)|part type"
    r"|content\b.{0,40}\b(?:type|part|string|text)",
    re.IGNORECASE,
)
_SINGLE_FILE_ERROR_PATTERN = re.compile(
    r"exceed|too (?:large|big|many|small)|maximum|dimension|pages|corrupt|password|decod|process|download"
    r"|fetch|not (?:found|valid)|invalid (?:image|pdf|base64|file)|media.type|(?:image|unknown) format"
    r"|an unsupported image|(?:not|to) (?:load|open|read|identify)|empty|encrypted",
    re.IGNORECASE,
)
_MAX_SEARCHED_ERROR_CHARS = 400
_REJECTED_TYPE_TTL_SECONDS = 3600  # Another model may be started under the same name.
_MAX_REJECTED_FILES = 1024


class AttachmentFallback:
    """Caches the attachment types and individual files that the upstream rejected for one model."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.dropped_types: tuple[str, ...] = ()
        """Block types that the upstream silently drops. They are replaced even in the latest turn."""
        self._expiry_by_type: dict[Hashable, float] = {}
        self._rejected_file_hashes: deque[int] = deque(maxlen=_MAX_REJECTED_FILES)

    def send_request_with_fallback(self, body: Json, send_body: Callable[[Json], Flow[T]]) -> Flow[T]:
        """Send `body` with `send_body`, and retry a rejection with placeholders for attachments.

        Attachments are cached as rejected only if the request succeeds without them.
        """
        if self.dropped_types:
            body = _replace_attachments(
                body, [block for block in _find_attachments(body) if block["type"] in self.dropped_types]
            )
        if self._expiry_by_type or self._rejected_file_hashes:
            body = _replace_attachments(
                body,
                [
                    block
                    for block in _find_replaceable_attachments(body)
                    if self._is_attachment_rejected(block)
                ],
            )
        try:
            return (yield from send_body(body))
        except UpstreamError as error:
            if not _is_attachment_error(error):
                raise
            is_single_file_error = bool(
                _SINGLE_FILE_ERROR_PATTERN.search(error.upstream_message[:_MAX_SEARCHED_ERROR_CHARS])
            )
            remaining_groups = _build_candidate_groups(
                _find_replaceable_attachments(body), is_single_file_error
            )
            # Errors are re-raised in their handlers. Stored in a local variable, one would form a
            # reference cycle with this frame through its traceback, and retain the request.
            if not remaining_groups:
                raise
        while True:
            candidates = remaining_groups.pop(0)
            try:
                result = yield from send_body(_replace_attachments(body, candidates))
                break
            except UpstreamError as error:
                if not remaining_groups or not _is_attachment_error(error):
                    raise
        if is_single_file_error:
            self._rejected_file_hashes.extend(map(_hash_attachment, candidates))
        else:
            expires_at = self._clock.get_monotonic_time() + _REJECTED_TYPE_TTL_SECONDS
            self._expiry_by_type |= dict.fromkeys(map(_get_type_key, candidates), expires_at)
        return result

    def _is_attachment_rejected(self, block: Json) -> bool:
        if self._clock.get_monotonic_time() < self._expiry_by_type.get(_get_type_key(block), 0):
            return True
        return bool(self._rejected_file_hashes) and _hash_attachment(block) in self._rejected_file_hashes


def _is_attachment_error(error: UpstreamError) -> bool:
    return (
        is_request_rejection(error)
        and _ATTACHMENT_ERROR_PATTERN.search(error.upstream_message[:_MAX_SEARCHED_ERROR_CHARS]) is not None
    )


def _get_type_key(block: Json) -> Hashable:
    source_type = get_nested_value(block, "source", "type")
    return block["type"], source_type if source_type in ("base64", "url", "file", "text", "content") else None


def _hash_attachment(block: Json) -> int:
    return hash(str(get_nested_value(block, "source", "data") or block.get("source") or block.get("file_id")))


def _build_candidate_groups(blocks: list[Json], is_single_file_error: bool) -> list[list[Json]]:
    """Return the groups of `blocks` to replace on successive retries, in ascending order of content loss."""
    images = [block for block in blocks if block["type"] == "image"]
    documents = [block for block in blocks if block["type"] != "image"]
    latest_files = [documents[-1:], images[-1:]] if is_single_file_error else []
    unique_groups = {
        tuple(map(id, group)): group for group in (*latest_files, documents, images, blocks) if group
    }
    return list(unique_groups.values())


def _find_attachments(body: Json) -> list[Json]:
    """Return the attachments in all user messages and tool results of `body`."""
    attachments = []
    for block in iter_blocks(body["messages"]):
        parts = filter_json_objects(block.get("content")) if block["type"] == "tool_result" else [block]
        attachments += [part for part in parts if part["type"] in ATTACHMENT_TYPES]
    return attachments


def _find_replaceable_attachments(body: Json) -> list[Json]:
    """Return the attachments in `body`, except those that the latest turn added."""
    latest_turn_ids = find_new_block_ids(body["messages"])
    return [block for block in _find_attachments(body) if id(block) not in latest_turn_ids]


def _replace_attachments(body: Json, attachments: list[Json]) -> Json:
    placeholders = {id(block): _build_placeholder(block) for block in attachments}

    def replace_blocks(node: Json) -> Json:
        if id(node) in placeholders:
            return placeholders[id(node)]
        if not isinstance(node.get("content"), list) or node.get("type") not in (None, "tool_result"):
            return node
        return {**node, "content": [replace_blocks(block) for block in node["content"]]}

    return (
        {**body, "messages": [replace_blocks(message) for message in body["messages"]]}
        if placeholders
        else body
    )


def _build_placeholder(block: Json) -> Json:
    if get_nested_value(block, "source", "type") in ("text", "content"):
        placeholder = build_text_block(extract_readable_text([block.get("title"), block]))
    elif get_nested_value(block, "source", "media_type") == "application/pdf":
        placeholder = build_text_block(format_omission_note("A PDF"))
    else:
        placeholder = build_text_block(
            format_omission_note("An image" if block["type"] == "image" else "A file")
        )
    if block.get("cache_control"):
        placeholder["cache_control"] = block["cache_control"]
    return placeholder
