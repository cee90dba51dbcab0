"""The location of the store that contains sessions and cached summaries."""

import os
from pathlib import Path

from compactd.runtime.keys import get_home_directory
from compactd.store.database import DEFAULT_DATABASE_FILENAME, parse_store_url
from compactd.store.errors import StoreError


def resolve_store_location(location: str | os.PathLike[str] | None, *, must_exist: bool = False) -> str:
    """Return `location`, or the path of the default SQLite file if it is None.

    With `must_exist`, raise `StoreError` if `location` names a missing file, so that a mistyped path does
    not look like an empty store. The default file is exempt, because it is created on first use.
    """
    if location is None:
        return str(get_home_directory() / DEFAULT_DATABASE_FILENAME)
    if must_exist and is_store_file_missing(location):
        raise StoreError(f"Store file not found: {parse_store_url(location).database or ':memory:'}")
    return os.fspath(location)


def is_store_file_missing(location: str | os.PathLike[str]) -> bool:
    """Return whether `location` names a SQLite database that has no file."""
    url = parse_store_url(location)
    return url.drivername == "sqlite" and not Path(url.database or "").is_file()
