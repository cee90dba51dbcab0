"""Decodes request bodies and enforces the limits on their size and nesting depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress, count
from operator import ne
from typing import Any

import msgspec

from compactd.errors import ApiError
from compactd.history.messages import Json

MEGABYTE = 1024 * 1024
MAX_REQUEST_BYTES = 32 * MEGABYTE
MAX_AUTO_REQUEST_BYTES = 256 * MEGABYTE
MAX_DEPTH = 128

RawFields = dict[str, Any]
"""A JSON object whose lists contain `msgspec.Raw` items."""

_INCREMENTAL_DECODE_THRESHOLD_BYTES = 8 * MEGABYTE
_decode_fields = msgspec.json.Decoder(
    dict[str, list[msgspec.Raw] | Json | str | float | int | bool | None]
).decode


def exceeds_max_depth(value: object) -> bool:
    """Return whether the JSON `value` is nested more than `MAX_DEPTH` levels deep."""
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return False
    return True


def decode_request(data: bytes) -> Any:
    """Decode the JSON in `data`. Raise a 400 `ApiError` if it is invalid or exceeds `MAX_DEPTH`."""
    # Decoding a large body in one call would block all other threads on the GIL.
    if len(data) > _INCREMENTAL_DECODE_THRESHOLD_BYTES and (raw_fields := decode_raw_fields(data)):
        return decode_list_items(raw_fields, {}, {})
    with _translate_json_errors():
        return _check_nesting_depth(msgspec.json.decode(data))


def decode_raw_fields(data: bytes) -> RawFields | None:
    """Decode the JSON object in `data`, leaving list items raw. Return `None` for any other input."""
    try:
        return _decode_fields(data)
    except (ValueError, RecursionError):
        return None


def decode_list_items(raw_fields: RawFields, previous_fields: RawFields, previous_body: Json) -> Json:
    """Decode the list items of `raw_fields`.

    An item whose bytes equal those at its index in `previous_fields` is reused from `previous_body`.
    """
    body = dict(raw_fields)
    unchecked_fields = dict(raw_fields)
    with _translate_json_errors():
        for name, items in raw_fields.items():
            if isinstance(items, list):
                previous_items = previous_fields[name] if isinstance(previous_fields.get(name), list) else []
                changed_indexes = [
                    *compress(count(), map(ne, items, previous_items)),
                    *range(len(previous_items), len(items)),
                ]
                body[name] = previous_body[name][: len(items)] if previous_items else []
                body[name] += [None] * (len(items) - len(previous_items))
                for index in changed_indexes:
                    body[name][index] = msgspec.json.decode(items[index])
                unchecked_fields[name] = [body[name][index] for index in changed_indexes]
        _check_nesting_depth(unchecked_fields)
    return body


def _check_nesting_depth(value: Any) -> Any:
    """Return `value`, or raise `RecursionError` if it exceeds `MAX_DEPTH`."""
    if exceeds_max_depth(value):
        raise RecursionError
    return value


@contextmanager
def _translate_json_errors() -> Iterator[None]:
    """Convert JSON decoding errors to a 400 `ApiError`."""
    try:
        yield
    except msgspec.DecodeError as error:
        is_truncated = "truncated" in str(error)
        hint = " The body is truncated, or a string contains a lone surrogate." if is_truncated else ""
        raise ApiError(400, f"The request body is not valid JSON: {error}.{hint}") from None
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The request body is not valid JSON: invalid UTF-8 ({error.reason}).") from None
    except RecursionError:
        raise ApiError(400, f"The request body is nested more than {MAX_DEPTH} levels deep.") from None
