"""The stretches of a text that are to be hidden, and the markers that take their place."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

MASKED_TEXT = "[masked]"
# Such as [masked], [masked email], or the pseudonym [email:mfrggzdfmztwq2lk].
MARKER = re.compile(r"\[(?:masked(?: [a-z][a-z0-9_]{0,31})?|[a-z][a-z0-9_]{0,31}:[a-z2-7]{16})\]")


class Stretch(NamedTuple):
    start: int
    end: int
    marker: str = MASKED_TEXT


def merged(text: str, found: list[Stretch]) -> list[Stretch]:
    """In order and without overlaps. Markers are left as they are, so masking twice changes nothing."""
    if not found:
        return found
    markers = [each.span() for each in MARKER.finditer(text)]
    starts = [start for start, _ in markers]
    kept: list[Stretch] = []
    for each in sorted(found, key=lambda each: (each.start, -each.end)):
        if (place := bisect_right(starts, each.start)) and each.end <= markers[place - 1][1]:
            continue
        if kept and each.start < kept[-1].end:
            kept[-1] = kept[-1]._replace(end=max(each.end, kept[-1].end))
        else:
            kept.append(each)
    return kept


def replaced(text: str, stretches: Iterable[Stretch]) -> str:
    """The stretches must be in order. If they change nothing, the result is the very same object."""
    parts: list[str] = []
    position = 0
    for start, end, marker in stretches:
        parts += text[position:start], marker
        position = end
    result = "".join(parts) + text[position:] if parts else text
    return text if result == text else result
