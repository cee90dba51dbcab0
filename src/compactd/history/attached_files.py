"""Finds the files that the user attached to a message, in the form that each agent CLI sends them."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from compactd.history.provenance import Source, Span

_READ_CALL = r"Called the Read tool with the following input: (?P<input>\{.*\})"
_OPENCODE_CALL = re.compile(_READ_CALL)
_CLAUDE_CODE_PREFIX = re.compile(r"(?:<system-reminder>\n)?(?:Called|Result of calling) the Read tool")
# Each line of the file has a line number, so the file cannot forge another call.
_CLAUDE_CODE_FILE = re.compile(
    rf"^{_READ_CALL}(?:\s|</?system-reminder>)++Result of calling the Read tool:\s*?\n"
    r"(?P<text>(?: *\d+[\t→].*\n?)++)",
    re.MULTILINE,
)
_PATH_ARGUMENT = re.compile(r'"(?:file_path|filePath)": ?("(?:[^"\\]|\\.)*+")')
# pi and Cline. In pi, the element of an image has no line break after its opening tag.
_FILE_ELEMENT = re.compile(
    r'\s*<(file|file_content) (?:name|path)="(?P<path>[^"\n]+)">(?:\n(?P<text>.*?)\n|.*?)</\1>', re.DOTALL
)


def find_attached_files(spans: Iterable[Span]) -> Iterator[tuple[str, str]]:
    """Yield the path and text of each file that the user attached in `spans`, the spans of one message.

    The text is not redacted and may have line numbers. The path of a `document` block is its title, which
    may be empty. Tool output and model output are never searched.
    """
    user_blocks = {}
    read_texts = []
    for span in spans:
        if span.source is Source.USER:
            user_blocks[id(span.block)] = span.block
        elif span.source is not Source.AGENT:
            continue
        elif span.text.startswith("<file_content "):
            yield from _parse_file_elements(span.text)
        elif _CLAUDE_CODE_PREFIX.match(span.text):
            read_texts.append(span.text)
    for match in _CLAUDE_CODE_FILE.finditer("\n".join(read_texts)):
        if path := _parse_path(match["input"]):
            yield path, match["text"].removesuffix("\n")
    texts = [block["text"] for block in user_blocks.values() if block["type"] == "text"]
    for call_text, text in pairwise(texts):
        if (call := _OPENCODE_CALL.fullmatch(call_text)) and (path := _parse_path(call["input"])):
            yield path, text
    for block in user_blocks.values():
        if block["type"] == "text":
            yield from _parse_file_elements(block["text"])
        elif block["type"] == "document" and (block.get("source") or {}).get("type") == "text":
            yield block.get("title") or "", block["source"].get("data") or ""


def _parse_file_elements(text: str) -> Iterator[tuple[str, str]]:
    """Yield the path and text of each consecutive file element at the start of `text`."""
    offset = 0
    while element := _FILE_ELEMENT.match(text, offset):
        offset = element.end()
        if element["text"]:
            yield element["path"], element["text"]


def _parse_path(call_input: str) -> str:
    """Return the path in the JSON text `call_input`, or the empty string if it has no valid path."""
    argument = _PATH_ARGUMENT.search(call_input)
    try:
        return str(json.loads(argument[1])) if argument else ""
    except ValueError:
        return ""
