"""The working set: the latest known contents of the files and entities that an agent is likely to use next.

1. `message_parser` converts messages to `operations`, with `tool_calls`, `shell_calls` and `patches`.
2. `tracker` applies the operations to one `Resource` per file or entity, and counts its uses.
3. `selection` chooses the line ranges that fit the token budget.
4. `layout` formats them as tool output, and parses that text again at the next compaction.
"""

from compactd.working_set.builder import build_working_set

__all__ = ["build_working_set"]
