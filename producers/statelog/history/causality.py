"""Questions about the order of records across agents, and following one as it goes."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from statelog.history.arguments import tag_pairs, time_text
from statelog.history.results import Attribution, attribution_of
from statelog.http import Http
from statelog_schemas.api import causality as api
from statelog_schemas.api.reading import GetRecords, GetReplay
from statelog_schemas.api.request import given
from statelog_schemas.errors import BrokenChain, UnknownAgent
from statelog_schemas.record import Ref, chain, decode_batch
from statelog_schemas.state import values

FOLLOW_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class Step(Attribution):
    """A record on the way to or from another. `sources` are the other agents' records that it took in."""

    agent_id: str
    paths: list[str]
    sources: list[Ref]
    # For a team's token: "from" if it took something in from outside the team, and "to" if it went there.
    outside: tuple[str, ...] = ()


class Trail(NamedTuple):
    """`steps` are in causal order. `ends` are the inputs behind a record, or the first that it reached."""

    steps: list[Step]
    ends: list[Ref]
    truncated: bool


class InFlight(NamedTuple):
    sent: Ref
    task: str
    # None if nobody has received it since.
    received: Ref | None


class Snapshot(NamedTuple):
    """An agent that had not started is in neither `versions` nor `states`."""

    versions: dict[str, int]
    states: dict[str, Any]
    in_flight: list[InFlight]


class Resolved(NamedTuple):
    version: int
    overlaps: list[str]


class CausalityMethods:
    _http: Http

    def happened_before(self, earlier: tuple[str, int], later: tuple[str, int]) -> bool:
        """Whether one (agent id, version) could have influenced the other. Clock times play no part."""
        request = api.GetHappenedBefore(
            agent=earlier[0], version=earlier[1], other=later[0], other_version=later[1]
        )
        return self._http.ask(request)["before"]

    def why(self, agent_id: str, version: int, *, limit: int | None = None) -> Trail:
        """The causes and messages behind a record, across agents, back to the inputs that started it."""
        found = self._http.ask(api.GetWhy(agent=agent_id, version=version, **given(limit=limit)))
        return _trail(found, [Ref(**origin) for origin in found["origins"]])

    def impact(self, agent_id: str, version: int, *, limit: int | None = None) -> Trail:
        """Each agent's first version that a record could have influenced. So could all later ones be."""
        found = self._http.ask(api.GetImpact(agent=agent_id, version=version, **given(limit=limit)))
        return _trail(found, [Ref(each["agent_id"], each["first_version"]) for each in found["reached"]])

    def snapshot(
        self,
        agents: Iterable[str] = (),
        at: datetime | str | tuple[str, int] | None = None,
        *,
        type: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Snapshot:
        """A group's states at a time or at an (agent id, version), never with a receive but not its send."""
        members = [agents] if isinstance(agents, str) else list(agents)
        request = api.GetSnapshot(member=members, agent_type=type, tag=tag_pairs(tags))
        if isinstance(at, tuple):
            request.agent, request.version = at
        else:
            request.at = time_text(at)
        found = self._http.ask(request)
        return Snapshot(
            {each["agent_id"]: each["version"] for each in found["agents"]},
            {each["agent_id"]: values.decode(each["state"]) for each in found["agents"]},
            [
                InFlight(
                    Ref(each["sender"], each["version"]),
                    each["task"],
                    Ref(each["receiver"], each["received_version"] or 0) if each["receiver"] else None,
                )
                for each in found["in_flight"]
            ],
        )

    def conflicts(self, resource: str, *, limit: int = 10_000) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Each pair of conflicting writes, with their agent_id, version, time, path, old and new."""
        found = self._http.ask(api.GetConflicts(resource=resource, limit=limit))["conflicts"]
        return [(values.decode(each["first"]), values.decode(each["second"])) for each in found]

    def resolve(
        self, agent_id: str, keep: str = "main", *, merge: bool | Mapping[str, str] = False, reason: str = ""
    ) -> Resolved:
        """Settle a divergence as a logged act, once the agent's writers have stopped. Needs an admin.

        `keep` is "main", a writer's id or the start of a branch's last hash. With `merge`, the other
        branches' changes are carried over. Where they overlap, the kept one wins unless `merge` names a
        strategy for the path.
        """
        strategies: dict[str, Any] = {} if isinstance(merge, bool) else dict(merge)
        done = self._http.ask(
            api.PostResolve(
                agent=agent_id, keep=keep, merge=merge is not False, strategies=strategies, reason=reason
            )
        )
        return Resolved(done["version"], done["overlaps"])

    def follow(
        self, agent_id: str, version: int | None = None, *, idle_seconds: float | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yield (version, state) from a version or the latest on, as they come, until the agent ends.

        It waits for an agent that has not started. `idle_seconds` of silence end it too.
        """
        head, heard = None, time.monotonic()
        while idle_seconds is None or time.monotonic() - heard <= idle_seconds:
            steps = self._next_heads(agent_id, head, version)
            for head, _ in steps:
                yield head.version, values.decode(head.state)
                heard = time.monotonic()
            if not steps:
                time.sleep(FOLLOW_SECONDS)
            elif steps[-1][1] == "end":
                return

    def _next_heads(
        self, agent_id: str, head: chain.Head | None, start: int | None
    ) -> list[tuple[chain.Head, str]]:
        if head is not None:
            page = self._http.ask(GetRecords(agent=agent_id, first=head.version + 1))
            steps: list[tuple[chain.Head, str]] = []
            try:
                for record in decode_batch(page):
                    steps.append((head := chain.advance(head, record), record.kind))
                return steps
            except BrokenChain as error:
                if error.problem != "link":
                    raise
                start = None  # A resolve has chosen another branch.
        try:
            page = self._http.ask(GetReplay(agent=agent_id, version=start))
        except UnknownAgent:
            return []
        records = decode_batch(page)
        return [(chain.replay(records), records[-1].kind)]


def _trail(graph: api.Graph, ends: list[Ref]) -> Trail:
    sources: dict[Ref, list[Ref]] = {}
    for edge in graph["edges"]:
        if edge["kind"] != "next":
            sources.setdefault(Ref(**edge["to"]), []).append(Ref(**edge["from"]))
    crossings: dict[Ref, list[str]] = {}
    for each in graph.get("outside", ()):
        crossings.setdefault(Ref(each["agent_id"], each["version"]), []).append(each["direction"])
    steps = [
        Step(
            **attribution_of(node),
            agent_id=node["agent_id"],
            paths=node["paths"],
            sources=sources.get(Ref(node["agent_id"], node["version"]), []),
            outside=tuple(crossings.get(Ref(node["agent_id"], node["version"]), ())),
        )
        for node in graph["nodes"]
    ]
    return Trail(steps, ends, graph["truncated"])
