"""Detect omissions in a summary, and identifiers or quotations that its source does not contain."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from unicodedata import normalize

from compactd.history.secrets import redact_secrets
from compactd.inspector.identifier_index import IdentifierIndex
from compactd.inspector.identifiers import extract_identifiers, is_path, iter_path_suffixes
from compactd.record import extract_recorded_statements, split_summary
from compactd.record.layout import OMITTED_NOTE, OMITTED_PINS_LINE

_WORD = re.compile(r"\w+")
_TEXT_CHUNK = re.compile(r".{1,65536}\S*", re.DOTALL)
_NEGATION = re.compile(r"\b(?:no|not|never|without|avoid\w*|cannot|dont|\w+n t)\b")
_UNSPACED = re.compile(r"[\u3040-\u9fff\uac00-\ud7a3]")
_QUOTATION = re.compile(r'(?:(?<![^\s(:*])"|“)([^"“”\n]{12,500})["”]')
_ATTRIBUTION = re.compile(r"\b(?:user|customer|human)\b", re.IGNORECASE)
_OMISSION = re.compile(r"\[[^\[\]]*\]|…|\.\.\.")
_OMITTED_COUNT = re.compile(rf"^{OMITTED_NOTE}(\d{{1,12}})$", re.MULTILINE)
# Neither the record's omission notes nor a truncated word is an identifier.
_NON_IDENTIFIER = re.compile(
    rf"{_OMITTED_COUNT.pattern}|^{OMITTED_PINS_LINE.pattern}|(?<!\S)(?:[^\s…]++|[^\s…]{{30,}}+ )…(?!/)",
    re.MULTILINE,
)
_MIN_REWORDING_FRACTION = 0.75
_STEM_CHARS = 5


@dataclass(slots=True)
class SummaryItems:
    """The statements, file paths and IDs that a summary omitted or hallucinated."""

    statements: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)

    @classmethod
    def from_items(cls, statements: Iterable[str], names: Iterable[str]) -> "SummaryItems":
        """Build an instance without duplicates, partitioning `names` into files and IDs."""
        items = cls(list(dict.fromkeys(statements)))
        for name in dict.fromkeys(names):
            (items.files if is_path(name) else items.ids).append(name)
        return items


def iter_strings(value: object, *, include_keys: bool = False) -> Iterator[str]:
    """Yield every non-null scalar in the JSON `value` as a string, and the keys if `include_keys`."""
    if isinstance(value, dict):
        yield from value if include_keys else ()
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from iter_strings(item, include_keys=include_keys)
    elif value is not None:
        yield str(value)


def _normalize_words(text: str) -> str:
    """Return `text` in lowercase without punctuation, padded with spaces for word-boundary matching."""
    return f" {' '.join(_WORD.findall(normalize('NFKC', text).casefold()))} "


def _contains_phrase(words: str, phrase: str) -> bool:
    # Scripts without spaces have no word boundaries to match.
    return (phrase if phrase.isascii() else phrase.strip()) in words


def _extract_stems(words: str) -> set[str]:
    """Return the stems of the content words in `words`. Identifiers and numbers are not truncated."""
    stems: set[str] = set()
    for word in words.split():
        if _UNSPACED.search(word):
            stems.update(word[offset : offset + 2] for offset in range(len(word) - 1))
        elif not word.isalpha():
            stems.add(word)
        elif len(word) > 3 and not _NEGATION.fullmatch(word):
            stems.add(word[:_STEM_CHARS])
    return stems


class RemainingText:
    """The text that remains in the model's context after a compaction."""

    def __init__(self, summary: str, statements: Iterable[str], text: str) -> None:
        self._summary = _normalize_words(summary)
        self._statements = set(map(_normalize_words, statements))
        self._names = extract_identifiers(summary) | extract_identifiers(text)
        self._path_suffixes = {suffix for name in self._names for suffix in iter_path_suffixes(name)}
        self._lines = [
            _normalize_words(line) for line in split_summary(summary).before.splitlines() if line.strip()
        ]
        self._line_indexes_by_stem: defaultdict[str, list[int]] = defaultdict(list)
        for line_index, line in enumerate(self._lines):
            for stem in _extract_stems(line):
                self._line_indexes_by_stem[stem].append(line_index)

    def has_verbatim_statement(self, statement: str) -> bool:
        """Return whether the text contains `statement` verbatim, ignoring case and punctuation."""
        forms = {_normalize_words(statement), _normalize_words(redact_secrets(statement))}
        return any(
            form.isspace() or form in self._statements or _contains_phrase(self._summary, form)
            for form in forms
        )

    def has_reworded_statement(self, statement: str) -> bool:
        """Return whether an LLM summary line paraphrases `statement`, by stems, identifiers and negation."""
        words = _normalize_words(statement)
        stems = _extract_stems(words)
        overlap_counts = Counter(
            line_index for stem in stems for line_index in self._line_indexes_by_stem.get(stem, ())
        )
        required_names = [
            _normalize_words(name)
            for name in (*extract_identifiers(statement), *(stem for stem in stems if stem.isdigit()))
        ]
        is_negated = bool(_NEGATION.search(words))
        return any(
            count >= max(2, _MIN_REWORDING_FRACTION * len(stems))
            and (not is_negated or _NEGATION.search(self._lines[line_index]))
            and all(name in self._lines[line_index] for name in required_names)
            for line_index, count in overlap_counts.items()
        )

    def find_missing_names(self, names: Iterable[str]) -> set[str]:
        """Return the `names` absent from the text. An unambiguous path suffix counts as a match."""
        expected_names = set(names)
        suffixes = {suffix for name in expected_names for suffix in iter_path_suffixes(name)}
        file_names = Counter(PurePosixPath(name).name for name in expected_names - suffixes)
        return {
            name
            for name in expected_names - self._names - self._path_suffixes
            if not any(
                suffix in self._names and ("/" in suffix or file_names[suffix] <= 1)
                for suffix in iter_path_suffixes(name)
            )
        }


class SourceText:
    """The input text of a summary, and its user-authored subset."""

    def __init__(self, text: str, user_text: str, calls: Iterable[tuple[str, str]]) -> None:
        self.text = text.lower()
        forms = dict.fromkeys([user_text, redact_secrets(user_text)])
        # A list of all the words of a long text would take many times its memory.
        parts = (part for form in forms for part in _TEXT_CHUNK.findall(form))
        self._user_words = "".join(_normalize_words(part).rstrip() for part in parts)
        self._names = IdentifierIndex(self.text, calls)

    def has_name(self, name: str) -> bool:
        """Return whether the text contains the path or ID `name`."""
        return name in self._names

    def has_statement(self, statement: str) -> bool:
        """Return whether the user-authored text contains `statement`."""
        # Either end of an excerpt may be a partial word.
        return all(_normalize_words(part).strip() in self._user_words for part in _OMISSION.split(statement))

    def has_quotation(self, quotation: str) -> bool:
        """Return whether text by any author contains `quotation`, ignoring punctuation and markup."""
        parts = (_WORD.findall(part) for part in _OMISSION.split(quotation.lower()))
        return self.has_statement(quotation) or all(
            re.search(r"\W+".join(words), self.text) for words in parts
        )


def find_unsupported_items(summary: str, sources: list[SourceText]) -> SummaryItems:
    """Return the identifiers and quotations in `summary` that occur in none of `sources`."""

    def filter_unsupported_items(
        predicate: Callable[[SourceText, str], bool], items: Iterable[str]
    ) -> list[str]:
        return [item for item in items if not any(predicate(source, item) for source in sources)]

    statements = filter_unsupported_items(SourceText.has_statement, extract_recorded_statements(summary))
    statements += filter_unsupported_items(
        SourceText.has_quotation, _iter_user_quotations(split_summary(summary).before)
    )
    return SummaryItems.from_items(
        statements,
        filter_unsupported_items(
            SourceText.has_name, sorted(extract_identifiers(_NON_IDENTIFIER.sub("", summary)))
        ),
    )


def parse_omitted_count(summary: str | None) -> int:
    """Return the number of omitted user sentences that the record in `summary` reports, or 0."""
    match = _OMITTED_COUNT.search(split_summary(summary or "").record or "")
    return int(match[1]) if match else 0


def _iter_user_quotations(llm_summary: str) -> Iterator[str]:
    """Yield the quotations in `llm_summary` whose line or heading refers to the user."""
    heading = ""
    for line in llm_summary.splitlines():
        if line.startswith("#") or line.rstrip("* ").endswith(":"):
            heading = line
        if _ATTRIBUTION.search(line) or _ATTRIBUTION.search(heading):
            yield from (text for text in _QUOTATION.findall(line) if text.count(" ") > 2)
