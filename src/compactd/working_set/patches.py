"""Parses a patch in the `apply_patch` format into operations."""

import re
from collections.abc import Iterator

from compactd.working_set.operations import Invalidate, Operation, PossibleChange, Read, Replace, split_lines

PATCH_START = "*** Begin Patch"

_FILE_HEADER = re.compile(r"\n\*\*\* (Add|Update|Delete) File: ([^\n]+)")
_MOVE_HEADER = re.compile(r"\n\*\*\* Move to: ([^\n]+)")
_HUNK_BOUNDARY = re.compile(r"\n(?:@@|\*\*\* )[^\n]*")


def parse_patch(text: str, *, is_applied: bool) -> Iterator[Operation]:
    """Yield the operations of the patch in `text`. Unless `is_applied`, it may have been applied in part."""
    _, *parts = _FILE_HEADER.split(text.replace("\r\n", "\n").partition("\n*** End Patch")[0])
    for verb, header_path, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        path = header_path.strip()
        if not is_applied:
            yield PossibleChange(path)
        elif verb == "Add":
            yield Read(path, [line[1:] for line in split_lines(body[1:])], 1, is_complete=True, is_write=True)
        elif verb == "Delete":
            yield Invalidate(path)
        else:
            if move := _MOVE_HEADER.match(body):
                yield Invalidate(path)
                path = move[1].strip()
                yield Invalidate(path)
            yield from (_parse_hunk(path, hunk) for hunk in _HUNK_BOUNDARY.split(body) if hunk.strip())


def _parse_hunk(path: str, hunk: str) -> Operation:
    lines = hunk[1:].split("\n")
    old_lines, new_lines = ([line[1:] for line in lines if not line.startswith(sign)] for sign in "+-")
    if not old_lines:
        return Read(path, new_lines, is_write=True)
    old_text, new_text = ("".join(f"{line}\n" for line in side) for side in (old_lines, new_lines))
    return Replace(path, old_text, new_text)
