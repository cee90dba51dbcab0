"""Display, compare and mask saved conversations."""


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, such as "1 file" or "2 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
