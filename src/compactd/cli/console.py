"""Input file reading, and terminal output that escapes control characters in conversation text."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import typer

from compactd.errors import CompactdError

# Control characters other than newline and tab, and bidirectional formatting characters.
_UNSAFE_CHARS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

# Each segment is a string or a (string, Rich style) pair. Strings are never parsed as markup.
StyledLine = Sequence[str | tuple[str, str]]


def escape_control_chars(text: str) -> str:
    """Replace control characters in `text` with JSON escape sequences, so that JSON keeps its value."""
    return _UNSAFE_CHARS.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def print_stderr(text: str) -> None:
    """Print `text` to stderr with control characters escaped."""
    print(escape_control_chars(text), file=sys.stderr, flush=True)


def write_output(text: str, output: Path | None = None) -> None:
    """Write `text` as UTF-8 to stdout, or atomically replace the file `output`."""
    data = (escape_control_chars(text) + "\n").encode(errors="replace")
    try:
        if output is None or str(output) == "-":
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        elif output.exists() and not output.is_file():
            output.write_bytes(data)
        else:
            _write_atomically(output.resolve(), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise CompactdError(f"Cannot write {output or 'to stdout'}: {error.strerror}.") from error


def format_single_line(text: str) -> str:
    """Collapse whitespace in `text` to single spaces and escape control characters."""
    return escape_control_chars(" ".join(text.split()))


def print_lines(lines: Iterable[StyledLine]) -> None:
    """Print `lines` to stdout, with styles only if it is a terminal with color enabled."""
    rows = ([(segment, "") if isinstance(segment, str) else segment for segment in line] for line in lines)
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        write_output("\n".join("".join(text for text, _ in row).replace("\n", " ").rstrip() for row in rows))
        return
    from rich.style import Style

    styled_rows = (
        [Style.parse(style).render(escape_control_chars(text.replace("\n", " "))) for text, style in row]
        for row in rows
    )
    typer.echo("\n".join(map("".join, styled_rows)).encode())


def _write_atomically(path: Path, data: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".compactd-") as directory:
        temporary_path = Path(directory, "draft")
        temporary_path.touch(mode=path.stat().st_mode if path.exists() else 0o666)
        temporary_path.write_bytes(data)
        temporary_path.replace(path)


def read_input_file(file: str, output: Path | None = None) -> bytes:
    """Read `file`, or stdin if it is `-`. Raise `CompactdError` if `output` is the same file."""
    from compactd.formats import MAX_FILE_BYTES

    try:
        with open(0, "rb", closefd=False) if file == "-" else Path(file).open("rb") as source:
            if output and output.is_file() and os.path.samestat(os.fstat(source.fileno()), output.stat()):
                raise CompactdError(f"--output {output} is the input file. Specify a different path.")
            # The extra byte lets the parser detect that the file exceeds `MAX_FILE_BYTES`.
            return source.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CompactdError(f"Cannot read {file}: {error.strerror}.") from error
