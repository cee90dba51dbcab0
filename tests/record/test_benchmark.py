"""Tests for the retention benchmark and the weight-fitting script."""

import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_retention_benchmark_scores_directory():
    command = [sys.executable, "benchmarks/retention.py", "examples", "--budget", "1500"]
    rows = subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True).splitlines()[1:]
    compactd_scores = {row.split()[0]: row.split()[1] for row in rows}
    assert compactd_scores["rules"] == compactd_scores["files"] == "100%"


def test_fit_record_cross_validates_weights_on_probe_directory():
    pytest.importorskip("scipy")
    command = [sys.executable, "benchmarks/fit_record.py", "benchmarks/chats", "--folds", "2"]
    name, single_compaction_score, *_ = (
        subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True).splitlines()[-1].split()
    )
    assert name == "all"
    assert float(single_compaction_score.rstrip("%")) > 80
