"""Sorting through alerts: choosing them, counting them by rule, and the rules that raise them."""

from dataclasses import dataclass
from typing import Annotated

from typing_extensions import TypedDict

from statelog_schemas.api.parameters import AgentType, Limit, TagPairs, TimeText
from statelog_schemas.api.request import AnswerT, ApiRequest, Spec
from statelog_schemas.messages.alerts import AlertStatus


@dataclass(kw_only=True)
class AlertsRequest(ApiRequest[AnswerT]):
    """About the alerts that fit all that is given."""

    since: Annotated[TimeText, Spec("Only those that began at this time or later.")] = None
    until: Annotated[TimeText, Spec("Only those that began at this time or earlier.")] = None
    open_since: Annotated[TimeText, Spec("Leave out those that had resolved before this time.")] = None
    agent_type: AgentType = None
    agent: str | None = None
    rule: str | None = None
    status: AlertStatus | None = None
    alert_id: Annotated[str | None, Spec(alias="id")] = None
    severity: Annotated[str | None, Spec("The label `severity`. Empty for those without one.")] = None
    handled: Annotated[bool | None, Spec("Whether it is acknowledged or silenced.")] = None
    tag: TagPairs = None
    search: Annotated[
        str, Spec("Looked for in rules, agents, types, summaries and tags, in any case.", max_length=2000)
    ] = ""


class AlertCounts(TypedDict):
    """The `unhandled` fire, and are neither acknowledged nor silenced.

    `acted` counts those that have paused or stopped something, or denied a call.
    """

    alerts: int
    firing: int
    pending: int
    resolved: int
    unhandled: int
    acknowledged: int
    silenced: int
    acted: int


class AlertGroup(AlertCounts):
    """The alerts of one rule. `severity` is the worst among them, and `summary` that of the latest."""

    rule: str
    kind: str
    severity: str
    agents: int
    # The first ten, by name.
    types: list[str]
    first: str
    latest: str
    summary: str


class AlertGroupsAnswer(TypedDict):
    # First those with unhandled alerts, then those that fire. Among equals the worst, then by name.
    groups: list[AlertGroup]
    # These two count all groups, also those past the limit.
    total: int
    counts: AlertCounts
    # When they were counted. Given to an acknowledgement, it keeps out the alerts that have come since.
    as_of: str


@dataclass(kw_only=True)
class GetAlertGroups(AlertsRequest[AlertGroupsAnswer]):
    route = "GET /v1/alerts/groups"
    limit: Limit = 1000


class RuleJson(TypedDict):
    alert: str
    kind: str
    severity: str
    # As a phrase, such as "pause the agent (at most 10 in 600 s)". Empty if it only alerts.
    action: str
    # Whether it is statelog's own, and not written out in the rules file.
    built_in: bool
    # Its YAML. Empty for the alerts on the log itself, and for a token that is limited to a team.
    definition: str


class RulesAnswer(TypedDict):
    rules: list[RuleJson]
    # The file's name. Empty without one.
    file: str
    # When the server read the rules that are in force.
    loaded: str
    # Why the file as it is now is not in force. Empty if it is.
    error: str
    # Whether all workers are other processes, each of which reads a rules file of its own.
    separate_workers: bool


@dataclass(kw_only=True)
class GetRules(ApiRequest[RulesAnswer]):
    route = "GET /v1/rules"
