"""Made-up traffic of one type, and what the default rule makes of it. `benchmarks.spike` reports on both."""

import math
from collections.abc import Callable, Sequence

import numpy

from statelog_processors.core.rule import GroupStep
from statelog_processors.rules.kinds.spikes import INTERVAL_US
from statelog_processors.rules.kinds.type_rate import IntervalCounts, RateMemory, TypeRate
from statelog_schemas.messages.alerts import Alert

DAY = 288
SHAPES: dict[str, Callable[[int], float]] = {
    # The rate in each interval, as a share of the nominal one.
    "steady": lambda at: 1,
    "daily wave": lambda at: 1 + 0.8 * math.sin(2 * math.pi * at / DAY),
    "nightly job": lambda at: 20 if 24 <= at % DAY < 30 else 1,
    "office hours": lambda at: 1 if 108 <= at % DAY < 204 and at // DAY % 7 < 5 else 0,
}


def traffic(shape: str, rate: float, days: int, random: numpy.random.Generator) -> list[int]:
    """Poisson counts that begin at any time of the week. "sporadic" is ten runs a day, of any size."""
    if shape == "sporadic":
        sizes = random.lognormal(math.log(rate), 1, days * DAY)
        return list(random.poisson(sizes * (random.random(days * DAY) < 10 / DAY)).tolist())
    start = int(random.integers(7 * DAY))
    return list(random.poisson([rate * SHAPES[shape](start + at) for at in range(days * DAY)]).tolist())


def rule_alerts(counts: Sequence[int]) -> list[Alert]:
    """What the default rule raises on these counts of a type's intervals. Interval 0 begins at time 0."""
    rule, memory, step = TypeRate(INTERVAL_US, 15, drops=True), RateMemory(), GroupStep()
    step.group, step.now_us = "type", -1
    rule.count(step, memory, -1, -1)
    for number, count in enumerate(counts):
        memory.open[number] = IntervalCounts(count)
        step.now_us = memory.due_us = (number + 1) * INTERVAL_US + rule.settle_us
        rule.on_timer(step, memory)
    return [alert for alert in step.outbox if alert.status == "firing"]
