"""Parses a shell command and its output into the files that it printed, wrote or may have changed."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from compactd.record.extract.command_results import parse_exit_code
from compactd.record.extract.parsed_calls import ToolCall
from compactd.record.extract.shell_commands import HEREDOC, classify_command
from compactd.record.models.facts import CallOutcome, CallPurpose
from compactd.working_set import listings
from compactd.working_set.operations import (
    PATH_SEPARATOR,
    Invalidate,
    Operation,
    PossibleChange,
    Read,
    split_lines,
)

_QUOTED = r"""'([^']*)'|"((?:[^"\\]|\\.)*+)"|\\(.)"""
_QUOTED_PATTERN = re.compile(_QUOTED, re.DOTALL)
_TOKEN = re.compile(
    rf"(?P<separator>&&|\|\||[;\n()]|&(?!>))|(?P<pipe>\|)|(?P<duplicate>\d?>&\d)|(?P<redirect>[\d&]?>>?)"
    rf"""|(?P<input><+-?)|(?P<word>(?:{_QUOTED}|[^\s'"\\;|&<>()])++)""",
    re.DOTALL,
)
# The header of Codex, and the tags of mini-swe-agent. Both leave the output between them unchanged.
_OUTPUT_WRAPPER = re.compile(
    r"\A(?:(?:[A-Z][^\n]{0,60}\n){1,6}Output:\n(?:(?:Warning: truncated|Total output lines)[^\n]*\n\n?)*"
    r"|<returncode>\d+</returncode>\n<output>\n)"
)
_SED_RANGE = re.compile(r"-n (\d{1,8})(?:,(\d{1,8}))?p")
_LINE_COUNT = re.compile(r"(?:-n ?|-)(\d{1,8})")
# These commands change or delete each path that they name.
_FILE_COMMAND = re.compile(
    r"(?:git )?(?:rm|mv)\b|(?:tee|truncate|unlink|patch)\b|git (?:checkout|restore)\b(?! --staged)"
    r"|(?:sed|perl|ruby)\b.* (?:-[a-zA-Z]{0,3}i|--in-place)"
)
_INDIRECT_COMMAND = re.compile(r"\bxargs (?!(?:-\S+ )*(?:e?grep|rg|cat|wc|ls)\b)| -(?:exec|delete)\b")
# Of all git and gh commands, only these change files.
_WORKING_TREE_COMMAND = re.compile(
    r"(?:git (?:-[Cc] \S+ |--\S+ )*|gh pr )(?:checkout|switch|restore|reset|stash|pull|merge|rebase"
    r"|cherry-pick|revert|apply|am|clean|bisect|submodule|mv|rm)(?: |$)"
)
_REWRITE_OPTION = re.compile(r" (?:--fix|--write|--update|-w\b|-u\b|format\b|fmt\b)")
_SILENT_PROGRAMS = frozenset({"test", "[", "true", "set", "export", "sleep"})
_OUTPUT_HEAD_CHARS = 500
_MAX_COMMAND_CHARS = 20_000
_MAX_LISTINGS = 20


@dataclass(slots=True)
class _SimpleCommand:
    words: list[str] = field(default_factory=list)
    output_paths: list[str] = field(default_factory=list)
    is_append: bool = False
    has_input: bool = False


class _Listing(NamedTuple):
    """The lines that a pipeline prints. `path` is empty for `echo`, and `line_count` None for all."""

    path: str
    start: int | None = 1
    line_count: int | None = None
    is_numbered: bool = False


def parse_shell_call(call: ToolCall) -> Iterator[Operation]:
    """Yield the operations of `call.command`. Their paths are relative to the call's working directory."""
    has_failed = call.outcome is not CallOutcome.DONE or bool(parse_exit_code(call.output))
    heredocs = list(HEREDOC.finditer(call.command))
    script = HEREDOC.sub(r"<<\2\3", call.command).replace("\\\n", " ")
    if len(script) > _MAX_COMMAND_CHARS:
        yield PossibleChange()
        return
    directory = ""
    listings_or_unknown: list[_Listing | None] = []
    for pipeline in _split_pipelines(script):
        words = pipeline[0].words
        if words[:1] == ["cd"]:
            directory = posixpath.join(directory, *words[1:2])
            continue
        for command in pipeline:
            yield from _find_changes(command, directory, call.output)
        if len(heredocs) == 1 and not has_failed:
            yield from _parse_heredoc_write(pipeline, heredocs[0], directory)
        if not _SILENT_PROGRAMS.intersection(words[:1]):
            listings_or_unknown.append(_parse_listing(pipeline, directory))
    known_listings = [listing for listing in listings_or_unknown if listing]
    is_listing = len(known_listings) == len(listings_or_unknown) <= _MAX_LISTINGS
    if is_listing and any(listing.path for listing in known_listings) and not has_failed:
        yield from _split_output(known_listings, call.output)


def _split_pipelines(script: str) -> list[list[_SimpleCommand]]:
    pipelines = [[_SimpleCommand()]]
    previous_kind = None
    for token in _TOKEN.finditer(script):
        command, kind = pipelines[-1][-1], token.lastgroup
        if kind == "separator":
            pipelines.append([_SimpleCommand()])
        elif kind == "pipe":
            pipelines[-1].append(_SimpleCommand())
        elif kind == "word" and previous_kind != "input":
            word = _QUOTED_PATTERN.sub(r"\1\2\3", token[0])
            if previous_kind != "redirect":
                command.words.append(word)
            elif word != "/dev/null":
                command.output_paths.append(word)
        command.is_append |= kind == "redirect" and token[0].endswith(">>")
        command.has_input |= kind == "input"
        previous_kind = kind
    return [pipeline for pipeline in pipelines if pipeline[0].words or pipeline[0].output_paths]


def _find_changes(command: _SimpleCommand, directory: str, output: str) -> Iterator[Operation]:
    """Yield the files that `command` changed, and a `PossibleChange` unless it can change no others."""
    text = " ".join(
        word if word.isprintable() and "|" not in word and ";" not in word else "''" for word in command.words
    )
    paths = list(command.output_paths)
    if text.startswith("cp "):
        paths.append(command.words[-1])
    elif _FILE_COMMAND.match(text):
        paths += (word for word in command.words[1:] if word and not word.startswith("-"))
        if text.startswith(("git checkout", "patch")):
            yield PossibleChange()
    elif _may_change_files(text, output):
        yield PossibleChange()
    for path in paths:
        yield PossibleChange() if "$" in path else Invalidate(posixpath.join(directory, path))


def _may_change_files(text: str, output: str) -> bool:
    if _INDIRECT_COMMAND.search(text):
        return True
    if text.startswith(("git ", "gh ")):
        return _WORKING_TREE_COMMAND.match(text) is not None
    purpose = classify_command(text)
    if purpose is CallPurpose.CHECK:
        # A package script prints the command that it runs.
        return bool(_REWRITE_OPTION.search(text) or _REWRITE_OPTION.search(output[:_OUTPUT_HEAD_CHARS]))
    return purpose is not CallPurpose.READ_ONLY


def _parse_heredoc_write(
    pipeline: list[_SimpleCommand], heredoc: re.Match[str], directory: str
) -> Iterator[Read]:
    """Yield the file that `pipeline` overwrites with `heredoc`, unless the shell expands its text."""
    command = pipeline[0]
    is_write = len(pipeline) == 1 and command.words == ["cat"] and command.has_input and not command.is_append
    lines = heredoc[0].split("\n")[1:-1]
    is_literal = heredoc[1] or not any(character in heredoc[0] for character in "$`\\")
    if is_write and is_literal and lines and not heredoc[0].startswith("<<-"):
        for path in command.output_paths[:1]:
            yield Read(posixpath.join(directory, path), lines, 1, is_complete=True, is_write=True)


def _parse_listing(pipeline: list[_SimpleCommand], directory: str) -> _Listing | None:
    """Return the lines that `pipeline` prints, or None unless they are consecutive lines of one file."""
    (program, *arguments), *filters = (command.words or [""] for command in pipeline)
    if any(command.output_paths or command.has_input for command in pipeline) or not arguments:
        return None
    if program == "echo" and not filters and not re.search(r"^-[en]|[$`\n\\]", " ".join(arguments)):
        return _Listing("", None, 1)
    *options, path = arguments
    if re.search(r"^-|[$*?`]", path):
        return None
    is_numbered = [program, *options] in (["cat", "-n"], ["nl", "-ba"])
    listing: _Listing | None = _Listing(posixpath.join(directory, path), is_numbered=is_numbered)
    if not is_numbered and [program, *options] != ["cat"]:
        filters.insert(0, [program, *options])
    for words in filters:
        listing = listing and _apply_line_filter(listing, words[0], " ".join(words[1:]))
    return listing


def _apply_line_filter(listing: _Listing, program: str, options: str) -> _Listing | None:
    """Return the part of `listing` that `program` selects, or None unless it is `sed`, `head` or `tail`."""
    if program == "sed" and (match := _SED_RANGE.fullmatch(options)):
        skipped_count = max(int(match[1]) - 1, 0)
        line_count = int(match[2] or match[1]) - skipped_count
    elif program in ("head", "tail") and (match := _LINE_COUNT.fullmatch(options or "-10")):
        skipped_count, line_count = 0, int(match[1])
    else:
        return None
    if listing.line_count is not None:
        line_count = min(line_count, listing.line_count - skipped_count)
    start = listing.start + skipped_count if listing.start and program != "tail" else None
    return listing._replace(start=start, line_count=line_count) if line_count > 0 else None


def _split_output(known_listings: list[_Listing], output: str) -> Iterator[Read]:
    """Yield the part of `output` that each of `known_listings` printed, or all if that is ambiguous."""
    text, wrapper_count = _OUTPUT_WRAPPER.subn("", output)
    if output.startswith("<returncode>"):
        text = text.removesuffix("</output>") if wrapper_count else ""
    if not text.strip() or text.startswith("<persisted-output>"):
        return
    lines = split_lines(text.partition("\nShell cwd was reset to ")[0])
    counts = [listing.line_count or 0 for listing in known_listings]
    is_exact = all(counts) and sum(counts) == len(lines)
    starts = [listing.start or 0 for listing in known_listings]
    # Ranges of one file in ascending order are only short at the end of the output.
    is_one_file = len({listing.path for listing in known_listings}) == 1
    is_ascending = is_one_file and all(counts) and all(starts) and starts == sorted(starts) and wrapper_count
    if len(known_listings) == 1:
        counts = [len(lines)]
    elif not (is_exact or is_ascending) or listings.find_truncation_notices(lines):
        if not any(listing.is_numbered for listing in known_listings):
            paths = PATH_SEPARATOR.join(listing.path or "echo" for listing in known_listings)
            yield from listings.parse_plain_lines(paths, lines, None, requests_all=False)
        return
    for listing, count in zip(known_listings, counts, strict=True):
        listing_lines, lines = lines[:count], lines[count:]
        if not (listing.path and listing_lines):
            continue
        reaches_end = listing.line_count is None or len(listing_lines) < listing.line_count
        requests_all = listing.start == 1 and reaches_end
        if listing.is_numbered:
            yield from listings.parse_numbered_lines(listing.path, listing_lines, requests_all=requests_all)
        else:
            # Other agents strip blank lines from the start of the output.
            start = listing.start if wrapper_count or is_exact or requests_all else None
            yield from listings.parse_plain_lines(
                listing.path, listing_lines, start, requests_all=requests_all
            )
        if len(listing_lines) < count:
            return
