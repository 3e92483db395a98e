"""A person's order: whom it is for, whether it can be given, and what its author should know."""

import hashlib
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from statelog_history.reader import Reader
from statelog_schemas.api.directives import GivenDirective, PostDirective
from statelog_schemas.errors import (
    Conflict,
    InvalidInput,
    NotAllowed,
    StatelogError,
    Unavailable,
    UnknownAgent,
)
from statelog_schemas.messages.directives import (
    Directive,
    Target,
    awaited_rollback,
    holds_among,
    lies_within,
    team_of,
    teams_meet,
)
from statelog_schemas.messages.rulings import Subject
from statelog_schemas.teams import Team
from statelog_schemas.times import now_us
from statelog_schemas.wording import first_few
from statelog_server.control.directives import evidence
from statelog_server.control.directives.ledger import DirectiveLedger
from statelog_server.control.directives.patience import Freshness, Patience
from statelog_server.control.directives.rulings import Rulings

# An order waits this long for the store, and is then given without it.
STORE_SECONDS_MAX = 3.0
# Of that time, how long it waits for the first records of an agent that the store does not have.
NEWCOMER_SECONDS_MAX = 1.0
# Checking a rollback replays a state.
ROLLBACK_SECONDS_MAX = 30.0
# How many other orders a message names.
NAMED_MAX = 3

_UNCHECKED = "The store does not answer, so the target was taken as given. The order holds all the same."
_REPEATED = "This order was given before under the same key, and was not given again."
_UNHELD = "Nothing holds the agent, so it goes back at its next guard, from whatever state it has by then."


@dataclass
class _Scope:
    """A target, with those of its agents that the log has and the author's team covers."""

    target: Target
    # None if the store did not answer.
    agents: dict[str, Subject] | None
    notes: list[str] = field(default_factory=list)


def target_of(agent: str, agent_type: str, tag: str, family: bool = False) -> Target:
    if sum(map(bool, (agent, agent_type, tag))) != 1:
        raise InvalidInput("Say whom this is for: exactly one of an agent, a type and a tag.")
    if family and not agent:
        raise InvalidInput("A family is named by the id of one of its agents.")
    if tag and not ("=" in tag and tag.partition("=")[0]):
        raise InvalidInput(f"A tag is written NAME=VALUE, not {tag[:100]!r}.")
    if agent:
        return Target("family" if family else "agent", agent)
    return Target("type", agent_type) if agent_type else Target("tag", tag)


class Orders:
    """Thread-safe."""

    def __init__(self, ledger: DirectiveLedger, rulings: Rulings, freshness: Freshness) -> None:
        self._ledger, self._rulings, self._freshness = ledger, rulings, freshness
        self._patience, self._rollback_patience = Patience(STORE_SECONDS_MAX), Patience(ROLLBACK_SECONDS_MAX)
        self._sharing_patience = Patience(STORE_SECONDS_MAX)

    def give(self, request: PostDirective, author: str, team: Team) -> GivenDirective:
        """It is durable on return. If this raises, nothing has changed."""
        target = _checked_target(request, team)
        key = _id_for(request, target, team)
        if given := self._repeated(key):
            return given
        try:
            scope = self._patience.attempt(lambda: self._look_up(target, team))
        except Unavailable:
            scope = _Scope(target, None, [_UNCHECKED])
        if not team.is_limited and self._ledger.erased([target.name] if request.agent else []):
            raise Conflict(f"Agent {target.name!r} has been removed, and its id takes no more records.")
        if request.rollback_to is not None:
            self._check_rollback(scope, request.rollback_to)
        named = (scope.agents or {}).get(scope.target.name) if request.agent else None
        remaining: list[Directive] = []
        with self._ledger.lock:
            if given := self._repeated(key):
                return given
            directive = Directive(
                id=key,
                action=request.action,
                target=scope.target,
                # Taken after the checks, so that orders are dated in the order in which they take effect.
                time_us=now_us(),
                author=author,
                reason=request.reason.strip(),
                team=team,
                agent_type=named["type"] if named else None,
                tags=named["tags"] if named else {},
                rollback_to=request.rollback_to,
            )
            if not directive.is_hold:
                directive, remaining = self._lifting(directive, scope)
            self._ledger.add([directive])
        self._share(scope)
        return {
            **directive.as_json(),
            "notes": self._notes_on(directive, scope) if directive.is_hold else scope.notes,
            "still_held_by": [each.as_json() for each in remaining],
        }

    def _repeated(self, key: str) -> GivenDirective | None:
        found = self._ledger.book.get([key]).get(key)
        return {**found.as_json(), "notes": [_REPEATED], "still_held_by": []} if found else None

    def _share(self, scope: _Scope) -> None:
        """Let SQL and other servers have the order by the time that it is answered, if the store is there."""
        with suppress(StatelogError):
            if scope.agents is not None:
                self._sharing_patience.attempt(self._ledger.push)

    def _look_up(self, target: Target, team: Team) -> _Scope:
        def agents_in(some: Target) -> dict[str, Subject]:
            found = (each.subject for each in evidence.agents_in(self._ledger.store.engine, [some]).values())
            return {each["agent"]: each for each in found if team.covers(each["type"], each["tags"])}

        if self._ledger.is_shared:
            self._ledger.pull()
        self._freshness.make_readable(target.name if target.kind == "agent" else None)
        if awaited := [each for each in self._ledger.standing.on(target) if each.awaits_rollback]:
            self._rulings.settle(awaited)
        if not (agents := agents_in(target)):
            self._freshness.await_delivered(NEWCOMER_SECONDS_MAX)
            agents = agents_in(target)
        if target.kind == "family" and target.name in agents and agents[target.name]["family"] != target.name:
            whole = Target("family", agents[target.name]["family"])
            return _Scope(whole, agents_in(whole), [f"Agent {target.name!r} belongs to {whole}."])
        return _Scope(target, agents)

    def _standing_on(self, scope: _Scope, team: Team) -> list[Directive]:
        """Of the directives on the target itself, those that the team may know of."""
        agents = (scope.agents or {}).values()
        return [
            each
            for each in self._ledger.standing.on(scope.target)
            if lies_within([each.team, team_of(each.target)], team)
            or any(map(each.binds, agents))
            or (
                scope.agents is None
                and each.agent_type is not None
                and team.covers(each.agent_type, each.tags)
            )
        ]

    def _notes_on(self, hold: Directive, scope: _Scope) -> list[str]:
        notes = list(scope.notes)
        if scope.agents == {}:
            noun = "id" if hold.agent_id else hold.target.kind
            where = "Your team has" if hold.team.is_limited else "The log has"
            notes.append(
                f"{where} no agent with the {noun} {hold.target.name!r}, so check the spelling. "
                "The order will bind any that starts."
            )
        others = self._standing_on(scope, hold.team)
        if hold.action == "pause" and any(each.action == "stop" for each in holds_among(others)):
            notes.append("A stop stands on the same target, and it prevails.")
        return notes

    def _lifting(self, release: Directive, scope: _Scope) -> tuple[Directive, list[Directive]]:
        """The release with what it lifts, and the holds that would still bind some of its agents."""
        standing, target, team = self._ledger.standing, release.target, release.team
        own = self._standing_on(scope, team)
        # For each agent, the directives that bind it. The first list stands for agents that are yet to start.
        groups = [] if target.kind == "agent" and scope.agents else [own]
        groups += [standing.binding([each]) for each in (scope.agents or {}).values()]
        if scope.agents is None:
            # The holds on an agent have its type and tags, as they were.
            groups += [standing.binding([_subject_in(each)]) for each in own if each.agent_type is not None]
        holds = {each.id: each for group in groups for each in holds_among(group, rollbacks_lift=False)}
        lifted = [it for it in holds.values() if it.target == target or target.is_narrower_than(it.target)]
        replaced = awaited_rollback(own)
        if release.rollback_to is not None:
            if below := self._holds_below(release):
                scope.notes.append(f"Its sub-agents are {_held_apart(below)}")
            elif not lifted:
                scope.notes.append(_UNHELD)
        elif not (lifted or replaced):
            raise Conflict(_nothing_to_release(scope, [*holds.values(), *self._holds_below(release)]))
        if wider := [each for each in lifted if each.target != target]:
            scope.notes.append(_exemption(target, wider))

        def ends_wholly(each: Directive) -> bool:
            is_own_agent = target.kind == "agent" and bool(scope.agents)
            return is_own_agent or lies_within([each.team, team_of(target)], team)

        ends = {each.id for each in own if not each.is_firm_release and ends_wholly(each)}
        exempts_from = {each.id for each in lifted} - ends
        release = replace(release, ends=tuple(sorted(ends)), exempts_from=tuple(sorted(exempts_from)))
        if replaced:
            scope.notes.append(f"This replaces a rollback to version {replaced.rollback_to}.")
        return release, holds_among([*holds.values(), release])

    def _holds_below(self, release: Directive) -> list[Directive]:
        """The holds on an agent's sub-agents, which adapters name after it. It waits for those in its run."""
        if release.target.kind != "agent":
            return []
        start, team = f"{release.target.name}/", release.team
        return [
            each
            for each in self._ledger.standing.everything()
            if each.is_hold
            and each.target.kind == "agent"
            and each.target.name.startswith(start)
            and each.agent_type is not None
            and team.covers(each.agent_type, each.tags)
        ]

    def _check_rollback(self, scope: _Scope, version: int) -> None:
        agent_id, store = scope.target.name, self._ledger.store

        def check() -> None:
            self._freshness.await_delivered(ROLLBACK_SECONDS_MAX / 3)
            answers = evidence.answers_of(store.engine, [agent_id]).get(agent_id, [])
            last = next((each for each in reversed(answers) if each.action != "release"), None)
            if why := last and last.cannot_roll_back.rstrip("."):
                raise Conflict(f"Agent {agent_id!r} has said that it cannot roll back: {why}.")
            Reader(store).head(agent_id, version)

        try:
            if scope.agents is None:
                raise Unavailable("The store does not answer, so the version cannot be checked.")
            if not scope.agents:
                raise UnknownAgent(f"Agent {agent_id!r} has no record to go back to.", agent_id=agent_id)
            self._rollback_patience.attempt(check)
        except StatelogError as error:
            raise type(error)(f"{error} Nothing was released or rolled back.", **error.facts) from None


def _checked_target(request: PostDirective, team: Team) -> Target:
    target = target_of(request.agent, request.type, request.tag, request.family)
    if request.action != "release" and not request.reason.strip():
        raise InvalidInput(f"Give a reason for the {request.action}. The agent logs it.")
    if request.rollback_to is not None and request.action != "release":
        raise InvalidInput("Only a release can have a rollback.")
    if request.rollback_to is not None and target.kind != "agent":
        raise InvalidInput(
            f"A rollback is for one agent, since each has versions of its own. Nothing was released: "
            f"roll agents back one by one, and then release {target}."
        )
    if not teams_meet(team, team_of(target)):
        raise NotAllowed(f"Your token is limited to a team that has no agents of {target}.", known=True)
    return target


def _id_for(request: PostDirective, target: Target, team: Team) -> str:
    if not request.idempotency_key:
        return secrets.token_hex(8)
    order = (request.idempotency_key, team.key, request.action, *target, request.rollback_to)
    return hashlib.sha256(ascii(order).encode()).hexdigest()[:16]


def _subject_in(directive: Directive) -> Subject:
    name = directive.target.name
    return {"agent": name, "family": name, "type": directive.agent_type or "", "tags": dict(directive.tags)}


def _nothing_to_release(scope: _Scope, others: Sequence[Directive]) -> str:
    message = f"There is nothing to release: no pause or stop stands on {scope.target}."
    if scope.agents is None:
        return f"{message} The store does not answer, so holds on a family, type or tag could not be checked."
    if others:
        return f"{message} Its {'sub-' * (scope.target.kind == 'agent')}agents are {_held_apart(others)}"
    return message if scope.agents else f"{message} No such agent is in the log, so check the spelling."


def _held_apart(holds: Sequence[Directive]) -> str:
    named = first_few(sorted({str(each.target) for each in holds}), NAMED_MAX)
    return f"held by orders on {named}, and each of those needs its own release."


def _exemption(target: Target, wider: Sequence[Directive]) -> str:
    named = first_few(sorted({f"the {each.action} of {each.target}" for each in wider}), NAMED_MAX)
    return f"This also exempts {target} from {named}, by which the others stay held."
