"""Lining up the calls of two runs.

The rows hold each call once, in its run's order, except that calls made side by side may change places.
They begin with the longest stretch in which both runs did the same. After it, the calls that are most alike
are paired first, and less alike ones in the gaps between those.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

from statelog_schemas.api.comparing import CallPart, PartingReason
from statelog_schemas.cancellation import check_cancelled

SourceT = TypeVar("SourceT")

# Batches are sorted alike, so a call's twin is near. This keeps two huge ones from taking quadratic time.
BATCH_SEARCHED_MAX = 100


class Fingerprint(NamedTuple):
    """A value as it was logged, and without its ids and times. Two are alike if either half is equal."""

    exact: str = ""
    essential: str = ""

    def is_like(self, other: "Fingerprint") -> bool:
        return self.essential == other.essential or self.exact == other.exact


@dataclass(eq=False)
class ComparedCall(Generic[SourceT]):
    kind: str
    name: str
    input: Fingerprint
    output: Fingerprint
    error: Fingerprint
    version: int
    last_version: int
    # Calls that were made side by side have the same number, and follow each other.
    batch: int
    source: SourceT

    def differences(self, other: "ComparedCall[SourceT]") -> list[CallPart]:
        alike: dict[CallPart, bool] = {
            "name": (self.kind, self.name) == (other.kind, other.name),
            "input": self.input.is_like(other.input),
            "error": self.error.is_like(other.error),
            "output": self.output.is_like(other.output),
        }
        return [part for part, is_alike in alike.items() if not is_alike]


@dataclass
class AlignedRow(Generic[SourceT]):
    a: ComparedCall[SourceT] | None
    b: ComparedCall[SourceT] | None

    @property
    def differs(self) -> list[CallPart]:
        return self.a.differences(self.b) if self.a and self.b else []

    @property
    def is_same(self) -> bool:
        return bool(self.a and self.b and not self.differs)


class PartingPlace(NamedTuple):
    """A version is None for a run that has no calls left."""

    row: int
    reason: PartingReason
    version_a: int | None
    version_b: int | None


Calls = list[ComparedCall[SourceT]]


def align(
    a: Sequence[ComparedCall[SourceT]], b: Sequence[ComparedCall[SourceT]]
) -> list[AlignedRow[SourceT]]:
    rest_a, rest_b = sorted(a, key=_place), sorted(b, key=_place)
    shared = _shared_start(rest_a, rest_b)
    return [*shared, *_paired(rest_a[len(shared) :], rest_b[len(shared) :], _LIKENESSES)]


def parting_of(rows: Sequence[AlignedRow[SourceT]]) -> PartingPlace | None:
    start = next((at for at, row in enumerate(rows) if not row.is_same), None)
    if start is None:
        return None
    rest_a, rest_b = [row.a for row in rows[start:] if row.a], [row.b for row in rows[start:] if row.b]

    def place(at: int) -> PartingPlace:
        row = rows[at]
        if row.a and row.b:
            if (reason := row.differs[0]) in ("name", "input"):
                return PartingPlace(at, reason, row.a.version, row.b.version)
            return PartingPlace(at, reason, row.a.last_version, row.b.last_version)
        next_a, next_b = (min((call.version for call in rest), default=None) for rest in (rest_a, rest_b))
        if row.a:
            return PartingPlace(at, "only_a" if rest_b else "b_ended", row.a.version, next_b)
        assert row.b
        return PartingPlace(at, "only_b" if rest_a else "a_ended", next_a, row.b.version)

    def is_at_start(at: int) -> bool:
        sides = ((rows[at].a, rest_a), (rows[at].b, rest_b))
        return all(call.batch == rest[0].batch for call, rest in sides if call)

    # Several calls that were made side by side may differ. The one that differed first counts.
    candidates = (at for at in takewhile(is_at_start, range(start, len(rows))) if not rows[at].is_same)
    first = rows[start]
    chosen = [at for at in candidates if first.a and first.b and rows[at].a and rows[at].b] or [start]
    return min(map(place, chosen), key=lambda it: (it.version_a or 0) + (it.version_b or 0))


def _place(call: ComparedCall[SourceT]) -> tuple[int, Hashable]:
    """The order within a batch means nothing, so it is made the same in both runs."""
    return call.batch, _whole(call)


def _shared_start(a: Calls[SourceT], b: Calls[SourceT]) -> list[AlignedRow[SourceT]]:
    """Moves the calls that it pairs to the front of their batches, in place."""
    rows = []
    for at in range(min(len(a), len(b))):
        check_cancelled()
        pairs = ((i, j) for i in _batch_from(a, at) for j in _batch_from(b, at) if not a[i].differences(b[j]))
        if (pair := next(pairs, None)) is None:
            break
        a.insert(at, a.pop(pair[0]))
        b.insert(at, b.pop(pair[1]))
        rows.append(AlignedRow(a[at], b[at]))
    return rows


def _batch_from(calls: Calls[SourceT], start: int) -> Iterator[int]:
    end = min(len(calls), start + BATCH_SEARCHED_MAX)
    return takewhile(lambda at: calls[at].batch == calls[start].batch, range(start, end))


def _whole(call: ComparedCall[SourceT]) -> Hashable:
    return call.kind, call.name, call.input.essential, call.output.essential, call.error.essential


def _telling_whole(call: ComparedCall[SourceT]) -> Hashable:
    """A reply that only asks for tools is like every other such reply, so it says nothing of its place."""
    is_blank = call.kind == "llm_call" and not (call.input.exact or call.output.exact or call.error.exact)
    return None if is_blank else _whole(call)


def _request(call: ComparedCall[SourceT]) -> Hashable:
    return None if call.kind == "llm_call" else (call.kind, call.name, call.input.essential)


def _name(call: ComparedCall[SourceT]) -> Hashable:
    return None if call.kind == "llm_call" else (call.kind, call.name)


def _kind(call: ComparedCall[SourceT]) -> Hashable:
    return call.kind


# What two calls must share in order to be paired, from the most to the least. None pairs with nothing.
_LIKENESSES = (_telling_whole, _request, _name, _whole, _kind)


def _paired(
    a: Calls[SourceT], b: Calls[SourceT], likenesses: Sequence[Callable[[ComparedCall[SourceT]], Hashable]]
) -> Iterator[AlignedRow[SourceT]]:
    if not (a and b and likenesses):
        yield from (AlignedRow(call, None) for call in a)
        yield from (AlignedRow(None, call) for call in b)
        return
    key, lesser = likenesses[0], likenesses[1:]
    done_a = done_b = 0
    for i, j in common_subsequence([*map(key, a)], [*map(key, b)]):
        yield from _paired(a[done_a:i], b[done_b:j], lesser)
        yield AlignedRow(a[i], b[j])
        done_a, done_b = i + 1, j + 1
    yield from _paired(a[done_a:], b[done_b:], lesser)


def common_subsequence(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The places of a longest common subsequence. None equals nothing.

    difflib is cubic on an agent that repeats one call. This is the textbook table with a row in one integer:
    in rows[i], the zeros among the lowest n bits count what a[i:] and the last n items of b have in common.
    """
    places: dict[Hashable, int] = {}
    for bit, item in enumerate(reversed(b)):
        if item is not None:
            places[item] = places.get(item, 0) | 1 << bit
    ones = (1 << len(b)) - 1
    rows = [ones]
    for item in reversed(a):
        matched = rows[-1] & places.get(item, 0)
        rows.append(((rows[-1] + matched) | (rows[-1] - matched)) & ones)
    rows.reverse()

    pairs, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        if a[i] is not None and a[i] == b[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        elif rows[i] >> (len(b) - 1 - j) & 1:  # Nothing is lost without b[j].
            j += 1
        else:
            i += 1
    return pairs
