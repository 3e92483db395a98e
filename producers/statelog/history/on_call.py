"""Sorting through alerts, acknowledging them, and silencing them."""

import getpass
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from statelog.history.arguments import Time, tag_pairs, time_text
from statelog.history.results import StoredAlert
from statelog.http import Http
from statelog_schemas.api import on_call as api
from statelog_schemas.api.alerts import AlertGroupsAnswer, GetAlertGroups, GetRules, RulesAnswer


class AlertFilters(TypedDict, total=False):
    """The alerts that fit all that is given."""

    rule: str | None
    status: str | None
    type: str | None
    tags: Mapping[str, str] | None
    # The label `severity`.
    severity: str | None
    # Whether it is acknowledged or silenced.
    handled: bool | None
    # Looked for in rules, agents, types, summaries and tags, in any case.
    search: str | None
    # When it began.
    since: Time | None
    until: Time | None
    # Leaves out those that had resolved before this time.
    open_since: Time | None


def alert_fields(filters: Mapping[str, Any]) -> dict[str, Any]:
    """AlertFilters as the fields of a request."""
    if unknown := filters.keys() - AlertFilters.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    names = {"type": "agent_type", "tags": "tag"}
    return {
        names.get(name, name): tag_pairs(value) if name == "tags" else time_text(value)
        for name, value in filters.items()
        if value is not None
    }


class OnCallMethods:
    """The author is the token's name, with `by` beside it: by default, the user who runs the program."""

    _http: Http

    def alert_groups(self, agent_id: str | None = None, **filters: Unpack[AlertFilters]) -> AlertGroupsAnswer:
        """The alerts that fit, counted by rule, with those that most need a person first."""
        return self._http.ask(GetAlertGroups(**alert_fields(filters), agent=agent_id))

    def rules(self) -> RulesAnswer:
        """The rules in force. `error` is the mistake that keeps a changed file from taking their place."""
        return self._http.ask(GetRules())

    def acknowledge(
        self,
        alerts: StoredAlert | str | Iterable[StoredAlert | str],
        *,
        reason: str,
        by: str | None = None,
        withdraw: bool = False,
    ) -> int:
        """Say that somebody is dealing with these alerts, or take that back. Returns how many they are."""
        listed = [alerts] if isinstance(alerts, StoredAlert | str) else alerts
        ids = [each.id if isinstance(each, StoredAlert) else each for each in listed]
        author, count = _author(by), 0
        for first in range(0, len(ids), api.ALERTS_AT_ONCE_MAX):
            some = ids[first : first + api.ALERTS_AT_ONCE_MAX]
            request = api.PostAcknowledgement(alerts=some, author=author, reason=reason, withdraw=withdraw)
            count += self._http.ask(request)["alerts"]
        return count

    def acknowledge_matching(
        self,
        agent_id: str | None = None,
        *,
        reason: str,
        by: str | None = None,
        withdraw: bool = False,
        as_of: Time | None = None,
        **filters: Unpack[AlertFilters],
    ) -> int:
        """Acknowledge every alert that fits and that nobody has acknowledged yet. Returns how many they are.

        With the `as_of` of alert_groups(), it leaves alone the alerts that have come since you looked.
        """
        request = api.PostMatchingAcknowledgement(
            **alert_fields(filters),
            agent=agent_id,
            as_of=time_text(as_of),
            author=_author(by),
            reason=reason,
            withdraw=withdraw,
        )
        return self._http.ask(request)["alerts"]

    def silence(
        self,
        duration: str,
        *,
        reason: str,
        rule: str = "",
        agent: str = "",
        type: str = "",
        tags: Mapping[str, str] | None = None,
        starts: Time | None = None,
        by: str | None = None,
    ) -> api.SilenceJson:
        """Hold back the notifications of the alerts that fit all that is given, for a time such as "2h"."""
        request = api.PostSilence(
            duration=duration,
            author=_author(by),
            reason=reason,
            rule=rule,
            agent=agent,
            type=type,
            tags=dict(tags or {}),
            starts=time_text(starts),
        )
        return self._http.ask(request)

    def end_silence(self, silence_id: str, *, by: str | None = None) -> api.SilenceJson:
        return self._http.ask(api.PostSilenceEnd(id=silence_id, author=_author(by)))

    def silences(self, *, ended: bool = False) -> list[api.SilenceJson]:
        """Those in force or still to come. With `ended`, also those that are over."""
        return self._http.ask(api.GetSilences(ended=ended))["silences"]


def _author(given: str | None) -> str:
    try:
        return given or getpass.getuser()
    except (KeyError, OSError):
        return ""
