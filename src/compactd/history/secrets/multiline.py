"""Finds the span of a multiline value: a quoted string, a heredoc or a YAML scalar."""

import re

from compactd.history.secrets.classification import LINE_BREAK, QUOTE, Span, compile_regex

_LINE = r"""(?:[^\r\n\\]|\\++(?![nr"])|\\++"(?![,}\]]))++"""
_PADDING = rf"(?:[ \t]++|{LINE_BREAK}|\\{{1,4}}t)"
_END_OF_LINE = r"(?=[\r\n]|\\+[nr]|\Z)"
# Without its terminator, as in truncated output, a value covers the following one-word lines.
_UNTERMINATED = rf"(?:{_PADDING}*+[^\s\\]++{_END_OF_LINE})++"
_BLOCK_SCALAR = rf"""(?x) [|>][+\d-]{{0,2}} (?:[ ]++\#[^\r\n\\]*+)? {LINE_BREAK}++ (?P<indent>[ ]++)
    (?P<value> (?!-----){_LINE} (?: {LINE_BREAK}++ (?P=indent) [ ]*+ {_LINE} )*+ )"""
_HEREDOC = rf"<<(?P<third><)?[-~]?[ ]?(?:{QUOTE})?(?P<tag>[A-Za-z_]\w*+)[^\r\n]{{0,100}}?(?={LINE_BREAK})"
_HEREDOC_TAG_OR_OPERATOR = rf"(?<![ \\]){LINE_BREAK}(?:[ \t]|\\{{1,4}}t)*+(\w++)|<<"
_STRING_OPENING = rf"[bfruR@]?(?P<quote>(?P<mark>{QUOTE})(?P<triple>(?P=mark){{2}})?)"
_AFTER_STRING = r"""[\s,;)@}\]]|\\+[nr]|\\*"|\Z"""


def find_block_scalar(text: str, offset: int) -> Span | None:
    """Return the content span of the YAML block scalar whose indicator is at `offset`, or `None`."""
    block = compile_regex(_BLOCK_SCALAR).match(text, offset)
    return block.span("value") if block else None


def find_plain_scalar_end(text: str, offset: int, key_indent: int) -> int:
    """Return the end offset of the YAML plain scalar in `text` whose first line ends at `offset`."""
    continuation = compile_regex(rf"{LINE_BREAK}(?P<indent>[ ]++)\w[\w+/=.-]*+{_END_OF_LINE}")
    while (line := continuation.match(text, offset)) and len(line["indent"]) > key_indent:
        offset = line.end()
    return offset


def find_heredoc(text: str, offset: int) -> Span | None:
    """Return the body span of the heredoc whose operator is at `offset`, or `None`."""
    if not (operator := compile_regex(_HEREDOC).match(text, offset)):
        return None
    # Stopping at the next operator keeps the time linear when terminators are missing.
    for line in compile_regex(_HEREDOC_TAG_OR_OPERATOR).finditer(text, operator.end() - 1):
        if line[1] == operator["tag"]:
            return _strip_padding(text, operator.end(), line.start())
        if not line[1]:
            break
    # `<<<` opens a heredoc in PHP, and a one-line here-string in a shell.
    return None if operator["third"] else _find_unterminated_value(text, operator.end())


def find_multiline_string(text: str, offset: int) -> Span | None:
    """Return the content span of the string at `offset` if it is triple-quoted or multiline."""
    opening = compile_regex(_STRING_OPENING).match(text, offset)
    if not opening or opening["quote"] == "```":  # Three backticks open a Markdown code block.
        return None
    start = opening.end()
    closing = compile_regex(rf"(?<!\\){re.escape(opening['quote'])}").search(text, start)
    if opening["triple"]:
        return (
            _strip_padding(text, start, closing.start()) if closing else _find_unterminated_value(text, start)
        )
    if not closing or not compile_regex(r"\n|\\n").search(text, start, closing.start()):
        return None
    # If a word follows, the quote opens another string and this one was truncated.
    is_terminator = compile_regex(_AFTER_STRING).match(text, closing.end())
    return _strip_padding(text, start, closing.start()) if is_terminator else None


def find_concatenation_end(string: re.Match[str]) -> int:
    """Return the end offset of the last literal that is concatenated with the literal `string`."""
    quantifier = "?" if string["parenthesis"] else ""
    operator = rf"{_PADDING}*+[+.]{quantifier}{_PADDING}*+|[ ](?=\S{{9}})"
    quote = re.escape(string["quote"])
    literal = compile_regex(rf"(?:{operator}){quote}((?:(?!{quote})\S)++){quote}(?![:=\w])")
    end = string.end("value")
    offset = string.end()
    while next_literal := literal.match(string.string, offset):
        end, offset = next_literal.end(1), next_literal.end()
    return end


def _find_unterminated_value(text: str, offset: int) -> Span | None:
    lines = compile_regex(_UNTERMINATED).match(text, offset)
    return _strip_padding(text, *lines.span()) if lines else None


def _strip_padding(text: str, start: int, end: int) -> Span | None:
    """Return `start:end` without the line breaks, line numbers and indentation at both ends."""
    content = compile_regex(rf"{_PADDING}*+((?:{_PADDING}*+.)++)").match(text, start, end)
    return content.span(1) if content else None
