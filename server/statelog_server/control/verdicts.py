"""The latest verdicts, and the requests that wait for one. Those hold no thread."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from statelog_schemas.api.guarding import VerdictAnswer
from statelog_schemas.errors import Unavailable
from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.verdicts import Verdict
from statelog_schemas.teams import Team

# Gives the directives that alerts ask for. It returns them with what was done, and after them any new alerts.
ActOn = Callable[[Sequence[Alert]], list[Alert]]
# An agent's id and a proposal.
VerdictKey = tuple[str, str]

KEPT_SECONDS = 600.0
# The oldest verdicts give way past this. Each counts with its text, and a fixed part.
KEPT_BYTES_MAX, VERDICT_BYTES = 64 * MIB, 700
WAITING_MAX = 10_000
HELD_ALERTS_REMEMBERED = 10_000
UNKNOWN: VerdictAnswer = {"verdict": "unknown", "denials": [], "held": False}


class _Posted(NamedTuple):
    answer: VerdictAnswer
    version: int
    agent_type: str
    tags: dict[str, str]
    posted_at: float
    size_bytes: int


class VerdictBoard:
    """Thread-safe."""

    def __init__(self, act_on: ActOn, bytes_max: int = KEPT_BYTES_MAX) -> None:
        self._act_on, self._bytes_max = act_on, bytes_max
        # Why no verdict can reach this server, while that is so.
        self.refusal = ""
        # Called with a verdict that is asked for and not here, if the pipeline may be able to find it.
        self.on_miss: Callable[[VerdictKey], None] = lambda key: None
        self._lock = threading.Lock()
        self._posted: OrderedDict[VerdictKey, _Posted] = OrderedDict()
        self._bytes = self._waiting_count = 0
        self._waiting: dict[VerdictKey, list[Callable[[], object]]] = {}
        self._held_alerts: OrderedDict[str, None] = OrderedDict()

    def post(self, verdicts: Sequence[Verdict]) -> list[Alert]:
        """Give the directives that the verdicts order, and only then the verdicts to those who wait.

        Returns the alerts that it has first seen with a directive, for storing. One thread calls it.
        """
        orders = {alert.id: alert for verdict in verdicts for alert in verdict.orders}
        holding = {it.id: it for it in self._act_on([*orders.values()]) if it.directive} if orders else {}
        news = [alert for alert in holding.values() if alert.id not in self._held_alerts]
        self._held_alerts.update(dict.fromkeys(holding))
        while len(self._held_alerts) > HELD_ALERTS_REMEMBERED:
            self._held_alerts.popitem(last=False)
        now = time.monotonic()
        with self._lock:
            for verdict in verdicts:
                self._add(verdict, any(alert.id in holding for alert in verdict.orders), now)
            while self._posted:
                key, oldest = next(iter(self._posted.items()))
                if self._bytes <= self._bytes_max and now - oldest.posted_at < KEPT_SECONDS:
                    break
                self._drop(key)
        return news

    async def wait(self, key: VerdictKey, team: Team, seconds: float) -> VerdictAnswer:
        """To a team that does not have the agent, a verdict looks just like one that has not come."""
        loop, posted = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The server is stopping.
                loop.call_soon_threadsafe(posted.set)

        with self._lock:
            if answer := self._shown(key, team):
                return answer
            if self.refusal:
                raise Unavailable(self.refusal)
            if self._waiting_count >= WAITING_MAX:
                raise Unavailable(f"{WAITING_MAX:,} requests wait for verdicts already. Try again.")
            self._waiting.setdefault(key, []).append(wake)
            self._waiting_count += 1
        try:
            self.on_miss(key)
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while self._shown(key, team) is None:
                        await posted.wait()
                        posted.clear()
            return self._shown(key, team) or UNKNOWN
        finally:
            with self._lock:
                self._waiting_count -= 1
                self._waiting[key].remove(wake)
                if not self._waiting[key]:
                    del self._waiting[key]

    def forget(self, agent_ids: Collection[str]) -> None:
        with self._lock:
            for key in [each for each in self._posted if each[0] in agent_ids]:
                self._drop(key)

    def _shown(self, key: VerdictKey, team: Team) -> VerdictAnswer | None:
        found = self._posted.get(key)
        return found.answer if found and team.covers(found.agent_type, found.tags) else None

    def _add(self, verdict: Verdict, is_held: bool, now: float) -> None:
        key = verdict.agent_id, verdict.proposal
        if (known := self._posted.get(key)) is not None:
            # The first counts. But if a writer gives two records one id, a denial of either must stand.
            if known.version == verdict.version or not verdict.denials:
                return
            self._drop(key)
        answer: VerdictAnswer = {
            "verdict": "deny" if verdict.denials else "allow",
            "denials": verdict.denials,
            "held": is_held,
        }
        texts = (*key, verdict.agent_type, *verdict.tags, *verdict.tags.values())
        size = VERDICT_BYTES + sum(map(len, texts))
        size += sum(VERDICT_BYTES + len(each["reason"]) for each in verdict.denials)
        self._posted[key] = _Posted(answer, verdict.version, verdict.agent_type, verdict.tags, now, size)
        self._bytes += size
        for wake in self._waiting.get(key, ()):
            wake()

    def _drop(self, key: VerdictKey) -> None:
        self._bytes -= self._posted.pop(key).size_bytes
