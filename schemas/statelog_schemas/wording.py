"""Phrases that several messages share."""

from collections.abc import Sequence


def first_few(names: Sequence[str], shown: int) -> str:
    """As in "a, b and 3 more"."""
    more = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {more:,} more" if more > 0 else "")
