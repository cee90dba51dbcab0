"""Defines the `anthropic-beta` header values that compactd handles."""

from collections.abc import Iterable

ON_DEMAND = "compact-2026-09-04"
THRESHOLD = "compact-2026-01-12"
CONTEXT_EDITING = "context-management-2025-06-27"
THINKING_BINDING = "thinking-binding-controls-2026-08-01"
SYSTEM_CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"
INLINE_TOOLS = "inline-tools-2026-09-15"
THREADS = "message-threads-2026-08-12"


def parse_betas(headers: Iterable[str]) -> tuple[str, ...]:
    """Return the unique beta names in the comma-separated `headers`, in order."""
    names = (name.strip() for header in headers for name in header.split(","))
    return tuple(dict.fromkeys(name for name in names if name))
