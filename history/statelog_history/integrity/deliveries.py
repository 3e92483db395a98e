"""Sealing who delivered each record, which is outside its hash and so outside the leaves.

At each seal, the annex gets an entry for each agent with new records: the time, and for each principal the
stretches of versions that it delivered. An entry names its agent by the subject alone, as a leaf does.
"""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from statelog_history.integrity.keys import Keys
from statelog_history.integrity.scan import among
from statelog_history.integrity.sealing import changes_since
from statelog_history.integrity.tree import Tree
from statelog_schemas.messages.principals import unproven
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.engine import Engine

AGENTS_PER_QUERY = 2_000
_MARKS = "delivery marks"

# First and last versions, in order.
Stretches = Sequence[Sequence[int]]


class Deliveries:
    def __init__(self, engine: Engine, keys: Keys, tree: Tree) -> None:
        self._engine, self._keys, self._tree = engine, keys, tree
        self._sealing = threading.Lock()

    def seal(self) -> None:
        with self._sealing:
            arrivals, marks = changes_since(self._engine, self._tree.note(_MARKS) or {})
            for start in range(0, len(arrivals), AGENTS_PER_QUERY):
                stored = self._stored(dict(arrivals[start : start + AGENTS_PER_QUERY]))
                entries = [(self._keys.subject(name), [now_us(), own]) for name, own in stored.items()]
                is_last = start + AGENTS_PER_QUERY >= len(arrivals)
                self._tree.append([], {_MARKS: marks} if is_last else {}, annex=entries)

    def problems(self, agent_id: str | None) -> tuple[list[Problem], list[Problem]]:
        """Also the notices, on copies that were delivered anew by someone else, as after a restore."""
        problems: list[Problem] = []
        notices: list[Problem] = []
        for names in self._batches(agent_id):
            # The seals come first, so that each record that they name is stored by the time that we look.
            with self._tree.reading() as tree:
                sealed = {name: tree.annex_of(self._keys.subject(name)) for name in names}
            for name, stored in self._stored(dict.fromkeys(names, 0)).items():
                for version, principal, sealed_us in _changes(sealed.get(name, ()), stored):
                    problem, is_explained = self._described(name, version, principal, sealed_us)
                    (notices if is_explained else problems).append(problem)
                    if not is_explained:
                        break
        return problems, list({each.agent_id: each for each in reversed(notices)}.values())

    def _batches(self, agent_id: str | None) -> Iterator[list[str]]:
        if agent_id is not None:
            yield [agent_id]
            return
        query = f"""SELECT DISTINCT agent_id FROM heads WHERE agent_id > %(after)s AND isValidUTF8(agent_id)
            ORDER BY agent_id LIMIT {AGENTS_PER_QUERY}"""
        names = [""]
        while names := [name for (name,) in self._engine.rows(query, {"after": names[-1]})]:
            yield names

    def _stored(self, firsts: Mapping[str, int]) -> dict[str, dict[str, Stretches]]:
        """By agent and principal, from these versions on."""
        rows = self._engine.rows(
            """SELECT agent_id, _principal, arrayMap(run -> [run[1], run[-1]], arraySplit(
                (each, step) -> step != 1, arraySort(groupUniqArray(version)) AS sorted,
                arrayDifference(sorted)))
            FROM records FINAL WHERE agent_id IN %(agents)s AND _wrong_hash = ''
                AND version >= transform(agent_id, %(agents)s, CAST(%(firsts)s, 'Array(Int64)'), toInt64(0))
            GROUP BY agent_id, _principal""",
            {"agents": list(firsts), "firsts": list(firsts.values())},
        )
        found: defaultdict[str, dict[str, Stretches]] = defaultdict(dict)
        for agent_id, principal, stretches in rows:
            found[agent_id][principal] = stretches
        return found

    def _described(self, agent_id: str, version: int, sealed: str, sealed_us: int) -> tuple[Problem, bool]:
        [[stored, arrival_us]] = self._engine.rows(
            "SELECT argMin(_principal, _arrival), toUnixTimestamp64Micro(min(_arrival)) FROM records FINAL "
            f"WHERE {among([agent_id])} AND version = {version} AND _wrong_hash = ''"
        )
        is_later = arrival_us > sealed_us
        message = (
            f"Version {version} of agent {agent_id!r} was sealed as delivered by {sealed!r}, and "
            + ("the copy that is stored came later, from" if is_later else "now names")
            + f" {stored!r}."
        )
        return Problem("principal", message, agent_id, version), is_later or stored == unproven(sealed)


def _changes(
    sealed: Sequence[tuple[int, Mapping[str, Stretches]]], stored: Mapping[str, Stretches]
) -> Iterator[tuple[int, str, int]]:
    """For each sealed stretch, its first version that is stored, but no longer under its principal."""
    for sealed_us, delivered in sealed:
        for principal, stretches in delivered.items():
            for first, last in stretches:
                lost = (
                    start
                    for gap in _outside(first, last, stored.get(principal, ()))
                    for own in stored.values()
                    for start, _ in _inside(*gap, own)
                )
                if (version := min(lost, default=None)) is not None:
                    yield version, principal, sealed_us


def _inside(first: int, last: int, stretches: Stretches) -> Iterator[tuple[int, int]]:
    at = bisect_left(stretches, first, key=lambda stretch: stretch[1])
    while at < len(stretches) and stretches[at][0] <= last:
        yield max(first, stretches[at][0]), min(last, stretches[at][1])
        at += 1


def _outside(first: int, last: int, stretches: Stretches) -> Iterator[tuple[int, int]]:
    for start, end in _inside(first, last, stretches):
        if first < start:
            yield first, start - 1
        first = end + 1
    if first <= last:
        yield first, last
