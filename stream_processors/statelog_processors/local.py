"""The fold and the rules inside the server's process, for embedded mode."""

from collections.abc import Sequence
from pathlib import Path

from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import RulesFile
from statelog_processors.table import TableFile
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.verdicts import Verdict
from statelog_schemas.prices import Prices
from statelog_schemas.record import Record

_PARTITION = -1


class LocalProcessor:
    """For one thread. After a restart, feed it the records after `position`; it skips those it has seen."""

    def __init__(self, folder: Path, rules_path: Path | None, prices: Prices | None = None) -> None:
        self._rules = RulesFile(rules_path, prices)
        self._file = TableFile(folder / "snapshots.sqlite")
        self._file.scrub()
        self._stages = Stages(self._rules.rules, self._file.partition(_PARTITION))
        self._agents = self._stages.agents
        self.position = self._read = self._file.position
        self._now_us = 0
        self._listening = False

    def process(self, record: Record, position: int, arrival_us: int) -> None:
        self._agents.process(record, position, arrival_us)
        self._read = position
        if arrival_us > self._now_us:
            self._now_us = arrival_us

    def erase(self, agent_id: str) -> None:
        """Forget an agent, and drop its records from now on. It is gone from the file after save()."""
        self._agents.erase(agent_id)

    @property
    def urgent(self) -> bool:
        """Whether to save() now, as after a rule ran out of time, which a restart should not repeat."""
        return self._agents.urgent or self._stages.groups.urgent

    @property
    def is_awaited(self) -> bool:
        """Whether there is a verdict or a new order to take, which should not wait for a tick."""
        outbox = self._agents.step.outbox
        return self._agents.has_verdicts or bool(outbox and outbox[-1].orders)

    def tick(self, now_us: int, caught_up: bool) -> None:
        """Reload the rules and, if all records that arrived by `now_us` were processed, run the timers."""
        self._now_us = now_us
        if not self._listening:
            self._listening = True
            self._agents.listen_from(now_us)
        self._stages.hand_over()
        if self._rules.reload(now_us):
            for stage in self._stages.both:
                stage.use(self._rules.rules)
        if caught_up:
            self._stages.tick(now_us)

    def take_alerts(self) -> list[Alert]:
        alerts = self._stages.take_alerts()
        self._agents.counts["alerts"] += len(alerts)
        return alerts

    def take_verdicts(self, alerts: Sequence[Alert]) -> list[Verdict]:
        """Call it with what take_alerts() has just given."""
        return self._stages.take_verdicts(alerts)

    def repeat_verdict(self, agent_id: str, proposal: str) -> None:
        """Give a verdict again that was given before a restart, if its agent remembers it."""
        self._agents.repeat_verdict(agent_id, proposal)

    def save(self, everything: bool = False) -> None:
        """Save entries and position in one transaction. Take the alerts and store them first.

        Unless `everything` is set, a large state waits for a later call, and `position` stays before it.
        """
        self._stages.hand_over()
        rows, position = self._agents.take_markers(), self._read
        for stage in self._stages.both:
            keys, needed = stage.plan(self._now_us, everything)
            rows += [row for key in keys for row in stage.take_rows(key, self._now_us)]
            position = min(position, needed - 1)
        if rows or position != self.position:
            self._file.write(_PARTITION, rows, position)
        self.position = position
        if not rows or any(stage.erasing for stage in self._stages.both):
            self._file.scrub()
        for stage in self._stages.both:
            stage.evict(self._now_us)

    def close(self) -> None:
        """Saves nothing: what came after the last save() is processed again at the next start."""
        self._file.close()

    def stats(self) -> dict[str, float]:
        counts = self._agents.counts
        return {
            **{
                name: counts[name]
                for name in ("records", "duplicates", "alerts", "rule_errors", "rule_timeouts")
            },
            "rules_paused": self._stages.guard.paused_rules(),
            "agents_in_memory": len(self._agents.live),
            "rules_rejected": int(bool(self._rules.error)),
        }
