"""The directives that still matter to some agent, in memory and by target. No I/O."""

import hashlib
import threading
from collections.abc import Collection, Iterable, Sequence

from statelog_schemas.api.guarding import mark_of
from statelog_schemas.messages.directives import Directive, Target
from statelog_schemas.messages.rulings import Subject, targets_of
from statelog_server.control.directives.marks import Mark, MarkFeed

# A release that has nothing left to lift is kept this long, so that its agents can log what has freed them.
RELEASE_KEPT_US = 3600 * 10**6


class StandingDirectives:
    """Thread-safe. Each change reaches the feed of marks before its method returns."""

    def __init__(self, feed: MarkFeed) -> None:
        self._feed, self._lock = feed, threading.Lock()
        self._by_target: dict[Target, dict[str, Directive]] = {}
        # The ids of those that other servers cannot know of yet.
        self._unshared: set[str] = set()
        # The targets other than single agents that have a hold, and the targets that have a team's directive.
        self._wide: set[Target] = set()
        self._limited: set[Target] = set()

    def put(self, directives: Iterable[Directive], *, is_shared: bool = True) -> None:
        """A mark changes again once its directives are shared. A listener that was told of it here, but has
        asked a server that knew nothing yet, then asks again.
        """
        with self._lock:
            touched = set()
            for each in directives:
                self._by_target.setdefault(each.target, {})[each.id] = each
                (self._unshared.discard if is_shared else self._unshared.add)(each.id)
                touched.add(each.target)
            self._publish(touched)

    def note_shared(self, directives: Iterable[Directive]) -> None:
        with self._lock:
            known = [
                each
                for each in directives
                if each.id in self._unshared and self._by_target.get(each.target, {}).get(each.id) == each
            ]
            self._unshared.difference_update(each.id for each in known)
            self._publish({each.target for each in known})

    def remove(self, directives: Collection[Directive]) -> None:
        with self._lock:
            for each in directives:
                self._by_target.get(each.target, {}).pop(each.id, None)
                self._unshared.discard(each.id)
            self._publish({each.target for each in directives})

    def on(self, target: Target) -> list[Directive]:
        with self._lock:
            return _unended(self._by_target.get(target, {}).values())

    def everything(self) -> list[Directive]:
        with self._lock:
            return [each for found in self._by_target.values() for each in _unended(found.values())]

    def binding(self, descriptions: Sequence[Subject]) -> list[Directive]:
        """Those that bind an agent by any of its descriptions."""
        targets = dict.fromkeys(Target(*each) for subject in descriptions for each in targets_of(subject))
        found = [each for target in targets for each in self.on(target)]
        return [each for each in found if any(map(each.binds, descriptions))]

    def description_matters(self, agent_id: str) -> bool:
        """Whether the ruling on an agent can depend on its type, tags or family."""
        return bool(self._wide) or Target("agent", agent_id) in self._limited

    def spent(self, now_us: int) -> list[Directive]:
        """Those that can no longer matter. Remove them together, or an ended hold would stand again."""
        with self._lock:
            known = [each for found in self._by_target.values() for each in found.values()]
        live = {each.id: each for each in _unended(known)}
        return [
            each
            for each in known
            if each.id not in live
            or (
                each.is_firm_release
                and each.time_us < now_us - RELEASE_KEPT_US
                and live.keys().isdisjoint(each.exempts_from)
            )
        ]

    def _publish(self, targets: Collection[Target]) -> None:
        marks: dict[str, Mark | None] = {}
        for target in targets:
            if not (known := self._by_target.get(target, {})):
                self._by_target.pop(target, None)
            found = sorted(_unended(known.values()), key=lambda each: each.id)
            actions = {each.action for each in found}
            _place(self._wide, target, target.kind != "agent" and bool(actions - {"release"}))
            _place(self._limited, target, any(each.team.is_limited and not each.rule for each in found))
            facts = [(each.id, each.outcome, each.id in self._unshared) for each in found]
            state_id = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
            # While a hold may bind any of the target's agents, the mark says so.
            action = "stop" if "stop" in actions else "pause" if "pause" in actions else "release"
            marks[mark_of(*target)] = Mark({"id": state_id, "action": action}, found) if found else None  # type: ignore[typeddict-item]
        self._feed.update(marks)


def _unended(directives: Collection[Directive]) -> list[Directive]:
    """Without those that a firm release has ended, and without releases that were refused."""
    ended = {ended_id for each in directives if each.is_firm_release for ended_id in each.ends}
    return [each for each in directives if each.id not in ended and each.outcome != "refused"]


def _place(targets: set[Target], target: Target, belongs: bool) -> None:
    (targets.add if belongs else targets.discard)(target)
