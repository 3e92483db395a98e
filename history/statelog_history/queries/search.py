"""Searching what agents held or passed to tools, a page at a time.

The word index names the records to read, and text_search.py finds the hits in them.
"""

import base64
import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, cast

from statelog_history.queries import word_index
from statelog_history.queries.text_pattern import TextPattern
from statelog_history.queries.text_search import Hit, find_content
from statelog_history.queries.word_index import VersionRange
from statelog_history.reader import Reader
from statelog_schemas.api.search import SearchAnswer, SearchHitJson, SearchPart
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import TIME_US_MAX, VERSION_MAX
from statelog_schemas.record.calls import KIND_SPELLINGS
from statelog_schemas.times import format_us
from statelog_sinks.clickhouse.engine import Engine, bind

# A page that takes longer ends early, so that no search runs into the time limit of a read.
PAGE_SECONDS = 5.0
# Agents are searched in groups. The first is small, since a common word fills its page at once.
VERSIONS_AT_FIRST, VERSIONS_PER_GROUP_MAX = 500, 16_000
# A call is mentioned again as it ends, or as it is echoed. Within so many versions, that is no new hit.
MENTION_VERSIONS = 64


@dataclass(frozen=True, kw_only=True)
class SearchFilter:
    """An agent fits the type and the tags if any one of its records does. Both times are inclusive."""

    agent_id: str | None = None
    agent_type: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    since_us: int = 0
    until_us: int = TIME_US_MAX
    # Without any, all parts count.
    parts: Collection[SearchPart] = ()

    def admits(self, hit: Hit) -> bool:
        return self.since_us <= hit.time_us <= self.until_us and (not self.parts or hit.part in self.parts)

    def time_sql(self) -> str:
        if (self.since_us, self.until_us) == (0, TIME_US_MAX):
            return "1"
        return f"toUnixTimestamp64Micro(time) BETWEEN {self.since_us:d} AND {self.until_us:d}"

    def fitting_agents(self, engine: Engine, agents: str) -> set[str] | None:
        """Those among `agents` that fit, and have a record in the range of time. None stands for all."""
        has_tag = "mapContains(tags, %(name)s) AND tags[%(name)s] = %(value)s"
        labels = [bind(has_tag, {"name": name, "value": value}) for name, value in self.tags.items()]
        labels += [] if self.agent_type is None else [bind("agent_type = %(it)s", {"it": self.agent_type})]
        if not labels and self.time_sql() == "1":
            return None
        query = f"""SELECT agent_id FROM records WHERE ({agents}) AND _wrong_hash = '' GROUP BY agent_id
            HAVING max({" AND ".join(labels) or 1}) AND max({self.time_sql()})"""
        return {name for (name,) in engine.rows(query)}


class _Cursor(NamedTuple):
    """Where a page begins: at a version of an agent, after so many of that version's hits."""

    agent_id: str = ""
    version: int = 0
    skipped: int = 0

    def spelled(self) -> str:
        return base64.urlsafe_b64encode(json.dumps(self).encode()).decode().rstrip("=")

    @classmethod
    def read(cls, text: str) -> "_Cursor":
        try:
            match json.loads(base64.urlsafe_b64decode(f"{text}==")):
                case [str(agent_id), int(version), int(skipped)] if 0 <= version <= VERSION_MAX:
                    return cls(agent_id, version, skipped)
        except (ValueError, RecursionError):
            pass
        raise InvalidInput("The cursor is not one that a search has given as its `next`.")


class _Group(NamedTuple):
    agents: list[str]
    ranges: list[VersionRange]
    streaming: list[str]


def search(
    reader: Reader, text: str, only: SearchFilter, limit: int, cursor: str | None = None
) -> SearchAnswer:
    """A page of hits, in order of agent and version."""
    pattern, start = TextPattern(text), _Cursor.read(cursor) if cursor else _Cursor()
    deadline = time.monotonic() + PAGE_SECONDS
    page: list[SearchHitJson] = []
    for number, group in enumerate(_groups(reader.engine, pattern, only, start)):
        if number and time.monotonic() > deadline:
            return {"hits": page, "next": _Cursor(group.agents[0]).spelled()}
        records = f"{word_index.within(group.ranges)} AND {only.time_sql()}"
        hits = filter(only.admits, find_content(reader, pattern, group.agents, records, group.streaming))
        for (agent_id, version), own in groupby(
            _without_mentions_again(hits), lambda hit: (hit.agent_id, hit.version)
        ):
            for skipped, hit in enumerate(own):
                if (here := _Cursor(agent_id, version, skipped)) < start:
                    continue
                if len(page) == limit:
                    return {"hits": page, "next": here.spelled()}
                page.append(_shown(hit, pattern))
    return {"hits": page, "next": None}


def _groups(engine: Engine, pattern: TextPattern, only: SearchFilter, start: _Cursor) -> Iterator[_Group]:
    """The agents that may have hits from `start` on, in order."""
    slices: Iterable[str] = word_index.slices(engine, start.agent_id)
    if only.agent_id is not None:
        slices = [bind("agent_id = %(agent)s", {"agent": only.agent_id})]
    passed = start.agent_id, start.version - MENTION_VERSIONS
    most = VERSIONS_AT_FIRST
    for agents in slices:
        fitting = only.fitting_agents(engine, agents)
        ranges, streaming = word_index.candidates(engine, pattern, agents)
        ranges = [each for each in ranges if (each.agent_id, each.last) >= passed]
        by_agent = {name: list(own) for name, own in groupby(ranges, lambda each: each.agent_id)}
        names = by_agent.keys() | streaming
        group, size = _Group([], [], []), 0
        for name in sorted(names if fitting is None else names & fitting):
            group.agents.append(name)
            group.ranges.extend(own := by_agent.get(name, []))
            group.streaming.extend({name} & streaming)
            size += sum(each.size for each in own) or word_index.BLOCK_VERSIONS
            if size >= most:
                yield group
                group, size, most = _Group([], [], []), 0, min(4 * most, VERSIONS_PER_GROUP_MAX)
        if group.agents:
            yield group


def _without_mentions_again(hits: Iterable[Hit]) -> Iterator[Hit]:
    mentioned: dict[tuple[Any, ...], int] = {}
    for hit in hits:
        if hit.call:
            key = hit.agent_id, hit.on_branch, hit.call[:3], hit.part, hit.path, hit.excerpt
            before, mentioned[key] = mentioned.get(key), hit.version
            is_again = hit.call.stage == "echo" or (hit.call.stage == "ended" and hit.part == "input")
            if is_again and before is not None and hit.version - before <= MENTION_VERSIONS:
                continue
        yield hit


def _shown(hit: Hit, pattern: TextPattern) -> SearchHitJson:
    call = hit.call
    return {
        "agent_id": hit.agent_id,
        "agent_type": hit.agent_type,
        "version": hit.version,
        "time": format_us(hit.time_us),
        "part": cast(SearchPart, hit.part),
        "path": hit.path,
        "snippet": hit.excerpt,
        "matched": pattern.as_spelled_in(hit.excerpt),
        "on_branch": hit.on_branch,
        "writer": hit.writer,
        "call_kind": KIND_SPELLINGS.get(call.kind, call.kind) if call else "",
        "call_name": call.name if call else "",
        "call_id": call.id if call else "",
    }
