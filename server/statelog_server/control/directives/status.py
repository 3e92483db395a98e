"""Whether the agents that a directive binds have obeyed it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import get_args

from statelog_schemas.api import directives as api
from statelog_schemas.errors import NotFound
from statelog_schemas.messages.directives import Directive, Target, holds_among, lies_within, team_of
from statelog_schemas.messages.rulings import Subject, targets_of
from statelog_schemas.teams import Team
from statelog_server.control.directives import evidence
from statelog_server.control.directives.ledger import DirectiveLedger
from statelog_server.control.directives.orders import target_of
from statelog_server.control.directives.rulings import Rulings

# The order in which agents are listed: first those that somebody should look at.
_URGENCY: list[api.Obedience] = [
    "refused",
    "not_listening",
    "heard",
    "obeyed",
    "idle",
    "not_started",
    "ended",
]


class StatusReport:
    """The answer to one request, as far as the caller's team may see it."""

    def __init__(self, ledger: DirectiveLedger, rulings: Rulings, team: Team) -> None:
        self._ledger, self._rulings, self._team = ledger, rulings, team
        self._engine = ledger.store.engine
        self._agents: dict[str, evidence.LoggedAgent] = {}
        self._members: dict[Target, list[Subject]] = defaultdict(list)
        self._answers: dict[str, list[evidence.LoggedAnswer]] = {}
        self._hearings: set[tuple[str, str]] = set()
        if ledger.is_shared:
            ledger.pull()
        if awaited := [each for each in ledger.standing.everything() if each.awaits_rollback]:
            rulings.settle(awaited)
        self._standing = {each.id: each for each in ledger.standing.everything() if not each.is_firm_release}

    def directives(self, request: api.GetDirectives) -> api.DirectivesAnswer:
        book = self._ledger.book
        if request.id:
            found = [each for each in book.get([request.id]).values() if each.outcome != "erased"]
        else:
            found = book.everything() if request.ended else [*self._standing.values()]
        found = [each for each in found if each.may_concern(self._team)]
        if request.agent or request.type or request.tag:
            found = self._narrowed(found, target_of(request.agent, request.type, request.tag), request.ended)
        found.sort(key=lambda each: (each.time_us, each.id), reverse=True)
        if not request.agent:
            self._read_agents(
                [each.target for each in found[: None if self._team.is_limited else request.limit]]
            )
        found = [each for each in found if self._is_visible(each)]
        if request.id and not found:
            raise NotFound(f"There is no directive with the id {request.id!r}.")
        shown = found[: request.limit]
        self._read_answers(shown)
        ended_by = book.ended_by([each.id for each in shown if each.id not in self._standing])
        statuses = [self._status(each, ended_by.get(each.id, ""), request) for each in shown]
        return {"directives": statuses, "total": len(found)}

    def held_agents(self, limit: int) -> api.HeldAgentsAnswer:
        holds = [each for each in self._standing.values() if each.is_hold and each.may_concern(self._team)]
        self._read_agents([each.target for each in holds])
        held = {}
        for name, agent in self._agents.items():
            # An agent that has ended is held too, but only one that was named is worth a line.
            if (found := self._holds_on(agent.subject)) and not (
                agent.has_ended and found[0].target.kind != "agent"
            ):
                held[name] = found[0]
        for target in {each.target for each in holds if each.target.kind == "agent"}:
            if target.name not in self._agents:
                visible = [each for each in self._ledger.standing.on(target) if self._is_visible(each)]
                if found := holds_among(visible, rollbacks_lift=False):
                    held[target.name] = found[0]
        names = sorted(held, key=lambda name: (-held[name].time_us, name))[:limit]
        self._answers = evidence.answers_of(self._engine, names)
        self._hearings = self._rulings.hearings({held[name].id for name in names})
        agents: list[api.HeldAgent] = [
            {**self._obedience(held[name], name), "directive": held[name].as_json()} for name in names
        ]
        return {"agents": agents, "total": len(held)}

    def _narrowed(self, found: list[Directive], target: Target, ended: bool) -> list[Directive]:
        if target.kind != "agent":
            return [each for each in found if each.target == target]
        self._read_agents([target])
        if (agent := self._agents.get(target.name)) is None:
            return [each for each in found if each.agent_id == target.name]
        binding = [each for each in found if each.binds(agent.subject)]
        return binding if ended else [each for each in binding if not self._is_exempt(agent.subject, each)]

    def _read_agents(self, targets: Sequence[Target]) -> None:
        for name, agent in evidence.agents_in(self._engine, set(targets)).items():
            if self._team.covers(agent.subject["type"], agent.subject["tags"]):
                self._agents[name] = agent
                for target in targets_of(agent.subject):
                    self._members[Target(*target)].append(agent.subject)

    def _read_answers(self, directives: Sequence[Directive]) -> None:
        names = {
            each["agent"] for target in {it.target for it in directives} for each in self._members[target]
        }
        self._answers = evidence.answers_of(self._engine, names)
        self._hearings = self._rulings.hearings({each.id for each in directives})

    def _is_visible(self, directive: Directive) -> bool:
        """A team sees a directive that can bind only its own agents, or that does bind one of them."""
        if lies_within([directive.team, team_of(directive.target)], self._team):
            return True
        return any(map(directive.binds, self._members[directive.target]))

    def _holds_on(self, subject: Subject) -> list[Directive]:
        """An agent counts as held until it has carried out a rollback."""
        return holds_among(self._ledger.standing.binding([subject]), rollbacks_lift=False)

    def _is_exempt(self, subject: Subject, directive: Directive) -> bool:
        """Whether it is a hold that goes on for others, but from which this agent was released."""
        if not (directive.is_hold and directive.id in self._standing):
            return False
        return all(each.id != directive.id for each in self._holds_on(subject))

    def _status(self, directive: Directive, ended_by: str, request: api.GetDirectives) -> api.DirectiveStatus:
        members = self._members[directive.target]
        names = [it["agent"] for it in members if directive.binds(it) and not self._is_exempt(it, directive)]
        if directive.target.kind == "agent" and not members:
            names = [directive.target.name]
        agents = [self._obedience(directive, name) for name in names]
        is_standing = directive.id in self._standing
        if not is_standing:
            # Agents that have come since a hold, or that a release found going, have nothing to obey.
            agents = [each for each in agents if self._was_concerned(directive, each)]
        agents.sort(key=lambda each: (_URGENCY.index(each["status"]), each["agent"]))
        counts = Counter(each["status"] for each in agents)
        return {
            **directive.as_json(),
            "standing": is_standing,
            "ended_by": ended_by,
            "counts": {status: counts[status] for status in get_args(api.Obedience) if counts[status]},
            "agents": agents[: request.agents_limit],
        }

    def _was_concerned(self, directive: Directive, agent: api.AgentObedience) -> bool:
        if directive.is_hold or agent["status"] in ("obeyed", "refused"):
            return agent["status"] in ("obeyed", "refused", "heard")
        last = self._answers.get(agent["agent"], [])[-1:]
        return any(each.directive in (*directive.ends, *directive.exempts_from) for each in last)

    def _obedience(self, directive: Directive, name: str) -> api.AgentObedience:
        agent, answers = self._agents.get(name), self._answers.get(name, [])
        last_hold = next((each for each in reversed(answers) if each.action != "release"), None)
        answer, detail = evidence.answer_to(directive, answers), ""
        if answer is None and last_hold and self._stands_in_for(directive, last_hold, answers):
            answer, detail = last_hold, f"It obeys the {last_hold.action} {last_hold.directive}."
        status: api.Obedience
        if answer:
            status, detail = ("refused", answer.error) if answer.error else ("obeyed", detail)
        elif agent and agent.has_ended:
            status = "ended"
        elif (directive.id, name) in self._hearings:
            status = "heard"
        elif agent is None:
            status = "not_started"
        else:
            is_ignored = directive.id in self._standing and agent.time_us > directive.time_us
            status = "not_listening" if is_ignored else "idle"
        return {
            "agent": name,
            "type": agent.subject["type"] if agent else "",
            "status": status,
            "version": answer.version if answer else None,
            "detail": detail,
            "cannot_roll_back": last_hold.cannot_roll_back if last_hold else "",
        }

    def _stands_in_for(
        self, directive: Directive, logged: evidence.LoggedAnswer, answers: Sequence[evidence.LoggedAnswer]
    ) -> bool:
        """An agent logs only the hold that prevails, and thereby obeys those that ask no more."""
        is_freed = any(each.version > logged.version and not each.error for each in answers)
        is_as_strong = directive.action in ("pause", logged.action)
        return is_as_strong and not is_freed and {directive.id, logged.directive} <= self._standing.keys()
