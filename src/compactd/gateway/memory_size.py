"""Estimates an upper bound for the memory that a cached request retains, measuring only changed items."""

from itertools import compress, count
from operator import is_not
from sys import getsizeof
from typing import Any, NamedTuple

from compactd.apis.protocol import ClientRequest
from compactd.apis.responses.inbound.splicing import ResponsesRequest
from compactd.engine.object_size import compute_object_size_bytes

# The overhead of a list item: its `msgspec.Raw`, its size, and the parser's indexes and call IDs.
_BYTES_PER_ITEM = 256
_BYTES_PER_LIST = 4 * _BYTES_PER_ITEM


class MeasuredList(NamedTuple):
    """A list in a request, and the size of each item in bytes."""

    items: list[Any]
    sizes: list[int]


MeasuredLists = dict[tuple[str, str], MeasuredList]
_EMPTY_LIST = MeasuredList([], [])


def compute_request_size_bytes(request: ClientRequest, previous: MeasuredLists) -> tuple[int, MeasuredLists]:
    """Return the size in bytes of the body and view of `request`, and the updated `previous`."""
    seen_ids: set[int] = set()
    lists: MeasuredLists = {}
    size = 0
    parts = {"body": request.body} | ({} if request.view is request.body else {"view": request.view})
    for part_name, fields in parts.items():
        other_fields = {}
        for name, value in fields.items():
            if isinstance(value, list):
                key = part_name, name
                lists[key] = _compute_item_sizes(value, previous.get(key, _EMPTY_LIST), seen_ids)
                size += sum(lists[key].sizes) + getsizeof(name) + _BYTES_PER_LIST
            else:
                other_fields[name] = value
        size += compute_object_size_bytes(other_fields, seen_ids)
    if isinstance(request, ResponsesRequest):  # A compaction item is compressed in the body.
        size += compute_object_size_bytes(request.parsed.item, seen_ids)
    # The parser also retains the parts that it concatenated into the system prompt.
    return size + getsizeof(request.view.get("system")), lists


def _compute_item_sizes(items: list[Any], previous: MeasuredList, seen_ids: set[int]) -> MeasuredList:
    sizes = previous.sizes[: len(items)]
    for index in compress(count(), map(is_not, items, previous.items)):
        if items[index] != previous.items[index]:
            sizes[index] = _BYTES_PER_ITEM + compute_object_size_bytes(items[index], seen_ids)
    sizes += [_BYTES_PER_ITEM + compute_object_size_bytes(item, seen_ids) for item in items[len(sizes) :]]
    return MeasuredList(items, sizes)
