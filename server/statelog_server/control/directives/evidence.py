"""What the stored log says of the agents that directives bind: who they are, and what they have obeyed."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.directives import Directive, Target
from statelog_schemas.messages.rulings import Subject
from statelog_schemas.record.marks import FAMILY
from statelog_schemas.state import jsontext
from statelog_sinks.clickhouse.engine import Engine

# Each record of a spawned agent names its family, so the anchors alone are enough to read.
_SPAWNED = f"FROM records WHERE has_anchor AND ext['{FAMILY}'] != ''"
_ANSWERS = """SELECT agent_id, version, cause_id, cause_name, cause_error, cause_input, kind = 'rollback'
    FROM records WHERE cause_kind = 'directive' AND _wrong_hash = '' AND agent_id IN %(agents)s
    ORDER BY agent_id, version"""


class LoggedAgent(NamedTuple):
    """An agent as its latest record has it."""

    subject: Subject
    time_us: int
    has_ended: bool


class LoggedAnswer(NamedTuple):
    """A record in which an agent obeys a directive, or refuses it with an `error`."""

    version: int
    directive: str
    action: str
    error: str
    cannot_roll_back: str
    is_rollback: bool


def agents_in(engine: Engine, targets: Collection[Target]) -> dict[str, LoggedAgent]:
    """The agents that any of the targets takes in."""
    names = {
        kind: [each.name for each in targets if each.kind == kind]
        for kind in ("agent", "family", "type", "tag")
    }
    given = names | {"agent": [*names["agent"], *names["family"]]}
    conditions = {
        "agent": "agent_id IN %(agent)s",
        "family": f"agent_id IN (SELECT agent_id {_SPAWNED} AND ext['{FAMILY}'] IN %(family)s)",
        "type": "agent_type IN %(type)s",
        "tag": "arrayExists((k, v) -> concat(k, '=', v) IN %(tag)s, mapKeys(tags), mapValues(tags))",
    }
    if not (where := " OR ".join(text for kind, text in conditions.items() if given[kind])):
        return {}
    query = f"""SELECT agent_id, agent_type, tags, toUnixTimestamp64Micro(time), kind = 'end'
        FROM heads FINAL WHERE {where}"""
    if not (rows := engine.rows(query, given)):
        return {}
    query = f"SELECT agent_id, argMax(ext['{FAMILY}'], version) {_SPAWNED} AND agent_id IN %(ids)s GROUP BY 1"
    roots = {row[0]: row[1] for row in engine.rows(query, {"ids": [row[0] for row in rows]})}
    return {
        name: LoggedAgent(
            {"agent": name, "type": agent_type, "tags": tags, "family": roots.get(name, name)},
            time_us,
            bool(has_ended),
        )
        for name, agent_type, tags, time_us, has_ended in rows
    }


def tags_only_of(engine: Engine, agent_ids: Collection[str], pairs: Collection[str]) -> set[str]:
    """Those of the tags, as `name=value`, that these agents have had and that no other agent has had."""
    query = """SELECT pair FROM records
        ARRAY JOIN arrayMap((k, v) -> concat(k, '=', v), mapKeys(tags), mapValues(tags)) AS pair
        WHERE pair IN %(pairs)s GROUP BY pair HAVING min(agent_id IN %(agents)s)"""
    given = {"pairs": [*pairs], "agents": [*agent_ids]}
    return {pair for (pair,) in engine.rows(query, given)} if agent_ids and pairs else set()


def answers_of(engine: Engine, agent_ids: Collection[str]) -> dict[str, list[LoggedAnswer]]:
    """For each of the agents that has any, its answers to directives, in order."""
    found: dict[str, list[LoggedAnswer]] = {}
    for name, version, directive, action, error, given, is_rollback in (
        engine.rows(_ANSWERS, {"agents": [*agent_ids]}) if agent_ids else ()
    ):
        answer = LoggedAnswer(version, directive, action, error, _obstacle(given), bool(is_rollback))
        found.setdefault(name, []).append(answer)
    return found


def answer_to(directive: Directive, answers: Iterable[LoggedAnswer]) -> LoggedAnswer | None:
    """An agent's first answer. To a release with a rollback, only the rollback or a refusal is one."""
    for each in answers:
        if each.directive == directive.id and (
            directive.rollback_to is None or each.is_rollback or each.error
        ):
            return each
    return None


def _obstacle(cause_input: str) -> str:
    with suppress(InvalidInput):
        if isinstance(given := jsontext.loads(cause_input), dict):
            return str(given.get("cannot_roll_back") or "")
    return ""
