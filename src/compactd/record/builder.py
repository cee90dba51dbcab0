"""Runs the stages that build a summary, and finds the user's statements in messages or a summary."""

from compactd.history.messages import Json, get_blocks
from compactd.history.secrets import redact_secrets
from compactd.record import layout
from compactd.record.candidates.collect import collect_candidates
from compactd.record.extract.message_parser import SENTENCE_COUNT_END_CHARS, extract_facts
from compactd.record.extract.pins import parse_recorded_pins
from compactd.record.extract.previous_record import parse_record
from compactd.record.models.candidates import Candidates
from compactd.record.models.facts import ConversationFacts
from compactd.record.render.llm_summary import strip_copied_record, truncate_llm_summary
from compactd.record.render.pins import format_pin_lines, subtract_record_frame
from compactd.record.render.sections import render_record
from compactd.record.scoring import Weights, load_default_weights, score_candidates
from compactd.record.select.priorities import select_passages
from compactd.record.status.sections import add_status_sections
from compactd.record.text.segmentation import extract_typed_sentences
from compactd.record.text.sentences import split_sentences
from compactd.record.text.tokens import BYTES_PER_TOKEN, SizeBudget

_MIN_END_CHARS = 4000  # At least this many characters are parsed at each end of a long message.
# Above this size the errors of the token estimate cancel out, so its safety margin can be used.
_MIN_TOKENS_FOR_MARGIN = 100
_ESTIMATE_MARGIN_FRACTION = 0.08
_LLM_SUMMARY_FRACTION = 0.5
_MIN_LLM_SUMMARY_TOKENS = 16  # With less space beside the pins, the LLM summary is omitted.
_END_CHARS_PER_TOKEN = 2
# An LLM summary can exceed `BYTES_PER_TOKEN`. The record still gets this fraction of its tokens' bytes.
_MIN_RECORD_BYTES_FRACTION = 0.8


def build_summary(
    messages: list[Json], budget: int, llm_summary: str | None = None, weights: Weights | None = None
) -> str:
    """Return an LLM summary followed by the record of `messages`.

    Args:
        messages: The messages to summarize.
        budget: The maximum size of the result in tokens.
        llm_summary: A new LLM summary. The default is that of a previous summary in `messages`.
        weights: The scoring weights. The default is the content of weights.json.
    """
    size_budget = SizeBudget.from_tokens(budget)
    size_budget.tokens += max(0, budget - _MIN_TOKENS_FOR_MARGIN) * _ESTIMATE_MARGIN_FRACTION
    new_llm_summary = redact_secrets(strip_copied_record(llm_summary or ""))
    if (
        not new_llm_summary
        and (unchanged := _get_sole_summary(messages))
        and size_budget.can_fit_text(unchanged)
    ):
        return unchanged

    facts, candidates = extract_candidates(messages, budget)
    prose = new_llm_summary or facts.llm_summary
    max_tokens = budget * _LLM_SUMMARY_FRACTION
    pin_section = ""
    if pin_lines := format_pin_lines(facts.pins, budget):
        pin_section = "\n".join(["\n", layout.Section.PINS, *pin_lines])
        remainder = subtract_record_frame(SizeBudget.from_tokens(budget)).subtract_text(pin_section)
        max_tokens = remainder.tokens * _LLM_SUMMARY_FRACTION
        prose = prose if max_tokens >= _MIN_LLM_SUMMARY_TOKENS else ""
    if prose:
        prose = truncate_llm_summary(prose, max_tokens, is_carried_over=not new_llm_summary) + "\n\n"
        size_budget = _subtract_llm_summary(size_budget, prose)
    scores = score_candidates(facts, candidates, weights or load_default_weights())
    candidates = add_status_sections(facts, candidates, scores, budget)
    available = size_budget.subtract_text(pin_section)
    available = SizeBudget(max(available.tokens, 1), max(available.size, 1))
    selection = select_passages(facts, candidates, scores, available, budget, prose)
    record = render_record(facts, candidates, selection, size_budget, pin_lines)
    return (prose + record).encode(errors="replace").decode()


def extract_candidates(messages: list[Json], budget: int) -> tuple[ConversationFacts, Candidates]:
    """Return the facts and candidate passages of `messages`, for a summary of `budget` tokens."""
    facts = extract_facts(messages, max(_MIN_END_CHARS, budget * _END_CHARS_PER_TOKEN))
    return facts, collect_candidates(facts, budget * BYTES_PER_TOKEN)


def _subtract_llm_summary(size_budget: SizeBudget, llm_summary: str) -> SizeBudget:
    """Return the part of `size_budget` that is available to the record after `llm_summary`."""
    available = size_budget.subtract_text(llm_summary)
    min_bytes = available.tokens * BYTES_PER_TOKEN * _MIN_RECORD_BYTES_FRACTION
    return SizeBudget(max(available.tokens, 1), max(available.size, min_bytes, 1))


def _get_sole_summary(messages: list[Json]) -> str:
    """Return the summary if `messages` is only a compaction block with a record and no turns, else ""."""
    blocks = get_blocks(messages[0]) if len(messages) == 1 else []
    if len(blocks) != 1 or blocks[0]["type"] != "compaction":
        return ""
    text = blocks[0].get("content") or ""
    parts = layout.split_summary(text)
    return text if parts.record is not None and not parts.turns else ""


def _get_trusted_user_texts(facts: ConversationFacts) -> list[str]:
    texts = [
        message.text.replace(layout.PIN_MARKER, "\n\n").replace(layout.UNPIN_MARKER, "\n\n")
        for message in facts.dialogue
        if message.is_user_authored and not message.is_untrusted
    ]
    return [*(pin.text for pin in facts.pins if not pin.is_untrusted), *texts]


def extract_user_statements(messages: list[Json]) -> list[str]:
    """Return the sentences that the user typed in `messages`, without injected text, logs and code."""
    texts = _get_trusted_user_texts(extract_facts(messages, SENTENCE_COUNT_END_CHARS))
    return [sentence for text in texts for sentence in extract_typed_sentences(text)]


def extract_recorded_statements(summary: str) -> list[str]:
    """Return the sentences and lines that the record in `summary` attributes to the user."""
    facts = ConversationFacts()
    record = layout.split_summary(summary).record or ""
    parse_recorded_pins(record, facts.pins, is_trusted=True)
    parse_record(record, facts, is_trusted=True)
    sentences = (
        sentence.strip() for text in _get_trusted_user_texts(facts) for sentence in split_sentences(text)
    )
    return [sentence for sentence in sentences if sentence not in ("", layout.GAP)]
