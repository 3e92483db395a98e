"""Carries the outbox's messages to one receiver, on a thread of its own, so that no other waits for it."""

import logging
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

from statelog_schemas.backoff import Backoff
from statelog_schemas.messages.alerts import Alert
from statelog_sinks.notify.endpoint import PostFailed
from statelog_sinks.notify.outbox import Group, Message, Outbox
from statelog_sinks.notify.receiver import Pace, Receiver, Timing

POLL_SECONDS = 1.0
# These may be the fault of one message, where any other failure is the receiver's.
REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)

log = logging.getLogger(__name__)


class Rests:
    """When each group may send again. A group that has been quiet sends at once."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._ends: dict[Group, float] = {}
        self._lengths: dict[Group, float] = {}

    def begin(self, group: Group, now: float) -> None:
        length = self._lengths.get(group, 0)
        still_busy = group in self._ends and now < self._ends[group] + length
        length = min(2 * length, self._pace.group_seconds_max) if still_busy else self._pace.group_seconds_min
        self._lengths[group], self._ends[group] = length, now + length

    def remaining(self, now: float) -> dict[Group, float]:
        return {group: end - now for group, end in self._ends.items() if end > now}


class Courier:
    def __init__(self, receiver: Receiver, outbox: Outbox, timing: Timing) -> None:
        self.receiver = receiver
        self.delivered_total = 0
        self.failed_total = 0
        self._outbox = outbox
        self._timing = timing
        self._pace = receiver.pace
        self._rests = Rests(receiver.pace)
        self._backoff = Backoff(timing.retry_seconds_min, timing.retry_seconds_max)
        self._resend_at = 0.0
        self._resent_through = ""
        self._news = threading.Event()

    def wake(self) -> None:
        self._news.set()

    def run(self, stopping: threading.Event) -> None:
        name = self.receiver.endpoint.name
        while not stopping.is_set():
            try:
                stopping.wait(self._step(stopping))
            except PostFailed as failure:
                self.failed_total += 1
                if failure.status == HTTPStatus.GONE:
                    log.error("The %s is gone (HTTP 410). Its alerts are kept until the next start.", name)
                    return
                pause = max(self._back_off(), failure.retry_after_seconds)
                log.warning("Could not notify the %s: %s. Pausing for %.1f s.", name, failure, pause)
                stopping.wait(pause)
            except Exception:
                # A full disk, say, must not end paging for good.
                self.failed_total += 1
                log.exception("Could not notify the %s.", name)
                stopping.wait(self._back_off())

    def _step(self, stopping: threading.Event) -> float:
        """Send one message or wait for news. Returns the pause that the receiver needs after that."""
        self._news.clear()
        resting = self._rests.remaining(time.monotonic())
        message = self._outbox.next_message(self.receiver.endpoint.key, self._pace, resting)
        if message:
            self._deliver(message)
        if self._resend() or message:
            return self._pace.message_seconds_min
        if not stopping.is_set():
            self._news.wait(min([POLL_SECONDS, *resting.values()]))
        return 0

    def _deliver(self, message: Message) -> None:
        try:
            self._post(message.id, message.alerts)
        except PostFailed as failure:
            if failure.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and len(message.alerts) > 1:
                self._pace = replace(self._pace, batch_alerts_max=len(message.alerts) // 2)
                self._outbox.dissolve(message)
                self._backoff.reset()
            elif failure.status in REFUSALS:
                self._postpone(message)
            raise
        except ValueError:
            self._postpone(message)
            raise
        self._outbox.finish(message, self._pace.firing_seconds_min)
        self.delivered_total += len(message.alerts)
        # A full message has a backlog behind it, which a rest would not make any smaller.
        if len(message.alerts) < self._pace.batch_alerts_max:
            self._rests.begin(message.group, time.monotonic())

    def _postpone(self, message: Message) -> None:
        """Back off from this message alone, and go on with the others."""
        self._outbox.postpone(message, self._timing.retry_seconds_max)
        self._rests.begin(message.group, time.monotonic())
        self._backoff.reset()

    def _resend(self) -> bool:
        """Repeat one page of the firing alerts if that is due, so that new alerts can go in between."""
        if self._pace.resend_seconds is None or time.monotonic() < self._resend_at:
            return False
        alerts = self._outbox.firing(
            self.receiver.endpoint.key, self._resent_through, self._pace.batch_alerts_max
        )
        if not alerts:
            self._resent_through = ""
            self._resend_at = time.monotonic() + self._pace.resend_seconds
            return False
        # A page that fails waits for the next round, so it cannot starve the pages behind it.
        self._resent_through = alerts[-1].id
        self._post("", alerts)
        return True

    def _post(self, message_id: str, alerts: Sequence[Alert]) -> None:
        body, headers = self.receiver.render(message_id, alerts, time.time_ns() // 1000)
        self.receiver.endpoint.post(body, headers, self._timing.request_timeout_seconds)
        self._backoff.reset()

    def _back_off(self) -> float:
        return self._backoff.after_failure() * random.uniform(0.5, 1)
