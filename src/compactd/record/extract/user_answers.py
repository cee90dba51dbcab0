"""Extracts user input from the result of a question tool or a declined call."""

import re

from compactd.history.text import extract_readable_text
from compactd.record.extract.json_fields import decode_json_output
from compactd.record.text.redaction import redact_line

_LABELED_ANSWER = re.compile(
    r"(?:the user said|answered your questions|following (?:feedback|reason)[\w ]{0,30}):\s*(.+)", re.I | re.S
)
_ANSWER_BOILERPLATE = re.compile(
    r"</?(?:feedback|answer|user_message)>|\. You can now continue.*|answers: "
    r'|(?<==)"([^=]{1,4000}?) ?"(?= user notes: \1)|\AThe user wants to clarify these questions(?s:.*)'
)
_PERSONAL_PHRASE = re.compile(r"\b(?:I(?!/)|[Ww]e|[Ll]et.s)\b|^please ")

_MAX_SCAN_CHARS = 20_000
_MAX_ANSWER_CHARS = 4000
_MAX_FEEDBACK_CHARS = 1000


def find_labeled_answer(output: str) -> str | None:
    """Return the text that `output` labels as user input, or `None`."""
    match = _LABELED_ANSWER.search(output[:_MAX_SCAN_CHARS])
    return _sanitize_user_answer(match[1]) if match else None


def parse_plain_answer(output: str) -> str:
    """Return the redacted user input from an unlabeled tool `output`, which may be JSON."""
    return _sanitize_user_answer(extract_readable_text(decode_json_output(output) or output))


def is_user_feedback(error: str) -> bool:
    """Return whether `error` resembles user text, which is how some agent CLIs report a declined call."""
    return (
        len(error) < _MAX_FEEDBACK_CHARS
        and "\n" not in error
        and error[:1].isalpha()
        and bool(_PERSONAL_PHRASE.search(error))
    )


def _sanitize_user_answer(answer: str) -> str:
    return redact_line(_ANSWER_BOILERPLATE.sub("", answer[:_MAX_SCAN_CHARS]), _MAX_ANSWER_CHARS)
