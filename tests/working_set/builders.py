"""Builds tool rounds in each agent's format, and extracts the working set that `Compactor` returns."""

import re

import compactd
from tests.support.messages import make_dialogue, make_tool_round, make_user_message

TITLE = "# Working set"
PATH = "/app/src/orders.py"


def make_source(line_count=30, name="orders"):
    return [f"def handle_{name}_{number}(request): return {number}" for number in range(1, line_count + 1)]


def join_lines(lines):
    return "".join(f"{line}\n" for line in lines)


def number_lines(lines, start=1, template="{:6}→{}"):
    return "\n".join(template.format(number, line) for number, line in enumerate(lines, start))


def make_read_round(lines, path=PATH, start=1, **arguments):
    return make_tool_round(number_lines(lines, start), "Read", file_path=path, **arguments)


def make_edit_round(old_text, new_text, path=PATH, **arguments):
    return make_tool_round(
        "Updated.", "Edit", file_path=path, old_string=old_text, new_string=new_text, **arguments
    )


def make_shell_round(command, output="", exit_code=0):
    header = f"Chunk ID: a1\nWall time: 0.1 seconds\nProcess exited with code {exit_code}\nOutput:\n"
    return make_tool_round(header + output, "exec_command", cmd=command, workdir="/app")


def make_history(*rounds):
    """Return a history in which `rounds` are followed by enough dialogue to be summarized."""
    messages = [message for tool_round in rounds for message in tool_round]
    return [make_user_message("Fix the orders."), *messages, *make_dialogue(22, 1000)[1:]]


def find_working_set(message):
    return next((block["text"] for block in message["content"] if TITLE in block["text"][:50]), "")


def compact_rounds(*rounds, **options):
    """Return the working set after a compaction of `rounds`."""
    result = compactd.Compactor(**{"trigger": 20_000, **options}).process(make_history(*rounds))
    return find_working_set(result.messages[0])


def parse_excerpts(working_set):
    """Return `(header, lines)` for each excerpt of `working_set`."""
    _, *parts = re.split(r"\n==> (.*) <==\n", working_set.removesuffix("\n</tool_result>"))
    return [(header, text.split("\n")) for header, text in zip(parts[::2], parts[1::2], strict=True)]
