"""The `examples/tool_loop.py` script."""

import runpy
from pathlib import Path

import compactd
from tests.sdk.support import MODEL
from tests.support.fake_upstream import ScriptedReply
from tests.support.processes import run_python

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "tool_loop.py"


def test_tool_loop_example_runs_tools(upstream, tmp_path, monkeypatch, capsys):
    (tmp_path / "plan.txt").write_text("The deadline is Friday.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", upstream.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    read_calls = [("read", {"path": "plan.txt"}), ("read", {"path": ".."})]
    upstream.queue_replies(
        ScriptedReply(tool_calls=read_calls),
        ScriptedReply(tool_calls=[(compactd.RECALL_TOOL["name"], {"query": "Friday"})]),
        ScriptedReply("Friday."),
    )
    runpy.run_path(str(EXAMPLE_PATH))["main"](MODEL, "When is the deadline?")
    assert capsys.readouterr().out.strip() == "Friday."
    assert upstream.requests[-1].text.count("The deadline is Friday.") == 2
    assert "outside" in upstream.requests[-1].text


def test_tool_loop_example_prints_usage_without_model():
    result = run_python(EXAMPLE_PATH)
    assert result.returncode == 1
    assert "tool_loop.py MODEL" in result.stderr
    assert "Traceback" not in result.stderr
