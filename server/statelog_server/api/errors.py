"""Every error leaves the API in one shape: {"error": {"code", "message", ...facts}}."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from statelog_schemas import errors

_STATUSES: dict[type[Exception], int] = {
    errors.LimitExceeded: 413,
    errors.NotFound: 404,
    errors.BrokenChain: 409,
    errors.Conflict: 409,
    errors.NotAllowed: 403,
    errors.Unavailable: 503,
    errors.SetupError: 503,
    errors.StatelogError: 400,
}


def error_response(error: errors.StatelogError) -> Response:
    bases = type(error).__mro__
    status = next(_STATUSES[base] for base in bases if base in _STATUSES)
    code = next(base.__name__ for base in bases if errors.BY_CODE.get(base.__name__) is base)
    if isinstance(error, errors.NotAllowed) and error.facts.get("known") is False:
        return _response(401, code, str(error), headers={"WWW-Authenticate": "Bearer"})
    return _response(
        status, code, str(error), error.facts, {"Retry-After": "1"} if error.facts.get("busy") else None
    )


def _response(
    status: int,
    code: str,
    message: str,
    facts: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    body = json.dumps({"error": {**(facts or {}), "code": code, "message": message}}, default=str)
    return Response(body, status, headers, media_type="application/json")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(errors.StatelogError)
    async def ours(_: Request, error: errors.StatelogError) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        problems = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}." for item in error.errors()[:5])
        return _response(400, "InvalidInput", " ".join(problems))

    @app.exception_handler(HTTPException)
    async def framework(_: Request, error: HTTPException) -> Response:
        code = {400: "InvalidInput", 413: "LimitExceeded"}.get(error.status_code, "StatelogError")
        return _response(error.status_code, code, error.detail, headers=error.headers)
