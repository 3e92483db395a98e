"""Keeps the table `prices` filled for the models that the stored calls name."""

from collections.abc import Iterable

from statelog_schemas.prices import MODEL_NAME_LENGTH_MAX, Prices, library_version, listed_rates
from statelog_schemas.record import Record
from statelog_schemas.record.calls import CALLS, calls_of
from statelog_sinks.clickhouse.engine import Engine

MODELS_REMEMBERED_MAX = 10_000

_COLUMNS = ("source", "model", "provider", "patterns", "rates")


class PriceTable:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._looked_up: set[tuple[str, str]] = set()

    def note(self, records: Iterable[Record]) -> None:
        """Call before the records are stored, so that none of their calls is ever seen without its cost."""
        self._add(
            (call.name, call.usage.provider)
            for record in records
            if '_tokens"' in record.ext.get(CALLS, "")
            for call in calls_of(record)
            if call.usage and call.usage.cost_usd is None
        )

    def set_own(self, prices: Prices) -> None:
        """Put an operator's prices in the place of any earlier ones. They hold for past calls too."""
        if prices.own or self._engine.rows("SELECT 1 FROM prices WHERE source = 'operator' LIMIT 1"):
            row = ("operator", "", "", prices.patterns, [tuple(rate) for _, rate in prices.own])
            self._engine.insert("prices", _COLUMNS, [row])

    def catch_up(self) -> None:
        """Look all stored models up again if the library has changed. That reads the whole log."""
        version, engine = library_version(), self._engine
        last = engine.rows("SELECT model FROM prices WHERE source = 'scan' ORDER BY written DESC LIMIT 1")
        if last != [[version]]:
            named = engine.rows(
                f"""SELECT DISTINCT name, provider FROM call_mentions
                WHERE coalesce(input_tokens, output_tokens) IS NOT NULL LIMIT {MODELS_REMEMBERED_MAX}"""
            )
            self._add((name, provider) for name, provider in named)
            engine.insert("prices", _COLUMNS, [("scan", version, "", [], [])])

    def _add(self, models: Iterable[tuple[str, str]]) -> None:
        new = {each for each in set(models) - self._looked_up if max(map(len, each)) <= MODEL_NAME_LENGTH_MAX}
        rows: list[tuple[object, ...]] = [
            ("library", *each, [], [*map(tuple, rates)]) for each in new if (rates := listed_rates(*each))
        ]
        self._engine.insert("prices", _COLUMNS, rows)
        if len(self._looked_up) > MODELS_REMEMBERED_MAX:
            self._looked_up = set()
        self._looked_up |= new
