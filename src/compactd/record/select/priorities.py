"""The select stage: allocates the budget to passages in the order of a priority table."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from compactd.record.models.candidates import Candidate, Candidates, Scores
from compactd.record.models.facts import ConversationFacts
from compactd.record.models.selection import Selection
from compactd.record.select.packer import Packer
from compactd.record.select.selectors import Selectors
from compactd.record.text.lexicon import extract_words
from compactd.record.text.tokens import SizeBudget

_OPEN_REQUEST_START_FRACTION = 0.3


class _Priority(NamedTuple):
    name: str
    selector: Callable[[Selectors], Iterable[Candidate]]
    budget_fraction: float | Callable[[Selectors], float]  # An upper limit, not a reservation.
    strategy: Callable[[Packer, Iterable[Candidate], float], None] = Packer.add_passages_in_order


# These are selected regardless of what the LLM summary contains.
_ESSENTIAL_PRIORITIES = (
    _Priority("start of the open request", Selectors.get_open_request_start, 1),
    # Retractions precede rules, so that a rule is never selected without its retraction.
    _Priority("retractions and answers", Selectors.get_retractions_and_answers, 0.3),
    _Priority("typed rules", Selectors.get_typed_rules, 0.6, Packer.add_passages_by_score),
    _Priority(
        "first request",
        Selectors.get_first_request,
        Selectors.get_first_request_fraction,
        Packer.add_passages_atomically,
    ),
    _Priority("prose of the first request", Selectors.get_first_request_prose, 0.1),
    _Priority("state of the work", Selectors.get_task_state_passages, 0.5),
    _Priority("open requests", Selectors.get_open_requests, 0.15),
    _Priority("rules in documents", Selectors.get_document_rules, 0.04, Packer.add_passages_by_score),
    _Priority(
        "typed text",
        Selectors.get_typed_text,
        Selectors.get_typed_text_fraction,
        Packer.add_passages_by_score,
    ),
    _Priority("recent actions", Selectors.get_recent_actions, 0.1, Packer.add_leading_passages),
    _Priority("last code read", Selectors.get_last_read_code, 0.08, Packer.add_leading_passages),
)
# In these, a passage scores lower if the LLM summary contains its words.
_SUPPLEMENTARY_PRIORITIES = (
    _Priority(
        "proposal before the open request",
        Selectors.get_proposal_passages,
        0.08,
        Packer.add_passages_by_score,
    ),
    _Priority(
        "answers to selected requests",
        Selectors.get_top_response_passages,
        0.12,
        Packer.add_passages_by_score,
    ),
    _Priority("text of the current plan", Selectors.get_current_plan_text, 0.1, Packer.add_passages_by_score),
    _Priority("fields of tool results", Selectors.get_object_fields, 0.08, Packer.add_passages_by_score),
    _Priority("non-shell calls", Selectors.get_non_shell_calls, 0.08),
    _Priority("commits", Selectors.get_commits, 0.05),
    _Priority("new definitions", Selectors.get_new_definitions, 0.08),
    _Priority("uncommitted edits", Selectors.get_uncommitted_edits, 0.05),
    _Priority("names in changed files", Selectors.get_changed_file_definitions, 0.03),
    # Unscored lists get small fractions here, and whatever remains in the last row.
    _Priority("plan steps", Selectors.get_recent_plan_steps, 0.04),
    _Priority("files and names", Selectors.get_files_and_definitions, 0.02),
    _Priority("all scored passages", Selectors.get_scored_passages, 1, Packer.add_passages_by_score),
    _Priority("remaining list entries", Selectors.get_list_entries, 1),
)


def select_passages(
    facts: ConversationFacts,
    candidates: Candidates,
    scores: Scores,
    record_budget: SizeBudget,
    summary_tokens: int,
    llm_summary: str,
) -> Selection:
    """Return the passages that fit `record_budget`, which is `summary_tokens` minus `llm_summary`."""
    packer = Packer(candidates, scores, record_budget, facts.is_long_chat)
    selectors = Selectors(facts, candidates, scores, packer, summary_tokens)
    # Truncation guarantees that even the smallest record includes the start of the open request.
    for passage in selectors.get_open_request_start():
        packer.truncate_passage(passage, _OPEN_REQUEST_START_FRACTION)
    _apply_priorities(_ESSENTIAL_PRIORITIES, selectors, packer)
    packer.covered_words |= extract_words(llm_summary)
    _apply_priorities(_SUPPLEMENTARY_PRIORITIES, selectors, packer)
    return Selection(packer.groups, packer.truncated_texts)


def _apply_priorities(priorities: Iterable[_Priority], selectors: Selectors, packer: Packer) -> None:
    for priority in priorities:
        fraction = priority.budget_fraction
        max_fraction = fraction(selectors) if callable(fraction) else fraction
        priority.strategy(packer, priority.selector(selectors), max_fraction)
