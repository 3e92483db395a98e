"""A caller is whoever presented a token. The token's roles decide which routes answer."""

import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from statelog_schemas.errors import NotAllowed
from statelog_schemas.teams import WHOLE_FLEET, Team

Role = Literal["write", "read", "operate", "admin"]


@dataclass(frozen=True)
class Caller:
    roles: frozenset[Role]
    # The principal: a token's name, or a person's as a trusted proxy gives it.
    name: str = ""
    team: Team = WHOLE_FLEET


@dataclass(frozen=True)
class Access:
    """Who may call a route: an admin, and whoever has one of the roles."""

    roles: tuple[Role, ...]
    public: bool = False

    def check(self, caller: Caller) -> None:
        if self.public or not caller.roles.isdisjoint({*self.roles, "admin"}):
            return
        if not caller.roles:
            raise NotAllowed("The token is missing or wrong. Pass one with --token or token=.", known=False)
        raise NotAllowed(f"This needs a token with the {self.roles[0]} role.", known=True)


PUBLIC = Access((), public=True)
READ = Access(("read", "operate"))
OPERATE = Access(("operate",))
WRITE = Access(("write",))
ADMIN = Access(("admin",))
# An agent must read its own records to resume, so a writer may read those of an agent whose id it knows.
RESUME = Access(("read", "write", "operate"))


def identify(tokens: Sequence[tuple[Role, str]], presented: str) -> Caller:
    """An unknown token has no roles. A server without tokens listens only on loopback, and trusts all."""
    if not tokens:
        return Caller(frozenset({"admin"}))
    secret = presented.encode()
    return Caller(frozenset(role for role, token in tokens if hmac.compare_digest(secret, token.encode())))
