"""Parses the output of a shell command into its outcome and the lines that report it."""

import re
from itertools import takewhile

from compactd.record.extract.shell_commands import classify_command, split_command
from compactd.record.models.facts import CallOutcome, CallPurpose
from compactd.record.text.sentences import truncate_line

_EXIT_CODE = re.compile(r"(?:exit(?:ed with)?[ _](?:code|status)|return[_ ]?code)\W{0,3}?(-?\d+)", re.I)
_RUNNING = re.compile(
    r"(?:(?:Process|Script) running with|running in (?:the )?background)(?:[ a-z]* ID:? (\w{1,40}))?"
    r"|<status>running"
)
_TERMINATED = re.compile(
    r"^.{0,60}(?:(?:command|process|script|execution) (?:was |has )?(?:timed out|killed|terminated|aborted"
    r"|interrupted|cancell?ed)|timed out after|exceed\w+ (?:the )?time).*"
    r"|^(?:killed|terminated|\^c|aborted)\b.*",
    re.IGNORECASE | re.MULTILINE,
)
# Ordered from the most specific pattern to the least specific.
_FAILURE_PATTERNS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"\n(?:FAILED|ERROR) \S+::.*",
        r"\n(?:E +)?[\w.]{0,80}(?:Error|Exception): .*(?!(?s:.*)\n[\w.]{0,80}(?:Error|Exception): )",
        r"\n(?:\S{1,200}\.\w{1,4}(?::\d+:\d+: (?!warn|note)|\S{0,12} (?:- )?error\b)"
        r"| ?! \[(?:remote )?rejected).*",
        r"\n {0,8}(?:--- FAIL|\(fail\)|FAIL(?:ED|URE)?\b.{0,9}\w|(?:fatal|panic|error(?:\[\w+\])?): "
        r"|CONFLICT ).*",
        r"\n(?:[^\n]{0,40}[ ,=(])?[1-9]\d* (?:failed|failing|failures?\b|fail$|(?:errors?|exceptions?)\b).*",
        r"\n(?:npm (?:ERR!|error)|make.{0,4}: \*\*\*|Traceback \(most|Segmentation fault|BUILD FAIL"
        r"|.{0,80}(?:command not found|No module named|ERROR task failed|Tests Failed)).*",
        r"\n {0,8}FAIL(?:ED|URE)?\b.*",
    )
]
_GENERIC_FAILURE = re.compile(
    r".{0,11}$|FAIL(?:ED|URE)?\b(?!.*::)|[\W\d]*\d (?:failed|failing)|.*ERROR task failed"
)
# Go prints a test's messages under its name, or above it in a verbose run.
_GO_MESSAGE = re.compile(r" *(\w{1,100}_test\.go:\d+: .*)")
_ERROR_KEYWORD = re.compile(r"error\b|failed\b|not found|no such|denied|cannot|undefined", re.IGNORECASE)
_STATUS_KEYWORD = re.compile(
    r"[✓✅]|\b(?:success|complete|done|pass|fail|created|updated|installed|wrote)", re.I
)
_MAX_STATUS_LINE_CHARS = 160
_SUCCESS = re.compile(
    r"\b[1-9]\d* (?:tests? )?(?:passed|passing|pass\b)(?:, \d+ \w+)*(?: in [\d.]+s)?|^Ran \d+ tests?.*\s+OK\b"
    r"|^(?:ok(?=\s+\S)|PASS$|OK\b|Success\b.*|All checks passed|0 issues|BUILD SUCCESS\w*)"
    r"|\b0 (?:failures|errors)",
    re.MULTILINE,
)
_FAILED_TEST = re.compile(
    r"^(?:(?:--- FAIL: |FAILED \S{1,300}::)(\w{1,100})|\(fail\) (?:.{1,200} > )?([^\[\n;]{1,80}))",
    re.MULTILINE,
)
_FAILURE_COUNT = re.compile(r"\b(?:\d+ passed, )?[1-9]\d* fail(?:ed|$)(?:, \d+ passed)?", re.MULTILINE)
_BRANCH = re.compile(
    r"^(?:On branch (\S+)$|Switched to (?:a new )?branch '(\S+)'|\[(\S{1,100}) [0-9a-f]{7,12}\] "
    r"|.{0,40}Successfully rebased and updated refs/heads/(\S+)\.$)",
    re.MULTILINE,
)
OTHER_FAILURES_PREFIX = "; also "
COMMIT_LINE = re.compile(r"^\[[^\]\n]{1,100} [0-9a-f]{7,12}\].*", re.MULTILINE)
_CHANGE_CONFIRMATION = re.compile(
    r"^(?:https://\S{1,200}/\d+$|[ *+]{1,4}(?:\[new \w+\]|\w{7,12}\.\.+\w{7,12}) .*"
    r"|(?:Switched to|Successfully) .*|Everything up-to-date)",
    re.MULTILINE,
)
_HEADER = re.compile(r"(?:[A-Z][^\n]{0,60}\n){1,6}Output:\n|Exit code:? \d+")
# Each pattern starts with a literal character, so separate passes are faster than one alternation.
_WRAPPER_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"<(?:(?:returncode|timestamp|status|exit_code)>.*"
        r"|/?(?:tool_use_error|(?:persisted-)?output(?:_head|_tail)?|error|stdout|stderr)>)",
        r"\x1b\[[0-9;]*[mK]",
        r"Shell cwd was reset to .*",
    )
]

# The number of characters that are searched at the start or the end of the output.
_EXIT_CODE_HEAD_CHARS = 160
_EXIT_CODE_TAIL_CHARS = 60
_RUNNING_HEAD_CHARS = 200
_PATCH_HEAD_CHARS = 200
_TERMINATED_HEAD_CHARS = 100
_TERMINATED_TAIL_CHARS = 200
_BRANCH_HEAD_CHARS = 2000
_TEST_COUNT_TAIL_CHARS = 1500

_MAX_EXIT_CODE_DIGITS = 9
_MAX_LISTED_TESTS = 3
_MAX_SUCCESS_CHARS = 120
_MAX_ERROR_LINE_CHARS = 200
_MAX_CONFIRMATION_CHARS = 300
_MAX_FAILURE_REPORT_CHARS = 400


def parse_exit_code(output: str) -> int | None:
    """Return the exit code that an agent CLI reported at the start or the end of `output`, if any."""
    match = _EXIT_CODE.search(output[:_EXIT_CODE_HEAD_CHARS]) or _EXIT_CODE.search(
        output[-_EXIT_CODE_TAIL_CHARS:]
    )
    return int(match[1][:_MAX_EXIT_CODE_DIGITS]) if match else None


def has_patch_failure(output: str) -> bool:
    """Return whether the `output` of a patch call reports that the patch was not applied."""
    return bool(parse_exit_code(output)) or "verification failed" in output[:_PATCH_HEAD_CHARS]


def strip_output_wrappers(output: str) -> str:
    """Remove the headers, tags and color codes that agent CLIs add to `output`."""
    text = output.replace("\r\n", "\n").replace("\r", "\n")
    if header := _HEADER.match(text):
        text = text[header.end() :]
    for pattern in _WRAPPER_PATTERNS:
        text = pattern.sub("", text)
    return text.strip()


def _find_failure_line(text: str) -> str:
    return next((match[0] for pattern in _FAILURE_PATTERNS if (match := pattern.search("\n" + text))), "")


def find_error_line(text: str) -> str:
    """Return the line of `text` that matches the most specific failure pattern, or a fallback line."""
    lines = text.split("\n")
    # A command that rejects its arguments prints the cause before its usage text.
    error_lines = text.partition("\nUsage:")[0].rstrip().split("\n")
    line = _find_failure_line(text).removeprefix("\n") or next(
        filter(_ERROR_KEYWORD.search, error_lines), error_lines[-1]
    )
    if line.lstrip().startswith("--- FAIL") and line in lines:
        index = lines.index(line)
        indented_lines = takewhile(lambda other: other.startswith(" "), lines[index + 1 :])
        messages = [
            match[1]
            for other in (*lines[:index][-1:], *indented_lines)
            if (match := _GO_MESSAGE.match(other))
        ]
        line = " ".join([line, *messages[-1:]])
    return truncate_line(line.strip("= "), _MAX_ERROR_LINE_CHARS)


def find_failed_tests(text: str) -> list[str]:
    """Return the names of the tests that `text` reports as failed."""
    return list(dict.fromkeys("".join(groups).strip() for groups in _FAILED_TEST.findall(text)))


def format_failure_report(text: str) -> str:
    """Return the error line of `text`, the names of other failed tests, and the failure count."""
    report = line = find_error_line(text)
    if names := [name for name in find_failed_tests(text) if name not in line]:
        report += OTHER_FAILURES_PREFIX + ", ".join(names[:_MAX_LISTED_TESTS])
        if len(names) > _MAX_LISTED_TESTS:
            report += ", …"
    failure_counts = _FAILURE_COUNT.findall(text[-_TEST_COUNT_TAIL_CHARS:])
    if failure_counts and failure_counts[-1] not in f"1 failed {line}":
        report += f"; {failure_counts[-1]}"
    return report


def parse_branch(command: str, output: str) -> str:
    """Return the current branch according to the `output` of a git `command`, or ""."""
    text = strip_output_wrappers(output[:_BRANCH_HEAD_CHARS])
    if command.strip() in ("git branch --show-current", "git rev-parse --abbrev-ref HEAD"):
        return text if len(text.split()) == 1 else ""
    matches = _BRANCH.findall(text)
    return next(filter(None, matches[-1]), "") if matches else ""


def is_generic_failure(line: str) -> bool:
    """Return whether `line` reports a failure without a test name or a cause."""
    return _GENERIC_FAILURE.match(line) is not None


def _find_status_line(text: str) -> str:
    """Return `text` if shorter than `_MAX_STATUS_LINE_CHARS`, otherwise its error or status line, or ""."""
    if len(text) < _MAX_STATUS_LINE_CHARS:
        return truncate_line(text, _MAX_STATUS_LINE_CHARS)
    if "Traceback (most recent call last)" in text:
        return find_error_line(text)
    last_line = text.rpartition("\n")[2]
    return (
        truncate_line(last_line, _MAX_STATUS_LINE_CHARS)
        if _ERROR_KEYWORD.search(last_line) or _STATUS_KEYWORD.search(last_line)
        else ""
    )


def parse_command_outcome(command: str, output: str, is_error: bool | None) -> tuple[CallOutcome, str]:
    """Return the outcome of `command` and the line that reports it. `is_error` is `None` if unknown."""
    if running := _RUNNING.search(output[:_RUNNING_HEAD_CHARS]):
        return CallOutcome.UNANSWERED, f"still running as job {running[1]}" if running[1] else "still running"
    purpose = classify_command(command)
    exit_status = parse_exit_code(output)
    text = strip_output_wrappers(output)
    subcommands = split_command(command)
    confirmations = []
    if any(subcommand.purpose is CallPurpose.CHANGE for subcommand in subcommands):
        confirmations = COMMIT_LINE.findall(text)[-1:] + _CHANGE_CONFIRMATION.findall(text)[-2:]

    text_ends = f"{text[:_TERMINATED_HEAD_CHARS]}\n{text[-_TERMINATED_TAIL_CHARS:]}"
    if exit_status != 0 and (termination := _TERMINATED.search(text_ends)):
        return CallOutcome.FAILED, truncate_line(termination[0], _MAX_ERROR_LINE_CHARS)
    should_scan_output = purpose is not CallPurpose.OTHER and not confirmations
    if is_error or exit_status or (should_scan_output and _find_failure_line(text)):
        report = "; ".join([*confirmations[:1], format_failure_report(text)])
        return CallOutcome.FAILED, truncate_line(report, _MAX_FAILURE_REPORT_CHARS)
    if confirmations:
        unconfirmed_text = text if purpose is CallPurpose.CHECK else text.rpartition(confirmations[-1])[2]
        failure = _find_failure_line(unconfirmed_text)
        detail = truncate_line("; ".join(filter(None, [*confirmations, failure])), _MAX_CONFIRMATION_CHARS)
        if failure:
            return CallOutcome.FAILED, detail
        if purpose is CallPurpose.CHANGE or COMMIT_LINE.match(detail):
            return CallOutcome.DONE, detail
    if purpose is CallPurpose.CHECK and (success_lines := _SUCCESS.findall(text[-_TEST_COUNT_TAIL_CHARS:])):
        return CallOutcome.PASSED, truncate_line(success_lines[-1], _MAX_SUCCESS_CHARS)

    # The exit code only reflects the main subcommand if all later ones are chained with `&&`.
    main_index = next(index for index, subcommand in enumerate(subcommands) if subcommand.purpose is purpose)
    is_exit_code_masked = any(
        subcommand.operator not in ("&&", "") for subcommand in subcommands[main_index:]
    )
    is_success_reported = exit_status == 0 or is_error is False or not text
    status_line = _find_status_line(text)
    if is_exit_code_masked or _ERROR_KEYWORD.search(status_line) or not is_success_reported:
        return CallOutcome.RAN, status_line if text else "no output"
    return (CallOutcome.PASSED, "") if purpose is CallPurpose.CHECK else (CallOutcome.DONE, status_line)
