"""The grants, kept in the store so that all servers share them, and in memory so that no check is a query.

An admin sees and changes only the grants whose teams lie within its own.
"""

import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from statelog_schemas.api.tokens import Role
from statelog_schemas.errors import Conflict, InvalidInput, LimitExceeded, NotAllowed, NotFound, Unavailable
from statelog_schemas.teams import Team
from statelog_schemas.times import now_us
from statelog_server.auth.callers import Caller
from statelog_server.auth.grants import (
    NO_END_US,
    Grant,
    checked_name,
    digest_of,
    has_secret,
    lies_within,
    new_secret,
)
from statelog_sinks.clickhouse.engine import Engine

# How often a server looks for the changes that other servers have made.
POLL_SECONDS = 1.0
ACTIVE_GRANTS_MAX = 10_000

_PLAIN = ("id", "name", "digest", "role", "created_us", "created_by", "ends_us", "revoked_by", "closes")
_COLUMNS = (*_PLAIN, "types", "tags")


class GrantBook:
    """Thread-safe. Looking a grant up takes no lock, so it goes on while ClickHouse does not answer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.RLock()
        self._fingerprint: list[list[Any]] = []
        self._by_id: dict[str, Grant] = {}
        self._by_digest: dict[str, Grant] = {}
        self._by_name: dict[str, list[Grant]] = {}
        # Whether any grant has ever closed the server. It never turns false again.
        self.closed = False
        self.refresh()

    def with_secret(self, secret: str) -> Grant | None:
        return self._by_digest.get(digest_of(secret))

    def named(self, name: str) -> Sequence[Grant]:
        """Oldest first, ended or not."""
        return self._by_name.get(name, ())

    def all(self) -> list[Grant]:
        return list(self._by_id.values())

    def refresh(self) -> None:
        with self._lock:
            fingerprint = self._engine.rows("SELECT count(), sum(cityHash64(id, ends_us)) FROM grant_log")
            if fingerprint != self._fingerprint:
                rows = self._engine.dicts(f"SELECT {', '.join(_COLUMNS)} FROM grant_log FINAL")
                self._hold([_grant_of(row) for row in rows])
                self._fingerprint = fingerprint

    def poll(self) -> None:
        with suppress(Unavailable):  # The pipeline reports an outage.
            self.refresh()

    def seen_by(self, admin: Caller) -> list[Grant]:
        self.refresh()
        return [grant for grant in self.all() if lies_within(grant.team, admin.team)]

    def create(
        self, admin: Caller, name: str, role: Role, team: Team, ends_us: int, *, closes: bool
    ) -> tuple[Grant, str | None]:
        """The new grant, and its secret if it is a token."""
        name = checked_name(name)
        if not lies_within(team, admin.team):
            raise NotAllowed(
                "You may grant only what lies within your own team. Repeat your own limits, which "
                "`statelog whoami` shows, with --type and --tag, or narrow them.",
                known=True,
            )
        with self._lock:
            self.refresh()
            now = now_us()
            # Records and the access log name a token for good, so another team never gets its name.
            if has_secret(name) and not all(lies_within(each.team, admin.team) for each in self.named(name)):
                raise Conflict(f"The name {name!r} is taken. Choose another.")
            active = [each for each in self.named(name) if each.is_active(now)]
            if active and has_secret(name):
                raise Conflict(f"There is a token named {name!r} already. Rotate it, or revoke it first.")
            if any((each.role, each.team) == (role, team) for each in active):
                raise Conflict(f"{name} has that role in that team already.")
            grant, secret = self._new(admin, name, role, team, ends_us, closes)
            self._write([grant])
            return grant, secret

    def rotate(
        self, admin: Caller, name: str, grace_us: int, ends_us: int | None, *, closes: bool
    ) -> tuple[Grant, str | None]:
        """A new secret with the same name, role and team. The earlier ones end after the grace."""
        if not has_secret(name):
            raise InvalidInput("Only a token has a secret to rotate.")
        with self._lock:
            old, now = self._active(admin, name), now_us()
            last = old[-1]
            if ends_us is None:
                ends_us = min(NO_END_US, now + last.ends_us - last.created_us)
                ends_us = NO_END_US if last.ends_us == NO_END_US else ends_us
            grant, secret = self._new(admin, last.name, last.role, last.team, ends_us, closes)
            revoked_by, cut_us = "" if grace_us else admin.author(), grant.created_us + grace_us
            cut = [each for each in old if cut_us < each.ends_us]
            self._write([grant, *(replace(it, ends_us=cut_us, revoked_by=revoked_by) for it in cut)])
            return grant, secret

    def revoke(self, admin: Caller, name: str) -> list[Grant]:
        """End all of the name's grants that the admin can see."""
        with self._lock:
            ended = [
                replace(each, ends_us=min(now_us(), each.ends_us - 1), revoked_by=admin.author())
                for each in self._active(admin, name)
            ]
            self._write(ended)
            return ended

    def _active(self, admin: Caller, name: str) -> list[Grant]:
        if name.startswith("flag:"):
            raise InvalidInput("That token was given as a flag. Start the server without it.")
        name, now = checked_name(name), now_us()
        if found := [each for each in self.seen_by(admin) if each.name == name and each.is_active(now)]:
            return found
        raise NotFound(f"Nothing named {name!r} is active. `statelog token list` shows what is.")

    def _new(
        self, admin: Caller, name: str, role: Role, team: Team, ends_us: int, closes: bool
    ) -> tuple[Grant, str | None]:
        now = now_us()
        if sum(each.is_active(now) for each in self.all()) >= ACTIVE_GRANTS_MAX:
            raise LimitExceeded(f"{ACTIVE_GRANTS_MAX:,} tokens are active already. Revoke some first.")
        secret = new_secret() if has_secret(name) else None
        grant = Grant(
            id=secrets.token_hex(6),
            name=name,
            digest=digest_of(secret) if secret else "",
            role=role,
            team=team,
            created_us=now,
            created_by=admin.author(),
            ends_us=ends_us,
        )
        return replace(grant, closes=closes or (grant.runs_the_server and bool(secret))), secret

    def _write(self, grants: Sequence[Grant]) -> None:
        self._engine.insert("grant_log", _COLUMNS, [_row_of(grant) for grant in grants])
        self._hold(list((self._by_id | {grant.id: grant for grant in grants}).values()))

    def _hold(self, grants: Sequence[Grant]) -> None:
        """Take these for all that there are. What has ended stays so, even if the store goes back in time."""
        kept = [min(each, self._by_id.get(each.id, each), key=lambda it: it.ends_us) for each in grants]
        kept.sort(key=lambda each: each.created_us)
        by_name: dict[str, list[Grant]] = {}
        for grant in kept:
            by_name.setdefault(grant.name, []).append(grant)
        self.closed = self.closed or any(grant.closes for grant in kept)
        self._by_id, self._by_name = {grant.id: grant for grant in kept}, by_name
        self._by_digest = {grant.digest: grant for grant in kept if grant.digest}


def _row_of(grant: Grant) -> list[Any]:
    tags = [(name, value) for name, values in grant.team.tags for value in values]
    return [*(getattr(grant, name) for name in _PLAIN), grant.team.types, tags]


def _grant_of(row: dict[str, Any]) -> Grant:
    return Grant(**{name: row[name] for name in _PLAIN}, team=Team.of(row["types"], row["tags"]))
