"""The alerts that only the store can raise, since it alone sees all of an agent's records and the seals."""

from statelog_schemas.messages.alerts import Alert, alert_id
from statelog_schemas.record.main_line import Link

STRAY_RULE, REFUSED_RESOLVE_RULE = "Stray", "RefusedResolve"


def stray_alert(agent_id: str, agent_type: str, version: int, time_us: int) -> Alert:
    summary = (
        f"A record claims version {version}, but does not continue the agent's history. It is set aside."
    )
    return _critical(STRAY_RULE, "stray", summary, agent_id, agent_type, version, time_us)


def refused_resolve_alert(agent_id: str, agent_type: str, resolve: Link, time_us: int) -> Alert:
    summary = (
        f"The resolve at version {resolve.version} would replace sealed versions, "
        "which only an admin may do. It is kept as a branch."
    )
    place = agent_id, agent_type, resolve.version, time_us
    return _critical(REFUSED_RESOLVE_RULE, "refused_resolve", summary, *place, detail=resolve.hash)


def _critical(
    rule: str,
    kind: str,
    summary: str,
    agent_id: str,
    agent_type: str,
    version: int,
    time_us: int,
    detail: str = "",
) -> Alert:
    # They notify even if the record says that it was imported: its writer could have said anything.
    return Alert(
        id=alert_id(rule, agent_id, version, detail),
        rule=rule,
        kind=kind,
        status="firing",
        agent_id=agent_id,
        agent_type=agent_type,
        version=version,
        summary=summary,
        started_us=time_us,
        updated_us=time_us,
        labels={"severity": "critical"},
    )
