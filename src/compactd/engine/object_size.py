"""Upper estimates of the memory that Python objects retain."""

import gc
from sys import getsizeof
from typing import Any

BYTES_PER_OBJECT = 16
"""The allocator's header and alignment."""

_MIN_DEDUPLICATED_CHARS = 200


def compute_object_size_bytes(root: object, seen_ids: set[int] | None = None) -> int:
    """Return the size in bytes of the acyclic object graph `root`. `seen_ids` deduplicates long strings."""
    seen_ids = set() if seen_ids is None else seen_ids
    size = 0
    pending: list[Any] = [root]
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind is str:
            if len(value) >= _MIN_DEDUPLICATED_CHARS:
                if id(value) in seen_ids:
                    continue
                seen_ids.add(id(value))
            size += value.__sizeof__() + BYTES_PER_OBJECT
            if not value.isascii():  # Once it is encoded as JSON, CPython caches its UTF-8 too.
                size += len(value.encode(errors="surrogatepass"))
        elif not callable(value):
            size += getsizeof(value) + BYTES_PER_OBJECT
            pending += (*value, *value.values()) if kind is dict else gc.get_referents(value)
    return size
