"""Prometheus Alertmanager, which does its own grouping, routing and silencing."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.times import format_us
from statelog_sinks.notify.endpoint import Endpoint
from statelog_sinks.notify.receiver import Pace, Receiver, Timing, clip

TEXT_LENGTH_MAX = 2000
# Alertmanager resolves an alert by itself once this many resends have failed to come.
RESENDS_MISSED_MAX = 4
CLOCK_SKEW_US = 2_000_000


class Alertmanager(Receiver):
    kind = "alertmanager"

    def __init__(self, url: str, console_url: str, timing: Timing) -> None:
        self.endpoint = Endpoint(self.kind, url, path_suffix="/api/v2/alerts")
        self.pace = Pace(
            batch_alerts_max=500,
            batch_bytes_max=MIB,
            firing_seconds_min=timing.alertmanager_firing_seconds_min,
            resend_seconds=timing.alertmanager_resend_seconds,
        )
        self._console_url = console_url
        self._lifetime_us = round(RESENDS_MISSED_MAX * timing.alertmanager_resend_seconds * 1e6)

    def render(self, message_id: str, alerts: Sequence[Alert], now_us: int) -> tuple[bytes, dict[str, str]]:
        return json.dumps([self._entry(alert, now_us) for alert in alerts]).encode(), {}

    def _entry(self, alert: Alert, now_us: int) -> dict[str, Any]:
        # Both times follow our clock: an agent's may be ahead, and an end before the start is refused.
        past_us = now_us - CLOCK_SKEW_US
        labels = {
            "alertname": alert.rule,
            "kind": alert.kind,
            "agent_id": alert.agent_id,
            "agent_type": alert.agent_type,
            # Labels are an alert's identity there, and one rule can have several open alerts on one agent.
            "alert_id": alert.id,
        }
        annotations = {
            "summary": alert.summary,
            "version": str(alert.version),
            "path": alert.path,
            "values": alert.values,
            "intent": alert.intent,
            "cause": alert.cause,
            "related": ", ".join(alert.related),
            # These may change while it fires, so they must not be labels.
            "action": alert.action,
            "outcome": alert.outcome,
            "outcome_note": alert.outcome_note,
            "directive": alert.directive,
            "release_link": alert.release_link(self._console_url),
        }
        return {
            "labels": _acceptable(alert.labels) | _acceptable(labels),
            "annotations": _acceptable(annotations) | _acceptable(alert.annotations),
            "startsAt": format_us(min(alert.started_us, past_us)),
            "endsAt": format_us(past_us if alert.status == "resolved" else now_us + self._lifetime_us),
            "generatorURL": alert.link(self._console_url),
        }


def _acceptable(pairs: Mapping[str, str]) -> dict[str, str]:
    """Alertmanager refuses a whole alert for one name outside [a-zA-Z_][a-zA-Z0-9_]*."""
    return {
        re.sub(r"\W|^(?=\d|$)", "_", name, flags=re.ASCII): clip(value, TEXT_LENGTH_MAX)
        for name, value in pairs.items()
        if value
    }
