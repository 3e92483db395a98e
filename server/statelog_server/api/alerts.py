"""The alerts, one by one or by rule, and the rules in force."""

from typing import Any

from statelog_history.queries import alerts
from statelog_history.queries.alerts import AlertChoice
from statelog_schemas.api import alerts as api
from statelog_schemas.api.fleet import AlertsAnswer, GetAlerts
from statelog_schemas.times import now_us, parse_time
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, ReaderDep, SelfLimitedServicesDep
from statelog_server.api.fleet import range_of, tag_filter
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ
from statelog_server.runtime.rules_report import rules_report

routes = Routes("alerts")


def choice_of(request: api.AlertsRequest[Any]) -> AlertChoice:
    began = range_of(request)
    return AlertChoice(
        columns={
            "agent_id": request.agent,
            "agent_type": request.agent_type,
            "rule": request.rule,
            "status": request.status,
            "id": request.alert_id,
        },
        since_us=began.since_us,
        until_us=began.until_us,
        open_since_us=parse_time(request.open_since, now_us()) if request.open_since else 0,
        severity=request.severity,
        handled=request.handled,
        tags=tag_filter(request.tag),
        search=request.search,
    )


@routes.add(READ)
def get_alerts(request: GetAlerts, reader: ReaderDep) -> AlertsAnswer:
    """A page of alerts, the latest to begin first, and how many fit. `values` and `cause` are JSON text."""
    return alerts.page(reader, choice_of(request), request.limit, request.offset)


@routes.add(READ)
def get_alert_groups(request: api.GetAlertGroups, reader: ReaderDep) -> api.AlertGroupsAnswer:
    """The alerts that fit, counted by rule, with those that most need a person first."""
    return alerts.groups(reader, choice_of(request), request.limit)


@routes.add(READ, lanes.HEALTH)
def get_rules(request: api.GetRules, caller: CallerDep, services: SelfLimitedServicesDep) -> api.RulesAnswer:
    """The rules in force, and the mistake that keeps a changed file from taking their place.

    A token that is limited to a team gets those that can concern it, without their text.
    """
    file = services.query_rules.file if services.query_rules else None
    return rules_report(file, services.settings, caller.team)
