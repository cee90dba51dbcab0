"""The status stage: builds the two sections that are recomputed at each compaction."""

from dataclasses import replace

from compactd.record.candidates.list_items import build_list_entries, build_list_item
from compactd.record.layout import Section
from compactd.record.models.candidates import Candidates, Scores
from compactd.record.models.facts import ConversationFacts
from compactd.record.status.current_state import format_current_state
from compactd.record.status.recent_actions import format_recent_actions

# The length of a quote increases with the budget, between these limits.
_MIN_QUOTE_CHARS = 80
_MAX_QUOTE_CHARS = 240
_BUDGET_TOKENS_PER_QUOTE_CHAR = 20


def add_status_sections(
    facts: ConversationFacts, candidates: Candidates, scores: Scores, summary_tokens: int
) -> Candidates:
    """Return a copy of `candidates` that includes the current state and the recent actions."""
    max_quote_chars = min(
        _MAX_QUOTE_CHARS, _MIN_QUOTE_CHARS + summary_tokens // _BUDGET_TOKENS_PER_QUOTE_CHAR
    )
    root = candidates.path_root
    state_lines = format_current_state(facts, candidates, scores, max_quote_chars)
    status_sections = {
        Section.CURRENT_STATE: [build_list_item(line, root) for line in state_lines],
        Section.RECENT_ACTIONS: [
            build_list_item(line, root, build_list_entries(code_lines))
            for line, *code_lines in format_recent_actions(facts, max_quote_chars)
        ],
    }
    return replace(candidates, sections={**candidates.sections, **status_sections})
