"""Loads and validates settings from options and `COMPACTD_*` environment variables."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, get_origin
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from compactd.apis.json_values import PositiveInt
from compactd.engine.model.upstream import Upstream
from compactd.engine.policy import Policy
from compactd.errors import CompactdError


class ConfigError(CompactdError, ValueError):
    """An option or environment variable has an invalid value."""


class Settings(Policy, frozen=True, kw_only=True):
    """The options of `compactd serve`. The other commands and the library use a subset."""

    upstream: str | None = None
    api: Literal["openai", "responses", "anthropic"] = "openai"
    timeout: Annotated[float, Meta(gt=0, le=1e7)] = 3600
    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8787
    workers: PositiveInt = 1
    max_requests: PositiveInt = 1024
    store: str | None = None
    allow_host: tuple[str, ...] = ()

    @classmethod
    def from_options(
        cls, options: Mapping[str, Any], format_name: Callable[[str], str] | None = None
    ) -> Self:
        """Validate `options`, treating None as unset. Errors format each option's name with `format_name`."""
        format_name = format_name or format_setting_name
        try:
            set_options = {name: value for name, value in options.items() if value is not None}
            settings = msgspec.convert(set_options, cls, strict=False)
        except msgspec.ValidationError as error:
            error_message, _, field_path = str(error).rpartition(" - at `$.")
            name = re.split(r"\W", field_path)[0]
            raise ConfigError(f"{format_name(name)}: {_ERROR_HINTS.get(name, error_message)}.") from None
        if settings.upstream is not None and not _is_base_url(settings.upstream):
            raise ConfigError(
                f"{format_name('upstream')}: expected a base URL such as http://localhost:11434/v1, with no "
                "query and no password. Set the API key in COMPACTD_UPSTREAM_KEY."
            )
        if settings.record == "never" and settings.summarizer == "extractive":
            raise ConfigError(
                f"{format_name('record')}: 'never' cannot be combined with the extractive summarizer."
            )
        return settings

    @classmethod
    def from_keywords(cls, **options: object) -> Self:
        """Validate a Python caller's keyword arguments. Errors name the keyword instead of the flag."""
        return cls.from_options(options, str)

    @classmethod
    def from_options_and_env(cls, options: Mapping[str, Any], names: tuple[str, ...] | None = None) -> Self:
        """Validate `options`, reading the unset ones in `names` (default: all) from environment variables."""
        values = {}
        for field in msgspec.structs.fields(cls):
            text = os.environ.get(_get_env_var_name(field.name), "").strip()
            if text and (names is None or field.name in names):
                values[field.name] = _parse_env_value(field.name, text, get_origin(field.type) is tuple)
        return cls.from_options(
            values | {name: value for name, value in options.items() if value is not None}
        )

    def to_env(self) -> dict[str, str]:
        """Return these settings as the environment variables that a worker process reads."""
        values = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return {
            _get_env_var_name(name): ",".join(value) if isinstance(value, tuple) else str(value)
            for name, value in values.items()
        }

    def build_upstream(self) -> Upstream | None:
        """Create the adapter for `upstream` and `api`, or return None if `upstream` is unset."""
        if self.upstream is None:
            return None
        # Imported lazily, so that a compaction without a model starts sooner.
        from compactd.upstreams.factory import create_upstream

        return create_upstream(self.upstream, self.api)


_ERROR_HINTS = {
    "api": "expected openai, responses or anthropic",
    "summarizer": "expected model or extractive",
    "record": "expected auto, always or never",
    "keep_thinking": "expected MODEL=TURNS or MODEL=all",
    "ahead": "expected true or false",
    "auto": "expected true or false",
    "recall": "expected true or false",
}
_CASE_INSENSITIVE_SETTINGS = ("api", "summarizer", "record", "ahead", "auto", "recall")
_BOOLEAN_ALIASES = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def format_setting_name(name: str) -> str:
    """Return the flag and the environment variable of the setting `name`, for an error message."""
    return f"--{name.replace('_', '-')} ({_get_env_var_name(name)})"


def parse_comma_list(text: str) -> list[str]:
    """Split `text` at commas, and return the stripped, non-empty items."""
    return [item for part in text.split(",") if (item := part.strip())]


def _get_env_var_name(name: str) -> str:
    return f"COMPACTD_{name.upper()}"


def _parse_env_value(name: str, text: str, is_list: bool) -> object:
    if is_list:
        return parse_comma_list(text)
    return _BOOLEAN_ALIASES.get(text.lower(), text.lower()) if name in _CASE_INSENSITIVE_SETTINGS else text


def _is_base_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        has_only_allowed_parts = (
            text.isprintable() and " " not in text and not (url.query or url.fragment or "@" in url.netloc)
        )
        return (
            url.scheme in ("http", "https")
            and bool(url.hostname)
            and url.port != 0
            and has_only_allowed_parts
        )
    except ValueError:
        return False
