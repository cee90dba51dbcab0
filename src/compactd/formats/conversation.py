"""The `Conversation` type: a parsed input in Messages format, with the mapping to its source format."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from compactd.formats.translation import Translation
from compactd.history.decoding import UnreadableFile
from compactd.history.messages import Json, get_blocks, omit_keys


class FileFormat(StrEnum):
    """The supported input formats. Each value is the format's display name."""

    BODY = "Messages body"
    LIST = "list of messages"
    LINES = "JSON Lines of messages"
    SNAPSHOT = "snapshot"
    BLOCK = "compaction block"
    RESPONSE = "API response"
    STREAM = "event stream"
    OPENAI = "OpenAI chat"
    RESPONSES = "OpenAI Responses input"
    LANGCHAIN = "LangChain history"
    PYDANTIC_AI = "pydantic-ai history"
    CLAUDE_CODE = "Claude Code log"
    CODEX = "Codex log"
    PI = "pi log"
    OPENCODE = "opencode export"
    CLINE = "Cline or Roo Code history"
    MINI_SWE_AGENT = "mini-swe-agent trajectory"

    @property
    def is_log(self) -> bool:
        """Whether `kind` is an agent log format, which is read-only."""
        return self in _LOG_FORMATS

    @property
    def is_response(self) -> bool:
        """Whether `kind` is an API response format, which contains only the last assistant message."""
        return self in (FileFormat.BLOCK, FileFormat.RESPONSE, FileFormat.STREAM)


_LOG_FORMATS = (
    *(FileFormat.CLAUDE_CODE, FileFormat.CODEX, FileFormat.PI),
    *(FileFormat.OPENCODE, FileFormat.CLINE, FileFormat.MINI_SWE_AGENT),
)


def build_unknown_format_error(cause: str) -> UnreadableFile:
    """Build the error for an unsupported input: `cause`, followed by the list of supported formats."""
    return UnreadableFile(f"{cause} Supported formats: {', '.join(FileFormat)}.")


@dataclass(frozen=True, slots=True)
class Conversation:
    """A conversation parsed from a file or a JSON value.

    Attributes:
        kind: The detected input format.
        body: The conversation as a Messages request body. A Messages or snapshot input is not repaired.
        source: The input's JSON value. For JSON Lines, the list of values; for a stream, the assembled
            response.
        notes: Parser warnings for the user, one sentence each.
        betas: The beta names that the input declares.
        translation: The mapping from `body` to the input, if that is a message list in another format.
        skipped_lines: The 1-based numbers of the unparsable lines that were skipped.
    """

    kind: FileFormat
    body: Json = field(repr=False)
    source: Any = field(repr=False)
    notes: tuple[str, ...] = ()
    betas: tuple[str, ...] = ()
    translation: Translation | None = field(default=None, repr=False)
    skipped_lines: tuple[int, ...] = ()

    def build_compacted_request(self, summary: Json, cut: int) -> Json:
        """Return the request body in which the message `summary` replaces the first `cut` messages.

        A translated input retains its format, unless `summary` contains a compaction block, which only the
        Messages format supports.
        """
        if (translation := self.translation) and all(
            block["type"] == "text" for block in get_blocks(summary)
        ):
            return {
                **translation.original,
                translation.list_format.key: translation.splice_summary(summary, cut),
            }
        # Remove `compaction`, so that the compacted request does not trigger another compaction.
        return {**omit_keys(self.body, "compaction"), "messages": [summary, *self.body["messages"][cut:]]}
