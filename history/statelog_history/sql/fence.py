"""Keeps a limited client's expressions away from other teams' rows. No I/O.

The store's filters decide which rows a query returns, but ClickHouse may work out an expression first: in
PREWHERE, in a join's condition, or on the dictionary of a LowCardinality column, which has the values of the
dropped rows too. `toInt64(intent)` would then quote another team's intent in its error. A table also takes
the filter of any other whose full name is its alias.

So each table in the client's SQL is replaced by a *fence*, a subquery in which nothing is the client's:

    SELECT ... FROM mutations AS m WHERE agent_id = 'a' AND toInt64(intent) > 0
    SELECT ... FROM (SELECT <columns> FROM mutations WHERE agent_id = 'a' LIMIT <huge>) AS m WHERE ...

No optimiser may move a condition past a LIMIT, since that would change the result. To keep the indexes in
use, plain comparisons of a column with a constant are copied inside. They cannot fail on a row.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from statelog_history.sql.allow_list import TABLES, VIEWS_WITH_PARAMETERS, Node, SqlRefused, children

_ALIAS = "fenced"
_LOW_CARDINALITY = re.compile(r"LowCardinality\((\w+|Nullable\(\w+\))\)")
_QUOTATION = re.compile(
    r"[.:]? [Ii]n scope .*?(?=(?: Maybe you meant: \[[^]]*\]\.)?(?: \([A-Z_]+\))?\Z)", re.DOTALL
)
_COMPARISONS = {"equals", "less", "lessOrEquals", "greater", "greaterOrEquals", "in", "startsWith"}
# The columns that have an index, and the kinds of literal that each may be compared with.
_TEXT, _NUMBER = {"String"}, {"UInt64", "Int64"}
_INDEXED = {"agent_id": _TEXT, "trace_id": _TEXT, "cause_id": _TEXT, "version": _NUMBER, "time": _TEXT}
_TIME_FUNCTIONS = re.compile(
    r"now|now64|today|yesterday|plus|minus|toDate|toDateTime|toDateTime64|(toInterval|toStartOf|subtract)\w+"
)

# For each table or view, the names and types of its columns.
Columns = Mapping[str, Sequence[tuple[str, str]]]


def put_up(node: Node, columns: Columns, parse: Callable[[str], Node]) -> None:
    """Fence each table in a tree that allow_list.check() has passed. `parse` is parseQueryToJSON()."""
    _put_up(node, columns, parse, frozenset())


def without_fences(message: str) -> str:
    """ClickHouse's error quotes the query as it ran. The client did not write that, so the quotation goes."""
    return _QUOTATION.sub(".", message) if f"{_ALIAS}." in message else message


def _check(node: Node) -> None:
    """Refuse the names that would change what a fence's own SQL means."""
    if node["type"] == "WithElement" and node["name"] in (*TABLES, *VIEWS_WITH_PARAMETERS):
        raise SqlRefused(f"{node['name']} is the name of a table. Choose another.")
    if node.get("alias") == _ALIAS:
        raise SqlRefused(f"The name {_ALIAS} is taken. Choose another.")
    if node["type"] == "Function" and node["name"] == "lambda" and "alias" in node:
        raise SqlRefused(
            "A token that is limited to a team cannot name a function. Write it where it is used."
        )
    if node["type"] == "SelectQuery" and node.get("prewhere"):
        raise SqlRefused("A token that is limited to a team cannot use PREWHERE. Write WHERE instead.")


def _put_up(node: Node, columns: Columns, parse: Callable[[str], Node], shared: frozenset[str]) -> None:
    """`shared` are the names that a WITH of this UNION, or of one around it, gives to expressions."""
    _check(node)
    if node["type"] == "SelectWithUnionQuery":
        defined = (
            part for select in children(node["list_of_selects"]) for part in children(select.get("with", {}))
        )
        shared |= {part["alias"] for part in defined if "alias" in part}
    for child in list(children(node)):
        _put_up(child, columns, parse, shared)
    if node["type"] != "SelectQuery":
        return
    parts = list(children(node.get("tables", {})))
    for table in (part["table_expression"] for part in parts if "table_expression" in part):
        source = table.get("database_and_table_name") or table.get("table_function")
        if source is None:
            continue
        if "." in (alias := source.get("alias", "")):
            raise SqlRefused(f"The alias {alias!r} of a table may hold no dot.")
        if (name := source["name"].rpartition(".")[2]) in columns:
            early = (
                _early_conditions(node, {column for column, _ in columns[name]} - shared)
                if len(parts) == 1
                else []
            )
            inner = {**table}
            source["alias"] = _ALIAS
            table.clear()
            fence = _fence(inner, columns[name], early, parse)
            table.update(
                type="TableExpression",
                subquery={"type": "Subquery", "alias": alias or name, "children": [fence]},
            )


def _fence(
    table: Node, columns: Sequence[tuple[str, str]], early: list[Node], parse: Callable[[str], Node]
) -> Node:
    selected = (
        f"{_ALIAS}.`{name}` AS `{name}`"
        if (plain := _LOW_CARDINALITY.sub(r"\1", kind)) == kind
        else f"CAST({_ALIAS}.`{name}` AS {plain}) AS `{name}`"
        for name, kind in columns
    )
    fence = parse(f"SELECT {', '.join(selected)} FROM {_ALIAS} LIMIT {2**62}")
    [select] = children(fence["list_of_selects"])
    [part] = children(select["tables"])
    part["table_expression"] = table
    if early:
        select["where"] = early[0] if len(early) == 1 else _call("and", early)
    return fence


def _early_conditions(select: Node, columns: set[str]) -> list[Node]:
    """The parts of a WHERE that compare an indexed column with a constant."""
    # A name that the SELECT gives to an expression stands for that in its WHERE.
    aliases = {each["alias"] for each in _all(select) if "alias" in each}
    aliases |= {each.get("name") for each in _all(select) if each["type"].endswith("Replacement")}
    usable = (columns & _INDEXED.keys()) - aliases
    found = []
    for condition in _conjuncts(select.get("where")):
        if condition["type"] == "Function" and condition["name"] in _COMPARISONS:
            column, *others = children(condition["arguments"])
            name = column["name"] if column["type"] == "Identifier" else ""
            if name in usable and len(others) == 1 and _is_constant(others[0], name):
                own = {"type": "Identifier", "name": f"{_ALIAS}.{name}", "name_parts": [_ALIAS, name]}
                found.append(_call(condition["name"], [own, others[0]]))
    return found


def _conjuncts(condition: Node | None) -> Iterator[Node]:
    if condition and condition["type"] == "Function" and condition["name"] == "and":
        for part in children(condition["arguments"]):
            yield from _conjuncts(part)
    elif condition:
        yield condition


def _is_constant(node: Node, column: str) -> bool:
    if node["type"] == "Literal":
        return _kinds(node["value"]) <= _INDEXED[column]
    return column == "time" and all(
        each["type"] in ("Literal", "ExpressionList")
        or (each["type"] == "Function" and _TIME_FUNCTIONS.fullmatch(each["name"]))
        for each in _all(node)
    )


def _kinds(value: Any) -> set[str]:
    if value["field_type"] in ("Tuple", "Array"):
        return {kind for each in value["value"] for kind in _kinds(each)}
    return {value["field_type"]}


def _all(node: Node) -> Iterator[Node]:
    """The node and its parts, without what is inside a subquery."""
    yield node
    for child in children(node):
        if child["type"] != "SelectWithUnionQuery":
            yield from _all(child)


def _call(name: str, arguments: list[Node]) -> Node:
    return {"type": "Function", "name": name, "arguments": {"type": "ExpressionList", "children": arguments}}
