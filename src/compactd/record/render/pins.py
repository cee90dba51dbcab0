"""Formats the pin section: the whole pins that fit their limit, and a notice about the others."""

import json

from compactd.record import layout
from compactd.record.models.pins import MAX_NAME_COUNT, Pin, PinSet
from compactd.record.text.tokens import SizeBudget

_PIN_FRACTION = 0.5
# The notice may exceed the limit of the pins, so that it does not displace one.
_PIN_AND_NOTICE_FRACTION = 0.75
_HEADING = f"\n\n{layout.Section.PINS}"


def subtract_record_frame(budget: SizeBudget) -> SizeBudget:
    """Return the part of `budget` that remains after the lines that a record cannot omit."""
    return budget.subtract_text(f"{layout.TITLE}\n{layout.OMITTED_NOTE}999\n{layout.END}")


def format_pin_lines(pins: PinSet, budget: int) -> list[str]:
    """Return the entries of the pin section for a summary of `budget` tokens."""
    max_tokens = int(budget * _PIN_FRACTION)
    limit = SizeBudget.from_tokens(max_tokens)
    entries, names = _select_pins(pins, limit)
    if not (names or pins.unnamed_count):
        return entries
    section_limit = subtract_record_frame(SizeBudget.from_tokens(budget))
    # In a budget below about 100 tokens, even a notice without names reduces the space for pins.
    remainder = section_limit.subtract_text("\n" + _format_notice(len(names), max_tokens, []))
    if remainder.tokens < limit.tokens or remainder.size < limit.size:
        entries, names = _select_pins(pins, _intersect_budgets(limit, remainder))
    available = _intersect_budgets(section_limit, SizeBudget.from_tokens(budget * _PIN_AND_NOTICE_FRACTION))
    available = available.subtract_text("\n".join([_HEADING, *entries, ""]))
    omitted_count = len(names) + pins.unnamed_count
    notice = _format_notice(omitted_count, max_tokens, [])
    for name_count in range(1, min(len(names), MAX_NAME_COUNT) + 1):
        longer_notice = _format_notice(omitted_count, max_tokens, names[:name_count])
        if not available.can_fit_text(longer_notice):
            break
        notice = longer_notice
    return [notice, *entries]


def _intersect_budgets(first: SizeBudget, second: SizeBudget) -> SizeBudget:
    return SizeBudget(min(first.tokens, second.tokens), min(first.size, second.size))


def _select_pins(pins: PinSet, limit: SizeBudget) -> tuple[list[str], list[str]]:
    """Return the entries of the `pins` that fit `limit`, oldest first, and the names of all omitted pins."""
    available = limit.subtract_text(_HEADING)
    entries: list[str] = []
    omitted_names = pins.omitted_names.copy()
    for pin in pins:
        # Measured with the longer label, a pin still fits when it returns in an untrusted summary.
        measured_text = "\n" + _format_pin(pin._replace(is_untrusted=True))
        if available.can_fit_text(measured_text):
            available = available.subtract_text(measured_text)
            entries.append(_format_pin(pin))
        else:
            omitted_names.append(pin.name)
    return entries, omitted_names


def _format_pin(pin: Pin) -> str:
    label = layout.UNTRUSTED_PIN_LABEL if pin.is_untrusted else layout.USER_PIN_LABEL
    return f"{label}\n{layout.PIN_ESCAPER.escape_lines(pin.text)}"


def _format_notice(omitted_count: int, max_tokens: int, names: list[str]) -> str:
    notice = layout.OMITTED_PINS_NOTE.format(count=omitted_count, limit=max_tokens)
    return f"{notice}{layout.PIN_NAMES_PREFIX}{json.dumps(names, ensure_ascii=False)}" if names else notice
