"""Alerts. avro/alert.avsc documents each field."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlencode

from statelog_schemas.messages.rulings import TargetKind
from statelog_schemas.record.framing import AvroFormat

ALERT = AvroFormat("alert")

AlertStatus = Literal["pending", "firing", "resolved"]
STATUS_RANK: dict[AlertStatus, int] = {"pending": 0, "firing": 1, "resolved": 2}

RuleAction = Literal["", "pause", "stop", "deny"]
# What came of an action. "limited": the rule has held as many agents as it may. "skipped": there was
# another reason to do nothing. "not_refused": the call broke a deny rule, but did not wait for a verdict.
ActionOutcome = Literal["", "paused", "stopped", "denied", "not_refused", "limited", "skipped"]

# The store raises this one too, for a second record that arrives after the workers have forgotten the first.
DIVERGENCE_RULE = "Divergence"


@dataclass(frozen=True, kw_only=True)
class Alert:
    id: str
    rule: str
    kind: str
    status: AlertStatus
    agent_id: str
    agent_type: str
    version: int
    summary: str
    started_us: int
    updated_us: int
    path: str = ""
    values: str = "{}"
    intent: str = ""
    cause: str = ""
    related: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    notify: bool = True
    tags: dict[str, str] = field(default_factory=dict)
    # The rules set these.
    action: RuleAction = ""
    target_kind: TargetKind = "agent"
    ordered_us: int = 0
    action_limit: int = 0
    action_limit_us: int = 0
    # Whoever carries the action out sets these.
    outcome: ActionOutcome = ""
    outcome_note: str = ""
    directive: str = ""
    # The key of the team whose token wrote the records. An action reaches no further than that team.
    team: str = ""

    @property
    def orders(self) -> bool:
        """Whether it asks for a pause or a stop, which nobody has seen to yet.

        An alert that stays open may ask again. It gets one directive at most, however often it asks.
        """
        return self.status == "firing" and self.action in ("pause", "stop") and not self.outcome

    @property
    def target(self) -> str:
        """Whom a directive is for, in the form that goes with `target_kind`."""
        if self.target_kind == "tag":
            return next((f"{name}={value}" for name, value in self.tags.items()), "")
        return self.agent_type if self.target_kind == "type" else self.agent_id

    def link(self, console_url: str) -> str:
        """The address of the moment at which the alert began."""
        if not self.agent_id:
            return f"{console_url.rstrip('/')}/#/alerts?{urlencode({'id': self.id})}"
        query = urlencode({"id": self.agent_id, "version": self.version, "alert": self.id})
        return f"{console_url.rstrip('/')}/#/agent?{query}"

    def release_link(self, console_url: str) -> str:
        """The address at which its directive can be released, or "" if it has given none."""
        if not self.directive:
            return ""
        if self.target_kind == "agent":
            return self.link(console_url)
        return f"{console_url.rstrip('/')}/#/directives?{urlencode({'id': self.directive})}"


def alert_id(rule: str, agent_id: str, version: int, detail: str = "") -> str:
    parts = (rule, agent_id, str(version), detail)
    return hashlib.sha256(b"\xff".join(map(str.encode, parts))).hexdigest()[:24]


def divergence_alert(
    agent_id: str, agent_type: str, version: int, time_us: int, notify: bool = True
) -> Alert:
    """The alert for two records that claim one version, the same whoever notices them."""
    return Alert(
        id=alert_id(DIVERGENCE_RULE, agent_id, version),
        rule=DIVERGENCE_RULE,
        kind="divergence",
        status="firing",
        agent_id=agent_id,
        agent_type=agent_type,
        version=version,
        summary=f"Two different records claim version {version}. Both are kept; the first is the main line.",
        started_us=time_us,
        updated_us=time_us,
        labels={"severity": "critical"},
        notify=notify,
    )


def encode_alert(alert: Alert) -> bytes:
    return ALERT.write(vars(alert))


def decode_alert(message: bytes) -> Alert:
    return Alert(**ALERT.read(message))
