"""Selects the parts of the known files and results that the agent is most likely to need next."""

import posixpath
import re
from collections.abc import Callable, Iterator
from math import sqrt
from typing import NamedTuple

from compactd.history.secrets import is_secret_name, redact_secrets
from compactd.record.extract.code_edits import is_source_file
from compactd.record.text.redaction import redact_line
from compactd.record.text.sentences import strip_base64_data
from compactd.working_set.layout import Excerpt, format_header
from compactd.working_set.resource import Access, LineRange, Resource
from compactd.working_set.tracker import Tracker

_AGE_SCALE_CALLS = 10  # A use that is this old has half its weight.
# A resource whose uses weigh less is dormant. It is rarely needed, so it only fills a fraction of the budget.
_MIN_ACTIVE_WEIGHT = 0.15
_DORMANT_BUDGET_FRACTION = 0.4
_MIN_CHUNK_LINES = 20
_MAX_CHUNK_LINES = 80
_CONTEXT_LINES = 10  # An access also counts for a chunk that is this close.
_MAX_CHUNK_TOKENS = 8000  # A larger one is a data dump or minified code.
_MAX_CANDIDATE_CHARS_PER_TOKEN = 16
_MIN_CANDIDATE_RESOURCES = 6
_MAX_NAME_CHARS = 400
# Such a file may contain secrets that have neither a name nor a known format.
_SECRET_NAME = re.compile(
    r"\.env\b|^id_|\.(?:pem|key|netrc|pgpass|htpasswd)$|secret|credential", re.IGNORECASE
)


class _Chunk(NamedTuple):
    """The unit of selection: `lines[start_index:end_index]` of one known range."""

    resource: Resource
    line_range: LineRange
    start_index: int
    end_index: int
    is_dormant: bool
    score: float


def select_excerpts(
    tracker: Tracker,
    latest: Tracker,
    pinned_text: str,
    token_budget: float,
    count_tokens: Callable[[str], int],
) -> list[Excerpt]:
    """Return the excerpts of `tracker` that fit `token_budget`, starting with the most used resource.

    `latest` also includes the retained messages. Their lines and those of `pinned_text` are not repeated.
    """
    chunks = list(
        _generate_chunks(tracker, latest, pinned_text, token_budget * _MAX_CANDIDATE_CHARS_PER_TOKEN)
    )
    selected_indexes: set[int] = set()
    used_tokens = 0
    for index, chunk in sorted(enumerate(chunks), key=lambda pair: (pair[1].is_dormant, -pair[1].score)):
        excerpt = _build_excerpt([chunk], latest)
        has_header = (index - 1 in selected_indexes and _are_adjacent(chunks[index - 1], chunk)) or (
            index + 1 in selected_indexes and _are_adjacent(chunk, chunks[index + 1])
        )
        tokens = count_tokens("\n".join([*excerpt.lines, "" if has_header else format_header(excerpt)]))
        max_tokens = token_budget * (_DORMANT_BUDGET_FRACTION if chunk.is_dormant else 1)
        if tokens <= min(max_tokens - used_tokens, _MAX_CHUNK_TOKENS):
            selected_indexes.add(index)
            used_tokens += tokens
    runs: list[list[_Chunk]] = []
    for chunk in (chunks[index] for index in sorted(selected_indexes)):
        if not runs or not _are_adjacent(runs[-1][-1], chunk):
            runs.append([])
        runs[-1].append(chunk)
    return [_build_excerpt(run, latest) for run in runs]


def _are_adjacent(first: _Chunk, second: _Chunk) -> bool:
    return first.line_range is second.line_range and first.end_index == second.start_index


def _build_excerpt(run: list[_Chunk], latest: Tracker) -> Excerpt:
    resource, line_range = run[0].resource, run[0].line_range
    part = line_range.slice_lines(run[0].start_index, run[-1].end_index)
    return Excerpt(
        redact_line(resource.name, _MAX_NAME_CHARS),
        resource.is_file,
        part.start,
        part.lines,
        is_complete=resource.is_complete and len(part.lines) == len(line_range.lines),
        may_have_changed=min(part.accesses).call_index
        < latest.get_change_index(latest.resources[resource.name]),
    )


def _compute_weight(access: Access, call_index: int) -> float:
    """Return the weight of `access`, discounted by its age at `call_index`."""
    return access.weight / (1 + (call_index - access.call_index) / _AGE_SCALE_CALLS)


def _generate_chunks(
    tracker: Tracker, latest: Tracker, pinned_text: str, max_chars: float
) -> Iterator[_Chunk]:
    """Yield the chunks of the most used resources, up to about `max_chars`."""
    max_chars_per_resource = max_chars / _MIN_CANDIDATE_RESOURCES
    weights = {
        resource: sum(_compute_weight(use, latest.call_index) for use in latest.resources[name].uses)
        for name, resource in tracker.resources.items()
        if resource.ranges and not _is_secret_resource(resource)
    }
    for resource, weight in sorted(weights.items(), key=lambda pair: -pair[1]):
        latest_ranges = latest.resources[resource.name].ranges
        is_superseded = all(min(part.accesses).call_index > tracker.call_index for part in latest_ranges)
        if max_chars <= 0:
            return
        if is_superseded:
            continue
        retained_lines = {
            line
            for part in latest_ranges
            for line, access in zip(part.lines, part.accesses, strict=True)
            if access.call_index > tracker.call_index
        }
        char_count = resource.char_count
        max_chars -= min(char_count, max_chars_per_resource)
        for line_range in map(_redact_range, resource.ranges):
            for start_index, end_index in _split_range(line_range.lines, is_file=resource.is_file):
                lines = line_range.lines[start_index:end_index]
                if retained_lines.issuperset(lines) or all(line in pinned_text for line in lines):
                    continue
                accesses = set(
                    line_range.accesses[max(0, start_index - _CONTEXT_LINES) : end_index + _CONTEXT_LINES]
                )
                line_weight = max(_compute_weight(access, latest.call_index) for access in accesses)
                # Small files and recently accessed lines are the most likely to be needed per token.
                score = weight * sqrt(line_weight / char_count)
                yield _Chunk(resource, line_range, start_index, end_index, weight < _MIN_ACTIVE_WEIGHT, score)


def _is_secret_resource(resource: Resource) -> bool:
    """Return whether the name of a data file or a tool of `resource` indicates secrets."""
    names = map(posixpath.basename, resource.paths or [resource.name.partition("(")[0]])
    return any(
        _SECRET_NAME.search(name) or is_secret_name(name.partition(".")[0])
        for name in names
        if not is_source_file(name)
    )


def _redact_range(line_range: LineRange) -> LineRange:
    """Redact the entire range, since a chunk may lack the name or header that identifies its secret."""
    lines = strip_base64_data(redact_secrets("\n".join(line_range.lines))).split("\n")
    if len(lines) == len(line_range.lines):
        return LineRange(line_range.start, lines, line_range.accesses)
    return LineRange(None, lines, [min(line_range.accesses)] * len(lines))


def _split_range(lines: list[str], *, is_file: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each chunk of `lines`. A result is not split."""
    start_index = 0
    while is_file and len(lines) - start_index > _MAX_CHUNK_LINES:
        indexes = range(start_index + _MIN_CHUNK_LINES, start_index + _MAX_CHUNK_LINES)
        end_index = min(indexes, key=lambda index: _rank_boundary(lines[index - 1], lines[index]))
        yield start_index, end_index
        start_index = end_index
    yield start_index, len(lines)


def _rank_boundary(previous_line: str, line: str) -> tuple[bool, int]:
    """Rank the start of `line` as a chunk boundary. The least indented start of a paragraph ranks first."""
    return bool(previous_line.strip()) or not line.strip(), len(line) - len(line.lstrip())
