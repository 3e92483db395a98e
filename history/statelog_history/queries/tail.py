"""What has arrived since a reader last asked."""

import re
from typing import Any

from statelog_history.queries.browse import equal_to, time_sql
from statelog_history.queries.describe import described
from statelog_history.reader import Reader
from statelog_schemas.api.fleet import TailAlertsAnswer, TailRecordsAnswer
from statelog_schemas.errors import InvalidInput
from statelog_sinks.clickhouse.rows import ENTRY_SQL, entry_of

RECORDS_EACH_PARTITION = 500
ALERTS_MAX = 10_000
# A row is stamped before its insert ends, so one can appear behind a later one.
ALERTS_OVERLAP_US = 10_000_000

_PLACE = re.compile(r"(-1|[0-9]{1,6}):([0-9]{1,18})")


def records(reader: Reader, cursor: str | None, filters: dict[str, str | None]) -> TailRecordsAnswer:
    """The records behind a cursor, in order of arrival. Without one, only the cursor for the log's end."""
    seen = _parse(cursor or "")
    unseen = " OR ".join(
        [f"_partition NOT IN {[-2, *seen]}"]
        + [f"(_partition = {number} AND _position > {position})" for number, position in seen.items()]
    )
    # The ends come first, so that the cursor also passes what the filters leave out.
    rows = reader.engine.rows(f"SELECT _partition, max(_position) FROM records WHERE {unseen} GROUP BY 1")
    ends = {row[0]: row[1] for row in rows}
    entries = []
    if cursor is not None and ends:
        ranges = " OR ".join(
            f"(_partition = {number} AND _position BETWEEN {seen.get(number, -1) + 1} AND {end})"
            for number, end in ends.items()
        )
        rows = reader.engine.rows(
            f"""SELECT {ENTRY_SQL} FROM main_line WHERE ({ranges}) AND {equal_to(filters)}
            ORDER BY _partition, _position LIMIT {RECORDS_EACH_PARTITION} BY _partition""",
            filters,
        )
        entries = [entry_of(row) for row in rows]
    more = False
    for number in ends:
        positions = [entry.position for entry in entries if entry.partition == number]
        if len(positions) == RECORDS_EACH_PARTITION:
            ends[number], more = positions[-1], True
    entries.sort(key=lambda entry: entry.arrival_us)
    return {
        "records": [
            {"agent_id": record.agent_id, "agent_type": record.agent_type, **described(record)}
            for record, *_ in entries
        ],
        "cursor": ",".join(f"{number}:{position}" for number, position in (seen | ends).items()),
        "more": more,
    }


def alerts(reader: Reader, cursor: int | None, filters: dict[str, str | None]) -> TailAlertsAnswer:
    """The alerts whose status was stored since a cursor, and some from just before it."""
    [[now_us]] = reader.engine.rows("SELECT toUnixTimestamp64Micro(now64(6))")
    since = time_sql((now_us if cursor is None else cursor) - ALERTS_OVERLAP_US)
    found: list[Any] = reader.engine.dicts(
        f"""SELECT * FROM alerts WHERE _arrival > {since} AND {equal_to(filters)}
        ORDER BY _arrival DESC, updated DESC LIMIT {ALERTS_MAX}""",
        filters,
    )
    return {"alerts": found[::-1], "cursor": now_us}


def _parse(cursor: str) -> dict[int, int]:
    places = [_PLACE.fullmatch(text) for text in cursor.split(",") if text]
    if not all(places):
        raise InvalidInput("The cursor is not one that this route gave out.")
    return {int(place[1]): int(place[2]) for place in places if place}
