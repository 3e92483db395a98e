"""Pausing, stopping and releasing agents."""

import getpass
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TypedDict, Unpack

from statelog.history.arguments import tag_pairs
from statelog.http import Http
from statelog_schemas.api import directives as api
from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import InvalidInput, StatelogError
from statelog_schemas.messages.rulings import DirectiveAction

# The agents of a family, type or tag get this long to ask, before those that have not count as idle.
HEARING_SECONDS = 1.0


class NotObeyed(StatelogError):
    """A directive was refused, or was not obeyed in time. `status` is its DirectiveStatus.

    The order was given all the same, and a pause or a stop still stands.
    """


class OrderOptions(TypedDict, total=False):
    # The whole family of the agent.
    family: bool
    # In the place of an agent: all that have this type, or this tag, as "name=value" or {"name": "value"}.
    type: str
    tag: str | Mapping[str, str]
    # Wait up to this many seconds until it is obeyed, or else raise NotObeyed.
    wait: float | None
    # Who you are, where a token is shared. By default that is the user who runs the program.
    by: str | None
    # The same order under the same key is given only once, so it can be tried again after a timeout.
    idempotency_key: str


class DirectiveMethods:
    """An order is durable when its method returns. It binds agents that call guard(), as adapters do."""

    _http: Http

    def pause(self, agent: str = "", *, reason: str, **options: Unpack[OrderOptions]) -> api.GivenDirective:
        """Have agents wait at their next guard, until they are released."""
        return self._order("pause", agent, reason, None, **options)

    def stop(self, agent: str = "", *, reason: str, **options: Unpack[OrderOptions]) -> api.GivenDirective:
        """Have each guard of these agents raise Stopped, until they are released."""
        return self._order("stop", agent, reason, None, **options)

    def release(
        self,
        agent: str = "",
        *,
        reason: str = "",
        rollback_to: int | None = None,
        **options: Unpack[OrderOptions],
    ) -> api.GivenDirective:
        """Lift the holds on a target. The answer's `still_held_by` has any that remain on its agents.

        With `rollback_to`, the agent first restores its state of that version, whether or not it is held.
        What it has done in the world is not undone. A plain release raises Conflict if nothing is held.
        """
        return self._order("release", agent, reason, rollback_to, **options)

    def directives(
        self,
        agent: str = "",
        *,
        type: str = "",
        tag: str | Mapping[str, str] = "",
        ended: bool = False,
        limit: int = 1000,
    ) -> list[api.DirectiveStatus]:
        """The standing directives with their status, the latest first. With `ended`, also past ones."""
        request = api.GetDirectives(agent=agent, type=type, tag=_pair(tag), ended=ended, limit=limit)
        return self._http.ask(request)["directives"]

    def directive(self, directive_id: str, *, agents_limit: int = 1000) -> api.DirectiveStatus:
        if not directive_id:
            raise InvalidInput("Give the id of a directive.")
        return self._http.ask(api.GetDirectives(id=directive_id, agents_limit=agents_limit))["directives"][0]

    def held_agents(self, *, limit: int = 100_000) -> list[api.HeldAgent]:
        """The agents that are paused or stopped, each with the directive that prevails."""
        return self._http.ask(api.GetHeldAgents(limit=limit))["agents"]

    def wait_until_obeyed(self, directive_id: str, seconds: float) -> api.DirectiveStatus:
        """Raises NotObeyed. For a family, type or tag, it waits only for the agents that are active."""
        began, backoff = time.monotonic(), Backoff(0.05, 0.5)
        while True:
            status, waited = self.directive(directive_id), time.monotonic() - began
            is_wide = status["target_kind"] != "agent"
            lagging = status["counts"].keys() - {"obeyed", "ended", *(["idle"] if is_wide else [])}
            if not lagging and not (is_wide and waited < min(seconds, HEARING_SECONDS)):
                return status
            if "refused" in lagging or waited >= seconds:
                raise NotObeyed(_not_obeyed(status, seconds), status=status)
            time.sleep(min(backoff.after_failure(), seconds - waited))

    def _order(
        self,
        action: DirectiveAction,
        agent: str,
        reason: str,
        rollback_to: int | None,
        *,
        family: bool = False,
        type: str = "",
        tag: str | Mapping[str, str] = "",
        wait: float | None = None,
        by: str | None = None,
        idempotency_key: str = "",
    ) -> api.GivenDirective:
        if wait is not None and (isinstance(wait, bool) or not (isinstance(wait, int | float) and wait >= 0)):
            raise InvalidInput(f"`wait` is a number of seconds from 0 up, not {wait!r}.")
        if not isinstance(agent, str | None):
            raise InvalidInput(f"An order takes an agent's id, not {agent.__class__.__name__}.")
        with suppress(KeyError, OSError):  # A user without a name is known by the token alone.
            by = by or getpass.getuser()
        request = api.PostDirective(
            action=action,
            agent="" if agent is None else agent,
            family=family,
            type=type,
            tag=_pair(tag),
            reason=reason,
            author=by or "",
            rollback_to=rollback_to,
            idempotency_key=idempotency_key,
        )
        given = self._http.ask(request)
        # An agent that is still held has nothing to do about a plain release.
        if wait and (rollback_to is not None or not given["still_held_by"]):
            self.wait_until_obeyed(given["id"], wait)
        return given


def _pair(tag: str | Mapping[str, str]) -> str:
    if isinstance(tag, str):
        return tag
    if not isinstance(tag, Mapping) or len(tag) != 1:
        raise InvalidInput('A directive is for one tag, as "name=value" or {"name": "value"}.')
    return tag_pairs(tag)[0]


def _not_obeyed(status: api.DirectiveStatus, seconds: float) -> str:
    first = next(each for each in status["agents"] if each["status"] not in ("obeyed", "ended"))
    if first["status"] == "refused":
        return (
            f"Agent {first['agent']!r} has refused, so nothing has changed: {first['detail']} "
            "If it was paused or stopped, it still is. A release without a rollback lets it go on."
        )
    why = {
        "heard": "has heard, and has not reached a guard",
        "not_listening": "goes on writing, and does not listen. Does it call guard()?",
        "not_started": "has not started",
    }.get(first["status"], "is idle, or its process is gone")
    return (
        f"The {status['action']} was given, and has not been obeyed within {seconds:g} s. "
        f"Agent {first['agent']!r} {why}{'' if why.endswith('?') else '.'}"
    )
