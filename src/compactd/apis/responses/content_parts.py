"""Converts Responses content parts to Messages blocks, and attachment blocks to content parts."""

import mimetypes
from typing import Any

from compactd.apis.block_builders import build_media_block, build_reminder_block
from compactd.history.messages import Json, build_text_block

_TEXT_TYPES = ("input_text", "output_text", "text")


def parse_content_parts(content: Any, unsupported_parts: list[tuple[int, str]]) -> list[Json]:
    """Convert `content` to blocks. Append each Responses-only part to `unsupported_parts`."""
    if isinstance(content, str):
        return [build_text_block(content)] if content and not content.isspace() else []
    if not isinstance(content, list | None):
        raise TypeError
    blocks = []
    for index, part in enumerate(content or ()):
        part_type = part["type"]
        if part_type in _TEXT_TYPES or part_type == "refusal":
            text = part["refusal" if part_type == "refusal" else "text"]
            if not str.isspace(text) and text:
                blocks.append({"type": "text", "text": text})
        elif part_type in ("input_image", "input_file"):
            blocks.append(_parse_attachment(part))
            if blocks[-1]["source"]["type"] == "file":
                unsupported_parts.append((index, "A file given by its id"))
        else:
            blocks.append(build_reminder_block(f"An attachment stood here ({part_type:.60})."))
            unsupported_parts.append((index, f"A part of type `{part_type:.60}`"))
    return blocks


def _parse_attachment(part: Json) -> Json:
    block_type = "image" if part["type"] == "input_image" else "document"
    if url := part.get("image_url") or part.get("file_url"):
        return build_media_block(block_type, url)
    if data := part.get("file_data"):
        media_type = mimetypes.guess_type(part.get("filename") or "")[0] or "application/pdf"
        return build_media_block(
            block_type, data if data.startswith("data:") else f"data:{media_type};base64,{data}"
        )
    return {"type": block_type, "source": {"type": "file", "file_id": part["file_id"]}}


def build_input_part(block: Json) -> Json:
    """Convert a text, image or document `block` to a content part of a user message."""
    if block["type"] == "text":
        return {"type": "input_text", "text": block["text"]}
    source = block["source"]
    is_image = block["type"] == "image"
    part = {"type": "input_image", "detail": "auto"} if is_image else {"type": "input_file"}
    if source["type"] == "file":
        return {**part, "file_id": source["file_id"]}
    if source["type"] == "url":
        return {**part, "image_url" if is_image else "file_url": source["url"]}
    url = f"data:{source['media_type']};base64,{source['data']}"
    filename = "document" + (mimetypes.guess_extension(source["media_type"]) or "")
    return {**part, "image_url": url} if is_image else {**part, "file_data": url, "filename": filename}
