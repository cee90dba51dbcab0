"""Splits text into sentences, truncates it, and distinguishes prose from logs and code."""

import re
from itertools import islice

from compactd.record.layout import GAP

MAX_SENTENCE_CHARS = 500
_SENTENCE_END = re.compile(
    r"[\n。！？.!?।؟۔](?:(?<=\n)\s*|(?<=[。！？])[」』）]?\s*|(?<!^\d\.)(?<!\s\d\.)(?<!\n\d\d\.)"
    r"(?<!^\d\d\.)(?<!\*\*\w\.)(?<!(?:\*\*|# |- )\d\d\.)(?<!^[A-Da-d]\.)(?<!\n[A-Da-d]\.)(?<![-#] [A-D]\.)"
    r"(?<!  \d\d\.)(?<!\b\w\.\w\.)(?<!\b(?:vs|Mr|Ms|Dr|St)\.)(?<!\.\.\.) \s*)"
)
_BLOB = re.compile(
    r"(?<![A-Za-z0-9+/])(?:[A-Za-z0-9+/]{200,}+|(?:[A-Za-z0-9+/]{60,}+\r?\n){3,}+[A-Za-z0-9+/]*)=*"
)
_BASE64_MASK = bytes(ord("a") if chr(byte).isalnum() or byte in b"+/" else 0 for byte in range(256))
_LOG_OR_CODE_LINE = re.compile(
    r"""\W{0,2}(?:\d{4}[-/]\d\d[-/]\d\d[ T]\d|\d\d:\d\d:\d\d|[A-Z][a-z]{2}\ +\d+\ \d\d:\d\d)
    | \W{0,2}(?:INFO|DEBUG|WARN|WARNING|ERROR|TRACE|FATAL|FAIL|FAILED|PASS|PASSED|E)\b[\]:\ ]
    | (?:fatal|[Ee]rror|warning|hint|npm\ \w+):\ \S
    | Traceback\ \( | File\ " | at\ \S+\ ?\( | [\w.]+(?:Error|Exception|Warning): | \S+:\d+[:\ ]
    | \#{2,6}\ \S+(?:\ \S+){0,2}$ | (?:>>>|\$|@@|===|---|\+\+\+|```|//|\|)
    | (?:import|from)\ [\w.]+(?:\ import\ |\ as\ |$)
    | (?:def|class|func|if|for|while|with|elif)\ .*[:{]$""",
    re.VERBOSE,
)
_UNSPACED_SCRIPT = re.compile(
    r"[\u0900-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]{2}"
)
_PLAIN_WORD = re.compile(r"(?<!\S)[(*\"“¿¡]{0,2}[^\W\d_]++(?:['’-][^\W\d_]+)?[)*\"”.,;:!?]{0,3}(?!\S)")
_BOLD = re.compile(r"(`[^`\n]{1,300}`| \*\* |\w\*\*\d|[(/]\*\*(?=/|\w{1,40}\))|\*\*/)|\*\*")
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff]")

_MIN_BLOB_CHARS = 200
_MIN_BLOB_LINE_CHARS = 60
_MIN_PROSE_WORDS = 6
_MIN_OMITTED_CHARS = 100


def split_sentences(text: str) -> list[str]:
    """Split `text` into sentences that keep their trailing whitespace. Each `GAP` is a separate element."""
    sentences: list[str] = []
    # A line break after a gap moves before it, so that what follows still begins a line.
    text = re.sub(rf" {re.escape(GAP)}(\n *)", rf"\1{GAP}", text) if GAP in text else text
    for index, segment in enumerate(text.split(GAP)):
        if index:
            sentences.append(GAP)
            segment = segment.lstrip()
        start = 0
        for end in [*(match.end() for match in _SENTENCE_END.finditer(segment)), len(segment)]:
            while end - start > MAX_SENTENCE_CHARS:
                limit = start + MAX_SENTENCE_CHARS
                split_offset = segment.rfind(" ", start + MAX_SENTENCE_CHARS // 2, limit) + 1 or limit
                sentences.append(segment[start:split_offset])
                start = split_offset
            if end > start:
                sentences.append(segment[start:end])
            start = end
    return sentences


def is_prose(text: str) -> bool:
    """Return whether the sentence or line `text` is natural language."""
    line = text.strip()
    if not line or line[-1] in "{;" or _LOG_OR_CODE_LINE.match(line):
        return False
    plain_word_count = len(list(islice(_PLAIN_WORD.finditer(line), _MIN_PROSE_WORDS)))
    if plain_word_count >= _MIN_PROSE_WORDS:
        return True
    # Final punctuation and each code span allow one more word that is not plain.
    word_count = len(line.split()) - (line[-1] in ".!?") - line.count("`") // 2
    if plain_word_count * 2 > word_count:
        return plain_word_count > 0
    return not line.isascii() and _UNSPACED_SCRIPT.search(line) is not None


def strip_base64_data(text: str) -> str:
    """Replace base64 data in `text` with `GAP`."""
    # A substring search for a run of base64 characters is much faster than the regex.
    if len(text) < _MIN_BLOB_CHARS or b"a" * _MIN_BLOB_LINE_CHARS not in text.encode(
        "ascii", "replace"
    ).translate(_BASE64_MASK):
        return text
    return _BLOB.sub(GAP, text)


def strip_bold_markers(text: str) -> str:
    """Remove Markdown bold markers from `text`, but not asterisks in code, arithmetic or paths."""
    return _BOLD.sub(lambda match: match[1] or "", text) if "**" in text else text


def truncate_text_middle(text: str, end_chars: int) -> str:
    """Replace all but the first and last `end_chars` characters of a long `text` with `GAP`."""
    if len(text) <= 2 * end_chars + _MIN_OMITTED_CHARS:
        return text
    head, tail = text[:end_chars], text[-end_chars:]
    head_end = (
        max(head.rfind("\n", end_chars // 2), 0) or max(head.rfind(" ", end_chars // 2), 0) or end_chars
    )
    tail_start = tail.find("\n", 0, end_chars // 2) + 1 or tail.find(" ", 0, end_chars // 2) + 1
    return f"{head[:head_end]}\n{GAP}\n{tail[tail_start:]}"


def truncate_line(text: str, max_chars: int) -> str:
    """Return `text` on one line, truncated to `max_chars` at a word boundary."""
    line = " ".join(_CONTROL.sub("", text[: max_chars * 4]).split())
    if len(line) <= max_chars and len(text) <= max_chars * 4:
        return line
    return line[: max(line.rfind(" ", max_chars // 2, max_chars), 0) or max_chars] + " …"


def parse_word_set(words: str) -> frozenset[str]:
    """Return the set of the whitespace-separated `words`."""
    return frozenset(words.split())
