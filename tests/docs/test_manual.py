"""Tests that the manual's samples run, its links resolve, and its settings and sizes match the source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from typer.main import get_command

from compactd.cli import build_app
from compactd.engine.planner import AUTO_CONFIG, PlannerLimits, plan_compaction
from compactd.runtime.settings import Settings
from tests.support.fake_upstream import FakeUpstream
from tests.support.gateway import start_gateway
from tests.support.processes import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
CONFIGURATION_PAGE = ROOT / "docs/reference/configuration.md"
CONCEPTS_PAGE = ROOT / "docs/reference/concepts.md"
SETTINGS_FIELDS = [pytest.param(field, id=field.name) for field in msgspec.structs.fields(Settings)]
ENV_VAR_PATTERN = re.compile(r"\bCOMPACTD_[A-Z_]+\b")


def extract_samples(language):
    """Yield a pytest parameter for each code block in `language`."""
    # The samples in clients.md need third-party clients, so tests/interop runs them.
    for page in (page for page in PAGES if page.name != "clients.md"):
        samples = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
        for number, code in enumerate(samples, 1):
            yield pytest.param(code, id=f"{page.stem}-{number}")


def is_file_command(code):
    """Return whether `code` runs compactd without a server, an agent CLI or the user's home directory."""
    has_side_effects = re.search(r"compactd (serve|inspect|mcp|run|install|uninstall)\b", code)
    return code.startswith("compactd ") and not has_side_effects


def extract_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def parse_table_rows(markdown):
    """Return the cells of each table row in `markdown`, without backticks."""
    rows = re.findall(r"^\| (.*) \|$", markdown.replace("`", ""), re.M)
    return [row.split(" | ") for row in rows]


def format_option(field):
    return "--" + field.name.replace("_", "-")


def format_default(value):
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value in (None, ()) else str(value)


@pytest.fixture(scope="module")
def messages_upstream():
    with FakeUpstream("anthropic") as upstream:
        yield upstream


@pytest.fixture(scope="module")
def chat_gateway():
    with FakeUpstream("openai") as upstream, start_gateway(upstream) as gateway:
        yield gateway


@pytest.fixture
def working_directory(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.parametrize("code", list(extract_samples("python")))
def test_manual_python_sample_exits_with_code_0(code, messages_upstream, chat_gateway, working_directory):
    env = {**os.environ, "ANTHROPIC_BASE_URL": messages_upstream.url, "ANTHROPIC_API_KEY": "unused"}
    code = code.replace("http://127.0.0.1:8787", chat_gateway.url)
    result = run_python("-c", code, env=env, cwd=working_directory)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "code", [sample for sample in extract_samples("sh") if is_file_command(sample.values[0])]
)
def test_manual_shell_sample_exits_with_code_0_and_prints_output(code, working_directory):
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(
        ["sh", "-ec", code], env=env, cwd=working_directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout, result.stderr


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_manual_links_resolve_to_existing_files_and_anchors(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in extract_anchors(target), path


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    paths = [page.relative_to(ROOT).as_posix() for page in (ROOT / "docs").rglob("*.md")]
    assert [path for path in paths if f"]({path})" not in readme] == []


@pytest.mark.parametrize("field", SETTINGS_FIELDS)
def test_serve_defines_option_for_each_setting(field):
    parameters = get_command(build_app()).commands["serve"].params
    assert format_option(field) in [option for parameter in parameters for option in parameter.opts]


@pytest.mark.parametrize("field", SETTINGS_FIELDS)
def test_configuration_page_lists_setting_with_env_var_and_default(field):
    rows = parse_table_rows(CONFIGURATION_PAGE.read_text(encoding="utf-8"))
    actual = [row[1:3] for row in rows if row[0].split()[0] == format_option(field)]
    assert actual == [[f"COMPACTD_{field.name.upper()}", format_default(field.default)]]


def test_configuration_page_env_vars_match_source():
    expected = {f"COMPACTD_{name.upper()}" for name in Settings.__struct_fields__}
    for path in (ROOT / "src").rglob("*"):
        if path.suffix in (".py", ".js", ".ts"):
            expected.update(ENV_VAR_PATTERN.findall(path.read_text(encoding="utf-8")))
    rows = parse_table_rows(CONFIGURATION_PAGE.read_text(encoding="utf-8"))
    actual = {cell for row in rows for cell in row[:2] if ENV_VAR_PATTERN.fullmatch(cell)}
    assert actual == expected


def test_concepts_example_matches_plan_compaction():
    section = CONCEPTS_PAGE.read_text(encoding="utf-8").split("### Worked example")[1].split("\n#")[0]
    example = {row[0]: int(row[-1].replace(",", "")) for row in parse_table_rows(section)[1:]}
    roles = ["user", "assistant"] * example["message_count"]
    history = [{"role": role, "content": "Text"} for role in roles[: example["message_count"]]]
    limits = PlannerLimits(
        estimate_added_tokens=lambda messages: len(messages) * example["message_size"],
        request_tokens=example["request"],
        prompt_tokens=example["prompt"],
        pinned_tokens=example["pinned"],
        max_budget=Settings().base_budget,
        window=example["window"],
        capacity=example["capacity"],
    )

    plan = plan_compaction(history, limits, AUTO_CONFIG)

    assert plan.trigger == example["trigger"]
    assert plan.budget == example["budget"]
    assert int(AUTO_CONFIG.compute_sizes(limits).max_retained_tokens) == example["max_retained"]
    assert plan.choose_automatic_cut() == example["cut"]
