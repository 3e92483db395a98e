"""Reading an agent's past: from the journal where it still is, and otherwise from the server."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from statelog._delivery.journal import Journal
from statelog.http import Http
from statelog_schemas import times
from statelog_schemas.errors import (
    BrokenChain,
    InvalidInput,
    NotAllowed,
    Unavailable,
    UnknownAgent,
    UnknownVersion,
)
from statelog_schemas.record import Record, chain, decode_batch, decode_record
from statelog_schemas.record.framing import split_batch

# For a read that has no other way to an answer.
PATIENT_SECONDS = 30.0
# After the server has failed to answer, agents that can do without it do not ask for this long.
QUIET_SECONDS = 5.0
PAGE_VERSIONS = 100

logger = logging.getLogger("statelog")


class Found(NamedTuple):
    """An anchored record and those after it, checked, and the head that they lead to."""

    head: chain.Head
    records: list[Record]
    messages: list[bytes]
    # The server should have these records and has not, so it needs an anchor to go on from.
    unknown_to_server: bool = False


class Past:
    def __init__(
        self, journal: Journal, url: str | None, token: str | None, brief_seconds: float, ships: bool
    ) -> None:
        self._journal, self._url, self._token = journal, url, token
        self._brief_seconds, self._ships = brief_seconds, ships
        self._quiet_until = {True: 0.0, False: 0.0}
        self._warned = False
        self.connect()

    def connect(self) -> None:
        self._http = Http(self._url, self._token) if self._url else None

    def close(self) -> None:
        if self._http:
            self._http.close()

    def local(self, agent_id: str) -> Found | None:
        messages = self._journal.from_anchor(agent_id)
        return _checked(agent_id, messages) if messages else None

    def latest(self, agent_id: str, can_start_anew: bool) -> Found | None:
        """Where the agent left off. None if it is new, or if that cannot be told and it `can_start_anew`."""
        local = self.local(agent_id)
        if local and (self._http is None or self._journal.has_undelivered(agent_id)):
            return local
        if self._http is None:
            if self._ships and can_start_anew:
                self._warn(agent_id, "starts anew", "The Log has no server's URL to ask.")
            return None
        try:
            remote = self._ask(agent_id, brief=bool(local) or can_start_anew)
        except (Unavailable, NotAllowed) as error:
            stale = self._stale(agent_id) if local or can_start_anew else None
            behind = stale is not None and stale.head.version > (local.head.version if local else -1)
            if behind or not (local or can_start_anew):
                raise type(error)(f"Agent {agent_id!r} cannot be resumed now. {error}") from None
            self._warn(agent_id, "resumes from the journal" if local else "starts anew", str(error))
            return local
        self._warned = False
        if local and (remote is None or self._is_behind(remote, local)):
            return local._replace(unknown_to_server=True)
        if remote and not (local and local.head.hash == remote.head.hash):
            self._journal.adopt(remote.records, remote.messages)
        return remote

    def at_version(self, agent_id: str, version: int) -> chain.Head:
        with suppress(BrokenChain):
            messages = self._journal.from_anchor(agent_id, version)
            if messages and (head := _checked(agent_id, messages).head).version == version:
                return head
        return self._replay(agent_id, f"version {version}", version=version)

    def at_time(self, agent_id: str, time_us: int, head: chain.Head) -> chain.Head:
        version = self._journal.version_at(agent_id, time_us)
        # Where the next version was trimmed, it too may be from before that time.
        if version is not None and (version == head.version or self._journal.message(agent_id, version + 1)):
            return self.at_version(agent_id, version)
        moment = times.format_us(time_us)
        return self._replay(agent_id, f"record at or before {moment}", at=moment)

    def at_checkpoint(self, agent_id: str, name: str) -> chain.Head:
        if (version := self._journal.version_named(agent_id, name)) is not None:
            return self.at_version(agent_id, version)
        return self._replay(agent_id, f"checkpoint {name!r}", checkpoint=name)

    def record(self, agent_id: str, version: int, fetched: dict[int, bytes], step: int) -> Record:
        """One record of a walk in the direction `step`. `fetched` keeps the server's page between calls."""
        message = self._journal.message(agent_id, version) or fetched.get(version)
        if message is None:
            first = version if step > 0 else max(0, version - PAGE_VERSIONS + 1)
            last = version if step < 0 else version + PAGE_VERSIONS - 1
            fetched.clear()
            while version not in fetched:
                page = self._get("/v1/records", agent_id, f"version {version}", first=first, last=last)
                numbered = {decode_record(each).version: each for each in page}
                if max(numbered, default=-1) < first or (version not in numbered and max(numbered) > version):
                    raise _missing(agent_id, f"version {version}")
                fetched.update(numbered)
                first = max(numbered) + 1
            message = fetched[version]
        return chain.checked(decode_record(message))

    def forwards(self, agent_id: str, first: int, last: int) -> Iterator[Record]:
        fetched: dict[int, bytes] = {}
        return (self.record(agent_id, version, fetched, 1) for version in range(first, last + 1))

    def replicas(self, resource: str) -> list[str]:
        """The agents that have declared a resource, by all that was delivered so far."""
        if self._http is None:
            raise InvalidInput("Catching up from the log needs a Log with the server's URL.")
        return list(self._http.json("/v1/replicas", resource=resource, fresh="true")["agents"])

    def stored(self, agent_id: str, first: int) -> Iterator[Record]:
        """The server's records of any agent, from a version on. They are not checked."""
        assert self._http is not None
        params = {"agent": agent_id, "first": first}
        while page := decode_batch(self._http.request("GET", "/v1/records", params=params)):
            yield from page
            params["first"] = page[-1].version + 1

    def _is_behind(self, remote: Found, local: Found) -> bool:
        """False if the journal holds a branch that lost, however long it is."""
        if remote.head.version >= local.head.version:
            return False
        ours = self._journal.message(remote.records[0].agent_id, remote.head.version)
        return ours is None or decode_record(ours).hash == remote.head.hash

    def _ask(self, agent_id: str, *, brief: bool, fresh: bool = True) -> Found | None:
        assert self._http is not None
        if brief and time.monotonic() < self._quiet_until[fresh]:
            raise Unavailable(f"The server at {self._url} did not answer a moment ago.")
        seconds = self._brief_seconds if brief else max(self._brief_seconds, PATIENT_SECONDS)
        params = {"agent": agent_id, "fresh": "true" if fresh else None}
        try:
            body = self._http.request(
                "GET", "/v1/replay", params=params, timeout=seconds if fresh else seconds / 2
            )
        except UnknownAgent:
            return None
        except Unavailable:
            self._quiet_until[fresh] = time.monotonic() + QUIET_SECONDS
            raise
        return _checked(agent_id, list(split_batch(body)))

    def _stale(self, agent_id: str) -> Found | None:
        """What the server has stored so far. It may be behind, so it only proves that the agent exists."""
        with suppress(Unavailable, NotAllowed):
            return self._ask(agent_id, brief=True, fresh=False)
        return None

    def _replay(self, agent_id: str, what: str, **point: Any) -> chain.Head:
        return _checked(agent_id, self._get("/v1/replay", agent_id, what, **point)).head

    def _get(self, path: str, agent_id: str, what: str, **params: Any) -> list[bytes]:
        if self._http is None or self._journal.holds_all(agent_id):
            raise _missing(agent_id, what, trimmed=not self._journal.holds_all(agent_id))
        params = {"agent": agent_id, "fresh": "true", **params}
        return list(split_batch(self._http.request("GET", path, params=params, timeout=PATIENT_SECONDS)))

    def _warn(self, agent_id: str, outcome: str, reason: str) -> None:
        logger.log(
            logging.DEBUG if self._warned else logging.WARNING,
            "Agent %r %s, as will others for now. If it has run elsewhere, its log will diverge. %s",
            *(agent_id, outcome, reason),
        )
        self._warned = True


def _checked(agent_id: str, messages: list[bytes]) -> Found:
    records = [decode_record(message) for message in messages]
    if stray := next((record for record in records if record.agent_id != agent_id), None):
        raise BrokenChain(
            f"Version {stray.version} of agent {agent_id!r} is another agent's record.",
            agent_id=agent_id,
            version=stray.version,
            problem="link",
        )
    return Found(chain.replay(records), records, messages)


def _missing(agent_id: str, what: str, trimmed: bool = False) -> UnknownVersion:
    hint = " in the journal. Older records are on the server: give the Log its URL" if trimmed else ""
    return UnknownVersion(f"Agent {agent_id!r} has no {what}{hint}.", agent_id=agent_id)
