"""The record that settles a divergence, by keeping one branch and perhaps merging the others into it."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from statelog_history.reader import Reader
from statelog_schemas.errors import InvalidInput
from statelog_schemas.merge import three_way
from statelog_schemas.merge.strategies import Strategies
from statelog_schemas.record import Record, chain, record_hash
from statelog_schemas.record.builder import RecordBuilder
from statelog_schemas.record.cause import Cause
from statelog_schemas.record.masking import Secrets
from statelog_schemas.state import pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.values import Path
from statelog_sinks.clickhouse.lines import stored_lines

# The key in a resolve's `ext` for the hashes of the last records of the branches that it dealt with.
SETTLED = "settled"


class Resolution(NamedTuple):
    record: Record
    message: bytes
    # The paths that both the kept branch and a merged one changed.
    overlaps: list[str]


def resolution(
    reader: Reader, agent_id: str, keep: str, merge: Mapping[str, str] | None, reason: str
) -> Resolution:
    """`keep` is "main", a writer's id, or the start of the hash of a branch's last record."""
    main = reader.record(agent_id, reader.latest(agent_id))
    entries = reader.entries([agent_id], branches=True)
    records = {
        each.record.hash: each.record for each in entries if record_hash(each.record) == each.record.hash
    }
    on_line = _main_line(reader, agent_id)
    tips = _open_tips(records, main, on_line, before_gaps=keep != "main")
    if len(tips) < 2:
        raise InvalidInput(f"Agent {agent_id!r} has no open divergence.")
    kept = main if keep == "main" else _chosen(tips, keep)
    line, losers = _line(records, kept), [tip for tip in tips if tip is not kept]
    head, strategies, overlaps = _head(line), Strategies(merge), []
    state, clock = head.state, dict(head.clock)

    def settle(path: Path, ancestor: Json, losing: Json, winning: Json) -> Json:
        overlaps.append(pointer.join(path))
        return strategies.merge(path, ancestor, losing, winning)

    for tip in losers if merge is not None else ():
        other = _line(records, tip)
        shared = [one for one, two in zip(line, other, strict=False) if one is two]
        if not shared and other[0].version > 0:
            continue  # Strays, and records beyond a gap, have no known ancestor to merge from.
        lost = _head(other)
        state = three_way.merge(_head(shared).state if shared else {}, lost.state, state, settle=settle)
        clock |= {name: seen for name, seen in lost.clock.items() if seen > clock.get(name, -1)}
    builder = RecordBuilder(agent_id, os.urandom(8).hex(), Secrets(()))
    builder.resume(head, kept)
    built = builder.build(
        state,
        "resolve",
        reason,
        Cause("operator", "kept_branch" if merge is None else "merged_branches"),
        ext={SETTLED: " ".join(tip.hash.hex() for tip in losers)},
        clock={name: seen for name, seen in clock.items() if head.clock.get(name) != seen},
    )
    assert built.record is not None
    return Resolution(built.record, built.message, overlaps)


def _main_line(reader: Reader, agent_id: str) -> set[str]:
    return {link.hash for found in stored_lines(reader.engine, [agent_id]) for link in found.line.on}


def _open_tips(
    records: dict[bytes, Record], main: Record, on_line: set[str], before_gaps: bool
) -> list[Record]:
    """The main line's last record, and that of each branch which no resolve has dealt with.

    With `before_gaps`, also the last before each gap in the main line: what follows the gap may be false.
    """
    closed = {record.prev_hash.hex() for record in records.values()}
    for digest, record in records.items():
        if record.kind == "resolve" and digest.hex() in on_line:
            closed.update(record.ext.get(SETTLED, "").split())
    closed |= {main.hash.hex()} if before_gaps else on_line
    return [main, *(record for digest, record in records.items() if digest.hex() not in closed)]


def _chosen(tips: list[Record], keep: str) -> Record:
    fitting = [tip for tip in tips if keep and (keep == tip.writer or tip.hash.hex().startswith(keep))]
    if len(fitting) != 1:
        listed = "; ".join(
            f"{tip.hash.hex()[:12]} (version {tip.version}, writer {tip.writer})" for tip in tips
        )
        raise InvalidInput(
            f"{keep!r} names no single branch. The main line and the branches end at: {listed}."
        )
    return fitting[0]


def _line(records: dict[bytes, Record], tip: Record) -> list[Record]:
    line = [records[tip.hash]]
    while earlier := records.get(line[-1].prev_hash):
        line.append(earlier)
    return line[::-1]


def _head(line: list[Record]) -> chain.Head:
    anchors = [place for place, record in enumerate(line) if record.anchor]
    return chain.replay(line[anchors[-1] if anchors else 0 :])
