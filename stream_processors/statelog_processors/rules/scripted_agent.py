"""One agent of a rules test: reads its script, and writes its records."""

from collections.abc import Mapping
from typing import Any, get_args

from statelog_processors.core.alerting import SECOND_US
from statelog_processors.rules.progress.results import GRAPH_STEP
from statelog_processors.rules.source import RulesError, Source
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Kind, Record, RecordCause, Ref, chain
from statelog_schemas.record.calls import CALLS, stored_calls
from statelog_schemas.record.cause import AMOUNTS, TOKEN_COUNTS, Call, CallStage, Cause, Usage
from statelog_schemas.record.marks import PROPOSAL, RUN_STATUSES, UNLOGGED, Family, RunMark
from statelog_schemas.record.masking import Masker, Secrets
from statelog_schemas.state import jsontext, pointer, values
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor

START_US = 1_700_000_000 * SECOND_US
RECORDS_MAX = 100_000

AGENT_FIELDS = (
    "type", "tags", "copies", "start", "initial", "first", "steps", "parent", "family", "depth", "literal",
)  # fmt: skip
STEP_KINDS = [kind for kind in get_args(Kind) if kind not in ("init", "resolve", "erase")]
# What a record says beside its change.
_MEANING_FIELDS = (
    "intent",
    "node",
    "cause",
    "run",
    "unlogged",
    "guarded",
    "ext",
    "parents",
    "clock",
    "resources",
)
_STEP_FIELDS = ("after", "repeat", "steps", "state", "set", "append", "remove", "kind", *_MEANING_FIELDS)
_CAUSE_FIELDS = (*RecordCause._fields, "output", "usage", "stage", "key")


class ScriptedAgent:
    """Adds its records to `records`. `earlier` holds the agents above it in the test, by their ids."""

    def __init__(
        self, agent_id: str, source: Source, records: list[Record], earlier: Mapping[str, "ScriptedAgent"]
    ) -> None:
        fields = source.fields("id", optional=AGENT_FIELDS)
        self.agent_id, self.records = agent_id, records
        self.agent_type = fields["type"].text() if "type" in fields else ""
        self.tags = fields["tags"].texts() if "tags" in fields else {}
        self.time_us = START_US + (fields["start"].duration_us(zero=True) if "start" in fields else 0)
        self.is_literal = "literal" in fields and fields["literal"].choice(["true", "false"]) == "true"
        self.family = self._family(source, fields, earlier)
        self.head, self.run_id = chain.Head(), ""
        self._masker = Masker(Secrets(()))
        first = fields["first"].fields(optional=_MEANING_FIELDS) if "first" in fields else {}
        self._log(source, first, fields["initial"].json() if "initial" in fields else {}, "init")
        if "steps" in fields:
            self._play(fields["steps"])

    def _family(
        self, source: Source, fields: dict[str, Source], earlier: Mapping[str, "ScriptedAgent"]
    ) -> Family:
        if ("parent" if "family" in fields else "depth") in fields:
            raise source.mistake('give either "parent", or "family" and perhaps "depth"')
        if "parent" in fields:
            if (parent := earlier.get(fields["parent"].text())) is None:
                raise fields["parent"].mistake("no agent above this one has that id")
            return parent.family.of_child()
        if "family" in fields:
            return Family(fields["family"].text(), fields["depth"].count(1) if "depth" in fields else 1)
        return Family(self.agent_id)

    def _play(self, steps: Source) -> None:
        for step in steps.items():
            fields = step.fields(optional=_STEP_FIELDS)
            if "steps" in fields and (fields.keys() - {"steps", "repeat"} or not fields["steps"].items()):
                raise step.mistake('a group has a list of "steps", and beside it only "repeat"')
            for _ in range(fields["repeat"].count(1) if "repeat" in fields else 1):
                if "steps" in fields:
                    self._play(fields["steps"])
                else:
                    self._step(step, fields)

    def _step(self, step: Source, fields: dict[str, Source]) -> None:
        self.time_us += fields["after"].duration_us(zero=True) if "after" in fields else SECOND_US
        editor = Editor(self._value(fields["state"]) if "state" in fields else self.head.state)
        try:
            for key, value in fields["set"].pairs() if "set" in fields else ():
                editor.put(key.path(), self._value(value))
            for key, value in fields["append"].pairs() if "append" in fields else ():
                if type(items := pointer.lookup(editor.state, key.path())) is not list:
                    raise key.mistake("there is no list at this path")
                editor.insert([*key.path(), str(len(items))], self._value(value))
            for path in fields["remove"].items() if "remove" in fields else ():
                editor.remove(path.path())
        except RulesError:
            raise
        except InvalidInput as error:
            raise step.mistake(str(error)) from None
        kind = fields["kind"].choice(STEP_KINDS, "record kind") if "kind" in fields else "mutate"
        self._log(step, fields, editor.state, kind)

    def _log(self, place: Source, fields: dict[str, Source], state: Json, kind: Any) -> None:
        if len(self.records) >= RECORDS_MAX:
            raise place.mistake(f"a test may have at most {RECORDS_MAX:,} records")
        record = Record(
            agent_id=self.agent_id,
            agent_type=self.agent_type,
            tags=self.tags,
            time_us=self.time_us,
            kind=kind,
        )
        resources = fields["resources"].texts() if "resources" in fields else None
        try:
            self._describe(record, fields)
            record.ops = diff_ops(self.head.state, state) if self.head.version >= 0 else []
            self.head, _ = chain.extend(self.head, record, state, resources=resources)
        except RulesError:
            raise
        except InvalidInput as error:
            raise place.mistake(str(error)) from None
        self.records.append(record)

    def _describe(self, record: Record, fields: dict[str, Source]) -> None:
        ext = record.ext = (fields["ext"].texts() if "ext" in fields else {}) | self.family.as_ext()
        if "intent" in fields:
            record.intent = fields["intent"].text()
        if "node" in fields:
            if "intent" in fields:
                raise fields["node"].mistake("a node's name is the record's intent, so give only one of them")
            record.intent, ext[GRAPH_STEP] = fields["node"].text(), self._version
        if "cause" in fields and (causes := [self._cause(each) for each in fields["cause"].items()]):
            record.cause, rest = stored_calls(causes, self._masker, (), None)
            ext |= {CALLS: rest} if rest else {}
        if "run" in fields:
            ext |= self._run(fields["run"]).as_ext(self._masker)
        elif self.run_id:
            ext |= RunMark(self.run_id).as_ext(self._masker)
        if "unlogged" in fields:
            ext[UNLOGGED] = fields["unlogged"].text()
        if "guarded" in fields and fields["guarded"].choice(["true", "false"]) == "true":
            if record.cause is None:
                raise fields["guarded"].mistake('a guarded step needs a "cause", which is the call to judge')
            ext[PROPOSAL] = self._version
        if "parents" in fields:
            record.parents = [Ref(key.text(), version.count()) for key, version in fields["parents"].pairs()]
        if "clock" in fields:
            record.clock = {key.text(): count.count() for key, count in fields["clock"].pairs()}

    def _cause(self, source: Source) -> Cause:
        given: dict[str, Any] = {"kind": "tool_call"}
        for name, value in source.fields(optional=_CAUSE_FIELDS).items():
            if name in ("input", "output"):
                given[name] = _AsLogged(self._value(value))
            elif name == "usage":
                given[name] = _usage(value)
            else:
                given[name] = (
                    value.choice(get_args(CallStage), "stage") if name == "stage" else self._text(value)
                )
        return Call(**given) if given.keys() & {"stage", "key"} else Cause(**given)

    def _run(self, source: Source) -> RunMark:
        """A run that is given no id is the one under way, or else a new one."""
        fields = (
            source.fields(optional=["id", "status", "error"]) if source.is_mapping else {"status": source}
        )
        status: Any = fields["status"].choice(RUN_STATUSES, "status") if "status" in fields else None
        run_id = self._text(fields["id"]) if "id" in fields else self.run_id or f"run-{self._version}"
        self.run_id = run_id if status in (None, "running", "waiting") else ""
        return RunMark(run_id, status, self._text(fields["error"]) if "error" in fields else None)

    @property
    def _version(self) -> str:
        return str(self.head.version + 1)

    def _text(self, source: Source) -> str:
        return source.text() if self.is_literal else source.text().replace("$version", self._version)

    def _value(self, source: Source) -> Json:
        """The value, with the record's version for each $version in it."""
        if self.is_literal:
            return source.json()
        text = jsontext.dumps(source.json())
        return jsontext.loads(text.replace('"$version"', self._version).replace("$version", self._version))


class _AsLogged(values.Logged):
    """A value of a script, which is in the logged form already."""

    def __init__(self, value: Json) -> None:
        self._value = value

    def __logged__(self, path: values.Path) -> Json:
        return self._value


def _usage(source: Source) -> Usage:
    figures: dict[str, Any] = {
        name: value.text() if name == "provider" else value.number() if name in AMOUNTS else value.count()
        for name, value in source.fields(optional=[*TOKEN_COUNTS, *AMOUNTS, "provider"]).items()
    }
    return Usage(**figures)
