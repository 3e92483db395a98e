"""Acknowledgements and silences. They are kept in the store, so that all servers share them."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace

from statelog_history.queries.alerts import AlertChoice
from statelog_schemas.api.on_call import SilenceJson
from statelog_schemas.errors import InvalidInput, LimitExceeded, NotAllowed, NotFound
from statelog_schemas.messages.silences import Silence
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_schemas.times import format_us
from statelog_sinks.clickhouse.store import Store

# A silence is for a time. A rule that should never notify is switched off instead.
SILENCE_DAYS_MAX = 366
SILENCES_MAX = 1000
# Far fewer, so that one team cannot use up the fleet's.
TEAM_SILENCES_MAX = 50
MATCHING_ALERTS_MAX = 50_000

_DAY_US = 86_400 * 10**6
_COLUMNS = [each.name for each in fields(Silence)]


def acknowledge(store: Store, alert_ids: Sequence[str], author: str, reason: str, withdraw: bool) -> int:
    """All of the alerts, or none if one is unknown. Returns how many they are."""
    _check_account(author, reason)
    with store.write_lock:
        query = "SELECT id, any(agent_id) FROM alert_log WHERE id IN %(ids)s GROUP BY id"
        agents = {row[0]: row[1] for row in store.engine.rows(query, {"ids": [*alert_ids]})}
        if unknown := [each for each in alert_ids if each not in agents]:
            raise NotFound(f"There is no alert with the id {unknown[0][:100]!r}, so nothing was changed.")
        return _write_acknowledgements(store, agents.items(), author, reason, withdraw)


def acknowledge_matching(store: Store, choice: AlertChoice, author: str, reason: str, withdraw: bool) -> int:
    """An alert that somebody has acknowledged stays theirs. Returns how many have changed."""
    _check_account(author, reason)
    with store.write_lock:
        found = store.engine.rows(
            f"""SELECT id, agent_id FROM alerts
            WHERE {choice.condition()} AND (acknowledged_at IS NOT NULL) = {withdraw:d}
            LIMIT {MATCHING_ALERTS_MAX + 1}"""
        )
        if len(found) > MATCHING_ALERTS_MAX:
            raise LimitExceeded(
                f"More than {MATCHING_ALERTS_MAX:,} alerts fit. Take one rule or day at a time."
            )
        return _write_acknowledgements(store, found, author, reason, withdraw)


def _write_acknowledgements(
    store: Store, alerts: Iterable[Sequence[str]], author: str, reason: str, withdraw: bool
) -> int:
    """Each alert is its id and its agent's."""
    if rows := [(*each, author, reason, withdraw) for each in alerts]:
        columns = ("alert_id", "agent_id", "author", "reason", "withdrawn")
        store.engine.insert("acknowledgement_log", columns, rows)
    return len(rows)


def new_id() -> str:
    return secrets.token_hex(6)


def add_silence(store: Store, silence: Silence, now_us: int, team: Team = WHOLE_FLEET) -> Silence:
    """Returns it as it was stored, which is narrowed to the team."""
    _check_account(silence.author, silence.reason)
    if not (silence.rule or silence.agent_id or silence.agent_type or silence.tags):
        raise InvalidInput("Say what to silence: a rule, an agent, a type or a tag.")
    if (
        not now_us < silence.ends_us <= now_us + SILENCE_DAYS_MAX * _DAY_US
        or silence.ends_us <= silence.starts_us
    ):
        raise InvalidInput(f"A silence must end in the future, and within {SILENCE_DAYS_MAX} days.")
    allowed = TEAM_SILENCES_MAX if team.is_limited else SILENCES_MAX
    if len(silences(store, now_us)) >= allowed:
        raise LimitExceeded(f"There are {allowed:,} silences already. End some first.")
    with store.write_lock:  # So that an erasure of its agent cannot pass it by.
        _write(store, silence := _within(team, silence, store))
    return silence


def _within(team: Team, silence: Silence, store: Store) -> Silence:
    if silence.agent_id:
        if not store.engine.rows("SELECT 1 FROM heads WHERE agent_id = %(id)s", {"id": silence.agent_id}):
            raise NotFound(f"There is no agent with the id {silence.agent_id!r}.")
        return silence
    agent_type, tags = team.filled(silence.agent_type, silence.tags)
    if not team.covers(agent_type, tags):
        raise NotAllowed(
            f"This token may silence only agents with {team.spelled()}. Give the silence such a type or tag.",
            known=True,
        )
    return replace(silence, agent_type=agent_type, tags=tags)


def end_silence(store: Store, silence_id: str, author: str, now_us: int) -> Silence:
    """One that is over already stays as it is."""
    _check_account(author, "-")
    found = _read(store, "id = %(id)s", {"id": silence_id})
    if not found:
        raise NotFound(f"There is no silence with the id {silence_id!r}.")
    if found[0].ends_us <= now_us:
        return found[0]
    _write(store, ended := replace(found[0], ends_us=now_us, ended_by=author))
    return ended


def silences(store: Store, ending_after_us: int, limit: int = 2 * SILENCES_MAX) -> list[Silence]:
    """The latest to end first."""
    return _read(store, f"ends_us > {ending_after_us} ORDER BY ends_us DESC, id LIMIT {limit}", {})


def shown(silence: Silence, now_us: int) -> SilenceJson:
    return {
        "id": silence.id,
        "rule": silence.rule,
        "agent_id": silence.agent_id,
        "agent_type": silence.agent_type,
        "tags": silence.tags,
        "starts": format_us(silence.starts_us),
        "ends": format_us(silence.ends_us),
        "active": silence.starts_us <= now_us < silence.ends_us,
        "author": silence.author,
        "reason": silence.reason,
        "ended_by": silence.ended_by,
    }


def _check_account(author: str, reason: str) -> None:
    if not (author.strip() and reason.strip()):
        raise InvalidInput("Say who does this, and why.")


def _read(store: Store, rest: str, given: dict[str, str]) -> list[Silence]:
    query = f"SELECT {', '.join(_COLUMNS)} FROM silence_log FINAL WHERE {rest}"
    return [Silence(**row) for row in store.engine.dicts(query, given or None)]


def _write(store: Store, silence: Silence) -> None:
    store.engine.insert("silence_log", _COLUMNS, [[getattr(silence, name) for name in _COLUMNS]])
