"""Who may write to which agent. An agent belongs to the teams that cover its first record, for good.

The store's table `owners` has the answer once that record is stored. Until then it is known only here, so
every write passes through admitted(), and what is known of an id has one of three standings:

    stored     The store has said so. That never changes.
    claimed    A limited writer has sent the first record, after the store had none.
    doubtful   This was the first record that we saw, but an earlier one may be stored or on its way.

A writer without limits never waits here, and causes no query. With Kafka, records also pass this server by,
so a claim is trusted for a few seconds and then held against the store.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from statelog_schemas.errors import Conflict, InvalidInput, Unavailable
from statelog_schemas.limits import MIB
from statelog_schemas.record import Record
from statelog_schemas.teams import Team
from statelog_sinks.clickhouse.engine import Engine

OWNERS_BYTES_MAX = 64 * MIB
CLAIM_TRUSTED_SECONDS = 2.0
_OWNER_BYTES = 600

Standing = Literal["stored", "claimed", "doubtful"]


@dataclass(slots=True)
class _Owner:
    agent_type: str
    tags: Mapping[str, str]
    standing: Standing
    checked_at: float = field(default_factory=time.monotonic)

    def is_in(self, team: Team) -> bool:
        return team.covers(self.agent_type, self.tags)

    @property
    def size_bytes(self) -> int:
        return _OWNER_BYTES + len(self.agent_type) + sum(len(k) + len(v) for k, v in self.tags.items())


def taken(agent_id: str) -> Conflict:
    return Conflict(
        f"The id {agent_id!r} is taken by an agent outside this token's team. Choose another id.",
        agent_id=agent_id,
    )


def check_covered(team: Team, agent_id: str, agent_type: str, tags: Mapping[str, str]) -> None:
    """This is no NotAllowed, at which a journal holds back all its agents until the token is mended."""
    if not team.covers(agent_type, tags):
        raise InvalidInput(
            f"This token may write only agents with {team.spelled()}, "
            f"and this record of agent {agent_id!r} does not have that. Give it with type= and tags= "
            "to the agent or its adapter, or with --type and --tag to an import.",
            agent_id=agent_id,
        )


class Ownership:
    """Thread-safe.

    `wait_stored` returns once all records that were taken are in the store. `is_new` says whether an id
    surely has none. Only a server that sees every record can give it.
    """

    def __init__(
        self, engine: Engine, wait_stored: Callable[[], object], is_new: Callable[[str], bool] | None
    ) -> None:
        self._engine, self._wait_stored, self._is_new = engine, wait_stored, is_new
        self._lock = threading.Lock()
        # The one that was used longest ago comes first.
        self._owners: OrderedDict[str, _Owner] = OrderedDict()
        self._bytes = 0
        self._outage, self._probing = "", threading.Lock()
        # The owners of each write that is under way. The store cannot tell those again if we drop them.
        self._writes: dict[object, dict[str, _Owner]] = {}

    @contextmanager
    def admitted(self, records: Sequence[Record], team: Team) -> Iterator[None]:
        """Hand the records to the pipeline inside this block. It refuses all if one is not the team's.

        Each record is marked with the team, by which the rules keep teams' groups apart.
        """
        firsts = {record.agent_id: record for record in reversed(records)}
        write = object()
        if team.is_limited:
            self._claim(write, records, firsts, team)
        else:
            self._note(write, firsts)
        try:
            yield
        except BaseException:
            for owner in self._writes[write].values():
                if owner.standing == "claimed":
                    owner.standing = "doubtful"
            raise
        finally:
            with self._lock:
                del self._writes[write]

    def is_foreign(self, agent_id: str, team: Team) -> bool:
        """Whether the id belongs to an agent outside the team. A free id does not."""
        owner = self._look_up([agent_id]).get(agent_id) if team.is_limited else None
        return owner is not None and not owner.is_in(team)

    def is_known_foreign(self, agent_id: str, team: Team) -> bool:
        """As is_foreign(), as far as memory tells. It never waits."""
        owner = self._owners.get(agent_id) if team.is_limited else None
        return owner is not None and owner.standing in ("stored", "claimed") and not owner.is_in(team)

    def may_read(self, agent_id: str, team: Team) -> bool:
        """Whether the team has this agent. Ask before showing what the server remembers of one."""
        if not team.is_limited:
            return True
        owner = self._look_up([agent_id], trust_claims=self._is_new is not None).get(agent_id)
        proven = ("stored", "claimed") if self._is_new else ("stored",)
        return owner is not None and owner.standing in proven and owner.is_in(team)

    def forget(self, agent_ids: Iterable[str]) -> None:
        with self._lock:
            for agent_id in agent_ids:
                self._drop(agent_id)

    def _claim(self, write: object, records: Sequence[Record], firsts: dict[str, Record], team: Team) -> None:
        for record in records:
            check_covered(team, record.agent_id, record.agent_type, record.tags)
            record.team = team.key
        found = self._look_up(firsts)
        with self._lock:
            owners = {name: owner for name in firsts if (owner := self._remembered(name) or found.get(name))}
            owners |= {name: owner for name, owner in found.items() if owner.standing == "stored"}
            for name in (name for name, owner in owners.items() if not owner.is_in(team)):
                raise taken(name)
            for name in firsts.keys() - owners.keys():
                owners[name] = self._keep(name, _Owner(firsts[name].agent_type, firsts[name].tags, "claimed"))
            self._writes[write] = owners

    def _note(self, write: object, firsts: dict[str, Record]) -> None:
        with self._lock:
            self._writes[write] = owners = {}
            for name, record in firsts.items():
                if (owner := self._remembered(name)) is None:
                    owner = self._keep(name, _Owner(record.agent_type, record.tags, "doubtful"))
                elif owner.standing == "claimed":
                    owner.standing = "doubtful"  # This record may yet overtake the one that made the claim.
                owners[name] = owner

    def _look_up(self, agent_ids: Collection[str], trust_claims: bool = True) -> dict[str, _Owner]:
        """The owners of those ids that have one. The store is asked only where memory is unsure."""
        now = time.monotonic()
        with self._lock:
            found = {name: owner for name in agent_ids if (owner := self._remembered(name))}
        unknown, aged = [], []
        for name in agent_ids:
            owner = found.get(name)
            if (owner and owner.standing == "stored") or (self._is_new and self._is_new(name)):
                continue
            if owner is None or owner.standing == "doubtful" or not trust_claims:
                unknown.append(name)
            elif not self._is_new and now - owner.checked_at > CLAIM_TRUSTED_SECONDS:
                owner.checked_at = now
                aged.append(name)
        if not unknown:
            # The claims stand until the store can say otherwise.
            with suppress(Unavailable):
                found |= self._ask(aged, [])
            return found
        return found | self._ask([*unknown, *aged], unknown)

    def _ask(self, agent_ids: list[str], needed: list[str]) -> dict[str, _Owner]:
        """If the store lacks one that is `needed`, this waits for it to catch up and asks again.

        During an outage one caller at a time tries, so that waiting writers do not take up all threads.
        """
        if not agent_ids:
            return {}
        if (outage := self._outage) and not self._probing.acquire(blocking=False):
            raise Unavailable(outage)
        try:
            stored = self._stored(agent_ids)
            if missing := [name for name in needed if name not in stored]:
                self._wait_stored()
                stored |= self._stored(missing)
            self._outage = ""
            return stored
        except Unavailable as error:
            self._outage = f"The store cannot say whose an agent is. {error}"
            raise Unavailable(self._outage) from None
        finally:
            if outage:
                self._probing.release()

    def _stored(self, agent_ids: list[str]) -> dict[str, _Owner]:
        query = "SELECT agent_id, agent_type, tags FROM owners FINAL WHERE agent_id IN %(agents)s"
        rows = self._engine.rows(query, {"agents": agent_ids})
        with self._lock:
            return {name: self._keep(name, _Owner(kind, tags, "stored")) for name, kind, tags in rows}

    def _remembered(self, agent_id: str) -> _Owner | None:
        if owner := self._owners.get(agent_id):
            self._owners.move_to_end(agent_id)
            return owner
        return next((owners[agent_id] for owners in self._writes.values() if agent_id in owners), None)

    def _keep(self, agent_id: str, owner: _Owner) -> _Owner:
        self._drop(agent_id)
        self._owners[agent_id] = owner
        self._bytes += owner.size_bytes
        while self._bytes > OWNERS_BYTES_MAX:
            self._drop(next(iter(self._owners)))
        return owner

    def _drop(self, agent_id: str) -> None:
        if owner := self._owners.pop(agent_id, None):
            self._bytes -= owner.size_bytes
