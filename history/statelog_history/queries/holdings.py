"""What the store lacks of the records that a journal has delivered."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from statelog_schemas.api.ingest import RecordName
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import VERSION_MAX
from statelog_sinks.clickhouse.store import Store

# The first and the last version of each stretch of consecutive ones, on whichever branch.
_STRETCHES = """
SELECT agent_id,
    arrayFilter((v, place) -> place = 1 OR versions[place - 1] != v - 1, versions, arrayEnumerate(versions)),
    arrayFilter((v, place) -> place = length(versions) OR versions[place + 1] - 1 != v,
        versions, arrayEnumerate(versions))
FROM (
    SELECT agent_id, arraySort(groupUniqArray(version)) AS versions FROM records
    WHERE agent_id IN %(agents)s AND _wrong_hash = '' GROUP BY agent_id
)"""
_STORED = """
SELECT DISTINCT lower(hex(hash)) FROM records
WHERE agent_id IN %(agents)s AND version BETWEEN %(first)s AND %(last)s AND _wrong_hash = ''
    AND hash IN (SELECT toFixedString(unhex(arrayJoin(%(hashes)s)), 32))"""
_DIVERGED = "SELECT DISTINCT agent_id FROM divergences WHERE agent_id IN %(agents)s"


class Shortfall(NamedTuple):
    absent: list[RecordName]
    gaps: dict[str, list[tuple[int, int]]]
    diverged: list[str]


def shortfall(store: Store, names: Sequence[RecordName], first_kept: Mapping[str, int]) -> Shortfall:
    """A record on a losing branch is stored. One below its agent's `first_kept` was removed on purpose."""
    for name in names:
        if not (0 <= name["version"] < VERSION_MAX and re.fullmatch("[0-9a-f]{64}", name["hash"])):
            raise InvalidInput(
                "A record is named by a version from 0 up and a hash of 64 hexadecimal digits."
            )
    names = [name for name in names if name["version"] >= first_kept.get(name["agent_id"], 0)]
    if not names:
        return Shortfall([], {}, [])
    highest: dict[str, int] = {}
    for name in names:
        highest[name["agent_id"]] = max(name["version"], highest.get(name["agent_id"], 0))
    given = {
        "agents": list(highest),
        "hashes": [name["hash"] for name in names],
        "first": min(name["version"] for name in names),
        "last": max(highest.values()),
    }
    stored = {digest for (digest,) in store.engine.rows(_STORED, given)}
    stretches = {row[0]: list(zip(*row[1:], strict=True)) for row in store.engine.rows(_STRETCHES, given)}
    gaps = {
        agent_id: _gaps(stretches.get(agent_id, []), first_kept.get(agent_id, 0), last)
        for agent_id, last in highest.items()
    }
    return Shortfall(
        absent=[name for name in names if name["hash"] not in stored],
        gaps={agent_id: own for agent_id, own in gaps.items() if own},
        diverged=[agent_id for (agent_id,) in store.engine.rows(_DIVERGED, given)],
    )


def _gaps(stretches: list[tuple[int, int]], first: int, last: int) -> list[tuple[int, int]]:
    gaps = []
    for start, end in (*stretches, (last + 1, last + 1)):
        if first < start and first <= last:
            gaps.append((first, min(start - 1, last)))
        first = max(first, end + 1)
    return gaps
