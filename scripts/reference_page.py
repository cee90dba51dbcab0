"""The shared parts of the generated pages in docs/reference."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class ReferencePage:
    """The page `docs/reference/NAME.md`, which `scripts/generate_NAME_reference.py` generates."""

    name: str
    render_blocks: Callable[[], Iterable[str]]

    @property
    def path(self) -> Path:
        return REPOSITORY_ROOT / "docs" / "reference" / f"{self.name}.md"

    @property
    def regenerate_command(self) -> str:
        return f"python -m scripts.generate_{self.name}_reference"

    def render(self) -> str:
        """Return the Markdown source of the page."""
        notice = f"<!-- Generated file. To update it, run: {self.regenerate_command} -->"
        return "\n\n".join([notice, *self.render_blocks()]) + "\n"

    def write(self) -> None:
        """Overwrite the file at `path` with the rendered page."""
        self.path.write_text(self.render(), encoding="utf-8", newline="\n")


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table. Pipe characters in cells are escaped."""
    escaped_rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *escaped_rows])
