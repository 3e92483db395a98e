"""Finds what an expression reads, and refuses the parts of it that could not run on any record.

A state has no declared shape, so a value from it may be of any type. The types of literals, of `agent`
and `mutation`, and of what functions return are known.
"""

import difflib
from collections.abc import Collection, Sequence
from typing import Any

from statelog_processors.rules.cel.syntax import Node, mistake
from statelog_schemas.record import RecordCause
from statelog_schemas.record.cause import AMOUNTS, TOKEN_COUNTS
from statelog_schemas.state.pointer import Tokens

# The name of a type, or the fields of an object with their types. Integers and doubles are all "number".
Type = str | dict[str, Any]
ANY = "any"

STATES = ("state", "previous")
VARIABLES: dict[str, Type] = {
    "state": ANY,
    "previous": ANY,
    "mutation": {
        "version": "number",
        "kind": "string",
        "intent": "string",
        "time": "timestamp",
        "cause": dict.fromkeys(RecordCause._fields, "string") | {"input": ANY},
        "paths": "list",
    },
    "agent": {"id": "string", "type": "string", "tags": "map"},
}
# Those of an expression that must hold for each call.
CALL_VARIABLES: dict[str, Type] = VARIABLES | {
    "call": {
        **dict.fromkeys(("kind", "name", "id", "error"), "string"),
        "input": ANY,
        "output": ANY,
        "usage": dict.fromkeys((*TOKEN_COUNTS, *AMOUNTS), "number"),
    }
}
_TYPE_NAMES = (
    "int", "uint", "double", "bool", "string", "bytes", "list", "map", "type", "null_type", "optional_type",
)  # fmt: skip

# Each signature is the types that it takes, and then the type that it gives. A method takes its object first.
_SIZE = [f"{sized} number" for sized in ("string", "bytes", "list", "map")]
_FUNCTIONS = {
    "size": _SIZE,
    **{name: ["number number", "string number"] for name in ("int", "uint", "double")},
    "string": [f"{each} string" for each in ("string", "number", "bytes", "timestamp", "duration")],
    "bytes": ["string bytes", "bytes bytes"],
    "timestamp": ["string timestamp", "timestamp timestamp"],
    "duration": ["string duration", "duration duration"],
    "type": ["any type"],
    "dyn": ["any any"],
    "has": ["any bool"],
    "optional.of": ["any any"],
    "optional.ofNonZeroValue": ["any any"],
    "optional.none": ["any"],
}
_METHODS = {
    "size": _SIZE,
    **{name: ["string string bool"] for name in ("contains", "startsWith", "endsWith", "matches")},
    **{
        f"get{part}": ["timestamp number"]
        for part in ("FullYear", "Month", "Date", "DayOfMonth", "DayOfWeek", "DayOfYear")
    },
    **{
        f"get{part}": ["timestamp number", "duration number"]
        for part in ("Hours", "Minutes", "Seconds", "Milliseconds")
    },
    "hasValue": ["any bool"],
    "value": ["any any"],
    "or": ["any any any"],
    "orValue": ["any any any"],
}
# Methods that loop over a list or a map, with a variable as their first argument.
LOOPS = {
    **{
        name: ["list any bool bool", "map any bool bool"]
        for name in ("all", "exists", "exists_one", "existsOne")
    },
    "filter": ["list any bool list", "map any bool list"],
    "map": ["list any any list", "map any any list", "list any bool any list", "map any bool any list"],
}
_ORDERED = ("number", "string", "bytes", "bool", "timestamp", "duration")
_OPERATORS = {
    **{symbol: ["bool bool bool"] for symbol in ("&&", "||")},
    **{symbol: ["any any bool"] for symbol in ("==", "!=")},
    **{symbol: [f"{each} {each} bool" for each in _ORDERED] for symbol in ("<", "<=", ">", ">=")},
    **{symbol: ["number number number"] for symbol in "*/%"},
    "+": [
        *(f"{each} {each} {each}" for each in ("number", "string", "bytes", "list", "duration")),
        "list map list",
        "timestamp duration timestamp",
        "duration timestamp timestamp",
    ],
    "-": [
        "number number number",
        "duration duration duration",
        "timestamp duration timestamp",
        "timestamp timestamp duration",
    ],
    "in": ["any list bool", "any map bool"],
    "[]": ["list number any", "map any any"],
    "?:": ["bool any any any"],
}
_PREFIXES = {"!": ["bool bool"], "-": ["number number", "bool bool"]}
# What people write who know another language.
_HINTS = {
    **dict.fromkeys(("len", "length", "count"), "write size(x)"),
    **dict.fromkeys(("any", "some"), "write list.exists(x, CONDITION)"),
    **dict.fromkeys(("all", "every"), "write list.all(x, CONDITION)"),
    **dict.fromkeys(("sum", "min", "max", "abs", "round", "reduce"), "CEL has none; use a python rule"),
    **dict.fromkeys(("lower", "lowerAscii", "toLowerCase"), "write text.matches('(?i)PATTERN')"),
    **dict.fromkeys(("includes", "contains", "keys"), "write x in list, key in map or text.contains(part)"),
    "call": 'write a "call" rule, or mutation.cause',
    "now": "mutation.time is the time of the record",
    "get": "write has(state.key) ? state.key : DEFAULT",
    "True": "write true",
    "False": "write false",
    "None": "write null",
    "float": "write double",
    "str": "write string",
}


class Checker:
    """Raises InvalidInput with the place of the first mistake."""

    def __init__(self, text: str, tree: Node, variables: dict[str, Type] = VARIABLES) -> None:
        self._text, self._variables = text, variables
        # For each variable that the expression reads: the paths into it, in the order of the text.
        self.paths: dict[str, list[Tokens]] = {}
        if (result := _name(self._type(tree, ()))) not in ("bool", ANY):
            raise mistake(text, tree.place, f"it gives a {result}, not true or false")

    def _type(self, node: Node, bound: tuple[str, ...]) -> Type:
        """`bound` holds the variables of the loops around the node."""
        if (read := self._read(node)) and read[0] in self._variables and read[0] not in bound:
            self._note(*read)
        if node.form == "literal":
            return node.name
        if node.form == "variable":
            return self._variable(node, bound)
        if node.form == "field" or (node.name == "[]" and self._key(node) is not None):
            return self._field(node, bound)
        if node.form in ("function", "method"):
            return self._call(node, bound)
        types = [self._type(part, bound) for part in node.parts]
        if node.form == "brackets":
            return types[0] if node.name == "(" else "list" if node.name == "[" else "map"
        if node.form == "prefix":
            # The library drops each pair of ! or -, whatever follows it.
            return self._result(node, _PREFIXES[node.name[0]], types) if len(node.name) % 2 else types[0]
        return self._result(node, _OPERATORS[node.name], types)

    def _note(self, variable: str, path: Tokens) -> None:
        if path not in (paths := self.paths.setdefault(variable, [])):
            paths.append(path)

    def _read(self, node: Node) -> tuple[str, Tokens] | None:
        """The variable and the path, if the node is like `state.a["b"]`."""
        if node.form == "variable":
            return node.name, ()
        if (key := self._key(node)) is None or (inner := self._read(node.parts[0])) is None:
            return None
        return inner[0], (*inner[1], key)

    def _key(self, node: Node) -> str | None:
        """The key that the node selects, if it is written out plainly."""
        if node.form == "field":
            return node.name
        if node.name != "[]" or node.parts[1][:2] != ("literal", "string"):
            return None
        quoted = self._text[node.parts[1].start : node.parts[1].end]
        is_plain = quoted[0] in "\"'" and quoted[0] not in quoted[1:-1] and "\\" not in quoted
        return quoted[1:-1] if is_plain else None

    def _variable(self, node: Node, bound: tuple[str, ...]) -> Type:
        if node.name in bound:
            return ANY
        if node.name in _TYPE_NAMES:
            return "type"
        if node.name not in self._variables:
            raise self._unknown(node, "variable", node.name, [*self._variables, *bound])
        return self._variables[node.name]

    def _field(self, node: Node, bound: tuple[str, ...], may_be_absent: bool = False) -> Type:
        owner_node, key = node.parts[0], str(self._key(node))
        if self._read(node) is None:
            owner = self._type(owner_node, bound)
        elif owner_node.form == "variable":  # The longer path has been noted, so this one is not.
            owner = self._variable(owner_node, bound)
        else:
            owner = self._field(owner_node, bound)
        if may_be_absent or owner in (ANY, "map"):
            return ANY
        if isinstance(owner, str):
            hint = "; write size(x)" if key in ("length", "size") else ""
            raise mistake(self._text, node.place, f'a {owner} has no field "{key}"{hint}')
        if key not in owner:
            raise self._unknown(node, "field", key, owner)
        known: Type = owner[key]
        return known

    def _call(self, node: Node, bound: tuple[str, ...]) -> Type:
        name, parts = node.name, node.parts
        known = _FUNCTIONS if node.form == "function" else _METHODS | LOOPS
        if node.form == "method" and parts[0][:2] == ("variable", "optional") and "optional" not in bound:
            name, parts, known = f"optional.{name}", parts[1:], _FUNCTIONS
        if name not in known:
            if name in _METHODS and name not in _HINTS:
                raise mistake(self._text, node.place, f"{name} is a method; write x.{name}(...)")
            raise self._unknown(node, node.form, name, known)
        own = known is not _FUNCTIONS
        counts = sorted({signature.count(" ") - own for signature in known[name]})
        if len(parts) - own not in counts:
            takes = f"{' or '.join(map(str, counts))} argument{'' if counts == [1] else 's'}"
            raise mistake(self._text, node.place, f"{name}() takes {takes}, not {len(parts) - own}")
        if name == "has":
            return self._has(node, bound)
        if name not in LOOPS:
            return self._result(node, known[name], [self._type(part, bound) for part in parts])
        if parts[1].form != "variable":
            raise mistake(self._text, parts[1].start, f"expected a name, as in list.{name}(x, x > 0)")
        looped = self._type(parts[0], bound)
        inner = [self._type(part, (*bound, parts[1].name)) for part in parts[2:]]
        return self._result(node, known[name], [looped, ANY, *inner])

    def _has(self, node: Node, bound: tuple[str, ...]) -> Type:
        [field] = node.parts
        while field[:2] == ("brackets", "("):
            [field] = field.parts
        if field.form != "field":
            raise mistake(self._text, field.start, 'write has(state.key), or "some key" in state')
        if (read := self._read(field)) and read[0] in self._variables and read[0] not in bound:
            self._note(*read)
        self._field(field, bound, may_be_absent=True)
        return "bool"

    def _result(self, node: Node, signatures: list[str], types: Sequence[Type]) -> Type:
        given = [_name(each) for each in types]
        results = {
            result
            for *taken, result in map(str.split, signatures)
            if len(taken) == len(given)
            and all(ANY in pair or pair[0] == pair[1] for pair in zip(taken, given, strict=True))
        }
        if results:
            return results.pop() if len(results) == 1 else ANY
        shown = " and ".join("a value" if each == ANY else f"a {each}" for each in given)
        hint = _HINTS["contains"] if node.name in ("in", "contains") else ""
        if given[0] == "bool" and node.name in ("<", "<=", ">", ">="):
            hint = "for a < b < c, write a < b && b < c"
        what = node.name if node.form in ("operator", "prefix") else f"{node.name}()"
        raise mistake(self._text, node.place, f"{what} does not take {shown}{hint and f'; {hint}'}")

    def _unknown(self, node: Node, what: str, name: str, known: Collection[str]) -> Exception:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        hint = f'did you mean "{close[0]}"?' if close else f"expected one of: {', '.join(known)}"
        if what != "field":
            hint = _HINTS.get(name, hint)
        return mistake(self._text, node.place, f'unknown {what} "{name}"; {hint}')


def _name(of: Type) -> str:
    return of if isinstance(of, str) else "map"
