"""The tables that ClickHouse fills from `records`, each defined by one SELECT.

The same SELECT is the body of the table's materialized view, refills the table after a crash, and
lets verification recompute it. Inserting its rows again changes nothing.
"""

from dataclasses import dataclass

HASH_PREFIX_SQL = "reinterpretAsUInt64(hash)"
DELTA_BYTES_SQL = "arraySum((old, new) -> length(old) + length(new), ops.old, ops.new)"


@dataclass(frozen=True)
class DerivedTable:
    name: str
    # For each column, its expression over a row of `records`.
    columns: dict[str, str]
    # What the table's engine does to the rows of one key, beyond dropping repeats.
    collapse: str = ""

    def select(self, where: str = "1") -> str:
        columns = (name if name == sql else f"{sql} AS {name}" for name, sql in self.columns.items())
        return f"SELECT {', '.join(columns)} FROM records WHERE _wrong_hash = '' AND ({where})"

    def stored(self, where: str = "1") -> str:
        return f"SELECT {', '.join(self.columns)} FROM {self.name} FINAL WHERE {where}"

    def refill(self, where: str = "1") -> str:
        return f"INSERT INTO {self.name} ({', '.join(self.columns)}) {self.select(where)}"


def _copied(*names: str) -> dict[str, str]:
    return {name: name for name in names}


TIMELINE = DerivedTable(
    "timeline",
    {
        **_copied("time", "agent_id", "version", "agent_type", "kind", "time_unknown"),
        "hash_prefix": HASH_PREFIX_SQL,
        "paths": "ops.path",
        "delta_bytes": f"toUInt32({DELTA_BYTES_SQL})",
    },
)

HEADS = DerivedTable(
    "heads",
    {
        **_copied("agent_id", "version", "agent_type", "time", "kind", "intent", "tags", "hash"),
        "height": f"bitShiftLeft(toUInt128(version), 64) + {HASH_PREFIX_SQL}",
    },
    collapse="ORDER BY agent_id, height DESC LIMIT 1 BY agent_id",
)

DERIVED = (TIMELINE, HEADS)
