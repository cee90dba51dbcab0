"""Updates a `PinSet` from the tags in a user message and from the pin section of a previous record."""

import re
from itertools import pairwise

import msgspec

from compactd.history.injected_text import strip_notices
from compactd.record import layout
from compactd.record.extract.previous_record import split_sections
from compactd.record.models.pins import Pin, PinSet
from compactd.record.text.pin_tags import PinElement, find_pin_elements

_PLACEHOLDER = re.compile(r"\0(\d+)\0")


def extract_pin_elements(text: str) -> tuple[str, list[PinElement]]:
    """Return the user message `text` with a marker in place of each element, and those elements."""
    if not (elements := find_pin_elements(text)):
        return text, []
    # Untagged agent CLI text, such as an editor's selection, is part of the user's span.
    placeholders = [f"\0{index}\0" for index in range(len(elements))]
    typed_indexes = set(_PLACEHOLDER.findall(strip_notices(_replace_elements(text, elements, placeholders))))
    elements = [element for index, element in enumerate(elements) if str(index) in typed_indexes]
    markers = [layout.UNPIN_MARKER if element.is_unpin else layout.PIN_MARKER for element in elements]
    return _replace_elements(text, elements, markers), elements


def _replace_elements(text: str, elements: list[PinElement], replacements: list[str]) -> str:
    parts = []
    start = 0
    for element, replacement in zip(elements, replacements, strict=True):
        parts += [text[start : element.start], replacement]
        start = element.end
    return "".join([*parts, text[start:]])


def apply_pin_elements(elements: list[PinElement], pins: PinSet, is_trusted: bool) -> None:
    """Add to and remove from `pins` as `elements` specify, in order."""
    for element in elements:
        is_untrusted = not is_trusted or element.precedes_summary
        if element.is_unpin:
            pins.remove_pins(element.text, is_untrusted)
        else:
            pins.add_pin(Pin(element.text, is_untrusted))


def parse_recorded_pins(record: str, pins: PinSet, is_trusted: bool) -> None:
    """Add the pin section of `record` to `pins`. Unless `is_trusted`, attribute none of it to the user."""
    if layout.Section.PINS not in record:
        return
    lines = split_sections(record).get(layout.Section.PINS, [])
    label_indexes = [index for index, line in enumerate(lines) if line in layout.PIN_LABELS]
    recorded_pins = [
        Pin(
            layout.PIN_ESCAPER.unescape_lines("\n".join(lines[start + 1 : end])).rstrip(),
            is_untrusted=not is_trusted or lines[start] != layout.USER_PIN_LABEL,
        )
        for start, end in pairwise([*label_indexes, len(lines)])
    ]
    notice = layout.OMITTED_PINS_LINE.fullmatch(lines[0]) if lines else None
    names = _parse_names(notice["names"] or "[]") if notice else []
    pins.add_recorded_pins(recorded_pins, names, max(int(notice["count"]) - len(names), 0) if notice else 0)


def _parse_names(text: str) -> list[str]:
    try:
        return [Pin(name, is_untrusted=True).name for name in msgspec.json.decode(text, type=list[str])]
    except (msgspec.DecodeError, UnicodeError):
        return []  # The notice's count still includes these pins.
