"""Leases from the server: waiting for one, keeping it alive, and writing under it.

The server alone decides who holds a lease, and checks that with each record. So nothing here depends on this
machine's clock, or on how long this process was frozen.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from statelog import _cancellation
from statelog.errors import AgentBusy
from statelog.http import Http
from statelog.options import DeliveryOptions, Lease
from statelog_schemas.api import leases as api
from statelog_schemas.api.ingest import Accepted
from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import LeaseLost, SetupError, StatelogError, Unavailable
from statelog_schemas.record.framing import join_batch

T = TypeVar("T")

# A lease is renewed this many times in its term, so that one renewal may fail.
RENEWALS_PER_TERM = 3
ANSWER_SECONDS = 5.0

logger = logging.getLogger("statelog")


@dataclass(eq=False)
class HeldLease:
    """The right to write one agent, until release() or until it is lost."""

    keeper: "LeaseKeeper"
    agent_id: str
    # Also the `writer` of its records.
    holder: str
    seconds: float
    is_lost: bool = False
    renew_at: float = 0.0

    def confirm(self) -> None:
        """Renew it now. Raises LeaseLost, or Unavailable if the server cannot say."""
        if not self.is_lost:
            self.keeper.renew([self])
        self.check()

    def check(self) -> None:
        """Raise LeaseLost if that is known already."""
        if self.is_lost:
            raise LeaseLost(
                f"The lease on agent {self.agent_id!r} is no longer this writer's, so it logs nothing. "
                "Open the agent again.",
                agent_id=self.agent_id,
            )

    def release(self) -> None:
        """Never raises. If the server does not hear of it, the lease runs out."""
        self.keeper.release(self)


class LeaseKeeper:
    """One for each Log with a server's URL. Thread-safe."""

    def __init__(self, url: str, options: DeliveryOptions) -> None:
        self._url, self._options = url, options
        self._held: set[HeldLease] = set()
        self.connect()

    def connect(self) -> None:
        """Also for the child of a fork, which holds none of its parent's leases."""
        for lease in self._held:
            lease.is_lost = True
        self._http, self._held = Http(self._url, self._options.token), set()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def take(self, agent_id: str, terms: Lease) -> HeldLease:
        """Wait for the agent's turn. Raises AgentBusy if it does not come, and Unavailable."""
        lease, began = HeldLease(self, agent_id, os.urandom(8).hex(), terms.seconds), time.monotonic()

        def ask(poll_seconds: float, _seconds_left: float) -> bool:
            waited = time.monotonic() - began
            wait = max(0, min(terms.wait_seconds - waited, poll_seconds))
            request = api.TakeLease(
                agent=agent_id,
                holder=lease.holder,
                seconds=terms.seconds,
                wait_seconds=wait,
                waited_seconds=min(waited, 1e6),
            )
            return self._http.ask(request, timeout=wait + self._options.resume_timeout_seconds)["granted"]

        # The first request does not wait, and so shows within the usual time whether the server answers.
        poll_seconds, patience_seconds = 0.0, self._options.resume_timeout_seconds
        while not _persistently(partial(ask, poll_seconds), poll_seconds + patience_seconds):
            poll_seconds = api.POLL_SECONDS_MAX
            if _cancellation.is_requested() or time.monotonic() - began >= terms.wait_seconds:
                raise AgentBusy(
                    f"Agent {agent_id!r} is open as exclusive elsewhere, and was not closed in "
                    f"{terms.wait_seconds:g} s.",
                    agent_id=agent_id,
                )
        with self._changed:
            lease.renew_at = time.monotonic() + lease.seconds / RENEWALS_PER_TERM
            self._held.add(lease)
            if self._thread is None:
                self._thread = threading.Thread(target=self._keep_alive, name="statelog-leases", daemon=True)
                self._thread.start()
            self._changed.notify()
        return lease

    def write(self, lease: HeldLease, message: bytes) -> Accepted:
        """After LeaseLost the record is surely not in the log. After Unavailable it may be."""
        request = api.PostLeasedRecord(body=join_batch([message]))
        try:
            return _persistently(
                lambda seconds: self._http.ask(request, timeout=seconds),
                self._options.delivery_timeout_seconds,
            )
        except LeaseLost:
            lease.is_lost = True
            raise

    def renew(self, leases: list[HeldLease], timeout_seconds: float = ANSWER_SECONDS) -> None:
        names = [api.LeaseName(agent=each.agent_id, holder=each.holder) for each in leases]
        lost = self._http.ask(api.RenewLeases(leases=names), timeout=timeout_seconds)["lost"]
        for lease in leases:
            lease.is_lost |= lease.holder in lost

    def release(self, lease: HeldLease, timeout_seconds: float = ANSWER_SECONDS) -> None:
        with self._changed:
            is_held, lease.is_lost = lease in self._held and not lease.is_lost, True
            self._held.discard(lease)
        try:
            if is_held and timeout_seconds > 0:
                request = api.ReleaseLease(agent=lease.agent_id, holder=lease.holder)
                self._http.ask(request, timeout=timeout_seconds)
        except StatelogError as error:
            logger.warning(
                "The lease on agent %r was not given back, and will run out. %s", lease.agent_id, error
            )

    def close(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + max(timeout_seconds, 1.0)
        for lease in list(self._held):
            self.release(lease, deadline - time.monotonic())
        with self._changed:
            self._changed.notify()
        self._http.close()

    def _keep_alive(self) -> None:
        while due := self._next_due():
            # Whether the lease is still ours shows at the next renewal or write.
            with suppress(StatelogError):
                self.renew(due, min(ANSWER_SECONDS, *(each.seconds for each in due)))

    def _next_due(self) -> list[HeldLease]:
        """Wait until a renewal is due. Those that are half due go with it. Empty once none is held."""
        with self._changed:
            while held := [each for each in self._held if not each.is_lost]:
                now = time.monotonic()
                if (seconds := min(each.renew_at for each in held) - now) > 0:
                    self._changed.wait(seconds)
                    continue
                soon = (each for each in held if each.renew_at - now < each.seconds / RENEWALS_PER_TERM / 2)
                due = sorted(soon, key=lambda each: each.renew_at)[: api.RENEWED_MAX]
                for lease in due:
                    lease.renew_at = now + lease.seconds / RENEWALS_PER_TERM
                return due
            self._thread = None
            return []


def _persistently(ask: Callable[[float], T], seconds: float) -> T:
    """Ask again through an outage of up to this long. `ask` is given the seconds that are left."""
    backoff, deadline = Backoff(0.05, 1.0), time.monotonic() + seconds
    while True:
        try:
            return ask(max(0.1, deadline - time.monotonic()))
        except Unavailable:
            if time.monotonic() + (pause := backoff.after_failure()) > deadline:
                raise
        except StatelogError as error:
            if type(error) is StatelogError and str(error) == "Not Found":
                raise SetupError("The server is of a release without leases. Upgrade it.") from None
            raise
        time.sleep(pause)
