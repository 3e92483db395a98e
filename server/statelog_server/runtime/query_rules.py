"""Runs the sql rules on their schedule, one at a time."""

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from statelog_history.sql import scheduled
from statelog_processors.core import acting
from statelog_processors.rules.kinds import queries
from statelog_processors.rules.loader import RulesFile
from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.times import now_us
from statelog_server.runtime.pipeline import Pipeline
from statelog_sinks.clickhouse.store import Store

TICK_SECONDS = 0.25
# A query waits this long for the store to have all that was delivered. Then it is put off.
STORED_SECONDS_MAX = 30.0
# The store may go on showing an alert as open for a while after we have resolved it.
RESOLVED_SECONDS = 3600.0

logger = logging.getLogger(__name__)


class QueryRules:
    """It keeps nothing on disk: the open alerts are in the store."""

    def __init__(self, rules_file: Path, store: Store, pipeline: Pipeline) -> None:
        self.file, self._store, self._pipeline = RulesFile(rules_file), store, pipeline
        self._runs, self._alerts = scheduled.QueryRuns(store), queries.RowAlerts()
        self._lock = threading.Lock()
        # By rule, the scheduled time of its last run. None until the file in force has been dealt with.
        self._last_us: dict[str, int] | None = None
        self._resolved: dict[str, float] = {}
        self._is_put_off = False

    def tick(self) -> None:
        if self.file.reload(now_us()):
            self._last_us = None
        try:
            with self._lock:
                self._run_due()
        except Unavailable as outage:
            if not self._is_put_off:
                logger.warning("The sql rules are put off: %s", outage)
            self._is_put_off = True
        else:
            self._is_put_off = False

    def forget(self, agent_ids: Iterable[str]) -> None:
        with self._lock:
            self._alerts.forget(agent_ids)

    def _run_due(self) -> None:
        now, rules, last_us = now_us(), queries.scheduled(self.file.rules), self._last_us or {}
        # Runs are at whole multiples of `every`, so that all servers have the same times.
        due = [
            (rule, at)
            for rule in rules
            if (at := now - now % rule.every_us) != last_us.get(rule.identity.name)
        ]
        if due or self._last_us is None:
            if due:
                # A store that is behind would make rows come and go that say nothing of the agents.
                self._pipeline.wait_stored(STORED_SECONDS_MAX)
            stored = (each for each in scheduled.open_alerts(self._store) if each.id not in self._resolved)
            self._alerts.now_us = now
            self._alerts.take_over(stored, rules)
            self._alerts.keep_only(rules, now)
            self._last_us = last_us
        for rule, at_us in due:
            self._publish()
            self._runs.run(rule, self._alerts, at_us)
            last_us[rule.identity.name] = at_us
        self._publish()

    def _publish(self) -> None:
        """If this fails, the alerts stay in the outbox for the next tick."""
        if not (alerts := self._alerts.outbox):
            return
        now = time.monotonic()
        self._resolved = {name: at for name, at in self._resolved.items() if now < at + RESOLVED_SECONDS}
        self._resolved |= {each.id: now for each in alerts if each.status == "resolved"}
        self._pipeline.publish(self._sparing_imports(alerts))
        self._alerts.outbox = []

    def _sparing_imports(self, alerts: Sequence[Alert]) -> Sequence[Alert]:
        """A query also finds imported agents, which must not use up its rule's limit."""
        if not (ids := [each.agent_id for each in alerts if each.orders and each.agent_id]):
            return alerts
        query = (
            "SELECT agent_id FROM mutations WHERE agent_id IN %(ids)s "
            "GROUP BY agent_id HAVING argMax(imported, version)"
        )
        imported = {name for (name,) in self._store.engine.rows(query, {"ids": ids})}
        return [
            replace(each, outcome="skipped", outcome_note=acting.IMPORTED)
            if each.orders and each.agent_id in imported
            else each
            for each in alerts
        ]
