"""Rules that users program: a CEL expression, a JSON Schema, or a Python function."""

import importlib
import sys
from collections.abc import Callable

from statelog_processors.core.alerting import LINGER_US, shorten
from statelog_processors.core.rule import AgentStep, Rule
from statelog_processors.rules.cel.expression import Expression
from statelog_processors.rules.plain import mutation_of, plain, prune
from statelog_processors.rules.source import Source, parse, read_file
from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import jsontext, pointer, values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING, Tokens


class Invariant(Rule):
    kind = "invariant"

    def __init__(self, settings: Source) -> None:
        text = settings.text()
        try:
            self.expression = Expression(text)
        except InvalidInput as error:
            raise settings.mistake(str(error)) from None
        self.paths, variables = self.expression.paths, self.expression.variables
        if "mutation" not in variables and self.paths:
            self.reads = [path for paths in self.paths.values() for path in paths]
        self.on_change = bool(variables & {"previous", "mutation"})

    def on_record(self, step: AgentStep, memory: None) -> None:
        holds = self.expression.holds(step.record, step.head, step.before)
        if holds:
            step.clear()
        elif holds is not None:
            step.violate(
                f"This does not hold: {' '.join(self.expression.text.split())}",
                {} if step.is_open() else self._values_read(step),
                path=pointer.join(self._culprit(step)),
                lasts_us=LINGER_US if self.on_change else None,
            )

    def _values_read(self, step: AgentStep) -> dict[str, Json]:
        states = {"state": step.head.state, "previous": step.before and step.before.state}
        return {
            ".".join((name, *path)): pointer.lookup(states[name], path)
            for name, paths in self.paths.items()
            for path in paths
        }

    def _culprit(self, step: AgentStep) -> Tokens:
        paths = self.paths.get("state", [])
        before = step.before.state if step.before else MISSING
        changed = (
            path
            for path in paths
            if not jsontext.same(pointer.lookup(before, path), pointer.lookup(step.head.state, path))
        )
        return next(changed, paths[0] if paths else ())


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
            problem = self.function(state, previous, mutation_of(step.record) | {"agent_id": step.agent.key})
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
