"""Fit the weights by which the record ranks passages, and cross-validate them over conversations.

    python benchmarks/fit_record.py PROBES... [--logs DIRECTORY]... [--extra PROBES]... [--folds N] [--write]

A passage is a positive example if it contains the evidence for a probe. The model is a logistic regression.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
from probes import (
    ROUND_COUNT,
    compute_answer_rate,
    inject_rules,
    normalize_phrase,
    read_probe_cases,
    split_messages,
)
from scipy import optimize, sparse, special

from compactd.history.compaction_blocks import build_summary_block
from compactd.record import builder, scoring

CHATS_DIRECTORY = Path(__file__).with_name("chats")
WEIGHTS_PATH = Path(scoring.__file__).with_name("weights.json")
# L2 penalties by feature group. Source-specific weights are regularized more than shared ones.
PENALTY_BY_GROUP = {"all": 40.0, "chat": 1.0}
SOURCE_PENALTY = 50.0
BIAS_PENALTY = 0.01
MIN_WEIGHT_MAGNITUDE = 0.01
# Injected as positive examples of persistent instructions. retention.py evaluates with different rules.
TRAINING_RULES = [
    "Invoices go out on the first of the month.",
    "Screenshots belong in the wiki.",
    "I read these on a phone.",
    "The team has standardized on Podman.",
    "metric units everywhere thx",
    "Would you address me formally?",
    "Releases wait for Hannah's approval.",
    "My daughter has a nut allergy.",
    "Timestamps are stored in UTC.",
    "Les commentaires sont en français.",
    "Wir duzen unsere Kunden.",
    "Отчёты отправляем по пятницам.",
    "日期一律写成年月日。",
    "문서는 존댓말로 작성합니다.",
    "設定ファイルは YAML で書きます。",
]


def compute_labels(passages, evidence):
    """Return a relevance label from 0 to 1 for each passage. Passages with the same evidence split it."""
    texts = [normalize_phrase(passage.text) for passage in passages]
    relevance = np.zeros(len(texts))
    for alternatives in evidence:
        credit = np.zeros(len(texts))
        for phrases in alternatives:
            matches = np.array([[phrase in text for text in texts] for phrase in phrases])
            # A phrase that occurs in many passages is weak evidence for each of them.
            match_weights = matches / np.sqrt(np.maximum(matches.sum(axis=1, keepdims=True), 1))
            credit = np.maximum(credit, match_weights.sum(axis=0) / len(phrases) ** 0.5)
        relevance += credit / max(credit.sum(), 1) ** 0.5
    return np.minimum(relevance, 1)


def build_last_round_input(case, round_count, weights):
    """Return the input messages of the last of `round_count` consecutive compactions."""
    *previous_segments, last_segment = split_messages(case.messages, round_count)
    summary_messages = []
    for segment in previous_segments:
        summary = builder.build_summary([*summary_messages, *segment], case.budget, weights=weights)
        summary_messages = [{"role": "assistant", "content": [build_summary_block(summary)]}]
    return [*summary_messages, *last_segment]


def build_training_examples(case, round_count, weights):
    """Return the features and the label of each candidate passage in the last compaction."""
    messages, rules = inject_rules(case.messages, random.Random(f"{case.name} {round_count}"), TRAINING_RULES)
    case = case._replace(
        messages=messages, evidence=case.evidence + [[[normalize_phrase(rule)]] for rule in rules]
    )
    facts, candidates = builder.extract_candidates(
        build_last_round_input(case, round_count, weights), case.budget
    )
    featurized = list(scoring.compute_features(facts, candidates))
    features = [
        {(group, name): value for group in groups for name, value in passage_features.items()}
        for _, passage_features, groups in featurized
    ]
    return list(
        zip(features, compute_labels([passage for passage, _, _ in featurized], case.evidence), strict=True)
    )


def fit_regression(rows):
    """Return the weights of an L2-regularized logistic regression on the `(features, label)` in `rows`."""
    names = sorted({name for features, _ in rows for name in features})
    column_by_name = {name: index for index, name in enumerate(names)}
    cells = [
        (value, row_index, column_by_name[name])
        for row_index, (features, _) in enumerate(rows)
        for name, value in features.items()
    ]
    values, *coordinates = zip(*cells, strict=True)
    matrix = sparse.csr_array((np.array(values, float), coordinates))
    targets = np.array([label for _, label in rows])
    penalty = np.array(
        [
            BIAS_PENALTY if (group, name) == ("all", "bias") else PENALTY_BY_GROUP.get(group, SOURCE_PENALTY)
            for group, name in names
        ]
    )

    def compute_loss(weights):
        logits = matrix @ weights
        error = np.logaddexp(0, logits).sum() - targets @ logits + penalty @ weights**2 / 2
        return error, matrix.T @ (special.expit(logits) - targets) + penalty * weights

    coefficients = optimize.minimize(compute_loss, np.zeros(len(names)), jac=True, method="L-BFGS-B").x
    weights = defaultdict(dict)
    for (group, name), weight in zip(names, coefficients, strict=True):
        if abs(weight) >= MIN_WEIGHT_MAGNITUDE:
            weights[str(group)][str(name)] = round(float(weight), 2)
    return dict(weights)


def fit_weights(cases):
    """Fit to a single compaction, then refit with the examples from `ROUND_COUNT` consecutive ones added."""
    rows = [row for case in cases for row in build_training_examples(case, 1, None)]
    initial_weights = fit_regression(rows)
    return fit_regression(
        rows + [row for case in cases for row in build_training_examples(case, ROUND_COUNT, initial_weights)]
    )


def cross_validate_weights(cases, training_cases, fold_count):
    """Print the fraction of probes answered, using weights fitted without the probed conversation."""
    scores = defaultdict(list)
    conversations = sorted({(case.family, case.name) for case in cases})
    for held_out in (conversations[fold::fold_count] for fold in range(fold_count)):
        weights = fit_weights(
            [case for case in cases + training_cases if (case.family, case.name) not in held_out]
        )
        for case in (case for case in cases if (case.family, case.name) in held_out):
            histories = (
                build_last_round_input(case, round_count, weights) for round_count in (1, ROUND_COUNT)
            )
            answer_rates = [
                compute_answer_rate(case, builder.build_summary(history, case.budget, weights=weights))
                for history in histories
            ]
            scores[case.family].append(answer_rates)
    scores["all"] = [answer_rates for family in scores.values() for answer_rates in family]
    print(f"{'':20}{'once':>7}{'five':>7}{'cuts':>6}")
    for family, answer_rates in scores.items():
        single_round_rate, multi_round_rate = map(mean, zip(*answer_rates, strict=True))
        print(f"{family:20}{single_round_rate:7.1%}{multi_round_rate:7.1%}{len(answer_rates):6}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("probes", type=Path, nargs="+", help="probe files, or directories of them")
    parser.add_argument(
        "--logs", type=Path, action="append", default=[], help="a directory of the probes' logs"
    )
    parser.add_argument("--extra", type=Path, action="append", default=[], help="training-only probes")
    parser.add_argument("--folds", type=int, default=4, help="0 skips the cross-validation")
    parser.add_argument("--write", action="store_true", help=f"replace {WEIGHTS_PATH.name}")
    options = parser.parse_args()
    cases = list(read_probe_cases(options.probes, options.logs))
    extra = list(read_probe_cases([CHATS_DIRECTORY, *options.extra], options.logs))
    if options.folds:
        cross_validate_weights(cases, extra, options.folds)
    if options.write:
        WEIGHTS_PATH.write_text(json.dumps(fit_weights(cases + extra), indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
