"""Tests for `compactd sessions` in an installation without extras."""

import subprocess
import sys


def test_sessions_list_runs_without_anthropic_sdk(compactd_home):
    code = "import sys; sys.modules['anthropic'] = None; from compactd.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "sessions", "list"], capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stderr == "The store has no sessions.\n"
