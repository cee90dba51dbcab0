"""Lenient access to JSON from upstreams, in which any field may be missing, null or of the wrong type."""

from contextlib import suppress
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec

from compactd.apis.surrogates import repair_surrogates
from compactd.history.messages import Json

StructT = TypeVar("StructT", bound=msgspec.Struct)
PositiveInt = Annotated[int, msgspec.Meta(gt=0)]

_get_struct_fields = cache(msgspec.structs.fields)


def parse_json(data: bytes) -> Any:
    """Return the value that `data` encodes, or None if it is not JSON."""
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        repaired = repair_surrogates(data)
        return None if repaired == data else parse_json(repaired)


def convert_struct(value: object, struct_type: type[StructT]) -> StructT:
    """Convert `value` to `struct_type`, using the default for each missing or invalid field.

    Fields whose type is a struct are converted recursively.
    Raise `msgspec.ValidationError` only if a missing or invalid field has no default.
    """
    with suppress(msgspec.ValidationError):
        return msgspec.convert(value, struct_type)
    valid_fields = {}
    for field in _get_struct_fields(struct_type):
        if isinstance(value, dict) and field.name in value:
            with suppress(msgspec.ValidationError):
                valid_fields[field.name] = _convert_field(value[field.name], field.type)
    return msgspec.convert(valid_fields, struct_type)


def convert_items(value: object, item_type: type[StructT]) -> list[StructT]:
    """Convert the objects in the list `value` to `item_type`, skipping those that lack a required field."""
    items = []
    for item in filter_json_objects(value):
        with suppress(msgspec.ValidationError):
            items.append(convert_struct(item, item_type))
    return items


def _convert_field(value: object, field_type: Any) -> object:
    if isinstance(field_type, type) and issubclass(field_type, msgspec.Struct):
        return convert_struct(value, field_type)
    return msgspec.convert(value, field_type)


def parse_positive_int(value: object) -> int | None:
    """Return `value` if it is a positive integer, otherwise None."""
    return value if type(value) is int and value > 0 else None


def filter_json_objects(value: object) -> list[Json]:
    """Return the JSON objects in `value`, or an empty list if `value` is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_nested_value(value: object, *keys: str) -> object:
    """Return the element of `value` at the path `keys`, or None if the path does not exist."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
