"""Reading an agent's past: from the journal where it still is, and otherwise from the server."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from statelog._delivery import moments
from statelog._delivery.contact import Contact
from statelog._delivery.journal import Journal
from statelog.http import Http
from statelog.options import DeliveryOptions
from statelog_schemas import times
from statelog_schemas.errors import (
    BrokenChain,
    InvalidInput,
    NotAllowed,
    StatelogError,
    Unavailable,
    UnknownAgent,
    UnknownVersion,
    UnreadableRecord,
)
from statelog_schemas.limits import MIB
from statelog_schemas.record import Record, chain, decode_batch, decode_record
from statelog_schemas.record.framing import split_batch

# For a read that has no other way to an answer.
PATIENT_SECONDS = 30.0
# After the server has failed to answer, agents that can do without it do not ask for this long.
QUIET_SECONDS = 5.0
# A walk reads pages that grow tenfold, so that a short one reads little and a long one asks seldom.
PAGE_VERSIONS_MIN, PAGE_VERSIONS_MAX = 10, 10_000
PAGE_BYTES_MAX = 16 * MIB

# By version: records, or their bytes where nobody has had to decode them yet.
Page = Mapping[int, Record | bytes]
# Takes an agent's id and a timeout, ships what the server lacks of it, and says whether there was any.
UpdateServer = Callable[[str, float], bool]

logger = logging.getLogger("statelog")


class Found(NamedTuple):
    """An anchored record and those after it, checked, and the head that they lead to."""

    head: chain.Head
    records: list[Record]
    messages: list[bytes]
    # The server should have these records and has not, so it needs an anchor to go on from.
    unknown_to_server: bool = False


class Walk:
    """Reads one agent's records a page at a time, in the direction of the version `end`."""

    def __init__(self, read_page: Callable[[str, int, int], Page], agent_id: str, end: int) -> None:
        self._read_page, self._agent_id, self._end = read_page, agent_id, end
        self._page: Page = {}
        self._reach = PAGE_VERSIONS_MIN

    def record(self, version: int) -> Record:
        if version not in self._page:
            # After a jump, the walk may well jump again.
            is_next = version - 1 in self._page or version + 1 in self._page
            self._reach = min(10 * self._reach, PAGE_VERSIONS_MAX) if is_next else PAGE_VERSIONS_MIN
            towards = min(max(self._end, version - self._reach), version + self._reach)
            self._page = self._read_page(self._agent_id, version, towards)
        found = self._page[version]
        return decode_record(found) if isinstance(found, bytes) else found


class Past:
    """`update_server` is None for a Log that ships nothing."""

    def __init__(
        self, journal: Journal, options: DeliveryOptions, update_server: UpdateServer | None, contact: Contact
    ) -> None:
        self._contact = contact
        self._journal, self._url, self._token = journal, options.url, options.token
        self._brief_seconds, self._update_server = options.resume_timeout_seconds, update_server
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
        try:
            local = self.local(agent_id)
        except (BrokenChain, UnreadableRecord):
            if mended := self._in_place_of_damaged(agent_id):
                return mended
            raise
        if local is None and self._journal.has_unsent(agent_id):
            # The journal has lost the anchor that these records build on.
            mended = self._in_place_of_damaged(agent_id)
            if mended is None and (versions := self._journal.versions(agent_id)):
                raise chain.missing(agent_id, versions[0] - 1)
            return mended
        if local and (self._http is None or self._journal.has_unsent(agent_id)):
            return local
        if self._http is None:
            if self._update_server and can_start_anew:
                self._warn(agent_id, "starts anew", "The Log has no server's URL to ask.")
            return None
        try:
            remote = self._ask_having(local) if local else self._ask(agent_id, brief=can_start_anew)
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
            self._adopt(remote)
        return remote

    def on_server(self, agent_id: str) -> Found | None:
        """Where the agent left off, by the server's word alone. None if it is new. Raises Unavailable."""
        assert self._update_server is not None
        remote, journal = self._ask(agent_id, brief=False), self._journal
        is_ahead = journal.last_version(agent_id) > (remote.head.version if remote else -1)
        if (is_ahead or journal.has_undelivered(agent_id)) and self._update_server(agent_id, PATIENT_SECONDS):
            remote = self._ask(agent_id, brief=False)
        if journal.has_undelivered(agent_id):
            raise Unavailable(
                f"Agent {agent_id!r} cannot be resumed until its earlier records are delivered."
            )
        if remote and (is_ahead or journal.message(agent_id, remote.head.version) != remote.messages[-1]):
            self._adopt(remote)
        return remote

    def at_version(self, agent_id: str, version: int) -> chain.Head:
        with suppress(BrokenChain, UnreadableRecord):
            messages = self._journal.from_anchor(agent_id, version)
            if messages and (head := _checked(agent_id, messages).head).version == version:
                return head
        return self._replay(agent_id, f"version {version}", version=version)

    def at_time(self, agent_id: str, at: datetime | str, head: chain.Head) -> chain.Head:
        now_us = times.now_us()
        moment = times.format_us(time_us := times.parse_time(at, now_us))
        try:
            version = moments.version_at(self._journal.database, agent_id, time_us, now_us, head.version)
        except moments.DoubtfulTimes as doubt:
            if self._http is None or self._update_server is None:
                raise UnknownVersion(
                    f"It cannot be told which version agent {agent_id!r} had at {moment}: {doubt}, "
                    "so a clock was wrong. Name a version or a checkpoint, or give the Log the server's URL.",
                    agent_id=agent_id,
                ) from None
            # The server knows when each record arrived. "Ago" goes by its clock, as ours may be wrong.
            self._update_server(agent_id, PATIENT_SECONDS)
            if self._journal.has_undelivered(agent_id):
                raise Unavailable(f"Only the server can tell, since {doubt}, and it lacks records.") from None
            if isinstance(at, str) and at.strip().lower().endswith(" ago"):
                moment = f"{max(0, times.now_us() - time_us) // 1000}ms ago"
            return _checked(agent_id, self._fetch("/v1/replay", agent_id, at=moment)).head
        if version is not None:
            return head if version == head.version else self.at_version(agent_id, version)
        return self._replay(agent_id, f"record at or before {moment}", at=moment)

    def at_checkpoint(self, agent_id: str, name: str) -> chain.Head:
        if (version := self._journal.version_named(agent_id, name)) is not None:
            return self.at_version(agent_id, version)
        return self._replay(agent_id, f"checkpoint {name!r}", checkpoint=name)

    def forwards(self, agent_id: str, first: int, last: int) -> Iterator[Record]:
        """The records of a range of versions. They are not checked."""
        walk = Walk(self._page, agent_id, last)
        return map(walk.record, range(first, last + 1))

    def backwards(self, agent_id: str) -> Callable[[int], Record]:
        """Gives the checked record of a version. It is quick while the versions fall."""
        walk = Walk(self._page, agent_id, 0)
        return lambda version: chain.checked(walk.record(version))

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

    def _page(self, agent_id: str, version: int, towards: int) -> Page:
        """The record of a version, and perhaps more of those up to `towards`."""
        if messages := self._journal.between(agent_id, version, towards, PAGE_BYTES_MAX):
            return messages
        first, last = sorted((version, towards))
        page: dict[int, Record] = {}
        while version not in page:
            fetched = self._get("/v1/records", agent_id, f"version {version}", first=first, last=last)
            page = {record.version: record for record in map(decode_record, fetched)}
            if max(page, default=-1) < first or (version not in page and max(page) > version):
                raise _missing(agent_id, f"version {version}")
            first = max(page) + 1
        # The journal goes first, because it may hold a branch that lost on the server.
        held = self._journal.versions(agent_id, f"version BETWEEN {min(page)} AND {max(page)}")
        for number in set(held) - {version}:
            page.pop(number, None)
        return page

    def _ask_having(self, local: Found) -> Found | None:
        """The server's latest, once it has all that the journal has. After a restore it may not."""
        assert self._update_server is not None
        agent_id = local.records[0].agent_id
        try:
            remote = self._ask(agent_id, brief=True)
        except BrokenChain:
            self._update_server(agent_id, self._brief_seconds)
            if self._journal.has_undelivered(agent_id):
                raise Unavailable("The server has a gap, which the journal is still filling.") from None
            return self._ask(agent_id, brief=True)
        if remote and any(record.hash == local.head.hash for record in remote.records):
            return remote
        return (
            self._ask(agent_id, brief=True) if self._update_server(agent_id, self._brief_seconds) else remote
        )

    def _in_place_of_damaged(self, agent_id: str) -> Found | None:
        """The server's records of an agent whose own do not add up, unless the journal has later ones."""
        if self._http is None or self._update_server is None:
            return None
        self._update_server(agent_id, PATIENT_SECONDS)
        remote = self._ask(agent_id, brief=False)
        if remote is None or remote.head.version < self._journal.last_version(agent_id):
            return None
        self._adopt(remote)
        return remote

    def _adopt(self, remote: Found) -> None:
        agent_id = remote.records[0].agent_id
        if self._journal.has_undelivered(agent_id):
            raise Unavailable(
                f"Agent {agent_id!r} cannot be resumed now. The server has gone on with it, "
                "and this journal has yet to deliver records that the server lacks."
            )
        self._journal.adopt(remote.records, remote.messages, self._shared_until(remote.records[0]))

    def _shared_until(self, first: Record) -> int:
        """The journal's last version before the server's record, if that is on the main line, or else -1.

        The journal keeps those versions, as it may be the only one that could refill a restored server.
        """
        agent_id, journal = first.agent_id, self._journal
        version = journal.last_version(agent_id, before=first.version)
        with suppress(StatelogError):
            if (message := journal.message(agent_id, version)) is not None:
                theirs = [first.prev_hash]
                if version < first.version - 1:
                    found = self._fetch(
                        "/v1/records", agent_id, self._brief_seconds, first=version, last=version
                    )
                    theirs = [decode_record(each).hash for each in found]
                if decode_record(message).hash in theirs:
                    return version
        return -1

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
            body = b""
        except Unavailable:
            self._quiet_until[fresh], self._contact.is_down = time.monotonic() + QUIET_SECONDS, True
            raise
        self._contact.is_down &= not fresh
        return _checked(agent_id, list(split_batch(body))) if body else None

    def _stale(self, agent_id: str) -> Found | None:
        """What the server has stored so far. It may be behind, so it only proves that the agent exists."""
        with suppress(Unavailable, NotAllowed, BrokenChain):
            return self._ask(agent_id, brief=True, fresh=False)
        return None

    def _replay(self, agent_id: str, what: str, **point: Any) -> chain.Head:
        return _checked(agent_id, self._get("/v1/replay", agent_id, what, **point)).head

    def _get(self, path: str, agent_id: str, what: str, **params: Any) -> list[bytes]:
        if self._http is None or self._journal.holds_all(agent_id):
            raise _missing(agent_id, what, trimmed=not self._journal.holds_all(agent_id))
        return self._fetch(path, agent_id, **params)

    def _fetch(
        self, path: str, agent_id: str, seconds: float = PATIENT_SECONDS, **params: Any
    ) -> list[bytes]:
        assert self._http is not None
        params = {"agent": agent_id, "fresh": "true", **params}
        return list(split_batch(self._http.request("GET", path, params=params, timeout=seconds)))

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
