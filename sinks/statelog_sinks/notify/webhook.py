"""Webhooks that follow the Standard Webhooks specification."""

import json
import re
from collections.abc import Sequence
from typing import Any

import standardwebhooks

from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.times import format_us, from_us
from statelog_sinks.notify.endpoint import Endpoint
from statelog_sinks.notify.receiver import Pace, Receiver, Timing

# The library skips characters that are not base64, so a passphrase would silently become another key.
SECRET = re.compile(r"(whsec_)?([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}(==)?|[A-Za-z0-9+/]{3}=?)?")


class Webhook(Receiver):
    kind = "webhook"

    def __init__(self, url: str, secret: str | None, console_url: str, timing: Timing) -> None:
        if secret is not None and not SECRET.fullmatch(secret.strip()):
            raise InvalidInput(
                'The webhook secret must be base64: make one with `echo "whsec_$(openssl rand -base64 32)"`.'
            )
        self.endpoint = Endpoint(self.kind, url)
        self.pace = Pace(
            batch_alerts_max=500,
            batch_bytes_max=MIB // 2,
            group_seconds_min=timing.webhook_group_seconds,
            group_seconds_max=timing.webhook_group_seconds,
        )
        self._signer = standardwebhooks.Webhook(secret.strip()) if secret else None
        self._console_url = console_url

    def render(self, message_id: str, alerts: Sequence[Alert], now_us: int) -> tuple[bytes, dict[str, str]]:
        body = json.dumps(
            {
                "type": f"alerts.{alerts[0].status}",
                "timestamp": format_us(max(alert.updated_us for alert in alerts)),
                "data": {"rule": alerts[0].rule, "alerts": [self._entry(alert) for alert in alerts]},
            }
        )
        headers = {"webhook-id": message_id, "webhook-timestamp": str(now_us // 1_000_000)}
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(message_id, from_us(now_us), body)
        return body.encode(), headers

    def _entry(self, alert: Alert) -> dict[str, Any]:
        return {
            "id": alert.id,
            "rule": alert.rule,
            "kind": alert.kind,
            "status": alert.status,
            "agent_id": alert.agent_id,
            "agent_type": alert.agent_type,
            "version": alert.version,
            "summary": alert.summary,
            "started": format_us(alert.started_us),
            "updated": format_us(alert.updated_us),
            "path": alert.path,
            "values": json.loads(alert.values),
            "intent": alert.intent,
            "cause": json.loads(alert.cause or "null"),
            "related": alert.related,
            "tags": alert.tags,
            "labels": alert.labels,
            "annotations": alert.annotations,
            "link": alert.link(self._console_url),
            "action": alert.action,
            "outcome": alert.outcome,
            "outcome_note": alert.outcome_note,
            "directive": alert.directive,
            "release_link": alert.release_link(self._console_url),
        }
