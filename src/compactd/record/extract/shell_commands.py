"""Parses shell commands to determine their purpose and the files that they read and write."""

import re
from functools import lru_cache
from typing import NamedTuple

from compactd.record.models.facts import CallPurpose
from compactd.record.text.sentences import truncate_line

HEREDOC = re.compile(r"<<-? ?(['\"]?)(\w{1,40})\1([^\n]*)\n(?s:.*?)(?:\n\s{0,20}\2\b|\Z)")
_HEREDOC_MESSAGE = re.compile(
    r""""\$\(cat << ?['"]?(\w{1,40})['"]?\n(.*+)(?s:.*?)(?:\n\s{0,20}\1\s*\)"|\Z)"""
)
_STRING = r"""'[^']*'|"(?:[^"\\]|\\.)*+\""""
_NESTED_COMMAND = re.compile(
    rf"(?:\b(?:ba|z|da)?sh(?: -\w+){{0,3}} -\w*c|--run|--command|\bssh(?: [^\s'\"]+){{1,5}}) ({_STRING})"
)
_LEADING_CD = re.compile(r"^\s*cd \S+ *(?:&&|;)\s*")
_OUTPUT_HANDLING = re.compile(r" ?2>(?:&1|/dev/null)| ?\| *(?:head|tail)(?: -?[\w-]+){0,2} *$")
_CONTROL_OPERATOR = re.compile(r"(&&|\|\||[;|\n]|(?<= )&(?!>))")
_READ_ONLY_COMMAND = re.compile(
    r"(?:do |then )?(?:/usr/bin/|/bin/)?(?:while read|if \[|python3? -m json\.tool|do$|then$|\w+=\S*$"
    r"|cat|ls|ll|nl|head|tail|less|e?grep|rg|find|fd|wc|pwd|echo|printf|tree|stat|file|which|sort|uniq|cut"
    r"|awk|jq|cd|diff|du|true|test|\[|sleep|date|ps|md5\w*|xargs|for|done|fi|tee|journalctl|sed(?! -i)"
    r"|\S+ logs?|git (?:-C \S+ |--no-pager )?(?:status|diff|log|show|grep|blame|branch|remote|rev-parse"
    r"|merge-base|worktree list|ls-\w+|fetch|add)|gh \w+ (?:view|list|diff|watch)|gh api(?!.* -[XfF])|mkdir"
    r"|\w+=\$\(.*|\S+ --(?:version|help))(?:\s|$)"
)
_CHANGE_COMMAND = re.compile(
    r"\bgit (?:-[Cc] \S+ )*(?:commit|push|merge|rebase|reset|revert|tag(?! -l| --list)|checkout|switch|stash"
    r"|restore|worktree add|cherry-pick)(?!\S)|\bgh \w+ (?:create|merge|close|edit)\b"
    r"|(?<!\S)(?:install|uninstall|deploy|publish|migrate|apply)(?!\S)"
)
# Matches a test runner or linter, a build tool's check task, or a test script.
_CHECK_COMMAND = re.compile(
    r"(?<![^\s/])(?:py\.?test|unittest|jest|vitest|mocha|rspec|phpunit|ctest|tox|nox|tsc|mypy|pyright|ruff"
    r"|flake8|[\w-]{2,12}lint|shellcheck|biome|rubocop|make$)(?!\S)"
    r"|(?<![^\s/])(?:go|cargo|npm|pnpm|yarn|bun|deno|make|mise|just|task|dotnet|mvnw?|gradlew?|swift|mix|rake"
    r"|rails|nix|bazel|docker|turbo|nx|playwright|manage\.py)(?: \S+){0,3}? "
    r"(?:tests?|lint|build|check|typecheck|vet|clippy|verify)(?::\S+)?(?!\S)"
    r"|(?:^|\b(?:python3?|node|bash|sh) | (?=bin/))"
    r"(?:\S{0,200}[/_-])?(?:run)?tests?(?:[_-][\w-]*)?(?:\.\w+)?(?!\S)"
)
_NON_CHECK_COMMAND = re.compile(
    r"(?:rm|git|gh|sed|mkdir|cp|mv|touch|chmod|pkill|man|\S+ (?:add|pull|remove|show)) "
)
_FILE = r"[\w./~@-]{0,200}\w\.[A-Za-z]\w{0,5}(?![\w./])"
_REDIRECT_TARGET = re.compile(rf"(?:(?<![-=<>2])>>? ?|\btee (?:-a )?)({_FILE})")
_EDIT_COMMAND = re.compile(
    r"(?P<deleted>(?:git )?rm (?!--cached))|(?P<moved>(?:git )?mv )"
    r"|(?P<reverted>git (?:checkout|restore) (?!-[bB]|--staged|--ours|--theirs))"
    r"|(?:sed|perl)(?: -\w+)* (?:-\w*i|--in-place)|patch [^<-]"
)
_PATCHED_FILE = re.compile(rf"^patching file '?({_FILE})", re.MULTILINE)
_TEMPORARY_PATH = re.compile(r"^/tmp/|\.(?:orig|rej|bak|tmp|log)$")
_IGNORED_ARGUMENT = re.compile(
    r"-+[vqsx]+|--(?:verbose|quiet|tb\S*)|-count=1|uv|run|python3?|-m|npx|\./\.\.\.|\.|\w+=\S*"
)
_PATH_PREFIX = re.compile(r"^(?:/.*/(?=[^/]+/[^/]+$)|\./(?=\w))")

_MAX_COMMAND_CHARS = 160
_MAX_CD_CHARS = 200
_CHECK_SCAN_CHARS = 500
_PATCH_SCAN_CHARS = 5000


class Subcommand(NamedTuple):
    """A simple command without its quoted strings, and the control operator that follows it."""

    text: str
    purpose: CallPurpose
    operator: str


def strip_heredocs(command: str) -> str:
    """Remove the heredoc bodies from `command`, retaining the first line of a `"$(cat <<EOF)"` argument."""
    if "<<" not in command:
        return command
    command = _HEREDOC_MESSAGE.sub(lambda match: '"' + match[2].replace('"', "'") + '"', command)
    return HEREDOC.sub(r"<<\2\3 …", command)


def format_command(command: str, has_commit_output: bool = False) -> str:
    """Format `command` as one line for the record, without its stderr redirection and output filters."""
    # The `cd` is kept for a change, such as a push or a reset, because its directory matters.
    leading_cd = _LEADING_CD.match(command)
    text = _OUTPUT_HANDLING.sub("", _LEADING_CD.sub("", command)).strip().replace("\\\n", " ")
    text = re.sub(r"git add [^&;\n]{9,2000}+(?=&& git commit)", "git add … ", text)
    if has_commit_output:
        # The commit's output repeats its message.
        text = re.sub(rf"(?<= commit)([^\n&;'\"]{{0,60}}) -(a?)m (?:{_STRING})", r"\1 -\2m …", text)
    line = truncate_line(text.replace("\n", " " if " -c " in text else "; "), _MAX_COMMAND_CHARS)
    return (
        f"{truncate_line(leading_cd[0], _MAX_CD_CHARS)} {line}"
        if leading_cd and _CHANGE_COMMAND.search(command)
        else line
    )


@lru_cache(maxsize=256)
def split_command(command: str) -> list[Subcommand]:
    """Split `command` at its control operators, including any command nested in `sh -c` or `ssh`."""
    script = _NESTED_COMMAND.sub(lambda match: f"&& {match[1][1:-1]}", command.replace("\\\n", " "))
    script = re.sub(_STRING, _unquote_path, script)
    parts = [*_CONTROL_OPERATOR.split(script.strip()), ""]
    texts = (part.strip("() \t") for part in parts[::2])
    return [
        Subcommand(text, _classify_subcommand(text), operator)
        for text, operator in zip(texts, parts[1::2], strict=True)
        if text and text[0] != "#"
    ]


def _unquote_path(quoted_string: re.Match[str]) -> str:
    """Return the content of `quoted_string` if it is a file path, otherwise empty quotes."""
    content = quoted_string[0][1:-1]
    return content if re.fullmatch(_FILE, content) else "''"


def _classify_subcommand(text: str) -> CallPurpose:
    if _READ_ONLY_COMMAND.match(text):
        return CallPurpose.READ_ONLY
    if _CHANGE_COMMAND.search(text):
        return CallPurpose.CHANGE
    if not _NON_CHECK_COMMAND.match(text) and _CHECK_COMMAND.search(text[:_CHECK_SCAN_CHARS]):
        return CallPurpose.CHECK
    return CallPurpose.OTHER


@lru_cache(maxsize=256)
def classify_command(command: str) -> CallPurpose:
    """Return the highest-ranked `CallPurpose` among the subcommands of `command`."""
    purposes = {purpose for _, purpose, _ in split_command(command)}
    return next((purpose for purpose in reversed(CallPurpose) if purpose in purposes), CallPurpose.READ_ONLY)


def find_command_targets(command: str) -> list[frozenset[str]]:
    """Return the normalized argument set of each subcommand that has the same purpose as `command`."""
    main_purpose = classify_command(command)
    word_lists = (
        subcommand.split() for subcommand, purpose, _ in split_command(command) if purpose is main_purpose
    )
    target_sets = (
        {
            _PATH_PREFIX.sub("", word).rstrip("/")
            for word in subcommand
            if not _IGNORED_ARGUMENT.fullmatch(word)
        }
        for subcommand in word_lists
    )
    return [frozenset(subcommand) for subcommand in target_sets if subcommand]


def find_changed_files(command: str, has_failed: bool, output: str) -> dict[str, str]:
    """Map each file that `command` changed to a status such as "deleted", or to ""."""
    subcommands = [subcommand for subcommand, _, _ in split_command(command)]
    if has_failed:
        # After a failure, only a leading here-document is certain to have been written.
        subcommands = [subcommand for subcommand in subcommands[:1] if "<<" in subcommand]
    # A patch with a failed hunk still applies its other hunks.
    statuses = dict.fromkeys(
        _PATCHED_FILE.findall(output[:_PATCH_SCAN_CHARS]) if "patch " in command else [], ""
    )
    for subcommand in subcommands:
        if ">" in subcommand or "tee " in subcommand:
            statuses.update(dict.fromkeys(_REDIRECT_TARGET.findall(subcommand), ""))
        if edit := _EDIT_COMMAND.match(subcommand):
            paths = [word for word in subcommand.split() if re.fullmatch(_FILE, word)]
            statuses.update(
                dict.fromkeys(paths[:1] if subcommand.startswith("patch") else paths, edit.lastgroup or "")
            )
            if edit["moved"] and paths and subcommand.endswith(paths[-1]):
                statuses[paths[-1]] = ""
    return {path: status for path, status in statuses.items() if not _TEMPORARY_PATH.search(path)}


def find_read_files(command: str) -> list[str]:
    """Return the paths of the files that `command` prints."""
    subcommands = (
        subcommand
        for subcommand, _, _ in split_command(command)
        if subcommand.startswith(("cat ", "sed -n", "nl ", "head ", "tail "))
    )
    return [
        word
        for subcommand in subcommands
        for word in subcommand.split()
        if re.fullmatch(_FILE, word) and ">" not in subcommand
    ]
