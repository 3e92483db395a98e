"""Every metric, declared once. No label holds an agent id."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

Figures = Mapping[str, Mapping[str, float]]


class Declared(NamedTuple):
    family: type[CounterMetricFamily] | type[GaugeMetricFamily]
    name: str
    help: str

    def metric(self, key: str, label: str, figures: Figures) -> Metric:
        metric = self.family(f"statelog_{self.name}", self.help, labels=[label])
        for owner, values in figures.items():
            if key in values:
                metric.add_metric([owner], values[key])
        return metric


_COUNT, _GAUGE = CounterMetricFamily, GaugeMetricFamily

# By the key under which a part of the pipeline reports the figure.
PIPELINE = {
    "records": Declared(_COUNT, "records", "Records folded by a worker or stored by a sink."),
    "duplicates": Declared(_COUNT, "duplicates", "Records skipped as already seen."),
    "dead_letters": Declared(_COUNT, "dead_letters", "Messages sent to the dead-letter topic."),
    "unreadable": Declared(_COUNT, "unreadable", "Messages that a sink skipped as not records."),
    "alerts": Declared(_COUNT, "alerts", "Changes of an alert's status, raised or stored."),
    "rule_errors": Declared(_COUNT, "rule_errors", "Times that a rule raised an error."),
    "rule_timeouts": Declared(_COUNT, "rule_timeouts", "Times that a rule was cut off at its time limit."),
    "rules_paused": Declared(_GAUGE, "rules_paused", "Rules that wait, after timing out on too many agents."),
    "behind_seconds": Declared(
        _GAUGE, "behind_seconds", "How long the oldest unprocessed record has waited."
    ),
    "retries": Declared(_COUNT, "retries", "Inserts tried again during an outage."),
    "lag": Declared(_GAUGE, "lag_records", "Records delivered but not yet processed."),
    "delay_seconds": Declared(_GAUGE, "delay_seconds", "From a recent record's arrival to its processing."),
    "end_to_end_seconds": Declared(
        _GAUGE, "end_to_end_seconds", "From a recent mutation, by its agent's clock, to its being stored."
    ),
    "agents_in_memory": Declared(_GAUGE, "agents_in_memory", "Agents whose state a worker holds in memory."),
    "rules_rejected": Declared(
        _GAUGE, "rules_rejected", "1 while a bad rules file leaves older rules in force."
    ),
}
NOTIFIERS = {
    "delivered": Declared(_COUNT, "notifications", "Alerts delivered to receivers."),
    "failed": Declared(_COUNT, "notification_failures", "Attempts at delivery that failed."),
    "waiting": Declared(_GAUGE, "notifications_waiting", "Alerts not yet delivered."),
}


class _Scrape(NamedTuple):
    ready: bool
    parts: Figures
    receivers: Figures
    tokens_expiring: int | None

    def collect(self) -> Iterator[Metric]:
        yield _GAUGE("statelog_ready", "1 when this process is ready.", value=int(self.ready))
        if (count := self.tokens_expiring) is not None:
            yield _GAUGE("statelog_tokens_expiring", "Tokens and roles that end within a week.", value=count)
        for table, label, figures in (
            (PIPELINE, "part", self.parts),
            (NOTIFIERS, "receiver", self.receivers),
        ):
            metrics = (declared.metric(key, label, figures) for key, declared in table.items())
            yield from (metric for metric in metrics if metric.samples)
        yield from PROCESS_COLLECTOR.collect()


def render_metrics(
    ready: bool, parts: Figures, receivers: Figures | None = None, tokens_expiring: int | None = None
) -> bytes:
    return generate_latest(_Scrape(ready, parts, receivers or {}, tokens_expiring))
