"""What an agent does with other agents."""

from collections.abc import Iterable, Mapping
from typing import Any

from statelog._write.replica import Replica
from statelog._write.writer import Writer
from statelog.cause import Causes
from statelog_schemas.errors import InvalidInput
from statelog_schemas.merge.strategies import Strategies, Strategy
from statelog_schemas.record import Ref
from statelog_schemas.record.builder import RecordOptions
from statelog_schemas.record.clocks import NEAR_REPLICA, TASK, Clock, Stamp, decode_token, encode_token
from statelog_schemas.record.marks import Family


def heard_from(
    senders: Iterable[Stamp], agent_id: str, known: Clock, ext: Mapping[str, str] | None = None
) -> RecordOptions:
    """The parents, clock and `ext` of a record that comes from others. `known` is the clock before it."""
    parents, clock, ext = [], dict[str, int](), dict(ext or {})
    for sender in senders:
        parents.append(Ref(sender.agent_id, sender.version))
        for name, version in sender.news_for(agent_id, known).items():
            clock[name] = max(version, clock.get(name, -1))
        if sender.near_replica:
            ext[NEAR_REPLICA] = "true"
    return {"parents": parents, "clock": clock, "ext": ext}


def family_under(parent: Stamp) -> Family:
    """The family of an agent that this one spawns."""
    return (parent.family or Family(parent.agent_id)).of_child()


def inherited(parent: Stamp, agent_id: str) -> dict[str, Any]:
    """The keywords of Writer.commit() for the first record of an agent that comes from another."""
    return {**heard_from([parent], agent_id, {})}


class Causal:
    _writer: Writer

    def send(self, intent: str = "", *, task: str = "", cause: Causes = None) -> str:
        """Log that a message leaves, and return the token to put in it. Any number may receive it.

        `task` names the work that is handed over, so that different tasks are never taken for one.
        """
        if not isinstance(task, str):
            raise InvalidInput(f"A task is named by a string, not {type(task).__name__}.")
        with self._writer.writing() as writer:
            writer.commit(writer.live, "send", intent, cause, ext={TASK: task} if task else {})
            return encode_token(writer.stamp(), task)

    def receive(self, token: str, intent: str = "", *, cause: Causes = None) -> int:
        """Log that a message came. All that its sender had seen happened before what this agent does next."""
        sender, task = decode_token(token)
        with self._writer.writing() as writer:
            origin = heard_from([sender], writer.agent_id, writer.head.clock, {TASK: task} if task else None)
            return writer.commit(writer.live, "receive", intent, cause, **origin)

    def share(self, resource: str, path: str, *, merge: Mapping[str, Strategy] | None = None) -> Replica:
        """Declare that the value at `path` is this agent's copy of a resource. The first call is logged.

        `merge` has a strategy for each path inside the resource, and must be the same in every replica.
        """
        if not (isinstance(resource, str) and 0 < len(resource) <= 200):
            raise InvalidInput("A resource's name has from 1 to 200 characters.")
        with self._writer.writing() as writer:
            return Replica(writer, resource, path, Strategies(merge))

    def resolve(self, intent: str = "", *, cause: Causes = None) -> int:
        """Settle a divergence by making this writer's records the main line. The others stay as a branch."""
        with self._writer.writing() as writer:
            return writer.commit(writer.live, "resolve", intent, cause)
