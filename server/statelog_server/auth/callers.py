"""A caller is whoever sent a request. Its roles decide which routes answer."""

from dataclasses import dataclass

from statelog_schemas.api.tokens import Role as Role
from statelog_schemas.errors import NotAllowed
from statelog_schemas.teams import WHOLE_FLEET, Team

# The principal of a request without a token, on a server that needs none.
ANONYMOUS = "anonymous"


@dataclass(frozen=True)
class Caller:
    roles: frozenset[Role]
    # The principal: a token's name, or a person's as a trusted proxy gives it.
    name: str = ""
    team: Team = WHOLE_FLEET
    # When its token or its role runs out, if ever.
    ends_us: int | None = None
    # For a caller without roles: why, if there is more to say than that the token is wrong.
    refusal: str = ""

    @property
    def runs_the_server(self) -> bool:
        return "admin" in self.roles and not self.team.is_limited

    def author(self, said: str = "") -> str:
        """Whom to record as having done something. `said` is the name that the request itself gives.

        Nobody has checked that name, so it stands beside the principal: "pager (says kim)". Only where
        there is no principal, on a server without tokens, does it stand alone.
        """
        said = said.strip()
        if self.name in ("", ANONYMOUS):
            return said or ANONYMOUS
        return self.name if said in ("", self.name.rpartition(":")[2]) else f"{self.name} (says {said})"


@dataclass(frozen=True)
class Access:
    """Who may call a route: an admin, and whoever has one of the roles."""

    roles: tuple[Role, ...]
    public: bool = False

    def admits(self, caller: Caller) -> bool:
        return self.public or not caller.roles.isdisjoint({*self.roles, "admin"})

    def check(self, caller: Caller) -> None:
        if self.admits(caller):
            return
        if not caller.roles:
            wrong = "The token is missing or wrong. Pass one with --token or token=."
            raise NotAllowed(caller.refusal or wrong, known=False)
        raise NotAllowed(f"This needs a token with the {self.roles[0]} role.", known=True)


PUBLIC = Access((), public=True)
READ = Access(("read", "operate"))
OPERATE = Access(("operate",))
WRITE = Access(("write",))
ADMIN = Access(("admin",))
# An agent must read its own records to resume, so a writer may read those of an agent whose id it knows.
RESUME = Access(("read", "write", "operate"))
