"""The `compactd check` command."""

from collections.abc import Iterator

import typer

from compactd.checks import findings
from compactd.cli.arguments import AsJson, Betas, File, load_conversation
from compactd.cli.console import StyledLine, print_lines, write_output
from compactd.history.betas import parse_betas
from compactd.history.messages import format_json
from compactd.history.schema_validation import Problem
from compactd.inspector import format_count
from compactd.runtime.keys import load_signer


def check_file(file: File, beta: Betas = None, as_json: AsJson = False) -> None:
    """Validate a conversation for the next request.

    Reports every problem that would make the request fail or lose state. Exits with code 0 if the file is
    valid, 1 if it has problems and 2 if it cannot be read.
    """
    conversation = load_conversation(file)
    report = findings.check_conversation(conversation, load_signer(), parse_betas(beta or ()))
    if as_json:
        result = {
            "ok": not report.problems,
            "format": conversation.kind,
            "problems": list(map(findings.serialize_problem, report.problems)),
            "not_checked": list(map(findings.serialize_problem, report.not_checked)),
            "verified": report.verified,
            "notes": conversation.notes,
        }
        write_output(format_json(result))
    else:
        print_lines(_render_report(report, conversation.kind))
    raise typer.Exit(1 if report.problems else 0)


def _render_report(report: findings.CheckReport, file_format: str) -> Iterator[StyledLine]:
    for problem in report.problems:
        yield from _render_problem("Problem", "red", problem)
    if any(problem.rule == findings.MISPLACED_BLOCK_RULE for problem in report.problems):
        yield [("`compactd fix --summarized N` also drops the N messages that the block summarizes.", "dim")]
        yield []
    for skipped_check in report.not_checked:
        yield from _render_problem("Not checked", "yellow", skipped_check)
    for path in report.verified:
        yield [("Verified", "bold green"), f"  the signature of {path or 'the block'}"]
        yield []
    problem_count = len(report.problems)
    status_text = format_count(problem_count, "problem") if problem_count else "No problems"
    yield [(f"{status_text} ({file_format}).", "bold red" if problem_count else "bold green")]


def _render_problem(label: str, color: str, problem: Problem) -> Iterator[StyledLine]:
    code = f"  [{problem.code}]" if problem.code else ""
    yield [(label, f"bold {color}"), (f"  {problem.path}", "bold"), (code, color)]
    yield ["  ", findings.serialize_problem(problem)["message"]]
    if problem.fix:
        yield [("  Fix: ", "dim"), problem.fix]
    yield []
