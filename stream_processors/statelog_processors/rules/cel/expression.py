"""A CEL expression on one version of an agent."""

import re
from typing import Any

from statelog_processors.rules.plain import mutation_of, plain, prune
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.record.chain import Head
from statelog_schemas.state.pointer import Tokens

# The CEL library recurses on the native stack, which Python cannot guard.
EXPRESSION_CHARACTERS_MAX = 2000
EXPRESSION_OPERATORS_MAX = 200
EXPRESSION_DEPTH_MAX = 24

_VARIABLES = ("state", "previous", "mutation", "agent")
_TYPE_NAMES = {
    "int",
    "uint",
    "double",
    "bool",
    "string",
    "bytes",
    "list",
    "map",
    "type",
    "null_type",
    "optional",
}
_STRING = r"""[rR](?:"[^"]*"|'[^']*')|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_SELECTOR = r"""\s*\.\s*([A-Za-z_]\w*+)(?!\s*\()|\[(?:"([^"\\]*)"|'([^'\\]*)')\]"""
_READ = re.compile(rf"{_STRING}|//.*|(?<![\w.])(?P<name>state|previous)\b(?P<path>(?:{_SELECTOR})*)")
_BINDING = re.compile(r"\.\s*\w+\s*\(\s*(\w+)\s*,(?:\s*(\w+)\s*,)?")


class Expression:
    """Raises InvalidInput if the text is not an expression that can run."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        self.program = _compile(self.text)
        self.variables = set(self.program.variables())
        bound = {name for names in _BINDING.findall(self.text) for name in names}
        for name in sorted(self.variables - bound - _TYPE_NAMES - set(_VARIABLES)):
            if name.isidentifier():
                raise InvalidInput(f'unknown variable "{name}"; expected one of: {", ".join(_VARIABLES)}')
        self.paths = {name: self._paths(name) for name in ("state", "previous") if name in self.variables}

    def holds(self, record: Record, head: Head, before: Head | None) -> bool | None:
        """Whether it is true at the record that led from `before` to `head`.

        None if it reads `previous` and there is no earlier state.
        """
        states = {"state": head.state}
        if "previous" in self.paths:
            if before is None or before.version < 0:
                return None
            states["previous"] = before.state
        context = {name: plain(prune(states[name], paths)) for name, paths in self.paths.items()}
        if "mutation" in self.variables:
            context["mutation"] = mutation_of(record)
        if "agent" in self.variables:
            context["agent"] = {"id": record.agent_id, "type": record.agent_type, "tags": record.tags}
        return self._holds(context)

    def _paths(self, variable: str) -> list[Tokens]:
        """The parts of a state that the expression reads. Passing CEL a large state whole is slow."""
        if '"""' in self.text or "'''" in self.text:
            return [()]
        reads = (match["path"] for match in _READ.finditer(self.text) if match["name"] == variable)
        return list(dict.fromkeys(tuple(map("".join, re.findall(_SELECTOR, path))) for path in reads)) or [()]

    def _holds(self, context: dict[str, Any]) -> bool:
        try:
            result = self.program.execute(context)
        except KeyError as error:
            raise InvalidInput(f"there is no key {error}; test for it with has()") from None
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # What a fault in the library's Rust raises.
                raise
            raise InvalidInput(str(error)) from None
        if type(result) is not bool:
            raise InvalidInput(f"the expression gave {type(result).__name__}, not true or false")
        return result


def _compile(expression: str) -> Any:
    import cel

    code = re.sub(_STRING, "s", expression[: EXPRESSION_CHARACTERS_MAX + 1])
    depth = deepest = 0
    for character in code:
        depth = max(0, depth + (character in "([{") - (character in ")]}"))
        deepest = max(depth, deepest)
    if (
        len(expression) > EXPRESSION_CHARACTERS_MAX
        or deepest > EXPRESSION_DEPTH_MAX
        or len(re.findall(r"[-+*/%!?.\[<>]|==|&&|\|\||\bin\b", code)) > EXPRESSION_OPERATORS_MAX
    ):
        raise InvalidInput("the expression is too long or nested too deeply; split it into several rules")
    try:
        return cel.compile(expression)
    except ValueError as error:
        found = re.search(r"<input>:(\d+):(\d+): (.*?)(?: expecting .*)?$", str(error), re.MULTILINE)
        where = f" at its line {found[1]}, column {found[2]}: {found[3]}" if found else f": {error}"
        raise InvalidInput(f"the expression is not CEL{where}") from None
