"""The public result of a session's compaction."""

from dataclasses import dataclass, field
from typing import Self

from compactd.sdk.session.state import View


@dataclass(frozen=True, slots=True)
class Compaction:
    """The result of compacting a session.

    Attributes:
        summary: The summary text.
        tokens_before: The estimated request size before the compaction, calibrated against the server's
            last token count.
        tokens_after: The same estimate after the compaction.
    """

    summary: str = field(repr=False)
    tokens_before: int
    tokens_after: int

    @classmethod
    def from_view(cls, view: View) -> Self:
        """Return the compaction that produced `view`."""
        return cls((view.block or {}).get("content") or "", view.tokens_before, view.tokens_after)
