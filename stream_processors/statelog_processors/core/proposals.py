"""The verdict on a record whose calls wait for one.

A verdict allows only what each deny rule in scope has looked at and passed. An agent remembers its latest
verdicts, so that a record which comes again gets the same one, even after a rule has changed or timed out.
"""

from typing import NamedTuple

from statelog_processors.core.acting import BACKLOG_US
from statelog_processors.core.segment import mark
from statelog_processors.core.tracked_agent import GivenVerdict, TrackedAgent
from statelog_schemas.messages.rulings import Denial, Subject
from statelog_schemas.messages.verdicts import Verdict
from statelog_schemas.record import Record
from statelog_schemas.record.marks import Family

REMEMBERED_MAX = 64
DENIALS_MAX = 16


class Judged(NamedTuple):
    verdict: Verdict
    # For telling whether an order on a whole family, type or tag takes the agent in.
    subject: Subject


def recalled(agent: TrackedAgent, proposal: str, record: Record | None = None) -> GivenVerdict | None:
    """With a `record`, only a verdict on that very record."""
    given = agent.verdicts.get(proposal)
    return given if given and (record is None or given.mark == mark(record.hash).hex()) else None


def remember(
    agent: TrackedAgent, proposal: str, record: Record, denials: list[Denial], now_us: int
) -> GivenVerdict:
    known = agent.verdicts
    known.pop(proposal, None)
    given = GivenVerdict(record.version, mark(record.hash).hex(), now_us, denials[:DENIALS_MAX])
    known[proposal] = given
    while len(known) > REMEMBERED_MAX or next(iter(known.values())).arrival_us < now_us - BACKLOG_US:
        del known[next(iter(known))]
    return given


def judged(agent: TrackedAgent, proposal: str, given: GivenVerdict, record: Record | None = None) -> Judged:
    """It carries each order that stands, so that it cannot overtake a pause from the record before."""
    about = record or agent
    verdict = Verdict(
        agent_id=agent.key,
        proposal=proposal,
        version=given.version,
        agent_type=about.agent_type,
        tags=about.tags,
        denials=given.denials,
        orders=[
            found.alert
            for watch in agent.watches
            for found in watch.alerts.values()
            if found.alert.orders and not found.is_released
        ],
    )
    family = Family.of(agent.key, record.ext if record else {}).root
    subject = Subject(agent=agent.key, type=about.agent_type, tags=about.tags, family=family)
    return Judged(verdict, subject)
