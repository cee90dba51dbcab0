"""Tests that the working set reconstructs files from each agent's calls, and never shows a stale version."""

import random
import re
import subprocess

import pytest

from tests.support.messages import (
    make_assistant_message,
    make_image_block,
    make_tool_round,
    make_user_message,
)
from tests.working_set.builders import (
    PATH,
    compact_rounds,
    join_lines,
    make_edit_round,
    make_read_round,
    make_shell_round,
    make_source,
    number_lines,
    parse_excerpts,
)

LINES = make_source()
TEXT = join_lines(LINES)
EDITED_LINES = [*LINES[:4], "LIMIT = 50", "RETRIES = 3", *LINES[5:]]
NEW_TEXT = "LIMIT = 50\nRETRIES = 3"
PATCH = (
    f"*** Begin Patch\n*** Update File: src/orders.py\n@@\n {LINES[3]}\n-{LINES[4]}\n"
    "+LIMIT = 50\n+RETRIES = 3\n*** End Patch"
)
CHANGE_NOTE = "may have changed"


def make_text_round(assistant_text, result_text):
    return [make_assistant_message(assistant_text), make_user_message(result_text)]


READ_ROUNDS = {
    "claude code": make_tool_round(
        f"{number_lines(LINES)}\n\n<system-reminder>\nBe careful.\n</system-reminder>\n",
        "Read",
        file_path=PATH,
    ),
    "opencode": make_tool_round(
        f"<path>{PATH}</path>\n<content>\n{number_lines(LINES, 1, '{}: {}')}\n\n(End of file)\n</content>",
        "read",
        filePath=PATH,
    ),
    "pi": make_tool_round(TEXT.replace("\n", "\r\n"), "read", path=PATH),
    "text editor": make_tool_round(number_lines(LINES, 1, "{:6}\t{}"), "editor", command="view", path=PATH),
    "cline": make_text_round("<read_file>", f"[read_file for '{PATH}'] Result:\n{TEXT}"),
    "mini-swe-agent": make_text_round(
        "```bash\ncd /app && cat src/orders.py\n```",
        f"<returncode>0</returncode>\n<output>\n{TEXT}</output>",
    ),
    "codex": make_shell_round("sed -n '1,200p' src/orders.py", TEXT),
    "numbered pipeline": make_shell_round(
        "nl -ba src/orders.py | head -99", number_lines(LINES, 1, "{:6}\t{}")
    ),
    "attachment": [make_user_message(f'<file name="{PATH}">\n{TEXT}\n</file>\nFix this.')],
    "write": make_tool_round("Created.", "Write", file_path=PATH, content=TEXT),
    "heredoc": make_shell_round(f"cat > src/orders.py <<'EOF'\n{TEXT}EOF"),
    "added file": make_tool_round(
        "Success.",
        "apply_patch",
        input=f"*** Begin Patch\n*** Add File: {PATH}\n{number_lines(LINES, 1, '+{1}')}\n*** End Patch",
    ),
}
EDIT_ROUNDS = {
    "claude code": make_edit_round(LINES[4], NEW_TEXT),
    "pi": make_tool_round("Replaced.", "edit", path=PATH, edits=[{"oldText": LINES[4], "newText": NEW_TEXT}]),
    "text editor": make_tool_round(
        "Edited.", "editor", command="str_replace", path=PATH, old_str=LINES[4], new_str=NEW_TEXT
    ),
    "patch": make_tool_round("Success.", "apply_patch", input=PATCH),
    "shell patch": make_shell_round(f"apply_patch <<'EOF'\n{PATCH}\nEOF"),
    "script": make_tool_round("Done.", "exec", input=f"await tools.apply_patch(`{PATCH}`);"),
    "cline": make_text_round(
        "<replace_in_file>",
        f"[replace_in_file for '{PATH}'] Result:\nSaved.\n"
        f'<final_file_content path="{PATH}">\n{join_lines(EDITED_LINES)}\n</final_file_content>',
    ),
}


@pytest.mark.parametrize("name", READ_ROUNDS)
def test_working_set_contains_file_from_read_or_write(name):
    assert parse_excerpts(compact_rounds(READ_ROUNDS[name])) == [
        (f"{PATH} (lines 1-30, complete file)", LINES)
    ]


@pytest.mark.parametrize("name", EDIT_ROUNDS)
def test_working_set_applies_edit(name):
    working_set = compact_rounds(make_read_round(LINES), EDIT_ROUNDS[name])
    assert parse_excerpts(working_set) == [(f"{PATH} (lines 1-31, complete file)", EDITED_LINES)]


def test_working_set_merges_overlapping_reads_and_renumbers_after_edit():
    working_set = compact_rounds(
        make_shell_round(
            "sed -n 1,6p src/orders.py && sed -n 21,30p src/orders.py", join_lines(LINES[:6] + LINES[20:])
        ),
        make_read_round(LINES[3:10], start=4, offset=4),
        EDIT_ROUNDS["claude code"],
    )
    assert parse_excerpts(working_set) == [
        (f"{PATH} (lines 1-11)", EDITED_LINES[:11]),
        (f"{PATH} (lines 22-31)", LINES[20:]),
    ]


@pytest.mark.parametrize(
    "change_round",
    [
        *map(
            make_shell_round, ["sed -i 's/1/2/' src/orders.py", "cd src && echo x >> orders.py", "rm -rf src"]
        ),
        *map(
            make_shell_round,
            ["git restore .", "cp /tmp/new.py src/orders.py", "perl -pi -e 's/1/2/' src/*.py"],
        ),
        make_tool_round("Inserted.", "editor", command="insert", path=PATH, insert_line=2, new_str="x = 1"),
        make_tool_round(
            "Done.", "apply_patch", input=f"*** Begin Patch\n*** Delete File: {PATH}\n*** End Patch"
        ),
    ],
)
def test_working_set_omits_file_after_change_with_unknown_result(change_round):
    assert LINES[0] not in compact_rounds(make_read_round(LINES), change_round)


@pytest.mark.parametrize(
    "change_round",
    [
        *map(
            make_shell_round,
            ["black .", "ruff check --fix", "python rewrite.py", "git stash", "git checkout main"],
        ),
        make_shell_round("git ls-files | xargs sed -i s/a/b/"),
        make_tool_round("Finished.", "Task", prompt="Rename the handlers."),
        make_edit_round("text that the known version lacks", "x = 1"),
        make_text_round(
            "Wait.", f"<system-reminder>\nNote: {PATH} was modified by a linter.\n</system-reminder>"
        ),
    ],
)
def test_working_set_marks_possibly_changed_file_until_next_read(change_round):
    assert CHANGE_NOTE in parse_excerpts(compact_rounds(make_read_round(LINES), change_round))[0][0]
    assert CHANGE_NOTE not in compact_rounds(make_read_round(LINES), change_round, make_read_round(LINES))


@pytest.mark.parametrize(
    "other_round",
    [
        *map(
            make_shell_round,
            ["pytest -q 2>&1 | tail", "git commit -am 'rm src/orders.py; x > y'", "grep -i x src/orders.py"],
        ),
        make_shell_round("cat src/orders.py", "cat: Permission denied", exit_code=1),
        make_tool_round("File unchanged since the last read.", "Read", file_path=PATH),
        make_tool_round(make_image_block(), "read_file", path="/app/logo.png"),
        make_tool_round("The user rejected this call.", "Write", file_path=PATH, content="x = 1"),
    ],
)
def test_working_set_keeps_file_after_call_that_changes_nothing(other_round):
    assert compact_rounds(make_read_round(LINES), other_round) == compact_rounds(make_read_round(LINES))


@pytest.mark.parametrize(
    "failed_round",
    [
        make_tool_round(
            "Could not find the exact text in errors.py.",
            "edit",
            path=PATH,
            oldText=LINES[0],
            newText="x = 1",
        ),
        make_tool_round(
            "Found 2 occurrences of the text.", "edit", path=PATH, oldText="return 1", newText="x = 1"
        ),
        make_tool_round(f"ENOENT: no such file, open '{PATH}'", "read", path=PATH),
    ],
)
def test_working_set_ignores_content_of_failed_call_without_error_flag(failed_round):
    assert [lines for _, lines in parse_excerpts(compact_rounds(make_read_round(LINES), failed_round))] == [
        LINES
    ]


def test_working_set_marks_files_when_relative_edit_matches_two_working_trees():
    rounds = make_read_round(LINES), make_read_round(LINES, "/copy/src/orders.py"), EDIT_ROUNDS["patch"]
    assert compact_rounds(*rounds).count(CHANGE_NOTE) == 2


def test_working_set_replaces_contradicted_lines_and_marks_other_lines():
    working_set = compact_rounds(make_read_round(LINES), make_read_round(["LIMIT = 50"], start=9, offset=9))
    assert parse_excerpts(working_set) == [
        (f"{PATH} (lines 9-9)", ["LIMIT = 50"]),
        (f"{PATH} (8 lines, may have changed since)", LINES[:8]),
        (f"{PATH} (21 lines, may have changed since)", LINES[9:]),
    ]


def test_working_set_splits_truncated_output_at_notice():
    output = join_lines([*LINES[:10], "def hand…400 tokens truncated…turn 20", *LINES[20:]])
    excerpts = parse_excerpts(compact_rounds(make_shell_round("cat src/orders.py", output)))
    assert excerpts == [(f"{PATH} (lines 1-9)", LINES[:9]), (f"{PATH} (9 lines)", LINES[21:])]


def test_working_set_labels_ambiguous_output_with_all_its_files_and_applies_edit():
    read_round = make_shell_round("test -f a.py && cat a.py && cat src/orders.py", f"import os\n{TEXT}")
    excerpts = parse_excerpts(compact_rounds(read_round, EDIT_ROUNDS["patch"]))
    assert excerpts == [(f"/app/a.py + {PATH} (32 lines)", ["import os", *EDITED_LINES])]
    assert not compact_rounds(read_round, make_shell_round("rm a.py"))


def test_working_set_keeps_files_with_same_name_separate():
    other_lines = make_source(name="refunds")
    working_set = compact_rounds(make_read_round(LINES), make_read_round(other_lines, "/app/tests/orders.py"))
    assert sorted(lines for _, lines in parse_excerpts(working_set)) == [LINES, other_lines]


def run_random_call(rng, path):
    """Read or change the file at `path` at random, and return the tool round."""
    lines = path.read_text().splitlines()
    start = rng.randrange(len(lines))
    end = min(start + rng.choice([1, 3, 25]), len(lines))
    new_lines = [f"value_{rng.randrange(10**9)} = compute()" for _ in range(rng.randint(1, 4))]
    old_text = "\n".join(lines[start : min(end, start + 3)])
    action = rng.choices(["read", "shell", "edit", "replace all"], [3, 3, 5, 1])[0]
    if action == "edit" and old_text.strip() and path.read_text().count(old_text) == 1:
        path.write_text(path.read_text().replace(old_text, "\n".join(new_lines)))
        return make_edit_round(old_text, "\n".join(new_lines), str(path))
    if action == "replace all":
        new_text = rng.choice(["compute(1,", "compute(\n"])
        path.write_text(path.read_text().replace("compute(", new_text))
        return make_edit_round("compute(", new_text, str(path), replace_all=True)
    if action != "shell":
        return make_read_round(lines[start:end], str(path), start + 1, offset=start + 1)
    commands = [f"sed -n '{start + 1},{end + 9}p' {path}", f"head -n {end} {path}", f"tail -n 9 {path}"]
    command = rng.choices([*commands, f"nl -ba {path} | sed -n '{start + 1},{end}p'"], [3, 1, 1, 2])[0]
    return make_shell_round(command, subprocess.check_output(command, shell=True, text=True))


@pytest.mark.parametrize("seed", range(40))
def test_working_set_matches_real_file_after_random_calls(seed, tmp_path):
    rng = random.Random(seed)
    path = tmp_path / "orders.py"
    path.write_text(
        join_lines(line for source in make_source(60) for line in (source, *rng.choice([[], [""], ["}"]])))
    )
    excerpts = parse_excerpts(compact_rounds(*(run_random_call(rng, path) for _ in range(14))))
    actual_lines = path.read_text().splitlines()
    assert excerpts
    for header, lines in excerpts:
        assert "\n".join(lines) in path.read_text()
        if numbers := re.search(r"lines (\d+)-(\d+)", header):
            assert lines == actual_lines[int(numbers[1]) - 1 : int(numbers[2])]
        assert "complete" not in header or lines == actual_lines
