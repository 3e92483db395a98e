"""The access log."""

import json
from datetime import datetime
from typing import Any

from statelog.history.arguments import Time, time_text
from statelog.http import Http
from statelog_schemas.api import access as api


class AccessMethods:
    """These need an admin of the whole fleet."""

    _http: Http

    def access(
        self,
        agent_id: str | None = None,
        *,
        principal: str | None = None,
        action: api.AccessAction | None = None,
        outcome: api.AccessOutcome | None = None,
        since: Time | None = None,
        until: Time | None = None,
        limit: int = 1000,
    ) -> list[dict[str, Any]]:
        """The latest rows of the view `access`, oldest first, with each `detail` as a dict."""
        request = api.GetAccess(
            agent=agent_id,
            principal=principal,
            action=action,
            outcome=outcome,
            since=time_text(since),
            until=time_text(until),
            limit=limit,
        )
        return [
            {**row, "time": datetime.fromisoformat(row["time"]), "detail": json.loads(row["detail"])}
            for row in reversed(self._http.ask(request)["rows"])
        ]

    def write_off_access(self, *, reason: str) -> int:
        """Accept the damage that verify() finds in the access log, as after a restore of ClickHouse.

        It is then a notice for good, and no longer a problem. Returns how many chains were damaged.
        """
        return self._http.ask(api.PostAccessWriteOff(reason=reason))["chains"]
