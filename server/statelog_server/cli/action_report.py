"""The part of `statelog rules backtest` that says what the rules' actions would have done."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from statelog_schemas.messages.alerts import Alert
from statelog_server.terminal import print_table

if TYPE_CHECKING:
    from statelog_processors.rules.preview import Effect

_WORDS = {"unguarded": "deny, if guarded", "limited": "nothing: at its limit"}


def print_effects(effects: Sequence["Effect"]) -> None:
    def row(effect: "Effect") -> tuple[object, ...]:
        alert, after = effect.alert, effect.after
        figures = f"{after.calls:,}", f"{after.tokens:,}", f"${after.cost_usd:,.4f}"
        return (
            alert.rule,
            _WORDS.get(effect.would, effect.would),
            _whom(alert),
            alert.version if alert.target_kind == "agent" and alert.kind != "sql" else "",
            *(figures if effect.would in ("pause", "stop") else ("",) * 3),
        )

    print()
    print_table(["alert", "would", "whom", "version", "calls after", "tokens", "cost"], map(row, effects))
    holds = [each for each in effects if each.would in ("pause", "stop")]
    if holds:
        targets = len({(each.alert.target_kind, each.alert.target) for each in holds})
        calls, tokens, cost, unpriced = (
            sum(getattr(each.after, name) for each in holds)
            for name in ("calls", "tokens", "cost_usd", "unpriced")
        )
        print(
            f"Would have held {_counted(targets, 'target')}, before {_counted(calls, 'call')}, "
            f"{_counted(tokens, 'token')} and ${cost:,.4f}."
            + (f" That leaves out {_counted(unpriced, 'call')} without a price." if unpriced else "")
        )
    if limited := sum(each.would == "limited" for each in effects):
        print(f"The limits on actions would have held back {_counted(limited, 'order')}.")
    if refusals := [each.would for each in effects if each.would in ("deny", "unguarded")]:
        unguarded = refusals.count("unguarded")
        print(
            f"Would have denied {_counted(len(refusals), 'call')}"
            + (f", but {unguarded:,} of them did not wait for a verdict." if unguarded else ".")
        )


def _whom(alert: Alert) -> str:
    if alert.kind == "rule_failed":
        return f"{alert.agent_id}: a call that it cannot judge"
    if alert.action == "deny":
        return f"{alert.agent_id}: {json.loads(alert.cause or '{}').get('name', '')}"
    return alert.target if alert.target_kind == "agent" else f"{alert.target_kind} {alert.target}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
