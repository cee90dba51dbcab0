"""Builds the items of list sections, and abbreviates the common directory of their paths."""

from collections import Counter
from collections.abc import Iterable

from compactd.record.layout import ROOT_MARK
from compactd.record.models.candidates import Candidate, Item, TextKind

_MAX_ROOT_DEPTH = 12
_MAX_ROOT_CHARS = 200
_ROOT_MARK_BYTES = 4
_ROOT_NOTE_CHARS = 35


def build_list_item(
    subject: str, path_root: str, details: Iterable[Candidate] = (), is_standalone: bool = True
) -> Item:
    """Return an item with a passage for `subject`, followed by `details`, which depend on that passage."""
    head = Candidate(abbreviate_paths(subject, path_root), TextKind.LIST_ENTRY, is_standalone=is_standalone)
    passages = [head, *details]
    for detail in passages[1:]:
        detail.dependencies.append(head)
    return Item(passages)


def build_list_entries(texts: list[str]) -> list[Candidate]:
    """Return an unscored passage for each of `texts`."""
    return [Candidate(text, TextKind.LIST_ENTRY) for text in texts]


def abbreviate_paths(text: str, path_root: str) -> str:
    """Replace `path_root` in `text` by `ROOT_MARK`, unless `text` is a direct child of `path_root`."""
    is_in_root = text.startswith(path_root) and "/" not in text[len(path_root) :]
    return text.replace(path_root, ROOT_MARK) if path_root and not is_in_root else text


def find_path_root(paths: list[str]) -> str:
    """Return the directory prefix of `paths` that maximizes the characters saved by `ROOT_MARK`, or ""."""
    saved_chars: Counter[str] = Counter()
    for path in dict.fromkeys(paths):
        directories = path.split("/")[:-2] if path.startswith("/") and " " not in path else []
        for depth in range(2, min(len(directories), _MAX_ROOT_DEPTH) + 1):
            root = "/".join(directories[:depth]) + "/"
            saved_chars[root] += len(root) - _ROOT_MARK_BYTES
    root, char_count = max(saved_chars.items(), key=lambda item: item[1] - len(item[0]), default=("", 0))
    return root if char_count - len(root) > _ROOT_NOTE_CHARS and len(root) < _MAX_ROOT_CHARS else ""
