"""The stages of the record do not modify their inputs."""

import copy

import pytest

from compactd.record.candidates.collect import collect_candidates
from compactd.record.extract.message_parser import extract_facts
from compactd.record.layout import TITLE, Section
from compactd.record.render.sections import render_record
from compactd.record.scoring import load_default_weights, score_candidates
from compactd.record.select.priorities import select_passages
from compactd.record.status.sections import add_status_sections
from compactd.record.text.tokens import BYTES_PER_TOKEN, SizeBudget
from tests.record.builders import EXAMPLE_MESSAGES


def snapshot_candidates(candidates):
    return [
        (passage.text, set(passage.flags), dict(passage.features), list(passage.dependencies))
        for passage in candidates.get_passages(*Section)
    ]


@pytest.mark.parametrize("budget", [60, 400, 4000])
def test_pipeline_stages_do_not_mutate_outputs_of_earlier_stages(budget):
    size_budget = SizeBudget.from_tokens(budget)
    facts = extract_facts(EXAMPLE_MESSAGES, 4000)
    expected_facts = repr(facts)
    candidates = collect_candidates(facts, budget * BYTES_PER_TOKEN)
    expected_candidates = snapshot_candidates(candidates)
    scores = score_candidates(facts, candidates, load_default_weights())
    expected_scores = dict(scores)
    all_candidates = add_status_sections(facts, candidates, scores, budget)
    selection = select_passages(facts, all_candidates, scores, size_budget, budget, "")
    expected_groups = list(map(copy.copy, selection.groups))

    record = render_record(facts, all_candidates, selection, size_budget)

    assert record.startswith(TITLE)
    assert repr(facts) == expected_facts
    assert snapshot_candidates(candidates) == expected_candidates
    assert scores == expected_scores
    assert selection.groups == expected_groups
