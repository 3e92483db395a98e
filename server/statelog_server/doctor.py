"""Checks on a running deployment. They change nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

from statelog import History
from statelog_schemas.api.fleet import GetAgents
from statelog_schemas.errors import SetupError, StatelogError
from statelog_schemas.topics import KafkaSettings

ANSWER_SECONDS_MAX = 60.0


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    # It works, but at a risk.
    warning: bool = False


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, True, check())
    except StatelogError as error:
        return Finding(name, False, str(error))


def _lag(part: str, lag: float, lag_max: int) -> str:
    if lag > lag_max:
        raise SetupError(f"{lag:,.0f} records behind: check that a {part} runs, or add one.")
    return f"{lag:,.0f} records behind"


def examine_server(url: str, token: str | None, lag_max: int, with_lag: bool) -> Iterator[Finding]:
    history = History(url, token, timeout_seconds=ANSWER_SECONDS_MAX)
    try:
        status = history.status()
    except StatelogError as error:
        yield Finding("server", False, str(error))
        return
    problems = " ".join(status["problems"])
    yield Finding("server", not problems, problems or f"ready at {url.rstrip('/')}, in {status['mode']} mode")
    yield _finding("store", lambda: f"{history.ask(GetAgents(limit=1))['total']:,} agents")
    for part, figures in status["parts"].items():
        if with_lag and "lag" in figures:
            yield _finding(f"{part} lag", lambda: _lag(part, figures["lag"], lag_max))  # noqa: B023
        if figures.get("rules_rejected"):
            yield Finding("rules", False, "The file has a mistake: run statelog rules check on it.")


def examine_kafka(kafka: KafkaSettings, lag_max: int) -> Iterator[Finding]:
    from statelog_infra.topics import check_topics, group_lag, topic_risks

    try:
        problems, risks = check_topics(kafka), topic_risks(kafka)
    except StatelogError as error:
        yield Finding("kafka", False, str(error))
        return
    yield Finding("kafka", True, f"answers at {kafka.bootstrap}")
    yield from [Finding("topics", False, each) for each in problems] or [
        Finding("topics", True, "as they should be")
    ]
    yield from (Finding("durability", True, risk, warning=True) for risk in risks)
    for part, group in (("worker", "workers"), ("sink", "sink")) if not problems else ():
        yield _finding(f"{part} lag", lambda: _lag(part, group_lag(kafka, group, kafka.mutations), lag_max))  # noqa: B023


def examine_clickhouse(url: str, database: str) -> Iterator[Finding]:
    from statelog_sinks.clickhouse.engine import ServerEngine
    from statelog_sinks.clickhouse.migrate import pending

    def version() -> str:
        with closing(ServerEngine(url, None)) as engine:
            return f"version {engine.rows('SELECT version()')[0][0]}"

    def migrations() -> str:
        with closing(ServerEngine(url, database)) as engine:
            if steps := pending(engine):
                names = ", ".join(step.name for step in steps)
                raise SetupError(f"Not applied: {names}. Start a server or a sink of this release.")
        return "all applied"

    yield (reached := _finding("clickhouse", version))
    if reached.ok:
        yield _finding("migrations", migrations)
