"""Rules that users program: a CEL expression, a JSON Schema, or a Python function."""

from dataclasses import replace
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from statelog_processors.core.alerting import LINGER_US, shorten, shown_cause, spell
from statelog_processors.core.rule import AgentStep, Rule, RuleTimedOut, proposal_of
from statelog_processors.rules.cel.checker import ANY, CALL_VARIABLES, VARIABLES, Type
from statelog_processors.rules.cel.expression import Expression, values_at
from statelog_processors.rules.json_schema import SchemaCheck
from statelog_processors.rules.limited.runner import TIME_LIMIT_SECONDS, LimitedFunction, Runner
from statelog_processors.rules.plain import causes_to_judge, mutation_of, plain, prune
from statelog_processors.rules.progress.tracker import CallTracker
from statelog_processors.rules.python_function import PythonCheck
from statelog_processors.rules.source import Source, parse, read_file
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.rulings import Denial
from statelog_schemas.record.calls import KIND_SPELLINGS, StoredCall, calls_of
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING, Tokens

# What the alert of a deny rule says of the call.
_DENIED = {"outcome": "denied", "outcome_note": "The verdict was to refuse the call."}
_NOT_REFUSED = {
    "outcome": "not_refused",
    "outcome_note": "The call was not refused, because it did not wait for a verdict.",
}
_IMPORTED = {"outcome": "not_refused", "outcome_note": "The call was not refused, because it was imported."}


class ProgrammedRule(Rule):
    # The CPU time that its code may take on one record. The loader sets it from `time_limit`.
    cpu_seconds = TIME_LIMIT_SECONDS


class _ExpressionRule(ProgrammedRule):
    variables: ClassVar[dict[str, Type]] = VARIABLES

    def __init__(self, settings: Source) -> None:
        text = settings.text()
        try:
            self.expression = Expression(text, self.variables)
        except (InvalidInput, RuleTimedOut) as error:
            raise settings.mistake(str(error)) from None
        # The values that its alerts show.
        self.named = dict(self.expression.named)

    def show(self, name: str) -> None:
        variable, *path = name.split(".")
        if name in self.named or name == "finding":
            return
        known = self.variables.get(variable)
        for key in path:
            known = known.get(key) if isinstance(known, dict) else known if known in (ANY, "map") else None
        if known is None:
            raise InvalidInput(f"{{{name}}} names no value; write one such as {{state.key}} or {{agent.id}}")
        self.named[name] = variable, tuple(path)

    def _finding(self, step: AgentStep, cause: StoredCall | None) -> tuple[str, dict[str, Json]]:
        """The expression with the values that it read, as words and by name."""
        values = values_at(self.named, step.record, step.head, step.before, cause)
        read = ", ".join(f"{name} is {spell(values[name])}" for name in self.expression.named)
        text = shorten(" ".join(self.expression.text.split()), 200)
        return f"{text}, where {read}." if read else text, values


class EachCall(_ExpressionRule):
    """Judges a call when it is first mentioned, which for an adapter's tool call is before it runs.

    With an action it also judges each call of a proposal, however often that has been mentioned.
    """

    kind = "call"
    variables = CALL_VARIABLES
    judges_calls = True
    Memory = CallTracker

    def restore(self, saved: Any) -> CallTracker:
        return CallTracker.restored(saved)

    def on_record(self, step: AgentStep, memory: CallTracker) -> None:
        if step.record.cause is None and not step.record.ext:
            return
        new, failure, proposed = self._new_calls(step, memory), None, {}
        if self.identity.action.name and proposal_of(step.record):
            proposed = _proposed_calls(step)
            if (failure := self._judge(step, proposed, is_proposed=True)) is None:
                step.judged.add(self.identity.key)
        others = self._judge(step, {place: call for place, call in new if place not in proposed})
        if failure := failure or others:
            raise failure

    def after_release(self, memory: CallTracker) -> CallTracker:
        return memory

    def exempts(self, step: AgentStep) -> bool:
        return all(self.expression.exempts(step.record, call) for call in _proposed_calls(step).values())

    def _judge(
        self, step: AgentStep, calls: dict[int, StoredCall], is_proposed: bool = False
    ) -> InvalidInput | None:
        """Returns the first error, since the calls beside that one must still be judged."""
        failure, before = None, step.before
        if is_proposed and before is None:
            # A verdict cannot pass over a call for want of an earlier state. Reading that one fails.
            before = replace(step.head, state=None if step.record.version else {})
        for place, call in calls.items():
            try:
                if self.expression.holds(step.record, step.head, before, self.cpu_seconds, call) is False:
                    self._report(step, place, call, is_proposed)
            except InvalidInput as error:
                if not self.expression.exempts(step.record, call):
                    failure = failure or error
        return failure

    @staticmethod
    def _new_calls(step: AgentStep, tracker: CallTracker) -> list[tuple[int, StoredCall]]:
        """Each with its place among the record's calls."""
        found = []
        for place, call in enumerate(calls_of(step.record)):
            if tracker.mention(call, step.record.version, wary=True).is_first:
                found.append((place, call))
                if call.kind in ("llm_call", "user_input"):
                    tracker.new_turn(wary=True)
        return found

    def _report(self, step: AgentStep, place: int, call: StoredCall, is_proposed: bool) -> None:
        (finding, values), outcome = self._finding(step, call), dict[str, Any]()
        if denies := self.identity.action.name == "deny":
            outcome = _DENIED if is_proposed else _IMPORTED if step.record.imported else _NOT_REFUSED
        found = step.violate(
            f"This does not hold for a call to {shorten(call.name, 80) or call.kind}: {finding}",
            values,
            detail=f"{step.record.version}/{place}",
            lasts_us=LINGER_US,
            cause=shown_cause(call),
            **outcome,
        )
        if denies and is_proposed:
            step.denials.append(
                Denial(rule=found.alert.rule, reason=found.alert.summary, alert=found.alert.id)
            )


def _proposed_calls(step: AgentStep) -> dict[int, StoredCall]:
    """The calls that wait for a verdict, each under its place among the record's calls.

    An adapter may log what has ended beside what begins. If nothing begins, every cause is judged.
    """
    calls = calls_of(step.record)
    if any(call.stage == "begun" for call in calls):
        return {
            place: call
            for place, call in enumerate(calls)
            if call.stage == "begun" or (not call.stage and call.kind == "tool_call")
        }
    spelled = (each._replace(kind=KIND_SPELLINGS.get(each.kind, each.kind)) for each in step.causes)
    return dict(enumerate([*calls, *(each for each in spelled if each not in calls)]))


class Invariant(_ExpressionRule):
    kind = "invariant"

    def __init__(self, settings: Source) -> None:
        super().__init__(settings)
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
            is_needed = step.opens_anew() or step.rule.action.holds
            finding, values = self._finding(step, cause) if is_needed else ("", {})
            step.violate(
                f"This does not hold: {finding}",
                values,
                path=pointer.join(self._culprit(step)),
                lasts_us=LINGER_US if self.on_change else None,
                # The values that only the summary shows are no part of what is wrong.
                offence=[
                    [each]
                    for name in self.expression.named
                    if (each := values.get(name, MISSING)) is not MISSING
                ],
                cause=shown_cause(cause or step.record.cause),
            )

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
        self.deciding = schema = settings.json()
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
                values = {
                    pointer.join(path): pointer.lookup(state, path) for path in self.reads or () if path
                }
                step.violate(problem, values, cause=shown_cause(cause))
                return
        step.clear()
