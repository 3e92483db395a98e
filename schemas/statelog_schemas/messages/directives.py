"""A directive is a standing order to pause, stop or release agents. This module says which one prevails.

A pause or a stop is a *hold*. A release names the holds that it lifts, which are those that stood when it was
given. So no clocks are compared, and a hold that its author could not have known of is never lifted.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from statelog_schemas.messages.rulings import (
    DirectiveAction,
    DirectiveJson,
    Ruling,
    Subject,
    TargetKind,
    targets_of,
)
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_schemas.times import format_us

# What the log shows of a release's rollback, which is nothing until the agent has answered. Of a directive
# that is "erased" only the id is left, so that no server stores or gives it again.
DirectiveOutcome = Literal["", "done", "refused", "erased"]

# A type and a tag are equally wide, since neither lies within the other.
_WIDTHS: dict[TargetKind, int] = {"agent": 0, "family": 1, "type": 2, "tag": 2}


class Target(NamedTuple):
    kind: TargetKind
    name: str

    def __str__(self) -> str:
        return f"{'the family of' if self.kind == 'family' else self.kind} {self.name!r}"

    def is_narrower_than(self, other: "Target") -> bool:
        return _WIDTHS[self.kind] < _WIDTHS[other.kind]


@dataclass(frozen=True, kw_only=True)
class Directive:
    id: str
    action: DirectiveAction
    target: Target
    time_us: int
    author: str
    reason: str = ""
    # The team of its author. It binds no other agents.
    team: Team = WHOLE_FLEET
    rule: str = ""
    alert: str = ""
    # Those of the agent that the target names, where they were known. They say which teams may see this.
    agent_type: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    # For a release, the ids of the directives that it ends for every agent, and of the holds that go on for
    # agents outside its own target or team.
    ends: tuple[str, ...] = ()
    exempts_from: tuple[str, ...] = ()
    rollback_to: int | None = None
    outcome: DirectiveOutcome = ""

    @property
    def is_hold(self) -> bool:
        return self.action != "release"

    @property
    def awaits_rollback(self) -> bool:
        return self.rollback_to is not None and not self.outcome

    @property
    def is_firm_release(self) -> bool:
        """Whether it is a release that its agent can no longer refuse."""
        return not (self.is_hold or self.awaits_rollback or self.outcome == "refused")

    @property
    def agent_id(self) -> str:
        """The agent whose erasure removes it, if its target names one."""
        return self.target.name if self.target.kind in ("agent", "family") else ""

    def binds(self, subject: Subject) -> bool:
        if self.rule and self.target.kind == "agent":
            # The rule has seen this very agent's record, so what the agent says of itself is no matter.
            return self.target.name == subject["agent"]
        return self.target in targets_of(subject) and self.team.covers(subject["type"], subject["tags"])

    def may_concern(self, team: Team) -> bool:
        """False if it is known to bind none of the team's agents."""
        if not team.is_limited:
            return True
        kind, name = self.target
        if kind == "agent" and self.agent_type is not None and not team.covers(self.agent_type, self.tags):
            return False
        return teams_meet(team, self.team) and teams_meet(team, team_of(Target(kind, name)))

    def erased(self) -> "Directive":
        target = Target(self.target.kind, "")
        return Directive(
            id=self.id, action=self.action, target=target, time_us=self.time_us, author="", outcome="erased"
        )

    def as_json(self) -> DirectiveJson:
        return {
            "id": self.id,
            "action": self.action,
            "target_kind": self.target.kind,
            "target": self.target.name,
            "author": self.author,
            "reason": self.reason,
            "time": format_us(self.time_us),
            "rule": self.rule,
            "alert": self.alert,
            "rollback_to": self.rollback_to,
        }


def team_of(target: Target) -> Team:
    """The narrowest team that surely has all of a target's agents."""
    if target.kind == "tag":
        name, _, value = target.name.partition("=")
        return Team.of(tags=[(name, value)])
    return Team.of([target.name]) if target.kind == "type" else WHOLE_FLEET


def teams_meet(one: Team, other: Team) -> bool:
    """Whether an agent could belong to both."""
    others = _limits(other)
    return all(name not in others or values & others[name] for name, values in _limits(one).items())


def lies_within(inner: Iterable[Team], outer: Team) -> bool:
    """Whether every agent that belongs to all the inner teams belongs to the outer one."""
    limits: dict[str | None, set[str]] = {}
    for name, values in (limit for team in inner for limit in _limits(team).items()):
        limits[name] = limits.get(name, values) & values
    return all(name in limits and limits[name] <= values for name, values in _limits(outer).items())


def _limits(team: Team) -> dict[str | None, set[str]]:
    """The values that a team allows for each tag, and under None those for the type."""
    limits: dict[str | None, set[str]] = {name: set(values) for name, values in team.tags}
    if team.types:
        limits[None] = set(team.types)
    return limits


def holds_among(directives: Sequence[Directive], *, rollbacks_lift: bool = True) -> list[Directive]:
    """Of the directives that bind one agent, the holds that are not lifted. The one that prevails is first.

    A stop beats a pause, and among equals the latest prevails. Without `rollbacks_lift`, a release whose
    rollback is still to come is taken as refused.
    """
    lifted = {
        lifted_id
        for each in directives
        if each.is_firm_release or (rollbacks_lift and each.awaits_rollback)
        for lifted_id in (*each.ends, *each.exempts_from)
    }
    holds = [each for each in directives if each.is_hold and each.id not in lifted]
    return sorted(holds, key=lambda each: (each.action == "stop", each.time_us, each.id), reverse=True)


def awaited_rollback(directives: Sequence[Directive]) -> Directive | None:
    """The release whose rollback an agent has yet to answer, unless a later release has replaced it."""
    releases = [each for each in directives if not each.is_hold and each.outcome != "refused"]
    replaced = {ended for each in releases for ended in each.ends}
    return _latest(each for each in releases if each.awaits_rollback and each.id not in replaced)


def ruling(directives: Sequence[Directive]) -> Ruling:
    """What an agent must do, given the directives that bind it."""
    hold = next(iter(holds_among(directives)), None)
    rollback = awaited_rollback(directives)
    fallback = next(iter(holds_among(directives, rollbacks_lift=False)), None) if rollback else None
    deciding = hold or rollback or _latest(each for each in directives if each.is_firm_release)
    return {
        "action": "go" if hold is None else "stop" if hold.action == "stop" else "pause",
        "directive": deciding.as_json() if deciding else None,
        "rollback": rollback.as_json() if rollback else None,
        "if_refused": fallback.as_json() if fallback else None,
    }


def _latest(directives: Iterable[Directive]) -> Directive | None:
    return max(directives, key=lambda each: (each.time_us, each.id), default=None)
