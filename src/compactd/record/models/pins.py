"""The pins that are in force, and the names of those that a record omitted."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

MAX_NAME_COUNT = 100  # Further omitted pins are only counted.
_MAX_NAME_CHARS = 40


class Pin(NamedTuple):
    """The text between `<pin>` tags. It `is_untrusted` if it was parsed from an unsigned summary."""

    text: str
    is_untrusted: bool

    @property
    def name(self) -> str:
        """The first words of `text`, on one line."""
        line = _collapse_whitespace(self.text)
        if len(line) <= _MAX_NAME_CHARS:
            return line
        return line[: max(line.rfind(" ", _MAX_NAME_CHARS // 2, _MAX_NAME_CHARS + 1), 0) or _MAX_NAME_CHARS]


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _normalize_prefix(text: str) -> str:
    return "".join(text.split()).casefold()


class PinSet:
    """Distinct pins, iterated from oldest to latest."""

    def __init__(self) -> None:
        self.omitted_names: list[str] = []
        self.unnamed_count = 0  # The number of omitted pins whose names were omitted too.
        self._pins: dict[str, Pin] = {}
        self._name_counts: Counter[str] = Counter()
        # By `is_untrusted`: the sorted pairs of normalized text and key, for prefix search.
        self._indexes: dict[bool, list[tuple[str, str]]] = {False: [], True: []}

    def __iter__(self) -> Iterator[Pin]:
        return iter(self._pins.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PinSet) and vars(self) == vars(other)

    def add_pin(self, pin: Pin) -> None:
        """Add `pin`, or replace a pin that differs only in whitespace and is not more trusted."""
        key = _collapse_whitespace(pin.text)
        previous = self._pins.get(key)
        if not key or (previous and pin.is_untrusted and not previous.is_untrusted):
            return
        entry = (_normalize_prefix(key), key)
        if previous:
            index = self._indexes[previous.is_untrusted]
            del index[bisect_left(index, entry)]
        else:
            name = pin.name
            self._name_counts[name] += 1
            if name in self.omitted_names:
                self.omitted_names.remove(name)
        insort(self._indexes[pin.is_untrusted], entry)
        self._pins[key] = pin

    def add_recorded_pins(self, pins: list[Pin], omitted_names: list[str], unnamed_count: int) -> None:
        """Add the `pins` of a record, and those of its `omitted_names` that are not yet accounted for."""
        for pin in pins:
            self.add_pin(pin)
        # Some clients resend the user's messages before the summary, and so the text of an omitted pin.
        # That pin moves to the end, so that it does not displace the older pins of the record.
        resent_names = set(omitted_names).difference(pin.name for pin in pins)
        if resent_names:
            self._pins = dict(sorted(self._pins.items(), key=lambda item: item[1].name in resent_names))
        known_counts = Counter(self.omitted_names)
        known_counts.subtract(pin.name for pin in pins)
        for name in omitted_names:
            known_counts[name] -= 1
            if known_counts[name] + self._name_counts[name] < 0:
                self.omitted_names.append(name)
        self.unnamed_count += unnamed_count + len(self.omitted_names[MAX_NAME_COUNT:])
        del self.omitted_names[MAX_NAME_COUNT:]

    def remove_pins(self, prefix: str, is_untrusted: bool) -> None:
        """Remove the pins that start with `prefix`. If it `is_untrusted`, remove only untrusted pins."""
        if not (prefix := _normalize_prefix(prefix)):
            return
        for index in [self._indexes[True]] if is_untrusted else self._indexes.values():
            start = end = bisect_left(index, (prefix, ""))
            while end < len(index) and index[end][0].startswith(prefix):
                self._name_counts[self._pins.pop(index[end][1]).name] -= 1
                end += 1
            del index[start:end]
        # A name is itself a prefix of its pin, so `prefix` may be the longer of the two.
        self.omitted_names = [
            name
            for name in self.omitted_names
            if not ((known := _normalize_prefix(name)).startswith(prefix) or prefix.startswith(known))
        ]
