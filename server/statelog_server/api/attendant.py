"""What routing.py does around each route's handler: check the caller, log the request, and end it early if
the caller's token ends while it waits.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import anyio.to_thread
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from statelog_schemas.api.request import ApiRequest
from statelog_schemas.errors import NotAllowed, StatelogError
from statelog_server.api.context import CallerDep
from statelog_server.api.errors import error_response
from statelog_server.auth import visits
from statelog_server.auth.access_log import REPEATS_KEPT_MAX, Visit
from statelog_server.auth.callers import Access, Caller
from statelog_server.runtime.services import Services

T = TypeVar("T")

RECHECK_SECONDS = 1.0
# Stands for the address of an unknown caller while very many different requests are recent.
MANY_ADDRESSES = "many"


def log_also(connection: Request, **fields: Any) -> None:
    """For a handler: have the access log show what it has found, as if the request had named that."""
    connection.state.found_fields = fields


class Attendant:
    """One for each route. `may_wait` is false for a handler whose work is always finished."""

    def __init__(self, services: Services, route: str, access: Access, *, may_wait: bool) -> None:
        self._services, self._route, self._access = services, route, access
        self._is_change = visits.is_change(visits.action_of(route, access))
        self._may_wait = may_wait and not self._is_change

    async def admit(self, connection: Request, caller: CallerDep) -> AsyncIterator[None]:
        """A dependency that comes before all others, and so sees their refusals too."""
        connection.state.caller = caller
        try:
            self._access.check(caller)
            yield
        except NotAllowed as refusal:
            if not getattr(connection.state, "is_attended", False):
                # The request is not parsed yet. What a stranger sends is not worth keeping.
                fields = {"agent": connection.query_params.get("agent", "")} if caller.roles else {}
                await self._log(connection, caller, fields, error_response(refusal).status_code)
            raise

    async def attend(
        self,
        connection: Request,
        request: ApiRequest[Any],
        answer: Callable[[], Awaitable[Response]],
    ) -> Response:
        """Nothing is answered before its row is durable, and no change is made before it has one."""
        if self._access.public:
            return await answer()
        caller, connection.state.is_attended = connection.state.caller, True
        begun, status = None, 500
        if self._is_change:
            visit = self._visit(connection, caller, request.sent_fields(), 0)
            begun = await anyio.to_thread.run_sync(self._services.access_log.begin, visit)
        try:
            response = await (self._while_allowed(connection, caller, answer) if self._may_wait else answer())
            status = response.status_code
        except StatelogError as error:
            status = error_response(error).status_code
            raise
        finally:
            if visits.is_logged(self._route, self._access, status):
                fields = request.sent_fields() | getattr(connection.state, "found_fields", {})
                await self._log(connection, caller, fields, status, begun)
        if isinstance(response, StreamingResponse) and self._may_wait:
            response.body_iterator = self._blocks(connection, caller, response.body_iterator)
        return response

    async def _while_allowed(
        self, connection: Request, caller: Caller, answer: Callable[[], Awaitable[Response]]
    ) -> Response:
        working = asyncio.ensure_future(answer())
        try:
            while not (await asyncio.wait([working], timeout=RECHECK_SECONDS))[0]:
                self._check_again(connection, caller)
        finally:
            working.cancel()
        response = working.result()
        self._check_again(connection, caller)
        return response

    async def _blocks(
        self, connection: Request, caller: Caller, blocks: AsyncIterable[T]
    ) -> AsyncIterator[T]:
        async for block in blocks:
            self._check_again(connection, caller)
            yield block

    def _check_again(self, connection: Request, caller: Caller) -> None:
        now = self._services.door.identify(connection.state.credentials, self._access)
        self._access.check(now)
        if now.team != caller.team:
            raise NotAllowed("Your team has changed while this request ran. Ask again.", known=True)

    def _visit(self, connection: Request, caller: Caller, fields: Mapping[str, Any], status: int) -> Visit:
        services, address = self._services, connection.client.host if connection.client else ""
        if not caller.name and services.access_log.recent_count >= REPEATS_KEPT_MAX // 2:
            address = MANY_ADDRESSES
        elif services.settings.proxy and services.settings.proxy.is_at(address):
            forwarded = connection.headers.getlist("x-forwarded-for")
            address = services.settings.proxy.client_behind(forwarded) or address
        stand_in, patterns = services.auditor.access.stand_in, services.settings.secrets.patterns
        return visits.visit_of(self._route, self._access, caller, address, fields, status, stand_in, patterns)

    async def _log(
        self,
        connection: Request,
        caller: Caller,
        fields: Mapping[str, Any],
        status: int,
        begun: int | None = None,
    ) -> None:
        log, visit = self._services.access_log, self._visit(connection, caller, fields, status)
        if begun is not None or not log.is_repeat(visit):
            await anyio.to_thread.run_sync(log.write, visit, begun)
