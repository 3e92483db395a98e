"""Takes alerts, and sees that every receiver hears of each one."""

import logging
import re
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from statelog_schemas.errors import InvalidInput, Unavailable
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.silences import Silence
from statelog_schemas.times import now_us
from statelog_sinks.notify.alertmanager import Alertmanager
from statelog_sinks.notify.courier import Courier
from statelog_sinks.notify.outbox import Outbox
from statelog_sinks.notify.receiver import Receiver, Timing
from statelog_sinks.notify.slack import Slack
from statelog_sinks.notify.webhook import Webhook

STOP_TIMEOUT_SECONDS = 2
EXPIRY_INTERVAL_SECONDS = 3600

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Receivers:
    """The URLs to notify. They hold secrets, so they stay out of repr()."""

    alertmanager: Sequence[str] = field(default=(), repr=False)
    webhook: Sequence[str] = field(default=(), repr=False)
    webhook_secret: str | None = field(default=None, repr=False)
    slack: Sequence[str] = field(default=(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.alertmanager or self.webhook or self.slack)


class Dispatcher:
    """Keeps an outbox in `folder`, which one process at a time may use. Its methods are thread-safe.

    Raises InvalidInput for a malformed URL or secret, and Unavailable when the outbox cannot be written.
    """

    def __init__(
        self, folder: Path, receivers: Receivers, console_url: str, timing: Timing | None = None
    ) -> None:
        timing = timing or Timing()
        if receivers and not re.fullmatch(r"https?://[^\s|<>]+", console_url):
            raise InvalidInput(
                f"The public URL must have the form http(s)://HOST[:PORT], not {console_url!r}."
            )
        everyone: list[Receiver] = [
            *(Alertmanager(url, console_url, timing) for url in receivers.alertmanager),
            *(Webhook(url, receivers.webhook_secret, console_url, timing) for url in receivers.webhook),
            *(Slack(url, console_url, timing) for url in receivers.slack),
        ]
        if receivers.webhook and receivers.webhook_secret is None:
            log.warning("Webhooks are not signed: set --webhook-secret so that the receiver can trust them.")
        self._outbox = Outbox(Path(folder, "outbox.sqlite"))
        self._couriers = {each.endpoint.key: Courier(each, self._outbox, timing) for each in everyone}
        self._outbox.register({each.endpoint.key: each.kind for each in everyone})
        self._threads: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._expire_at = 0.0
        self._silencing = threading.Lock()
        # Those in force at the last call of silence(). None before the first.
        self._silences: list[Silence] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin to deliver, first whatever an earlier run left waiting."""
        if self._threads:
            return
        self._stopping = threading.Event()
        for courier in self._couriers.values():
            name = f"notify-{courier.receiver.kind}"
            self._threads.append(
                threading.Thread(target=courier.run, args=[self._stopping], name=name, daemon=True)
            )
            self._threads[-1].start()

    def stop(self) -> None:
        """Wait briefly for requests under way. Everything undelivered stays in the outbox."""
        self._stopping.set()
        self._wake()
        deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
        while self._threads:
            self._threads.pop().join(max(0, deadline - time.monotonic()))
        self._outbox.close()

    def submit(self, alerts: Iterable[Alert]) -> None:
        """On return the alerts are on disk. It never waits for a receiver, and a repeat changes nothing."""
        news = [alert for alert in alerts if alert.notify and alert.status != "pending"]
        if not news:
            return
        with self._silencing:
            self._outbox.add(news, self._couriers, self._is_silenced)
        self._wake()
        if time.monotonic() > self._expire_at:
            self._expire_at = time.monotonic() + EXPIRY_INTERVAL_SECONDS
            self._outbox.expire()

    def silence(self, silences: Iterable[Silence]) -> None:
        """Put these in force, and no others. Call it every second or so, since they begin and end by that."""
        now = now_us()
        in_force = [each for each in silences if each.starts_us <= now < each.ends_us]
        with self._silencing:
            if in_force != (before := self._silences):
                self._silences = in_force
                try:
                    self._outbox.hold(self._is_silenced)
                except Unavailable:
                    self._silences = before
                    raise
                self._wake()

    def forget(self, agent_ids: Iterable[str]) -> None:
        """Remove from disk every alert that is about these agents or names them, delivered or not."""
        self._outbox.forget(set(agent_ids) - {""})

    def stats(self) -> dict[str, dict[str, int]]:
        """By kind of receiver: alerts `delivered` and attempts `failed` so far, and alerts `waiting`."""
        stats: dict[str, dict[str, int]] = {}
        for key, courier in self._couriers.items():
            totals = stats.setdefault(courier.receiver.kind, {"delivered": 0, "failed": 0, "waiting": 0})
            totals["delivered"] += courier.delivered_total
            totals["failed"] += courier.failed_total
            totals["waiting"] += self._outbox.waiting(key)
        return stats

    def _is_silenced(self, alert: Alert) -> bool:
        return any(each.covers(alert) for each in self._silences or ())

    def _wake(self) -> None:
        for courier in self._couriers.values():
            courier.wake()
