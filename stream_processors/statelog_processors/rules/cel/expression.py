"""A CEL expression on one version of an agent."""

import pickle
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from statelog_processors.rules.cel.checker import LOOPS, STATES, VARIABLES, Checker, Type
from statelog_processors.rules.cel.evaluation import Evaluator
from statelog_processors.rules.cel.syntax import Node, parse
from statelog_processors.rules.limited.runner import LimitedFunction
from statelog_processors.rules.plain import call_of, causes_to_judge, mutation_of, plain, prune
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.record.calls import StoredCall
from statelog_schemas.record.chain import Head
from statelog_schemas.state import pointer
from statelog_schemas.state.jsontext import Json

# Without a loop or a regular expression, each node of an expression is evaluated once, in a time that is
# linear in its operands. No operand is larger than the text and all the values that the expression names.
# That bounds the work, in bytes handled. Up to here it takes milliseconds, and needs no child process.
IN_PROCESS_WORK_MAX = 1_000_000
# The values that say whom and what a call rule is about.
_SCOPE_NAMES = ("call.name", "call.kind", "agent.id", "agent.type", "agent.tags")


class Expression:
    """Raises InvalidInput if the text is not an expression that can run."""

    def __init__(self, text: str, variables: dict[str, Type] = VARIABLES) -> None:
        self.text = text.strip()
        self._tree = tree = parse(self.text)
        self._types = variables
        read = Checker(self.text, tree, variables).paths
        # By a name such as "state.risk", the variable and the path of each value that it reads.
        self.named = {".".join((name, *path)): (name, path) for name in read for path in read[name]}
        self.variables = set(read)
        # What it reads of `state` and `previous`. Passing CEL a large state whole is slow.
        self.paths = {name: read[name] for name in STATES if name in read}

        nodes = list(tree.walk())
        self._limited = LimitedFunction(Evaluator, self.text)
        self._in_process: Evaluator | None = None
        self._in_process_bytes_max = 0
        if _may_be_slow(tree):
            self._limited.load()
        else:
            self._in_process = Evaluator(self.text)
            named = max(1, sum(node.form == "variable" for node in nodes))
            self._in_process_bytes_max = (IN_PROCESS_WORK_MAX // len(nodes) - len(self.text)) // named

    def causes(self, record: Record) -> Sequence[StoredCall | None]:
        """What to pass to holds(), one after another, so that each of the record's calls is seen."""
        return causes_to_judge(record) if "mutation" in self.variables else (None,)

    def holds(
        self,
        record: Record,
        head: Head,
        before: Head | None,
        cpu_seconds: float,
        cause: StoredCall | None = None,
    ) -> bool | None:
        """Whether it is true at the record that led from `before` to `head`.

        None if it reads `previous` and there is no earlier state. Raises InvalidInput if it cannot be
        evaluated there, and RuleTimedOut if that takes longer than `cpu_seconds`.
        """
        states = {"state": head.state}
        if "previous" in self.paths:
            if before is None or before.version < 0:
                return None
            states["previous"] = before.state
        variables: dict[str, Any] = {
            name: plain(prune(states[name], paths)) for name, paths in self.paths.items()
        }
        variables |= _context(record, cause, self.variables)
        if self._in_process and len(pickle.dumps(variables)) <= self._in_process_bytes_max:
            return self._in_process(variables)
        return bool(self._limited.call(cpu_seconds, variables))

    def exempts(self, record: Record, call: StoredCall) -> bool:
        """Whether a quick part of it, such as the start of `call.name != 'x' || ...`, makes it true.

        That is known even where the whole cannot be evaluated.
        """
        variables = _context(record, StoredCall(call.kind, call.name), ("agent", "call"))
        for part in self._exemptions:
            with suppress(InvalidInput):
                if part(variables):
                    return True
        return False

    @cached_property
    def _exemptions(self) -> list[Evaluator]:
        found = []
        for node in _alternatives(self._tree):
            with suppress(InvalidInput):
                tree = parse(text := self.text[node.start : node.end])
                read = Checker(text, tree, self._types).paths
                names = (".".join((name, *path[:1])) for name in read for path in read[name])
                if all(name in _SCOPE_NAMES for name in names) and not _may_be_slow(tree):
                    found.append(Evaluator(text))
        return found


def _may_be_slow(tree: Node) -> bool:
    return any(node.form == "method" and node.name in (*LOOPS, "matches") for node in tree.walk())


def _alternatives(node: Node) -> list[Node]:
    """The parts of which any one makes the expression true."""
    if (node.form, node.name) in (("operator", "||"), ("brackets", "(")):
        return [each for part in node.parts for each in _alternatives(part)]
    return [node]


def values_at(
    named: dict[str, tuple[str, pointer.Tokens]],
    record: Record,
    head: Head,
    before: Head | None,
    cause: StoredCall | None,
) -> dict[str, Json]:
    """What such names as those of `Expression.named` stand for, as an alert shows it."""
    variables = {"state": head.state, "previous": before and before.state}
    variables |= _context(record, cause, {variable for variable, _ in named.values()})
    return {
        name: _json(pointer.lookup(variables[variable], path)) for name, (variable, path) in named.items()
    }


def _context(record: Record, cause: StoredCall | None, wanted: Collection[str]) -> dict[str, Any]:
    """The variables that are not states."""
    variables: dict[str, Any] = {}
    if "mutation" in wanted:
        variables["mutation"] = mutation_of(record, cause)
    if "agent" in wanted:
        variables["agent"] = {"id": record.agent_id, "type": record.agent_type, "tags": record.tags}
    if "call" in wanted and cause is not None:
        variables["call"] = call_of(cause)
    return variables


def _json(value: Any) -> Json:
    if type(value) is dict:
        return {key: _json(item) for key, item in value.items()}
    if type(value) is list:
        return [_json(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value
