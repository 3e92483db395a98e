"""Rules that users program: a CEL expression, a JSON Schema, or a Python function."""

from typing import ClassVar
from weakref import WeakValueDictionary

from statelog_processors.core.alerting import LINGER_US, shown_cause
from statelog_processors.core.rule import AgentStep, Rule, RuleTimedOut
from statelog_processors.rules.cel.expression import Expression
from statelog_processors.rules.json_schema import SchemaCheck
from statelog_processors.rules.limited.runner import TIME_LIMIT_SECONDS, LimitedFunction, Runner
from statelog_processors.rules.plain import causes_to_judge, mutation_of, plain, prune
from statelog_processors.rules.python_function import PythonCheck
from statelog_processors.rules.source import Source, parse, read_file
from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING, Tokens


class ProgrammedRule(Rule):
    # The CPU time that its code may take on one record. The loader sets it from `time_limit`.
    cpu_seconds = TIME_LIMIT_SECONDS


class Invariant(ProgrammedRule):
    kind = "invariant"

    def __init__(self, settings: Source) -> None:
        text = settings.text()
        try:
            self.expression = Expression(text)
        except (InvalidInput, RuleTimedOut) as error:
            raise settings.mistake(str(error)) from None
        self.paths, variables = self.expression.paths, self.expression.variables
        if "mutation" not in variables and self.paths:
            self.reads = [path for paths in self.paths.values() for path in paths]
        self.on_change = bool(variables & {"previous", "mutation"})

    def on_record(self, step: AgentStep, memory: None) -> None:
        for cause in self.expression.causes(step.record):
            holds = self.expression.holds(step.record, step.head, step.before, self.cpu_seconds, cause)
            if not holds:
                break
        if holds:
            step.clear()
        elif holds is not None:
            step.violate(
                f"This does not hold: {' '.join(self.expression.text.split())}",
                {} if step.is_open() else self._values_read(step),
                path=pointer.join(self._culprit(step)),
                lasts_us=LINGER_US if self.on_change else None,
                cause=shown_cause(cause or step.record.cause),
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


class Schema(ProgrammedRule):
    kind = "schema"

    def __init__(self, settings: Source) -> None:
        if not settings.is_mapping:
            if settings.folder is None:
                raise settings.mistake("only a rules file can name another file; write the schema in place")
            path = settings.folder / settings.text()
            settings = parse(read_file(path), str(path), None)
        self.schema = schema = settings.json()
        if type(schema) is not dict or type(schema.get("$schema", "")) is not str:
            raise settings.mistake("expected a JSON Schema object")
        self.check = LimitedFunction(SchemaCheck, schema)
        try:
            self.check.load()
        except (InvalidInput, RuleTimedOut) as error:
            raise settings.mistake(str(error)) from None
        keys = []
        if schema.keys() <= {"$schema", "title", "description", "type", "properties", "required"}:
            keys = [*schema.get("properties", ()), *schema.get("required", ())]
        self.reads = [(key,) for key in keys] or [()]

    def on_record(self, step: AgentStep, memory: None) -> None:
        state = plain(prune(step.head.state, self.reads or [()]), times=False)
        if (fault := self.check.call(self.cpu_seconds, state)) is None:
            step.clear()
            return
        path, message, value, keyword = fault
        step.violate(
            f"{path or 'The state'} breaks the schema: {message}",
            {"value": value, "keyword": keyword},
            path=path,
        )


class Python(ProgrammedRule):
    """Calls `function(state, previous, mutation)`, which returns what is wrong, or None."""

    kind = "python"
    # The Python rules of a folder share one process, also across reloads, so a module is loaded once.
    _runners: ClassVar[WeakValueDictionary[str, Runner]] = WeakValueDictionary()

    def __init__(self, settings: Source) -> None:
        fields = settings.fields("call", optional=["reads"]) if settings.is_mapping else {"call": settings}
        self.check = self._load(fields["call"])
        if "reads" in fields:
            self.reads = [item.path() for item in fields["reads"].items()]

    def _load(self, call: Source) -> LimitedFunction:
        if call.folder is None:
            raise call.mistake("only a rules file can name a Python module")
        module, _, name = call.text().partition(":")
        if not name:
            raise call.mistake("expected module:function")
        folder = str(call.folder.resolve())
        runner = self._runners.setdefault(folder, Runner())
        check = LimitedFunction(PythonCheck, folder, module, name, runner=runner)
        try:
            check.load()
        except (InvalidInput, RuleTimedOut) as error:
            raise call.mistake(f"cannot load {call.text()}: {error}") from None
        return check

    def on_record(self, step: AgentStep, memory: None) -> None:
        state, previous = (
            prune(head.state, self.reads or [()]) if head else None for head in (step.head, step.before)
        )
        for cause in causes_to_judge(step.record):
            mutation = mutation_of(step.record, cause) | {"agent_id": step.agent.key}
            if (problem := self.check.call(self.cpu_seconds, state, previous, mutation)) is not None:
                step.violate(problem, {}, cause=shown_cause(cause))
                return
        step.clear()
