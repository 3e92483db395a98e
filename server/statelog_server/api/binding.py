"""Turns a request class of statelog_schemas.api into what FastAPI needs to check it and to describe it."""

import dataclasses
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args, get_origin

from fastapi import Depends, Query, Request
from pydantic import ConfigDict, Field, create_model

from statelog_schemas.api.lag import AGE_HEADER, RECORDS_HEADER
from statelog_schemas.api.request import JSON_MEDIA_TYPE, ApiRequest, answer_type, field_types, settings_of
from statelog_schemas.state.pointer import MISSING

RequestClass = type[ApiRequest[Any]]

_BINARY = {"schema": {"type": "string", "format": "binary"}}
_LAG_HEADERS = {
    RECORDS_HEADER: {
        "description": 'Records delivered and not yet stored, or "unknown".',
        "schema": {"type": "string"},
    },
    AGE_HEADER: {"description": "Seconds since they were counted.", "schema": {"type": "number"}},
}


def parsed(kind: RequestClass) -> Any:
    """The annotation of a parameter that FastAPI fills with a checked instance of the class."""
    parser = {"query": _from_query, "json": _from_json, "bytes": _from_bytes}[kind.sent_as](kind)
    return Annotated[Any, Depends(parser)]


def described(kind: RequestClass, *, tells_lag: bool) -> dict[str, Any]:
    """The options of add_api_route() that put the route, its answer and a binary body into OpenAPI."""
    method, path = kind.route.split()
    answer = answer_type(kind)
    options: dict[str, Any] = {"path": path, "methods": [method], "response_model": None}
    success: dict[str, Any] = {"headers": _LAG_HEADERS} if tells_lag else {}
    if answer is type(None):
        options["status_code"] = 204
    elif answer is not bytes:
        options["response_model"] = answer
    if others := [each for each in kind.media_types if each != JSON_MEDIA_TYPE]:
        success["content"] = dict.fromkeys(others, _BINARY)
    options["responses"] = {options.get("status_code", 200): success}
    if kind.sent_as == "bytes":
        body_types = getattr(kind, "body_types", ("application/octet-stream",))
        options["openapi_extra"] = {"requestBody": {"content": dict.fromkeys(body_types, _BINARY)}}
    return options


def _from_query(kind: RequestClass) -> Callable[..., Any]:
    async def parse(**values: Any) -> Any:
        return kind(**values)

    parameters = [
        Parameter(
            field.name,
            Parameter.KEYWORD_ONLY,
            annotation=_checked(field_types(kind)[field.name], Query),
            default=Parameter.empty if field.default is dataclasses.MISSING else field.default,
        )
        for field in dataclasses.fields(kind)
    ]
    parse.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return parse


def _from_json(kind: RequestClass) -> Callable[..., Any]:
    members: dict[str, Any] = {
        field.name: (_checked(field_types(kind)[field.name], Field), _shown_default(field))
        for field in dataclasses.fields(kind)
    }
    config = ConfigDict(extra="forbid" if kind.refuses_unknown_fields else "ignore")
    model = create_model(kind.__name__, __config__=config, **members)

    async def parse(body: Any) -> Any:
        return kind(**{name: getattr(body, name) for name in body.model_fields_set})

    parse.__annotations__["body"] = model
    return parse


def _from_bytes(kind: Any) -> Callable[..., Any]:
    async def parse(request: Request) -> Any:
        return kind(body=await request.body())

    return parse


def _checked(hint: Any, make: Callable[..., Any]) -> Any:
    """The type with FastAPI's Query or pydantic's Field in the place of its Specs."""
    plain = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    if get_origin(plain) is list:
        plain = list[_checked(get_args(plain)[0], Field)]  # type: ignore[misc]
    return Annotated[plain, make(**settings_of(hint))]


def _shown_default(field: dataclasses.Field[Any]) -> Any:
    """The default for OpenAPI, or ... if there is none. The dataclass itself fills in what was not sent."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if field.default is dataclasses.MISSING:
        return ...
    return None if field.default is MISSING else field.default
