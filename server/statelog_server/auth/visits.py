"""What the access log says of a request: its action, its target, its detail, and what counts as a repeat.

A new route needs nothing here. It is a read, or an order if it is a POST for operators or admins.
Its target is the first of TARGET_FIELDS that the request has.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from statelog_history.access.audit import TOKEN_ACTION
from statelog_history.access.chain import AccessRow
from statelog_schemas.api.access import AccessAction
from statelog_schemas.record.masking import Patterns
from statelog_schemas.record.masking.stretches import merged, replaced
from statelog_schemas.times import now_us
from statelog_server.auth.access_log import Visit
from statelog_server.auth.callers import ADMIN, OPERATE, RESUME, WRITE, Access, Caller
from statelog_server.auth.grants import SECRET_PREFIX

TARGET_FIELDS = ("agent", "agents", "name", "resource", "id", "alerts", "tag", "type", "rule")
# As long as the longest SQL that runs, so that padding hides nothing.
TEXT_CHARACTERS_MAX = 64 * 1024
# JSON spells a character with up to six.
DETAIL_CHARACTERS_MAX = 7 * TEXT_CHARACTERS_MAX
ITEMS_MAX = 1000

_ERASE = "POST /v1/erase"
_SEARCH = "POST /v1/search"
_WRITE_OFF = "POST /v1/access/write-off"
_ACTIONS: dict[str, AccessAction] = {
    "POST /v1/sql": "query",
    _SEARCH: "query",
    "GET /v1/export": "export",
    _ERASE: "erase",
    "POST /v1/expire": "erase",
}
# Agents and monitors call these all the time, and they show no agent's content.
_ROUTINE = {
    "POST /v1/sync", "POST /v1/heads", "POST /v1/records/compare", "GET /v1/whoami", "GET /v1/status",
    "GET /metrics",
}  # fmt: skip
# A read of the same thing at another moment or page is a repeat. So is one that differs only in numbers.
_MOVING_FIELDS = {"cursor", "since", "until", "at", "after", "start", "end"}
# Ids and authors are never masked, so that the log can be searched for them.
_NAMING_FIELDS = {"agents", "other", "member", "author"}
_SECRET = re.compile(SECRET_PREFIX + "[0-9a-f]{16,}")


def action_of(route: str, access: Access) -> AccessAction:
    if access == WRITE:
        return "write"
    if route.startswith("POST /v1/tokens"):
        return TOKEN_ACTION
    return _ACTIONS.get(route, "order" if access in (OPERATE, ADMIN) and route[:4] != "GET " else "read")


def is_change(action: AccessAction) -> bool:
    return action in ("erase", "order", TOKEN_ACTION)


def is_logged(route: str, access: Access, status: int) -> bool:
    """A refusal always is. A delivery is not, since its records name their principal."""
    if status in (401, 403):
        return True
    # An agent that begins asks for its past, and has none.
    return not (access == WRITE or route in _ROUTINE or (access == RESUME and status == 404))


def visit_of(
    route: str,
    access: Access,
    caller: Caller,
    address: str,
    fields: Mapping[str, Any],
    status: int,
    stand_in: Callable[[str], str],
    patterns: Patterns | None = None,
) -> Visit:
    """`fields` are those that the request set. `stand_in` gives an agent's. `patterns` are the server's."""
    action = action_of(route, access)
    if route == _ERASE:
        fields = _without_the_erased(fields, stand_in)
    elif route == _SEARCH:
        # People search for a person after the erasure too, and nothing would take that out again.
        # A cursor holds an agent's id, in a form that an erasure would not know.
        fields = {name: value for name, value in fields.items() if name not in ("text", "cursor")}
    elif action == "order" and route != _WRITE_OFF:
        # A reason may be about a person. It is kept with the order itself, where an erasure finds it.
        fields = {name: value for name, value in fields.items() if name != "reason"}
    elif action == "write":  # Its other fields are the agent's content.
        fields = {name: fields[name] for name in fields.keys() & {"agent"}}
    named = {name: _bounded(value) for name, value in fields.items() if _is_telling(value)}
    target, is_name = _take_target(named)
    if patterns:
        named = {name: it if name in _NAMING_FIELDS else _masked(it, patterns) for name, it in named.items()}
    detail = json.dumps(named, ensure_ascii=False, separators=(",", ":"), default=str)
    if len(detail) > DETAIL_CHARACTERS_MAX:
        detail = json.dumps({"cut short": detail[:DETAIL_CHARACTERS_MAX]}, ensure_ascii=False)
    row = AccessRow(now_us(), caller.name, address, action, route, status, 1, target, detail)
    is_name = action == TOKEN_ACTION or (is_name and 0 < status < 400)
    if status not in (401, 403) and action not in ("read", "query"):
        return Visit(row, is_name)
    lasting = {
        name: it for name, it in named.items() if name not in _MOVING_FIELDS and not isinstance(it, int)
    }
    key = repr((caller.name, address, route, status, target, lasting))
    return Visit(row, is_name, hashlib.sha256(key.encode()).digest())


def _without_the_erased(fields: Mapping[str, Any], stand_in: Callable[[str], str]) -> dict[str, Any]:
    """What an erasure looks for is never logged. Whom it is for is only in a dry run that looks for
    nothing, since an id or a tag may be that very text.
    """
    agents, tags = fields.get("agents") or [], fields.get("tags") or {}
    dry_run = {"dry_run": True} if fields.get("dry_run") else {}
    if dry_run and not fields.get("look_for"):
        return {"agents": agents, "tags": tags} | dry_run
    hidden = [*map(stand_in, agents[:ITEMS_MAX])]
    return {"agents": hidden, "ids": len(agents), "tag_names": list(tags)} | dry_run


def _is_telling(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str | list | dict) and len(value) > 0)


def _take_target(named: dict[str, Any]) -> tuple[str, bool]:
    """Also whether it is an agent's id. A list of several stays in the detail."""
    for name in TARGET_FIELDS:
        value = named.get(name)
        if isinstance(value, list) and len(value) == 1:
            [value] = value
        if isinstance(value, str):
            del named[name]
            is_plain = name in ("agent", "agents", "name")
            return value if is_plain else f"{name.removesuffix('s')} {value}", name in ("agent", "agents")
    return "", False


def _masked(value: Any, patterns: Patterns) -> Any:
    """Only patterns apply. What follows `password="` or a key's BEGIN line could be a query that hides."""
    if isinstance(value, str):
        found = [each for each in patterns.find(value) if not value.startswith("-----BEGIN", each.start)]
        return replaced(value, merged(value, found))
    if isinstance(value, list):
        return [_masked(each, patterns) for each in value]
    if isinstance(value, dict):
        return {name: _masked(each, patterns) for name, each in value.items()}
    return value


def _bounded(value: Any) -> Any:
    if isinstance(value, str):
        text = value[:TEXT_CHARACTERS_MAX].encode(errors="replace").decode()
        return _SECRET.sub("[a token]", text)
    if isinstance(value, list):
        more = [f"and {len(value) - ITEMS_MAX:,} more"] if len(value) > ITEMS_MAX else []
        return [*map(_bounded, value[:ITEMS_MAX]), *more]
    if isinstance(value, dict):
        return {_bounded(name): _bounded(each) for name, each in list(value.items())[:ITEMS_MAX]}
    return value
