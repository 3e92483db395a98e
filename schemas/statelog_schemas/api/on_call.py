"""What a person on call does about alerts: acknowledging them, and silencing them."""

from dataclasses import dataclass, field
from typing import Annotated

from typing_extensions import TypedDict

from statelog_schemas.api.alerts import AlertsRequest
from statelog_schemas.api.parameters import TimeText
from statelog_schemas.api.request import ApiRequest, Spec

Author = Annotated[str, Spec("Who does this. It is recorded beside the caller's own name.", max_length=200)]
Reason = Annotated[str, Spec("Why.", min_length=1, max_length=2000)]
ALERTS_AT_ONCE_MAX = 1000


class AcknowledgedAnswer(TypedDict):
    alerts: int


@dataclass(kw_only=True)
class PostAcknowledgement(ApiRequest[AcknowledgedAnswer]):
    route = "POST /v1/alerts/acknowledge"
    sent_as = "json"
    refuses_unknown_fields = True
    alerts: Annotated[list[str], Spec("Their ids.", min_length=1, max_length=ALERTS_AT_ONCE_MAX)]
    author: Author = ""
    reason: Reason
    withdraw: Annotated[bool, Spec("Take an acknowledgement back.")] = False


@dataclass(kw_only=True)
class PostMatchingAcknowledgement(AlertsRequest[AcknowledgedAnswer]):
    route = "POST /v1/alerts/acknowledge-matching"
    sent_as = "json"
    refuses_unknown_fields = True
    as_of: Annotated[TimeText, Spec("From /v1/alerts/groups. Alerts stored later are left alone.")] = None
    author: Author = ""
    reason: Reason
    withdraw: Annotated[bool, Spec("Take their acknowledgements back.")] = False


class SilenceJson(TypedDict):
    """An empty `rule`, `agent_id` or `agent_type` stands for any. `ended_by` has ended it early."""

    id: str
    rule: str
    agent_id: str
    agent_type: str
    tags: dict[str, str]
    starts: str
    ends: str
    active: bool
    author: str
    reason: str
    ended_by: str


@dataclass(kw_only=True)
class PostSilence(ApiRequest[SilenceJson]):
    route = "POST /v1/silences"
    sent_as = "json"
    refuses_unknown_fields = True
    duration: Annotated[str, Spec("Such as 2h.", max_length=100)]
    author: Author = ""
    reason: Reason
    rule: Annotated[str, Spec("A rule's name.", max_length=200)] = ""
    agent: Annotated[str, Spec("An agent's id.", max_length=512)] = ""
    type: Annotated[str, Spec("An agent type.", max_length=1000)] = ""
    tags: Annotated[dict[str, str], Spec("The agent must have all of these.", max_length=20)] = field(
        default_factory=dict
    )
    starts: Annotated[str | None, Spec("A time in the future. By default, now.", max_length=100)] = None


@dataclass(kw_only=True)
class PostSilenceEnd(ApiRequest[SilenceJson]):
    route = "POST /v1/silences/end"
    sent_as = "json"
    refuses_unknown_fields = True
    id: Annotated[str, Spec(max_length=100)]
    author: Author = ""


class SilencesAnswer(TypedDict):
    silences: list[SilenceJson]


@dataclass(kw_only=True)
class GetSilences(ApiRequest[SilencesAnswer]):
    route = "GET /v1/silences"
    ended: Annotated[bool, Spec("Also those that are over.")] = False
    limit: Annotated[int, Spec(ge=1, le=10_000)] = 1000
