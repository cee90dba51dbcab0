"""Escapes and truncates the text that precedes a record: an LLM summary or an agent CLI's summary."""

from compactd.record import layout
from compactd.record.models.candidates import Candidate, TextKind
from compactd.record.models.selection import Selection
from compactd.record.render.sections import format_excerpt
from compactd.record.text import lexicon
from compactd.record.text.sentences import split_sentences, truncate_text_middle
from compactd.record.text.tokens import SizeBudget, count_bytes, estimate_tokens

_TRUNCATION_NOTE = "(Shortened to fit.)"

# The token estimate is too high for prose, and the record shrinks by the same amount.
_OVERSIZE_TOLERANCE = 1.25
_MAX_CHARS_PER_TOKEN = 20
_MIN_END_CHARS = 1000
_FALLBACK_CHARS = 500
_SHRINK_RATIO = 0.75


def escape_llm_summary(text: str) -> str:
    """Escape the title lines in the model's `text`, so that no later compaction parses it as a record."""
    return layout.TITLE_ESCAPER.escape_unescaped_lines(text)


def strip_copied_record(llm_summary: str) -> str:
    """Remove any previous record that the model copied into `llm_summary`."""
    while layout.TITLE in llm_summary and layout.END in llm_summary:
        before, record, after, turns = layout.split_summary(llm_summary)
        if record is None or f"\n{layout.END}" not in llm_summary.partition(layout.TITLE)[2]:
            break
        llm_summary = "\n\n".join(filter(None, [before, after, turns]))
    return llm_summary.strip()


def truncate_llm_summary(text: str, max_tokens: float, is_carried_over: bool) -> str:
    """Truncate `text` to `max_tokens` at its end, or if `is_carried_over` in its middle, retaining rules."""
    text = truncate_text_middle(text, int(max_tokens) * _MAX_CHARS_PER_TOKEN + _MIN_END_CHARS)
    text = layout.LLM_SUMMARY_ESCAPER.escape_unescaped_lines(text)
    if estimate_tokens(text) <= max_tokens * _OVERSIZE_TOLERANCE:
        return text
    passages = [
        Candidate(sentence, TextKind.TOOL_TEXT)
        for sentence in split_sentences(text.removesuffix(_TRUNCATION_NOTE).rstrip())
    ]
    budget = SizeBudget.from_tokens(max_tokens)
    available = budget.subtract_text(f" {layout.GAP}\n{_TRUNCATION_NOTE}")
    selected: list[Candidate] = []
    for passage in _prioritize_passages(passages) if is_carried_over else passages:
        rendered_text = passage.text + layout.GAP if is_carried_over else passage.text
        if available.can_fit_text(rendered_text):
            selected.append(passage)
            available = available.subtract_text(rendered_text)
        elif not is_carried_over:
            break
    if selected:
        text = format_excerpt(passages, Selection([selected]), mark_all_gaps=is_carried_over)
    else:
        text = text[:_FALLBACK_CHARS]
    while count_bytes(text) > 1 and not budget.can_fit_text(text):
        text = text[: int(len(text) * _SHRINK_RATIO)]
    return layout.LLM_SUMMARY_ESCAPER.escape_unescaped_lines(f"{text}\n{_TRUNCATION_NOTE}")


def _prioritize_passages(passages: list[Candidate]) -> list[Candidate]:
    """Return `passages` by priority: the first, the rules, then alternately from the start and the end."""
    rules = [
        passage
        for passage in passages
        if lexicon.is_rule_sentence(passage.text, lexicon.extract_words(passage.text))
    ]
    outermost_first = (passage for pair in zip(passages, reversed(passages), strict=True) for passage in pair)
    return list(dict.fromkeys([*passages[:1], *rules, *outermost_first]))
