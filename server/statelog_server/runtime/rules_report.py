"""The rules in force, as a caller may see them."""

from functools import cache

from statelog_processors.core.alerting import Identity
from statelog_processors.core.chain_alerts import IDENTITIES
from statelog_processors.core.rule import Rule
from statelog_processors.rules.kinds.queries import ScheduledQuery
from statelog_processors.rules.loader import RulesFile
from statelog_schemas.api.alerts import RuleJson, RulesAnswer
from statelog_schemas.teams import SHOWN_TO_TEAMS, Team
from statelog_schemas.times import format_us, now_us
from statelog_server.runtime.settings import Settings

_STARTED_US = now_us()
_MISTAKE_FOR_TEAMS = "The rules file has a mistake. A token without limits is told where."


def rules_report(file: RulesFile | None, settings: Settings, team: Team) -> RulesAnswer:
    """The file's own rules come first. A rule's text and a mistake may name any team's agents."""
    in_force = file or _default_rules()
    rules = sorted(in_force.rules.rules, key=lambda rule: rule.is_built_in)
    shown = [
        _shown(rule.identity, rule.is_built_in, "" if team.is_limited else rule.definition)
        for rule in rules
        if _may_concern(rule, team)
    ]
    return {
        "rules": [*shown, *(_shown(identity, True, "") for identity in IDENTITIES)],
        "file": settings.rules.name if settings.rules else "",
        "loaded": format_us(in_force.reloaded_us or _STARTED_US),
        "error": _MISTAKE_FOR_TEAMS if in_force.error and team.is_limited else in_force.error,
        "separate_workers": bool(settings.kafka) and not settings.worker,
    }


@cache
def _default_rules() -> RulesFile:
    return RulesFile(None)


def _may_concern(rule: Rule, team: Team) -> bool:
    if not team.is_limited:
        return True
    if isinstance(rule, ScheduledQuery):
        return rule.identity.labels.get(SHOWN_TO_TEAMS) == "true"
    scope = rule.scope
    if team.types and scope.types is not None and scope.types.isdisjoint(team.types):
        return False
    return not any(name in scope.tags and scope.tags[name].isdisjoint(values) for name, values in team.tags)


def _shown(identity: Identity, built_in: bool, definition: str) -> RuleJson:
    return {
        "alert": identity.name,
        "kind": identity.kind,
        "severity": identity.labels.get("severity", ""),
        "action": identity.action.spelled(),
        "built_in": built_in,
        "definition": definition,
    }
