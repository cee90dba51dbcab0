"""Tests lenient conversion of upstream JSON to structs."""

import msgspec
import pytest

from compactd.apis.json_values import PositiveInt, convert_items, convert_struct


class Limits(msgspec.Struct, frozen=True):
    window: PositiveInt | None = None
    vision: bool = True


class Model(msgspec.Struct):
    id: str
    limits: Limits = Limits()


@pytest.mark.parametrize("window", [None, 0, -1, 1.5, True, "8", [], {}])
def test_convert_struct_defaults_only_the_invalid_field(window):
    value = {"id": "m", "limits": {"window": window, "vision": False}}
    assert convert_struct(value, Model) == Model("m", Limits(None, False))


@pytest.mark.parametrize("value", [None, "text", 7, [{"window": 8}]])
def test_convert_struct_returns_defaults_for_non_object(value):
    assert convert_struct(value, Limits) == Limits()


def test_convert_items_skips_items_without_required_field():
    items = [None, {}, {"id": 7}, {"id": "m", "limits": None}]
    assert convert_items(items, Model) == [Model("m")]
