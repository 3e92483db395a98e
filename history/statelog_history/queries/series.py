"""A number over a range of versions, for a plot.

Like a state, it comes from records whose hashes and links are checked, so it costs a read of the range.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from statelog_history.queries import blame
from statelog_history.reader import Reader
from statelog_schemas.api.reading import SeriesAnswer, SeriesPlace, SeriesPoint
from statelog_schemas.record import Record
from statelog_schemas.state import pointer, type_tags
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import Tokens
from statelog_schemas.times import format_us


class _Sample(NamedTuple):
    version: int
    time_us: int
    path: Tokens
    number: float | None

    def place(self) -> SeriesPlace:
        return {"version": self.version, "path": pointer.join(self.path)}


def series(
    reader: Reader, agent_id: str, path: str, first: int, last: int, points: int, version: int | None = None
) -> SeriesAnswer:
    """A number's changes in at most `points` buckets of versions, each with its extremes and last value.

    The first point is the value that holds at `first`. With `version`, an item of a list is the one that
    lies at `path` in that version, and is followed as the list shifts.
    """
    span, tokens = reader.span(agent_id), pointer.parse(path)
    first, last = max(first, span.first), min(last, span.last)
    width = max(1, math.ceil((last - first + 1) / points))
    samples: Iterator[_Sample] = iter(())
    if first <= last and version is not None and any(pointer.index(token) is not None for token in tokens):
        samples = _of_item(reader, agent_id, tokens, first, last, version)
    elif first <= last:
        walk = reader.walk(agent_id, first, last)
        samples = (_sample(record, tokens, pointer.lookup(head.state, tokens)) for record, head in walk)
    buckets: dict[int, _Bucket] = {}
    number = None
    for sample in samples:
        if sample.number != number:
            number = sample.number
            buckets.setdefault((sample.version - first) // width, _Bucket()).add(sample)
    shown = [bucket.point() for bucket in buckets.values()]
    return {"first": first, "last": last, "versions_per_point": width, "points": shown}


class _Bucket:
    """Of the changes in some versions: the lowest, the highest and the last."""

    def __init__(self) -> None:
        self._kept: dict[str, Any] = {}

    def add(self, sample: _Sample) -> None:
        kept = self._kept
        kept["last"] = sample
        if sample.number is not None:
            if "min" not in kept or sample.number < kept["min"].number:
                kept["min"] = sample
            if "max" not in kept or sample.number > kept["max"].number:
                kept["max"] = sample

    def point(self) -> SeriesPoint:
        last, low, high = map(self._kept.get, ("last", "min", "max"))
        assert last is not None
        return {
            "min": low and low.number,
            "max": high and high.number,
            "version": last.version,
            "time": format_us(last.time_us),
            "value": last.number,
            "path": pointer.join(last.path),
            "min_at": low.place() if low else None,
            "max_at": high.place() if high else None,
        }


def _of_item(
    reader: Reader, agent_id: str, tokens: Tokens, first: int, last: int, version: int
) -> Iterator[_Sample]:
    """The item at each version of the range in which it exists, and at the one that removes it."""
    earlier = []
    for sighting in blame.follow_back(reader, agent_id, tokens, version):
        if sighting.record.version <= last:
            earlier.append(_sample(*sighting))
        if sighting.record.version <= first:
            break
    later = (_sample(*each) for each in blame.follow_on(reader, agent_id, tokens, version, last))
    for samples in (reversed(earlier), later):
        yield from (sample for sample in samples if sample.version >= first)


def _sample(record: Record, path: Tokens, value: Json) -> _Sample:
    return _Sample(record.version, record.time_us, path, _number(value))


def _number(value: Json) -> float | None:
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    if (tag := type_tags.tag_of(value)) not in ("$sl:decimal", "$sl:int"):
        return None
    try:
        number = float(value[tag])
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
