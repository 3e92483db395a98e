"""Rules that users program: a CEL expression, a JSON Schema, or a Python function."""

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

from statelog_processors.core.alerting import LINGER_US, shorten
from statelog_processors.core.rule import AgentStep, Rule
from statelog_processors.rules.plain import plain, prune
from statelog_processors.rules.source import Source, parse, read_file
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.state import jsontext, pointer, values
from statelog_schemas.state.pointer import MISSING, Tokens
from statelog_schemas.times import from_us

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


def _mutation(record: Record) -> dict[str, Any]:
    cause = (
        record.cause._asdict()
        if record.cause
        else dict.fromkeys(("kind", "name", "id", "input", "error"), "")
    )
    return {
        "version": record.version,
        "kind": record.kind,
        "intent": record.intent,
        "time": from_us(record.time_us),
        "cause": cause | {"input": plain(jsontext.loads(cause["input"] or "null"))},
        "paths": [op.path for op in record.ops],
    }


class Invariant(Rule):
    kind = "invariant"

    def __init__(self, settings: Source) -> None:
        self.expression = settings.text().strip()
        self.program = _compile(settings, self.expression)
        self.variables = set(self.program.variables())
        bound = {name for names in _BINDING.findall(self.expression) for name in names}
        for name in sorted(self.variables - bound - _TYPE_NAMES - set(_VARIABLES)):
            if name.isidentifier():
                raise settings.mistake(f'unknown variable "{name}"; expected one of: {", ".join(_VARIABLES)}')
        self.paths = {name: self._paths(name) for name in ("state", "previous") if name in self.variables}
        if "mutation" not in self.variables and self.paths:
            self.reads = [path for paths in self.paths.values() for path in paths]
        self.on_change = bool(self.variables & {"previous", "mutation"})

    def _paths(self, variable: str) -> list[Tokens]:
        """The parts of a state that the expression reads. Passing CEL a large state whole is slow."""
        if '"""' in self.expression or "'''" in self.expression:
            return [()]
        reads = (match["path"] for match in _READ.finditer(self.expression) if match["name"] == variable)
        return list(dict.fromkeys(tuple(map("".join, re.findall(_SELECTOR, path))) for path in reads)) or [()]

    def on_record(self, step: AgentStep, memory: None) -> None:
        states = {"state": step.head.state}
        if "previous" in self.paths:
            if step.before is None or step.before.version < 0:
                return
            states["previous"] = step.before.state
        context = {name: plain(prune(states[name], paths)) for name, paths in self.paths.items()}
        if "mutation" in self.variables:
            context["mutation"] = _mutation(step.record)
        if "agent" in self.variables:
            context["agent"] = {"id": step.agent.key, "type": step.agent.agent_type, "tags": step.agent.tags}
        if self._holds(context):
            step.clear()
            return
        read = {
            ".".join((name, *path)): pointer.lookup(states[name], path)
            for name, paths in self.paths.items()
            for path in paths
        }
        step.violate(
            f"This does not hold: {' '.join(self.expression.split())}",
            {} if step.is_open() else read,
            path=pointer.join(self._culprit(step)),
            lasts_us=LINGER_US if self.on_change else None,
        )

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

    def _culprit(self, step: AgentStep) -> Tokens:
        paths = self.paths.get("state", [])
        before = step.before.state if step.before else MISSING
        changed = (
            path
            for path in paths
            if not jsontext.same(pointer.lookup(before, path), pointer.lookup(step.head.state, path))
        )
        return next(changed, paths[0] if paths else ())


def _compile(settings: Source, expression: str) -> Any:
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
        raise settings.mistake("the expression is too long or nested too deeply; split it into several rules")
    try:
        return cel.compile(expression)
    except ValueError as error:
        found = re.search(r"<input>:(\d+):(\d+): (.*?)(?: expecting .*)?$", str(error), re.MULTILINE)
        where = f" at its line {found[1]}, column {found[2]}: {found[3]}" if found else f": {error}"
        raise settings.mistake(f"the expression is not CEL{where}") from None


class Schema(Rule):
    kind = "schema"

    def __init__(self, settings: Source) -> None:
        import jsonschema
        from referencing import Registry

        if not settings.is_mapping:
            if settings.folder is None:
                raise settings.mistake("only a rules file can name another file; write the schema in place")
            path = settings.folder / settings.text()
            settings = parse(read_file(path), str(path), None)
        self.schema = schema = settings.json()
        if type(schema) is not dict or type(schema.get("$schema", "")) is not str:
            raise settings.mistake("expected a JSON Schema object")
        checker = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            checker.check_schema(schema)
        except jsonschema.SchemaError as error:
            where = pointer.join(error.absolute_path)
            raise settings.mistake(
                f"this is not a JSON Schema, at {where}: {shorten(error.message)}"
            ) from None
        # With a registry of its own, the validator never fetches a $ref from the network.
        self.validator = checker(schema, registry=Registry())
        self.reads = [()]
        if schema.keys() <= {"$schema", "title", "description", "type", "properties", "required"}:
            self.reads = [(key,) for key in (*schema.get("properties", ()), *schema.get("required", ()))] or [
                ()
            ]

    def on_record(self, step: AgentStep, memory: None) -> None:
        state = plain(prune(step.head.state, self.reads or [()]), times=False)
        if (error := next(self.validator.iter_errors(state), None)) is None:
            step.clear()
            return
        path = shorten(pointer.join(error.absolute_path))
        step.violate(
            f"{path or 'The state'} breaks the schema: {shorten(error.message, 300)}",
            {"value": values.encode(error.instance), "keyword": error.validator},
            path=path,
        )


class Python(Rule):
    """Calls `function(state, previous, mutation)`, which returns what is wrong, or None."""

    kind = "python"

    def __init__(self, settings: Source) -> None:
        fields = settings.fields("call", optional=["reads"]) if settings.is_mapping else {"call": settings}
        self.function = _import(fields["call"])
        if "reads" in fields:
            self.reads = [item.path() for item in fields["reads"].items()]

    def on_record(self, step: AgentStep, memory: None) -> None:
        # Decoding makes copies, so the function cannot harm the fold's states.
        state, previous = (
            values.decode(prune(head.state, self.reads or [()])) if head else None
            for head in (step.head, step.before)
        )
        try:
            problem = self.function(state, previous, _mutation(step.record) | {"agent_id": step.agent.key})
        except SystemExit:
            raise InvalidInput("the function tried to exit") from None
        if problem is None:
            step.clear()
        elif isinstance(problem, str):
            step.violate(problem.encode(errors="replace").decode(), {})
        else:
            raise InvalidInput(f"the function returned {type(problem).__name__}, not a sentence or None")


def _import(call: Source) -> Callable[..., object]:
    if call.folder is None:
        raise call.mistake("only a rules file can name a Python module")
    module, _, name = call.text().partition(":")
    if not name:
        raise call.mistake("expected module:function")
    # Last, so that a file beside the rules cannot take the place of an installed module.
    if (folder := str(call.folder.resolve())) not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    try:
        function: Callable[..., object] = getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:
        raise call.mistake(f"cannot load {call.text()}: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise call.mistake(f"{call.text()} is not a function")
    return function
