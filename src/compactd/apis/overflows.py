"""Detects context overflow errors by keyword, because error messages differ between upstreams."""

import re

from compactd.errors import ContextOverflowError

_OVERFLOW_CODE = re.compile(r"context_(?:length|window)_exceeded|exceed_context_size|contextwindowexceeded")
_EXCESS_KEYWORD = re.compile(
    r"exceed|overflow|too (?:long|large|big|many|small)|(?:longer|greater|larger|more) than|reached|beyond"
    r"|over the|\bfit\b|not enough|\bfull\b|>|must (?:have|be) (?:less|fewer|<)|reduce"
)
_CONTEXT_KEYWORD = re.compile(
    r"context[ _-](?:length|window|size|limit)|n_ctx|max_(?:model|seq)_len"
    r"|(?:model's|available|the) context\b"
)
_PROMPT_KEYWORD = re.compile(
    r"\b(?:prompts?|inputs?|messages?|conversation|history|request|total|sequence)\b"
)
_TOKEN_KEYWORD = re.compile(r"\btokens\b|\btoken (?:count|limit|length)")
_OUTPUT_LIMIT = re.compile(r"max\w{0,12}.?tokens|(?:output|completion) token")
_INPUT_KEYWORD = re.compile(r"\b(?:prompt|inputs?|messages)\b")
_OVERFLOW_PHRASE = re.compile(
    r"maximum (?:context|model|prompt|input|sequence) length|model's context length|too many (?:\w+ )?tokens"
    r"|\b(?:prompt|input|conversation|messages)(?: length)?(?: is| was| are)? "
    r"(?:too long|exceeds? (?:the )?max)"
    r"|range of input length|reduce the length of the (?:input )?(?:messages|prompt)|token limit exceeded"
    r"|(?:prompt|输入|上下文).{0,12}(?:超长|过长|超过|超出)"
)
# Rate limit and quota errors also mention token counts, but compaction does not resolve them.
_RATE_LIMIT = re.compile(
    r"rate.?limit|\bper.(?:second|min|hour|day|month)|\b[io]?tp[mhd]\b|tokens/|quota|throttl"
    r"|too many requests|please wait|try again (?:in|later)|\bcredits\b|balance|daily|monthly|deadline"
)
_WINDOW_TOKENS = re.compile(
    r"> (\d+) maximum|\d+ \+ \d+ > (\d+)|with (\d+) maximum context|max_model_len=(?:max_total_tokens=)?(\d+)"
    r"|(?:(?:context|model|maximum \w+) (?:length|size|window)|token limit|tokens allowed|n_ctx)"
    r"(?: is| of)?(?: only)?[ :(=]{1,3}(\d{3,})|limit (?:of|is) (\d{3,})|input length should be \[1, ?(\d+)"
    r"|tokens.{0,20}must be <= (\d+)"
)
# vLLM's "at least N input tokens" is only a lower bound, so it is not matched.
_PROMPT_TOKENS = re.compile(
    r"too long: (\d+) tokens|context limit: (\d+) \+|resulted in (\d+) tokens|(\d+) in the messages"
    r"|(?:has|contains|passed) (\d+) (?:input )?tokens|(?:request|input) \((\d+) tokens\)"
    r"|(?:input length \(|prompt \(length |token count (?:\(|of ))(\d+)"
)
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_MAX_SCAN_CHARS = 500  # Text after this offset may be a quotation of the conversation.


def parse_overflow(text: str, codes: str) -> ContextOverflowError | None:
    """Return the overflow that an error's `text` or `codes` report, with its token counts, or None."""
    text, codes = _THOUSANDS_COMMA.sub("", text[:_MAX_SCAN_CHARS].lower()), codes.lower()
    if _OVERFLOW_CODE.search(codes) or (
        not _RATE_LIMIT.search(f"{codes} {text}") and _is_overflow_message(text)
    ):
        return ContextOverflowError(
            _extract_token_count(_WINDOW_TOKENS, text), _extract_token_count(_PROMPT_TOKENS, text)
        )
    return None


def _is_overflow_message(text: str) -> bool:
    if _OVERFLOW_CODE.search(text) or _OVERFLOW_PHRASE.search(text):
        return True
    if not _EXCESS_KEYWORD.search(text):
        return False
    is_about_output = _OUTPUT_LIMIT.search(text) and not _INPUT_KEYWORD.search(text)
    if _CONTEXT_KEYWORD.search(text):
        # Groq compares its output limit with the window, regardless of the prompt size.
        return not (is_about_output and "must be" in text)
    return bool(_PROMPT_KEYWORD.search(text) and _TOKEN_KEYWORD.search(text) and not is_about_output)


def _extract_token_count(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.search(text)
    return (int(match[match.lastindex or 0]) or None) if match else None
