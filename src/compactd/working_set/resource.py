"""The known content of one file or entity, as line ranges that reads extend and edits update."""

from collections import Counter
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from compactd.working_set.operations import PATH_SEPARATOR, Replace, split_lines

MAX_FILE_CHARS = 400_000

_MIN_ANCHOR_CHARS = 12  # Shorter lines, such as a closing brace, do not identify a position.
_MIN_READ_ANCHORS = 2
_MAX_RANGES = 40


class Access(NamedTuple):
    """The latest call that showed or wrote a line. `weight` is higher if it targeted fewer lines."""

    call_index: int
    weight: float


@dataclass(frozen=True, slots=True)
class LineRange:
    """Consecutive `lines`, each with its latest access. `start` is the first one's number, if known."""

    start: int | None
    lines: list[str]
    accesses: list[Access]

    def join_lines(self) -> str:
        """Return `lines` as text, each with a line break."""
        return "\n".join(self.lines) + "\n"

    def slice_lines(self, start_index: int, end_index: int | None = None) -> "LineRange":
        """Return the range of `lines[start_index:end_index]`."""
        indexes = slice(start_index, end_index)
        return LineRange(self.start and self.start + start_index, self.lines[indexes], self.accesses[indexes])

    def remove_lines(self, offset: int, line_count: int) -> list["LineRange"]:
        """Return the non-empty ranges around `line_count` lines at `offset`, which may be negative."""
        parts = self.slice_lines(0, max(offset, 0)), self.slice_lines(offset + line_count)
        return [part for part in parts if part.lines]


@dataclass(slots=True, eq=False)
class Resource:
    """A file or an entity, with the ranges of its latest known version."""

    name: str
    is_file: bool = True
    ranges: list[LineRange] = field(default_factory=list)
    is_complete: bool = False
    changed_at: int = -1
    """The index of the last call that may have changed it in an unknown way."""
    uses: list[Access] = field(default_factory=list)

    @property
    def paths(self) -> list[str]:
        """The paths of the files whose lines this resource contains."""
        return self.name.split(PATH_SEPARATOR) if self.is_file else []

    @property
    def char_count(self) -> int:
        """The size of the known lines."""
        return sum(len(part.lines) + sum(map(len, part.lines)) for part in self.ranges)

    def clear_content(self) -> None:
        """Discard all known lines."""
        self.ranges, self.is_complete = [], False

    def contains_text(self, text: str) -> bool:
        """Return whether `text` occurs in one of the known ranges."""
        return any(text in part.join_lines() for part in self.ranges)

    def add_range(self, new_range: LineRange) -> None:
        """Add lines that were just read, in place of the known lines at their position."""
        retained = []
        call_index = new_range.accesses[0].call_index
        has_conflict = False
        for old_range in self.ranges:
            if old_range.start and new_range.start:
                offset: int | None = new_range.start - old_range.start
            else:
                offset = _find_offset(old_range.lines, new_range.lines, _MIN_READ_ANCHORS)
            if offset is None or not -len(new_range.lines) <= offset <= len(old_range.lines):
                retained.append(old_range)
            elif merged := _merge_ranges(old_range, new_range, offset):
                new_range = merged
            else:
                has_conflict = True
                moved_offset = _find_offset(old_range.lines, new_range.lines, 1)
                retained += old_range.remove_lines(
                    offset if moved_offset is None else moved_offset, len(new_range.lines)
                )
        if has_conflict:
            # The file has changed since the earlier reads, possibly at other positions too.
            self.changed_at = call_index
            retained = [replace(part, start=None) for part in retained]
        self.is_complete &= not (retained or has_conflict)
        self.ranges = sorted([*retained[-_MAX_RANGES:], new_range], key=lambda part: part.start or inf)

    def apply_edit(self, edit: Replace, access: Access) -> None:
        """Apply `edit`. If its position is unknown, remove the lines that it may have replaced."""
        counts = [part.join_lines().count(edit.old_text) for part in self.ranges]
        if sum(counts) * len(edit.new_text) + self.char_count > MAX_FILE_CHARS:
            self.clear_content()
            return
        is_unique = sum(counts) == 1 and not edit.replaces_all
        is_located = is_unique or (edit.replaces_all and any(counts))
        edited_start = self.ranges[counts.index(1)].start if is_unique else None
        added_line_count = edit.new_text.count("\n") - edit.old_text.count("\n")
        ranges = []
        for part, count in zip(self.ranges, counts, strict=True):
            if count:
                parts = [_replace_text(part, edit, access)] if is_located else []
            elif part.start and edited_start:
                parts = [part]  # Numbered ranges do not overlap.
            else:
                parts = _remove_replaced_lines(part, edit.old_text.split("\n"))
            is_fixed = not added_line_count or (count and is_unique)
            ranges += (
                parts if is_fixed else [_shift_range(item, edited_start, added_line_count) for item in parts]
            )
        if not is_located:
            if self.is_complete:
                self.changed_at = access.call_index
            self.is_complete = False
        self.ranges = ranges[-_MAX_RANGES:]


def _remove_replaced_lines(part: LineRange, old_lines: list[str]) -> list[LineRange]:
    """Return `part` without the lines that may belong to `old_lines`, which it does not contain entirely."""
    if (offset := _find_offset(part.lines, old_lines, 1)) is not None:
        return part.remove_lines(offset, len(old_lines))
    # Only an end of `part` can overlap. The first and the last of `old_lines` may be partial lines.
    old_line_set = set(old_lines)
    first, last = old_lines[0] or "\n", old_lines[-1] or "\n"
    indexes = [
        index
        for index, line in enumerate(part.lines)
        if not (line in old_line_set or line.endswith(first) or line.startswith(last))
    ]
    return [part.slice_lines(indexes[0], indexes[-1] + 1)] if indexes else []


def _find_offset(known_lines: list[str], lines: list[str], min_anchors: int) -> int | None:
    """Return the index in `known_lines` at which `lines` start, according to their unique common lines."""
    common_lines = {
        line for line in set(lines).intersection(known_lines) if len(line.strip()) >= _MIN_ANCHOR_CHARS
    }
    if not common_lines:
        return None
    counts = Counter(known_lines)
    indexes = {line: index for index, line in enumerate(known_lines) if counts[line] == 1}
    anchors = common_lines & indexes.keys()
    votes = Counter(indexes[line] - index for index, line in enumerate(lines) if line in anchors)
    return next((offset for offset, count in votes.most_common(1) if count >= min_anchors), None)


def _merge_ranges(old_range: LineRange, new_range: LineRange, offset: int) -> LineRange | None:
    """Return the union of both ranges, given the `offset` of `new_range`, or None if they differ."""
    head_count, end_index = max(offset, 0), offset + len(new_range.lines)
    overlap = old_range.lines[head_count:end_index]
    if overlap != new_range.lines[head_count - offset :][: len(overlap)]:
        return None
    start = (
        new_range.start - head_count
        if new_range.start
        else old_range.start and old_range.start + min(offset, 0)
    )
    return LineRange(
        start if start and start > 0 else None,
        old_range.lines[:head_count] + new_range.lines + old_range.lines[end_index:],
        old_range.accesses[:head_count] + new_range.accesses + old_range.accesses[end_index:],
    )


def _replace_text(part: LineRange, edit: Replace, access: Access) -> LineRange:
    """Return `part` with each occurrence of `edit.old_text` replaced."""
    segments = part.join_lines().split(edit.old_text)
    lines = split_lines(edit.new_text.join(segments))
    accesses: list[Access] = []
    index = 0
    for segment in segments[:-1]:
        line_count = segment.count("\n")
        accesses += part.accesses[index : index + line_count] + [access] * edit.new_text.count("\n")
        index += line_count + edit.old_text.count("\n")
    accesses += [access, *part.accesses[index + 1 :]]
    return LineRange(part.start, lines, accesses[: len(lines)])


def _shift_range(part: LineRange, edit_start: int | None, added_line_count: int) -> LineRange:
    """Return `part` with its line number after an edit in the range that starts at `edit_start`."""
    if part.start in (None, 1) or (edit_start and (part.start or 0) < edit_start):
        return part
    start = part.start + added_line_count if part.start and edit_start else None
    return LineRange(start, part.lines, part.accesses)
