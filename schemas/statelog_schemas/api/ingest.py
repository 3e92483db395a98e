"""Records arriving from agents."""

from dataclasses import dataclass

from typing_extensions import TypedDict

from statelog_schemas.api.request import ApiRequest


class Accepted(TypedDict):
    accepted: int


@dataclass(kw_only=True)
class PostRecords(ApiRequest[Accepted]):
    route = "POST /v1/records"
    sent_as = "bytes"
    body: bytes
