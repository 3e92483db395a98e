"""The one shape of every error."""

from typing_extensions import TypedDict


class ErrorDetail(TypedDict):
    """`code` names a class of statelog's errors. Further members are facts about this one."""

    __pydantic_config__ = {"extra": "allow"}  # type: ignore[misc]  # noqa: RUF012

    code: str
    message: str


class ErrorBody(TypedDict):
    error: ErrorDetail
