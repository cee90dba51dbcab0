"""What a tool call reveals about a file or an entity, independent of the agent's tool names."""

from typing import NamedTuple, TypeAlias

PATH_SEPARATOR = " + "
"""Joins the paths of output that concatenates parts of files, if its boundaries are unknown."""


class Read(NamedTuple):
    """`lines` are consecutive lines of `path`. `start` is the first one's number, or None if unknown."""

    path: str
    lines: list[str]
    start: int | None = None
    is_complete: bool = False
    """Whether `lines` are the entire file."""
    is_write: bool = False


class Replace(NamedTuple):
    """`old_text` was replaced by `new_text` in `path`."""

    path: str
    old_text: str
    new_text: str
    replaces_all: bool = False


class Invalidate(NamedTuple):
    """`path`, which may be a directory or a glob pattern, was deleted or has unknown new content."""

    path: str


class PossibleChange(NamedTuple):
    """`path` or, if it is empty, any file may have changed."""

    path: str = ""


class EntityResult(NamedTuple):
    """The result of a call that is not about a file. `identifiers` are the arguments that name its entity."""

    label: str
    identifiers: list[str]
    lines: list[str]
    is_change: bool = False


class Mention(NamedTuple):
    """A text that may name a file or an entity, which indicates that it is still in use."""

    text: str


FileOperation: TypeAlias = Read | Replace | Invalidate | PossibleChange
Operation: TypeAlias = FileOperation | EntityResult | Mention


def split_lines(text: str) -> list[str]:
    """Split `text` at LF and CRLF only, as line numbers do. A final line break starts no line."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n")
