"""The directives of a running server.

People give them through `orders`, and rules through act_on(). The ledger makes each durable, and changes the
marks that listeners follow. Agents then ask for `rulings`, and log what they do about them. A StatusReport
reads that back.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from statelog_schemas.errors import StatelogError, Unavailable
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.directives import holds_among
from statelog_schemas.teams import Team
from statelog_schemas.times import now_us
from statelog_server.control.directives import actions, evidence
from statelog_server.control.directives.book import DirectiveBook
from statelog_server.control.directives.ledger import DirectiveLedger
from statelog_server.control.directives.orders import Orders
from statelog_server.control.directives.patience import Freshness
from statelog_server.control.directives.rulings import Rulings
from statelog_server.control.directives.status import StatusReport
from statelog_sinks.clickhouse.store import Store

logger = logging.getLogger(__name__)

# How often a server looks for the directives that others have given.
ROUND_SECONDS = 0.5
# Directives that come faster than this are copied to ClickHouse together.
PUSH_SECONDS_MIN = 0.1
TIDY_SECONDS = 2.0
RECONCILE_SECONDS = 60.0
# The log is searched for the answer to a rollback at each tidying for this long, and then more seldom.
ROLLBACK_WATCH_US = 120 * 10**6

Publish = Callable[[Sequence[Alert]], object]


class Directives:
    """Thread-safe. `is_shared` says that other servers may use the same store."""

    def __init__(self, path: Path, store: Store, is_shared: bool) -> None:
        self._ledger = ledger = DirectiveLedger(DirectiveBook(path), store, is_shared)
        self.freshness = Freshness()
        self.marks = ledger.feed
        self.rulings = Rulings(ledger, self.freshness)
        self.orders = Orders(ledger, self.rulings, self.freshness)
        try:
            ledger.reconcile()
            ledger.drop_spent()
        except BaseException:
            self.close()
            raise

    def act_on(self, alerts: Sequence[Alert]) -> list[Alert]:
        """Give the directives that firing alerts ask for. It never waits for ClickHouse, and never raises.

        Returns the alerts in order, with what was done, and after them any on a rule's limit. The directives
        are durable by then. A repeat of an alert gives no second one.
        """
        return actions.act_on(self._ledger, alerts, now_us())

    def report(self, team: Team) -> StatusReport:
        return StatusReport(self._ledger, self.rulings, team)

    def still_needed(self, agent_ids: Collection[str]) -> set[str]:
        """Those of these agents that retention must not remove whole.

        They are paused, or owe a rollback, or a hold on their family would go with them and free the others.
        """
        ledger = self._ledger
        if ledger.is_shared:
            ledger.pull()
        standing = ledger.standing.everything()
        needed = {it.agent_id for it in standing if it.awaits_rollback}
        needed |= {it.agent_id for it in standing if it.is_hold and it.target.kind == "family"}
        paused = evidence.agents_in(
            ledger.store.engine, {it.target for it in standing if it.action == "pause"}
        )
        for name in paused.keys() & agent_ids:
            holds = holds_among(ledger.standing.binding([paused[name].subject]))
            if any(each.action == "pause" for each in holds):
                needed.add(name)
        return needed.intersection(agent_ids)

    def forget(self, agent_ids: Collection[str]) -> None:
        """Call it while the store still has these agents' records. Their own rows there go with those."""
        ledger = self._ledger
        self.rulings.forget(agent_ids)
        if ledger.is_shared:
            ledger.pull()
        if own := ledger.book.naming(agent_ids):
            ledger.erase(own)
        # A tag may name a customer. A hold on one outlasts agents that have merely expired, though.
        if on_tags := ledger.book.on_tags():
            erased = [name for name in agent_ids if not ledger.store.has_expired(name)]
            gone = evidence.tags_only_of(ledger.store.engine, erased, {each.target.name for each in on_tags})
            if stubs := [each.erased() for each in on_tags if each.target.name in gone]:
                ledger.empty(stubs, is_stored=False)
        ledger.push()

    def run(self, stopping: threading.Event, publish: Publish) -> None:
        """Keep up with the store until `stopping` is set. `publish` is for the alerts on rules' limits."""
        ledger, tidied_at, reconciled_at = self._ledger, time.monotonic(), time.monotonic()
        while not stopping.wait(PUSH_SECONDS_MIN):
            ledger.has_news.wait(ROUND_SECONDS - PUSH_SECONDS_MIN)
            ledger.has_news.clear()
            try:
                ledger.push()
                if ledger.is_shared:
                    ledger.pull()
                if time.monotonic() > tidied_at + TIDY_SECONDS:
                    tidied_at = time.monotonic()
                    if is_thorough := tidied_at > reconciled_at + RECONCILE_SECONDS:
                        reconciled_at = tidied_at
                        ledger.reconcile()
                    self._tidy(publish, is_thorough)
            except Unavailable:
                continue  # The pipeline reports an outage.
            except StatelogError as error:
                logger.warning("Directives are not in step with the store: %s", error)
                stopping.wait(TIDY_SECONDS)
        with suppress(StatelogError):  # What is left over is stored after the next start.
            ledger.push()
            self.rulings.save_hearings()

    def close(self) -> None:
        self.marks.close()
        self._ledger.book.close()

    def _tidy(self, publish: Publish, is_thorough: bool) -> None:
        ledger, since_us = self._ledger, 0 if is_thorough else now_us() - ROLLBACK_WATCH_US
        self.rulings.save_hearings()
        awaited = [it for it in ledger.standing.everything() if it.awaits_rollback and it.time_us > since_us]
        if awaited:
            self.rulings.settle(awaited)
        ledger.drop_spent()
        actions.resolve_limit_alerts(ledger, now_us(), publish)
