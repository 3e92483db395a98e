"""Slack's incoming webhooks. A message shows the first few alerts of a group and counts the rest."""

import html
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert
from statelog_sinks.notify.endpoint import Endpoint
from statelog_sinks.notify.receiver import Pace, Receiver, Timing, clip

ALERTS_SHOWN_MAX = 5
LINE_LENGTH_MAX = 300
SECTION_LENGTH_MAX = 3000


class Slack(Receiver):
    kind = "slack"

    def __init__(self, url: str, console_url: str, timing: Timing) -> None:
        self.endpoint = Endpoint(self.kind, url)
        self.pace = Pace(
            batch_alerts_max=10_000,
            batch_bytes_max=32 * MIB,
            group_seconds_min=timing.slack_group_seconds_min,
            group_seconds_max=timing.slack_group_seconds_max,
            # Slack's own limit for one webhook.
            message_seconds_min=1,
        )
        self._console_url = console_url

    def render(self, message_id: str, alerts: Sequence[Alert], now_us: int) -> tuple[bytes, dict[str, str]]:
        first = alerts[0]
        about = _subject(first) if len(alerts) == 1 else f"{len(alerts):,} alerts"
        title = clip(f"{first.status.upper()}: {first.rule}, {about}", LINE_LENGTH_MAX) + _outcomes(alerts)
        blocks = [_section(title)]
        for alert in alerts[:ALERTS_SHOWN_MAX]:
            blocks += [_section(_details(alert)), _link(alert.link(self._console_url), "Open in statelog")]
            if release_link := alert.release_link(self._console_url):
                blocks.append(_link(release_link, "Review and release"))
        if len(alerts) > ALERTS_SHOWN_MAX:
            blocks.append(_link(self._console_url, f"and {len(alerts) - ALERTS_SHOWN_MAX:,} more"))
        message = {"text": _escape(title), "mrkdwn": False, "unfurl_links": False, "blocks": blocks}
        return json.dumps(message).encode(), {}


def _outcomes(alerts: Sequence[Alert]) -> str:
    """What was done, for the title. A resolved alert does not mean that its agent was released."""
    if alerts[0].status != "firing" or not (counts := Counter(filter(None, map(_outcome, alerts)))):
        return ""
    said = [words if len(alerts) == 1 else f"{count:,} {words}" for words, count in counts.most_common()]
    return f" ({', '.join(said)})"


def _outcome(alert: Alert) -> str:
    if alert.outcome in ("limited", "skipped"):
        return {"pause": "not paused", "stop": "not stopped"}.get(alert.action, "not refused")
    return alert.outcome.replace("_", " ")


def _subject(alert: Alert) -> str:
    if not alert.agent_id:
        if alert.tags and not alert.agent_type:
            return "agents with " + ", ".join(f"{name}={value}" for name, value in alert.tags.items())
        return f"agents of type {alert.agent_type}" if alert.agent_type else "the fleet"
    of_type = f" ({alert.agent_type})" if alert.agent_type else ""
    return f"{alert.agent_id}{of_type} at version {alert.version}"


def _details(alert: Alert) -> str:
    facts = {
        "path": alert.path,
        "values": "" if alert.values == "{}" else alert.values,
        "intent": alert.intent,
        "cause": alert.cause,
        **alert.labels,
        **alert.annotations,
    }
    done = alert.outcome_note or (alert.outcome and f"{_outcome(alert).capitalize()}.")
    if alert.directive and alert.status == "resolved":
        done += " The end of the alert does not lift that."
    lines = [_subject(alert), alert.summary, *filter(None, [done])]
    lines += [f"{name}: {value}" for name, value in facts.items() if value]
    return "\n".join(clip(line, LINE_LENGTH_MAX) for line in lines)


def _section(text: str) -> dict[str, Any]:
    # As plain text, nothing that an agent wrote can become a mention, a link or formatting.
    shown = clip(_escape(text), SECTION_LENGTH_MAX)
    return {"type": "section", "text": {"type": "plain_text", "text": shown, "emoji": False}}


def _link(url: str, label: str) -> dict[str, Any]:
    return {"type": "context", "elements": [{"type": "mrkdwn", "text": f"<{_escape(url)}|{label}>"}]}


def _escape(text: str) -> str:
    return html.escape(text, quote=False)
