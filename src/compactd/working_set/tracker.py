"""Applies operations to the files and entities of a conversation, and records when each is used."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from dataclasses import replace

from compactd.history.task_instructions import is_same_file
from compactd.working_set.operations import (
    PATH_SEPARATOR,
    EntityResult,
    Invalidate,
    Mention,
    Operation,
    PossibleChange,
    Read,
    Replace,
    split_lines,
)
from compactd.working_set.resource import MAX_FILE_CHARS, Access, LineRange, Resource

# The weights of a use of a resource, which predict its next use.
_EDIT_WEIGHT = 1.0
_READ_WEIGHT = 0.6
_MENTION_WEIGHT = 0.3
_RESULT_WEIGHT = 0.2
# A read of more lines than this has a proportionally lower weight for each of them.
_TARGETED_READ_LINES = 100
_WILDCARD = re.compile(r"[*?{},]")
_NAME = re.compile(r"[\w@-]+(?:\.[\w-]+)*")


class Tracker:
    """The resources of a conversation, by path or call label."""

    def __init__(self) -> None:
        self.resources: dict[str, Resource] = {}
        self.call_index = 0
        self._file_change_index = self._entity_change_index = -1
        self._names_by_word: defaultdict[str, list[str]] = defaultdict(list)

    def copy(self) -> "Tracker":
        """Return an independent tracker with the same state. `Resource.ranges` is never modified in place."""
        other = copy(self)
        other.resources = {
            name: replace(item, uses=item.uses.copy()) for name, item in self.resources.items()
        }
        other._names_by_word = defaultdict(
            list, {word: names.copy() for word, names in self._names_by_word.items()}
        )
        return other

    def get_change_index(self, resource: Resource) -> int:
        """Return the index of the last call that may have changed `resource` in an unknown way."""
        return max(
            resource.changed_at, self._file_change_index if resource.is_file else self._entity_change_index
        )

    def apply_call(self, operations: list[Operation]) -> None:
        """Apply the `operations` of the next call."""
        self.call_index += 1
        has_new_lines = False
        for operation in operations:
            if has_new_lines and isinstance(operation, PossibleChange):
                self.call_index += 1  # The change is later than those lines.
                has_new_lines = False
            has_new_lines |= isinstance(operation, Read | Replace | EntityResult)
            match operation:
                case Read():
                    self._apply_read(operation)
                case Replace():
                    self._apply_edit(operation)
                case Invalidate(path):
                    for resource in self._find_files(path):
                        resource.clear_content()
                case PossibleChange(""):
                    self._file_change_index = self.call_index
                case PossibleChange(path):
                    for resource in filter(None, [self.resources.get(path), *self._find_files(path)]):
                        resource.changed_at = self.call_index
                case EntityResult():
                    self._apply_result(operation)
                case Mention(text):
                    self._record_mentions(text)

    def _find_files(self, pattern: str) -> list[Resource]:
        """Return the files that the path, directory or glob `pattern` may denote in any working directory."""
        pattern = re.sub(r"^(?:(?:\.\.|~)(?:/|$))+|^\.$", "", _normalize_path(pattern))
        # Only the text around the wildcards is matched, which may select too many files but never too few.
        prefix, *others = _WILDCARD.split(pattern)
        parts = (
            [f"/{prefix.lstrip('/')}", others[-1]]
            if others
            else [f"/{pattern.strip('/')}/".replace("//", "/")]
        )
        return [
            resource
            for resource in self.resources.values()
            for path in resource.paths
            if pattern.endswith(f"/{path}") or all(part in f"/{path}/" for part in parts)
        ]

    def _find_by_words(self, words: Iterable[str]) -> list[Resource]:
        """Return the resources whose file name or identifier is one of `words`."""
        names = dict.fromkeys(name for word in words for name in self._names_by_word[word])
        return [self.resources[name] for name in names]

    def _ensure_resource(self, name: str, words: list[str], *, is_file: bool) -> Resource:
        if name not in self.resources:
            self.resources[name] = Resource(name, is_file)
            for word in words:
                self._names_by_word[word].append(name)
        return self.resources[name]

    def _get_aliases(self, path: str) -> list[Resource]:
        """Return the file `path`, then the other resources that may contain lines of the same file."""
        path = _normalize_path(path)
        words = [word for part in path.split(PATH_SEPARATOR) for word in _NAME.findall(part)[-1:]]
        resource = self._ensure_resource(path, words, is_file=True)
        return [resource] + [
            other
            for other in self._find_by_words(words)
            if other is not resource and any(is_same_file(path, other_path) for other_path in other.paths)
        ]

    def _apply_read(self, read: Read) -> None:
        resource, *aliases = self._get_aliases(read.path)
        if read.is_write or read.is_complete:
            for alias in aliases:
                alias.clear_content()
        if read.is_complete:
            resource.clear_content()
        resource.uses.append(Access(self.call_index, _EDIT_WEIGHT if read.is_write else _READ_WEIGHT))
        if sum(map(len, read.lines)) <= MAX_FILE_CHARS:
            access = Access(self.call_index, _READ_WEIGHT * min(1, _TARGETED_READ_LINES / len(read.lines)))
            resource.add_range(LineRange(read.start, read.lines, [access] * len(read.lines)))
            resource.is_complete |= read.is_complete

    def _apply_edit(self, edit: Replace) -> None:
        aliases = self._get_aliases(edit.path)
        access = Access(self.call_index, _EDIT_WEIGHT)
        # A relative path may denote several resources. The replaced text identifies the edited ones.
        edited = [alias for alias in aliases if alias.contains_text(edit.old_text)]
        for alias in aliases:
            alias.apply_edit(edit, access)
        for resource in edited or aliases[:1]:
            resource.uses.append(access)
            if len(edited) > 1:
                resource.changed_at = self.call_index  # Such as one file in two working trees.
        if edit.new_text.strip() and not (
            edit.replaces_all or any(alias.contains_text(edit.new_text) for alias in aliases)
        ):
            new_lines = split_lines(edit.new_text)
            aliases[0].add_range(LineRange(None, new_lines, [access] * len(new_lines)))

    def _apply_result(self, result: EntityResult) -> None:
        words = [word for identifier in result.identifiers for word in _NAME.findall(identifier)[-1:]]
        self._record_mentions(" ".join(words))
        if result.is_change:
            self._entity_change_index = self.call_index
            for resource in self._find_by_words(words):
                if not resource.is_file:
                    resource.clear_content()
        resource = self._ensure_resource(result.label, words, is_file=False)
        access = Access(self.call_index, _RESULT_WEIGHT)
        resource.ranges = (
            [LineRange(None, result.lines, [access] * len(result.lines))] if result.lines else []
        )
        resource.uses.append(access)

    def _record_mentions(self, text: str) -> None:
        for resource in self._find_by_words(self._names_by_word.keys() & _NAME.findall(text)):
            if not resource.uses or resource.uses[-1].call_index < self.call_index:
                resource.uses.append(Access(self.call_index, _MENTION_WEIGHT))


def _normalize_path(path: str) -> str:
    return PATH_SEPARATOR.join(map(posixpath.normpath, path.replace("\\", "/").split(PATH_SEPARATOR)))
