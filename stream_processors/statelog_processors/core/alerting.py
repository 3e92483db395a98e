"""The life of an alert: pending, firing, resolved.

Each deadline is kept on two clocks. The agent's own makes a backlog give the same alerts as live
traffic. The arrival clock ends or fires an alert when the agent sends nothing more.
"""

import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from statelog_processors.core import acting, team_groups
from statelog_processors.core.acting import ActionSetting
from statelog_schemas.messages.alerts import Alert, AlertStatus, alert_id, encode_alert
from statelog_schemas.record import Record, RecordCause
from statelog_schemas.record.calls import StoredCall
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

SECOND_US = 1_000_000
HOUR_US = 3600 * SECOND_US
NEVER = 2**63 - 1
# A record's time is not believed if it is this far after its arrival, or before the time of the last.
CLOCK_JUMP_US = 60 * SECOND_US
# A pause in a backlog looks like a jump forward. One longer than this is taken for a jump.
PAUSE_US_MAX = 7 * 24 * HOUR_US
# How long an alert on a single event stays open, so that receivers see it firing.
LINGER_US = 300 * SECOND_US
OPEN_ALERTS_MAX = 100
SHOWN_CHARACTERS_MAX = 500
# In a rule's own summary, `{state.risk}` stands for the alert's value of that name.
PLACEHOLDER = re.compile(r"(?<!\{)\{([A-Za-z_][^{}]*)\}")


@dataclass(slots=True)
class Identity:
    """What a rule puts on its alerts. `key` changes with the settings that decide when it fires."""

    name: str
    kind: str
    key: str
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    for_us: int = 0
    keep_firing_us: int = 0
    # Its author's sentence, which takes the place of the kind's.
    summary: str = ""
    action: ActionSetting = field(default_factory=ActionSetting)


@dataclass(slots=True)
class OpenAlert:
    alert: Alert
    rule_key: str
    detail: str
    fire_time_us: int = NEVER
    fire_arrival_us: int = NEVER
    end_time_us: int = NEVER
    end_arrival_us: int = NEVER
    # These two are for a rule that pauses or stops: when the agent was released while this was firing, and
    # a digest of what is wrong, where that is a condition which lasts until it is put right.
    released_us: int = NEVER
    offence: int = NEVER

    @property
    def is_released(self) -> bool:
        return self.released_us != NEVER


OpenAlerts = dict[tuple[str, str], OpenAlert]


def restore_alerts(saved: Any) -> OpenAlerts:
    """Open alerts from their JSON. A field that we do not know is passed over, and so is a damaged alert."""
    alerts: OpenAlerts = {}
    for each in saved if type(saved) is list else ():
        with suppress(Exception):
            alert = Alert(
                **{it.name: each["alert"][it.name] for it in fields(Alert) if it.name in each["alert"]}
            )
            encode_alert(alert)
            deadlines = (int(each.get(it.name, NEVER)) for it in fields(OpenAlert)[3:])
            found = OpenAlert(alert, str(each["rule_key"]), str(each["detail"]), *deadlines)
            alerts[found.rule_key, found.detail] = found
    return alerts


def next_deadline(alerts: OpenAlerts) -> int:
    return min((min(each.fire_arrival_us, each.end_arrival_us) for each in alerts.values()), default=NEVER)


def shorten(text: str, limit: int = SHOWN_CHARACTERS_MAX) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def spell(value: Json) -> str:
    """A value as it reads in a sentence."""
    return "nothing" if value is MISSING else shorten(jsontext.dumps(value), 80)


def _filled(summary: str, values: dict[str, Json]) -> str:
    def text(found: re.Match[str]) -> str:
        if found[1] not in values:
            return found[0]
        return shorten(value, 80) if type(value := values[found[1]]) is str else spell(value)

    return PLACEHOLDER.sub(text, summary)


def _shown(value: Json) -> Json:
    text = jsontext.dumps(value)
    return value if len(text) <= SHOWN_CHARACTERS_MAX else shorten(text)


def origin(record: Record) -> dict[str, Any]:
    """The fields of an alert that come from the record at which it began."""
    return {
        "agent_id": record.agent_id,
        "agent_type": record.agent_type,
        "version": record.version,
        "intent": shorten(record.intent),
        "cause": shown_cause(record.cause),
        "tags": record.tags,
    }


def shown_cause(cause: RecordCause | StoredCall | None) -> str:
    """An alert's `cause`."""
    if not (cause and any(cause)):
        return ""
    return jsontext.dumps({name: shorten(getattr(cause, name)) for name in RecordCause._fields})


class Alerter:
    """Opens and closes the alerts of one agent or group at a time. Its owner sets the attributes."""

    __slots__ = ("alerts", "notify", "now_us", "outbox", "rule", "team", "time_us", "withheld")

    def __init__(self) -> None:
        self.outbox: list[Alert] = []
        self.alerts: OpenAlerts = {}
        self.rule = Identity("", "", "")
        # The time of the record at hand, or 0 on a timer.
        self.time_us = 0
        self.now_us = 0
        self.notify = True
        # The key of the agent's or the group's team. It is empty unless a limited token writes there.
        self.team = ""
        # Why the record at hand may order no pause or stop, if there is a reason.
        self.withheld = ""

    def subject(self) -> dict[str, Any]:
        """The fields of a new alert that say what it is about."""
        raise NotImplementedError

    def is_open(self, detail: str = "") -> bool:
        return (self.rule.key, detail) in self.alerts

    def opens_anew(self, detail: str = "") -> bool:
        """Whether violate() may make a new alert."""
        found = self.alerts.get((self.rule.key, detail))
        return found is None or (self.notify and not found.alert.notify) or found.is_released

    def violate(
        self,
        summary: str,
        values: dict[str, Json],
        *,
        detail: str = "",
        lasts_us: int | None = None,
        offence: Json = None,
        **given: Any,
    ) -> OpenAlert:
        """Open the rule's alert for `detail`, or keep it open: until clear(), or for `lasts_us` more.

        `given` are fields of an Alert, such as `path` or `related`. A released agent is held again for a
        condition that has lasted only when its `offence` changes. By default that is the summary and values.
        """
        rule = self.rule
        found = self.alerts.get((rule.key, detail))
        if found is not None and self.notify and not found.alert.notify:
            self.resolve(found)  # An import began it, and live records go on with it.
            found = None
        mark = NEVER
        if rule.action.holds:
            if lasts_us is None:
                shown = [summary, [each for each in values.values() if each is not MISSING]]
                mark = zlib.crc32(jsontext.fingerprint(shown if offence is None else offence))
            if found is not None and self._offends_again(found, mark):
                self.resolve(found)
                found = None
            elif found is not None:
                self._ask_again(found)
        if found is None:
            found = self._open(summary, values, detail, self.subject() | given)
        found.offence = mark
        if lasts_us is None:
            found.end_time_us = found.end_arrival_us = NEVER
        else:
            self.end_after(found, lasts_us + rule.keep_firing_us)
        return found

    def note_release(self, agent_id: str = "") -> None:
        """Mark the rule's firing alerts. With an id, not those that are about another agent alone."""
        for found in self.alerts.values():
            alert = found.alert
            is_other = agent_id and alert.target_kind == "agent" and alert.agent_id != agent_id
            if found.rule_key == self.rule.key and alert.status == "firing" and not is_other:
                found.released_us = self.now_us

    def follow_action(self, rule: Identity) -> None:
        """Give a rule's open alerts the action that it has now. They act when it is next broken."""
        for found in self.alerts.values():
            alert, action = found.alert, rule.action
            if found.rule_key != rule.key or "deny" in (alert.action, action.name):
                continue
            if not alert.action and action.holds:
                why = "The rule had no action when this alert began."
                alert = replace(alert, outcome="skipped", outcome_note=why)
                if action.target_kind != "agent":
                    alert = replace(alert, target_kind=action.target_kind)
            elif not action.holds:
                alert = replace(alert, ordered_us=0, outcome="", outcome_note="")
                found.released_us = NEVER
            found.alert = replace(alert, **action.fields())

    def clear(self, detail: str = "") -> None:
        """The condition no longer holds."""
        if self.alerts and (found := self.alerts.get((self.rule.key, detail))):
            if not self.rule.keep_firing_us or found.alert.status == "pending":
                self.resolve(found)
            elif found.end_arrival_us > self.now_us + self.rule.keep_firing_us:
                self.end_after(found, self.rule.keep_firing_us)

    def clear_all(self) -> None:
        """clear() each of the rule's alerts."""
        for rule_key, detail in list(self.alerts):
            if rule_key == self.rule.key:
                self.clear(detail)

    def let_run_out(self) -> None:
        """What broke the rule is over. Its firing alerts stay only as long as one on a single event."""
        for found in list(self.alerts.values()):
            if found.rule_key == self.rule.key:
                if self._waits(found):
                    self.resolve(found)
                elif found.end_arrival_us > self.now_us + LINGER_US + self.rule.keep_firing_us:
                    self.end_after(found, LINGER_US + self.rule.keep_firing_us)

    def ease(self, detail: str = "") -> None:
        """The condition does not hold just now: a pending alert ends, and a firing one runs out."""
        if self.alerts and (found := self.alerts.get((self.rule.key, detail))) and self._waits(found):
            self.resolve(found)

    def end_after(self, found: OpenAlert, duration_us: int) -> None:
        found.end_time_us = self.time_us + duration_us if self.time_us else NEVER
        found.end_arrival_us = self.now_us + duration_us

    def adopt(self, alert: Alert, detail: str) -> OpenAlert:
        """Send an alert, and follow it from now on."""
        if len(self.alerts) >= OPEN_ALERTS_MAX:
            self.resolve(min(self.alerts.values(), key=lambda each: each.end_arrival_us))
        opened = self.alerts[self.rule.key, detail] = OpenAlert(alert, self.rule.key, detail)
        self.outbox.append(alert)
        return opened

    def resolve(self, found: OpenAlert) -> None:
        del self.alerts[found.rule_key, found.detail]
        # Nobody was told of an alert that never fired.
        self._move(found, "resolved", found.alert.notify and not self._waits(found))

    def review(self) -> None:
        """Fire and resolve the alerts whose time has come."""
        for each in list(self.alerts.values()):
            if self._waits(each) and (
                each.fire_time_us <= min(self.time_us, each.end_time_us)
                or each.fire_arrival_us <= min(self.now_us, each.end_arrival_us)
            ):
                each.fire_time_us = each.fire_arrival_us = NEVER
                self._move(each, "firing", each.alert.notify)
            if self.time_us >= each.end_time_us or self.now_us >= each.end_arrival_us:
                self.resolve(each)

    @staticmethod
    def _waits(found: OpenAlert) -> bool:
        return found.alert.status == "pending"

    def _offends_again(self, found: OpenAlert, offence: int) -> bool:
        if not found.is_released or self.withheld == acting.OBEYING:
            return False
        # An alert that is running out is on something that was over.
        return offence == NEVER or offence != found.offence or found.end_arrival_us != NEVER

    def _ask_again(self, found: OpenAlert) -> None:
        """The server may have held the order back, as at the rule's limit. It never obeys one twice."""
        alert = found.alert
        is_due = alert.status == "firing" and self.now_us - alert.ordered_us >= acting.ASK_AGAIN_US
        if is_due and not found.is_released and (alert := self._ordered(alert)).orders:
            found.alert = alert
            self.outbox.append(alert)

    def _ordered(self, alert: Alert) -> Alert:
        """A firing alert with its order, or with the reason why it gives none."""
        if alert.action not in ("pause", "stop"):
            return alert
        why = acting.IMPORTED if not alert.notify else self.withheld if alert.target else acting.NO_TARGET
        if why:
            return replace(alert, outcome="skipped", outcome_note=why)
        return replace(alert, ordered_us=self.now_us, outcome="", outcome_note="")

    def _open(self, summary: str, values: dict[str, Json], detail: str, given: dict[str, Any]) -> OpenAlert:
        rule = self.rule
        started_us = given.pop("started_us", self.time_us or self.now_us)
        if started_us > self.now_us + CLOCK_JUMP_US:
            started_us = self.now_us
        occasion = given.pop("occasion", detail)
        if group_team := given.pop("group_team", ""):
            # Another team may have a group of this name. With the team's tags, its silences fit the alert.
            occasion = f"{occasion} {group_team}"
            tags = given.get("tags", {})
            given["tags"] = tags | team_groups.common_tags(group_team) | tags
        if branch := given.pop("branch", ""):
            # The main line has a record with this version too, and may break the same rule.
            occasion, values = f"{occasion}@{branch}", values | {"off_main_line": True}
        if rule.summary:
            values = values | {"finding": summary}
            summary = _filled(rule.summary, values)
        alert = Alert(
            id=alert_id(rule.key, given["agent_id"], given["version"], occasion),
            rule=rule.name,
            kind=rule.kind,
            status="pending" if rule.for_us else "firing",
            summary=shorten(summary),
            values=jsontext.dumps(
                {name: _shown(each) for name, each in values.items() if each is not MISSING}
            ),
            started_us=started_us,
            updated_us=started_us,
            labels=rule.labels,
            annotations=rule.annotations,
            notify=self.notify,
            team=self.team,
            **{"target_kind": rule.action.target_kind, **rule.action.fields(), **given},
        )
        opened = self.adopt(alert if rule.for_us else self._ordered(alert), detail)
        if rule.for_us:
            opened.fire_time_us = self.time_us + rule.for_us if self.time_us else NEVER
            opened.fire_arrival_us = self.now_us + rule.for_us
        return opened

    def _move(self, found: OpenAlert, status: AlertStatus, notify: bool) -> None:
        updated_us = max(found.alert.updated_us, self.time_us or self.now_us)
        found.alert = replace(found.alert, status=status, updated_us=updated_us, notify=notify)
        if status == "firing":
            found.alert = self._ordered(found.alert)
        self.outbox.append(found.alert)
