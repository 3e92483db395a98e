"""Searching all agents for a text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, cast

from statelog.history.arguments import Time, tag_pairs, time_text
from statelog.http import Http
from statelog_schemas.api.search import SEARCH_PAGE_HITS_MAX, PostSearch, SearchAnswer, SearchPart
from statelog_schemas.errors import InvalidInput


@dataclass(frozen=True, kw_only=True)
class SearchHit:
    """One field that holds the text. `path` is a JSON Pointer into the state, or into the call's `part`."""

    agent_id: str
    agent_type: str
    version: int
    time: datetime
    part: SearchPart
    path: str
    snippet: str
    # The match as the snippet spells it.
    matched: str
    on_branch: bool
    writer: str
    # These are empty for a hit in the state.
    call_kind: str
    call_name: str
    call_id: str


class SearchHits(list[SearchHit]):
    """If the limit left some out, `next` is the cursor from which the same search goes on."""

    next: str | None = None


class SearchMethods:
    _http: Http

    def search(
        self,
        text: str,
        *,
        agent_id: str | None = None,
        type: str | None = None,
        tags: Mapping[str, str] | None = None,
        since: Time | None = None,
        until: Time | None = None,
        parts: Collection[SearchPart] = (),
        limit: int | None = SEARCH_PAGE_HITS_MAX,
        cursor: str | None = None,
    ) -> SearchHits:
        """Where agents held a text or had it in a call, in any case, in order of agent and version.

        A value is a hit at the version that wrote it, and at the one that removed it. Streamed text is a hit
        at the version that completed it. With `limit=None`, all hits are fetched.
        """
        request = PostSearch(
            text=text,
            agent=agent_id,
            agent_type=type,
            tag=tag_pairs(tags),
            since=time_text(since),
            until=time_text(until),
            part=[cast(SearchPart, parts)] if isinstance(parts, str) else list(parts),
            cursor=cursor,
        )
        found = self.ask_search(request, limit)
        hits = SearchHits(map(_hit, found["hits"]))
        hits.next = found["next"]
        return hits

    def ask_search(self, request: PostSearch, limit: int | None) -> SearchAnswer:
        """As ask(), for as many pages as it takes to get `limit` hits, or all."""
        if limit is not None and limit < 1:
            raise InvalidInput(f"The limit must be at least 1, not {limit}.")
        found: SearchAnswer = {"hits": [], "next": request.cursor}
        while True:
            wanted = min(limit - len(found["hits"]), SEARCH_PAGE_HITS_MAX) if limit else SEARCH_PAGE_HITS_MAX
            page = self._http.ask(replace(request, limit=wanted, cursor=found["next"]))
            found["hits"] += page["hits"]
            found["next"] = page["next"]
            if not page["next"] or len(found["hits"]) == limit:
                return found


def _hit(given: Mapping[str, Any]) -> SearchHit:
    known = {name: given[name] for name in SearchHit.__dataclass_fields__}
    known["time"] = datetime.fromisoformat(given["time"])
    return SearchHit(**known)
