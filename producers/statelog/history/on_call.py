"""Acknowledging alerts, and silencing them."""

import getpass
from collections.abc import Iterable, Mapping

from statelog.history.arguments import Time, time_text
from statelog.history.results import StoredAlert
from statelog.http import Http
from statelog_schemas.api import on_call as api


class OnCallMethods:
    """The author is the token's name, with `by` beside it: by default, the user who runs the program."""

    _http: Http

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

    def silence(
        self,
        duration: str,
        *,
        reason: str,
        rule: str = "",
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
