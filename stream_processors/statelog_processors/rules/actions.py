"""A rule's `action` and `action_limit`, as a rules file gives them."""

from typing import Any

from statelog_processors.core.acting import ActionSetting
from statelog_processors.core.alerting import SECOND_US
from statelog_processors.core.rule import Rule
from statelog_processors.rules.source import Source

ACTIONS = ("pause", "stop", "deny")
# How many targets one rule may hold, and within what time, unless its file says otherwise.
Limit = tuple[int, int]
USUAL_LIMIT: Limit = 10, 600 * SECOND_US
LIMIT_MAX = 1_000_000

_BETWEEN_AGENTS = "is about several agents, and holding one of them would settle nothing"
# The kinds that can only alert, and why.
_NEVER_ACTING = {
    "conflict": _BETWEEN_AGENTS,
    "drift": _BETWEEN_AGENTS,
    "deadlock": "is about agents that wait already, and so reach no guard",
}


def read_limit(source: Source) -> Limit:
    if not source.is_mapping:
        if source.json() != "none":
            raise source.mistake("expected a limit such as {agents: 10, per: 10m}, or none")
        return 0, 0
    fields = source.fields("agents", "per")
    if (count := fields["agents"].count(1)) > LIMIT_MAX:
        raise fields["agents"].mistake(
            f"expected at most {LIMIT_MAX:,}; for no limit, write action_limit: none"
        )
    return count, fields["per"].duration_us()


def give_action(rule: Rule, source: Source, limit: Limit) -> None:
    """Raises RulesError for an action that this rule could never take."""
    name: Any = source.choice(ACTIONS, "action")
    if why := _NEVER_ACTING.get(rule.kind):
        raise source.mistake(f"a {rule.kind} rule can only alert: it {why}")
    if name != "deny":
        rule.identity.action = ActionSetting(name, *limit, rule.target_kind)
        return
    if not rule.judges_calls:
        raise source.mistake(
            f"only a call rule can deny, since a rule of kind {rule.kind} does not judge one call before it "
            "runs; use pause or stop, or write it as a call rule"
        )
    if rule.identity.for_us:
        raise source.mistake('a call is denied at once or not at all, so leave out "for"')
    rule.identity.action = ActionSetting(name)
