"""Tells who is calling, from what a request presents.

A server is open if it answers callers who have no token. That holds only on loopback, without token flags
or a proxy, and until it is closed. The first admin token for the whole fleet closes it, since whoever makes
that token holds the key. So does any grant that is made while the server is not open. Nothing opens it again.
"""

import hmac
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from statelog_history.integrity.files import write_text
from statelog_schemas.errors import SetupError
from statelog_schemas.times import format_us, now_us
from statelog_server.auth.callers import ANONYMOUS, Access, Caller, Role
from statelog_server.auth.grant_book import GrantBook
from statelog_server.auth.grants import GROUP, PERSON, SECRET_PREFIX, Grant, folded, lies_within

logger = logging.getLogger(__name__)

# A file in the data folder, so that the server stays closed even if its ClickHouse loses the grants.
CLOSED_MARK = "needs-tokens"

STILL_OPEN = (
    "This server is still open: whoever reaches its port without a token may do anything. "
    "To close it, make an admin token: statelog token create NAME --role admin"
)
NOW_CLOSED = (
    "From now on this server needs a token for every request, also after a restart. Keep this one. "
    "Agents without a write token keep their records in their journals until they have one."
)
NO_ADMIN = (
    "No admin of the whole fleet is left, and the server stays closed. "
    "To make another, start the server with --admin-token."
)

_ANYONE = Caller(frozenset({"admin"}), ANONYMOUS)
_UNKNOWN = Caller(frozenset())


class Credentials(NamedTuple):
    """What a request presents. A person and groups are here only if a trusted proxy has named them."""

    secret: str = ""
    person: str = ""
    groups: tuple[str, ...] = ()


class Doorkeeper:
    """`may_be_open` is false for a server beyond loopback or behind a proxy."""

    def __init__(
        self, book: GrantBook, flags: Sequence[tuple[Role, str]], data: Path, *, may_be_open: bool
    ) -> None:
        self.book = book
        self._flags = _named_flags(flags)
        self._mark = data / CLOSED_MARK
        self._marked = self._mark.exists()
        self._may_be_open = may_be_open and not flags
        self.note_closing()

    @property
    def is_open(self) -> bool:
        return self._may_be_open and not (self._marked or self.book.closed)

    def identify(self, presented: Credentials, access: Access) -> Caller:
        """It makes no query. A token counts before a person, and an unknown caller has no roles."""
        if presented.secret and (holder := self._holder(presented.secret)):
            return holder
        # A proxy may pass on a bearer token of its own, and an open server has always passed over any.
        if presented.person:
            return self._person(presented, access)
        return _ANYONE if self.is_open else _UNKNOWN

    def poll(self) -> None:
        self.book.poll()
        self.note_closing()

    def note_closing(self) -> None:
        if self.book.closed and not self._marked:
            write_text(self._mark, "While this file is here, the server answers nobody without a token.\n")
            self._marked = True

    def notes(self) -> list[str]:
        """What an admin should know about who can get in."""
        if self.is_open:
            return [STILL_OPEN] if self.book.all() else []
        now = now_us()
        has_admin = any("admin" in caller.roles for _, caller in self._flags) or any(
            grant.runs_the_server and grant.is_active(now) for grant in self.book.all()
        )
        return [] if has_admin or not (self._marked or self.book.all()) else [NO_ADMIN]

    def check_start(self, host: str) -> None:
        """Refuse to run a server that nobody could ever use."""
        if not (self._may_be_open or self._flags or self.book.all()):
            raise SetupError(
                f"Others can reach this server at {host}, so it needs tokens: give --write-token, "
                "--read-token or --admin-token. Or start it on loopback first, and run "
                "`statelog token create NAME --role admin`."
            )
        for note in self.notes():
            logger.warning("%s", note)

    def _holder(self, secret: str) -> Caller | None:
        presented = secret.encode()
        matches = [caller for token, caller in self._flags if hmac.compare_digest(presented, token)]
        if matches:
            return matches[0]
        if grant := self.book.with_secret(secret):
            return grant.caller() if grant.is_active(now_us()) else _ended(grant, self.book.named(grant.name))
        # One of ours that was mistyped must not gain every right on an open server.
        return _UNKNOWN if secret.startswith(SECRET_PREFIX) else None

    def _person(self, presented: Credentials, access: Access) -> Caller:
        """Teams do not add up. Of the grants that suffice for the route, the widest counts, or the oldest."""
        name, now = PERSON + folded(presented.person), now_us()
        names = [name, *(GROUP + folded(group) for group in presented.groups)]
        grants = [grant for each in names for grant in self.book.named(each) if grant.is_active(now)]
        if not grants:
            advice = f"An admin can give one with: statelog token create {name} --role read"
            return Caller(frozenset(), name, refusal=f"You are signed in, but have no role here. {advice}")
        usable = [grant for grant in grants if access.admits(grant.caller())] or grants
        teams = {grant.team for grant in usable}
        widest = [it for it in usable if not any(lies_within(it.team, each) for each in teams - {it.team})]
        chosen = min(widest, key=lambda grant: grant.created_us)
        roles = frozenset(grant.role for grant in grants if grant.team == chosen.team)
        return Caller(roles, name, chosen.team, chosen.caller().ends_us)


def _ended(grant: Grant, namesakes: Sequence[Grant]) -> Caller:
    name, end = repr(grant.name), format_us(grant.ends_us)
    # Only a rotation makes a token of a name whose earlier one has yet to end.
    is_rotated = any(grant.created_us < each.created_us <= grant.ends_us for each in namesakes)
    if is_rotated and namesakes[-1].is_active(now_us()):
        refusal = f"The token {name} was rotated, and this secret ended at {end}. Use its new one."
    else:
        fate = "was revoked" if grant.revoked_by else "expired"
        refusal = f"The token {name} {fate} at {end}. Ask an admin for a new one."
    return Caller(frozenset(), grant.name, refusal=refusal)


def _named_flags(flags: Sequence[tuple[Role, str]]) -> list[tuple[bytes, Caller]]:
    """The tokens of a role are flag:write, flag:write-2 and so on. One with two roles has its first name."""
    counts: Counter[Role] = Counter()
    names: dict[str, str] = {}
    for role, token in flags:
        counts[role] += 1
        names.setdefault(token, f"flag:{role}" + (f"-{counts[role]}" if counts[role] > 1 else ""))
    return [
        (token.encode(), Caller(frozenset(role for role, each in flags if each == token), name))
        for token, name in names.items()
    ]
