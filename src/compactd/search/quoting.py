"""Format passages for a model as JSON strings, so none can close the wrapper tag or forge a passage."""

import re
from collections.abc import Iterable

import msgspec

from compactd.history.decoding import convert_to_json_value
from compactd.history.messages import encode_json
from compactd.history.token_estimates import estimate_text_size
from compactd.search.passages import DEFAULT_BUDGET, Passage
from compactd.search.sources import QUOTATION_PREFIX

_QUOTATION_SUFFIX = "\n</system-reminder>"
_TEXT_FIELD = re.compile(r'"text":(".*")\}')
# JSON allows these in a string, but a model could interpret them as the start of a tag or a line.
_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in "<\x85\u2028\u2029"}
_BRACKET_TOKENS = 2.0
_SEPARATOR_TOKENS = 2


def format_quotation(passages: list[Passage], budget: int = DEFAULT_BUDGET) -> str:
    """Return `passages` as text for a user turn within `budget` tokens, or `""` if none fits."""
    passage_json = format_passages(
        passages, budget - estimate_text_size(QUOTATION_PREFIX + _QUOTATION_SUFFIX).total
    )
    return passage_json and QUOTATION_PREFIX + passage_json + _QUOTATION_SUFFIX


def extract_quoted_texts(quotations: Iterable[str]) -> list[str]:
    """Return the text of each passage in `quotations`, which may also be recall tool results."""
    return [msgspec.json.decode(text) for quotation in quotations for text in _TEXT_FIELD.findall(quotation)]


def format_passages(passages: list[Passage], budget: int) -> str:
    """Return the `passages` that fit `budget` as a JSON array in message order, or `""` if none fits."""
    lines = []
    available_tokens = budget - _BRACKET_TOKENS
    for passage in passages:
        line = format_passage(passage)
        line_tokens = sum(estimate_text_size(line)) + _SEPARATOR_TOKENS
        if line_tokens <= available_tokens:
            lines.append((passage.message, line))
            available_tokens -= line_tokens
    lines.sort(key=lambda line: line[0])
    return "[" + ",\n".join(line for _, line in lines) + "]" if lines else ""


def format_passage(passage: Passage) -> str:
    """Return `passage` as a single-line JSON object."""
    passage_json = {
        "message": passage.message,
        "source": passage.source,
        "text": convert_to_json_value(passage.text),
    }
    return encode_json(passage_json).translate(_ESCAPES)
