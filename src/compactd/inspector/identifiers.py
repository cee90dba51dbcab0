"""Extract paths, names and IDs from text."""

import re
from collections.abc import Iterator
from functools import lru_cache

from compactd.record.layout import ROOT_MARK, ROOT_NOTE
from compactd.record.text.tokens import iter_chunks

# A translation table splits bytes many times faster than a regex, and most words repeat.
_WORD_BYTE_TABLE = bytes(
    byte if byte > 127 or chr(byte).isalnum() or chr(byte) in "_./-@~+(" else 32 for byte in range(256)
)
_IDENTIFIER_RUN = re.compile(r"[A-Za-z0-9_./@~\u00c0-\u024f\u0370-\u052f-]+")
_EXTENSION = re.compile(r"[A-Za-z][A-Za-z0-9]{0,5}")
_KNOWN_EXTENSION = re.compile(
    r"\.(?<=\w\.)(?:py|pyi|ipynb|[cm]?[jt]sx?|go|rs|rb|java|kt|swift|cs|cpp|cc|hpp|php|sh|sql|md|mdx|rst|txt|jsonl?|ya?ml"
    r"|toml|ini|cfg|lock|html|css|scss|vue|xml|csv|pdf|docx|xlsx|png|jpg|svg|tf|nix|proto)$"
)
_FILE_WITHOUT_EXTENSION = re.compile(
    r"(?:^|/)(?:(?:Docker|Container|Make|Just|Gem|Rake|Proc|Pip|Brew|Vagrant|Jenkins|Caddy)file(?:\.\w+)?"
    r"|CODEOWNERS|\.env(?:\.\w+)*|\.\w+(?:ignore|rc|config|-versions?)|\.git(?:attributes|modules)|\.htaccess)$"
)
_NAME_FEATURE = re.compile(
    r"[a-z][A-Z]|[A-Z]{2}[a-z]{2}|[^\W_]_+[^\W_]|^_{1,2}[^\W_]{3}|[A-Za-z]-?\d\d|\d[A-Za-z]+\d|^\d{5,}$"
)
_ADDRESS = re.compile(
    r"[\w.-]+@[\w-]+\.[\w.-]*[a-z]{2}|\d{1,3}(?:\.\d{1,3}){3}|\d{3}-\d{3}-\d{4}|v\d+\.\d+\.\d+\S*"
)
_ENCODED = re.compile(rb"(?=\d*(?:\D++\d++){3})[A-Za-z0-9+/]+")  # base64, or a secret in an unknown format
_REVISION_RANGE = re.compile(r"\.\.(?<=\w\.\.)")  # origin/main..HEAD
_LEADING_PUNCTUATION = re.compile(r"^(?:[-@]|\.{1,3}/|\.{2,})+")
_TRANSIENT = re.compile(r"\d{4}-\d\d-\d\dT|0x[0-9a-f]{8}")  # times and memory addresses
_MAX_PATH_CHARS = 200
_MAX_NAME_CHARS = 72
_MIN_NAME_CHARS = 5
_MIN_WORD_BYTES = 4
_MAX_WORD_BYTES = 2000
_MIN_ENCODED_BYTES = 32


def is_path(identifier: str) -> bool:
    """Return whether `identifier` is a file path."""
    if _FILE_WITHOUT_EXTENSION.search(identifier):
        return True
    if "." not in identifier:
        return False
    if "/" in identifier:
        return _EXTENSION.fullmatch(identifier.rpartition(".")[2]) is not None and not _REVISION_RANGE.search(
            identifier
        )
    return _KNOWN_EXTENSION.search(identifier) is not None


def iter_path_suffixes(path: str) -> Iterator[str]:
    """Yield the suffixes of `path`, removing one more leading directory each time."""
    while path := path.partition("/")[2]:
        yield path


def _parse_identifier_candidate(run: str) -> list[str]:
    if run.isidentifier() and not is_path(run):
        return [run] if _MIN_NAME_CHARS <= len(run) <= _MAX_NAME_CHARS and _NAME_FEATURE.search(run) else []
    run = _LEADING_PUNCTUATION.sub("", run.rstrip("./-@~"))
    if run.startswith("//"):  # a URL without its scheme
        return [run[2:]] if "/" in run[2:] and "@" not in run else []
    if is_path(run):
        return [run[2:] if run.startswith(("a/", "b/")) else run]
    if _ADDRESS.fullmatch(run):
        return [run]
    if "/" in run or _TRANSIENT.match(run):
        return []
    return [
        part
        for part in re.split("[.@~]", run)
        if _MIN_NAME_CHARS <= len(part) <= _MAX_NAME_CHARS and _NAME_FEATURE.search(part)
    ]


def _extract_word_identifiers(word: bytes) -> tuple[str, ...]:
    word = word.rstrip(b".(")
    is_plain = word.isalpha() and (word.islower() or (word.istitle() and not word.endswith(b"file")))
    if len(word) < _MIN_WORD_BYTES or is_plain:
        return ()
    if len(word) > _MAX_PATH_CHARS and (word.isascii() or len(word) > _MAX_WORD_BYTES):
        return ()
    return _parse_word(word)


@lru_cache(maxsize=1 << 15)
def _parse_word(word: bytes) -> tuple[str, ...]:
    if len(word) >= _MIN_ENCODED_BYTES and _ENCODED.fullmatch(word) and not word.islower():
        return ()
    if word.isascii() and b"+" not in word:
        return tuple(_parse_identifier_candidate(word.decode()))
    return tuple(
        name
        for run in _IDENTIFIER_RUN.findall(word.decode(errors="replace"))
        for name in _parse_identifier_candidate(run)
    )


def split_words(text: str) -> list[bytes]:
    """Split `text` into words. A function name retains its trailing `(`."""
    return text.encode(errors="replace").translate(_WORD_BYTE_TABLE).replace(b"(", b"( ").split()


def extract_identifiers(text: str) -> set[str]:
    """Return the paths, names and IDs in `text`, with a summary's abbreviated paths expanded."""
    if root := text.partition(f"\n{ROOT_NOTE}")[2].partition("\n")[0]:
        text = text.replace(ROOT_MARK, root[:_MAX_PATH_CHARS])
    words = {word for chunk in iter_chunks(text) for word in split_words(chunk)}
    return {name for word in words for name in _extract_word_identifiers(word)}
