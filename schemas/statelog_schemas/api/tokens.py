"""Named tokens, the roles of people who sign in through a proxy, and who the caller is."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from typing_extensions import TypedDict

from statelog_schemas.api.request import ApiRequest, Spec

Role = Literal["write", "read", "operate", "admin"]

NEVER = "never"
EXPIRES_DEFAULT = "90d"
GRACE_DEFAULT = "1h"

Name = Annotated[str, Spec("A token's name, person:NAME or group:NAME.", min_length=1, max_length=300)]
LimitText = Annotated[str, Spec(min_length=1, max_length=1000)]


class TokenJson(TypedDict):
    """`expires` is when it stops or stopped working, or null for never. It never holds a secret."""

    id: str
    name: str
    role: Role
    types: list[str]
    tags: dict[str, list[str]]
    status: Literal["active", "expired", "revoked"]
    created: str
    created_by: str
    expires: str | None
    revoked_by: str


class NewToken(TokenJson):
    """`token` is the secret, which is shown this once. A person or a group has none.

    `notes` tell what the change means for the server, such as that it is still open to all.
    """

    token: str | None
    notes: list[str]


class TokensAnswer(TypedDict):
    tokens: list[TokenJson]
    notes: list[str]


@dataclass(kw_only=True)
class PostToken(ApiRequest[NewToken]):
    route = "POST /v1/tokens"
    sent_as = "json"
    refuses_unknown_fields = True
    name: Name
    role: Role
    types: Annotated[list[LimitText], Spec("Only agents of one of these types.", max_length=100)] = field(
        default_factory=list
    )
    tags: Annotated[
        list[LimitText],
        Spec("NAME=VALUE. For each name, an agent must have one of its values.", max_length=100),
    ] = field(default_factory=list)
    expires: Annotated[str, Spec("A duration such as 30d, a time, or `never`.", max_length=100)] = (
        EXPIRES_DEFAULT
    )


@dataclass(kw_only=True)
class PostTokenRotation(ApiRequest[NewToken]):
    route = "POST /v1/tokens/rotate"
    sent_as = "json"
    refuses_unknown_fields = True
    name: Name
    grace: Annotated[str, Spec("How long the old secret still works.", max_length=100)] = GRACE_DEFAULT
    expires: Annotated[
        str | None, Spec("By default, the new secret lasts as long as the old one was to.", max_length=100)
    ] = None


@dataclass(kw_only=True)
class PostTokenRevocation(ApiRequest[TokensAnswer]):
    route = "POST /v1/tokens/revoke"
    sent_as = "json"
    refuses_unknown_fields = True
    name: Name


@dataclass(kw_only=True)
class GetTokens(ApiRequest[TokensAnswer]):
    route = "GET /v1/tokens"
    ended: Annotated[bool, Spec("Also those that have expired or were revoked.")] = False


class WhoamiAnswer(TypedDict):
    """`name` is the principal. `open` is true if the server needs no token."""

    name: str
    roles: list[Role]
    types: list[str]
    tags: dict[str, list[str]]
    expires: str | None
    open: bool


@dataclass(kw_only=True)
class GetWhoami(ApiRequest[WhoamiAnswer]):
    route = "GET /v1/whoami"
