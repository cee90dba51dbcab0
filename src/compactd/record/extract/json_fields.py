"""Extracts the fields of JSON tool results, grouped by the object that they describe."""

import re
from collections.abc import Iterator
from itertools import islice

import msgspec

from compactd.history.messages import Json
from compactd.history.secrets import redact_json
from compactd.record.layout import FIELD_SEPARATOR
from compactd.record.models.facts import ToolActivity
from compactd.record.text.sentences import strip_base64_data, truncate_line

_MAX_ENTRIES = 24
MAX_FIELD_CHARS = 200  # A longer field is prose.
_ID_KEY = re.compile(
    r"(?:^|[_.-])(?:ids?|identifier|number|ref|reference|code|sku|uuid|key)$|[a-z]Ids?$", re.I
)

MAX_ARGUMENTS = 8
KEY_SCAN_CHARS = 60
_MAX_LIST_VALUES = 12
_MAX_DEPTH = 3
_MAX_NESTED_FIELDS = 8
_MAX_OPTION_FIELDS = 6
_MAX_KEY_CHARS = 40
_MAX_FORMATTED_FIELD_CHARS = 140
_MAX_ARGUMENTS_CHARS = 200
_MAX_SUBJECT_CHARS = 80
_MAX_ID_LIST_CHARS = 100
_MIN_ROW_COUNT = 3  # A result with at least this many objects is a list of rows.


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float) and value != ""


def is_flat_value(value: object) -> bool:
    """Return whether `value` is a string, a number, or a list of those."""
    return _is_scalar(value) or (
        isinstance(value, list) and bool(value) and all(map(_is_scalar, value[:_MAX_LIST_VALUES]))
    )


def format_field(key: str, value: object) -> str:
    """Format a flat `value` as "key=value"."""
    text = ", ".join(map(str, value[:_MAX_LIST_VALUES])) if isinstance(value, list) else str(value)
    return truncate_line(
        f"{truncate_line(key, _MAX_KEY_CHARS)}={strip_base64_data(text)}", _MAX_FORMATTED_FIELD_CHARS
    ).replace(FIELD_SEPARATOR, ", ")


def format_tool_call(tool_name: str, arguments: Json, max_fields: int) -> str:
    """Format a call of `tool_name` with up to `max_fields` of its `arguments`, with secrets redacted."""
    redacted_arguments = redact_json(
        {key: value for key, value in islice(arguments.items(), MAX_ARGUMENTS) if is_flat_value(value)}
    )
    fields = (
        format_field(key, value)
        for key, value in redacted_arguments.items()
        if len(str(value)) <= MAX_FIELD_CHARS
    )
    return f"{tool_name}({truncate_line(', '.join(islice(fields, max_fields)), _MAX_ARGUMENTS_CHARS)})"


def decode_json_output(output: str) -> object:
    """Decode `output` as a JSON object or array and redact it. Return `None` if it is neither."""
    try:
        return redact_json(msgspec.json.decode(output)) if output.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _find_id_key(entity: Json) -> str:
    return next(
        (key for key, value in entity.items() if _ID_KEY.search(key[-KEY_SCAN_CHARS:]) and _is_scalar(value)),
        "",
    )


def _iter_field_entries(entity: Json, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield `(key, text)` for each field of `entity`. A nested object is one entry, including its ID."""
    for key, value in islice(entity.items(), _MAX_ENTRIES):
        if is_flat_value(value):
            if not depth and len(str(value)) <= MAX_FIELD_CHARS:
                yield key, format_field(key, value)
        elif depth < _MAX_DEPTH:
            for child in value[:_MAX_ENTRIES] if isinstance(value, list) else [value]:
                if isinstance(child, dict):
                    yield from _iter_nested_entries(key, child, depth)


def _iter_nested_entries(key: str, child: Json, depth: int) -> Iterator[tuple[str, str]]:
    pairs = list(islice(child.items(), _MAX_NESTED_FIELDS))
    id_key = _find_id_key(child)
    if id_key and "name" not in child:
        # An object without a name is described by its nested objects, such as a product's options.
        options = [value for _, value in pairs if isinstance(value, dict)]
        pairs += [pair for option in options for pair in islice(option.items(), _MAX_OPTION_FIELDS)]
    if fields := ", ".join(format_field(name, value) for name, value in pairs if is_flat_value(value)):
        entry = f"{{{fields}}}" if id_key else f"{truncate_line(key, _MAX_KEY_CHARS)} {{{fields}}}"
        yield entry, entry
    if not id_key:
        yield from _iter_field_entries(child, depth + 1)


def add_json_values(tools: ToolActivity, call: str, output: str) -> tuple[str, str] | None:
    """Add the JSON objects in `output` to `tools`. Return their IDs and prose, or `None` without objects."""
    entities = _find_result_objects(decode_json_output(output))
    if not entities:
        return None
    are_rows = len(entities) >= _MIN_ROW_COUNT
    ids = []
    for index, entity in enumerate(entities[:_MAX_ENTRIES]):
        if id_key := _find_id_key(entity):
            id_value = entity.pop(id_key)
            subject = format_field(id_key, id_value)
            if str(id_value) not in call:
                ids.append(subject)
        else:
            subject = truncate_line(call, _MAX_SUBJECT_CHARS) + (f" #{index + 1}" if index else "")
        subject = subject.replace(": ", " ")
        if not are_rows:
            tools.row_subjects.discard(subject)
        elif subject not in tools.values:
            tools.row_subjects.add(subject)
        # A later result overwrites the fields and all nested objects of the same subject.
        previous_entries = tools.values.pop(subject, {}).items()
        tools.values[subject] = {
            key: entry for key, entry in previous_entries if key not in entity and entry[-1] != "}"
        }
        tools.values[subject].update(_iter_field_entries(entity))
    detail = truncate_line(", ".join(ids), _MAX_ID_LIST_CHARS)
    if ids and are_rows:
        detail = f"{len(entities)} results: {detail}"
    prose = "\n".join(
        text for text in entities[0].values() if isinstance(text, str) and len(text) > MAX_FIELD_CHARS
    )
    return detail, prose


def _find_result_objects(result: object) -> list[Json]:
    """Return the top-level objects of `result`, and the identified child of a sole object without an ID."""
    items = result if isinstance(result, list) else [result]
    entities = [item for item in items if isinstance(item, dict)]
    if len(entities) == 1 and not _find_id_key(wrapper := entities[0]):
        # The confirmation of a change often wraps the changed object.
        nested_keys = [
            key for key, value in wrapper.items() if isinstance(value, dict) and _find_id_key(value)
        ]
        if len(nested_keys) == 1:
            entities.append(wrapper.pop(nested_keys[0]))
    return entities
