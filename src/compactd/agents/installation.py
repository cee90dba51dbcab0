"""Hook installation in a dedicated directory, without deleting or overwriting the user's files."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

import msgspec

from compactd.errors import CompactdError

_MANIFEST_NAME = ".installed-by-compactd"


class _Manifest(msgspec.Struct):
    """The files and directories that `install` created. The manifest also marks directory ownership."""

    created_parent_count: int
    digests: dict[str, str]
    """The SHA-256 digest of each installed file, by relative path."""


@dataclass(frozen=True, slots=True)
class HookChange:
    """The result of installing or uninstalling a hook."""

    has_changed: bool
    user_paths: list[str]
    """The relative paths of what remains in the directory and was not written by `install`."""


def install_hook(directory: Path, files: dict[str, str]) -> HookChange:
    """Write the `files` that are missing or outdated in `directory`, and remove obsolete installed files."""
    with _require_managed_directory(directory):
        if not directory.exists():
            parent_count = len(list(takewhile(lambda parent: not parent.exists(), directory.parents)))
            directory.mkdir(parents=True)
            _write_manifest(directory, _Manifest(parent_count, {}))
        manifest = _read_manifest(directory, files)
        digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
        stale_names = [name for name in files if _hash_file(directory / name) != digests[name]]
        obsolete_names = manifest.digests.keys() - files.keys()
        _remove_files(directory, [*stale_names, *obsolete_names], manifest)
        for name in stale_names:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(files[name].encode())
        _write_manifest(directory, _Manifest(manifest.created_parent_count, digests))
        return HookChange(bool(stale_names or obsolete_names), _list_user_paths(directory, files))


def uninstall_hook(directory: Path, file_names: Iterable[str]) -> HookChange:
    """Remove the installed files, and the directories created for them if they are then empty.

    `file_names` are the installed files if the manifest does not list them.
    """
    with _require_managed_directory(directory):
        if not directory.exists():
            return HookChange(False, [])
        manifest = _read_manifest(directory, file_names)
        _remove_files(directory, manifest.digests, manifest)
        user_paths = _list_user_paths(directory, ())
        if user_paths or directory.is_symlink():
            # Without a manifest, a later `install` would reject the directory.
            _write_manifest(directory, _Manifest(manifest.created_parent_count, {}))
        else:
            (directory / _MANIFEST_NAME).unlink()
            _remove_empty_directories([directory, *directory.parents[: manifest.created_parent_count]])
        return HookChange(bool(manifest.digests), user_paths)


def _read_manifest(directory: Path, default_names: Iterable[str]) -> _Manifest:
    manifest: _Manifest | int = msgspec.json.decode(
        (directory / _MANIFEST_NAME).read_bytes(), type=_Manifest | int
    )
    if isinstance(manifest, int):
        # The first manifest format contains only `created_parent_count`.
        return _Manifest(manifest, {name: _hash_file(directory / name) or "" for name in default_names})
    return manifest


def _write_manifest(directory: Path, manifest: _Manifest) -> None:
    path, data = directory / _MANIFEST_NAME, msgspec.json.encode(manifest)
    if not path.exists() or path.read_bytes() != data:
        path.write_bytes(data)


def _hash_file(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _remove_files(directory: Path, names: Iterable[str], manifest: _Manifest) -> None:
    """Delete each of `names` that matches `manifest`. Rename the others, so that they are not loaded."""
    for name in names:
        path = directory / name
        if _hash_file(path) == manifest.digests.get(name, ""):
            path.unlink()
        elif os.path.lexists(path):
            backup_paths = (Path(f"{path}.{number}.bak") for number in count(1))
            path.rename(next(backup for backup in backup_paths if not os.path.lexists(backup)))
        _remove_empty_directories(directory / parent for parent in Path(name).parents[:-1])


def _remove_empty_directories(directories: Iterable[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()


def _list_user_paths(directory: Path, installed_names: Iterable[str]) -> list[str]:
    """Return the files and empty directories under `directory` that `install` did not create."""
    paths = {path.relative_to(directory) for path in directory.rglob("*")}
    parents = {parent for path in paths for parent in path.parents}
    return sorted(map(str, paths - parents - set(map(Path, [_MANIFEST_NAME, *installed_names]))))


@contextmanager
def _require_managed_directory(directory: Path) -> Iterator[None]:
    try:
        if os.path.lexists(directory) and not (directory / _MANIFEST_NAME).exists():
            raise CompactdError(
                f"Directory {directory} was not created by compactd. Move or remove it first."
            )
        yield
    except (OSError, ValueError) as error:
        raise CompactdError(f"Cannot modify {directory}: {error}") from error
