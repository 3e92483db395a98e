"""The access log: who read, queried, exported, erased or ordered what, and when."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typing_extensions import TypedDict

from statelog_schemas.api.parameters import Limit, Offset, TimeText
from statelog_schemas.api.request import ApiRequest, Spec

AccessAction = Literal["read", "query", "export", "erase", "order", "token", "write"]
AccessOutcome = Literal["ok", "refused", "failed", "interrupted"]


class AccessJson(TypedDict):
    """A row of the view `access`. `detail` is JSON text, and `requests` is how many the row stands for."""

    time: str
    principal: str
    action: AccessAction
    target: str
    outcome: AccessOutcome
    requests: int
    route: str
    detail: str
    status: int
    address: str
    chain: str
    serial: int


class AccessAnswer(TypedDict):
    rows: list[AccessJson]


@dataclass(kw_only=True)
class GetAccess(ApiRequest[AccessAnswer]):
    route = "GET /v1/access"
    principal: str | None = None
    action: AccessAction | None = None
    outcome: AccessOutcome | None = None
    agent: Annotated[str | None, Spec("Rows that name this agent, even if it was erased since.")] = None
    since: TimeText = None
    until: TimeText = None
    limit: Limit = 100
    offset: Offset = 0


class WrittenOff(TypedDict):
    """How many chains of rows were damaged."""

    chains: int


@dataclass(kw_only=True)
class PostAccessWriteOff(ApiRequest[WrittenOff]):
    route = "POST /v1/access/write-off"
    sent_as = "json"
    refuses_unknown_fields = True
    reason: Annotated[str, Spec("Why the damage is harmless.", min_length=1, max_length=2000)]
