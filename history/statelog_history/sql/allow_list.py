"""What a client's SQL may hold, judged on ClickHouse's own parse of it. No I/O beyond one list.

`readonly` is no sandbox on chDB: under it, SQL can still read and overwrite files. So everything is
refused here unless it is listed, and a later ClickHouse can add nothing that gets through.
"""

import re
from collections.abc import Iterator
from importlib import resources
from typing import Any

from statelog_schemas.errors import InvalidInput, NotAllowed

VIEWS = (
    "mutations", "changes", "calls", "runs", "agents", "states", "snapshots", "branches", "alerts",
    "silences", "directives", "activity",
)  # fmt: skip
VIEWS_WITH_PARAMETERS = (
    "mutation_rate", "top_mutators", "hot_paths", "delta_sizes", "quiet_agents", "field_spans",
)  # fmt: skip
TABLES = (*VIEWS, "records")
# Only for an admin of the whole fleet.
ADMIN_VIEWS = ("access",)

FUNCTIONS = frozenset(
    re.sub(r"#.*", "", (resources.files(__package__) / "functions.txt").read_text(encoding="utf-8"))
    .lower()
    .split()
)
_SUFFIX = re.compile(r"(if|distinct|array|ornull|ordefault)$")
_AGGREGATES = re.compile(r"count|sum|avg|min|max|any|arg|uniq|group|topk|quantile|median|stddev|var|corr")
_MEMBERSHIP = {"in", "notin", "globalin", "globalnotin"}
_NODES = {
    "ArrayJoin", "Asterisk", "ColumnsExceptTransformer", "ColumnsListMatcher", "ColumnsRegexpMatcher",
    "ColumnsReplaceTransformer", "ColumnsReplaceTransformerReplacement", "ColumnsTransformerList",
    "ExpressionList", "Function", "Identifier", "InterpolateElement", "Literal", "OrderByElement",
    "QualifiedAsterisk", "SelectIntersectExceptQuery", "SelectQuery", "SelectWithUnionQuery", "Subquery",
    "TableExpression", "TableIdentifier", "TableJoin", "TablesInSelectQuery", "TablesInSelectQueryElement",
    "WindowDefinition", "WindowListElement", "WithElement",
}  # fmt: skip
_UNION_PARTS = {"type", "union_mode", "list_of_modes", "list_of_selects"}
_SETTINGS = "SQL may not change settings."
_REFUSALS = {
    "SetQuery": _SETTINGS,
    "settings_ast": _SETTINGS,
    "out_file": "SQL may not write a file. Redirect the command's output instead.",
    "format_ast": "Leave FORMAT out of the SQL, and choose one with --format.",
}

Node = dict[str, Any]


class SqlRefused(InvalidInput):
    """The gate does not let this SQL through."""


def check(tree: Node, database: str, *, is_admin: bool = False) -> None:
    """Raise SqlRefused unless the output of parseQueryToJSON() is one plain SELECT on our views."""
    if tree["type"] != "SelectWithUnionQuery":
        raise SqlRefused("Only a SELECT is allowed.")
    _Checker(tree, database, is_admin).visit(tree, frozenset())


def children(value: Any) -> Iterator[Node]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict) and "type" in item:
            yield item
        elif isinstance(item, dict | list):
            yield from children(item)


def _renamed(node: Node) -> Iterator[str]:
    if node["type"] == "Identifier" and "alias" in node:
        yield node["alias"]
    for child in children(node):
        yield from _renamed(child)


class _Checker:
    def __init__(self, tree: Node, database: str, is_admin: bool) -> None:
        self._database = database
        self._tables = (*TABLES, *ADMIN_VIEWS) if is_admin else TABLES
        self._renamed = set(_renamed(tree))

    def visit(self, node: Node, subqueries: frozenset[str]) -> None:
        """`subqueries` are the names that a WITH around this node has defined."""
        kind = node["type"]
        if kind not in _NODES:
            raise SqlRefused(_REFUSALS.get(kind, f"SQL may not hold a part of the kind {kind}."))
        if kind == "SelectWithUnionQuery":
            self._union(node, subqueries)
            return
        if kind == "SelectQuery":
            subqueries = self._with(node, subqueries)
            node = {key: part for key, part in node.items() if key != "with"}
        elif kind == "TableIdentifier":
            self._table(node, subqueries)
        elif kind == "Function":
            self._function(node, subqueries)
        elif kind == "TableExpression" and (call := node.get("table_function")):
            if call["name"].removeprefix(f"{self._database}.") not in VIEWS_WITH_PARAMETERS:
                raise SqlRefused(f"The table function {call['name']}() is not allowed.")
            if any(each.get("name") != "equals" for each in children(call.get("arguments", {}))):
                raise SqlRefused(
                    f"Write each argument of {call['name']}() as NAME = VALUE. See `statelog schema`."
                )
            node = {**node, "table_function": list(children(call))}
        for child in children(node):
            self.visit(child, subqueries)

    def _union(self, node: Node, subqueries: frozenset[str]) -> None:
        for key, part in node.items():
            if part and key not in _UNION_PARTS:
                raise SqlRefused(_REFUSALS.get(key, f"SQL may not hold a part of the kind {key}."))
        first, *others = children(node["list_of_selects"])
        self.visit(first, subqueries)
        # The WITH of the first SELECT holds for the others too.
        shared = subqueries | {part["name"] for part in children(first.get("with", {})) if "subquery" in part}
        for select in others:
            self.visit(select, shared)

    def _with(self, select: Node, subqueries: frozenset[str]) -> frozenset[str]:
        if select.get("recursive_with"):
            raise SqlRefused("WITH RECURSIVE is not allowed.")
        for part in children(select.get("with", {})):
            self.visit(part, subqueries)
            if part["type"] == "WithElement":
                subqueries |= {part["name"]}
            elif part["type"] == "Identifier" and part.get("alias") in (*self._tables, *subqueries):
                raise SqlRefused(f"{part['alias']} is the name of a table. Choose another.")
        return subqueries

    def _table(self, node: Node, subqueries: frozenset[str]) -> None:
        *database, name = node.get("name_parts") or [node["name"]]
        if not (
            (name in self._tables and database in ([], [self._database]))
            or (name in subqueries and not database)
        ):
            if name in ADMIN_VIEWS and name not in self._tables:
                raise NotAllowed(f"The view {name} is for admins of the whole fleet.", known=True)
            raise SqlRefused(
                f"There is no table {node['name']!r} to query. There are: {', '.join(self._tables)}."
            )

    def _function(self, node: Node, subqueries: frozenset[str]) -> None:
        name = stem = node["name"].lower()
        while stem not in FUNCTIONS and _AGGREGATES.match(stem) and _SUFFIX.search(stem):
            stem = _SUFFIX.sub("", stem)
        if stem not in FUNCTIONS:
            raise SqlRefused(f"The function {node['name']}() is not allowed, or does not exist.")
        if name in _MEMBERSHIP:
            # A name after IN is read as a table, even by way of an alias.
            for right in list(children(node["arguments"]))[1:]:
                if right["type"] == "Identifier" and (
                    right["name"] not in subqueries or right["name"] in self._renamed
                ):
                    raise SqlRefused(
                        f"After IN, write a list or a subquery. For an array, use has({right['name']}, x)."
                    )
