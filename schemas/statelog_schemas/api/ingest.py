"""Records arriving from agents."""

from dataclasses import dataclass, field
from typing import Annotated

from typing_extensions import TypedDict

from statelog_schemas.api.request import ApiRequest, Spec

COMPARED_MAX = 1000


class Accepted(TypedDict):
    # How many records the batch had.
    accepted: int
    # The agents in it that were erased. Their records are dropped.
    erased: list[str]
    # New at each start of the server. When it changes, the server may have been restored from a backup.
    epoch: str


@dataclass(kw_only=True)
class PostRecords(ApiRequest[Accepted]):
    route = "POST /v1/records"
    sent_as = "bytes"
    body: bytes


class RecordName(TypedDict):
    agent_id: str
    version: int
    # In lower-case hexadecimal.
    hash: str


class Comparison(TypedDict):
    epoch: str
    erased: list[str]
    # The records asked about that are stored on no branch, and were neither erased nor expired.
    absent: list[RecordName]
    # By agent, the first and last version of each stretch without any record, up to the highest asked about.
    gaps: dict[str, list[tuple[int, int]]]
    # The agents with several branches. One branch may lack a version that another has.
    diverged: list[str]


@dataclass(kw_only=True)
class CompareRecords(ApiRequest[Comparison]):
    route = "POST /v1/records/compare"
    sent_as = "json"
    records: Annotated[list[RecordName], Spec(max_length=COMPARED_MAX)] = field(default_factory=list)
    agents: Annotated[
        list[str],
        Spec("Further agents, of which it only says whether they were erased.", max_length=COMPARED_MAX),
    ] = field(default_factory=list)
