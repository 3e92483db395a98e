"""Pausing, stopping and releasing agents, and seeing whether they obey."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.guarding import WATCH_SECONDS_MAX
from statelog_schemas.api.request import ApiRequest, Spec
from statelog_schemas.limits import VERSION_MAX
from statelog_schemas.messages.rulings import DirectiveAction, DirectiveJson, Ruling

AgentId = Annotated[str, Spec(max_length=512)]
AgentType = Annotated[str, Spec(max_length=1000)]
TagPair = Annotated[str, Spec("A tag, as `name=value`.", max_length=2000)]

# "obeyed" and "refused" come from the log. "heard": a listener has asked, and the agent has not reached a
# guard since. "not_listening": it has written since the order, and nobody has asked. "idle": it has done
# neither. "not_started": it has no record.
Obedience = Literal["obeyed", "refused", "heard", "not_listening", "idle", "ended", "not_started"]


class AgentObedience(TypedDict):
    """What one agent has done about one directive."""

    agent: str
    type: str
    status: Obedience
    # The version at which it obeyed or refused.
    version: int | None
    # Why it refused, or which other directive it obeys in the place of this one.
    detail: str
    # Why it cannot go back to an earlier version, if it has said so.
    cannot_roll_back: str


class DirectiveStatus(DirectiveJson):
    # Whether it is a hold that no release has ended, or a release whose rollback is still to come.
    standing: bool
    # The release that has ended it.
    ended_by: str
    # How many of the agents that it binds have each status, and some of them, the most urgent first.
    counts: dict[Obedience, int]
    agents: list[AgentObedience]


class GivenDirective(DirectiveJson):
    # What its author should know, such as that no agent has this id yet.
    notes: list[str]
    # After a release, the holds that still bind some of its agents.
    still_held_by: list[DirectiveJson]


@dataclass(kw_only=True)
class PostDirective(ApiRequest[GivenDirective]):
    route = "POST /v1/directives"
    sent_as = "json"
    refuses_unknown_fields = True
    action: DirectiveAction
    agent: Annotated[AgentId, Spec("Give exactly one of `agent`, `type` and `tag`.")] = ""
    family: Annotated[bool, Spec("The whole family of `agent`.")] = False
    type: AgentType = ""
    tag: TagPair = ""
    reason: Annotated[str, Spec("Why. A release needs none.", max_length=2000)] = ""
    author: Annotated[str, Spec("Who you are, where a token is shared.", max_length=200)] = ""
    rollback_to: Annotated[
        int | None,
        Spec(
            "With the release of one agent: the version that it goes back to.",
            ge=0,
            le=VERSION_MAX,
            strict=True,
        ),
    ] = None
    idempotency_key: Annotated[
        str,
        Spec("The same order under the same key is given only once, so it can be retried.", max_length=200),
    ] = ""


class DirectivesAnswer(TypedDict):
    # The latest first.
    directives: list[DirectiveStatus]
    total: int


@dataclass(kw_only=True)
class GetDirectives(ApiRequest[DirectivesAnswer]):
    route = "GET /v1/directives"
    id: Annotated[str, Spec("Only this one, standing or not.", max_length=100)] = ""
    agent: Annotated[AgentId, Spec("Only those that bind this agent, with its status alone.")] = ""
    type: Annotated[AgentType, Spec("Only those given for this type.")] = ""
    tag: Annotated[TagPair, Spec("Only those given for this tag, as `name=value`.")] = ""
    ended: Annotated[bool, Spec("Also releases, and the holds that they have ended.")] = False
    limit: Annotated[int, Spec(ge=1, le=10_000)] = 100
    agents_limit: Annotated[int, Spec("How many agents to name for each.", ge=0, le=10_000)] = 20


class HeldAgent(AgentObedience):
    # The hold that prevails.
    directive: DirectiveJson


class HeldAgentsAnswer(TypedDict):
    agents: list[HeldAgent]
    total: int


@dataclass(kw_only=True)
class GetHeldAgents(ApiRequest[HeldAgentsAnswer]):
    route = "GET /v1/directives/agents"
    limit: Annotated[int, Spec(ge=1, le=100_000)] = 1000


class GuardAnswer(Ruling):
    # With a `rollback`, the state to restore. It is absent if that version can no longer be read.
    rollback_state: NotRequired[Any]


@dataclass(kw_only=True)
class PostGuard(ApiRequest[GuardAnswer]):
    route = "POST /v1/guard"
    sent_as = "json"
    refuses_unknown_fields = True
    agent: Annotated[AgentId, Spec(min_length=1)]
    type: Annotated[AgentType, Spec("What the log says of the agent counts too.")] = ""
    tags: dict[str, str] = field(default_factory=dict)
    family: Annotated[AgentId, Spec("The first agent of its family, if it was spawned.")] = ""
    wait_seconds: Annotated[
        float, Spec("How long to wait while it is paused.", ge=0, le=WATCH_SECONDS_MAX)
    ] = 0.0
