"""A grant gives a role in a team to a named token, a person or a group. No I/O."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from statelog_schemas.api.tokens import NEVER, Role, TokenJson
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.principals import DIRECT, SERVER
from statelog_schemas.teams import Team
from statelog_schemas.times import format_us, parse_duration, parse_time, refuse_unclear_period
from statelog_server.auth.callers import ANONYMOUS, Caller

# Every secret begins so, for the sake of secret scanners.
SECRET_PREFIX = "slt_"
PERSON, GROUP = "person:", "group:"
NO_END_US = 2**63 - 1
YEARS_MAX = 100
WARNING_US = parse_duration("7d")

# Without a colon, no token can have the name of a person, of a flag's token or of a writer to Kafka.
_TOKEN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,99}")
_RESERVED = (ANONYMOUS, DIRECT, SERVER)


@dataclass(frozen=True, kw_only=True)
class Grant:
    id: str
    # The principal. A token that is being rotated has two grants with one name.
    name: str
    # Of a token's secret. A person or a group has none.
    digest: str
    role: Role
    team: Team
    created_us: int
    created_by: str
    ends_us: int
    revoked_by: str = ""
    # Whether the server needs a token of every caller from now on, even after this grant has ended.
    closes: bool = False

    @property
    def runs_the_server(self) -> bool:
        return self.role == "admin" and not self.team.is_limited

    def is_active(self, now_us: int) -> bool:
        # A revocation does not wait for the clock of a server that is behind.
        return not self.revoked_by and now_us < self.ends_us

    def caller(self, name: str = "") -> Caller:
        ends_us = None if self.ends_us == NO_END_US else self.ends_us
        return Caller(frozenset({self.role}), name or self.name, self.team, ends_us)

    def shown(self, now_us: int) -> TokenJson:
        return {
            "id": self.id,
            "name": self.name,
            "role": self.role,
            "types": list(self.team.types),
            "tags": {name: list(values) for name, values in self.team.tags},
            "status": "active" if self.is_active(now_us) else "revoked" if self.revoked_by else "expired",
            "created": format_us(self.created_us),
            "created_by": self.created_by,
            "expires": None if self.ends_us == NO_END_US else format_us(self.ends_us),
            "revoked_by": self.revoked_by,
        }


def new_secret() -> str:
    return SECRET_PREFIX + secrets.token_hex(24)


def digest_of(secret: str) -> str:
    """A secret has 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode()).hexdigest()


def has_secret(name: str) -> bool:
    return not name.startswith((PERSON, GROUP))


def checked_name(name: str) -> str:
    """The name as it is kept. Those of people and groups are compared without regard to case."""
    if not has_secret(name):
        kind, _, rest = name.partition(":")
        if not rest.strip() or not rest.isprintable() or (kind + ":" == GROUP and "," in rest):
            raise InvalidInput(f"After {kind}: write the name as the proxy sends it, on one line.")
        return f"{kind}:{folded(rest)}"
    if name.startswith(SECRET_PREFIX):
        raise InvalidInput("That looks like a token's secret. Give its name, which `statelog whoami` shows.")
    if not _TOKEN_NAME.fullmatch(name):
        raise InvalidInput(
            "A token's name has up to 100 letters, digits, dots, dashes, underscores and @ signs, and begins "
            "with a letter or a digit. For someone who signs in by a proxy, write person:NAME or group:NAME."
        )
    if name.lower() in _RESERVED:
        raise InvalidInput(f"statelog uses the name {name!r} itself. Choose another.")
    return name


def folded(name: str) -> str:
    """Only ASCII letters lose their case, or the Kelvin sign would make someone else into kim."""
    return name.strip().encode().lower().decode()


def end_of(expires: str, now_us: int) -> int:
    """When a grant ends that `expires` after a duration, at a time, or never."""
    if expires.strip().lower() == NEVER:
        return NO_END_US
    refuse_unclear_period(expires, "an expiry")
    try:
        ends_us = now_us + parse_duration(expires)
    except InvalidInput:
        try:
            ends_us = parse_time(expires, now_us)
        except InvalidInput:
            raise InvalidInput(
                f"{expires[:80]!r} is no expiry. Write a duration such as 30d, a date such as 2030-01-31, "
                "or `never`."
            ) from None
    if not now_us < ends_us <= now_us + YEARS_MAX * parse_duration("366d"):
        raise InvalidInput(f"An expiry lies in the future, and within {YEARS_MAX} years. Or write `never`.")
    return ends_us


def expiring(grants: Iterable[Grant], now_us: int) -> list[Grant]:
    """The grants that end within a week, and have no successor. One for a short while is meant to end."""
    active = sorted((each for each in grants if each.is_active(now_us)), key=lambda each: each.created_us)
    latest = {(each.name, each.role, each.team): each for each in active}
    return [
        each
        for each in latest.values()
        if each.ends_us - now_us < WARNING_US and each.ends_us - each.created_us > 2 * WARNING_US
    ]


def lies_within(team: Team, wider: Team) -> bool:
    """Whether each agent that `team` could ever cover is covered by `wider` too."""
    if wider.types and not (team.types and set(team.types) <= set(wider.types)):
        return False
    tags = dict(team.tags)
    return all(name in tags and set(tags[name]) <= set(values) for name, values in wider.tags)
