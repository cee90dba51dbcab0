"""Tests for `compactd install` and `compactd uninstall`."""

import sys

import pytest

from compactd.agents.installation import install_hook
from tests.support.processes import run_compactd


@pytest.fixture
def install_env(tmp_path):
    return {"HOME": str(tmp_path / "home")}


@pytest.fixture
def hook_directory(tmp_path, install_env):
    assert run_compactd("install", "claude", env=install_env).returncode == 0
    return tmp_path / "home/.claude/skills/compactd"


def snapshot_files(directory):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*")
    }


@pytest.mark.parametrize("agent", ["claude", "pi"])
def test_install_is_idempotent_and_uninstall_restores_directory(agent, tmp_path, install_env):
    (tmp_path / "home/.claude/skills").mkdir(parents=True)
    initial_snapshot = snapshot_files(tmp_path)
    assert "Installed in" in run_compactd("install", agent, env=install_env).stderr
    installed_snapshot = snapshot_files(tmp_path)
    assert any(sys.executable.encode() in file[0] for file in installed_snapshot.values() if file)
    assert "Already" in run_compactd("install", agent, env=install_env).stderr
    assert snapshot_files(tmp_path) == installed_snapshot
    assert "Removed" in run_compactd("uninstall", agent, env=install_env).stderr
    assert snapshot_files(tmp_path) == initial_snapshot


def test_install_and_uninstall_reject_user_created_directory(tmp_path, install_env):
    (tmp_path / "home/.claude/skills/compactd").mkdir(parents=True)
    initial_snapshot = snapshot_files(tmp_path)
    for command in ("install", "uninstall"):
        result = run_compactd(command, "claude", env=install_env)
        assert result.returncode == 2
        assert "not created by compactd" in result.stderr
    assert snapshot_files(tmp_path) == initial_snapshot


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("has_first_manifest_format", [False, True])
def test_uninstall_keeps_and_reports_user_files(hook_directory, install_env, has_first_manifest_format):
    user_files = {"notes.md", "hooks/extra.js"}
    for name in user_files:
        (hook_directory / name).write_text(name)
    (hook_directory / "empty").mkdir()
    if has_first_manifest_format:
        (hook_directory / ".installed-by-compactd").write_text("3")
    for command, expected_message in [
        ("uninstall", "Removed"),
        ("uninstall", "Nothing is installed"),
        ("install", "Installed in"),
        ("uninstall", "Removed"),
    ]:
        output = run_compactd(command, "claude", env=install_env).stderr
        assert expected_message in output
        assert "'empty', 'hooks/extra.js', 'notes.md'." in output
    assert list_files(hook_directory) == {*user_files, ".installed-by-compactd"}
    assert not (hook_directory / ".claude-plugin").exists()
    assert (hook_directory / "notes.md").read_text() == "notes.md"


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_install_and_uninstall_back_up_edited_hook_file(hook_directory, install_env, command):
    (hook_directory / "hooks/register.js").write_text("edited")
    (hook_directory / "hooks/register.js.1.bak").write_text("earlier backup")
    assert "hooks/register.js.2.bak" in run_compactd(command, "claude", env=install_env).stderr
    assert (hook_directory / "hooks/register.js.1.bak").read_text() == "earlier backup"
    assert (hook_directory / "hooks/register.js.2.bak").read_text() == "edited"
    assert (hook_directory / "hooks/register.js").exists() == (command == "install")


def test_install_hook_replaces_only_installed_files_on_upgrade(tmp_path):
    directory = tmp_path / "hook"
    install_hook(directory, {"index.js": "version 1", "lib/obsolete.js": "version 1"})
    (directory / "added.js").write_text("user content")
    change = install_hook(directory, {"index.js": "version 2", "added.js": "version 2"})
    assert change.user_paths == ["added.js.1.bak"]
    assert list_files(directory) == {"index.js", "added.js", "added.js.1.bak", ".installed-by-compactd"}
    assert (directory / "index.js").read_text() == "version 2"
    assert (directory / "added.js.1.bak").read_text() == "user content"
