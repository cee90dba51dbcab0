"""Validates that an assistant message is a summary, and strips the surrounding markup."""

import re
from collections.abc import Iterable
from itertools import pairwise

from compactd.apis.protocol import NoSummary
from compactd.history.messages import Json, extract_text, is_tool_call
from compactd.history.text import extract_readable_text

_REASONING_TAGS = "think|thinking|reasoning|analysis|scratchpad"
_REASONING_START = re.compile(
    rf"\s*(?:<({_REASONING_TAGS})>|\[(THINK)\]|<\|channel\|>analysis)", re.IGNORECASE
)
_UNOPENED_THINK_END = re.compile(r"</think>(?=[ \t]*(?:\r?\n|<|$))|(?<! )</think>(?=\w)")
_FINAL_CHANNEL = "<|channel|>final<|message|>"
_SUMMARY_OPENING_TAG = re.compile(r"<summary>", re.IGNORECASE)
_SUMMARY_CLOSING_TAG = re.compile(r"</summary>", re.IGNORECASE)
_SENTENCE_ENDS = tuple('.!?。！？)`"”')
_INCOMPLETE_SENTENCE_END = re.compile(
    r"(?:[,:、，(]|\s(?:the|a|an|and|or|but|to|of|with|because|that|which|we|I|was|is|were))$"
)

# A model's control token, or a tag with a tool call name. After a backtick it is only a quotation.
_CALL_TAG = re.compile(
    r"(?<!`)(?:</?[|｜]\w|<\w{1,40}[|｜]>|<[\w:]{0,20}(?:invoke|function|tool|call)(?:=|\s{1,9}name=)"
    r"|(?:[<\[◁]|```)[\w:]{0,20}(?:tool|function)[_-]?(?:call|use|code|request)s?(?:_(?:begin|start))?\b)",
    re.IGNORECASE,
)
# A name and then its arguments, written as code or as labelled fields in JSON, YAML or XML.
_CALL_SYNTAX = re.compile(
    r"""(?:^|[\[>]|[.:] )[\w.:-]+(?:\((?:\w+=|["'{]|\)\]?$)| ?\{\s*["'\w]+:)"""
    r"""|(?:name|tool|function|action|call)["']?[:=>]\W{0,9}[\w.-]+(?:</\w+)?["'>,\n]\W{0,20}"""
    r"""(?:\w+[ _])?(?:arg|param|input)\w*(?:["']?[:>]| name=)|"type":\s*"(?:function|tool_use)\b""",
    re.IGNORECASE | re.MULTILINE,
)
_CODE_ENDS = (">", "}", "]", ")", "```")
# An apology or "I cannot". A match only raises the overlap that a summary needs.
_REFUSAL_PHRASE = re.compile(
    r"\bI(?:\W{1,2}a?m)?(?: \w+)? "
    r"(?:can\W?(?:no)?t|won\Wt|will not|not (?:able|going)|unable|decline|must refuse)\b"
    r"|^\W*(?:sorry|unable|can\W?(?:no)?t)\b|\bI\W{1,2}a?m (?:\w+ )?(?:sorry|afraid)|\bI apologi"
    r"|\b(?:request|content|conversation) (?:can\W?(?:no)?t|violates)"
    r"|\b(?:no puedo|lo siento|não posso|desculpe|non posso|mi dispiace|ne (?:peux|puis)|désolée?"
    r"|(?:ich kann|kann ich|ik kan|kan ik|jag kan|kan jag)(?: \w+){0,6} (?:nicht|keine?|niet|inte)|nie mogę"
    r"|tut mir leid|не мо[гж]у|извините|tidak (?:bisa|dapat)|không thể|üzgünüm|δεν μπορώ|לא יכולה?)\b"
    r"|(?:でき|られ|[いえ]たし|応じ)(?:ません(?!でした)|かね)|申し訳|すみません"
    r"|수 ?없(?:습니다|어요)|죄송|[드리기]{2} 어렵"
    r"|抱歉|[对對]不起|我(?:无法|無法|不能)|لا (?:أستطيع|يمكنني)|नहीं कर सकत|ไม่สามารถ",
    re.IGNORECASE,
)
_SUMMARY_KEYWORD = re.compile(r"(?<![a-z])(?:summary|user)(?![a-z])", re.IGNORECASE)
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u30a1-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Scripts without word separators are split into bigrams. Hiragana is skipped, as it is mostly grammar.
_TERM = re.compile(
    rf"(?=([{_UNSPACED_SCRIPTS}]{{2}}))"
    rf"|(\d+|[^\s\d{_UNSPACED_SCRIPTS}\u3000-\u30a0\uff00-\uff65 -@\[-`{{-¿\u2000-\u206f]{{4,}})"
)
_NAME_OR_NUMBER = re.compile(r"\d+|(?<=\w )[A-Z]\w+|\w{1,40}[_./]\w+|(?<=[\u3040-\ud7af]) ?\w+", re.ASCII)
_STEM_CHARS = 5
_PREFIX_CHARS = 300
_MAX_TRIVIAL_SUMMARY_BYTES = 20
_SAMPLE_CHARS = 200_000
_SAMPLE_MESSAGES = 200
_SAMPLE_EDGE_MESSAGES = 10
_ENDING_CHARS = 16
_SHORT_TEXT_CHARS = 600
_REFUSAL_PREFIX_CHARS = 150
_TOOL_NAME_PREFIX_WORDS = 3
_MIN_SENTENCES_BEFORE_CODE = 2
# A text is in Latin script if fewer than one character in this many is in another script.
_NON_LATIN_DIVISOR = 10

# The overlap with the conversation that a summary needs: a fraction of its terms, within two bounds.
_MIN_SHARED_NAMES = 2
_MIN_SHARED_TERMS = 2
_SHARED_TERMS_DIVISOR = 3
_SUFFICIENT_SHARED_TERMS = 15
# The overlap that a possible refusal needs.
_REFUSAL_MIN_SHARED_NAMES = 4
_REFUSAL_MIN_SHARED_PAIRS = 4
_REFUSAL_SHARED_PAIRS_FRACTION = 0.4
_REFUSAL_SUFFICIENT_SHARED_PAIRS = 12
# The evidence that a text in another script than the conversation needs.
_TRANSLATION_MIN_SHARED_TERMS = 3
_TRANSLATION_MIN_CHARS = 100
# In a history with more terms than this, an overlap below the other limits is a coincidence.
_LONG_HISTORY_TERMS = 1000
_SIGNIFICANT_SHARED_TERMS = 7
_SIGNIFICANT_PAIRS_AND_NAMES = 2
_SIGNIFICANT_PAIRS_FRACTION = 0.5


def extract_llm_summary(
    reply: Json, messages: list[Json], tools: Iterable[Json] = (), *, includes_record: bool = False
) -> str | NoSummary:
    """Return the summary in `reply` to `messages`, or a `NoSummary` with the reason for rejecting it."""
    stop_reason = reply.get("stop_reason") or "end_turn"
    if stop_reason != "end_turn":
        return NoSummary(stop_reason, reply.get("stop_details") if stop_reason == "refusal" else None)
    if any(is_tool_call(block) for block in reply["content"]):
        return NoSummary("tool_use")
    text = _strip_reasoning(extract_text(reply["content"]))
    tagged_summary = _extract_tagged_summary(text)
    summary = text.removesuffix("</summary>").strip() if tagged_summary is None else tagged_summary
    if _is_textual_tool_call(summary, tools, is_tagged=tagged_summary is not None):
        return NoSummary("tool_use")
    if not summary or (tagged_summary is None and _INCOMPLETE_SENTENCE_END.search(summary[-_ENDING_CHARS:])):
        return NoSummary("end_turn")
    # Summary tags show that the model followed the prompt. With the record, a trivial summary loses nothing.
    is_trusted = summary != text or (includes_record and len(summary.encode()) <= _MAX_TRIVIAL_SUMMARY_BYTES)
    return (
        summary if _has_min_term_overlap(messages, summary, is_trusted=is_trusted) else NoSummary("end_turn")
    )


def _is_textual_tool_call(text: str, tools: Iterable[Json], *, is_tagged: bool) -> bool:
    """Return whether `text` is a tool call, and not a summary that quotes one or is in JSON or XML."""
    if _CALL_TAG.match(text) or (not is_tagged and _CALL_TAG.search(text)):
        return True
    prefix = text[:_PREFIX_CHARS]
    if not text.endswith(_CODE_ENDS):
        return bool(_CALL_SYNTAX.search(prefix.partition("\n\n")[0]) and re.match(r"[\w-]+:\s+\S+\n", text))
    first_words = re.findall(r"[\w-]+", prefix)[:_TOOL_NAME_PREFIX_WORDS]
    if text.startswith(("<", "{", "[", "```")) and any(tool.get("name") in first_words for tool in tools):
        return True
    call = _CALL_TAG.search(prefix) or _CALL_SYNTAX.search(prefix)
    if call is None:
        return False
    # One sentence may introduce a call. A longer text is a summary that ends in code.
    return len(re.findall(r"[.!?]\s|。", prefix[: call.start()])) < _MIN_SENTENCES_BEFORE_CODE


def _has_min_term_overlap(messages: list[Json], text: str, *, is_trusted: bool) -> bool:
    """Return whether `text` has the minimum term overlap with `messages`, which is higher for refusals."""
    is_short = len(text) < _SHORT_TEXT_CHARS
    may_be_refusal = _REFUSAL_PHRASE.search(text[:_REFUSAL_PREFIX_CHARS]) or (
        is_short and text.endswith(("?", "？"))
    )
    if not may_be_refusal and (is_trusted or _SUMMARY_KEYWORD.search(text)):
        return True
    sample = _sample_conversation(messages)
    text = text[:_SAMPLE_CHARS]
    summary_terms, conversation_terms = _extract_terms(text), _extract_terms(sample)
    unique_terms, pairs = set(summary_terms), set(pairwise(summary_terms))
    shared_terms, shared_pairs = (
        unique_terms.intersection(conversation_terms),
        pairs.intersection(pairwise(conversation_terms)),
    )
    shared_names = shared_terms.intersection(_extract_terms(" ".join(_NAME_OR_NUMBER.findall(text))))
    if _is_latin_script(text) != _is_latin_script(sample):
        # A translation shares only names and numbers, and may have none.
        if may_be_refusal:
            return (
                len(shared_terms) >= _TRANSLATION_MIN_SHARED_TERMS and len(shared_names) >= _MIN_SHARED_NAMES
            )
        return bool(shared_names) or len(text) > _TRANSLATION_MIN_CHARS
    if may_be_refusal:
        # A refusal may name the topic, but a summary has more overlap.
        scaled_pairs = min(len(pairs) * _REFUSAL_SHARED_PAIRS_FRACTION, _REFUSAL_SUFFICIENT_SHARED_PAIRS)
        required_pairs = max(_REFUSAL_MIN_SHARED_PAIRS, scaled_pairs)
        return len(shared_pairs) >= required_pairs or len(shared_names) >= _REFUSAL_MIN_SHARED_NAMES
    # A long history contains every common word, so the word order must match too.
    is_coincidence = (
        len(conversation_terms) > _LONG_HISTORY_TERMS
        and len(shared_terms) < _SIGNIFICANT_SHARED_TERMS
        and len(shared_pairs) + len(shared_names)
        < min(_SIGNIFICANT_PAIRS_AND_NAMES, len(pairs) * _SIGNIFICANT_PAIRS_FRACTION)
    )
    required_terms = max(
        _MIN_SHARED_TERMS, min(len(unique_terms) / _SHARED_TERMS_DIVISOR, _SUFFICIENT_SHARED_TERMS)
    )
    return len(shared_names) >= _MIN_SHARED_NAMES or (
        len(shared_terms) >= required_terms and not is_coincidence
    )


def _sample_conversation(messages: list[Json]) -> str:
    """Return up to approximately `_SAMPLE_CHARS` characters, sampled uniformly from `messages`."""
    step = len(messages) // _SAMPLE_MESSAGES + 1
    edge = _SAMPLE_EDGE_MESSAGES
    sampled_messages = (
        messages if step == 1 else [*messages[:edge], *messages[edge:-edge:step], *messages[-edge:]]
    )
    half_chars = _SAMPLE_CHARS // max(len(sampled_messages), 1) // 2
    texts = (extract_readable_text(message.get("content")) for message in sampled_messages)
    return "\n".join(
        text if len(text) <= 2 * half_chars else f"{text[:half_chars]}\n{text[-half_chars:]}"
        for text in texts
    )


def _extract_terms(text: str) -> list[str]:
    """Return the numbers, bigrams and stems of longer words in `text`, in order."""
    return [pair or word[:_STEM_CHARS] for pair, word in _TERM.findall(text.casefold())]


def _is_latin_script(text: str) -> bool:
    return len(re.findall("[\u0370-\u1dff\u3040-\ud7af]", text)) * _NON_LATIN_DIVISOR < len(text)


def _strip_reasoning(text: str) -> str:
    if text.lstrip().startswith("<|") and _FINAL_CHANNEL in text:
        text = text.partition(_FINAL_CHANNEL)[2]
    # Some chat templates emit the opening tag, so the reply contains only the closing tag, at a line's end.
    if (end := _UNOPENED_THINK_END.search(text)) and "<think>" not in text[: end.start()]:
        remainder = text[end.end() :]
        if _SUMMARY_OPENING_TAG.search(remainder) or not _SUMMARY_CLOSING_TAG.search(remainder):
            text = remainder
    offset = 0
    while start := _REASONING_START.match(text, offset):
        end = re.compile(rf"</{start[1]}>|\[/THINK\]", re.IGNORECASE).search(text, start.end())
        if end is None:
            return ""
        offset = end.end()
    return text[offset:].strip()


def _extract_tagged_summary(text: str) -> str | None:
    """Return the content of the summary tags in `text`, "" if it is truncated, or None without tags.

    A `<summary>` in the middle of `text` may be HTML, and is then ignored.
    """
    opening_tag = _SUMMARY_OPENING_TAG.search(text)
    if opening_tag is None:
        return None
    closing_offsets = [match.start() for match in _SUMMARY_CLOSING_TAG.finditer(text)]
    starts_line = not text[: opening_tag.start()].rpartition("\n")[2].strip()
    content = text[opening_tag.end() : closing_offsets[-1] if closing_offsets else None].strip()
    if (
        opening_tag.start() == 0
        or (starts_line and text.lower().endswith("</summary>"))
        or len(content) * 2 > len(text)
    ):
        return content if closing_offsets or content.endswith(_SENTENCE_ENDS) else ""
    return None
