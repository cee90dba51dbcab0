"""Runs each adapter's checks in the virtual environment where the real frameworks are installed."""

import os
import subprocess
from pathlib import Path

import pytest

PYTHON = os.environ.get("TEST_FRAMEWORKS_PYTHON")
ROOT = Path(__file__).parents[2]
CHECK_PATHS = sorted((Path(__file__).parent / "checks").glob("check_*.py"))


@pytest.mark.skipif(not PYTHON, reason="needs .ci/setup/frameworks.sh")
@pytest.mark.parametrize("check_path", CHECK_PATHS, ids=[path.stem for path in CHECK_PATHS])
def test_adapter_passes_framework_checks(check_path, tmp_path):
    options = ["-q", "--noconftest", "-c", os.devnull, "--rootdir", tmp_path, "-p", "no:cacheprovider"]
    result = subprocess.run(
        [PYTHON, "-m", "pytest", *options, check_path],
        env={"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
