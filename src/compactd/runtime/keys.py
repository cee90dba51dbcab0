"""Loads API keys and signing keys from environment variables, and stores the generated signing key."""

import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from compactd.history.signing import MIN_KEY_LENGTH, Signer
from compactd.runtime.settings import ConfigError, parse_comma_list

_SIGNING_KEYS_ENV_VAR = "COMPACTD_SIGNING_KEYS"
_KEY_FILE_NAME = "signing.key"
_GENERATED_KEY_BYTES = 32


def get_home_directory() -> Path:
    """Return compactd's home directory, without creating it."""
    if directory := os.environ.get("COMPACTD_HOME"):
        return Path(directory).expanduser()
    from platformdirs import user_data_path

    return user_data_path("compactd", appauthor=False)


def get_upstream_key() -> str | None:
    """Return the upstream API key from `COMPACTD_UPSTREAM_KEY`, or None if it is unset."""
    key = os.environ.get("COMPACTD_UPSTREAM_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("COMPACTD_UPSTREAM_KEY: expected a single line of printable ASCII.")
    return key or None


def get_api_keys() -> list[str]:
    """Return the client keys in `COMPACTD_API_KEYS`. An empty list disables authentication."""
    text = os.environ.get("COMPACTD_API_KEYS", "")
    if text.strip() and not parse_comma_list(text):
        raise ConfigError("COMPACTD_API_KEYS: expected a comma-separated list with at least one key.")
    return parse_comma_list(text)


def load_or_create_signer(keys: Sequence[str] | str | None = None) -> Signer:
    """Return a signer for `keys`, `COMPACTD_SIGNING_KEYS` or the key file, which is created if needed."""
    if keys is not None:
        return _create_signer(parse_comma_list(keys) if isinstance(keys, str) else keys, "signing_keys")
    try:
        if (configured_signer := load_signer()) is not None:
            return configured_signer
        _create_key_file(get_home_directory() / _KEY_FILE_NAME)
        return _read_key_file(get_home_directory() / _KEY_FILE_NAME)
    except OSError as error:
        raise ConfigError(
            f"Cannot read or create the signing key in {get_home_directory()}: {error.strerror}. "
            f"Set COMPACTD_HOME or {_SIGNING_KEYS_ENV_VAR}."
        ) from error


def load_signer() -> Signer | None:
    """Return a signer for `COMPACTD_SIGNING_KEYS` or the key file, or None if neither exists."""
    if keys := parse_comma_list(os.environ.get(_SIGNING_KEYS_ENV_VAR, "")):
        return _create_signer(keys, _SIGNING_KEYS_ENV_VAR)
    path = get_home_directory() / _KEY_FILE_NAME
    return _read_key_file(path) if path.exists() else None


def _read_key_file(path: Path) -> Signer:
    try:
        return _create_signer(path.read_text(encoding="utf-8-sig").replace(",", " ").split(), str(path))
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: the key file is not valid UTF-8. Save it as UTF-8.") from None


def _create_signer(keys: Sequence[str], source: str) -> Signer:
    if not keys or any(len(key) < MIN_KEY_LENGTH for key in keys):
        raise ConfigError(f"{source}: each signing key must have at least {MIN_KEY_LENGTH} characters.")
    return Signer(keys)


def _create_key_file(path: Path) -> None:
    """Create the key file atomically with a hard link, so that concurrent processes read the same key."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".key-") as temporary_file:
        temporary_file.write(secrets.token_urlsafe(_GENERATED_KEY_BYTES) + "\n")
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        with suppress(FileExistsError):
            os.link(temporary_file.name, path)
