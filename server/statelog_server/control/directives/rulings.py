"""Answering the agents that ask what binds them, and noting who has heard and answered."""

import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from statelog_schemas.api.guarding import mark_of
from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.directives import Directive, Target, ruling
from statelog_schemas.messages.rulings import Ruling, Subject, targets_of
from statelog_schemas.teams import Team
from statelog_server.control.directives import evidence
from statelog_server.control.directives.ledger import DirectiveLedger
from statelog_server.control.directives.patience import Freshness, Patience

# A ruling waits this long for the store, and then goes by what this server knows.
STORE_SECONDS_MAX = 1.0
# What the log says of an agent is read again after this long.
DESCRIPTION_SECONDS = 10.0
REMEMBERED_MAX = 100_000


class Rulings:
    """Thread-safe."""

    def __init__(self, ledger: DirectiveLedger, freshness: Freshness) -> None:
        self._ledger, self._freshness = ledger, freshness
        self._patience, self._lock = Patience(STORE_SECONDS_MAX), threading.Lock()
        # By agent: when the log was read, and what it said.
        self._logged: dict[str, tuple[float, Subject | None]] = {}
        # Pairs of a directive's id and an agent that was told of it: those to store, and those stored lately.
        self._unsaved: set[tuple[str, str]] = set()
        self._saved: set[tuple[str, str]] = set()

    def on(self, subjects: Sequence[Subject], team: Team) -> list[Ruling]:
        """An agent is bound both as it describes itself and as the log describes it."""
        standing, names = self._ledger.standing, [each["agent"] for each in subjects]
        self.catch_up()
        awaited = [
            each for name in names for each in standing.on(Target("agent", name)) if each.awaits_rollback
        ]
        with suppress(Unavailable):
            if awaited:
                self._patience.attempt(lambda: self.settle(awaited))
        with suppress(Unavailable):
            if unread := [name for name in names if self._needs_description(name, team)]:
                self._patience.attempt(lambda: self._describe(unread))
        return [self._rule(each, team) for each in subjects]

    def marks_of(self, subject: Subject, team: Team) -> set[str]:
        """The marks on which the latest ruling on this agent depends."""
        return {mark_of(*it) for each in self._descriptions(subject, team) for it in targets_of(each)}

    def catch_up(self) -> None:
        """Learn of the directives that other servers have given, unless that takes long."""
        with suppress(Unavailable):
            if self._ledger.is_shared:
                self._patience.attempt(self._ledger.pull)

    def settle(self, releases: Sequence[Directive]) -> None:
        """Note the outcome of each of these rollbacks that the log shows as done or refused."""
        names = {each.target.name for each in releases}
        for name in names:
            self._freshness.make_readable(name)
        answers = evidence.answers_of(self._ledger.store.engine, names)
        settled = [
            replace(release, outcome="refused" if answer.error else "done")
            for release in releases
            if (answer := evidence.answer_to(release, answers.get(release.target.name, ())))
        ]
        with self._ledger.lock:
            outcomes = self._ledger.book.outcomes([each.id for each in settled])
            self._ledger.add([each for each in settled if outcomes.get(each.id) == ""])

    def save_hearings(self) -> None:
        if not self._unsaved:
            return
        with (store := self._ledger.store).write_lock:
            with self._lock:
                due = set(self._unsaved)
            erased = self._ledger.erased({name for _, name in due}, refresh=True)
            rows = [each for each in due if each[1] not in erased]
            store.engine.insert("directive_hearings", ("directive", "agent_id"), rows)
        with self._lock:
            self._unsaved -= due
            self._saved = due if len(self._saved) > REMEMBERED_MAX else self._saved | due

    def hearings(self, directive_ids: Collection[str]) -> set[tuple[str, str]]:
        """Which agents any server has told of these directives, as pairs of a directive's id and an agent."""
        with self._lock:
            unsaved = {each for each in self._unsaved if each[0] in directive_ids}
        query = "SELECT directive, agent_id FROM directive_hearings WHERE directive IN %(ids)s"
        stored = self._ledger.store.engine.rows(query, {"ids": ["", *directive_ids]})
        return unsaved | {(key, name) for key, name in stored}

    def forget(self, agent_ids: Collection[str]) -> None:
        with self._lock:
            self._logged.clear()
            self._saved.clear()
            self._unsaved = {each for each in self._unsaved if each[1] not in agent_ids}

    def _descriptions(self, subject: Subject, team: Team) -> list[Subject]:
        _, logged = self._logged.get(subject["agent"], (0.0, None))
        if team.is_limited:
            agent_type, tags = team.filled(subject["type"], subject["tags"])
            subject = {**subject, "type": agent_type, "tags": tags}
        if logged and not team.covers(logged["type"], logged["tags"]):
            return []  # Another team's agent reads as one that nothing binds.
        return [subject, logged] if logged and logged != subject else [subject]

    def _rule(self, subject: Subject, team: Team) -> Ruling:
        name, descriptions = subject["agent"], self._descriptions(subject, team)
        binding = [
            each
            if _is_told_to(team, each)
            else replace(each, author="another team", reason="", rule="", alert="")
            for each in self._ledger.standing.binding(descriptions)
            if each.may_concern(team)
        ]
        if binding:
            with self._lock:
                if len(self._unsaved) < REMEMBERED_MAX:
                    self._unsaved |= {(each.id, name) for each in binding} - self._saved
        return ruling(binding)

    def _needs_description(self, agent_id: str, team: Team) -> bool:
        standing, known = self._ledger.standing, self._logged.get(agent_id)
        if known and time.monotonic() < known[0] + DESCRIPTION_SECONDS:
            return False
        # A directive that was given before its agent started does not say whose that agent is.
        may_be_foreign = team.is_limited and any(
            each.agent_type is None for each in standing.on(Target("agent", agent_id))
        )
        return may_be_foreign or standing.description_matters(agent_id)

    def _describe(self, agent_ids: Sequence[str]) -> None:
        self._freshness.make_readable(agent_ids[0] if len(agent_ids) == 1 else None)
        found = evidence.agents_in(self._ledger.store.engine, [Target("agent", name) for name in agent_ids])
        with self._lock:
            if len(self._logged) > REMEMBERED_MAX:
                self._logged.clear()
            for name in agent_ids:
                self._logged[name] = time.monotonic(), found[name].subject if name in found else None


def _is_told_to(team: Team, directive: Directive) -> bool:
    """A family may span teams. What was said of its first agent is not for the others to read."""
    return directive.agent_type is None or team.covers(directive.agent_type, directive.tags)
