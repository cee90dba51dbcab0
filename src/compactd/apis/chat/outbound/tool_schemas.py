"""Rewrites JSON Schemas for upstreams that support only a subset of the specification."""

from collections.abc import Collection
from typing import Any

from compactd.history.messages import Json, encode_json, omit_keys

_DEFINITION_KEYS = ("$defs", "definitions")
# Inlining nested references can take exponential space.
_MAX_INLINED_CHARS = 100_000
_MAX_REFERENCE_DEPTH = 8


def inline_references(schema: Json) -> Json:
    """Return `schema` with each `$ref` inlined. Definitions are kept if a `$ref` remains, as in a cycle."""
    targets = {
        f"#/{section}/{name}": target
        for section in _DEFINITION_KEYS
        if isinstance(schema.get(section), dict)
        for name, target in schema[section].items()
        if isinstance(target, dict)
    }
    available_chars = _MAX_INLINED_CHARS

    def inline_nested_references(value: Any, ancestors: tuple[str, ...]) -> Any:
        nonlocal available_chars
        if isinstance(value, list):
            return [inline_nested_references(item, ancestors) for item in value]
        if not isinstance(value, dict):
            return value
        reference = str(value.get("$ref"))
        inlined_fields = {key: inline_nested_references(item, ancestors) for key, item in value.items()}
        if (
            reference not in targets
            or reference in ancestors
            or available_chars < 0
            or len(ancestors) == _MAX_REFERENCE_DEPTH
        ):
            return inlined_fields
        available_chars -= len(encode_json(targets[reference]))
        target = inline_nested_references(targets[reference], (*ancestors, reference))
        return target | {key: item for key, item in inlined_fields.items() if key != "$ref" and item != {}}

    inlined_schema: Json = inline_nested_references(omit_keys(schema, "$schema", *_DEFINITION_KEYS), ())
    return (
        omit_keys(schema, "$schema") | inlined_schema
        if '"$ref"' in encode_json(inlined_schema)
        else inlined_schema
    )


def describe_unsupported_keywords(schema: Json, supported_keywords: Collection[str]) -> Json:
    """Copy each `schema` property's keywords that are not in `supported_keywords` to its description."""
    if not isinstance(schema.get("properties"), dict):
        return schema
    properties = dict(schema["properties"])
    for name, property_schema in properties.items():
        if isinstance(property_schema, dict) and (
            unsupported := _find_unsupported_keywords(property_schema, supported_keywords)
        ):
            description = (
                f"{property_schema.get('description') or ''} Schema: {encode_json(unsupported)}".lstrip()
            )
            properties[name] = {**property_schema, "description": description}
    return {**schema, "properties": properties}


def _find_unsupported_keywords(schema: Json, supported_keywords: Collection[str]) -> Json:
    unsupported = omit_keys(schema, "title", *supported_keywords)
    options = schema.get("anyOf")
    if isinstance(options, list) and any(
        isinstance(option, dict) and _find_unsupported_keywords(option, supported_keywords)
        for option in options
    ):
        unsupported["anyOf"] = options
    return unsupported


def requires_all_properties(schema: object) -> bool:
    """Return whether each object in `schema` requires all its properties and allows no others."""
    if isinstance(schema, list):
        return all(map(requires_all_properties, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object":
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        if not isinstance(properties, dict) or not isinstance(required, list):
            return False
        if schema.get("additionalProperties") is not False or properties.keys() - set(map(str, required)):
            return False
    return all(map(requires_all_properties, schema.values()))
