"""Finds a stretch in which an agent did nothing new.

An action is a request with its result. The agent is stuck when, in some latest stretch, every action has
happened often enough. One test thus covers a single call, a cycle, and a batch that ends in any order, while
one new request or one changed result breaks every stretch that holds it.
"""

from dataclasses import dataclass, field
from operator import attrgetter, countOf
from typing import Any, Literal, NamedTuple

from statelog_processors.core.alerting import NEVER

# The most different requests that a cycle or a batch can have and still be seen.
REQUESTS_MAX = 32

# How an action ended. What a model "said" outside a conversation can show progress, but is no evidence of a
# loop by itself: it may rightly give one answer to many questions.
Outcome = Literal["output", "failure", "unknown", "said"]


class Action(NamedTuple):
    number: int
    name: str
    # Digests. The result is empty while it is not known.
    request: str
    result: str
    outcome: Outcome
    # The versions at which it began and ended. While it runs, `ended` is NEVER.
    began: int
    ended: int


_request_of = attrgetter("request")

# Each different action of a stretch with its turns, in the order in which they first came.
Stretch = list[list[Action]]


@dataclass(slots=True)
class Repetition:
    # In the order in which they began.
    actions: list[Action] = field(default_factory=list)
    # While the agent is stuck: [request, result] for each action of the stretch.
    stuck: list[list[str]] = field(default_factory=list)

    @classmethod
    def restored(cls, saved: Any) -> "Repetition":
        actions, stuck = saved or ((), [])
        return cls([Action(*each) for each in actions], stuck)

    def saved(self) -> Any:
        return [list(map(list, self.actions)), self.stuck]

    def forget(self) -> None:
        self.actions, self.stuck = [], []

    def add(self, action: Action, repeats: int) -> None:
        actions = self.actions
        actions.append(action)
        if len(actions) > REQUESTS_MAX:
            del actions[: -REQUESTS_MAX * repeats]
            while len(set(map(_request_of, actions))) > REQUESTS_MAX:
                del actions[0]

    def settle(self, action: Action, repeats: int) -> None:
        """Put a call that has ended in the place that it took when it began."""
        for place in range(len(self.actions) - 1, -1, -1):
            if self.actions[place].number == action.number:
                self.actions[place] = action._replace(name=self.actions[place].name)
                return
        self.add(action, repeats)

    def drop_running(self) -> None:
        self.actions = [each for each in self.actions if each.ended != NEVER]

    def breaks_out(self, action: Action) -> bool:
        """True if the agent was stuck until this action."""
        if not self.stuck or any(
            action.request == request and action.result in ("", result) for request, result in self.stuck
        ):
            return False
        self.stuck = []
        return True

    def stretch(self, repeats: int) -> Stretch:
        """The shortest latest stretch that shows the agent to be stuck, or an empty one."""
        actions = self.actions
        if not actions or countOf(map(_request_of, actions), actions[-1].request) < repeats:
            return []
        turns: dict[tuple[str, str], list[Action]] = {}
        enough = 0
        for action in reversed(actions):
            if action.ended == NEVER:
                break  # It may yet bring something new.
            later = turns.setdefault((action.request, action.result), [])
            # Two that ran side by side are one turn, since neither could know how the other would end.
            if not later or action.ended < later[-1].began:
                later.append(action)
                enough += len(later) == repeats
                if enough == len(turns) and _is_evidence(list(turns.values())):
                    self.stuck = self.stuck or [list(each) for each in turns]
                    return sorted((each[::-1] for each in turns.values()), key=lambda each: each[0].number)
        return []


def is_batch(stretch: Stretch) -> bool:
    """Whether all its actions were under way at once."""
    latest = [max(turns) for turns in stretch]
    return len(latest) > 1 and max(each.began for each in latest) <= min(each.ended for each in latest)


def _is_evidence(stretch: Stretch) -> bool:
    outcomes = {turns[0].outcome for turns in stretch}
    if "unknown" not in outcomes or "output" in outcomes:
        return outcomes != {"said"}
    # Without results, edits that alternate with test runs look just like a cycle. Only the very same
    # call counts then, or the very same batch.
    return len({tuple(each.began for each in turns) for turns in stretch}) == 1
