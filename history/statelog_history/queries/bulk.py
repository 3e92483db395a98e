"""Long lists as parameters of a query. ClickHouse parses one JSON string far faster than many literals."""

from collections.abc import Iterable
from typing import Any

from statelog_schemas.state import jsontext


def packed(**lists: Iterable[Any]) -> dict[str, str]:
    """Parameters for the SQL below. Items are JSON values, or plain tuples of them."""
    return {name: jsontext.dumps(list(items)) for name, items in lists.items()}


def array(name: str, item_type: str) -> str:
    return f"JSONExtract(%({name})s, 'Array({item_type})')"


def rows(name: str, item_type: str) -> str:
    """A subquery with the one column `item`."""
    return f"(SELECT arrayJoin({array(name, item_type)}) AS item)"


# For IN: the ids in the parameter `agents`.
AGENTS = rows("agents", "String")


def version_of(name: str, agent: str = "agent_id", otherwise: str = "toInt64(-1)") -> str:
    """The item of the parameter `name` that is at an agent's place in the parameter `agents`."""
    return f"transform({agent}, {array('agents', 'String')}, {array(name, 'Int64')}, {otherwise})"
