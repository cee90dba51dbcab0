"""Tests for the planner's token budgets and cuts. Each test message has an explicit token count."""

from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compactd.engine.planner import (
    AUTO_CONFIG,
    ONE_SHOT_CONFIG,
    SESSION_CONFIG,
    THRESHOLD_CONFIG,
    Plan,
    PlannerLimits,
    compute_retry_delay_turns,
    compute_summary_budget,
    plan_compaction,
)
from compactd.engine.policy import MIN_BUDGET
from compactd.history.cuts import find_cut_points, find_latest_turn_start
from tests.support.messages import make_assistant_message, make_tool_result, make_tool_use, make_user_message

request_configs = st.sampled_from([THRESHOLD_CONFIG, AUTO_CONFIG])


def count_tokens(messages):
    return sum(message["tokens"] for message in messages)


def make_history(*token_counts):
    """Return alternating user and assistant messages with the sizes in `token_counts`."""
    builders = (make_user_message, make_assistant_message)
    return [{**builders[index % 2]("Text."), "tokens": count} for index, count in enumerate(token_counts)]


def make_plan(config, history=(), prompt_tokens=0, pinned_tokens=0, max_budget=4096, **limit_fields):
    limits = PlannerLimits(
        estimate_added_tokens=count_tokens,
        request_tokens=prompt_tokens + pinned_tokens + count_tokens(history),
        prompt_tokens=prompt_tokens,
        pinned_tokens=pinned_tokens,
        max_budget=max_budget,
        **limit_fields,
    )
    return plan_compaction(list(history), limits, config)


@st.composite
def generate_history(draw):
    history = [make_user_message("Go.")]
    for index, is_call in enumerate(draw(st.lists(st.booleans(), max_size=8))):
        tool_round = [
            make_assistant_message(make_tool_use(f"c{index}")),
            make_user_message(make_tool_result(f"c{index}")),
        ]
        history += tool_round if is_call else [make_assistant_message("Done."), make_user_message("More.")]
    return [{**message, "tokens": draw(st.integers(1, 3000))} for message in history]


@st.composite
def generate_plan(draw):
    history = draw(generate_history())
    overhead_tokens = draw(st.integers(0, 4000))
    trigger = draw(st.integers(1000, 8000))
    return Plan(
        history=history,
        estimate_added_tokens=count_tokens,
        request_tokens=overhead_tokens + count_tokens(history),
        overhead_tokens=overhead_tokens,
        trigger=trigger,
        budget=trigger // 4,
        summary_tokens=trigger / 4,
        max_retained_tokens=trigger / 4,
        capacity=draw(st.integers(8000, 20_000)),
        keep_turns=draw(st.none() | st.integers(1, 3)),
    )


@st.composite
def generate_limit_fields(draw):
    window = draw(st.integers(4096, 400_000))
    return {
        "window": window,
        "capacity": window * draw(st.floats(0.7, 0.97)),
        "prompt_tokens": draw(st.integers(0, window // 3)),
        "pinned_tokens": draw(st.integers(0, window // 10)),
        "trigger": draw(st.integers(1000, 500_000)),
        "max_budget": draw(st.integers(MIN_BUDGET, 32_000)),
        "token_ratio": draw(st.floats(1, 3)),
    }


@pytest.mark.parametrize(
    ("config", "limit_fields", "expected_trigger", "expected_budget", "expected_retained_tokens"),
    [
        (THRESHOLD_CONFIG, {}, 150_000, 4096, 37_500),
        (THRESHOLD_CONFIG, {"trigger": 8000}, 8000, 2000, 2000),
        (THRESHOLD_CONFIG, {"trigger": 8000, "token_ratio": 2}, 8000, 1000, 2000),
        (THRESHOLD_CONFIG, {"trigger": 8000, "prompt_tokens": 6000}, 8000, 1000, 2000),
        (THRESHOLD_CONFIG, {"window": 32_000, "capacity": 27_000}, 24_404, 4096, 6101),
        (THRESHOLD_CONFIG, {"window": 8000, "capacity": 6000, "prompt_tokens": 5000}, 6200, 600, 180),
        (AUTO_CONFIG, {"trigger": 8000, "prompt_tokens": 6000}, 8000, 500, 500),
        (AUTO_CONFIG, {"trigger": 8000, "pinned_tokens": 7900}, 8000, 256, 25),
        (AUTO_CONFIG, {"trigger": 8000, "prompt_tokens": 9000}, 8000, 2000, 2000),
        (AUTO_CONFIG, {"window": 32_000, "capacity": 27_000}, 26_000, 4096, 6500),
        (AUTO_CONFIG, {"window": 32_000, "capacity": 31_000}, 27_668, 4096, 6917),
        (SESSION_CONFIG, {}, 100_000, 4096, 50_000),
        (SESSION_CONFIG, {"window": 10_000}, 6000, 2500, 3000),
        (SESSION_CONFIG, {"window": 10_000, "trigger": 2000}, 2000, 2500, 1000),
        (SESSION_CONFIG, {"window": 10_000, "pinned_tokens": 500, "has_overflowed": True}, 6000, 2500, 6000),
        (
            SESSION_CONFIG,
            {"prompt_tokens": 900, "pinned_tokens": 50, "has_overflowed": True},
            100_000,
            4096,
            450,
        ),
        (ONE_SHOT_CONFIG, {}, 0, 4096, inf),
        (ONE_SHOT_CONFIG, {"window": 8000, "prompt_tokens": 1000}, 0, 2000, 3000),
        (ONE_SHOT_CONFIG, {"window": 8000, "keep_turns": 3}, 0, 2000, inf),
    ],
)
def test_plan_compaction_computes_sizes(
    config, limit_fields, expected_trigger, expected_budget, expected_retained_tokens
):
    plan = make_plan(config, **limit_fields)
    assert plan.trigger == expected_trigger
    assert plan.budget == expected_budget
    assert plan.max_retained_tokens == pytest.approx(expected_retained_tokens)


@given(request_configs, generate_limit_fields())
def test_plan_compaction_keeps_sizes_within_limits(config, limit_fields):
    plan = make_plan(config, **limit_fields)
    window = limit_fields["window"]
    assert min(limit_fields["trigger"], window // 2) <= plan.trigger <= min(limit_fields["trigger"], window)
    assert MIN_BUDGET <= plan.budget <= limit_fields["max_budget"]
    assert plan.summary_tokens <= window / 4 + 1
    assert plan.overhead_tokens + plan.summary_tokens + plan.max_retained_tokens <= plan.capacity


@given(generate_limit_fields())
def test_plan_compaction_fits_summarization_call_at_threshold_trigger(limit_fields):
    plan = make_plan(THRESHOLD_CONFIG, **limit_fields)
    assert plan.trigger + plan.summary_tokens + THRESHOLD_CONFIG.call_prompt_tokens <= limit_fields["window"]


@given(request_configs, generate_history(), generate_limit_fields())
def test_choose_automatic_cut_returns_valid_cut_that_shrinks_request(config, history, limit_fields):
    plan = make_plan(config, history, **limit_fields)
    cut = plan.choose_automatic_cut()
    assert cut or plan.is_within_capacity
    if cut:
        assert cut in find_cut_points(history, 2)
        assert plan.overhead_tokens + plan.summary_tokens + count_tokens(history[cut:]) < plan.request_tokens


@given(generate_plan())
def test_choose_automatic_cut_respects_capacity_and_retains_latest_input(plan):
    cut = plan.choose_automatic_cut()
    latest_index = find_latest_turn_start(plan.history)
    assert cut or plan.is_within_capacity, (
        "the overhead is below the capacity, so an oversized request always has a cut"
    )
    if cut:
        tokens_after = plan.overhead_tokens + plan.summary_tokens + count_tokens(plan.history[cut:])
        assert cut in find_cut_points(plan.history, 3)
        assert tokens_after < plan.request_tokens
        assert tokens_after <= plan.capacity
        latest_fits = (
            plan.overhead_tokens + plan.summary_tokens + count_tokens(plan.history[latest_index:])
            <= plan.capacity
        )
        assert cut <= latest_index or not latest_fits


@pytest.mark.parametrize(
    ("history_tokens", "is_near", "is_due"),
    [(5999, False, False), (6000, True, False), (7999, True, False), (8000, True, True)],
)
def test_plan_derives_is_near_trigger_and_is_due_from_token_count(history_tokens, is_near, is_due):
    plan = make_plan(AUTO_CONFIG, make_history(history_tokens), prompt_tokens=2000, trigger=10_000)
    assert plan.is_near_trigger == is_near
    assert plan.is_due == is_due


def test_plan_is_due_below_trigger_after_overflow():
    assert make_plan(AUTO_CONFIG, make_history(100), has_overflowed=True).is_due


@pytest.mark.parametrize(("keep_turns", "expected_cut"), [(None, 4), (2, 2), (0, 7)])
def test_choose_automatic_cut_exceeds_retention_limit_only_for_keep_turns(keep_turns, expected_cut):
    history = make_history(3000, 3000, 1000, 1000, 500, 500, 100)
    assert (
        make_plan(AUTO_CONFIG, history, trigger=8000, keep_turns=keep_turns).choose_automatic_cut()
        == expected_cut
    )


def test_choose_automatic_cut_returns_none_for_small_saving():
    plan = make_plan(AUTO_CONFIG, make_history(100, 100, 9000), trigger=8000)
    assert plan.choose_cut() == 2
    assert plan.choose_automatic_cut() is None


@pytest.mark.parametrize(
    ("window", "prompt_tokens", "expected_budget"),
    [(None, 0, 4096), (8000, 0, 2000), (8000, 5000, 1000), (8000, 9000, MIN_BUDGET)],
)
def test_compute_summary_budget_fits_window(window, prompt_tokens, expected_budget):
    assert compute_summary_budget(4096, window, prompt_tokens, token_ratio=1) == expected_budget


@pytest.mark.parametrize(("max_tokens", "expected_capacity"), [(1000, 9000), (8192, 7500)])
def test_session_capacity_reserves_output_tokens(max_tokens, expected_capacity):
    assert SESSION_CONFIG.compute_capacity(10_000, max_tokens) == expected_capacity


@pytest.mark.parametrize(("trigger", "expected_budget"), [(300, 512), (6000, 2000), (100_000, 8192)])
def test_session_background_budget_scales_with_trigger(trigger, expected_budget):
    assert SESSION_CONFIG.compute_background_budget(8192, trigger) == expected_budget


def test_retry_delay_doubles_up_to_limit():
    assert [compute_retry_delay_turns(failures) for failures in range(8)] == [0, 4, 8, 16, 32, 64, 64, 64]
