"""What an erasure would remove, and what it leaves behind."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from statelog_history.integrity.scan import among
from statelog_schemas.api.integrity import Erasure
from statelog_schemas.errors import NotFound
from statelog_schemas.proofs.receipts import ERASURE_AGENTS_MAX
from statelog_sinks.clickhouse.engine import Engine, bind
from statelog_sinks.clickhouse.store import Store


def stored_agents(engine: Engine, where: str) -> set[str]:
    rows = engine.rows(f"SELECT DISTINCT agent_id FROM records WHERE {where} LIMIT {ERASURE_AGENTS_MAX + 1}")
    return {agent_id for (agent_id,) in rows}


def tagged_agents(engine: Engine, tags: Mapping[str, str]) -> set[str]:
    """The agents that had all these tags on any one of their records."""
    test = "mapContains(tags, %(name)s) AND tags[%(name)s] = %(value)s"
    where = " AND ".join(bind(test, {"name": name, "value": value}) for name, value in tags.items())
    if not (agents := stored_agents(engine, where)):
        raise NotFound(f"No agent has the tags {dict(tags)!r}.")
    return agents


def plan_erasure(store: Store, agents: list[str], elsewhere: Sequence[str]) -> Erasure:
    engine, named = store.engine, {"agents": agents}
    [[records]] = engine.rows(f"SELECT count() FROM records FINAL WHERE {among(agents)}")
    [[alerts]] = engine.rows(
        "SELECT uniqExact(id) FROM alert_log "
        "WHERE arrayExists(name -> name IN %(agents)s, arrayPushBack(related, agent_id))",
        named,
    )
    others = engine.rows(
        "SELECT agent_id, max(kind = 'fork' AND arrayExists(name -> name IN %(agents)s, parents.agent_id)) "
        "FROM records WHERE agent_id NOT IN %(agents)s AND arrayExists(name -> name IN %(agents)s, "
        "arrayConcat(parents.agent_id, mapKeys(clock), mapKeys(anchor_clock))) "
        "GROUP BY agent_id ORDER BY agent_id",
        named,
    )
    forks = [agent_id for agent_id, forked in others if forked]
    remains = list(elsewhere)
    if forks:
        remains.append(
            f"Forks ({len(forks):,}) hold a copy of an erased agent's state, until they are erased."
        )
    if others:
        remains.append(
            f"Other agents ({len(others):,}) hold erased ids in their clocks or parents, and whatever they "
            "copied into their own state, until they are erased."
        )
    remains += [
        "Agents' own journals, on their machines, hold records until their owners delete them.",
        "Backups, exports and notifications made before now are unchanged, until their holders delete them.",
        "The seals keep a keyed hash of each id, with hashes, versions, times and principals, for good.",
        "The access log keeps who asked and when, with a keyed hash for each id, until it expires.",
        "The table tombstones and the rules' fold each keep another keyed hash of each id, for good.",
    ]
    if not isinstance(store.location, Path):
        remains.append(
            "The ClickHouse server's log files, and the old files of its query log, may quote ids and search "
            "terms until it rotates them. Its other replicas delete their old files on their own schedule."
        )
    return Erasure(agents, records, alerts, forks, remains)
