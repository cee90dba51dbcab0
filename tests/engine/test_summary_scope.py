"""Tests for the scope in which requests may reuse a cached summary."""

import copy
import secrets

import pytest

import compactd
from tests.support.dialogues import DIALOGUES
from tests.support.fake_upstream import FakeUpstream, ScriptedReply
from tests.support.gateway import THRESHOLD_BETA, start_gateway, wait_until
from tests.support.messages import (
    make_assistant_message,
    make_compact_config,
    make_dialogue,
    make_filler_text,
    make_tool_round,
    make_user_message,
)

ACCOUNTS = ("ACCT-4471", "ACCT-9902")
UPSTREAM_KINDS = {"messages": "anthropic", "chat": "openai", "responses": "responses"}
LLM_SUMMARY = "The user shared documents."


def build_leaking_summary(prompt):
    accounts = " ".join(account for account in ACCOUNTS if account in prompt)
    return f"<summary>{LLM_SUMMARY} {accounts}</summary>"


def build_leaking_reply(request):
    return ScriptedReply(build_leaking_summary(request.text) if request.is_summary else "OK")


def count_summaries(upstream):
    return sum(request.is_summary for request in upstream.requests)


def send_messages(gateway, messages, system, *betas, **fields):
    body = {"model": "test-model", "max_tokens": 100, "system": system, "messages": messages, **fields}
    return gateway.post(body, *betas).raise_for_status()


def build_tool_round(call_id, token_count=1200):
    call, result = copy.deepcopy(make_tool_round(make_filler_text(token_count)))
    call["content"][-1]["id"] = result["content"][0]["tool_use_id"] = call_id
    return [call, result]


@pytest.mark.parametrize("api", DIALOGUES)
@pytest.mark.parametrize("options", [[], ["--ahead"]])
@pytest.mark.parametrize("lag_turns", [0, 12])
def test_auto_isolates_users_with_identical_histories(api, options, lag_turns):
    with (
        FakeUpstream(UPSTREAM_KINDS[api]) as upstream,
        start_gateway(upstream, "--auto", "--trigger", 4000, *options) as gateway,
    ):
        upstream.reply_factory = build_leaking_reply
        dialogues = [DIALOGUES[api](DIALOGUES[api].make_client(gateway.url, "key")) for _ in ACCOUNTS]
        for dialogue, account in zip(dialogues, ACCOUNTS, strict=True):
            dialogue.set_system_prompt(f"Customer: {account}")
        schedule = sorted((turn + index * lag_turns, index, turn) for turn in range(12) for index in (0, 1))
        for _, index, turn in schedule:
            dialogues[index].add_message(make_filler_text(900, turn))
            dialogues[index].request_reply()
    assert count_summaries(upstream) >= 3
    assert LLM_SUMMARY in upstream.requests[-1].text
    assert not [request for request in upstream.requests if all(name in request.text for name in ACCOUNTS)]


@pytest.mark.parametrize("call_id_format", ["call_{:024}", "call_{}"])
def test_auto_isolates_users_whose_call_ids_are_sequential(call_id_format):
    # The random ID precedes the first summary, as in an example that an application sends for every user.
    messages = [make_user_message("Run the jobs."), *build_tool_round("toolu_01A09q90qw90lq917835lq9")]
    with (
        FakeUpstream("anthropic") as upstream,
        start_gateway(upstream, "--auto", "--trigger", 4000) as gateway,
    ):
        upstream.reply_factory = build_leaking_reply
        for index in range(12):
            messages += build_tool_round(call_id_format.format(index))
            send_messages(gateway, messages, ACCOUNTS[0])
        assert upstream.requests[-1].text.count(ACCOUNTS[0]) == 2
        send_messages(gateway, messages, ACCOUNTS[1])
    assert ACCOUNTS[0] not in upstream.requests[-1].text


def test_auto_reuses_summary_under_new_system_prompt_after_random_call_id():
    messages = [make_user_message("Run the jobs.")]
    with (
        FakeUpstream("anthropic") as upstream,
        start_gateway(upstream, "--auto", "--trigger", 4000) as gateway,
    ):
        for _ in range(12):
            messages += build_tool_round(f"toolu_{secrets.token_hex(24)}")
            send_messages(gateway, messages, "It is Monday.")
        summary_count = count_summaries(upstream)
        send_messages(gateway, messages, "It is Tuesday.")
    assert count_summaries(upstream) == summary_count
    assert "Summary so far." in upstream.requests[-1].text


def test_auto_writes_one_extra_summary_when_system_prompt_changes_every_turn():
    summary_counts = []
    for system_format in ("It is noon.", "It is 12:{:02}."):
        messages = []
        with (
            FakeUpstream("openai") as upstream,
            start_gateway(upstream, "--auto", "--trigger", 8000) as gateway,
        ):
            for turn in range(40):
                messages.append(make_user_message(make_filler_text(600, turn)))
                send_messages(gateway, messages, system_format.format(turn))
                messages.append(make_assistant_message("OK"))
        assert "Summary so far." in upstream.requests[-1].text
        summary_counts.append(count_summaries(upstream))
    assert summary_counts[1] <= summary_counts[0] + 1


def test_ahead_isolates_users_at_threshold():
    messages = [*make_dialogue(11, 300), make_user_message("Hi")]
    with (
        FakeUpstream("anthropic") as upstream,
        start_gateway(upstream, "--ahead", "--min-trigger", 1000) as gateway,
    ):
        upstream.reply_factory = build_leaking_reply
        send_messages(gateway, messages, ACCOUNTS[0])
        trigger = int(upstream.requests[-1].prompt_tokens * 1.15)
        send_messages(
            gateway, messages, ACCOUNTS[0], THRESHOLD_BETA, context_management=make_compact_config(trigger)
        )
        wait_until(lambda: "background" in gateway.log)
        messages += [make_assistant_message("OK"), make_user_message(make_filler_text(1500))]
        second_response, first_response = (
            send_messages(
                gateway, messages, account, THRESHOLD_BETA, context_management=make_compact_config(trigger)
            )
            for account in reversed(ACCOUNTS)
        )
        assert gateway.get_metric("compactd_compactions_total", outcome="stored") == 1
    assert ACCOUNTS[0] in first_response.text
    assert LLM_SUMMARY in second_response.text
    assert ACCOUNTS[0] not in second_response.text


def test_compactor_isolates_users_with_identical_messages():
    messages = [*make_dialogue(20, 300), make_user_message("Hi")]
    with FakeUpstream("openai") as upstream:
        upstream.reply_factory = build_leaking_reply
        compactor = compactd.Compactor(trigger=3000, upstream=upstream.url, model="test-model")
        _, second_result = (
            compactor.process({"system": account, "messages": messages}) for account in ACCOUNTS
        )
    assert count_summaries(upstream) == 1
    assert LLM_SUMMARY in second_result.summary
    assert ACCOUNTS[0] not in second_result.summary


@pytest.mark.parametrize("options", [[], ["--ahead"], ["--summarizer", "extractive"]])
@pytest.mark.parametrize("has_tools", [False, True])
def test_auto_retains_latest_message_of_resent_request(options, has_tools):
    histories = [[make_user_message("Run the jobs.")]]
    for index in range(12):
        turn = (
            make_tool_round(make_filler_text(700, index))
            if has_tools
            else [make_assistant_message("OK"), make_user_message(make_filler_text(700, index))]
        )
        histories.append([*histories[-1], *turn])
    with (
        FakeUpstream("anthropic") as upstream,
        start_gateway(upstream, "--auto", "--no-recall", "--trigger", 4000, *options) as gateway,
    ):
        for messages in histories:
            send_messages(gateway, messages, "Be brief.")
        for index, messages in enumerate(histories[1:]):
            send_messages(gateway, histories[-1], "Be brief.")
            send_messages(gateway, messages, "Be brief.")
            turn_request = next(request for request in reversed(upstream.requests) if not request.is_summary)
            assert turn_request.text.endswith(make_filler_text(700, index))


def test_compactor_retains_latest_message_when_only_cut_is_cached():
    compactor = compactd.Compactor(trigger=3000, keep_turns=0, summarize=build_leaking_summary)
    latest_result = make_filler_text(300, 7)
    messages = [
        make_user_message("Run the jobs."),
        *make_tool_round(make_filler_text(4000)),
        *make_tool_round(latest_result),
    ]
    # The second call has no result yet, so the cut precedes it.
    assert compactor.process([*messages, make_tool_round("")[0]]).cut == len(messages)
    assert latest_result in compactor.process(messages).summary
