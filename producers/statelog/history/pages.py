"""Collecting a list that the server gives a page at a time."""

from dataclasses import replace
from typing import Any

from statelog.http import Http
from statelog_schemas.api.fleet import ListRequest
from statelog_schemas.api.reading import GetBlame, GetLog

PAGE_ITEMS = 5000

PagedRequest = ListRequest[Any] | GetBlame | GetLog


def all_items(http: Http, request: PagedRequest, limit: int | None = None) -> list[Any]:
    """The request's own `limit` and `offset` play no part."""
    if isinstance(request, GetLog):
        return _log_pages(http, request, limit)
    fields = request.sent_fields()
    if isinstance(request, GetBlame):
        return blame_pages(http, request.agent, fields, limit)
    return list_pages(http, request.route.removeprefix("GET /v1/"), fields, limit, request.listed)


def blame_pages(http: Http, agent_id: str, start: dict[str, Any], limit: int | None) -> list[dict[str, Any]]:
    """The changes of /v1/blame over all its pages, oldest first."""
    found: list[dict[str, Any]] = []
    while start and (wanted := _wanted(limit, found)):
        page = http.json("/v1/blame", **start | {"agent": agent_id, "limit": wanted})
        found += page["changes"]
        start = page["next"]
    return found[::-1]


def list_pages(
    http: Http, name: str, filters: dict[str, Any], limit: int | None = None, key: str = ""
) -> list[dict[str, Any]]:
    """The items of a route that takes `limit` and `offset`, over all its pages."""
    found: list[dict[str, Any]] = []
    while wanted := _wanted(limit, found):
        page = http.json(f"/v1/{name}", **filters | {"limit": wanted, "offset": len(found)})[key or name]
        found += page
        if len(page) < wanted:
            break
    return found


def _log_pages(http: Http, request: GetLog, limit: int | None) -> list[Any]:
    found: list[Any] = []
    last: int | None = request.last
    while last is not None and (wanted := _wanted(limit, found)):
        page = http.ask(replace(request, last=last, limit=wanted, newest=True))
        found += reversed(page["records"])
        last = page["next"]
    return found[::-1]


def _wanted(limit: int | None, found: list[Any]) -> int:
    return PAGE_ITEMS if limit is None else min(PAGE_ITEMS, limit - len(found))
