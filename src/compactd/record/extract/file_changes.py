"""Tracks the files that tool calls changed, and the definitions in those files."""

from functools import lru_cache
from itertools import islice

from compactd.record.extract.code_edits import find_definitions
from compactd.record.models.facts import CallOutcome, ConversationFacts, FileState
from compactd.record.text.redaction import redact_line

_MAX_PATH_CHARS = 300
_MAX_RECENT_PATHS = 200
_MAX_RETAINED_DEFINITIONS = 20


@lru_cache(maxsize=1024)
def format_path(path: str) -> str:
    """Return `path` normalized, redacted and truncated for the record."""
    return redact_line(path.removeprefix("./"), _MAX_PATH_CHARS)


def get_file_name(path: str) -> str:
    """Return the last component of `path`, without the ": " that separates a label from its text."""
    return path.rpartition("/")[2].replace(": ", " ")


def is_documentation_file(path: str) -> bool:
    """Return whether `path` is a Markdown or reStructuredText file, whose edits invalidate no check."""
    return path.endswith((".md", ".rst"))


def add_file_change(
    facts: ConversationFacts, path: str, outcome: CallOutcome, status: str, new_text: str, old_text: str
) -> str:
    """Add a change to `facts`. Return the resolved `path`, or "" if the call failed or was declined."""
    path = _resolve_path(facts.files, path)
    if outcome is CallOutcome.FAILED:
        facts.files.changes.setdefault(path, "edit failed")
    if outcome in (CallOutcome.FAILED, CallOutcome.DECLINED):
        return ""
    # A file that was written and then deleted is usually a temporary script.
    is_cleanup = facts.files.changes.pop(path, None) is not None and status == "deleted"
    facts.files.changes[path] = "no result yet" if outcome is CallOutcome.UNANSWERED else status
    facts.files.change_calls[path] = facts.tools.call_count
    facts.files.edit_count += 1
    facts.files.uncommitted_paths.add(path)
    if not (is_documentation_file(path) or is_cleanup):
        facts.files.last_edit_call = facts.tools.call_count
        _update_definitions(facts, path, find_definitions(new_text), find_definitions(old_text))
    return path


def _resolve_path(files: FileState, path: str) -> str:
    """Return the only recently changed absolute path that ends with `path`, otherwise `path`."""
    recent_paths = islice(reversed(files.changes), _MAX_RECENT_PATHS)
    matches = [other for other in recent_paths if other.endswith(f"/{path}") and other[0] == "/"]
    return matches[0] if len(matches) == 1 else path


def _update_definitions(
    facts: ConversationFacts, path: str, new_names: dict[str, None], old_names: dict[str, None]
) -> None:
    for name in new_names:
        facts.files.removal_calls.pop(name, None)
    facts.files.removal_calls.update(
        (name, facts.tools.call_count) for name in old_names if name not in new_names
    )
    previous_names = facts.files.definitions.get(path, [])[-_MAX_RETAINED_DEFINITIONS:]
    names = [name for name in previous_names if name in new_names or name not in old_names]
    facts.files.definitions[path] = names + [
        name for name in new_names if name not in old_names and name not in names
    ]
